"""An in-memory ``KafkaCluster`` with transactions, markers, compaction, retention and one consumer group.

It implements the broker behavior that the worker relies on. ``clients/test_client_contract.py`` runs the
same tests on it as on the real clients.
"""

import itertools
import random
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal, NamedTuple, Protocol
from zlib import crc32

import numpy as np

from streamdrift.kafka.clients.client import (
    REQUEST_TIMEOUT_SECONDS,
    Assignment,
    KafkaBatch,
    KafkaRecord,
    OffsetQuery,
    Partition,
    RetriableKafkaError,
    TopicIds,
    TopicSpec,
)
from streamdrift.times import SECOND

SESSION_TIMEOUT = 10 * SECOND
MAX_RECORD_BYTES = 1_000_000  # about a real broker's default limit

_get_offset = attrgetter("offset")


class ClientHost(Protocol):
    """The process in which a client runs."""

    unresponsive_since: int | None  # set while it is killed or suspended, and so sends no heartbeats

    def now(self) -> int: ...

    def sleep(self, seconds: float) -> None: ...

    def inject_fault(self, fault_point: str) -> None:
        """Called at each point where a client operation can fail. It may sleep or raise."""


@dataclass(eq=False)
class MemoryTransaction:
    id: str
    deadline: int
    state: Literal["open", "committed", "aborted"] = "open"
    first_offsets: dict[Partition, int] = field(default_factory=dict)  # of its records, by partition
    offset_partitions: Collection[Partition] = ()  # the partitions whose group offsets it commits


class MemoryLogEntry(NamedTuple):
    offset: int
    time: int
    record: KafkaRecord
    transaction: MemoryTransaction | None

    @property
    def is_committed(self) -> bool:
        return not self.transaction or self.transaction.state == "committed"


@dataclass
class PartitionLog:
    entries: list[MemoryLogEntry] = field(default_factory=list)
    start_offset: int = 0
    end_offset: int = 0


