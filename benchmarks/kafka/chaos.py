"""Check exactly-once output under injected faults on a real broker, then measure failover and alert latency.

python -m benchmarks.kafka.chaos [--kills N] [--takeovers N] [--broker-failovers N] [--seed N] [--client NAME]

Three instances consume unkeyed topics of 5 and 2 partitions while records keep arriving. Instances are
killed, suspended beyond their session timeout, and stopped. The broker is killed, a partition is added, and
the state topic is compacted throughout. The published messages must equal those of ``replay``.

A second scenario has three brokers and replicated topics. The brokers are killed and restarted in turn while
records arrive, and every instance must survive that.
"""

import argparse
import math
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from itertools import groupby
from pathlib import Path

from kafka import KafkaAdminClient

from streamdrift.kafka.clients.client import Partition, RetriableKafkaError, TopicSpec
from streamdrift.kafka.clients.connection import connect_cluster
from streamdrift.kafka.topics import create_missing_topics, get_input_partitions
from streamdrift.times import DAY
from testkit.broker import LocalBroker, run_replicated_cluster
from testkit.kafka_instances import (
    Instance,
    InstanceGroup,
    MessageDict,
    count_duplicate_messages,
    group_by_incident,
    read_committed_records,
    read_replay_messages,
    run_cli,
    write_config,
)
from testkit.kafka_traffic import MALFORMED_PAYLOADS, KafkaTraffic, TimestampedRecord, generate_kafka_traffic

type Records = Sequence[TimestampedRecord]

_CLIENTS = ("confluent", "kafka-python")
_INSTANCE_COUNT = 3
_EVENT_PARTITION_COUNT = 5
_LABEL_PARTITION_COUNT = 2
_FREQUENT_COMPACTION = {
    "cleanup.policy": "compact",
    "segment.ms": "5000",
    "min.cleanable.dirty.ratio": "0.01",
}
_SEND_INTERVAL_SECONDS = 0.25
# Longer than the session timeout.
_SUSPEND_SECONDS = 16
_LEADER_TARGET_PROBABILITY = 0.6
_KILLS_PER_ROUND = 2
_MIN_ROUND_COUNT = 4
_RECORDS_PER_FAILOVER = 2000
_LATENCY_RECORD_COUNT = 80_000
_DAYS_PER_BROKER_FAILOVER = 6
_MAX_FAILOVER_SECONDS = 20
_MAX_LATENCY_SECONDS = 3


