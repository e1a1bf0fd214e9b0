"""Reads Parquet files into blocks, optionally without the values of some columns."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from streamdrift.events.dataframes import to_arrow_table
from streamdrift.files.blocks import RecordBlock, compute_batch_rows

if TYPE_CHECKING:
    from pyarrow.parquet import FileMetaData, ParquetFile

# Returns True for a column that is not read, and is filled with nulls instead.
type ColumnSkipPredicate = Callable[[pa.Field], bool]

# The metadata understates the decoded size of dictionary-encoded strings, so the row count is capped too.
_MAX_READ_ROWS = 60_000
_TIMESTAMP_SCAN_ROWS = 100_000
_READ_BUFFER_BYTES = 2**16
_MIN_DECODED_VALUE_BYTES = 8


def read_parquet(
    source_name: str, path: Path, should_skip_column: ColumnSkipPredicate | None = None
) -> Iterator[RecordBlock]:
    """Yield the rows of the file at ``path``. ``source_name`` identifies it in error messages."""
    with _open_file(path) as file:
        tables = _read_partial_tables(file, should_skip_column) if should_skip_column else _read_tables(file)
        next_row_number = 1
        for table in tables:
            row_numbers = np.arange(len(table)) + next_row_number
            yield RecordBlock(f"{source_name} row", row_numbers, to_arrow_table(table))
            next_row_number += len(table)


def estimate_decoded_bytes(path: Path) -> int:
    """Estimate the in-memory size of the file's rows from its metadata."""
    with _open_file(path) as file:
        return int(_estimate_row_bytes(file.metadata) * file.metadata.num_rows)


def _open_file(path: Path) -> ParquetFile:
    # The import takes 17 MB, which a sidecar with a saved reference never needs.
    import pyarrow.parquet as pq

    return pq.ParquetFile(path, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)


def _estimate_row_bytes(metadata: FileMetaData) -> float:
    total_bytes = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    return max(total_bytes / max(metadata.num_rows, 1), _MIN_DECODED_VALUE_BYTES * metadata.num_columns, 1)


def _read_tables(file: ParquetFile) -> Iterator[pa.Table]:
    batch_rows = min(compute_batch_rows(_estimate_row_bytes(file.metadata)), _MAX_READ_ROWS)
    return map(pa.table, file.iter_batches(batch_rows))


def _read_partial_tables(file: ParquetFile, should_skip_column: ColumnSkipPredicate) -> Iterator[pa.Table]:
    """Yield tables with all the file's column names, and nulls in the skipped columns."""
    schema = file.schema_arrow
    selected_names = [field.name for field in schema if not should_skip_column(field)]
    for batch in file.iter_batches(_TIMESTAMP_SCAN_ROWS, columns=selected_names):
        selected = dict(zip(batch.schema.names, batch.columns, strict=True))
        columns = [
            _create_null_array(len(batch), field.type) if should_skip_column(field) else selected[field.name]
            for field in schema
        ]
        yield pa.table(columns, schema.names)


def _create_null_array(row_count: int, data_type: pa.DataType) -> pa.Array:
    """Return nulls. A struct keeps its nested field names, which are feature names."""
    if not pa.types.is_struct(data_type):
        return pa.nulls(row_count)
    children = [_create_null_array(row_count, child.type) for child in data_type]
    return pa.StructArray.from_arrays(children, data_type.names)
