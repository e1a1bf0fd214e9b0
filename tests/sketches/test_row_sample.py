"""The row sample and its store: exact in any merge order, bounded, and never empty."""

from dataclasses import fields, replace

import numpy as np
import pyarrow as pa
import pytest

from streamdrift.engine.batch_summary import summarize_events
from streamdrift.engine.fitting import fit_reference
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.events.hashing import hash_strings
from streamdrift.serialization import codec
from streamdrift.sketches.row_sample import RowSample, mix_bits
from streamdrift.sketches.sample_spec import derive_sample_spec
from streamdrift.sketches.sample_store import SampleStore, SampleStoreState
from streamdrift.sketches.series import BinnedSeries
from streamdrift.times import DAY, HOUR, MIN_TIMESTAMP, MINUTE, SECOND
from testkit.engine_driver import run_engine
from tests.scenarios import START_TIME, decode_columns, generate_stationary_stream, make_config

CONFIG = make_config(fields={"entity": "customer", "ignore": ["customer"]})


def generate_columns(row_count, duration, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "id": np.char.add(f"event-{seed}-", np.arange(row_count).astype(str)).astype(object),
        "ts": START_TIME + np.sort(rng.integers(0, duration, row_count)),
        "amount": rng.normal(size=row_count),
        "region": rng.choice(np.array(["north", "south", None], object), row_count),
        "customer": rng.integers(0, 50, row_count),
        "prediction": rng.random(row_count),
    }


def sample_columns(spec, columns):
    return summarize_events(spec, decode_columns(columns, CONFIG), CONFIG)[0].row_sample


def assert_same_rows(actual, expected):
    for name in (field.name for field in fields(RowSample) if field.name != "category_names"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), name)


def derive_numeric_spec(column_count, events_per_second):
    series = [BinnedSeries(f"x{index}", edges=np.zeros(31)) for index in range(column_count)]
    return derive_sample_spec(series, SECOND, events_per_second, 1.0)


def generate_sample(times, column_count=1):
    values = np.zeros((len(times), column_count), np.float32)
    no_entities = np.zeros(len(times), np.uint64)
    return RowSample(times, mix_bits(times), values, np.zeros(len(times), np.float32), no_entities, {})


@pytest.fixture(scope="module")
def fast_reference():
    """Of 200 events per second."""
    return fit_reference(lambda: [decode_columns(generate_columns(12_000, MINUTE), CONFIG)], CONFIG)


def test_sampled_rows_hold_the_values_ids_and_entities_of_their_events(fast_reference):
    columns = generate_columns(5000, 25 * SECOND, seed=1)
    spec = fast_reference.spec
    sample = sample_columns(spec, columns)
    rows = [int(event_id.rpartition(b"-")[2]) for event_id in sample.ids]
    assert [column.feature for column in spec.sample_spec.columns] == ["amount", "region"]
    assert len(sample) == pytest.approx(8 * 25, rel=0.25)
    assert (sample.times == columns["ts"][rows]).all()
    assert (sample.hashes == hash_strings(pa.array(columns["id"][rows]))).all()
    assert (sample.entities == hash_strings(pa.array(columns["customer"][rows].astype(str)))).all()
    assert (sample.values[:, 0] == columns["amount"][rows].astype(np.float32)).all()
    assert (sample.predictions == columns["prediction"][rows].astype(np.float32)).all()
    assert list(map(sample.category_names.get, sample.values[:, 1].tolist())) == list(columns["region"][rows])


