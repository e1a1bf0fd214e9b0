"""Decides how long a new live monitor holds its panes for a source that it has not yet seen.

Before its first upload, a region that uploads hourly looks like a category that has vanished. So panes wait
until the punctual events show that no source is missing. Times and durations are integer microseconds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from streamdrift.arrays import FloatArray, IntArray
from streamdrift.engine.batch_summary import BatchSummary
from streamdrift.engine.feature_pipeline import FeaturePipeline
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import ColdStartV2
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.sketches.slots import BIN_COUNT, EVENT_COUNT_SLOT
from streamdrift.sketches.summaries import CompletePanes
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP, MINUTE


@dataclass(frozen=True)
class ColdStartTuning:
    # Panes wait this long, which covers hourly uploads, until two whole uploads must have been seen.
    wait: int = 75 * MINUTE
    max_duration: int = 150 * MINUTE
    # The stream starts with the pane of this event, since the first few may be delayed ones.
    start_event_count: int = 30
    # Delayed events from over this many panes before the start are late: their panes would be incomplete.
    start_margin_panes: int = 4
    # A sequential probability ratio test rules out that a share of the volume is missing. That is the share
    # of a category that has not yet occurred, within these bounds.
    min_missing_share: float = 0.05
    max_missing_share: float = 0.2
    min_log_likelihood_ratio: float = 3.0
    # A volume below this share of the expected one, by this many standard errors, is a drop in traffic.
    min_volume_share: float = 0.4
    volume_standard_errors: float = 3.0
    # A missing source is harmless if this many events are within this chi-square distance of the reference.
    min_comparison_events: int = 1000
    max_distance: float = 0.07
    min_bin_share: float = 0.01  # the floor of the distance's denominators


COLD_START_TUNING = ColdStartTuning()


@stored_as(ColdStartV2)
@dataclass
class ColdStart:
    """A sequential test on the punctual events of each complete pane."""

    start_time: int | None = None  # None until the stream has start_event_count events
    end_time: int = MAX_TIMESTAMP  # the watermark at which the hold ends
    tested_until: int = MIN_TIMESTAMP
    expected_count: float = 0.0
    summary: IntArray = field(default_factory=lambda: np.zeros(0, np.int64))  # [slot] since start_time

    def end_hold(self) -> None:
        """End the hold for an input that has no delayed events, or for a monitor that is not new."""
        self.start_time = MIN_TIMESTAMP if self.start_time is None else self.start_time
        self.end_time = MIN_TIMESTAMP

    def test_panes(
        self, summaries: Sequence[BatchSummary], watermark: int, pipeline: FeaturePipeline
    ) -> None:
        """Test the new panes of the buffered ``summaries`` that end by ``watermark``."""
        pane_duration = pipeline.spec.pane_duration
        complete_until = min(watermark - watermark % pane_duration, self.end_time)
        if complete_until <= self.tested_until:
            return
        sketches = [summary.feature_sketch for summary in summaries if summary.spec_id == pipeline.spec.id]
        parts = [part for sketch in sketches for part in sketch.summaries]
        panes = CompletePanes.from_summaries(parts).select_time_range(self.tested_until, complete_until)
        if self.start_time is None:
            has_started = np.cumsum(panes.event_counts) >= COLD_START_TUNING.start_event_count
            if not has_started.any():
                return
            self.start_time = self.tested_until = int(panes.start_times[has_started.argmax()])
            self.summary = np.zeros(pipeline.spec.feature_layout.slot_count, np.int64)
            self.end_time = self.start_time + COLD_START_TUNING.max_duration
        if len(self.summary) != pipeline.spec.feature_layout.slot_count:
            # A rebase has replaced the reference.
            self.end_hold()
            return
        if pipeline.warmup_range:
            # There is no reference to compare with, and no detection to delay before the warm-up ends.
            self.end_time = self.tested_until = min(self.end_time, pipeline.warmup_range[1])
            return
        for pane_start in panes.start_times[panes.start_times >= self.tested_until].tolist():
            if pane_start >= self.end_time:
                self.tested_until = MAX_TIMESTAMP
                return
            pane = panes.select_time_range(pane_start, pane_start + 1)
            self.summary = self.summary.copy()
            pane.accumulate_into(self.summary[None], np.zeros(1, np.int64))
            if not self._may_lack_source(pane_start, pipeline):
                self.end_time = min(self.end_time, pane_start + pane_duration)
            self.tested_until = pane_start + pane_duration

    def _may_lack_source(self, pane_start: int, pipeline: FeaturePipeline) -> bool:
        """Add the expected count up to the end of the pane, and test all events since the start."""
        tuning = COLD_START_TUNING
        spec = pipeline.spec
        volume_model = pipeline.volume_monitor.state.volume_model
        null_model = pipeline.feature_monitor.null_model
        if volume_model is None or null_model is None:
            return False
        bucket_count = (pane_start + spec.pane_duration - self.tested_until) / volume_model.bucket_duration
        bucket_size = volume_model.predict_counts(np.array([pane_start]), spec.time_zone)[0]
        self.expected_count += float(bucket_size) * bucket_count
        count = int(self.summary[EVENT_COUNT_SLOT])
        upper_count = count + tuning.volume_standard_errors * math.sqrt(count)
        if upper_count < tuning.min_volume_share * self.expected_count:
            return False

        shares = get_bin_shares(spec.feature_layout, self.summary)
        reference_shares = get_bin_shares(spec.feature_layout, null_model.summary)
        distance = compute_share_distances(shares, reference_shares).max(initial=0)
        if count >= tuning.min_comparison_events and distance <= tuning.max_distance:
            return False
        is_categorical = np.array([not series.is_numeric for series in spec.feature_layout.series], bool)
        is_missing = is_categorical[:, None] & (shares == 0) & (reference_shares >= tuning.min_missing_share)
        missing_share = float(reference_shares[is_missing].min(initial=tuning.max_missing_share))
        log_likelihood_ratio = -count * math.log1p(-missing_share) - missing_share * self.expected_count
        return log_likelihood_ratio < tuning.min_log_likelihood_ratio


def get_bin_shares(layout: SummaryLayout, summary: IntArray | FloatArray) -> FloatArray:
    """Return [series, bin] the share of each series' values in each bin."""
    counts = layout.reshape_by_series(summary)[:, :BIN_COUNT]
    shares: FloatArray = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return shares


def compute_share_distances(shares: FloatArray, reference_shares: FloatArray) -> FloatArray:
    """Return [series] Pearson's chi-square distance between two results of ``get_bin_shares``."""
    denominators = np.maximum(reference_shares, COLD_START_TUNING.min_bin_share)
    distances: FloatArray = ((shares - reference_shares) ** 2 / denominators).sum(axis=1)
    return distances
