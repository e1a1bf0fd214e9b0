"""Unwraps CloudEvents in both content modes of the Kafka protocol binding.

In binary mode the attributes are ``ce_`` headers and the payload is the data. In structured mode the
payload is an object with the attributes and the data.
"""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streamdrift.events.field_collector import InvalidRecordError
from streamdrift.formats.envelope import PayloadParser, Row, set_if_missing

_HEADER_PREFIX = "ce_"


@dataclass(frozen=True)
class CloudEvent:
    attributes: Mapping[str, Any]
    data: bytes | Row | None  # unparsed, unless it was an object inside a structured event

    def parse_data(self, parse_payload: PayloadParser, headers: Mapping[str, bytes]) -> Row:
        return self.data if isinstance(self.data, dict) else parse_payload(self.data, headers)


def parse_cloudevent(
    payload: bytes | None, headers: Mapping[str, bytes], parse_payload: PayloadParser
) -> CloudEvent:
    """Read a Kafka record in either content mode. Raise ``InvalidRecordError`` if it is in neither."""
    is_structured = headers.get("content-type", b"").lower().startswith(b"application/cloudevents")
    if "ce_id" in headers and not is_structured:
        attributes = {
            name.removeprefix(_HEADER_PREFIX): value.decode(errors="replace")
            for name, value in headers.items()
            if name.startswith(_HEADER_PREFIX)
        }
        return CloudEvent(attributes, payload)
    event = parse_payload(payload, headers)
    if "specversion" not in event:
        raise InvalidRecordError(
            'not a CloudEvent: it has neither a "ce_id" header nor a "specversion" field'
        )
    return CloudEvent(event, _extract_structured_data(event))


def _extract_structured_data(event: Row) -> bytes | Row:
    data = event.get("data")
    if isinstance(data, dict):
        return data
    if isinstance(data, str):
        return data.encode(errors="replace")
    try:
        return base64.b64decode(event["data_base64"], validate=True)
    except KeyError, TypeError, ValueError:
        raise InvalidRecordError('the CloudEvent has no object in "data" or "data_base64"') from None


@dataclass(frozen=True)
class CloudEventsEnvelope:
    """Yields the data as one row. The ``id`` and ``time`` attributes are defaults for those two roles."""

    parse_payload: PayloadParser
    id_field: str
    time_field: str

    def unwrap(self, payload: bytes | None, headers: Mapping[str, bytes]) -> list[Row]:
        event = parse_cloudevent(payload, headers, self.parse_payload)
        row = event.parse_data(self.parse_payload, headers)
        set_if_missing(row, self.id_field, event.attributes.get("id"))
        set_if_missing(row, self.time_field, event.attributes.get("time"))
        return [row]
