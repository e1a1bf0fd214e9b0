"""Reads large Parquet files that are already in time order, without an external sort.

The first pass reads only the timestamps and checks their order. Later passes read all columns. This avoids
writing every value to a temporary file, and lets Arrow read while the aggregator runs.
"""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from streamdrift.config.fields import FEATURES_PREFIX
from streamdrift.errors import InputError
from streamdrift.events.batch import DecodedBatch, EventBatch, casefold_name
from streamdrift.files.blocks import RecordBlock
from streamdrift.files.external_sort import is_sorted_by_time, slice_time_range
from streamdrift.files.source_decoder import SourceDecoder
from streamdrift.times import MIN_TIMESTAMP


class SortRequiredError(Exception):
    """The first pass found events out of order, or a rejected record, whose payload needs all columns."""


class TwoPassReader:
    """Has the interface of ``ExternalSorter``. Call ``add`` with each batch of ``scan_timestamps``."""

    def __init__(self, decoder: SourceDecoder) -> None:
        self._decoder = decoder
        self._event_count = 0
        self._max_time = MIN_TIMESTAMP

    def scan_timestamps(self) -> Iterator[tuple[RecordBlock, DecodedBatch]]:
        """Yield blocks with their times and feature names, but null values. Raises ``SortRequiredError``."""
        timestamp_decoder = replace(self._decoder, should_skip_column=self._should_skip_column)
        for block, decoded in timestamp_decoder.decode_blocks():
            if not _continues_in_order(decoded, self._max_time):
                raise SortRequiredError
            yield block, decoded

    def add(self, events: EventBatch) -> None:
        """Record the count and latest time of ``events``, with which later passes detect a modified file."""
        if len(events):
            self._event_count += len(events)
            self._max_time = int(events.time[-1])

    def read_range(self, start: int, end: int) -> Iterator[EventBatch]:
        """Yield the events with ``start <= time < end``, in microseconds, as non-empty batches.

        Raises ``InputError`` if the files no longer match the first pass.
        """
        event_count = 0
        max_time = MIN_TIMESTAMP
        for _, decoded in self._decoder.decode_blocks():
            events = decoded.events
            if not _continues_in_order(decoded, max_time) or event_count + len(events) > self._event_count:
                raise self._create_modified_error()
            if len(events):
                event_count += len(events)
                max_time = int(events.time[-1])
            events_in_range = slice_time_range(events, start, end)
            if len(events_in_range):
                yield events_in_range
            if max_time >= end:
                return
        if event_count != self._event_count or max_time != self._max_time:
            raise self._create_modified_error()

    def _should_skip_column(self, column: pa.Field) -> bool:
        """The first pass needs the time, and the maps and JSON strings whose values contain feature names."""
        name = casefold_name(column.name)
        time_path = casefold_name(self._decoder.config.fields.time)
        contains_time = f"{time_path}.".startswith(f"{name}.") or name.startswith(f"{time_path}.")
        is_serialized_features = f"{column.name}." == FEATURES_PREFIX and not pa.types.is_struct(column.type)
        return not (contains_time or is_serialized_features or _contains_map(column.type))

    def _create_modified_error(self) -> InputError:
        return InputError(f"{self._decoder.source.name} changed while it was read; replay a copy of it")


def _continues_in_order(decoded: DecodedBatch, previous_time: int) -> bool:
    """Return whether no record is rejected, and the events are sorted and not before ``previous_time``."""
    events = decoded.events
    return (
        not decoded.rejected and is_sorted_by_time(events) and bool((events.time[:1] >= previous_time).all())
    )


def _contains_map(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type):
        return any(_contains_map(child.type) for child in data_type)
    return pa.types.is_map(data_type)
