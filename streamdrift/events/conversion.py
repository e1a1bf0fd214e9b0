"""Converts Arrow values to numbers or to canonical category strings, whatever their source type.

Each array has one canonical type: null, bool, int64, float64, string, timestamp, a list of those, or a
struct of class probabilities. The result for a value never depends on the other values in its array.
"""

import json
import unicodedata
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamdrift.arrays import BoolArray, FloatArray
from streamdrift.events.value_digest import DIGEST_PREFIX, ValueDigest

NULL_STRINGS = ("", "NaN", "nan", "NULL", "null")
NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"

_NON_SPACE_ASCII_BYTES = bytes(range(ord("!"), ord("~") + 1))
_TRUE_STRINGS = ("true", "True", "TRUE")
_FALSE_STRINGS = ("false", "False", "FALSE")
# "NA" and "None" are null as numbers, but valid as categories.
_NUMBER_BY_KEYWORD = {
    **dict.fromkeys((*NULL_STRINGS, "NA", "None"), np.nan),
    **dict.fromkeys(_TRUE_STRINGS, 1.0),
    **dict.fromkeys(_FALSE_STRINGS, 0.0),
}
_CATEGORY_BY_KEYWORD = {
    **dict.fromkeys(NULL_STRINGS),
    **dict.fromkeys(_TRUE_STRINGS, "true"),
    **dict.fromkeys(_FALSE_STRINGS, "false"),
}
_CATEGORY_KEYWORD_LOOKUP = pc.SetLookupOptions(pa.array(list(_CATEGORY_BY_KEYWORD)))
_NULL_STRING_LOOKUP = pc.SetLookupOptions(pa.array([*NULL_STRINGS, None]))
_TRIAL_CAST_LENGTH = 16


def to_numpy_mask(booleans: pa.Array) -> BoolArray:
    """Convert Arrow booleans to NumPy, with False for null."""
    return (booleans.fill_null(False) if booleans.null_count else booleans).to_numpy(zero_copy_only=False)


def parse_json(text: bytes | str) -> Any:
    """Parse JSON, including the unquoted NaN and Infinity that Python writes. Raise ``ValueError``."""
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return json.loads(text if isinstance(text, str) else text.decode("utf-8-sig"))


def is_null(array: pa.Array) -> BoolArray:
    """Return whether each value is null, NaN or, after trimming, one of NULL_STRINGS."""
    if pa.types.is_string(array.type):
        return to_numpy_mask(pc.is_in(pc.utf8_trim_whitespace(array), options=_NULL_STRING_LOOKUP))
    return to_numpy_mask(array.is_null(nan_is_null=True))


def convert_to_numbers(array: pa.Array) -> FloatArray:
    """Return the values as floats: NaN for a null, and +inf for any other that is not a finite number."""
    arrow_type = array.type
    if pa.types.is_string(arrow_type):
        return _parse_numbers(array)
    if pa.types.is_floating(arrow_type):
        numbers = array.to_numpy(zero_copy_only=False)
        is_negative_infinity = numbers == -np.inf
        if np.count_nonzero(is_negative_infinity):
            return np.where(is_negative_infinity, np.inf, numbers)
        return numbers
    if pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type):
        return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.where(is_null(array), np.nan, np.inf)


def convert_to_strings(array: pa.Array) -> pa.Array:
    """Return each value's canonical string: "7" for 7, 7.0 and " 7.0".

    The result is null for nulls, infinities, lists and maps.
    """
    arrow_type = array.type
    if pa.types.is_string(arrow_type):
        return _canonicalize_strings(array)
    if pa.types.is_floating(arrow_type):
        numbers = array.to_numpy(zero_copy_only=False)
        is_integer = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2.0**63)
        integer_strings = pa.array(np.where(is_integer, numbers, 0).astype(np.int64)).cast(pa.string())
        if is_integer.all():
            return integer_strings
        float_strings = pa.array(numbers, mask=~np.isfinite(numbers)).cast(pa.string())
        return pc.if_else(is_integer, integer_strings, float_strings)
    return pa.nulls(len(array), pa.string()) if pa.types.is_nested(arrow_type) else array.cast(pa.string())


def normalize_categories(strings: pa.Array) -> pa.Array:
    """Return comparison keys: NFKC-normalized and case-folded, with each run of whitespace as one space."""
    data = get_string_bytes(strings)
    if data.isascii() and not any(whitespace in data for whitespace in (b"  ", b"\t", b"\n")):
        return strings if data.islower() else pc.ascii_lower(strings)
    word_lists = (unicodedata.normalize("NFKC", text).casefold().split() for text in strings.to_pylist())
    return pa.array(map(" ".join, word_lists), pa.string())


