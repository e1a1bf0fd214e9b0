"""Skewed, delayed and back-filled events on a live stream, against the replay of the sorted file."""

from collections import Counter

import numpy as np
import pytest

from streamdrift import Monitor
from streamdrift.config import parse_config
from streamdrift.times import HOUR, MINUTE, WEEK
from testkit.arrival_streams import (
    START_TIME,
    WEST,
    fit_default_reference,
    fit_stream_reference,
    generate_stream,
    run_live,
    run_sorted,
    upload_periodically,
)

pytestmark = pytest.mark.slow

ONSET_TIME = START_TIME + 160 * MINUTE
POLL_INTERVAL = 10 * MINUTE


def run_default_monitor(stream, partitions=1, poll_interval=POLL_INTERVAL, **options):
    return run_live(stream, fit_default_reference(), partitions, poll_interval=poll_interval, **options)


def sample_tenth(stream):
    return np.random.default_rng(1).random(len(stream)) < 0.1


def list_openings(messages):
    return [(each.data["features"], each.time) for each in messages if each.type.endswith("opened")]


def assert_opens_as_sorted_file(result, stream):
    expected = list_openings(run_sorted(stream, fit_default_reference()))
    assert ["x" in features for features, _ in expected] == [True]
    assert list_openings(result.messages) == expected


