"""The position of an event in its input, as one integer: a partition and offset, or a file and row.

It is the role ``POSITION_ROLE`` of a batch, so it survives sorting, filtering and serialization.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from streamdrift.arrays import IntArray
from streamdrift.events.batch import EventBatch
from streamdrift.events.column import Column

POSITION_ROLE = "position"
NO_POSITION = -1

# From the lowest bit: the offset or row, the partition or file index, and a flag that is set for a file.
_OFFSET_BITS = 44
_FILE_FLAG = 1 << 62


@dataclass(frozen=True)
class InputNames:
    """The names that positions refer to."""

    topic: str | None = None
    files: Sequence[str] = ()

    def decode_position(self, position: int) -> dict[str, Any]:
        """Return ``topic``, ``partition`` and ``offset``, or ``file`` and ``row``; nothing if unknown."""
        if position == NO_POSITION:
            return {}
        index, offset = divmod(position & ~_FILE_FLAG, 1 << _OFFSET_BITS)
        if position & _FILE_FLAG:
            return {"file": self.files[index], "row": offset} if index < len(self.files) else {}
        return {"topic": self.topic, "partition": index, "offset": offset} if self.topic else {}


def add_kafka_positions(events: EventBatch, partition: int, offsets: IntArray) -> EventBatch:
    """Return ``events`` with their positions. ``offsets`` is [event]."""
    return _add_positions(events, partition << _OFFSET_BITS, offsets)


def add_file_positions(events: EventBatch, file_index: int, row_numbers: IntArray) -> EventBatch:
    """Return ``events`` with their positions. ``row_numbers`` is [event], from 1 for the first record."""
    return _add_positions(events, _FILE_FLAG | file_index << _OFFSET_BITS, row_numbers)


def get_positions(events: EventBatch, rows: IntArray) -> IntArray | None:
    """Return the positions of ``rows``, or None if no event has one."""
    if (column := events.roles.get(POSITION_ROLE)) is None:
        return None
    return column.map_chunks(lambda array: array.to_numpy(), NO_POSITION)[rows]


def _add_positions(events: EventBatch, prefix: int, offsets: IntArray) -> EventBatch:
    if not len(events):
        return events
    positions = np.where(offsets < 1 << _OFFSET_BITS, prefix | offsets.astype(np.int64), NO_POSITION)
    return replace(events, roles={**events.roles, POSITION_ROLE: Column.from_arrow(pa.array(positions))})
