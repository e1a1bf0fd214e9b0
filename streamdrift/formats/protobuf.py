"""Deserializes Protobuf messages with descriptors from the Schema Registry, without generated code.

Protobuf's JSON mapping is not used. It omits an unset field, which would look like a removed feature, and
writes 64-bit integers and NaN as strings. Here an unset field is None, and numbers stay numbers.
"""

import base64
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import repeat
from typing import Any

# This import also registers the definitions that a registry omits: google/* and confluent/*.
from confluent_kafka.schema_registry.common.protobuf import protobuf_to_decimal
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import Message

from streamdrift.events.field_collector import InvalidRecordError
from streamdrift.formats.envelope import Row

_ROOT_FILE_NAME = "streamdrift/root.proto"
_MESSAGE_TYPE_CACHE_SIZE = 4096
_MAX_DECIMAL_BYTES = 64
# Replaces a value that cannot be converted, so that the rest of its record is kept.
_INVALID_VALUE = "invalid"

type _ValueConverter = Callable[[Any], Any]


def create_protobuf_reader(
    encoded_schema: str, imported_schemas: Mapping[str, str]
) -> Callable[[bytes, tuple[int, ...]], Row]:
    """Return a function that deserializes one record body, given its message path.

    Each schema is a base64 ``FileDescriptorProto``, and ``imported_schemas`` is keyed by file name. A message
    path has the index of the message type at each level of nesting. Both this function and the reader raise
    ``InvalidRecordError``.
    """
    pool = descriptor_pool.DescriptorPool()
    try:
        encoded_files = {**imported_schemas, _ROOT_FILE_NAME: encoded_schema}
        root_file = _add_file(pool, _ROOT_FILE_NAME, encoded_files, set())
    except Exception as error:  # base64, the parser and the pool have no common exception type
        raise InvalidRecordError(f"the record's Protobuf schema cannot be used: {error}") from None

    @lru_cache(_MESSAGE_TYPE_CACHE_SIZE)
    def get_message_class(message_path: tuple[int, ...]) -> type[Message]:
        name_parts = [root_file.package] if root_file.package else []
        message_types = root_file.message_type
        for index in message_path:
            if not 0 <= index < len(message_types):
                raise InvalidRecordError("the Protobuf message index names no message of its schema")
            name_parts.append(message_types[index].name)
            message_types = message_types[index].nested_type
        return message_factory.GetMessageClass(pool.FindMessageTypeByName(".".join(name_parts)))

    def read_body(body: bytes, message_path: tuple[int, ...]) -> Row:
        message_class = get_message_class(message_path)
        try:
            return _convert_message(message_class.FromString(body))
        except Exception as error:
            raise InvalidRecordError(f"not valid Protobuf for its schema ({type(error).__name__})") from None

    return read_body


def _add_file(
    pool: descriptor_pool.DescriptorPool, name: str, encoded_files: Mapping[str, str], added_names: set[str]
) -> FileDescriptorProto:
    """Add the file ``name`` to ``pool``, after its dependencies. The default pool has the standard files."""
    added_names.add(name)
    if name in encoded_files:
        file = FileDescriptorProto.FromString(base64.b64decode(encoded_files[name], validate=True))
        file.name = name
    else:
        file = FileDescriptorProto.FromString(descriptor_pool.Default().FindFileByName(name).serialized_pb)
    for dependency in file.dependency:
        if dependency not in added_names:
            _add_file(pool, dependency, encoded_files, added_names)
    pool.Add(file)
    return file


def _convert_message(message: Message) -> Row:
    return _create_message_converter(message.DESCRIPTOR)(message)


@lru_cache(_MESSAGE_TYPE_CACHE_SIZE)
def _create_message_converter(descriptor: Descriptor) -> Callable[[Message], Row]:
    converters = {field: _create_field_converter(field) for field in descriptor.fields}
    scalar_fields = [field for field, convert in converters.items() if convert is _identity]
    scalar_names = [field.name for field in scalar_fields]
    optional_scalars = [(field.name, field.default_value) for field in scalar_fields if field.has_presence]
    converted_fields = [
        (field.name, field.has_presence, convert)
        for field, convert in converters.items()
        if convert is not _identity
    ]

    def convert_message(message: Message) -> Row:
        row = dict(zip(scalar_names, map(getattr, repeat(message), scalar_names), strict=True))
        for name, default in optional_scalars:
            # ``HasField`` is slow, so it is called only if the value equals the default, or that is NaN.
            if (row[name] == default or default != default) and not message.HasField(name):
                row[name] = None
        for name, has_presence, convert in converted_fields:
            is_unset = has_presence and not message.HasField(name)
            row[name] = None if is_unset else convert(getattr(message, name))
        return row

    return convert_message


def _create_field_converter(field: FieldDescriptor) -> _ValueConverter:
    """Return the converter of a whole field, which may be a map or repeated."""
    if field.message_type and field.message_type.GetOptions().map_entry:
        convert = _create_value_converter(field.message_type.fields_by_name["value"])
        return lambda entries: {str(key): convert(value) for key, value in entries.items()}
    convert = _create_value_converter(field)
    if field.is_repeated:
        return list if convert is _identity else lambda values: [convert(value) for value in values]
    return convert


def _create_value_converter(field: FieldDescriptor) -> _ValueConverter:
    """Return the converter of one value of ``field``. That of a scalar is ``_identity``."""
    if field.enum_type:
        names_by_number = {value.number: value.name for value in field.enum_type.values}
        return lambda number: names_by_number.get(number, str(number))
    if not field.message_type:
        return _identity
    if field.message_type.file.name == "google/protobuf/wrappers.proto":
        return lambda wrapper: wrapper.value
    if field.message_type.full_name == "confluent.type.Decimal":
        return _convert_decimal
    if field.message_type.full_name.startswith("google.protobuf."):
        return _convert_well_known_type
    return _convert_message


def _convert_decimal(message: Any) -> Any:
    return protobuf_to_decimal(message) if len(message.value) <= _MAX_DECIMAL_BYTES else _INVALID_VALUE


def _convert_well_known_type(message: Message) -> Any:
    """Convert a Timestamp, Duration or Struct by its JSON mapping, which fails if it is out of range."""
    try:
        return json_format.MessageToDict(message)
    except json_format.Error, ValueError, TypeError:
        return _INVALID_VALUE


def _identity(value: Any) -> Any:
    return value
