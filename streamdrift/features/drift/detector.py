"""The drift detector for one summary layout: turns steps into finding changes and drift scores.

The compiled scan runs until a statistic exceeds its threshold or an evaluation is due, and only then returns
to Python. The schedule follows steps and event time, so the results do not depend on the batching.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from streamdrift.arrays import FloatArray
from streamdrift.detection.budget import FalseAlarmBudget
from streamdrift.features.drift.alarm_open import handle_test_evidence, open_scan_alarms
from streamdrift.features.drift.alarm_resolve import evaluate_alarms
from streamdrift.features.drift.alarm_update import detect_subsequent_changes
from streamdrift.features.drift.context import DetectorContext, DriftDetectorState
from streamdrift.features.drift.periodic_tests import PeriodicTests
from streamdrift.features.drift.scan import OMNIBUS_INDEX, ScanWindows
from streamdrift.features.drift.settling import (
    accept_change,
    copy_settled_levels,
    refresh_baseline,
    revert_change,
    settle_alarms,
)
from streamdrift.features.drift.tuning import DRIFT_TUNING as _TUNING
from streamdrift.incidents.finding import AcceptedChange, Finding, FindingChange
from streamdrift.incidents.incident import Evidence
from streamdrift.reference.feature_statistics import NO_SERIES, StatisticType
from streamdrift.reference.null_model import NullModel
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.sketches.steps import StepBatch
from streamdrift.sketches.unseen_values import UnseenValueSketch

# A window test's evidence, and the start step of its window.
type _WindowEvidence = tuple[Evidence, int]


class DriftDetector:
    """Runs the multiscale scan and the periodic tests against ``null_model``, within ``budget``."""

    def __init__(
        self,
        layout: SummaryLayout,
        null_model: NullModel,
        budget: FalseAlarmBudget,
        settle_after: int,
        state: DriftDetectorState | None,
    ):
        context = DetectorContext(layout, null_model, budget, settle_after, state)
        statistics = context.statistics
        self._context = context
        self._periodic_tests = PeriodicTests(
            layout,
            null_model,
            statistics,
            context.reference_thresholds,
            budget,
            context.state.change_detector_states,
        )
        # The statistics that belong to exactly one series make up its drift score.
        self._scored_statistics = np.flatnonzero(
            (statistics.series_indices != NO_SERIES) & ~statistics.get_type_mask(StatisticType.CORRELATION)
        )

    def get_state(self) -> DriftDetectorState:
        self._context.state.change_detector_states = self._periodic_tests.get_state()
        return self._context.state

    @property
    def event_count(self) -> int:
        """The number of events scanned so far."""
        return self._context.scan.event_count

    def clear_alarms(self) -> list[Finding]:
        """Resolve all alarms, because their data has ended, and return their last findings."""
        state = self._context.state
        findings = [state.resolve_alarm(key) for key in list(state.alarms)]
        if findings:
            state.resume_step[:] = state.scan.step_count
            self._context.update_suppression()
        return findings

    def process_steps(
        self, steps: StepBatch, unseen_values: UnseenValueSketch, last_ignored_panes: Mapping[str, int]
    ) -> tuple[list[FindingChange], list[tuple[int, FloatArray]]]:
        """Return the finding changes, and each periodic test's time and drift scores [series].

        A score of 1 is the alarm threshold against the reference. ``last_ignored_panes`` has, by feature, the
        start time of the last pane in which the feature was not read.
        """
        context = self._context
        scan = context.scan
        context.unseen_values = unseen_values
        measurements = context.statistics.compute_sums(steps.summaries)
        changes = list(self._exclude_ignored_features(steps, measurements, last_ignored_panes))
        evidence_by_end_step = self._run_window_tests(steps)
        timed_scores = []
        context.state.history = context.state.history or context.analyzer.create_history(
            int(steps.start_times[0])
        )
        next_row = 0
        while next_row < len(steps):
            has_new_alarm = any(
                scan.step_count - alarm.opened_step < _TUNING.new_alarm_steps
                for alarm in context.state.alarms.values()
            )
            interval = _TUNING.evaluation_interval_steps if has_new_alarm else _TUNING.test_interval_steps
            update_time = context.history.next_update_time
            update_row = max(int(np.searchsorted(steps.end_times, update_time)), next_row)
            stop_row = min(next_row + interval - scan.step_count % interval, update_row + 1, len(steps))
            rows = range(next_row, stop_row)
            next_row = scan.scan_steps(
                steps, measurements, rows, context.null_model.seasonal_model, context.thresholds
            )
            context.current_time = int(steps.end_times[next_row - 1])
            if (scan.last_exceedance >= scan.min_window_start).any():
                changes += open_scan_alarms(context)
            is_test_step = scan.step_count % _TUNING.test_interval_steps == 0
            if is_test_step:
                recent_windows = self._get_recent_windows()
                changes += self._apply_periodic_tests(recent_windows, evidence_by_end_step[scan.step_count])
                timed_scores.append((context.current_time, self._compute_drift_scores(recent_windows)))
            is_update_due = context.current_time >= update_time
            if is_test_step or is_update_due:
                changes += detect_subsequent_changes(context)
            is_evaluation_due = is_update_due or scan.step_count % _TUNING.evaluation_interval_steps == 0
            if is_evaluation_due and context.state.alarms:
                changes += self._evaluate_alarms(is_full_evaluation=is_test_step or is_update_due)
            if is_update_due:
                changes += self._update_history_and_baseline()
        return changes, timed_scores

    def accept_change(self, change: AcceptedChange, now: int) -> None:
        """End the alarms that ``change`` covers, and make their level at ``now`` the baseline."""
        context = self._context
        context.current_time = now
        context.state.history = context.state.history or context.analyzer.create_history(now)
        accept_change(context, change)

    def revert_change(self, change: AcceptedChange) -> None:
        """Compare what ``change`` covers with the reference again."""
        revert_change(self._context, change)

    def copy_settled_levels(self, source: DriftDetector | None) -> None:
        """Adopt the levels that ``source``, which has the same null model, has settled or accepted."""
        if source:
            copy_settled_levels(self._context, source._context.baseline)

    def _update_history_and_baseline(self) -> Iterator[FindingChange]:
        context = self._context
        now = context.current_time
        refresh_interval = _TUNING.baseline_refresh_interval
        is_refresh_due = now // refresh_interval > context.history.update_time // refresh_interval
        context.history.record_differences(
            context.analyzer.measure_differences(now).significant_differences, now
        )
        yield from settle_alarms(context)
        if is_refresh_due:
            refresh_baseline(context)

    def _exclude_ignored_features(
        self,
        steps: StepBatch,
        measurements: tuple[FloatArray, FloatArray],
        last_ignored_panes: Mapping[str, int],
    ) -> Iterator[FindingChange]:
        """Zero the ``measurements`` of unread features, resolve their alarms, and skip those steps."""
        context = self._context
        state = context.state
        ignored_step_counts = {
            feature: step_count
            for feature, last_pane_start in last_ignored_panes.items()
            if (step_count := int((steps.start_times <= last_pane_start).sum()))
        }
        if not ignored_step_counts:
            return
        for group in context.groups.values():
            step_count = max((ignored_step_counts.get(feature, 0) for feature in group.features), default=0)
            if not step_count:
                continue
            indices = np.r_[group.statistic_indices, group.dependent_statistics]
            for values in measurements:
                values[:step_count, indices] = 0
            resume_step = context.scan.step_count + step_count
            state.resume_step[indices] = np.maximum(state.resume_step[indices], resume_step)
            if group.key in state.alarms:
                yield FindingChange(int(steps.end_times[0]), state.resolve_alarm(group.key), "ignored")
        context.update_suppression()

    def _evaluate_alarms(self, *, is_full_evaluation: bool) -> Iterator[FindingChange]:
        for change in evaluate_alarms(self._context, is_full_evaluation=is_full_evaluation):
            if change.transition == "cleared" and len(change.finding.features) == 1:
                self._periodic_tests.reset_change_detectors(change.finding.features[0])
            yield change

    def _get_recent_windows(self) -> ScanWindows:
        """Return the drift score windows of all statistics. The first is the one since the last test."""
        context = self._context
        rows = context.scan.get_active_rows()
        window_step_counts = context.scan.step_count - context.scan.start_steps[rows]
        indices = set(np.searchsorted(window_step_counts, _TUNING.score_window_steps, side="right") - 1)
        all_statistics = np.arange(len(context.statistics))
        return context.scan.get_windows(rows[sorted(indices)], all_statistics, context.reference_thresholds)

    def _run_window_tests(self, steps: StepBatch) -> defaultdict[int, list[_WindowEvidence]]:
        """Test all windows that end within ``steps`` in one call. Return the evidence by end step."""
        scan = self._context.scan
        first_step = scan.step_count
        step_ranges = [
            (end - length, end)
            for length in (_TUNING.test_interval_steps, _TUNING.long_test_interval_steps)
            for end in range(first_step + length - first_step % length, first_step + len(steps) + 1, length)
        ]
        summaries = [
            steps.summaries[max(start - first_step, 0) : end - first_step].sum(axis=0)
            + (scan.get_summary_since(start) if start < first_step else 0)
            for start, end in step_ranges
        ]
        evidence_by_window = self._periodic_tests.run_window_tests(np.array(summaries)) if step_ranges else []
        evidence_by_end_step = defaultdict[int, list[_WindowEvidence]](list)
        for (start, end), window_evidence in zip(step_ranges, evidence_by_window, strict=True):
            evidence_by_end_step[end] += [(evidence, start) for evidence in window_evidence]
        return evidence_by_end_step

    def _apply_periodic_tests(
        self, recent_windows: ScanWindows, window_evidence: list[_WindowEvidence]
    ) -> Iterator[FindingChange]:
        context = self._context
        for evidence, start_step in window_evidence:
            yield from handle_test_evidence(context, evidence, start_step)
        last_test_step = context.scan.step_count - _TUNING.test_interval_steps
        for evidence in self._periodic_tests.update_change_detectors(recent_windows):
            yield from handle_test_evidence(context, evidence, last_test_step)

    def _compute_drift_scores(self, recent_windows: ScanWindows) -> FloatArray:
        """Return the highest threshold ratio [series] over its statistics and ``recent_windows``."""
        context = self._context
        # A window that overlaps a resolved alarm does not describe the current data.
        is_current = recent_windows.start_steps[:, None] >= context.state.resume_step[:OMNIBUS_INDEX]
        is_current[0] = True
        max_ratios = (recent_windows.threshold_ratios * is_current).max(axis=0)
        scores = np.zeros(len(context.layout.series))
        series_indices = context.statistics.series_indices[self._scored_statistics]
        np.maximum.at(scores, series_indices, max_ratios[self._scored_statistics])
        return scores
