"""Tracking of open schema incidents, for the rebuild that a lasting and harmful one needs."""

from dataclasses import dataclass, field

from streamdrift.incidents.incident import Incident, IncidentSource
from streamdrift.labels.drift.model_versions import PerformanceMonitorsState
from streamdrift.retraining.requests import RetrainRequest
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import SchemaChangeTrackerV2


@stored_as(SchemaChangeTrackerV2)
@dataclass
class SchemaChangeTracker:
    # By the id of each open schema incident: how many labeled rows had been released at its onset.
    released_counts_at_onset: dict[str, int] = field(default_factory=dict)
    # The open schema incidents for which a rebuild has been requested.
    requested_incident_ids: list[str] = field(default_factory=list)

    def update_open_changes(
        self, incidents: list[Incident], monitors: PerformanceMonitorsState
    ) -> list[Incident]:
        """Track the open schema changes among ``incidents``, and return those that have had no request.

        One that affects only the predictions, or has been reclassified as drift, counts only while an alarm
        attributes its loss to it.
        """
        attributed_ids = {
            fault.incident.id
            for monitor in monitors.monitor_states
            if monitor.alarm
            for fault in monitor.alarm.attributed_faults.values()
            if fault.incident.kind == "schema"
        }
        changes = [
            i
            for i in incidents
            if i.resolved is None
            and (
                i.id in attributed_ids
                or (i.kind == "schema" and i.is_data_fault and not i.is_about_predictions_only)
            )
        ]
        counts = {}
        for change in changes:
            if change.id in self.released_counts_at_onset:
                counts[change.id] = self.released_counts_at_onset[change.id]
            else:
                counts[change.id] = monitors.released_count - monitors.count_labels_since(change.onset)
        self.released_counts_at_onset = counts
        self.requested_incident_ids = [i for i in self.requested_incident_ids if i in counts]
        return [change for change in changes if change.id not in self.requested_incident_ids]

    def build_rebuild_request(
        self, changes: list[Incident], reason: str, now: int, released_count: int, model_version: str | None
    ) -> RetrainRequest:
        """Return a request to train on the rows from the latest onset of ``changes`` until ``now``."""
        latest_change = max(changes, key=lambda change: change.onset)
        return RetrainRequest(
            "rebuild",
            f"{reason} ({latest_change.summary})",
            tuple(change.id for change in changes),
            train_from=latest_change.onset,
            train_to=now,
            labelled_rows=released_count - self.released_counts_at_onset[latest_change.id],
            model_version=model_version,
        )


def select_harmful_changes(changes: list[Incident], label_incidents: list[Incident]) -> list[Incident]:
    """Return the ``changes`` in the labels, and those that a critical label incident names as a cause."""
    cause_ids = {
        i for incident in label_incidents if incident.severity == "critical" for i in incident.related
    }
    return [c for c in changes if c.source is IncidentSource.LABEL_PIPELINE or c.id in cause_ids]
