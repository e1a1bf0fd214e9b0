"""Sampled rows, each with what it needs to know about the rows before it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from streamdrift.arrays import AnyArray, BoolArray, HashArray, IntArray
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.features import RecentRowsV2

type Float32Array = NDArray[np.float32]

# A row is compared with the previous row of the stream, and with that of each of three kinds of entity.
ENTITY_KEY_COUNT = 4
# A phase is a quarter of a weekday or of a weekend day.
DAILY_PHASE_COUNT = 4
PHASE_COUNT = 2 * DAILY_PHASE_COUNT
HOURS_PER_WEEK = 168

_HOURS = np.arange(HOURS_PER_WEEK)
_PHASE_BY_HOUR = _HOURS % 24 * DAILY_PHASE_COUNT // 24 + DAILY_PHASE_COUNT * (_HOURS >= 5 * 24)


@stored_as(RecentRowsV2)
@dataclass(frozen=True)
class RecentRows:
    """Rows in time order. They stay meaningful when thinned, because each carries its own comparisons."""

    times: IntArray  # [row] microseconds since the epoch
    hashes: HashArray  # [row] as in ``RowSample``
    hours_of_week: IntArray  # [row] in local time, from Monday 00:00
    values: Float32Array  # [row, column] as in ``RowSample``
    previous_values: Float32Array  # [row, column] of the previous row of the stream
    entity_keys: HashArray  # [row, entity key] 0 if the row has no such entity
    # [row, column] bit k: equal to the previous value of entity key k; bit k + 4: both values exist.
    repeat_flags: NDArray[np.uint8]
    is_excluded: BoolArray  # [row, column] the value is neither tested nor part of the baseline

    @staticmethod
    def create_empty(column_count: int) -> RecentRows:
        shape = (0, column_count)
        return RecentRows(
            np.zeros(0, np.int64),
            np.zeros(0, np.uint64),
            np.zeros(0, np.int64),
            np.zeros(shape, np.float32),
            np.zeros(shape, np.float32),
            np.zeros((0, ENTITY_KEY_COUNT), np.uint64),
            np.zeros(shape, np.uint8),
            np.zeros(shape, bool),
        )

    @staticmethod
    def concat(parts: Sequence[RecentRows]) -> RecentRows:
        arrays = zip(*(part._list_arrays() for part in parts), strict=True)
        return RecentRows(*map(np.concatenate, arrays))

    def __len__(self) -> int:
        return len(self.times)

    @property
    def phases(self) -> IntArray:
        return _PHASE_BY_HOUR[self.hours_of_week]

    @property
    def included_values(self) -> Float32Array:
        """``values``, with NaN where they are excluded."""
        return np.where(self.is_excluded, np.float32(np.nan), self.values)

    def set_excluded(self, column: int, is_excluded: BoolArray | bool) -> RecentRows:
        """Return a copy in which ``is_excluded`` [row] is the flag of ``column``."""
        flags = self.is_excluded.copy()
        flags[:, column] = is_excluded
        return replace(self, is_excluded=flags)

    def take(self, rows: IntArray | BoolArray | slice) -> RecentRows:
        return RecentRows(*(array[rows] for array in self._list_arrays()))

    def append_rows(
        self,
        times: IntArray,
        hashes: HashArray,
        hours_of_week: IntArray,
        values: Float32Array,
        entity_keys: HashArray,
        is_excluded: BoolArray,
    ) -> RecentRows:
        """Return these rows followed by the new ones, which are compared with their predecessors."""
        all_values = np.concatenate([self.values, values, np.full_like(values[:1], np.nan)])
        all_keys = np.concatenate([self.entity_keys, entity_keys])
        # [entity key, new row, column]. Index -1 selects the row of NaN.
        previous = all_values[_find_previous_rows(all_keys.T)[:, len(self) :]]
        bits = np.uint8(1) << np.arange(ENTITY_KEY_COUNT, dtype=np.uint8)[:, None, None]
        both_exist = ~(np.isnan(previous) | np.isnan(values))
        flags = ((previous == values) * bits + both_exist * (bits << ENTITY_KEY_COUNT)).sum(0, np.uint8)
        new_rows = RecentRows(
            times, hashes, hours_of_week, values, previous[0], entity_keys, flags, is_excluded
        )
        return RecentRows.concat([self, new_rows])

    def _list_arrays(self) -> list[AnyArray]:
        return list(vars(self).values())


def _find_previous_rows(keys: HashArray) -> IntArray:
    """Return [entity key, row] the last earlier row with the same nonzero key, or -1."""
    order = np.argsort(keys, axis=1, kind="stable")
    key_indices = np.arange(len(keys))[:, None]
    sorted_keys = keys[key_indices, order]
    has_previous = (sorted_keys[:, 1:] == sorted_keys[:, :-1]) & (sorted_keys[:, 1:] != 0)
    previous_rows = np.full(keys.shape, -1)
    previous_rows[key_indices, order[:, 1:]] = np.where(has_previous, order[:, :-1], -1)
    return previous_rows
