"""Monitors one summary layout: fits a null model to the first steps, then detects drift in the rest.

All times are in microseconds.
"""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pyarrow as pa

from streamdrift.arrays import FloatArray
from streamdrift.config import Config
from streamdrift.detection.budget import FalseAlarmBudget
from streamdrift.eventtime.periods import subtract_periods
from streamdrift.features.drift.context import DriftDetectorState
from streamdrift.features.drift.detector import DriftDetector
from streamdrift.features.metric_aggregator import (
    FeatureMetricBuilder,
    MetricAggregator,
    build_volume_metrics,
)
from streamdrift.features.spec import FeatureMonitorSpec
from streamdrift.features.version_check import VersionCheck, VersionCheckState
from streamdrift.incidents.finding import AcceptedChange, Finding, FindingChange
from streamdrift.incidents.muting import MuteSchedule
from streamdrift.reference.null_model import NullModel, fit_null_model
from streamdrift.reference.step_history import StepHistory
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.features import DriftMonitorStateV2
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.sketches.pane_sketch import PaneSketch
from streamdrift.sketches.steps import StepAssembler, StepBatch, fill_stuck_counts
from streamdrift.sketches.summaries import CompletePanes
from streamdrift.sketches.unseen_values import UnseenValueSketch
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP

# Bounds the summaries that the metric aggregator holds during a long batch.
_MAX_PERIODS_PER_CHUNK = 256


@stored_as(DriftMonitorStateV2)
@dataclass
class DriftMonitorState:
    step_assembler: StepAssembler
    metric_aggregator: MetricAggregator
    fit_end_time: int
    min_fit_events: int  # the fit continues past fit_end_time until it has this many
    null_model: NullModel | None = None
    fit_history: StepHistory = field(default_factory=StepHistory)
    detector: DriftDetectorState | None = None
    detection_start_time: int = MAX_TIMESTAMP
    unseen_values: UnseenValueSketch = field(default_factory=UnseenValueSketch)
    # By feature, the start time of the last pane in which it was ignored.
    ignored_until: dict[str, int] = field(default_factory=dict)
    version_check: VersionCheckState | None = None  # only while a new model version's baseline is fitted

    @staticmethod
    def create(
        spec: FeatureMonitorSpec,
        layout: SummaryLayout,
        null_model: NullModel | None,
        fit_end_time: int,
        min_fit_events: int,
    ) -> DriftMonitorState:
        """Return an initial state. With a ``null_model`` it detects at once and ignores the fit limits."""
        step_assembler = StepAssembler.create(spec.pane_duration, spec.time_zone, layout.slot_count)
        metric_aggregator = MetricAggregator(spec.period_duration)
        if null_model:
            return DriftMonitorState(
                step_assembler,
                metric_aggregator,
                fit_end_time=MIN_TIMESTAMP,
                min_fit_events=0,
                null_model=null_model,
                detection_start_time=MIN_TIMESTAMP,
            )
        return DriftMonitorState(step_assembler, metric_aggregator, fit_end_time, min_fit_events)


