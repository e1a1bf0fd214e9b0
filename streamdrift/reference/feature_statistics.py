"""The test statistics that measure how traffic differs from the reference.

Each is a mean over events, standardized so that one event has mean 0 and standard deviation 1 in the
reference. Its sum and its sample size are both linear functions of a summary.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from streamdrift.arrays import AnyArray, BoolArray, FloatArray, IntArray
from streamdrift.reference.bin_scores import (
    compute_inlier_proportions,
    compute_normal_scores,
    find_imputation_bins,
    get_inlier_mask,
    standardize_scores,
)
from streamdrift.reference.layout_fitting import MIN_SEGMENT_EVENTS, compute_scale_weight
from streamdrift.reference.linear_forms import LinearForm, build_sparse_matrix, write_standardized_sums
from streamdrift.sketches import slots
from streamdrift.sketches.layout import SummaryLayout


class StatisticType(StrEnum):
    """What a statistic measures. The values are stored, and hashed into incident ids."""

    LOCATION = "location"
    SCALE = "spread"
    SHAPE = "shape"
    CATEGORY = "category"
    OUT_OF_RANGE = "outside"  # beyond the reference's range, but not an outlier
    SEGMENT = "segment"
    CORRELATION = "correlation"
    MISSING = "missing"
    INVALID = "invalid"
    OUTLIER = "outliers"
    STUCK = "stuck"
    UNSEEN_CATEGORY = "new_values"
    REJECTED = "rejected"
    LATE = "late"
    DUPLICATES = "duplicates"
    ADDED_FIELDS = "added_fields"


# The types that indicate a data fault rather than drift.
FAULT_STATISTIC_TYPES: tuple[StatisticType, ...] = (
    StatisticType.MISSING,
    StatisticType.INVALID,
    StatisticType.OUTLIER,
    StatisticType.STUCK,
    StatisticType.UNSEEN_CATEGORY,
    StatisticType.REJECTED,
    StatisticType.LATE,
    StatisticType.DUPLICATES,
    StatisticType.ADDED_FIELDS,
)

# The series index of a statistic of whole records.
NO_SERIES = -1


@dataclass(frozen=True)
class _StatisticThresholds:
    # A rate's variance is that of at least this rate, so that one occurrence cannot open an incident.
    rate_floor: float = 0.001
    # The floor for values just out of range, stuck values and added fields.
    sporadic_rate_floor: float = 0.004
    # The floor for late, duplicate and rejected records, a few of which occur in any stream.
    record_rate_floor: float = 0.02
    # The cap on a rate that is expected in theory, which a very small reference would otherwise exceed.
    max_expected_rate: float = 0.5
    # From this missing rate in the reference on, a decrease is tested too.
    min_two_sided_missing_rate: float = 0.02
    # If every bin has a smaller proportion, a step with a single value cannot be a random occurrence.
    max_continuous_bin_proportion: float = 0.2
    # In radians per standard deviation: the frequencies of the two shape scores.
    skewness_frequency: float = 1.8
    kurtosis_frequency: float = 2.2
    # A score needs this variance after orthogonalization. Few distinct values leave none for later scores.
    min_residual_variance: float = 0.01
    # The minimum for a pair or segment statistic. That of two identical features would otherwise be 0.
    min_standard_deviation: float = 0.2


_THRESHOLDS = _StatisticThresholds()


@dataclass(frozen=True)
class FeatureStatistic:
    """One statistic, with the moments of a single event's raw value in the reference."""

    statistic_type: StatisticType
    series_index: int
    target_index: int  # the bin of a category, or the index of a pair or segment
    mean: float
    standard_deviation: float
    skew: float
    kurtosis: float  # excess kurtosis
    is_one_sided: bool = False  # only an increase is tested


class _LinearStatistic(NamedTuple):
    definition: FeatureStatistic
    raw_sum: LinearForm
    sample_size: LinearForm


