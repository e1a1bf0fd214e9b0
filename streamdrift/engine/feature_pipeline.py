"""The feature pipeline for one reference: turns complete panes into finding changes and metrics.

It runs the feature, prediction and volume monitors, and the recent-baseline detector.
All times are in microseconds.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from streamdrift.config import Config
from streamdrift.detection.budget import FEATURE_BUDGET_FRACTION, FalseAlarmBudget
from streamdrift.engine.batch_summary import BatchSummary
from streamdrift.engine.partial_aggregate import DroppedCounts
from streamdrift.engine.reference import Reference
from streamdrift.engine.spec import AggregationSpec
from streamdrift.events.positions import InputNames
from streamdrift.features.attribution.attributor import AttributorSettings, AttributorState, FindingAttributor
from streamdrift.features.drift_monitor import DriftMonitor, DriftMonitorState
from streamdrift.features.prediction_monitors import PredictionMonitors, PredictionMonitorsState
from streamdrift.features.recent.detector import RecentDetector, RecentDetectorState
from streamdrift.features.spec import FeatureMonitorSpec
from streamdrift.features.volume.monitor import VolumeMonitor, VolumeMonitorState
from streamdrift.incidents.finding import AcceptedChange, FindingChange
from streamdrift.incidents.muting import MuteSchedule
from streamdrift.labels.baseline.model_baseline import LabelBaseline
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import FeaturePipelineStateV2
from streamdrift.sketches.duplicates import DuplicateCounter, DuplicateCounterState
from streamdrift.sketches.pane_sketch import PaneSketch
from streamdrift.sketches.sample_store import SampleStore, SampleStoreState
from streamdrift.sketches.summaries import CompletePanes, PaneSummaries
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP, WEEK

# A new model version's baseline spans as long as the reference does, up to one weekly cycle.
_MAX_VERSION_FIT_DURATION = WEEK


@stored_as(FeaturePipelineStateV2)
@dataclass
class FeaturePipelineState:
    spec: AggregationSpec
    feature_monitor: DriftMonitorState
    prediction_monitors: PredictionMonitorsState
    volume_monitor: VolumeMonitorState
    warmup_range: tuple[int, int] | None  # start and end time; None with a prebuilt reference
    seen_ids: DuplicateCounterState = field(default_factory=DuplicateCounterState)
    output_watermark: int = MIN_TIMESTAMP  # the end of the latest pane that had events
    sample_store: SampleStoreState = field(default_factory=SampleStoreState)
    attributor: AttributorState = field(default_factory=AttributorState)
    recent_detector: RecentDetectorState | None = None  # None until it has started

    @staticmethod
    def from_warmup(spec: AggregationSpec, start_time: int, end_time: int) -> FeaturePipelineState:
        """Return a state that fits its null models to the panes from ``start_time`` to ``end_time``."""
        monitor_spec = _build_monitor_spec(spec)
        version_fit_duration = min(end_time - start_time, _MAX_VERSION_FIT_DURATION)
        return FeaturePipelineState(
            spec=spec,
            feature_monitor=DriftMonitorState.create(
                monitor_spec, spec.feature_layout, null_model=None, fit_end_time=end_time, min_fit_events=1
            ),
            prediction_monitors=PredictionMonitorsState(version_fit_duration, end_time, {}),
            volume_monitor=VolumeMonitorState.create(monitor_spec, volume_model=None, fit_end_time=end_time),
            warmup_range=(start_time, end_time),
        )

    @staticmethod
    def from_reference(reference: Reference) -> FeaturePipelineState:
        """Return a state that detects from its first pane, with the null models of ``reference``."""
        spec = reference.spec
        null_model = reference.feature_null_model
        monitor_spec = _build_monitor_spec(spec)
        version_fit_duration = min(null_model.end_time - null_model.start_time, _MAX_VERSION_FIT_DURATION)
        return FeaturePipelineState(
            spec=spec,
            feature_monitor=DriftMonitorState.create(
                monitor_spec, spec.feature_layout, null_model, fit_end_time=MIN_TIMESTAMP, min_fit_events=0
            ),
            prediction_monitors=PredictionMonitorsState(
                version_fit_duration, MIN_TIMESTAMP, dict(reference.prediction_null_models)
            ),
            volume_monitor=VolumeMonitorState.create(monitor_spec, reference.volume_model, fit_end_time=None),
            warmup_range=None,
            sample_store=SampleStoreState(reference.seed_sample),
        )


@dataclass
class FeaturePipelineOutput:
    changes: list[FindingChange] = field(default_factory=list)
    # The ends of metric periods, at which open incidents may be updated.
    period_end_times: list[int] = field(default_factory=list)
    metric_tables: list[pa.Table] = field(default_factory=list)
    duplicate_count: int = 0  # among the ids that are checked


class FeaturePipeline:
    """Runs the monitors and the recent-baseline detector, and updates ``state`` in place.

    ``file_names`` are those that the positions of a replay's events refer to.
    """

    def __init__(
        self, config: Config, state: FeaturePipelineState, mutes: MuteSchedule, file_names: Sequence[str] = ()
    ) -> None:
        self.spec = state.spec
        self._state = state
        monitor_spec = _build_monitor_spec(state.spec)
        budget = FalseAlarmBudget.from_config(config, FEATURE_BUDGET_FRACTION)
        self.feature_monitor = DriftMonitor(monitor_spec, config, mutes, budget, state.feature_monitor)
        self.prediction_monitors = PredictionMonitors(monitor_spec, config, mutes, state.prediction_monitors)
        self.volume_monitor = VolumeMonitor(config, mutes, state.spec.time_zone, state.volume_monitor)
        self._duplicate_counter = DuplicateCounter(state.seen_ids)
        self.sample_store = SampleStore(state.spec.sample_spec, state.sample_store)
        attributor_settings = AttributorSettings(
            is_multiclass=state.spec.label_spec.task.kind == "multiclass",
            configured_importance=config.fields.importance,
            input_names=InputNames(config.events_topic, file_names),
        )
        self._attributor = FindingAttributor(self.sample_store, attributor_settings, state.attributor)
        self._recent_detector = self._start_recent_detector(config, mutes)

    def save_state(self) -> FeaturePipelineState:
        """Write the detectors' state into the pipeline's state, and return it."""
        self.feature_monitor.save_state()
        self.prediction_monitors.save_state()
        return self._state

    @property
    def output_watermark(self) -> int:
        return self._state.output_watermark

    @property
    def warmup_range(self) -> tuple[int, int] | None:
        return self._state.warmup_range

    def process_panes(
        self,
        batch_summaries: Sequence[BatchSummary],
        dropped_counts: Sequence[DroppedCounts] = (),
        *,
        is_final: bool = False,
    ) -> FeaturePipelineOutput:
        """Process complete panes, later than all previous ones. No change is dated past the output watermark.

        ``is_final`` marks the end of a replay. Its last pane is cut off, so that pane's volume is not tested.
        """
        output = FeaturePipelineOutput()
        pane_duration = self.spec.pane_duration
        feature_sketch = PaneSketch.merge([summary.feature_sketch for summary in batch_summaries])
        panes = CompletePanes.from_summaries(feature_sketch.summaries)
        row_sample = self.spec.sample_spec.merge_samples(summary.row_sample for summary in batch_summaries)
        self.sample_store.add_rows(row_sample)
        id_counts = self._duplicate_counter.count_duplicates(
            [summary.pane_ids for summary in batch_summaries]
        )
        output.duplicate_count = int(id_counts[-1].sparse_values.sum()) if id_counts else 0
        dropped_summaries = [_summarize_dropped_counts(counts, pane_duration) for counts in dropped_counts]
        prediction_sketches = _merge_prediction_sketches(batch_summaries)
        for summary in batch_summaries:
            if summary.ignored_features and summary.feature_sketch:
                self.feature_monitor.ignore_features(
                    summary.ignored_features, summary.feature_sketch.last_pane_start
                )
        # A stalled source's dropped records may fall in panes without events. They count in the next step.
        sketch_with_counts = PaneSketch(
            [*feature_sketch.summaries, *id_counts, *dropped_summaries], feature_sketch.unseen_values
        )
        if sketch_with_counts:
            output.changes, output.metric_tables = self.feature_monitor.process_panes(sketch_with_counts)
        sketches = [sketch for sketch in (feature_sketch, *prediction_sketches.values()) if sketch]
        if not sketches:
            output.changes = self._attributor.attribute_changes(output.changes)
            return output

        previous_watermark = self._state.output_watermark
        watermark = max(sketch.last_pane_start for sketch in sketches) + pane_duration
        if self.warmup_range and previous_watermark < self.warmup_range[1] <= watermark:
            self.sample_store.set_seed(self.sample_store.create_seed(self.warmup_range[1]))
        prediction_changes, prediction_metrics = self.prediction_monitors.process_panes(prediction_sketches)
        volume_end_time = watermark - pane_duration if is_final else watermark
        volume_changes = self.volume_monitor.process_panes(
            panes.start_times, panes.event_counts, volume_end_time
        )
        output.changes += prediction_changes + volume_changes
        if self._recent_detector:
            ignored_until = self._state.feature_monitor.ignored_until
            output.changes += self._recent_detector.process_rows(
                row_sample, watermark, ignored_until, self.sample_store.seed
            )
        output.metric_tables += prediction_metrics + self.flush_metrics(watermark)
        period_indices = np.r_[previous_watermark - 1, panes.start_times] // self.spec.period_duration
        period_ends = np.unique(period_indices + 1) * self.spec.period_duration
        has_just_ended = (period_ends > previous_watermark) & (period_ends <= watermark)
        output.period_end_times = period_ends[has_just_ended].tolist()
        output.changes = self._attributor.attribute_changes(output.changes)
        self.sample_store.compact_blocks(watermark)
        self._state.output_watermark = watermark
        return output

    def accept_change(self, change: AcceptedChange) -> None:
        """End the findings that ``change`` covers, and make their current level the baseline."""
        now = self.output_watermark
        self.feature_monitor.accept_change(change, now)
        for monitor, version_change in self.prediction_monitors.select_changed_monitors(change):
            monitor.accept_change(version_change, now)
        if self._recent_detector:
            self._recent_detector.accept_change(change, now)
        if change.includes_volume and self.volume_monitor.detector:
            self.volume_monitor.detector.accept_level(now)

    def revert_change(self, change: AcceptedChange) -> None:
        """Reverse ``accept_change``, so that a change that persists is raised again."""
        monitors = [(self.feature_monitor, change), *self.prediction_monitors.select_changed_monitors(change)]
        for monitor, monitor_change in monitors:
            if monitor.detector:
                monitor.detector.revert_change(monitor_change)
        if self._recent_detector:
            self._recent_detector.revert_change(change)
        if change.includes_volume and self.volume_monitor.detector:
            self.volume_monitor.detector.revert_level()

    def release_recent_detector(self, kept_keys: Collection[str]) -> RecentDetectorState | None:
        """Accept the recent-baseline findings outside ``kept_keys``, and return that detector's state."""
        state = self._state.recent_detector
        if self._recent_detector and state:
            is_accepted_by_key = {
                each.finding.key: each.finding.key not in kept_keys for each in state.alarms
            }
            now = self.output_watermark
            self._recent_detector.accept_change(AcceptedChange((), now, False, is_accepted_by_key), now)
        return state

    def build_reference(self) -> Reference | None:
        """Return the feature and prediction baselines as a reference, or None during a warm-up."""
        if (null_model := self.feature_monitor.null_model) is None:
            return None
        monitors = self.prediction_monitors.monitors
        prediction_models = self._state.prediction_monitors.unassigned_null_models | {
            version: monitor.null_model for version, monitor in monitors.items() if monitor.null_model
        }
        return Reference(
            self.spec, null_model, prediction_models, None, LabelBaseline(), self.sample_store.seed
        )

    def flush_metrics(self, end_time: int = MAX_TIMESTAMP) -> list[pa.Table]:
        """Close the periods that have ended by ``end_time``, and return their metric tables."""
        monitors = [self.feature_monitor, *self.prediction_monitors.monitors.values()]
        return [table for monitor in monitors for table in monitor.flush_metrics(end_time)]

    def _start_recent_detector(self, config: Config, mutes: MuteSchedule) -> RecentDetector | None:
        """Return None without timestamps or scalar features, or if this pipeline only fits a reference."""
        state = self._state
        spec = state.spec
        warmup_end_time = state.warmup_range[1] if state.warmup_range else MIN_TIMESTAMP
        if (
            not (spec.label_spec.has_timestamps and spec.sample_spec.columns)
            or warmup_end_time == MAX_TIMESTAMP
        ):
            return None
        is_new = state.recent_detector is None
        state.recent_detector = state.recent_detector or RecentDetectorState.create(
            len(spec.sample_spec.columns)
        )
        detector = RecentDetector(
            spec.sample_spec, spec.time_zone, warmup_end_time, config, mutes, state.recent_detector
        )
        if is_new and len(self.sample_store.seed):
            detector.learn_seed(self.sample_store.seed)
        return detector


