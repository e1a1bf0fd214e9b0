"""The ``rebuild`` request for a harmful schema change that has lasted, or that a rebase accepts."""

from dataclasses import replace

from streamdrift.config.labels import RetrainSettings
from streamdrift.incidents.incident import IncidentSource
from streamdrift.incidents.manager import IncidentManager
from streamdrift.labels.drift.model_versions import PerformanceMonitors
from streamdrift.labels.drift.schema_changes import select_harmful_changes
from streamdrift.labels.state import LabelPipelineState
from streamdrift.retraining.requests import RetrainPublisher
from streamdrift.times import format_duration


def request_schema_rebuild(
    state: LabelPipelineState,
    monitors: PerformanceMonitors,
    publisher: RetrainPublisher,
    incidents: IncidentManager,
    settings: RetrainSettings,
    now: int,
    *,
    is_accepted: bool,
) -> None:
    """Publish the request if it is due at ``now``, in microseconds. ``is_accepted`` is True at a rebase."""
    tracker = state.schema_changes
    # A change that an operator has accepted persists, so it stays tracked until a rebase.
    feature_incidents = [
        replace(each, resolved=None)
        if each.accepted and each.id in tracker.released_counts_at_onset
        else each
        for each in incidents.get_feature_incidents_at(now - 1)
    ]
    label_incidents = incidents.list_open_incidents(IncidentSource.LABEL_PIPELINE)
    changes = tracker.update_open_changes(feature_incidents + label_incidents, state.monitors)
    if not state.monitors.monitor_states:
        return
    if not settings.without_labels:
        changes = select_harmful_changes(changes, label_incidents)
    if not is_accepted:
        # Labels may keep arriving after the last event, and do not show that a change has lasted.
        last_prediction_time = max(monitor.last_prediction_time for monitor in state.monitors.monitor_states)
        changes = [c for c in changes if last_prediction_time - c.onset >= settings.schema_after]
    if not changes or not (is_accepted or publisher.is_cooldown_over(now)):
        return
    if is_accepted:
        reason = "a rebase accepted a schema change"
    else:
        reason = f"a schema change has lasted {format_duration(settings.schema_after)}"
    request = tracker.build_rebuild_request(
        changes, reason, now, state.monitors.released_count, monitors.get_serving_version()
    )
    if request.labelled_rows >= (1 if is_accepted else settings.min_labels) or settings.without_labels:
        publisher.request_retrain(request, now)
        tracker.requested_incident_ids += request.incidents
