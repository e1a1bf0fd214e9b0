"""The join's hash index, from an id to its positions in the prediction log and the label log.

The table uses open addressing with linear probing. One slot holds both positions, so the cache miss that
dominates a lookup is paid once for both logs. The index is rebuilt from the logs and never stored.
"""

from typing import Any, Literal

import numpy as np

from streamdrift.arrays import AnyArray, HashArray, IntArray, get_read_only_view, jit_compile
from streamdrift.labels.join.columnar_log import ColumnarLog
from streamdrift.labels.tables import Labels, Predictions

type JoinSide = Literal[0, 1]
PREDICTION_SIDE: JoinSide = 0
LABEL_SIDE: JoinSide = 1

# An id of 0 marks an empty slot. ``offsets`` is [side]: the position minus the base position, or 0 for none.
_SLOT_DTYPE = np.dtype([("id", np.uint64), ("offsets", np.int32, 2)])
_PREFETCH_ROWS = 256
_MIN_SLOTS = 1 << 16
# Up to this size memory is cheap, so a rebuilt table is only a quarter full, instead of three fifths.
_MAX_SPARSE_SLOTS = 1 << 22
_MAX_LOAD_FACTOR = 0.75  # linear probing slows sharply above this
_LOOKUP_ONLY = -1  # as ``next_position``: insert nothing


class JoinIndex:
    """Indexes two logs. Append to them only through ``add``; they may be truncated directly."""

    def __init__(self, predictions: ColumnarLog[Predictions], labels: ColumnarLog[Labels]) -> None:
        self._logs: tuple[ColumnarLog[Any], ColumnarLog[Any]] = predictions, labels
        self._slots = np.zeros(0, _SLOT_DTYPE)
        self._occupied_count = len(predictions) + len(labels)  # an upper bound, which sizes the first table
        self._base_positions = 0, 0  # [side]
        self.rebuild()

    def find_positions(self, ids: HashArray) -> IntArray:
        """Return [side, row]: each id's position in that side's log, or -1."""
        return self._probe_ids(PREDICTION_SIDE, ids, _LOOKUP_ONLY)

    def add(self, side: JoinSide, rows: Predictions | Labels) -> IntArray:
        """Append to the log of ``side`` those ``rows`` whose id it does not contain.

        Return [side, row]: what ``find_positions`` would have returned just before each row was added.
        """
        log = self._logs[side]
        max_offset = log.end_position - self._base_positions[side]
        if max(self._occupied_count, max_offset) + len(rows) > _MAX_LOAD_FACTOR * len(self._slots):
            self.rebuild(len(rows))
        positions = self._probe_ids(side, rows.id, log.end_position)
        log.append(rows.filter_rows(positions[side] < 0))
        return positions

    def rebuild(self, extra_capacity: int = 0) -> None:
        """Index the logs' current rows in a new table, sized for ``extra_capacity`` more ids."""
        id_count = min(self._occupied_count, sum(map(len, self._logs))) + extra_capacity
        slot_count = max(_MIN_SLOTS, 5 * id_count // 3, min(4 * id_count, _MAX_SPARSE_SLOTS))
        del self._slots  # free the old table before allocating the new one
        self._slots = np.zeros(slot_count, _SLOT_DTYPE)
        self._occupied_count = 0
        predictions, labels = self._logs
        self._base_positions = predictions.start_position - 1, labels.start_position - 1
        for side in (PREDICTION_SIDE, LABEL_SIDE):
            log = self._logs[side]
            for position, block in log.iter_blocks(0, log.end_position):
                self._probe_ids(side, block.id, position)

    def _probe_ids(self, side: JoinSide, ids: HashArray, next_position: int) -> IntArray:
        # Use the low 32 bits, since sampling by hash makes the high bits non-uniform.
        home_slots = (ids & np.uint64(0xFFFFFFFF)).view(np.int64) * len(self._slots) >> 32
        positions = np.empty((2, len(ids)), np.int64)
        predictions, labels = self._logs
        self._occupied_count += _probe_slots(
            self._slots,
            get_read_only_view(ids),
            home_slots,
            self._base_positions,
            (predictions.start_position, labels.start_position),
            side,
            next_position,
            positions,
        )
        return positions


@jit_compile
def _probe_slots(
    slots: AnyArray,
    ids: HashArray,
    home_slots: IntArray,
    base_positions: tuple[int, int],
    start_positions: tuple[int, int],
    insert_side: int,
    next_position: int,
    positions: IntArray,
) -> int:
    """Write each id's positions to ``positions`` [side, row], with -1 for any before ``start_positions``.

    If ``next_position >= 0``, insert the ids that ``insert_side`` lacks, at consecutive positions from there.
    Return the number of newly occupied slots.
    """
    occupied_count = 0
    for first_row in range(0, len(ids), _PREFETCH_ROWS):
        rows = range(first_row, min(first_row + _PREFETCH_ROWS, len(ids)))
        # Prefetch: no branch depends on these loads, so their cache misses overlap.
        for row in rows:
            positions[0, row] = slots[home_slots[row]]["offsets"][0]
        for row in rows:
            slot_index = home_slots[row]
            while slots[slot_index]["id"] != 0 and slots[slot_index]["id"] != ids[row]:
                slot_index = slot_index + 1 if slot_index + 1 < len(slots) else 0
            slot = slots[slot_index]
            for side in range(2):
                position = base_positions[side] + slot["offsets"][side]
                positions[side, row] = position if position >= start_positions[side] else -1
            if positions[insert_side, row] < 0 and next_position >= 0:
                occupied_count += slot["id"] == 0
                slot["id"] = ids[row]
                slot["offsets"][insert_side] = next_position - base_positions[insert_side]
                next_position += 1
    return occupied_count
