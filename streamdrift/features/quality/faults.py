"""Rules that distinguish data faults from drift in a histogram comparison.

A ``diagnose_*`` function describes a fault that its statistic has already established. A ``detect_*``
function tests for one fault, and returns None if it is absent. LLR is a log-likelihood ratio.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import xlogy

from streamdrift.arrays import FloatArray
from streamdrift.features.quality.histogram_comparison import HistogramComparison, compute_log_moments
from streamdrift.features.quality.tuning import FAULT_TUNING as _TUNING
from streamdrift.incidents.formatting import (
    format_distinct_pair,
    format_list,
    format_number,
    format_percent,
    format_value,
)
from streamdrift.incidents.incident import IncidentKind, Severity
from streamdrift.reference.bin_scores import compute_normal_scores, standardize_scores
from streamdrift.sketches import slots
from streamdrift.sketches.series import ComponentType
from streamdrift.sketches.slots import ABOVE_RANGE_BIN, BELOW_RANGE_BIN, HIGH_OUTLIER_BIN, LOW_OUTLIER_BIN
from streamdrift.stats.chi_square import compute_chi_square_distance

_EPSILON = 1e-9
_MAX_EXAMPLE_COUNT = 3


@dataclass(frozen=True)
class FeatureDiagnosis:
    kind: IncidentKind
    severity: Severity  # an upper bound, which ``incidents.severity`` lowers by the impact
    description: str
    fault_fraction: float | None = None  # of the events; None for drift, and for a fault in all of them
    is_conclusive: bool = False  # no natural variation looks like this, so it is never ordinary
    is_near_range: bool = False  # the faulty values are just past the range, where drift could take them


def _format_rates(comparison: HistogramComparison, *codes: int) -> str:
    baseline_rate, window_rate = map(format_percent, comparison.get_rates(*codes))
    return f"in {window_rate} of events ({comparison.baseline_name}: {baseline_rate})"


def _get_rate_change(comparison: HistogramComparison, *codes: int) -> float:
    baseline_rate, window_rate = comparison.get_rates(*codes)
    return abs(window_rate - baseline_rate)


def _limit_for_persistence(comparison: HistogramComparison, severity: Severity, rate: float) -> Severity:
    """Return ``info`` if a persistent series, such as the weather, shows such a pattern at ``rate`` itself.

    The recent-baseline detector still tests it, against the series' actual variation.
    """
    is_persistent = comparison.variance_inflation >= _TUNING.min_persistent_inflation
    return "info" if is_persistent and rate < _TUNING.min_persistent_fault_fraction else severity


def diagnose_missing_values(comparison: HistogramComparison) -> FeatureDiagnosis:
    """Describe a changed rate of null or absent values, or a removed field."""
    feature = comparison.series.feature
    baseline_rate, window_rate = comparison.get_rates(slots.NULL_CODE, slots.ABSENT_CODE)
    _, absent_rate = comparison.get_rates(slots.ABSENT_CODE)
    is_absent = absent_rate >= _TUNING.min_total_fault_fraction
    if is_absent and baseline_rate < _TUNING.max_baseline_fault_proportion:
        return FeatureDiagnosis(
            "schema",
            "critical",
            f"{feature} was removed: events no longer have the field",
            is_conclusive=True,
        )
    description = f"{feature} is missing {_format_rates(comparison, slots.NULL_CODE, slots.ABSENT_CODE)}"
    return FeatureDiagnosis(
        "data_quality",
        "critical" if window_rate > baseline_rate else "warning",
        description,
        abs(window_rate - baseline_rate),
    )


def diagnose_invalid_values(comparison: HistogramComparison) -> FeatureDiagnosis:
    series = comparison.series
    expected_type = "a number" if series.is_numeric and series.is_scalar else "of its type"
    rates = _format_rates(comparison, slots.INVALID_CODE)
    description = f"{series.feature} is not {expected_type} {rates}"
    return FeatureDiagnosis(
        "data_quality", "critical", description, _get_rate_change(comparison, slots.INVALID_CODE)
    )


def diagnose_unseen_categories(comparison: HistogramComparison) -> FeatureDiagnosis:
    names = [format_value(value) for value, _ in comparison.unseen_values]
    if not names:
        values_text = "new values"
    elif len(names) == 1:
        values_text = f"the new value {names[0]}"
    else:
        values_text = f"new values, such as {format_list(names[:_MAX_EXAMPLE_COUNT])},"
    _, rate = comparison.get_rates(slots.UNSEEN_CATEGORY_BIN)
    description = f"{comparison.series.feature} has {values_text} in {format_percent(rate)} of events"
    is_critical = rate >= _TUNING.min_critical_unseen_rate
    return FeatureDiagnosis(
        "schema",
        _limit_for_persistence(comparison, "critical" if is_critical else "warning", rate),
        description,
        _get_rate_change(comparison, slots.UNSEEN_CATEGORY_BIN),
    )


def _compute_absence_llrs(comparison: HistogramComparison) -> FloatArray:
    """Return -n ln(1 - p) [frequent category] for each category that is absent from the window, else 0."""
    frequent = slice(len(comparison.series.frequent_categories))
    proportions = np.minimum(comparison.baseline_proportions[frequent], _TUNING.max_category_proportion)
    llrs = -np.log1p(-proportions) * comparison.value_count / comparison.variance_inflation
    return llrs * (comparison.window_counts[frequent] == 0)


def is_category_possibly_removed(comparison: HistogramComparison) -> bool:
    """Return whether a category's absence is unlikely enough that a few more events could confirm it."""
    if comparison.series.is_numeric:
        return False
    return bool(_compute_absence_llrs(comparison).max(initial=0) >= _TUNING.min_suspicious_llr)