class FeatureStatisticSet:
    """All statistics of ``layout``, standardized by ``reference_summary`` [slot]. Arrays are [statistic]."""

    def __init__(self, layout: SummaryLayout, reference_summary: FloatArray) -> None:
        statistics = [
            *_build_record_statistics(reference_summary),
            *_build_pair_statistics(layout, reference_summary),
            *_build_segment_statistics(layout, reference_summary),
        ]
        for series_index in range(len(layout.series)):
            statistics += _SeriesStatisticBuilder(layout, series_index, reference_summary).build_statistics()
        # Location statistics come first, so that the omnibus test of many small shifts can slice them.
        statistics.sort(key=lambda statistic: statistic.definition.statistic_type != StatisticType.LOCATION)
        self.definitions = [statistic.definition for statistic in statistics]
        self.location_count = sum(d.statistic_type == StatisticType.LOCATION for d in self.definitions)
        self.means = np.array([d.mean for d in self.definitions])
        self.standard_deviations = np.array([d.standard_deviation for d in self.definitions])
        self.skews = np.array([d.skew for d in self.definitions])
        self.kurtoses = np.array([d.kurtosis for d in self.definitions])
        self.series_indices = np.array([d.series_index for d in self.definitions])
        self._types = np.array([d.statistic_type for d in self.definitions])
        self._matrix = build_sparse_matrix([form for s in statistics for form in (s.raw_sum, s.sample_size)])

    def __len__(self) -> int:
        return len(self.definitions)

    def get_type_mask(self, *statistic_types: StatisticType) -> BoolArray:
        return np.isin(self._types, statistic_types)

    def get_parent_indices(self) -> IntArray:
        """Return the index of the series' location for a scale, shape or out-of-range statistic, else -1."""
        locations = self.definitions[: self.location_count]
        location_by_series = {location.series_index: index for index, location in enumerate(locations)}
        has_parent = self.get_type_mask(StatisticType.SCALE, StatisticType.SHAPE, StatisticType.OUT_OF_RANGE)
        return np.where(
            has_parent, [location_by_series.get(d.series_index, -1) for d in self.definitions], -1
        )

    def compute_sums(self, summaries: AnyArray) -> tuple[FloatArray, FloatArray]:
        """Return the standardized sums and sample sizes [row, statistic] of ``summaries`` [row, slot]."""
        sums, sample_sizes = np.empty((2, len(summaries), len(self)))
        summaries = np.ascontiguousarray(summaries, np.int64)
        write_standardized_sums(
            summaries, self._matrix, self.means, self.standard_deviations, sums, sample_sizes
        )
        return sums, sample_sizes


