"""Estimation of an alarm's onset, and detection of a second change once that onset is fixed."""

from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import FloatArray, IntArray
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.baseline.outcome_model import CONDITIONAL_RESIDUAL_TYPES
from streamdrift.labels.drift.alarm import MAX_ONSET_LOOKBACK_LABELS, PerformanceAlarm
from streamdrift.labels.drift.label_shift import find_discrimination_decline
from streamdrift.labels.drift.residual_scan import Exceedance
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.stats.change_point import ChangePoint, find_change_point, find_second_level_shift
from streamdrift.times import DAY


@dataclass(frozen=True)
class OnsetTuning:
    # The weaker the change, the less certain its onset. In labels, the uncertainty is
    # min_uncertainty_labels + uncertainty_factor * variance inflation / effect size ** 2.
    min_uncertainty_labels: int = 500
    uncertainty_factor: int = 30
    # Standard deviations. This floor on the effect size keeps the uncertainty finite.
    min_effect: float = 0.03
    # A degraded model's residuals follow the inputs, and so step up at night or on a weekend. After a retrain
    # request, a second change must therefore have this size in standard deviations, or this duration.
    min_second_change_effect: float = 0.7
    min_second_change_duration: int = 3 * DAY


ONSET_TUNING = OnsetTuning()


def select_rows_since(rows: LabeledPredictions, time: int) -> LabeledPredictions:
    """Return the time-sorted ``rows`` that were predicted at or after ``time``, and at least the last one."""
    return rows[min(np.searchsorted(rows.time, time), len(rows) - 1) :]


@dataclass(frozen=True)
class OnsetEstimator:
    alarm: PerformanceAlarm
    baseline: ModelBaseline
    rows: LabeledPredictions  # sorted by prediction time
    positions: IntArray  # [row] among the version's rows, which are in order of release

    def update_onset(self, exceedances: list[Exceedance], position: int, now: int) -> int:
        """Revise the alarm's onset and return its time, in microseconds.

        If the onset is fixed, only a second change moves it. That restarts the alarm at ``position``.
        """
        alarm = self.alarm
        second_change = None
        if not alarm.is_onset_adjustable(position):
            second_change = self._find_drift_after_label_shift() or self._find_second_level_shift()
            if second_change is None:
                assert alarm.onset_time is not None
                return alarm.onset_time
            alarm.restart(position, now, is_secondary_change=True)
        series, variance_inflation = self._combine_residuals(exceedances, position - alarm.onset_position)
        change = second_change or find_change_point(series, variance_inflation)
        changed_count = change.post_change_count

        effect_size = max(series[-changed_count:].mean(), ONSET_TUNING.min_effect)
        uncertainty_labels = (
            ONSET_TUNING.min_uncertainty_labels
            + ONSET_TUNING.uncertainty_factor * variance_inflation / effect_size**2
        )
        times = self.rows.time
        interquartile_duration = times[3 * len(times) // 4] - times[len(times) // 4]
        duration_per_label = 2 * interquartile_duration / len(times)
        uncertainty = int(duration_per_label * min(uncertainty_labels, MAX_ONSET_LOOKBACK_LABELS))
        onset_time = int(times[-changed_count])
        alarm.revise_onset(change, onset_time, int(self.positions[-changed_count:].min()), uncertainty)
        return onset_time

    def _combine_residuals(self, exceedances: list[Exceedance], window_size: int) -> tuple[FloatArray, float]:
        """Return a [row] series that rises with the change, and its variance inflation at ``window_size``.

        Concept drift moves several residuals, whose sum locates it better than any one. Each is weighted by
        its signed score, and the sum is scaled to the standard deviation of the lead statistic.
        """
        baseline = self.baseline
        lead_index = self.alarm.lead_statistic
        weights_by_index = {lead_index: float(self.alarm.sign)}
        conditional_indices = baseline.get_statistic_indices(*CONDITIONAL_RESIDUAL_TYPES)
        if lead_index in conditional_indices:
            conditional = [e for e in exceedances if e.statistic_index in conditional_indices]
            max_score = max((e.score for e in conditional), default=1.0)
            score_weights = {e.statistic_index: e.sign * e.score / max_score for e in conditional}
            weights_by_index = score_weights | weights_by_index
        indices = list(weights_by_index)
        weights = np.array(list(weights_by_index.values()))
        residuals = baseline.compute_standardized_residuals(self.rows, indices)  # [statistic, row]
        series = np.einsum("d,dr->r", weights, residuals)
        inflations = baseline.variance_profile.get_variance_inflation(window_size)[indices]
        scaled_series = series * residuals[indices.index(lead_index)].std() / (series.std() or 1.0)
        return scaled_series, float(np.average(inflations, weights=weights**2))

    def _find_second_level_shift(self) -> ChangePoint | None:
        """Return a further sudden change in the lead statistic, or else in the excess log loss."""
        alarm = self.alarm
        baseline = self.baseline
        if alarm.is_gradual or alarm.onset_time is None:
            return None
        (log_loss_index,) = baseline.get_statistic_indices("surprise")
        indices = [alarm.lead_statistic, log_loss_index]
        rows = select_rows_since(self.rows, alarm.onset_time)
        residuals = baseline.compute_standardized_residuals(rows, indices)
        inflations = baseline.variance_profile.get_variance_inflation(len(rows))
        for index, sign, series in zip(indices, (alarm.sign, 1), residuals, strict=True):
            change = find_second_level_shift(sign * series, inflations[index])
            if change and (
                not alarm.pending_retrain or _exceeds_seasonality(series, rows.time, change.post_change_count)
            ):
                alarm.record_lead_statistic(index, sign)
                return change
        return None

    def _find_drift_after_label_shift(self) -> ChangePoint | None:
        """Return concept drift that follows a ``recalibrate`` request, which a new prior cannot correct."""
        pending_retrain = self.alarm.pending_retrain
        if not pending_retrain or pending_retrain.request.strategy != "recalibrate":
            return None
        rows = select_rows_since(self.rows, pending_retrain.request.train_from)
        if change := find_discrimination_decline(self.baseline, rows):
            self.alarm.record_lead_statistic(self.baseline.get_statistic_indices("slope")[0], 1)
        return change


def _exceeds_seasonality(series: FloatArray, times: IntArray, changed_count: int) -> bool:
    """Return whether the shift in the last ``changed_count`` values is too large or long for a cycle."""
    shift = abs(series[-changed_count:].mean() - series[:-changed_count].mean())
    return bool(
        shift >= ONSET_TUNING.min_second_change_effect * series.std()
        or times[-1] - times[-changed_count] >= ONSET_TUNING.min_second_change_duration
    )
