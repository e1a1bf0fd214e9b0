"""Diagnoses a statistic group that exceeded its threshold: a data fault or drift, and in which segment."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from streamdrift.arrays import FloatArray, IntArray
from streamdrift.config.rules import DeclaredRange
from streamdrift.features.drift.descriptions import describe_segment_shift, describe_shift
from streamdrift.features.drift.registry import WINDOW_TESTS
from streamdrift.features.drift.scan import ScanWindows
from streamdrift.features.drift.statistic_groups import DISTRIBUTION_CATEGORY, StatisticGroup
from streamdrift.features.quality import faults
from streamdrift.features.quality.faults import FeatureDiagnosis
from streamdrift.features.quality.histogram_comparison import HistogramComparison
from streamdrift.features.quality.mixed_units import detect_mixed_units, is_unit_mixture_possible
from streamdrift.features.quality.segment_attribution import find_faulty_segment
from streamdrift.features.quality.unit_change import detect_unit_change
from streamdrift.incidents.formatting import format_list, format_percent, round_significant
from streamdrift.incidents.incident import Distribution, Evidence
from streamdrift.incidents.severity import get_drift_severity
from streamdrift.reference.feature_statistics import FeatureStatistic, FeatureStatisticSet, StatisticType
from streamdrift.reference.null_model import NullModel
from streamdrift.sketches import slots
from streamdrift.sketches.binning import get_outlier_key
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.sketches.unseen_values import ADDED_FIELDS_KEY, UnseenValueSketch


@dataclass(frozen=True)
class _DiagnosisTuning:
    # A finding's strength is discounted, so that noise in a short window does not rank a feature first.
    strength_discount_se: int = 2
    min_strength_z: float = 0.1  # keeps the discounted z positive

    # Choosing the lead statistic. A shift also moves the scale and range statistics, and is simpler.
    location_ratio_weight: int = 2
    max_out_of_range_ratio: float = 0.9  # under 1, so that any other exceedance leads

    # Attributing drift to one segment.
    min_segment_ratio_fraction: float = 0.9  # of the lead statistic's threshold ratio
    min_segment_contrast_z: int = 3  # between the segment and the field's other segments
    max_other_effect_fraction: float = 0.3  # of the segment's effect, in the other segments

    # Confirming a correlation change, on Fisher's z scale.
    correlation_shrinkage: float = 0.99  # keeps the transform finite
    min_correlation_change: float = 0.1  # smaller ones are not worth reporting
    min_explained_effect_fraction: float = 0.6  # of the statistic's effect, which other changes also cause
    max_correlation_effect_sd: float = 0.6  # caps the effect in that rule
    max_variance_ratio: int = 3  # a larger change in either variance explains the effect


_TUNING = _DiagnosisTuning()

# The faults that the summary counts per segment.
_SEGMENT_FAULT_TYPES = (
    StatisticType.MISSING,
    StatisticType.INVALID,
    StatisticType.OUTLIER,
    StatisticType.UNSEEN_CATEGORY,
)
_RECORD_FAULT_TEMPLATES = {
    StatisticType.REJECTED: "{} of records cannot be used (reference: {})",
    StatisticType.LATE: "{} of events arrive too late to be counted (reference: {})",
    StatisticType.DUPLICATES: "{} of events repeat the id of an earlier one (reference: {})",
}


@dataclass(frozen=True)
class WindowObservation:
    """One window of one statistic group."""

    group: StatisticGroup
    windows: ScanWindows  # with one column per statistic of the group
    window_index: int
    summary: IntArray  # [slot] of the window
    unseen_values: UnseenValueSketch
    end_time: int  # microseconds
    baseline_summaries: FloatArray  # [series, slot of the series] what the window is compared with

    @property
    def start_time(self) -> int:
        return int(self.windows.start_times[self.window_index])


@dataclass(frozen=True)
class DiagnosisResult:
    diagnosis: FeatureDiagnosis
    features: tuple[str, ...]
    strength: float  # a lower bound on the effect, in standard deviations
    evidence: tuple[Evidence, ...]
    segment: str | None = None
    distribution: Distribution | None = None
    is_inconclusive: bool = False  # a few more events could change the kind


class FaultClassifier:
    """Classifies and describes the change in a window, by comparison with its baseline."""

    def __init__(
        self,
        layout: SummaryLayout,
        null_model: NullModel,
        statistics: FeatureStatisticSet,
        declared_ranges: Sequence[DeclaredRange] = (),
    ) -> None:
        self._declared_ranges = declared_ranges
        self._layout = layout
        self._baseline_summary = null_model.summary
        self._statistics = statistics
        self._seasonal_statistics = set(null_model.seasonal_model.seasonal_indices.tolist())
        # [series] the largest long-run variance among its histogram statistics.
        self._variance_inflation = np.ones(len(layout.series))
        is_histogram_statistic = statistics.get_type_mask(
            StatisticType.LOCATION, StatisticType.SCALE, StatisticType.CATEGORY
        )
        np.maximum.at(
            self._variance_inflation,
            statistics.series_indices[is_histogram_statistic],
            null_model.variance_profile.long_run_variance[is_histogram_statistic],
        )

    def diagnose_window(self, observation: WindowObservation) -> DiagnosisResult | None:
        """Return the diagnosis, or None if a correlation statistic moved without a change in correlation."""
        windows = observation.windows
        group = observation.group
        column, segment = self._select_lead_statistic(observation)
        statistic_index = int(group.statistic_indices[column])
        statistic = self._statistics.definitions[statistic_index]
        z_score = windows.z_scores[observation.window_index, column]
        effect = float(windows.effects[observation.window_index, column])
        discounted_z = max(abs(z_score) - _TUNING.strength_discount_se, _TUNING.min_strength_z)
        strength = discounted_z / np.sqrt(windows.event_counts[observation.window_index])
        evidence = tuple(self._iter_scan_evidence(observation, column))

        if not group.features:
            diagnosis, field_names = _diagnose_record_fault(observation, statistic, effect)
            return DiagnosisResult(diagnosis, field_names, strength, evidence)
        if statistic.statistic_type == StatisticType.CORRELATION:
            description = self._describe_correlation_change(
                observation.summary, statistic.target_index, z_score
            )
            if not description:
                return None
            return DiagnosisResult(_diagnose_drift(description, effect), group.features, strength, evidence)

        comparison = self._compare_histograms(observation, statistic.series_index)
        if group.category == DISTRIBUTION_CATEGORY and comparison.value_count:
            evidence += _compute_distance_evidence(comparison)
        # Across all traffic, one segment in another unit appears as a mixture of units.
        fault = detect_mixed_units(comparison) if segment else _classify_fault(group.category, comparison)
        if fault and group.category == StatisticType.OUTLIER:
            fault = replace(fault, is_near_range=not faults.has_detached_values(comparison))
        if fault and segment:
            diagnosis = replace(fault, description=f"{fault.description}, mainly in {segment}")
        elif fault:
            diagnosis, segment = self._attribute_to_segment(fault, observation, statistic.series_index)
        elif segment:
            score_change = effect * statistic.standard_deviation
            description = describe_segment_shift(comparison, segment, statistic.mean, score_change)
            diagnosis = _diagnose_drift(description, effect)
        else:
            is_seasonal = statistic_index in self._seasonal_statistics
            diagnosis = _diagnose_drift(describe_shift(comparison, statistic, effect, is_seasonal), effect)
        is_inconclusive = not fault and (
            faults.is_category_possibly_removed(comparison) or is_unit_mixture_possible(comparison)
        )
        distribution = comparison.to_distribution()
        return DiagnosisResult(
            diagnosis, group.features, strength, evidence, segment, distribution, is_inconclusive
        )

    def _attribute_to_segment(
        self, fault: FeatureDiagnosis, observation: WindowObservation, series_index: int
    ) -> tuple[FeatureDiagnosis, str | None]:
        """Return ``fault``, and its segment if it is confined to one."""
        if observation.group.category in _SEGMENT_FAULT_TYPES:
            segment = find_faulty_segment(
                self._layout, series_index, observation.summary, self._baseline_summary
            )
            if segment:
                return replace(fault, description=f"{fault.description}, nearly all in {segment}"), segment
        return fault, None

    def _iter_scan_evidence(self, observation: WindowObservation, lead_column: int) -> Iterator[Evidence]:
        """Yield the lead statistic and the one with the highest ratio, each in its strongest window."""
        windows = observation.windows
        feature = next(iter(observation.group.features), None)
        strongest_column = int(np.argmax(windows.threshold_ratios.max(axis=0)))
        for column in dict.fromkeys([lead_column, strongest_column]):
            window_index = int(np.argmax(windows.threshold_ratios[:, column]))
            statistic = self._statistics.definitions[observation.group.statistic_indices[column]]
            is_segment = statistic.statistic_type == StatisticType.SEGMENT
            z_score = windows.z_scores[window_index, column]
            ratio = windows.threshold_ratios[window_index, column]
            yield Evidence(
                str(statistic.statistic_type),
                feature,
                round_significant(z_score),
                int(windows.sample_sizes[window_index, column]),
                round_significant(abs(z_score) / ratio) if ratio else None,
                self._layout.segment_names[statistic.target_index] if is_segment else None,
            )

    def _compare_histograms(self, observation: WindowObservation, series_index: int) -> HistogramComparison:
        sketch = observation.unseen_values
        time_range = observation.start_time, observation.end_time
        outliers = sketch.get_most_common(get_outlier_key(series_index), *time_range)
        if observation.group.category == StatisticType.OUTLIER:
            unseen_values = outliers
        else:
            other_values = sketch.get_most_common(series_index, *time_range)
            unseen_values = sorted(other_values + outliers, key=lambda value_count: -value_count[1])
        baseline_summary = observation.baseline_summaries[series_index]
        reference_summary = self._layout.reshape_by_series(self._baseline_summary)[series_index]
        return HistogramComparison(
            series=self._layout.series[series_index],
            window_summary=self._layout.reshape_by_series(observation.summary)[series_index].astype(float),
            baseline_summary=baseline_summary,
            unseen_values=unseen_values,
            variance_inflation=self._variance_inflation[series_index],
            is_reference=np.array_equal(baseline_summary, reference_summary),
            declared_ranges=self._declared_ranges,
        )

    def _select_lead_statistic(self, observation: WindowObservation) -> tuple[int, str | None]:
        """Return the column that best describes the change, and its segment if no other segment changed."""
        ratios = observation.windows.threshold_ratios[observation.window_index]
        if observation.group.category != DISTRIBUTION_CATEGORY:
            return int(np.argmax(ratios)), None
        members = [self._statistics.definitions[i] for i in observation.group.statistic_indices]
        is_segment = np.array([member.statistic_type == StatisticType.SEGMENT for member in members])
        is_location = np.array([member.statistic_type == StatisticType.LOCATION for member in members])
        is_out_of_range = np.array(
            [member.statistic_type == StatisticType.OUT_OF_RANGE for member in members]
        )
        overall_ratios = np.where(is_segment, -1, ratios)
        priorities = np.where(
            is_out_of_range,
            np.minimum(overall_ratios, _TUNING.max_out_of_range_ratio),
            overall_ratios * np.where(is_location, _TUNING.location_ratio_weight, 1),
        )
        lead_column = int(np.argmax(priorities))
        segment_column = int(np.argmax(np.where(is_segment, ratios, -1)))
        min_segment_ratio = _TUNING.min_segment_ratio_fraction * ratios[lead_column]
        if not is_segment.any() or ratios[segment_column] < min_segment_ratio:
            return lead_column, None

        # Compare that segment with the other segments of the same field, for the same series.
        candidate = members[segment_column]
        segment_fields = self._layout.segment_series_indices
        other_columns = [
            column
            for column in np.flatnonzero(is_segment)
            if column != segment_column
            and members[column].series_index == candidate.series_index
            and segment_fields[members[column].target_index] == segment_fields[candidate.target_index]
        ]
        sums = observation.windows.sums[observation.window_index]
        sample_sizes = observation.windows.sample_sizes[observation.window_index]
        segment_size = max(sample_sizes[segment_column], 1)
        other_size = max(sample_sizes[other_columns].sum(), 1)
        segment_effect = sums[segment_column] / segment_size
        other_effect = sums[other_columns].sum() / other_size
        contrast_z = abs(segment_effect - other_effect) / np.sqrt(1 / segment_size + 1 / other_size)
        max_other_effect = _TUNING.max_other_effect_fraction * abs(segment_effect)
        is_confined = other_effect * np.sign(segment_effect) < max_other_effect
        if contrast_z >= _TUNING.min_segment_contrast_z and is_confined:
            return segment_column, self._layout.segment_names[candidate.target_index]
        return lead_column, None

    def _describe_correlation_change(self, summary: IntArray, pair_index: int, z_score: float) -> str | None:
        """Return None if the statistic moved only with the means or variances of its two features."""
        before, baseline_variances = self._compute_correlation(self._baseline_summary, pair_index)
        after, window_variances = self._compute_correlation(summary, pair_index)
        shrinkage = _TUNING.correlation_shrinkage
        fisher_z_change = abs(np.arctanh(shrinkage * after) - np.arctanh(shrinkage * before))
        effect = min(
            abs(z_score) / np.sqrt(summary[slots.EVENT_COUNT_SLOT]), _TUNING.max_correlation_effect_sd
        )
        min_change = max(_TUNING.min_correlation_change, _TUNING.min_explained_effect_fraction * effect)
        if fisher_z_change < min_change:
            return None
        if np.abs(np.log(window_variances / baseline_variances)).max() > np.log(_TUNING.max_variance_ratio):
            return None
        first, second = (self._layout.series[i].feature for i in self._layout.pairs[pair_index])
        return f"the correlation of {first} and {second} went from {before:.2f} to {after:.2f}"

    def _compute_correlation(
        self, summary: FloatArray | IntArray, pair_index: int
    ) -> tuple[float, FloatArray]:
        """Return the rounded correlation of the pair's normal scores, and their two fixed-point variances."""
        layout = self._layout
        series_indices = layout.pairs[pair_index]
        event_count = summary[slots.EVENT_COUNT_SLOT]
        series_slots = layout.reshape_by_series(summary)[series_indices].astype(float)
        score_sums = (series_slots[:, : slots.CODE_COUNT] * layout.bin_scores[series_indices]).sum(axis=1)
        means = score_sums / event_count
        variances = np.maximum(series_slots[:, slots.SCORE_SQUARE_SUM_SLOT] / event_count - means**2, 1)
        covariance = summary[layout.first_pair_slot + pair_index] / event_count - means.prod()
        # Adding 0.0 turns -0.0 into 0.0.
        return round(covariance / np.sqrt(variances.prod()), 2) + 0.0, variances


