"""Classification of timestamps from producers whose clocks are wrong, jump or stop."""

import numpy as np
import pytest

from streamdrift.engine.local_runner import LocalRunner
from streamdrift.engine.pre_aggregator import PreAggregator
from streamdrift.eventtime.partition_clock import STALLED_TIMESTAMP
from streamdrift.eventtime.watermarks import ArrivalTimes, WatermarkState, classify_event_timestamps
from streamdrift.times import DAY, HOUR, MINUTE, SECOND, parse_time
from tests.scenarios import (
    ONSET_ROW,
    START_TIME,
    decode_columns,
    generate_stationary_stream,
    make_config,
)

YEAR = 365 * DAY


def process_live_batch(columns, record_times, source="events/0"):
    return PreAggregator(make_config()).process_batch(
        source, decode_columns(columns), arrival_times=ArrivalTimes(record_times, START_TIME + 30 * DAY)
    )


@pytest.mark.parametrize("clock_offset", [10 * HOUR, 3 * DAY, 20 * YEAR])
def test_temporarily_fast_clock_invalidates_only_its_own_events(clock_offset):
    columns = generate_stationary_stream(3)
    record_times = columns["ts"].copy()
    columns["ts"][1000:1200] += clock_offset
    result = process_live_batch(columns, record_times)
    assert (result.invalid_timestamp_rows.tolist(), len(result.delayed_rows)) == (list(range(1000, 1200)), 0)


@pytest.mark.parametrize("first_row", [0, 1000])
def test_wall_clock_detects_future_timestamps_when_record_times_are_wrong_too(first_row):
    columns = generate_stationary_stream(3)
    columns["ts"][first_row : first_row + 200] += YEAR
    result = process_live_batch(columns, columns["ts"])
    assert (len(result.invalid_timestamp_rows), len(result.delayed_rows)) == (200, 0)


@pytest.mark.parametrize("record_time_case", ["true", "in another zone", "absent", "of a backfill"])
def test_real_gap_is_accepted_with_any_record_times(record_time_case):
    columns = generate_stationary_stream(3)
    times = columns["ts"]
    times[1000:] += 2 * DAY
    record_times_by_case = {
        "true": times,
        "in another zone": times - 13 * HOUR,
        "absent": np.full(len(times), -1000),
        "of a backfill": np.full(len(times), START_TIME + 29 * DAY),
    }
    result = process_live_batch(columns, record_times_by_case[record_time_case])
    assert (len(result.invalid_timestamp_rows), len(result.delayed_rows)) == (0, 0)
    assert result.partial_aggregate.max_event_time == times[-1]


def test_permanent_time_zone_change_is_accepted_after_its_offset_has_elapsed():
    columns = generate_stationary_stream(3)
    record_times = columns["ts"].copy()
    columns["ts"][1000:] += 8 * HOUR
    result = process_live_batch(columns, record_times)
    rejection_duration = record_times[result.invalid_timestamp_rows[-1]] - record_times[1000]
    assert rejection_duration == pytest.approx(8 * HOUR, abs=10 * MINUTE)
    assert result.partial_aggregate.max_event_time == columns["ts"][-1]


def test_future_label_timestamp_is_replaced_by_its_record_time():
    columns = generate_stationary_stream(1)
    record_times = columns["ts"].copy()
    columns["ts"][1000:] += YEAR
    result = process_live_batch(columns, record_times, "labels/0")
    assert (len(result.invalid_timestamp_rows), result.partial_aggregate.max_event_time) == (
        0,
        record_times[-1],
    )


def test_one_timestamp_ahead_in_a_fast_stream_is_not_a_stall():
    times = START_TIME + np.arange(20_000)
    arrival_times = ArrivalTimes(times.copy(), START_TIME + DAY)
    times[10] += MINUTE // 3
    assert not classify_event_timestamps(
        WatermarkState(), times, arrival_times, MINUTE // 2, 1000
    ).statuses.any()


@pytest.mark.parametrize(
    ("batch_hours", "interval_hours", "is_stalled"),
    [((3, 20), 24, False), ((5, 1), 24, True), ((1, 11), 6, True)],
)
def test_batch_may_take_as_long_as_the_gap_before_it(batch_hours, interval_hours, is_stalled):
    row_counts = 2 * 3600 * np.array(batch_hours)
    times = np.repeat([START_TIME, START_TIME + interval_hours * HOUR], row_counts)
    record_times = times + np.concatenate([np.arange(count) for count in row_counts]) * SECOND // 2
    arrival_times = ArrivalTimes(record_times, START_TIME + 3 * DAY)
    statuses = classify_event_timestamps(WatermarkState(), times, arrival_times, MINUTE, 1000).statuses
    assert (statuses == STALLED_TIMESTAMP).any() == is_stalled


