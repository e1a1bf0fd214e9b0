"""Least-squares change-point estimation: when a series' mean rose, and whether by a step or along a ramp.

This estimator takes every value, oldest first. ``window_change_point.py`` takes window sums, and explains why
there are two. ``variance_inflation`` is the factor by which serial dependence raises the variance of a mean.
"""

from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import FloatArray, IntArray
from streamdrift.times import WEEK


@dataclass(frozen=True)
class _ChangePointThresholds:
    # The log-likelihood ratio at which one hypothesis fits clearly better than another.
    min_log_likelihood_ratio: float = 4.0
    # In standard errors. If neither shape fits clearly better for a step this large, neither ever will.
    conclusive_step_z: float = 20.0
    # In values after a step, so that a few extreme ones cannot determine its position.
    min_step_length: int = 16
    # In values. A shorter ramp is equivalent to a step.
    min_ramp_length: int = 400
    # A second step needs this z-score, this size in the series' units, and this many values after it.
    min_second_step_z: float = 6.0
    min_second_step_size: float = 0.2
    min_second_step_length: int = 64
    # A sustained increase is tested on this many block means. It needs this t statistic and relative size.
    increase_block_count: int = 24
    min_increase_t: float = 5.0
    min_relative_increase: float = 0.25
    # The increase must persist in this many final blocks.
    final_block_count: int = 4
    # In microseconds on either side of a sustained increase, so that a weekly cycle is not mistaken for one.
    min_side_duration: int = WEEK
    # The number of blocks in ``estimate_block_variance``.
    variance_block_count: int = 12


_THRESHOLDS = _ChangePointThresholds()

MIN_LOG_LIKELIHOOD_RATIO = _THRESHOLDS.min_log_likelihood_ratio

_MIN_DIVISOR = 1e-300


@dataclass(frozen=True)
class ChangePoint:
    """The onset and shape of an increase."""

    post_change_count: int  # how many of the newest values come after the onset
    is_gradual: bool
    is_shape_certain: bool  # whether one shape fits clearly better


def find_change_point(series: FloatArray, variance_inflation: float) -> ChangePoint:
    """Return the step or ramp that best fits an increase from 0 in the standardized ``series``."""
    value_count = len(series)
    # A ramp may have begun before the series did, so lengths extend to twice its length.
    lengths = np.arange(1.0, 2 * value_count + 1)
    suffix_sums = np.cumsum(np.pad(series[::-1], (0, value_count)))
    # A fit is the reduction in squared error, for each length of the change.
    step_fits = np.maximum(suffix_sums[:value_count], 0) ** 2 / lengths[:value_count]
    step_fits[: min(_THRESHOLDS.min_step_length, value_count) - 1] = 0
    # A ramp's regressor is 1, 2, ... up to its length, without the part before the series.
    ramp_norms = _sum_squares_up_to(lengths) - _sum_squares_up_to(np.maximum(lengths - value_count, 0))
    ramp_fits = np.maximum(np.cumsum(suffix_sums), 0) ** 2 / ramp_norms
    step_length = int(step_fits.argmax()) + 1
    ramp_length = int(ramp_fits.argmax()) + 1

    post_change = series[-step_length:]
    inflated_variance = max(float(post_change.var()), 1.0) * variance_inflation
    noise_variance = max(inflated_variance, estimate_block_variance(post_change))
    log_likelihood_ratio = (ramp_fits.max() - step_fits.max()) / (2 * noise_variance)
    is_gradual = bool(log_likelihood_ratio > 0 and ramp_length >= _THRESHOLDS.min_ramp_length)
    is_shape_certain = bool(
        abs(log_likelihood_ratio) >= _THRESHOLDS.min_log_likelihood_ratio
        or step_fits.max() / noise_variance >= _THRESHOLDS.conclusive_step_z**2
    )
    post_change_count = min(ramp_length, value_count) if is_gradual else step_length
    return ChangePoint(post_change_count, is_gradual, is_shape_certain)


