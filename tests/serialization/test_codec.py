"""Stored bytes: damage, versions, strict fields, renamed attributes and incremental saves."""

from dataclasses import dataclass

import msgspec
import numpy as np
import pytest

from streamdrift.arrays import IntArray
from streamdrift.errors import StateError
from streamdrift.kafka.state.metadata_store import StartOffsets
from streamdrift.serialization import codec, framing
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.content_ids import compute_content_id
from streamdrift.serialization.record import Record, StoredArray


class CounterRecord(Record):
    counts: StoredArray
    limit: int


@stored_as(CounterRecord)
@dataclass
class Counter:
    counts: IntArray
    limit: int = 5


def test_an_incremental_snapshot_has_new_chunks_only_for_what_changed():
    writer, counter = codec.IncrementalSnapshotWriter(), Counter(np.arange(500_000))
    previous_names = set(writer.create_snapshot(counter).chunks)
    counter.counts[123_456] = -1
    snapshot = writer.create_snapshot(counter)
    assert len(set(snapshot.chunks) - previous_names) == 1
    chunks = {name: codec.serialize_chunk(chunk) for name, chunk in snapshot.chunks.items()}
    assert np.array_equal(codec.restore_snapshot(snapshot.head, chunks, Counter, "it").counts, counter.counts)
    chunks.popitem()
    with pytest.raises(StateError, match="is missing"):
        codec.restore_snapshot(snapshot.head, chunks, Counter, "it")


def test_any_flipped_bit_or_truncation_is_rejected():
    blob = codec.serialize(Counter(np.arange(20)))
    for index in range(len(blob)):
        for damaged in (blob[:index] + bytes([blob[index] ^ 0x10]) + blob[index + 1 :], blob[:index]):
            with pytest.raises(StateError):
                codec.deserialize(damaged, Counter, "it")


def test_a_newer_format_is_rejected_with_advice(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(framing, "FORMAT_VERSION", framing.FORMAT_VERSION + 1)
        blob = codec.serialize(Counter(np.arange(3)))
    with pytest.raises(StateError, match="upgrade it"):
        codec.deserialize(blob, Counter, "it")


@pytest.mark.parametrize("version", range(1, framing.FORMAT_VERSION + 1))
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"topic": "a"}, "missing required field `offsets`"),
        ({"topic": "a", "offsets": {}, "b": 1}, "field `b`"),
    ],
)
def test_a_missing_or_unknown_field_is_an_error(monkeypatch, version, fields, cause):
    with monkeypatch.context() as patch:
        patch.setattr(framing, "FORMAT_VERSION", version)
        blob = framing.write_frame(msgspec.msgpack.encode(fields))
    with pytest.raises(StateError, match=f"format {version}.*{cause}"):
        codec.deserialize(blob, StartOffsets, "it")


def test_a_renamed_attribute_must_be_mapped_and_then_changes_no_bytes_or_id():
    class RenamedRecord(CounterRecord):
        pass

    @dataclass
    class Renamed:
        counts: IntArray
        max_count: int = 0

    with pytest.raises(TypeError, match="max_count"):
        stored_as(RenamedRecord)(Renamed)
    stored_as(RenamedRecord, limit="max_count")(Renamed)
    original = Counter(np.arange(3), 7)
    renamed = codec.deserialize(codec.serialize(original), Renamed, "it")
    assert renamed.max_count == 7
    assert codec.serialize(renamed) == codec.serialize(original)
    assert (
        compute_content_id(renamed)
        == compute_content_id(original)
        != compute_content_id(Counter(np.arange(3)))
    )


def test_a_dataclass_without_a_schema_cannot_be_stored():
    @dataclass
    class Unbound:
        value: int

    with pytest.raises(TypeError, match="no stored schema"):
        codec.serialize([Unbound(1)])
