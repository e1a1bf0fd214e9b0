"""Fits the models of a recent baseline. ``values`` and ``scores`` are [row, column], NaN where unknown."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from streamdrift.arrays import BoolArray, FloatArray, IntArray
from streamdrift.features.recent import kernels
from streamdrift.features.recent.rows import HOURS_PER_WEEK, Float32Array, RecentRows
from streamdrift.features.recent.tuning import BASELINE_TUNING
from streamdrift.times import DAY

_KNOT_QUANTILES = ndtr(kernels.KNOT_SCORES)
# The knots at -1, 0 and 1 standard deviations.
_LOWER_KNOT = 2
_MEDIAN_KNOT = 4
_UPPER_KNOT = 6
# The candidates for a resolution, as powers of ten from that of the standard deviation.
_RESOLUTION_EXPONENTS = np.arange(-4, 2)
# The deviation of a constant column is this fraction of its value, or of 1 if that is more.
_CONSTANT_DEVIATION = 0.1


@dataclass(frozen=True)
class Marginals:
    """The distribution of each column. See ``kernels`` for ``knots``, ``slopes`` and ``bounds``."""

    sorted_values: Float32Array  # [column, row] with NaN last
    value_counts: IntArray  # [column]
    deviations: FloatArray  # [column] a robust standard deviation
    knots: FloatArray
    slopes: FloatArray
    bounds: FloatArray

    def compute_normal_scores(self, values: Float32Array) -> FloatArray:
        scores = np.empty(values.shape)
        kernels.compute_normal_scores(values, self.knots, self.slopes, scores)
        return scores


@dataclass(frozen=True)
class Relations:
    """A ridge regression of each column's normal score on a few others."""

    mean_scores: FloatArray  # [column]
    predictors: IntArray  # [column, predictor] column indices
    coefficients: FloatArray  # [column, predictor]
    residual_deviations: FloatArray  # [column] NaN if the others do not predict it

    def compute_residuals(self, scores: FloatArray) -> FloatArray:
        """Return the residuals of ``scores``, in their standard deviations."""
        residuals = np.empty(scores.shape)
        kernels.compute_residuals(scores - self.mean_scores, self.predictors, self.coefficients, residuals)
        return residuals / self.residual_deviations

    def find_dependents(self, is_source: BoolArray) -> BoolArray:
        """Return [column] whether its prediction rests on a column for which ``is_source`` is set."""
        is_essential = np.abs(self.coefficients) >= kernels.MIN_ESSENTIAL_COEFFICIENT
        return (is_source[self.predictors] & is_essential).any(axis=1)


