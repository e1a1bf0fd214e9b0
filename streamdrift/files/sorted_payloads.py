"""Reads the records of a source as JSON payloads in time order, for ``streamdrift produce``."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from streamdrift.arrays import IntArray
from streamdrift.config import Config
from streamdrift.events.batch import DecodedBatch, EventBatch
from streamdrift.events.chunks import ColumnChunk
from streamdrift.events.column import Column
from streamdrift.events.roles import StreamKind
from streamdrift.files.external_sort import ExternalSorter
from streamdrift.files.field_inference import resolve_fields
from streamdrift.files.source_decoder import SourceDecoder
from streamdrift.files.sources import RecordSource
from streamdrift.times import MAX_TIMESTAMP

# The sorter takes event batches, so each payload is stored as the only feature of an event.
_PAYLOAD_COLUMN = "payload"


def read_sorted_payloads(
    data: Any, config: Config, stream: StreamKind
) -> Iterator[tuple[IntArray, list[bytes]]]:
    """Yield ``(times, payloads)`` for all records, including invalid ones. Times are in microseconds.

    ``data`` is anything that ``RecordSource`` accepts. It is read completely before the first batch.
    A record without a valid timestamp gets that of a neighboring record, or 0 if there is none.
    """
    source = RecordSource(data, config.files)
    mapping = resolve_fields(source, config, stream, required_roles=("time",))
    decoder = SourceDecoder(source, mapping.config, stream, mapping.has_timestamps)
    sorter = ExternalSorter()
    previous_time = 0
    for block, decoded in decoder.decode_blocks():
        times = _forward_fill_times(decoded, len(block), previous_time)
        if len(times):
            previous_time = times[-1]
        payloads = block.get_payloads(np.arange(len(block)))
        payloads += [record.payload for record in block.malformed_records]
        times = np.append(times, np.full(len(block.malformed_records), previous_time))
        column = Column(len(times), (ColumnChunk(pa.array(payloads, pa.binary())),))
        sorter.add(EventBatch(times, np.zeros(len(times), np.uint64), {_PAYLOAD_COLUMN: column}))
    for batch in sorter.read_range():
        yield batch.time, batch.get_feature(_PAYLOAD_COLUMN).chunks[0].array.to_pylist()


def _forward_fill_times(decoded: DecodedBatch, row_count: int, default_time: int) -> IntArray:
    """Return one time per row of a block: its own, or else that of the nearest earlier row that has one.

    Leading rows get the block's first valid time, or ``default_time`` if it has none.
    """
    has_time = decoded.events.time != MAX_TIMESTAMP
    valid_times = decoded.events.time[has_time]
    leading_time = valid_times[:1] if has_time.any() else default_time
    preceding_counts = np.searchsorted(decoded.row_indices[has_time], np.arange(row_count), "right")
    return np.append(leading_time, valid_times)[preceding_counts]
