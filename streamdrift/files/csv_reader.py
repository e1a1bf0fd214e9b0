"""Reads CSV files, as exported by databases and spreadsheets, into blocks of string columns.

Localized numbers are normalized here. Types are inferred later, by the event decoder.
"""

import codecs
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from pyarrow.csv import InvalidRow

from streamdrift.arrays import IntArray
from streamdrift.config.fields import FileSettings
from streamdrift.errors import InputError
from streamdrift.events.batch import RejectedRecord
from streamdrift.events.conversion import get_string_bytes, to_numpy_mask
from streamdrift.files.blocks import RecordBlock, compute_block_bytes
from streamdrift.files.concurrency import prefetch
from streamdrift.files.csv_dialect import (
    DIALECT_SAMPLE_BYTES,
    LOCALIZED_NUMBER_PATTERNS,
    THOUSANDS_SEPARATOR_PATTERNS,
    CsvDialect,
    detect_dialect,
)

# Arrow buffers up to 32 reads, so they are small. A row must fit in one.
_READ_BYTES = 4 * 2**20
# A multi-line cell may contain this many lines that look like rows without indicating an unclosed quote.
_MAX_ROW_LIKE_LINES = 2


def read_csv(
    source_name: str, open_text: Callable[[], pa.NativeFile], settings: FileSettings
) -> Iterator[RecordBlock]:
    """Yield the rows of a CSV file. Each call of ``open_text`` must return a new UTF-8 stream of it.

    Rows with the wrong cell count become ``malformed_records``. Blank rows are skipped.
    """
    with open_text() as stream:
        # The incremental decoder tolerates a sample that ends inside a character.
        sample = codecs.getincrementaldecoder("utf-8-sig")().decode(stream.read(DIALECT_SAMPLE_BYTES))
    dialect = detect_dialect(source_name, sample, settings)
    if dialect is None:
        return
    invalid_rows: list[InvalidRow] = []

    def record_invalid_row(row: InvalidRow) -> str:
        invalid_rows.append(row)
        return "skip"

    with (
        open_text() as stream,
        closing(prefetch(reader := _open_reader(stream, dialect, record_invalid_row))) as batches,
    ):
        next_row_number = dialect.header_line_count + 1
        for table in _coalesce_batches(batches):
            # The reader thread runs ahead and appends concurrently, so some of these follow this table.
            skipped_rows = invalid_rows.copy()
            candidate_numbers = np.arange(len(table) + len(skipped_rows)) + next_row_number
            skipped_numbers = [row.number for row in skipped_rows]
            row_numbers = np.setdiff1d(candidate_numbers, skipped_numbers, assume_unique=True)[: len(table)]
            if len(table):
                next_row_number = int(row_numbers[-1]) + 1
            skipped_count = sum(number < next_row_number for number in skipped_numbers)
            yield _build_block(source_name, dialect, table, row_numbers, skipped_rows[:skipped_count])
            del invalid_rows[:skipped_count]
        if invalid_rows:
            empty_table = reader.schema.empty_table()
            yield _build_block(source_name, dialect, empty_table, np.empty(0, np.int64), invalid_rows)


def _open_reader(
    stream: pa.NativeFile, dialect: CsvDialect, on_invalid_row: Callable[[InvalidRow], str]
) -> pa.RecordBatchReader:
    column_keys = [str(index) for index in range(len(dialect.column_names))]
    return pyarrow.csv.open_csv(
        stream,
        pyarrow.csv.ReadOptions(
            # With several threads, Arrow does not report the number of an invalid row.
            use_threads=False,
            block_size=_READ_BYTES,
            skip_rows=dialect.header_line_count,
            column_names=column_keys,
        ),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_invalid_row,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(column_keys, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            # This check takes a tenth of the parse time. ``_normalize_column`` checks non-ASCII columns.
            check_utf8=False,
        ),
    )


