"""The decoder's fast path: a msgspec Struct type, generated from sample records, and its column builder.

The schema affects only speed. A record that does not match it exactly goes through
``FieldCollector.add_objects`` instead, which yields the same values.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, is_not, itemgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from streamdrift.arrays import IntArray
from streamdrift.events.chunks import ColumnChunk
from streamdrift.events.field_collector import MAX_FIELD_COUNT, FieldCollector
from streamdrift.events.msgpack_buffer import ABSENT_SENTINEL, JsonNumber, JsonScalar, MsgpackRowBuffer
from streamdrift.events.redaction import redact_key

# The characters that msgspec rejects in a field name.
_UNSUPPORTED_KEY_PATTERN = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')


class RecordSchema:
    """The keys and value types of ``sample_records``, including their nested objects.

    A path that ``is_ignored`` accepts may have any value, and yields no column.
    """

    def __init__(self, sample_records: Sequence[dict[Any, Any]], is_ignored: Callable[[str], bool]) -> None:
        paths: set[str] = set()
        self._root = _ObjectSchema(sample_records, "", is_ignored, paths)
        self.field_count = len(paths)
        self.struct_type = self._root.struct_type
        self.decode_json = msgspec.json.Decoder(self.struct_type).decode

    def collect_fields(self, blocks: Iterable[tuple[list[Any], IntArray]], fields: FieldCollector) -> None:
        """Add ``blocks`` to ``fields``. A block is instances of ``struct_type``, and the row of each."""
        accumulator = _ObjectAccumulator(self._root)
        for structs, rows in blocks:
            accumulator.add_structs(structs, rows)
        accumulator.write_fields(fields)


class _ObjectSchema:
    """The schema of the JSON object at the path ``prefix``. It adds its paths to ``used_paths``.

    Fields are identified by generated attribute names ("field0"), since a JSON key can be any string.
    """

    def __init__(
        self,
        sample_objects: Sequence[dict[Any, Any]],
        prefix: str,
        is_ignored: Callable[[str], bool],
        used_paths: set[str],
    ) -> None:
        self.field_paths: dict[str, str] = {}  # of every field that is not ignored
        # Each of those fields is in exactly one of the next four.
        self.scalar_fields: list[str] = []
        self.list_item_types: dict[str, pa.DataType] = {}
        self.mixed_type_fields: list[str] = []  # lists of other items, which are converted value by value
        self.children: dict[str, _ObjectSchema] = {}

        values_by_key = defaultdict(list)
        for key, value in chain.from_iterable(sample.items() for sample in sample_objects):
            values_by_key[key].append(value)
        json_keys: dict[str, str] = {}
        annotations: dict[str, Any] = {}
        for key, values in values_by_key.items():
            path = prefix + (redact_key(str(key)) if prefix else str(key))
            is_unsupported = not isinstance(key, str) or _UNSUPPORTED_KEY_PATTERN.search(key)
            if is_unsupported or path in used_paths or len(used_paths) >= MAX_FIELD_COUNT:
                continue
            used_paths.add(path)
            name = f"field{len(json_keys)}"
            json_keys[name] = key
            if is_ignored(path):
                annotations[name] = Any
                continue
            self.field_paths[name] = path
            if child_objects := [value for value in values if isinstance(value, dict)]:
                self.children[name] = _ObjectSchema(child_objects, path + ".", is_ignored, used_paths)
                annotations[name] = self.children[name].struct_type | None
            else:
                annotations[name] = self._register_leaf(name, values)

        field_specs = [(name, annotation, ABSENT_SENTINEL) for name, annotation in annotations.items()]
        self.struct_type: Any = msgspec.defstruct(
            "Record", field_specs, rename=json_keys, forbid_unknown_fields=True, gc=False
        )
        scalar_indices = [i for i, name in enumerate(json_keys) if annotations[name] is JsonScalar]
        needs_selection = 0 < len(scalar_indices) < len(json_keys)
        self._select_scalars = itemgetter(*scalar_indices) if needs_selection else None

    def extract_scalar_rows(self, structs: list[Any]) -> list[Any]:
        """Return the values of ``scalar_fields`` for each Struct."""
        rows = map(msgspec.structs.astuple, structs)
        return list(map(self._select_scalars, rows) if self._select_scalars else rows)

    def _register_leaf(self, name: str, sample_values: list[Any]) -> Any:
        """Classify a field that is never an object, and return its type annotation."""
        if not (lists := [value for value in sample_values if isinstance(value, list)]):
            self.scalar_fields.append(name)
            return JsonScalar
        item_types = set(map(type, chain.from_iterable(lists)))
        if item_types <= {int, float}:
            self.list_item_types[name] = pa.float64()
            return JsonScalar | list[JsonNumber]
        if item_types == {str}:
            self.list_item_types[name] = pa.string()
            return JsonScalar | list[str]
        self.mixed_type_fields.append(name)
        return JsonScalar | list[Any]


class _ObjectAccumulator:
    """Accumulates the values of one ``_ObjectSchema`` over a batch."""

    def __init__(self, schema: _ObjectSchema) -> None:
        self._schema = schema
        self._scalars = MsgpackRowBuffer(len(schema.scalar_fields))
        self._scalar_row_blocks = [np.empty(0, np.int64)]
        self._lists = {name: _ListAccumulator() for name in schema.list_item_types}
        self._children = {name: _ObjectAccumulator(child) for name, child in schema.children.items()}
        # By field: the values that no buffer accepts, and the blocks of their rows.
        self._unbuffered: dict[str, tuple[list[Any], list[IntArray]]] = defaultdict(lambda: ([], []))

    def add_structs(self, structs: list[Any], rows: IntArray) -> None:
        schema = self._schema
        unbuffered_fields = schema.mixed_type_fields
        if schema.scalar_fields and self._scalars.add(schema.extract_scalar_rows(structs), len(rows)):
            self._scalar_row_blocks.append(rows)
        else:
            unbuffered_fields = unbuffered_fields + schema.scalar_fields
        for name in unbuffered_fields:
            self._add_unbuffered(name, list(map(attrgetter(name), structs)), rows)
        for name, accumulator in self._lists.items():
            lists, list_rows = self._extract_typed_values(list, name, structs, rows)
            if not accumulator.add_lists(lists, list_rows):
                self._add_unbuffered(name, lists, list_rows)
        for name, child in self._children.items():
            child_type = schema.children[name].struct_type
            child.add_structs(*self._extract_typed_values(child_type, name, structs, rows))

    def write_fields(self, fields: FieldCollector) -> None:
        schema = self._schema
        for name, (values, row_blocks) in self._unbuffered.items():
            fields.add_values(schema.field_paths[name], values, np.concatenate(row_blocks))
        scalar_rows = np.concatenate(self._scalar_row_blocks)
        covers_all_rows = 0 < len(scalar_rows) == fields.row_count
        for name, chunks in zip(schema.scalar_fields, self._scalars.to_column_chunks(), strict=True):
            fields.add_chunks(schema.field_paths[name], chunks, None if covers_all_rows else scalar_rows)
        for name, accumulator in self._lists.items():
            fields.add_chunks(schema.field_paths[name], [accumulator.to_chunk(schema.list_item_types[name])])
        for child in self._children.values():
            child.write_fields(fields)

    def _extract_typed_values(
        self, value_type: type, name: str, structs: list[Any], rows: IntArray
    ) -> tuple[list[Any], IntArray]:
        """Return a field's values of ``value_type``, and their rows. Store its others as unbuffered."""
        values = list(map(attrgetter(name), structs))
        if all(map(isinstance, values, repeat(value_type))):
            return values, rows
        has_type = np.fromiter(map(isinstance, values, repeat(value_type)), bool, len(values))
        self._add_unbuffered(name, list(compress(values, ~has_type)), rows[~has_type])
        return list(compress(values, has_type)), rows[has_type]

    def _add_unbuffered(self, name: str, values: list[Any], rows: IntArray) -> None:
        has_key = np.fromiter(map(is_not, values, repeat(ABSENT_SENTINEL)), bool, len(values))
        stored_values, row_blocks = self._unbuffered[name]
        stored_values.extend(compress(values, has_key))
        row_blocks.append(rows[has_key])


class _ListAccumulator:
    """Accumulates the lists of one field, whose items are all numbers or all strings."""

    def __init__(self) -> None:
        self._items = MsgpackRowBuffer(1)
        self._lengths = [0]  # with the leading 0, the cumulative sum is Arrow's list offsets
        self._row_blocks = [np.empty(0, np.int64)]

    def add_lists(self, lists: list[list[Any]], rows: IntArray) -> bool:
        """Return False, and add nothing, if MessagePack cannot encode an item."""
        lengths = list(map(len, lists))
        if not self._items.add(lists, sum(lengths)):
            return False
        self._lengths += lengths
        self._row_blocks.append(rows)
        return True

    def to_chunk(self, item_type: pa.DataType) -> ColumnChunk:
        ((items,),) = self._items.to_column_chunks()
        offsets = np.cumsum(self._lengths, dtype=np.int32)
        lists = pa.ListArray.from_arrays(offsets, items.array.cast(item_type))
        return ColumnChunk(lists, np.concatenate(self._row_blocks))
