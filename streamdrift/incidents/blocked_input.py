"""The incidents of an input that cannot be read, such as a partition behind an open transaction.

No event time passes while an input is blocked, so the times of these incidents are wall-clock microseconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from streamdrift.incidents.incident import Incident, IncidentSource
from streamdrift.incidents.manager import IncidentManager


@dataclass(frozen=True)
class BlockedInput:
    """One reason that an input cannot be read to its end."""

    key: str  # the same for as long as this blockage lasts, in every instance, and different for the next
    description: str
    start_time: int  # when this instance first observed it
    is_overdue: bool  # it has lasted long enough to be reported


def update_incidents(incidents: IncidentManager, blocked_inputs: Sequence[BlockedInput], now: int) -> None:
    """Open an incident for each overdue blockage, and resolve those whose blockage has ended.

    One that is not overdue keeps its incident open, because a new leader times it from zero.
    """
    blocked_by_id = {incidents.derive_incident_id("blocked", each.key): each for each in blocked_inputs}
    incidents.update_silenced(incidents.list_open_incidents(IncidentSource.BLOCKED_INPUT), now)
    open_incidents = {each.id: each for each in incidents.list_open_incidents(IncidentSource.BLOCKED_INPUT)}
    for incident in open_incidents.values():
        if incident.id not in blocked_by_id:
            incidents.resolve_incident(incident, max(now, incident.opened), "the input can be read again")
    for incident_id, blocked_input in blocked_by_id.items():
        if blocked_input.is_overdue and incident_id not in open_incidents:
            incident = Incident(
                id=incident_id,
                kind="data_quality",
                severity="critical",
                onset=blocked_input.start_time,
                opened=now,
                summary=f"detection is blocked: {blocked_input.description}",
                retrain="No: fix the input.",
                source=IncidentSource.BLOCKED_INPUT,
            )
            incidents.open_incident(incident)
