"""Every stored schema requires all its fields, and has the types of the runtime class that is bound to it."""

import importlib
import pkgutil
from typing import Literal, TypeAliasType, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
import pytest

from streamdrift import serialization
from streamdrift.serialization.binding import iter_bindings
from streamdrift.serialization.record import Record

for module_name in ("streamdrift.api", "streamdrift.kafka.worker"):
    importlib.import_module(module_name)
BINDINGS = [binding for binding in iter_bindings() if binding.schema.__module__.startswith("streamdrift.")]
SCHEMAS_BY_CLASS = {binding.runtime_class: binding.schema for binding in BINDINGS}


def normalize_type(annotation):
    """Return a comparable form, with aliases expanded and runtime classes replaced by their schemas."""
    origin = get_origin(annotation) or annotation
    if isinstance(origin, TypeAliasType):
        return normalize_type(origin.__value__)
    if isinstance(origin, TypeVar):
        return TypeVar
    if origin is np.ndarray:
        return origin
    arguments = get_args(annotation)
    return SCHEMAS_BY_CLASS.get(origin, origin), arguments if origin is Literal else tuple(
        map(normalize_type, arguments)
    )


@pytest.mark.parametrize(
    "binding", [binding for binding in BINDINGS if binding.attribute_names], ids=lambda b: b.schema.__name__
)
def test_field_types_match_the_runtime_class(binding):
    stored_types, runtime_types = get_type_hints(binding.schema), get_type_hints(binding.runtime_class)
    for field, attribute in zip(binding.schema.__struct_fields__, binding.attribute_names, strict=True):
        assert normalize_type(stored_types[field]) == normalize_type(runtime_types[attribute]), field


def test_no_schema_has_a_default_and_each_current_one_is_bound():
    modules = pkgutil.walk_packages(serialization.__path__, "streamdrift.serialization.")
    classes = {
        value
        for module in modules
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, type) and issubclass(value, Record)
    }
    assert [schema for schema in classes if schema.__struct_defaults__] == []
    current = {schema for schema in classes if ".schemas." in schema.__module__}
    assert len(current) > 100
    assert current <= set(SCHEMAS_BY_CLASS.values())
