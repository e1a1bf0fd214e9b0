"""Compact storage of pane summaries.

Summaries are integer vectors, so the partial summaries of a pane add up exactly, however its events were
batched. Times are integer microseconds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from streamdrift.arrays import AnyArray, CodeArray, IntArray, jit_compile
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.sketches import PaneSummariesV2

# Sparse entries are downcast once this many are buffered. As int64, they would outweigh all the rest.
_MAX_BUFFERED_ENTRIES = 1 << 14
_MAX_DENSE_VALUE = 255


@stored_as(PaneSummariesV2)
@dataclass(frozen=True)
class PaneSummaries:
    """A matrix [row, slot] of summaries in pane order. Several rows may be parts of one pane.

    Most slots are counts that fit in a byte, and are stored densely. Any other value is 0 in
    ``dense_values``, and is stored as an entry in compressed sparse row (CSR) form.
    """

    pane_starts: IntArray  # [row]
    event_counts: IntArray  # [row]
    dense_values: CodeArray  # [row, slot] all slots, or a prefix of them
    sparse_offsets: IntArray  # [row + 1] the index of each row's first entry
    sparse_slots: AnyArray  # [entry]
    sparse_values: AnyArray  # [entry]

    @classmethod
    def from_callback(
        cls,
        pane_starts: IntArray,
        event_counts: IntArray,
        slot_count: int,
        fill_rows: Callable[[int, IntArray], None],
        chunk_cell_count: int,
    ) -> Self:
        """Build summaries in chunks of about ``chunk_cell_count`` cells.

        ``fill_rows(first_row, chunk)`` must add the rows from ``first_row`` on to ``chunk`` [row, slot],
        which is initially zero.
        """
        row_count = len(pane_starts)
        rows_per_chunk = max(min(chunk_cell_count // slot_count, row_count), 1)
        dense_values = np.empty((row_count, slot_count), np.uint8)
        sparse_offsets = np.zeros(row_count + 1, np.int64)
        chunk_buffer = np.zeros((rows_per_chunk, slot_count), np.int64)
        entry_buffer = np.empty((2, _MAX_BUFFERED_ENTRIES + rows_per_chunk * slot_count), np.int64)
        entry_chunks = []
        buffered_count = 0
        for first_row in range(0, row_count, rows_per_chunk):
            if buffered_count > _MAX_BUFFERED_ENTRIES:
                entry_chunks.append(_downcast_entries(*entry_buffer[:, :buffered_count]))
                buffered_count = 0
            chunk = chunk_buffer[: row_count - first_row]
            fill_rows(first_row, chunk)
            buffered_count = _compress_rows(
                chunk, dense_values[first_row:], sparse_offsets[first_row:], entry_buffer, buffered_count
            )
        entry_chunks.append(_downcast_entries(*entry_buffer[:, :buffered_count]))
        sparse_slots = np.concatenate([slots for slots, _ in entry_chunks])
        sparse_values = np.concatenate([values for _, values in entry_chunks])
        return cls(pane_starts, event_counts, dense_values, sparse_offsets, sparse_slots, sparse_values)

    @classmethod
    def from_slot(cls, pane_starts: IntArray, slot: int, values: IntArray) -> Self:
        """Return summaries without events, in which only ``slot`` is set, to ``values`` [row]."""
        row_count = len(pane_starts)
        event_counts = np.zeros(row_count, np.int64)
        dense_values = np.zeros((row_count, 0), np.uint8)
        sparse_offsets = np.arange(row_count + 1)
        sparse_slots, sparse_values = _downcast_entries(np.full(row_count, slot), values)
        return cls(pane_starts, event_counts, dense_values, sparse_offsets, sparse_slots, sparse_values)

    @property
    def slot_count(self) -> int:
        return max(self.dense_values.shape[1], int(self.sparse_slots.max(initial=0)) + 1)

    @property
    def nbytes(self) -> int:
        return self.dense_values.nbytes + self.sparse_slots.nbytes + self.sparse_values.nbytes

    def __len__(self) -> int:
        return len(self.pane_starts)

    def select_time_range(self, start: int, end: int) -> PaneSummaries:
        """Return the rows of the panes that start in [``start``, ``end``)."""
        start_row, end_row = np.searchsorted(self.pane_starts, (start, end))
        return self.slice_rows(start_row, end_row)

    def slice_rows(self, start_row: int, end_row: int) -> PaneSummaries:
        """Return the rows in [``start_row``, ``end_row``), as views."""
        if end_row - start_row == len(self):
            return self
        rows = slice(start_row, end_row)
        entries = slice(self.sparse_offsets[start_row], self.sparse_offsets[end_row])
        return PaneSummaries(
            self.pane_starts[rows],
            self.event_counts[rows],
            self.dense_values[rows],
            self.sparse_offsets[start_row : end_row + 1] - entries.start,
            self.sparse_slots[entries],
            self.sparse_values[entries],
        )


@dataclass(frozen=True)
class CompletePanes:
    """Panes whose partial summaries have all arrived."""

    summaries: Sequence[PaneSummaries]
    start_times: IntArray  # [pane] ascending and distinct
    event_counts: IntArray  # [pane]

    @classmethod
    def from_summaries(cls, parts: Sequence[PaneSummaries]) -> Self:
        parts = [part for part in parts if len(part)]
        empty = np.zeros(0, np.int64)
        row_pane_starts = np.concatenate([empty, *(part.pane_starts for part in parts)])
        row_event_counts = np.concatenate([empty, *(part.event_counts for part in parts)])
        start_times, pane_indices = np.unique(row_pane_starts, return_inverse=True)
        return cls(parts, start_times, np.bincount(pane_indices, row_event_counts).astype(np.int64))

    def __len__(self) -> int:
        return len(self.start_times)

    def select_time_range(self, start: int, end: int) -> CompletePanes:
        """Return the panes that start in [``start``, ``end``)."""
        start_index, end_index = np.searchsorted(self.start_times, (start, end))
        if end_index - start_index == len(self):
            return self
        selections = (part.select_time_range(start, end) for part in self.summaries)
        parts = [selection for selection in selections if len(selection)]
        panes = slice(start_index, end_index)
        return CompletePanes(parts, self.start_times[panes], self.event_counts[panes])

    def accumulate_into(self, sums: IntArray, target_rows: IntArray) -> None:
        """Add the summary of pane k to row ``target_rows[k]`` of ``sums`` [row, slot]."""
        for part in self.summaries:
            rows = target_rows[np.searchsorted(self.start_times, part.pane_starts)]
            _add_rows(
                part.dense_values, part.sparse_offsets, part.sparse_slots, part.sparse_values, rows, sums
            )


def _downcast_entries(slots: IntArray, values: IntArray) -> tuple[AnyArray, AnyArray]:
    """Return copies as uint16 and int32 if they fit, which is nearly always and halves their size."""
    if slots.max(initial=0) < 2**16 and -(2**31) <= values.min(initial=0) <= values.max(initial=0) < 2**31:
        return slots.astype(np.uint16), values.astype(np.int32)
    return slots.astype(np.int32), values.astype(np.int64)


@jit_compile
def _compress_rows(
    chunk: IntArray,  # [row, slot]
    dense_values: CodeArray,  # [row, slot]
    sparse_offsets: IntArray,  # [row + 1] of which the first is already set
    entry_buffer: IntArray,  # [2, entry] slots, then values
    buffered_count: int,
) -> int:
    """Move ``chunk`` into ``dense_values`` and ``entry_buffer``, and reset it to zero.

    Entries are appended after the first ``buffered_count``. Returns the new number of buffered entries.
    """
    entry_count = np.uint64(buffered_count)
    flushed_count = sparse_offsets[0] - buffered_count
    for row in range(len(chunk)):
        for slot in range(chunk.shape[1]):
            # Branchless: the slot is overwritten unless the count advances. Negative values wrap to large.
            entry_buffer[0, entry_count] = slot
            entry_count += np.uint64(np.uint64(chunk[row, slot]) > _MAX_DENSE_VALUE)
        for entry in range(sparse_offsets[row] - flushed_count, np.int64(entry_count)):
            entry_buffer[1, entry] = chunk[row, entry_buffer[0, entry]]
            chunk[row, entry_buffer[0, entry]] = 0
        for slot in range(chunk.shape[1]):
            dense_values[row, slot] = chunk[row, slot]
            chunk[row, slot] = 0
        sparse_offsets[row + 1] = flushed_count + np.int64(entry_count)
    return int(entry_count)


@jit_compile
def _add_rows(
    dense_values: CodeArray,
    sparse_offsets: IntArray,
    sparse_slots: AnyArray,
    sparse_values: AnyArray,
    target_rows: IntArray,
    sums: IntArray,
) -> None:
    """Add row k of the compressed summaries to ``sums[target_rows[k]]``."""
    for row in range(len(target_rows)):
        target = sums[target_rows[row]]
        for slot in range(dense_values.shape[1]):
            target[slot] += dense_values[row, slot]
        for entry in range(np.uint64(sparse_offsets[row]), np.uint64(sparse_offsets[row + 1])):
            target[np.uint32(sparse_slots[entry])] += sparse_values[entry]
