"""The interfaces of the two steps from a Kafka record to rows: parsing bytes, and unwrapping an envelope."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

type Row = dict[str, Any]  # one event or label, before decoding
type RecordHeaders = Sequence[tuple[str, bytes | None]] | None  # as Kafka clients return them

# Takes a payload (JSON, or the Schema Registry wire format) and its headers. Returns the object in it.
type PayloadParser = Callable[[bytes | None, Mapping[str, bytes]], Row]


class RecordSkipped(Exception):
    """The record is valid but contains no event. The message is a metric label, so it is from a fixed set."""


class Envelope(Protocol):
    def unwrap(self, payload: bytes | None, headers: Mapping[str, bytes]) -> list[Row]:
        """Return the rows in one record, or raise ``InvalidRecordError`` or ``RecordSkipped``."""


def get_nested_value(row: Row, path: str, default: Any = None) -> Any:
    """Return the value at a dotted ``path``. A key without an exact match is matched case-insensitively."""
    if path in row:
        return row[path]
    key, separator, remaining_path = path.partition(".")
    if key not in row:
        row = dict(zip(map(str.lower, row), row.values(), strict=True))
        key = key.lower()
    value = row.get(key, default)
    if not separator:
        return value
    return get_nested_value(value, remaining_path, default) if isinstance(value, dict) else default


def set_if_missing(row: Row, path: str, value: Any) -> None:
    """Set ``row[path]`` unless it has a value, ``value`` is None, or ``path`` is empty (a disabled role)."""
    if path and value is not None and get_nested_value(row, path) is None:
        row[path] = value
