"""Topics that are recreated, deleted, truncated or blocked, on the in-memory broker in simulated time."""

import pytest

from streamdrift.errors import StateError, StreamdriftError
from streamdrift.kafka.clients.client import KafkaRecord, Partition, RetriableKafkaError
from streamdrift.serving.monitor_observer import MonitorObserver
from streamdrift.times import HOUR
from tests.kafka.memory_broker import MemoryTransaction
from tests.kafka.scenario import process_and_stop, select_stable_events
from tests.kafka.simulation import ClusterSimulation, SimulatedInstance

pytestmark = pytest.mark.slow

EVENTS_PARTITION = Partition("loans.events", 0)


@pytest.fixture
def events(scenario):
    return select_stable_events(scenario)


def start_observed_instance(simulation: ClusterSimulation) -> MonitorObserver:
    observer = MonitorObserver("loans")
    simulation.start_instance(observer)
    return observer


def open_transaction(simulation: ClusterSimulation, partition: Partition = EVENTS_PARTITION):
    transaction = MemoryTransaction("upstream", simulation.time + HOUR)
    simulation.broker.open_transactions.append(transaction)
    record = KafkaRecord(partition.topic, None, b"{}", partition=partition.number)
    simulation.broker.append_record(record, simulation.time, transaction)
    return transaction


def list_blockage_transitions(simulation: ClusterSimulation, expected_text: str) -> list[str]:
    messages = [
        each for each in simulation.read_published_messages() if "blocked" in each["data"].get("summary", "")
    ]
    assert all(expected_text in message["data"]["summary"] for message in messages)
    assert len({message["subject"] for message in messages}) <= 1
    return [message["type"].rpartition(".")[2] for message in messages]


@pytest.mark.parametrize("has_topic_ids", [True, False])
@pytest.mark.parametrize("new_record_count", [50, 300])
def test_recreated_topic_is_read_from_its_start(scenario, events, has_topic_ids, new_record_count):
    simulation = scenario.create_simulation(1, 1)
    if not has_topic_ids:
        simulation.broker.topic_ids[EVENTS_PARTITION.topic] = None
    process_and_stop(simulation, events[:100])
    simulation.broker.delete_topic(EVENTS_PARTITION.topic)
    simulation.set_partition_counts(1, 1)
    if not has_topic_ids:
        simulation.broker.topic_ids[EVENTS_PARTITION.topic] = None
    process_and_stop(simulation, events[100 : 100 + new_record_count])
    assert simulation.read_counter("events") == 100 + new_record_count
    assert any("recreated" in warning for warning in simulation.read_status().warnings)


def test_start_offset_of_previous_topic_is_not_applied(scenario, events):
    simulation = scenario.create_simulation(1, 1, start="latest")
    simulation.send_records(events[:100])
    simulation.start_instance()
    simulation.run_for(0.001)
    assert simulation.read_metadata_store().start_offsets
    assert not simulation.read_metadata_store().partition_checkpoints
    simulation.broker.delete_topic(EVENTS_PARTITION.topic)
    simulation.set_partition_counts(1, 1)
    simulation.send_records(events[100:400])
    simulation.run_for(10)
    assert simulation.read_counter("events") == 300


def test_topic_recreated_between_two_polls_loses_no_record(scenario, events):
    simulation = scenario.create_simulation(2, 1)
    simulation.send_records(events[:100])
    simulation.start_instances(2)
    simulation.run_for(10)
    simulation.broker.delete_topic(EVENTS_PARTITION.topic)
    simulation.set_partition_counts(1, 1)
    simulation.send_records(events[100:400])
    simulation.run_for(20)
    assert simulation.read_counter("events") == 400


def test_deleted_input_topic_has_incident_until_it_is_recreated(scenario, events):
    simulation = scenario.create_simulation(1, 1)
    simulation.send_records(events[:100])
    observer = start_observed_instance(simulation)
    simulation.run_for(5)
    simulation.broker.delete_topic("loans.labels")
    simulation.run_for(30)
    assert observer.snapshot.problem == "the input topic loans.labels was deleted"
    assert list_blockage_transitions(simulation, "loans.labels") == []
    simulation.run_for(40)
    assert list_blockage_transitions(simulation, "loans.labels") == ["opened"]
    simulation.set_partition_counts(1, 1)
    simulation.send_records(events[100:200])
    simulation.run_for(10)
    assert list_blockage_transitions(simulation, "loans.labels") == ["opened", "resolved"]
    assert simulation.read_counter("events") == 200
    assert observer.snapshot.is_ready


@pytest.mark.parametrize("new_record_count", [10, 200])
def test_truncated_log_resumes_at_first_new_record(scenario, events, new_record_count, caplog):
    simulation = scenario.create_simulation(1, 1)
    process_and_stop(simulation, events[:200])
    simulation.broker.truncate_log(EVENTS_PARTITION, 150)
    process_and_stop(simulation, events[200 : 200 + new_record_count])
    assert simulation.read_counter("events") == 200 + new_record_count
    assert "the log was truncated" in caplog.text


