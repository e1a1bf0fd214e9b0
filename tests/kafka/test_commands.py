"""An on-call shift through Kafka: under simulated faults, and on a real broker by the guide's runbook."""

import re
import shlex
from pathlib import Path

import numpy as np
import orjson
import pytest
from click.testing import CliRunner

from streamdrift import replay_events
from streamdrift.cli.main import main
from streamdrift.incidents.commands import Command, command_to_dict
from streamdrift.kafka.state.summary_records import serialize_record
from streamdrift.times import DAY, HOUR, format_time, parse_time
from testkit.kafka_instances import (
    InstanceGroup,
    count_duplicate_messages,
    group_by_incident,
    read_replay_messages,
    write_config,
)
from testkit.kafka_traffic import START_TIME, KafkaTraffic, TimestampedRecord
from tests.kafka.scenario import process_and_stop, select_events, select_stable_events

pytestmark = pytest.mark.slow

RUNBOOK = Path(__file__).resolve().parents[2] / "docs" / "guide" / "on-call.md"


def send_command(simulation, command):
    for record in serialize_record(simulation.topics.summaries, command):
        simulation.broker.append_record(record, simulation.time)


def wait_for_result(simulation, command_id):
    def find_results():
        results = simulation.read_metadata_store().list_command_results()
        return [result for result in results if result.command.id == command_id]

    simulation.run_until(find_results)
    [result] = find_results()
    return result


def test_commands_apply_once_under_faults_and_equal_replay(scenario, tmp_path):
    simulation = scenario.create_simulation()
    commands = []

    def run_with_faults(condition):
        def restart_and_check():
            simulation.start_instances(2 - len(simulation.running_instances))
            return condition()

        simulation.run_until(restart_and_check, timeout_seconds=1500)

    def list_applied_commands():
        results = simulation.read_metadata_store().list_command_results()
        return [
            each.command for each in sorted(results, key=lambda each: each.sequence_number) if not each.error
        ]

    simulation.fault_rate = 0.05
    # The drift, the nulls and the inverted labels are each open on one of these days.
    start_time = START_TIME
    for day, action in ((2.5, "accept"), (8.5, "ack"), (14.5, "accept"), (19, None)):
        end_time = START_TIME + int(day * DAY)
        simulation.send_records(
            [each for each in scenario.traffic.records if start_time <= each.time < end_time]
        )
        start_time = end_time
        record_count = sum(each.time < end_time for each in scenario.traffic.records)
        run_with_faults(
            lambda count=record_count: (
                simulation.read_counter("events") + simulation.read_counter("labels") >= count
            )
        )
        if action:
            incident = max(simulation.read_status().open_incidents, key=lambda each: each.opened)
            commands.append(
                Command(f"silence {day}", "silence", "ana", kind=incident.kind, duration=6 * HOUR)
            )
            commands.append(Command(f"{action} {day}", action, "ana", target_id=incident.id))
            # Each is delivered twice, as after a producer's retry.
            for command in 2 * commands[-2:]:
                send_command(simulation, command)
            run_with_faults(lambda: len(list_applied_commands()) >= len(commands))
    end_time = scenario.traffic.comparison_end_time
    run_with_faults(lambda: simulation.read_status().label_watermark >= end_time)

    applied = list_applied_commands()
    assert [each.id for each in applied] == [each.id for each in commands]
    assert any(fault_type == "kill" for _, fault_type in simulation.fault_counts)
    scenario.traffic.write_files(tmp_path)
    result = replay_events(
        tmp_path / "events.jsonl",
        labels=tmp_path / "labels.jsonl",
        reference=tmp_path / "reference.jsonl",
        config=scenario.make_config(),
        commands=map(command_to_dict, applied),
    )
    messages = simulation.read_published_messages()
    assert count_duplicate_messages(messages) == 0
    assert group_by_incident(messages, end_time) == group_by_incident(result.messages, end_time)


