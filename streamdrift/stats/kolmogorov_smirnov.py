"""The Kolmogorov-Smirnov distance: the maximum difference between two distribution functions.

It is evaluated at the bin edges, so it is at most one bin's proportion (about 8%) below the exact distance,
and much closer for smooth changes. Smirnov (1948), "Table for estimating the goodness of fit".
"""

import numpy as np

from streamdrift.arrays import AnyArray, FloatArray


class KolmogorovSmirnovTest:
    """Compares a window's numeric histogram with the reference's proportions."""

    name = "ks"
    supports_numeric = True
    supports_categorical = False

    def compute_statistic(self, counts: AnyArray, proportions: FloatArray) -> FloatArray:
        """Return the distance of ``counts`` [..., bin] from ``proportions``."""
        observed = counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1)
        return np.abs(np.cumsum(observed - proportions, axis=-1)).max(axis=-1)

    def compute_threshold(
        self, alpha: float, event_counts: FloatArray, bin_counts: AnyArray, margin: FloatArray
    ) -> FloatArray:
        """Return the Dvoretzky-Kiefer-Wolfowitz bound at level ``alpha``, for windows of ``event_counts``.

        ``margin`` is the square root of a chi-square distance. The KS distance is at most half of that.
        """
        return np.sqrt(-np.log(alpha / 2) / (2 * event_counts)) + margin / 2
