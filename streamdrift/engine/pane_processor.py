"""Closes panes, and passes them through the feature pipeline, the early detector and the late monitor.

Times and durations are integer microseconds.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter

import pyarrow as pa

from streamdrift.config import Config
from streamdrift.engine.aggregator_state import AggregatorState
from streamdrift.engine.batch_summary import BatchSummary, summarize_events
from streamdrift.engine.command_processor import CommandProcessor
from streamdrift.engine.early_detection import EarlyDetectionState, EarlyDetector
from streamdrift.engine.feature_pipeline import FeaturePipeline, FeaturePipelineOutput, FeaturePipelineState
from streamdrift.engine.late_events import LateEventMonitor, LateEventState
from streamdrift.engine.pane_scheduler import PaneScheduler
from streamdrift.engine.pre_aggregator import summarize_batch
from streamdrift.events.roles import RoleMapper
from streamdrift.eventtime.watermark_tracker import StreamProgress
from streamdrift.incidents.finding import Finding, FindingChange
from streamdrift.incidents.grouping import FindingGrouper
from streamdrift.incidents.manager import IncidentManager
from streamdrift.incidents.redaction import redact_finding
from streamdrift.labels.batches import LabelBatch
from streamdrift.labels.pipeline import LabelPipeline
from streamdrift.rules.monitor import RuleMonitor
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP


class PaneProcessor:
    """Runs the feature detection of the active reference, and updates ``state`` in place.

    Findings go to ``grouper``, predictions to ``label_pipeline``, and metrics to ``rules`` and
    ``metric_tables``.
    """

    def __init__(
        self,
        config: Config,
        state: AggregatorState,
        incidents: IncidentManager,
        grouper: FindingGrouper,
        label_pipeline: LabelPipeline,
        rules: RuleMonitor,
        commands: CommandProcessor,
        file_names: Sequence[str],
    ) -> None:
        self._config = config
        self._state = state
        self._incidents = incidents
        self._grouper = grouper
        self._label_pipeline = label_pipeline
        self._rules = rules
        self._commands = commands
        self._file_names = file_names
        self.metric_tables: list[pa.Table] = []  # not yet in any output
        self.feature_pipeline: FeaturePipeline | None = None  # None until there is a spec
        self._late_monitor: LateEventMonitor | None = None  # likewise
        self._early_detector: EarlyDetector | None = None  # likewise
        self.scheduler = state.pane_scheduler = state.pane_scheduler or PaneScheduler()
        if state.feature_pipeline:
            self.start_feature_pipeline(state.feature_pipeline, state.late_events, state.early_detection)
        self._role_mapper = RoleMapper(config, "events")

    def save_state(self) -> None:
        """Write the state of the three detectors to the aggregator's state."""
        pipeline = self.feature_pipeline
        self._state.feature_pipeline = pipeline.save_state() if pipeline else None
        self._state.late_events = self._late_monitor.save_state() if self._late_monitor else None
        self._state.early_detection = self._early_detector.save_state() if self._early_detector else None

    def start_feature_pipeline(
        self,
        pipeline_state: FeaturePipelineState,
        late_state: LateEventState | None = None,
        early_state: EarlyDetectionState | None = None,
    ) -> None:
        """Replace the detectors with those of a new reference, or of a checkpoint."""
        mutes = self._incidents.mutes
        pipeline = FeaturePipeline(self._config, pipeline_state, mutes, self._file_names)
        self.feature_pipeline = pipeline
        self._late_monitor = LateEventMonitor(self._config, mutes, pipeline, late_state or LateEventState())
        self._early_detector = EarlyDetector(
            self._config, mutes, pipeline, early_state or EarlyDetectionState()
        )

    def buffer_batches(
        self,
        summaries: Iterable[BatchSummary],
        label_batches: Iterable[LabelBatch],
        *,
        are_delayed: bool = False,
    ) -> None:
        """Add ``summaries`` to their panes or to the late monitor, and ``label_batches`` to the join."""
        pane_buffer = self.scheduler.delayed_panes if are_delayed else self._state.pane_buffer
        for summary in summaries:
            if not are_delayed:
                self.scheduler.observe_summary(summary, self._state.specs[0], self._config)
            if (late_summary := pane_buffer.add_batch_summary(summary)) and self._late_monitor:
                self._state.increment_counter("late", late_summary.feature_sketch.event_count)
                self._late_monitor.add_summary(late_summary)
        for label_batch in label_batches:
            self._label_pipeline.add(label_batch)

    def advance_watermark(self, pipeline: FeaturePipeline, progress: StreamProgress) -> None:
        """Process the panes that ``progress`` allows. ``pipeline`` is the active ``feature_pipeline``."""
        self.scheduler.update_cold_start(progress, self._state.pane_buffer, pipeline, self._config)
        if not progress.is_complete:
            self._run_early_detection(progress.watermark)
        self._advance_panes(progress)

    def _run_early_detection(self, watermark: int) -> None:
        """Test the waiting panes up to ``watermark``. The complete panes advance to each result first."""
        pane_buffer = self._state.pane_buffer
        while detector := self._early_detector:
            check_time = detector.get_next_check_time(self.scheduler)
            candidates = detector.detect_changes(pane_buffer.batch_summaries, min(check_time, watermark))
            for time, group in groupby(candidates, attrgetter("time")):
                self._advance_panes(StreamProgress(time))
                if detector is self._early_detector:
                    changes = detector.select_new_changes(group, self._grouper.active_findings)
                    self._apply_finding_changes(FeaturePipelineOutput(changes), is_early=True)
            if check_time > watermark:
                return
            self._advance_panes(StreamProgress(check_time))
            if detector is self._early_detector:
                changes = detector.update_test(check_time, self.scheduler.wait, pane_buffer.closed_until)
                self._apply_finding_changes(FeaturePipelineOutput(changes))

    def _advance_panes(self, progress: StreamProgress) -> None:
        """Process the complete panes, and switch to each pending reference at its activation time."""
        state = self._state
        scheduler = self.scheduler
        events = scheduler.advance_close_time(progress, state.specs[0], self._config)
        if len(events):
            self.buffer_batches(*summarize_batch(state.specs, events, self._config), are_delayed=True)
        pending = state.pending_references
        while pipeline := self.feature_pipeline:
            activation_time = pending[0].spec.effective_from if pending else MAX_TIMESTAMP
            close_time = scheduler.close_time
            end_time = min(close_time - close_time % pipeline.spec.pane_duration, activation_time)
            self._apply_commands(pipeline, min(end_time, activation_time - 1))
            self._process_until(pipeline, end_time, is_idle=progress.idle_duration is not None)
            if not pending or min(close_time, state.watermark_tracker.max_event_time) < activation_time:
                return
            if scheduler.late_events.min_due_time < activation_time:
                # These may lack the fields that only the next reference monitors.
                self._process_late_events(pipeline, activation_time)
            self.metric_tables += pipeline.flush_metrics()
            self.start_feature_pipeline(
                state.rebase.activate_reference(pending.pop(0), pipeline, self._grouper)
            )
            del state.specs[0]

    def _apply_commands(self, pipeline: FeaturePipeline, end_time: int) -> None:
        """Advance ``pipeline`` to each command or expiry up to ``end_time``, and apply it."""
        pane_duration = pipeline.spec.pane_duration
        end_time = min(end_time, self._state.watermark_tracker.max_event_time + pane_duration)
        for time in self._commands.iter_due_times("features", end_time, pane_duration):
            self._process_until(pipeline, time, is_idle=False)
            self._commands.apply_due_commands("features", time, pipeline)

    def _process_until(self, pipeline: FeaturePipeline, end_time: int, *, is_idle: bool) -> None:
        """Process the panes before ``end_time``, and between them the late events that become due."""
        state = self._state
        late_events = self.scheduler.late_events
        assert self._late_monitor is not None
        while True:
            expiry_time = self._late_monitor.expiry_time
            has_expired = expiry_time <= state.watermark_tracker.max_event_time
            interval_end = self.scheduler.get_late_interval_end(pipeline.spec)
            due_time = min(interval_end, expiry_time if has_expired else MAX_TIMESTAMP)
            if due_time == MAX_TIMESTAMP or due_time + -due_time % pipeline.spec.pane_duration > end_time:
                break
            self._process_panes(pipeline, due_time + -due_time % pipeline.spec.pane_duration)
            self._process_late_events(pipeline, due_time if due_time == interval_end else MIN_TIMESTAMP)
        self._process_panes(pipeline, end_time)
        if late_events.batches and (is_idle or late_events.is_full):
            self._process_late_events(pipeline, MAX_TIMESTAMP)
        elif self._late_monitor.has_pending_summaries:
            self._process_late_events(pipeline, MIN_TIMESTAMP)

    def _process_late_events(self, pipeline: FeaturePipeline, end_time: int) -> None:
        """Pass the late events that are due before ``end_time`` to the late monitor and the label join."""
        assert self._late_monitor is not None
        events, _ = self.scheduler.late_events.pop_events_before(end_time)
        if len(events):
            summary, label_batch = summarize_events(pipeline.spec, events, self._config)
            self._state.increment_counter("late", summary.feature_sketch.event_count)
            self._late_monitor.add_summary(summary)
            if label_batch:
                self._label_pipeline.add(label_batch, arrival_time=self._state.pane_buffer.closed_until)
        self._apply_pipeline_output(
            self._late_monitor.process_summaries(self._state.pane_buffer.closed_until)
        )

    def _apply_pipeline_output(self, output: FeaturePipelineOutput) -> None:
        assert self._late_monitor is not None
        self._late_monitor.record_published_periods(output.metric_tables)
        assert self._early_detector is not None
        self._early_detector.confirm_findings(output.changes)
        self.metric_tables += output.metric_tables
        self._apply_finding_changes(output)

    def _process_panes(self, pipeline: FeaturePipeline, end_time: int) -> None:
        """Close the panes that start before ``end_time``, and pass them through ``pipeline``."""
        if end_time <= self._state.pane_buffer.closed_until:
            return
        summaries, dropped_counts = self._state.pane_buffer.close_panes(end_time)
        summaries += self.scheduler.delayed_panes.close_panes(end_time)[0]
        spec = pipeline.spec
        # A pre-aggregator that had not yet received the new spec has summarized these on the wrong bins.
        stale_count = sum(each.feature_sketch.event_count for each in summaries if each.spec_id != spec.id)
        if stale_count:
            self._state.increment_counter("during_rebase", stale_count)
        current_summaries = [each for each in summaries if each.spec_id == spec.id]
        output = pipeline.process_panes(
            current_summaries, dropped_counts, is_final=end_time > MAX_TIMESTAMP // 2
        )
        # The inverse of the id sampling rate is rounded to 1/64, so that the sum is exact in any batching.
        sampling_weight = round((2**64 - 1) / spec.max_id_hash * 64) / 64
        self._state.estimated_duplicate_count += output.duplicate_count * sampling_weight
        self._rules.process_feature_metrics(output.metric_tables, pipeline.output_watermark)
        self._apply_pipeline_output(output)

    def _apply_finding_changes(self, output: FeaturePipelineOutput, *, is_early: bool = False) -> None:
        """Pass the changes to the grouper in time order, and clear the findings of ignored features."""
        changes_by_time = defaultdict[int, list[FindingChange]](list)
        changes_by_time.update((time, []) for time in output.period_end_times)
        for change in output.changes:
            if not self._has_ignored_feature(change.finding):
                finding = redact_finding(change.finding, self._config.fields.sensitive)
                changes_by_time[change.time].append(replace(change, finding=finding))
        assert self._early_detector is not None
        for change_time, changes in sorted(changes_by_time.items()):
            time = self._early_detector.assign_message_time(change_time, is_early=is_early)
            ignored_findings = filter(self._has_ignored_feature, self._grouper.active_findings)
            clearing_changes = [FindingChange(time, finding, "ignored") for finding in ignored_findings]
            continued_changes = self._state.rebase.continue_findings(changes, time)
            self._grouper.apply_changes(time, [*continued_changes, *clearing_changes])

    def _has_ignored_feature(self, finding: Finding) -> bool:
        """``fields.ignore`` applies immediately, also to panes that were summarized before it changed."""
        return any(map(self._role_mapper.is_feature_ignored, finding.features))
