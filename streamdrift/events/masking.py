"""Replaces long, personal and sensitive values with their ``ValueDigest``, before a batch is kept or sent.

The rule depends on each value alone, so type inference and binning do not depend on batch boundaries.
"""

import json
import string
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamdrift.arrays import BoolArray, IntArray
from streamdrift.config import Config
from streamdrift.events.batch import EventBatch
from streamdrift.events.chunks import ColumnChunk, merge_chunks, replace_surrogates
from streamdrift.events.column import Column
from streamdrift.events.conversion import (
    convert_to_numbers,
    convert_to_strings,
    get_string_bytes,
    parse_json_containers,
    to_numpy_mask,
)
from streamdrift.events.hashing import hash_category_keys, hash_strings
from streamdrift.events.redaction import MAX_CATEGORY_LENGTH, is_sensitive_feature, is_unquotable
from streamdrift.events.timestamps import AMBIGUOUS_TIME, parse_timestamps
from streamdrift.events.value_digest import DIGEST_PREFIX, ValueDigest

# A number can be personal data only as a card number, which has 14 to 16 digits, or as a phone number.
_MIN_CARD_NUMBER = 3e13
_PERSONAL_NUMBER_PATTERN = r"^(\+\d+|[2-6]\d{13,15}|[\d.]{200,})$"
# These are never personal data, and are often distinct in every event. Skipping them saves a call per value.
_ORDINARY_TEXT_PATTERN = r"^(.{0,2}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d{4}-\d\d-\d\d[T ][\d:.]+Z?)$"
# Masking makes several temporary copies of its input, so a larger array is split.
_MAX_SLICE_BYTES = 1 << 20
_LETTER_BYTES = string.ascii_letters.encode()
_DIGIT_BYTES = string.digits.encode()
# A number, or a text as short as a number in a CSV file, counts as this many bytes.
_NUMBER_BYTES = 8
_MAX_NUMBER_TEXT_BYTES = 24


@dataclass(frozen=True)
class _MaskingRule:
    masks_all_text: bool
    masks_all_numbers: bool = False


def mask_values(events: EventBatch, config: Config) -> EventBatch:
    """Return ``events`` with a digest for each feature or entity value that ``is_unquotable``. Idempotent.

    Bins are fitted to numbers, so those of a sensitive field stay unless it is declared categorical.
    """
    fields = config.fields

    def mask_field(name: str, column: Column) -> Column:
        is_sensitive = is_sensitive_feature(name, fields.sensitive)
        is_categorical = name in fields.segments or fields.types.get(name) == "categorical"
        return _mask_column(column, _MaskingRule(is_sensitive, is_sensitive and is_categorical))

    roles = dict(events.roles)
    if "entity" in roles:
        is_sensitive = is_sensitive_feature(fields.entity or "", fields.sensitive)
        roles["entity"] = _mask_column(roles["entity"], _MaskingRule(is_sensitive, is_sensitive))
    features = {name: mask_field(name, column) for name, column in events.features.items()}
    return replace(events, features=features, roles=roles)


def mask_ids(column: Column) -> Column:
    """Return the event ids for quoting, with null for one that is an e-mail address or a phone number."""

    def mask_array(array: pa.Array) -> pa.Array:
        if not pa.types.is_string(array.type) or not any(byte in get_string_bytes(array) for byte in b"@+"):
            return array
        return pc.if_else(pc.match_substring_regex(array, r"@.+\.\pL{2}|^\+[\d ()-]{9,}$"), None, array)

    chunks = tuple(ColumnChunk(mask_array(chunk.array), chunk.row_indices) for chunk in column.chunks)
    return Column(len(column), chunks)


def measure_row_bytes(events: EventBatch) -> IntArray:
    """Return [row] the approximate memory of its values. It does not depend on the other rows."""
    row_bytes = np.full(len(events), 2 * _NUMBER_BYTES)  # the time and the id
    for column in (*events.features.values(), *events.roles.values()):
        for chunk in column.chunks:
            row_bytes[chunk.get_row_indices()] += _measure_value_bytes(chunk.array)
    return row_bytes


def _measure_value_bytes(array: pa.Array) -> IntArray | int:
    if pa.types.is_string(array.type):
        lengths = pc.binary_length(array).fill_null(0).to_numpy()
        return np.where(lengths > _MAX_NUMBER_TEXT_BYTES, lengths, _NUMBER_BYTES)
    if not pa.types.is_list(array.type):
        return _NUMBER_BYTES * max(array.type.num_fields, 1)
    lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
    item_bytes = _measure_value_bytes(array.flatten())
    if isinstance(item_bytes, int):
        return _NUMBER_BYTES + lengths * item_bytes
    cumulative_bytes = np.r_[0, np.cumsum(item_bytes)]
    return _NUMBER_BYTES + np.diff(cumulative_bytes[np.r_[0, np.cumsum(lengths)]])


def _mask_column(column: Column, rule: _MaskingRule) -> Column:
    chunks = []
    is_changed = False
    for chunk in column.chunks:
        array = chunk.array
        if pa.types.is_list(array.type) and pa.types.is_string(array.type.value_type):
            offsets = np.r_[0, np.cumsum(pc.list_value_length(array).fill_null(0))].astype(np.int32)
            items = _mask_strings(array.flatten(), rule)
            lists = pa.ListArray.from_arrays(offsets, items, type=array.type, mask=array.is_null())
            chunks.append(ColumnChunk(lists, chunk.row_indices))
        elif (replacements := _compute_replacements(array, rule)) is not None:
            rows = chunk.get_row_indices()
            is_masked = to_numpy_mask(replacements.is_valid())
            chunks.append(ColumnChunk(array.filter(~is_masked), rows[~is_masked]))
            chunks.append(ColumnChunk(replacements.drop_null(), rows[is_masked]))
        else:
            chunks.append(chunk)
            continue
        is_changed = True
    return Column(len(column), merge_chunks(chunks, len(column))) if is_changed else column


