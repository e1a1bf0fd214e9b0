"""Compares the compiled record batch decoder with kafka-python's own."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka.errors import CorruptRecordError
from kafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder

from streamdrift.kafka.clients.client import Partition
from streamdrift.kafka.clients.kafka_python_records import RawRecordBatch, decode_batches

PARTITION = Partition("events", 0)
OPTIONAL_BYTES = st.none() | st.binary(max_size=200)
# (offset increment, timestamp in milliseconds, key, value). Compaction causes increments above 1.
RECORD_LISTS = st.lists(
    st.tuples(st.integers(1, 500), st.integers(0, 2**42), OPTIONAL_BYTES, OPTIONAL_BYTES), min_size=1
)


def encode_batch(records) -> bytearray:
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 1 << 20)
    offset = -1
    for offset_increment, timestamp_ms, key, value in records:
        offset += offset_increment
        builder.append(offset, timestamp_ms, key, value, [("h", b"v")])
    return builder.build()


@pytest.mark.slow
@settings(max_examples=60, deadline=None, derandomize=True)
@given(RECORD_LISTS)
def test_decoded_batch_matches_client_decoder(records):
    batch = decode_batches(PARTITION, [RawRecordBatch(encode_batch(records))], 0)
    actual = list(zip(batch.offsets.tolist(), batch.record_times.tolist(), batch.values, strict=True))
    expected = [(r.offset, r.timestamp * 1000, r.value) for r in DefaultRecordBatch(encode_batch(records))]
    assert actual == expected


@settings(max_examples=60, deadline=None, derandomize=True)
@given(RECORD_LISTS, st.integers(1, 10))
def test_truncated_batch_is_rejected(records, removed_byte_count):
    with pytest.raises(CorruptRecordError, match="events/0"):
        decode_batches(PARTITION, [RawRecordBatch(encode_batch(records)[:-removed_byte_count])], 0)