def _coalesce_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Combine consecutive batches into tables of the target block size."""
    buffered_batches = []
    buffered_bytes = 0
    for batch in batches:
        buffered_batches.append(batch)
        buffered_bytes += batch.nbytes
        if buffered_bytes >= compute_block_bytes(batch.nbytes / max(len(batch), 1)):
            yield pa.Table.from_batches(buffered_batches)
            buffered_batches = []
            buffered_bytes = 0
    if buffered_batches:
        yield pa.Table.from_batches(buffered_batches)


def _build_block(
    source_name: str,
    dialect: CsvDialect,
    table: pa.Table,
    row_numbers: IntArray,
    invalid_rows: list[InvalidRow],
) -> RecordBlock:
    """Drop blank rows and unnamed filler columns, name the other columns and normalize their cells."""
    if all(column.null_count for column in table.columns):
        has_values = np.any([column.is_valid().to_numpy() for column in table.columns], axis=0)
        table = table.filter(has_values)
        row_numbers = row_numbers[has_values]
    for row in invalid_rows:
        _check_unclosed_quote(source_name, dialect, row.number, row.text)
    columns = []
    column_names = []
    for index, (name, column) in enumerate(zip(dialect.column_names, table.columns, strict=True)):
        # An unnamed first column is a DataFrame's index. A trailing delimiter adds an unnamed empty one.
        if name or (index and column.null_count < len(column)):
            columns.append(_normalize_column(source_name, dialect, column.combine_chunks(), row_numbers))
            column_names.append(name or f"column {index + 1}")
    malformed_records = [
        RejectedRecord(
            f"{source_name} row {row.number}",
            f"the row has {row.actual_columns} cells, and the header has {row.expected_columns}",
            row.text.encode(),
            0,
        )
        for row in invalid_rows
        if row.text.strip(f" \t{dialect.delimiter}")
    ]
    return RecordBlock(f"{source_name} row", row_numbers, pa.table(columns, column_names), malformed_records)


def _normalize_column(
    source_name: str, dialect: CsvDialect, cells: pa.Array, row_numbers: IntArray
) -> pa.Array:
    """Validate a string column, and normalize its localized numbers if it can have any."""
    raw_bytes = get_string_bytes(cells)
    is_ascii = raw_bytes.isascii()
    if not is_ascii:
        cells.validate(full=True)
    if b"\n" in raw_bytes:
        for index in np.flatnonzero(to_numpy_mask(pc.match_substring(cells, "\n"))):
            _check_unclosed_quote(source_name, dialect, row_numbers[index], cells[index].as_py())
    # Two fast paths avoid the regular expressions: no thousands separators, or a column of times.
    if dialect.decimal_separator == "." and is_ascii and not any(byte in raw_bytes for byte in b", '"):
        return cells
    if b":" in raw_bytes and pc.all(pc.match_substring(cells, ":")).as_py():
        return cells
    return _normalize_numbers(cells, dialect.decimal_separator)


def _check_unclosed_quote(source_name: str, dialect: CsvDialect, row_number: int, text: str) -> None:
    """Raise ``InputError`` if most lines inside ``text`` look like rows.

    An unclosed quote merges all rows up to the next quote into one cell.
    """
    inner_lines = text.splitlines()[1:-1]
    delimiter_count = len(dialect.column_names) - 1
    row_like_count = sum(line.count(dialect.delimiter) == delimiter_count > 0 for line in inner_lines)
    if row_like_count > max(len(inner_lines) / 2, _MAX_ROW_LIKE_LINES):
        raise InputError(
            f"{source_name} row {row_number} opens a quote that spans the next {len(inner_lines):,} rows; "
            "close it"
        )


def _normalize_numbers(cells: pa.Array, decimal_separator: str) -> pa.Array:
    """Rewrite the cells that are numbers with a decimal point and without thousands separators."""
    is_number = pc.match_substring_regex(cells, LOCALIZED_NUMBER_PATTERNS[decimal_separator])
    if not pc.any(is_number).as_py():
        return cells
    ungrouped = pc.replace_substring_regex(cells, THOUSANDS_SEPARATOR_PATTERNS[decimal_separator], "")
    return pc.if_else(is_number, pc.replace_substring(ungrouped, ",", "."), cells)
