"""Fast decoding of the record batches that kafka-python fetches.

The client builds two objects per record, which costs more than all of drift detection. Here each record
batch passes through its fetcher as a single record. The client still handles checksums, transactions and
positions, and a compiled loop then extracts only the values, offsets and timestamps.

Only this module relies on the client's private names, and it is the reason for pinning its minor version.
The record format is specified at https://kafka.apache.org/documentation/#record.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from kafka import KafkaConsumer
from kafka.errors import CorruptRecordError
from kafka.record.default_records import DefaultRecord, DefaultRecordBatch

from streamdrift.arrays import CodeArray, IntArray, jit_compile
from streamdrift.errors import InputError
from streamdrift.kafka.clients.client import KafkaBatch, Partition

_SUPPORTED_MAGIC = 2  # the record format since Kafka 0.11
# The rows of the array that _parse_record_fields fills.
_OFFSET_DELTA = 0
_TIMESTAMP_DELTA = 1
_VALUE_START = 2
_VALUE_LENGTH = 3
_FIELD_COUNT = 4


def enable_batch_passthrough(consumer: KafkaConsumer) -> None:
    """Patch ``consumer`` to return one record per record batch, whose value is a ``RawRecordBatch``."""
    create_original = consumer._fetcher.PartitionRecords

    def create_partition_records(offset: int, partition: Any, memory_records: Any, **options: Any) -> Any:
        raw_batches = _RawBatchIterator(memory_records, partition.topic)
        return create_original(offset, partition, raw_batches, **options)

    consumer._fetcher.PartitionRecords = create_partition_records


def decode_batches(
    partition: Partition, raw_batches: Sequence[RawRecordBatch], start_offset: int
) -> KafkaBatch | None:
    """Return the records at or after ``start_offset``, or ``None`` if there are none.

    There may be earlier ones, because a fetch returns the entire batch that contains its start offset.
    Raises ``CorruptRecordError`` if the bytes do not match the batches' record counts.
    """
    data = b"".join([batch.get_body() for batch in raw_batches])
    record_counts = [batch.records_count for batch in raw_batches]
    fields = np.empty((_FIELD_COUNT, sum(record_counts)), np.int64)
    if not _parse_record_fields(np.frombuffer(data, np.uint8), fields):
        raise CorruptRecordError(f"a record batch of {partition} does not match its declared record count")
    delta_bases = [batch.get_delta_bases() for batch in raw_batches]
    base_offsets, base_timestamps_ms, delta_weights = np.repeat(delta_bases, record_counts, axis=0).T
    offsets = base_offsets + fields[_OFFSET_DELTA]
    timestamps_ms = base_timestamps_ms + delta_weights * fields[_TIMESTAMP_DELTA]
    first_index = int(np.searchsorted(offsets, start_offset))
    if first_index == len(offsets):
        return None

    def decode_full_records() -> list[DefaultRecord]:
        return [record for batch in raw_batches for record in batch.decode_records()][first_index:]

    return KafkaBatch(
        partition=partition,
        values=_slice_values(data, fields[_VALUE_START, first_index:], fields[_VALUE_LENGTH, first_index:]),
        offsets=offsets[first_index:],
        record_times=timestamps_ms[first_index:] * 1000,
        get_keys=lambda: [record.key for record in decode_full_records()],
        get_headers=lambda: [record.headers for record in decode_full_records()],
    )


class RawRecordBatch(DefaultRecordBatch):  # type: ignore[misc]
    """A record batch that iterates as one record, with the batch's last offset and itself as the value."""

    __slots__ = ()
    _pos: int

    def __iter__(self) -> Iterator[DefaultRecord]:
        yield DefaultRecord(self.size_in_bytes, self.last_offset, self.max_timestamp, 0, None, self, [])

    def __next__(self) -> DefaultRecord | None:
        """Return a control batch's marker, or ``None`` if the log cleaner has removed it (KAFKA-7467)."""
        return super().__next__() if self.records_count else None

    def __len__(self) -> int:
        return self.size_in_bytes

    def get_body(self) -> memoryview:
        """Return the decompressed records, without the batch header."""
        self._maybe_uncompress()
        return memoryview(self._buffer)[self._pos :]

    def get_delta_bases(self) -> tuple[int, int, int]:
        """Return the base offset, the base timestamp in milliseconds, and the weight of timestamp deltas.

        The weight is 0 under ``LogAppendTime``, where all records have the batch's timestamp, and else 1.
        """
        if self.timestamp_type == self.LOG_APPEND_TIME:
            return self.base_offset, self.max_timestamp, 0
        return self.base_offset, self.first_timestamp, 1

    def decode_records(self) -> list[DefaultRecord]:
        """Decode all fields with the client's own parser. ``get_body`` must have been called."""
        body_start = self._pos
        records = [self._read_msg() for _ in range(self.records_count)]
        self._pos = body_start  # type: ignore[misc]  # the base class declares the slot
        return records


class _RawBatchIterator:
    """Wraps the client's ``MemoryRecords``, and converts each of its batches to a ``RawRecordBatch``."""

    def __init__(self, memory_records: Any, topic: str) -> None:
        self._memory_records = memory_records
        self._topic = topic

    def next_batch(self) -> RawRecordBatch | None:
        batch = self._memory_records.next_batch()
        if batch is not None:
            if batch.magic != _SUPPORTED_MAGIC:
                raise InputError(
                    f"the topic {self._topic} holds records in a format older than Kafka 0.11; "
                    'install the [fast] extra, and set kafka.client = "confluent"'
                )
            batch.__class__ = RawRecordBatch
        return batch


def _slice_values(data: bytes, starts: IntArray, lengths: IntArray) -> list[bytes | None]:
    """Return the values in ``data``. A negative length encodes a null value."""
    spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    return [data[start:end] if end >= start else None for start, end in spans]


@jit_compile
def _parse_record_fields(data: CodeArray, fields: IntArray) -> bool:
    """Fill ``fields`` [field, record], and return whether ``data`` holds exactly that many valid records."""
    position = 0
    for record_index in range(fields.shape[1]):
        record_length, position = _read_varint(data, position)
        record_end = position + record_length
        position += 1  # skips the attributes byte
        fields[_TIMESTAMP_DELTA, record_index], position = _read_varint(data, position)
        fields[_OFFSET_DELTA, record_index], position = _read_varint(data, position)
        key_length, position = _read_varint(data, position)
        value_length, position = _read_varint(data, position + max(key_length, 0))
        if not 0 < position <= record_end <= len(data) or value_length > record_end - position:
            return False
        fields[_VALUE_START, record_index] = position
        fields[_VALUE_LENGTH, record_index] = value_length
        position = record_end
    return position == len(data)


@jit_compile
def _read_varint(data: CodeArray, position: int) -> tuple[int, int]:
    """Return a zigzag varint and the position after it, which exceeds ``len(data)`` if it is truncated."""
    value = 0
    for shift in range(0, 64, 7):
        if not 0 <= position < len(data):
            break
        value |= (data[position] & 0x7F) << shift
        position += 1
        if data[position - 1] < 0x80:
            return (value >> 1) ^ -(value & 1), position
    return 0, len(data) + 1
