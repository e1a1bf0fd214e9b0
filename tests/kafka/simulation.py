"""Deterministic simulation: real workers on the in-memory broker, in simulated time, with seeded faults."""

import heapq
import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterable

import orjson
from greenlet import getcurrent, greenlet

from streamdrift.config import Config
from streamdrift.engine.reference import Reference
from streamdrift.engine.status import AggregatorStatus
from streamdrift.kafka.clients.client import KafkaRecord, RetriableKafkaError, TopicSpec
from streamdrift.kafka.state.metadata_store import MetadataStore
from streamdrift.kafka.topics import MonitorTopics
from streamdrift.kafka.worker import Worker
from streamdrift.serving.observer import WorkerObserver
from streamdrift.times import SECOND, parse_time
from testkit.kafka_traffic import TimestampedRecord
from tests.kafka.memory_broker import MemoryBroker, MemoryCluster
from tests.kafka.null_observer import NullObserver

FAULT_TYPES = ("kill", "suspend", "error")
# On both sides of the default transaction timeout and of the broker's session timeout.
SUSPEND_DURATIONS_SECONDS = (2, 7, 13, 20)


class ProcessKilled(BaseException):
    """Simulates SIGKILL: the worker's error handlers do not catch it."""


class SimulatedInstance:
    """One instance, as a greenlet that yields to the scheduler whenever it sleeps.

    It is the worker's ``Clock`` and the clients' ``ClientHost``.
    """

    def __init__(
        self,
        simulation: ClusterSimulation,
        config: Config,
        reference: Reference | None,
        observer: WorkerObserver,
    ) -> None:
        self.unresponsive_since: int | None = None
        self.is_stopping = False
        self._simulation = simulation
        self.greenlet = greenlet(lambda: self._run_worker(config, reference, observer))

    def now(self) -> int:
        return self._simulation.time

    def sleep(self, seconds: float) -> None:
        self._simulation.schedule_wakeup(self, seconds)
        getcurrent().parent.switch()

    def inject_fault(self, fault_point: str) -> None:
        match self._simulation.sample_fault(fault_point):
            case "kill":
                raise ProcessKilled
            case "suspend":
                self.unresponsive_since = self.now()
                self.sleep(self._simulation.random.choice(SUSPEND_DURATIONS_SECONDS))
                self._simulation.broker.process_timeouts(self.now())
                self.unresponsive_since = None
            case "error":
                raise RetriableKafkaError("the broker is unreachable")

    def _run_worker(self, config: Config, reference: Reference | None, observer: WorkerObserver) -> None:
        def connect(_: Config) -> MemoryCluster:
            return MemoryCluster(self._simulation.broker, self)

        try:
            worker = Worker(config, reference, connect, self, observer)
            while not self.is_stopping:
                worker.run_iteration()
            worker.commit_pending()
            worker.close()
        except ProcessKilled:
            self.unresponsive_since = self.now()


