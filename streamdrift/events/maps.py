"""Detects nested objects whose keys are data, such as user ids, which would create a column for each key.

An object is such a map if it has many rare keys, and a record has few of them. The decoder replaces those
keys with one marker column. Type inference applies the same test with a lower limit, so it reaches the same
result whether or not a batch was large enough for the decoder to detect the map.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamdrift.arrays import IntArray
from streamdrift.config.fields import FEATURES_PREFIX
from streamdrift.events.chunks import ColumnChunk, merge_chunks
from streamdrift.events.column import Column

# The last component of a marker column's name. The column is true in the rows whose keys were dropped.
MARKER_SUFFIX = ".*"


@dataclass(frozen=True)
class MapThresholds:
    # Distinct rare keys that make an object a map.
    min_key_count: int
    # A key is rare if under this fraction of all rows has it. The others remain ordinary fields.
    max_key_frequency: float
    # A row that has any rare key has on average under this fraction of them.
    max_fill_fraction: float = 0.02


BATCH_THRESHOLDS = MapThresholds(min_key_count=250, max_key_frequency=0.1)
SAMPLE_THRESHOLDS = MapThresholds(min_key_count=100, max_key_frequency=0.5)


def find_maps(
    rows_by_path: Mapping[str, Collection[int]],
    row_count: int,
    thresholds: MapThresholds,
    declared_names: Iterable[str] = (),
) -> dict[str, list[str]]:
    """Return, for each map, the paths of its rare keys and of its marker.

    ``rows_by_path`` has the rows in which each path occurs. An object that contains one of
    ``declared_names`` is not a map, and neither is the record itself or its ``features`` object.
    """
    declared_parents = {parent for name in declared_names for parent, _ in _iterate_parents(name)}
    rare_paths: dict[str, list[str]] = defaultdict(list)  # by parent
    keys: dict[str, set[str]] = defaultdict(set)
    for path, rows in rows_by_path.items():
        if path.endswith(MARKER_SUFFIX) or len(rows) < thresholds.max_key_frequency * row_count:
            for parent, key in _iterate_parents(path):
                rare_paths[parent].append(path)
                keys[parent].add(key)
    maps: dict[str, list[str]] = {}
    for parent in sorted(rare_paths, key=len):
        paths = rare_paths[parent]
        is_nested_in_map = any(ancestor in maps for ancestor, _ in _iterate_parents(parent))
        if is_nested_in_map or parent.removeprefix(FEATURES_PREFIX) in declared_parents:
            continue
        if parent + MARKER_SUFFIX in rows_by_path:
            maps[parent] = paths
        elif len(keys[parent]) >= thresholds.min_key_count:
            value_count = sum(len(rows_by_path[path]) for path in paths)
            parent_row_count = len(merge_rows(rows_by_path[path] for path in paths))
            if value_count < thresholds.max_fill_fraction * len(paths) * parent_row_count:
                maps[parent] = paths
    return maps


def get_sparse_rows(columns: Mapping[str, Column]) -> dict[str, Collection[int]]:
    """Return the rows of each nested column that can be part of a map: a marker, or one with absent rows."""
    return {
        name: np.concatenate([chunk.get_row_indices() for chunk in column.chunks])
        for name, column in columns.items()
        if "." in name
        and column.chunks
        and (column.chunks[0].row_indices is not None or name.endswith(MARKER_SUFFIX))
    }


def collapse_maps(columns: Mapping[str, Column], declared_names: Iterable[str]) -> Mapping[str, Column]:
    """Return the feature ``columns`` of a batch with a marker instead of the rare keys of each map."""
    if not (rows_by_name := get_sparse_rows(columns)):
        return columns
    row_count = len(next(iter(columns.values())))
    collapsed = dict(columns)
    for parent, names in find_maps(rows_by_name, row_count, BATCH_THRESHOLDS, declared_names).items():
        for name in names:
            del collapsed[name]
        marker = create_marker(merge_rows(rows_by_name[name] for name in names))
        collapsed[parent + MARKER_SUFFIX] = Column(row_count, merge_chunks([marker], row_count))
    return collapsed


def merge_rows(row_collections: Iterable[Collection[int]]) -> IntArray:
    """Return the union, ascending."""
    return np.array(sorted(set().union(*row_collections)), np.int64)


def create_marker(rows: IntArray) -> ColumnChunk:
    return ColumnChunk(pa.array(np.ones(len(rows), bool)), rows)


def _iterate_parents(path: str) -> Iterator[tuple[str, str]]:
    """Yield each object that contains ``path`` and can be a map, with the key that ``path`` has in it."""
    while True:
        path, _, key = path.rpartition(".")
        if not path or f"{path}." == FEATURES_PREFIX:
            return
        yield path, key
