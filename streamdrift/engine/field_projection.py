"""Removes the values of unmonitored fields from the events that are forwarded after a spec exists."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from streamdrift.engine.spec import AggregationSpec
from streamdrift.events.batch import EventBatch, casefold_name
from streamdrift.events.chunks import ColumnChunk, merge_chunks
from streamdrift.events.column import Column
from streamdrift.events.maps import MARKER_SUFFIX


def project_monitored_fields(events: EventBatch, specs: Sequence[AggregationSpec]) -> EventBatch:
    """Return ``events`` with the values of its roles and of the features that any of ``specs`` monitors.

    Another field keeps only whether it is present, null or absent. That is all that a summary reads of it,
    to find added fields and null parent objects. The keys of a map are data, so they are dropped.
    Without a spec, any field may become a feature, and all are kept.
    """
    if not specs:
        return events
    monitored_names = {casefold_name(feature.name) for spec in specs for feature in spec.schema.features}
    map_prefixes = tuple(f"{path}." for spec in specs for path in spec.schema.map_paths)
    features = {}
    for name, column in events.features.items():
        if casefold_name(name) in monitored_names:
            features[name] = column
        elif name.endswith(MARKER_SUFFIX) or not name.startswith(map_prefixes):
            features[name] = _reduce_to_presence(column)
    return replace(events, features=features)


def _reduce_to_presence(column: Column) -> Column:
    """Return ``column`` with ``True`` in place of each value that is not null."""
    rows = np.flatnonzero(~column.is_absent())
    flags = pa.array(np.ones(len(rows), bool), mask=~column.is_present()[rows])
    return Column(len(column), merge_chunks([ColumnChunk(flags, rows)], len(column)))