class _SeriesStatisticBuilder:
    """Builds the statistics that depend on a single series."""

    def __init__(self, layout: SummaryLayout, series_index: int, reference_summary: FloatArray) -> None:
        self._series = layout.series[series_index]
        self._series_index = series_index
        self._offset = layout.get_series_offset(series_index)
        self._reference_summary = reference_summary
        self._is_first_of_feature = (
            series_index == 0 or layout.series[series_index - 1].feature != self._series.feature
        )
        self._proportions = compute_inlier_proportions(self._series, reference_summary[self._offset :])
        self._non_inlier_bins = np.flatnonzero(~get_inlier_mask(self._series)).tolist()
        # The sample sizes.
        status_codes = [slots.NULL_CODE, slots.ABSENT_CODE, slots.INVALID_CODE]
        self._all_events = self._count_events_excluding([])
        self._valid_events = self._count_events_excluding(status_codes)
        self._inlier_events = self._count_events_excluding(status_codes + self._non_inlier_bins)

    def build_statistics(self) -> Iterator[_LinearStatistic]:
        # All series of a feature are missing or invalid together.
        if self._is_first_of_feature:
            missing_codes = [slots.NULL_CODE, slots.ABSENT_CODE]
            yield self._build_rate(StatisticType.MISSING, missing_codes, self._all_events)
            yield self._build_rate(StatisticType.INVALID, [slots.INVALID_CODE], self._all_events)
        if self._series.is_numeric:
            yield from self._build_numeric_rates()
            yield from self._build_score_statistics()
        else:
            yield from self._build_category_rates()

    def _build_numeric_rates(self) -> Iterator[_LinearStatistic]:
        yield self._build_rate(
            StatisticType.OUTLIER,
            self._non_inlier_bins,
            self._valid_events,
            expected_rate=self._series.unseen_probability / 2,
        )
        yield self._build_rate(
            StatisticType.OUT_OF_RANGE,
            [slots.BELOW_RANGE_BIN, slots.ABOVE_RANGE_BIN],
            self._inlier_events,
            rate_floor=_THRESHOLDS.sporadic_rate_floor,
            expected_rate=self._series.unseen_probability,
        )
        is_continuous = 0 < self._proportions.max() < _THRESHOLDS.max_continuous_bin_proportion
        if not (is_continuous and self._series.is_scalar):
            return
        stuck_count = self._reference_summary[self._offset + slots.STUCK_COUNT_SLOT]
        event_count = self._reference_summary[slots.EVENT_COUNT_SLOT]
        if stuck_count < slots.MIN_PIECEWISE_CONSTANT_FRACTION * event_count:
            yield self._build_rate(
                StatisticType.STUCK,
                [slots.STUCK_COUNT_SLOT],
                self._all_events,
                rate_floor=_THRESHOLDS.sporadic_rate_floor,
            )
        imputation_bins = find_imputation_bins(self._series, self._proportions)
        yield self._build_rate(StatisticType.SHAPE, imputation_bins, self._inlier_events)

    def _build_score_statistics(self) -> Iterator[_LinearStatistic]:
        inlier_bins = np.flatnonzero(get_inlier_mask(self._series))
        for statistic_type, scores in _compute_orthogonal_scores(self._proportions):
            skew = float(self._proportions @ scores**3)
            kurtosis = float(self._proportions @ scores**4 - 3)
            definition = FeatureStatistic(statistic_type, self._series_index, 0, 0.0, 1.0, skew, kurtosis)
            raw_sum = LinearForm(self._offset + inlier_bins, scores[inlier_bins])
            yield _LinearStatistic(definition, raw_sum, self._inlier_events)

    def _build_category_rates(self) -> Iterator[_LinearStatistic]:
        if self._series.category_hashes is not None:
            yield self._build_rate(
                StatisticType.UNSEEN_CATEGORY,
                [slots.UNSEEN_CATEGORY_BIN],
                self._valid_events,
                expected_rate=self._series.unseen_probability,
            )
        occupied_bins = np.flatnonzero(self._proportions).tolist()
        # With two categories, the proportion of one determines that of the other.
        for code in occupied_bins[1:] if len(occupied_bins) <= 2 else occupied_bins:
            rate = self._build_rate(StatisticType.CATEGORY, [code], self._inlier_events)
            yield rate._replace(definition=replace(rate.definition, target_index=code, is_one_sided=False))

    def _build_rate(
        self,
        statistic_type: StatisticType,
        codes: list[int],
        sample_size: LinearForm,
        rate_floor: float = _THRESHOLDS.rate_floor,
        expected_rate: float = 0.0,
    ) -> _LinearStatistic:
        """Return the rate of the events that the series' slots ``codes`` count."""
        count = LinearForm.from_slots(*(self._offset + code for code in codes))
        mean = _compute_mean(count, sample_size, self._reference_summary)
        rate = max(mean, min(expected_rate, _THRESHOLDS.max_expected_rate))
        definition = _define_rate(statistic_type, self._series_index, rate, rate_floor)
        return _LinearStatistic(definition, count, sample_size)

    def _count_events_excluding(self, codes: list[int]) -> LinearForm:
        excluded_slots = [self._offset + code for code in codes]
        return LinearForm([slots.EVENT_COUNT_SLOT, *excluded_slots], [1.0] + [-1.0] * len(codes))


def _compute_mean(raw_sum: LinearForm, sample_size: LinearForm, summary: FloatArray) -> float:
    return raw_sum.evaluate(summary) / max(sample_size.evaluate(summary), 1)


def _define_rate(
    statistic_type: StatisticType, series_index: int, rate: float, rate_floor: float
) -> FeatureStatistic:
    """Return a statistic with mean ``rate``, and the Bernoulli moments of that rate clipped to the floor."""
    p = min(max(rate, rate_floor), 1 - rate_floor)
    variance = p * (1 - p)
    deviation = np.sqrt(variance)
    skew = (1 - 2 * p) / deviation
    kurtosis = 1 / variance - 6
    is_one_sided = statistic_type != StatisticType.MISSING or rate < _THRESHOLDS.min_two_sided_missing_rate
    return FeatureStatistic(statistic_type, series_index, 0, rate, deviation, skew, kurtosis, is_one_sided)


def _define_from_moments(
    statistic_type: StatisticType, series_index: int, target_index: int, mean: float, moments: FloatArray
) -> FeatureStatistic:
    """Return a statistic with the sample ``moments``: standard deviation, skewness and kurtosis."""
    deviation, skew, kurtosis = moments
    # Raising the deviation to its minimum shrinks the standardized higher moments in proportion.
    ratio = min(1.0, deviation / _THRESHOLDS.min_standard_deviation)
    deviation = max(deviation, _THRESHOLDS.min_standard_deviation)
    return FeatureStatistic(
        statistic_type, series_index, target_index, mean, deviation, skew * ratio**3, kurtosis * ratio**4
    )


