"""Describes the incidents of a stream with no usable event, which the stall detector then publishes.

Times are microseconds since the epoch. ``idle_duration`` is wall-clock microseconds without a usable event.
"""

from collections.abc import Sequence
from dataclasses import replace

from streamdrift.incidents.finding import Finding, FindingChange
from streamdrift.incidents.finding_group import RETRAIN_ADVICE
from streamdrift.incidents.formatting import format_list
from streamdrift.incidents.incident import Evidence, Incident, IncidentSource
from streamdrift.incidents.manager import IncidentManager
from streamdrift.times import SECOND, format_display_time, format_duration


def create_no_traffic_incident(
    incidents: IncidentManager, last_event_time: int, idle_duration: int
) -> Incident:
    """Return the incident for a stream on which no record arrives."""
    duration_text = format_duration(idle_duration)
    onset_text = format_display_time(last_event_time)
    return Incident(
        id=incidents.derive_incident_id("silence", last_event_time),
        kind="volume",
        severity="critical",
        onset=last_event_time,
        opened=last_event_time + idle_duration,
        summary=f"traffic stopped: no usable event for {duration_text} since {onset_text}",
        evidence=(Evidence("silence", None, round(idle_duration / SECOND), 0),),
        retrain=RETRAIN_ADVICE["volume"],
        source=IncidentSource.STALL_DETECTOR,
    )


def create_unusable_records_incident(
    incidents: IncidentManager, last_event_time: int, idle_duration: int, record_count: int
) -> Incident:
    """Return the incident for a stream on which records arrive, but none advances the event time."""
    onset_text = format_display_time(last_event_time)
    return replace(
        create_no_traffic_incident(incidents, last_event_time, idle_duration),
        kind="data_quality",
        summary=f"all of {record_count:,} records were rejected or misdated since {onset_text}",
        retrain="No: fix the data.",
    )


def create_stalled_time_incident(
    incidents: IncidentManager, stall_time: int, max_event_time: int, sources: Sequence[str]
) -> Incident:
    """Return the incident for ``sources`` whose timestamps have stopped at ``stall_time``."""
    return Incident(
        id=incidents.derive_incident_id("frozen", stall_time),
        kind="data_quality",
        severity="critical",
        onset=stall_time,
        opened=max_event_time,
        summary=f"event time is stuck at {format_display_time(stall_time)} in {format_list(sources)}, "
        "so those events cannot be judged; check the producer's clock",
        retrain=RETRAIN_ADVICE["data_quality"],
        source=IncidentSource.STALL_DETECTOR,
    )


def escalate_volume_drop(volume_drop: Finding, last_event_time: int, idle_duration: int) -> FindingChange:
    """Return the change that turns an active finding of low traffic into a critical one of no traffic."""
    stop_text = format_display_time(last_event_time)
    later_change = f"traffic stopped (no usable event for {format_duration(idle_duration)}) from {stop_text}"
    escalated = replace(volume_drop, severity="critical", later_change=later_change)
    return FindingChange(last_event_time, escalated, "moved")