def detect_removed_categories(comparison: HistogramComparison) -> FeatureDiagnosis | None:
    removed_codes = np.flatnonzero(_compute_absence_llrs(comparison) >= _TUNING.min_conclusive_llr)
    if not len(removed_codes):
        return None
    names = format_list([comparison.format_category(code) for code in removed_codes.tolist()])
    baseline_rate = float(comparison.baseline_proportions[removed_codes].sum())
    description = (
        f"{comparison.series.feature} no longer has {names} "
        f"({comparison.baseline_name}: {format_percent(baseline_rate)} of events)"
    )
    return FeatureDiagnosis("schema", "warning", description, baseline_rate)


def detect_stuck_value(comparison: HistogramComparison) -> FeatureDiagnosis | None:
    """Detect a window in which nearly all values are the same."""
    series = comparison.series
    code = int(np.argmax(comparison.window_counts))
    baseline_proportion = comparison.baseline_proportions[code]
    if comparison.window_counts[code] < _TUNING.min_total_fault_fraction * comparison.value_count:
        return None
    # Serial dependence explains a run in one bin, but not a run of one of the many values in that bin.
    is_continuous = series.is_numeric and not series.is_discrete
    effective_count = comparison.value_count / (1 if is_continuous else comparison.variance_inflation)
    if (
        effective_count * -np.log(baseline_proportion + _EPSILON) < _TUNING.min_conclusive_llr
        or baseline_proportion > _TUNING.max_baseline_fault_proportion
        or comparison.is_piecewise_constant
        or series.component_type not in (ComponentType.SCALAR, ComponentType.DISTANCE)
    ):
        return None
    if not series.is_numeric:
        # With two categories, the other one was removed. With more, they are unlikely to go all at once.
        has_many_categories = (comparison.baseline_proportions > 0).sum() > 2
        is_frequent = code < len(series.frequent_categories)
        value_text = comparison.format_category(code) if is_frequent and has_many_categories else None
    elif series.is_scalar:
        value_text = _format_stuck_number(comparison, code)
    else:
        value_text = "one vector, or one length"
    if not value_text:
        return None
    return FeatureDiagnosis("data_quality", "critical", f"{series.feature} is stuck at {value_text}")


