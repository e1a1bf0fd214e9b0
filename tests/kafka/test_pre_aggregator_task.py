"""Idle partitions, watermark alignment and invalid input, on the in-memory broker."""

from dataclasses import replace

import orjson
import pytest

from streamdrift.engine.pre_aggregator import PreAggregator
from streamdrift.events.batch import MAX_REJECTED_PAYLOAD_BYTES
from streamdrift.formats import RegistryUnavailableError
from streamdrift.formats.reader import RecordReader
from streamdrift.kafka.clients.client import Partition
from streamdrift.times import DAY, SECOND, format_time
from testkit.kafka_traffic import TimestampedRecord
from tests.kafka.scenario import process_and_stop, select_events

pytestmark = pytest.mark.slow


def replace_timestamp(payload: bytes, timestamp: str) -> bytes:
    return orjson.dumps(orjson.loads(payload) | {"ts": timestamp})


def test_empty_partition_blocks_watermark_until_marked_idle(scenario):
    simulation = scenario.create_simulation(idle_after="60s")
    simulation.send_records(scenario.traffic.records, partition=0)
    simulation.start_instance()
    simulation.run_for(50)
    assert simulation.read_status().slowest_partition in ("events/1", "events/2")
    assert simulation.read_published_messages() == []
    simulation.run_until(lambda: "events/1" in simulation.read_status().idle_sources, timeout_seconds=20)
    scenario.assert_equals_replay(simulation)


def test_examples_point_to_their_records(scenario):
    simulation = scenario.create_simulation()
    for partition in range(3):
        simulation.send_records([TimestampedRecord(0, "events", b"junk")], partition=partition)
    simulation.send_records(scenario.traffic.records)
    simulation.start_instance()
    simulation.run_until(lambda: scenario.is_fully_consumed(simulation, rejected_count=3))
    messages = simulation.read_published_messages()
    examples = [example for message in messages for example in message["data"].get("examples", ())]
    assert len({example["partition"] for example in examples}) > 1
    for example in examples:
        log = simulation.broker.partition_logs[Partition(example["topic"], example["partition"])]
        [entry] = [entry for entry in log.entries if entry.offset == example["offset"]]
        assert str(orjson.loads(entry.record.value)["id"]) == example["id"]


def test_partition_with_only_malformed_records_is_marked_idle(scenario):
    simulation = scenario.create_simulation(2, 1, idle_after="60s")
    simulation.send_records(scenario.traffic.records, partition=0)
    simulation.start_instance()
    for _ in range(140):
        simulation.send_records([TimestampedRecord(0, "events", b"junk")], partition=1)
        simulation.run_for(0.5)
    assert simulation.read_published_messages()


def test_downtime_does_not_mark_partitions_idle(scenario):
    simulation = scenario.create_simulation(idle_after="60s")
    first_half, second_half = scenario.split_records()
    process_and_stop(simulation, first_half)
    simulation.send_records(second_half)
    simulation.run_for(3600)
    simulation.start_instance()
    scenario.assert_equals_replay(simulation)


def test_sparse_partition_waits_for_dense_partition_in_backlog(scenario, monkeypatch):
    monkeypatch.setattr(PreAggregator, "get_max_watermark_skew", lambda _: DAY)
    simulation = scenario.create_simulation(2, 1, commit_interval="10ms")
    simulation.broker.fetch_sizes = [20]
    events = select_events(scenario.traffic.records)
    simulation.send_records([event for index, event in enumerate(events) if index % 10], partition=0)
    simulation.send_records(events[::10], partition=1)
    simulation.start_instance()
    watermark_skews = []
    while simulation.read_counter("events") < len(events):
        simulation.run_for(0.2)
        checkpoints = simulation.read_metadata_store().partition_checkpoints
        dense_checkpoint = checkpoints.get(Partition(simulation.topics.events, 0))
        sparse_checkpoint = checkpoints.get(Partition(simulation.topics.events, 1))
        if dense_checkpoint and sparse_checkpoint and dense_checkpoint.watermark > 0:
            watermark_skews.append(sparse_checkpoint.watermark - dense_checkpoint.watermark)
    # One fetch of the sparse partition spans about 1.3 days. Without alignment the skew is two weeks.
    assert 0 < max(watermark_skews) < 5 * DAY
    assert simulation.read_counter("late") == 0


