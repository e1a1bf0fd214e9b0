"""Counts the labels of each metric period that may still receive some, and schedules its publication."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from streamdrift.arrays import BoolArray, FloatArray, IntArray
from streamdrift.labels.baseline.estimation import ESTIMATED_METRICS
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import LabelPeriodsV2

# Provisional metrics are published again when the label count has grown by this factor plus this margin.
_PROVISIONAL_GROWTH_FACTOR = 2
_PROVISIONAL_GROWTH_MARGIN = 20
# Final metrics are revised when the label count has grown by more than this factor.
_FINAL_GROWTH_FACTOR = 1.1


def _create_int_column() -> IntArray:
    return np.empty(0, np.int64)


@stored_as(LabelPeriodsV2)
@dataclass
class LabelPeriods:
    """Arrays [period] over the open periods, oldest first. Times and durations are in microseconds.

    The layout is columnar because a fast stream with a long horizon has thousands of open periods.
    """

    start_times: IntArray = field(default_factory=_create_int_column)
    end_times: IntArray = field(default_factory=_create_int_column)
    prediction_counts: IntArray = field(default_factory=_create_int_column)
    label_counts: IntArray = field(default_factory=_create_int_column)
    # The label count when the period's metrics were last published.
    published_label_counts: IntArray = field(default_factory=_create_int_column)
    # 1 if the last published metrics were not provisional, and otherwise 0.
    is_final: IntArray = field(default_factory=_create_int_column)
    # [period, metric] the estimates of ``ESTIMATED_METRICS`` without labels, or NaN.
    estimates: FloatArray = field(default_factory=lambda: np.empty((0, len(ESTIMATED_METRICS))))

    def open_period(self, start: int, end: int) -> int:
        """Insert a period that overlaps no open one, and return its index."""
        index = int(np.searchsorted(self.start_times, start, side="right"))
        initial_values = {"start_times": start, "end_times": end, "estimates": np.nan}
        for name, column in vars(self).items():
            row = np.full((1, *column.shape[1:]), initial_values.get(name, 0), column.dtype)
            setattr(self, name, np.concatenate([column[:index], row, column[index:]]))
        return index

    def reopen_periods(
        self,
        sorted_times: IntArray,
        duration: int,
        iter_predictions: Callable[[int, int], Iterable[LabeledPredictions]],
    ) -> None:
        """Schedule a revision of the periods that contain the ``sorted_times`` of late predictions.

        A period that is not open is opened with ``duration``, and counted from ``iter_predictions``.
        """
        row = 0
        while row < len(sorted_times):
            time = int(sorted_times[row])
            index = int(np.searchsorted(self.end_times, time, side="right"))
            if index == len(self.start_times) or time < self.start_times[index]:
                aligned_start = time // duration * duration
                start = max([aligned_start, *self.end_times[:index][-1:].tolist()])
                end = min([aligned_start + duration, *self.start_times[index:][:1].tolist()])
                index = self.open_period(start, end)
                for rows in iter_predictions(start, end):
                    self.prediction_counts[index] += len(rows)
                    self.label_counts[index] += np.count_nonzero(~np.isnan(rows.label))
            self.is_final[index] = 0
            row = int(np.searchsorted(sorted_times, self.end_times[index]))

    def drop_periods(self, mask: BoolArray) -> None:
        if mask.any():
            for name, column in vars(self).items():
                setattr(self, name, column[~mask])

    def increment_counts(self, counts: IntArray, prediction_times: IntArray) -> None:
        """Count ``prediction_times`` by period, in ``counts``: ``prediction_counts`` or ``label_counts``."""
        if len(prediction_times) and len(self.start_times):
            indices = np.searchsorted(self.start_times, prediction_times, side="right") - 1
            is_in_open_period = (indices >= 0) & (prediction_times < self.end_times[indices])
            np.add.at(counts, indices[is_in_open_period], 1)

    def rebuild_counts(self, batches: Iterable[LabeledPredictions]) -> None:
        """Recount from ``batches``, which hold all of the join's predictions after sampling dropped some."""
        for counts in (self.prediction_counts, self.label_counts, self.published_label_counts):
            counts[:] = 0
        for rows in batches:
            self.increment_counts(self.prediction_counts, rows.time)
            self.increment_counts(self.label_counts, rows.drop_unlabeled().time)

    def count_unlabeled(self) -> int:
        return int((self.prediction_counts - self.label_counts).sum())

    def is_closed(self, now: int, label_timeout: int) -> BoolArray:
        """Return which periods have ended and are fully labeled, or ended at least ``label_timeout`` ago."""
        is_fully_labeled = self.label_counts >= self.prediction_counts
        return (self.end_times <= now) & (is_fully_labeled | (self.end_times + label_timeout <= now))

    def is_publication_due(self, now: int, maturity_age: int) -> BoolArray:
        """Return which open periods have just reached ``maturity_age``, or have gained enough labels."""
        ages = now - self.end_times
        is_mature = ages >= maturity_age
        is_mature_within_one_period = ages + (self.end_times - self.start_times) >= maturity_age
        published_counts = self.published_label_counts
        min_provisional_counts = _PROVISIONAL_GROWTH_FACTOR * published_counts + _PROVISIONAL_GROWTH_MARGIN
        is_provisional_due = (ages >= 0) & (self.label_counts >= min_provisional_counts)
        is_final_due = (self.is_final == 0) | (self.label_counts > _FINAL_GROWTH_FACTOR * published_counts)
        return (is_provisional_due & ~is_mature_within_one_period) | (is_final_due & is_mature)
