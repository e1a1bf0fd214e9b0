"""Write the golden snapshots of the current format: ``python -m tests.golden.write_snapshots``.

The archive holds what users keep: a ``.sdref`` file, ``Monitor.save`` files, and the three internal topics.
Beside each is the status that the writing version reported. Released archives are never rewritten.
"""

import base64
import tempfile
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import numpy as np
import orjson

import streamdrift
from streamdrift.config import parse_config
from streamdrift.engine.reference import Reference
from streamdrift.engine.status import status_to_dict
from streamdrift.kafka.clients.client import Partition
from streamdrift.kafka.state import chunking, summary_records
from streamdrift.replay.references import load_reference
from streamdrift.serialization.framing import FORMAT_VERSION
from streamdrift.times import parse_time
from testkit.kafka_traffic import TimestampedRecord
from tests.golden.scenarios import LABEL_OUTAGE, REFERENCE_DAYS, SCENARIOS, Scenario
from tests.kafka.simulation import ClusterSimulation

KAFKA_SETTINGS = {"kafka": {"start": "earliest", "idle_after": "10m"}, "topics": {"labels": "golden.labels"}}
SCENARIOS_BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}
_SUMMARY_RECORD_COUNT = 16  # more than any snapshot has after its checkpoint
type Files = Iterator[tuple[str, bytes]]


def get_archive_path(format_version: int) -> Path:
    return Path(__file__).with_name(f"format-{format_version}-snapshots.zip")


def feed_monitor(monitor: streamdrift.Monitor, scenario: Scenario, first_day: float, end_day: float) -> list:
    """Feed these days in steps of 6 hours, and return the messages."""
    messages = []
    for day in np.arange(first_day, end_day, 0.25).tolist():
        events, labels = scenario.generate(day, day + 0.25)
        messages += monitor.update(events) + monitor.update_labels(labels)
    return messages


def send_records(simulation: ClusterSimulation, scenario: Scenario, first_day: float, end_day: float) -> None:
    """Send the records of these days, and run the simulation until the leader has counted them."""
    records = [
        TimestampedRecord(parse_time(record["ts"]), role, orjson.dumps(record))
        for role, part in zip(("events", "labels"), scenario.generate(first_day, end_day), strict=True)
        for record in part
    ]
    expected_count = simulation.read_counter("events") + simulation.read_counter("labels") + len(records)
    simulation.send_records(records)
    simulation.run_until(
        lambda: simulation.read_counter("events") + simulation.read_counter("labels") >= expected_count
    )


def generate_reference_events(
    scenario: Scenario, first_day: float = 0, end_day: float = REFERENCE_DAYS
) -> list:
    labels = {label["id"]: label["label"] for label in scenario.generate(first_day, end_day + 1)[1]}
    return [event | {"label": labels[event["id"]]} for event in scenario.generate(first_day, end_day)[0]]


def _generate_monitor_files(directory: Path) -> Files:
    path = directory / "file"
    streamdrift.save_reference(generate_reference_events(SCENARIOS[0]), path)
    yield "reference.sdref", path.read_bytes()
    for scenario in SCENARIOS:
        monitor = streamdrift.Monitor(config=scenario.config)
        messages = feed_monitor(monitor, scenario, 0, scenario.snapshot_day)
        monitor.save(path)
        yield f"monitors/{scenario.name}.bin", path.read_bytes()
        yield (
            f"monitors/{scenario.name}.json",
            orjson.dumps({"status": monitor.status(), "messages": messages}),
        )


def _dump_topics(name: str, simulation: ClusterSimulation) -> Files:
    """Yield the last summaries, and the other two topics as full compaction leaves them."""
    topics, log = simulation.topics, simulation.broker
    summaries = [
        entry for entry in log.partition_logs[Partition(topics.summaries, 0)].entries if entry.is_committed
    ]
    summaries = summaries[-_SUMMARY_RECORD_COUNT:]
    records = [entry.record for entry in summaries]
    for topic in (topics.state, topics.board):
        latest = {record.key: record for record in log.get_committed_records(topic)}
        records += [record for record in latest.values() if record.value is not None]
    contents = {
        "records": [[r.topic, r.key.decode(), base64.b64encode(r.value).decode()] for r in records],
        "summary_offsets": [entry.offset for entry in summaries],
        "end_offsets": {
            str(partition): log.end_offset for partition, log in simulation.broker.partition_logs.items()
        },
        "status": status_to_dict(simulation.read_status()),
        "messages": simulation.read_published_messages(),
    }
    yield f"topics/{name}.json", orjson.dumps(contents)


def create_simulation(scenario: Scenario, reference: Reference | None = None) -> ClusterSimulation:
    """Return a cluster with one partition per input topic, and no instance yet."""
    reference_settings = {"reference": {"path": "reference.jsonl"}} if reference else {}
    config = parse_config(scenario.config | KAFKA_SETTINGS | reference_settings)
    simulation = ClusterSimulation(config, reference)
    simulation.broker.fetch_sizes = [5000]
    simulation.set_partition_counts(1, 1)
    return simulation


def _generate_topic_files() -> Files:
    scenario = SCENARIOS_BY_NAME["concept"]
    reference = load_reference(generate_reference_events(scenario), parse_config(scenario.config))
    simulation = create_simulation(scenario, reference)
    simulation.start_instance()
    send_records(simulation, scenario, REFERENCE_DAYS, scenario.snapshot_day - 0.02)
    simulation.run_for(40)
    send_records(simulation, scenario, scenario.snapshot_day - 0.02, scenario.snapshot_day)
    yield from _dump_topics("running", simulation)

    # The same monitor after a rejected record, 4 hours without traffic, a rebase, and half of a large record.
    simulation.send_records([TimestampedRecord(0, "events", b"[")])
    simulation.run_for(4 * 3600)
    rebased = load_reference(generate_reference_events(scenario, 10, 12), parse_config(scenario.config))
    records = summary_records.serialize_record(
        simulation.topics.summaries, summary_records.RebaseRequest(rebased, 0)
    )
    records += chunking.split_into_chunks(simulation.topics.summaries, "letter/unfinished", bytes(500_000))[
        :1
    ]
    for record in records:
        simulation.broker.append_record(record, simulation.time)
    simulation.run_for(5)
    simulation.stop_all_instances()
    yield from _dump_topics("stopped", simulation)

    # Labels that have stopped. Only a live monitor declares their partition idle.
    simulation = create_simulation(LABEL_OUTAGE)
    simulation.start_instance()
    send_records(simulation, LABEL_OUTAGE, 0, LABEL_OUTAGE.snapshot_day)
    simulation.run_for(700)
    simulation.stop_all_instances()
    yield from _dump_topics("label_outage", simulation)

    # A warm-up whose events have no feature that can be monitored.
    simulation = create_simulation(scenario)
    simulation.start_instance()
    events = [{"id": i, "ts": 1_736_121_600 + 3600 * i, "features": {"empty": None}} for i in range(400)]
    simulation.send_records(TimestampedRecord(0, "events", orjson.dumps(event)) for event in events)
    simulation.run_for(700)
    simulation.stop_all_instances()
    yield from _dump_topics("failed_warmup", simulation)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        files = [*_generate_monitor_files(Path(directory)), *_generate_topic_files()]
    path = get_archive_path(FORMAT_VERSION)
    with ZipFile(path, "x") as archive:
        for name, contents in files:
            archive.writestr(ZipInfo(name), contents, ZIP_DEFLATED)
    print(f"wrote {path}, {path.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
