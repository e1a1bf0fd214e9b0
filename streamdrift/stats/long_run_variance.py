"""The variance and tails of window sums in the reference, for windows of every length.

The statistic is z = sum / sqrt(event count), whose variance is 1 for independent events. Windows are
contiguous and never shuffled, so autocorrelation and repeat visitors appear as variance that grows with the
window length.

This estimator takes block sums, which are all that the feature pipeline keeps. ``residual_variance.py`` takes
single rows, and explains why there are two.
"""

from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import AnyArray, BoolArray, FloatArray
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.reference import VarianceProfileV2
from streamdrift.stats.moments import compute_moments

# Overlapping windows have this multiple of the degrees of freedom of disjoint ones.
OVERLAP_DOF_FACTOR = 1.5


@dataclass(frozen=True)
class _ProfileThresholds:
    # A length is profiled if the reference holds this many disjoint windows of it.
    min_window_count: int = 3
    # Windows start at this many offsets per window length.
    offsets_per_window: int = 4
    # The minimum degrees of freedom of the variance under independence, for a series with few events.
    min_initial_dof: int = 3
    # In standard errors: the margin by which a variance must exceed that of shorter windows.
    min_growth_z: float = 2.9
    # Above this variance, a series counts as dependent at every longer length.
    dependent_variance: float = 1.25
    # A variance under 1 needs this many windows. It is replaced by an upper bound at this many standard
    # errors, which is then raised by the excess kurtosis over this divisor.
    min_underdispersion_windows: int = 30
    underdispersion_z: int = 4
    underdispersion_kurtosis_divisor: int = 8
    # Seasonality can explain all of a series' variance, but its fit is not that accurate at every hour.
    min_variance: float = 0.25
    # In standard errors: how far skewness and kurtosis are shrunk towards 0, with and without dependence.
    dependent_moment_margin: float = 1.0
    independent_moment_margin: float = 2.5
    # A tail's scale is estimated from one window in this many, and from at least this many windows.
    tail_fraction_divisor: int = 100
    min_tail_windows: int = 16
    # The degrees of freedom of the low-frequency variance are at most the reciprocal of this.
    min_relative_uncertainty: float = 1e-9


_THRESHOLDS = _ProfileThresholds()


@stored_as(VarianceProfileV2)
@dataclass(frozen=True)
class VarianceProfile:
    """The null distribution of z by window size. Fields from ``variance`` on are float32 [window, series]."""

    window_sizes: FloatArray  # [window] in events, doubling
    window_counts: FloatArray  # [window] how many disjoint windows the reference holds
    long_run_variance: FloatArray  # [series] the significant part of the longest windows' variance
    variance: AnyArray
    degrees_of_freedom: AnyArray  # of ``variance``
    skew: AnyArray  # the part that exceeds sampling error
    kurtosis: AnyArray  # likewise, of the excess kurtosis
    upper_extreme: AnyArray  # the largest z in the reference
    lower_extreme: AnyArray  # the largest -z
    # Where dependence makes a tail heavy, the distance over which it decays by a factor of e; else 0.
    upper_tail_scale: AnyArray
    lower_tail_scale: AnyArray

    def interpolate(self, table: AnyArray, window_sizes: FloatArray) -> FloatArray:
        """Interpolate ``table`` [window, series] to ``window_sizes``, linearly in the log of the size.

        Beyond the profiled sizes, the nearest row is used.
        """
        row_indices = np.arange(len(self.window_sizes))
        positions = np.interp(np.log(window_sizes), np.log(self.window_sizes), row_indices)
        lower_rows = positions.astype(int)
        upper_rows = np.minimum(lower_rows + 1, len(table) - 1)
        fractions = (positions - lower_rows)[:, None]
        return table[lower_rows] * (1 - fractions) + table[upper_rows] * fractions

    @property
    def is_dependent(self) -> BoolArray:
        """[series] whether it has significant serial dependence."""
        return self.long_run_variance > _THRESHOLDS.dependent_variance * np.minimum(self.variance[0], 1)


def compute_prefix_sums(blocks: AnyArray) -> AnyArray:
    """Return [block + 1, ...]: the cumulative sums of ``blocks`` [block, ...], after a row of zeros."""
    prefix_sums = np.zeros((len(blocks) + 1, *blocks.shape[1:]), np.result_type(blocks, np.int64))
    np.cumsum(blocks, axis=0, out=prefix_sums[1:])
    return prefix_sums


