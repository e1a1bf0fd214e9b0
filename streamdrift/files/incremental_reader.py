"""Decodes a stream that the Python API receives over many calls, with one field mapping for all of them."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamdrift.arrays import IntArray
from streamdrift.config import Config
from streamdrift.events.batch import DecodedBatch, EventBatch
from streamdrift.events.decoder import EventDecoder
from streamdrift.events.record_filter import RecordFilter
from streamdrift.events.roles import StreamKind
from streamdrift.files.blocks import MAX_BLOCK_ROWS
from streamdrift.files.field_inference import resolve_fields
from streamdrift.files.source_decoder import generate_fallback_times
from streamdrift.files.sources import RecordSource
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import IncrementalReaderStateV2
from streamdrift.times import MIN_TIMESTAMP

logger = logging.getLogger("streamdrift")


@stored_as(IncrementalReaderStateV2)
@dataclass
class IncrementalReaderState:
    # The [fields] settings inferred from the first records. None until there are any.
    field_overrides: dict[str, Any] | None = None
    has_timestamps: bool = True
    record_count: int = 0


class IncrementalReader:
    """Decodes the events or the labels of one monitor. Pass a saved ``state`` to resume."""

    def __init__(
        self, config: Config, stream: StreamKind, state: IncrementalReaderState | None = None
    ) -> None:
        self.state = state or IncrementalReaderState()
        self._config = config
        self._stream = stream
        self._record_filter = RecordFilter.from_config(config, selects_missing=stream == "labels")
        self._decoder: EventDecoder | None = None

    def read_batches(self, data: Any, *, use_label_timestamps: bool = True) -> list[DecodedBatch]:
        """Decode ``data``, which is anything that ``RecordSource`` accepts.

        Row indices count from the start of ``data``, and record positions from the start of the stream.
        A label without a timestamp gets ``MAX_TIMESTAMP``. Only the first call that has records uses
        ``use_label_timestamps``; if it is false, the labels' configured time field is ignored.
        """
        source = RecordSource(data, self._config.files, f"the {self._stream}", self._record_filter)
        state = self.state
        batches = []
        row_offset = 0
        for block in source.read_blocks():
            if self._decoder is None:
                self._decoder = self._create_decoder(source, use_label_timestamps)
            numbered_block = replace(
                block,
                position_prefix=f"{self._stream} record",
                record_numbers=state.record_count + np.arange(len(block)) + 1,
            )
            fallback_times = generate_fallback_times(
                self._stream, state.has_timestamps, state.record_count, len(block)
            )
            decoded = numbered_block.decode(self._decoder, fallback_times)
            rejected = [replace(record, row=record.row + row_offset) for record in decoded.rejected]
            batches.append(DecodedBatch(decoded.events, decoded.row_indices + row_offset, rejected))
            row_offset += len(block)
            state.record_count += len(block)
        return batches

    def _create_decoder(self, source: RecordSource, use_label_timestamps: bool) -> EventDecoder:
        """Return a decoder with the stored field overrides, inferring them from ``source`` the first time."""
        if self.state.field_overrides is None:
            config = self._config
            if not use_label_timestamps:
                config = config.with_overrides("fields", label_time="")
            mapping = resolve_fields(source, config, self._stream, required_roles=("time",))
            for note in mapping.notes:
                logger.warning(note)
            self.state.field_overrides = {
                key: value
                for key, value in mapping.config.fields
                if value != getattr(self._config.fields, key)
            }
            self.state.has_timestamps = mapping.has_timestamps
        return EventDecoder(self._config.with_overrides("fields", **self.state.field_overrides), self._stream)


def locate_rejected_records(decoded: DecodedBatch) -> tuple[EventBatch, IntArray]:
    """Return the events and, for each rejected record, the number of events that precede it."""
    rejected_rows = [record.row for record in decoded.rejected]
    return decoded.events, np.searchsorted(decoded.row_indices, rejected_rows)


def sort_batches_by_time(
    batches: list[DecodedBatch], watermark: int = MIN_TIMESTAMP
) -> list[tuple[EventBatch, IntArray]]:
    """Sort the events of all ``batches`` by time. Each item has the form of ``locate_rejected_records``.

    An event before ``watermark`` stays behind the events that preceded it, so that its delay is preserved.
    """
    times = np.concatenate([np.empty(0, np.int64), *(decoded.events.time for decoded in batches)])
    if (times[1:] >= times[:-1]).all():
        return list(map(locate_rejected_records, batches))
    events = EventBatch.concat(decoded.events for decoded in batches)
    order = np.argsort(np.where(times < watermark, np.maximum.accumulate(times), times), kind="stable")
    # Rejected records have no time to sort by, so they are distributed evenly.
    rejected_count = sum(len(decoded.rejected) for decoded in batches)
    rejected_positions = np.linspace(0, len(order), rejected_count, endpoint=False).astype(int)
    sorted_batches = []
    for start in range(0, len(order), MAX_BLOCK_ROWS):
        end = start + MAX_BLOCK_ROWS
        is_in_batch = (rejected_positions >= start) & (rejected_positions < end)
        sorted_batches.append((events.take(order[start:end]), rejected_positions[is_in_batch] - start))
    return sorted_batches