def _format_stuck_number(comparison: HistogramComparison, code: int) -> str | None:
    """Return the single value in bin ``code`` as text, or None if the bin may hold many values."""
    if not BELOW_RANGE_BIN < code < ABOVE_RANGE_BIN:
        return find_sentinel_value(comparison)
    if comparison.series.is_discrete:
        return format_number(comparison.bin_edges[code], 6)
    nonzero_count = comparison.window_summary[slots.LOG_COUNT_SLOT]
    if nonzero_count < (1 - _TUNING.min_total_fault_fraction) * comparison.value_count + 1:
        return "0"
    low, high = comparison.bin_edges[[code, code + 1]]
    _, log_deviation = compute_log_moments(comparison.window_summary)
    value = np.clip(comparison.geometric_mean_magnitude * (-1 if low + high < 0 else 1), low, high)
    # An outer bin is wide enough to hold the whole of a shifted distribution.
    is_narrow_bin = (
        comparison.baseline_proportions[code] > _TUNING.narrow_bin_proportion
        and comparison.variance_inflation < _TUNING.max_stuck_inflation
    )
    is_constant = log_deviation < _TUNING.max_constant_log2_sd
    return f"about {format_number(value)}" if is_constant or is_narrow_bin else None


def diagnose_constant_runs(comparison: HistogramComparison) -> FeatureDiagnosis:
    """Describe an excess of steps that hold one value only."""
    event_count = max(comparison.window_summary[: slots.CODE_COUNT].sum(), 1)
    rate = comparison.window_summary[slots.STUCK_COUNT_SLOT] / event_count
    description = (
        f"{comparison.series.feature} is stuck: it keeps one value for long runs, "
        f"in {format_percent(rate)} of events"
    )
    # A frozen value may lie anywhere, whereas a sensor rests at its detection limit.
    code = int(np.argmax(comparison.window_counts))
    proportions = comparison.baseline_proportions
    is_at_limit = min(proportions[:code].sum(), proportions[code + 1 :].sum()) < _TUNING.narrow_bin_proportion
    severity = _limit_for_persistence(comparison, "critical", rate) if is_at_limit else "critical"
    return detect_stuck_value(comparison) or FeatureDiagnosis("data_quality", severity, description)


def find_sentinel_value(comparison: HistogramComparison) -> str | None:
    """Return, as text, a repeated value that makes up the majority of the unseen values."""
    if not comparison.unseen_values:
        return None
    value, count = comparison.unseen_values[0]
    is_majority = 2 * count > sum(other_count for _, other_count in comparison.unseen_values)
    return format_value(value) if count >= _TUNING.min_sentinel_count and is_majority else None


def _has_unchanged_moments(comparison: HistogramComparison, *excluded_codes: int) -> bool:
    """Return whether the inliers outside ``excluded_codes`` have the reference's location and scale."""
    is_included = np.ones(slots.BIN_COUNT, bool)
    is_included[[*excluded_codes, LOW_OUTLIER_BIN, HIGH_OUTLIER_BIN]] = False
    counts = comparison.window_counts * is_included
    proportions = comparison.baseline_proportions * is_included
    if counts.sum() < _TUNING.min_remainder_count or not proportions.any():
        return False
    proportions = proportions / proportions.sum()
    location_scores = standardize_scores(compute_normal_scores(proportions), proportions)
    scale_scores = standardize_scores(location_scores**2, proportions)
    tolerance = _TUNING.remainder_margin_se / np.sqrt(counts.sum()) + _TUNING.remainder_margin_sd
    return max(abs(counts @ location_scores), abs(counts @ scale_scores)) / counts.sum() < tolerance


def _has_unchanged_proportions(comparison: HistogramComparison, code: int) -> bool:
    """Return whether all bins but ``code`` keep their proportions. A cluster would raise its neighbors."""
    is_other = np.arange(slots.BIN_COUNT) != code
    counts = comparison.window_counts[is_other]
    proportions = comparison.baseline_proportions[is_other] / comparison.baseline_proportions[is_other].sum()
    bin_count = np.count_nonzero(proportions)
    value_count = max(counts.sum(), 1)
    sampling_distance = (bin_count + _TUNING.remainder_chi_square_sd * np.sqrt(2 * bin_count)) / value_count
    neighbors = [code - 1, code + 1]
    expected_count = value_count * comparison.baseline_proportions[neighbors].sum()
    noise_margin = _TUNING.neighbor_margin_se * np.sqrt(expected_count + 1)
    max_neighbor_count = _TUNING.max_neighbor_multiple * expected_count + noise_margin
    if comparison.window_counts[neighbors].sum() > max_neighbor_count:
        return False
    max_distance = sampling_distance + _TUNING.remainder_chi_square_margin
    is_good_fit = bool(compute_chi_square_distance(counts, proportions) < max_distance)
    return is_good_fit and _has_unchanged_moments(comparison, code)


