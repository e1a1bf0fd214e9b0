"""The leader's output, its handling of the summaries topic, and rebasing, on the in-memory broker."""

import orjson
import pytest

from streamdrift.kafka.aggregator_task import BACKFILL_HEADER
from streamdrift.kafka.clients.client import KafkaRecord
from streamdrift.kafka.state import chunking
from streamdrift.kafka.state.summary_records import RebaseRequest, serialize_record
from streamdrift.replay.references import load_reference
from streamdrift.times import DAY, HOUR, MIN_TIMESTAMP, parse_time
from testkit.kafka_traffic import START_TIME, generate_kafka_traffic
from tests.kafka.memory_broker import MemoryReader
from tests.kafka.scenario import process_and_stop, select_events
from tests.kafka.simulation import ClusterSimulation

pytestmark = pytest.mark.slow


@pytest.fixture
def new_reference(scenario, tmp_path):
    generate_kafka_traffic(2, 1, 300).write_files(tmp_path)
    return load_reference(tmp_path / "reference.jsonl", scenario.make_config())


def append_records(simulation: ClusterSimulation, records: list[KafkaRecord]) -> None:
    for record in records:
        simulation.broker.append_record(record, simulation.time)


def read_spec_ids(simulation: ClusterSimulation) -> list[str]:
    return [spec.id for spec in simulation.read_metadata_store().specs]


@pytest.mark.parametrize("restarts", [False, True])
def test_idle_partitions_that_resume_together_cause_no_late_events(scenario, restarts):
    simulation = scenario.create_simulation(idle_after="60s")
    simulation.start_instances(2)
    simulation.run_for(70)
    assert len(simulation.read_status().idle_sources) == 5
    if restarts:
        simulation.stop_all_instances()
        simulation.start_instances(2)
    simulation.send_records(scenario.traffic.records)
    scenario.assert_equals_replay(simulation)


def test_aggregator_is_not_starved_when_fetches_prefer_input(scenario, monkeypatch):
    simulation = scenario.create_simulation(2, 1)
    simulation.broker.fetch_sizes = [1]
    get_readable_partitions = MemoryReader.get_readable_partitions

    def prefer_event_partitions(reader):
        partitions = get_readable_partitions(reader)
        return [each for each in partitions if each.topic == simulation.topics.events] or partitions

    monkeypatch.setattr(MemoryReader, "get_readable_partitions", prefer_event_partitions)
    events = select_events(scenario.traffic.records)
    simulation.send_records(events)
    simulation.start_instance()
    simulation.run_until(lambda: simulation.read_counter("events") > 0)
    checkpoints = simulation.read_metadata_store().partition_checkpoints.values()
    assert sum(checkpoint.offset for checkpoint in checkpoints) < len(events) / 2


def test_backfill_header_is_set_only_for_old_event_times(scenario):
    simulation = scenario.create_simulation()
    message_times = [parse_time(message["time"]) for message in scenario.expected_messages]
    simulation.time = max(time for time in message_times if time < scenario.traffic.comparison_end_time)
    process_and_stop(simulation, scenario.traffic.records)
    alert_records = simulation.broker.get_committed_records(simulation.topics.alerts)
    for record in alert_records:
        message = orjson.loads(record.value)
        age = simulation.time - parse_time(message["time"])
        assert record.key == message["subject"].encode()
        if age < HOUR or age > 2 * DAY:
            assert (BACKFILL_HEADER in record.headers) == (age > HOUR)
    assert {BACKFILL_HEADER in record.headers for record in alert_records} == {True, False}


def test_metric_rows_are_published_once(scenario):
    simulation = scenario.create_simulation()
    topic_settings = simulation.config.topics.model_copy(update={"metrics": "loans.metrics"})
    simulation.config = simulation.config.model_copy(update={"topics": topic_settings})
    for records in scenario.split_records():
        process_and_stop(simulation, records)
    rows = [row for row in simulation.read_messages("loans.metrics") if row["metric"] == "psi"]
    assert {row["feature"] for row in rows} >= {"income", "age", "region"}
    assert len({(row["start"], row["feature"], row["segment"]) for row in rows}) == len(rows)
    assert parse_time(rows[0]["end"]) > START_TIME


def test_foreign_record_in_summaries_topic_is_ignored(scenario):
    simulation = scenario.create_simulation()
    first_half, second_half = scenario.split_records()
    process_and_stop(simulation, first_half)
    append_records(simulation, [KafkaRecord(simulation.topics.summaries, None, b"{}")])
    simulation.send_records(second_half)
    simulation.start_instance()
    scenario.assert_equals_replay(simulation)


def test_changed_reference_file_is_applied_once(scenario, new_reference):
    simulation = scenario.create_simulation()
    first_half, second_half = scenario.split_records()
    process_and_stop(simulation, first_half)
    simulation.reference = new_reference
    process_and_stop(simulation, second_half[:1000])
    process_and_stop(simulation, second_half[1000:])
    assert "during_rebase" not in simulation.read_status().counters
    assert read_spec_ids(simulation) == [scenario.reference.id, new_reference.id]
    assert simulation.read_status().reference_id == new_reference.id
    assert simulation.read_counter("events") == scenario.expected_counts["events"]


def test_restart_does_not_undo_rebase(scenario, new_reference, monkeypatch):
    # With small chunks, checkpoints fall between the chunks of one value.
    monkeypatch.setattr(chunking, "MAX_CHUNK_BYTES", 500)
    simulation = scenario.create_simulation()
    first_half, second_half = scenario.split_records()
    process_and_stop(simulation, first_half)
    chunks = serialize_record(simulation.topics.summaries, RebaseRequest(new_reference, MIN_TIMESTAMP))
    append_records(simulation, chunks[:2])
    process_and_stop(simulation, second_half[:300])
    append_records(simulation, chunks[2:])
    process_and_stop(simulation, second_half[300:1500])
    process_and_stop(simulation, second_half[1500:])
    assert read_spec_ids(simulation) == [scenario.reference.id, new_reference.id]
    assert simulation.read_status().reference_id == new_reference.id


def test_rebase_takes_effect_after_backlog_and_loses_no_events(scenario, new_reference):
    simulation = scenario.create_simulation()
    first_half, second_half = scenario.split_records()
    process_and_stop(simulation, first_half)
    backlog = second_half[:-500]
    backlog_end_time = select_events(backlog)[-1].time
    simulation.send_records(backlog)
    request = RebaseRequest(new_reference, backlog_end_time)
    append_records(simulation, serialize_record(simulation.topics.summaries, request))
    simulation.start_instances(2)
    simulation.run_for(30)
    simulation.send_records(second_half[-500:])

    def is_rebased_and_consumed():
        is_consumed = scenario.is_fully_consumed(simulation)
        return is_consumed and simulation.read_status().reference_id == new_reference.id

    simulation.run_until(is_rebased_and_consumed)
    effective_from = simulation.read_metadata_store().specs[-1].effective_from
    assert backlog_end_time < effective_from < backlog_end_time + DAY
    assert "during_rebase" not in simulation.read_status().counters