def _compute_orthogonal_scores(proportions: FloatArray) -> Iterator[tuple[StatisticType, FloatArray]]:
    """Yield location, scale and shape scores [bin], made orthonormal under ``proportions`` (Gram-Schmidt).

    The sine responds to skewness and the cosine to modes or tails, as a third and a fourth power would.
    Unlike those they are bounded, so their means are close to normal even in short windows.
    """
    z = compute_normal_scores(proportions)
    basis: list[FloatArray] = []
    for statistic_type, raw_scores in (
        (StatisticType.LOCATION, z),
        (StatisticType.SCALE, z * z),
        (StatisticType.SHAPE, np.sin(_THRESHOLDS.skewness_frequency * z)),
        (StatisticType.SHAPE, np.cos(_THRESHOLDS.kurtosis_frequency * z)),
    ):
        scores = standardize_scores(raw_scores, proportions)
        for basis_scores in basis:
            scores = scores - (proportions @ (scores * basis_scores)) * basis_scores
        if proportions @ scores**2 > _THRESHOLDS.min_residual_variance:
            basis.append(standardize_scores(scores, proportions))
            yield statistic_type, basis[-1]


def _build_record_statistics(reference_summary: FloatArray) -> Iterator[_LinearStatistic]:
    """Yield the rates of rejected, late and duplicate records, and of records with added fields."""

    def build_rate(
        statistic_type: StatisticType, count_slot: int, sample_size_slots: list[int], rate_floor: float
    ) -> _LinearStatistic:
        count = LinearForm.from_slots(count_slot)
        sample_size = LinearForm.from_slots(*sample_size_slots)
        rate = _compute_mean(count, sample_size, reference_summary)
        return _LinearStatistic(_define_rate(statistic_type, NO_SERIES, rate, rate_floor), count, sample_size)

    floor = _THRESHOLDS.record_rate_floor
    # The event count excludes rejected and late records.
    for statistic_type, slot in (
        (StatisticType.REJECTED, slots.REJECTED_COUNT_SLOT),
        (StatisticType.LATE, slots.LATE_COUNT_SLOT),
    ):
        yield build_rate(statistic_type, slot, [slots.EVENT_COUNT_SLOT, slot], floor)
    yield build_rate(StatisticType.DUPLICATES, slots.DUPLICATE_COUNT_SLOT, [slots.ID_COUNT_SLOT], floor)
    yield build_rate(
        StatisticType.ADDED_FIELDS,
        slots.ADDED_FIELD_COUNT_SLOT,
        [slots.EVENT_COUNT_SLOT],
        _THRESHOLDS.sporadic_rate_floor,
    )


def _build_pair_statistics(
    layout: SummaryLayout, reference_summary: FloatArray
) -> Iterator[_LinearStatistic]:
    """Yield the mean of ab - w (a² + b²) for each pair of scores a and b, where w is the scale weight."""
    sample_size = LinearForm.from_slots(slots.EVENT_COUNT_SLOT)
    for pair_index, pair in enumerate(layout.pairs.tolist()):
        scale_weight = compute_scale_weight(layout.pair_moments[pair_index, 0])
        square_slots = [layout.get_series_offset(index) + slots.SCORE_SQUARE_SUM_SLOT for index in pair]
        weights = np.array([1, -scale_weight, -scale_weight]) / slots.FIXED_POINT_SCALE**2
        raw_sum = LinearForm([layout.first_pair_slot + pair_index, *square_slots], weights)
        mean = _compute_mean(raw_sum, sample_size, reference_summary)
        moments = layout.pair_moments[pair_index, 1:]
        definition = _define_from_moments(StatisticType.CORRELATION, pair[0], pair_index, mean, moments)
        yield _LinearStatistic(definition, raw_sum, sample_size)


def _build_segment_statistics(
    layout: SummaryLayout, reference_summary: FloatArray
) -> Iterator[_LinearStatistic]:
    """Yield the mean score within each segment of every series but the one that defines the segment."""
    for segment_index, defining_series_index in enumerate(layout.segment_series_indices):
        offset = layout.get_segment_offset(segment_index)
        if reference_summary[offset] < MIN_SEGMENT_EVENTS:
            continue
        sample_size = LinearForm.from_slots(offset)
        for series_index in range(len(layout.series)):
            if series_index == defining_series_index or not layout.bin_scores[series_index].any():
                continue
            raw_sum = LinearForm([offset + 1 + series_index], [1 / slots.FIXED_POINT_SCALE])
            mean = _compute_mean(raw_sum, sample_size, reference_summary)
            moments = layout.segment_moments[segment_index, series_index]
            definition = _define_from_moments(
                StatisticType.SEGMENT, series_index, segment_index, mean, moments
            )
            yield _LinearStatistic(definition, raw_sum, sample_size)
