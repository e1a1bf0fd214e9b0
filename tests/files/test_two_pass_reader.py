"""Large Parquet files in time order are read in two passes, with the same result as the external sort."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamdrift import replay_events
from streamdrift.config import Config
from streamdrift.errors import InputError
from streamdrift.events.batch import EventBatch
from streamdrift.files.external_sort import ExternalSorter
from streamdrift.replay.inputs import read_inputs
from streamdrift.times import DAY

pytestmark = pytest.mark.usefixtures("working_directory")

ROLE_COLUMNS = ["id", "ts", "prediction"]
FEATURE_COLUMNS = ["income", "age", "region"]


def replace_features(loans, features_column):
    return loans.select(ROLE_COLUMNS).append_column("features", features_column)


def replace_times(loans, seconds_by_row):
    times = loans["ts"].cast(pa.int64()).to_pylist()
    for row, seconds in seconds_by_row.items():
        times[row] = seconds
    return loans.set_column(1, "ts", pa.array(times))


def build_map_column(loans):
    entries = [[("income", income), ("age", 1.0)] for income in loans["income"].to_pylist()]
    return pa.array(entries, pa.map_(pa.string(), pa.float64()))


def build_json_column(loans):
    json_lines = loans.select(FEATURE_COLUMNS).to_pandas().to_json(orient="records", lines=True)
    return pa.array(json_lines.splitlines())


# Each case returns one table per file.
TWO_PASS_CASES = {
    "flat": lambda loans: [loans],
    "no time column": lambda loans: [loans.drop_columns("ts")],
    "dictionary": lambda loans: [loans.set_column(4, "region", loans["region"].dictionary_encode())],
    "struct": lambda loans: [replace_features(loans, loans.select(FEATURE_COLUMNS).to_struct_array())],
    "map": lambda loans: [replace_features(loans, build_map_column(loans))],
    "json": lambda loans: [replace_features(loans, build_json_column(loans))],
    "letter case differs": lambda loans: [loans[:1000], loans[1000:].rename_columns({"income": "Income"})],
    "invalid timestamps": lambda loans: [replace_times(loans, {0: 1_230_000_000, 2_999: 2_250_000_000})],
}
EXTERNAL_SORT_CASES = {
    "rows swapped": lambda loans: [loans.take(np.r_[:2_500, 2_501, 2_500, 2_502:3_000])],
    "files swapped": lambda loans: [loans[1000:], loans[:1000]],
    "null time": lambda loans: [replace_times(loans, {2_500: None})],
}
ALL_CASES = TWO_PASS_CASES | EXTERNAL_SORT_CASES


def lower_size_limits(monkeypatch):
    """Make a small file qualify for two passes, and span several blocks in each."""
    monkeypatch.setattr("streamdrift.replay.inputs.MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("streamdrift.files.blocks.MAX_BATCH_ROWS", 400)
    monkeypatch.setattr("streamdrift.files.parquet_reader._TIMESTAMP_SCAN_ROWS", 700)


@pytest.mark.extended
@pytest.mark.parametrize("case", ALL_CASES)
def test_replay_result_equals_that_of_the_external_sort(case, loans, monkeypatch):
    for index, table in enumerate(ALL_CASES[case](loans)):
        pq.write_table(table, f"{index}.parquet", row_group_size=900)
    expected = replay_events("*.parquet")

    sorter_calls = []
    add = ExternalSorter.add
    lower_size_limits(monkeypatch)
    monkeypatch.setattr(ExternalSorter, "add", lambda *arguments: sorter_calls.append(add(*arguments)))
    result = replay_events("*.parquet")
    assert bool(sorter_calls) == (case in EXTERNAL_SORT_CASES)
    assert result.messages == expected.messages != []
    assert result.summary == expected.summary
    assert list(result.rejected) == list(expected.rejected)
    assert sorted(map(str, result.metrics.to_pylist())) == sorted(map(str, expected.metrics.to_pylist()))


def test_time_ranges_and_label_time_lookups_work(loans, outcomes, monkeypatch):
    pq.write_table(loans, "a.parquet")
    lower_size_limits(monkeypatch)
    inputs = read_inputs("a.parquet", outcomes.drop_columns("ts").take([7, 2_900]), Config())
    times = inputs.events.times
    assert inputs.labels.times.tolist() == times[[7, 2_900]].tolist()
    events_in_range = EventBatch.concat(inputs.events.read_range(times[0] + 10 * DAY, times[0] + 20 * DAY))
    assert events_in_range.time.tolist() == times[480:960].tolist()


@pytest.mark.parametrize(
    "row_indices",
    [np.arange(2_000), np.arange(3_001).clip(max=2_999), np.arange(3_000)[::-1]],
    ids=["truncated", "extended", "reversed"],
)
def test_file_modified_between_passes_raises_an_error(row_indices, loans, monkeypatch):
    pq.write_table(loans, "a.parquet")
    lower_size_limits(monkeypatch)
    inputs = read_inputs("a.parquet", None, Config())
    pq.write_table(loans.take(row_indices), "a.parquet")
    with pytest.raises(InputError, match=r"a\.parquet changed while it was read"):
        list(inputs.events.read_range())
