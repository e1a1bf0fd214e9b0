"""Monitors traffic volume: fits a volume model if the reference has none, then runs the detector.

All times and durations are in microseconds.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from streamdrift.arrays import BoolArray, IntArray
from streamdrift.config import Config
from streamdrift.detection.budget import VOLUME_BUDGET_FRACTION, FalseAlarmBudget
from streamdrift.eventtime.periods import is_outside_periods
from streamdrift.features.spec import FeatureMonitorSpec
from streamdrift.features.volume.detector import VolumeDetector, VolumeDetectorState
from streamdrift.features.volume.tuning import VOLUME_TUNING
from streamdrift.incidents.finding import FindingChange
from streamdrift.incidents.muting import MuteSchedule
from streamdrift.reference.volume_model import VolumeHistory, VolumeModel, fit_volume_model
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.features import ReportedOutageV2, VolumeMonitorStateV2


@stored_as(ReportedOutageV2)
@dataclass
class ReportedOutage:
    """A gap in the traffic that was reported while it lasted, and must not be reported again."""

    start: int
    end: int
    has_ended: bool = False  # a later event has arrived, so `end` is final


@stored_as(VolumeMonitorStateV2)
@dataclass
class VolumeMonitorState:
    fit_history: VolumeHistory
    volume_model: VolumeModel | None
    fit_end_time: int | None  # None: the default fit duration after the first event
    detector: VolumeDetectorState | None = None
    outages: list[ReportedOutage] = field(default_factory=list)

    @staticmethod
    def create(
        spec: FeatureMonitorSpec, volume_model: VolumeModel | None, fit_end_time: int | None
    ) -> VolumeMonitorState:
        panes_per_bucket = math.ceil(VOLUME_TUNING.min_bucket_duration / spec.pane_duration)
        history = VolumeHistory(panes_per_bucket * spec.pane_duration)
        return VolumeMonitorState(history, volume_model, fit_end_time)


class VolumeMonitor:
    """Fits the volume model, detects changes in volume, and updates ``state`` in place."""

    def __init__(
        self, config: Config, mutes: MuteSchedule, time_zone: str, state: VolumeMonitorState
    ) -> None:
        self._config = config
        self._mutes = mutes
        self._time_zone = time_zone
        self.state = state
        self.detector = self._build_detector(state.volume_model) if state.volume_model else None

    def process_panes(
        self, pane_starts: IntArray, event_counts: IntArray, end_time: int
    ) -> list[FindingChange]:
        """Process the complete panes up to ``end_time``, and return the finding changes."""
        state = self.state
        is_from_reference = state.fit_end_time is None
        if (
            self.detector
            and is_from_reference
            and self.detector.starts_above_model(pane_starts, event_counts)
        ):
            self._restart_fit(self.detector, pane_starts)
        if not self.detector:
            if not len(pane_starts):
                return []
            state.fit_end_time = (
                state.fit_end_time or int(pane_starts[0]) + VOLUME_TUNING.default_fit_duration
            )
            is_fit_pane = pane_starts < state.fit_end_time
            state.fit_history.add(pane_starts[is_fit_pane], event_counts[is_fit_pane])
            pane_starts = pane_starts[~is_fit_pane]
            event_counts = event_counts[~is_fit_pane]
            if not len(pane_starts):
                return []
            if not (volume_model := self.fit_model()):
                # The fit period had too little traffic, so start another.
                state.fit_history = VolumeHistory(state.fit_history.bucket_duration)
                state.fit_end_time = None
                return self.process_panes(pane_starts, event_counts, end_time)
            self.detector = self._build_detector(volume_model)
        for outage in state.outages:
            if not outage.has_ended and len(later_starts := pane_starts[pane_starts >= outage.end]):
                outage.end = int(later_starts[0]) + 1
                outage.has_ended = True
        changes = self.detector.process_panes(pane_starts, event_counts, end_time, self._get_suppressed_mask)
        state.outages = [
            outage
            for outage in state.outages
            if not outage.has_ended or outage.end + self.detector.bucket_duration > end_time
        ]
        return changes

    def suppress_interval(self, start_time: int, end_time: int) -> None:
        """Exclude the traffic from ``start_time`` to the first event after ``end_time`` from detection."""
        if self.detector:
            other_outages = [outage for outage in self.state.outages if outage.start != start_time]
            self.state.outages = [*other_outages, ReportedOutage(start_time, end_time)]

    def has_traffic_stopped(self, max_event_time: int, idle_duration: int) -> bool:
        """Return whether ``idle_duration`` without an event after ``max_event_time`` is an incident."""
        if not self.detector:
            return False
        is_muted = self._mutes.is_muted(max_event_time + idle_duration)
        return not is_muted and self.detector.is_outage(max_event_time, idle_duration)

    def fit_model(self) -> VolumeModel | None:
        """Fit the volume model if the history has enough buckets. Return the current model, if any."""
        history = self.state.fit_history
        bucket_starts, event_counts = history.get_dense_counts()
        is_included = is_outside_periods(
            bucket_starts, self._config.reference.exclude, history.bucket_duration
        )
        if is_included.sum() >= VOLUME_TUNING.min_fit_buckets and event_counts[is_included].any():
            self.state.volume_model = fit_volume_model(
                history.bucket_duration,
                bucket_starts[is_included],
                event_counts[is_included],
                self._time_zone,
            )
            self.state.fit_history = VolumeHistory(history.bucket_duration)
        return self.state.volume_model

    def _restart_fit(self, detector: VolumeDetector, pane_starts: IntArray) -> None:
        """Discard the reference's model, and fit one to as long a period of the stream."""
        state = self.state
        assert state.volume_model is not None
        counts_by_start = detector.state.pending_counts
        bucket_duration = detector.bucket_duration
        first_time = min([*counts_by_start, int(pane_starts[0])])
        reference_duration = (state.volume_model.bucket_count + 2) * bucket_duration
        fit_duration = min(reference_duration, VOLUME_TUNING.default_fit_duration)
        state.fit_end_time = first_time - first_time % bucket_duration + fit_duration
        state.fit_history = VolumeHistory(bucket_duration)
        state.fit_history.add(*np.array(list(counts_by_start.items()), np.int64).reshape(-1, 2).T)
        state.volume_model = None
        state.detector = None
        self.detector = None

    def _get_suppressed_mask(self, bucket_starts: IntArray, bucket_duration: int) -> BoolArray:
        is_muted = self._mutes.find_muted(bucket_starts, bucket_duration)
        return is_muted | ~is_outside_periods(bucket_starts, self.state.outages, bucket_duration)

    def _build_detector(self, volume_model: VolumeModel) -> VolumeDetector:
        self.state.detector = self.state.detector or VolumeDetectorState()
        budget = FalseAlarmBudget.from_config(self._config, VOLUME_BUDGET_FRACTION)
        return VolumeDetector(
            volume_model, budget, self._time_zone, self._config.alerts.settle_after, self.state.detector
        )
