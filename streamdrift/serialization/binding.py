"""Binds runtime classes to their stored schemas, and converts values between the two.

A runtime class declares its schema with ``@stored_as``. Its attributes and the schema's fields must match one
to one, or the import fails. To rename an attribute without changing the stored bytes, map the stored name::

    @stored_as(OutageV2, end="end_time")
    @dataclass
    class Outage:
        start: int
        end_time: int
"""

import dataclasses
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cached_property
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from streamdrift.serialization.record import Record

type Schema = type[Record] | type[Enum]


@dataclasses.dataclass
class Binding:
    runtime_class: Any
    schema: Any
    attribute_names: tuple[str, ...]  # in the order of the schema's fields; empty for an enum

    @cached_property
    def nested_flags(self) -> tuple[bool, ...]:
        """For each field, whether it can hold a record or an enum. Other fields are passed on unvisited."""
        field_types = get_type_hints(self.schema)
        return tuple(_holds_schema(field_types[name]) for name in self.schema.__struct_fields__)


_BY_RUNTIME_CLASS: dict[type, Binding] = {}
_BY_SCHEMA: dict[type, Binding] = {}


def stored_as[T](schema: Schema, /, **attribute_names: str) -> Callable[[type[T]], type[T]]:
    """Bind a dataclass, named tuple or enum to ``schema``. Keywords map stored fields to attributes."""

    def bind(runtime_class: type[T]) -> type[T]:
        stored_names = [attribute_names.get(name, name) for name in _list_member_names(schema)]
        if mismatches := set(stored_names) ^ set(_list_member_names(runtime_class)):
            raise TypeError(
                f"{runtime_class.__name__} and its schema {schema.__name__} differ in {sorted(mismatches)}; "
                "map a renamed attribute in @stored_as, or change the schema and its migration"
            )
        binding = Binding(runtime_class, schema, () if issubclass(schema, Enum) else tuple(stored_names))
        _BY_RUNTIME_CLASS[runtime_class] = _BY_SCHEMA[schema] = binding
        return runtime_class

    return bind


def iter_bindings() -> Iterator[Binding]:
    """Yield the bindings of all runtime classes that have been imported."""
    return iter(_BY_RUNTIME_CLASS.values())


def get_schema(runtime_type: Any) -> Any:
    """Return the schema of a bound class. For a generic class, also map its type arguments."""
    schema = _BY_RUNTIME_CLASS[get_origin(runtime_type) or runtime_type].schema
    arguments = tuple(map(get_schema, get_args(runtime_type)))
    return schema[arguments] if arguments else schema


def to_record(value: Any) -> Any:
    """Return ``value`` with each runtime object replaced by its record. Arrays are shared, not copied."""
    if (binding := _BY_RUNTIME_CLASS.get(type(value))) is None:
        return map_items(to_record, value)
    if isinstance(value, Enum):
        return binding.schema(value.value)
    fields = zip(binding.attribute_names, binding.nested_flags, strict=True)
    return binding.schema(
        *[
            to_record(getattr(value, name)) if is_nested else getattr(value, name)
            for name, is_nested in fields
        ]
    )


def from_record(value: Any) -> Any:
    """Return ``value`` with each record replaced by its runtime object."""
    if (binding := _BY_SCHEMA.get(type(value))) is None:
        return map_items(from_record, value)
    if isinstance(value, Enum):
        return binding.runtime_class(value.value)
    fields = zip(binding.attribute_names, binding.nested_flags, value.__struct_fields__, strict=True)
    return binding.runtime_class(
        **{
            name: from_record(getattr(value, field)) if is_nested else getattr(value, field)
            for name, is_nested, field in fields
        }
    )


def map_items(convert: Callable[[Any], Any], value: Any) -> Any:
    """Apply ``convert`` to the items of a list or tuple, or the values of a dict. Return others unchanged."""
    if type(value) in (list, tuple):
        return type(value)(map(convert, value))
    if isinstance(value, dict):
        return {key: convert(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        raise TypeError(f"{type(value).__name__} has no stored schema; declare one with @stored_as")
    return value


def _list_member_names(cls: Any) -> list[str]:
    if issubclass(cls, Enum):
        return [str(member.value) for member in cls]
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls.__struct_fields__ if issubclass(cls, Record) else cls._fields)


def _holds_schema(annotation: Any) -> bool:
    origin = get_origin(annotation) or annotation
    is_schema = isinstance(origin, TypeVar) or (
        isinstance(origin, type) and issubclass(origin, (Record, Enum))
    )
    return is_schema or any(map(_holds_schema, get_args(annotation)))