def test_producers_with_different_constant_timestamps_are_stalled():
    times = START_TIME + np.random.default_rng(0).integers(0, 8, 3000)
    arrival_times = ArrivalTimes(START_TIME + np.arange(3000) * 5 * SECOND, START_TIME + DAY)
    statuses = classify_event_timestamps(WatermarkState(), times, arrival_times, MINUTE, 1000).statuses
    assert (statuses[1200:] == STALLED_TIMESTAMP).all()


@pytest.mark.parametrize("date", ["2041-01-01", "1970-01-02"])
def test_single_wrong_date_is_the_only_invalid_timestamp(date):
    columns = generate_stationary_stream(3)
    columns["ts"][1000] = parse_time(date)
    result = PreAggregator(make_config()).process_batch("events/0", decode_columns(columns))
    assert (result.invalid_timestamp_rows.tolist(), result.delayed_rows.tolist()) == ([1000], [])
    assert result.partial_aggregate.max_event_time == columns["ts"][-1]


def test_single_timestamp_hours_ahead_makes_no_record_late():
    columns = generate_stationary_stream(3)
    columns["ts"][1000] += 9 * HOUR
    result = PreAggregator(make_config()).process_batch("events/0", decode_columns(columns))
    assert len(result.invalid_timestamp_rows) == len(result.delayed_rows) == 0


def test_sustained_jump_is_accepted_as_a_traffic_gap():
    columns = generate_stationary_stream(3)
    columns["ts"][1000:] += 300 * DAY
    result = PreAggregator(make_config()).process_batch("events/0", decode_columns(columns))
    assert result.invalid_timestamp_rows.tolist() == [1000, 1001]
    assert result.partial_aggregate.max_event_time == columns["ts"][-1]


def test_burst_of_timestamps_days_ahead_makes_no_record_late():
    columns = generate_stationary_stream()
    columns["ts"][ONSET_ROW : ONSET_ROW + 10] += 6 * DAY
    result, _ = LocalRunner(make_config()).process_batch("events/0", decode_columns(columns))
    assert len(result.delayed_rows) == 0


@pytest.mark.parametrize("mean_gap", [SECOND // 100, SECOND, 20 * MINUTE])
@pytest.mark.parametrize("has_record_times", [False, True])
def test_minority_of_fast_clocks_does_not_move_the_clock(mean_gap, has_record_times):
    rng = np.random.default_rng(0)
    true_times = START_TIME + np.cumsum(rng.exponential(mean_gap, 5000)).astype(np.int64)
    is_wrong = (rng.random(len(true_times)) < 0.2) & (np.arange(len(true_times)) > 100)
    times = true_times + is_wrong * rng.integers(1, 2000, len(true_times)) * max(mean_gap, SECOND)
    arrival_times = ArrivalTimes(true_times, START_TIME + YEAR) if has_record_times else None
    result = classify_event_timestamps(WatermarkState(), times, arrival_times, MINUTE // 2, 1000)
    assert (result.max_event_times - true_times).max() < MINUTE + 100 * mean_gap


@pytest.mark.parametrize("mean_gap", [SECOND // 100, 6 * SECOND, 20 * MINUTE])
def test_clock_of_a_punctual_partition_has_no_lag(mean_gap):
    times = START_TIME + np.cumsum(np.random.default_rng(0).exponential(mean_gap, 5000)).astype(np.int64)
    arrival_times = ArrivalTimes(times, START_TIME + YEAR)
    result = classify_event_timestamps(WatermarkState(), times, arrival_times, MINUTE // 2, 1000)
    assert np.mean(result.max_event_times == times) > 0.99


@pytest.mark.parametrize("seed", range(3))
def test_classification_is_independent_of_batching_and_serialization(seed):
    rng = np.random.default_rng(seed)
    record_times = START_TIME + np.cumsum(rng.exponential(SECOND, 2000)).astype(np.int64)
    times = record_times + rng.choice([0, MINUTE, -HOUR, DAY, -2 * YEAR], 2000, p=[0.8, *[0.05] * 4])

    def classify_rows(state, rows):
        arrival_times = ArrivalTimes(record_times[rows], START_TIME + YEAR)
        return classify_event_timestamps(state, times[rows], arrival_times, MINUTE // 2, 1000)

    expected = classify_rows(WatermarkState(), slice(None))
    state = WatermarkState()
    for rows in np.split(np.arange(2000), np.sort(rng.integers(0, 2000, 40))):
        result = classify_rows(WatermarkState.from_text(state.to_text()), rows)
        state = result.watermark_state
        assert result.statuses.tolist() == expected.statuses[rows].tolist()
        assert result.watermarks.tolist() == expected.watermarks[rows].tolist()
    assert state == expected.watermark_state
