"""``topics.filter`` selects the same records from payloads, objects, tables and files."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from streamdrift import Monitor
from streamdrift.config import parse_config
from streamdrift.errors import InputError
from streamdrift.events.record_filter import RecordFilter
from streamdrift.files.sources import RecordSource
from streamdrift.formats.reader import RecordReader
from streamdrift.replay.inputs import read_inputs
from tests.cli.commands import run_command

FRAUD_SETTINGS = {"topics": {"filter": {"model": "fraud"}}}


def create_filter(conditions, selects_missing=False):
    config = parse_config({"topics": {"filter": conditions}})
    return RecordFilter.from_config(config, selects_missing=selects_missing)


def encode_records(records):
    return [json.dumps(record).encode() for record in records]


def make_shared_events(count=300):
    """Every third event is of the model "fraud". The others have no valid time."""
    return [
        {
            "id": f"e{index}",
            "ts": f"2025-04-02T10:{index // 60:02}:{index % 60:02}Z",
            "model": "fraud",
            "x": index,
        }
        if index % 3 == 0
        else {"id": f"e{index}", "ts": "never", "model": "churn", "x": -1}
        for index in range(count)
    ]


@pytest.mark.parametrize("selects_missing", [False, True])
def test_all_representations_select_the_same_records(selects_missing):
    rng = np.random.default_rng(5)
    models = rng.choice(np.array(["fraud", "churn", "None", None]), 400).tolist()
    versions = rng.choice(np.array([7, 8, 9, None]), 400).tolist()
    records = [
        {"meta": {"model": model}, "version": version, "live": True}
        for model, version in zip(models, versions, strict=True)
    ]
    missing = [None] if selects_missing else []
    expected = [
        index
        for index, (model, version) in enumerate(zip(models, versions, strict=True))
        if model in ["fraud", "None", *missing] and version in [7, 8, *missing]
    ]
    conditions = {"meta": {"model": ["fraud", "None"]}, "version": [7, "8"], "live": True}
    record_filter = create_filter(conditions, selects_missing)
    table = pa.Table.from_pylist(records)
    assert 0 < len(expected) < len(records)
    assert record_filter.select_objects(records).tolist() == expected
    assert record_filter.select_objects(table.flatten().to_pylist()).tolist() == expected
    assert record_filter.select_payloads(encode_records(records)).tolist() == expected
    assert record_filter.select_table_rows(table).tolist() == expected


@pytest.mark.parametrize("envelope", ["plain", "cloudevents"])
def test_reader_rejects_only_own_and_unparsable_records(envelope):
    records = [
        {"model": "churn", "ts": "never", "x": 1},
        {"model": "fraud", "x": 2},
        {"model": "churn", "x": float("nan")},
        {"model": "fraud", "ts": "never", "x": 3},
        {"x": 4},
        {"model": ["fraud"], "x": 5},
    ]
    if envelope == "cloudevents":
        records = [
            {"specversion": "1.0", "id": "a", "source": "s", "type": "t", "data": each} for each in records
        ]
    payloads = [*encode_records(records), b"junk"]
    reader = RecordReader(parse_config(FRAUD_SETTINGS | {"format": {"events": envelope}}), "events")
    times = np.arange(7) + 1_700_000_000_000_000
    result = reader.read_batch(payloads, lambda: [None] * 7, times)
    assert (result.row_indices.tolist(), result.events.time.tolist()) == ([1], [times[1]])
    assert list(result.events.features) == ["x"]
    assert [(record.row, record.payload) for record in result.rejected] == [(3, payloads[3]), (6, b"junk")]
    assert result.filtered_count == 4
    result = reader.read_batch(payloads[:1], lambda: [None], times[:1])
    assert (len(result.events), result.rejected, result.filtered_count) == (0, [], 1)


def test_label_without_the_field_is_selected():
    labels = [
        {"id": "a", "label": 1, "model": "churn"},
        {"id": "b", "label": 1},
        {"id": "c", "label": 0, "model": "fraud"},
    ]
    reader = RecordReader(parse_config(FRAUD_SETTINGS), "labels")
    assert reader.read_batch(encode_records(labels), list, np.full(3, 10**15)).row_indices.tolist() == [1, 2]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_replay_reads_only_own_events(tmp_path, suffix):
    events = make_shared_events()
    path = tmp_path / f"events.{suffix}"
    if suffix == "jsonl":
        path.write_bytes(b"\n".join(encode_records(events)))
    else:
        write_table = pyarrow.csv.write_csv if suffix == "csv" else pyarrow.parquet.write_table
        write_table(pa.Table.from_pylist(events), path)
    inputs = read_inputs(path, None, parse_config(FRAUD_SETTINGS))
    assert (len(inputs.events), len(inputs.rejected_records)) == (100, 0)
    with pytest.raises(InputError, match=r"no records that match topics\.filter"):
        read_inputs(path, None, parse_config({"topics": {"filter": {"model": "typo"}}}))


def test_table_keeps_its_row_numbers_and_is_read_whole_without_the_column():
    table = pa.table({"model": pa.array(["churn", "fraud", "fraud"], pa.string_view()), "x": [1, 2, 3]})
    for data, expected_numbers in ((table, [2, 3]), (table.select(["x"]), [1, 2, 3])):
        source = RecordSource(data, parse_config({}).files, record_filter=create_filter({"model": "fraud"}))
        [block] = source.read_blocks()
        assert block.record_numbers.tolist() == block.records["x"].to_pylist() == expected_numbers


def test_init_samples_one_monitor_and_copies_its_filter(working_directory):
    Path("events.jsonl").write_bytes(b"\n".join(encode_records(make_shared_events())))
    Path("fleet.toml").write_text(
        '[[monitor]]\nname = "churn"\n[[monitor]]\nname = "fraud"\ntopics.filter = { model = "fraud" }\n'
    )
    proposal = json.loads(run_command("init events.jsonl --config fleet.toml --monitor fraud --json").stdout)
    assert (proposal["events"], proposal["rejected"]) == (100, 0)
    assert tomllib.loads(Path("streamdrift.toml").read_text())["topics"]["filter"] == {"model": "fraud"}


@pytest.mark.parametrize("conditions", ["fraud", {"model": []}, {"model": 1.5}])
def test_invalid_filter_is_an_input_error(conditions):
    with pytest.raises(InputError, match=r"topics\.filter: .*should be"):
        create_filter(conditions)


def test_python_api_counts_only_own_events():
    events = make_shared_events()
    monitor = Monitor(config=FRAUD_SETTINGS)
    for batch in (events[1:3], events[:150], events[151:153], events[150:]):
        monitor.update(batch)
    monitor.flush()
    assert (monitor.status()["events"], monitor.status()["rejected"]) == (100, 0)