@pytest.mark.parametrize("id_mode", ["unique", "absent", "constant"])
@pytest.mark.parametrize(("row_count", "duration"), [(60, MINUTE), (4000, 20 * SECOND), (6000, 1)])
def test_partitions_merge_exactly_in_any_order(fast_reference, id_mode, row_count, duration):
    columns = generate_columns(row_count, duration, seed=2)
    if id_mode == "absent":
        del columns["id"]
    elif id_mode == "constant":
        columns["id"][:] = "same"
    spec = fast_reference.spec
    merge_samples = spec.sample_spec.merge_samples
    partitions = np.random.default_rng(3).integers(0, 5, row_count)
    parts = [
        sample_columns(spec, {name: values[partitions == index] for name, values in columns.items()})
        for index in range(5)
    ]
    expected = sample_columns(spec, columns)
    assert_same_rows(merge_samples(parts), expected)
    assert_same_rows(merge_samples([merge_samples(parts[:1:-1]), merge_samples(parts[:2])]), expected)
    # Every pane has a row after a collapse in traffic, and none exceeds its limit in a surge.
    panes, row_counts = np.unique(expected.times // spec.pane_duration, return_counts=True)
    assert panes.tolist() == np.unique(columns["ts"] // spec.pane_duration).tolist()
    assert row_counts.max() <= spec.sample_spec.max_pane_rows < 100


def test_long_ids_and_huge_numbers_are_left_out(fast_reference):
    columns = generate_columns(3, 3 * MINUTE, seed=4)
    columns["id"][:] = "é" * 65, None, "é" * 64
    columns["amount"][:] = 1e300, np.inf, 1.5
    sample = sample_columns(fast_reference.spec, columns)
    assert sample.ids.tolist() == [b"", b"", "é".encode() * 64]
    np.testing.assert_array_equal(sample.values[:, 0], [np.nan, np.nan, 1.5])


def test_daily_batches_are_sampled_in_thousands_of_rows():
    columns = generate_columns(40_000, 8 * DAY)
    columns["ts"] = columns["ts"] // DAY * DAY
    spec = fit_reference(lambda: [decode_columns(columns, CONFIG)], CONFIG).spec
    store = SampleStore(spec.sample_spec, SampleStoreState())
    store.add_rows(sample_columns(spec, columns))
    assert 3000 < len(store.get_rows(START_TIME, START_TIME + DAY, as_of=START_TIME + 9 * DAY)) <= 4000


def test_slow_stream_keeps_every_row_and_a_warmup_fixes_its_seed():
    columns = generate_stationary_stream(days=10)
    runner = LocalRunner(make_config())
    run_engine(runner, decode_columns(columns), batch_size=1700)
    pipeline_state = runner.aggregator.state.feature_pipeline
    store = SampleStore(pipeline_state.spec.sample_spec, pipeline_state.sample_store)
    assert store.get_rows(MIN_TIMESTAMP, START_TIME + 10 * DAY).times.tolist() == columns["ts"].tolist()
    assert len(store.seed) == store.spec.max_seed_rows
    assert store.seed.times.max() < pipeline_state.warmup_range[1]


def test_reference_seed_identifies_no_event(fast_reference):
    seed = fast_reference.seed_sample
    id_hashes = hash_strings(pa.array(generate_columns(12_000, MINUTE)["id"]))
    assert len(seed) > 300
    assert (seed.ids, seed.positions, seed.category_names) == (None, None, {})
    assert not seed.entities.any()
    assert not np.isin(seed.hashes, id_hashes).any()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_query_does_not_depend_on_batching_or_compaction(seed):
    spec = replace(derive_numeric_spec(1, 1.0), max_hourly_rows=12, max_daily_rows=40)
    rng = np.random.default_rng(seed)
    rows = generate_sample(np.unique(START_TIME + rng.integers(0, 35 * DAY, 30_000)))
    uncompacted = SampleStore(spec, SampleStoreState())
    uncompacted.add_rows(rows)
    state = SampleStoreState()
    start_time = START_TIME
    for end_time in np.sort(START_TIME + rng.integers(0, 35 * DAY, 25)).tolist():
        state = codec.deserialize(codec.serialize(state), SampleStoreState, "the store")
        store = SampleStore(spec, state)
        store.add_rows(rows.select_time_range(start_time, end_time))
        query_time = int(rng.integers(start_time, end_time))
        assert_same_rows(store.get_rows(0, query_time), uncompacted.get_rows(0, query_time))
        store.compact_blocks(end_time)
        start_time = end_time
    last_day = rows.select_time_range(
        state.day_blocks[-1].times[0] // DAY * DAY, state.day_blocks[-1].times[-1] + 1
    )
    assert sorted(state.day_blocks[-1].hashes) == sorted(last_day.hashes)[:40]
    assert len(state.day_blocks) == 29


def test_store_of_500_features_is_bounded_and_checkpoints_incrementally():
    store_state = SampleStoreState()
    store = SampleStore(derive_numeric_spec(500, 10_000.0), store_state)
    for day in range(33):
        day_start = START_TIME + day * DAY
        store.add_rows(generate_sample(day_start + np.arange(0, DAY, 100 * SECOND), 500))
        store.compact_blocks(day_start + DAY)
    assert 25 << 20 < store.nbytes < 40 << 20
    assert not any(block.values.flags.writeable for block in store_state.day_blocks)
    blocks = [*store_state.day_blocks, *store_state.recent_blocks]
    store.add_rows(generate_sample(START_TIME + 33 * DAY + np.arange(0, HOUR, MINUTE), 500))
    store.compact_blocks(START_TIME + 33 * DAY + HOUR)
    later_blocks = [*store_state.day_blocks, *store_state.recent_blocks]
    assert list(map(id, later_blocks[:-1])) == list(map(id, blocks))
