"""Decodes all blocks of a ``RecordSource`` in order, with a reader thread or a subprocess where it helps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamdrift.arrays import IntArray
from streamdrift.config import Config
from streamdrift.events.batch import DecodedBatch
from streamdrift.events.decoder import EventDecoder
from streamdrift.events.positions import add_file_positions
from streamdrift.events.roles import StreamKind
from streamdrift.files.blocks import MIN_BLOCK_BYTES, RecordBlock
from streamdrift.files.concurrency import map_in_subprocess, prefetch
from streamdrift.files.external_sort import SORT_RUN_BYTES
from streamdrift.files.parquet_reader import ColumnSkipPredicate
from streamdrift.files.sources import RecordSource
from streamdrift.times import MAX_TIMESTAMP, SECOND

# For less JSON than this, starting a subprocess takes more time than it saves.
_MIN_SUBPROCESS_BYTES = 384 * 2**20


class _IndexedBlock(NamedTuple):
    first_record_index: int  # zero-based, in the whole source
    block: RecordBlock


@dataclass
class SourceDecoder:
    """Decodes ``source`` as ``stream``. ``config`` must have the field paths resolved for that source."""

    source: RecordSource
    config: Config
    stream: StreamKind
    has_timestamps: bool
    should_skip_column: ColumnSkipPredicate | None = None  # applies to Parquet files only

    def decode_blocks(self, *, use_subprocess: bool = False) -> Iterator[tuple[RecordBlock, DecodedBatch]]:
        """Return each block with its decoded events. ``use_subprocess`` applies to large JSON input only."""
        json_bytes = self.source.get_json_bytes()
        if use_subprocess and json_bytes > _MIN_SUBPROCESS_BYTES:
            results = map_in_subprocess(self._read_indexed_blocks, self._decode_block)
            return ((indexed.block, decoded) for indexed, decoded in results)
        indexed_blocks = self._read_indexed_blocks()
        # Arrow's readers release the GIL, so they gain from a thread. The JSON reader does not.
        if not json_bytes:
            indexed_blocks = prefetch(indexed_blocks, _compute_prefetch_depth)
        return ((indexed.block, self._decode_block(indexed)) for indexed in indexed_blocks)

    @cached_property
    def _decoder(self) -> EventDecoder:
        return EventDecoder(self.config, self.stream)

    def _read_indexed_blocks(self) -> Iterator[_IndexedBlock]:
        record_count = 0
        for block in self.source.read_blocks(self.should_skip_column):
            yield _IndexedBlock(record_count, block)
            record_count += len(block)

    def _decode_block(self, indexed: _IndexedBlock) -> DecodedBatch:
        fallback_times = generate_fallback_times(
            self.stream, self.has_timestamps, indexed.first_record_index, len(indexed.block)
        )
        block = indexed.block
        decoded = block.decode(self._decoder, fallback_times)
        if self.stream == "labels" or block.file_index is None:
            return decoded
        row_numbers = block.record_numbers[decoded.row_indices]
        return replace(decoded, events=add_file_positions(decoded.events, block.file_index, row_numbers))


def _compute_prefetch_depth(indexed: _IndexedBlock) -> int:
    """Return the number of such blocks in one sort run, so that reading continues while a run is sorted."""
    records = indexed.block.records
    block_bytes = records.get_total_buffer_size() if isinstance(records, pa.Table) else SORT_RUN_BYTES
    return SORT_RUN_BYTES // max(block_bytes, MIN_BLOCK_BYTES)


def generate_fallback_times(
    stream: StreamKind, has_timestamps: bool, first_record_index: int, record_count: int
) -> IntArray | None:
    """Return the times, in microseconds, for records without a timestamp, or None to reject such records.

    Labels get ``MAX_TIMESTAMP``, which is later replaced by the time of their event. Events get their
    record index in seconds, but only in a source that has no time field.
    """
    if stream == "labels":
        return np.full(record_count, MAX_TIMESTAMP)
    if has_timestamps:
        return None
    return np.arange(first_record_index, first_record_index + record_count) * SECOND
