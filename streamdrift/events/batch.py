"""``EventBatch``, a columnar batch of events or labels, and the result types of decoding."""

import io
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import IO

import msgspec
import numpy as np
import pyarrow as pa

from streamdrift.arrays import BoolArray, HashArray, IntArray
from streamdrift.errors import StateError
from streamdrift.events.chunks import ColumnChunk
from streamdrift.events.column import Column

# JSON escapes one payload byte to at most six bytes, so a dead letter stays under 400 KB.
MAX_REJECTED_PAYLOAD_BYTES = 64 * 1024

_TIME_AND_ID_BYTES = 16  # per row
# The keys of these two arrays in the Arrow IPC format; see ``EventBatch.write_ipc``.
_TIME_ARRAY_KEY = ("time", "", 0, "")
_ID_ARRAY_KEY = ("id", "", 0, "")


def casefold_name(name: str) -> str:
    """Return the comparison key of a field name, which ignores letter case and surrounding whitespace."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


def normalize_column_names(columns: Mapping[str, Column], names: Iterable[str]) -> dict[str, Column]:
    """Rename each column whose name equals one of ``names`` after ``casefold_name``.

    Columns that get the same name are merged. In each row, the exact spelling has precedence.
    """
    canonical_names = set(names)
    other_names = sorted(columns.keys() - canonical_names) if canonical_names else []
    normalized = dict(columns)
    if not other_names:
        return normalized
    canonical_by_key = {casefold_name(name): name for name in sorted(canonical_names)}
    for other_name in other_names:
        if (name := canonical_by_key.get(casefold_name(other_name))) is not None:
            column = normalized.pop(other_name)
            normalized[name] = normalized[name].fill_absent(column) if name in normalized else column
    return normalized


@dataclass(frozen=True, eq=False)
class EventBatch:
    """Events in columnar form. A batch of labels has the same form, without features."""

    time: IntArray  # [row] event time, in microseconds since the epoch
    id: HashArray  # [row] the hash of the id, or 0 if the record has none
    features: Mapping[str, Column] = field(default_factory=dict)  # nested objects have dotted names
    roles: Mapping[str, Column] = field(default_factory=dict)  # by role, such as "prediction"

    def __len__(self) -> int:
        return len(self.time)

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(self.features)

    def get_feature(self, name: str) -> Column:
        """Return a feature's column: absent where a record lacks it, null where a parent object is null."""
        column = self.features[name] if name in self.features else Column(len(self))
        parent_name = name
        while parent_name := parent_name.rpartition(".")[0]:
            if parent_name in self.features:
                column = column.fill_absent(self.features[parent_name].select_nulls())
        return column

    def get_role(self, name: str) -> Column:
        """Return a role's column. Every row of it is absent if no record has that role."""
        return self.roles.get(name) or Column(len(self))

    @property
    def prediction(self) -> Column:
        return self.get_role("prediction")

    @property
    def label(self) -> Column:
        return self.get_role("label")

    @property
    def model_version(self) -> Column:
        return self.get_role("model_version")

    @property
    def weight(self) -> Column:
        return self.get_role("weight")

    @property
    def challenger(self) -> Column:
        return self.get_role("challenger")

    @property
    def nbytes(self) -> int:
        """The size of the times, ids and values, in bytes."""
        columns = [*self.features.values(), *self.roles.values()]
        value_bytes = sum(chunk.array.nbytes for column in columns for chunk in column.chunks)
        return _TIME_AND_ID_BYTES * len(self) + value_bytes

    def normalize_names(self, names: Iterable[str]) -> EventBatch:
        """Return the batch with features renamed to the spelling in ``names``, matched case-insensitively."""
        return replace(self, features=normalize_column_names(self.features, names))

    def take(self, rows: IntArray | BoolArray) -> EventBatch:
        """Return the rows selected by indices or by a mask. A contiguous selection is not copied."""
        indices = np.flatnonzero(rows) if np.asarray(rows).dtype == bool else np.asarray(rows, np.int64)
        if len(indices) and indices[0] >= 0 and (np.diff(indices) == 1).all():
            return self.slice(int(indices[0]), int(indices[-1]) + 1)
        return self._select_rows(indices, lambda column: column.take(indices))

    def slice(self, start: int, stop: int) -> EventBatch:
        """Return rows ``start`` to ``stop`` (exclusive) without copying. Both are clamped to the length."""
        stop = min(stop, len(self))
        start = min(start, stop)
        if stop - start == len(self):
            return self
        if start == stop:
            return EventBatch(self.time[:0], self.id[:0])
        return self._select_rows(slice(start, stop), lambda column: column.slice(start, stop))

    @staticmethod
    def concat(batches: Iterable[EventBatch]) -> EventBatch:
        """Concatenate ``batches``, which may differ in their columns and types."""
        batches = [batch for batch in batches if len(batch)]
        if len(batches) <= 1:
            return batches[0] if batches else EventBatch(np.empty(0, np.int64), np.empty(0, np.uint64))
        row_counts = [len(batch) for batch in batches]
        return EventBatch(
            np.concatenate([batch.time for batch in batches]),
            np.concatenate([batch.id for batch in batches]),
            _concat_columns([batch.features for batch in batches], row_counts),
            _concat_columns([batch.roles for batch in batches], row_counts),
        )

    def to_bytes(self) -> bytes:
        sink = io.BytesIO()
        self.write_ipc(sink)
        return sink.getvalue()

    def write_ipc(self, sink: IO[bytes]) -> None:
        """Write the batch as an Arrow IPC stream.

        Chunks differ in length, so the stream has one row, in which each array is a list. An array's name
        is the JSON of (group, column name, chunk index, "values" or "rows"). An empty batch has no arrays.
        """
        arrays = {_TIME_ARRAY_KEY: pa.array(self.time), _ID_ARRAY_KEY: pa.array(self.id)}
        for group, columns in (("features", self.features), ("roles", self.roles)):
            for name, column in columns.items():
                for chunk_index, chunk in enumerate(column.chunks):
                    arrays[group, name, chunk_index, "values"] = chunk.array
                    if chunk.row_indices is not None:
                        arrays[group, name, chunk_index, "rows"] = pa.array(chunk.row_indices)
        if not len(self):
            arrays.clear()
        list_arrays = [pa.FixedSizeListArray.from_arrays(array, len(array)) for array in arrays.values()]
        array_names = [msgspec.json.encode(key).decode() for key in arrays]
        record_batch = pa.RecordBatch.from_arrays(list_arrays, array_names)
        with pa.ipc.new_stream(sink, record_batch.schema) as writer:
            writer.write_batch(record_batch)

    @staticmethod
    def from_bytes(data: bytes | pa.Buffer) -> EventBatch:
        """Read the output of ``to_bytes`` or ``write_ipc``. Raise ``StateError`` if it is corrupt."""
        try:
            record_batch = pa.ipc.open_stream(data).read_next_batch()
            record_batch.validate()
            keys = [tuple(msgspec.json.decode(name)) for name in record_batch.schema.names]
        except (pa.ArrowException, OSError, StopIteration, msgspec.DecodeError) as error:
            raise StateError(f"a stored batch of events is damaged: {error}") from None
        if not keys:
            return EventBatch.concat([])
        arrays = {key: lists.values for key, lists in zip(keys, record_batch.columns, strict=True)}
        timestamps = arrays[_TIME_ARRAY_KEY].to_numpy()
        ids = arrays[_ID_ARRAY_KEY].to_numpy()
        groups: dict[str, dict[str, Column]] = {"features": {}, "roles": {}}
        for (group, name, chunk_index, content), array in arrays.items():
            if content == "values":
                row_indices = arrays.get((group, name, chunk_index, "rows"))
                chunk = ColumnChunk(array, None if row_indices is None else row_indices.to_numpy())
                previous_chunks = groups[group][name].chunks if chunk_index else ()
                groups[group][name] = Column(len(timestamps), (*previous_chunks, chunk))
        return EventBatch(timestamps, ids, groups["features"], groups["roles"])

    def _select_rows(self, rows: _RowSelector, select: Callable[[Column], Column]) -> EventBatch:
        """Index times and ids with ``rows``, and apply ``select`` to each column. Drop empty columns."""

        def select_columns(columns: Mapping[str, Column]) -> dict[str, Column]:
            return {name: result for name, column in columns.items() if (result := select(column)).chunks}

        return EventBatch(
            self.time[rows], self.id[rows], select_columns(self.features), select_columns(self.roles)
        )


type _RowSelector = IntArray | slice


def format_payload(payload: bytes) -> str:
    """Decode the first MAX_REJECTED_PAYLOAD_BYTES of a rejected record, escaping invalid UTF-8."""
    return payload[:MAX_REJECTED_PAYLOAD_BYTES].decode(errors="backslashreplace")


@dataclass(frozen=True)
class RejectedRecord:
    """A record that could not be decoded. The field names are public API."""

    position: str  # for display, such as "record 7"
    cause: str
    payload: bytes
    row: int  # the record's index in the input batch


@dataclass(frozen=True)
class DecodedBatch:
    """The result of decoding a batch of records."""

    events: EventBatch
    row_indices: IntArray  # [event] the index of its record in the input batch
    rejected: list[RejectedRecord]


def _concat_columns(
    columns_by_batch: Sequence[Mapping[str, Column]], row_counts: Sequence[int]
) -> dict[str, Column]:
    """Concatenate columns by name. The rows of a batch that lacks a column are absent."""
    names = dict.fromkeys(name for columns in columns_by_batch for name in columns)
    batches = list(zip(columns_by_batch, map(Column, row_counts), strict=True))
    return {name: Column.concat([columns.get(name, absent) for columns, absent in batches]) for name in names}
