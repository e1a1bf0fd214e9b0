"""Builders for the statuses and messages of a monitor called ``loans``."""

from dataclasses import replace

from streamdrift.engine.status import AggregatorStatus
from streamdrift.incidents.incident import Incident
from streamdrift.incidents.messages import RETRAIN_REQUESTED, create_incident_message, create_message
from streamdrift.incidents.metrics import METRICS_SCHEMA
from streamdrift.times import HOUR, format_time, parse_time

BASE_TIME = parse_time("2025-04-02T12:00")
EMPTY_METRICS = METRICS_SCHEMA.empty_table()
MARKUP_INJECTION_TEXT = '<!channel> <script>alert(1)</script> *a"b\n\\'


def make_status(*open_incidents, **overrides):
    status = AggregatorStatus(
        phase="watching",
        feature_watermark=BASE_TIME,
        max_event_time=BASE_TIME,
        monitored_features=("income",),
        open_incidents=open_incidents,
    )
    return replace(status, **overrides)


def make_incident(incident_id="i1", **overrides):
    summary = f"{incident_id}: income rose"
    incident = Incident(incident_id, "covariate", "warning", BASE_TIME - HOUR, BASE_TIME, summary)
    return replace(incident, **overrides)


def make_incident_message(incident_id="i1", **overrides):
    incident = make_incident(incident_id, **overrides)
    return create_incident_message("loans", incident, BASE_TIME + incident.revision * HOUR)


def make_resolved_message(incident_id="i1"):
    return make_incident_message(
        incident_id, revision=5, resolved=BASE_TIME + 5 * HOUR, resolution="income is back"
    )


def make_retrain_message(incident_id="i1", time=BASE_TIME):
    data = {
        "strategy": "recent_only",
        "reason": "the loss rose",
        "incidents": [incident_id],
        "train_from": format_time(BASE_TIME - HOUR),
        "train_to": format_time(BASE_TIME),
        "labelled_rows": 1200,
    }
    return create_message("loans", RETRAIN_REQUESTED, time, incident_id, data)
