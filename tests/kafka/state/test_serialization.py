"""The records of the internal topics. Format 1 wrote the bytes below, which must stay readable."""

from hypothesis import given, settings
from hypothesis import strategies as st

from streamdrift.errors import StateError
from streamdrift.kafka.clients.client import Partition
from streamdrift.kafka.state.chunking import MAX_CHUNK_BYTES, ChunkAssembler, split_into_chunks
from streamdrift.kafka.state.metadata_store import MetadataStore, PartitionCheckpoint, StartOffsets
from streamdrift.kafka.state.summary_records import SummaryRecord, deserialize_record

PARTITION = Partition("loans.events", 3)
START_OFFSETS_KEY = b"origin/loans.events#0"
PARTITION_CHECKPOINT_KEY = b"position/loans.events/3#0"
SUMMARY_RECORD_KEY = b"letter/loans.events/3#0"
GOLDEN_AGGREGATE = b"parcel"  # the opaque payload in the golden summary record
GOLDEN_HEX_VALUES = {
    START_OFFSETS_KEY: (
        "53444652b0248b9068af64b400000000000000015344524600015aeede5d47cd37d628b52ffd201ff9000082a5746f70"
        "6963ac6c6f616e732e6576656e7473a76f666673657473810311"
    ),
    PARTITION_CHECKPOINT_KEY: (
        "53444652bd7742f8890ee90400000000000000015344524600010671785962bdb72928b52ffd204f79020086a9706172"
        "746974696f6e92ac6c6f616e732e6576656e747303a66f66667365742aa96163746976655f6174cd03e8a46d61726ba9"
        "392038203020302030a977617465726d61726b08a469646c65c3"
    ),
    SUMMARY_RECORD_KEY: (
        "53444652df9b586e0b52627b000000000000000153445246000124cc3ba247004f8c28b52ffd203de9010085a9706172"
        "746974696f6e92ac6c6f616e732e6576656e747303a5737461727411a3656e642aa469646c65c2a770617263656c7391"
        "c40670617263656c"
    ),
}


def test_golden_metadata_records_are_readable():
    store = MetadataStore("metadata")
    for key in (START_OFFSETS_KEY, PARTITION_CHECKPOINT_KEY):
        store.add_record(key, bytes.fromhex(GOLDEN_HEX_VALUES[key]))
    expected_checkpoint = PartitionCheckpoint(PARTITION, 42, 1000, "9 8 0 0 0", 8, True)
    assert store.start_offsets == {"loans.events": StartOffsets("loans.events", {3: 17})}
    assert store.partition_checkpoints == {PARTITION: expected_checkpoint}


def test_golden_summary_record_is_readable():
    chunk = bytes.fromhex(GOLDEN_HEX_VALUES[SUMMARY_RECORD_KEY])
    name, value = ChunkAssembler().add_chunk(SUMMARY_RECORD_KEY, chunk, "summaries")
    expected_record = SummaryRecord(PARTITION, 17, 42, False, [GOLDEN_AGGREGATE])
    assert deserialize_record("summaries", name, value) == expected_record


def test_stale_chunks_left_by_compaction_are_ignored():
    latest_value = b"\x02" * (2 * MAX_CHUNK_BYTES + 1)
    oldest_chunks = split_into_chunks("topic", "head", b"\x00" * (MAX_CHUNK_BYTES + 1))
    older_chunks = split_into_chunks("topic", "head", b"\x01" * (MAX_CHUNK_BYTES + 1))
    latest_chunks = split_into_chunks("topic", "head", latest_value)
    assembler = ChunkAssembler()
    results = [
        assembler.add_chunk(chunk.key, chunk.value, "topic")
        for chunk in (oldest_chunks[0], older_chunks[1], *latest_chunks)
    ]
    assert results == [None] * 4 + [("head", latest_value)]
    assert max(len(chunk.value) for chunk in latest_chunks) < 512 * 1024


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(sorted(GOLDEN_HEX_VALUES)), st.data())
def test_corrupted_record_is_rejected_or_ignored_but_never_misread(key, data):
    intact_store = MetadataStore("metadata")
    corrupted_store = MetadataStore("metadata")
    chunk = bytearray.fromhex(GOLDEN_HEX_VALUES[key])
    intact_store.add_record(key, bytes(chunk))
    chunk[data.draw(st.integers(0, len(chunk) - 1))] ^= data.draw(st.integers(1, 255))
    truncated_length = data.draw(st.sampled_from([len(chunk), 30, 5]))
    try:
        corrupted_store.add_record(key, bytes(chunk[:truncated_length]))
    except StateError:
        return
    assert (corrupted_store.start_offsets, corrupted_store.partition_checkpoints) in [
        ({}, {}),
        (intact_store.start_offsets, intact_store.partition_checkpoints),
    ]
