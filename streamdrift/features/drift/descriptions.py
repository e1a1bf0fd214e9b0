"""Builds the description of a drift finding: what changed and by how much, in the feature's own units."""

import numpy as np
from scipy.special import ndtr, ndtri

from streamdrift.arrays import FloatArray
from streamdrift.features.quality.histogram_comparison import HistogramComparison
from streamdrift.incidents.formatting import format_distinct_pair, format_number, format_percent
from streamdrift.reference.feature_statistics import FeatureStatistic, StatisticType
from streamdrift.sketches import slots
from streamdrift.sketches.series import ComponentType


def describe_shift(
    comparison: HistogramComparison, statistic: FeatureStatistic, effect: float, is_seasonal: bool
) -> str:
    """Describe a change in ``statistic``. ``effect`` is its mean, seasonally adjusted if ``is_seasonal``."""
    series = comparison.series
    statistic_type = statistic.statistic_type
    if not series.is_numeric:
        return _describe_category_change(comparison, statistic, effect, is_seasonal)
    if comparison.is_baseline_constant:
        rate = format_percent(comparison.out_of_range_rate)
        value = format_number(comparison.baseline_range[0], 6)
        return f"{series.name} was always {value}, and now differs in {rate} of events"
    if series.component_type is ComponentType.ITEM_INDICATOR:
        # The first bin in range holds the value 0, and all higher bins mean that the item is present.
        baseline_rate, window_rate = comparison.get_rates(*range(slots.BELOW_RANGE_BIN + 2, slots.BIN_COUNT))
        return (
            f"{series.feature} {series.component} in {format_percent(window_rate)} of events "
            f"({comparison.baseline_name}: {format_percent(baseline_rate)})"
        )
    if series.component_type in (ComponentType.PROJECTION, ComponentType.DISTANCE):
        verb = "moved" if statistic_type == StatisticType.LOCATION else "changed shape"
        size = format_number(abs(effect), 2)
        return f"{series.feature} {verb}: by {size} standard deviations in its {series.component}"
    if statistic_type == StatisticType.LOCATION:
        return _describe_location_change(comparison, effect, is_seasonal)
    if series.is_discrete and statistic_type in (StatisticType.SCALE, StatisticType.SHAPE):
        return _describe_category_change(comparison, statistic, effect, is_seasonal)
    if statistic_type == StatisticType.SCALE:
        verb = "spread out" if effect > 0 else "narrowed"
        before = _format_interdecile_range(comparison, comparison.baseline_proportions)
        after = _format_interdecile_range(comparison, comparison.window_counts)
        return f"{series.name} {verb}: its middle 80% went from {before} to {after}"
    if statistic_type == StatisticType.SHAPE:
        before = _format_quartiles(comparison, comparison.baseline_proportions)
        after = _format_quartiles(comparison, comparison.window_counts)
        return f"{series.name} changed shape: its quartiles went from ({before}) to ({after})"
    rate = format_percent(comparison.out_of_range_rate)
    return f"{series.name} has moved beyond its range of {comparison.baseline_range_text} in {rate} of events"


def describe_segment_shift(
    comparison: HistogramComparison, segment: str, baseline_score: float, effect: float
) -> str:
    """Describe a shift in one ``segment``.

    ``baseline_score`` is the segment's mean normal score in the reference, and ``effect`` is its change.
    Both are in standard deviations of the whole reference.
    """
    series = comparison.series
    if not series.is_numeric:
        frequency = "more" if effect > 0 else "less"
        return f"{series.name} is {comparison.format_category(0)} {frequency} often in {segment}"
    before = comparison.estimate_quantile(comparison.baseline_proportions, ndtr(baseline_score))
    after = comparison.estimate_quantile(comparison.baseline_proportions, ndtr(baseline_score + effect))
    if series.is_discrete or not series.is_scalar or before == after:
        size = f"by {format_number(abs(effect), 2)} standard deviations"
    else:
        size = "median about {} to {}".format(*format_distinct_pair(before, after))
    return f"{series.name} {'rose' if effect > 0 else 'fell'} in {segment} only: {size}"


def _describe_location_change(comparison: HistogramComparison, effect: float, is_seasonal: bool) -> str:
    """Use the median, or the mean if the series is discrete or the median does not follow ``effect``."""
    series = comparison.series
    prefix = f"{series.name} {'rose' if effect > 0 else 'fell'}"
    before = comparison.baseline_median
    after = comparison.estimate_quantile(comparison.window_counts, 0.5)
    uses_median = True
    if series.is_discrete or (after - before) * effect <= 0:
        baseline_mean = comparison.estimate_mean(comparison.baseline_proportions)
        window_mean = comparison.estimate_mean(comparison.window_counts)
        if series.is_discrete or (window_mean - baseline_mean) * effect > 0 or before == after:
            uses_median = False
            before = baseline_mean
            after = window_mean
    if is_seasonal and uses_median and 0 < (rank := comparison.estimate_baseline_cdf(after)) < 1:
        expected = comparison.estimate_quantile(comparison.baseline_proportions, ndtr(ndtri(rank) - effect))
        expected_text, observed_text = format_distinct_pair(expected, after)
        return f"{prefix}: median {observed_text} (about {expected_text} is usual at these hours)"
    if (after - before) * effect <= 0:
        size = format_number(abs(effect), 2)
        return f"{prefix} by {size} standard deviations from what is usual at these hours"
    before_text, after_text = format_distinct_pair(before, after)
    return f"{prefix}: {'median' if uses_median else 'mean'} {before_text} to {after_text}"


def _describe_category_change(
    comparison: HistogramComparison, statistic: FeatureStatistic, effect: float, is_seasonal: bool
) -> str:
    """Name the category of ``statistic``, or else the value whose proportion changed most."""
    window_proportions = comparison.window_counts / max(comparison.value_count, 1)
    is_category = statistic.statistic_type == StatisticType.CATEGORY
    if is_category:
        code = statistic.target_index
    else:
        code = int(np.argmax(np.abs(window_proportions - comparison.baseline_proportions)))
    observed = window_proportions[code]
    expected = comparison.baseline_proportions[code]
    if is_seasonal and is_category:
        expected = float(np.clip(observed - effect * statistic.standard_deviation, 0, 1))
    return (
        f"the mix of {comparison.series.name} changed: {comparison.format_category(code)} "
        f"went from {format_percent(expected)} to {format_percent(observed)} of events"
    )


def _format_interdecile_range(comparison: HistogramComparison, counts: FloatArray) -> str:
    low = comparison.estimate_quantile(counts, 0.1)
    high = comparison.estimate_quantile(counts, 0.9)
    return "[{}, {}]".format(*format_distinct_pair(low, high))


def _format_quartiles(comparison: HistogramComparison, counts: FloatArray) -> str:
    return ", ".join(format_number(comparison.estimate_quantile(counts, p)) for p in (0.25, 0.5, 0.75))
