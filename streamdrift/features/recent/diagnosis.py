"""Finds the statistic, the onset and the slice that best explain a column's high scores."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from streamdrift.arrays import BoolArray, FloatArray
from streamdrift.features.attribution.slice_search import ScoredCells, find_slice
from streamdrift.features.recent import fitting
from streamdrift.features.recent.alarm import RowSignal
from streamdrift.features.recent.baseline import RecentBaseline, WindowComparison
from streamdrift.features.recent.rows import Float32Array
from streamdrift.features.recent.tuning import (
    ALARM_TUNING,
    BASELINE_TUNING,
    INDICATOR_COUNT,
    RELATION_STATISTICS,
    Scope,
    Statistic,
)

# The onset's lower bound is this many times (variance / effect²) rows before it, as for normal data.
_ONSET_ERROR_FACTOR = 8
# The variance of a signal is at least this fraction of its squared effect, so that no single row is decisive.
_MIN_RELATIVE_VARIANCE = 0.4
# A rounding step divides this share of the flagged values. The rest may be round by chance.
_ROUNDED_SHARE = 0.7
# The slice search covers this many of the most frequent values.
_MAX_SLICE_CANDIDATES = 256

_INDICATORS_BY_SPECIFICITY = (
    Statistic.POINT_MASS,
    Statistic.FAR_OUTSIDE,
    Statistic.COARSELY_ROUNDED,
    Statistic.ROUNDED,
    Statistic.OFF_SCHEDULE,
    Statistic.DEFICIT,
    Statistic.UNFAMILIAR,
    Statistic.REPEATED,
    Statistic.REPEATED_IN_ENTITY_1,
    Statistic.REPEATED_IN_ENTITY_2,
    Statistic.REPEATED_IN_ENTITY_3,
)
# A change of unit moves these too.
_SCALING_STATISTICS = (Statistic.UNFAMILIAR, Statistic.ROUNDED, Statistic.COARSELY_ROUNDED, Statistic.DEFICIT)


@dataclass(frozen=True)
class Diagnosis:
    """The change in one column. Means are those of the unsigned statistic, in the slice, since the onset."""

    signal: RowSignal
    # The columns whose relation with this one broke, and which may be at fault instead.
    partner_columns: tuple[int, ...]
    statistic_scores: FloatArray  # [statistic] the column's largest score in any scope
    threshold: float
    is_lasting: bool
    rounding_step: float  # the largest power of ten that divides most flagged values
    onset_time: int
    earliest_onset_time: int
    observed_mean: float
    expected_mean: float
    variance: float
    affected_fraction: float  # of all rows since the onset
    effect_size: float  # over all rows, in standard deviations of one row
    values: Float32Array  # of the column, in the slice since the onset, without NaN
    flagged_values: Float32Array  # those of them with a high score
    baseline_values: Float32Array  # in the slice, without NaN
    row_count: int

    @property
    def statistic(self) -> Statistic:
        return Statistic(self.signal.statistic)

    @property
    def score(self) -> float:
        return float(self.statistic_scores.max())

    @property
    def effect(self) -> float:
        return self.signal.sign * (self.observed_mean - self.expected_mean)


def diagnose_column(
    column: int,
    scores: FloatArray,
    threshold: float,
    comparison: WindowComparison,
    baseline: RecentBaseline,
    is_sliceable: BoolArray,
    onset_time: int | None = None,
) -> Diagnosis | None:
    """Explain ``scores`` [scope, column, statistic], or return None if the rows show no material change.

    A slice has conditions on the columns that are ``is_sliceable``. ``onset_time`` is given once it is known.
    """
    signal = _select_signal(column, scores[:, column], threshold, comparison)
    is_new_category = (
        signal.statistic == Statistic.POINT_MASS
        and baseline.is_categorical[column]
        and signal.value not in baseline.values[:, column]
    )
    if is_new_category:
        signal = RowSignal(column, int(Statistic.UNFAMILIAR), 1, None)
    rows = comparison.rows
    weights = baseline.compute_row_weights(rows)
    start_row = int(rows.times.searchsorted(onset_time or rows.times[0]))
    is_sliceable = is_sliceable & baseline.is_code & (np.arange(len(is_sliceable)) != column)
    if onset_time is None:
        start_row = _find_onset_row(signal, comparison, baseline, weights)
    signal = replace(
        signal, conditions=_find_conditions(signal, comparison, baseline, start_row, is_sliceable)
    )
    if onset_time is None and signal.conditions:
        start_row = _find_onset_row(signal, comparison, baseline, weights)

    all_scores = signal.measure_window(comparison)
    affected_rows = start_row + np.flatnonzero(~np.isnan(all_scores[start_row:]))
    row_scores = all_scores[affected_rows]
    expected = signal.compute_expected_score(
        baseline, baseline.compute_row_weights(rows.take(slice(start_row, None)))
    )
    if not len(row_scores) or not (effect := float(row_scores.mean()) - expected) > 0:
        return None
    baseline_scores = signal.measure_baseline(baseline)
    baseline_variance = max(float(np.nanvar(baseline_scores)), BASELINE_TUNING.min_score_variance)
    variance = max(
        float(row_scores.var()), float(np.nanvar(baseline_scores)), _MIN_RELATIVE_VARIANCE * effect**2
    )
    slice_share = float(signal.select_slice(rows.values[start_row:]).mean())
    earliest_row = max(start_row - int(_ONSET_ERROR_FACTOR * variance / effect**2 / slice_share), 0)
    values = rows.values[affected_rows, column]
    baseline_values = baseline.values[signal.select_slice(baseline.rows.values), column]
    flagged_values = values[row_scores > expected + effect / 2]
    deviation = baseline.marginals.deviations[[column]]
    is_indicator = signal.statistic < INDICATOR_COUNT
    diagnosis = Diagnosis(
        signal=signal,
        partner_columns=_find_partners(signal, scores, threshold, baseline),
        statistic_scores=scores[:, column].max(axis=0),
        threshold=threshold,
        is_lasting=len(rows) - start_row >= ALARM_TUNING.min_lasting_share * len(rows),
        rounding_step=float(fitting.find_resolutions(flagged_values[:, None], deviation, _ROUNDED_SHARE)[0]),
        onset_time=int(rows.times[start_row]),
        earliest_onset_time=int(rows.times[earliest_row]) - 1,
        observed_mean=signal.sign * float(row_scores.mean()),
        expected_mean=signal.sign * expected,
        variance=variance,
        affected_fraction=slice_share * (effect if is_indicator else 1),
        effect_size=effect / baseline_variance**0.5 * slice_share**0.5,
        values=values[~np.isnan(values)],
        flagged_values=flagged_values,
        baseline_values=baseline_values[~np.isnan(baseline_values)],
        row_count=len(row_scores),
    )
    return diagnosis if not is_indicator or _is_material(diagnosis) else None


def _is_material(diagnosis: Diagnosis) -> bool:
    """Return whether an indicator's change is still large once the hours and the slice are accounted for."""
    low, high = sorted((diagnosis.expected_mean, diagnosis.observed_mean))
    has_large_odds_ratio = high * (1 - low) >= ALARM_TUNING.min_odds_ratio * low * (1 - high)
    return has_large_odds_ratio and diagnosis.affected_fraction >= ALARM_TUNING.min_affected_share


