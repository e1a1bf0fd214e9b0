"""Upgrade a running monitor on a real Apache Kafka, with an incident open and labels outstanding.

    git worktree add ../released TAG_OR_COMMIT
    python -m benchmarks.kafka.upgrade ../released

The release reads the first part of a stream and is killed. This version reads the rest. The reference is a
JSON Lines file, so each version fits it anew.
"""

import argparse
import sys
import tempfile
import uuid
from collections import defaultdict
from pathlib import Path

from streamdrift.times import DAY
from testkit.broker import run_broker
from testkit.kafka_instances import (
    InstanceGroup,
    MessageDict,
    count_duplicate_messages,
    group_by_incident,
    read_replay_messages,
    run_cli,
    write_config,
)
from testkit.kafka_traffic import generate_kafka_traffic

_STREAM_DAYS = 18
_UPGRADE_DAY = 14.5  # during the stream's change of concept


def has_consecutive_revisions(messages: list[MessageDict]) -> bool:
    """Return whether each incident's revisions count up from 0, so that none is lost or repeated."""
    revisions = defaultdict(list)
    for message in messages:
        if "revision" in message["data"]:
            revisions[message["subject"]].append(message["data"]["revision"])
    return all(numbers == list(range(len(numbers))) for numbers in revisions.values())


def run_upgrade(release_directory: Path, broker_address: str, directory: Path) -> dict[str, bool]:
    """Return the outcome of each check, by its description."""
    traffic = generate_kafka_traffic(seed=1, days=_STREAM_DAYS, per_day=1000)
    traffic.write_files(directory)
    name = f"upgrade-{uuid.uuid4().hex[:8]}"
    settings = {
        "name": name,
        "kafka.bootstrap_servers": broker_address,
        "kafka.start": "earliest",
        "topics.labels": f"{name}.labels",
        "reference.path": "reference.jsonl",
        "http.listen": "127.0.0.1:0",
    }
    config_path = write_config(directory / "streamdrift.toml", settings)
    upgrade_time = traffic.records[0].time + _UPGRADE_DAY * DAY
    early_count = sum(record.time < upgrade_time for record in traffic.records)
    records = [(record.role, record.payload) for record in traffic.records]
    totals = {role: len(traffic.get_payloads(role)) for role in ("events", "labels")}

    with InstanceGroup(config_path) as group:
        group.create_input_topics(3, 2)
        group.send_records(records[:early_count])
        old_instance = group.start_instance(source_directory=release_directory)
        early_event_count = sum(role == "events" for role, _ in records[:early_count])
        before = group.wait_for_counts(events=early_event_count, labels=early_count - early_event_count)
        group.kill_instance(old_instance)
        group.send_records(records[early_count:])
        new_instance = group.start_instance()
        after = group.wait_for_counts(**totals)
        group.stop_instance(new_instance)
        messages = group.read_published_messages()

    inputs = (directory / "events.jsonl", "--labels", directory / "labels.jsonl")
    run_cli("replay", *inputs, "--config", config_path, "--out", directory / "replay")
    live, replayed = (
        group_by_incident(each, traffic.comparison_end_time)
        for each in (messages, read_replay_messages(directory / "replay"))
    )
    print(f"open incidents: {len(before.open_incidents)}, outstanding labels: {before.counters['waiting']}")
    # This holds only between versions whose detectors are the same.
    print(f"messages: {len(messages)}, equal to this version's replay: {live == replayed}")
    resolved_ids = {message["subject"] for message in messages if message["type"].endswith("resolved")}
    open_ids = {incident.id for incident in before.open_incidents}
    return {
        "the open incidents continue": bool(open_ids)
        and open_ids <= resolved_ids | {incident.id for incident in after.open_incidents},
        "there is no rebase": before.reference_id == after.reference_id,
        "every record is counted once": all(after.counters[role] == count for role, count in totals.items()),
        "no label is lost": after.counters["unmatched_labels"] == after.counters["expired_labels"] == 0,
        "no message is repeated": count_duplicate_messages(messages) == 0,
        "no revision is lost": has_consecutive_revisions(messages),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("release_directory", type=Path)
    release_directory = parser.parse_args().release_directory
    with run_broker() as broker_address, tempfile.TemporaryDirectory() as directory:
        checks = run_upgrade(release_directory, broker_address, Path(directory))
    for description, has_passed in checks.items():
        print("ok    " if has_passed else "FAILED", description)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
