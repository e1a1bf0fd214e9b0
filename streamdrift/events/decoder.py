"""Decodes JSON payloads, Python objects or Arrow tables into an ``EventBatch``, one row per record.

There are two steps: ``collect_*_fields`` builds columns by dotted path, and ``build_batch`` assigns roles
and validates. An invalid record is rejected with its cause, and does not affect the rest of its batch.

Payloads and objects take a fast path if they match a ``RecordSchema`` inferred from a sample. The others
take a fallback path, which flattens each record in Python and yields the same values.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from operator import countOf
from typing import Any

import msgspec
import numpy as np
import orjson
import pyarrow as pa

from streamdrift.arrays import BoolArray, IntArray
from streamdrift.config import Config
from streamdrift.config.fields import FEATURES_PREFIX
from streamdrift.errors import InputError
from streamdrift.events.batch import DecodedBatch, EventBatch, RejectedRecord
from streamdrift.events.chunks import to_json_builtin
from streamdrift.events.column import Column
from streamdrift.events.conversion import parse_json, parse_json_containers
from streamdrift.events.field_collector import (
    MAX_FIELD_COUNT,
    MAX_NESTING_DEPTH,
    MAX_RECORD_BYTES,
    FieldCollector,
    InvalidRecordError,
    flatten_record,
)
from streamdrift.events.maps import collapse_maps
from streamdrift.events.masking import mask_ids
from streamdrift.events.record_schema import RecordSchema
from streamdrift.events.redaction import is_sensitive_feature
from streamdrift.events.roles import RoleMapper, StreamKind
from streamdrift.events.timestamps import AMBIGUOUS_TIME, MISSING_TIME, UNPARSABLE_TIME, parse_timestamps


@dataclass(frozen=True)
class _FastPathTuning:
    """Parameters that affect the speed of decoding, never its result."""

    # Values decoded at a time, so that their Python objects fit in the CPU cache.
    block_values: int = 6_400
    # Bounds on the records in such a block.
    min_block_records: int = 8
    max_block_records: int = 256
    # Records that a schema is inferred from. Wide records reach the limit on values first.
    max_sample_records: int = 200
    max_sample_values: int = 20_000
    # Above this fraction of fallback records, inferring a new schema costs less than the fallback path.
    max_fallback_fraction: float = 0.05
    # Fewer fallback records than this never repay the cost of a new schema.
    min_fallback_records: int = 1_000


_TUNING = _FastPathTuning()
_SCHEMA_MISMATCH_ERRORS = (msgspec.DecodeError, ValueError, TypeError, RecursionError)
_MAX_QUOTED_VALUE_LENGTH = 60

type _RecordParser = Callable[[Any], Any]


class EventDecoder:
    """Decodes the records of one stream, events or labels. Its only state is the schema of the fast path.

    In every method, ``record_times`` is [record] the timestamp, in microseconds, for a record without a time
    field. If it is None, such records are rejected.
    """

    def __init__(self, config: Config, stream: StreamKind) -> None:
        self._stream = stream
        self._role_mapper = RoleMapper(config, stream)
        self._date_order = config.fields.date_order
        self._is_id_sensitive = is_sensitive_feature(config.fields.id, config.fields.sensitive)
        rule_names = (rule.feature or "" for rule in config.value_rules)
        self._declared_names = (*config.fields.segments, *config.fields.types, *rule_names)
        # No object that contains one of these is a map. A role's ".*" covers its class probabilities.
        role_paths = (f"{path}.*" for path in self._role_mapper.role_paths.values())
        self._protected_paths = (*self._declared_names, config.fields.entity or "", *role_paths)
        self._record_schema: RecordSchema | None = None
        # Both count recent records, and are reset together.
        self._record_count = 0
        self._fallback_count = 0

    def decode_payloads(
        self, payloads: Sequence[bytes | None], record_times: IntArray | None = None
    ) -> DecodedBatch:
        """Decode one JSON object per payload. None is a Kafka tombstone, which is rejected."""
        fields = self.collect_payload_fields(payloads)
        return self.build_batch(fields, record_times, lambda row: payloads[row] or b"")

    def decode_objects(self, objects: Sequence[Any], record_times: IntArray | None = None) -> DecodedBatch:
        """Decode one mapping per record."""
        fields = self.collect_object_fields(objects)
        return self.build_batch(fields, record_times, lambda row: serialize_payload(objects[row]))

    def decode_table(self, table: pa.Table, record_times: IntArray | None = None) -> DecodedBatch:
        """Decode one table row per record."""
        fields = self.collect_table_fields(table)
        return self.build_batch(fields, record_times, lambda row: serialize_table_rows(table, [row])[0])

    def collect_payload_fields(self, payloads: Sequence[bytes | None]) -> FieldCollector:
        has_oversized_payload = max(map(len, filter(None, payloads)), default=0) > MAX_RECORD_BYTES
        schema = self._update_record_schema(payloads, parse_json_record)
        read_struct = partial(_decode_size_checked, schema) if has_oversized_payload else schema.decode_json
        return self._collect_fields(payloads, _StructReader(schema, read_struct, parse_json_record))

    def collect_object_fields(self, objects: Sequence[Any]) -> FieldCollector:
        if not all(map(isinstance, objects, repeat(dict))):
            objects = [
                dict(record) if hasattr(record, "keys") else to_json_builtin(record) for record in objects
            ]
        schema = self._update_record_schema(objects, _identity)
        read_struct = partial(msgspec.convert, type=schema.struct_type)
        return self._collect_fields(objects, _StructReader(schema, read_struct, _identity))

    def collect_table_fields(self, table: pa.Table) -> FieldCollector:
        """Raise ``InputError`` if the table has too many columns, or two with the same name."""
        names = table.column_names
        if len(names) > MAX_FIELD_COUNT:
            raise InputError(f"the table has {len(names):,} columns, over the limit of {MAX_FIELD_COUNT:,}")
        if len(set(names)) < len(names):
            duplicate_name = next(name for name in names if names.count(name) > 1)
            raise InputError(f"two columns are named {duplicate_name!r}; rename or remove one")
        is_ignored = self._role_mapper.is_ignored
        fields = FieldCollector(table.num_rows, protected_paths=self._protected_paths)
        for column_index, name in enumerate(names):
            if is_ignored(name):
                continue
            chunked_array = table.column(column_index)
            array = (
                chunked_array.chunk(0) if chunked_array.num_chunks == 1 else chunked_array.combine_chunks()
            )
            # Data warehouses export the features object as a JSON string.
            if f"{name}." == FEATURES_PREFIX and (cells := _parse_json_cells(array)):
                fields.add_objects({row: {name: cell} for row, cell in cells.items()}, is_ignored)
            else:
                fields.add_arrow(name, array)
        return fields

    def build_batch(
        self, fields: FieldCollector, record_times: IntArray | None, get_payload: Callable[[int], bytes]
    ) -> DecodedBatch:
        """Assign roles to ``fields``, parse ids and times, and reject the records that lack a required one.

        ``get_payload`` returns the bytes of a rejected record from its row.
        """
        roles, features = self._role_mapper.assign_roles(fields.build_columns())
        absent_column = Column(fields.row_count)
        ids = roles.get("id", absent_column).to_hashes()
        if self._stream == "labels":
            roles.pop("id", None)  # only an event's id is quoted, in examples
        elif (id_column := roles.pop("id", None)) is not None and not self._is_id_sensitive:
            roles["id"] = mask_ids(id_column)
        time_column = roles.pop("time", absent_column)
        timestamps = parse_timestamps(time_column, self._date_order)
        if record_times is not None:
            timestamps = np.where(timestamps == MISSING_TIME, record_times, timestamps)
        events = EventBatch(timestamps, ids, collapse_maps(features, self._declared_names), roles)

        # A record that failed to parse also lacks its fields. The parse error is the cause to report.
        causes = self._validate_rows(events, time_column) | fields.rejection_causes
        rows = np.arange(fields.row_count)
        if not causes:
            return DecodedBatch(events, rows, [])
        valid_rows = np.delete(rows, list(causes))
        rejected = [
            RejectedRecord(f"record {row}", causes[row], get_payload(row), row) for row in sorted(causes)
        ]
        return DecodedBatch(events.take(valid_rows), valid_rows, rejected)

    def _validate_rows(self, events: EventBatch, time_column: Column) -> dict[int, str]:
        """Return the first rejection cause of each invalid row. ``time_column`` has the unparsed times."""
        paths = self._role_mapper.role_paths
        causes: dict[int, str] = {}

        def reject_rows(mask: BoolArray, cause: str) -> None:
            for row in np.flatnonzero(mask).tolist():
                causes.setdefault(row, cause)

        def reject_times(sentinel: int, template: str) -> None:
            for row in np.flatnonzero(events.time == sentinel).tolist():
                if row not in causes:
                    causes[row] = template.format(_quote_value(time_column, row))

        if self._stream == "labels":
            reject_rows(events.id == 0, f"the label has no id in {paths.get('id')!r}")
            reject_rows(~events.label.is_present(), f"the label has no value in {paths.get('label')!r}")
        else:
            is_empty = _is_absent_in_all([*events.features.values(), events.prediction])
            reject_rows(is_empty, "the event has no features")
        if (events.time <= AMBIGUOUS_TIME).any():
            reject_rows(events.time == MISSING_TIME, f"the record has no time in {paths.get('time')!r}")
            reject_times(UNPARSABLE_TIME, "{} is not a time; write ISO 8601 or an epoch time")
            reject_times(
                AMBIGUOUS_TIME,
                'the date {} may have its day or its month first; set fields.date_order to "dmy" or "mdy"',
            )
        return causes

    def _collect_fields(self, records: Sequence[Any], reader: _StructReader) -> FieldCollector:
        schema = reader.record_schema
        block_size = _TUNING.block_values // max(schema.field_count, 1)
        block_size = min(max(block_size, _TUNING.min_block_records), _TUNING.max_block_records)
        blocks = (
            reader.read_structs(records[start : start + block_size], start)
            for start in range(0, len(records), block_size)
        )
        fields = FieldCollector(len(records), protected_paths=self._protected_paths)
        schema.collect_fields(blocks, fields)
        fields.rejection_causes.update(reader.rejection_causes)
        fields.add_objects(reader.fallback_records, self._role_mapper.is_ignored)
        self._record_count += len(records)
        self._fallback_count += len(reader.fallback_records)
        return fields

    def _update_record_schema(self, records: Sequence[Any], parse: _RecordParser) -> RecordSchema:
        """Return the schema, inferred anew from ``records`` if too many recent ones did not match it."""
        max_fallback_count = max(
            _TUNING.max_fallback_fraction * self._record_count, _TUNING.min_fallback_records
        )
        is_stale = self._fallback_count > max_fallback_count
        if self._record_schema is None or is_stale:
            sample = self._sample_records(records, parse)
            self._record_schema = RecordSchema(sample, self._role_mapper.is_ignored)
        if is_stale or self._record_count > _TUNING.min_fallback_records / _TUNING.max_fallback_fraction:
            self._record_count = 0
            self._fallback_count = 0
        return self._record_schema

    def _sample_records(self, records: Sequence[Any], parse: _RecordParser) -> list[Any]:
        """Parse evenly spaced records, and return the valid ones."""
        sample = []
        value_count = 0
        stride = len(records) // _TUNING.max_sample_records + 1
        for record in records[::stride]:
            with suppress(InvalidRecordError):
                parsed = parse(record)
                value_count += len(flatten_record(parsed, self._role_mapper.is_ignored))
                sample.append(parsed)
            if value_count > _TUNING.max_sample_values:
                break
        return sample


@dataclass
class _StructReader:
    """Reads one batch into Structs, and collects the records that do not match the schema or do not parse."""

    record_schema: RecordSchema
    read_struct: _RecordParser  # the fast path: from a record to a Struct
    parse_fallback: _RecordParser  # from a record to plain Python objects
    fallback_records: dict[int, Any] = field(default_factory=dict)  # parsed, by row
    rejection_causes: dict[int, str] = field(default_factory=dict)  # by row

    def read_structs(self, records: Sequence[Any], first_row: int) -> tuple[list[Any], IntArray]:
        """Return the Structs of the matching records, and their rows, counted from ``first_row``."""
        structs: list[Any] = []
        skipped_indices: list[int] = []
        remaining_records = iter(records)
        while len(structs) + len(skipped_indices) < len(records):
            try:
                # If a record raises, ``extend`` keeps the Structs before it, and the iterator is past it.
                structs.extend(map(self.read_struct, remaining_records))
            except _SCHEMA_MISMATCH_ERRORS:
                index = len(structs) + len(skipped_indices)
                if (struct := self._retry_record(records[index], first_row + index)) is None:
                    skipped_indices.append(index)
                else:
                    structs.append(struct)
        rows = np.arange(first_row, first_row + len(records))
        return structs, np.delete(rows, skipped_indices) if skipped_indices else rows

    def _retry_record(self, record: Any, row: int) -> Any:
        """Return the Struct of a record that matches after ``parse_fallback``, such as one with a NaN.

        Otherwise store it in ``fallback_records`` or ``rejection_causes``, and return None.
        """
        try:
            parsed = self.parse_fallback(record)
        except InvalidRecordError as error:
            self.rejection_causes[row] = str(error)
            return None
        try:
            return msgspec.convert(parsed, self.record_schema.struct_type)
        except _SCHEMA_MISMATCH_ERRORS:
            self.fallback_records[row] = parsed
            return None


def parse_json_record(payload: bytes | None) -> Any:
    """Parse a payload as JSON, or raise ``InvalidRecordError`` with the cause."""
    if payload is None:
        raise InvalidRecordError("the record is a tombstone: it has no value")
    if len(payload) > MAX_RECORD_BYTES:
        raise InvalidRecordError(
            f"the record has {len(payload):,} bytes, over the limit of {MAX_RECORD_BYTES:,}"
        )
    if not payload.strip():
        raise InvalidRecordError("the record is empty")
    try:
        return parse_json(payload)
    except UnicodeError:
        raise InvalidRecordError("the record is not valid UTF-8") from None
    except RecursionError:
        raise InvalidRecordError(
            f"the record is nested deeper than the limit of {MAX_NESTING_DEPTH} levels"
        ) from None
    except ValueError as error:
        raise InvalidRecordError(f"the record is not valid JSON: {error}") from None


def serialize_payload(record: Any) -> bytes:
    """Serialize a Python object as JSON, for a dead letter. Return b"" if it is circular or too deep."""
    try:
        return json.dumps(record, default=to_json_builtin, skipkeys=True).encode()
    except ValueError, RecursionError:
        return b""


def serialize_table_rows(table: pa.Table, rows: IntArray | list[int]) -> list[bytes]:
    """Serialize each of ``rows`` as a JSON object."""
    # Arrow's ``take`` does not support string views, which nested types may also contain.
    if any(pa.types.is_string_view(field.type) or pa.types.is_nested(field.type) for field in table.schema):
        table = pa.concat_tables(table.slice(row, 1) for row in rows)
    else:
        table = table.take(rows)
    for index, table_field in enumerate(table.schema):
        # ``datetime`` can represent neither nanoseconds nor every year.
        if pa.types.is_timestamp(table_field.type):
            table = table.set_column(index, table_field.name, table[index].cast(pa.string()))
    return list(map(_serialize_row, table.to_pylist()))


def _serialize_row(row: dict[str, Any]) -> bytes:
    # orjson is several times as fast as json, but writes NaN and infinity as null. An extra null shows that.
    payload = orjson.dumps(row, to_json_builtin, orjson.OPT_PASSTHROUGH_DATETIME)
    if payload.count(b"null") != countOf(row.values(), None):
        return serialize_payload(row)
    # Copy the result, because orjson's allocation has several KiB of unused capacity.
    return memoryview(payload).tobytes()


def _identity(record: Any) -> Any:
    return record


def _decode_size_checked(schema: RecordSchema, payload: bytes) -> Any:
    """Decode ``payload`` into a Struct. An oversized one fails without being parsed."""
    return schema.decode_json(payload if len(payload) <= MAX_RECORD_BYTES else b"")


def _parse_json_cells(array: pa.Array) -> dict[int, Any]:
    """Return, by row, the JSON arrays and objects in a string column."""
    is_string = array.type in (pa.string(), pa.large_string(), pa.string_view())
    return parse_json_containers(array.cast(pa.string())) if is_string else {}


def _is_absent_in_all(columns: Sequence[Column]) -> BoolArray:
    is_absent = columns[0].is_absent()
    for column in columns[1:]:
        if not is_absent.any():
            break
        is_absent = is_absent & column.is_absent()
    return is_absent


def _quote_value(column: Column, row: int) -> str:
    """Format the value of ``row`` for an error message."""
    text = str(column.get_value(row))
    return "a list" if text.startswith("[") else repr(text[:_MAX_QUOTED_VALUE_LENGTH])
