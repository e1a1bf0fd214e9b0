"""A worker on a real broker that runs in the test's own thread, with its HTTP probes."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from typing import Self

import orjson
from kafka import KafkaAdminClient

from streamdrift.config import parse_config
from streamdrift.kafka.clients.client import KafkaRecord, TopicSpec
from streamdrift.kafka.clients.connection import connect_cluster
from streamdrift.kafka.clock import WallClock
from streamdrift.kafka.topics import MonitorTopics, create_missing_topics
from streamdrift.kafka.worker import Worker
from streamdrift.serving.monitor_observer import MonitorObserver
from streamdrift.serving.server import MonitorHttpServer
from testkit.kafka_instances import read_committed_records
from testkit.kafka_traffic import TimestampedRecord
from tests.kafka.scenario import KafkaScenario, select_stable_events

_TIMEOUT_SECONDS = 90


class LiveMonitor:
    """A context manager. The events topic has one partition, and there is no labels topic."""

    def __init__(self, scenario: KafkaScenario, name: str, **kafka_settings: object) -> None:
        kafka_settings = {"start": "earliest", "commit_interval": "200ms", **kafka_settings}
        self.config = parse_config(
            {"name": name, "kafka": kafka_settings, "reference": {"path": "reference.jsonl"}}
        )
        self.topics = MonitorTopics.from_config(self.config)
        self.events = select_stable_events(scenario)
        self.observer = MonitorObserver(name)
        self._reference = scenario.reference
        self._worker: Worker | None = None
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        enter = self._exit_stack.enter_context
        self.cluster = enter(closing(connect_cluster(self.config)))
        self.admin = enter(KafkaAdminClient(bootstrap_servers=self.config.kafka.bootstrap_servers))
        self._server = enter(MonitorHttpServer("127.0.0.1", 0, [self.observer]))
        self.create_events_topic()
        return self

    def __exit__(self, *_: object) -> None:
        with self._exit_stack:
            if self._worker:
                self._worker.close()

    def create_events_topic(self) -> None:
        create_missing_topics(self.cluster, [TopicSpec(self.topics.events, 1, {})])

    def delete_topic(self, topic: str) -> None:
        self.admin.delete_topics([topic])
        while self.cluster.get_partitions([topic]):
            time.sleep(0.05)

    def send_records(self, records: Iterable[TimestampedRecord]) -> None:
        self.cluster.send_records(KafkaRecord(self.topics.events, None, each.payload) for each in records)

    def run_until(self, condition: Callable[[], object]) -> None:
        """Start the worker if it is stopped, and run it until ``condition`` is true."""
        self._worker = self._worker or Worker(
            self.config, self._reference, connect_cluster, WallClock(), self.observer
        )
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, self.observer.snapshot
            self._worker.run_iteration()

    def run_until_counted(self, event_count: int) -> None:
        self.run_until(lambda: self.get_counter("events") >= event_count)
        assert self.get_counter("events") == event_count

    def stop_worker(self) -> None:
        self._worker.commit_pending()
        self._worker.close()
        self._worker = None

    def get_counter(self, name: str) -> int:
        status = self.observer.snapshot.status
        return status.counters[name] if status else 0

    def get_probe(self, path: str) -> tuple[int, str]:
        response = self._server.build_response(path, "localhost", "")
        return response.status, response.body.decode()

    def read_messages(self, topic: str) -> list[dict]:
        records = read_committed_records(self.config.kafka.bootstrap_servers, topic)
        return [orjson.loads(record.value) for record in records]
