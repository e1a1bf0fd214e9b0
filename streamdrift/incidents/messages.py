"""Incident and retrain messages: CloudEvents 1.0 with deterministic ids."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

import orjson
import xxhash

from streamdrift.incidents.incident import Acknowledgement, Example, Impact, Incident
from streamdrift.times import format_optional_time, format_time, parse_time

INCIDENT_OPENED = "streamdrift.incident.opened"
INCIDENT_UPDATED = "streamdrift.incident.updated"
INCIDENT_RESOLVED = "streamdrift.incident.resolved"
RETRAIN_REQUESTED = "streamdrift.retrain.requested"
SOURCE_PREFIX = "streamdrift/"  # followed by the monitor's name
MESSAGE_TYPES = (INCIDENT_OPENED, INCIDENT_UPDATED, INCIDENT_RESOLVED, RETRAIN_REQUESTED)

type CloudEvent = Mapping[str, Any]  # a published message, parsed from its JSON


@dataclass(frozen=True)
class Message:
    """An outgoing CloudEvent. ``time`` is event time, in microseconds since the epoch."""

    id: str
    source: str
    type: str
    time: int
    subject: str  # the incident's id, and the Kafka key
    data: dict[str, Any]

    @property
    def topic_role(self) -> Literal["alerts", "retrain"]:
        return "retrain" if self.type == RETRAIN_REQUESTED else "alerts"

    def to_dict(self) -> dict[str, Any]:
        return {
            "specversion": "1.0",
            "id": self.id,
            "source": self.source,
            "type": self.type,
            "time": format_time(self.time),
            "subject": self.subject,
            "datacontenttype": "application/json",
            "data": self.data,
        }

    def to_json(self) -> bytes:
        return orjson.dumps(self.to_dict())


def derive_id(*parts: object) -> str:
    """Return a hash of ``parts`` as 16 hexadecimal digits, so that a rerun produces the same id."""
    return xxhash.xxh3_64_hexdigest("\x1f".join(map(str, parts)).encode())


def create_message(
    monitor_name: str, message_type: str, time: int, subject: str, data: dict[str, Any]
) -> Message:
    """Return a message about the incident ``subject``, with an id derived from the arguments."""
    data = _to_json_types(data)
    message_id = derive_id(monitor_name, message_type, time, subject, data.get("revision"))
    return Message(message_id, SOURCE_PREFIX + monitor_name, message_type, int(time), subject, data)


def incident_to_dict(incident: Incident) -> dict[str, Any]:
    """Return the ``data`` of an incident message, as ``schemas/incident.json`` describes it."""
    data = {
        "id": incident.id,
        "kind": incident.kind,
        "severity": incident.severity,
        "onset": format_time(incident.onset),
        "opened": format_time(incident.opened),
        "summary": incident.summary,
        "features": incident.features,
        "segment": incident.segment,
        "shape": incident.shape,
        "evidence": [
            {
                "detector": evidence.detector,
                "feature": evidence.feature,
                "statistic": evidence.statistic,
                "events": evidence.events,
                "threshold": evidence.threshold,
                "segment": evidence.segment,
            }
            for evidence in incident.evidence
        ],
        "distributions": [
            {"feature": each.feature, "bins": each.bins, "before": each.before, "after": each.after}
            for each in incident.distributions
        ],
        "examples": [_example_to_dict(example) for example in incident.examples],
        "impact": incident.impact and _impact_to_dict(incident.impact),
        "related": incident.related,
        "model_version": incident.model_version,
        "retrain": incident.retrain,
        "resolved": format_optional_time(incident.resolved),
        "resolution": incident.resolution,
        "accepted": incident.accepted,
        "settled": incident.settled,
        "acknowledged": incident.acknowledged and _acknowledgement_to_dict(incident.acknowledged),
        "silenced": incident.silenced,
        "revision": incident.revision,
    }
    return _to_json_types(data)


def create_incident_message(monitor_name: str, incident: Incident, time: int) -> Message:
    """Return the opened, updated or resolved message for this revision of ``incident``."""
    if incident.resolved is not None:
        message_type = INCIDENT_RESOLVED
    elif incident.revision:
        message_type = INCIDENT_UPDATED
    else:
        message_type = INCIDENT_OPENED
    return create_message(monitor_name, message_type, time, incident.id, incident_to_dict(incident))


def get_latest_revisions(messages: Iterable[CloudEvent]) -> dict[str, dict[str, Any]]:
    """Return the ``data`` of each incident's last message, by incident id."""
    return {
        message["subject"]: message["data"] for message in messages if message["type"] != RETRAIN_REQUESTED
    }


def is_from_monitor(message: CloudEvent, monitor_name: str) -> bool:
    """Return whether the monitor published ``message``. Other monitors and programs may use its topics."""
    has_required_keys = message.keys() >= {"id", "type", "time", "subject", "data"}
    has_monitor_source = message.get("source") == SOURCE_PREFIX + monitor_name
    return has_required_keys and has_monitor_source and message["type"] in MESSAGE_TYPES


def list_latest_incidents(messages: Iterable[CloudEvent]) -> list[dict[str, Any]]:
    """Return the ``data`` of each incident's last message, sorted by opening time."""
    incidents = get_latest_revisions(messages).values()
    return sorted(incidents, key=lambda incident: parse_time(incident["opened"]))


def _acknowledgement_to_dict(acknowledgement: Acknowledgement) -> dict[str, Any]:
    return asdict(acknowledgement) | {"at": format_time(acknowledgement.at)}


def _example_to_dict(example: Example) -> dict[str, Any]:
    """Return the id, which may be None, and those keys of the position that have a value."""
    return {key: value for key, value in asdict(example).items() if value is not None or key == "id"}


def _impact_to_dict(impact: Impact) -> dict[str, Any]:
    return {
        "share": impact.affected_fraction,
        "importance": impact.importance,
        "prediction_change": impact.prediction_change,
    }


def _to_json_types(data: dict[str, Any]) -> dict[str, Any]:
    """Return ``data`` as a JSON parser would, so that the Python API's messages equal the published ones."""
    return orjson.loads(orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY))
