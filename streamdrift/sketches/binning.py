"""Binning of input columns: each value's code (bin index) and log magnitude in each series."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import (
    AnyArray,
    CodeArray,
    FloatArray,
    HashArray,
    IntArray,
    get_read_only_view,
    jit_compile,
)
from streamdrift.events.column import Column, EncodedCategories
from streamdrift.events.hashing import hash_strings
from streamdrift.events.redaction import redact_category
from streamdrift.sketches.series import BinnedSeries, FeatureEncoder
from streamdrift.sketches.slots import (
    ABOVE_RANGE_BIN,
    ABSENT_CODE,
    BELOW_RANGE_BIN,
    FIXED_POINT_SCALE,
    INVALID_CODE,
    NULL_CODE,
    UNSEEN_CATEGORY_BIN,
)

# The log magnitude of a category, or of a number that is zero, subnormal or not finite.
UNDEFINED_LOG = -(2**31)

# In characters. An unseen category is truncated to this length for messages.
_MAX_CATEGORY_TEXT_LENGTH = 80


@jit_compile
def get_outlier_key(series_index: int) -> int:
    """Return the key under which the outliers of a series are sampled. Other unseen values use its index.

    A separate key prevents many values just outside the range from displacing a sentinel such as -999.
    """
    return -2 - series_index


@dataclass(frozen=True)
class UnseenValues:
    """Occurrences of unseen categories, or of numbers outside the reference's range. Arrays are [entry]."""

    series_keys: IntArray  # the series index, or its ``get_outlier_key``
    row_indices: IntArray
    value_hashes: HashArray  # the bits of a number, or the hash of a string
    get_text: Callable[[int], str] | None = None  # maps an entry index to its string; None for numbers


@dataclass(frozen=True)
class BinnedColumns:
    """A batch of rows after binning."""

    codes: CodeArray  # [series, row]
    # int32 [series, row]: log2 |x| in fixed point minus the series' ``log_offset``, or UNDEFINED_LOG.
    log_magnitudes: AnyArray
    unseen_values: list[UnseenValues]
    values: list[FloatArray | EncodedCategories]  # [series] before binning


def bin_columns(
    encoders: Iterable[FeatureEncoder],
    series_definitions: tuple[BinnedSeries, ...],
    get_column: Callable[[str], Column],
    row_count: int,
) -> BinnedColumns:
    """Bin ``row_count`` rows of the columns that ``get_column`` returns by feature name.

    ``series_definitions`` has the bins of each series that ``encoders`` produce, in the same order.
    """
    shape = (len(series_definitions), row_count)
    binned = BinnedColumns(np.empty(shape, np.uint8), np.empty(shape, np.int32), [], [])
    series_values = (
        values
        for encoder in encoders
        for _, values in encoder.encode_column(get_column(encoder.feature.name))
    )
    out_of_range_buffer = np.empty((row_count, 3), np.int64)
    out_of_range_chunks = [out_of_range_buffer[:0]]
    for series_index, (series, values) in enumerate(zip(series_definitions, series_values, strict=True)):
        binned.values.append(values)
        if isinstance(values, EncodedCategories):
            _bin_categories(binned, series_index, series, values)
            continue
        assert series.edges is not None
        numbers = get_read_only_view(np.ascontiguousarray(values))
        out_of_range_count = _bin_numbers(
            numbers,
            numbers.view(np.int64),
            series.edges,
            series.log_offset,
            series_index,
            binned.codes,
            binned.log_magnitudes,
            out_of_range_buffer,
        )
        if out_of_range_count:
            out_of_range_chunks.append(out_of_range_buffer[:out_of_range_count].copy())
    series_keys, row_indices, value_bits = np.concatenate(out_of_range_chunks).T
    if len(series_keys):
        binned.unseen_values.append(UnseenValues(series_keys, row_indices, value_bits.view(np.uint64)))
    return binned


def _bin_categories(
    binned: BinnedColumns, series_index: int, series: BinnedSeries, categories: EncodedCategories
) -> None:
    """Write the codes of one categorical series into ``binned``, and append its unseen categories."""
    code_table = series.get_category_codes(categories.values)
    binned.codes[series_index] = code_table.take(categories.codes)
    binned.log_magnitudes[series_index] = UNDEFINED_LOG
    if UNSEEN_CATEGORY_BIN not in code_table.tobytes():
        return
    row_indices = np.flatnonzero(binned.codes[series_index] == UNSEEN_CATEGORY_BIN)
    if not len(row_indices):
        return
    dictionary_indices = categories.codes[row_indices]

    def get_text(entry_index: int) -> str:
        text = categories.values[dictionary_indices[entry_index]].as_py()
        return redact_category(text, series.is_sensitive)[:_MAX_CATEGORY_TEXT_LENGTH]

    series_keys = np.full(len(row_indices), series_index)
    value_hashes = hash_strings(categories.values)[dictionary_indices]
    binned.unseen_values.append(UnseenValues(series_keys, row_indices, value_hashes, get_text))


@jit_compile
def _bin_numbers(
    numbers: FloatArray,  # [row]
    number_bits: IntArray,  # [row] the same memory, as integers
    edges: FloatArray,
    log_offset: int,
    series_index: int,
    all_codes: CodeArray,  # [series, row]
    all_log_magnitudes: AnyArray,  # [series, row]
    out_of_range: IntArray,  # [entry, 3]
) -> int:
    """Write one series' codes and log magnitudes, and return how many values are outside the reference range.

    Each of those is written to ``out_of_range`` as its series key, row index and bits.
    """
    codes = all_codes[series_index]
    log_magnitudes = all_log_magnitudes[series_index]
    # This loop is separate from the next so that it is vectorized.
    for row in range(len(numbers)):
        # log2 is the IEEE 754 exponent plus a quadratic in the mantissa's top 8 bits, accurate to 0.01.
        exponent = (number_bits[row] >> 52) & 0x7FF
        mantissa = (number_bits[row] >> 44) & 0xFF
        quadratic_term = (89 * mantissa * (256 - mantissa)) >> 16
        log_magnitude = (exponent - 1023) * FIXED_POINT_SCALE + mantissa + quadratic_term
        log_magnitudes[row] = log_magnitude - log_offset if 0 < exponent < 0x7FF else UNDEFINED_LOG
    entry_count = 0
    for row in range(len(numbers)):
        value = numbers[row]
        # A branchless binary search of the 31 edges.
        code = 16 * (value >= edges[15])
        code += 8 * (value >= edges[np.uint64(code + 7)])
        code += 4 * (value >= edges[np.uint64(code + 3)])
        code += 2 * (value >= edges[np.uint64(code + 1)])
        code += value >= edges[np.uint64(code)]
        codes[row] = code
        if BELOW_RANGE_BIN < code < ABOVE_RANGE_BIN:
            continue
        if np.isfinite(value):
            is_near_range = code in (BELOW_RANGE_BIN, ABOVE_RANGE_BIN)
            out_of_range[entry_count, 0] = series_index if is_near_range else get_outlier_key(series_index)
            out_of_range[entry_count, 1] = row
            out_of_range[entry_count, 2] = number_bits[row] * (value != 0)  # normalizes -0.0 to 0.0
            entry_count += 1
        else:
            # A numeric column encodes invalid as +inf, absent as -inf, and null as NaN.
            codes[row] = INVALID_CODE if value > 0 else ABSENT_CODE if value < 0 else NULL_CODE
    return entry_count