class FaultInjector:
    """Sends records and injects seeded faults. Each instance uses a random one of ``clients``."""

    def __init__(
        self, brokers: Sequence[LocalBroker], directory: Path, clients: Sequence[str], name: str, seed: int
    ) -> None:
        self.brokers = brokers
        self.bootstrap_servers = ",".join(broker.address for broker in brokers)
        self.broker_failover_times: list[float] = []
        self.rng = random.Random(seed)
        self.fault_counts: Counter[str] = Counter()
        self.sent_counts: Counter[str] = Counter()  # by role
        settings = {
            "name": name,
            "kafka.bootstrap_servers": self.bootstrap_servers,
            "kafka.start": "earliest",
            "topics.labels": f"{name}.labels",
            "reference.path": "reference.jsonl",
            "http.listen": "127.0.0.1:0",
        }
        self.config_paths = [
            write_config(directory / f"{name}-{client}.toml", settings | {"kafka.client": client})
            for client in clients
        ]
        self.group = InstanceGroup(self.config_paths[0])
        self.group.create_input_topics(_EVENT_PARTITION_COUNT, _LABEL_PARTITION_COUNT)
        compacted_topics = (self.group.topics.state, self.group.topics.board)
        topic_specs = [TopicSpec(topic, 1, _FREQUENT_COMPACTION) for topic in compacted_topics]
        create_missing_topics(self.group.cluster, topic_specs)

    def start_missing_instances(self) -> None:
        while len(self.group.instances) < _INSTANCE_COUNT:
            self.group.start_instance(self.rng.choice(self.config_paths))

    def send_records(self, records: Records) -> None:
        self.group.send_records((record.role, record.payload) for record in records)
        self.sent_counts += count_by_role(records)

    def send_throttled(self, records: Records, duration_seconds: float) -> None:
        batch_count = max(round(duration_seconds / _SEND_INTERVAL_SECONDS), 1)
        for batch in split_evenly(records, batch_count):
            self.send_records(batch)
            time.sleep(_SEND_INTERVAL_SECONDS)

    def wait_for_assignments(self) -> None:
        """Wait until every instance has joined the group, so that the next fault interrupts processing."""
        self.group.wait_until(lambda: all(map(self.group.has_assignment, self.group.instances)))

    def run_round(self, round_index: int, round_count: int, records: Records) -> None:
        """Send ``records``, inject the faults that are scheduled for this round, and kill two instances."""
        group = self.group
        first_half, second_half = split_evenly(records, 2)
        self.wait_for_assignments()
        self.send_throttled(first_half, self.rng.uniform(1, 4))
        leaders = list(filter(group.is_leader, group.instances))
        targets_leader = leaders and self.rng.random() < _LEADER_TARGET_PROBABILITY
        target = self.rng.choice(leaders if targets_leader else group.instances)
        self.send_records(second_half)
        time.sleep(self.rng.uniform(0, 1.5))
        if round_index == round_count // 2:
            self._restart_broker()
        elif round_index == round_count // 4:
            self._add_partition()
        if round_index % 8 == 3:
            self._suspend_instance(target)
        elif round_index % 8 == 6:
            self.fault_counts["clean stops"] += 1
            assert group.stop_instance(target) == 0, group.read_log(target)
        self.start_missing_instances()
        # The first kill interrupts processing. The second is immediate, or hits a rebalance or restore.
        self._replace_instance(target if target in group.instances else self.rng.choice(group.instances))
        self._replace_instance(self.rng.choice(group.instances))

    def run_broker_failover(self, round_index: int, round_count: int, records: Records) -> None:
        """Kill the next broker while ``records`` are processed, and restart it once they all are counted."""
        group = self.group
        broker = self.brokers[round_index % len(self.brokers)]
        records_before, records_after = split_evenly(records, 2)
        self.wait_for_assignments()
        self.send_throttled(records_before, self.rng.uniform(2, 4))
        self.fault_counts["broker failovers"] += 1
        broker.kill()
        kill_time = time.monotonic()
        self._reconnect()
        self.send_records(records_after)
        group.wait_for_counts(300, **self.sent_counts)
        self.broker_failover_times.append(time.monotonic() - kill_time)
        broker.start()
        group.wait_until(self._are_replicas_in_sync)

    def _are_replicas_in_sync(self) -> bool:
        with closing(KafkaAdminClient(bootstrap_servers=self.bootstrap_servers)) as admin:
            partitions = [partition for topic in admin.describe_topics() for partition in topic["partitions"]]
        return all(len(partition["isr_nodes"]) == len(self.brokers) for partition in partitions)

    def _reconnect(self) -> None:
        """Replace the benchmark's own connection, as soon as every input partition has a running leader."""
        group = self.group

        def try_connect() -> bool:
            with suppress(RetriableKafkaError):
                previous_cluster, group.cluster = group.cluster, connect_cluster(group.config)
                previous_cluster.close()
                return bool(
                    group.cluster.get_offsets(get_input_partitions(group.cluster, group.topics), "latest")
                )
            return False

        group.wait_until(try_connect)

    def _restart_broker(self) -> None:
        self.fault_counts["broker restarts"] += 1
        [broker] = self.brokers
        broker.kill()
        broker.start()
        self._reconnect()

    def _add_partition(self) -> None:
        self.fault_counts["added partitions"] += 1
        with closing(KafkaAdminClient(bootstrap_servers=self.bootstrap_servers)) as admin:
            admin.create_partitions({self.group.topics.events: _EVENT_PARTITION_COUNT + 1})

    def _suspend_instance(self, instance: Instance) -> None:
        self.fault_counts["suspensions"] += 1
        instance.send_signal(signal.SIGSTOP)
        time.sleep(_SUSPEND_SECONDS)
        instance.send_signal(signal.SIGCONT)
        time.sleep(self.rng.uniform(1, 4))

    def _replace_instance(self, instance: Instance) -> None:
        self.fault_counts["kills"] += 1
        self.group.kill_instance(instance)
        self.start_missing_instances()
        time.sleep(self.rng.choice([0, 0, 0, 4, 11]))