def test_dead_letters_include_offset_cause_and_truncated_payload(scenario):
    simulation = scenario.create_simulation(1, 1)
    events = select_events(scenario.traffic.records)[:400]
    large_payload = b"\x01" * 990_000
    future_payload = replace_timestamp(events[0].payload, "2041-01-01T00:00:00Z")
    invalid_records = [TimestampedRecord(0, "events", each) for each in (None, large_payload, future_payload)]
    process_and_stop(simulation, events[:200] + invalid_records + events[200:])
    dead_letters = simulation.read_messages(simulation.topics.dead_letters)
    positions = [(each["topic"], each["partition"], each["offset"]) for each in dead_letters]
    assert positions == [("loans.events", 0, offset) for offset in (200, 201, 202)]
    assert all(each["cause"] for each in dead_letters)
    assert len(dead_letters[1]["payload"]) == MAX_REJECTED_PAYLOAD_BYTES
    assert dead_letters[1]["bytes"] == len(large_payload)
    assert dead_letters[2]["payload"] == future_payload.decode()
    assert simulation.read_counter("stray") == 1
    assert simulation.read_counter("late") == 0


@pytest.mark.parametrize("fault_rate", [0, 0.01])
def test_burst_of_future_timestamps_drops_only_those_events(scenario, fault_rate):
    simulation = scenario.create_simulation()
    first_half, second_half = scenario.split_records()
    future_events = [
        replace(event, payload=event.payload.replace(b'"2025-', b'"2041-'))
        for event in select_events(first_half)[-300:]
    ]
    simulation.send_records(first_half + future_events + second_half)
    simulation.fault_rate = fault_rate
    while not scenario.is_fully_consumed(simulation, rejected_count=len(future_events)):
        simulation.start_instances(2 - len(simulation.running_instances))
        simulation.run_for(1)
    assert simulation.read_counter("stray") == len(future_events)
    assert simulation.read_counter("late") == 0
    assert simulation.read_status().max_event_time == select_events(second_half)[-1].time
    assert all("future" in each["cause"] for each in simulation.read_messages(simulation.topics.dead_letters))


def test_stalled_partition_opens_one_incident_and_does_not_block_others(scenario):
    simulation = scenario.create_simulation(2, 1, idle_after="60s")
    events = select_events(scenario.traffic.records)
    stalled_timestamp = format_time(events[0].time)
    stalled_records = [
        TimestampedRecord(0, "events", replace_timestamp(payload, stalled_timestamp))
        for payload in scenario.traffic.reference_payloads[:1500]
    ]
    # In one burst, these records would be a batch.
    for record in stalled_records:
        simulation.send_records([record], partition=1)
        simulation.time += 4 * SECOND
    simulation.send_records(events[:250], partition=0)
    simulation.start_instance()
    simulation.run_for(140)
    [message] = [each for each in simulation.read_published_messages() if each["type"].endswith("opened")]
    assert "stuck" in message["data"]["summary"]
    assert "events/1" in message["data"]["summary"]
    assert simulation.read_status().feature_watermark > events[200].time


def test_records_deleted_by_retention_are_reported(scenario, caplog):
    simulation = scenario.create_simulation(1, 1)
    events = select_events(scenario.traffic.records)
    process_and_stop(simulation, events[:500])
    simulation.send_records(events[500:1000])
    simulation.broker.delete_records_before(Partition(simulation.topics.events, 0), 700)
    simulation.start_instance()
    simulation.run_until(lambda: simulation.read_counter("events") == 800)
    expected_warning = "Offsets 500 to 699 of loans.events/0 were deleted before they were processed."
    assert simulation.read_counter("missed") == 200
    assert expected_warning in simulation.read_status().warnings
    assert "no longer in the log" in caplog.text


def test_registry_outage_delays_records_without_rejecting_them(scenario, monkeypatch):
    simulation = scenario.create_simulation(idle_after="60s")
    original_read_batch = RecordReader.read_batch
    outage_end_time = simulation.time + 100 * SECOND

    def read_batch_after_outage(*arguments):
        if simulation.time < outage_end_time:
            raise RegistryUnavailableError("the registry is unreachable")
        return original_read_batch(*arguments)

    monkeypatch.setattr(RecordReader, "read_batch", read_batch_after_outage)
    simulation.send_records(scenario.traffic.records)
    simulation.start_instance()
    simulation.run_for(99)
    assert simulation.read_counter("events") == 0
    assert simulation.read_status().idle_sources == ()
    scenario.assert_equals_replay(simulation)
    assert simulation.read_counter("rejected") == 0
