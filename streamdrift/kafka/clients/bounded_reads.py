"""Reads partitions up to end offsets that are fixed in advance."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

from streamdrift.kafka.clients.client import (
    REQUEST_TIMEOUT_SECONDS,
    KafkaBatch,
    KafkaCluster,
    OffsetQuery,
    Partition,
    PartitionReader,
    RetriableKafkaError,
)

_POLL_TIMEOUT_SECONDS = 0.05


def read_to_end(
    cluster: KafkaCluster, partition: Partition, start_offset: int = 0, end: OffsetQuery = "latest"
) -> Iterator[KafkaBatch]:
    """Yield the committed records from ``start_offset``, or from the earliest offset if that is later.

    It waits for the transactions that are already open, unless ``end`` is "stable". It may also yield a few
    later records.
    """
    start_offset = max(start_offset, cluster.get_offsets([partition], "earliest")[partition])
    end_offsets = cluster.get_offsets([partition], end)
    if start_offset < end_offsets[partition]:
        with closing(cluster.create_reader({partition: start_offset})) as reader:
            yield from read_until_offsets(reader, end_offsets)


def read_last_records(
    cluster: KafkaCluster, partitions: Sequence[Partition], offset_count: int
) -> list[KafkaBatch]:
    """Return the records in the last ``offset_count`` offsets before each partition's last stable one."""
    earliest_offsets = cluster.get_offsets(partitions, "earliest")
    stable_offsets = cluster.get_offsets(partitions, "stable")
    end_offsets = {p: stable_offsets[p] for p in partitions if earliest_offsets[p] < stable_offsets[p]}
    if not end_offsets:
        return []
    start_offsets = {p: max(earliest_offsets[p], end - offset_count) for p, end in end_offsets.items()}
    with closing(cluster.create_reader(start_offsets)) as reader:
        return list(read_until_offsets(reader, end_offsets))


def read_until_offsets(
    reader: PartitionReader,
    end_offsets: Mapping[Partition, int],
    timeout_seconds: float = REQUEST_TIMEOUT_SECONDS,
) -> Iterator[KafkaBatch]:
    """Yield batches until ``reader`` has reached ``end_offsets``, from which the caller may remove entries.

    The test uses the reader's position, because transaction markers, aborts and compaction leave offsets
    without a record. Raises ``RetriableKafkaError`` after ``timeout_seconds`` without progress.
    """
    stalled_seconds = 0.0
    while unfinished_positions := {
        partition: position
        for partition, end_offset in end_offsets.items()
        if (position := reader.get_position(partition)) < end_offset
    }:
        yield from reader.poll(_POLL_TIMEOUT_SECONDS)
        is_stalled = all(reader.get_position(p) == previous for p, previous in unfinished_positions.items())
        stalled_seconds = stalled_seconds + _POLL_TIMEOUT_SECONDS if is_stalled else 0
        if stalled_seconds > timeout_seconds:
            partition_names = ", ".join(map(str, unfinished_positions))
            raise RetriableKafkaError(
                f"reading {partition_names} made no progress for {timeout_seconds:g} s; "
                "the broker is unreachable, or a producer has left a transaction open"
            )
