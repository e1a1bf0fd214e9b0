"""``RecordBlock``, the unit that every file reader yields, and the size limits of blocks and batches."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from streamdrift.arrays import IntArray
from streamdrift.errors import InputError
from streamdrift.events.batch import DecodedBatch, RejectedRecord
from streamdrift.events.decoder import EventDecoder, serialize_payload, serialize_table_rows
from streamdrift.events.field_collector import FieldCollector
from streamdrift.events.record_filter import RecordFilter

MIN_BLOCK_BYTES = 8 * 2**20
_MAX_BLOCK_BYTES = 32 * 2**20
MAX_BLOCK_ROWS = 20_000
# Each column of a block has a fixed decoding cost, which this many rows amortize.
_TARGET_BLOCK_ROWS = 5_000

_MIN_BATCH_ROWS = 100
# With a lower limit, the aggregator's fixed cost per batch is significant for narrow rows.
MAX_BATCH_ROWS = 240_000
# Several batches are in memory at once.
_MAX_BATCH_BYTES = 24 * 2**20


def compute_block_bytes(row_bytes: float) -> int:
    """Return the target size of a block whose rows take ``row_bytes`` each.

    Wide rows get larger blocks. Otherwise the cost per event would be quadratic in the column count.
    """
    return int(np.clip(_TARGET_BLOCK_ROWS * row_bytes, MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES))


def compute_batch_rows(row_bytes: float) -> int:
    """Return the target row count of a batch for the engine, given the bytes per row."""
    return int(np.clip(_MAX_BATCH_BYTES / row_bytes, _MIN_BATCH_ROWS, MAX_BATCH_ROWS))


def _take_rows(table: pa.Table, indices: IntArray) -> pa.Table:
    """Return the rows at the ascending ``indices``."""
    if len(indices) == table.num_rows:
        return table
    try:
        return table.take(indices)
    except pa.ArrowNotImplementedError:  # for string views, which Polars produces
        runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
        slices = [table.slice(run[0], len(run)) for run in runs if len(run)]
        return pa.concat_tables([table.slice(0, 0), *slices])


@dataclass(frozen=True)
class RecordBlock:
    """Consecutive records of a source, read but not yet decoded."""

    position_prefix: str  # precedes a record number in error messages, such as "events.csv row"
    record_numbers: IntArray  # [record] one-based line or row number
    records: pa.Table | list[Any]  # a table, JSON payloads, or the caller's dicts
    # Lines that could not be parsed as rows. They are not among ``records``.
    malformed_records: list[RejectedRecord] = field(default_factory=list)
    file_index: int | None = None  # in ``RecordSource.file_names``; None for in-memory data

    def __len__(self) -> int:
        return len(self.record_numbers)

    def take_first(self, row_count: int) -> RecordBlock:
        """Return a block of the first ``row_count`` records, without the malformed ones."""
        return RecordBlock(self.position_prefix, self.record_numbers[:row_count], self.records[:row_count])

    def apply_filter(self, record_filter: RecordFilter) -> RecordBlock:
        """Return a block of the records that ``record_filter`` selects, and of all malformed ones."""
        if isinstance(self.records, pa.Table):
            indices = record_filter.select_table_rows(self.records)
            records = _take_rows(self.records, indices)
        else:
            has_payloads = bool(self.records) and isinstance(self.records[0], bytes)
            select = record_filter.select_payloads if has_payloads else record_filter.select_objects
            indices = select(self.records)
            records = list(map(self.records.__getitem__, indices.tolist()))
        malformed_records = [
            replace(record, row=int(np.searchsorted(indices, record.row)))
            for record in self.malformed_records
        ]
        record_numbers = self.record_numbers[indices]
        return replace(
            self, record_numbers=record_numbers, records=records, malformed_records=malformed_records
        )

    def collect_fields(self, decoder: EventDecoder) -> FieldCollector:
        """Parse the records and group their values by field path."""
        if isinstance(self.records, pa.Table):
            try:
                return decoder.collect_table_fields(self.records)
            except InputError as error:
                source_name = self.position_prefix.removesuffix("row").strip() or "the table"
                raise InputError(f"{source_name}: {error}") from None
        if self.records and isinstance(self.records[0], bytes):
            return decoder.collect_payload_fields(self.records)
        return decoder.collect_object_fields(self.records)

    def decode(self, decoder: EventDecoder, fallback_times: IntArray | None) -> DecodedBatch:
        """Decode the records. Each rejected one gets its position in the source and its payload.

        ``fallback_times`` has one time per record, in microseconds, for records without a timestamp.
        If it is None, such records are rejected.
        """
        decoded = decoder.build_batch(self.collect_fields(decoder), fallback_times, lambda row: b"")
        located_records = self.reject_rows([record.row for record in decoded.rejected], "")
        rejected = [
            replace(located, cause=record.cause)
            for located, record in zip(located_records, decoded.rejected, strict=True)
        ]
        return replace(decoded, rejected=[*self.malformed_records, *rejected])

    def reject_rows(self, row_indices: list[int], cause: str) -> list[RejectedRecord]:
        """Return a ``RejectedRecord`` with ``cause`` for each of the zero-based ``row_indices``."""
        payloads = self.get_payloads(np.array(row_indices, np.int64))
        return [
            RejectedRecord(f"{self.position_prefix} {self.record_numbers[row]}", cause, payload, row)
            for row, payload in zip(row_indices, payloads, strict=True)
        ]

    def get_payloads(self, row_indices: IntArray) -> list[bytes]:
        """Return the records at ``row_indices`` as JSON, without line terminators."""
        if not len(row_indices):
            return []
        if isinstance(self.records, pa.Table):
            return serialize_table_rows(self.records, row_indices)
        records = (self.records[row] for row in row_indices.tolist())
        return [
            record.rstrip(b"\r\n") if isinstance(record, bytes) else serialize_payload(record)
            for record in records
        ]
