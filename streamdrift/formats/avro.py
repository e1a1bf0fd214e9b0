"""Deserializes Avro records with their writer schema."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import fastavro
import msgspec
import orjson

from streamdrift.events.field_collector import InvalidRecordError
from streamdrift.formats.envelope import Row


def create_avro_reader(schema_text: str, imported_schemas: Sequence[str]) -> Callable[[bytes, object], Row]:
    """Return a function that deserializes one record body. Its second argument is only for Protobuf.

    ``imported_schemas`` has the JSON of the referenced schemas, in dependency order. Both this function and
    the reader raise ``InvalidRecordError``.
    """
    named_types: dict[str, Any] = {}
    try:
        for text in (*imported_schemas, schema_text):
            schema = fastavro.parse_schema(orjson.loads(text), named_types)
        nodes = list(_iterate_schema_nodes([schema, *named_types.values()]))
        item_schemas = (node["items"] for node in nodes if node["type"] == "array")
        has_zero_size_items = any(_has_zero_size(item_schema, named_types) for item_schema in item_schemas)
    except Exception as error:  # fastavro has no common exception type for invalid schemas or records
        raise InvalidRecordError(f"the record's Avro schema cannot be used: {error}") from None
    if has_zero_size_items:
        # A ten-byte record could then declare an array that exhausts memory.
        raise InvalidRecordError("the record's Avro schema has an array of items that take no bytes")
    has_logical_types = any("logicalType" in node for node in nodes)

    def read_body(body: bytes, _message_path: object) -> Row:
        stream = io.BytesIO(body)
        try:
            row = fastavro.schemaless_reader(stream, schema)
        except Exception as error:
            raise InvalidRecordError(f"not valid Avro for its schema ({type(error).__name__})") from None
        if stream.tell() < len(body):
            raise InvalidRecordError("not valid Avro for its schema (bytes are left over)")
        if not isinstance(row, dict):
            raise InvalidRecordError("the Avro value is not a record")
        # A datetime or a Decimal would force the record onto the decoder's slow path, so they become strings.
        return msgspec.to_builtins(row, builtin_types=(bytes,)) if has_logical_types else row

    return read_body


def _iterate_schema_nodes(schema: Any) -> Iterator[dict[str, Any]]:
    """Yield every type and field definition in ``schema``, recursively."""
    if isinstance(schema, list):
        for member in schema:
            yield from _iterate_schema_nodes(member)
    elif isinstance(schema, dict):
        yield schema
        yield from _iterate_schema_nodes([schema.get(key) for key in ("type", "fields", "items", "values")])


def _has_zero_size(schema: Any, named_types: dict[str, Any]) -> bool:
    """Return whether values of ``schema`` are encoded in zero bytes."""
    if isinstance(schema, str):
        return _has_zero_size(named_types[schema], named_types) if schema in named_types else schema == "null"
    if isinstance(schema, list):
        return False  # a union encodes its branch index
    if schema["type"] in ("record", "error"):
        return all(_has_zero_size(field["type"], named_types) for field in schema["fields"])
    return schema["type"] == "null" or (schema["type"] == "fixed" and schema["size"] == 0)
