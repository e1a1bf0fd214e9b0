"""Buffers out-of-order rows until the watermark passes their event time."""

import bisect
from dataclasses import dataclass, field

import numpy as np

from streamdrift.labels.tables import ColumnarTable
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import ReorderBufferV2
from streamdrift.times import MAX_TIMESTAMP


@stored_as(ReorderBufferV2)
@dataclass
class ReorderBuffer[T: ColumnarTable]:
    """Accepts rows in any order and releases them in time order. Times are in microseconds."""

    batches: list[T] = field(default_factory=list)  # each sorted by time; the list is sorted by first time

    def add(self, rows: T | None) -> None:
        if not rows:
            return
        if not np.all(rows.time[1:] >= rows.time[:-1]):
            rows = rows[np.argsort(rows.time, kind="stable")]
        bisect.insort(self.batches, rows, key=_get_first_time)

    def get_min_time(self) -> int:
        """Return the earliest buffered time, or ``MAX_TIMESTAMP`` if the buffer is empty."""
        return _get_first_time(self.batches[0]) if self.batches else MAX_TIMESTAMP

    def pop_before(self, end_time: int) -> T | None:
        """Remove and return the rows before ``end_time``, in an order independent of their arrival."""
        due_count = bisect.bisect_left(self.batches, end_time, key=_get_first_time)
        if not due_count:
            return None
        due_batches = self.batches[:due_count]
        self.batches = self.batches[due_count:]
        released = []
        for batch in due_batches:
            split_index = int(np.searchsorted(batch.time, end_time))
            released.append(batch[:split_index])
            if split_index < len(batch):
                bisect.insort(self.batches, batch[split_index:], key=_get_first_time)
        return released[0].concat(released).sort_rows()


def _get_first_time(rows: ColumnarTable) -> int:
    return int(rows.time[0])
