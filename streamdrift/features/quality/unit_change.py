"""Detects a change of unit, from the mean and standard deviation of log2 |x|."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np

from streamdrift.arrays import AnyArray, FloatArray
from streamdrift.events.schema import to_snake_case
from streamdrift.features.quality.faults import FeatureDiagnosis
from streamdrift.features.quality.histogram_comparison import HistogramComparison, compute_log_moments
from streamdrift.features.quality.tuning import FAULT_TUNING
from streamdrift.incidents.formatting import format_number
from streamdrift.sketches import slots


@dataclass(frozen=True)
class _UnitChangeTuning:
    """Deviations and errors are of log2 |x|."""

    # Rescaling preserves the deviation. The bounds are wide, since a short window covers only part of a daily
    # cycle, and the margins allow for rounding, which distorts small values.
    min_deviation_ratio: float = 0.45
    max_deviation_ratio: float = 1.6
    window_deviation_margin: float = 0.01
    baseline_deviation_margin: float = 0.05

    # The tolerance for matching a known conversion factor.
    factor_tolerance_se: float = 2.5
    factor_relative_tolerance: float = 0.03

    # Drift also rescales a skewed feature, so a smaller factor needs more evidence.
    min_shift_sd: float = 1.2
    min_unknown_factor: int = 9
    min_known_factor: int = 6
    min_small_factor_shift_sd: int = 3  # for a known factor under min_known_factor

    # The units are not named if dependence this high makes the factor's standard error this large.
    max_naming_inflation: int = 2
    max_naming_error: float = 0.2

    # For a sample of values: its size, the tolerance in deviations, and its share outside the recent range.
    min_sample_values: int = 5
    sample_tolerance_sd: float = 0.1
    min_jump_share: float = 0.9

    # Temperatures.
    temperature_quantiles: tuple[float, float] = (0.03, 0.97)  # of the baseline, as its range
    temperature_range_sd: float = 2.0  # the same from the logarithms, for a baseline outside the bins
    min_celsius: int = -60  # the plausible range of the baseline's center
    max_celsius: int = 110


_TUNING = _UnitChangeTuning()

# Known conversion factors, with the larger and the smaller unit where the factor implies them.
_UNITS_BY_FACTOR: dict[float, tuple[str, str] | None] = {
    1.609: ("miles", "kilometres"),
    2.205: ("kilograms", "pounds"),
    2.54: ("inches", "centimetres"),
    3.281: ("metres", "feet"),
    3.6: ("metres a second", "kilometres an hour"),
    7: ("weeks", "days"),
    10: None,
    12: ("years", "months"),
    24: ("days", "hours"),
    30.4: ("months", "days"),
    60: ("minutes", "seconds"),
    100: ("whole units", "cents or percent"),
    365: ("years", "days"),
    1000: None,
    3600: ("hours", "seconds"),
    86400: ("days", "seconds"),
    1e6: None,
}
# The (factor, offset) that converts Celsius to each scale.
_TEMPERATURE_SCALES = {"Celsius": (1.0, 0.0), "Fahrenheit": (1.8, 32.0), "kelvin": (1.0, 273.15)}
_TEMPERATURE_WORDS = {"temp", "temperature"}


def detect_unit_change(comparison: HistogramComparison) -> FeatureDiagnosis | None:
    """Return the diagnosis if all values changed temperature scale, sign or scale factor."""
    if not comparison.has_comparable_magnitudes:
        return None
    detail = (
        _describe_temperature_change(comparison)
        or _describe_sign_change(comparison)
        or _describe_factor_change(comparison)
    )
    if not detail:
        return None
    description = f"{comparison.series.feature} looks like a change of unit: {detail}"
    return FeatureDiagnosis("schema", "critical", description, is_conclusive=True)


def describe_unit_change_of_values(feature: str, recent_values: AnyArray, values: AnyArray) -> str | None:
    """Return the conversion that maps a sample of ``recent_values`` to ``values``, or None if none does."""
    recent_logs, logs = (np.log2(np.abs(each[each != 0]), dtype=float) for each in (recent_values, values))
    if min(len(recent_logs), len(logs)) < _TUNING.min_sample_values:
        return None
    low, high = np.quantile(recent_values.astype(float), _TUNING.temperature_quantiles)
    is_jump = (
        np.mean((values < recent_values.min()) | (values > recent_values.max())) > _TUNING.min_jump_share
    )
    if is_jump and _is_temperature(feature):
        median, typical_value = (float(np.median(each)) for each in (recent_values, values))
        if description := _match_temperature_scales(low, median, high, typical_value):
            return description
    deviation = recent_logs.std()
    shift = logs.mean() - recent_logs.mean()
    known_factor = find_nearest_conversion_factor(abs(shift))
    # The values of one day are dependent, so the tolerance is a fraction of their deviation.
    tolerance = _TUNING.sample_tolerance_sd * deviation + _TUNING.factor_relative_tolerance * abs(shift)
    is_known = abs(np.log2(known_factor) - abs(shift)) <= tolerance
    is_large = abs(shift) >= _TUNING.min_shift_sd * deviation and 2 ** abs(shift) >= _TUNING.min_known_factor
    is_distinct = is_known and abs(shift) >= _TUNING.min_small_factor_shift_sd * deviation
    is_distinct &= not _is_temperature(feature)
    keeps_shape = logs.std() <= _TUNING.max_deviation_ratio * deviation + _TUNING.baseline_deviation_margin
    keeps_sign = np.median(values) * np.median(recent_values.astype(float)) >= 0
    if not (keeps_shape and keeps_sign and (is_large or is_distinct)):
        return None
    factor_text = format_number(known_factor, 4) if is_known else format_number(2 ** abs(shift), 2)
    return (
        f"values are about {f'{factor_text} times' if shift > 0 else f'1/{factor_text} of'} the recent ones"
    )


def find_nearest_conversion_factor(log2_factor: float) -> float:
    """Return the known conversion factor whose log2 is nearest to ``log2_factor``."""
    return min(_UNITS_BY_FACTOR, key=lambda factor: abs(np.log2(factor) - log2_factor))


def _is_temperature(feature: str) -> bool:
    """A temperature's zero is arbitrary, so weather alone can multiply it by a small factor."""
    return not _TEMPERATURE_WORDS.isdisjoint(to_snake_case(feature).split("_"))


