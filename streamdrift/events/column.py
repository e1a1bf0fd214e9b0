"""``Column``: one field of a batch, which is converted to a type only when it is read.

Each row is in one of four states: valid, null, absent (the record lacks the key), or invalid for the type
that it is read as. An accessor's result for a row depends on that row alone, never on other rows or on
the Arrow type of its chunk. So batch boundaries cannot change a detection result.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamdrift.arrays import AnyArray, BoolArray, FloatArray, HashArray, IntArray
from streamdrift.events.chunks import (
    ColumnChunk,
    convert_arrow_to_chunks,
    convert_values_to_chunks,
    merge_chunks,
    replace_surrogates,
)
from streamdrift.events.conversion import (
    convert_to_numbers,
    convert_to_strings,
    is_null,
    parse_json_containers,
    to_numpy_mask,
)
from streamdrift.events.hashing import hash_strings

# The category codes of rows without a valid value.
NULL_CODE = -1
ABSENT_CODE = -2
INVALID_CODE = -3


@dataclass(frozen=True)
class EncodedCategories:
    """A dictionary encoding of categorical values."""

    codes: NDArray[np.int32]  # [row] an index into values, or NULL_CODE, ABSENT_CODE or INVALID_CODE
    values: pa.StringArray  # distinct, in no particular order


@dataclass(frozen=True)
class ListItems:
    """The flattened items of a column of lists."""

    row_indices: IntArray  # [item] its row, ascending
    categories: EncodedCategories  # [item]
    status_codes: NDArray[np.int32]  # [row] 0 for a list, else NULL_CODE, ABSENT_CODE or INVALID_CODE


class Column(msgspec.Struct, frozen=True, eq=False, gc=False):
    """``row_count`` rows, stored as one chunk per Arrow type. A row that no chunk covers is absent."""

    row_count: int
    chunks: tuple[ColumnChunk, ...] = ()

    @staticmethod
    def from_arrow(array: pa.Array | pa.ChunkedArray) -> Column:
        return Column(len(array), convert_arrow_to_chunks(array))

    @staticmethod
    def from_values(values: Sequence[Any]) -> Column:
        return Column(len(values), convert_values_to_chunks(values))

    @staticmethod
    def from_class_columns(columns_by_class: dict[str, Column]) -> Column:
        """Combine one probability column per class into a column of maps.

        A row is absent if its probability is null or absent for every class.
        """
        probabilities = np.array([column.to_numbers() for column in columns_by_class.values()])
        row_count = probabilities.shape[1]  # the axes are [class, row]
        rows = np.flatnonzero((np.isfinite(probabilities) | (probabilities == np.inf)).any(axis=0))
        maps = pa.StructArray.from_arrays(list(probabilities[:, rows]), list(columns_by_class))
        return Column(row_count, merge_chunks([ColumnChunk(maps, rows)], row_count))

    @staticmethod
    def concat(columns: Sequence[Column]) -> Column:
        row_count = sum(column.row_count for column in columns)
        dense_arrays = [column._get_dense_array() for column in columns if column.row_count]
        types = [None if array is None else array.type for array in dense_arrays]
        if types and types[0] is not None and types.count(types[0]) == len(types):
            return Column(row_count, (ColumnChunk(pa.concat_arrays(dense_arrays)),))
        chunks = []
        row_offset = 0
        for column in columns:
            for chunk in column.chunks:
                chunks.append(ColumnChunk(chunk.array, chunk.get_row_indices() + row_offset))
            row_offset += column.row_count
        return Column(row_count, merge_chunks(chunks, row_count))

    def __len__(self) -> int:
        return self.row_count

    def to_numbers(self) -> FloatArray:
        """Return [row] numbers, possibly read-only: NaN if null, +inf if invalid, -inf if absent."""
        return self.map_chunks(convert_to_numbers, -np.inf)

    def is_present(self) -> BoolArray:
        """Return [row] whether the value is neither null nor absent."""
        return self.map_chunks(lambda array: ~is_null(array), False)

    def is_absent(self) -> BoolArray:
        """Return [row] whether the record lacks the key."""
        return self.map_chunks(lambda array: np.zeros(len(array), bool), True)

    def to_categories(self) -> EncodedCategories:
        """Dictionary-encode the canonical strings of the values, so that 7, 7.0 and "7" share a code."""
        if not self.chunks:
            codes = np.full(self.row_count, ABSENT_CODE, np.int32)
            return EncodedCategories(codes, pa.array([], pa.string()))
        # Only distinct values are canonicalized. Two of them may become equal, so they are encoded again.
        encodings = [_encode_dictionary(chunk.array) for chunk in self.chunks]
        strings = [convert_to_strings(dictionary) for _, dictionary in encodings]
        first_indices, first_dictionary = encodings[0]
        is_canonical = strings[0] is first_dictionary and not first_dictionary.null_count
        if is_canonical and self._get_dense_array() is not None:
            return EncodedCategories(first_indices, first_dictionary)

        merged = pa.concat_arrays(strings).dictionary_encode()
        codes = np.full(self.row_count, ABSENT_CODE, np.int32)
        offset = 0
        for chunk, (indices, dictionary) in zip(self.chunks, encodings, strict=True):
            merged_indices = merged.indices.slice(offset, len(dictionary))
            if merged_indices.null_count:
                code_table = merged_indices.fill_null(INVALID_CODE).to_numpy()
                code_table = np.where(is_null(dictionary), np.int32(NULL_CODE), code_table)
            else:
                code_table = merged_indices.to_numpy()
            codes[slice(None) if chunk.row_indices is None else chunk.row_indices] = code_table.take(indices)
            offset += len(dictionary)
        return EncodedCategories(codes, merged.dictionary)

    def to_hashes(self) -> HashArray:
        """Return [row] the hash of the value's canonical string, or 0 if it is null, absent or invalid."""
        return self.map_chunks(_hash_values, np.uint64(0))

    def to_vectors(self, width: int) -> FloatArray:
        """Return [row, width] numbers.

        A row that is not ``width`` finite numbers is filled with the sentinel that ``to_numbers`` uses.
        """
        sentinels = self.map_chunks(lambda array: np.where(is_null(array), np.nan, np.inf), -np.inf)
        vectors = np.repeat(sentinels[:, None], width, axis=1)
        for rows, lengths, items in self._iterate_lists():
            has_width = lengths == width
            numbers = items.to_numbers()[np.repeat(has_width, lengths)].reshape(int(has_width.sum()), width)
            is_finite = np.isfinite(numbers).all(axis=1)
            vectors[rows[has_width][is_finite]] = numbers[is_finite]
        return vectors

    def to_list_items(self) -> ListItems:
        """Flatten the lists, and encode their items as categories."""
        missing_codes = np.where(self.is_absent(), ABSENT_CODE, NULL_CODE)
        status_codes = np.where(self.is_present(), INVALID_CODE, missing_codes).astype(np.int32)
        row_arrays = [np.empty(0, np.int64)]
        item_columns = []
        for rows, lengths, items in self._iterate_lists():
            status_codes[rows] = 0
            row_arrays.append(np.repeat(rows, lengths))
            item_columns.append(items)
        item_rows = np.concatenate(row_arrays)
        order = np.argsort(item_rows, kind="stable")
        categories = Column.concat(item_columns).to_categories()
        sorted_categories = EncodedCategories(categories.codes[order], categories.values)
        return ListItems(item_rows[order], sorted_categories, status_codes)

    def get_list_lengths(self) -> IntArray:
        """Return [row] the length of the list, or -1 if the value is not a list."""
        list_lengths = np.full(self.row_count, -1)
        for rows, lengths, _ in self._iterate_lists():
            list_lengths[rows] = lengths
        return list_lengths

    def get_class_names(self) -> tuple[str, ...]:
        """Return the classes of a probability column: the sorted map keys, or else the list indices."""
        class_names = {
            name
            for _, numbers_by_key in self._iterate_maps()
            for name, probabilities in numbers_by_key.items()
            if np.isfinite(probabilities).any()
        }
        return tuple(sorted(class_names) or map(str, range(self.get_list_lengths().max(initial=0))))

    def to_probabilities(self, classes: Sequence[str]) -> FloatArray:
        """Return [row, class] probabilities, with the sentinels of ``to_vectors``.

        A list is in the order of ``classes``. In a map, a missing class has probability 0.
        """
        probabilities = self.to_vectors(len(classes))
        for rows, numbers_by_key in self._iterate_maps():
            values = np.array([numbers_by_key.get(name, np.zeros(len(rows))) for name in classes]).T
            values = np.where(values > -np.inf, values, 0.0).reshape(len(rows), len(classes))
            probabilities[rows] = np.where(np.isinf(values).any(axis=1, keepdims=True), np.inf, values)
        return probabilities

    def get_value(self, row: int) -> Any:
        """Return the unconverted value of ``row``, for an error message. Return None if it is absent."""
        for chunk in self.slice(row, row + 1).chunks:
            is_timestamp = pa.types.is_timestamp(chunk.array.type)
            return (chunk.array.cast(pa.string()) if is_timestamp else chunk.array)[0].as_py()
        return None

    def take(self, rows: IntArray) -> Column:
        """Return the rows at the indices ``rows``, in that order."""
        if (array := self._get_dense_array()) is not None:
            return Column(len(rows), (ColumnChunk(array.take(rows)),))
        chunks = []
        for chunk in self.chunks:
            # [row] its index in the chunk's array, or -1.
            value_indices = np.full(self.row_count, -1)
            value_indices[chunk.get_row_indices()] = np.arange(len(chunk.array))
            selected_indices = value_indices[rows]
            output_rows = np.flatnonzero(selected_indices >= 0)
            chunks.append(ColumnChunk(chunk.array.take(selected_indices[output_rows]), output_rows))
        return Column(len(rows), merge_chunks(chunks, len(rows)))

    def slice(self, start: int, stop: int) -> Column:
        """Return rows ``start`` to ``stop`` (exclusive) without copying the values."""
        chunks = []
        for chunk in self.chunks:
            if chunk.row_indices is None:
                chunks.append(ColumnChunk(chunk.array.slice(start, stop - start)))
                continue
            value_start, value_stop = np.searchsorted(chunk.row_indices, [start, stop])
            if value_start < value_stop:
                array = chunk.array.slice(value_start, value_stop - value_start)
                chunks.append(ColumnChunk(array, chunk.row_indices[value_start:value_stop] - start))
        return Column(stop - start, tuple(chunks))

    def fill_absent(self, other: Column) -> Column:
        """Return this column with the values of ``other`` in its absent rows."""
        if not self.chunks:
            return other
        absent_rows = np.flatnonzero(self.is_absent())
        fill_chunks = [chunk.remap_rows(absent_rows) for chunk in other.take(absent_rows).chunks]
        return Column(self.row_count, merge_chunks([*self.chunks, *fill_chunks], self.row_count))

    def select_nulls(self) -> Column:
        """Return a column that is null where this one is, and absent elsewhere."""
        null_rows = np.flatnonzero(self.map_chunks(is_null, False))
        chunk = ColumnChunk(pa.nulls(len(null_rows)), null_rows)
        return Column(self.row_count, merge_chunks([chunk], self.row_count))

    def map_chunks(self, convert: Callable[[pa.Array], AnyArray], absent_value: Any) -> AnyArray:
        """Return [row] the result of ``convert`` on each chunk, with ``absent_value`` in absent rows."""
        if (array := self._get_dense_array()) is not None:
            return convert(array)
        result = np.full(self.row_count, absent_value)
        for chunk in self.chunks:
            result[chunk.row_indices] = convert(chunk.array)
        return result

    def _get_dense_array(self) -> pa.Array | None:
        """Return the array of the chunk that covers every row, if there is one."""
        return self.chunks[0].array if self.chunks and self.chunks[0].row_indices is None else None

    def _iterate_lists(self) -> Iterator[tuple[IntArray, IntArray, Column]]:
        """Yield (rows, lengths, flattened items) for each chunk with lists, native or as JSON strings."""
        for chunk in self.chunks:
            if pa.types.is_list(chunk.array.type):
                lists = chunk.array.drop_null()
                rows = chunk.get_row_indices()[to_numpy_mask(chunk.array.is_valid())]
                lengths = pc.list_value_length(lists).to_numpy().astype(np.int64)
                yield rows, lengths, Column.from_arrow(lists.flatten())
            elif lists_by_row := _parse_json_cells(chunk, list):
                lengths = np.array([len(items) for items in lists_by_row.values()])
                items = Column.from_values([*chain(*lists_by_row.values())])
                yield np.array(list(lists_by_row)), lengths, items

    def _iterate_maps(self) -> Iterator[tuple[IntArray, dict[str, FloatArray]]]:
        """Yield (rows, numbers by key) for each chunk with maps, native or as JSON strings."""
        for chunk in self.chunks:
            if pa.types.is_struct(chunk.array.type):
                fields = zip(chunk.array.type.names, chunk.array.flatten(), strict=True)
                yield chunk.get_row_indices(), {key: array.to_numpy() for key, array in fields}
            elif maps_by_row := _parse_json_cells(chunk, dict):
                numbers_by_key = {}
                for key in set(chain(*maps_by_row.values())):
                    column = Column.from_values([mapping.get(key) for mapping in maps_by_row.values()])
                    numbers_by_key[replace_surrogates(key)] = column.to_numbers()
                yield np.array(list(maps_by_row)), numbers_by_key


def _encode_dictionary(array: pa.Array) -> tuple[AnyArray, pa.Array]:
    """Return each value's dictionary index, and the dictionary. Nested values are not deduplicated."""
    if pa.types.is_nested(array.type) or pa.types.is_null(array.type):
        return np.arange(len(array)), array
    encoded = array.dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy(), encoded.dictionary


def _hash_values(array: pa.Array) -> HashArray:
    strings = convert_to_strings(array)
    if not strings.null_count:
        return hash_strings(strings)
    hashes = np.zeros(len(strings), np.uint64)
    hashes[to_numpy_mask(strings.is_valid())] = hash_strings(strings.drop_null())
    return hashes


def _parse_json_cells(chunk: ColumnChunk, container_type: type) -> dict[int, Any]:
    """Return, by row, the values of ``container_type`` (list or dict) that ``chunk`` has as JSON strings."""
    if not pa.types.is_string(chunk.array.type):
        return {}
    rows = chunk.get_row_indices()
    containers = parse_json_containers(chunk.array)
    return {int(rows[i]): value for i, value in containers.items() if isinstance(value, container_type)}
