"""``topics.filter``: selects one monitor's records from a stream that several monitors share.

It runs before decoding, and reads only the filter's fields. Another monitor's record therefore costs little,
and can affect neither the inferred schema nor the limits on fields.

Values are compared as text, so that ``7`` in the config matches both JSON's 7 and a CSV file's "7".
A record that cannot be parsed has no known owner. It is selected, so that the decoder rejects it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import compress, repeat
from operator import is_
from typing import Any, TypedDict

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamdrift.arrays import BoolArray, IntArray
from streamdrift.config import Config
from streamdrift.config.kafka import FilterValue
from streamdrift.events.chunks import to_json_builtin
from streamdrift.events.decoder import parse_json_record
from streamdrift.events.field_collector import InvalidRecordError


@dataclass(frozen=True)
class RecordFilter:
    """Each ``select_*`` method returns the ascending indices of the records that match in every field."""

    texts_by_path: Mapping[str, frozenset[str]]  # the accepted values, by dotted path
    selects_missing: bool  # whether a missing or null field matches

    @staticmethod
    def from_config(config: Config, *, selects_missing: bool) -> RecordFilter | None:
        """Return ``None`` without a filter. ``selects_missing`` suits labels and references."""
        texts_by_path = {
            path: frozenset(text for value in values for text in _list_spellings(value))
            for path, values in config.topics.filter.items()
        }
        return RecordFilter(texts_by_path, selects_missing) if texts_by_path else None

    @property
    def top_level_keys(self) -> frozenset[str]:
        """The keys or columns that are read. A dotted path may be one key, or several nested ones."""
        return frozenset(key for path in self.texts_by_path for key in (path, path.partition(".")[0]))

    def select_payloads(self, payloads: Sequence[bytes | None]) -> IntArray:
        decode_keys = _create_key_decoder(self.top_level_keys)
        objects: list[Any] = []
        remaining_payloads = iter(payloads)
        while len(objects) < len(payloads):
            try:
                # If a payload raises, ``extend`` keeps the objects before it, and the iterator is past it.
                objects.extend(map(decode_keys, remaining_payloads))
            except msgspec.DecodeError, ValueError, TypeError, RecursionError:
                objects.append(None)
                with suppress(InvalidRecordError):  # the lenient parser also accepts NaN
                    objects[-1] = parse_json_record(payloads[len(objects) - 1])
        return self.select_objects(objects)

    def select_objects(self, objects: Sequence[Any]) -> IntArray:
        if not all(map(isinstance, objects, repeat(dict))):
            objects = [dict(each) if hasattr(each, "keys") else to_json_builtin(each) for each in objects]
        is_object = _find_dicts(objects)
        dicts = list(compress(objects, is_object))
        is_match = np.ones(len(dicts), bool)
        for path, texts in self.texts_by_path.items():
            is_equal, is_missing = _compare_values(dicts, path, texts)
            is_match &= is_equal | (is_missing & self.selects_missing)
        is_selected = ~is_object
        is_selected[is_object] = is_match
        return np.flatnonzero(is_selected)

    def select_table_rows(self, table: pa.Table) -> IntArray:
        """A table without a field's column is an export of one model, so that field is not tested."""
        is_selected = np.ones(table.num_rows, bool)
        for path, texts in self.texts_by_path.items():
            if (column := _find_column(table, path)) is None:
                continue
            if pa.types.is_nested(column.type):
                return np.empty(0, np.int64)
            accepted_texts = [*texts, None, ""] if self.selects_missing else list(texts)
            is_match = pc.is_in(column.cast(pa.string()), pa.array(accepted_texts, pa.string()))
            is_selected &= is_match.to_numpy()
        return np.flatnonzero(is_selected)


def _list_spellings(value: FilterValue) -> tuple[str, ...]:
    """Return the texts to which Python and Arrow convert a field that equals ``value``."""
    text = str(value)
    if text in ("true", "True", "false", "False"):
        return text.lower(), text.title()
    return (text, f"{text}.0") if re.fullmatch(r"-?\d+", text) else (text,)


@cache
def _create_key_decoder(keys: frozenset[str]) -> Callable[[Any], Any]:
    """Return a parser of JSON objects that skips all but ``keys``."""
    object_type = TypedDict("object_type", dict.fromkeys(keys, Any), total=False)  # type: ignore[misc]
    return msgspec.json.Decoder(object_type).decode


def _find_dicts(values: Sequence[Any]) -> BoolArray:
    return np.fromiter(map(isinstance, values, repeat(dict)), bool, len(values))


def _compare_values(dicts: Sequence[Any], path: str, texts: frozenset[str]) -> tuple[BoolArray, BoolArray]:
    """Return [dict] whether its value at ``path`` is in ``texts``, and whether it is missing or null."""
    values = list(map(dict.get, dicts, repeat(path)))
    is_missing = np.fromiter(map(is_, values, repeat(None)), bool, len(values))
    is_equal = np.fromiter(map(texts.__contains__, map(str, values)), bool, len(values)) & ~is_missing
    key, separator, remaining_path = path.partition(".")
    if separator:
        children = list(map(dict.get, dicts, repeat(key)))
        is_nested = _find_dicts(children) & is_missing
        nested_dicts = list(compress(children, is_nested))
        is_equal[is_nested], is_missing[is_nested] = _compare_values(nested_dicts, remaining_path, texts)
    return is_equal, is_missing


def _find_column(table: pa.Table, path: str) -> pa.ChunkedArray | None:
    """Return the column, struct field or map entry at the dotted ``path``."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name == path:
            return column
        if not path.startswith(f"{name}."):
            continue
        if pa.types.is_struct(column.type):
            return _find_column(pa.table({name: column}).flatten(), path)
        if pa.types.is_map(column.type) and pa.types.is_string(column.type.key_type):
            return pc.map_lookup(column, path.removeprefix(f"{name}."), "last")
    return None
