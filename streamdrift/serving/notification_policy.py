"""Decides which messages go to one webhook, and when. The caller passes the time, in monotonic seconds.

A backfill message does not show whether its incident has ended: the message that resolves it may be many
commits later. So backfill messages are deferred while the aggregator catches up, and then only those of
incidents that are still open are sent.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from streamdrift.engine.status import AggregatorStatus
from streamdrift.incidents.incident import SEVERITIES, Incident, Severity
from streamdrift.incidents.messages import (
    INCIDENT_OPENED,
    INCIDENT_RESOLVED,
    RETRAIN_REQUESTED,
    Message,
    create_incident_message,
)
from streamdrift.times import SECOND

# The aggregator has caught up when, for this long, event time has advanced no faster than the wall clock.
CATCH_UP_WINDOW_SECONDS = 15
# Event time advances one pane at a time, so it can appear this much faster than the clock without a backlog.
_MAX_LIVE_SPEED_RATIO = 1.5


type PayloadFormat = Literal["slack", "alertmanager", "cloudevents"]


def is_suppressed(message: Message) -> bool:
    """Return whether ``message`` is a revision of an incident that is acknowledged or silenced."""
    return bool(message.data.get("acknowledged") or message.data.get("silenced"))


@dataclass
class _NotifiedIncident:
    """What the receiver has been sent about an open incident."""

    latest_labels: tuple[Severity, str]  # the severity and the kind
    max_severity_index: int
    kinds: set[str]

    @staticmethod
    def create(severity: Severity, kind: str) -> _NotifiedIncident:
        return _NotifiedIncident((severity, kind), SEVERITIES.index(severity), {kind})

    def record_revision(self, severity: Severity, kind: str) -> bool:
        """Return whether the revision calls for another action: it is more severe, or of a new kind."""
        is_actionable = SEVERITIES.index(severity) > self.max_severity_index or kind not in self.kinds
        self.latest_labels = (severity, kind)
        self.max_severity_index = max(self.max_severity_index, SEVERITIES.index(severity))
        self.kinds.add(kind)
        return is_actionable


class _WindowStart(NamedTuple):
    """The start of the window over which the speed of event time is measured."""

    clock_seconds: float
    watermarks: tuple[int, int]  # of the feature pipeline and the label pipeline


class NotificationPolicy:
    """Filters one monitor's committed messages. It is not thread-safe.

    An incident is sent when it first matches ``min_severity`` and ``kinds`` (None means all) while it is
    neither acknowledged nor silenced. After that, only its actionable updates and its resolution are.
    Alertmanager holds the incident's state, so it is also sent a lower severity and an acknowledgement.
    """

    def __init__(
        self,
        monitor_name: str,
        min_severity: Severity = "warning",
        kinds: Collection[str] | None = None,
        payload_format: PayloadFormat = "slack",
    ) -> None:
        self._sent_severities = SEVERITIES[SEVERITIES.index(min_severity) :]
        self._kinds = kinds
        self._payload_format = payload_format
        self._monitor_name = monitor_name
        self._status: AggregatorStatus | None = None  # None unless this instance is the leader
        # These outlast the leadership until the instance is ready in another role, as in a Kafka outage.
        self._open_incidents: Sequence[Incident] = ()
        self._notified: dict[str, _NotifiedIncident] = {}  # by id
        self._inherited_ids: set[str] = set()  # notified by another leader; a backlog may resolve them
        self._deferred_by_incident: dict[str, Message] = {}  # each open incident's latest backfill message
        self._deferred_retrain_request: Message | None = None
        self._window_start: _WindowStart | None = None

    def handle_leadership_change(self, status: AggregatorStatus | None) -> None:
        """Become the leader with ``status``, or with ``None`` stop being it.

        Incidents that were open before the takeover count as notified, unless they were deferred here.
        """
        self._status = status
        self._window_start = None
        if status is None:
            return
        self._open_incidents = status.open_incidents
        incidents = {
            each.id: each
            for each in status.open_incidents
            if not (each.acknowledged or each.silenced)
            and (each.id in self._notified or self._matches_filter(each.severity, each.kind))
        }
        self._deferred_by_incident = {
            incident_id: message
            for incident_id, message in self._deferred_by_incident.items()
            if incident_id in incidents
        }
        new_ids = incidents.keys() - self._notified.keys() - self._deferred_by_incident.keys()
        self._inherited_ids = new_ids | (self._inherited_ids & incidents.keys())
        self._notified = {key: each for key, each in self._notified.items() if key in incidents}
        for incident in map(incidents.__getitem__, new_ids):
            self._notified[incident.id] = _NotifiedIncident.create(incident.severity, incident.kind)

    def handle_commit(
        self, messages: Sequence[Message], status: AggregatorStatus, backfill_ids: Collection[str]
    ) -> list[Message]:
        """Return the ``messages`` to send now. ``backfill_ids`` has the ids of the backfill messages."""
        self._status = status
        self._open_incidents = status.open_incidents
        return [message for message in messages if self._route_message(message, message.id in backfill_ids)]

    def release_backfill_messages(self, now_seconds: float, is_ready: bool) -> list[Message]:
        """Return the deferred messages if the aggregator has caught up.

        While the worker is not ready, event time has stalled, which does not count as having caught up.
        """
        if self._status is None and is_ready:
            # Kafka is reachable, so another instance is the leader.
            self._open_incidents = ()
            self._notified = {}
            self._inherited_ids = set()
        has_pending = self._deferred_by_incident or self._deferred_retrain_request or self._inherited_ids
        if self._status is None or not is_ready or not has_pending:
            self._window_start = None
            return []
        watermarks = (self._status.feature_watermark or 0, self._status.label_watermark or 0)
        if self._window_start is None:
            self._window_start = _WindowStart(now_seconds, watermarks)
        elapsed_seconds = now_seconds - self._window_start.clock_seconds
        advance = max(
            end - start for start, end in zip(self._window_start.watermarks, watermarks, strict=True)
        )
        if advance > _MAX_LIVE_SPEED_RATIO * max(elapsed_seconds, CATCH_UP_WINDOW_SECONDS) * SECOND:
            self._window_start = _WindowStart(now_seconds, watermarks)
            return []
        return self._drain_deferred_messages() if elapsed_seconds >= CATCH_UP_WINDOW_SECONDS else []

    def get_firing_messages(self, *, includes_inherited: bool = False) -> list[Message]:
        """Return the last known revision of each open, notified incident, to be sent again."""
        firing_ids = self._notified.keys() - (set() if includes_inherited else self._inherited_ids)
        return [
            create_incident_message(self._monitor_name, incident, incident.opened)
            for incident in self._open_incidents
            if incident.id in firing_ids
        ]

    def _matches_filter(self, severity: Severity, kind: str) -> bool:
        return severity in self._sent_severities and (self._kinds is None or kind in self._kinds)

    def _route_message(self, message: Message, is_backfill: bool) -> bool:
        """Return ``True`` if ``message`` is to be sent now. Otherwise defer or discard it."""
        if message.type == RETRAIN_REQUESTED:
            if self._kinds is not None and "retrain" not in self._kinds:
                return False
            self._deferred_retrain_request = message if is_backfill else None
            return not (is_backfill or self._is_request_suppressed(message))
        incident_id = message.subject
        was_deferred = self._deferred_by_incident.pop(incident_id, None) is not None
        if is_suppressed(message):
            was_notified = self._notified.pop(incident_id, None) is not None
            return was_notified and self._payload_format == "alertmanager"
        was_notified = incident_id in self._notified
        if not (was_notified or self._matches_filter(message.data["severity"], message.data["kind"])):
            return False
        if message.type == INCIDENT_RESOLVED:
            self._notified.pop(incident_id, None)
            return was_notified or not (is_backfill or was_deferred)
        if is_backfill:
            self._deferred_by_incident[incident_id] = message
            return False
        return self._record_notification(message)

    def _record_notification(self, message: Message) -> bool:
        """Record a revision of an open incident, and return whether the receiver needs it."""
        labels = (message.data["severity"], message.data["kind"])
        notified = self._notified.get(message.subject)
        if notified is None or message.type == INCIDENT_OPENED:
            self._notified[message.subject] = _NotifiedIncident.create(*labels)
            return True
        has_new_labels = labels != notified.latest_labels
        return notified.record_revision(*labels) or (
            has_new_labels and self._payload_format == "alertmanager"
        )

    def _is_request_suppressed(self, request: Message) -> bool:
        """A CloudEvents receiver may start the retrain, which a silence must not prevent."""
        return self._payload_format != "cloudevents" and any(
            each.id == request.subject and (each.acknowledged or each.silenced)
            for each in self._open_incidents
        )

    def _drain_deferred_messages(self) -> list[Message]:
        messages = list(filter(self._record_notification, self._deferred_by_incident.values()))
        request = self._deferred_retrain_request
        has_open_incident = request and any(
            each.id in request.data["incidents"] for each in self._open_incidents
        )
        if request and has_open_incident and not self._is_request_suppressed(request):
            messages.append(request)
        self._deferred_by_incident = {}
        self._deferred_retrain_request = None
        self._inherited_ids = set()
        self._window_start = None
        return messages