class MemoryBroker:
    """The broker's state. ``seed`` determines the assignments, fetch sizes and compaction points."""

    def __init__(self, seed: int = 0) -> None:
        self.random = random.Random(seed)
        self.topics: dict[str, TopicSpec] = {}
        self.topic_ids: dict[str, str | None] = {}
        self._topic_numbers = itertools.count()
        self.partition_logs: dict[Partition, PartitionLog] = {}
        self.open_transactions: list[MemoryTransaction] = []
        self.members: list[MemoryMember] = []
        self.rejoined_members: list[MemoryMember] | None = None  # a list while the group is rebalancing
        self.generation = 0
        self.fetch_sizes = [1, 7, 300, 5000]  # in offsets; each fetch draws one

    def create_topic(self, spec: TopicSpec) -> None:
        """Create the topic, or add partitions to it if it has fewer than ``spec.partition_count``."""
        self.topics.setdefault(spec.name, spec)
        self.topic_ids.setdefault(spec.name, f"id-{next(self._topic_numbers)}")
        for number in range(spec.partition_count):
            self.partition_logs.setdefault(Partition(spec.name, number), PartitionLog())
        if any(spec.name in member.topics for member in self.members):
            self.start_rebalance()

    def delete_topic(self, topic: str) -> None:
        for partition in self.get_partitions(topic):
            del self.partition_logs[partition]
        del self.topics[topic]
        del self.topic_ids[topic]

    def get_log(self, partition: Partition) -> PartitionLog:
        if partition not in self.partition_logs:
            raise RetriableKafkaError("unknown topic or partition")
        return self.partition_logs[partition]

    def truncate_log(self, partition: Partition, end_offset: int) -> None:
        """Remove the records from ``end_offset``, as an unclean leader election does."""
        log = self.partition_logs[partition]
        log.end_offset = end_offset
        log.entries = [entry for entry in log.entries if entry.offset < end_offset]

    def get_partitions(self, topic: str) -> list[Partition]:
        return [partition for partition in self.partition_logs if partition.topic == topic]

    def append_record(
        self, record: KafkaRecord, now: int, transaction: MemoryTransaction | None = None
    ) -> None:
        partition_number = record.partition
        if partition_number is None:
            partition_number = crc32(record.key or b"") % len(self.get_partitions(record.topic))
        assert len(record.value or b"") < MAX_RECORD_BYTES, "the value exceeds a broker's default limit"
        partition = Partition(record.topic, partition_number)
        log = self.partition_logs[partition]
        if transaction:
            transaction.first_offsets.setdefault(partition, log.end_offset)
        log.entries.append(MemoryLogEntry(log.end_offset, now, record, transaction))
        log.end_offset += 1

    def end_transaction(self, transaction: MemoryTransaction, state: Literal["committed", "aborted"]) -> None:
        transaction.state = state
        self.open_transactions.remove(transaction)
        for partition in transaction.first_offsets:
            self.partition_logs[partition].end_offset += 1  # the transaction marker

    def get_last_stable_offset(self, partition: Partition) -> int:
        end_offset = self.partition_logs[partition].end_offset
        open_offsets = (each.first_offsets.get(partition, end_offset) for each in self.open_transactions)
        return min([end_offset, *open_offsets])

    def get_committed_records(self, topic: str) -> list[KafkaRecord]:
        logs = (self.partition_logs[partition] for partition in self.get_partitions(topic))
        return [entry.record for log in logs for entry in log.entries if entry.is_committed]

    def compact_logs(self) -> None:
        """Keep only each key's last record before a random offset, as the log cleaner may at any time."""
        for partition, log in self.partition_logs.items():
            if self.topics[partition.topic].settings.get("cleanup.policy") != "compact":
                continue
            cleaner_offset = self.random.randint(0, self.get_last_stable_offset(partition))
            last_entries = {
                entry.record.key: entry
                for entry in log.entries
                if entry.offset < cleaner_offset and entry.is_committed
            }
            clean_entries = [entry for entry in last_entries.values() if entry.record.value is not None]
            dirty_entries = [entry for entry in log.entries if entry.offset >= cleaner_offset]
            log.entries = sorted(clean_entries, key=_get_offset) + dirty_entries

    def delete_records_before(self, partition: Partition, offset: int) -> None:
        log = self.partition_logs[partition]
        log.start_offset = offset
        log.entries = [entry for entry in log.entries if entry.offset >= offset]

    def process_timeouts(self, now: int) -> None:
        """Abort expired transactions, and evict members whose session has expired."""
        for transaction in list(self.open_transactions):
            if now > transaction.deadline:
                self.end_transaction(transaction, "aborted")
        for member in list(self.members):
            unresponsive_since = member.host.unresponsive_since
            if unresponsive_since is not None and now - unresponsive_since > SESSION_TIMEOUT:
                self.remove_member(member)

    def remove_member(self, member: MemoryMember) -> None:
        if member in self.members:
            self.members.remove(member)
            self.start_rebalance()

    def start_rebalance(self) -> None:
        self.rejoined_members = self.rejoined_members or []

    def handle_heartbeat(self, member: MemoryMember) -> None:
        """Run the eager rebalance protocol: all members lose their partitions before any is reassigned."""
        if member not in self.members:
            self.members.append(member)
            self.start_rebalance()
        if self.rejoined_members is None:
            return
        member.assignment = None
        self.rejoined_members.append(member)
        if all(each in self.rejoined_members for each in self.members):
            self._complete_rebalance()

    def is_fenced(self, member: MemoryMember, assignment: Assignment) -> bool:
        return member not in self.members or assignment.group_metadata != self.generation

    def has_pending_offsets(self, partitions: frozenset[Partition]) -> bool:
        return any(partitions.intersection(each.offset_partitions) for each in self.open_transactions)

    def _complete_rebalance(self) -> None:
        self.generation += 1
        self.rejoined_members = None
        partitions_by_member: dict[MemoryMember, set[Partition]] = {member: set() for member in self.members}
        for partition in self.partition_logs:
            if subscribers := [member for member in self.members if partition.topic in member.topics]:
                partitions_by_member[self.random.choice(subscribers)].add(partition)
        for member, partitions in partitions_by_member.items():
            member.assignment = Assignment(frozenset(partitions), self.generation)


