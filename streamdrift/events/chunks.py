"""The storage of a column: chunks, each an Arrow array of one canonical type and the rows that it covers.

The canonical types are null, bool, int64, float64, string, timestamp, and lists of those.

A homogeneous column is one chunk. An "n/a" among numbers goes into a second chunk, so the numbers keep
their type. A row that no chunk covers is absent: its record lacks the key.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import chain
from types import NoneType
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from streamdrift.arrays import IntArray

# The exceptions that Arrow raises for a value that the target type cannot represent exactly.
CONVERSION_ERRORS = (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError, UnicodeError)

_ARROW_SCALAR_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_ARROW_SCALAR_TYPE_IDS = {arrow_type.id for arrow_type in _ARROW_SCALAR_TYPES.values()}
_PANDAS_NULL_STRINGS = ("<NA>", "NaT")


class ColumnChunk(msgspec.Struct, frozen=True, gc=False):
    """The values of one type in a column.

    It is a Struct because a wide batch has thousands, which the garbage collector then need not traverse.
    """

    array: pa.Array
    row_indices: IntArray | None = None  # [value] its row; None if the chunk covers every row, in order

    def get_row_indices(self) -> IntArray:
        return np.arange(len(self.array)) if self.row_indices is None else self.row_indices

    def remap_rows(self, rows: IntArray) -> ColumnChunk:
        """Return the same values as a chunk of a larger column, with row ``i`` moved to ``rows[i]``."""
        return ColumnChunk(self.array, rows if self.row_indices is None else rows[self.row_indices])


def merge_chunks(chunks: Iterable[ColumnChunk], row_count: int) -> tuple[ColumnChunk, ...]:
    """Return one chunk per Arrow type, sorted by row, for a column of ``row_count`` rows."""
    chunks_by_type = defaultdict(list)
    for chunk in chunks:
        if len(chunk.array):
            chunks_by_type[chunk.array.type].append(chunk)
    merged = []
    for group in chunks_by_type.values():
        array = pa.concat_arrays([chunk.array for chunk in group]) if len(group) > 1 else group[0].array
        rows = np.concatenate([chunk.get_row_indices() for chunk in group])
        if (rows[1:] < rows[:-1]).any():
            order = np.argsort(rows, kind="stable")
            array = array.take(order)
            rows = rows[order]
        merged.append(ColumnChunk(array, None if len(rows) == row_count else rows))
    return tuple(merged)


def convert_arrow_to_chunks(array: pa.Array | pa.ChunkedArray) -> tuple[ColumnChunk, ...]:
    """Convert an Arrow array of any type to chunks of canonical types."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if array.type.id in _ARROW_SCALAR_TYPE_IDS:
        return (ColumnChunk(array),)
    if pa.types.is_dictionary(array.type):
        dictionary = array.dictionary
        # Polars exports string views, which Arrow's ``take`` does not support.
        if pa.types.is_string_view(dictionary.type):
            dictionary = dictionary.cast(pa.string())
        array = dictionary.take(array.indices)
    canonical_type = _get_canonical_type(array.type)
    if canonical_type is not None:
        try:
            return (ColumnChunk(array if canonical_type == array.type else array.cast(canonical_type)),)
        except pa.ArrowInvalid, pa.ArrowNotImplementedError:
            pass  # such as an unsigned id above 2**63, or bytes that are not UTF-8
    return convert_values_to_chunks(array.to_pylist())


def convert_values_to_chunks(values: Sequence[Any]) -> tuple[ColumnChunk, ...]:
    """Convert Python values of any mix of types to chunks. The nulls go into the first chunk."""
    rows_by_type = defaultdict(list)
    for row, value_type in enumerate(map(type, values)):
        rows_by_type[value_type].append(row)
    null_rows = rows_by_type.pop(NoneType, [])
    chunks = []
    for value_type, typed_rows in rows_by_type.items() or [(NoneType, [])]:
        rows = typed_rows + null_rows
        null_rows = []
        array = _build_array(value_type, [values[row] for row in rows])
        chunks.append(ColumnChunk(array, np.array(rows, np.int64)))
    return merge_chunks(chunks, len(values))


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which Python strings allow and UTF-8 does not, with "?"."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def to_json_builtin(value: Any) -> Any:
    """Convert a value that JSON cannot encode: NumPy values to Python's own, and others to strings."""
    return value.tolist() if _is_non_temporal_numpy(value) else stringify_value(value)


def stringify_value(value: Any) -> str | None:
    """Return any value as a string, with containers as JSON. Return None for None and pandas' nulls."""
    if _is_non_temporal_numpy(value):
        value = value.tolist()
    if value is None:
        return None
    if isinstance(value, list | tuple | dict):
        try:
            return json.dumps(value, default=to_json_builtin, skipkeys=True)
        except RecursionError, ValueError:
            # Too deep to serialize. Like the original, this placeholder is invalid for every feature type.
            return "[[]]"
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    text = value.isoformat() if isinstance(value, datetime) else str(value)
    # ``text is value`` for a real string, which is kept even if it looks like a pandas null.
    is_pandas_null = text in _PANDAS_NULL_STRINGS and text is not value
    return None if is_pandas_null else replace_surrogates(text)


def _is_non_temporal_numpy(value: Any) -> bool:
    """Return whether ``value`` is a NumPy scalar or array other than datetime64 and timedelta64."""
    return isinstance(value, np.generic | np.ndarray) and value.dtype.kind not in "Mm"


def _get_canonical_type(arrow_type: pa.DataType) -> pa.DataType | None:
    """Return the type to cast to, or None if the values must be converted in Python."""
    types = pa.types
    if types.is_null(arrow_type) or types.is_boolean(arrow_type) or types.is_timestamp(arrow_type):
        return arrow_type
    if types.is_integer(arrow_type) or types.is_duration(arrow_type):
        return pa.int64()
    if types.is_floating(arrow_type):
        return pa.float64()
    if types.is_date(arrow_type):
        return pa.timestamp("ms")
    if types.is_list(arrow_type) or types.is_large_list(arrow_type) or types.is_fixed_size_list(arrow_type):
        item_type = _get_canonical_type(arrow_type.value_type)
        return None if item_type is None else pa.list_(item_type)
    if types.is_nested(arrow_type) or isinstance(arrow_type, pa.BaseExtensionType):
        return None
    return pa.string()


def _build_array(value_type: type, values: list[Any]) -> pa.Array:
    """Build an array from values of ``value_type`` and Nones. Use strings if Arrow would lose data."""
    try:
        if value_type in _ARROW_SCALAR_TYPES or value_type is NoneType:
            return pa.array(values, _ARROW_SCALAR_TYPES.get(value_type, pa.null()))
        if value_type is list:
            item_types = set(map(type, chain.from_iterable(filter(None, values)))) - {NoneType}
            if item_types <= {int, float}:
                return pa.array(values, pa.list_(pa.float64()))
            if len(item_types) == 1 and (item_type := item_types.pop()) in _ARROW_SCALAR_TYPES:
                return pa.array(values, pa.list_(_ARROW_SCALAR_TYPES[item_type]))
    except CONVERSION_ERRORS:
        pass
    return pa.array([stringify_value(value) for value in values], pa.string())
