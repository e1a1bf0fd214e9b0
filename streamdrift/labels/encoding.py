"""Encodes labels, predictions and names as numbers, independently of the prediction task.

A reference may lack labels or predictions, so a pre-aggregator does not always know the task. It therefore
sends each value as one float: a number as itself, and a string as its name code times ``TEXT_CODE_SCALE``,
which exceeds every valid number. A name code is a 32-bit hash, and a ``NamesByCode`` maps it back.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streamdrift.arrays import AnyArray, FloatArray
from streamdrift.events.column import Column
from streamdrift.events.hashing import hash_strings

type NamesByCode = dict[int, str]

UNNAMED_CODE = 0  # stands for a missing model version or segment
TEXT_CODE_SCALE = 2.0**100  # numbers of this magnitude or more are invalid

_MAX_NAMES_PER_BATCH = 1024  # exceeds any class count; further free-text labels get a code but no name


def hash_names(names: Sequence[str] | pa.Array) -> AnyArray:
    """Return the uint32 code of each name, which is never ``UNNAMED_CODE``."""
    hashes = hash_strings(pa.array(names, pa.string()))
    return np.maximum(hashes >> np.uint64(32), 1).astype(np.uint32)


def encode_names(column: Column, names_by_code: NamesByCode) -> AnyArray:
    """Return each row's name code, or ``UNNAMED_CODE`` if missing, and add the names to ``names_by_code``."""
    categories = column.to_categories()
    codes = hash_names(categories.values)
    names = categories.values[:_MAX_NAMES_PER_BATCH].to_pylist()
    names_by_code.update(zip(codes.tolist(), names, strict=False))
    return np.append(codes, np.uint32(UNNAMED_CODE))[np.maximum(categories.codes, -1)]


def encode_values(column: Column, names_by_code: NamesByCode) -> FloatArray:
    """Return each row's encoded value, or NaN if missing, and add any strings to ``names_by_code``."""
    numbers = column.to_numbers()
    values = np.where(np.abs(numbers) < TEXT_CODE_SCALE, numbers, np.nan)
    text_rows = np.flatnonzero(np.isposinf(numbers))  # ``to_numbers`` returns +inf for non-numeric values
    if len(text_rows):
        text_column = column if len(text_rows) == len(values) else column.take(text_rows)
        codes = encode_names(text_column, names_by_code)
        values[text_rows] = np.where(codes != UNNAMED_CODE, codes * TEXT_CODE_SCALE, np.nan)
    return values


def encode_classes(classes: Sequence[str], names_by_code: NamesByCode | None = None) -> FloatArray:
    """Return the encoded value of a label of each of ``classes``."""
    column = Column.from_arrow(pa.array(classes, pa.string()))
    return encode_values(column, {} if names_by_code is None else names_by_code)


def is_text(values: FloatArray) -> AnyArray:
    """Return which encoded ``values`` stand for strings."""
    return values >= TEXT_CODE_SCALE


def decode_value(value: float, names_by_code: NamesByCode) -> str:
    """Return the string that ``value`` encodes, or the number as a string."""
    if value >= TEXT_CODE_SCALE:
        return decode_name(int(value / TEXT_CODE_SCALE), names_by_code)
    return f"{value:.15g}"


def decode_name(code: int, names_by_code: NamesByCode) -> str:
    return names_by_code.get(code, "(unnamed)")


def find_most_frequent(values: AnyArray, max_count: int) -> list[Any]:
    """Return at most ``max_count`` distinct ``values``, in descending order of frequency."""
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[np.argsort(-counts, kind="stable")[:max_count]].tolist()
