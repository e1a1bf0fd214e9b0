"""``RecordSource``: one interface to files, directories, globs, pipes, tables and lists of dicts.

Compression is detected from a file's magic bytes, and its format from its magic bytes, suffix or content.
"""

import codecs
import glob
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from enum import Enum, auto
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamdrift.config.fields import FileSettings
from streamdrift.errors import InputError
from streamdrift.events.dataframes import to_arrow_table
from streamdrift.events.record_filter import RecordFilter
from streamdrift.files.blocks import MAX_BLOCK_ROWS, RecordBlock
from streamdrift.files.csv_reader import read_csv
from streamdrift.files.json_reader import read_json
from streamdrift.files.parquet_reader import ColumnSkipPredicate, estimate_decoded_bytes, read_parquet


class _FileFormat(Enum):
    JSON = auto()
    CSV = auto()
    PARQUET = auto()


_FORMATS_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _FileFormat.JSON),
    **dict.fromkeys((".csv", ".tsv"), _FileFormat.CSV),
    **dict.fromkeys((".parquet", ".pq"), _FileFormat.PARQUET),
}
_COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")
_CODECS_BY_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_PARQUET_MAGIC = b"PAR1"
_UNSUPPORTED_FORMATS_BY_MAGIC = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"Obj\x01": "an Avro file",
    b"ARROW1": "an Arrow file",
    b"SDRF": "a saved reference or monitor",
}
_FORMAT_DETECTION_BYTES = 256
_STDIN_PATH = "-"


class _InputFile(NamedTuple):
    name: str  # for error messages; it differs from ``path`` for a pipe
    path: Path


class RecordSource:
    """Records that can be read any number of times.

    ``data`` is a path, a list of paths, a table or an iterable of dicts. A path may be a file, a directory,
    a glob, a pipe or ``-`` for standard input. ``name`` identifies in-memory data in error messages.
    Records that ``record_filter`` does not select are omitted; the others keep their numbers.
    """

    def __init__(
        self,
        data: Any,
        settings: FileSettings,
        name: str = "the input",
        record_filter: RecordFilter | None = None,
    ) -> None:
        self.record_filter = record_filter
        self.name = name
        self._settings = settings
        self._files: list[_InputFile] = []
        self._records: pa.Table | list[Any] = []
        if isinstance(data, str | PathLike):
            data = [data]
        if (table := to_arrow_table(data)) is not None:
            self._records = table
            return
        if isinstance(data, Mapping) or not isinstance(data, Iterable):
            raise InputError(f"expected a path, a table or a list of dicts, found {type(data).__name__}")
        items = list(data)
        if items and all(isinstance(item, str | PathLike) for item in items):
            self.name = str(items[0]) + (f" and {len(items) - 1} more" if len(items) > 1 else "")
            files = (file for item in items for file in self._resolve_path(str(item)))
            self._files = list(dict.fromkeys(files))
        else:
            self._records = items

    @property
    def file_names(self) -> list[str]:
        """The files in the order of reading, as the user named them. It is empty for in-memory data."""
        return [file.name for file in self._files]

    def get_json_bytes(self) -> int:
        """Return the total size on disk of the files that have a JSON suffix."""
        return sum(
            file.path.stat().st_size
            for file in self._files
            if _get_suffix_format(file.path) is _FileFormat.JSON
        )

    def estimate_parquet_bytes(self) -> int:
        """Estimate the in-memory size of the records. Return 0 unless all files are valid Parquet."""
        try:
            return sum(estimate_decoded_bytes(file.path) for file in self._files)
        except OSError, pa.ArrowException:
            return 0

    def read_blocks(self, should_skip_column: ColumnSkipPredicate | None = None) -> Iterator[RecordBlock]:
        """Yield all records in input order. ``should_skip_column`` applies to Parquet files only."""
        if self.record_filter is None:
            yield from self._read_all_blocks(should_skip_column)
            return
        filter_columns = self.record_filter.top_level_keys

        def should_skip_other_column(column: pa.Field) -> bool:
            return (
                should_skip_column is not None
                and column.name not in filter_columns
                and should_skip_column(column)
            )

        for block in self._read_all_blocks(should_skip_other_column if should_skip_column else None):
            selected_block = block.apply_filter(self.record_filter)
            if len(selected_block) or selected_block.malformed_records:
                yield selected_block

    def _read_all_blocks(self, should_skip_column: ColumnSkipPredicate | None) -> Iterator[RecordBlock]:
        # Slicing a table has a cost per column, so a small one is passed on whole.
        is_single_block = len(self._records) <= MAX_BLOCK_ROWS
        for start in range(0, len(self._records), MAX_BLOCK_ROWS):
            records = self._records if is_single_block else self._records[start : start + MAX_BLOCK_ROWS]
            yield RecordBlock("row", np.arange(len(records)) + start + 1, records)
        for file_index, file in enumerate(self._files):
            for block in self._read_file(file, should_skip_column):
                yield replace(block, file_index=file_index)

    def _resolve_path(self, path: str) -> list[_InputFile]:
        if is_pipe(path):
            return [_InputFile("standard input" if path == _STDIN_PATH else path, self._copy_pipe(path))]
        return [_InputFile(str(file_path), file_path) for file_path in find_files(path)]

    def _copy_pipe(self, path: str) -> Path:
        """Copy a pipe, which can be read only once, to a temporary file that lives as long as ``self``."""
        is_stdin = path == _STDIN_PATH
        with tempfile.NamedTemporaryFile(prefix="streamdrift-", delete=False) as temporary_file:
            temporary_path = Path(temporary_file.name)
            weakref.finalize(self, temporary_path.unlink)
            with open(sys.stdin.fileno() if is_stdin else path, "rb", closefd=not is_stdin) as pipe:
                shutil.copyfileobj(pipe, temporary_file)
        return temporary_path

    def _read_file(
        self, file: _InputFile, should_skip_column: ColumnSkipPredicate | None
    ) -> Iterator[RecordBlock]:
        def open_text() -> pa.NativeFile:
            return pa.transcoding_input_stream(
                _open_decompressed(file.path), self._settings.encoding, "utf-8"
            )

        try:
            match _detect_format(file):
                case _FileFormat.PARQUET:
                    yield from read_parquet(file.name, file.path, should_skip_column)
                case _FileFormat.JSON:
                    yield from read_json(file.name, open_text)
                case _FileFormat.CSV:
                    yield from read_csv(file.name, open_text, self._settings)
        except (UnicodeError, OSError, pa.ArrowException) as error:
            # Arrow has no exception type for invalid UTF-8.
            if isinstance(error, UnicodeError) or "Invalid UTF8" in str(error):
                raise InputError(
                    f"{file.name} is not {self._settings.encoding.upper()} text; save it as UTF-8, "
                    'or set files.encoding to its encoding, such as "cp1252" or "utf-16"'
                ) from None
            raise InputError(f"cannot read {file.name}: {error}") from None