class DriftMonitor:
    """Monitors the predictions of model ``version``, or the features if ``version`` is None."""

    def __init__(
        self,
        spec: FeatureMonitorSpec,
        config: Config,
        mutes: MuteSchedule,
        budget: FalseAlarmBudget,
        state: DriftMonitorState,
        version: str | None = None,
    ) -> None:
        self._spec = spec
        self._config = config
        self._mutes = mutes
        self._budget = budget
        self._state = state
        self._version = version
        self._layout = spec.feature_layout if version is None else spec.prediction_layout
        self.detector: DriftDetector | None = None
        self._metric_builder: FeatureMetricBuilder | None = None
        if state.null_model:
            self._start_detection(state.null_model)

    def save_state(self) -> DriftMonitorState:
        """Write the detector's state into the monitor's state, and return it."""
        self._state.detector = self.detector.get_state() if self.detector else None
        return self._state

    @property
    def null_model(self) -> NullModel | None:
        return self._state.null_model

    @property
    def drift_scores(self) -> dict[str, float]:
        """By feature, the highest latest score among its series. A score of 1 is the alarm threshold."""
        scores: dict[str, float] = {}
        if (latest_scores := self._state.metric_aggregator.latest_scores) is not None:
            for series, score in zip(self._layout.series, latest_scores.tolist(), strict=True):
                scores[series.feature] = max(scores.get(series.feature, 0.0), round(score, 3))
        return scores

    def ignore_features(self, features: Iterable[str], last_pane_start: int) -> None:
        """Exclude ``features`` from detection through that pane. Call it before the pane is processed."""
        ignored_until = self._state.ignored_until
        for feature in features:
            ignored_until[feature] = max(ignored_until.get(feature, MIN_TIMESTAMP), last_pane_start)

    def accept_change(self, change: AcceptedChange, now: int) -> None:
        """End the findings that ``change`` covers, and make their level at ``now`` the baseline."""
        if self.detector:
            self.detector.accept_change(change, now)
        else:
            self._state.version_check = None  # the fit continues on the predictions as they are

    def clear_findings(self) -> list[Finding]:
        """End all findings, because their data has ended, and return them."""
        if self.detector:
            return self.detector.clear_alarms()
        return self._state.version_check.clear_findings() if self._state.version_check else []

    def get_first_series_baseline(self) -> FloatArray | None:
        """Return a summary [slot of the series] of the first series' sound values, if there is one yet."""
        if null_model := self.null_model:
            return self._layout.reshape_by_series(null_model.summary)[0]
        return self._state.version_check.baseline_summary if self._state.version_check else None

    def process_panes(self, sketch: PaneSketch) -> tuple[list[FindingChange], list[pa.Table]]:
        """Process complete panes, later than all previous ones. Return finding changes and metric tables."""
        state = self._state
        panes = CompletePanes.from_summaries(sketch.summaries)
        state.unseen_values = UnseenValueSketch.merge(
            [state.unseen_values.select_recent(), sketch.unseen_values]
        )
        changes: list[FindingChange] = []
        metric_tables = []
        period_starts = np.unique(panes.start_times - panes.start_times % self._spec.period_duration)
        chunk_starts = period_starts[::_MAX_PERIODS_PER_CHUNK].tolist()
        for start_time, end_time in pairwise([*chunk_starts, MAX_TIMESTAMP]):
            metric_tables += self.flush_metrics(start_time)
            chunk = panes.select_time_range(start_time, end_time)
            state.metric_aggregator.add_panes(chunk, self._layout.slot_count)
            for time_range in self._iter_included_ranges(start_time, end_time):
                changes += self._fit_or_detect(panes.select_time_range(*time_range))
        return changes, metric_tables

    def add_to_metrics(self, panes: CompletePanes) -> None:
        """Count late ``panes`` in their periods, which must still be open, without testing them."""
        self._state.metric_aggregator.add_panes(panes, self._layout.slot_count)

    def flush_metrics(self, end_time: int) -> list[pa.Table]:
        """Close the periods that have ended by ``end_time``, and return their metric tables."""
        periods = self._state.metric_aggregator.close_periods(end_time, len(self._layout.series))
        if periods is None:
            return []
        tables = [build_volume_metrics(periods, self._spec.period_duration)] if self._version is None else []
        is_monitored = periods.start_times + self._spec.period_duration >= self._state.detection_start_time
        if self._metric_builder and is_monitored.any():
            tables.append(self._metric_builder.build_table(periods[is_monitored]))
        return tables

    def fit_null_model(self) -> NullModel | None:
        """Fit the null model if the history has enough events. Return the current null model, if any."""
        state = self._state
        history = state.fit_history
        if history.event_count >= max(state.min_fit_events, 1):
            blocks = history.drain_blocks()
            state.null_model = fit_null_model(
                self._layout, blocks, history.steps_per_block, self._spec.has_timestamps
            )
            state.fit_history = StepHistory()
        return state.null_model

    def _iter_included_ranges(self, start_time: int, end_time: int) -> Iterator[tuple[int, int]]:
        """Yield the time ranges that are neither excluded during the fit nor muted after it."""
        fit_end_time = self._state.fit_end_time
        pane_duration = self._spec.pane_duration
        excluded_periods = self._config.reference.exclude
        yield from subtract_periods(start_time, min(end_time, fit_end_time), excluded_periods, pane_duration)
        yield from self._mutes.iter_unmuted_ranges(max(start_time, fit_end_time), end_time, pane_duration)

    def _fit_or_detect(self, panes: CompletePanes) -> Iterator[FindingChange]:
        state = self._state
        for steps in state.step_assembler.assemble_steps(panes):
            fill_stuck_counts(self._layout.reshape_by_series(steps.summaries))
            detection_steps = steps if self.detector else (yield from self._check_and_fit(steps))
            if self.detector and len(detection_steps):
                changes, timed_scores = self.detector.process_steps(
                    detection_steps, state.unseen_values, state.ignored_until
                )
                for test_time, scores in timed_scores:
                    state.metric_aggregator.record_scores(test_time, scores)
                yield from changes

    def _check_and_fit(self, steps: StepBatch) -> Generator[FindingChange, None, StepBatch]:
        """Yield a new version's faults, and fit on the other steps. Return the steps after the fit."""
        if not self._state.version_check:
            return self._consume_fit_steps(steps)
        check = VersionCheck(self._layout.series[0], self._spec.has_timestamps, self._state.version_check)
        summaries = self._layout.reshape_by_series(steps.summaries)[:, 0]
        is_suspicious = np.r_[check.find_suspicious_steps(summaries), True]
        start = 0
        while start < len(steps):
            if check.state.runs or is_suspicious[start]:
                stop = start + 1
                yield from check.process_step(
                    summaries[start], int(steps.start_times[start]), int(steps.end_times[start])
                )
            else:
                stop = start + int(np.argmax(is_suspicious[start:]))
                check.add_sound_steps(summaries[start:stop])
            if not check.state.has_finding:
                remaining_count = len(self._consume_fit_steps(steps[start:stop]))
                if self.detector:
                    self._state.version_check = None
                    return steps[stop - remaining_count :]
            start = stop
        return steps[:0]

    def _consume_fit_steps(self, steps: StepBatch) -> StepBatch:
        """Add the steps of the fit period to the history, and return the later ones."""
        state = self._state
        prior_event_counts = (
            state.fit_history.event_count + np.cumsum(steps.event_counts) - steps.event_counts
        )
        is_fit_step = (steps.end_times <= state.fit_end_time) | (prior_event_counts < state.min_fit_events)
        fit_step_count = int(is_fit_step.sum())
        state.fit_history.add(steps[:fit_step_count])
        if fit_step_count < len(steps) and (null_model := self.fit_null_model()):
            state.detection_start_time = int(steps.end_times[fit_step_count])
            self._start_detection(null_model)
        return steps[fit_step_count:]

    def _start_detection(self, null_model: NullModel) -> None:
        self.detector = DriftDetector(
            self._layout, null_model, self._budget, self._config.alerts.settle_after, self._state.detector
        )
        if self._layout.series:
            self._metric_builder = FeatureMetricBuilder(
                self._layout, null_model.summary, self._spec.period_duration, self._version or None
            )
