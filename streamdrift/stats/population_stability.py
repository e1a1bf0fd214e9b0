"""The population stability index (PSI), which is Jeffreys' (1946) divergence over the bins.

The same small constant is added to the proportions on both sides, so the index is finite for an empty bin and
0 for equal distributions. For small changes it equals the chi-square distance, whose threshold it uses.
"""

import numpy as np

from streamdrift.arrays import AnyArray, FloatArray
from streamdrift.stats.chi_square import ChiSquareTest

# Added to every proportion inside the logarithm.
PSI_SMOOTHING = 0.0003


class PopulationStabilityTest:
    """Compares a window's histogram or category counts with the reference's proportions."""

    name = "psi"
    supports_numeric = True
    supports_categorical = True

    def compute_statistic(self, counts: AnyArray, proportions: FloatArray) -> FloatArray:
        """Return the index of ``counts`` [..., bin] against ``proportions``."""
        observed = counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1)
        log_ratios = np.log((observed + PSI_SMOOTHING) / (proportions + PSI_SMOOTHING))
        return ((observed - proportions) * log_ratios).sum(axis=-1)

    def compute_threshold(
        self, alpha: float, event_counts: FloatArray, bin_counts: AnyArray, margin: FloatArray
    ) -> FloatArray:
        return ChiSquareTest().compute_threshold(alpha, event_counts, bin_counts, margin)
