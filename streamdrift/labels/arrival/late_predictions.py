"""Orders the predictions that arrive behind the watermark, and keeps them from resembling drift.

They enter the join in the order of their arrival times, which must not depend on the interleaving of
partitions. All of them count in the metrics. Late rows tend to come in bursts from one source, whose errors
differ from the average. So drift detection receives a row whose label was waiting at a fixed age, which
restores the spacing between rows, and never receives a backfill. Times and durations are in microseconds.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from streamdrift.arrays import BoolArray, HashArray, IntArray
from streamdrift.labels.join.reorder_buffer import ReorderBuffer
from streamdrift.labels.tables import LabeledPredictions, Predictions
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import LatePredictionsV2
from streamdrift.times import HOUR


@dataclass(frozen=True)
class LatePredictionTuning:
    # A row is released at the first of these ages that it has not passed. They cover an hourly and a daily
    # upload. An older row is a backfill, which says nothing about the model's current performance.
    release_ages: tuple[int, ...] = (2 * HOUR, 26 * HOUR)


_TUNING = LatePredictionTuning()


@stored_as(LatePredictionsV2)
@dataclass
class LatePredictions:
    """In both buffers, ``time`` is when a row is due and ``label_time`` holds its event time."""

    arrival_buffer: ReorderBuffer[LabeledPredictions] = field(default_factory=ReorderBuffer)
    release_buffer: ReorderBuffer[LabeledPredictions] = field(default_factory=ReorderBuffer)
    # The backfilled predictions that may still be released, sorted by id.
    backfill_ids: HashArray = field(default_factory=lambda: np.empty(0, np.uint64))
    backfill_times: IntArray = field(default_factory=lambda: np.empty(0, np.int64))

    def add_events(self, events: LabeledPredictions, arrival_time: int) -> None:
        due_times = np.full(len(events), arrival_time)
        self.arrival_buffer.add(replace(events, time=due_times, label_time=events.time))

    def pop_events_before(self, end_time: int) -> LabeledPredictions | None:
        """Remove and return the events that arrived before ``end_time``, in order of event time."""
        rows = self.arrival_buffer.pop_before(end_time)
        return replace(rows, time=rows.label_time).sort_rows() if rows else None

    def limit_arrival_times(self, max_time: int) -> None:
        """Make the events that arrive after ``max_time`` arrive at it, because the input ends there."""
        batches = self.arrival_buffer.batches
        batches[:] = [replace(rows, time=np.minimum(rows.time, max_time)) for rows in batches]

    def record_backfill(self, predictions: Predictions, now: int) -> Predictions:
        """Record which of the late ``predictions`` are a backfill, and return the others."""
        is_backfill = now - predictions.time > _TUNING.release_ages[-1]
        if is_backfill.any():
            ids = np.concatenate([self.backfill_ids, predictions.id[is_backfill]])
            order = np.argsort(ids, kind="stable")
            self.backfill_ids = ids[order]
            self.backfill_times = np.concatenate([self.backfill_times, predictions.time[is_backfill]])[order]
        return predictions.filter_rows(~is_backfill)

    def drop_backfill(self, rows: LabeledPredictions) -> LabeledPredictions:
        """Return ``rows`` without the backfilled predictions."""
        if not len(self.backfill_ids):
            return rows
        indices = np.searchsorted(self.backfill_ids, rows.id).clip(max=len(self.backfill_ids) - 1)
        return rows.filter_rows(self.backfill_ids[indices] != rows.id)

    def evict_backfill(self, retain_from: int, max_id_hash: int) -> None:
        """Forget the backfilled predictions before ``retain_from``, and those that the join has dropped."""
        is_retained: BoolArray = (self.backfill_times >= retain_from) & (self.backfill_ids <= max_id_hash)
        if not is_retained.all():
            self.backfill_ids = self.backfill_ids[is_retained]
            self.backfill_times = self.backfill_times[is_retained]

    def schedule_release(self, joined_rows: LabeledPredictions, now: int) -> None:
        """Hold the late rows that were joined at ``now`` until their release age. A backfill is left out."""
        release_ages = np.array(_TUNING.release_ages)
        rows = joined_rows.filter_rows(now - joined_rows.time <= release_ages[-1])
        release_times = rows.time + release_ages[np.searchsorted(release_ages, now - rows.time)]
        self.release_buffer.add(replace(rows, time=release_times, label_time=rows.time))

    def merge_due_rows(
        self, released_rows: LabeledPredictions | None, start: int, end: int
    ) -> LabeledPredictions | None:
        """Return ``released_rows`` and the held rows that are due before ``end``, by release time.

        As in the maturity gate's output, ``label_time`` is the release time, and is at least ``start``.
        """
        due_rows = self.release_buffer.pop_before(end)
        if not due_rows:
            return released_rows
        due_rows = replace(due_rows, time=due_rows.label_time, label_time=np.maximum(due_rows.time, start))
        rows = LabeledPredictions.concat([due_rows, released_rows or due_rows[:0]])
        return rows.sort_rows(rows.label_time)
