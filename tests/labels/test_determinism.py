"""Results do not depend on batching, arrival order, the arguments of ``advance``, or restarts."""

from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import pytest

from streamdrift.config import parse_config
from streamdrift.incidents.manager import IncidentManager, IncidentManagerState
from streamdrift.labels.baseline.fitting import fit_label_baseline
from streamdrift.labels.batches import LabelBatch
from streamdrift.labels.pipeline import LabelPipeline
from streamdrift.labels.state import LabelPipelineState
from streamdrift.serialization import codec
from streamdrift.times import DAY, HOUR, MAX_TIMESTAMP, MINUTE
from testkit.label_driver import prepare_label_input, run_label_pipeline
from testkit.label_streams import START_TIME
from tests.labels.scenarios import CHANGE_TIME, generate_short_stream, make_incident_history

INCIDENTS = make_incident_history("data_quality", CHANGE_TIME - DAY // 2, CHANGE_TIME + DAY)


@cache
def run_scenario(name):
    """Return the config, input and result for a stream with drift, a canary and irregular labels.

    It has tied timestamps, duplicate events, conflicting labels, and labels that precede their events.
    """
    stream = generate_short_stream("concept", days=17, per_day=900)
    rng = np.random.default_rng(0)
    row_count = len(stream.time)
    delays = {
        "uneven": rng.exponential(np.where(stream.label, HOUR, DAY / 2)),
        "positives": np.where(stream.label, HOUR, -1),
        "overdue": np.where((stream.label == 0) & (stream.time > CHANGE_TIME - 2 * DAY), 3 * DAY, HOUR),
    }.get(name, rng.exponential(DAY / 2, row_count))
    version = np.where((stream.time > START_TIME + 5 * DAY) & (rng.random(row_count) < 0.4), "v2", "v1")
    stream = replace(
        stream, time=stream.time // (10 * MINUTE) * 10 * MINUTE, model_version=version
    ).with_label_delays(delays)
    stream = replace(stream, label_time=np.where(stream.label_time < 0, -1, stream.label_time // HOUR * HOUR))
    if name == "regression":
        stream = replace(
            stream, prediction=50 * stream.prediction, label=50 * stream.label + rng.normal(0, 5, row_count)
        )
    events = stream.to_event_table(include_labels=name == "inline").append_column(
        "weight", [rng.uniform(0.5, 2, row_count)]
    )
    labels = stream.to_label_table()
    repeated_labels = labels.take(rng.integers(0, len(labels), 300))
    labels = pa.concat_tables(
        [labels, repeated_labels.set_column(2, "label", repeated_labels["label"].take(rng.permutation(300)))]
    )
    label_settings = {"positives": {"negative_after": "1d"}, "sampled": {"max_waiting": 1000}}.get(name, {})
    config = parse_config(
        {"fields": {"segments": ["region"]}, "labels": label_settings, "retrain": {"cooldown": "1d"}}
    )
    if name == "inline":
        run_input = prepare_label_input(config, events[4000:].drop_columns("id"), reference=events[:4000])
    else:
        events = pa.concat_tables([events, events.take(rng.integers(0, row_count, 100))])
        run_input = prepare_label_input(config, events, labels, warmup_end_time=START_TIME + 4 * DAY)
    return config, run_input, run_label_pipeline(config, run_input, INCIDENTS)


def save_and_restore_pipeline(pipeline, config):
    snapshot = codec.IncrementalSnapshotWriter().create_snapshot(pipeline.state)
    chunks = {name: codec.serialize_chunk(chunk) for name, chunk in snapshot.chunks.items()}
    incidents = codec.deserialize(
        codec.serialize(pipeline.incidents.state), IncidentManagerState, "the incidents"
    )
    return LabelPipeline(
        config,
        IncidentManager(config, incidents),
        codec.restore_snapshot(snapshot.head, chunks, LabelPipelineState, "the state"),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["spread", "uneven", "positives", "sampled", "inline", "regression", "overdue"]
)
def test_result_is_independent_of_batching_order_and_restarts(name):
    config, run_input, expected = run_scenario(name)
    assert expected.messages
    rng = np.random.default_rng(len(name))
    pipeline = run_input.create_pipeline(config, INCIDENTS)
    messages = []
    tables = []
    batches_with_tables = [
        (replace(batch, events=None, labels=None, sample=None), field, getattr(batch, field))
        for batch in run_input.row_batches
        for field in ("events", "labels", "sample")
        if getattr(batch, field)
    ]
    # Rows arrive before their event time, so none is late.
    arrival_times = [table.time - rng.exponential(DAY / 4, len(table)) for *_, table in batches_with_tables]
    max_time = max(table.time.max() for *_, table in batches_with_tables)
    previous_until = -MAX_TIMESTAMP
    for until in [*np.sort(rng.integers(START_TIME, max_time, 60)).tolist(), MAX_TIMESTAMP]:
        for (batch, field, table), times in zip(batches_with_tables, arrival_times, strict=True):
            for row_indices in np.array_split(
                rng.permutation(np.flatnonzero((times >= previous_until) & (times < until))), 2
            ):
                partial_batch = replace(batch, **{field: table[row_indices]})
                pipeline.add(codec.deserialize(codec.serialize(partial_batch), LabelBatch, "the rows"))
        tables += pipeline.finish() if until == MAX_TIMESTAMP else pipeline.advance(until)
        messages += pipeline.incidents.drain_messages()
        previous_until = until
        pipeline = save_and_restore_pipeline(pipeline, config) if rng.random() < 0.3 else pipeline
    assert messages == expected.messages
    assert pa.concat_tables(tables).equals(expected.metrics)
    assert pipeline.get_counters() == expected.pipeline.get_counters()


def test_reference_baseline_is_independent_of_batching():
    config, run_input, _ = run_scenario("inline")
    (batch,) = run_input.row_batches
    small_batches = [
        replace(batch, events=batch.events[start : start + 777]) for start in range(0, len(batch.events), 777)
    ]
    unbatched, batched = (
        fit_label_baseline(batches, run_input.setup, config) for batches in ([batch], small_batches)
    )
    assert len(unbatched.model_baselines) == 2
    assert codec.serialize(unbatched) == codec.serialize(batched)


@pytest.mark.slow
def test_segments_and_challenger_can_be_configured_between_runs():
    stream = generate_short_stream("concept")
    initial_config = parse_config({})
    events = stream.to_event_table(include_labels=True).append_column("next", [stream.prediction**2])
    extended_config = parse_config({"fields": {"segments": ["region"], "challenger": "next"}})
    initial_input = prepare_label_input(initial_config, events[6000:13_100], reference=events[:6000])
    pipeline = initial_input.create_pipeline(initial_config)
    pipeline.add(*initial_input.row_batches)
    pipeline.advance(int(stream.time[13_000]))
    pipeline = save_and_restore_pipeline(pipeline, extended_config)
    pipeline.add(*prepare_label_input(extended_config, events[13_100:], reference=events[:6000]).row_batches)
    tables = pipeline.finish()
    messages = pipeline.incidents.drain_messages()
    assert messages[-1].data["strategy"] == "recent_only"
    assert "diebold_mariano" in pa.concat_tables(tables)["metric"].to_pylist()
