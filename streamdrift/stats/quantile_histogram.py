"""A coarse histogram of a variable in the baseline, with which later rows are compared and reweighted."""

from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import AnyArray, BoolArray, FloatArray, IntArray
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.reference import QuantileHistogramV2
from streamdrift.stats.jackknife import sum_by_group

_EDGE_QUANTILES = (0.01, 0.2, 0.5, 0.8, 0.99)
_BIN_COUNT = len(_EDGE_QUANTILES) + 1
# Ties can leave a bin of the baseline empty. As a divisor, its proportion is at least this.
_MIN_BIN_PROPORTION = _EDGE_QUANTILES[0] / 2
# Importance ratios are truncated at this, so that a few rows cannot dominate an estimate.
_MAX_IMPORTANCE_RATIO = 5.0
_MIN_DIVISOR = 1e-300


@stored_as(QuantileHistogramV2)
@dataclass(frozen=True)
class QuantileHistogram:
    """Bins between quantiles of the baseline. The first and last are its tails, where it has few rows."""

    edges: FloatArray
    proportions: FloatArray  # [bin]

    @staticmethod
    def fit(values: AnyArray) -> QuantileHistogram:
        edges = np.sort(values)[(np.array(_EDGE_QUANTILES) * len(values)).astype(int)].astype(float)
        # A value equal to the last quantile is not in the tail.
        edges[-1] = np.nextafter(edges[-1], np.inf)
        return QuantileHistogram(edges, _compute_proportions(edges, values))

    def is_in_tails(self, values: AnyArray) -> BoolArray:
        return (values < self.edges[0]) | (values >= self.edges[-1])

    def compute_importance_weights(self, values: AnyArray, weights: FloatArray) -> FloatArray:
        """Return ``weights`` [row], rescaled so that ``values`` match the baseline. Tails get weight 0."""
        bin_indices = _find_bin_indices(self.edges, values)
        bin_weights = np.maximum(sum_by_group(bin_indices, weights, _BIN_COUNT), _MIN_DIVISOR)
        ratios = self.proportions * weights.sum() / bin_weights
        ratios[[0, -1]] = 0
        return weights * ratios.clip(max=_MAX_IMPORTANCE_RATIO)[bin_indices]

    def compute_design_effect(self, values: AnyArray) -> float:
        """Return the factor by which reweighting the baseline to ``values`` reduces its effective size.

        This is Kish's design effect, which equals 1 plus the chi-square distance.
        """
        observed = _compute_proportions(self.edges, values)
        return max(float(np.sum(observed**2 / np.maximum(self.proportions, _MIN_BIN_PROPORTION))), 1.0)


def _compute_proportions(edges: FloatArray, values: AnyArray) -> FloatArray:
    return np.bincount(_find_bin_indices(edges, values), minlength=_BIN_COUNT) / len(values)


def _find_bin_indices(edges: FloatArray, values: AnyArray) -> IntArray:
    # With so few edges, comparing with all of them is several times faster than a binary search.
    return (np.ascontiguousarray(values) >= edges[:, None]).sum(axis=0, dtype=np.int8).astype(np.int64)
