"""Ids that are derived from values alone: no attribute name, field name or compression enters them."""

from typing import Any

import msgspec
import numpy as np
import xxhash

from streamdrift.serialization.binding import map_items, to_record
from streamdrift.serialization.record import Record


def compute_content_id(*values: object) -> str:
    """Return 16 hexadecimal digits for ``values``, which may be anything that can be stored."""
    return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(_strip_names(to_record(values))))


def _strip_names(value: Any) -> Any:
    if isinstance(value, Record):
        return _strip_names(msgspec.structs.astuple(value))
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    return value.item() if isinstance(value, np.generic) else map_items(_strip_names, value)