def is_pipe(path: str) -> bool:
    """Return whether ``path`` is ``-``, a named pipe or a character device."""
    return path == _STDIN_PATH or Path(path).is_fifo() or Path(path).is_char_device()


def find_files(pattern: str) -> list[Path]:
    """Expand a file path, a directory or a glob into files. Raises ``InputError`` if there are none."""
    path = Path(pattern).expanduser()
    # Path.glob does not accept an absolute pattern.
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = [file for match in matches for file in (_list_data_files(match) if match.is_dir() else [match])]
    if files:
        return files
    if path.is_dir():
        raise InputError(f"the directory {pattern} contains no JSON Lines, CSV or Parquet file")
    raise InputError(f"{pattern} {'matches no file' if '*' in pattern else 'does not exist'}")


def has_data_suffix(path: Path) -> bool:
    """Return whether the suffix is that of a supported format, which may be compressed."""
    return _get_suffix_format(path) is not None


def _list_data_files(directory: Path) -> list[Path]:
    """List data files recursively, without hidden files or the markers and logs of Spark and Delta Lake."""
    return [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file()
        and has_data_suffix(path)
        and not any(part.startswith((".", "_")) for part in path.relative_to(directory).parts)
    ]


def _get_suffix_format(path: Path) -> _FileFormat | None:
    name = Path(path.name.lower())
    if name.suffix in _COMPRESSION_SUFFIXES:
        name = name.with_suffix("")
    return _FORMATS_BY_SUFFIX.get(name.suffix)


def _open_decompressed(path: Path) -> pa.NativeFile:
    with path.open("rb") as file:
        prefix = file.read(max(map(len, _CODECS_BY_MAGIC)))
    codec = next((codec for magic, codec in _CODECS_BY_MAGIC.items() if prefix.startswith(magic)), None)
    return pa.input_stream(str(path), compression=codec)


def _detect_format(file: _InputFile) -> _FileFormat:
    with _open_decompressed(file.path) as stream:
        prefix = stream.read(_FORMAT_DETECTION_BYTES)
    for magic, description in _UNSUPPORTED_FORMATS_BY_MAGIC.items():
        if prefix.startswith(magic):
            raise InputError(f"{file.name} is {description}; provide records as JSON Lines, CSV or Parquet")
    if prefix.startswith(_PARQUET_MAGIC):
        return _FileFormat.PARQUET
    starts_like_json = prefix.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"["))
    return _get_suffix_format(file.path) or (_FileFormat.JSON if starts_like_json else _FileFormat.CSV)
