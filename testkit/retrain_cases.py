"""Changes to a labeled stream, each with the incident kind and the retrain strategy that it should cause."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streamdrift.api import replay_events
from streamdrift.times import DAY
from testkit.label_streams import (
    DATA_FAULTS,
    START_TIME,
    TRAFFIC_PATTERNS,
    LabeledStream,
    generate_labeled_stream,
)

REFERENCE_DAYS = 14
CHANGE_DAY = 15

_LABEL_INCIDENT_KINDS = ("concept", "label", "performance")


@dataclass(frozen=True)
class RetrainCase:
    """``change``, ``size`` and ``stream_options`` are arguments of ``generate_labeled_stream``."""

    change: str
    size: float
    # The kind of the label-based incident, or None if no such incident is required.
    expected_kind: str | None
    # None if no retrain signal may be sent.
    expected_strategy: str | None
    stream_options: dict[str, Any] = field(default_factory=dict)


RETRAIN_CASES = {
    "sudden concept drift": RetrainCase("concept", 0.7, "concept", "recent_only"),
    "gradual concept drift": RetrainCase(
        "concept", 1.0, "concept", "recency_weighted", {"ramp_days": 5, "days": 22}
    ),
    "concept drift in one segment": RetrainCase("segment", 1.2, "concept", "recent_only"),
    "prior rises": RetrainCase("prior", 1.0, "label", "recalibrate"),
    "prior falls": RetrainCase("prior", -1.2, "label", "recalibrate"),
    "harmless covariate drift": RetrainCase("covariate", 1.0, None, None),
    **{
        f"broken data: {fault}": RetrainCase(fault, 1.0, None, None, {"last_days": 2})
        for fault in DATA_FAULTS
    },
}


def generate_case_stream(case: RetrainCase, seed: int) -> LabeledStream:
    """Generate the stream of ``case``. Consecutive seeds cycle through the traffic patterns."""
    traffic_pattern = TRAFFIC_PATTERNS[seed % len(TRAFFIC_PATTERNS)]
    defaults: dict[str, Any] = {"days": 19, "change_day": CHANGE_DAY, "traffic": traffic_pattern}
    return generate_labeled_stream(seed, case.change, case.size, **defaults | case.stream_options)


def replay_labeled_stream(stream: LabeledStream) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Replay ``stream`` through the whole monitor, with its first ``REFERENCE_DAYS`` as the reference.

    Return the last revision of each label-based incident, and the data of each retrain signal.
    """
    start_row = int(np.searchsorted(stream.time, START_TIME + REFERENCE_DAYS * DAY))
    labels = stream.to_label_table()
    result = replay_events(
        stream.to_event_table()[start_row:],
        labels=labels.filter(labels["id"].to_numpy() >= start_row),
        reference=stream.to_event_table(include_labels=True)[:start_row],
        config={"fields": {"segments": ["region"]}, "labels": {"metrics": False}},
    )
    label_incidents = [incident for incident in result.incidents if incident["kind"] in _LABEL_INCIDENT_KINDS]
    return label_incidents, [message["data"] for message in result.retrain]
