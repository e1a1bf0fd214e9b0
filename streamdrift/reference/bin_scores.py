"""Rank-based scores for the bins of a series, which are insensitive to units, ties and outliers.

``proportions`` and scores are arrays [bin].
"""

import numpy as np
from scipy.special import ndtri

from streamdrift.arrays import AnyArray, BoolArray, FloatArray
from streamdrift.sketches.series import BinnedSeries
from streamdrift.sketches.slots import BIN_COUNT, HIGH_OUTLIER_BIN, LOW_OUTLIER_BIN, UNSEEN_CATEGORY_BIN

# In standard deviations. One extreme value then weighs no more than three typical ones.
_MAX_NORMAL_SCORE = 3.0
# Scores with a smaller variance are treated as constant.
_MIN_SCORE_VARIANCE = 1e-9


def get_inlier_mask(series: BinnedSeries) -> BoolArray:
    """Return [bin]: whether drift is measured on it. Outliers and unseen categories have separate tests."""
    excluded_bins = [LOW_OUTLIER_BIN, HIGH_OUTLIER_BIN] if series.is_numeric else [UNSEEN_CATEGORY_BIN]
    is_inlier = np.ones(BIN_COUNT, bool)
    is_inlier[excluded_bins] = False
    return is_inlier


def compute_inlier_proportions(series: BinnedSeries, counts: AnyArray) -> FloatArray:
    """Return [..., bin]: each bin's proportion of the inliers. ``counts`` starts at the series' first bin."""
    inlier_counts = counts[..., :BIN_COUNT] * get_inlier_mask(series)
    return inlier_counts / np.maximum(inlier_counts.sum(axis=-1, keepdims=True), 1)


def compute_mid_ranks(proportions: FloatArray) -> FloatArray:
    """Return the cumulative proportion at the middle of each bin."""
    return np.cumsum(proportions) - proportions / 2


def compute_normal_scores(proportions: FloatArray) -> FloatArray:
    """Return the normal quantile of each bin's mid-rank (van der Waerden scores).

    A bin outside the reference's range gets the score of the nearest occupied bin.
    """
    ranks = compute_mid_ranks(proportions)
    occupied_ranks = ranks[proportions > 0] if proportions.any() else np.array([0.5])
    scores = ndtri(np.clip(ranks, occupied_ranks[0], occupied_ranks[-1]))
    return np.clip(scores, -_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE)


def standardize_scores(scores: FloatArray, proportions: FloatArray) -> FloatArray:
    """Return ``scores`` with mean 0 and variance 1 under ``proportions``, or zeros if they are constant."""
    centered = scores - proportions @ scores
    variance = proportions @ centered**2
    return centered / np.sqrt(variance) if variance > _MIN_SCORE_VARIANCE else np.zeros(BIN_COUNT)


def find_imputation_bins(series: BinnedSeries, proportions: FloatArray) -> list[int]:
    """Return the bins of a numeric series in which an imputed median, mean or 0 would fall.

    A histogram locates the median and mean only approximately, so each contributes its two nearest bins.
    """
    occupied_bins = np.flatnonzero(proportions)
    ranges = series.get_bin_ranges()[occupied_bins]
    midpoints = ranges.mean(axis=1)
    median_distances = np.abs(compute_mid_ranks(proportions)[occupied_bins] - 0.5)
    mean_distances = np.abs(midpoints - proportions[occupied_bins] @ midpoints)
    near_median = np.argsort(median_distances, kind="stable")[:2]
    near_mean = np.argsort(mean_distances, kind="stable")[:2]
    containing_zero = np.flatnonzero((ranges[:, 0] <= 0) & (ranges[:, 1] >= 0))
    return np.unique(occupied_bins[np.r_[near_median, near_mean, containing_zero]]).tolist()
