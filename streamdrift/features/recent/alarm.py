"""An open alarm of the recent-baseline detector, and the sequential test of its recovery."""

from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import BoolArray, FloatArray
from streamdrift.features.recent.baseline import RecentBaseline, WindowComparison
from streamdrift.features.recent.rows import Float32Array
from streamdrift.features.recent.tuning import ALARM_TUNING, MAGNITUDE_STATISTICS, Statistic
from streamdrift.incidents.finding import Finding
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.features import RecentAlarmV2, RowSignalV2

_INTERMITTENT_STATISTICS = (Statistic.FAR_OUTSIDE, Statistic.OFF_SCHEDULE, *MAGNITUDE_STATISTICS)


@stored_as(RowSignalV2)
@dataclass(frozen=True)
class RowSignal:
    """One statistic of one column, oriented so that the change raises it, in the rows of one slice."""

    column: int
    statistic: int  # a ``Statistic``
    sign: int
    value: float | None  # of a point mass or a deficit
    conditions: tuple[tuple[int, float], ...] = ()  # the slice's columns and values

    def select_slice(self, values: Float32Array) -> BoolArray:
        """Return [row] whether it meets all ``conditions``."""
        is_selected = np.ones(len(values), bool)
        for column, value in self.conditions:
            is_selected &= values[:, column] == value
        return is_selected

    def measure_window(self, comparison: WindowComparison) -> FloatArray:
        """Return [window row] the score, or NaN if it is not measured or outside the slice."""
        values = comparison.rows.included_values
        return np.where(self.select_slice(values), self._get_scores(values, comparison.row_scores), np.nan)

    def measure_baseline(self, baseline: RecentBaseline) -> FloatArray:
        """Return [baseline row] the same."""
        scores = self._get_scores(baseline.values, baseline.row_scores)
        return np.where(self.select_slice(baseline.rows.values), scores, np.nan)

    def compute_expected_score(self, baseline: RecentBaseline, weights: Float32Array) -> float:
        """Return the mean score with the ``weights`` [baseline row], or NaN if no row is measured."""
        scores = self.measure_baseline(baseline)
        is_measured = ~np.isnan(scores)
        return (
            float(np.average(scores[is_measured], weights=weights[is_measured]))
            if is_measured.any()
            else np.nan
        )

    def _get_scores(self, values: Float32Array, row_scores: Float32Array) -> FloatArray:
        scores = row_scores[:, self.column, self.statistic]
        if self.statistic in (Statistic.POINT_MASS, Statistic.DEFICIT):
            column_values = values[:, self.column]
            scores = np.where(np.isnan(column_values), np.nan, column_values == self.value)
        return self.sign * scores.astype(np.float64)


@stored_as(RecentAlarmV2)
@dataclass
class RecentAlarm:
    """Times are in microseconds."""

    finding: Finding
    signal: RowSignal
    columns: tuple[int, ...]  # that may be at fault; the first is the signal's
    effect: float  # the rise of the signal's mean
    variance: float  # of the signal in one row
    raised_at: int
    measured_at: int  # the end of the last step in which the signal had rows
    peak_scores: FloatArray  # [statistic] of the column, since it was raised
    recovery_evidence: float = 0.0
    last_affected_time: int = 0  # of the last row that left no evidence of recovery

    def update_recovery(
        self, comparison: WindowComparison, baseline: RecentBaseline, time: int, threshold: float
    ) -> bool:
        """Add the last step to a CUSUM test of no effect against ``effect``. Return whether it recovered."""
        tuning = ALARM_TUNING
        step_rows = slice(comparison.step_start_row, None)
        rows = comparison.rows.take(step_rows)
        expected = self.signal.compute_expected_score(baseline, baseline.compute_row_weights(rows))
        deviations = self.signal.measure_window(comparison)[step_rows] - expected
        is_measured = ~np.isnan(deviations)
        if not is_measured.any():
            return False
        self.measured_at = time
        log_ratios = self.effect * (self.effect / 2 - deviations[is_measured]) / self.variance
        sums = self.recovery_evidence + np.cumsum(log_ratios)
        if sums.min() <= 0:
            self.last_affected_time = int(rows.times[is_measured][sums.argmin()])
        self.recovery_evidence = float(sums[-1] - min(sums.min(), 0))
        required = tuning.min_recovery_evidence + tuning.recovery_evidence_per_row * len(log_ratios)
        if self.recovery_evidence < min(required, tuning.max_recovery_evidence):
            return False
        is_gross = float(self.peak_scores.max()) >= tuning.gross_fault_factor * threshold
        is_prompt = is_gross or self.signal.statistic not in _INTERMITTENT_STATISTICS
        return is_prompt or time - self.last_affected_time >= tuning.min_recovery_duration
