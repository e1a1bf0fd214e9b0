"""Exactly-once output: under any schedule of faults, the instances publish the same messages as replay.

Set ``STREAMDRIFT_SCHEDULES`` to run more seeds than the default.
"""

import os
from collections import Counter
from itertools import product

import pytest

from streamdrift.errors import StateError
from testkit.kafka_instances import count_duplicate_messages, group_by_incident
from testkit.kafka_traffic import MALFORMED_PAYLOADS, TimestampedRecord
from tests.kafka.memory_broker import MemoryBroker
from tests.kafka.scenario import KafkaScenario, build_scenario
from tests.kafka.simulation import FAULT_TYPES, ClusterSimulation

pytestmark = pytest.mark.slow

SCHEDULE_COUNT = int(os.environ.get("STREAMDRIFT_SCHEDULES", 50))
FAULT_POINTS = (
    "opening a reader",
    "polling",
    "before a transaction",
    "between records",
    "before the offsets",
    "before the commit",
    "after the commit",
)
BURST_COUNT = 3  # each burst begins with one malformed record


class NonFencingBroker(MemoryBroker):
    """A faulty broker that accepts commits from an instance with a stale assignment."""

    def is_fenced(self, member, assignment):
        return False


def run_schedule(scenario: KafkaScenario, seed: int, broker: MemoryBroker | None = None) -> ClusterSimulation:
    """Send the records in bursts, while instances are killed, suspended, disconnected and restarted."""
    # A zombie can still commit only if its transaction timeout exceeds the session timeout.
    config = scenario.make_config(transaction_timeout="30s" if seed % 2 else "5s")
    simulation = ClusterSimulation(config, scenario.reference, seed, broker)
    random = simulation.random
    event_partition_count = random.randint(1, 3)
    label_partition_count = random.randint(1, 2)
    instance_count = random.randint(1, 3)
    simulation.set_partition_counts(event_partition_count, label_partition_count)
    simulation.fault_rate = random.choice([0.02, 0.05, 0.1])
    for burst_index, records in enumerate(scenario.split_records(BURST_COUNT)):
        if burst_index and random.random() < 0.2:
            event_partition_count += 1
            simulation.set_partition_counts(event_partition_count, label_partition_count)
        simulation.send_records([TimestampedRecord(0, "events", MALFORMED_PAYLOADS[burst_index])])
        simulation.send_records(records)
        for _ in range(2):
            if simulation.running_instances and random.random() < 0.2:
                random.choice(simulation.running_instances).is_stopping = True
            simulation.start_instances(instance_count - len(simulation.running_instances))
            simulation.run_for(random.uniform(1, 12))
            simulation.broker.compact_logs()
    simulation.fault_rate = 0
    if not simulation.running_instances:
        simulation.start_instance()
    simulation.run_until(lambda: scenario.is_fully_consumed(simulation, rejected_count=BURST_COUNT))
    simulation.stop_all_instances()
    return simulation


def assert_exactly_once(scenario: KafkaScenario, simulation: ClusterSimulation) -> None:
    messages = simulation.read_published_messages()
    end_time = scenario.traffic.comparison_end_time
    assert count_duplicate_messages(messages) == 0
    assert group_by_incident(messages, end_time) == group_by_incident(scenario.expected_messages, end_time)

    counters = simulation.read_status().counters
    expected_counters = scenario.expected_counts | {
        "events": scenario.expected_counts["events"] + BURST_COUNT,
        "rejected": BURST_COUNT,
        "late": 0,
        "missed": 0,
        "duplicates": 0,
    }
    assert {key: counters[key] for key in expected_counters} == expected_counters

    dead_letters = simulation.read_messages(simulation.topics.dead_letters)
    expected_sizes = sorted(map(len, MALFORMED_PAYLOADS[:BURST_COUNT]))
    assert sorted(dead_letter["bytes"] for dead_letter in dead_letters) == expected_sizes


def test_any_schedule_of_faults_publishes_the_same_messages_as_replay():
    scenario = build_scenario(is_short=True)
    fault_counts = Counter()
    for seed in range(SCHEDULE_COUNT):
        try:
            simulation = run_schedule(scenario, seed)
            assert_exactly_once(scenario, simulation)
        except Exception as error:
            error.add_note(f"in the schedule with seed {seed}")
            raise
        fault_counts += simulation.fault_counts
    assert set(fault_counts) == set(product(FAULT_POINTS, FAULT_TYPES))


@pytest.mark.extended
def test_schedules_detect_missing_zombie_fencing():
    scenario = build_scenario(is_short=True)
    with pytest.raises((AssertionError, StateError)):
        for seed in range(SCHEDULE_COUNT):
            assert_exactly_once(scenario, run_schedule(scenario, seed, NonFencingBroker(seed)))
