"""Builds columns named by dotted path from Arrow arrays or Python objects, before roles are assigned."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamdrift.arrays import IntArray
from streamdrift.events import maps
from streamdrift.events.chunks import (
    ColumnChunk,
    convert_arrow_to_chunks,
    convert_values_to_chunks,
    merge_chunks,
    replace_surrogates,
)
from streamdrift.events.column import Column
from streamdrift.events.conversion import to_numpy_mask
from streamdrift.events.redaction import redact_key

MAX_RECORD_BYTES = 4 * 2**20  # four times Kafka's default limit on a message
MAX_NESTING_DEPTH = 32
MAX_FIELD_COUNT = 10_000

_JSON_TYPE_DESCRIPTIONS: dict[type, str] = {list: "an array", str: "a string", NoneType: "null"}


class InvalidRecordError(Exception):
    """A record must be rejected. The message is the cause that its dead letter reports."""


@dataclass
class FieldCollector:
    """Accumulates the chunks of each field for a batch of ``row_count`` records.

    In the ``add_*`` methods, ``rows`` is [value] its row in the batch. None means every row, in order.
    """

    row_count: int
    chunks: dict[str, tuple[ColumnChunk, ...]] = field(default_factory=dict)  # by dotted path
    rejection_causes: dict[int, str] = field(default_factory=dict)  # by row
    protected_paths: Sequence[str] = ()  # an object that contains one of these is never dropped as a map

    def add_arrow(self, path: str, array: pa.Array, rows: IntArray | None = None) -> None:
        """Add an Arrow array. A struct or a map is flattened into one field per key."""
        arrow_type = array.type
        if isinstance(arrow_type, pa.StructType):
            for name, child_array in zip(arrow_type.names, array.flatten(), strict=True):
                self.add_arrow(f"{path}.{redact_key(name)}", child_array, rows)
        elif isinstance(arrow_type, pa.MapType):
            entry_lists = array.cast(pa.list_(pa.struct([arrow_type.key_field, arrow_type.item_field])))
            entry_rows = pc.list_parent_indices(entry_lists).to_numpy()
            entries = pa.table(
                {
                    "key": entry_lists.flatten().field(0),
                    "row": entry_rows if rows is None else rows[entry_rows],
                }
            )
            grouped = entries.group_by("key", use_threads=False).aggregate([("row", "list")])
            key_paths = [f"{path}.{redact_key(str(key))}" for key in grouped["key"].to_pylist()]
            rows_by_path = dict(zip(key_paths, grouped["row_list"].to_pylist(), strict=True))
            kept_paths = set(self._collapse_maps(rows_by_path))
            for key_index, key_path in enumerate(key_paths):
                if key_path not in kept_paths:
                    continue
                key = grouped["key"][key_index]
                has_key = to_numpy_mask(pc.map_lookup(array, key, "all").is_valid())
                key_rows = np.flatnonzero(has_key) if rows is None else rows[has_key]
                self.add_arrow(key_path, pc.map_lookup(array, key, "last").filter(has_key), key_rows)
        else:
            self.add_chunks(path, convert_arrow_to_chunks(array), rows)

    def add_values(self, path: str, values: Sequence[Any], rows: IntArray) -> None:
        self.add_chunks(path, convert_values_to_chunks(values), rows)

    def add_chunks(self, path: str, chunks: Sequence[ColumnChunk], rows: IntArray | None = None) -> None:
        remapped_chunks = tuple(chunks if rows is None else (chunk.remap_rows(rows) for chunk in chunks))
        self.chunks[path] = self.chunks.get(path, ()) + remapped_chunks

    def add_objects(self, records_by_row: Mapping[int, Any], is_ignored: Callable[[str], bool]) -> None:
        """Add parsed records of any structure, without the paths that ``is_ignored`` accepts.

        This is the decoder's fallback path. It visits every value in Python, so it is slow.
        """
        values_by_path: dict[str, dict[int, Any]] = defaultdict(dict)
        for row, record in records_by_row.items():
            try:
                for path, value in flatten_record(record, is_ignored).items():
                    values_by_path[path][row] = value
            except InvalidRecordError as error:
                self.rejection_causes[row] = str(error)
        for path in self._collapse_maps(values_by_path):
            values_by_row = values_by_path[path]
            self.add_values(path, list(values_by_row.values()), np.array(list(values_by_row)))

    def build_columns(self) -> dict[str, Column]:
        """Return the columns by dotted path, without those that are absent in every row."""
        columns = {}
        for path, chunks in self.chunks.items():
            is_dense = len(chunks) == 1 and chunks[0].row_indices is None
            if merged_chunks := chunks if is_dense else merge_chunks(chunks, self.row_count):
                columns[path] = Column(self.row_count, merged_chunks)
        return columns

    def _collapse_maps(self, rows_by_path: Mapping[str, Collection[int]]) -> list[str]:
        """Add a marker for each map, and return the MAX_FIELD_COUNT most frequent of the other paths."""
        dropped_paths: set[str] = set()
        if len(rows_by_path) >= maps.BATCH_THRESHOLDS.min_key_count:
            found_maps = maps.find_maps(
                rows_by_path, self.row_count, maps.BATCH_THRESHOLDS, self.protected_paths
            )
            for parent, paths in found_maps.items():
                marker = maps.create_marker(maps.merge_rows(rows_by_path[path] for path in paths))
                self.add_chunks(parent + maps.MARKER_SUFFIX, [marker])
                dropped_paths.update(paths)
        kept_paths = [path for path in rows_by_path if path not in dropped_paths]
        return sorted(kept_paths, key=lambda path: -len(rows_by_path[path]))[:MAX_FIELD_COUNT]


def flatten_record(record: Any, is_ignored: Callable[[str], bool]) -> dict[str, Any]:
    """Return a record's leaf values by dotted path, without the paths that ``is_ignored`` accepts.

    Raise ``InvalidRecordError`` if it is not a dict, or exceeds MAX_NESTING_DEPTH or MAX_FIELD_COUNT.
    """
    if not isinstance(record, dict):
        description = _JSON_TYPE_DESCRIPTIONS.get(type(record), "a single value")
        raise InvalidRecordError(f"expected a JSON object, found {description}")
    values = dict(_iterate_leaves(record, "", 1, is_ignored))
    if len(values) > MAX_FIELD_COUNT:
        raise InvalidRecordError(
            f"the record has {len(values):,} fields, over the limit of {MAX_FIELD_COUNT:,}"
        )
    return values


def _iterate_leaves(
    record: dict[Any, Any], prefix: str, depth: int, is_ignored: Callable[[str], bool]
) -> Iterator[tuple[str, Any]]:
    if depth > MAX_NESTING_DEPTH:
        raise InvalidRecordError(f"the record is nested deeper than the limit of {MAX_NESTING_DEPTH} levels")
    for key, value in record.items():
        name = replace_surrogates(str(key))
        path = prefix + (redact_key(name) if prefix else name)
        if is_ignored(path):
            continue
        if isinstance(value, dict):
            yield from _iterate_leaves(value, path + ".", depth + 1, is_ignored)
        else:
            yield path, value
