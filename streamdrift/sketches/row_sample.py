"""A sample of whole events, which merges exactly in any order.

A row is kept if its hash is small enough (bottom-k sampling, Cohen and Kaplan 2007). The hash is that of the
event's id, or of its content if it has none, so every partition, batching and replay keeps the same rows.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamdrift.arrays import AnyArray, BoolArray, HashArray, IntArray, find_run_boundaries
from streamdrift.events.hashing import hash_category_keys
from streamdrift.events.positions import NO_POSITION
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.sketches import RowSampleV2

_CATEGORY_HASH_SHIFT = np.uint64(64 - 24)


@dataclass(frozen=True)
class SampleColumn:
    """One scalar feature of the sample."""

    feature: str
    is_categorical: bool


@stored_as(RowSampleV2)
@dataclass(frozen=True)
class RowSample:
    """Sampled events, sorted by time and then by hash. The columns of ``values`` are the spec's.

    A category is held as a 24-bit hash of its text, which float32 represents exactly. A missing, absent or
    invalid value is NaN. An optional array is None if no row has a value.
    """

    times: IntArray  # [row] event time, in microseconds since the epoch
    hashes: HashArray  # [row] the sampling hash; for an event with an id, the hash that joins its label
    values: NDArray[np.float32]  # [row, column]
    predictions: NDArray[np.float32]  # [row] a score, a value or a class index; NaN if there is none
    entities: HashArray  # [row] the hash of ``fields.entity``; 0 if there is none
    category_names: dict[int, str]  # by 24-bit hash, for the categories that may be quoted
    ids: NDArray[np.bytes_] | None = None  # [row] the id in UTF-8; empty if there is none
    positions: IntArray | None = None  # [row] see ``events.positions``
    model_versions: HashArray | None = None  # [row] the hash of the model version; 0 if there is none

    @staticmethod
    def create_empty(column_count: int = 0) -> RowSample:
        no_hashes = np.zeros(0, np.uint64)
        values = np.zeros((0, column_count), np.float32)
        return RowSample(np.zeros(0, np.int64), no_hashes, values, np.zeros(0, np.float32), no_hashes, {})

    @staticmethod
    def merge(parts: Iterable[RowSample], column_count: int = 0) -> RowSample:
        """Return all rows of ``parts``, sorted. ``column_count`` is the width of an empty result."""
        parts = [part for part in parts if len(part)]
        if len(parts) <= 1:
            return parts[0] if parts else RowSample.create_empty(column_count)
        lengths = [len(part) for part in parts]
        return RowSample(
            np.concatenate([part.times for part in parts]),
            np.concatenate([part.hashes for part in parts]),
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.predictions for part in parts]),
            np.concatenate([part.entities for part in parts]),
            {code: name for part in parts for code, name in part.category_names.items()},
            _concat_optional([part.ids for part in parts], lengths, b""),
            _concat_optional([part.positions for part in parts], lengths, NO_POSITION),
            _concat_optional([part.model_versions for part in parts], lengths, np.uint64(0)),
        ).sort_rows()

    def __len__(self) -> int:
        return len(self.times)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._list_arrays())

    def take(self, rows: IntArray | BoolArray | slice) -> RowSample:
        """Return the selected rows."""
        return RowSample(
            self.times[rows],
            self.hashes[rows],
            self.values[rows],
            self.predictions[rows],
            self.entities[rows],
            self.category_names,
            None if self.ids is None else self.ids[rows],
            None if self.positions is None else self.positions[rows],
            None if self.model_versions is None else self.model_versions[rows],
        )

    def select_time_range(self, start_time: int, end_time: int) -> RowSample:
        """Return a view of the rows in ``[start_time, end_time)``."""
        start, stop = self.times.searchsorted((start_time, end_time))
        return self if stop - start == len(self) else self.take(slice(start, stop))

    def select_bottom_k(self, max_row_count: int, bucket_duration: int | None = None) -> RowSample:
        """Keep the ``max_row_count`` smallest hashes of each time bucket, or by default of all rows."""
        if len(self) <= max_row_count:
            return self
        boundaries = np.array([0, len(self)])
        if bucket_duration:
            boundaries = find_run_boundaries(self.times // bucket_duration)
        full_buckets = np.flatnonzero(np.diff(boundaries) > max_row_count)
        if not len(full_buckets):
            return self
        is_kept = np.ones(len(self), bool)
        for start, stop in zip(boundaries[full_buckets], boundaries[full_buckets + 1], strict=True):
            hashes = self.hashes[start:stop]
            max_hash = np.partition(hashes, max_row_count - 1)[max_row_count - 1]
            is_kept[start:stop] = is_smaller = hashes < max_hash
            is_kept[start + np.flatnonzero(hashes == max_hash)[: max_row_count - is_smaller.sum()]] = True
        return self.take(is_kept)

    def sort_rows(self) -> RowSample:
        """Sort by time and hash, and then by content, so that the order of the input does not matter."""
        if (self.times[1:] > self.times[:-1]).all() or not self._has_unordered_rows():
            return self
        ordered = self.take(np.lexsort((self.hashes, self.times)))
        if not ordered._has_unordered_rows():
            return ordered
        content_hashes = hash_rows(np.column_stack([self.values, self.predictions]).view(np.int32).T)
        keys = (self.positions, self.model_versions, self.entities, content_hashes, self.hashes, self.times)
        return self.take(np.lexsort([key for key in keys if key is not None]))

    def prune_category_names(self, columns: Sequence[SampleColumn]) -> RowSample:
        """Drop the names of the categories that no row has."""
        if not self.category_names:
            return self
        codes = np.fromiter(self.category_names, np.float32)
        categorical_values = self.values[:, [column.is_categorical for column in columns]]
        used_codes = codes[np.isin(codes, categorical_values)].astype(int).tolist()
        return replace(self, category_names={code: self.category_names[code] for code in used_codes})

    def copy_read_only(self) -> RowSample:
        """Return a copy that shares no array with this sample, and that a checkpoint hashes only once."""
        return self.take(np.arange(len(self))).set_read_only()

    def set_read_only(self) -> RowSample:
        """Make every array read-only, and return this sample."""
        for array in self._list_arrays():
            array.flags.writeable = False
        return self

    def _has_unordered_rows(self) -> bool:
        """Return whether any row is not strictly after its predecessor by time and hash."""
        time_steps = np.diff(self.times)
        return bool(((time_steps < 0) | ((time_steps == 0) & (self.hashes[1:] <= self.hashes[:-1]))).any())

    def _list_arrays(self) -> list[AnyArray]:
        return [value for value in vars(self).values() if isinstance(value, np.ndarray)]


def hash_categories(names: pa.Array | Sequence[str]) -> NDArray[np.float32]:
    """Return the value that stands for each category in ``RowSample.values``."""
    strings = names if isinstance(names, pa.Array) else pa.array(names, pa.string())
    return (hash_category_keys(strings) >> _CATEGORY_HASH_SHIFT).astype(np.float32)


def mix_bits(values: AnyArray) -> HashArray:
    """Return uniform hashes of 64-bit integers, with the SplitMix64 finalizer."""
    mixed = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def hash_rows(columns: NDArray[np.int32]) -> HashArray:
    """Return [row] a multilinear hash of ``columns`` [column, row]."""
    multipliers = mix_bits(np.arange(len(columns))).astype(np.int32) | np.int32(1)
    return mix_bits(np.einsum("c,cr->r", multipliers, columns))


def _concat_optional(arrays: list[AnyArray | None], lengths: list[int], default: object) -> AnyArray | None:
    if all(array is None for array in arrays):
        return None
    pairs = zip(arrays, lengths, strict=True)
    return np.concatenate([np.full(length, default) if array is None else array for array, length in pairs])
