"""Reports a stream whose event time has stopped advancing. No pane closes then, so no other detector can.

There are three causes: the producer's clock has stopped, every record is unusable, or no record arrives.
"""

from dataclasses import dataclass

import numpy as np

from streamdrift.engine.feature_pipeline import FeaturePipeline
from streamdrift.engine.pane_buffer import PaneBuffer
from streamdrift.eventtime.watermark_tracker import WatermarkTracker
from streamdrift.incidents import no_data
from streamdrift.incidents.grouping import FindingGrouper
from streamdrift.incidents.incident import Incident
from streamdrift.incidents.manager import IncidentManager
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import StallDetectorV2
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP


@dataclass(frozen=True)
class _StallThresholds:
    # Consecutive unusable records, which show that the producer is still running.
    min_unusable_records: int = 100
    # The last pane may exceed the spec's max_equal_timestamps by this many times the largest recent bucket.
    last_pane_size_factor: int = 10


_THRESHOLDS = _StallThresholds()


@stored_as(StallDetectorV2)
@dataclass
class StallDetector:
    """Keeps at most one incident open, from the start of a stall until event time advances again."""

    onset_time: int | None = None  # of the stall that has been reported
    incident_id: str | None = None  # None if the stall revised the incident of a volume drop instead

    def check_sources(
        self,
        tracker: WatermarkTracker,
        pipeline: FeaturePipeline | None,
        grouper: FindingGrouper,
        pane_buffer: PaneBuffer,
        incidents: IncidentManager,
    ) -> None:
        """Open or resolve the incident of a stall. Call this before closing panes."""
        idle_duration = tracker.get_idle_duration()
        max_event_time = tracker.max_event_time
        if idle_duration is None and not tracker.get_stalled_sources():
            if incident := incidents.find_incident(self.incident_id):
                resolved_time = max(max_event_time, incident.opened)
                incidents.resolve_incident(incident, resolved_time, "events are arriving again")
            self.incident_id = None
            self.onset_time = None
            return

        if self.onset_time is None and (incident := _diagnose_stall(incidents, tracker, pipeline)):
            self.onset_time = incident.onset
            findings = grouper.active_findings
            volume_drop = next(
                (each for each in findings if each.kind == "volume" and not each.is_increase), None
            )
            if volume_drop and incident.kind == "volume":
                change = no_data.escalate_volume_drop(volume_drop, max_event_time, idle_duration or 0)
                grouper.apply_changes(change.time, [change])
            else:
                self.incident_id = incidents.open_incident(incident).id
        if self.onset_time is not None:
            # No pane closes during a stall, so its silence expires by the wall clock.
            stall_incidents = (
                each
                for each in incidents.list_open_incidents()
                if each.id == self.incident_id or (self.incident_id is None and each.kind == "volume")
            )
            incidents.update_silenced(stall_incidents, max_event_time + (idle_duration or 0))
            # When event time advances again, the same stall would be reported a second time: as a gap in
            # the volume, and as a spike of dropped records.
            if pipeline:
                pipeline.volume_monitor.suppress_interval(
                    self.onset_time, max_event_time + (idle_duration or 0)
                )
            if idle_duration:
                pane_buffer.suppressed_until = max_event_time + 1

    def check_last_pane(
        self,
        tracker: WatermarkTracker,
        pipeline: FeaturePipeline,
        pane_buffer: PaneBuffer,
        incidents: IncidentManager,
    ) -> None:
        """Open an incident if a steady input ends in an implausibly large pane.

        The last pane's volume is never tested, so a stall that lasts to the end would otherwise be missed.
        """
        detector = pipeline.volume_monitor.detector
        bucket_counts = detector.recent_event_counts if detector else np.zeros(0)
        # Most buckets of a stream of batches are empty.
        if self.onset_time is not None or not len(bucket_counts) or not np.median(bucket_counts):
            return
        spec = pipeline.spec
        max_event_time = tracker.max_event_time
        last_pane_start = max_event_time - max_event_time % spec.pane_duration
        event_count = sum(
            summary.feature_sketch.select_time_range(last_pane_start, MAX_TIMESTAMP).event_count
            for summary in pane_buffer.batch_summaries
        )
        if event_count <= spec.max_equal_timestamps + _THRESHOLDS.last_pane_size_factor * bucket_counts.max():
            return
        incident = no_data.create_stalled_time_incident(
            incidents, max_event_time, max_event_time, ["the input"]
        )
        self.onset_time = max_event_time
        self.incident_id = incidents.open_incident(incident).id


def _diagnose_stall(
    incidents: IncidentManager, tracker: WatermarkTracker, pipeline: FeaturePipeline | None
) -> Incident | None:
    """Return an unpublished incident for the stall's cause, or ``None`` if the idle time may be normal."""
    max_event_time = tracker.max_event_time
    if stall_times := tracker.get_stalled_sources():
        onset_time = min(stall_times.values())
        return no_data.create_stalled_time_incident(incidents, onset_time, max_event_time, list(stall_times))
    idle_duration = tracker.get_idle_duration()
    if not idle_duration or max_event_time == MIN_TIMESTAMP:
        return None
    unusable_count = tracker.consecutive_unusable_count
    if unusable_count >= _THRESHOLDS.min_unusable_records:
        return no_data.create_unusable_records_incident(
            incidents, max_event_time, idle_duration, unusable_count
        )
    # A batch that has just ended is processed first, since it may show that the volume model does not apply.
    if not pipeline or (
        tracker.get_event_progress(0).has_batch_ended and pipeline.output_watermark <= max_event_time
    ):
        return None
    if pipeline.volume_monitor.has_traffic_stopped(max_event_time, idle_duration):
        return no_data.create_no_traffic_incident(incidents, max_event_time, idle_duration)
    return None
