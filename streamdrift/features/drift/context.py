"""The state and queries that opening, updating and resolving one drift detector's alarms share."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from streamdrift.arrays import FloatArray, IntArray
from streamdrift.detection.budget import FalseAlarmBudget
from streamdrift.detection.change_history import HISTORY_TUNING, ChangeHistory
from streamdrift.detection.flap_damping import FlapTracker
from streamdrift.detection.river_adapter import RiverDetectorState
from streamdrift.features.drift.alarm import FeatureAlarm
from streamdrift.features.drift.baseline import (
    SettledBaseline,
    combine_summaries,
    compute_code_scores,
    compute_event_variances,
)
from streamdrift.features.drift.diagnosis import DiagnosisResult, FaultClassifier, WindowObservation
from streamdrift.features.drift.differences import DifferenceAnalyzer
from streamdrift.features.drift.scan import SUPPRESSED_STEP, MultiscaleScan, ScanWindows
from streamdrift.features.drift.statistic_groups import (
    DISTRIBUTION_CATEGORY,
    StatisticGroup,
    build_statistic_groups,
    make_group_key,
)
from streamdrift.features.drift.thresholds import SCAN_TUNING, ScanThresholds, compute_thresholds
from streamdrift.features.drift.tuning import DRIFT_TUNING as _TUNING
from streamdrift.features.quality.faults import detect_removed_categories
from streamdrift.features.quality.histogram_comparison import HistogramComparison
from streamdrift.features.quality.unit_change import detect_unit_change
from streamdrift.incidents.finding import Finding
from streamdrift.incidents.formatting import round_significant
from streamdrift.incidents.incident import DATA_FAULT_KINDS, SEVERITIES, Evidence, Severity
from streamdrift.incidents.severity import limit_severity
from streamdrift.reference.feature_statistics import FeatureStatisticSet, StatisticType
from streamdrift.reference.null_model import NullModel
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.features import DriftDetectorStateV2
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.sketches.slots import BIN_COUNT, HIGH_OUTLIER_BIN, LOW_OUTLIER_BIN
from streamdrift.sketches.unseen_values import ADDED_FIELDS_KEY, UnseenValueSketch
from streamdrift.stats.window_change_point import find_ramp_window
from streamdrift.times import MIN_TIMESTAMP, SECOND


@stored_as(DriftDetectorStateV2)
@dataclass
class DriftDetectorState:
    scan: MultiscaleScan
    # [statistic + 1] the earliest step at which a window may start; earlier steps have been handled.
    # The last entry is the omnibus statistic's.
    resume_step: IntArray
    alarms: dict[str, FeatureAlarm] = field(default_factory=dict)  # by group key
    flap_tracker: FlapTracker = field(default_factory=FlapTracker)
    change_detector_states: dict[str, list[RiverDetectorState]] = field(default_factory=dict)
    history: ChangeHistory | None = None  # None before the first step
    baseline: SettledBaseline | None = None  # None only until a context has been created

    def open_alarm(self, group_key: str, alarm: FeatureAlarm) -> None:
        self.alarms[group_key] = alarm.open(self.alarms.get(group_key))

    def resolve_alarm(self, group_key: str) -> Finding:
        """Resolve and remove the group's alarm, and return its last finding."""
        alarm = self.alarms.pop(group_key)
        alarm.resolve()
        return alarm.finding


