"""The chunks of a checkpoint, of which a bounded number of bytes is in memory while it is restored."""

from collections.abc import Callable, Iterator, Mapping

from streamdrift.kafka.clients.client import KafkaBatch

CHUNK_KEY_PREFIX = b"chunk/"

# An ordinary checkpoint fits, so that it is read only once.
_MAX_CACHED_BYTES = 48 << 20


class ChunkCache(Mapping[str, bytes]):
    """Serialized chunks by id. One that did not fit is read again, with those that follow it.

    ``read_batches`` yields the batches of the state topic from an offset.
    """

    def __init__(self, read_batches: Callable[[int], Iterator[KafkaBatch]]) -> None:
        self._read_batches = read_batches
        self._offsets: dict[str, int] = {}  # of the latest record of each chunk that is not deleted
        self._values: dict[str, bytes] = {}
        self._cached_bytes = 0
        self._used_ids: set[str] = set()

    def add_record(self, key: bytes, value: bytes | None, offset: int) -> None:
        """Apply the next chunk record of the topic. A ``value`` of None is a tombstone."""
        chunk_id = _parse_chunk_id(key)
        self._offsets.pop(chunk_id, None)
        self._cached_bytes -= len(self._values.pop(chunk_id, b""))
        if value is None:
            return
        self._offsets[chunk_id] = offset
        if self._cached_bytes < _MAX_CACHED_BYTES:
            self._values[chunk_id] = value
            self._cached_bytes += len(value)

    def __getitem__(self, chunk_id: str) -> bytes:
        if chunk_id not in self._values:
            self._used_ids.discard(chunk_id)
            self._fetch_chunks(self._offsets[chunk_id])
        self._used_ids.add(chunk_id)
        return self._values[chunk_id]

    def __iter__(self) -> Iterator[str]:
        return iter(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)

    def _fetch_chunks(self, start_offset: int) -> None:
        """Evict the chunks that have been used, and read the unused ones from ``start_offset`` on."""
        self._values = {key: value for key, value in self._values.items() if key not in self._used_ids}
        read_bytes = 0
        for batch in self._read_batches(start_offset):
            for key, value in zip(batch.get_keys(), batch.values, strict=True):
                chunk_id = _parse_chunk_id(key or b"")
                if value is not None and chunk_id in self._offsets and chunk_id not in self._used_ids:
                    self._values[chunk_id] = value
            read_bytes += batch.count_value_bytes()
            if read_bytes >= _MAX_CACHED_BYTES // 2:
                return


def _parse_chunk_id(key: bytes) -> str:
    return key.removeprefix(CHUNK_KEY_PREFIX).decode(errors="replace")