def _describe_temperature_change(comparison: HistogramComparison) -> str | None:
    """Temperature scales differ by an offset, like any shift, so the feature's name must indicate one."""
    if not _is_temperature(comparison.series.feature):
        return None
    low, high = _estimate_baseline_range(comparison)
    window_sign = np.sign(comparison.estimate_quantile(comparison.window_counts, 0.5))
    typical_value = comparison.geometric_mean_magnitude * window_sign
    gap = max(low - typical_value, typical_value - high)
    outlier_count = comparison.window_counts[[slots.LOW_OUTLIER_BIN, slots.HIGH_OUTLIER_BIN]].sum()
    has_left_reference = comparison.is_reference and outlier_count > comparison.value_count / 2
    if not (has_left_reference or gap > high - low):
        return None
    return _match_temperature_scales(low, (low + high) / 2, high, typical_value)


def _match_temperature_scales(low: float, median: float, high: float, typical_value: float) -> str | None:
    """Describe the conversion that maps the range from ``low`` to ``high`` around ``typical_value``."""
    for old_scale, new_scale in permutations(_TEMPERATURE_SCALES, 2):
        old_factor, old_offset = _TEMPERATURE_SCALES[old_scale]
        new_factor, new_offset = _TEMPERATURE_SCALES[new_scale]
        old_value = (typical_value - new_offset) / new_factor * old_factor + old_offset
        is_plausible = _TUNING.min_celsius < (median - old_offset) / old_factor < _TUNING.max_celsius
        if is_plausible and low <= old_value <= high:
            return f"values are as if they went from {old_scale} to {new_scale}"
    return None