class DetectorContext:
    """A drift detector's scan, statistics, thresholds and alarms. A ``state`` of None starts a new scan."""

    def __init__(
        self,
        layout: SummaryLayout,
        null_model: NullModel,
        budget: FalseAlarmBudget,
        settle_after: int,
        state: DriftDetectorState | None,
    ):
        self.layout = layout
        self.null_model = null_model
        self.statistics = FeatureStatisticSet(layout, null_model.summary)
        self.settle_after = settle_after  # microseconds
        self.reference_thresholds = compute_thresholds(layout, null_model, self.statistics, budget)
        if state is None:
            scan = MultiscaleScan.create(layout.slot_count, len(self.statistics))
            state = DriftDetectorState(scan, scan.min_window_start.copy())
        self.state = state
        self.scan = state.scan
        self.groups = build_statistic_groups(layout, self.statistics)
        self._classifier = FaultClassifier(layout, null_model, self.statistics, budget.declared_ranges)
        self.analyzer = DifferenceAnalyzer(self.scan, null_model, self.statistics, self.groups)
        self._reference_series_summaries = layout.reshape_by_series(null_model.summary)
        state.baseline = state.baseline or SettledBaseline.create(
            len(self.statistics), self._reference_series_summaries
        )
        self.baseline = state.baseline
        self.thresholds = self._adjust_thresholds()
        self.current_time = 0  # the end of the latest step, in microseconds
        self.unseen_values = UnseenValueSketch()

    @property
    def history(self) -> ChangeHistory:
        assert self.state.history is not None
        return self.state.history

    def is_unusual(
        self, group: StatisticGroup, statistic_indices: IntArray, differences: FloatArray, *, is_fault: bool
    ) -> bool:
        """Return whether ``differences`` [scale, index] of those statistics exceed the recent history."""
        return self.analyzer.is_unusual(
            self.history, group, statistic_indices, differences, is_fault=is_fault
        )

    def get_trigger_fraction(self, alarm: FeatureAlarm) -> float:
        """Return the approximate fraction of events that had changed when ``alarm`` opened."""
        return float(abs(alarm.trigger_effect) * self.analyzer.fractions_per_sd[alarm.trigger_statistic])

    def find_start_row(
        self, min_step: int, start_time: int = MIN_TIMESTAMP, end_row: int | None = None
    ) -> int:
        """Return the scan row nearest to ``start_time``, from ``min_step`` on and before ``end_row``.

        If there is none, return the latest row before ``end_row``.
        """
        rows = self.scan.get_active_rows()
        if end_row is not None:
            rows = rows[self.scan.start_steps[rows] < self.scan.start_steps[end_row]]
        rows = rows[: max(int((self.scan.start_steps[rows] >= min_step).sum()), 1)]
        return int(rows[self.scan.find_window_index(rows, max(start_time, self.scan.start_times[rows[-1]]))])

    def select_unalarmed(self, statistic_indices: IntArray) -> IntArray:
        """Return those of ``statistic_indices`` whose own group has no alarm."""
        groups = self.groups.by_statistic
        return statistic_indices[[groups[i].key not in self.state.alarms for i in statistic_indices.tolist()]]

    def resume_statistics(self, statistic_indices: IntArray, start_step: int) -> None:
        """Let the scan report those statistics again, in windows from ``start_step`` on."""
        self.state.resume_step[statistic_indices] = start_step
        self.scan.last_exceedance[statistic_indices] = -1
        self.update_suppression()

    def set_baseline(self, statistic_indices: IntArray, start_row: int, end_row: int | None = None) -> None:
        """Make the steps between two scan rows the baseline of those statistics that have events in them."""
        effects, sample_sizes = self.scan.get_interval_effects(start_row, end_row)
        indices = statistic_indices[sample_sizes[statistic_indices] >= SCAN_TUNING.min_sample_size]
        if not len(indices):
            return
        summary = self.scan.get_interval_summary(start_row, end_row)
        variances = self.compute_variances(start_row, end_row)
        baseline = self.baseline
        tolerances = self._compute_tolerances(effects)
        baseline.effects[indices] = effects[indices]
        baseline.sample_sizes[indices] = sample_sizes[indices]
        baseline.excess_variances[indices] = variances[indices] - 1
        baseline.tolerances[indices] = tolerances[indices]
        baseline.update_series_summaries(
            self.statistics, indices, self.layout.reshape_by_series(summary).astype(float)
        )
        self.thresholds = self._adjust_thresholds()

    def compute_variances(self, start_row: int, end_row: int | None = None) -> FloatArray:
        """Return one event's variance [statistic] between two scan rows, but at least the reference's 1."""
        effects, _ = self.scan.get_interval_effects(start_row, end_row)
        summary = self.scan.get_interval_summary(start_row, end_row)
        return np.maximum(
            compute_event_variances(self.layout, self.statistics, self._code_scores, summary, effects), 1
        )

    def reset_baseline(self, statistic_indices: IntArray) -> None:
        """Make the reference the baseline of those statistics again."""
        self.baseline.reset_statistics(statistic_indices)
        self.baseline.update_series_summaries(
            self.statistics, statistic_indices, self._reference_series_summaries
        )
        self.thresholds = self._adjust_thresholds()

    def copy_baseline(self, statistic_indices: IntArray, source: SettledBaseline) -> None:
        """Take the baseline of those statistics from ``source``."""
        self.baseline.copy_statistics(statistic_indices, source)
        self.baseline.update_series_summaries(self.statistics, statistic_indices, source.series_summaries)
        self.thresholds = self._adjust_thresholds()

    def has_schema_change(self, group: StatisticGroup, start_row: int, split_row: int) -> bool:
        """Return whether the feature changed its unit or lost a category at ``split_row``."""
        if group.category != DISTRIBUTION_CATEGORY:
            return False
        series_index = self.statistics.series_indices[group.statistic_indices[0]]
        before, after = (
            self.layout.reshape_by_series(self.scan.get_interval_summary(*rows))[series_index].astype(float)
            for rows in ((start_row, split_row), (split_row, None))
        )
        series = self.layout.series[series_index]
        inflation = self.null_model.variance_profile.long_run_variance[group.statistic_indices].max(initial=1)
        detect_change = detect_unit_change if series.is_numeric else detect_removed_categories
        return detect_change(HistogramComparison(series, after, before, [], inflation)) is not None

    def get_windows(self, statistic_indices: IntArray, min_step: int | None = None) -> ScanWindows:
        """Return the windows that start at ``min_step`` or later, and always the shortest one.

        ``min_step`` defaults to the earliest resume step of the statistics.
        """
        if min_step is None:
            min_step = int(self.state.resume_step[statistic_indices].min())
        rows = self.scan.get_active_rows()
        max_event_count = _TUNING.max_window_multiple * self.thresholds.window_sizes[-1]
        is_late_enough = self.scan.start_steps[rows] >= min_step
        is_selected = is_late_enough & (self.scan.get_event_counts(rows) < max_event_count)
        is_selected[0] = True
        return self.scan.get_windows(rows[is_selected], statistic_indices, self.thresholds)

    def get_null_deviations(self, windows: ScanWindows, statistic_index: int) -> FloatArray:
        """Return the standard deviation [window] of the statistic's z-score under the null model."""
        scale_indices = self.thresholds.get_scale_indices(windows.event_counts)
        return self.thresholds.null_deviations[scale_indices, statistic_index]

    def update_suppression(self) -> None:
        """Set the scan's ``min_window_start``, and suppress the statistics that an open alarm covers."""
        self.scan.min_window_start[:] = self.state.resume_step
        for key in self.state.alarms:
            group = self.groups[key]
            self.scan.min_window_start[group.statistic_indices] = SUPPRESSED_STEP
            self.scan.min_window_start[group.dependent_statistics] = SUPPRESSED_STEP

    def get_unseen_names(self, group: StatisticGroup, start_time: int) -> list[tuple[str, int]]:
        """Return (name, count) for new categories or fields since ``start_time``, if ``group`` has any."""
        if group.category not in (StatisticType.UNSEEN_CATEGORY, StatisticType.ADDED_FIELDS):
            return []
        key = (
            self.statistics.series_indices[group.statistic_indices[0]] if group.features else ADDED_FIELDS_KEY
        )
        name_counts = self.unseen_values.get_most_common(key, start_time, self.current_time)
        return [(str(name), count) for name, count in name_counts]

    def diagnose_window(
        self, group: StatisticGroup, windows: ScanWindows, window_index: int
    ) -> DiagnosisResult | None:
        """Return the diagnosis of one of the group's ``windows``, or None if there is nothing to report."""
        summary = self.scan.get_interval_summary(windows.scan_rows[window_index])
        if group.category == DISTRIBUTION_CATEGORY and self._is_explained_by_outliers(group, summary):
            return None
        baseline_summaries = self._get_comparison_summaries(group, int(windows.scan_rows[window_index]))
        observation = WindowObservation(
            group, windows, window_index, summary, self.unseen_values, self.current_time, baseline_summaries
        )
        return self._classifier.diagnose_window(observation)

    def update_finding(
        self, alarm: FeatureAlarm, result: DiagnosisResult, windows: ScanWindows, column: int
    ) -> None:
        """Revise the finding with ``result``. ``column`` indexes its lead statistic in ``windows``."""
        finding = alarm.finding
        diagnosis = result.diagnosis
        can_be_gradual = finding.shape == "sudden" and diagnosis.kind != "schema"
        if can_be_gradual and (ramp_start := self._find_ramp_start_time(alarm, windows, column)) is not None:
            onset_time = min(finding.onset_time, ramp_start)
            finding = replace(
                finding,
                shape="gradual",
                last_change_time=None,
                onset_time=onset_time,
                earliest_onset_time=min(finding.earliest_onset_time, onset_time),
            )
        # Evidence over its threshold is replaced only by later such evidence from the same detector.
        all_evidence = *finding.evidence, *result.evidence, *alarm.evidence_by_detector.values()
        evidence_by_detector = {item.detector: item for item in sorted(all_evidence, key=_exceeds_threshold)}
        revised_finding = replace(
            finding,
            kind=diagnosis.kind,
            severity=self._assess_severity(alarm, result, windows),
            features=result.features or finding.features,
            description=diagnosis.description,
            effect_size=round_significant(result.strength),
            evidence=tuple(sorted(evidence_by_detector.values(), key=_exceeds_threshold, reverse=True)),
            segment=result.segment,
            distribution=result.distribution,
        )
        alarm.revise_finding(revised_finding)

    @cached_property
    def _code_scores(self) -> tuple[FloatArray, FloatArray]:
        return compute_code_scores(self.layout, self.statistics)

    def _compute_tolerances(self, effects: FloatArray) -> FloatArray:
        """Return the excursions [statistic] to tolerate around a new baseline of ``effects``."""
        history = self.history
        series_indices = self.statistics.series_indices
        is_seasonal = np.isin(series_indices, series_indices[self.null_model.seasonal_model.seasonal_indices])
        is_recent = self.current_time - history.largest_times[:, 0].max(axis=0) <= 2 * self.settle_after
        # A change alters a daily cycle too, by the part of its excursion that the new level leaves.
        cycle_sizes = history.largest[:, 0].max(axis=0) - np.abs(effects - self.baseline.effects)
        cycle_sizes *= is_seasonal & is_recent & ~self.baseline.is_settled
        return np.maximum(history.get_typical_excursions()[0], cycle_sizes)

    def _adjust_thresholds(self) -> ScanThresholds:
        event_count = self.null_model.events_per_second * HISTORY_TUNING.window_durations[0] / SECOND
        return self.baseline.adjust_thresholds(self.reference_thresholds, self.analyzer.coverage, event_count)

    def _get_comparison_summaries(self, group: StatisticGroup, start_row: int) -> FloatArray:
        """Return the series summaries that a window of ``group`` from ``start_row`` is compared with.

        Under an older drift alarm of the feature, the values are those just before the window.
        """
        summaries = self.baseline.series_summaries
        alarm = self.state.alarms.get(make_group_key(DISTRIBUTION_CATEGORY, group.features))
        if group.category == DISTRIBUTION_CATEGORY or alarm is None or alarm.finding.is_data_fault:
            return summaries
        if alarm.opened_step >= self.scan.start_steps[start_row]:
            return summaries
        start_time = int(self.scan.start_times[start_row]) - self.settle_after
        preceding_row = self.find_start_row(alarm.change_step, start_time, start_row)
        preceding = self.layout.reshape_by_series(self.scan.get_interval_summary(preceding_row, start_row))
        index = self.statistics.series_indices[group.statistic_indices[0]]
        summaries = summaries.copy()
        summaries[index] = combine_summaries(preceding[index].astype(float), summaries[index])
        return summaries

    def _assess_severity(
        self, alarm: FeatureAlarm, result: DiagnosisResult, windows: ScanWindows
    ) -> Severity:
        """Return the diagnosis's severity, lowered if the change is rare or ordinary."""
        diagnosis = result.diagnosis
        group = self.groups[alarm.finding.key]
        is_fault = diagnosis.kind in DATA_FAULT_KINDS
        # Only the statistics that show the change count, and only in its direction.
        ratios = windows.threshold_ratios
        signs = np.sign(np.take_along_axis(windows.sums, ratios.argmax(axis=0)[None], axis=0))
        signs *= ratios.max(axis=0) >= min(ratios.max(), 1)
        differences = self.analyzer.measure_differences(self.current_time).differences
        differences = np.maximum(differences[:, group.statistic_indices] * signs, 0)
        # On a slow stream, a change may be over before it is detected.
        rows = self.scan.get_active_rows()
        index = max(int((self.scan.start_steps[rows] >= alarm.change_step).sum()) - 1, 0)
        change_time = int(self.scan.start_times[rows[index]])
        if (
            0
            < self.current_time - change_time - HISTORY_TUNING.window_durations[-1]
            <= HISTORY_TUNING.preceding_duration
        ):
            since_change, _ = self.analyzer.measure_difference(rows, index)
            differences[-1] = np.maximum(differences[-1], since_change[group.statistic_indices] * signs[0])
        is_unusual = self.analyzer.is_unusual(
            self.history,
            group,
            group.statistic_indices,
            differences,
            is_fault=is_fault,
            is_near_range=diagnosis.is_near_range,
        )
        if is_fault and is_unusual:
            fraction = self.get_trigger_fraction(alarm)
            # A fault that is already fading has lasted no longer than it had before.
            recent_effect = windows.effects[0, alarm.reported_statistic]
            is_ongoing = recent_effect / (alarm.trigger_effect or np.inf) >= _TUNING.max_residual_fraction
            now = self.current_time if is_ongoing else alarm.opened_time
            is_unusual = not self.history.is_usual_transient(group.category, fraction, change_time, now)
        severity = limit_severity(
            diagnosis.severity,
            is_unusual=is_unusual or diagnosis.is_conclusive,
            fault_fraction=diagnosis.fault_fraction,
        )
        # A severity stays until the alarm ends, though its change soon stops being new.
        previous = alarm.finding.severity
        return max(severity, previous if is_fault or previous == "info" else "warning", key=SEVERITIES.index)

    def _is_explained_by_outliers(self, group: StatisticGroup, summary: IntArray) -> bool:
        """Return whether the feature has an outlier alarm, and too few other values to be informative."""
        if make_group_key(StatisticType.OUTLIER, group.features) not in self.state.alarms:
            return False
        series_index = self.statistics.series_indices[group.statistic_indices[0]]
        counts = self.layout.reshape_by_series(summary)[series_index]
        outlier_count = counts[[LOW_OUTLIER_BIN, HIGH_OUTLIER_BIN]].sum()
        return bool(outlier_count > _TUNING.max_outlier_fraction * counts[:BIN_COUNT].sum())

    def _find_ramp_start_time(self, alarm: FeatureAlarm, windows: ScanWindows, column: int) -> int | None:
        if self.scan.step_count - alarm.change_step < _TUNING.min_ramp_steps:
            return None
        # The variance of a rare event's rate grows with the rate.
        inflation = np.sqrt(1 + abs(alarm.trigger_effect * self.statistics.skews[alarm.trigger_statistic]))
        null_deviation = self.get_null_deviations(windows, alarm.trigger_statistic)[-1] * inflation
        ramp_index = find_ramp_window(
            windows.sums[:, column], windows.sample_sizes[:, column], null_deviation
        )
        return None if ramp_index is None else int(windows.start_times[ramp_index])


def _exceeds_threshold(evidence: Evidence) -> bool:
    return evidence.threshold is not None and abs(evidence.statistic) >= evidence.threshold
