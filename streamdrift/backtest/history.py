"""The in-memory events and labels that a backtest replays."""

from dataclasses import dataclass, replace

import numpy as np

from streamdrift.arrays import BoolArray, IntArray
from streamdrift.events.batch import EventBatch
from streamdrift.events.column import Column


@dataclass(frozen=True)
class BacktestHistory:
    """Events sorted by event time, and separately delivered labels sorted by arrival time."""

    events: EventBatch
    labels: EventBatch

    @property
    def end_time(self) -> int:
        """The exclusive end: one microsecond after the last event."""
        return int(self.events.time[-1]) + 1

    def select_time_range(self, start: int, end: int) -> BacktestHistory:
        """Return the events and the labels whose own time is in ``[start, end)``."""
        events = _slice_by_time(self.events, start, end)
        labels = _slice_by_time(self.labels, start, end)
        return BacktestHistory(events, labels)

    def get_time_after_events(self, start: int, event_count: int) -> int:
        """Return the exclusive end time of the first ``event_count`` events from ``start``.

        If fewer events remain, return ``end_time``.
        """
        end_row = int(np.searchsorted(self.events.time, start)) + event_count
        return int(self.events.time[end_row - 1]) + 1 if end_row <= len(self.events) else self.end_time

    def replace_feature(self, name: str, column: Column) -> BacktestHistory:
        features = {**self.events.features, name: column}
        return replace(self, events=replace(self.events, features=features))

    def join_label_rows(self) -> tuple[IntArray, IntArray]:
        """Return the row of each event that has a separate label, and the row of its first label."""
        label_ids, first_label_rows = np.unique(self.labels.id, return_index=True)
        # Id 0 marks a record without an id.
        has_label: BoolArray = np.isin(self.events.id, label_ids) & (self.events.id != 0)
        label_rows = first_label_rows[np.searchsorted(label_ids, self.events.id[has_label])]
        return np.flatnonzero(has_label), label_rows

    def compute_median_label_delay(self) -> int:
        """Return the median time from an event to its separate label, or 0 if no event has one."""
        event_rows, label_rows = self.join_label_rows()
        if not len(event_rows):
            return 0
        delays = self.labels.time[label_rows] - self.events.time[event_rows]
        return max(0, int(np.median(delays)))


def _slice_by_time(batch: EventBatch, start: int, end: int) -> EventBatch:
    start_row, end_row = np.searchsorted(batch.time, [start, end]).tolist()
    return batch.slice(start_row, end_row)