def assert_counted_under_own_time(result, times):
    period_duration = fit_default_reference().spec.period_duration
    assert result.count_metric_events() == Counter((times // period_duration * period_duration).tolist())


def generate_backfill(shift=0.0):
    """Return three hours of the previous week, which arrive within one minute."""
    backfill = generate_stream(3 * HOUR, 5, START_TIME - WEEK)
    backfill.arrival_times[:] = START_TIME + HOUR + np.linspace(0, MINUTE, len(backfill)).astype(int)
    backfill.x[:] += shift
    return backfill


@pytest.mark.parametrize("first_row", [0, 3000])
def test_three_records_two_hours_ahead_affect_only_themselves(first_row):
    stream = generate_stream(HOUR)
    stream.x[stream.times > START_TIME + 40 * MINUTE] += 1
    correct_stream = stream.select_rows(np.delete(np.arange(len(stream)), range(first_row, first_row + 3)))
    stream.times[first_row : first_row + 3] += 2 * HOUR
    result = run_default_monitor(stream)
    assert_opens_as_sorted_file(result, correct_stream)
    # Before a partition has a clock, its records are placed in their own panes.
    assert (result.counters["stray"], result.counters["late"]) == (3 if first_row else 0, 0)


@pytest.mark.parametrize("partition_count", [1, 12])
def test_tenth_dated_two_minutes_ahead_is_used(partition_count):
    stream = generate_stream(2 * HOUR)
    stream.times[sample_tenth(stream)] += 2 * MINUTE
    result = run_default_monitor(stream, partition_count)
    assert (result.messages, result.counters["stray"], result.counters["late"]) == ([], 0, 0)
    assert_counted_under_own_time(result, stream.times)


@pytest.mark.extended
@pytest.mark.parametrize("partition_count", [1, 12])
def test_shift_in_a_delayed_tenth_is_found_as_in_the_sorted_file(partition_count):
    stream = generate_stream(4 * HOUR)
    is_delayed = sample_tenth(stream)
    stream.arrival_times[is_delayed] += np.random.default_rng(2).integers(
        MINUTE, 30 * MINUTE, is_delayed.sum()
    )
    stream.x[is_delayed & (stream.times > ONSET_TIME)] += 3
    result = run_default_monitor(
        stream.select_rows(stream.arrival_times < START_TIME + 4 * HOUR), partition_count
    )
    assert_opens_as_sorted_file(result, stream)
    [(publish_time, message)] = result.openings
    assert publish_time - message.time < 35 * MINUTE + POLL_INTERVAL
    assert_counted_under_own_time(result, stream.times[stream.arrival_times < START_TIME + 4 * HOUR])


@pytest.mark.extended
@pytest.mark.parametrize("layout", ["one partition", "all partitions", "own partitions"])
def test_shift_in_an_hourly_region_is_found_as_in_the_sorted_file(layout):
    stream = generate_stream(5 * HOUR)
    is_west = stream.regions == WEST
    upload_periodically(stream, is_west, HOUR)
    stream.x[is_west & (stream.times > ONSET_TIME)] += 2
    own_partitions = 3 * stream.regions + np.arange(len(stream)) % 3
    partitions = {"one partition": 1, "all partitions": 12, "own partitions": own_partitions}[layout]
    result = run_default_monitor(stream, partitions, 5 * MINUTE)
    assert_opens_as_sorted_file(result, stream)
    [(publish_time, message)] = result.openings
    assert publish_time - message.time < 75 * MINUTE
    assert (result.counters["late"], result.counters["stray"]) == (0, 0)


@pytest.mark.parametrize(("change", "kind"), [(2.0, "covariate"), (np.nan, "data_quality")])
def test_gross_change_does_not_wait_for_an_hourly_region(change, kind):
    stream = generate_stream(6 * HOUR)
    upload_periodically(stream, stream.regions == WEST, HOUR)
    stream.x[(stream.times > ONSET_TIME) & (stream.times < ONSET_TIME + 20 * MINUTE)] += change
    config = parse_config({"labels": {"separate": False}, "kafka": {"idle_after": "1d"}})
    result = run_default_monitor(stream, 1, 4 * MINUTE, config=config, restart_interval=7)
    [(publish_time, message)] = result.openings
    assert (message.data["kind"], message.data["features"]) == (kind, ["x"])
    assert publish_time - ONSET_TIME < 6 * MINUTE
    assert result.messages[-1].type.endswith("resolved")
    times = [each.time for each in result.messages]
    assert times == sorted(set(times))
    single_batch_messages = run_default_monitor(stream, 1, 10 * HOUR, config=config).messages
    assert [each.to_json() for each in result.messages] == [each.to_json() for each in single_batch_messages]


def test_hourly_region_with_other_values_opens_no_incident():
    streams = generate_stream(4 * HOUR, 7, START_TIME - WEEK), generate_stream(260 * MINUTE)
    for stream in streams:
        stream.x[stream.regions == WEST] += 4
        stream.y[stream.regions == WEST] = np.nan
    upload_periodically(streams[1], streams[1].regions == WEST, HOUR, 20 * MINUTE)
    assert run_live(streams[1], fit_stream_reference(streams[0]), poll_interval=POLL_INTERVAL).messages == []


def test_hourly_region_opens_no_incident_through_the_python_api():
    stream = generate_stream(4 * HOUR)
    upload_periodically(stream, stream.regions == WEST, HOUR)
    monitor = Monitor(generate_stream(4 * HOUR, 7, START_TIME - WEEK).to_table())
    table = stream.to_table().take(np.argsort(stream.arrival_times, kind="stable"))
    assert [message for batch in table.to_batches(3000) for message in monitor.update(batch)] == []
    assert monitor.status()["late"] == 0


def test_hourly_region_is_part_of_a_warmup():
    stream = generate_stream(6 * HOUR)
    upload_periodically(stream, stream.regions == WEST, HOUR)
    config = parse_config({"labels": {"separate": False}, "reference": {"warmup": "3h"}})
    result = run_live(stream, None, poll_interval=POLL_INTERVAL, config=config)
    assert (result.messages, result.counters["late"]) == ([], 0)


def test_backfill_is_counted_under_its_own_time_and_delays_no_alert():
    live_stream = generate_stream(2 * HOUR)
    live_stream.x[live_stream.times > START_TIME + 70 * MINUTE] += 1
    stream = live_stream.append_stream(generate_backfill())
    result = run_default_monitor(stream, poll_interval=2 * MINUTE)
    assert_opens_as_sorted_file(result, live_stream)
    [(publish_time, message)] = result.openings
    assert publish_time - message.time < 4 * MINUTE
    assert result.counters["late"] == len(stream) - len(live_stream)
    assert_counted_under_own_time(result, stream.times)


def test_shift_in_a_backfill_alone_opens_an_incident_that_resolves():
    result = run_default_monitor(generate_stream(4 * HOUR).append_stream(generate_backfill(shift=1)))
    [(_, message)] = result.openings
    assert message.data["features"] == ["x"]
    assert "arrived late" in message.data["summary"]
    assert result.messages[-1].type.endswith("resolved")


def test_backfill_at_a_settled_level_opens_no_incident():
    stream = generate_stream(4 * HOUR)
    stream.x[stream.times > START_TIME + 10 * MINUTE] += 1
    backfill = generate_backfill(shift=1)
    backfill.arrival_times[:] += 150 * MINUTE
    config = parse_config({"labels": {"separate": False}, "alerts": {"settle_after": "1h"}})
    result = run_default_monitor(stream.append_stream(backfill), config=config)
    assert result.counters["late"] == len(backfill)
    assert len(result.openings) == 1
    assert result.messages[-1].data["settled"]
    assert result.messages[-1].time < backfill.arrival_times[0]


def test_backfill_of_one_region_opens_no_incident():
    backfill = generate_backfill()
    stream = generate_stream(2 * HOUR).append_stream(backfill.select_rows(backfill.regions == WEST))
    assert run_default_monitor(stream).messages == []


def test_one_upload_of_recent_events_does_not_hold_later_panes():
    stream = generate_stream(4 * HOUR)
    stream.arrival_times[sample_tenth(stream) & (stream.times < START_TIME + 3 * HOUR)] = (
        START_TIME + 3 * HOUR
    )
    stream.x[stream.times > START_TIME + 190 * MINUTE] += 1
    [(publish_time, message)] = run_default_monitor(stream).openings
    assert publish_time - message.time < POLL_INTERVAL + 2 * MINUTE


def test_punctual_stream_is_not_held_at_its_start():
    stream = generate_stream(HOUR // 4)
    stream.x[:] += 1
    [(publish_time, _)] = run_default_monitor(stream, poll_interval=MINUTE // 2).openings
    assert publish_time - START_TIME < 5 * MINUTE


def test_output_with_late_events_is_independent_of_batching_and_restarts():
    stream = generate_stream(2 * HOUR)
    is_delayed = sample_tenth(stream)
    stream.arrival_times[is_delayed] += (
        np.random.default_rng(2).exponential(5 * MINUTE, is_delayed.sum()).astype(int)
    )
    stream.y[stream.times > START_TIME + 80 * MINUTE] *= 2
    stream = stream.append_stream(generate_backfill(shift=1))
    config = parse_config({"labels": {"separate": False}, "kafka": {"idle_after": "1d"}})
    expected = run_default_monitor(stream, 3, 10 * HOUR, config=config)
    actual = run_default_monitor(stream, 3, 7 * MINUTE, config=config, restart_interval=2)
    assert len(expected.openings) == 2
    assert [each.to_json() for each in actual.messages] == [each.to_json() for each in expected.messages]
    sort_keys = [(name, "ascending") for name in expected.metrics.column_names]
    assert actual.metrics.sort_by(sort_keys).equals(expected.metrics.sort_by(sort_keys))
    assert actual.counters == expected.counters
