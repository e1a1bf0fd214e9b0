"""Splits values of any size into Kafka records, which hold about 1 MB by default, and reassembles them.

Each chunk has the key ``NAME#INDEX``. Its header includes the checksum of the complete value, which
distinguishes it from any chunks of earlier values of the same name that compaction has not removed.
"""

import struct
from dataclasses import dataclass, field

import numpy as np
import xxhash

from streamdrift.arrays import CodeArray
from streamdrift.errors import StateError
from streamdrift.kafka.clients.client import KafkaRecord
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.kafka import ChunkAssemblerV2, IncompleteValueV2

MAX_CHUNK_BYTES = 448 * 1024  # excluding the header

_MAGIC = b"SDFR"
_HEADER = struct.Struct(">4sQII")  # magic, XXH3 of the complete value, chunk index, chunk count


def split_into_chunks(topic: str, name: str, value: bytes) -> list[KafkaRecord]:
    """Return one or more records for partition 0 of ``topic`` that store ``value`` under ``name``."""
    start_positions = range(0, max(len(value), 1), MAX_CHUNK_BYTES)
    checksum = xxhash.xxh3_64_intdigest(value)
    records = []
    for index, start in enumerate(start_positions):
        header = _HEADER.pack(_MAGIC, checksum, index, len(start_positions))
        chunk = header + value[start : start + MAX_CHUNK_BYTES]
        records.append(KafkaRecord(topic, f"{name}#{index}".encode(), chunk, partition=0))
    return records


@stored_as(IncompleteValueV2)
@dataclass
class _IncompleteValue:
    checksum: int
    chunks: list[CodeArray]  # arrays rather than bytes, because a snapshot stores arrays incrementally


@stored_as(ChunkAssemblerV2)
@dataclass
class ChunkAssembler:
    """Reassembles values. It is stored, because a checkpoint can fall between two chunks of one value."""

    incomplete_values: dict[str, _IncompleteValue] = field(default_factory=dict)  # by name

    def add_chunk(self, key: bytes | None, chunk: bytes | None, topic: str) -> tuple[str, bytes] | None:
        """Return (name, value) if ``chunk`` completes a value. A chunk that is out of sequence is ignored.

        Raises ``StateError``, naming ``topic``, if the record is not a chunk.
        """
        if not key or not chunk or len(chunk) < _HEADER.size or not chunk.startswith(_MAGIC):
            raise StateError(
                f"the topic {topic} is damaged: it holds a record that streamdrift did not write"
            )
        name = key.decode(errors="replace").rpartition("#")[0]
        _, checksum, chunk_index, chunk_count = _HEADER.unpack_from(chunk)
        if chunk_index == 0:
            self.incomplete_values[name] = _IncompleteValue(checksum, [])
        value = self.incomplete_values.get(name)
        if not value or value.checksum != checksum or len(value.chunks) != chunk_index:
            return None
        value.chunks.append(np.frombuffer(chunk, np.uint8, offset=_HEADER.size))
        if len(value.chunks) < chunk_count:
            return None
        del self.incomplete_values[name]
        return name, b"".join(array.data for array in value.chunks)