def _select_signal(
    column: int, scores: FloatArray, threshold: float, comparison: WindowComparison
) -> RowSignal:
    """Choose the most specific of the statistics that support the alarm. ``scores`` is [scope, statistic]."""
    tuning = ALARM_TUNING
    is_supporting = scores.max(axis=0) >= tuning.supporting_fraction * threshold
    statistic = Statistic(int(scores.max(axis=0).argmax()))
    # One fault moves several indicators: a default also repeats, and is round. Its own flags the most rows.
    flagged_rows = np.abs(comparison.effects * comparison.row_counts)[Scope.WINDOW, column]
    flagged_rows = np.where(is_supporting, np.nan_to_num(flagged_rows), 0)
    min_rows = tuning.min_explained_fraction * flagged_rows[list(_INDICATORS_BY_SPECIFICITY)].max()
    if is_supporting[Statistic.MISSING]:
        statistic = Statistic.MISSING
    elif min_rows:
        statistic = next(each for each in _INDICATORS_BY_SPECIFICITY if flagged_rows[each] >= min_rows)
        if statistic in _SCALING_STATISTICS and is_supporting[Statistic.FAR_OUTSIDE]:
            statistic = Statistic.FAR_OUTSIDE
    elif statistic is Statistic.JUMP:
        # The jump at the onset of a lasting change ends before the change does.
        lasting = [each for each in (Statistic.RESIDUAL, Statistic.LOCATION) if is_supporting[each]]
        statistic = lasting[0] if lasting else statistic
    if statistic in (Statistic.SPREAD, *RELATION_STATISTICS):
        # A shift also moves the values away from the median, and from what other features predict.
        min_score = tuning.min_shift_score_fraction * scores.max()
        statistic = Statistic.LOCATION if scores[:, Statistic.LOCATION].max() >= min_score else statistic
    sign = 1 if comparison.z_scores[scores[:, statistic].argmax(), column, statistic] > 0 else -1
    value = None
    if statistic in (Statistic.POINT_MASS, Statistic.DEFICIT):
        value = float(comparison.extreme_values[column, statistic - Statistic.POINT_MASS])
    return RowSignal(column, int(statistic), sign, value)


