"""The history of one stream, decoded once and then read in time order any number of times.

Times are integer microseconds.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Protocol

import numpy as np

from streamdrift.arrays import IntArray
from streamdrift.events.batch import DecodedBatch, EventBatch, casefold_name
from streamdrift.eventtime.timestamp_outliers import MIN_OUTLIER_GAP, find_valid_time_range
from streamdrift.files.external_sort import ExternalSorter
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP


class SortedEventStore(Protocol):
    """The storage of ``SortedEvents``: an ``ExternalSorter`` or a ``TwoPassReader``."""

    def add(self, events: EventBatch) -> None: ...

    def read_range(self, start: int, end: int) -> Iterator[EventBatch]:
        """Return the events with ``start <= time < end``, as non-empty batches in time order."""


class SortedEvents:
    """The events or the labels of a replay. Add all batches before using the length, times or events.

    Feature names are case-insensitive, and each keeps the spelling of its first occurrence. If
    ``feature_names``, from another source, spells it differently, the lower-case spelling is kept.
    """

    def __init__(
        self,
        *,
        has_timestamps: bool = True,
        feature_names: Iterable[str] = (),
        store: SortedEventStore | None = None,
    ) -> None:
        self.has_timestamps = has_timestamps  # if False, the times are record indices in seconds
        self.record_count = 0  # includes rejected records
        self._store = store or ExternalSorter()
        # Both map a case-folded name to a spelling.
        self._external_spellings = {casefold_name(name): name for name in feature_names}
        self._spellings: dict[str, str] = {}
        self._time_chunks: list[IntArray] = [np.empty(0, np.int64)]
        self._rejected_time_chunks: list[IntArray] = [np.empty(0, np.int64)]
        self._valid_range = (MIN_TIMESTAMP, MAX_TIMESTAMP)

    def __len__(self) -> int:
        return len(self.times)

    @property
    def feature_names(self) -> list[str]:
        return list(self._spellings.values())

    @cached_property
    def times(self) -> IntArray:
        """The time of every event, ascending."""
        times = np.concatenate(self._time_chunks)
        self._time_chunks = []
        # NumPy's sort is no faster on sorted input, so check first.
        if (times[1:] < times[:-1]).any():
            times.sort()
        return times

    @cached_property
    def rejected_times(self) -> IntArray:
        """For each rejected record, the time of the event that precedes it in the input, ascending."""
        return np.sort(np.concatenate(self._rejected_time_chunks))

    def add_decoded(self, decoded: DecodedBatch) -> None:
        """Add the events of a batch, and count its rejected records."""
        events = decoded.events
        previous_time = next(
            (times[-1] for times in reversed(self._time_chunks) if len(times)), MIN_TIMESTAMP
        )
        preceding_counts = np.searchsorted(decoded.row_indices, [record.row for record in decoded.rejected])
        self._rejected_time_chunks.append(np.append(previous_time, events.time)[preceding_counts])
        self.record_count += len(events) + len(decoded.rejected)
        for name in events.feature_names:
            key = casefold_name(name)
            # Lower-case letters sort after upper-case ones.
            self._spellings.setdefault(key, max(name, self._external_spellings.get(key, name)))
        self._store.add(events)
        self._time_chunks.append(events.time)

    def exclude_invalid_timestamps(self) -> tuple[int, int] | None:
        """Exclude events that are far in time from all others from ``times`` and ``read_range``.

        Return the range ``[start, end)`` that remains, or None if no event is excluded.
        """
        times = self.times
        # This check is much cheaper than searching for the valid range.
        if np.diff(times).max(initial=0) <= MIN_OUTLIER_GAP:
            return None
        start, end = find_valid_time_range(times)
        start_index, end_index = np.searchsorted(times, [start, end])
        if end_index - start_index == len(times):
            return None
        self._valid_range = (start, end)
        self.times = times[start_index:end_index]
        return self._valid_range

    def read_range(self, start: int = MIN_TIMESTAMP, end: int = MAX_TIMESTAMP) -> Iterator[EventBatch]:
        """Return the events with ``start <= time < end``, as non-empty batches in time order."""
        valid_start, valid_end = self._valid_range
        batches = self._store.read_range(max(start, valid_start), min(end, valid_end))
        return (
            batch.normalize_names(self._spellings[casefold_name(name)] for name in batch.feature_names)
            for batch in batches
        )


class EventTimeIndex:
    """Looks up event times by id, for labels without a timestamp. The index is built on first use."""

    def __init__(self, events: SortedEvents) -> None:
        self._events = events

    @cached_property
    def _id_index(self) -> tuple[np.ndarray, IntArray]:
        """The id hashes in ascending order, and the index of each one's event in ``times``."""
        ids = np.concatenate([batch.id.copy() for batch in self._events.read_range()])
        order = np.argsort(ids, kind="stable")
        return ids[order], order

    def fill_label_times(self, labels: EventBatch) -> EventBatch:
        """Replace each ``MAX_TIMESTAMP`` by the time of the label's event, or of the last event if none."""
        lacks_time = labels.time == MAX_TIMESTAMP
        if not lacks_time.any():
            return labels
        sorted_ids, event_indices = self._id_index
        positions = np.searchsorted(sorted_ids, labels.id).clip(max=len(sorted_ids) - 1)
        has_event = sorted_ids[positions] == labels.id
        event_times = self._events.times[np.where(has_event, event_indices[positions], -1)]
        return replace(labels, time=np.where(lacks_time, event_times, labels.time))