def _diagnose_record_fault(
    observation: WindowObservation, statistic: FeatureStatistic, effect: float
) -> tuple[FeatureDiagnosis, tuple[str, ...]]:
    """Return the diagnosis of a statistic that belongs to no feature, and the names of any added fields."""
    fraction = min(statistic.mean + statistic.standard_deviation * effect, 1)
    rate = format_percent(fraction)
    if statistic.statistic_type != StatisticType.ADDED_FIELDS:
        template = _RECORD_FAULT_TEMPLATES[statistic.statistic_type]
        description = template.format(rate, format_percent(statistic.mean))
        return FeatureDiagnosis("data_quality", "critical", description, fraction - statistic.mean), ()
    field_counts = observation.unseen_values.get_most_common(
        ADDED_FIELDS_KEY, observation.start_time, observation.end_time
    )
    names = tuple(str(name) for name, _ in field_counts)
    prefix = f"the field {names[0]} was" if len(names) == 1 else f"the fields {format_list(names)} were"
    return FeatureDiagnosis("schema", "warning", f"{prefix} added, with a value in {rate} of events"), names


def _compute_distance_evidence(comparison: HistogramComparison) -> tuple[Evidence, ...]:
    """Return the window tests' statistics. They are informational, so they have no threshold."""
    series = comparison.series
    evidence = []
    for test in WINDOW_TESTS:
        if test.supports_numeric if series.is_numeric else test.supports_categorical:
            distance = float(
                test.compute_statistic(comparison.window_counts, comparison.baseline_proportions)
            )
            evidence.append(
                Evidence(test.name, series.feature, round_significant(distance), int(comparison.value_count))
            )
    return tuple(evidence)


