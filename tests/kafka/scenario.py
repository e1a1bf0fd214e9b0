"""A small stream, its reference, and its ``replay`` output, which is the expected output of live runs."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from streamdrift.config import Config, parse_config
from streamdrift.engine.reference import Reference
from streamdrift.replay.inputs import read_inputs
from streamdrift.replay.references import load_reference
from streamdrift.replay.session import run_replay
from streamdrift.times import DAY
from testkit.kafka_instances import group_by_incident
from testkit.kafka_traffic import START_TIME, KafkaTraffic, TimestampedRecord, generate_kafka_traffic
from tests.kafka.simulation import ClusterSimulation

MONITOR_NAME = "loans"


@dataclass(frozen=True)
class KafkaScenario:
    traffic: KafkaTraffic
    reference: Reference
    expected_messages: list[dict]
    expected_counts: dict[str, int]  # of "events" and "labels"

    @staticmethod
    def make_config(**kafka_overrides: object) -> Config:
        """Return the monitor's config. Tests send records in bursts, so ``idle_after`` defaults to a day."""
        settings = {
            "name": MONITOR_NAME,
            "kafka": {"start": "earliest", "idle_after": "1d"} | kafka_overrides,
            "topics": {"labels": f"{MONITOR_NAME}.labels"},
            "reference": {"path": "reference.jsonl"},
        }
        return parse_config(settings)

    def create_simulation(
        self, event_partition_count: int = 3, label_partition_count: int = 2, **kafka_overrides: object
    ) -> ClusterSimulation:
        """Return a simulation with empty input topics and no instance."""
        simulation = ClusterSimulation(self.make_config(**kafka_overrides), self.reference)
        simulation.set_partition_counts(event_partition_count, label_partition_count)
        return simulation

    def split_records(self, part_count: int = 2) -> list[list[TimestampedRecord]]:
        """Return the records as consecutive parts of about equal length."""
        records = self.traffic.records
        return [
            records[len(records) * index // part_count : len(records) * (index + 1) // part_count]
            for index in range(part_count)
        ]

    def is_fully_consumed(self, simulation: ClusterSimulation, rejected_count: int = 0) -> bool:
        """Return whether the leader has counted all records, and ``rejected_count`` additional ones."""
        status = simulation.read_status()
        expected_count = self.expected_counts["events"] + self.expected_counts["labels"] + rejected_count
        return bool(status) and status.counters["events"] + status.counters["labels"] >= expected_count

    def assert_equals_replay(self, simulation: ClusterSimulation) -> None:
        """Run ``simulation`` until it has consumed all records, and compare its output with replay's."""
        simulation.run_until(lambda: self.is_fully_consumed(simulation))
        simulation.run_for(2)
        # The no-data incident exists only in live runs, and its time depends on the wall clock.
        messages = [
            message
            for message in simulation.read_published_messages()
            if "stopped" not in message["data"].get("summary", "")
        ]
        end_time = self.traffic.comparison_end_time
        assert group_by_incident(messages, end_time) == group_by_incident(self.expected_messages, end_time)
        assert simulation.read_counter("events") == self.expected_counts["events"]
        assert simulation.read_counter("late") == 0


@cache
def build_scenario(is_short: bool = False) -> KafkaScenario:
    """Return 18 days of traffic, or with ``is_short`` 6 days in which the changes coincide."""
    traffic = generate_kafka_traffic(1, 6 if is_short else 18, 300, combine_changes=is_short)
    config = KafkaScenario.make_config()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        traffic.write_files(directory)
        reference = load_reference(directory / "reference.jsonl", config)
        inputs = read_inputs(directory / "events.jsonl", directory / "labels.jsonl", config)
        result = run_replay(inputs, config, reference)
    # Otherwise a comparison with the replay would be vacuous.
    assert len(result.incidents) >= 2
    assert result.retrain
    expected_counts = {key: result.summary[key] for key in ("events", "labels")}
    return KafkaScenario(traffic, reference, result.messages, expected_counts)


def select_events(records: list[TimestampedRecord]) -> list[TimestampedRecord]:
    return [record for record in records if record.role == "events"]


def select_stable_events(scenario: KafkaScenario) -> list[TimestampedRecord]:
    """Return the events of the four days between the scenario's first two changes."""
    events = select_events(scenario.traffic.records)
    return [event for event in events if 3 * DAY <= event.time - START_TIME < 7 * DAY]


def process_and_stop(simulation: ClusterSimulation, records: list[TimestampedRecord]) -> None:
    """Send ``records``, start an instance, wait until their events are counted, and stop all instances."""
    expected_count = simulation.read_counter("events") + len(select_events(records))
    simulation.send_records(records)
    simulation.start_instance()
    simulation.run_until(lambda: simulation.read_counter("events") >= expected_count)
    simulation.run_for(5)
    simulation.stop_all_instances()
