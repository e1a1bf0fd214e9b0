"""A bottom-k sample of values absent from the reference, so that a message can name a new category or -999.

For each pane and series, only the k values with the smallest hashes are kept. Every part of a pane that
contains such a value keeps it too, so the counts are exact and do not depend on the arrival order.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from streamdrift.arrays import BoolArray, HashArray, IntArray
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.sketches import UnseenValueSketchV2
from streamdrift.sketches.binning import UnseenValues
from streamdrift.sketches.slots import MAX_MAGNITUDE

# The series key under which the names of added fields are sampled.
ADDED_FIELDS_KEY = -1

_MAX_VALUES_PER_PANE = 6
# How many of a series' latest entries ``get_most_common`` reads.
_RECENT_ENTRY_COUNT = 96
# Fibonacci hashing, which makes the bits of a number as uniform as those of a hash.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@stored_as(UnseenValueSketchV2)
@dataclass(frozen=True)
class UnseenValueSketch:
    """Value counts per series and pane. Arrays are [entry], sorted by series key, pane and mixed hash."""

    series_keys: IntArray = field(default_factory=lambda: np.zeros(0, np.int64))
    pane_starts: IntArray = field(default_factory=lambda: np.zeros(0, np.int64))
    value_hashes: HashArray = field(default_factory=lambda: np.zeros(0, np.uint64))
    counts: IntArray = field(default_factory=lambda: np.zeros(0, np.int64))
    text_by_hash: dict[int, str] = field(default_factory=dict)  # strings only: a number's hash is its bits

    @staticmethod
    def from_values(unseen_values: Sequence[UnseenValues], row_pane_starts: IntArray) -> UnseenValueSketch:
        """Sample the ``unseen_values`` of a batch whose rows belong to the panes ``row_pane_starts``."""
        if not unseen_values:
            return UnseenValueSketch()
        series_keys = np.concatenate([source.series_keys for source in unseen_values])
        row_indices = np.concatenate([source.row_indices for source in unseen_values])
        value_hashes = np.concatenate([source.value_hashes for source in unseen_values])
        counts = np.ones(len(row_indices), np.int64)
        entries = UnseenValueSketch(series_keys, row_pane_starts[row_indices], value_hashes, counts)
        sketch, kept_indices = _select_bottom_k(entries)

        # Decode each distinct string that was kept, once.
        source_lengths = [len(source.row_indices) for source in unseen_values]
        source_offsets = np.cumsum([0, *source_lengths])
        source_indices = np.repeat(np.arange(len(unseen_values)), source_lengths)  # [entry]
        source_has_text = np.array([source.get_text is not None for source in unseen_values])
        text_indices = kept_indices[source_has_text[source_indices[kept_indices]]]
        _, first_occurrences = np.unique(value_hashes[text_indices], return_index=True)
        for index in text_indices[first_occurrences].tolist():
            source_index = source_indices[index]
            if get_text := unseen_values[source_index].get_text:
                sketch.text_by_hash[int(value_hashes[index])] = get_text(index - source_offsets[source_index])
        return sketch

    @staticmethod
    def merge(parts: Sequence[UnseenValueSketch]) -> UnseenValueSketch:
        """Return the sketch of the combined input of ``parts``."""
        parts = [part for part in parts if len(part)]
        if len(parts) <= 1:
            return parts[0] if parts else UnseenValueSketch()
        series_keys = np.concatenate([part.series_keys for part in parts])
        pane_starts = np.concatenate([part.pane_starts for part in parts])
        value_hashes = np.concatenate([part.value_hashes for part in parts])
        counts = np.concatenate([part.counts for part in parts])
        text_by_hash = {key: text for part in parts for key, text in part.text_by_hash.items()}
        if all(earlier.pane_starts.max() < later.pane_starts.min() for earlier, later in pairwise(parts)):
            # No pane is in two parts, so there are no counts to add.
            order = np.argsort(series_keys, kind="stable")
            return UnseenValueSketch(
                series_keys[order], pane_starts[order], value_hashes[order], counts[order], text_by_hash
            )
        entries = UnseenValueSketch(series_keys, pane_starts, value_hashes, counts, text_by_hash)
        sketch, _ = _select_bottom_k(entries)
        return sketch

    def __len__(self) -> int:
        return len(self.pane_starts)

    def select_time_range(self, start: int, end: int) -> UnseenValueSketch:
        """Return the entries of the panes that start in [``start``, ``end``)."""
        if not len(self):
            return self
        return self._filter_entries((self.pane_starts >= start) & (self.pane_starts < end))

    def select_recent(self) -> UnseenValueSketch:
        """Return the latest entries of each series: those that ``get_most_common`` can still read."""
        is_recent = np.ones(len(self), bool)
        older_keys = self.series_keys[:-_RECENT_ENTRY_COUNT]
        is_recent[:-_RECENT_ENTRY_COUNT] = older_keys != self.series_keys[_RECENT_ENTRY_COUNT:]
        return self._filter_entries(is_recent)

    def get_most_common(self, series_key: int, start: int, end: int) -> list[tuple[str | float, int]]:
        """Return a series' latest values in [``start``, ``end``) with their counts, most frequent first."""
        counts_by_hash: Counter[int] = Counter()
        indices = np.flatnonzero((self.series_keys == series_key) & (self.pane_starts < end))
        for index in indices[-_RECENT_ENTRY_COUNT:]:
            if self.pane_starts[index] >= start:
                counts_by_hash[int(self.value_hashes[index])] += int(self.counts[index])
        return [
            (self.text_by_hash.get(value_hash, _decode_number(value_hash)), count)
            for value_hash, count in counts_by_hash.most_common()
        ]

    def _filter_entries(self, mask: BoolArray) -> UnseenValueSketch:
        if mask.all():
            return self
        value_hashes = self.value_hashes[mask]
        text_hashes = self.text_by_hash.keys() & value_hashes.tolist() if self.text_by_hash else set()
        text_by_hash = {value_hash: self.text_by_hash[value_hash] for value_hash in text_hashes}
        return UnseenValueSketch(
            self.series_keys[mask], self.pane_starts[mask], value_hashes, self.counts[mask], text_by_hash
        )


