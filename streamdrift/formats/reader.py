"""Reads Kafka records of any supported format into events: deserializes, unwraps and decodes them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from streamdrift.arrays import IntArray
from streamdrift.config import Config
from streamdrift.config.formats import RegistrySettings
from streamdrift.errors import InputError
from streamdrift.events.batch import DecodedBatch, EventBatch, RejectedRecord
from streamdrift.events.decoder import EventDecoder, parse_json_record
from streamdrift.events.field_collector import MAX_RECORD_BYTES, InvalidRecordError
from streamdrift.events.record_filter import RecordFilter
from streamdrift.events.roles import RoleMapper, StreamKind
from streamdrift.formats.cloudevents import CloudEventsEnvelope
from streamdrift.formats.debezium import DebeziumEnvelope
from streamdrift.formats.envelope import Envelope, PayloadParser, RecordHeaders, RecordSkipped, Row
from streamdrift.formats.kserve import KServeEnvelope

if TYPE_CHECKING:
    from streamdrift.formats.schema_registry import SchemaRegistryDeserializer


@dataclass(frozen=True)
class RecordReadResult(DecodedBatch):
    """A record can contain any number of events, so ``row_indices`` is sorted but may repeat an index."""

    skipped_counts: Mapping[str, int] = field(default_factory=dict)  # valid records with no event, by cause
    filtered_count: int = 0  # records of other monitors, by topics.filter


@dataclass
class UnwrappedBatch:
    """The rows of a batch of records, before decoding."""

    objects: list[Row] = field(default_factory=list)
    record_indices: list[int] = field(default_factory=list)  # [object] the index of its record
    rejection_causes: dict[int, str] = field(default_factory=dict)  # by record index
    skipped_counts: Counter[str] = field(default_factory=Counter)  # valid records with no event, by cause
    filtered_count: int = 0  # records of other monitors, by topics.filter

    def keep_objects(self, object_indices: Sequence[int]) -> None:
        """Remove all other objects, and count the records that have none left as filtered."""
        previous_record_count = len(set(self.record_indices))
        self.objects = list(map(self.objects.__getitem__, object_indices))
        self.record_indices = list(map(self.record_indices.__getitem__, object_indices))
        self.filtered_count += previous_record_count - len(set(self.record_indices))


class RecordReader:
    """Reads one stream, as ``[format]`` configures it.

    Each record is read independently, so batching, partitioning and restarts cannot change the result.
    """

    def __init__(self, config: Config, stream: StreamKind) -> None:
        self._stream = stream
        self._decoder = EventDecoder(config, stream)
        self._filter = RecordFilter.from_config(config, selects_missing=stream == "labels")
        self._deserializer = _create_deserializer(config.format.registry) if config.format.registry else None
        self._envelope = _create_envelope(config, stream, self.parse_payload)

    @property
    def needs_headers(self) -> bool:
        """Whether the format uses Kafka headers. Only plain JSON does not."""
        return self._deserializer is not None or self._envelope is not None

    def read_batch(
        self,
        payloads: Sequence[bytes | None],
        get_headers: Callable[[], Sequence[RecordHeaders]],
        record_times: IntArray | None,
    ) -> RecordReadResult:
        """Read the records into events. ``get_headers`` is called only if ``needs_headers``.

        ``record_times`` is [record] the timestamp, in microseconds, for events without a time field.
        After a ``RegistryUnavailableError``, the same batch can be read again.
        """
        if not self.needs_headers:
            if self._filter:
                return self._read_selected_payloads(payloads, record_times, self._filter)
            decoded = self._decoder.decode_payloads(payloads, record_times)
            rejected = [self._add_format_hint(record) for record in decoded.rejected]
            return RecordReadResult(decoded.events, decoded.row_indices, rejected)
        unwrapped = self.unwrap_batch(payloads, get_headers())
        record_indices = np.array(unwrapped.record_indices, np.int64)
        object_times = None if record_times is None else record_times[record_indices]
        decoded = self._decoder.decode_objects(unwrapped.objects, object_times)
        decoding_causes = {unwrapped.record_indices[record.row]: record.cause for record in decoded.rejected}
        causes = unwrapped.rejection_causes | decoding_causes
        rejected = [
            self._add_format_hint(RejectedRecord(f"record {row}", causes[row], payloads[row] or b"", row))
            for row in sorted(causes)
        ]
        event_record_indices = record_indices[decoded.row_indices]
        return RecordReadResult(
            decoded.events, event_record_indices, rejected, unwrapped.skipped_counts, unwrapped.filtered_count
        )

    def unwrap_batch(
        self, payloads: Sequence[bytes | None], headers: Sequence[RecordHeaders]
    ) -> UnwrappedBatch:
        """Deserialize each record and unwrap its envelope, if any. Omit the rows of other monitors."""
        unwrapped = UnwrappedBatch()
        with self._deserializer.begin_batch() if self._deserializer else nullcontext():
            for index, (payload, header_list) in enumerate(zip(payloads, headers, strict=True)):
                header_map = {name: value for name, value in header_list or () if value is not None}
                try:
                    if self._envelope:
                        rows = self._envelope.unwrap(payload, header_map)
                    else:
                        rows = [self.parse_payload(payload, header_map)]
                except InvalidRecordError as error:
                    unwrapped.rejection_causes[index] = str(error)
                except RecordSkipped as skip:
                    unwrapped.skipped_counts[str(skip)] += 1
                else:
                    unwrapped.objects += rows
                    unwrapped.record_indices += [index] * len(rows)
        if self._filter:
            unwrapped.keep_objects(self._filter.select_objects(unwrapped.objects).tolist())
        return unwrapped

    def parse_payload(self, payload: bytes | None, headers: Mapping[str, bytes]) -> Row:
        """Return the object in ``payload``, or raise ``InvalidRecordError``."""
        if self._deserializer and payload is not None and len(payload) <= MAX_RECORD_BYTES:
            return self._deserializer.parse_payload(payload, headers)
        # This also rejects tombstones and oversized payloads.
        return _parse_json_object(payload)

    def _read_selected_payloads(
        self, payloads: Sequence[bytes | None], record_times: IntArray | None, record_filter: RecordFilter
    ) -> RecordReadResult:
        """Decode the plain JSON payloads that ``record_filter`` selects. Rows index all of ``payloads``."""
        indices = record_filter.select_payloads(payloads)
        filtered_count = len(payloads) - len(indices)
        if not len(indices):
            return RecordReadResult(EventBatch.concat([]), indices, [], filtered_count=filtered_count)
        selected_payloads = list(map(payloads.__getitem__, indices.tolist()))
        selected_times = None if record_times is None else record_times[indices]
        decoded = self._decoder.decode_payloads(selected_payloads, selected_times)
        rows = indices[[record.row for record in decoded.rejected]].tolist()
        rejected = [
            self._add_format_hint(replace(record, position=f"record {row}", row=row))
            for record, row in zip(decoded.rejected, rows, strict=True)
        ]
        event_record_indices = indices[decoded.row_indices]
        return RecordReadResult(decoded.events, event_record_indices, rejected, filtered_count=filtered_count)

    def _add_format_hint(self, record: RejectedRecord) -> RejectedRecord:
        """If the payload resembles a format that is not enabled, append the setting to the cause."""
        if self._deserializer is None and record.payload.startswith(b"\0\0"):
            hint = "it looks framed for a Schema Registry, so set format.registry.url"
        elif self._envelope is None and b'"after"' in record.payload and b'"op"' in record.payload:
            hint = f'it looks like a Debezium change, so set format.{self._stream} = "debezium"'
        elif self._envelope is None and b'"specversion"' in record.payload:
            hint = f'it looks like a CloudEvent, so set format.{self._stream} = "cloudevents"'
        else:
            return record
        return replace(record, cause=f"{record.cause}; {hint}")


def _parse_json_object(payload: bytes | None) -> Row:
    value = parse_json_record(payload)
    if not isinstance(value, dict):
        raise InvalidRecordError("the record is JSON, but not an object")
    return value


def _create_envelope(config: Config, stream: StreamKind, parse_payload: PayloadParser) -> Envelope | None:
    role_paths = RoleMapper(config, stream).role_paths
    time_field = role_paths.get("time", "")
    match config.format.events if stream == "events" else config.format.labels:
        case "cloudevents":
            return CloudEventsEnvelope(parse_payload, role_paths.get("id", ""), time_field)
        case "debezium":
            label_field = role_paths.get("label", "") if stream == "labels" else ""
            return DebeziumEnvelope(parse_payload, time_field, label_field)
        case "kserve":
            return KServeEnvelope(parse_payload, config.fields, config.format.kserve)
        case "plain":
            return None


def _create_deserializer(settings: RegistrySettings) -> SchemaRegistryDeserializer:
    try:
        # Its dependencies are in the optional "registry" extra.
        from streamdrift.formats.schema_registry import SchemaRegistryDeserializer
    except ImportError as error:
        raise InputError(
            f"[format.registry] needs the registry extra ({error}); "
            'in the streamdrift checkout, run: pip install ".[registry]"'
        ) from None
    return SchemaRegistryDeserializer(settings, _parse_json_object)
