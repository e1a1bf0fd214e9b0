"""Decides when panes close, and whether each delayed event is in time for its pane or late.

Delayed events are processed in the order of their arrival watermarks, once the stream's watermark has passed
those. So the decisions depend on each partition's records alone, and not on their interleaving or batching.
Times and durations are integer microseconds.
"""

from dataclasses import dataclass, field

import numpy as np

from streamdrift.arrays import IntArray
from streamdrift.config import Config
from streamdrift.engine.batch_summary import BatchSummary
from streamdrift.engine.cold_start import COLD_START_TUNING, ColdStart
from streamdrift.engine.delayed_events import DelayedEventQueue, DelayedEvents
from streamdrift.engine.feature_pipeline import FeaturePipeline
from streamdrift.engine.pane_buffer import PaneBuffer
from streamdrift.engine.spec import AggregationSpec
from streamdrift.events.batch import EventBatch
from streamdrift.eventtime.lateness import LatenessEstimator, WaitPolicy, get_min_lateness, get_watermark_lag
from streamdrift.eventtime.watermark_tracker import StreamProgress
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import PaneSchedulerV2
from streamdrift.sketches.summaries import CompletePanes
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP

# Late events are collected for this many panes, and then processed together.
_LATE_INTERVAL_PANES = 16


@stored_as(PaneSchedulerV2)
@dataclass
class PaneScheduler:
    # Due at their arrival watermarks.
    delayed_events: DelayedEventQueue = field(default_factory=DelayedEventQueue)
    # Due at the close_time that they met. They are processed at the end of its interval.
    late_events: DelayedEventQueue = field(default_factory=DelayedEventQueue)
    # The summaries of the delayed events that were in time. The cold start tests only the other events.
    delayed_panes: PaneBuffer = field(default_factory=PaneBuffer)
    estimator: LatenessEstimator = field(default_factory=LatenessEstimator)
    cold_start: ColdStart = field(default_factory=ColdStart)
    watermark: int = MIN_TIMESTAMP  # the maximum so far of the stream's watermark
    close_time: int = MIN_TIMESTAMP  # the panes that end by this time may close
    wait: int = 0  # how far close_time was last held behind the watermark

    def update_cold_start(
        self, progress: StreamProgress, pane_buffer: PaneBuffer, pipeline: FeaturePipeline, config: Config
    ) -> None:
        """Test the panes that ``progress`` completes. Call this before advancing to any time up to it."""
        is_new = self.cold_start.start_time is None
        if config.time.lateness is not None or (is_new and pane_buffer.closed_until > MIN_TIMESTAMP):
            self.cold_start.end_hold()
        watermark = _get_effective_watermark(progress, pipeline.spec)
        self.cold_start.test_panes(pane_buffer.batch_summaries, watermark, pipeline)
        if progress.is_complete and self.cold_start.start_time is None:
            self.cold_start.end_hold()

    def advance_close_time(
        self, progress: StreamProgress, spec: AggregationSpec, config: Config
    ) -> EventBatch:
        """Advance ``close_time``, and return the delayed events that have arrived in time for their panes."""
        if self.cold_start.start_time is None:
            return EventBatch.concat([])
        watermark = _get_effective_watermark(progress, spec)
        margin = COLD_START_TUNING.start_margin_panes * spec.pane_duration
        self.close_time = max(self.close_time, self.cold_start.start_time - margin)
        self.watermark = max(self.watermark, watermark)

        policy = self._build_policy(spec, config)
        admitted_events = self._admit_delayed_events(progress, policy, config)
        wait = self.wait = self.estimator.get_wait(self.watermark, policy)
        if progress.is_complete or (progress.has_batch_ended and wait == policy.min_wait):
            wait = 0
        # While every source is idle, the wait elapses in wall-clock time.
        elapsed_wait = max((progress.idle_duration or 0) - get_watermark_lag(config), 0)
        self.close_time = max(self.close_time, watermark - max(wait - elapsed_wait, 0))
        return admitted_events

    def get_late_interval_end(self, spec: AggregationSpec) -> int:
        """Return the end of the first interval that has late events, or ``MAX_TIMESTAMP`` if none has."""
        if not self.late_events.batches:
            return MAX_TIMESTAMP
        interval = _LATE_INTERVAL_PANES * spec.pane_duration
        return (self.late_events.min_due_time // interval + 1) * interval

    def observe_summary(self, summary: BatchSummary, spec: AggregationSpec, config: Config) -> None:
        """Learn from the panes of ``summary`` that the watermark passed while their source was idle."""
        sketch = summary.feature_sketch
        end_time = self.watermark - spec.pane_duration
        if config.time.lateness is not None or not sketch or sketch.first_pane_start >= end_time:
            return
        panes = CompletePanes.from_summaries(sketch.summaries).select_time_range(MIN_TIMESTAMP, end_time)
        arrival_watermarks = np.full(len(panes), self.watermark)
        policy = self._build_policy(spec, config)
        self.estimator.add_delays(arrival_watermarks, panes.start_times, panes.event_counts, policy)

    def _build_policy(self, spec: AggregationSpec, config: Config) -> WaitPolicy:
        return WaitPolicy(
            pane_duration=spec.pane_duration,
            events_per_second=spec.label_spec.events_per_second,
            min_wait=get_min_lateness(config, spec.pane_duration) - get_watermark_lag(config),
            initial_wait=COLD_START_TUNING.wait,
            initial_end_time=self.cold_start.end_time,
        )

    def _admit_delayed_events(
        self, progress: StreamProgress, policy: WaitPolicy, config: Config
    ) -> EventBatch:
        """Return the due events whose panes were open when they arrived, and queue the others as late."""
        queue = self.delayed_events
        end_time = MAX_TIMESTAMP if progress.idle_duration is not None or queue.is_full else self.watermark
        if queue.min_due_time >= end_time:
            return EventBatch.concat([])
        events, arrival_watermarks = queue.pop_events_before(end_time)
        arrival_watermarks = np.minimum(arrival_watermarks, self.watermark)
        order = np.lexsort((events.time, arrival_watermarks))
        arrival_watermarks = arrival_watermarks[order]
        times = events.time[order]
        waits: IntArray | int = 0
        if config.time.lateness is None:
            waits = self.estimator.add_delays(
                arrival_watermarks, times, np.ones(len(times), np.int64), policy
            )
        close_times = np.maximum.accumulate(np.maximum(arrival_watermarks - waits, self.close_time))
        self.close_time = int(close_times[-1])
        is_late = times < close_times
        if is_late.any():
            late_events = events.take(order[is_late])
            self.late_events.add_batch(DelayedEvents.from_events(late_events, close_times[is_late]))
        return events.take(order[~is_late])


def _get_effective_watermark(progress: StreamProgress, spec: AggregationSpec) -> int:
    """Return the stream's watermark, or the end of the pane of a batch that has ended."""
    return progress.watermark + (-progress.watermark % spec.pane_duration if progress.has_batch_ended else 0)
