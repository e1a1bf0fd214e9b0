"""A monitor's status and its public JSON. Insufficient data is a separate phase, never shown as healthy."""

from dataclasses import dataclass, field
from typing import Any, Literal

from streamdrift.engine.latest_metrics import LatestMetric
from streamdrift.incidents.commands import Command, command_to_dict
from streamdrift.incidents.incident import Incident
from streamdrift.incidents.messages import incident_to_dict
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import AggregatorStatusV2
from streamdrift.times import format_optional_time

type MonitorPhase = Literal["warming_up", "insufficient_data", "watching"]

COUNTER_NAMES = ("events", "labels", "joined", "rejected", "late", "stray", "duplicates")


@stored_as(AggregatorStatusV2)
@dataclass(frozen=True)
class AggregatorStatus:
    """The aggregator at one moment. Times are microseconds since the epoch, or ``None`` while unknown."""

    phase: MonitorPhase = "warming_up"
    warmup_progress: float = 0.0  # from 0 to 1
    reference_id: str | None = None
    reference_start_time: int | None = None
    reference_end_time: int | None = None
    reference_event_count: int = 0
    warnings: tuple[str, ...] = ()
    monitored_features: tuple[str, ...] = ()
    unmonitored_features: dict[str, str] = field(default_factory=dict)  # the reason, by name
    feature_watermark: int | None = None  # the feature pipeline's output watermark
    label_watermark: int | None = None
    max_event_time: int | None = None
    slowest_partition: str | None = None  # the active event source with the lowest watermark
    idle_sources: tuple[str, ...] = ()
    counters: dict[str, int] = field(default_factory=dict)
    drift_scores: dict[str, float] = field(default_factory=dict)  # by feature; 1 is its threshold
    latest_metrics: tuple[LatestMetric, ...] = ()
    open_incidents: tuple[Incident, ...] = ()
    commands_in_force: tuple[Command, ...] = ()


def status_to_dict(status: AggregatorStatus) -> dict[str, Any]:
    """Return the public JSON of ``status``, with the counters at the top level and times in RFC 3339."""
    return {
        **dict.fromkeys(COUNTER_NAMES, 0),
        **{name: int(count) for name, count in status.counters.items()},
        "phase": status.phase,
        "warmup_progress": float(status.warmup_progress),
        "reference_id": status.reference_id,
        "reference_start": format_optional_time(status.reference_start_time),
        "reference_end": format_optional_time(status.reference_end_time),
        "reference_events": int(status.reference_event_count),
        "notes": list(status.warnings),
        "features": list(status.monitored_features),
        "unwatched": dict(status.unmonitored_features),
        "watermark": format_optional_time(status.feature_watermark),
        "label_watermark": format_optional_time(status.label_watermark),
        "newest": format_optional_time(status.max_event_time),
        "held_by": status.slowest_partition,
        "idle": list(status.idle_sources),
        "scores": dict(status.drift_scores),
        "open_incidents": [incident_to_dict(incident) for incident in status.open_incidents],
        "commands": [command_to_dict(command) for command in status.commands_in_force],
    }