def test_command_that_is_sent_while_no_instance_runs_is_applied_at_the_next_start(scenario):
    simulation = scenario.create_simulation()
    process_and_stop(simulation, select_stable_events(scenario))
    send_command(simulation, Command("a", "silence", "ana", feature="age", duration=DAY))
    send_command(simulation, Command("b", "ack", "ana", target_id="abc"))
    simulation.start_instance()
    assert wait_for_result(simulation, "b").error == "no open incident has the id 'abc'"
    assert simulation.read_status().commands_in_force == (wait_for_result(simulation, "a").command,)


def test_outage_cannot_be_accepted_and_notifies_when_it_outlasts_its_silence(scenario):
    simulation = scenario.create_simulation(idle_after="20s")
    events = select_stable_events(scenario)
    process_and_stop(simulation, events)
    send_command(simulation, Command("a", "silence", "ana", kind="volume", duration=2 * DAY))
    simulation.start_instance()
    wait_for_result(simulation, "a")

    def skip_idle_time(duration):
        simulation.stop_all_instances()
        simulation.time += duration
        simulation.start_instance()
        simulation.run_for(60)
        [outage] = simulation.read_status().open_incidents
        return outage

    outage = skip_idle_time(DAY)
    assert (outage.kind, outage.silenced) == ("volume", True)
    send_command(simulation, Command("b", "accept", "ana", target_id=outage.id))
    assert "cannot become a baseline" in wait_for_result(simulation, "b").error
    assert not skip_idle_time(2 * DAY).silenced


def generate_shift_traffic():
    """Return 12 days in which four things happen.

    Day 1: ``income`` rises for good. Days 2 to 9: ``age`` has nulls. Day 4: one region grows.
    Day 7: one ``tenure`` violates its rule.
    """
    rng = np.random.default_rng(0)
    count = 26 * 400
    times = START_TIME + np.sort(rng.integers(-14 * DAY, 12 * DAY, count))
    days = (times - START_TIME) / DAY
    is_age_null = (days >= 2) & (days < 9) & (rng.random(count) < 0.5)
    is_merged = (days >= 4) & (rng.random(count) < 0.6)
    columns = {
        "income": (rng.normal(size=count) + 1.5 * (days >= 1)).round(3),
        "age": np.where(is_age_null, np.nan, rng.normal(40, 10, count).round(1)),
        "region": np.where(is_merged, "north", rng.choice(["north", "south", "east"], count)),
        "tenure": np.where(np.arange(count) == np.searchsorted(days, 7), 51, rng.integers(0, 50, count)),
    }
    records = []
    for row, time in enumerate(times.tolist()):
        features = {name: column[row].item() for name, column in columns.items()}
        event = {"id": f"e{row}", "ts": format_time(time), "features": features}
        records.append(TimestampedRecord(time, "events", orjson.dumps(event)))
    first_row = int(np.searchsorted(times, START_TIME))
    reference_payloads = [record.payload for record in records[:first_row]]
    return KafkaTraffic(reference_payloads, records[first_row:], START_TIME + 11 * DAY)