def remove_level_shifts(series: FloatArray) -> FloatArray:
    """Return the residuals of each of ``series`` [series, row] from its best-fitting single step."""
    row_count = series.shape[1]
    residuals = series - series.mean(axis=1, keepdims=True)
    prefix_lengths = np.arange(1, row_count)
    prefix_sums = residuals.cumsum(axis=1)[:, :-1]
    split_indices = (prefix_sums**2 / (prefix_lengths * (row_count - prefix_lengths))).argmax(axis=1) + 1
    for values, split_index in zip(residuals, split_indices.tolist(), strict=True):
        values[:split_index] -= values[:split_index].mean()
        values[split_index:] -= values[split_index:].mean()
    return residuals


def find_second_level_shift(series: FloatArray, variance_inflation: float) -> ChangePoint | None:
    """Return a further large and abrupt increase within ``series``, which starts after a first change."""
    value_count = len(series)
    after_counts = np.arange(1, value_count)
    before_counts = value_count - after_counts
    # For each split, the mean after it minus the mean before it.
    step_sizes = np.cumsum(series[::-1] - series.mean())[:-1] * value_count / (after_counts * before_counts)
    noise_variance = max(float(series.var()), 1.0) * variance_inflation
    z_scores = step_sizes / np.sqrt((1 / after_counts + 1 / before_counts) * noise_variance)
    z_scores[after_counts < _THRESHOLDS.min_second_step_length] = 0
    z_scores[before_counts < _THRESHOLDS.min_ramp_length] = 0
    z_scores[step_sizes < _THRESHOLDS.min_second_step_size] = 0
    if value_count < 2 or z_scores.max() < _THRESHOLDS.min_second_step_z:
        return None
    initial_level = series[: (value_count - int(z_scores.argmax())) // 2].mean()
    change = find_change_point(series - initial_level, variance_inflation)
    # A ramp is a continuation of the first change.
    return change if change.is_shape_certain and not change.is_gradual else None


def find_sustained_increase(
    losses: FloatArray, weights: FloatArray, times: IntArray, min_index: int
) -> int | None:
    """Return the index, at least ``min_index``, at which ``losses`` increase significantly and stay high.

    Returns None if there is no such increase. The test is Student's two-sample t-test on weighted block
    means. ``times`` are in microseconds.
    """
    block_count = _THRESHOLDS.increase_block_count
    block_starts = np.arange(block_count) * len(losses) // block_count
    block_weights = np.maximum(np.add.reduceat(weights, block_starts), _MIN_DIVISOR)
    block_means = np.add.reduceat(losses * weights, block_starts) / block_weights
    best_index = None
    best_t = _THRESHOLDS.min_increase_t
    for block_index, start in enumerate(block_starts.tolist()):
        if start < min_index:
            continue
        if min(times[start] - times[0], times[-1] - times[start]) < _THRESHOLDS.min_side_duration:
            continue
        before = block_means[:block_index]
        after = block_means[block_index:]
        sustained_level = min(after.mean(), after[-_THRESHOLDS.final_block_count :].mean())
        is_large = sustained_level > (1 + _THRESHOLDS.min_relative_increase) * before.mean()
        pooled_variance = (len(before) * before.var() + len(after) * after.var()) / (block_count - 2)
        standard_error = np.sqrt(pooled_variance * (1 / len(before) + 1 / len(after)))
        t = (after.mean() - before.mean()) / max(standard_error, _MIN_DIVISOR)
        if is_large and t > best_t:
            best_index = start
            best_t = t
    return best_index


def estimate_block_variance(series: FloatArray) -> float:
    """Return the long-run variance per value, from the differences of adjacent block means.

    It is measured on the series itself, because a degraded model's errors are more autocorrelated than the
    baseline's. It is 0 for a series with fewer values than blocks.
    """
    block_count = _THRESHOLDS.variance_block_count
    block_size = len(series) // block_count
    if not block_size:
        return 0.0
    block_means = series[-block_size * block_count :].reshape(block_count, block_size).mean(axis=1)
    return float(np.diff(block_means).var() / 2 * block_size)


def _sum_squares_up_to(n: FloatArray) -> FloatArray:
    """Return 1² + 2² + ... + n²."""
    return n * (n + 1) * (2 * n + 1) / 6
