"""Deserializes payloads in the Confluent Schema Registry wire format.

A payload, or its SCHEMA_ID_HEADER, starts with a prefix: a magic byte, the schema's id or GUID and, for
Protobuf, the message path (the indices of the message type in its file).

Confluent's client makes the HTTP requests. Its deserializers are not used: the one for Protobuf needs
generated classes, and none distinguishes a registry outage from an invalid record.
"""

import io
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from cachetools import LRUCache
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError
from confluent_kafka.schema_registry.serde import SchemaId

from streamdrift.config.formats import RegistrySettings
from streamdrift.config.secrets import read_secret
from streamdrift.errors import InputError
from streamdrift.events.field_collector import InvalidRecordError
from streamdrift.formats import RegistryUnavailableError
from streamdrift.formats.avro import create_avro_reader
from streamdrift.formats.envelope import Row
from streamdrift.formats.protobuf import create_protobuf_reader

SCHEMA_ID_HEADER = "__value_schema_id"

# By magic byte: that byte plus a 4-byte id, or plus a 16-byte GUID.
_ID_PREFIX_BYTES = {b"\0": 5, b"\1": 17}
# Enough for the path of a Protobuf message that is nested far deeper than a record may be.
_MAX_PROTOBUF_PREFIX_BYTES = 256
_MAX_SCHEMA_ID = 2**31 - 1
_SCHEMA_NOT_FOUND_ERROR_CODE = 40403
_READER_CACHE_SIZE = 1000
_REQUEST_TIMEOUT_SECONDS = 4
# The total for one batch's lookups. After it, control returns to the worker, which retries the batch.
_BATCH_LOOKUP_TIMEOUT_SECONDS = 4
# The registry's ``format`` parameter that returns a Protobuf schema as a base64 FileDescriptorProto.
_SERIALIZED_FORMAT = "serialized"

# Takes a payload without its prefix, and the message path, which is empty except for Protobuf.
type _BodyReader = Callable[[bytes, tuple[int, ...]], Row]


class _ResolvedPrefix(NamedTuple):
    prefix: bytes
    read_body: _BodyReader
    message_path: tuple[int, ...]