def detect_point_mass(comparison: HistogramComparison) -> FeatureDiagnosis | None:
    """Detect an excess in a single bin, as when a default value is imputed."""
    if (
        not comparison.series.is_scalar
        or comparison.is_piecewise_constant
        or (comparison.baseline_proportions > 0).sum() < _TUNING.min_occupied_bins
    ):
        return None
    if (code := _find_excess_mass(comparison) or _find_local_spike(comparison)) is None:
        return None
    value_text = comparison.format_bin_range(np.array([code]))
    rates = _format_rates(comparison, code)
    description = f"{comparison.series.feature} is {value_text} {rates}, as if a default were filled in"
    return FeatureDiagnosis("data_quality", "critical", description, _get_rate_change(comparison, code))


def _is_isolated_peak(llr: float, runner_up_llr: float) -> bool:
    """Return whether one bin's excess is significant, and far more so than that of any other bin."""
    return llr >= max(_TUNING.min_point_mass_llr, _TUNING.min_runner_up_multiple * runner_up_llr)


def _find_local_spike(comparison: HistogramComparison) -> int | None:
    """Return the only bin that is far above the bins on both sides. Drift moves neighbors together."""
    window_counts = comparison.window_counts
    baseline_proportions = comparison.baseline_proportions
    codes = np.flatnonzero(baseline_proportions >= _TUNING.min_spike_bin_proportion)
    counts = window_counts[codes]
    proportions = baseline_proportions[codes]
    if len(codes) < _TUNING.min_occupied_bins or np.count_nonzero(counts) < len(codes) / 2:
        return None
    # The smoothed count per unit of baseline proportion, over each bin and the one before it.
    densities = np.convolve(counts + 0.5, [1, 1]) / np.convolve(proportions, [1, 1])
    # The Poisson LLR of each interior bin against the denser of its two sides.
    expected_counts = np.maximum(densities[:-3], densities[3:]) * proportions[1:-1]
    interior_counts = np.maximum(counts[1:-1], expected_counts)
    llrs = xlogy(interior_counts, interior_counts / expected_counts) - (interior_counts - expected_counts)
    peak, runner_up = np.argsort(-llrs)[:2]
    is_high = interior_counts[peak] > _TUNING.min_point_mass_multiple * expected_counts[peak]
    spike_index = peak + 1  # in `codes`
    if not (is_high and _is_isolated_peak(llrs[peak], llrs[runner_up])):
        return None
    if proportions[spike_index] > _TUNING.max_point_mass_baseline:
        return None
    # If the other bins have changed more than a cycle explains, the spike is a cluster of a new population.
    other_codes = np.delete(codes, spike_index)
    other_proportions = baseline_proportions[other_codes] / baseline_proportions[other_codes].sum()
    distance = compute_chi_square_distance(window_counts[other_codes], other_proportions)
    sampling_distance = len(other_codes) / max(window_counts[other_codes].sum(), 1)
    is_remainder_stable = distance < _TUNING.max_cycle_distance + sampling_distance
    # A default is a single value, whereas a cluster extends into the adjacent bins.
    adjacent = codes[np.clip([spike_index - 1, spike_index + 1], 0, len(codes) - 1)]
    outer = codes[np.clip([spike_index - 2, spike_index + 2], 0, len(codes) - 1)]
    expected_adjacent = (
        (window_counts[outer] + 1) * baseline_proportions[adjacent] / baseline_proportions[outer]
    )
    noise_margins = _TUNING.spike_neighbor_margin_se * np.sqrt(2 * expected_adjacent)
    max_adjacent_counts = _TUNING.max_spike_neighbor_multiple * expected_adjacent + noise_margins
    is_cluster = (window_counts[adjacent] > max_adjacent_counts).any()
    return int(codes[spike_index]) if is_remainder_stable and not is_cluster else None


