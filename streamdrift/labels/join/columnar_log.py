"""An append-only columnar table that is truncated from the front: the state store of the label join.

Rows are held in immutable blocks, so an incremental snapshot writes only the new blocks. Block boundaries
depend on how the input was batched, so no result may depend on them: a row is addressed by its position,
which is the number of rows appended before it. Times are event time, in microseconds.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import takewhile
from typing import Any

import numpy as np

from streamdrift.arrays import AnyArray, IntArray, find_run_boundaries
from streamdrift.labels.tables import ColumnarTable
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import ColumnarLogV2
from streamdrift.times import MAX_TIMESTAMP

_SMALL_BLOCK_ROWS = 1 << 11
_FULL_BLOCK_ROWS = 1 << 16


@stored_as(ColumnarLogV2)
@dataclass
class ColumnarLog[T: ColumnarTable]:
    """Holds the rows at positions ``[start_position, end_position)``, which need not be in time order."""

    blocks: list[T] = field(default_factory=list)
    block_time_ranges: list[tuple[int, int]] = field(default_factory=list)  # (min time, max time) per block
    start_position: int = 0
    end_position: int = 0

    def __post_init__(self) -> None:
        # Deserialized blocks are writable and share no memory.
        self.blocks[:] = map(_freeze_block, self.blocks)

    def __len__(self) -> int:
        return self.end_position - self.start_position

    def append(self, rows: T) -> None:
        self.end_position += len(rows)
        for offset in range(0, len(rows), _FULL_BLOCK_ROWS):
            block = rows[offset : offset + _FULL_BLOCK_ROWS]
            self.block_time_ranges.append((int(block.time.min()), int(block.time.max())))
            self.blocks.append(_freeze_block(block))
            self._merge_trailing_blocks()

    def drop_before(self, position: int) -> None:
        """Advance ``start_position`` to ``position``, and free the blocks that lie entirely before it."""
        self.start_position = min(max(self.start_position, position), self.end_position)
        block_ends = self._compute_block_boundaries()[1:]
        dropped_count = int(np.searchsorted(block_ends, self.start_position, side="right"))
        del self.blocks[:dropped_count]
        del self.block_time_ranges[:dropped_count]

    def find_position(self, time: int) -> int:
        """Return the position of the first row at or after ``time``, or ``end_position`` if there is none."""
        for position, block in self._iter_overlapping_blocks(time, MAX_TIMESTAMP):
            is_at_or_after = block.time >= time
            if is_at_or_after.any():
                return position + int(is_at_or_after.argmax())
        return self.end_position

    def iter_time_range(self, start: int, end: int) -> Iterator[T]:
        """Yield the rows whose time is in ``[start, end)``, as non-empty tables in log order."""
        for _, block in self._iter_overlapping_blocks(start, end):
            if rows := block.filter_rows((block.time >= start) & (block.time < end)):
                yield rows

    def iter_blocks(self, start: int, end: int) -> Iterator[tuple[int, T]]:
        """Yield ``(position of the first row, rows)`` per block, for the positions in ``[start, end)``."""
        start = max(start, self.start_position)
        boundaries = self._compute_block_boundaries()
        first_block_index = int(np.searchsorted(boundaries, start, side="right")) - 1
        for block_index in range(first_block_index, len(self.blocks)):
            block_start = int(boundaries[block_index])
            position = max(block_start, start)
            if position >= end:
                return
            yield position, self.blocks[block_index][position - block_start : end - block_start]

    def slice(self, start: int, end: int) -> T:
        """Return the rows at positions ``[start, end)``. The log must hold at least one block."""
        blocks = [block for _, block in self.iter_blocks(start, end)]
        return self.blocks[0].concat(blocks or [self.blocks[0][:0]])

    def take(self, positions: IntArray) -> T:
        """Return the rows at ``positions``, which must not be empty, in that order."""
        # Fast path: positions are consecutive when labels arrive in the order of their predictions.
        if (np.diff(positions) == 1).all():
            return self.slice(int(positions[0]), int(positions[-1]) + 1)
        boundaries = self._compute_block_boundaries()
        block_indices = (np.searchsorted(boundaries, positions, side="right") - 1).astype(np.uint16)
        order = np.argsort(block_indices, kind="stable")
        tables = []
        for group in np.split(order, find_run_boundaries(block_indices[order])[1:-1]):
            block_index = block_indices[group[0]]
            tables.append(self.blocks[block_index][positions[group] - boundaries[block_index]])
        if len(tables) == 1:
            return tables[0]
        inverse_order = np.empty_like(order)
        inverse_order[order] = np.arange(len(order))
        return tables[0].concat(tables)[inverse_order]

    def filter_by_id_hash(self, max_id_hash: int) -> None:
        """Keep the rows with ``id <= max_id_hash``. Positions change, so any index must be rebuilt."""
        old_blocks = [block for _, block in self.iter_blocks(self.start_position, self.end_position)]
        self.blocks = []
        self.block_time_ranges = []
        self.start_position = self.end_position
        # Release one block at a time, so that the old and the new log are never both in memory.
        while old_blocks:
            block = old_blocks.pop(0)
            self.append(block[block.id <= max_id_hash])

    def _merge_trailing_blocks(self) -> None:
        """Merge small blocks with predecessors that are no larger, as a binary counter carries.

        The next snapshot must write every merged row again. To limit this write amplification, medium
        blocks are merged only once, when they add up to a full block.
        """
        merge_count = 1
        row_count = len(self.blocks[-1])
        while merge_count < len(self.blocks):
            previous_size = len(self.blocks[-merge_count - 1])
            if not previous_size <= row_count < _SMALL_BLOCK_ROWS:
                break
            merge_count += 1
            row_count += previous_size
        partial_sizes = list(takewhile(lambda size: size < _FULL_BLOCK_ROWS, map(len, reversed(self.blocks))))
        if sum(partial_sizes) >= _FULL_BLOCK_ROWS:
            merge_count = len(partial_sizes)
        if merge_count > 1:
            min_times, max_times = zip(*self.block_time_ranges[-merge_count:], strict=True)
            self.block_time_ranges[-merge_count:] = [(min(min_times), max(max_times))]
            self.blocks[-merge_count:] = [_freeze_block(self.blocks[-1].concat(self.blocks[-merge_count:]))]

    def _iter_overlapping_blocks(self, start_time: int, end_time: int) -> Iterator[tuple[int, T]]:
        """Yield ``(position, retained rows)`` for each block that overlaps ``[start_time, end_time)``."""
        boundaries = self._compute_block_boundaries().tolist()
        blocks = zip(self.blocks, boundaries, self.block_time_ranges, strict=False)
        for block, block_start, (min_time, max_time) in blocks:
            if min_time < end_time and max_time >= start_time:
                position = max(block_start, self.start_position)
                yield position, block[position - block_start :]

    def _compute_block_boundaries(self) -> IntArray:
        """Return the position of each block's first row, followed by ``end_position``."""
        offsets = np.cumsum([0, *map(len, self.blocks)])
        return offsets + (self.end_position - offsets[-1])


def _freeze_block[T: ColumnarTable](block: T) -> T:
    """Return ``block`` read-only. Full blocks share the memory of constant columns, such as the weight."""
    columns = block.get_columns() if len(block) >= _FULL_BLOCK_ROWS else {}
    shared_columns = {
        name: _get_constant_column(column[:1].tobytes(), column.dtype)[: len(block)]
        for name, column in columns.items()
        if column.ndim == 1 and column[0] == column[-1] and (column == column[0]).all()
    }
    return (replace(block, **shared_columns) if shared_columns else block).freeze()


@lru_cache(maxsize=16)
def _get_constant_column(value: bytes, dtype: np.dtype[Any]) -> AnyArray:
    """Return ``value`` repeated to the maximum length of a merged block."""
    return np.frombuffer(value * 2 * _FULL_BLOCK_ROWS, dtype)