@dataclass(frozen=True)
class ValueCounts:
    """The distinct values of all columns, sorted by column and then by value."""

    columns: IntArray
    values: Float32Array
    counts: IntArray

    @staticmethod
    def from_sorted(sorted_values: Float32Array) -> ValueCounts:
        """Count the values of ``sorted_values`` [column, row]."""
        is_first = np.ones(sorted_values.shape, bool)
        is_first[:, 1:] = sorted_values[:, 1:] != sorted_values[:, :-1]
        starts = np.flatnonzero(is_first)
        values = sorted_values.ravel()[starts]
        counts = np.diff(starts, append=sorted_values.size)
        is_valid = ~np.isnan(values)
        return ValueCounts(starts[is_valid] // sorted_values.shape[1], values[is_valid], counts[is_valid])


def compute_column_means(values: FloatArray) -> FloatArray:
    """Return the mean over the first axis without the NaN, or 0 if all are NaN."""
    is_valid = ~np.isnan(values)
    return np.where(is_valid, values, 0).sum(axis=0) / np.maximum(is_valid.sum(axis=0), 1)


def compute_column_variances(values: FloatArray) -> FloatArray:
    return compute_column_means((values - compute_column_means(values)) ** 2)


def fit_marginals(
    values: Float32Array, previous_values: Float32Array, is_categorical: BoolArray
) -> Marginals:
    tuning = BASELINE_TUNING
    sorted_values = np.sort(values.T.copy())
    counts = np.count_nonzero(~np.isnan(sorted_values), axis=1)
    last_indices = np.maximum(counts - 1, 0)[:, None]
    knot_indices = np.rint(np.r_[0, _KNOT_QUANTILES, 1] * last_indices).astype(np.int64)
    quantiles = np.take_along_axis(sorted_values, knot_indices, axis=1).astype(np.float64)
    minimum, knots, maximum = quantiles[:, 0], quantiles[:, 1:-1].copy(), quantiles[:, -1]
    central_width = knots[:, -1] - knots[:, 0]
    deviation = np.where(central_width > 0, central_width, maximum - minimum) / np.ptp(kernels.KNOT_SCORES)
    deviation = np.where(deviation > 0, deviation, _CONSTANT_DEVIATION * np.maximum(np.abs(maximum), 1))
    intervals = np.maximum(np.diff(knots), tuning.min_interval_sd * deviation[:, None])
    tails = knots[:, [_LOWER_KNOT, -1]] - knots[:, [0, _UPPER_KNOT]]
    tails = np.maximum(tails, tuning.min_tail_sd * deviation[:, None])
    slopes = 1 / np.column_stack([tails[:, 0], intervals, tails[:, 1]])

    # A column that mostly holds one value, such as rainfall, has no meaningful scale.
    has_scale = ~is_categorical & (knots[:, _LOWER_KNOT] < knots[:, _UPPER_KNOT])
    margin = np.where(has_scale, central_width, np.inf)
    bounds = np.empty((len(counts), kernels.BOUND_COUNT))
    # A temperature also stays above zero for weeks, but an amount or a count is skewed away from it.
    median = knots[:, _MEDIAN_KNOT]
    is_amount = (minimum == 0) | ((minimum > 0) & (knots[:, -1] - median > median - knots[:, 0]))
    bounds[:, kernels.LOWER_LIMIT] = np.maximum(minimum - margin, np.where(is_amount, 0, -np.inf))
    bounds[:, kernels.UPPER_LIMIT] = maximum + margin
    bounds[:, kernels.RESOLUTION] = np.where(
        is_categorical, np.nan, find_resolutions(values, deviation, tuning.resolution_share)
    )
    knots[~has_scale] = np.nan
    marginals = Marginals(sorted_values, counts, deviation, knots, np.ascontiguousarray(slopes), bounds)
    jumps = marginals.compute_normal_scores(values) - marginals.compute_normal_scores(previous_values)
    bounds[:, kernels.JUMP_SD] = np.maximum(np.sqrt(compute_column_means(jumps**2)), tuning.min_deviation)
    return marginals


def fit_relations(scores: FloatArray, is_target: BoolArray) -> Relations:
    """Regress each column on those most correlated with it, over its rows in which ``is_target`` is set."""
    tuning = BASELINE_TUNING
    mean_scores = compute_column_means(scores)
    is_present = ~np.isnan(scores.T)  # this and the next three are [column, row]
    centered = np.where(is_present, (scores - mean_scores).T, 0)
    is_fitted = is_present & is_target.T
    targets = centered * is_fitted
    norms = np.outer(np.linalg.norm(targets, axis=1), np.linalg.norm(centered, axis=1))
    # Rounding makes the choice of predictors independent of the machine's order of summation.
    correlations = np.abs(targets @ centered.T / np.maximum(norms, 1)).round(4)
    shared_counts = is_fitted.astype(np.float32) @ is_present.T.astype(np.float32)
    correlations *= shared_counts >= tuning.min_predictor_presence * is_fitted.sum(axis=1, keepdims=True)
    np.fill_diagonal(correlations, 0)
    predictors = np.argsort(-correlations, axis=1, kind="stable")[:, : tuning.max_predictors].copy()
    is_used = np.take_along_axis(correlations, predictors, axis=1) > tuning.min_predictor_correlation

    coefficients = np.zeros(predictors.shape)
    related = np.flatnonzero(is_used[:, 0])
    is_unused = ~is_used[related, :, None]
    is_complete = is_fitted[related] & (is_present[predictors[related]] | is_unused).all(axis=1)
    design = centered[predictors[related]] * (is_complete[:, None] & ~is_unused)  # [column, predictor, row]
    penalties = tuning.ridge_penalty + tuning.ridge_penalty_per_row * is_complete.sum(axis=1)
    gram = design @ design.mT + np.eye(predictors.shape[1]) * penalties[:, None, None]
    coefficients[related] = np.linalg.solve(gram, design @ targets[related, :, None])[:, :, 0].round(6)

    residuals = Relations(mean_scores, predictors, coefficients, np.ones(len(targets))).compute_residuals(
        scores
    )
    residuals[~is_target] = np.nan
    deviations = np.sqrt(compute_column_means(residuals**2))
    score_deviations = np.sqrt((targets**2).sum(axis=1) / np.maximum(is_fitted.sum(axis=1), 1))
    is_predictable = deviations < tuning.max_residual_ratio * score_deviations
    deviations = np.where(is_predictable, np.maximum(deviations, tuning.min_deviation), np.nan)
    return Relations(mean_scores, predictors, coefficients, deviations)


def fit_schedule(rows: RecentRows, values: Float32Array, max_shares: FloatArray) -> Float32Array:
    """Return [hour of week, column] the value if the hour determines it, and otherwise NaN.

    ``max_shares`` is [column] the share of its most frequent value.
    """
    tuning = BASELINE_TUNING
    first_rows = np.full(HOURS_PER_WEEK, len(rows) - 1)
    np.minimum.at(first_rows, rows.hours_of_week, np.arange(len(rows)))
    schedule = values[first_rows]
    schedule[rows.hours_of_week[first_rows] != np.arange(HOURS_PER_WEEK)] = np.nan
    later_rows = np.flatnonzero(rows.times > rows.times[first_rows[rows.hours_of_week]] + DAY)
    actual = values[later_rows]
    expected = schedule[rows.hours_of_week[later_rows]]
    counts = np.count_nonzero(~(np.isnan(actual) | np.isnan(expected)), axis=0)
    is_scheduled = (
        (counts >= tuning.min_schedule_rows)
        & (np.count_nonzero(actual == expected, axis=0) >= tuning.min_schedule_agreement * counts)
        & (max_shares < tuning.max_schedule_value_share)
    )
    schedule[:, ~is_scheduled] = np.nan
    return schedule


def find_resolutions(values: Float32Array, deviations: FloatArray, share: float) -> FloatArray:
    """Return [column] the largest power of 10 that divides ``share`` of the values, or the least tried."""
    sample = values[:: max(len(values) // BASELINE_TUNING.resolution_sample_rows, 1)]
    candidates = 10.0 ** (
        np.floor(np.log10(deviations)) + _RESOLUTION_EXPONENTS[:, None]
    )  # [candidate, column]
    ratios = np.abs(sample / candidates[:, None])
    is_nonzero = ratios[0] > 0
    is_multiple = (np.abs(ratios - np.rint(ratios)) <= kernels.RESOLUTION_TOLERANCE * ratios) & is_nonzero
    min_counts = np.maximum(share * is_nonzero.sum(axis=0), 1)
    return np.where(is_multiple.sum(axis=1) >= min_counts, candidates, candidates[0]).max(axis=0)