def test_newer_aborted_record_is_not_mistaken_for_truncation(scenario, events):
    simulation = scenario.create_simulation(1, 1)
    simulation.time += HOUR
    simulation.broker.end_transaction(open_transaction(simulation), "aborted")
    simulation.time -= HOUR
    process_and_stop(simulation, events[:100])
    process_and_stop(simulation, events[100:200])
    assert simulation.read_counter("events") == 200
    assert not any("truncated" in warning for warning in simulation.read_status().warnings)


@pytest.mark.parametrize("deleted_partition_count", [1, 2])
def test_retention_gap_opens_no_incident(scenario, events, deleted_partition_count):
    simulation = scenario.create_simulation(2, 1)
    process_and_stop(simulation, events[:300])
    simulation.send_records(events[300:900])
    for partition in simulation.broker.get_partitions("loans.events")[:deleted_partition_count]:
        simulation.broker.delete_records_before(partition, simulation.broker.get_log(partition).end_offset)
    process_and_stop(simulation, [])
    simulation.send_records(events[900:1100])
    simulation.start_instance()
    simulation.run_for(20)
    assert simulation.read_counter("missed") > 250 * deleted_partition_count
    assert simulation.read_counter("missed") + simulation.read_counter("events") == 1100
    assert simulation.read_status().feature_watermark > events[1050].time
    assert [each["data"]["summary"] for each in simulation.read_published_messages()] == []


def test_open_transaction_has_one_incident_across_failover_and_output_equals_replay(scenario):
    simulation = scenario.create_simulation()
    first_half, second_half = scenario.split_records()
    simulation.send_records(first_half)
    transaction = open_transaction(simulation, Partition("loans.events", 1))
    simulation.send_records(second_half)
    observers = [start_observed_instance(simulation) for _ in range(2)]
    simulation.run_for(55)
    assert all(observer.snapshot.is_ready for observer in observers)
    assert list_blockage_transitions(simulation, "loans.events/1") == []
    simulation.run_for(20)
    [leader] = [observer for observer in observers if observer.snapshot.status]
    assert not leader.snapshot.is_ready
    assert "loans.events/1" in leader.snapshot.problem

    simulation.stop_all_instances()
    observer = start_observed_instance(simulation)
    simulation.run_for(70)
    assert list_blockage_transitions(simulation, "loans.events/1") == ["opened"]
    simulation.broker.end_transaction(transaction, "aborted")
    scenario.assert_equals_replay(simulation)
    simulation.run_for(3)
    assert list_blockage_transitions(simulation, "loans.events/1") == ["opened", "resolved"]
    assert observer.snapshot.is_ready


def test_consecutive_long_transactions_have_one_incident(scenario):
    simulation = scenario.create_simulation(1, 1)
    simulation.start_instance()
    for _ in range(3):
        transaction = open_transaction(simulation)
        simulation.run_for(90)
        simulation.broker.end_transaction(transaction, "aborted")
    simulation.run_for(5)
    assert list_blockage_transitions(simulation, "loans.events/0") == ["opened", "resolved"]


def test_hanging_transaction_in_summaries_topic_is_reported(scenario):
    simulation = scenario.create_simulation(1, 1, blocked_after="2s")
    observer = start_observed_instance(simulation)
    simulation.run_for(5)
    open_transaction(simulation, Partition(simulation.topics.summaries, 0))
    simulation.run_for(30)
    assert observer.snapshot.is_ready
    simulation.run_for(80)
    assert simulation.topics.summaries in observer.snapshot.problem


@pytest.mark.parametrize("topic_role", ["state", "board"])
def test_state_topic_recreated_while_running_is_fatal(scenario, topic_role):
    simulation = scenario.create_simulation(1, 1)
    simulation.start_instance()
    simulation.run_for(5)
    spec = simulation.broker.topics[getattr(simulation.topics, topic_role)]
    simulation.broker.delete_topic(spec.name)
    simulation.broker.create_topic(spec)
    with pytest.raises(StateError, match=f"{spec.name} was deleted"):
        simulation.run_for(10)


def test_deleted_summaries_topic_is_fatal_and_next_start_continues(scenario, events):
    simulation = scenario.create_simulation(1, 1)
    simulation.send_records(events[:100])
    simulation.start_instance()
    simulation.run_for(30)
    simulation.broker.delete_topic(simulation.topics.summaries)
    with pytest.raises(StreamdriftError, match=f"{simulation.topics.summaries} was deleted"):
        simulation.run_for(10)
    process_and_stop(simulation, events[100:200])
    assert simulation.read_counter("events") == 200


def test_worker_whose_commits_all_fail_is_never_ready_again(scenario, events, monkeypatch):
    def fail_commit(instance, fault_point):
        if fault_point == "before a transaction" and instance is failing_instance:
            raise RetriableKafkaError("not enough replicas")

    simulation = scenario.create_simulation(1, 1)
    process_and_stop(simulation, events[:10])
    observer = MonitorObserver("loans")
    failing_instance = simulation.start_instance(observer)
    simulation.run_for(5)
    monkeypatch.setattr(SimulatedInstance, "inject_fault", fail_commit)
    simulation.send_records(events[10:20])
    simulation.run_for(3)
    for _ in range(100):
        simulation.run_for(0.1)
        assert observer.snapshot.problem == "not enough replicas"
    monkeypatch.undo()
    simulation.run_for(10)
    assert observer.snapshot.is_ready
