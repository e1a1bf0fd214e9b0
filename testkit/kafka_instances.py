"""Starts and controls ``streamdrift run`` processes on a real broker, and reads what they publish."""

import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import cycle
from pathlib import Path
from typing import Any, Self

import orjson
from confluent_kafka import Producer
from kafka import KafkaConsumer, TopicPartition

from streamdrift.config import load_config
from streamdrift.engine.status import AggregatorStatus
from streamdrift.kafka.clients.client import Partition, RetriableKafkaError, TopicSpec
from streamdrift.kafka.clients.connection import connect_cluster
from streamdrift.kafka.state.metadata_store import MetadataStore
from streamdrift.kafka.topics import MonitorTopics, create_missing_topics
from streamdrift.times import parse_time
from testkit.engine_driver import remove_positions

type MessageDict = dict[str, Any]
type Instance = subprocess.Popen[bytes]

CLI_COMMAND = (sys.executable, "-c", "from streamdrift.cli.main import main; main(prog_name='streamdrift')")

# Below the capacity of the producer's queue.
_FLUSH_INTERVAL_RECORDS = 50_000
_LOG_TAIL_CHARACTERS = 3000
# The log key that an instance writes on each assignment. Its value is whether the instance is the leader.
_LEADER_LOG_KEY = "judge="


def write_config(path: Path, settings: Mapping[str, object]) -> Path:
    """Write a TOML file from dotted keys such as ``kafka.client``, and return ``path``."""
    path.write_text("".join(f"{key} = {orjson.dumps(value).decode()}\n" for key, value in settings.items()))
    return path


