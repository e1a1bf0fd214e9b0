"""Uses the events that arrived after their panes had closed: counts them in the metrics, and tests them.

They are compared with the reference on their own, under the calendar terms of their own times. Findings are
dated when the events were processed. Times and durations are integer microseconds.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamdrift.arrays import IntArray
from streamdrift.config import Config
from streamdrift.detection.budget import LATE_EVENT_BUDGET_FRACTION, FalseAlarmBudget
from streamdrift.engine.batch_summary import BatchSummary
from streamdrift.engine.cold_start import compute_share_distances, get_bin_shares
from streamdrift.engine.feature_pipeline import FeaturePipeline, FeaturePipelineOutput
from streamdrift.features.drift.context import DriftDetectorState
from streamdrift.features.drift.detector import DriftDetector
from streamdrift.features.metric_aggregator import (
    FeatureMetricBuilder,
    MetricAggregator,
    build_volume_metrics,
)
from streamdrift.incidents.finding import Finding, FindingChange
from streamdrift.incidents.muting import MuteSchedule
from streamdrift.reference.null_model import NullModel
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import LateEventStateV2, LateEventTestV2
from streamdrift.sketches.pane_sketch import PaneSketch
from streamdrift.sketches.slots import EVENT_COUNT_SLOT, UNSEEN_CATEGORY_BIN
from streamdrift.sketches.steps import StepAssembler, fill_stuck_counts
from streamdrift.sketches.summaries import CompletePanes
from streamdrift.sketches.unseen_values import UnseenValueSketch
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP, MINUTE

_KEY_PREFIX = "late/"  # of finding keys, which are hashed into incident ids


@dataclass(frozen=True)
class _LateEventTuning:
    # The test ends, and its findings clear, after both of these pass without a step's worth of late events.
    min_expiry_duration: int = 150 * MINUTE
    min_expiry_panes: int = 64
    # Late events are a slice of the traffic if a categorical feature is this far from the reference, in
    # chi-square distance. A slice may differ in any distribution, so only its data faults are reported.
    slice_distance: float = 0.2
    # How many periods' event counts are kept, so that late events can revise them.
    max_retained_periods: int = 16_384


_TUNING = _LateEventTuning()


@stored_as(LateEventTestV2)
@dataclass
class LateEventTest:
    """The state of the detection on one sequence of late events."""

    step_assembler: StepAssembler
    summary: IntArray  # [slot] of all its events
    expiry_time: int
    detector: DriftDetectorState | None = None
    findings: dict[str, Finding] = field(default_factory=dict)  # the reported ones that are active, by key


@stored_as(LateEventStateV2)
@dataclass
class LateEventState:
    test: LateEventTest | None = None
    pending_summaries: list[BatchSummary] = field(default_factory=list)  # added, and not yet processed
    # The start and the event count of each published period, in ascending order.
    period_starts: IntArray = field(default_factory=lambda: np.zeros(0, np.int64))
    period_event_counts: IntArray = field(default_factory=lambda: np.zeros(0, np.int64))


class LateEventMonitor:
    """Processes late events under the reference of ``pipeline``, and updates ``state`` in place."""

    def __init__(
        self, config: Config, mutes: MuteSchedule, pipeline: FeaturePipeline, state: LateEventState
    ) -> None:
        self._budget = FalseAlarmBudget.from_config(config, LATE_EVENT_BUDGET_FRACTION)
        self._settle_after = config.alerts.settle_after
        self._mutes = mutes
        self._pipeline = pipeline
        self._layout = pipeline.spec.feature_layout
        self._state = state
        self._detector: DriftDetector | None = None

    @property
    def expiry_time(self) -> int:
        """The time at which ``process_summaries`` must be called, even without late events."""
        return self._state.test.expiry_time if self._state.test else MAX_TIMESTAMP

    @property
    def has_pending_summaries(self) -> bool:
        return bool(self._state.pending_summaries)

    def add_summary(self, summary: BatchSummary) -> None:
        """Queue the summary of late events. One on the bins of an earlier reference cannot be used."""
        if summary.spec_id == self._pipeline.spec.id:
            self._state.pending_summaries.append(summary)

    def save_state(self) -> LateEventState:
        if self._state.test and self._detector:
            self._state.test.detector = self._detector.get_state()
        return self._state

    def record_published_periods(self, metric_tables: Iterable[pa.Table]) -> None:
        """Store the values of the ``events`` rows in ``metric_tables``."""
        state = self._state
        for table in metric_tables:
            rows = table.select(["start", "events"]).filter(pc.equal(table["metric"], "events"))
            if len(rows):
                starts = np.r_[rows["start"].cast(pa.int64()).to_numpy(), state.period_starts]
                counts = np.r_[rows["events"].to_numpy(), state.period_event_counts]
                retained = np.unique(starts, return_index=True)[1][-_TUNING.max_retained_periods :]
                state.period_starts = starts[retained]
                state.period_event_counts = counts[retained]

    def process_summaries(self, time: int) -> FeaturePipelineOutput:
        """Process the queued summaries, when the panes before ``time`` have just closed."""
        output = FeaturePipelineOutput()
        sketch = PaneSketch.merge([summary.feature_sketch for summary in self._state.pending_summaries])
        self._state.pending_summaries = []
        null_model = self._pipeline.feature_monitor.null_model
        if sketch:
            panes = CompletePanes.from_summaries(sketch.summaries)
            output.metric_tables = self._update_metrics(panes, null_model)
            if null_model and not self._mutes.is_muted(time):
                output.changes += self._detect_changes(panes, sketch.unseen_values, null_model, time)
        if (test := self._state.test) and test.expiry_time <= time:
            output.changes += [FindingChange(time + 1, each, "cleared") for each in test.findings.values()]
            self._state.test = None
            self._detector = None
        return output

    def _update_metrics(self, panes: CompletePanes, null_model: NullModel | None) -> list[pa.Table]:
        """Add ``panes`` to the open periods, and return the revised rows of the published ones."""
        state = self._state
        period_duration = self._pipeline.spec.period_duration
        open_start_time = self._pipeline.output_watermark // period_duration * period_duration
        self._pipeline.feature_monitor.add_to_metrics(panes.select_time_range(open_start_time, MAX_TIMESTAMP))
        aggregator = MetricAggregator(period_duration)
        aggregator.add_panes(panes.select_time_range(MIN_TIMESTAMP, open_start_time), self._layout.slot_count)
        periods = aggregator.close_periods(MAX_TIMESTAMP, len(self._layout.series))
        if periods is None:
            return []
        is_published = np.isin(periods.start_times, state.period_starts)
        # A period before the retained ones may have been published too, with a count that is now unknown.
        is_truncated = len(state.period_starts) == _TUNING.max_retained_periods
        is_known = periods.start_times >= (state.period_starts[0] if is_truncated else MIN_TIMESTAMP)
        tables = []
        if null_model and self._layout.series and (is_new := is_known & ~is_published).any():
            builder = FeatureMetricBuilder(self._layout, null_model.summary, period_duration, None)
            tables.append(builder.build_table(periods[is_new]))
        indices = np.searchsorted(state.period_starts, periods.start_times[is_published])
        periods.sums[is_published, EVENT_COUNT_SLOT] += state.period_event_counts[indices]
        return [build_volume_metrics(periods[is_known], period_duration), *tables]

    def _detect_changes(
        self, panes: CompletePanes, unseen_values: UnseenValueSketch, null_model: NullModel, time: int
    ) -> Iterator[FindingChange]:
        spec = self._pipeline.spec
        expiry_time = time + max(_TUNING.min_expiry_duration, _TUNING.min_expiry_panes * spec.pane_duration)
        if self._state.test is None:
            assembler = StepAssembler.create(spec.pane_duration, spec.time_zone, self._layout.slot_count)
            self._state.test = LateEventTest(
                assembler, np.zeros(self._layout.slot_count, np.int64), expiry_time
            )
        test = self._state.test
        self._detector = self._detector or DriftDetector(
            self._layout, null_model, self._budget, self._settle_after, test.detector
        )
        self._detector.copy_settled_levels(self._pipeline.feature_monitor.detector)
        test.summary = test.summary.copy()
        panes.accumulate_into(test.summary[None], np.zeros(len(panes), np.int64))
        slice_features = self._find_slice_features(test.summary, null_model)
        # The detector needs ascending times, so every step gets those of the pane that has just closed.
        start_time = time - spec.pane_duration
        unseen_values = replace(unseen_values, pane_starts=np.full(len(unseen_values), start_time))
        time_ranges = self._mutes.iter_unmuted_ranges(int(panes.start_times[0]), time, spec.pane_duration)
        for time_range in time_ranges:
            for steps in test.step_assembler.assemble_steps(panes.select_time_range(*time_range)):
                test.expiry_time = expiry_time
                fill_stuck_counts(self._layout.reshape_by_series(steps.summaries))
                steps.start_times[:] = start_time
                steps.end_times[:] = time
                changes, _ = self._detector.process_steps(steps, unseen_values, {})
                yield from _select_changes(test, changes, slice_features, time)

    def _find_slice_features(self, summary: IntArray, null_model: NullModel) -> set[str]:
        """Return the categorical features whose known values have other shares than in the reference."""
        known_summary = summary.copy()
        self._layout.reshape_by_series(known_summary)[:, UNSEEN_CATEGORY_BIN] = 0
        shares = get_bin_shares(self._layout, known_summary)
        distances = compute_share_distances(shares, get_bin_shares(self._layout, null_model.summary))
        is_distant = (distances > _TUNING.slice_distance) & shares.any(axis=1)
        return {
            series.feature
            for series, is_slice in zip(self._layout.series, is_distant.tolist(), strict=True)
            if is_slice and not series.is_numeric
        }


def _select_changes(
    test: LateEventTest, changes: Iterable[FindingChange], slice_features: set[str], time: int
) -> Iterator[FindingChange]:
    """Yield the ``changes`` that selection cannot explain, marked as late, and update ``test.findings``."""
    for change in changes:
        original = change.finding
        description = f"{original.description}, in events that arrived late"
        finding = replace(original, key=_KEY_PREFIX + original.key, description=description)
        is_fault = finding.kind == "data_quality" and slice_features.isdisjoint(finding.features)
        if change.transition in ("cleared", "settled"):
            if not test.findings.pop(finding.key, None):
                continue
        elif finding.key in test.findings or is_fault or not slice_features:
            test.findings[finding.key] = finding
        else:
            continue
        # The label pipeline may already have read the incidents as of ``time``.
        yield FindingChange(time + 1, finding, change.transition)
