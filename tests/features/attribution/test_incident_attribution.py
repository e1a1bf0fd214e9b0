"""An incident names its slice, its examples and its impact, with nothing declared."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamdrift
from streamdrift.config import parse_config
from streamdrift.engine.fitting import fit_reference
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.errors import InputError
from streamdrift.times import MINUTE
from testkit.engine_driver import remove_positions, run_engine
from tests.scenarios import (
    ONSET_ROW,
    START_TIME,
    add_predictions,
    decode_columns,
    generate_stationary_stream,
    make_config,
    run_monitor,
)

pytestmark = pytest.mark.slow


def generate_faulty_stream(feature="debt", days=11):
    """Return a stream whose ``feature`` is null in one region, and the ids of those events."""
    columns = add_predictions(generate_stationary_stream(days))
    is_affected = (columns["region"] == "east") & (columns["id"] >= ONSET_ROW)
    columns[feature][is_affected] = np.nan
    return columns, set(columns["id"][is_affected].astype(str))


def test_incident_has_the_slice_examples_and_impact():
    columns, affected_ids = generate_faulty_stream()
    alerts, _ = run_monitor(columns)
    incident = alerts[-1]["data"]
    assert (incident["features"], incident["segment"]) == (["debt"], "region=east")
    assert "region=east" in incident["summary"]
    assert len(incident["examples"]) >= 5
    assert all(example.keys() == {"id"} and example["id"] in affected_ids for example in incident["examples"])
    assert incident["impact"]["share"] == pytest.approx(0.2, abs=0.1)
    assert incident["impact"]["importance"] > 0.9


@pytest.mark.parametrize(("importance", "expected"), [(None, 0), ({"Months": 3, "features.debt": 1}, 0.75)])
def test_importance_is_estimated_unless_it_is_configured(importance, expected):
    alerts, _ = run_monitor(generate_faulty_stream("months")[0], fields={"importance": importance})
    assert alerts[-1]["data"]["impact"]["importance"] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("segment", ["region=north", None])
def test_drop_in_traffic_names_the_source_that_stopped(segment):
    columns = generate_stationary_stream(days=12)
    is_dropped = columns["region"] == "north" if segment else columns["id"] % 5 < 2
    is_kept = ~is_dropped | (columns["id"] < ONSET_ROW)
    alerts, _ = run_monitor({name: values[is_kept] for name, values in columns.items()})
    assert {alert["data"]["segment"] for alert in alerts if alert["data"]["kind"] == "volume"} == {segment}


def test_sensitive_feature_is_in_no_slice_and_no_reference():
    columns = generate_stationary_stream(days=11)
    columns["debt"][(columns["months"] < 45) & (columns["id"] >= ONSET_ROW)] = np.nan
    settings = {"fields": {"sensitive": ["months"]}}
    assert run_monitor(columns)[0][-1]["data"]["segment"].startswith("months<4")
    assert {alert["data"]["segment"] for alert in run_monitor(columns, **settings)[0]} == {None}
    reference = fit_reference(lambda: [decode_columns(columns).slice(0, 3000)], make_config(**settings))
    is_blank = np.isnan(reference.seed_sample.values).all(axis=0).tolist()
    assert is_blank == [column.feature == "months" for column in reference.spec.sample_spec.columns]


def test_examples_point_to_their_rows_in_unsorted_files(tmp_path):
    columns, _ = generate_faulty_stream()
    table = pa.table(columns)
    shuffled = table.take(np.random.default_rng(0).permutation(len(table)))
    paths = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    pq.write_table(shuffled[:9000], paths[0])
    pq.write_table(shuffled[9000:], paths[1])
    messages = streamdrift.replay_events(paths, config=make_config()).messages
    examples = [example for message in messages for example in message["data"]["examples"]]
    assert {example["file"] for example in examples} == set(map(str, paths))
    for example in examples:
        assert str(pq.read_table(example["file"])["id"][example["row"] - 1]) == example["id"]
    assert (
        list(map(remove_positions, messages))
        == streamdrift.replay_events(table, config=make_config()).messages
    )


def test_fast_stream_is_attributed_within_minutes_in_any_batching():
    columns = generate_stationary_stream(days=60)
    columns["ts"] = START_TIME + np.arange(90_000) * (6 * MINUTE) // 90_000
    columns["debt"][(columns["region"] == "east") & (columns["id"] >= 60_000)] = np.nan
    events = decode_columns(columns)
    reference = fit_reference(lambda: [events.slice(0, 45_000)], make_config())
    messages, rebatched_messages = (
        run_engine(LocalRunner(make_config(), reference=reference), events.slice(45_000, 90_000), batch_size)
        for batch_size in (45_000, 1900)
    )
    assert messages == rebatched_messages
    assert messages[-1].data["segment"] == "region=east"
    assert messages[-1].data["examples"]


def test_importance_file_is_relative_to_the_config(tmp_path):
    (tmp_path / "importance.json").write_text(json.dumps({"debt": 2}))
    config = parse_config({"fields": {"importance": "importance.json"}}, tmp_path)
    assert config.fields.importance == {"debt": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read"),
        ("{", "not valid JSON"),
        ("[1]", "an object of weights"),
        ('{"debt": -1}', "debt"),
        ('{"debt": 0}', "above 0"),
    ],
)
def test_invalid_importance_file_raises_an_error(tmp_path, text, message):
    if text:
        (tmp_path / "importance.json").write_text(text)
    with pytest.raises(InputError, match=message):
        parse_config({"fields": {"importance": "importance.json"}}, tmp_path)