def _build_monitor_spec(spec: AggregationSpec) -> FeatureMonitorSpec:
    task = spec.label_spec.task
    return FeatureMonitorSpec(
        feature_layout=spec.feature_layout,
        prediction_layout=spec.prediction_layout,
        pane_duration=spec.pane_duration,
        period_duration=spec.period_duration,
        time_zone=spec.time_zone,
        has_timestamps=spec.label_spec.has_timestamps,
        has_class_probabilities=task.output_type == "probabilities" and task.kind == "multiclass",
    )


def _summarize_dropped_counts(dropped: DroppedCounts, pane_duration: int) -> PaneSummaries:
    pane_starts = dropped.event_times - dropped.event_times % pane_duration
    return PaneSummaries.from_slot(pane_starts, dropped.slot_index, dropped.counts)


def _merge_prediction_sketches(batch_summaries: Sequence[BatchSummary]) -> dict[str, PaneSketch]:
    """Return one merged sketch for each model version."""
    sketches_by_version: dict[str, list[PaneSketch]] = {}
    for summary in batch_summaries:
        for version, sketch in summary.prediction_sketches.items():
            sketches_by_version.setdefault(version, []).append(sketch)
    return {version: PaneSketch.merge(sketches) for version, sketches in sketches_by_version.items()}