def invoke_cli(*arguments, exit_code=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def test_shift_by_the_runbook_survives_kills_and_equals_replay(broker, unique_name, tmp_path, monkeypatch):
    traffic = generate_shift_traffic()
    traffic.write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    settings = {
        "name": unique_name,
        "kafka.bootstrap_servers": broker,
        "kafka.start": "earliest",
        "kafka.session_timeout": "6s",
        "kafka.idle_after": "1h",
        "reference.path": "reference.jsonl",
        "http.listen": "off",
    }
    config_path = write_config(tmp_path / "streamdrift.toml", settings)
    config_path.write_text(config_path.read_text() + '[[rules]]\nfeature = "tenure"\nmax = 50\n')
    config_option = ("--config", "streamdrift.toml")
    runbook_lines = re.findall(r"^streamdrift (.*)$", RUNBOOK.read_text(), re.MULTILINE)
    ids_by_placeholder = {}

    def run_runbook_command(name):
        arguments = [ids_by_placeholder.get(word, word) for word in shlex.split(runbook_lines.pop(0))]
        assert arguments[0] == name
        return invoke_cli(*arguments)

    with InstanceGroup(config_path) as group:

        def send_days(start_day, end_day):
            end_time = START_TIME + end_day * DAY
            records = [each for each in select_events(traffic.records) if each.time < end_time]
            start_time = START_TIME + start_day * DAY
            group.send_records((each.role, each.payload) for each in records if each.time >= start_time)
            return len(records)

        def replace_leader():
            group.kill_instance(group.instances[0])
            group.start_instance()

        group.create_input_topics(2)
        group.start_instance()
        status = group.wait_for_counts(events=send_days(0, 3))
        ids_by_feature = {incident.features[0]: incident.id for incident in status.open_incidents}
        assert ids_by_feature.keys() == {"income", "age"}
        ids_by_placeholder.update(DRIFT=ids_by_feature["income"], FAULT=ids_by_feature["age"])
        assert ids_by_feature["age"] in run_runbook_command("status")
        assert "no open incident has the id 'abc'" in invoke_cli("ack", "abc", *config_option, exit_code=2)

        preview = invoke_cli(
            "rebase", *config_option, "--from", "2025-03-02", "--to", "2025-03-04", "--dry-run"
        )
        assert f"Accepts {ids_by_feature['income']}" in preview
        assert f"Leaves open {ids_by_feature['age']}" in preview

        # The stream is idle. The accept is sent while no instance has the leader's partition.
        assert "Acknowledged" in run_runbook_command("ack")
        replace_leader()
        assert "Accepted" in run_runbook_command("accept")
        assert "Silenced feature region until 2025-03-05T23" in run_runbook_command("silence")

        event_count = send_days(3, 4.8)
        replace_leader()
        group.wait_for_counts(events=event_count)
        listing = run_runbook_command("commands")
        assert all(text in listing for text in ("export job", "new pricing", "regions are being merged"))
        assert "Undid" in run_runbook_command("undo")

        group.wait_for_counts(events=send_days(4.8, 12))
        end_time = traffic.comparison_end_time
        group.wait_until(lambda: group.fetch_status().feature_watermark >= end_time)
        assert [command.action for command in group.fetch_status().commands_in_force] == ["accept"]
        assert len(group.metadata_store.specs) == 1
        assert group.stop_instance(group.instances[0]) == 0
        messages = group.read_published_messages()

    assert "Exported 4 commands" in run_runbook_command("commands")
    run_runbook_command("replay")
    assert runbook_lines == []
    assert count_duplicate_messages(messages) == 0
    replay_messages = read_replay_messages(tmp_path / "shift")
    assert group_by_incident(messages, end_time) == group_by_incident(replay_messages, end_time)

    def list_revisions(feature):
        revisions = [message for message in messages if message["data"]["features"][:1] == [feature]]
        assert len({message["subject"] for message in revisions}) == 1
        return revisions

    assert list_revisions("income")[-1]["data"]["resolution"] == "accepted by ana: new pricing"
    fault_revisions = [message["data"] for message in list_revisions("age")]
    assert [each["acknowledged"]["by"] for each in fault_revisions if each["acknowledged"]][:1] == ["ana"]
    assert (fault_revisions[-1]["acknowledged"], fault_revisions[-1]["accepted"]) == (None, False)
    assert parse_time(fault_revisions[-1]["resolved"]) > START_TIME + 9 * DAY
    opening, *later_revisions = list_revisions("region")
    expiry = next(message for message in later_revisions if not message["data"]["silenced"])
    assert opening["data"]["silenced"]
    assert abs(parse_time(expiry["time"]) - (START_TIME + 5 * DAY)) <= 2 * HOUR
    assert list_revisions("tenure")[0]["data"]["evidence"][0]["detector"] == "rule"
    assert "no instance of" in invoke_cli("ack", "abc", *config_option, "--timeout", "0.2s", exit_code=1)
