"""Short labeled streams, and functions that run the label pipeline over them."""

from typing import Any

import numpy as np
import pyarrow as pa

from streamdrift.config import parse_config
from streamdrift.incidents.history import IncidentHistory
from streamdrift.incidents.incident import Incident, IncidentKind, Subject
from streamdrift.incidents.messages import RETRAIN_REQUESTED
from streamdrift.times import DAY, SECOND
from testkit.label_driver import LabelRunResult, prepare_label_input, run_label_pipeline
from testkit.label_streams import START_TIME, LabeledStream, generate_labeled_stream

REFERENCE_DAYS = 8
CHANGE_DAY = 10
CHANGE_TIME = START_TIME + CHANGE_DAY * DAY


def generate_short_stream(
    change: str | None = None, size: float = 1.0, seed: int = 1, **options: Any
) -> LabeledStream:
    """Generate 14 days of 1,500 events, with ``change`` on ``CHANGE_DAY``. ``options`` override these."""
    return generate_labeled_stream(
        seed, change, size, **{"days": 14, "change_day": CHANGE_DAY, "per_day": 1500} | options
    )


def run_with_reference(
    stream: LabeledStream, incidents: IncidentHistory | None = None, *, metrics: bool = False, **settings: Any
) -> LabelRunResult:
    """Use the first ``REFERENCE_DAYS`` as a labeled reference, and run the pipeline over the rest.

    ``incidents`` substitutes for the feature pipeline, and ``settings`` are sections of the config.
    """
    config = parse_config(
        settings | {"labels": {"revisions": False, "metrics": metrics} | settings.get("labels", {})}
    )
    start_row = int(np.searchsorted(stream.time, START_TIME + REFERENCE_DAYS * DAY))
    labels = stream.to_label_table()
    live_labels = labels.filter(labels["id"].to_numpy() >= start_row)
    reference = stream.to_event_table(include_labels=True)[:start_row]
    return run_label_pipeline(
        config,
        prepare_label_input(config, stream.to_event_table()[start_row:], live_labels, reference=reference),
        incidents,
    )


def make_table(seconds: Any, **columns: Any) -> pa.Table:
    """Return ``columns`` with a ``ts`` column that is ``seconds`` after ``START_TIME``."""
    times = START_TIME + (np.asarray(seconds) * SECOND).astype(np.int64)
    return pa.table({"ts": pa.array(times, pa.timestamp("us", "UTC")), **columns})


def run_as_warmup(events: pa.Table, label_table: pa.Table | None = None, **settings: Any) -> LabelRunResult:
    """Run the pipeline with a warm-up that covers all ``events``."""
    config = parse_config(settings | {"labels": {"revisions": False} | settings.get("labels", {})})
    return run_label_pipeline(
        config, prepare_label_input(config, events, label_table, warmup_end_time=START_TIME + 1000 * DAY)
    )


def make_incident_history(
    kind: IncidentKind,
    onset: int,
    resolved_at: int | None = None,
    accepted: bool = False,
    feature: str = "x0",
    opened_at: int | None = None,
) -> IncidentHistory:
    """Return a feature pipeline history with one incident, whose id is "cause"."""
    incidents = IncidentHistory()
    fields: dict[str, Any] = {
        "id": "cause",
        "kind": kind,
        "severity": "critical",
        "subjects": (Subject.PREDICTIONS if feature == "prediction" else Subject.INPUTS,),
        "onset": onset,
        "opened": opened_at or onset,
    }
    incidents.add_revision(opened_at or onset, Incident(**fields, summary="", features=(feature,)))
    if resolved_at:
        incidents.add_revision(
            resolved_at,
            Incident(**fields, summary="", features=(feature,), resolved=resolved_at, accepted=accepted),
        )
    return incidents


def get_incident_kinds(result: LabelRunResult) -> list[str]:
    return [incident["kind"] for incident in result.incidents]


def get_retrain_strategies(result: LabelRunResult) -> list[str]:
    return [request["strategy"] for request in result.retrain_requests]


def get_request_times(result: LabelRunResult) -> list[int]:
    return [message.time for message in result.messages if message.type == RETRAIN_REQUESTED]
