"""Start offsets, restarts and recovery of the worker, on the in-memory broker."""

from dataclasses import replace

import orjson
import pytest

from streamdrift.config import parse_config
from streamdrift.errors import StateError
from streamdrift.kafka.clients.client import Partition
from streamdrift.replay.inputs import read_inputs
from streamdrift.replay.session import run_replay
from streamdrift.serialization import framing
from streamdrift.times import parse_time
from testkit.kafka_instances import group_by_incident
from testkit.kafka_traffic import TimestampedRecord
from tests.kafka.scenario import process_and_stop, select_events
from tests.kafka.simulation import ClusterSimulation, SimulatedInstance

pytestmark = pytest.mark.slow


def test_warmup_survives_restart_and_equals_replay(scenario, tmp_path):
    settings = {"name": "loans", "topics": {"labels": "loans.labels"}, "reference": {"warmup": "14d"}}
    config = parse_config({**settings, "kafka": {"start": "earliest", "idle_after": "1d"}})
    warmup_records = [
        TimestampedRecord(parse_time(orjson.loads(payload)["ts"]), "events", payload)
        for payload in scenario.traffic.reference_payloads
    ]
    traffic = replace(scenario.traffic, records=warmup_records + scenario.traffic.records)
    traffic.write_files(tmp_path)
    inputs = read_inputs(tmp_path / "events.jsonl", tmp_path / "labels.jsonl", config)
    expected = run_replay(inputs, config, None)

    simulation = ClusterSimulation(config, None)
    simulation.set_partition_counts(3, 2)
    process_and_stop(simulation, warmup_records[:1800])
    assert simulation.read_status().phase == "warming_up"
    assert 0.3 < simulation.read_status().warmup_progress < 0.6
    simulation.start_instance()
    process_and_stop(simulation, traffic.records[1800:])
    assert expected.incidents
    messages = simulation.read_published_messages()
    end_time = traffic.comparison_end_time
    assert group_by_incident(messages, end_time) == group_by_incident(expected.messages, end_time)


def test_start_latest_applies_only_to_first_run(scenario):
    simulation = scenario.create_simulation(start="latest")
    first_half, second_half = scenario.split_records()
    simulation.send_records(first_half[:500])
    simulation.start_instances(2)
    simulation.run_for(5)
    simulation.stop_all_instances()
    simulation.set_partition_counts(4, 2)
    process_and_stop(simulation, second_half)
    assert simulation.read_counter("events") == len(select_events(second_half))


def test_start_timestamp_skips_earlier_records(scenario):
    simulation = scenario.create_simulation(start="2025-06-01T00:00:30Z")
    first_half, second_half = scenario.split_records()
    simulation.send_records(first_half)
    simulation.run_for(60)
    process_and_stop(simulation, second_half)
    assert simulation.read_counter("events") == len(select_events(second_half))


def test_predictions_are_not_buffered_without_labels_topic(scenario):
    config = parse_config({"kafka": {"start": "earliest"}, "reference": {"warmup": "1d"}})
    simulation = ClusterSimulation(config, None)
    simulation.set_partition_counts(2)
    process_and_stop(simulation, select_events(scenario.traffic.records)[:1000])
    assert simulation.read_status().phase == "watching"
    assert simulation.read_counter("waiting") == 0


def test_changing_kafka_settings_between_runs_preserves_output(scenario):
    simulation = scenario.create_simulation()
    first_half, second_half = scenario.split_records()
    process_and_stop(simulation, first_half)
    simulation.config = scenario.make_config(group="another", start="latest", commit_interval="3s")
    simulation.send_records(second_half)
    simulation.start_instance()
    scenario.assert_equals_replay(simulation)


def test_changing_segments_and_alert_settings_after_warmup_keeps_reference(scenario):
    settings = {"name": "loans", "kafka": {"start": "earliest"}, "reference": {"warmup": "1d"}}
    simulation = ClusterSimulation(parse_config(settings), None)
    events = select_events(scenario.traffic.records)
    simulation.set_partition_counts(2)
    process_and_stop(simulation, events[1200:2000])
    reference_id = simulation.read_status().reference_id
    new_settings = {"fields": {"segments": ["region"]}, "alerts": {"false_alarm_every": "90d"}}
    simulation.config = parse_config(settings | new_settings)
    process_and_stop(simulation, events[2000:3000])
    assert simulation.read_status().reference_id == reference_id
    assert simulation.read_counter("events") == 1800
    assert any("age" in message["data"]["features"] for message in simulation.read_published_messages())


def test_transaction_timeout_increases_after_repeated_timeouts(scenario, monkeypatch):
    def delay_transaction(instance, fault_point):
        instance.sleep(7 if fault_point == "between records" else 0)

    monkeypatch.setattr(SimulatedInstance, "inject_fault", delay_transaction)
    simulation = scenario.create_simulation()
    simulation.send_records(scenario.traffic.records)
    simulation.start_instance()
    simulation.run_until(lambda: scenario.is_fully_consumed(simulation), timeout_seconds=600)
    simulation.run_for(20)
    scenario.assert_equals_replay(simulation)


def flip_last_bit(value: bytes) -> bytes:
    return value[:-1] + bytes([value[-1] ^ 1])


@pytest.mark.parametrize(
    ("topic_role", "key_prefix", "corrupt_value", "expected_error"),
    [
        ("state", b"head#0", flip_last_bit, "checksum or format version is invalid"),
        ("state", b"chunk/", flip_last_bit, "checksum or format version is invalid"),
        ("state", b"chunk/", lambda _: None, "chunk .* is missing"),
        ("state", b"head#0", lambda _: b"something else", "did not write"),
        ("board", b"position/", flip_last_bit, "checksum or format version is invalid"),
    ],
)
def test_corrupted_state_is_rejected(scenario, topic_role, key_prefix, corrupt_value, expected_error):
    simulation = scenario.create_simulation()
    process_and_stop(simulation, scenario.split_records()[0])
    records = simulation.broker.get_committed_records(getattr(simulation.topics, topic_role))
    original = [record for record in records if record.key.startswith(key_prefix) and record.value][-1]
    simulation.broker.append_record(original._replace(value=corrupt_value(original.value)), simulation.time)
    simulation.start_instance()
    with pytest.raises(StateError, match=f"{original.topic} is damaged.*{expected_error}"):
        simulation.run_for(10)


@pytest.mark.parametrize("topic_role", ["state", "board"])
def test_emptied_internal_topic_is_not_treated_as_first_run(scenario, topic_role):
    simulation = scenario.create_simulation()
    process_and_stop(simulation, scenario.split_records()[0])
    broker = simulation.broker
    partition = Partition(getattr(simulation.topics, topic_role), 0)
    broker.delete_records_before(partition, broker.partition_logs[partition].end_offset)
    simulation.start_instance()
    with pytest.raises(StateError, match="no checkpoint"):
        simulation.run_for(10)


def test_state_in_newer_format_is_rejected(scenario, monkeypatch):
    simulation = scenario.create_simulation()
    with monkeypatch.context() as patch:
        patch.setattr(framing, "FORMAT_VERSION", framing.FORMAT_VERSION + 1)
        process_and_stop(simulation, scenario.split_records()[0])
    simulation.start_instance()
    with pytest.raises(StateError, match="upgrade it"):
        simulation.run_for(10)
