"""Reads records of every released format.

To release a new format: freeze a copy of ``schemas`` here, raise ``FORMAT_VERSION``, write a module like
``format_1_to_2``, and add it to ``_MIGRATION_MODULES``. A released format's schemas never change.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import msgspec

from streamdrift.serialization.framing import FORMAT_VERSION

# By the version that each one reads. They are imported on demand, since most starts need none.
_MIGRATION_MODULES = {1: "format_1_to_2"}


def decode_and_migrate(
    stored_version: int, schema: Any, decode: Callable[[Any], Any], target_version: int = FORMAT_VERSION
) -> Any:
    """Return a record of ``schema`` from bytes of ``stored_version``, which ``decode`` parses by schema."""
    if stored_version >= target_version:
        return decode(schema)
    migration = import_module(f"{__name__}.{_MIGRATION_MODULES[target_version - 1]}")
    previous = decode_and_migrate(
        stored_version, migration.SOURCE_SCHEMAS[schema], decode, target_version - 1
    )
    return msgspec.convert(migration.upgrade_value(previous), schema)
