"""Long text and maps are not held, and the warm-up is bounded in bytes."""

import numpy as np
import pyarrow as pa
import pytest

from streamdrift.engine import warmup
from streamdrift.engine.aggregator import Aggregator
from streamdrift.engine.batch_summary import summarize_events
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.engine.warmup import BufferedBatch
from streamdrift.events.decoder import EventDecoder
from streamdrift.kafka.clients.client import KafkaBatch, Partition
from streamdrift.kafka.state import checkpoint, chunk_cache
from streamdrift.serialization import codec
from streamdrift.times import HOUR, SECOND
from tests.scenarios import (
    START_TIME,
    decode_columns,
    generate_stationary_stream,
    make_config,
    measure_state_bytes,
    process_events,
)


def generate_text_events(row_count):
    rng = np.random.default_rng(0)
    columns = {name: values[:row_count] for name, values in generate_stationary_stream(1).items()}
    return decode_columns(columns | {"review": [rng.bytes(2400).hex(" ", 2) for _ in range(row_count)]})


def test_long_text_is_neither_forwarded_nor_held():
    runner = LocalRunner(make_config())
    result, _ = runner.process_batch("events/0", generate_text_events(300))
    assert len(result.partial_aggregate.serialized_records) < 300 * 200
    assert measure_state_bytes(runner) < 300 * 200
    runner.finish()
    assert runner.aggregator.get_status().unmonitored_features == {"review": "free text"}


def test_delayed_events_are_forwarded_without_unmonitored_values_and_keep_their_summary():
    config = make_config()
    decoder = EventDecoder(config, "events")
    records = [
        {"ts": START_TIME + index * SECOND, "user": {"age": index % 50}, "trace": f"trace-{index}"}
        | {"scores": {f"key-{index}": 0.5}}
        for index in range(600)
    ]
    runner = LocalRunner(config)
    runner.process_batch("events/0", decoder.decode_objects(records).events)
    runner.finish()
    [spec] = runner.aggregator.specs
    assert list(spec.schema.excluded_features) == ["scores", "trace"]
    runner.pre_aggregator.add_spec(spec)

    extra_fields = [{"added": "added-value"}, {"added": None}, {"user": None}, {"user": {"AGE": 7}}, {}]
    old_records = [
        record | fields | {"ts": START_TIME - HOUR}
        for record, fields in zip(records, extra_fields, strict=False)
    ]
    events = decoder.decode_objects(old_records).events
    delayed = runner.pre_aggregator.process_batch("events/0", events).partial_aggregate.delayed_events
    assert len(delayed.due_times) == len(old_records)
    for text in (b"trace-", b"key-", b"added-value"):
        assert text in events.to_bytes()
        assert text not in delayed.serialized_events.tobytes()
    summaries = [summarize_events(spec, each, config)[0] for each in (events, delayed.to_events())]
    assert codec.serialize(summaries[0]) == codec.serialize(summaries[1])


def test_labels_before_the_first_spec_are_limited_to_the_latest():
    config = make_config(labels={"separate": True, "max_waiting": 1000})
    times = START_TIME + np.arange(5000) * SECOND
    table = pa.table({"id": np.arange(5000), "ts": times, "label": np.arange(5000) % 2})
    labels = EventDecoder(config, "labels").decode_table(table, None).events
    runner = LocalRunner(config)
    for start in range(0, len(labels), 700):
        runner.process_batch("labels/0", labels.slice(start, start + 700))
    batches = runner.aggregator.state.label_queue.batches_by_source["labels/0"]
    assert np.concatenate([batch.labels.time for batch in batches]).tolist() == times[-1000:].tolist()
    assert runner.aggregator.get_status().counters["unlearnt_labels"] == 4000