@dataclass
class MemoryCluster:
    """A ``KafkaCluster``: the connection of ``host`` to ``broker``."""

    broker: MemoryBroker
    host: ClientHost

    def get_partitions(self, topics: Collection[str]) -> dict[str, list[Partition]]:
        return {topic: self.broker.get_partitions(topic) for topic in topics if topic in self.broker.topics}

    def get_topic_ids(self, topics: Collection[str]) -> TopicIds:
        return {topic: self.broker.topic_ids[topic] for topic in topics if topic in self.broker.topics}

    def describe_brokers(self) -> tuple[int, Mapping[str, str | None]]:
        return 1, {}

    def create_topic(self, spec: TopicSpec) -> None:
        if spec.name not in self.broker.topics:
            self.broker.create_topic(spec)

    def get_cleanup_policy(self, topic: str) -> str:
        return self.broker.topics[topic].settings.get("cleanup.policy", "delete")

    def get_offsets(self, partitions: Collection[Partition], query: OffsetQuery) -> dict[Partition, int]:
        def find_offset(partition: Partition) -> int:
            log = self.broker.get_log(partition)
            if query == "stable":
                return self.broker.get_last_stable_offset(partition)
            if isinstance(query, int):
                return next((entry.offset for entry in log.entries if entry.time >= query), log.end_offset)
            return log.start_offset if query == "earliest" else log.end_offset

        return {partition: find_offset(partition) for partition in partitions}

    def create_reader(self, offsets: Mapping[Partition, int]) -> MemoryReader:
        self.host.inject_fault("opening a reader")
        return MemoryReader(self.broker, self.host, dict(offsets))

    def join_group(
        self, topics: Collection[str], transactional_id: str, transaction_timeout: int
    ) -> MemoryMember:
        for transaction in list(self.broker.open_transactions):
            if transaction.id == transactional_id:
                self.broker.end_transaction(transaction, "aborted")
        return MemoryMember(self.broker, self.host, topics, transactional_id, transaction_timeout)

    def send_records(self, records: Iterable[KafkaRecord]) -> None:
        for record in records:
            self.broker.append_record(record, self.host.now())

    def close(self) -> None:
        pass


