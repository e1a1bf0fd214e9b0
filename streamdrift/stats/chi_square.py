"""Pearson's (1900) chi-square test of a category mix, as a distance: the statistic per event."""

from functools import lru_cache

import numpy as np
from scipy.special import chdtri

from streamdrift.arrays import AnyArray, FloatArray

# The chi-square approximation requires this expected count in each bin.
_MIN_EXPECTED_COUNT = 5


def compute_chi_square_distance(counts: AnyArray, proportions: FloatArray) -> FloatArray:
    """Return Pearson's statistic per event, for ``counts`` [..., bin] against ``proportions``."""
    event_counts = np.maximum(counts.sum(axis=-1, keepdims=True), 1)
    expected = event_counts * proportions
    terms = (counts - expected) ** 2 / np.maximum(expected, _MIN_EXPECTED_COUNT)
    return terms.sum(axis=-1) / event_counts[..., 0]


class ChiSquareTest:
    """Compares a window's category counts with the reference's proportions."""

    name = "chi_square"
    supports_numeric = False
    supports_categorical = True

    def compute_statistic(self, counts: AnyArray, proportions: FloatArray) -> FloatArray:
        return compute_chi_square_distance(counts, proportions)

    def compute_threshold(
        self, alpha: float, event_counts: FloatArray, bin_counts: AnyArray, margin: FloatArray
    ) -> FloatArray:
        """Return the distance that a window of ``event_counts`` exceeds with probability ``alpha``.

        ``bin_counts`` is the number of bins in use, and ``margin`` is added to the distance's square root.
        """
        # Index k holds k + 1 degrees of freedom, and n bins have n - 1.
        quantiles = _compute_upper_quantiles(alpha, int(bin_counts.max()))[np.maximum(bin_counts - 2, 0)]
        return (np.sqrt(quantiles / event_counts) + margin) ** 2


@lru_cache(64)
def _compute_upper_quantiles(alpha: float, max_dof: int) -> FloatArray:
    """Return the chi-square critical values at level ``alpha``, for 1 to ``max_dof`` degrees of freedom."""
    return chdtri(np.arange(1, max_dof + 1), alpha)