class ClusterSimulation:
    """A broker, a monitor's instances and their scheduler. The same ``seed`` reproduces the same run.

    Changes to ``config`` and ``reference`` apply to instances that start afterwards.
    """

    def __init__(
        self, config: Config, reference: Reference | None, seed: int = 0, broker: MemoryBroker | None = None
    ) -> None:
        self.config = config
        self.reference = reference
        self.topics = MonitorTopics.from_config(config)
        self.random = random.Random(seed)
        self.broker = broker or MemoryBroker(seed)
        self.time = parse_time("2025-06-01")
        self.fault_rate = 0.0  # the probability of a fault at each fault point
        self.fault_counts: Counter[tuple[str, str]] = Counter()  # by (fault point, fault type)
        self._instances: list[SimulatedInstance] = []
        self._wakeup_heap: list[tuple[int, int, SimulatedInstance]] = []  # (time, sequence number, instance)
        self._sequence_numbers = itertools.count()

    @property
    def running_instances(self) -> list[SimulatedInstance]:
        return [each for each in self._instances if not each.greenlet.dead and not each.is_stopping]

    def start_instance(self, observer: WorkerObserver | None = None) -> SimulatedInstance:
        instance = SimulatedInstance(self, self.config, self.reference, observer or NullObserver())
        self._instances.append(instance)
        self.schedule_wakeup(instance, 0)
        return instance

    def start_instances(self, count: int) -> None:
        for _ in range(count):
            self.start_instance()

    def stop_all_instances(self) -> None:
        """Shut every instance down gracefully, and run until all have exited."""
        for instance in self._instances:
            instance.is_stopping = True
        self.run_until(lambda: all(instance.greenlet.dead for instance in self._instances))

    def schedule_wakeup(self, instance: SimulatedInstance, delay_seconds: float) -> None:
        wakeup_time = self.time + round(delay_seconds * SECOND)
        heapq.heappush(self._wakeup_heap, (wakeup_time, next(self._sequence_numbers), instance))

    def sample_fault(self, fault_point: str) -> str | None:
        """Return one of ``FAULT_TYPES`` with probability ``fault_rate``, and otherwise ``None``."""
        if self.random.random() >= self.fault_rate:
            return None
        fault_type = self.random.choice(FAULT_TYPES)
        self.fault_counts[fault_point, fault_type] += 1
        return fault_type

    def run_for(self, seconds: float) -> None:
        """Advance the simulated time. An exception in a worker propagates from this call."""
        end_time = self.time + round(seconds * SECOND)
        while self._wakeup_heap and self._wakeup_heap[0][0] <= end_time:
            self.time, _, instance = heapq.heappop(self._wakeup_heap)
            instance.greenlet.switch()
        self.time = end_time

    def run_until(self, condition: Callable[[], object], timeout_seconds: int = 300) -> None:
        """Advance the simulated time until ``condition``, which is checked once per second, is true."""
        for _ in range(timeout_seconds):
            if condition():
                return
            self.run_for(1)
        raise AssertionError(
            f"the condition is false after {timeout_seconds} simulated seconds; status: {self.read_status()}"
        )

    def set_partition_counts(self, event_partition_count: int, label_partition_count: int = 0) -> None:
        """Create the input topics, or add partitions to them."""
        partition_counts = (event_partition_count, label_partition_count)
        for topic, partition_count in zip(self.topics.input_topics, partition_counts, strict=False):
            self.broker.create_topic(TopicSpec(topic, partition_count, {}))

    def send_records(self, records: Iterable[TimestampedRecord], partition: int | None = None) -> None:
        """Append ``records`` without keys to ``partition``, or by default each to a random partition."""
        partition_counts = {name: len(self.broker.get_partitions(name)) for name in self.topics.input_topics}
        for record in records:
            topic = getattr(self.topics, record.role)
            number = self.random.randrange(partition_counts[topic]) if partition is None else partition
            self.broker.append_record(KafkaRecord(topic, None, record.payload, partition=number), self.time)

    def read_metadata_store(self) -> MetadataStore:
        metadata_store = MetadataStore(self.topics.board)
        for record in self.broker.get_committed_records(self.topics.board):
            metadata_store.add_record(record.key, record.value)
        return metadata_store

    def read_status(self) -> AggregatorStatus | None:
        status_record = self.read_metadata_store().status_record
        return status_record.status if status_record else None

    def read_counter(self, key: str) -> int:
        """Return a counter of the committed status, or 0 before the first commit."""
        status = self.read_status()
        return status.counters[key] if status else 0

    def read_messages(self, *topics: str) -> list[dict]:
        """Return the committed records of ``topics``, parsed as JSON."""
        records = (record for topic in topics for record in self.broker.get_committed_records(topic))
        return [orjson.loads(record.value) for record in records]

    def read_published_messages(self) -> list[dict]:
        return self.read_messages(self.topics.alerts, self.topics.retrain)
