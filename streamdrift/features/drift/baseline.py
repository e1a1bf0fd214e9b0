"""The recent baseline: the level of each statistic that has settled away from the reference.

The scan tests such a statistic around that level, with thresholds for its variance there. All others keep the
reference as their baseline. Effects are in standard deviations of one reference event.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from streamdrift.arrays import BoolArray, FloatArray, IntArray
from streamdrift.features.drift.thresholds import ScanThresholds
from streamdrift.reference.feature_statistics import NO_SERIES, FeatureStatisticSet, StatisticType
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.features import SettledBaselineV2
from streamdrift.sketches import slots
from streamdrift.sketches.layout import SummaryLayout

_STATUS_CODES = [slots.NULL_CODE, slots.ABSENT_CODE, slots.INVALID_CODE]


@stored_as(SettledBaselineV2)
@dataclass
class SettledBaseline:
    """The first four arrays are [statistic], and are 0 where the baseline is the reference."""

    effects: FloatArray
    sample_sizes: FloatArray  # behind each of the effects
    excess_variances: FloatArray  # of one event, beyond the reference's variance of 1
    tolerances: FloatArray  # the typical excursion, which is added to the thresholds
    series_summaries: FloatArray  # [series, slot of the series] for descriptions and fault rules

    @classmethod
    def create(cls, statistic_count: int, reference_series_summaries: FloatArray) -> Self:
        effects, sample_sizes, excess_variances, tolerances = (np.zeros(statistic_count) for _ in range(4))
        return cls(effects, sample_sizes, excess_variances, tolerances, reference_series_summaries.copy())

    @property
    def is_settled(self) -> BoolArray:
        return self.sample_sizes > 0

    def reset_statistics(self, statistic_indices: IntArray) -> None:
        for values in (self.effects, self.sample_sizes, self.excess_variances, self.tolerances):
            values[statistic_indices] = 0

    def copy_statistics(self, statistic_indices: IntArray, source: SettledBaseline) -> None:
        self.effects[statistic_indices] = source.effects[statistic_indices]
        self.sample_sizes[statistic_indices] = source.sample_sizes[statistic_indices]
        self.excess_variances[statistic_indices] = source.excess_variances[statistic_indices]
        self.tolerances[statistic_indices] = source.tolerances[statistic_indices]

    def update_series_summaries(
        self, statistics: FeatureStatisticSet, statistic_indices: IntArray, series_summaries: FloatArray
    ) -> None:
        """Take from ``series_summaries`` what those statistics measure: values, or missing rates."""
        is_status = statistics.get_type_mask(StatisticType.MISSING, StatisticType.INVALID)[statistic_indices]
        is_value = statistics.get_type_mask(StatisticType.LOCATION, StatisticType.CATEGORY)[statistic_indices]
        series_indices = statistics.series_indices[statistic_indices]
        for index in np.unique(series_indices[is_value]).tolist():
            self.series_summaries[index] = combine_summaries(
                series_summaries[index], self.series_summaries[index]
            )
        for index in np.unique(series_indices[is_status]).tolist():
            self.series_summaries[index] = combine_summaries(
                self.series_summaries[index], series_summaries[index]
            )

    def adjust_thresholds(
        self, thresholds: ScanThresholds, coverage: FloatArray, tolerance_event_count: float
    ) -> ScanThresholds:
        """Return the reference's ``thresholds`` around this baseline.

        ``coverage`` [statistic] is the fraction of events that each counts. The tolerances are for windows of
        ``tolerance_event_count`` events or more, and a shorter window must reach the same sum.
        """
        if not self.is_settled.any():
            return thresholds
        event_counts = thresholds.window_sizes[:-1]
        sizes = np.outer(event_counts, coverage)  # [scale, statistic]
        # The baseline is an estimate, so the test has two samples.
        size_ratios = sizes * self.is_settled / np.maximum(self.sample_sizes, 1)
        factors = np.sqrt((1 + self.excess_variances) * (1 + size_ratios))
        dilutions = np.maximum(tolerance_event_count / event_counts, 1)[:, None]
        margins = self.tolerances * np.sqrt(sizes) * dilutions
        return replace(
            thresholds,
            centers=self.effects.copy(),
            upper=thresholds.upper * factors + margins,
            lower=thresholds.lower * factors + margins,
            null_deviations=thresholds.null_deviations * factors + margins,
        )


def combine_summaries(value_summary: FloatArray, status_summary: FloatArray) -> FloatArray:
    """Return a series summary with the first one's values and the second one's missing and invalid rates."""
    value_count = value_summary[: slots.BIN_COUNT].sum()
    if not value_count:
        return status_summary.copy()
    combined = value_summary.copy()
    status_value_count = max(status_summary[: slots.BIN_COUNT].sum(), 1)
    combined[_STATUS_CODES] = status_summary[_STATUS_CODES] * value_count / status_value_count
    return combined


def compute_code_scores(
    layout: SummaryLayout, statistics: FeatureStatisticSet
) -> tuple[FloatArray, FloatArray]:
    """Return the value and the sample size [code, statistic] of one event with that code in all series."""
    summaries = np.zeros((slots.CODE_COUNT, layout.slot_count), np.int64)
    summaries[:, slots.EVENT_COUNT_SLOT] = 1
    codes = np.arange(slots.CODE_COUNT)
    layout.reshape_by_series(summaries)[codes, :, codes] = 1
    return statistics.compute_sums(summaries)


def compute_event_variances(
    layout: SummaryLayout,
    statistics: FeatureStatisticSet,
    code_scores: tuple[FloatArray, FloatArray],
    summary: IntArray,
    effects: FloatArray,
) -> FloatArray:
    """Return the variance [statistic] of one event of ``summary``, whose means are ``effects``."""
    # The formula for a rate. The histograms give the others.
    variances = 1 + effects * (statistics.skews - effects)
    is_derived = statistics.get_type_mask(StatisticType.SEGMENT, StatisticType.CORRELATION)
    is_binned = ~(is_derived | statistics.get_type_mask(StatisticType.STUCK))
    binned = np.flatnonzero(is_binned & (statistics.series_indices != NO_SERIES))
    scores, sample_sizes = (values[:, binned] for values in code_scores)
    counts = layout.reshape_by_series(summary)[statistics.series_indices[binned], : slots.CODE_COUNT].T
    weights = counts * sample_sizes / np.maximum((counts * sample_sizes).sum(axis=0), 1)
    variances[binned] = (weights * scores**2).sum(axis=0) - (weights * scores).sum(axis=0) ** 2

    # A segment's mean and a product of scores vary at most about as much as their series' location and scale.
    moments = np.flatnonzero(statistics.get_type_mask(StatisticType.LOCATION, StatisticType.SCALE))
    series_variances = np.ones(len(layout.series))
    np.maximum.at(series_variances, statistics.series_indices[moments], variances[moments])
    variances[is_derived] = series_variances[statistics.series_indices[is_derived]]
    # The variance of a pair's statistic also grows as its correlation weakens.
    is_pair = statistics.get_type_mask(StatisticType.CORRELATION)
    pair_factors = 1 + 2 * effects[is_pair] ** 2 + np.abs(effects * statistics.skews)[is_pair]
    variances[is_pair] = series_variances[layout.pairs].max(axis=1, initial=1) * pair_factors
    return variances
