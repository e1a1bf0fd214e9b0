"""Point-in-time queries on the feature pipeline's incidents, for the label pipeline, which runs behind it."""

from dataclasses import dataclass, field

from streamdrift.incidents.incident import Incident
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.incidents import IncidentHistoryV2
from streamdrift.times import WEEK

# A settled drift persists, so it can explain a loss for this much longer than a change that has ended.
_SETTLED_RETENTION = 4 * WEEK


@stored_as(IncidentHistoryV2)
@dataclass
class IncidentHistory:
    """A log of incident revisions. Times are event time, in microseconds since the epoch."""

    revisions: list[tuple[int, Incident]] = field(default_factory=list)  # with their times, ascending

    def add_revision(self, time: int, incident: Incident) -> None:
        self.revisions.append((time, incident))

    def get_incidents_at(self, time: int) -> list[Incident]:
        """Return each incident's latest revision up to ``time``, resolved ones included."""
        latest_by_id = {
            incident.id: incident for revised_at, incident in self.revisions if revised_at <= time
        }
        return list(latest_by_id.values())

    def prune_revisions(self, min_query_time: int, min_resolved_time: int) -> None:
        """Drop the revisions superseded by ``min_query_time``, and incidents resolved before the cutoff."""
        retained = [
            (min_query_time, incident)
            for incident in self.get_incidents_at(min_query_time)
            if incident.resolved is None
            or incident.resolved + incident.settled * _SETTLED_RETENTION >= min_resolved_time
        ]
        later = [(time, incident) for time, incident in self.revisions if time > min_query_time]
        self.revisions = retained + later