def parse_json_containers(strings: pa.Array) -> dict[int, list[Any] | dict[str, Any]]:
    """Parse the strings that are a JSON array or object, as a CSV cell can be. Return them by index."""
    containers: dict[int, Any] = {}
    if not any(bracket in get_string_bytes(strings) for bracket in b"[{"):
        return containers
    indices = np.flatnonzero(to_numpy_mask(pc.match_substring_regex(strings, r"^\s*[\[{]")))
    for index, text in zip(indices.tolist(), strings.take(indices).to_pylist(), strict=True):
        with suppress(ValueError, RecursionError):
            # pandas writes lists with single quotes: ['a', 'b'].
            containers[index] = parse_json(text if '"' in text else text.replace("'", '"'))
    return containers


def find_digests(strings: pa.Array) -> dict[int, ValueDigest]:
    """Return, by index, the digests that stand for values in ``strings``."""
    data = get_string_bytes(strings)
    if b"<" not in data or DIGEST_PREFIX.encode() not in data:
        return {}
    indices = np.flatnonzero(to_numpy_mask(pc.starts_with(strings, DIGEST_PREFIX)))
    digests = map(ValueDigest.parse, strings.take(indices).to_pylist())
    return {index: digest for index, digest in zip(indices.tolist(), digests, strict=True) if digest}


def get_string_bytes(strings: pa.Array) -> bytes:
    """Return the concatenated UTF-8 of ``strings``. One scan of it often rules out a slower step."""
    offset_buffer, data_buffer = strings.buffers()[1:]
    if not len(strings) or data_buffer is None:
        return b""
    offsets = np.frombuffer(offset_buffer, np.int32, strings.offset + len(strings) + 1)
    return data_buffer[int(offsets[strings.offset]) : int(offsets[-1])].to_pybytes()


def _parse_numbers(strings: pa.Array) -> FloatArray:
    with suppress(pa.ArrowInvalid):
        # A failing cast of the whole array is slow, so try a prefix first.
        strings[:_TRIAL_CAST_LENGTH].cast(pa.float64())
        numbers = strings.cast(pa.float64()).to_numpy(zero_copy_only=False)
        if np.count_nonzero(np.isfinite(numbers)) == len(strings) - strings.null_count:
            return numbers
    encoded = strings.fill_null("").dictionary_encode()
    distinct = pc.utf8_trim_whitespace(encoded.dictionary)
    # Index -1 (not a keyword) selects the final +inf.
    keyword_indices = pc.index_in(distinct, pa.array(list(_NUMBER_BY_KEYWORD))).fill_null(-1).to_numpy()
    numbers = np.array([*_NUMBER_BY_KEYWORD.values(), np.inf])[keyword_indices]
    is_number = pc.match_substring_regex(distinct, NUMBER_PATTERN)
    numbers[to_numpy_mask(is_number)] = convert_to_numbers(distinct.filter(is_number).cast(pa.float64()))
    for index, digest in find_digests(distinct).items():
        numbers[index] = digest.number
    return numbers[encoded.indices.to_numpy()]


def _canonicalize_strings(strings: pa.Array) -> pa.Array:
    """Return canonical strings: the ``strings`` object itself if a byte scan shows that none changes."""
    data = get_string_bytes(strings)
    if data.translate(None, _NON_SPACE_ASCII_BYTES):
        strings = pc.utf8_trim_whitespace(strings)
    if not data.isascii():
        # macOS stores accents as separate combining characters (NFD).
        composed = [text and unicodedata.normalize("NFC", text) for text in strings.to_pylist()]
        strings = pa.array(composed, pa.string())
    keyword_indices = pc.index_in(strings, options=_CATEGORY_KEYWORD_LOOKUP)
    if keyword_indices.null_count < len(keyword_indices):
        replacements = pa.array(list(_CATEGORY_BY_KEYWORD.values())).take(keyword_indices)
        strings = pc.if_else(keyword_indices.is_valid(), replacements, strings)
    # The search for one byte is much faster than that for two, so it comes first.
    if not (b"[" in data or b"{" in data or (b"." in data and b".0" in data)):
        return strings
    is_container = np.zeros(len(strings), bool)
    is_container[list(parse_json_containers(strings))] = True
    # Only a zero fraction is removed: "007" is a code, and versions "1.1" and "1.10" differ.
    return pc.if_else(is_container, None, pc.replace_substring_regex(strings, r"^(-?\d+)\.0+$", r"\1"))