def split_evenly(records: Records, part_count: int) -> list[Records]:
    size = len(records)
    return [records[size * i // part_count : size * (i + 1) // part_count] for i in range(part_count)]


def count_by_role(records: Records) -> Counter[str]:
    return Counter(record.role for record in records)


def replay_files(config_path: Path) -> list[MessageDict]:
    """Replay the event and label files in the directory of ``config_path``."""
    directory = config_path.parent
    inputs = [directory / "events.jsonl", "--labels", directory / "labels.jsonl"]
    run_cli("replay", *inputs, "--config", config_path, "--out", directory / "out")
    return read_replay_messages(directory / "out")


def check_exactly_once(
    injector: FaultInjector,
    traffic: KafkaTraffic,
    round_count: int,
    run_round: Callable[[int, int, Records], None],
) -> bool:
    """Return whether every record was counted once, and every message of ``replay`` was published once.

    ``run_round`` receives a round's index, ``round_count``, and the records to send during its faults.
    """
    group = injector.group
    expected = group_by_incident(replay_files(group.config_path), traffic.comparison_end_time)
    injector.start_missing_instances()
    for index, records in enumerate(split_evenly(traffic.records, round_count)):
        injector.send_records(
            [TimestampedRecord(0, "events", MALFORMED_PAYLOADS[index % len(MALFORMED_PAYLOADS)])]
        )
        run_round(index, round_count, records)
        print(f"round {index + 1} of {round_count}: {dict(injector.fault_counts)}", file=sys.stderr)
    sent_counts = count_by_role(traffic.records) + Counter(events=round_count)
    group.wait_for_counts(300, **sent_counts)
    # Allow time for any duplicates to appear.
    time.sleep(3)

    counters = group.wait_until(group.fetch_status).counters
    status_record = group.metadata_store.status_record
    assert status_record is not None
    published = group.read_published_messages()
    actual = group_by_incident(published, traffic.comparison_end_time)
    actual_ids = {message["id"] for messages in actual.values() for message in messages}
    expected_ids = {message["id"] for messages in expected.values() for message in messages}
    duplicate_count = count_duplicate_messages(published)
    dead_letter_count = len(read_committed_records(injector.bootstrap_servers, group.topics.dead_letters))
    state_records = read_committed_records(injector.bootstrap_servers, group.topics.state)
    checkpoint_count = sum(record.key == b"head#0" for record in state_records)
    print(", ".join(f"{count} {fault}" for fault, count in injector.fault_counts.items()))
    print(f"Sent {dict(sent_counts)}; counted {counters}.")
    print(f"{dead_letter_count} dead letters for {round_count} malformed records.")
    print(f"Compaction left {checkpoint_count} of {status_record.checkpoint_number} checkpoints.")
    print(
        f"Of replay's {len(expected_ids)} messages, {len(expected_ids - actual_ids)} are missing; "
        f"{len(actual_ids - expected_ids)} are unexpected, and {duplicate_count} are duplicates. "
        f"Equal in contents and order: {actual == expected}."
    )
    return (
        bool(expected)
        and actual == expected
        and duplicate_count == 0
        and dead_letter_count == round_count
        and all(counters[role] == count for role, count in sent_counts.items())
    )


def measure_failover_times(injector: FaultInjector, records: Records, trial_count: int) -> list[float]:
    """Return the seconds from each kill of the leader until later records on every partition are counted."""
    group = injector.group
    sent_counts: Counter[str] = Counter()
    durations = []
    for trial_records in split_evenly(records, trial_count):
        records_before, records_after = split_evenly(trial_records, 2)
        sent_counts += count_by_role(trial_records)
        injector.start_missing_instances()
        injector.wait_for_assignments()
        injector.send_throttled(records_before, injector.rng.uniform(3, 4))
        group.kill_instance(group.wait_until(lambda: next(filter(group.is_leader, group.instances), None)))
        kill_time = time.monotonic()
        injector.send_records(records_after)
        group.wait_for_counts(**sent_counts)
        durations.append(time.monotonic() - kill_time)
    return durations


def measure_alert_latencies(
    injector: FaultInjector, records: Records, earlier_records: Records
) -> list[float]:
    """Return the seconds from sending a day of records until each resulting alert is committed and read.

    The pause after each day exceeds the target latency, so every alert belongs to one day. An alert that
    arrived after the pause would appear fast, so the latency is infinite if the day is not counted by then.
    """
    group = injector.group
    injector.start_missing_instances()
    injector.wait_for_assignments()
    sent_counts = count_by_role(earlier_records)
    group.wait_for_counts(**sent_counts)
    start_offsets = group.cluster.get_offsets([Partition(group.topics.alerts, 0)], "latest")
    latencies = []
    with closing(group.cluster.create_reader(start_offsets)) as reader:

        def send_and_poll(records: Records, pause_seconds: float) -> None:
            send_time = time.monotonic()
            injector.send_records(records)
            while time.monotonic() < send_time + pause_seconds:
                for batch in reader.poll(0.05):
                    latencies.extend([time.monotonic() - send_time] * len(batch.values))

        for _, day_group in groupby(records, lambda record: record.time // DAY):
            day_records = list(day_group)
            # A few records go first, so that the rest arrive at a random phase of the commit interval.
            send_and_poll(day_records[:10], injector.rng.uniform(0.3, 1))
            send_and_poll(day_records[10:], _MAX_LATENCY_SECONDS + 1)
            sent_counts += count_by_role(day_records)
            if group.wait_until(group.fetch_status).counters["events"] < sent_counts["events"]:
                latencies.append(math.inf)
    return latencies


def report_durations(title: str, durations: list[float], max_seconds: float) -> bool:
    """Print a summary of ``durations``, and return whether all are within ``max_seconds``."""
    summary = f"median {statistics.median(durations):.1f} s, longest {max(durations):.1f} s"
    print(f"{title}: {summary} of {len(durations)} (target: {max_seconds} s)")
    return max(durations) <= max_seconds


def run_instance_faults(clients: Sequence[str], kill_count: int, takeover_count: int, seed: int) -> bool:
    """Run the scenarios with one broker, and return whether they passed."""
    traffic = generate_kafka_traffic(seed, days=72, per_day=2000)
    has_passed = True
    with LocalBroker() as broker, tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        traffic.write_files(directory)
        if kill_count:
            injector = FaultInjector([broker], directory, clients, "chaos", seed)
            round_count = max(math.ceil(kill_count / _KILLS_PER_ROUND), _MIN_ROUND_COUNT)
            with injector.group:
                has_passed &= check_exactly_once(injector, traffic, round_count, injector.run_round)
        if takeover_count:
            injector = FaultInjector([broker], directory, clients, "timing", seed)
            failover_records = traffic.records[: _RECORDS_PER_FAILOVER * takeover_count]
            latency_records = traffic.records[len(failover_records) :][:_LATENCY_RECORD_COUNT]
            with injector.group:
                failover_times = measure_failover_times(injector, failover_records, takeover_count)
                latencies = measure_alert_latencies(injector, latency_records, failover_records)
            has_passed &= report_durations("Takeover", failover_times, _MAX_FAILOVER_SECONDS)
            has_passed &= report_durations("Alert latency", latencies, _MAX_LATENCY_SECONDS)
    return has_passed


def run_broker_failovers(clients: Sequence[str], failover_count: int, seed: int) -> bool:
    """Run the scenario with three brokers, and return whether the output was exact."""
    traffic = generate_kafka_traffic(seed, days=_DAYS_PER_BROKER_FAILOVER * failover_count, per_day=2000)
    with run_replicated_cluster() as brokers, tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        traffic.write_files(directory)
        injector = FaultInjector(brokers, directory, clients, "replicated", seed)
        with injector.group:
            # One instance of each client, so that both take part whatever the seed.
            for config_path in injector.config_paths:
                injector.group.start_instance(config_path)
            is_exact = check_exactly_once(injector, traffic, failover_count, injector.run_broker_failover)
    durations = injector.broker_failover_times
    print(f"Broker failover: median {statistics.median(durations):.1f} s, longest {max(durations):.1f} s")
    return is_exact


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--takeovers", type=int, default=6)
    parser.add_argument("--broker-failovers", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--client", choices=_CLIENTS, help="default: a random one for each instance")
    options = parser.parse_args()
    clients = [options.client] if options.client else _CLIENTS
    has_passed = True
    if options.kills or options.takeovers:
        has_passed &= run_instance_faults(clients, options.kills, options.takeovers, options.seed)
    if options.broker_failovers:
        has_passed &= run_broker_failovers(clients, options.broker_failovers, options.seed)
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