class SchemaRegistryDeserializer:
    """Deserializes Avro, Protobuf and JSON Schema payloads, and caches a reader for each schema.

    ``parse_json`` parses the payloads that have a JSON schema, or no schema id.
    """

    def __init__(self, settings: RegistrySettings, parse_json: Callable[[bytes], Row]) -> None:
        self._url = settings.url
        self._parse_json = parse_json
        # A client caches each schema in the format of its first request, so there is one client per format.
        self._clients = {
            schema_format: _create_client(settings) for schema_format in (None, _SERIALIZED_FORMAT)
        }
        # Both are keyed by id prefix: the magic byte and the id or GUID.
        self._readers: LRUCache[bytes, tuple[str, _BodyReader]] = LRUCache(_READER_CACHE_SIZE)
        self._schema_errors: dict[bytes, str] = {}
        self._last_resolved: _ResolvedPrefix | None = None
        self._remaining_lookup_seconds: float = _BATCH_LOOKUP_TIMEOUT_SECONDS

    @contextmanager
    def begin_batch(self) -> Iterator[None]:
        """Scope one attempt to read a batch, with its own lookup timeout.

        Schema errors are cached until an attempt completes, and no longer: an id may be registered later.
        """
        self._remaining_lookup_seconds = _BATCH_LOOKUP_TIMEOUT_SECONDS
        yield
        self._schema_errors.clear()

    def parse_payload(self, payload: bytes, headers: Mapping[str, bytes]) -> Row:
        """Return the object in ``payload``, or raise ``InvalidRecordError`` or ``RegistryUnavailableError``.

        A payload without a schema id is parsed as JSON, so a topic can be read during a format migration.
        """
        id_header = headers.get(SCHEMA_ID_HEADER)
        prefixed_data = id_header or payload
        # Prefixes are self-delimiting, so data that starts with the previous prefix has exactly that prefix.
        if not (self._last_resolved and prefixed_data.startswith(self._last_resolved.prefix)):
            if prefixed_data[:1] not in _ID_PREFIX_BYTES:
                return self._parse_json(payload)
            self._last_resolved = self._resolve_prefix(prefixed_data)
        prefix, read_body, message_path = self._last_resolved
        return read_body(payload if id_header else payload[len(prefix) :], message_path)

    def _resolve_prefix(self, prefixed_data: bytes) -> _ResolvedPrefix:
        id_length = _ID_PREFIX_BYTES[prefixed_data[:1]]
        if len(prefixed_data) < id_length:
            raise InvalidRecordError("the schema id is truncated")
        schema_type, read_body = self._get_reader(prefixed_data[:id_length])
        if schema_type != "PROTOBUF":
            return _ResolvedPrefix(prefixed_data[:id_length], read_body, ())
        message_path, prefix_length = _parse_message_path(prefixed_data)
        return _ResolvedPrefix(prefixed_data[:prefix_length], read_body, message_path)

    def _get_reader(self, id_prefix: bytes) -> tuple[str, _BodyReader]:
        """Return the schema's type and reader, from the cache or else from the registry."""
        if cached := self._readers.get(id_prefix):
            return cached
        if id_prefix not in self._schema_errors:
            if self._remaining_lookup_seconds <= 0:
                raise RegistryUnavailableError(f"still looking up schemas at the Schema Registry {self._url}")
            start_time = time.monotonic()
            try:
                self._readers[id_prefix] = self._create_reader(id_prefix)
                return self._readers[id_prefix]
            except InvalidRecordError as error:
                self._schema_errors[id_prefix] = str(error)
            finally:
                self._remaining_lookup_seconds -= time.monotonic() - start_time
        raise InvalidRecordError(self._schema_errors[id_prefix])

    def _create_reader(self, id_prefix: bytes) -> tuple[str, _BodyReader]:
        schema = self._fetch_schema(id_prefix, None)
        schema_type = schema.schema_type or "AVRO"
        if schema_type == "JSON":
            return schema_type, lambda body, _: self._parse_json(body)
        if schema_type == "AVRO":
            imports = self._fetch_imports(schema, None, {})
            return schema_type, create_avro_reader(schema.schema_str or "", list(imports.values()))
        if schema_type == "PROTOBUF":
            schema = self._fetch_schema(id_prefix, _SERIALIZED_FORMAT)
            imports = self._fetch_imports(schema, _SERIALIZED_FORMAT, {})
            return schema_type, create_protobuf_reader(schema.schema_str or "", imports)
        raise InvalidRecordError(f"schemas of type {schema_type} are not supported")

    def _fetch_schema(self, id_prefix: bytes, schema_format: str | None) -> Schema:
        client = self._clients[schema_format]
        schema_id = SchemaId("")
        schema_id.from_bytes(io.BytesIO(id_prefix))
        not_found = InvalidRecordError(f"the Schema Registry has no schema {schema_id.guid or schema_id.id}")
        if schema_id.id is not None and not 0 < schema_id.id <= _MAX_SCHEMA_ID:
            raise not_found
        with self._translate_request_errors():
            try:
                if schema_id.id is None:
                    schema = client.get_schema_by_guid(str(schema_id.guid), fmt=schema_format)
                else:
                    schema = client.get_schema(schema_id.id, fmt=schema_format)
                return _validate_schema(schema, client)
            except SchemaRegistryError as error:
                # Any other 404 means a wrong URL, except that older registries have no endpoint for GUIDs.
                is_guid_not_found = schema_id.guid and error.http_status_code == 404
                if error.error_code != _SCHEMA_NOT_FOUND_ERROR_CODE and not is_guid_not_found:
                    raise
        raise not_found

    def _fetch_imports(
        self, schema: Schema, schema_format: str | None, imports: dict[str, str]
    ) -> dict[str, str]:
        """Add the transitive references of ``schema`` to ``imports`` in dependency order, and return it."""
        client = self._clients[schema_format]
        for reference in schema.references or ():
            if (name := str(reference.name)) not in imports:
                with self._translate_request_errors():
                    version = reference.version or -1  # -1 is the latest
                    registered = client.get_version(
                        str(reference.subject), version, deleted=True, fmt=schema_format
                    )
                    imported_schema = _validate_schema(registered.schema, client)
                self._fetch_imports(imported_schema, schema_format, imports)
                imports[name] = imported_schema.schema_str or ""
        return imports

    @contextmanager
    def _translate_request_errors(self) -> Iterator[None]:
        """Raise ``RegistryUnavailableError`` for any exception."""
        try:
            yield
        except SchemaRegistryError as error:
            status = error.http_status_code
            hint = "its credentials" if status in (401, 403) else "that it is up, and format.registry.url"
            raise RegistryUnavailableError(
                f"the Schema Registry {self._url} answered with HTTP status {status}; check {hint}"
            ) from None
        except Exception as error:  # the client propagates the exceptions of its HTTP library and JSON parser
            raise RegistryUnavailableError(
                f"no valid response from the Schema Registry {self._url} ({type(error).__name__}: {error}); "
                "check that it is up, and format.registry.url"
            ) from None


def _validate_schema(schema: Schema, client: SchemaRegistryClient) -> Schema:
    """Return ``schema``, or raise ``ValueError`` if it has no text.

    The client accepts any JSON object as a schema, such as a proxy's status, and would cache it permanently.
    """
    if schema.schema_str is None:
        client.clear_caches()
        raise ValueError("the response contains no schema")
    return schema


def _parse_message_path(prefixed_data: bytes) -> tuple[tuple[int, ...], int]:
    """Return the Protobuf message path, and the length of the whole prefix in bytes."""
    schema_id = SchemaId("PROTOBUF")
    try:
        stream = schema_id.from_bytes(io.BytesIO(prefixed_data[:_MAX_PROTOBUF_PREFIX_BYTES]))
    except Exception:
        raise InvalidRecordError("the Protobuf message index is malformed") from None
    return tuple(schema_id.message_indexes or ()), stream.tell()


def _create_client(settings: RegistrySettings) -> SchemaRegistryClient:
    options: dict[str, Any] = {"url": settings.url, "timeout": _REQUEST_TIMEOUT_SECONDS, "max.retries": 0}
    pem_paths = {"ca": settings.ca, "certificate": settings.certificate, "key": settings.key}
    options |= {f"ssl.{name}.location": str(path) for name, path in pem_paths.items() if path}
    if settings.username:
        password = read_secret(settings.password, settings.password_file)
        options["basic.auth.user.info"] = f"{settings.username}:{password}"
    try:
        client = SchemaRegistryClient(options)
    except OSError as error:
        path_list = ", ".join(str(path) for path in pem_paths.values() if path)
        raise InputError(
            f"cannot use the PEM files in [format.registry] ({path_list}): {error.strerror}"
        ) from None
    # As the Kafka clients do, accept a CA without the keyUsage extension. The client has no option for it.
    client._rest_client.verify.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return client
