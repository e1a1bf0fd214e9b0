"""Batch size, partitions, interleaving and restarts change no message and no metric."""

from functools import cache

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit

from streamdrift.engine import compaction, pane_buffer
from streamdrift.engine.aggregator import Aggregator
from streamdrift.engine.aggregator_state import AggregatorState
from streamdrift.engine.compaction import count_summary_bytes
from streamdrift.engine.fitting import fit_reference
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.engine.partial_aggregate import PartialAggregate
from streamdrift.engine.pre_aggregator import PreAggregator
from streamdrift.serialization import codec
from streamdrift.times import HOUR, MINUTE
from tests.scenarios import (
    EVENTS_PER_DAY,
    decode_columns,
    generate_stationary_stream,
    make_config,
    sample_row_indices,
)

CONFIG = make_config(fields={"segments": ["region"]}, reference={"warmup": "3d"}, time={"lateness": "30m"})


@cache
def generate_events_with_changes():
    """Return events with drift, faults, a deployment, a traffic gap and an increase in the loss."""
    columns = generate_stationary_stream(11)
    rng = np.random.default_rng(1)
    rows = np.arange(len(columns["ts"]))
    columns["ts"] -= columns["ts"] % MINUTE  # so that many timestamps are equal
    columns["ts"][7 * EVENTS_PER_DAY :] += 9 * HOUR
    columns["debt"][4 * EVENTS_PER_DAY : 5 * EVENTS_PER_DAY] += 1.5
    columns["prediction"] = expit((columns["debt"] - 10) / 2)
    columns["label"] = (rng.random(len(rows)) < columns["prediction"]) ^ (rows >= 9 * EVENTS_PER_DAY)
    columns["model_version"] = np.where(
        rng.random(len(rows)) < (rows >= 6 * EVENTS_PER_DAY) * 0.3, "v2", "v1"
    )
    columns["months"][sample_row_indices(columns, 0.2, 6 * EVENTS_PER_DAY, 7 * EVENTS_PER_DAY)] = -999
    new_category_rows = sample_row_indices(columns, 0.3, 8 * EVENTS_PER_DAY)
    columns["region"][new_category_rows] = rng.choice([f"new {k}" for k in range(12)], len(new_category_rows))
    columns["income"][5 * EVENTS_PER_DAY :] *= 1.2
    columns["income"][8 * EVENTS_PER_DAY :] *= 1.6
    columns["extra"] = np.where(rows >= 3.4 * EVENTS_PER_DAY, 1.0, np.nan)
    columns["more"] = np.where(rows >= 9 * EVENTS_PER_DAY, 1.0, np.nan)
    columns["debt"][(columns["region"] == "east") & (rows // EVENTS_PER_DAY == 7)] = np.nan
    rows_with_duplicates = np.sort(np.r_[rows, sample_row_indices(columns, 0.2, 10 * EVENTS_PER_DAY)])
    return decode_columns({name: column[rows_with_duplicates] for name, column in columns.items()}, CONFIG)


def restore_from_snapshot(aggregator):
    snapshot = codec.IncrementalSnapshotWriter().create_snapshot(aggregator.state)
    chunks = {name: codec.serialize_chunk(chunk) for name, chunk in snapshot.chunks.items()}
    return Aggregator(CONFIG, codec.restore_snapshot(snapshot.head, chunks, AggregatorState, "the state"))


def run_random_schedule(rng, partition_count, max_batch_size, restart_probability=0.0):
    """Return the sorted messages, the sorted metrics and the counters of one random interleaving."""
    events = generate_events_with_changes()
    arrival_order = np.argsort(events.time + rng.integers(0, 20 * MINUTE, len(events)), kind="stable")
    partitions = rng.integers(partition_count, size=len(arrival_order))
    rows_by_source = {f"events/{i}": arrival_order[partitions == i] for i in range(partition_count)}
    pre_aggregators = [PreAggregator(CONFIG), PreAggregator(CONFIG)]
    aggregator = Aggregator(CONFIG)
    aggregator.register_sources(rows_by_source)
    outputs = []
    while rows_by_source:
        source = rng.choice(list(rows_by_source))
        batch_size = rng.integers(1, max_batch_size + 1)
        pre_aggregator = pre_aggregators[int(source[-1]) % 2]
        rows = rows_by_source.pop(source)
        if len(rows) > batch_size:
            rows_by_source[source] = rows[batch_size:]
        # A pre-aggregator receives a spec only some time after it was published.
        if rng.random() < 0.5:
            for spec in aggregator.specs:
                pre_aggregator.add_spec(spec)
        aggregate = pre_aggregator.process_batch(source, events.take(rows[:batch_size])).partial_aggregate
        serialized = codec.serialize(aggregate)
        aggregator.add_partial_aggregate(codec.deserialize(serialized, PartialAggregate, "the aggregate"))
        if rng.random() < 0.7:
            outputs.append(aggregator.advance_watermark())
            if rng.random() < restart_probability:
                aggregator = restore_from_snapshot(aggregator)
    outputs.append(aggregator.finish())
    messages = sorted(
        (message.subject, message.time, message.data.get("revision", 0), message.to_json())
        for output in outputs
        for message in output.messages
    )
    metrics = pa.concat_tables(output.metrics for output in outputs)
    metrics = metrics.sort_by([(name, "ascending") for name in metrics.column_names])
    return messages, metrics, aggregator.get_status().counters


@cache
def run_single_batch():
    return run_random_schedule(np.random.default_rng(0), 1, 10**9)


@pytest.mark.slow
def test_stream_exercises_every_detector():
    messages, metrics, counters = run_single_batch()
    text = b"".join(message[-1] for message in messages).decode()
    for phrase in (
        "debt rose",
        "-999",
        "new values",
        "traffic stopped",
        "repeat the id",
        "income changed with it",
        "extra and more",
        "nearly all in region=east",
        "resolved",
        "AUC",
    ):
        assert phrase in text
    assert {"psi", "ks", "drift_score", "auc"} <= set(metrics["metric"].to_pylist())
    assert counters["late"] == counters["stray"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_output_is_independent_of_the_schedule(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(pane_buffer, "_MAX_UNCOMPACTED_BYTES", 1000)
        monkeypatch.setattr(compaction, "_MAX_CELLS_PER_PART", 1000)
    rng = np.random.default_rng(seed)
    partition_count = int(rng.integers(1, 7))
    max_batch_size = int(rng.choice([200, 900, 4000]))
    messages, metrics, counters = run_random_schedule(rng, partition_count, max_batch_size, 0.1)
    expected_messages, expected_metrics, expected_counters = run_single_batch()
    assert messages == expected_messages
    assert metrics.equals(expected_metrics)
    assert counters == expected_counters


def test_buffered_bytes_do_not_grow_with_the_number_of_partitions_ahead(monkeypatch):
    monkeypatch.setattr(pane_buffer, "_MAX_UNCOMPACTED_BYTES", 1000)
    events = decode_columns(generate_stationary_stream(4))
    reference = fit_reference(lambda: [events], make_config())

    def measure_buffered_bytes(partition_count):
        runner = LocalRunner(make_config(), reference=reference)
        runner.register_sources(["events/slow"])
        for partition in range(partition_count):
            runner.process_batch(
                f"events/{partition}", events.take(np.arange(partition, len(events), partition_count))
            )
        return count_summary_bytes(runner.aggregator.state.pane_buffer.batch_summaries)

    assert measure_buffered_bytes(24) < 1.5 * measure_buffered_bytes(1)