def _find_excess_mass(comparison: HistogramComparison) -> int | None:
    """Return the only bin that is far above its baseline proportion, if the others keep theirs."""
    proportions = comparison.baseline_proportions
    value_count = comparison.value_count
    expected_counts = np.maximum(proportions, _TUNING.min_expected_proportion) * value_count
    counts = np.minimum(comparison.window_counts, value_count - _EPSILON)
    # The binomial LLR of each bin against all others.
    other_counts = value_count - counts
    expected_other_counts = np.maximum(value_count - expected_counts, _EPSILON)
    llrs = xlogy(counts, counts / expected_counts) + xlogy(other_counts, other_counts / expected_other_counts)
    llrs[counts < _TUNING.min_point_mass_multiple * expected_counts] = 0
    llrs[proportions > _TUNING.max_point_mass_baseline] = 0
    llrs[[LOW_OUTLIER_BIN, BELOW_RANGE_BIN, ABOVE_RANGE_BIN, HIGH_OUTLIER_BIN]] = 0
    is_outer_bin = proportions < _TUNING.narrow_bin_proportion
    llrs /= comparison.variance_inflation * np.where(is_outer_bin, _TUNING.outer_bin_llr_divisor, 1)
    code, runner_up = np.argsort(-llrs)[:2]
    if not _is_isolated_peak(llrs[code], llrs[runner_up]):
        return None
    is_dominant = (
        comparison.window_counts[code] > _TUNING.min_dominant_fraction * value_count
        and proportions[code] >= _TUNING.narrow_bin_proportion
    )
    return int(code) if is_dominant or _has_unchanged_proportions(comparison, code) else None


def detect_range_change(comparison: HistogramComparison) -> FeatureDiagnosis | None:
    """Detect a bounded feature, such as a score, that now exceeds both of its limits."""
    low, high = comparison.baseline_range
    is_bounded = (
        high > low
        and comparison.series.is_scalar
        and comparison.central_interval_width >= _TUNING.min_bounded_width_fraction * (high - low)
    )
    min_count = max(
        _TUNING.min_range_change_count, _TUNING.min_out_of_range_fraction * comparison.value_count
    )
    if (
        not is_bounded
        or comparison.is_within_declared_range
        or min(comparison.out_of_range_counts) < min_count
    ):
        return None
    if not (
        comparison.has_rate_increase(LOW_OUTLIER_BIN, BELOW_RANGE_BIN)
        and comparison.has_rate_increase(ABOVE_RANGE_BIN, HIGH_OUTLIER_BIN)
    ):
        return None
    values = [float(value) for value, _ in comparison.unseen_values]
    values = values or [comparison.bin_edges[0], comparison.bin_edges[-1]]
    range_text = " to ".join(format_distinct_pair(min(values), max(values)))
    description = (
        f"{comparison.series.feature} has a wider range: about {range_text} "
        f"(reference: {comparison.baseline_range_text})"
    )
    return FeatureDiagnosis("schema", "critical", description)


def _diagnose_out_of_range(comparison: HistogramComparison) -> FeatureDiagnosis | None:
    if comparison.is_within_declared_range:
        return None
    name = comparison.series.name
    range_text = comparison.baseline_range_text
    rate = format_percent(comparison.out_of_range_rate)
    values = [float(value) for value, _ in comparison.unseen_values]
    if sentinel := find_sentinel_value(comparison):
        if not comparison.bin_edges[BELOW_RANGE_BIN] <= values[0] < comparison.bin_edges[HIGH_OUTLIER_BIN]:
            rate = format_percent(comparison.get_rates(LOW_OUTLIER_BIN, HIGH_OUTLIER_BIN)[1])
        description = f"{name} is {sentinel} in {rate} of events, outside its range of {range_text}"
    else:
        extreme = max(values, key=lambda value: abs(value - comparison.baseline_range[0]), default=None)
        example = "" if extreme is None else f", such as {format_number(extreme)}"
        description = f"{name} is outside its range of {range_text} in {rate} of events{example}"
    fraction = _get_rate_change(
        comparison, LOW_OUTLIER_BIN, BELOW_RANGE_BIN, ABOVE_RANGE_BIN, HIGH_OUTLIER_BIN
    )
    return FeatureDiagnosis("data_quality", "critical", description, fraction)


