"""The messages and metrics behind the live report. The leader stores them in its checkpoint.

Every class is immutable, so a page renders from a consistent snapshot while the worker continues. Bulk data
is in read-only arrays, which a checkpoint writes as content-addressed chunks, and only when they change.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import orjson
import pyarrow as pa

from streamdrift.arrays import CodeArray
from streamdrift.engine.status import AggregatorStatus
from streamdrift.incidents.messages import (
    INCIDENT_RESOLVED,
    RETRAIN_REQUESTED,
    CloudEvent,
    Message,
    create_incident_message,
    get_latest_revisions,
)
from streamdrift.report.incidents import REVISION_KEYS
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.kafka import IncidentLogV2, OutputHistoryV2
from streamdrift.serving.metric_history import TIERS, MetricHistory
from streamdrift.times import parse_time

MAX_INCIDENTS = 500  # beyond this, the incidents that were resolved first are dropped
MAX_REVISIONS_PER_INCIDENT = 30  # the first and the latest ones
MAX_SIGNALS_PER_INCIDENT = 10  # the latest ones


@stored_as(IncidentLogV2)
@dataclass(frozen=True)
class IncidentLog:
    """The messages about one incident. All revisions but the latest have only ``REVISION_KEYS``."""

    resolved_time: int | None
    json_bytes: CodeArray

    def __post_init__(self) -> None:
        self.json_bytes.flags.writeable = False  # a checkpoint then hashes it only once

    def read_messages(self) -> list[CloudEvent]:
        return orjson.loads(self.json_bytes.data)


@stored_as(OutputHistoryV2)
@dataclass(frozen=True)
class OutputHistory:
    """A year of the monitor's output, in bounded size."""

    incident_logs: dict[str, IncidentLog] = field(default_factory=dict)  # by id, least recently updated first
    metrics: MetricHistory = field(default_factory=MetricHistory)
    sensitive_paths: tuple[str, ...] = ()  # the fields of which it holds no value

    def apply_sensitive_paths(self, sensitive_paths: Iterable[str]) -> OutputHistory:
        """Return this history, or an empty one if it may hold values of a field in ``sensitive_paths``."""
        paths = tuple(sorted(sensitive_paths))
        history = self if set(paths) <= set(self.sensitive_paths) else OutputHistory()
        return replace(history, sensitive_paths=paths)

    def add_output(self, messages: Sequence[Message], metrics: pa.Table) -> OutputHistory:
        """Return a history that also has ``messages`` and ``metrics``, and nothing that has expired."""
        if not (messages or len(metrics)):
            return self
        metric_history = self.metrics.add_rows(metrics)
        messages_by_incident: defaultdict[str, list[CloudEvent]] = defaultdict(list)
        for message in messages:
            messages_by_incident[message.subject].append(message.to_dict())
        logs = dict(self.incident_logs)
        for incident_id, new_messages in messages_by_incident.items():
            stored_messages = logs.pop(incident_id).read_messages() if incident_id in logs else []
            logs[incident_id] = _create_incident_log([*stored_messages, *new_messages])

        min_resolved_time = metric_history.latest_time - TIERS[-1].retention
        resolved_times = sorted(
            (log.resolved_time, key) for key, log in logs.items() if log.resolved_time is not None
        )
        for resolved_time, incident_id in resolved_times:
            if resolved_time < min_resolved_time or len(logs) > MAX_INCIDENTS:
                del logs[incident_id]
        return replace(self, incident_logs=logs, metrics=metric_history)

    def list_messages(self, monitor_name: str, status: AggregatorStatus) -> list[CloudEvent]:
        """Return each incident's revisions in order, and then the retrain signals by time.

        An open incident of ``status`` that predates the history is added with its current revision.
        """
        messages = [message for log in self.incident_logs.values() for message in log.read_messages()]
        known_ids = get_latest_revisions(messages).keys()
        messages += [
            create_incident_message(monitor_name, incident, incident.opened).to_dict()
            for incident in status.open_incidents
            if incident.id not in known_ids
        ]
        signals = [message for message in messages if message["type"] == RETRAIN_REQUESTED]
        revisions = [message for message in messages if message["type"] != RETRAIN_REQUESTED]
        return revisions + sorted(signals, key=lambda signal: parse_time(signal["time"]))


def _create_incident_log(messages: Sequence[CloudEvent]) -> IncidentLog:
    """Return the log of one incident's ``messages``, which are in the order of publication."""
    signals = [message for message in messages if message["type"] == RETRAIN_REQUESTED]
    revisions = [message for message in messages if message["type"] != RETRAIN_REQUESTED]
    del signals[:-MAX_SIGNALS_PER_INCIDENT]
    del revisions[1 : -(MAX_REVISIONS_PER_INCIDENT - 1)]
    revisions[:-1] = map(_trim_revision, revisions[:-1])
    # Without revisions, the incident predates the history, and its log expires as a resolved one does.
    last_message = (revisions or signals)[-1]
    is_open = bool(revisions) and last_message["type"] != INCIDENT_RESOLVED
    json_bytes = np.frombuffer(orjson.dumps([*revisions, *signals]), np.uint8)
    return IncidentLog(None if is_open else parse_time(last_message["time"]), json_bytes)


def _trim_revision(message: CloudEvent) -> CloudEvent:
    data = {key: message["data"][key] for key in REVISION_KEYS}
    return {"type": message["type"], "time": message["time"], "subject": message["subject"], "data": data}
