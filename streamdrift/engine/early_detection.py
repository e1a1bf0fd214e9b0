"""Reports gross changes in the punctual events while their panes wait for a slow source.

The punctual events are a biased sample, so a departure from the reference counts only if their own recent
past did not show it. A finding has the key that the complete panes will give it, so they take over its
incident. Every decision is made at a fixed watermark, so it does not depend on batching.
Times and durations are integer microseconds.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from streamdrift.arrays import IntArray
from streamdrift.config import Config
from streamdrift.detection.budget import EARLY_DETECTION_BUDGET_FRACTION, FalseAlarmBudget
from streamdrift.engine.batch_summary import BatchSummary
from streamdrift.engine.cold_start import compute_share_distances, get_bin_shares
from streamdrift.engine.feature_pipeline import FeaturePipeline
from streamdrift.engine.pane_scheduler import PaneScheduler
from streamdrift.features.drift.context import DriftDetectorState
from streamdrift.features.drift.detector import DriftDetector
from streamdrift.incidents.finding import Finding, FindingChange
from streamdrift.incidents.muting import MuteSchedule
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import EarlyDetectionStateV2, PunctualEventTestV2
from streamdrift.sketches.pane_sketch import PaneSketch
from streamdrift.sketches.slots import EVENT_COUNT_SLOT
from streamdrift.sketches.steps import StepAssembler, fill_stuck_counts
from streamdrift.sketches.summaries import CompletePanes
from streamdrift.sketches.unseen_values import UnseenValueSketch
from streamdrift.times import HOUR, MAX_TIMESTAMP, MIN_TIMESTAMP, MINUTE


@dataclass(frozen=True)
class _EarlyDetectionTuning:
    # The test starts and ends at multiples of this many panes.
    check_interval_panes: int = 64
    # It runs while panes wait for at least both of these.
    min_wait: int = 5 * MINUTE
    min_wait_panes: int = 16
    # Its first events are its baseline. It restarts after the longer of the two durations, to renew that.
    baseline_event_count: int = 1000
    max_duration: int = 6 * HOUR
    max_duration_panes: int = 1024
    # A feature is biased if its baseline is this far from the reference, in chi-square distance.
    max_baseline_distance: float = 0.07
    # The smallest change that is not a data fault, in standard deviations of one event.
    min_effect: float = 0.5
    # A finding clears if the complete panes have not confirmed it this many panes after it.
    confirmation_panes: int = 64


_TUNING = _EarlyDetectionTuning()


@stored_as(PunctualEventTestV2)
@dataclass
class PunctualEventTest:
    start_time: int  # the watermark at which it started
    tested_until: int
    step_assembler: StepAssembler
    baseline_summary: IntArray  # [slot]
    baseline_end_time: int = MAX_TIMESTAMP  # until the baseline is complete
    detector: DriftDetectorState | None = None
    unseen_values: UnseenValueSketch = field(default_factory=UnseenValueSketch)


@stored_as(EarlyDetectionStateV2)
@dataclass
class EarlyDetectionState:
    test: PunctualEventTest | None = None
    # By key, each reported finding that the complete panes have not confirmed, and when it was reported.
    unconfirmed_findings: dict[str, tuple[Finding, int]] = field(default_factory=dict)
    last_message_time: int = MIN_TIMESTAMP  # the latest time that is ahead of the complete panes


class EarlyDetector:
    """Tests the waiting panes under the reference of ``pipeline``, and updates ``state`` in place."""

    def __init__(
        self, config: Config, mutes: MuteSchedule, pipeline: FeaturePipeline, state: EarlyDetectionState
    ) -> None:
        budget = FalseAlarmBudget.from_config(config, EARLY_DETECTION_BUDGET_FRACTION)
        # The detector doubles the minimum effect for a short reference.
        self._budget = replace(budget, min_effect=max(budget.min_effect, _TUNING.min_effect / 2))
        self._settle_after = config.alerts.settle_after
        self._mutes = mutes
        self._pipeline = pipeline
        self._spec = pipeline.spec
        self._state = state
        self._detector: DriftDetector | None = None
        self._min_wait = max(_TUNING.min_wait, _TUNING.min_wait_panes * self._spec.pane_duration)

    def save_state(self) -> EarlyDetectionState:
        if self._state.test and self._detector:
            self._state.test.detector = self._detector.get_state()
        return self._state

    def get_next_check_time(self, scheduler: PaneScheduler) -> int:
        """Return the next watermark at which ``update_test`` may have an effect, or ``MAX_TIMESTAMP``."""
        cold_start = scheduler.cold_start
        if cold_start.start_time is None:
            return MAX_TIMESTAMP
        time = max(scheduler.watermark, cold_start.start_time)
        is_waiting = scheduler.wait >= self._min_wait or time < cold_start.end_time
        if not (is_waiting or self._state.test or self._state.unconfirmed_findings):
            time = max(time, scheduler.delayed_events.min_due_time)
        interval = _TUNING.check_interval_panes * self._spec.pane_duration
        return min((time // interval + 1) * interval, MAX_TIMESTAMP)

    def update_test(self, watermark: int, wait: int, closed_until: int) -> list[FindingChange]:
        """Start, restart or end the test at a check time, and return the clearing of expired findings."""
        state = self._state
        spec = self._spec
        max_duration = max(_TUNING.max_duration, _TUNING.max_duration_panes * spec.pane_duration)
        if state.test and (wait < self._min_wait or watermark >= state.test.start_time + max_duration):
            state.test = None
            self._detector = None
        monitor = self._pipeline.feature_monitor
        if not state.test and wait >= self._min_wait and monitor.null_model:
            slot_count = spec.feature_layout.slot_count
            assembler = StepAssembler.create(spec.pane_duration, spec.time_zone, slot_count)
            state.test = PunctualEventTest(watermark, closed_until, assembler, np.zeros(slot_count, np.int64))
            self._detector = DriftDetector(
                spec.feature_layout, monitor.null_model, self._budget, self._settle_after, None
            )
            self._detector.copy_settled_levels(monitor.detector)
        expiry_time = closed_until - _TUNING.confirmation_panes * spec.pane_duration
        expired_keys = [key for key, (_, time) in state.unconfirmed_findings.items() if time <= expiry_time]
        return [
            FindingChange(closed_until + 1, state.unconfirmed_findings.pop(key)[0], "cleared")
            for key in expired_keys
        ]

    def detect_changes(self, summaries: Sequence[BatchSummary], watermark: int) -> list[FindingChange]:
        """Test the new panes of ``summaries`` that end by ``watermark``, and return the gross changes."""
        test = self._state.test
        null_model = self._pipeline.feature_monitor.null_model
        end_time = watermark - watermark % self._spec.pane_duration
        if not test or not null_model or end_time <= test.tested_until:
            return []
        layout = self._spec.feature_layout
        sketch = PaneSketch.merge(
            [
                summary.feature_sketch.select_time_range(test.tested_until, end_time)
                for summary in summaries
                if summary.spec_id == self._spec.id
            ]
        )
        test.tested_until = end_time
        panes = CompletePanes.from_summaries(sketch.summaries)
        self._extend_baseline(test, panes)
        test.unseen_values = UnseenValueSketch.merge(
            [test.unseen_values.select_recent(), sketch.unseen_values]
        )
        self._detector = self._detector or DriftDetector(
            layout, null_model, self._budget, self._settle_after, test.detector
        )
        changes = []
        for steps in test.step_assembler.assemble_steps(panes):
            fill_stuck_counts(layout.reshape_by_series(steps.summaries))
            changes += self._detector.process_steps(steps, test.unseen_values, {})[0]
        distances = compute_share_distances(
            get_bin_shares(layout, test.baseline_summary), get_bin_shares(layout, null_model.summary)
        )
        biased_features = {
            layout.series[i].feature for i in np.flatnonzero(distances > _TUNING.max_baseline_distance)
        }
        return [
            replace(change, time=max(change.time, test.start_time))
            for change in changes
            if change.transition == "raised"
            and change.finding.onset_time >= test.baseline_end_time
            and _is_gross_change(change.finding, biased_features)
            and not self._mutes.is_muted(change.time)
        ]

    def select_new_changes(
        self, candidates: Iterable[FindingChange], active_findings: Sequence[Finding]
    ) -> list[FindingChange]:
        """Return the ``candidates`` that no active finding covers, and record them as unconfirmed."""
        active_keys = {finding.key for finding in active_findings}
        changes = [change for change in candidates if change.finding.key not in active_keys]
        self._state.unconfirmed_findings |= {each.finding.key: (each.finding, each.time) for each in changes}
        return changes

    def confirm_findings(self, changes: Iterable[FindingChange]) -> None:
        """Leave to the complete panes each finding about which they have produced one of ``changes``."""
        for change in changes:
            self._state.unconfirmed_findings.pop(change.finding.key, None)

    def assign_message_time(self, time: int, *, is_early: bool) -> int:
        """Return ``time``, or the next free time if an early report has already been dated after it."""
        state = self._state
        if is_early or time <= state.last_message_time:
            time = state.last_message_time = max(time, state.last_message_time + 1)
        return time

    def _extend_baseline(self, test: PunctualEventTest, panes: CompletePanes) -> None:
        if test.baseline_end_time < MAX_TIMESTAMP:
            return
        total_counts = test.baseline_summary[EVENT_COUNT_SLOT] + np.cumsum(panes.event_counts)
        last_index = np.searchsorted(total_counts, _TUNING.baseline_event_count)
        if last_index < len(panes):
            test.baseline_end_time = int(panes.start_times[last_index]) + self._spec.pane_duration
        baseline_panes = panes.select_time_range(MIN_TIMESTAMP, test.baseline_end_time)
        test.baseline_summary = test.baseline_summary.copy()
        baseline_panes.accumulate_into(test.baseline_summary[None], np.zeros(len(baseline_panes), np.int64))


def _is_gross_change(finding: Finding, biased_features: set[str]) -> bool:
    if len(finding.features) != 1:
        return False
    if finding.kind == "data_quality":
        return finding.severity == "critical"
    return finding.effect_size >= _TUNING.min_effect and biased_features.isdisjoint(finding.features)