def has_detached_values(comparison: HistogramComparison) -> bool:
    """Return whether the out-of-range values lie well clear of the range, unlike a shifted tail."""
    low, high = comparison.baseline_range
    distances = [max(low - float(value), float(value) - high) for value, _ in comparison.unseen_values]
    # A shift that pushes values past one end of the range depletes the opposite tail.
    below_count, above_count = comparison.out_of_range_counts
    from_opposite_end = slice(None, None, 1 if above_count > below_count else -1)
    proportions = comparison.baseline_proportions[from_opposite_end]
    is_opposite_tail = np.cumsum(proportions) <= max(below_count, above_count) / comparison.value_count
    expected_count = proportions @ is_opposite_tail * (comparison.value_count - below_count - above_count)
    observed_count = comparison.window_counts[from_opposite_end] @ is_opposite_tail
    is_depleted = (
        expected_count >= _TUNING.min_tail_expected_count
        and observed_count <= expected_count / _TUNING.tail_depletion_divisor
    )
    min_gap_fraction = _TUNING.min_shifted_gap_fraction if is_depleted else _TUNING.min_gap_fraction
    return (
        bool(distances) and float(np.median(distances)) > min_gap_fraction * comparison.central_interval_width
    )


def detect_out_of_range_values(comparison: HistogramComparison) -> FeatureDiagnosis | None:
    """Detect values just outside the range that are not the tail of a shifted or wider distribution."""
    out_of_range_count = comparison.window_counts[[BELOW_RANGE_BIN, ABOVE_RANGE_BIN]].sum()
    in_range_proportions = comparison.baseline_proportions[BELOW_RANGE_BIN + 1 : ABOVE_RANGE_BIN]
    min_count = max(
        _TUNING.min_out_of_range_count, _TUNING.min_out_of_range_fraction * comparison.value_count
    )
    if comparison.is_piecewise_constant or not in_range_proportions.any() or out_of_range_count < min_count:
        return None
    if not (comparison.has_rate_increase(BELOW_RANGE_BIN) or comparison.has_rate_increase(ABOVE_RANGE_BIN)):
        return None
    edge_codes = np.flatnonzero(in_range_proportions)[[0, -1]] + BELOW_RANGE_BIN + 1
    expected_edge_counts = comparison.value_count * comparison.baseline_proportions[edge_codes]
    edge_excess = (comparison.window_counts[edge_codes] - expected_edge_counts).sum()
    is_separate_population = (
        has_detached_values(comparison)
        and out_of_range_count > edge_excess
        and _has_unchanged_moments(comparison, BELOW_RANGE_BIN, ABOVE_RANGE_BIN)
        and comparison.variance_inflation < _TUNING.max_out_of_range_inflation
    )
    has_sentinel = find_sentinel_value(comparison) and not comparison.series.is_discrete
    return _diagnose_out_of_range(comparison) if has_sentinel or is_separate_population else None


def detect_extreme_outliers(comparison: HistogramComparison) -> FeatureDiagnosis | None:
    """Detect extreme outliers that are not the leading tail of a shifting distribution."""
    outlier_counts = comparison.window_counts[[LOW_OUTLIER_BIN, HIGH_OUTLIER_BIN]]
    outlier_count = outlier_counts.sum()
    if comparison.is_baseline_constant:
        return None
    if comparison.is_piecewise_constant and outlier_count > comparison.value_count / 2:
        return None
    if not (comparison.has_rate_increase(LOW_OUTLIER_BIN) or comparison.has_rate_increase(HIGH_OUTLIER_BIN)):
        return None
    is_remainder_unchanged = _has_unchanged_moments(comparison, BELOW_RANGE_BIN, ABOVE_RANGE_BIN)
    # Drift passes through the bin between the range and the outliers, whereas a fault skips it.
    adjacent_code = BELOW_RANGE_BIN if outlier_counts[0] > outlier_counts[1] else ABOVE_RANGE_BIN
    adjacent_count = comparison.window_counts[adjacent_code]
    is_jump = adjacent_count < outlier_counts.max() / 2 and (adjacent_count == 0 or comparison.is_reference)
    if has_detached_values(comparison):
        is_fault = is_jump or is_remainder_unchanged
    else:
        max_count = _TUNING.max_attached_outlier_fraction * comparison.value_count
        is_fault = is_remainder_unchanged and outlier_count < max_count
    return _diagnose_out_of_range(comparison) if is_fault or find_sentinel_value(comparison) else None