def test_a_checkpoint_with_whole_records_is_masked_as_it_is_read(monkeypatch):
    config = make_config()
    events = generate_text_events(600)
    state = Aggregator(config).state
    state.warmup_buffer.event_batches = [
        BufferedBatch.from_events(events.slice(start, start + 50)) for start in range(0, 600, 50)
    ]
    records = checkpoint.CheckpointStore("state").to_records(checkpoint.AggregatorCheckpoint(state))
    start_offsets = []

    def read_to_end(cluster, partition, start_offset):
        start_offsets.append(start_offset)
        for offset, record in list(enumerate(records))[start_offset:]:
            offsets = np.array([offset])
            yield KafkaBatch(Partition("state", 0), [record.value], offsets, offsets, [record.key].copy, list)

    monkeypatch.setattr(checkpoint, "read_to_end", read_to_end)
    monkeypatch.setattr(chunk_cache, "_MAX_CACHED_BYTES", 1 << 20)
    restored = checkpoint.CheckpointStore("state").restore_checkpoint(None, 0, lambda: None, config)
    assert len(start_offsets) > 2
    batches = restored.aggregator_state.warmup_buffer.event_batches
    assert sum(len(batch.serialized_events) for batch in batches) < 600 * 250
    runner = LocalRunner(config, state=restored.aggregator_state)
    runner.finish()
    assert runner.aggregator.get_status().unmonitored_features == {"review": "free text"}


@pytest.mark.parametrize("time_step", [0, SECOND // 1000])
def test_a_full_buffer_fits_the_same_spec_in_any_batching_without_the_watermark(monkeypatch, time_step):
    monkeypatch.setattr(warmup, "MAX_SAMPLE_BYTES", 20_000)
    monkeypatch.setattr(warmup, "_MAX_BUFFERED_BYTES", 40_000)
    monkeypatch.setattr(warmup, "_TARGET_BATCH_BYTES", 1000)
    columns = generate_stationary_stream(2)
    events = decode_columns(columns | {"ts": START_TIME + time_step * np.arange(3000)})
    spec_ids = set()
    for batch_size in (70, 1000):
        runner = LocalRunner(make_config())
        for start in range(0, len(events), batch_size):
            process_events(runner, events.slice(start, start + batch_size))
        assert runner.aggregator.state.warmup_buffer.event_batches == []
        spec_ids.add(runner.aggregator.specs[0].id)
    assert len(spec_ids) == 1


def generate_map_records(days):
    columns = generate_stationary_stream(days)
    # In the last third, more events have the map, which changes the rate of new keys.
    rates = np.where(np.arange(len(columns["ts"])) < 2 * len(columns["ts"]) // 3, 0.5, 1)
    has_map = np.random.default_rng(1).random(len(rates)) < rates
    return [
        {
            "ts": time,
            "debt": debt,
            "user": {"age": index % 50},
            "scores": {f"u{index}": 0.5} if is_set else {},
        }
        for index, (time, debt, is_set) in enumerate(
            zip(columns["ts"].tolist(), columns["debt"].tolist(), has_map, strict=True)
        )
    ]


def test_a_map_is_left_out_and_named_in_any_batching():
    config = make_config(reference={"warmup": "1d"})
    records = generate_map_records(3)
    reference_ids = set()
    for batch_size in (150, 1500):
        runner = LocalRunner(config)
        decoder = EventDecoder(config, "events")
        for start in range(0, len(records), batch_size):
            events = decoder.decode_objects(records[start : start + batch_size]).events
            assert len(events.feature_names) < 250
            assert process_events(runner, events) == []
        status = runner.aggregator.get_status()
        assert status.monitored_features == ("debt", "user.age")
        assert list(status.unmonitored_features) == ["scores"]
        reference_ids.add(status.reference_id)
    assert len(reference_ids) == 1


def test_an_arrow_map_keyed_by_address_becomes_one_column():
    entries = [[(f"person{index}@example.com", 1.0), ("total", 2.0)] for index in range(1000)]
    table = pa.table({"scores": pa.array(entries, pa.map_(pa.string(), pa.float64()))})
    events = EventDecoder(make_config(), "events").decode_table(table, np.arange(1000)).events
    assert sorted(events.feature_names) == ["scores.*", "scores.total"]
