"""Converts messages to the JSON payloads of Slack and Alertmanager."""

import html
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import quote, urlencode

from streamdrift.incidents.formatting import format_number, format_percent
from streamdrift.incidents.messages import INCIDENT_RESOLVED, RETRAIN_REQUESTED, SOURCE_PREFIX, Message
from streamdrift.serving.notification_policy import is_suppressed

# Alertmanager resolves an alert at its end time. Open incidents are sent again well within this TTL, which
# is also longer than a change of leader.
_INCIDENT_ALERT_TTL = timedelta(minutes=5)
_RETRAIN_ALERT_TTL = timedelta(hours=1)
_MAX_SLACK_TEXT_LENGTH = 3000  # characters in a section block
# The annotations that are not whole sentences.
_SLACK_PREFIXES = {
    "impact": "Impact: ",
    "slice": "Slice: ",
    "acknowledge": "Acknowledge: ",
    "accept": "Accept: ",
}
# Their incidents have no baseline that ``accept`` could move.
_DETECTORS_WITHOUT_BASELINE = ("rule", "silence")


@dataclass(frozen=True)
class NotificationContext:
    """What a reader needs to act on one monitor's messages."""

    command_options: tuple[str, ...] = ()  # select the monitor on the command line
    page_url: str | None = None  # of the server of the live page, or None without one

    def format_command(self, action: str, incident_id: str) -> str:
        return shlex.join(("streamdrift", action, incident_id, *self.command_options))

    def format_link(self, message: Message) -> str | None:
        """Return the URL of the message's incident on the live page."""
        if not self.page_url:
            return None
        query = urlencode({"monitor": _get_monitor_name(message)})
        return f"{self.page_url.rstrip('/')}/?{query}#incident-{quote(message.subject)}"


def build_slack_payload(message: Message, context: NotificationContext) -> dict[str, Any]:
    """Return a payload with user data as plain text, so that a category ``<!channel>`` notifies nobody."""
    annotations = _build_annotations(message, context)
    details = (_SLACK_PREFIXES.get(name, "") + text for name, text in annotations.items())
    lines = [line[:_MAX_SLACK_TEXT_LENGTH] for line in (_format_headline(message), *details)]
    texts: list[dict[str, Any]] = [{"type": "plain_text", "text": line, "emoji": False} for line in lines]
    if link := context.format_link(message):
        lines.append(link)
        markup = f"<{html.escape(link, quote=False)}|Open the incident>"
        texts.append({"type": "mrkdwn", "text": markup, "verbatim": True})
    return {
        # The text of the notification, and all that a receiver without blocks displays.
        "text": html.escape("\n".join(lines), quote=False),
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
        "blocks": [{"type": "section", "text": text} for text in texts],
    }


class AlertmanagerEncoder:
    """Builds the bodies for one Alertmanager's ``POST /api/v2/alerts``.

    Labels identify an alert. So when an incident's kind or severity changes, its previous alert is ended.
    """

    def __init__(self) -> None:
        self._firing_labels: dict[str, dict[str, str]] = {}  # as last delivered, by incident id

    def build_payload(
        self, messages: Sequence[Message], context: NotificationContext, now: datetime
    ) -> list[dict[str, Any]]:
        """Return the alerts of ``messages``, timed from ``now``."""
        now = now.astimezone(UTC)
        alerts = []
        for message in messages:
            is_retrain_request = message.type == RETRAIN_REQUESTED
            ttl = _RETRAIN_ALERT_TTL if is_retrain_request else _INCIDENT_ALERT_TTL
            alert = {
                "labels": _build_labels(message),
                "annotations": _build_annotations(message, context),
                "startsAt": now.isoformat(),  # Alertmanager keeps the earliest that it was sent
                "endsAt": (now if _ends_alert(message) else now + ttl).isoformat(),
            }
            if link := context.format_link(message):
                alert["generatorURL"] = link
            previous_labels = None if is_retrain_request else self._firing_labels.get(message.subject)
            if previous_labels and previous_labels != alert["labels"]:
                alerts.append(alert | {"labels": previous_labels, "endsAt": now.isoformat()})
            alerts.append(alert)
        return alerts

    def record_delivery(self, messages: Sequence[Message]) -> None:
        for message in messages:
            if _ends_alert(message):
                self._firing_labels.pop(message.subject, None)
            elif message.type != RETRAIN_REQUESTED:
                self._firing_labels[message.subject] = _build_labels(message)


def _ends_alert(message: Message) -> bool:
    return message.type == INCIDENT_RESOLVED or is_suppressed(message)


def _build_labels(message: Message) -> dict[str, str]:
    data = message.data
    if message.type == RETRAIN_REQUESTED:
        labels = {
            "alertname": "StreamdriftRetrainRequested",
            "severity": "info",
            "strategy": data["strategy"],
        }
    else:
        labels = {"alertname": "StreamdriftIncident", "severity": data["severity"], "kind": data["kind"]}
    return labels | {"monitor": _get_monitor_name(message), "incident": message.subject}


def _get_monitor_name(message: Message) -> str:
    return message.source.removeprefix(SOURCE_PREFIX)


def _format_headline(message: Message) -> str:
    data = message.data
    monitor_name = _get_monitor_name(message)
    if message.type == RETRAIN_REQUESTED:
        return f"{monitor_name}: retraining requested ({data['strategy']})"
    transition = message.type.rpartition(".")[2]
    return f"{monitor_name}: {data['kind']} incident {message.subject} {transition} ({data['severity']})"


def _build_annotations(message: Message, context: NotificationContext) -> dict[str, str]:
    """Return the texts that apply to ``message``, by name, in the order of reading."""
    data = message.data
    if message.type == RETRAIN_REQUESTED:
        description = (
            f"Train on {data['train_from']} to {data['train_to']}: {data['labelled_rows']:,} labelled rows."
        )
        if gain := data.get("expected_gain"):
            description += f" Expected gain: {format_percent(gain['value'])} of the loss."
        return {"summary": data["reason"], "description": description}
    annotations = {
        "summary": data["summary"],
        "impact": _format_impact(data["impact"] or {}),
        "slice": data["segment"],
        "description": data["resolution"] or data["retrain"],
    }
    if not _ends_alert(message):
        annotations["acknowledge"] = context.format_command("ack", message.subject)
        if _has_baseline(data):
            annotations["accept"] = context.format_command("accept", message.subject)
    return {name: text for name, text in annotations.items() if text}


def _has_baseline(incident: Mapping[str, Any]) -> bool:
    """Return False for a rule, and for input that has stopped or cannot be read, which ``accept`` refuses."""
    detectors = [evidence["detector"] for evidence in incident["evidence"]]
    is_label_outage = (incident["kind"], incident["features"]) == ("volume", ["label"])
    return bool(detectors) and not is_label_outage and set(detectors).isdisjoint(_DETECTORS_WITHOUT_BASELINE)


def _format_impact(impact: Mapping[str, float | None]) -> str:
    """Return the parts that were measured, or an empty string."""
    parts = []
    if (share := impact.get("share")) is not None:
        parts.append(f"{format_percent(share)} of events")
    if (importance := impact.get("importance")) is not None:
        parts.append(f"{format_percent(importance)} of the features' importance")
    if (change := impact.get("prediction_change")) is not None:
        parts.append(f"a prediction change of {format_number(change, 2)}")
    return "; ".join(parts)