def _mask_strings(strings: pa.Array, rule: _MaskingRule) -> pa.Array:
    replacements = _compute_replacements(strings, rule)
    return strings if replacements is None else pc.coalesce(replacements, strings)


def _compute_replacements(array: pa.Array, rule: _MaskingRule) -> pa.Array | None:
    """Return each value's replacement, or null to keep it. Return None if every value is kept."""
    is_string = pa.types.is_string(array.type)
    if pa.types.is_nested(array.type) or pa.types.is_null(array.type):
        return None
    if not (is_string or rule.masks_all_numbers):
        if pa.types.is_timestamp(array.type):
            if not rule.masks_all_text:
                return None
        elif not (convert_to_numbers(array) >= _MIN_CARD_NUMBER).any():
            return None
    if is_string and len(array) > 1 and array.nbytes > _MAX_SLICE_BYTES:
        halves = array[: len(array) // 2], array[len(array) // 2 :]
        results = [_compute_replacements(half, rule) for half in halves]
        if all(result is None for result in results):
            return None
        pairs = zip(halves, results, strict=True)
        return pa.concat_arrays(
            [pa.nulls(len(half), pa.string()) if each is None else each for half, each in pairs]
        )
    encoded = array.dictionary_encode()
    distinct = encoded.dictionary
    canonical = convert_to_strings(distinct)
    masked_indices = np.flatnonzero(_select_unquotable(distinct, canonical, rule))
    digests = _compute_digests(distinct.take(masked_indices), canonical.take(masked_indices))
    replacements = dict(zip(masked_indices.tolist(), digests, strict=True))
    if is_string and canonical.null_count:
        replacements |= _mask_containers(distinct, rule)
    if not replacements:
        return None
    return pa.array(map(replacements.get, range(len(distinct))), pa.string()).take(encoded.indices)


def _select_unquotable(values: pa.Array, canonical: pa.Array, rule: _MaskingRule) -> BoolArray:
    """Return which of ``values``, whose canonical strings are ``canonical``, need a digest."""
    is_number = np.isfinite(convert_to_numbers(values))
    is_eligible = to_numpy_mask(pc.invert(pc.starts_with(canonical, DIGEST_PREFIX)))
    is_selected = is_eligible & np.where(is_number, rule.masks_all_numbers, rule.masks_all_text)
    is_candidate = np.where(
        is_number,
        to_numpy_mask(pc.match_substring_regex(canonical, _PERSONAL_NUMBER_PATTERN)),
        ~to_numpy_mask(pc.match_substring_regex(canonical, _ORDINARY_TEXT_PATTERN)),
    )
    indices = np.flatnonzero(is_eligible & is_candidate & ~is_selected)
    is_selected[indices] = [is_unquotable(text, False) for text in canonical.take(indices).to_pylist()]
    return is_selected


def _compute_digests(values: pa.Array, canonical: pa.Array) -> list[str]:
    if not len(values):
        return []
    numbers = convert_to_numbers(values)
    numbers = np.where(np.isfinite(numbers), numbers, np.inf)
    is_timestamp = (numbers == np.inf) & (pc.binary_length(canonical).to_numpy() <= MAX_CATEGORY_LENGTH)
    if is_timestamp.any():
        is_timestamp &= parse_timestamps(Column.from_arrow(values), None) >= AMBIGUOUS_TIME
    digests = []
    for text, text_hash, category_hash, is_time, number in zip(
        canonical.to_pylist(),
        hash_strings(canonical).tolist(),
        hash_category_keys(canonical).tolist(),
        is_timestamp.tolist(),
        numbers.tolist(),
        strict=True,
    ):
        ascii_bytes = text.encode("ascii", "ignore")
        digest = ValueDigest(
            text_hash,
            category_hash,
            length=len(text),
            space_count=ascii_bytes.count(b" "),
            letter_count=len(ascii_bytes) - len(ascii_bytes.translate(None, _LETTER_BYTES)),
            digit_count=len(ascii_bytes) - len(ascii_bytes.translate(None, _DIGIT_BYTES)),
            non_ascii_count=len(text) - len(ascii_bytes),
            is_timestamp=is_time,
            number=number,
        )
        digests.append(digest.to_text())
    return digests


def _mask_containers(strings: pa.Array, rule: _MaskingRule) -> dict[int, str]:
    """Return, by index, the JSON strings with masked list items.

    An object or a nested list is invalid for every feature type, so it is emptied.
    """
    has_text = to_numpy_mask(
        pc.match_substring_regex(strings, r"""^\s*[\[{].*["'\[{]|(?s:^\s*[\[{].*["'])""")
    )
    indices = np.flatnonzero(has_text).tolist()
    containers = parse_json_containers(strings.filter(has_text))
    lists = [container for container in containers.values() if isinstance(container, list)]
    texts = [replace_surrogates(item) for items in lists for item in items if isinstance(item, str)]
    masked_texts = iter(_mask_strings(pa.array(texts, pa.string()), rule).to_pylist())

    def mask_item(item: Any) -> Any:
        return next(masked_texts) if isinstance(item, str) else [] if isinstance(item, list | dict) else item

    return {
        indices[index]: json.dumps(list(map(mask_item, container))) if isinstance(container, list) else "{}"
        for index, container in containers.items()
    }
