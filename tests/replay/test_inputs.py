"""Reading a replay's input: missing fields, invalid timestamps, and sources without timestamps."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamdrift.config import Config, parse_config
from streamdrift.errors import InputError
from streamdrift.eventtime.timestamp_outliers import find_valid_time_range
from streamdrift.replay.inputs import read_inputs
from streamdrift.times import DAY, HOUR, SECOND


@pytest.mark.parametrize("fields", [{"time": "tss"}, {"segments": ["regio"]}])
def test_missing_role_or_segment_field_raises_an_error_with_suggestions(fields, loans):
    with pytest.raises(InputError, match=r"has no field .* the nearest are (ts|region)"):
        read_inputs(loans, None, parse_config({"fields": fields}))


@pytest.mark.usefixtures("working_directory")
def test_invalid_timestamps_are_rejected_with_their_position(loans):
    times = loans["ts"].cast(pa.int64()).to_numpy().copy()
    times[[5, 900, 901]] = [1_230_000_000, 2_250_000_000, 0]
    pq.write_table(loans.set_column(1, "ts", pa.array(times)), "a.parquet")
    inputs = read_inputs("a.parquet", None, Config())
    rejected = list(inputs.rejected_records)
    assert [record["position"] for record in rejected] == [f"a.parquet row {row}" for row in (6, 901, 902)]
    assert '"e5"' in rejected[0]["payload"]
    assert inputs.invalid_timestamp_count == 3
    assert sum(map(len, inputs.events.read_range())) == len(loans) - 3


def test_gaps_in_traffic_are_not_invalid_timestamps():
    hourly_times = np.arange(20_000) * HOUR
    weekday_times = hourly_times[hourly_times // DAY % 7 < 5][:-20]
    for times in (
        np.r_[hourly_times, hourly_times[-1] + 300 * DAY + hourly_times[1:500]],
        np.r_[hourly_times[:500], 330 * DAY + hourly_times],
        weekday_times,
        np.arange(200) * 7 * DAY,
        np.array([0, 900 * DAY]),
    ):
        assert find_valid_time_range(times) == (times[0], times[-1] + 1)


def test_events_without_timestamps_use_row_order_and_labels_use_event_times(loans, outcomes):
    inputs = read_inputs(loans.drop_columns("ts"), outcomes.take([7, 3]), Config())
    assert inputs.events.times.tolist() == (np.arange(len(loans)) * SECOND).tolist()
    assert inputs.labels.times.tolist() == [3 * SECOND, 7 * SECOND]
    assert "taken in order" in inputs.notes[0]
