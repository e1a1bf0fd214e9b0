"""Detects the delimiter, header row and decimal separator of a CSV file from its first bytes."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from streamdrift.config.fields import FileSettings
from streamdrift.errors import InputError
from streamdrift.events.conversion import NUMBER_PATTERN, to_numpy_mask

DIALECT_SAMPLE_BYTES = 2**20

_SPACE_SEPARATORS = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}'"
# By decimal separator: a regular expression for a thousands separator.
THOUSANDS_SEPARATOR_PATTERNS = {".": f"[,{_SPACE_SEPARATORS}]", ",": f"[.{_SPACE_SEPARATORS}]"}
# By decimal separator: a regular expression for a whole cell, such as 1,234.5 or 1.234,5.
LOCALIZED_NUMBER_PATTERNS = {
    decimal: rf"^ *[+-]?([1-9]\d{{0,2}}({thousands}\d{{3}})+|\d+)([{decimal}]\d+)?([eE][+-]?\d+)? *$"
    for decimal, thousands in THOUSANDS_SEPARATOR_PATTERNS.items()
}

_CANDIDATE_DELIMITERS = ";\t|,"  # the earlier one wins a tie
_MAX_SAMPLE_ROWS = 1_000
_MAX_HEADER_CANDIDATES = 20
_MAX_UTF8_CHARACTER_BYTES = 4


@dataclass(frozen=True)
class CsvDialect:
    delimiter: str
    column_names: list[str]
    header_line_count: int  # the header and all lines above it
    decimal_separator: str


class _SampleRow(NamedTuple):
    line_number: int  # one-based, of the row's last line
    cells: list[str]


def detect_dialect(source_name: str, sample: str, settings: FileSettings) -> CsvDialect | None:
    """Return the dialect of a file, or None if the file has no data rows.

    ``sample`` is its first ``DIALECT_SAMPLE_BYTES`` bytes, decoded. Values in ``settings`` take priority.
    The delimiter is the one with which the most rows have the same cell count, and the header is among
    the first rows with that count. Raises ``InputError`` if the header is missing.
    """
    rows_by_delimiter = {
        delimiter: rows
        for delimiter in settings.delimiter or _CANDIDATE_DELIMITERS
        if (rows := _parse_rows(sample, delimiter))
    }
    if not rows_by_delimiter:
        return None
    delimiter = max(rows_by_delimiter, key=lambda candidate: _score_delimiter(rows_by_delimiter[candidate]))
    all_rows = rows_by_delimiter[delimiter]
    width, _ = _find_modal_width(all_rows)
    # A wider row above the first of the modal width is a header whose data rows omit trailing empty cells.
    first_line_number = next(row.line_number for row in all_rows if len(row.cells) == width)
    rows = [
        row
        for row in all_rows
        if len(row.cells) == width or (len(row.cells) > width and row.line_number < first_line_number)
    ]
    header_index = _find_header_index([row.cells for row in rows[:_MAX_HEADER_CANDIDATES]])
    header = rows[header_index]
    column_names = [cell.strip() for cell in header.cells]

    is_whole_file = len(sample.encode()) < DIALECT_SAMPLE_BYTES - _MAX_UTF8_CHARACTER_BYTES
    if is_whole_file and not sample.splitlines()[header.line_number :]:
        return None
    numeric_names = [name for name in column_names if re.match(NUMBER_PATTERN, name)]
    # Column indices are valid names: they are the default header of a DataFrame.
    if len(numeric_names) > width / 2 and not set(numeric_names) <= set(map(str, range(width))):
        raise InputError(
            f"{source_name} line {header.line_number} holds numbers where the column names should be; "
            "add a header"
        )
    data_cells = [cell for row in rows[header_index + 1 :] for cell in row.cells]
    decimal_separator = settings.decimal or _detect_decimal_separator(source_name, data_cells)
    return CsvDialect(delimiter, column_names, header.line_number, decimal_separator)


def _parse_rows(sample: str, delimiter: str) -> list[_SampleRow]:
    """Return the first rows of ``sample``, without blank ones."""
    reader = csv.reader(io.StringIO(sample, newline=""), delimiter=delimiter)
    rows = []
    # A cell over the csv module's field size limit ends the sample.
    with suppress(csv.Error):
        for cells in islice(reader, _MAX_SAMPLE_ROWS):
            if "".join(cells).strip():
                rows.append(_SampleRow(reader.line_num, cells))
    return rows


def _find_modal_width(rows: list[_SampleRow]) -> tuple[int, int]:
    """Return the most frequent cell count, and the number of rows that have it."""
    return Counter(len(row.cells) for row in rows).most_common(1)[0]


def _score_delimiter(rows: list[_SampleRow]) -> tuple[bool, int]:
    """Return a sort key: a delimiter that splits rows ranks first, and then the most consistent one."""
    width, row_count = _find_modal_width(rows)
    return width > 1, row_count


def _find_header_index(rows: list[list[str]]) -> int:
    """Return the index of the row with the most non-empty cells, among row 0 and the rows without numbers.

    This skips titles and rows of column group names, which have empty cells.
    """
    # The header of a DataFrame is complete except for its unnamed index column.
    if len(rows[0]) > 2 and all(rows[0][1:]):
        return 0
    non_empty_counts = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
    non_numeric_indices = [
        index
        for index, cells in enumerate(rows)
        if not any(re.match(NUMBER_PATTERN, cell.strip()) for cell in cells)
    ]
    return max([0, *non_numeric_indices], key=non_empty_counts.__getitem__)


def _detect_decimal_separator(source_name: str, cells: list[str]) -> str:
    """Return the separator with which more cells are numbers. Raises ``InputError`` if it is ambiguous."""
    strings = pa.array(cells, pa.string())
    matches_point = to_numpy_mask(pc.match_substring_regex(strings, LOCALIZED_NUMBER_PATTERNS["."]))
    matches_comma = to_numpy_mask(pc.match_substring_regex(strings, LOCALIZED_NUMBER_PATTERNS[","]))
    if (matches_point != matches_comma).any():
        comma_only_count = (matches_comma & ~matches_point).sum()
        point_only_count = (matches_point & ~matches_comma).sum()
        return "," if comma_only_count > point_only_count else "."
    ambiguous_cells = strings.filter(matches_point & to_numpy_mask(pc.match_substring(strings, ",")))
    if len(ambiguous_cells):
        raise InputError(
            f"in {source_name}, the comma in {ambiguous_cells[0].as_py()!r} may separate decimals or "
            'thousands; set files.decimal to "," or "."'
        )
    return "."