def _find_onset_row(
    signal: RowSignal, comparison: WindowComparison, baseline: RecentBaseline, weights: Float32Array
) -> int:
    """Return the first row of the window's suffix whose mean score has the largest z-score."""
    deviations = signal.measure_window(comparison) - signal.compute_expected_score(baseline, weights)
    is_measured = ~np.isnan(deviations)
    sums = np.cumsum(np.where(is_measured, deviations, 0)[::-1])
    z_scores = sums / np.sqrt(np.maximum(np.cumsum(is_measured[::-1]), 1))
    times = comparison.rows.times
    return int(times.searchsorted(times[-1 - z_scores.argmax()]))


def _find_conditions(
    signal: RowSignal,
    comparison: WindowComparison,
    baseline: RecentBaseline,
    start_row: int,
    is_sliceable: BoolArray,
) -> tuple[tuple[int, float], ...]:
    """Return the columns and values of the slice that holds the change, if there is one."""
    columns = np.flatnonzero(is_sliceable)
    window_values = comparison.rows.included_values[start_row:]
    distinct = fitting.ValueCounts.from_sorted(np.sort(window_values.T[columns]))
    frequent = np.argsort(-distinct.counts, kind="stable")[:_MAX_SLICE_CANDIDATES]
    frequent = frequent[distinct.counts[frequent] >= ALARM_TUNING.min_affected_rows]
    slice_columns = columns[distinct.columns[frequent]]
    slice_values = distinct.values[frequent]

    scores = np.concatenate(
        [signal.measure_baseline(baseline), signal.measure_window(comparison)[start_row:]]
    )
    is_measured = ~np.isnan(scores)
    is_window = (np.arange(len(scores)) >= len(baseline.rows))[is_measured]
    if not is_window.any() or is_window.all():
        return ()
    scores = scores[is_measured]
    # The search takes scores from 0 to 1.
    if signal.statistic < INDICATOR_COUNT:
        scores = scores + (signal.sign < 0)
    else:
        usual_scores = scores[~is_window]
        deviation = max(float(usual_scores.var()), BASELINE_TUNING.min_score_variance) ** 0.5
        scores = ndtr((scores - usual_scores.mean()) / deviation - 1)
    values = np.concatenate([baseline.rows.values, window_values])[is_measured]
    codes = (values[:, slice_columns] == slice_values).T.astype(np.int64)
    cells = ScoredCells(codes, is_window, np.ones(len(scores)), scores, float(scores.var()))
    candidates = np.column_stack([np.arange(len(codes)), np.tile([1, 2], (len(codes), 1))])
    found = find_slice(cells, candidates)
    indices = [condition.attribute_index for condition in found.conditions] if found else []
    return tuple(sorted((int(slice_columns[index]), float(slice_values[index])) for index in indices))


def _find_partners(
    signal: RowSignal, scores: FloatArray, threshold: float, baseline: RecentBaseline
) -> tuple[int, ...]:
    """Return the column's strongest predictor, if the relation between them is the only evidence."""
    column = signal.column
    own_scores = np.delete(scores[:, column], RELATION_STATISTICS, axis=1)
    if signal.statistic not in RELATION_STATISTICS or own_scores.max() >= threshold:
        return ()
    relations = baseline.relations
    return (int(relations.predictors[column, np.abs(relations.coefficients[column]).argmax()]),)