def _decode_number(bits: int) -> float:
    """Return the float64 with these ``bits``, clipped to ±MAX_MAGNITUDE."""
    return min(max(float(np.uint64(bits).view(np.float64)), -MAX_MAGNITUDE), MAX_MAGNITUDE)


def _select_bottom_k(entries: UnseenValueSketch) -> tuple[UnseenValueSketch, IntArray]:
    """Sum the counts of equal ``entries``, and keep the smallest mixed hashes of each series and pane.

    Returns the sketch, and for each of its entries the index of one occurrence in ``entries``.
    """
    order = np.lexsort((entries.value_hashes * _HASH_MULTIPLIER, entries.pane_starts, entries.series_keys))
    series_keys = entries.series_keys[order]
    pane_starts = entries.pane_starts[order]
    value_hashes = entries.value_hashes[order]
    # A group is one pane of one series, and a run is one value in a group.
    starts_group = np.r_[True, (series_keys[1:] != series_keys[:-1]) | (pane_starts[1:] != pane_starts[:-1])]
    run_starts = np.flatnonzero(starts_group | np.r_[True, value_hashes[1:] != value_hashes[:-1]])
    counts = np.add.reduceat(entries.counts[order], run_starts)
    run_indices = np.arange(len(run_starts))
    ranks_in_group = run_indices - np.maximum.accumulate(np.where(starts_group[run_starts], run_indices, 0))
    is_kept = ranks_in_group < _MAX_VALUES_PER_PANE
    kept = run_starts[is_kept]
    sketch = UnseenValueSketch(
        series_keys[kept], pane_starts[kept], value_hashes[kept], counts[is_kept], entries.text_by_hash
    )
    return sketch, order[kept]
