"""Unwraps Debezium change events into the state of the table row after the change."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from streamdrift.events.field_collector import InvalidRecordError
from streamdrift.formats.envelope import PayloadParser, RecordSkipped, Row, get_nested_value, set_if_missing
from streamdrift.times import DAY, format_time

_OPERATIONS_WITH_ROW = ("c", "u", "r")  # create, update, snapshot read
_OPERATIONS_WITHOUT_ROW = ("d", "t", "m")  # delete, truncate, message
# In order of preference: when the database committed the change, then when the connector processed it.
_CHANGE_TIME_PATHS = ("source.ts_us", "source.ts_ms", "ts_us", "ts_ms")
_DECIMAL_TYPE_NAME = "org.apache.kafka.connect.data.Decimal"
_MAX_DECIMAL_BYTES = 64
# A DATE column is encoded as days since 1970. As epoch seconds, this bound would be 2 January 1970.
_MAX_EPOCH_DAYS = 100_000


@dataclass(frozen=True)
class DebeziumEnvelope:
    """Yields one row per insert, update or snapshot read. The commit time is the default for its time."""

    parse_payload: PayloadParser
    time_field: str
    label_field: str  # a row in which it is null is skipped; empty on a topic of events

    def unwrap(self, payload: bytes | None, headers: Mapping[str, bytes]) -> list[Row]:
        if payload is None:
            raise RecordSkipped("deleted")  # the tombstone that follows a delete
        change = self.parse_payload(payload, headers)
        schema = None
        if change.keys() == {"schema", "payload"}:  # Kafka Connect's JSON converter, with schemas enabled
            schema = change["schema"]
            change = change["payload"]
        if change is None:
            raise RecordSkipped("deleted")
        if not isinstance(change, dict):
            raise InvalidRecordError('not a Debezium change: "payload" is not an object')
        row = self._extract_row(change)
        _decode_decimals(row, schema)
        # A row without the label column is not skipped, so that the decoder rejects it.
        if self.label_field and get_nested_value(row, self.label_field, default=False) is None:
            raise RecordSkipped("no_label_yet")
        time_value = get_nested_value(row, self.time_field)
        if type(time_value) is int and 0 <= time_value < _MAX_EPOCH_DAYS:
            row[self.time_field] = format_time(time_value * DAY)
        set_if_missing(row, self.time_field, _get_change_time(change))
        return [row]

    def _extract_row(self, change: Row) -> Row:
        if "op" not in change or not ("after" in change or "source" in change):
            # The ExtractNewRecordState transform has already flattened the change.
            if change.pop("__deleted", None) in ("true", True):
                raise RecordSkipped("deleted")
            return change
        if change["op"] in _OPERATIONS_WITHOUT_ROW:
            raise RecordSkipped("deleted" if change["op"] == "d" else "no_row")
        if change["op"] not in _OPERATIONS_WITH_ROW:
            raise InvalidRecordError('not a Debezium change: "op" is not one of c, u, r, d, t and m')
        row = change.get("after")
        if isinstance(row, str):  # the MongoDB connector writes the document as a JSON string
            return self.parse_payload(row.encode(errors="replace"), {})
        if not isinstance(row, dict):
            raise InvalidRecordError('the Debezium change has no row in "after"')
        return row


def _get_change_time(change: Row) -> Any:
    """Return the first epoch time that is set and not 0, which some connectors write during a snapshot."""
    times = (get_nested_value(change, path) for path in _CHANGE_TIME_PATHS)
    return next(filter(None, times), None)


def _decode_decimals(row: Row, schema: Any) -> None:
    """Decode the decimal columns of ``row`` in place. Each has its scale in the value or in ``schema``."""
    scales = _get_decimal_scales(schema)
    for name, value in row.items():
        if isinstance(value, dict) and value.keys() == {"scale", "value"}:
            row[name] = _decode_decimal(value["value"], value["scale"])
        elif name in scales and isinstance(value, str):
            row[name] = _decode_decimal(value, scales[name])


def _get_decimal_scales(schema: Any) -> dict[str, Any]:
    """Return the scale of each decimal column in a Kafka Connect schema, by column name."""
    columns = _get_struct_fields(schema)
    if "after" in columns:
        columns = _get_struct_fields(columns["after"])
    return {
        name: get_nested_value(column, "parameters.scale")
        for name, column in columns.items()
        if column.get("name") == _DECIMAL_TYPE_NAME
    }


def _get_struct_fields(struct_schema: Any) -> dict[str, Row]:
    """Return the field schemas of a Kafka Connect struct by name, or {} if it is malformed."""
    fields = struct_schema.get("fields") if isinstance(struct_schema, dict) else None
    if not isinstance(fields, list):
        return {}
    return {str(field.get("field")): field for field in fields if isinstance(field, dict)}


def _decode_decimal(unscaled: Any, scale: Any) -> Any:
    """Return ``unscaled * 10**-scale``, where ``unscaled`` is a big-endian integer as bytes or base64.

    A malformed value is returned unchanged, so that it does not cause its record to be rejected.
    """
    try:
        data = unscaled if isinstance(unscaled, bytes) else base64.b64decode(unscaled, validate=True)
        if len(data) > _MAX_DECIMAL_BYTES:
            return unscaled
        return Decimal(f"{int.from_bytes(data, signed=True)}E{-int(scale)}")
    except TypeError, ValueError, ArithmeticError:
        return unscaled
