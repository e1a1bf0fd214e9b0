"""Decides whether a diagnosed change is broken data, a new level, or something that the world does itself."""

from enum import Enum, auto

import numpy as np

from streamdrift.features.recent import fitting
from streamdrift.features.recent.baseline import RecentBaseline, WindowComparison
from streamdrift.features.recent.diagnosis import Diagnosis
from streamdrift.features.recent.kernels import JUMP_SD
from streamdrift.features.recent.rows import Float32Array
from streamdrift.features.recent.tuning import ALARM_TUNING, RELATION_STATISTICS, Statistic

_LEVEL_STATISTICS = (Statistic.LOCATION, Statistic.SPREAD)
_ROUNDING_STATISTICS = (Statistic.ROUNDED, Statistic.COARSELY_ROUNDED)
# The world moves these statistics too, so only a gross change in one is a fault.
_DRIFT_STATISTICS = (Statistic.JUMP, Statistic.OFF_SCHEDULE, Statistic.UNFAMILIAR, *RELATION_STATISTICS)
# Two samples are compared at these quantiles.
_COMPARED_QUANTILES = np.arange(1, 10) / 10


class ChangeClass(Enum):
    """Only a fault stays open after ``alerts.settle_after``."""

    HARMLESS = auto()  # ``info``
    LEVEL = auto()  # ``info``, and a warning once it is lasting
    GROSS_LEVEL = auto()  # a warning at once, and a fault if a change of unit matches it
    FAULT = auto()


def classify_change(
    diagnosis: Diagnosis, comparison: WindowComparison, baseline: RecentBaseline
) -> ChangeClass:
    """Return the class of ``diagnosis``, which was made from ``comparison`` and ``baseline``."""
    tuning = ALARM_TUNING
    statistic = diagnosis.statistic
    is_new_category = statistic is Statistic.UNFAMILIAR and baseline.is_categorical[diagnosis.signal.column]
    is_about_level = _is_move(diagnosis) or (statistic is Statistic.UNFAMILIAR and not is_new_category)
    if _keeps_values(diagnosis, baseline) or (is_about_level and _is_continuous(diagnosis, comparison)):
        return ChangeClass.HARMLESS
    if not _has_fault_pattern(diagnosis, baseline) or _is_joint_tail_shift(diagnosis, comparison, baseline):
        return ChangeClass.LEVEL
    is_gross = diagnosis.score >= tuning.gross_fault_factor * diagnosis.threshold
    if _is_plain_shift(diagnosis):
        return ChangeClass.GROSS_LEVEL if is_gross else ChangeClass.LEVEL
    if statistic in _DRIFT_STATISTICS and not is_new_category:
        return ChangeClass.FAULT if is_gross else ChangeClass.LEVEL
    is_clear = diagnosis.score >= tuning.fault_factor * diagnosis.threshold
    return ChangeClass.FAULT if is_clear else ChangeClass.LEVEL


def is_return_to_reference(diagnosis: Diagnosis, reference_values: Float32Array) -> bool:
    """Return whether a shift in all rows has made the values like ``reference_values`` again."""
    reference_values = reference_values[~np.isnan(reference_values)]
    if diagnosis.signal.conditions or not _is_move(diagnosis) or not len(reference_values):
        return False
    quantiles = np.array(
        [
            np.quantile(each.astype(float), _COMPARED_QUANTILES)
            for each in (diagnosis.values, reference_values, diagnosis.baseline_values)
        ]
    )
    reference_distance, baseline_distance = np.abs(quantiles[1:] - quantiles[0]).mean(axis=1)
    scale = min(baseline_distance, reference_values.std(dtype=float))
    return bool(reference_distance < ALARM_TUNING.max_return_distance_ratio * scale)


def _is_move(diagnosis: Diagnosis) -> bool:
    """Return whether the values moved, within the baseline's range or beyond it."""
    return diagnosis.statistic is Statistic.FAR_OUTSIDE or _is_plain_shift(diagnosis)


def _is_plain_shift(diagnosis: Diagnosis) -> bool:
    """Return whether the level or the spread moved. That alone also moves the residuals of a relation."""
    level_score = diagnosis.statistic_scores[list(_LEVEL_STATISTICS)].max()
    return diagnosis.statistic in _LEVEL_STATISTICS or (
        diagnosis.statistic in RELATION_STATISTICS
        and bool(level_score >= ALARM_TUNING.min_shift_score_fraction * diagnosis.score)
    )


