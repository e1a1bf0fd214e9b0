"""The interface to Kafka. Each client library has an adapter, and the tests add an in-memory broker.

Group membership is separate from reading. A ``GroupMember`` only receives assignments and commits
transactions, and a ``PartitionReader`` reads from explicit offsets. So no record is ever fetched from a
position that a client library chose, and a rebalance cannot interleave with a read.

All reads use the ``read_committed`` isolation level. Integer times and durations are microseconds.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from streamdrift.arrays import IntArray
from streamdrift.errors import StreamdriftError
from streamdrift.formats.envelope import RecordHeaders
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.kafka import PartitionV2

type OffsetQuery = Literal["earliest", "stable", "latest"] | int  # an integer is a record timestamp
type TopicIds = Mapping[str, str | None]  # by name; None on a broker without topic ids (before Kafka 2.8)

MAX_POLL_RECORDS = 2000  # enough to amortize a poll's fixed cost, and few enough to stay in the CPU cache
MAX_POLL_BYTES = 2 << 20  # uncompressed; a poll of large records returns fewer of them
# The broker delays a fetch until one of these is reached, or a slow stream would cost one fetch per record.
FETCH_MIN_BYTES = 256 << 10
FETCH_MAX_WAIT_MS = 300
FETCH_MAX_BYTES = 1 << 20  # compressed; a fetch occupies several times as much in the client
# A broker limits the size of a batch, and not of a record. A larger record is sent as a batch of its own.
PRODUCER_BATCH_BYTES = 256 << 10
METADATA_MAX_AGE_MS = 5000  # bounds the time until the group detects an added partition
# Longer than a crashed instance's transaction stays open under the default settings.
REQUEST_TIMEOUT_SECONDS = 30
HEARTBEATS_PER_SESSION_TIMEOUT = 10


class RetriableKafkaError(StreamdriftError):
    """A call failed, and may succeed on a new connection. If it was a commit, its outcome is unknown."""


class FatalKafkaError(StreamdriftError):
    """The broker rejected the credentials, the access or the request, and would reject a retry."""


class TopicPolicyError(FatalKafkaError):
    """The broker allows this client to create topics, but not with these settings."""


@contextmanager
def explain_transaction_errors() -> Iterator[None]:
    """Add the broker's requirements to an error in initializing a transactional producer."""
    try:
        yield
    except RetriableKafkaError as error:
        raise RetriableKafkaError(
            f"the broker did not initialize transactions ({error}); it must support them, and have as many "
            "running brokers as transaction.state.log.replication.factor and transaction.state.log.min.isr"
        ) from error


def is_other_topic(first_id: str | None, second_id: str | None) -> bool:
    """Return whether two ids under one name show that the topic was recreated. An unknown id does not."""
    return bool(first_id and second_id) and first_id != second_id


@stored_as(PartitionV2)
class Partition(NamedTuple):
    topic: str
    number: int

    def __str__(self) -> str:
        return f"{self.topic}/{self.number}"


class KafkaRecord(NamedTuple):
    """A record to write."""

    topic: str
    key: bytes | None
    value: bytes | None  # None is a tombstone, which deletes the key from a compacted topic
    headers: tuple[tuple[str, bytes], ...] = ()
    partition: int | None = None  # None partitions by key, as the Java client does


@dataclass(frozen=True)
class KafkaBatch:
    """One or more records of one partition, in offset order. Keys and headers are decoded lazily."""

    partition: Partition
    values: list[bytes | None]
    offsets: IntArray  # [record]
    record_times: IntArray  # [record] Kafka's record timestamps
    get_keys: Callable[[], list[bytes | None]]
    get_headers: Callable[[], list[RecordHeaders]]

    @property
    def next_offset(self) -> int:
        """The offset after the last record."""
        return int(self.offsets[-1]) + 1

    def count_value_bytes(self) -> int:
        return sum(map(len, filter(None, self.values)))

    def drop_keys_and_headers(self) -> KafkaBatch:
        """Return a batch without references to the client's objects, so they are freed while still cached."""
        nulls: list[Any] = [None] * len(self.values)
        return replace(self, get_keys=nulls.copy, get_headers=nulls.copy)

    @staticmethod
    def concat(batches: Sequence[KafkaBatch]) -> KafkaBatch:
        """Return the records of ``batches`` as one batch, with the first one's partition."""
        values: list[bytes | None] = []
        for batch in batches:
            values += batch.values
        return KafkaBatch(
            partition=batches[0].partition,
            values=values,
            offsets=np.concatenate([batch.offsets for batch in batches]),
            record_times=np.concatenate([batch.record_times for batch in batches]),
            get_keys=lambda: [key for batch in batches for key in batch.get_keys()],
            get_headers=lambda: [headers for batch in batches for headers in batch.get_headers()],
        )


