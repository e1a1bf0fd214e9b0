"""Converts a caller's DataFrame to an Arrow table, without importing pandas or Polars."""

from typing import Any

import pyarrow as pa

from streamdrift.errors import InputError
from streamdrift.events.chunks import CONVERSION_ERRORS, stringify_value

# The column name that pandas exports an unnamed index under.
_UNNAMED_INDEX_COLUMN = "__index_level_0__"


def to_arrow_table(data: Any) -> pa.Table | None:
    """Return ``data`` as an Arrow table, or None if it is not tabular.

    A pandas index becomes a column only if it has a name, or holds timestamps (then it is named "index").
    """
    if type(data).__name__ in ("Series", "ChunkedArray"):
        raise InputError("expected a table, found a single column or row; pass a DataFrame or a dict")
    if type(data).__module__.partition(".")[0] == "pandas" and hasattr(data, "columns"):
        data = _convert_pandas_frame(data)
    if not hasattr(data, "__arrow_c_stream__"):
        return None
    table = data if isinstance(data, pa.Table) else pa.table(data)
    column_index = table.schema.get_field_index(_UNNAMED_INDEX_COLUMN)
    if column_index < 0:
        return table
    if pa.types.is_timestamp(table.schema.types[column_index]):
        return table.set_column(column_index, "index", table[column_index])
    return table.remove_column(column_index)


def _convert_pandas_frame(frame: Any) -> pa.Table:
    if frame.index.dtype.kind == "M" and frame.index.name is None:
        frame = frame.rename_axis(_UNNAMED_INDEX_COLUMN)
    if all(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    arrays = [_convert_pandas_series(series) for _, series in frame.items()]
    return pa.table(arrays, list(map(str, frame.columns)))


def _convert_pandas_series(series: Any) -> pa.Array:
    try:
        return pa.array(series, from_pandas=True)
    except CONVERSION_ERRORS:
        # Mixed types, such as "n/a" among numbers.
        return pa.array([stringify_value(value) for value in series], pa.string())