def compute_window_sums(prefix_sums: AnyArray, length: int) -> AnyArray:
    """Return the sums of overlapping windows of ``length`` blocks, from ``compute_prefix_sums``."""
    stride = max(1, length // _THRESHOLDS.offsets_per_window)
    return prefix_sums[length::stride] - prefix_sums[: len(prefix_sums) - length : stride]


def get_window_lengths(block_count: int) -> list[int]:
    """Return the profiled window lengths in blocks: 1, 2, 4 and so on."""
    length_count = max(1, (block_count // _THRESHOLDS.min_window_count).bit_length())
    return [1 << k for k in range(length_count)]


def fit_variance_profile(
    sums: FloatArray, event_counts: FloatArray, events_per_block: float
) -> VarianceProfile:
    """Fit a profile to the ``sums`` of standardized residuals and their ``event_counts`` [block, series]."""
    prefix_sums = compute_prefix_sums(sums)
    prefix_counts = compute_prefix_sums(event_counts)
    lengths = get_window_lengths(len(sums))
    window_counts = len(sums) / np.array(lengths)
    # In the order of the fields of VarianceProfile.
    tables = np.zeros((8, len(lengths), sums.shape[1]))
    variance, dof, skew, kurtosis, upper_extreme, lower_extreme, upper_tail_scale, lower_tail_scale = tables
    # [series] the variance that is significant at the lengths so far, and its degrees of freedom.
    accepted_variance = np.ones(sums.shape[1])
    accepted_dof = np.maximum(prefix_counts[-1], _THRESHOLDS.min_initial_dof)
    for k, length in enumerate(lengths):
        window_sizes = compute_window_sums(prefix_counts, length)
        z = compute_window_sums(prefix_sums, length) / np.sqrt(np.maximum(window_sizes, 1))
        deviation, sample_skew, sample_kurtosis = compute_moments(z, axis=0).T
        # Estimating the reference's mean costs one window.
        sample_dof = max(window_counts[k] - 1, 1) * (OVERLAP_DOF_FACTOR if length > 1 else 1)
        nonempty_count = np.maximum(np.count_nonzero(window_sizes, axis=0), 1)
        sample_variance = deviation**2 * len(z) / nonempty_count / (1 - 1 / max(window_counts[k], 2))
        # The standard error of the cube root of a variance ratio (Wilson and Hilferty, 1931).
        root_error = np.sqrt(2 / (9 * sample_dof))
        if k == 0 and window_counts[0] >= _THRESHOLDS.min_underdispersion_windows:
            upper_bound = sample_variance * (1 + _THRESHOLDS.underdispersion_z * root_error) ** 3
            upper_bound *= np.maximum(1, 1 + sample_kurtosis / _THRESHOLDS.underdispersion_kurtosis_divisor)
            accepted_variance = np.clip(upper_bound, _THRESHOLDS.min_variance, 1)

        critical_ratio = (1 - root_error**2 + _THRESHOLDS.min_growth_z * root_error) ** 3
        has_grown = sample_variance > accepted_variance * critical_ratio
        was_dependent = accepted_variance > _THRESHOLDS.dependent_variance
        is_dependent = was_dependent | (has_grown & (sample_variance > _THRESHOLDS.dependent_variance))
        is_accepted = has_grown | is_dependent
        max_variance = np.maximum(accepted_variance, sample_variance)
        accepted_variance = np.where(is_accepted, max_variance, accepted_variance)
        accepted_dof = np.where(is_accepted, sample_dof, accepted_dof)
        # Growth that is not significant counts by half, and at this length only.
        variance[k] = np.maximum(accepted_variance, (accepted_variance + sample_variance) / 2)
        dof[k] = accepted_dof

        # The standard errors of skewness and kurtosis are sqrt(6 / n) and sqrt(24 / n).
        z_margin = np.where(
            is_dependent, _THRESHOLDS.dependent_moment_margin, _THRESHOLDS.independent_moment_margin
        )
        scaled_margin = z_margin / np.sqrt(sample_dof)
        skew_margin = np.sqrt(6) * scaled_margin
        kurtosis_margin = np.sqrt(24) * scaled_margin
        # The higher moments are rescaled where the sample's deviation is below the accepted one.
        deviation_ratio = np.minimum(deviation / np.sqrt(accepted_variance), 1)
        skew[k] = np.sign(sample_skew) * np.maximum(np.abs(sample_skew) - skew_margin, 0) * deviation_ratio**3
        kurtosis[k] = np.maximum(sample_kurtosis - kurtosis_margin, 0) * deviation_ratio**4
        upper_extreme[k] = z.max(axis=0)
        lower_extreme[k] = -z.min(axis=0)
        heavy_tailed = np.flatnonzero(is_dependent & (kurtosis[k] > kurtosis_margin))
        upper_tail_scale[k, heavy_tailed] = _estimate_tail_scale(z[:, heavy_tailed])
        lower_tail_scale[k, heavy_tailed] = _estimate_tail_scale(-z[:, heavy_tailed])

    dof[:] = np.minimum(dof, _estimate_low_frequency_dof(variance, window_counts))
    mean_window_sizes = events_per_block * np.array(lengths, float)
    return VarianceProfile(mean_window_sizes, window_counts, accepted_variance, *tables.astype(np.float32))


def _estimate_tail_scale(z: FloatArray) -> FloatArray:
    """Return [series]: the mean excess of the largest ``z``, which is the scale of an exponential tail."""
    tail_count = max(_THRESHOLDS.min_tail_windows, len(z) // _THRESHOLDS.tail_fraction_divisor)
    tail = np.sort(z, axis=0)[-tail_count:]
    return tail.mean(axis=0) - tail[0]


def _estimate_low_frequency_dof(variance: FloatArray, window_counts: FloatArray) -> FloatArray:
    """Return the degrees of freedom of ``variance`` [window, series] that low-frequency variation allows.

    A short window's variance includes all slower variation, of which the reference holds few periods. The
    variance that dependence adds to a mean is decomposed by time scale, and the degrees of freedom of the
    components are combined by Satterthwaite's (1946) formula.
    """
    # Both are proportional to the variance of a window's mean.
    total_variance = variance * window_counts[:, None]
    excess = (variance - variance[0]) * window_counts[:, None]
    # The excess at a length is the maximum over that length and all longer ones.
    excess = np.maximum.accumulate(excess[::-1], axis=0)[::-1]
    components = excess - np.r_[excess[1:], excess[-1:] * 0]
    component_dof = np.maximum(window_counts - 1, 1)[:, None]
    uncertainty = np.cumsum((components**2 / component_dof)[::-1], axis=0)[::-1]
    min_uncertainty = _THRESHOLDS.min_relative_uncertainty * total_variance**2
    return total_variance**2 / np.maximum(uncertainty, min_uncertainty)
