"""Runtime objects to stored bytes and back: MessagePack records in a versioned, checksummed frame.

Reading takes the expected class and builds nothing but its schema, so stored bytes can never run code.
Bytes of an earlier format are migrated as they are read.

``serialize`` returns one value. ``IncrementalSnapshotWriter`` is for state that is saved often: it moves
large arrays into chunks that are named by their content, so a save costs only what has changed.
"""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import xxhash

from streamdrift.arrays import AnyArray
from streamdrift.errors import StateError
from streamdrift.serialization.binding import from_record, get_schema, to_record
from streamdrift.serialization.framing import read_frame, write_frame
from streamdrift.serialization.migrations import decode_and_migrate

_MAX_INLINE_BYTES = 1024  # a smaller array costs less in the head than as a chunk
_MIN_CHUNK_BYTES = 16 * 1024
_MAX_CHUNK_BYTES = 448 * 1024  # leaves room for headers under a broker limit of 512 KiB
_CHUNKS_PER_ARRAY = 128  # at most, until chunks reach their maximum size


def serialize(value: object, *, fast_compression: bool = False) -> bytes:
    """Return ``value`` as stored bytes. Use ``fast_compression`` for what is soon replaced or deleted."""
    body = _encode_record(value, _view_bytes)
    return write_frame(body, fast_compression=fast_compression)


def deserialize[T](blob: bytes, expected_type: type[T], description: str) -> T:
    """Read the bytes of ``serialize``. ``description`` names them in a ``StateError``."""
    return restore_snapshot(blob, {}, expected_type, description)


@dataclass(frozen=True)
class ChunkedSnapshot:
    """A head, and every chunk that it names. A name always stands for the same bytes.

    The chunks are views of live arrays: pass the new ones to ``serialize_chunk`` before the state changes.
    """

    head: bytes
    chunks: Mapping[str, memoryview]


class IncrementalSnapshotWriter:
    """Saves one state repeatedly. A read-only array is split into large chunks, and hashed only once."""

    def __init__(self) -> None:
        self._chunk_names_by_array_id: dict[int, tuple[weakref.ref[AnyArray], list[str]]] = {}

    def create_snapshot(self, state: object) -> ChunkedSnapshot:
        chunks: dict[str, memoryview] = {}
        previous_names, self._chunk_names_by_array_id = self._chunk_names_by_array_id, {}

        def store_array(array: AnyArray) -> memoryview | list[str]:
            data = _view_bytes(array)
            if len(data) <= _MAX_INLINE_BYTES:
                return data
            size = _choose_chunk_bytes(len(data)) if array.flags.writeable else _MAX_CHUNK_BYTES
            pieces = [data[start : start + size] for start in range(0, len(data), size)]
            cached = previous_names.get(id(array))
            is_cached = cached and cached[0]() is array
            names = cached[1] if cached and is_cached else list(map(xxhash.xxh3_64_hexdigest, pieces))
            if not array.flags.writeable:
                self._chunk_names_by_array_id[id(array)] = (weakref.ref(array), names)
            chunks.update(zip(names, pieces, strict=True))
            return names

        return ChunkedSnapshot(write_frame(_encode_record(state, store_array)), chunks)


def serialize_chunk(chunk: memoryview) -> bytes:
    return write_frame(chunk, fast_compression=True)


def restore_snapshot[T](
    head: bytes,
    serialized_chunks: Mapping[str, bytes],
    expected_type: type[T],
    description: str,
    convert_array: Callable[[AnyArray], AnyArray] = lambda array: array,
) -> T:
    """Read a ``ChunkedSnapshot`` from its head and its chunks by name. Every array is writable.

    ``convert_array`` replaces each array as soon as it is read, before the next one takes memory.
    """

    def read_chunk(name: str) -> bytes:
        if (serialized_chunk := serialized_chunks.get(name)) is None:
            raise StateError(f"{description} is damaged: its chunk {name} is missing")
        _, data = read_frame(serialized_chunk, description)
        if xxhash.xxh3_64_hexdigest(data) != name:
            raise StateError(f"{description} is damaged: its chunk {name} holds other data")
        return data

    def read_array(_: type, stored_array: Any) -> AnyArray:
        dtype, shape, data = stored_array
        buffer = bytearray().join(map(read_chunk, data)) if isinstance(data, list) else bytearray(data)
        return convert_array(np.frombuffer(buffer, np.dtype(dtype)).reshape(shape))

    version, body = read_frame(head, description)
    try:
        record = decode_and_migrate(
            version,
            get_schema(expected_type),
            lambda schema: msgspec.msgpack.decode(body, type=schema, dec_hook=read_array),
        )
    except msgspec.DecodeError as error:
        raise StateError(f"{description} does not match the schema of format {version}: {error}") from None
    return from_record(record)


def _choose_chunk_bytes(array_bytes: int) -> int:
    """Return a power of two, so that an array which grows at its end keeps its earlier chunks."""
    size = 1 << (array_bytes // _CHUNKS_PER_ARRAY).bit_length()
    return min(max(size, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES)


def _view_bytes(array: AnyArray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _encode_record(value: object, store_array: Callable[[AnyArray], object]) -> bytes:
    def encode_numpy(item: object) -> object:
        if isinstance(item, np.ndarray):
            return item.dtype.str, item.shape, store_array(item)
        if isinstance(item, np.generic):
            return item.item()
        raise TypeError(f"cannot store a value of type {type(item).__name__}")

    return msgspec.msgpack.encode(to_record(value), enc_hook=encode_numpy)