@dataclass
class MemoryReader:
    """A ``PartitionReader``. Each poll returns a random number of records from a random set of partitions."""

    broker: MemoryBroker
    host: ClientHost
    positions: dict[Partition, int]
    paused_partitions: Collection[Partition] = ()

    def poll(self, timeout_seconds: float) -> list[KafkaBatch]:
        has_records = bool(self.get_readable_partitions())
        self.host.sleep(0.01 if has_records else max(timeout_seconds, 0.001))
        if has_records:
            self.host.inject_fault("polling")
        readable_partitions = self.get_readable_partitions()
        readable_count = len(readable_partitions)
        fetched_count = self.broker.random.randint(min(readable_count, 1), readable_count)
        fetched_partitions = self.broker.random.sample(readable_partitions, fetched_count)
        return [batch for partition in fetched_partitions if (batch := self._fetch_batch(partition))]

    def get_position(self, partition: Partition) -> int:
        return self.positions[partition]

    def set_paused_partitions(self, partitions: Collection[Partition]) -> None:
        self.paused_partitions = partitions

    def close(self) -> None:
        pass

    def get_readable_partitions(self) -> list[Partition]:
        """Return the unpaused partitions whose position is before their last stable offset."""
        self.broker.process_timeouts(self.host.now())
        readable_partitions = []
        for partition, position in self.positions.items():
            if partition in self.paused_partitions:
                continue
            log = self.broker.get_log(partition)
            if not log.start_offset <= position <= log.end_offset:
                raise RetriableKafkaError("offset out of range")
            if position < self.broker.get_last_stable_offset(partition):
                readable_partitions.append(partition)
        return readable_partitions

    def _fetch_batch(self, partition: Partition) -> KafkaBatch | None:
        log = self.broker.partition_logs[partition]
        start_offset = self.positions[partition]
        fetch_size = self.broker.random.choice(self.broker.fetch_sizes)
        end_offset = min(self.broker.get_last_stable_offset(partition), start_offset + fetch_size)
        self.positions[partition] = end_offset
        start_index = bisect_left(log.entries, start_offset, key=_get_offset)
        end_index = bisect_left(log.entries, end_offset, key=_get_offset)
        entries = [entry for entry in log.entries[start_index:end_index] if entry.is_committed]
        if not entries:
            return None
        return KafkaBatch(
            partition=partition,
            values=[entry.record.value for entry in entries],
            offsets=np.array([entry.offset for entry in entries]),
            record_times=np.array([entry.time for entry in entries]),
            get_keys=lambda: [entry.record.key for entry in entries],
            get_headers=lambda: [entry.record.headers for entry in entries],
        )


@dataclass(eq=False)
class MemoryMember:
    """A ``GroupMember`` with a fault point at every stage of a transaction."""

    broker: MemoryBroker
    host: ClientHost
    topics: Collection[str]
    transactional_id: str
    transaction_timeout: int
    assignment: Assignment | None = None

    def poll(self, timeout_seconds: float) -> Assignment | None:
        self.broker.process_timeouts(self.host.now())
        self.broker.handle_heartbeat(self)
        if not self.assignment:
            self.host.sleep(timeout_seconds)
        return self.assignment

    def wait_for_stable_offsets(self, assignment: Assignment) -> None:
        deadline = self.host.now() + REQUEST_TIMEOUT_SECONDS * SECOND
        while self.broker.has_pending_offsets(assignment.partitions):
            if self.host.now() > deadline:
                raise RetriableKafkaError("unstable offsets")
            self.host.sleep(0.5)
            self.broker.process_timeouts(self.host.now())

    def commit(
        self, assignment: Assignment, records: Sequence[KafkaRecord], offsets: Mapping[Partition, int]
    ) -> None:
        self.host.inject_fault("before a transaction")
        transaction = MemoryTransaction(self.transactional_id, self.host.now() + self.transaction_timeout)
        self.broker.open_transactions.append(transaction)
        split_index = self.broker.random.randint(0, len(records))
        self._append_records(records[:split_index], transaction)
        self._inject_transaction_fault("between records", transaction)
        self._append_records(records[split_index:], transaction)
        self._inject_transaction_fault("before the offsets", transaction)
        if offsets and self.broker.is_fenced(self, assignment):
            self.broker.end_transaction(transaction, "aborted")
            raise RetriableKafkaError("illegal generation")
        transaction.offset_partitions = set(offsets)
        self._inject_transaction_fault("before the commit", transaction)
        self.broker.end_transaction(transaction, "committed")
        self.host.inject_fault("after the commit")

    def close(self) -> None:
        self.broker.remove_member(self)

    def _append_records(self, records: Sequence[KafkaRecord], transaction: MemoryTransaction) -> None:
        for record in records:
            self.broker.append_record(record, self.host.now(), transaction)

    def _inject_transaction_fault(self, fault_point: str, transaction: MemoryTransaction) -> None:
        self.host.inject_fault(fault_point)
        self.broker.process_timeouts(self.host.now())
        if transaction.state != "open":
            raise RetriableKafkaError("the transaction timed out")
