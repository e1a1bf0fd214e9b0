"""Stores the records that a replay rejected. There may be millions, so they spill to a temporary file."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import orjson

from streamdrift.events.batch import RejectedRecord, format_payload
from streamdrift.events.chunks import replace_surrogates

_MAX_IN_MEMORY_BYTES = 2**20


class RejectedRecordStore:
    """Rejected records as JSON Lines, in insertion order. Add all records before reading any."""

    def __init__(self) -> None:
        self.first_description: str | None = None  # "<position>: <cause>" of the first record
        self._record_count = 0
        self._file = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES, prefix="streamdrift-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._record_count

    def __iter__(self) -> Iterator[dict[str, str]]:
        """Return one dict per record, with the keys ``position``, ``cause`` and ``payload``."""
        self._file.seek(0)
        return map(orjson.loads, self._file)

    def add(self, records: Iterable[RejectedRecord]) -> None:
        for record in records:
            position = replace_surrogates(record.position)
            cause = replace_surrogates(record.cause)
            payload = format_payload(record.payload)
            self._file.write(orjson.dumps({"position": position, "cause": cause, "payload": payload}) + b"\n")
            self.first_description = self.first_description or f"{position}: {cause}"
            self._record_count += 1

    def write_jsonl(self, path: Path) -> None:
        self._file.seek(0)
        with path.open("wb") as output_file:
            shutil.copyfileobj(self._file, output_file)
