"""Detection trials: inject one change into a generated stream, and score the incidents that follow.

Each stream has ``REFERENCE_DAYS`` of reference data. The change starts at a random time on the second day
after them. Times are integer microseconds, and delays are numbers of events.
"""

import copy
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from streamdrift.config import parse_config
from streamdrift.engine.fitting import fit_reference
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.engine.reference import Reference
from streamdrift.incidents.messages import Message
from streamdrift.times import DAY
from testkit.engine_driver import decode_table, filter_opened_messages, run_engine
from testkit.feature_streams import START_TIME, FeatureChange, FeatureStream, generate_feature_stream

REFERENCE_DAYS = 28
MONITORING_START_TIME = START_TIME + REFERENCE_DAYS * DAY
# A detection later than this counts as a miss.
MAX_DELAY_DAYS = 10

_CONFIG = parse_config({"fields": {"segments": ["region"]}, "labels": {"separate": False}})


@dataclass(frozen=True)
class DetectionTrial:
    """The result of one trial. A delay of ``None`` is a miss."""

    # To the first message that names a changed column.
    delay_events: int | None
    # To the first incident after the onset, which may be a false alarm.
    first_incident_delay_events: int | None
    # Whether that incident's kind, top feature and segment were as expected in its first and last revision.
    is_initial_diagnosis_correct: bool
    is_final_diagnosis_correct: bool
    incident_count: int


def fit_stream_reference(stream: FeatureStream, reference_row_count: int | None = None) -> Reference:
    """Fit a reference on the reference period, or on its last ``reference_row_count`` rows."""
    end_row = int(np.searchsorted(stream.times, MONITORING_START_TIME))
    row_count = reference_row_count or end_row
    events = decode_table(stream.to_table().slice(end_row - row_count, row_count), _CONFIG)
    return fit_reference(lambda: [events], _CONFIG)


def monitor_stream(stream: FeatureStream, reference: Reference) -> list[Message]:
    """Run the engine on the rows after the reference period, and return its messages."""
    start_row = np.searchsorted(stream.times, MONITORING_START_TIME)
    events = decode_table(stream.to_table().slice(start_row), _CONFIG)
    return run_engine(LocalRunner(_CONFIG, reference=reference), events)


def generate_changed_stream(change: FeatureChange, seed: int) -> tuple[FeatureStream, int]:
    """Return a stream with ``change`` injected, and the onset time."""
    stream = copy.deepcopy(_generate_stationary_stream(change.traffic_pattern, seed))
    onset = MONITORING_START_TIME + DAY + int(stream.rng.integers(DAY))
    return change.inject_into(stream, onset), onset


def find_changed_columns(change: FeatureChange, seed: int) -> set[str]:
    """Return the names of the columns in which ``change`` alters any value."""
    original = copy.deepcopy(_generate_stationary_stream(change.traffic_pattern, seed)).compute_columns()
    changed, _ = generate_changed_stream(change, seed)
    return {
        name for name, values in changed.columns.items() if not np.array_equal(values, original.columns[name])
    }


def count_delay_events(stream: FeatureStream, onset: int, detection_time: int | None) -> int | None:
    """Return the number of events from ``onset`` to ``detection_time``, or ``None`` for a miss."""
    if detection_time is None or detection_time > onset + MAX_DELAY_DAYS * DAY:
        return None
    onset_row, detection_row = np.searchsorted(stream.times, [onset, detection_time])
    return int(detection_row - onset_row)


def run_detection_trial(
    change: FeatureChange, seed: int, reference_row_count: int | None = None
) -> DetectionTrial:
    """Monitor a stream with ``change`` injected, and score the messages after the onset."""
    stream, onset = generate_changed_stream(change, seed)
    reference = _fit_stationary_reference(change.traffic_pattern, seed, reference_row_count)
    messages = [message for message in monitor_stream(stream, reference) if message.time > onset]
    opened_messages = filter_opened_messages(messages)
    if not opened_messages:
        return DetectionTrial(None, None, False, False, 0)

    first_revision = opened_messages[0]
    last_revision = [message for message in messages if message.subject == first_revision.subject][-1]
    changed_columns = find_changed_columns(change, seed)
    detection_times = (
        message.time
        for message in messages
        if changed_columns.intersection(message.data["features"]) or not change.expected_top_features
    )
    return DetectionTrial(
        delay_events=count_delay_events(stream, onset, next(detection_times, None)),
        first_incident_delay_events=count_delay_events(stream, onset, first_revision.time),
        is_initial_diagnosis_correct=_is_diagnosis_correct(change, first_revision.data),
        is_final_diagnosis_correct=_is_diagnosis_correct(change, last_revision.data),
        incident_count=len(opened_messages),
    )


@cache
def _generate_stationary_stream(traffic_pattern: str, seed: int) -> FeatureStream:
    """Return a stream that all trials with these arguments share. Copy it before modifying it."""
    return generate_feature_stream(traffic_pattern, seed, REFERENCE_DAYS + 2 + MAX_DELAY_DAYS)


@cache
def _fit_stationary_reference(traffic_pattern: str, seed: int, reference_row_count: int | None) -> Reference:
    stream = copy.deepcopy(_generate_stationary_stream(traffic_pattern, seed))
    return fit_stream_reference(stream.compute_columns(), reference_row_count)


def _is_diagnosis_correct(change: FeatureChange, incident: dict[str, Any]) -> bool:
    top_feature = next(iter(incident["features"]), None)
    return (
        incident["kind"] == change.expected_kind
        and (not change.expected_top_features or top_feature in change.expected_top_features)
        and incident["segment"] == change.expected_segment
    )
