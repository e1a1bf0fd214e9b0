"""Preselects the columns of a wide sample that a slice search is worth running on."""

from collections.abc import Sequence

import numpy as np

from streamdrift.arrays import AnyArray, FloatArray, IntArray
from streamdrift.features.attribution.slice_search import SEARCH_TUNING

# A number is split at the quantiles of at most about this many of the window's rows.
_BIN_COUNT = 10
_MAX_QUANTILE_ROWS = 256
# Categories share this many bins, by their hash.
_CATEGORY_BIN_COUNT = 1021


def rank_columns(
    baseline_values: AnyArray, window_values: AnyArray, is_categorical: Sequence[bool], scores: FloatArray
) -> IntArray:
    """Return the column indices, by how unevenly one condition on each splits the excess of any score.

    The values are [row, column], and ``scores`` is [score, row] with the baseline's rows first.
    """
    baseline_size = len(baseline_values)
    values = np.concatenate([baseline_values, window_values]).T.copy()  # [column, row]
    is_window = np.arange(values.shape[1]) >= baseline_size
    # Centering each side removes the change that all rows share.
    deviations = np.concatenate(
        [side - side.mean(axis=1, keepdims=True) for side in np.split(scores, [baseline_size], axis=1)],
        axis=1,
    ) / np.maximum(scores.std(axis=1, keepdims=True), np.finfo(float).tiny)
    weights = [np.ones(len(is_window)), *deviations]
    gains = np.zeros(len(values))
    is_category = np.array(is_categorical, bool)
    for column in np.flatnonzero(is_category).tolist():
        codes = np.nan_to_num(values[column]).astype(np.int64) % _CATEGORY_BIN_COUNT
        sums = _sum_bins(2 * codes[None] + is_window, weights, _CATEGORY_BIN_COUNT)
        gains[column] = _compute_max_gains(sums, len(window_values))[0]
    if not is_category.all():
        sums = _sum_bins(
            2 * _bin_numbers(values[~is_category], baseline_size) + is_window, weights, _BIN_COUNT
        )
        # The conditions are each bin, and the bins on either side of each threshold.
        lower_sums = np.cumsum(sums, axis=2)
        sums = np.concatenate([sums, lower_sums, lower_sums[:, :, -1:] - lower_sums], axis=2)
        gains[~is_category] = _compute_max_gains(sums, len(window_values))
    return np.argsort(-gains.astype(np.float32), kind="stable")


def _bin_numbers(values: AnyArray, baseline_size: int) -> AnyArray:
    """Return [column, row] the quantile bin. A missing value is in the first."""
    stride = max((values.shape[1] - baseline_size) // _MAX_QUANTILE_ROWS, 1)
    ordered = np.sort(values[:, baseline_size::stride])
    counts = np.count_nonzero(~np.isnan(ordered), axis=1)
    edges = np.take_along_axis(ordered, counts[:, None] * np.arange(1, _BIN_COUNT) // _BIN_COUNT, axis=1)
    # A value that fills the lowest quantiles is separated from the values above it, and any other from below.
    edges = np.where(edges == ordered[:, :1], np.nextafter(edges, np.inf), edges)
    codes = np.zeros(values.shape, np.uint8)
    for edge in edges.T:
        codes += values >= edge[:, None]
    return codes


def _sum_bins(keys: AnyArray, weights: Sequence[FloatArray], bin_count: int) -> FloatArray:
    """Return [weight, column, bin, side] for ``keys`` [column, row], which are 2 * bin + side."""
    sums = [
        [np.bincount(row_keys, each, 2 * bin_count) for each in weights] for row_keys in map(np.intp, keys)
    ]
    return np.array(sums).swapaxes(0, 1).reshape(len(weights), len(keys), bin_count, 2)


def _compute_max_gains(sums: FloatArray, window_size: int) -> FloatArray:
    """Return [column] the largest squared z-score of an excess. The first weight of ``sums`` counts rows."""
    baseline_counts, window_counts = np.moveaxis(sums[0], -1, 0)
    baseline_sums, window_sums = np.moveaxis(sums[1:], -1, 0)
    ratios = window_counts / (baseline_counts + SEARCH_TUNING.prior_row_count)
    excess = np.maximum(window_sums - ratios * baseline_sums, 0)
    variances = window_counts * (1 - window_counts / window_size) * (1 + ratios)
    return (excess**2 / np.maximum(variances, 1)).max(axis=(0, 2))
