"""Detects that a fraction of a feature's values is in another unit, as from one misconfigured client.

The window is then a mixture of the reference distribution and a rescaled component. Drift can imitate a
component that overlaps the reference, so the component must be separate, and must fit better than any change
of location or scale.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri, xlogy

from streamdrift.arrays import FloatArray
from streamdrift.features.quality.faults import FeatureDiagnosis, find_sentinel_value
from streamdrift.features.quality.histogram_comparison import HistogramComparison, compute_log_moments
from streamdrift.features.quality.tuning import FAULT_TUNING
from streamdrift.features.quality.unit_change import find_nearest_conversion_factor
from streamdrift.incidents.formatting import format_number, format_percent
from streamdrift.sketches import slots


@dataclass(frozen=True)
class _MixtureTuning:
    min_proportion: float = 0.03  # of either unit; fewer values are indistinguishable from a tail
    min_factor: int = 8  # a smaller one may be another population
    max_log2_factor: int = 40  # of the candidates; a larger one could overflow
    max_overlap: float = 0.12  # with the reference, as for normal distributions 3 standard deviations apart
    max_partial_shift_sd: float = 2.5  # of a subpopulation that still overlaps the rest, which is drift
    min_bin_proportion: float = 1e-4  # added to every bin, so that a single value cannot reject a model
    max_log2_factor_error: float = 0.2  # for the factor to be reported as a known conversion factor

    # Goodness of fit, by the G statistic.
    min_expected_bin_count: float = 0.2  # for a bin to add a degree of freedom
    fit_margin_sd: int = 3  # for sampling error
    # Per value, for rounding and the shape within a bin: a base plus a multiple of the proportion.
    fit_margin_base: float = 0.03
    fit_margin_slope: float = 0.2

    # Out-of-range values must fall between these reference quantiles once the factor is removed.
    range_quantiles: tuple[float, float] = (0.005, 0.995)
    range_margin_divisor: int = 5  # widens that range by a fifth, for rounding and the factor's error
    tail_proportion: float = 0.01  # of the component, outside those quantiles
    max_unexplained_fraction: float = 0.1  # of the out-of-range values, beyond the component's own tails


_TUNING = _MixtureTuning()

# The search grids. Shifts and scales apply to normal scores.
_PROPORTIONS = 1 / (1 + np.exp(-np.linspace(-4.5, 4.5, 91)))  # from 1% to 99%
_CYCLE_SHIFTS = np.linspace(-0.6, 0.6, 7)  # by which even an unchanged feature moves
_DRIFT_SHIFTS = np.linspace(-6, 6, 49)
_DRIFT_SCALES = 2 ** np.linspace(-1, 2, 10)


@dataclass(frozen=True)
class _UnitMixture:
    proportion: float  # of the values in the other unit
    log2_factor: float
    log_likelihood_ratio: float  # against the best-fitting drift


def detect_mixed_units(comparison: HistogramComparison) -> FeatureDiagnosis | None:
    """Return the diagnosis if a mixture of units fits conclusively better than drift."""
    mixture = _fit_mixture(comparison)
    if mixture is None or mixture.log_likelihood_ratio < FAULT_TUNING.min_conclusive_llr:
        return None
    log2_magnitude = abs(mixture.log2_factor)
    known_factor = find_nearest_conversion_factor(log2_magnitude)
    if abs(np.log2(known_factor) - log2_magnitude) < _TUNING.max_log2_factor_error:
        factor_text = format_number(known_factor, 4)
    else:
        factor_text = format_number(2**log2_magnitude, 2)
    ratio_text = f"{factor_text} times" if mixture.log2_factor > 0 else f"1/{factor_text} of"
    description = (
        f"{comparison.series.feature} looks like a mix of units: "
        f"about {format_percent(mixture.proportion)} of values are about {ratio_text} "
        f"the {comparison.baseline_name}'s"
    )
    return FeatureDiagnosis("data_quality", "critical", description, mixture.proportion)


def is_unit_mixture_possible(comparison: HistogramComparison) -> bool:
    """Return whether a mixture fits better than drift, so that a few more events could confirm it."""
    mixture = _fit_mixture(comparison)
    return mixture is not None and mixture.log_likelihood_ratio > 0


def _fit_mixture(comparison: HistogramComparison) -> _UnitMixture | None:
    """Return the maximum-likelihood mixture on the grid, or None if it does not explain the window."""
    if not comparison.has_comparable_magnitudes:
        return None
    baseline_mean, baseline_deviation = compute_log_moments(comparison.baseline_summary)
    window_mean, window_deviation = compute_log_moments(comparison.window_summary)
    # A proportion p that moves by m adds p m² to the logarithms' second moment about the baseline mean.
    added_moment = (window_mean - baseline_mean) ** 2 + window_deviation**2 - baseline_deviation**2
    if added_moment < _TUNING.min_proportion * np.log2(_TUNING.min_factor) ** 2:
        return None
    counts = _get_nonzero_counts(comparison, comparison.window_summary)
    baseline = _get_nonzero_counts(comparison, comparison.baseline_summary)
    baseline /= baseline.sum()
    log2_magnitudes = np.minimum(np.sqrt(added_moment / _PROPORTIONS), _TUNING.max_log2_factor)
    log2_factors = np.r_[-log2_magnitudes, log2_magnitudes]  # [candidate]
    proportions = np.r_[_PROPORTIONS, _PROPORTIONS][:, None]  # [candidate, 1]
    rescaled = _rescale_proportions(comparison, baseline, log2_factors)  # [candidate, bin]
    unscaled = _transform_proportions(baseline, _CYCLE_SHIFTS, np.ones(1))  # [cycle shift, bin]
    expected = (1 - proportions) * unscaled[:, None] + proportions * rescaled  # [cycle shift, candidate, bin]
    divergences = _compute_divergence(counts, expected, baseline)
    cycle_index, candidate_index = np.unravel_index(np.argmin(divergences), divergences.shape)
    proportion = float(proportions[candidate_index, 0])
    log2_factor = float(log2_factors[candidate_index])
    divergence = divergences[cycle_index, candidate_index]

    overlap = np.minimum(rescaled[candidate_index], baseline).sum()
    is_separate = 2 ** abs(log2_factor) >= _TUNING.min_factor and overlap < _TUNING.max_overlap
    expected_counts = expected[cycle_index, candidate_index] * counts.sum()
    bin_count = np.count_nonzero(expected_counts > _TUNING.min_expected_bin_count)
    model_margin = (_TUNING.fit_margin_base + _TUNING.fit_margin_slope * proportion) * counts.sum()
    is_good_fit = 2 * divergence < bin_count + _TUNING.fit_margin_sd * np.sqrt(2 * bin_count) + model_margin
    if min(proportion, 1 - proportion) < _TUNING.min_proportion:
        return None
    if not (is_separate and is_good_fit and _explains_unseen_values(comparison, proportion, log2_factor)):
        return None
    drift_divergence = _compute_divergence(counts, _build_drift_models(baseline), baseline).min()
    return _UnitMixture(
        proportion, log2_factor, (drift_divergence - divergence) / comparison.variance_inflation
    )


def _get_nonzero_counts(comparison: HistogramComparison, series_summary: FloatArray) -> FloatArray:
    """Return counts [bin] without zeros, which have no unit and mask values scaled into their bin."""
    counts = series_summary[: slots.BIN_COUNT].copy()
    zero_code = np.searchsorted(comparison.bin_edges[1:-1], 0, "right")
    zero_count = counts.sum() - series_summary[slots.LOG_COUNT_SLOT]
    counts[zero_code] = max(counts[zero_code] - zero_count, 0)
    return counts


def _rescale_proportions(
    comparison: HistogramComparison, baseline: FloatArray, log2_factors: FloatArray
) -> FloatArray:
    """Return the proportions [factor, bin] if the ``baseline`` values were multiplied by each factor."""
    low, high = comparison.series.get_bin_ranges().T
    widths = np.maximum(high - low, np.finfo(float).tiny)
    edges = comparison.bin_edges[1:-1, None] / 2 ** log2_factors[:, None, None]  # [factor, edge, 1]
    return np.diff(np.clip(edges - low, 0, widths) / widths @ baseline, prepend=0, append=1)


def _transform_proportions(baseline: FloatArray, shifts: FloatArray, scales: FloatArray) -> FloatArray:
    """Return the proportions [shift and scale, bin] if the normal scores were shifted and scaled."""
    min_proportion = _TUNING.min_bin_proportion
    edges = ndtri(np.clip(np.cumsum(baseline)[:-1], min_proportion, 1 - min_proportion))
    cdfs = ndtr((edges - shifts[:, None, None]) / scales[:, None])
    return np.diff(cdfs.reshape(-1, len(edges)), prepend=0, append=1)


def _build_drift_models(baseline: FloatArray) -> FloatArray:
    """Return proportions [model, bin] in which all values drift, or a part does and overlaps the rest."""
    partial_proportions = _PROPORTIONS[::4, None, None]
    partial_shifts = _DRIFT_SHIFTS[np.abs(_DRIFT_SHIFTS) <= _TUNING.max_partial_shift_sd]
    subpopulations = _transform_proportions(baseline, partial_shifts, _DRIFT_SCALES)
    partial_models = (1 - partial_proportions) * baseline + partial_proportions * subpopulations
    return np.vstack([_transform_proportions(baseline, _DRIFT_SHIFTS, _DRIFT_SCALES), *partial_models])


def _compute_divergence(counts: FloatArray, proportions: FloatArray, baseline: FloatArray) -> FloatArray:
    """Return half the G statistic of ``counts`` [bin] against ``proportions`` [..., bin].

    The drift models have no scale outside the range, so the bins on each side of it are merged.
    """
    # Without zeros, the range may begin one bin later.
    first_code = max(int(np.argmax(baseline > 0)), slots.BELOW_RANGE_BIN + 1)
    group_starts = np.r_[slots.LOW_OUTLIER_BIN, first_code : slots.HIGH_OUTLIER_BIN]
    counts = np.add.reduceat(counts, group_starts)
    proportions = np.add.reduceat(proportions, group_starts, axis=-1)
    return xlogy(counts, counts / counts.sum() / (proportions + _TUNING.min_bin_proportion)).sum(axis=-1)


def _explains_unseen_values(comparison: HistogramComparison, proportion: float, log2_factor: float) -> bool:
    """Return whether the out-of-range values fit the rescaled component, unlike a sentinel or long tail."""
    if not comparison.unseen_values:
        return True
    if find_sentinel_value(comparison) and not comparison.series.is_discrete:
        return False
    values, counts = np.array(comparison.unseen_values, float).T
    low, high = (
        comparison.estimate_quantile(comparison.baseline_proportions, p) for p in _TUNING.range_quantiles
    )
    min_value = low - abs(low) / _TUNING.range_margin_divisor
    max_value = high + abs(high) / _TUNING.range_margin_divisor
    restored_values = values / 2**log2_factor
    is_explained = (restored_values >= min_value) & (restored_values <= max_value)
    # If most of the component lies within the range, the out-of-range values are its own tails.
    tail_count = _TUNING.tail_proportion * proportion * comparison.value_count
    tail_fraction = tail_count / max(sum(comparison.out_of_range_counts), 1)
    return bool(
        counts @ ~is_explained <= 1 + (_TUNING.max_unexplained_fraction + tail_fraction) * counts.sum()
    )