def _diagnose_drift(description: str, effect: float) -> FeatureDiagnosis:
    return FeatureDiagnosis("covariate", get_drift_severity(effect), description)


def _classify_fault(category: str, comparison: HistogramComparison) -> FeatureDiagnosis | None:
    """Return the first fault that explains an alarm of group ``category``, or None if it is drift."""
    if category == StatisticType.MISSING:
        return faults.diagnose_missing_values(comparison)
    if category == StatisticType.INVALID:
        return faults.diagnose_invalid_values(comparison)
    if category == StatisticType.UNSEEN_CATEGORY:
        return faults.diagnose_unseen_categories(comparison)
    if not comparison.value_count:
        return None
    if not comparison.series.is_numeric:
        return faults.detect_stuck_value(comparison) or faults.detect_removed_categories(comparison)
    if category == StatisticType.STUCK:
        return faults.diagnose_constant_runs(comparison)
    fault = (
        faults.detect_stuck_value(comparison)
        or detect_unit_change(comparison)
        or detect_mixed_units(comparison)
        or faults.detect_range_change(comparison)
    )
    if fault:
        return fault
    if category == StatisticType.OUTLIER:
        return faults.detect_extreme_outliers(comparison)
    return faults.detect_out_of_range_values(comparison) or faults.detect_point_mass(comparison)