def _estimate_baseline_range(comparison: HistogramComparison) -> FloatArray:
    """Return the low and the high end of the baseline. Bins cannot resolve values beyond the reference's."""
    counts = comparison.baseline_summary[: slots.BIN_COUNT]
    quantiles = np.array([comparison.estimate_quantile(counts, p) for p in _TUNING.temperature_quantiles])
    in_range_count = counts[slots.BELOW_RANGE_BIN + 1 : slots.ABOVE_RANGE_BIN].sum()
    if in_range_count >= FAULT_TUNING.min_total_fault_fraction * counts.sum() or quantiles.prod() <= 0:
        return quantiles
    log_mean, log_deviation = compute_log_moments(comparison.baseline_summary)
    log_mean += comparison.series.log_offset / slots.FIXED_POINT_SCALE
    log_range = log_mean + _TUNING.temperature_range_sd * log_deviation * np.array([-1, 1])
    return np.sort(np.sign(quantiles[0]) * 2**log_range)


def _describe_sign_change(comparison: HistogramComparison) -> str | None:
    """Test whether a feature of one sign now has the other, with the same magnitude."""
    baseline_mean, baseline_deviation = compute_log_moments(comparison.baseline_summary)
    window_mean, _ = compute_log_moments(comparison.window_summary)
    low, high = comparison.baseline_range
    below_count, above_count = comparison.out_of_range_counts
    opposite_side_count = below_count if high > 0 else above_count
    nonzero_count = comparison.window_summary[slots.LOG_COUNT_SLOT]
    has_opposite_values = all(
        float(value) * comparison.estimate_mean(comparison.baseline_proportions) < 0
        for value, _ in comparison.unseen_values
    )
    is_negated = (
        low * high >= 0
        and has_opposite_values
        and opposite_side_count >= FAULT_TUNING.min_total_fault_fraction * nonzero_count
        and abs(window_mean - baseline_mean) < baseline_deviation
    )
    return "values have the opposite sign" if is_negated else None


def _describe_factor_change(comparison: HistogramComparison) -> str | None:
    """Test whether all values were multiplied by one factor, which shifts their logarithms."""
    nonzero_count = comparison.window_summary[slots.LOG_COUNT_SLOT]
    baseline_mean, baseline_deviation = compute_log_moments(comparison.baseline_summary)
    window_mean, window_deviation = compute_log_moments(comparison.window_summary)
    log2_factor = abs(window_mean - baseline_mean)
    factor = 2**log2_factor
    min_deviation = _TUNING.min_deviation_ratio * baseline_deviation
    max_deviation = _TUNING.max_deviation_ratio * baseline_deviation + _TUNING.baseline_deviation_margin
    if not min_deviation <= window_deviation + _TUNING.window_deviation_margin <= max_deviation:
        return None
    known_factor = find_nearest_conversion_factor(log2_factor)
    sampling_tolerance = _TUNING.factor_tolerance_se * baseline_deviation / np.sqrt(nonzero_count)
    tolerance = sampling_tolerance + _TUNING.factor_relative_tolerance * log2_factor
    is_known = abs(np.log2(known_factor) - log2_factor) <= tolerance
    min_factor = _TUNING.min_known_factor if is_known else _TUNING.min_unknown_factor
    is_large = log2_factor >= _TUNING.min_shift_sd * baseline_deviation and factor >= min_factor
    is_distinct = is_known and log2_factor >= _TUNING.min_small_factor_shift_sd * baseline_deviation
    is_distinct &= not _is_temperature(comparison.series.feature)
    if not (is_large or is_distinct):
        return None
    is_increase = window_mean > baseline_mean
    factor_text = format_number(known_factor, 4) if is_known else format_number(factor, 2)
    ratio_text = f"{factor_text} times" if is_increase else f"1/{factor_text} of"
    description = f"values are about {ratio_text} the {comparison.baseline_name}'s"
    # A short window of a serially dependent feature cannot distinguish adjacent known factors.
    standard_error = baseline_deviation * np.sqrt(min(comparison.variance_inflation / nonzero_count, 1))
    is_ambiguous = (
        comparison.variance_inflation > _TUNING.max_naming_inflation
        and standard_error > _TUNING.max_naming_error
    )
    if is_known and not is_ambiguous and (units := _UNITS_BY_FACTOR[known_factor]):
        description += " (as from {} to {})".format(*(units if is_increase else units[::-1]))
    return description
