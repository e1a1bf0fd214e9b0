"""Counting of events with a recently seen id, in bounded memory.

Id hashes are kept in two generations, each indexed by an open-addressing hash table. The generations rotate
only between panes, so a pane's duplicate count does not depend on the order of its events.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from streamdrift.arrays import (
    AnyArray,
    HashArray,
    IntArray,
    find_run_boundaries,
    get_read_only_view,
    jit_compile,
)
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.sketches import DuplicateCounterStateV2, PaneIdsV2
from streamdrift.sketches.slots import DUPLICATE_COUNT_SLOT, ID_COUNT_SLOT
from streamdrift.sketches.summaries import PaneSummaries

# At least this many of the latest ids are retained. It is also the maximum that is read from one pane.
GENERATION_SIZE = 1 << 18

# A generation holds fewer than 2 * GENERATION_SIZE ids, so its table's load factor stays under one half.
_TABLE_SIZE = 4 * GENERATION_SIZE

# A hash table and the id hashes. The table holds 1-based indices into the hashes, which take half the
# memory of the hashes themselves. 0 marks an empty bucket.
type _Generation = tuple[AnyArray, HashArray]


@stored_as(PaneIdsV2)
@dataclass(frozen=True)
class PaneIds:
    """The id hash of each event, with the start time of its pane."""

    pane_starts: IntArray  # [event] ascending
    id_hashes: HashArray  # [event]

    def __len__(self) -> int:
        return len(self.id_hashes)

    def select_time_range(self, start: int, end: int) -> PaneIds:
        """Return the ids of the panes that start in [``start``, ``end``)."""
        start_index, end_index = np.searchsorted(self.pane_starts, (start, end))
        if end_index - start_index == len(self):
            return self
        return PaneIds(self.pane_starts[start_index:end_index], self.id_hashes[start_index:end_index])


@stored_as(DuplicateCounterStateV2)
@dataclass
class DuplicateCounterState:
    """The retained id hashes. The hash tables are rebuilt from them."""

    previous_generation: HashArray = field(default_factory=lambda: np.zeros(0, np.uint64))
    current_generation: HashArray = field(default_factory=lambda: np.zeros(2 * GENERATION_SIZE, np.uint64))
    current_id_count: int = 0  # the length of the used prefix of ``current_generation``


class DuplicateCounter:
    """Counts duplicate ids per pane, and updates ``state`` in place."""

    def __init__(self, state: DuplicateCounterState) -> None:
        self._state = state
        self._previous_table = _build_table(state.previous_generation)
        self._current_table = _build_table(state.current_generation[: state.current_id_count])

    def count_duplicates(self, parts: Sequence[PaneIds]) -> list[PaneSummaries]:
        """Return summaries of the id count and of the duplicate count per pane, or [] if there are no ids.

        Together, ``parts`` must hold complete panes.
        """
        if not any(map(len, parts)):
            return []
        event_pane_starts, id_hashes = _merge_by_pane(parts)
        pane_offsets = find_run_boundaries(event_pane_starts)
        duplicate_flags = np.zeros(len(id_hashes), np.int64)
        start = 0
        while start < len(id_hashes):
            # Insert up to the first pane boundary at which the current generation is full.
            remaining_capacity = GENERATION_SIZE - self._state.current_id_count
            end = pane_offsets[np.searchsorted(pane_offsets[:-1], start + remaining_capacity)]
            self._append_ids(id_hashes[start:end], duplicate_flags[start:end])
            if self._state.current_id_count >= GENERATION_SIZE:
                self._rotate_generations()
            start = end
        pane_starts = event_pane_starts[pane_offsets[:-1]]
        duplicate_counts = np.add.reduceat(duplicate_flags, pane_offsets[:-1])
        return [
            PaneSummaries.from_slot(pane_starts, ID_COUNT_SLOT, np.diff(pane_offsets)),
            PaneSummaries.from_slot(pane_starts, DUPLICATE_COUNT_SLOT, duplicate_counts),
        ]

    def _append_ids(self, id_hashes: HashArray, duplicate_flags: IntArray) -> None:
        """Add ``id_hashes`` to the current generation, and set ``duplicate_flags`` for those seen before."""
        state = self._state
        first_index = state.current_id_count
        state.current_generation[first_index : first_index + len(id_hashes)] = id_hashes
        previous = (self._previous_table, get_read_only_view(state.previous_generation))
        current = (self._current_table, get_read_only_view(state.current_generation))
        _probe_and_insert(previous, current, first_index, duplicate_flags)
        state.current_id_count += len(id_hashes)

    def _rotate_generations(self) -> None:
        state = self._state
        state.previous_generation = state.current_generation[: state.current_id_count].copy()
        state.previous_generation.flags.writeable = False
        state.current_id_count = 0
        self._previous_table, self._current_table = self._current_table, self._previous_table
        self._current_table.fill(0)


def _build_table(id_hashes: HashArray) -> AnyArray:
    table = np.zeros(_TABLE_SIZE, np.uint32)
    if len(id_hashes):
        generation = (table, get_read_only_view(id_hashes))
        _probe_and_insert(generation, generation, 0, np.empty(len(id_hashes), np.int64))
    return table


def _merge_by_pane(parts: Sequence[PaneIds]) -> tuple[IntArray, HashArray]:
    """Return the pane starts and id hashes of ``parts`` in pane order, at most GENERATION_SIZE per pane."""
    pane_starts = np.concatenate([part.pane_starts for part in parts])
    id_hashes = np.concatenate([part.id_hashes for part in parts])
    if (pane_starts[1:] < pane_starts[:-1]).any():
        order = np.argsort(pane_starts, kind="stable")
        pane_starts = pane_starts[order]
        id_hashes = id_hashes[order]
    if (pane_starts[GENERATION_SIZE:] == pane_starts[:-GENERATION_SIZE]).any():
        # A pane has too many ids. Keep its smallest hashes, which do not depend on the arrival order.
        order = np.lexsort((id_hashes, pane_starts))
        ranks_in_pane = np.arange(len(order)) - np.searchsorted(pane_starts[order], pane_starts[order])
        kept_indices = order[ranks_in_pane < GENERATION_SIZE]
        return pane_starts[kept_indices], id_hashes[kept_indices]
    return pane_starts, id_hashes


@jit_compile
def _probe_and_insert(
    previous: _Generation, current: _Generation, first_index: int, duplicate_flags: IntArray
) -> None:
    """Insert the hashes of ``current`` from ``first_index`` on into its table, by linear probing.

    Each gets an element of ``duplicate_flags``: 1 if either table already held it, else 0.
    """
    previous_table, previous_ids = previous
    current_table, current_ids = current
    bucket_mask = np.uint64(_TABLE_SIZE - 1)
    # With a signed literal, Numba would not keep the arithmetic unsigned.
    one = np.uint64(1)
    for row in range(len(duplicate_flags)):
        id_hash = current_ids[first_index + row]
        current_bucket = id_hash & bucket_mask
        while current_table[current_bucket] and current_ids[current_table[current_bucket] - one] != id_hash:
            current_bucket = (current_bucket + one) & bucket_mask
        old_bucket = id_hash & bucket_mask
        while previous_table[old_bucket] and previous_ids[previous_table[old_bucket] - one] != id_hash:
            old_bucket = (old_bucket + one) & bucket_mask
        duplicate_flags[row] = (current_table[current_bucket] | previous_table[old_bucket]) != 0
        current_table[current_bucket] = first_index + row + 1