def run_cli(*arguments: object) -> str:
    """Run a ``streamdrift`` command that must succeed, and return its standard output."""
    result = subprocess.run([*CLI_COMMAND, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise AssertionError(f"streamdrift {arguments[0]} exited with {result.returncode}:\n{result.stderr}")
    return result.stdout


def read_replay_messages(output_directory: Path) -> list[MessageDict]:
    """Return the alerts and then the retrain signals that ``replay`` wrote."""
    paths = (output_directory / "alerts.jsonl", output_directory / "retrain.jsonl")
    return [orjson.loads(line) for path in paths for line in path.read_bytes().splitlines()]


def group_by_incident(
    messages: Iterable[MessageDict], end_time: int
) -> dict[tuple[str, bool], list[MessageDict]]:
    """Group the messages before ``end_time`` by incident and topic, the scope of the ordering guarantee.

    The examples lose their positions, which are offsets in a topic but rows in a file. Their ids stay.
    """
    groups: dict[tuple[str, bool], list[MessageDict]] = {}
    for message in messages:
        if parse_time(message["time"]) < end_time:
            is_retrain_signal = "retrain" in message["type"]
            groups.setdefault((message["subject"], is_retrain_signal), []).append(remove_positions(message))
    return groups


def count_duplicate_messages(messages: Iterable[MessageDict]) -> int:
    return sum(count - 1 for count in Counter(message["id"] for message in messages).values())


def read_committed_records(broker_address: str, topic: str) -> list[Any]:
    """Read a whole topic with a plain ``read_committed`` consumer, independently of streamdrift's clients."""
    with KafkaConsumer(
        bootstrap_servers=broker_address, isolation_level="read_committed", fetch_max_wait_ms=50
    ) as consumer:
        partitions = [TopicPartition(topic, index) for index in consumer.partitions_for_topic(topic)]
        consumer.assign(partitions)
        consumer.seek_to_beginning()
        end_offsets = consumer.end_offsets(partitions)
        records = []
        while any(consumer.position(partition) < offset for partition, offset in end_offsets.items()):
            records += [record for batch in consumer.poll(100).values() for record in batch]
        return records


class InstanceGroup:
    """The instances of one monitor. As a context manager, it kills them on exit."""

    def __init__(self, config_path: Path) -> None:
        self.config_path = config_path
        self.config = load_config(config_path)
        self.topics = MonitorTopics.from_config(self.config)
        self.cluster = connect_cluster(self.config)
        self.metadata_store = MetadataStore(self.topics.board)
        self.instances: list[Instance] = []
        self._log_paths: dict[int, Path] = {}
        self._producer = Producer(
            {
                "bootstrap.servers": self.config.kafka.bootstrap_servers,
                "enable.idempotence": True,
                "compression.type": "lz4",
                "log_level": 0,
            }
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with closing(self.cluster):
            for instance in list(self.instances):
                self.kill_instance(instance)

    def create_input_topics(self, event_partition_count: int, label_partition_count: int = 0) -> None:
        """Create the events topic, and the labels topic if the config has one."""
        counts = zip(self.topics.input_topics, (event_partition_count, label_partition_count), strict=False)
        create_missing_topics(self.cluster, [TopicSpec(topic, count, {}) for topic, count in counts])

    def send_records(self, records: Iterable[tuple[str, bytes]]) -> None:
        """Produce ``(role, payload)`` records without keys, round-robin over the current partitions."""
        partition_cycles: dict[str, Iterator[Partition]] = {}
        for topic, partitions in self.cluster.get_partitions(self.topics.input_topics).items():
            partition_cycles[self.topics.get_stream(partitions[0])] = cycle(partitions)
            # Refresh the producer's metadata, in case a partition was added.
            self._producer.list_topics(topic, 30)
        for record_count, (role, payload) in enumerate(records, start=1):
            topic, partition_index = next(partition_cycles[role])
            self._producer.produce(topic, payload, partition=partition_index)
            if record_count % _FLUSH_INTERVAL_RECORDS == 0:
                self._producer.flush()
        undelivered_count = self._producer.flush(120)
        assert undelivered_count == 0, f"{undelivered_count} records were not delivered within 120 s"

    def start_instance(self, *config_paths: Path, source_directory: Path | None = None) -> Instance:
        """Start ``streamdrift run`` with ``config_paths``, or with the group's config if there are none.

        ``source_directory`` is a checkout of another version to run.
        """
        options = [f"--config={path}" for path in config_paths or [self.config_path]]
        log_path = self.config_path.with_name(f"instance-{len(self._log_paths)}.log")
        with log_path.open("wb") as log_file:
            instance = subprocess.Popen(
                [*CLI_COMMAND, "run", *options], stdout=log_file, stderr=log_file, cwd=source_directory
            )
        self._log_paths[instance.pid] = log_path
        self.instances.append(instance)
        return instance

    def kill_instance(self, instance: Instance) -> None:
        instance.kill()
        instance.wait()
        self.instances.remove(instance)

    def stop_instance(self, instance: Instance) -> int:
        """Send SIGTERM, and return the exit code."""
        instance.terminate()
        exit_code = instance.wait(30)
        self.instances.remove(instance)
        return exit_code

    def read_log(self, instance: Instance) -> str:
        return self._log_paths[instance.pid].read_text()

    def has_assignment(self, instance: Instance) -> bool:
        return _LEADER_LOG_KEY in self.read_log(instance)

    def is_leader(self, instance: Instance) -> bool:
        return self.read_log(instance).rpartition(_LEADER_LOG_KEY)[2].startswith("True")

    def fetch_status(self) -> AggregatorStatus | None:
        """Return the leader's latest published status, or ``None`` before the first."""
        if self.cluster.get_partitions([self.topics.board]):
            # A topic that an instance has just created may not be readable yet.
            with suppress(RetriableKafkaError):
                self.metadata_store.read_updates(self.cluster)
        record = self.metadata_store.status_record
        return record.status if record else None

    def wait_until[T](self, condition: Callable[[], T | None], timeout_seconds: float = 120) -> T:
        """Return the first truthy result of ``condition``. Fail on timeout or if an instance exits."""
        deadline = time.monotonic() + timeout_seconds
        while not (result := condition()):
            if any(instance.poll() is not None for instance in self.instances):
                raise AssertionError(f"an instance exited unexpectedly\n{self._format_diagnostics()}")
            if time.monotonic() > deadline:
                raise AssertionError(f"timed out after {timeout_seconds} s\n{self._format_diagnostics()}")
            time.sleep(0.2)
        return result

    def wait_for_counts(self, timeout_seconds: float = 120, **min_counts: int) -> AggregatorStatus:
        """Return the first status whose counters have reached ``min_counts``."""

        def fetch_matching_status() -> AggregatorStatus | None:
            status = self.fetch_status()
            if status and all(status.counters[name] >= count for name, count in min_counts.items()):
                return status
            return None

        return self.wait_until(fetch_matching_status, timeout_seconds)

    def read_published_messages(self) -> list[MessageDict]:
        """Return the committed alerts and then the committed retrain signals."""
        return [
            orjson.loads(record.value)
            for topic in (self.topics.alerts, self.topics.retrain)
            for record in read_committed_records(self.config.kafka.bootstrap_servers, topic)
        ]

    def _format_diagnostics(self) -> str:
        paths = self._log_paths.values()
        logs = (f"--- {path.name}\n{path.read_text()[-_LOG_TAIL_CHARACTERS:]}" for path in paths)
        return "\n".join([f"status: {self.fetch_status()}", *logs])