@dataclass(frozen=True)
class TopicSpec:
    """A topic to create."""

    name: str
    partition_count: int
    settings: Mapping[str, str]  # topic-level configs, such as cleanup.policy


@dataclass(frozen=True, eq=False)
class Assignment:
    """A member's partitions in one group generation. Every rebalance creates a new object."""

    partitions: frozenset[Partition]
    group_metadata: object  # the client's fencing token, captured when the partitions were assigned


class PartitionReader(Protocol):
    """Reads a fixed set of partitions, outside any consumer group."""

    def poll(self, timeout_seconds: float) -> list[KafkaBatch]:
        """Return the next batches. An out-of-range position raises ``RetriableKafkaError``; none is reset."""

    def get_position(self, partition: Partition) -> int:
        """Return the next offset to read. It also advances over transaction markers and aborted records."""

    def set_paused_partitions(self, partitions: Collection[Partition]) -> None:
        """Pause ``partitions``, and resume all others."""

    def close(self) -> None: ...


class GroupMember(Protocol):
    """A consumer group membership, with a transactional producer."""

    def poll(self, timeout_seconds: float) -> Assignment | None:
        """Keep the membership alive, and return the current assignment.

        It blocks only during a rebalance, and returns ``None`` if that outlasts ``timeout_seconds``.
        """

    def wait_for_stable_offsets(self, assignment: Assignment) -> None:
        """Wait until no previous owner of these partitions has a transaction that could still commit."""

    def commit(
        self, assignment: Assignment, records: Sequence[KafkaRecord], offsets: Mapping[Partition, int]
    ) -> None:
        """Write ``records`` and ``offsets`` in one transaction, which fails if ``assignment`` is stale.

        After a failure, only ``close`` may be called.
        """

    def close(self) -> None: ...


class KafkaCluster(Protocol):
    """A connection to the brokers. Calls raise ``RetriableKafkaError`` or ``FatalKafkaError``."""

    def get_partitions(self, topics: Collection[str]) -> dict[str, list[Partition]]:
        """Return the partitions by topic, omitting topics that do not exist."""

    def get_topic_ids(self, topics: Collection[str]) -> TopicIds:
        """Return the ids, omitting topics that do not exist. A recreated topic has a new id."""

    def describe_brokers(self) -> tuple[int, Mapping[str, str | None]]:
        """Return the number of running brokers, and the settings of one, if this client may read them."""

    def create_topic(self, spec: TopicSpec) -> None:
        """Create the topic, or raise ``TopicPolicyError``. An existing one is left unchanged."""

    def get_cleanup_policy(self, topic: str) -> str: ...

    def get_offsets(self, partitions: Collection[Partition], query: OffsetQuery) -> dict[Partition, int]:
        """Return each partition's earliest offset, end offset, or first offset at or after a timestamp.

        The end offset includes open transactions. It is also the result for a timestamp after all records.
        "stable" is the last stable offset: the first one of the oldest open transaction, or else the end.
        """

    def create_reader(self, offsets: Mapping[Partition, int]) -> PartitionReader:
        """Return a reader that starts at ``offsets``."""

    def join_group(
        self, topics: Collection[str], transactional_id: str, transaction_timeout: int
    ) -> GroupMember:
        """Subscribe to ``topics`` in the monitor's group. Aborts ``transactional_id``'s open transaction."""

    def send_records(self, records: Iterable[KafkaRecord]) -> None:
        """Write ``records`` outside any transaction, and wait until the broker has acknowledged all."""

    def close(self) -> None: ...
