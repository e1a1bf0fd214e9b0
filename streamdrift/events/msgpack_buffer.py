"""Transposes rows of Python scalars into Arrow columns, with MessagePack as the intermediate format.

Arrow converts Python values one call at a time. msgspec serializes them several times as fast, and the rows
can then be freed while they are still in the CPU cache. One compiled pass splits the bytes into columns.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa

from streamdrift.arrays import AnyArray, BoolArray, CodeArray, HashArray, IntArray, jit_compile
from streamdrift.events.chunks import ColumnChunk

_MAX_EXACT_INTEGER = 2**53  # in a float64

# The value of a key that a record lacks. It cannot collide with data, because JSON has no bytes type.
ABSENT_SENTINEL = b""
JsonScalar = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | float | str | bool | None
JsonNumber = Annotated[int, msgspec.Meta(ge=-_MAX_EXACT_INTEGER, le=_MAX_EXACT_INTEGER)] | float

# Value types are bit flags, so that the set of types in a column is their bitwise OR.
_FLOAT_FLAG = 1
_INT_FLAG = 2
_STRING_FLAG = 4
_BOOL_FLAG = 8
_NULL_FLAG = 16
_ABSENT_FLAG = 32

_encode_msgpack = msgspec.msgpack.Encoder().encode


class MsgpackRowBuffer:
    """Buffers scalars in row-major order. Every ``column_count`` consecutive scalars are one row."""

    def __init__(self, column_count: int) -> None:
        self._column_count = column_count
        self._encoded_blocks: list[bytes] = []
        self._row_count = 0

    def add(self, values: Sequence[Any], row_count: int) -> bool:
        """Append ``row_count`` rows. ``values`` has their scalars, in lists and tuples of any depth.

        Return False, and append nothing, if MessagePack cannot encode one, such as a lone surrogate.
        """
        try:
            self._encoded_blocks.append(_encode_msgpack(values))
        except TypeError, UnicodeError:
            return False
        self._row_count += row_count
        return True

    def to_column_chunks(self) -> list[list[ColumnChunk]]:
        """Return the chunks of each column, one per value type."""
        data = np.frombuffer(b"".join(self._encoded_blocks), np.uint8)
        type_flags = np.empty((self._column_count, self._row_count), np.uint8)
        values = np.empty((self._column_count, self._row_count), np.uint64)
        _decode_transposed(data, type_flags, values)
        type_unions = np.bitwise_or.reduce(type_flags, axis=1).tolist()
        columns = zip(type_unions, type_flags, values.view(np.int64), strict=True)
        return [_build_chunks(data, *column) for column in columns]


def _build_chunks(
    data: CodeArray, type_union: int, type_flags: CodeArray, values: IntArray
) -> list[ColumnChunk]:
    """Split one column by type. ``type_flags`` and ``values`` are [row]; ``type_union`` ORs the flags."""
    if type_union & _FLOAT_FLAG and type_union & _INT_FLAG:
        # Promote the integers that a float represents exactly, so that the column can be one chunk.
        integer_rows = np.flatnonzero(type_flags == _INT_FLAG)
        integers = values[integer_rows]
        exact_rows = integer_rows[(integers >= -_MAX_EXACT_INTEGER) & (integers <= _MAX_EXACT_INTEGER)]
        values.view(np.float64)[exact_rows] = values[exact_rows]
        type_flags[exact_rows] = _FLOAT_FLAG
        type_union = int(np.bitwise_or.reduce(type_flags))
    chunk_types = [flag for flag in (_FLOAT_FLAG, _INT_FLAG, _STRING_FLAG, _BOOL_FLAG) if type_union & flag]
    chunks = []
    null_flag = type_union & _NULL_FLAG
    for chunk_type in chunk_types or [_NULL_FLAG]:
        included_flags = chunk_type | null_flag
        rows = np.flatnonzero(type_flags & included_flags) if type_union & ~included_flags else None
        selector = slice(None) if rows is None else rows
        is_null = type_flags[selector] == _NULL_FLAG if null_flag else None
        chunks.append(ColumnChunk(_build_array(data, chunk_type, values[selector], is_null), rows))
        null_flag = 0  # only the first chunk includes the nulls
    return chunks


def _build_array(data: CodeArray, type_flag: int, values: IntArray, is_null: BoolArray | None) -> pa.Array:
    if type_flag == _NULL_FLAG:
        return pa.nulls(len(values))
    if type_flag == _FLOAT_FLAG:
        return pa.array(values.view(np.float64), mask=is_null)
    if type_flag == _INT_FLAG:
        return pa.array(values, mask=is_null)
    if type_flag == _BOOL_FLAG:
        return pa.array(values != 0, mask=is_null)
    # [row, start or end] byte offsets into data. The span of a null is empty.
    spans = values.view(np.uint32).reshape(-1, 2)
    offsets = np.zeros(len(spans) + 1, np.int32)
    np.cumsum(spans[:, 1] - spans[:, 0], out=offsets[1:], dtype=np.int32)
    string_bytes = np.empty(offsets[-1], np.uint8)
    _copy_spans(data, spans, string_bytes)
    validity = None if is_null is None else pa.array(~is_null).buffers()[1]
    return pa.StringArray.from_buffers(
        len(spans), pa.py_buffer(offsets), pa.py_buffer(string_bytes), validity
    )


@jit_compile
def _copy_spans(data: CodeArray, spans: AnyArray, output: CodeArray) -> None:
    """Concatenate ``data[start:end]`` for each span into ``output``.

    Arrow's ``take`` could do this, but would also allocate memory for the bytes between the spans.
    """
    output_offset = np.uint64(0)
    for row in range(len(spans)):
        for offset in range(spans[row, 0], spans[row, 1]):
            output[output_offset] = data[np.uint64(offset)]
            output_offset += np.uint64(1)


@jit_compile
def _decode_transposed(data: CodeArray, type_flags: CodeArray, values: HashArray) -> None:
    """Decode the MessagePack ``data`` into ``type_flags`` and ``values``, both [column, row].

    The value of a number or boolean is its bits. That of any other type is its span in ``data``: the start
    offset in the low 32 bits, and the end in the high. Comments name the MessagePack specification's formats.
    """
    unsigned = np.uint64  # an unsigned index avoids Numba's check for negative indices
    offset = 0
    column = 0
    row = 0
    while offset < len(data) and row < type_flags.shape[1]:
        tag = data[unsigned(offset)]
        value = 0
        offset += 1
        if tag == 0xCB:  # float 64
            for i in range(8):
                value = value << 8 | data[unsigned(offset + i)]
            type_flag = _FLOAT_FLAG
            offset += 8
        elif 0x90 <= tag <= 0x9F or 0xDC <= tag <= 0xDD:  # fixarray, array 16 or 32: skip the header
            offset += 2 << (tag - 0xDC) if tag > 0x9F else 0
            continue
        elif tag <= 0x7F or tag >= 0xE0:  # positive or negative fixint
            type_flag = _INT_FLAG
            value = np.int8(tag)  # type: ignore[assignment]
        elif 0xCC <= tag <= 0xD3:  # uint 8 to 64, then int 8 to 64, which is sign-extended
            byte_count = 1 << (tag & 3)
            value = -1 if tag >= 0xD0 and data[unsigned(offset)] >= 0x80 else 0
            for i in range(byte_count):
                value = value << 8 | data[unsigned(offset + i)]
            type_flag = _INT_FLAG
            offset += byte_count
        elif 0xC2 <= tag <= 0xC3:  # false or true
            type_flag = _BOOL_FLAG
            value = tag & 1
        else:  # nil (0xC0), bin 8 (0xC4, which is ABSENT_SENTINEL), fixstr, or str 8 to 32 (from 0xD9)
            type_flag = _NULL_FLAG if tag == 0xC0 else _ABSENT_FLAG if tag == 0xC4 else _STRING_FLAG
            byte_count = 1 << (tag - 0xD9) if tag >= 0xD9 else int(tag == 0xC4)  # of the length field
            length = tag & 0x1F if tag < 0xC0 else 0
            for i in range(byte_count):
                length = length << 8 | data[unsigned(offset + i)]
            start = offset + byte_count
            offset = start + length
            value = start | offset << 32
        type_flags[unsigned(column), unsigned(row)] = type_flag
        values[unsigned(column), unsigned(row)] = value
        column += 1
        if column == len(type_flags):
            column = 0
            row += 1
