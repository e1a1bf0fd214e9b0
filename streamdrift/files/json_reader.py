"""Reads JSON Lines files, and files that contain one JSON array, into blocks of unparsed payloads."""

import codecs
import io
from collections.abc import Callable, Iterable, Iterator
from itertools import compress

import numpy as np
import pyarrow as pa

from streamdrift.errors import InputError
from streamdrift.events.conversion import parse_json
from streamdrift.events.decoder import serialize_payload
from streamdrift.events.field_collector import MAX_RECORD_BYTES
from streamdrift.files.blocks import MAX_BLOCK_ROWS, RecordBlock, compute_block_bytes

# An array is parsed in memory as a whole.
MAX_ARRAY_BYTES = 128 * 2**20

_ARRAY_DETECTION_BYTES = 2**16
# A chunk of this size stays in the CPU cache while it is split into lines.
_READ_BYTES = 2**18


def read_json(source_name: str, open_text: Callable[[], pa.NativeFile]) -> Iterator[RecordBlock]:
    """Yield the records of a JSON file. Each call of ``open_text`` must return a new UTF-8 stream of it."""
    items = _read_array(source_name, open_text)
    if items is None:
        with open_text() as stream:
            yield from _read_line_blocks(source_name, stream)
        return
    for start in range(0, len(items), MAX_BLOCK_ROWS):
        payloads = list(map(serialize_payload, items[start : start + MAX_BLOCK_ROWS]))
        yield RecordBlock(f"{source_name} item", np.arange(len(payloads)) + start + 1, payloads)


def _read_array(source_name: str, open_text: Callable[[], pa.NativeFile]) -> list[object] | None:
    """Return the items if the file is one valid JSON array, and otherwise None."""
    with open_text() as stream:
        content = stream.read(_ARRAY_DETECTION_BYTES)
        lines = content.removeprefix(codecs.BOM_UTF8).lstrip().splitlines()
        if not lines or not lines[0].startswith(b"["):
            return None
        # A complete array followed by more lines is the first record of a JSON Lines file.
        if lines[0].endswith(b"]") and any(lines[1:]):
            return None
        content += stream.read(MAX_ARRAY_BYTES)
    if len(content) > MAX_ARRAY_BYTES:
        raise InputError(
            f"{source_name} is one JSON array of over {MAX_ARRAY_BYTES >> 20} MiB; write JSON Lines"
        )
    try:
        return parse_json(content)
    except ValueError, RecursionError:
        return None


def _read_line_blocks(source_name: str, stream: pa.NativeFile) -> Iterator[RecordBlock]:
    """Yield the non-blank lines with their line numbers."""
    next_line_number = 1
    for lines in _coalesce_lines(_split_lines(stream)):
        line_numbers = np.arange(len(lines)) + next_line_number
        next_line_number += len(lines)
        if any(map(bytes.isspace, lines)):
            has_content = [not line.isspace() for line in lines]
            lines = list(compress(lines, has_content))
            line_numbers = line_numbers[has_content]
        if lines:
            yield RecordBlock(f"{source_name} line", line_numbers, lines)


def _coalesce_lines(lines_by_chunk: Iterable[list[bytes]]) -> Iterator[list[bytes]]:
    """Regroup the lines into lists of the target block size."""
    buffered_lines: list[bytes] = []
    buffered_bytes = 0
    for lines in lines_by_chunk:
        buffered_lines += lines
        buffered_bytes += _READ_BYTES
        while buffered_lines and (
            len(buffered_lines) >= MAX_BLOCK_ROWS
            or buffered_bytes >= compute_block_bytes(buffered_bytes / len(buffered_lines))
        ):
            yield buffered_lines[:MAX_BLOCK_ROWS]
            buffered_lines = buffered_lines[MAX_BLOCK_ROWS:]
            buffered_bytes = 0
    yield buffered_lines


def _split_lines(stream: pa.NativeFile) -> Iterator[list[bytes]]:
    """Yield, for each chunk that is read, the lines that it completes, with their terminators."""
    partial_line = b""
    while chunk := stream.read(_READ_BYTES):
        if partial_line.endswith(b"\r") or b"\r" in chunk:
            lines = (partial_line + chunk).splitlines(keepends=True)
        else:
            # Three times as fast as splitlines, but it splits only at \n.
            lines = io.BytesIO(chunk).readlines()
            lines[0] = partial_line + lines[0]
        # A line that ends in \r is carried over too, since \n may follow. An overlong line is truncated
        # to bound memory, but stays over the record size limit so that it is still rejected.
        partial_line = b"" if lines[-1].endswith(b"\n") else lines.pop()[-2 * MAX_RECORD_BYTES :]
        yield lines
    yield [partial_line] if partial_line else []