def _is_continuous(diagnosis: Diagnosis, comparison: WindowComparison) -> bool:
    """Return whether the values reached their new level in small steps, as weather does and no fault does."""
    rows = comparison.rows
    column = diagnosis.signal.column
    steps = np.abs(rows.values[:, column].astype(float) - rows.previous_values[:, column])
    baseline_median = np.median(diagnosis.baseline_values.astype(float))
    distance = np.median(np.abs(diagnosis.flagged_values - baseline_median))
    return bool(np.fmax.reduce(steps) < ALARM_TUNING.min_abrupt_step_fraction * distance)


def _is_joint_tail_shift(
    diagnosis: Diagnosis, comparison: WindowComparison, baseline: RecentBaseline
) -> bool:
    """Return whether ``FAR_OUTSIDE`` values extend a tail, in rows where other features shifted too.

    Such rows come from a new population. A fault leaves a gap in the values, or leaves the others unchanged.
    """
    if diagnosis.statistic is not Statistic.FAR_OUTSIDE:
        return False
    tuning = ALARM_TUNING
    column = diagnosis.signal.column
    values, baseline_values = diagnosis.values, baseline.values[:, column]
    is_out_of_range = (values < np.nanmin(baseline_values)) | (values > np.nanmax(baseline_values))
    flagged_count = len(diagnosis.flagged_values)
    margin_count = np.count_nonzero(is_out_of_range) - flagged_count
    if margin_count < tuning.min_tail_margin_ratio * flagged_count:
        return False
    is_flagged = diagnosis.signal.measure_window(comparison) > 0
    is_flagged &= comparison.rows.times >= diagnosis.onset_time
    normal_scores = comparison.row_scores[is_flagged, :, Statistic.LOCATION].astype(np.float64)
    other_shifts = np.abs(np.delete(fitting.compute_column_means(normal_scores), column))
    return bool(np.count_nonzero(other_shifts >= tuning.min_joint_shift) >= tuning.min_joint_shift_features)


def _keeps_values(diagnosis: Diagnosis, baseline: RecentBaseline) -> bool:
    """Return whether only the representation of the numbers changed."""
    tuning = ALARM_TUNING
    column = diagnosis.signal.column
    marginals = baseline.marginals
    if diagnosis.statistic in _ROUNDING_STATISTICS:
        return bool(diagnosis.rounding_step < tuning.max_harmless_step_sd * marginals.deviations[column])
    if diagnosis.statistic is not Statistic.UNFAMILIAR or baseline.is_categorical[column]:
        return False
    values = np.full((len(diagnosis.flagged_values), len(marginals.deviations)), np.nan, np.float32)
    values[:, column] = diagnosis.flagged_values
    # NaN if the column has no scale.
    mean_score = marginals.compute_normal_scores(values)[:, column].mean()
    return bool(
        diagnosis.statistic_scores[Statistic.POINT_MASS] < diagnosis.threshold
        and abs(mean_score) < tuning.min_unfamiliar_shift
    )


def _has_fault_pattern(diagnosis: Diagnosis, baseline: RecentBaseline) -> bool:
    """Return False if the change is too mild for a fault of its statistic, whatever its score."""
    tuning = ALARM_TUNING
    statistic = diagnosis.statistic
    column = diagnosis.signal.column
    repeats = baseline.row_scores[:, column, Statistic.REPEATED, None].astype(np.float64)
    if fitting.compute_column_means(repeats)[0] >= tuning.min_stepwise_repeat_share:
        return statistic in (Statistic.MISSING, Statistic.FAR_OUTSIDE)
    if statistic in _ROUNDING_STATISTICS:
        min_step = tuning.min_rounding_step_sd * baseline.marginals.deviations[column]
        return bool(diagnosis.rounding_step >= min_step)
    observed, expected = diagnosis.observed_mean, diagnosis.expected_mean
    if statistic is Statistic.POINT_MASS:
        has_grown = observed >= min(tuning.min_default_ratio * expected, 1)
        return has_grown and (diagnosis.is_lasting or not _is_saturated(diagnosis, baseline))
    return statistic is not Statistic.DEFICIT or observed * tuning.min_vanished_ratio <= expected


def _is_saturated(diagnosis: Diagnosis, baseline: RecentBaseline) -> bool:
    """Return whether a smooth series rests at an end of its range, as visibility does at 0 in fog."""
    tuning = ALARM_TUNING
    column = diagnosis.signal.column
    marginals = baseline.marginals
    has_scale = not np.isnan(marginals.knots[column, 0])
    if not has_scale or marginals.bounds[column, JUMP_SD] > tuning.max_smooth_jump_sd:
        return False
    limits = np.array([diagnosis.baseline_values.min(), diagnosis.baseline_values.max()], float)
    gap = np.abs(limits - np.float64(diagnosis.signal.value)).min()
    return bool(gap <= tuning.max_saturation_gap_sd * marginals.deviations[column])
