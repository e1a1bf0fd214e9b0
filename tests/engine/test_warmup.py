"""Which records a warm-up uses, and what happens when no spec can be fitted to them."""

import numpy as np
import pytest

from streamdrift.engine.local_runner import LocalRunner
from streamdrift.errors import InputError
from streamdrift.eventtime.timestamp_outliers import find_valid_time_range
from streamdrift.times import DAY
from tests.scenarios import (
    EVENTS_PER_DAY,
    START_TIME,
    WARMUP_DAYS,
    decode_columns,
    generate_stationary_stream,
    list_transitions_and_kinds,
    make_config,
    make_period_setting,
    measure_state_bytes,
    process_events,
    run_monitor,
)


def test_warmup_does_not_buffer_an_excluded_period():
    config = make_config(reference={"warmup": "3d", "exclude": [make_period_setting(0, 5)]})
    events = decode_columns(generate_stationary_stream(10))
    runner = LocalRunner(config)
    state_sizes = []
    for start in range(0, len(events), 500):
        runner.process_batch("events/0", events.slice(start, start + 500))
        if start < 4 * EVENTS_PER_DAY:
            state_sizes.append(measure_state_bytes(runner))
    assert max(state_sizes) < 5000
    single_batch_runner = LocalRunner(config)
    single_batch_runner.process_batch("events/0", events)
    status = runner.aggregator.get_status()
    assert status.reference_id == single_batch_runner.aggregator.get_status().reference_id is not None
    assert status.counters["excluded"] == (events.time < START_TIME + 5 * DAY).sum()


@pytest.mark.parametrize("batch_size", [500, 10**6])
def test_warmup_without_monitorable_features_opens_an_incident_and_restarts(batch_size):
    columns = generate_stationary_stream(9)
    runner = LocalRunner(make_config(reference={"warmup": "2d"}))
    is_missing = columns["ts"] < START_TIME + 4.1 * DAY
    events = decode_columns({"ts": columns["ts"], "debt": np.where(is_missing, np.nan, columns["debt"])})
    messages = []
    for start in range(0, len(events), batch_size):
        messages += process_events(runner, events.slice(start, start + batch_size))
    assert list_transitions_and_kinds(messages) == [("opened", "data_quality"), ("resolved", "data_quality")]
    assert "no feature that can be watched" in messages[0].data["summary"]
    status = runner.aggregator.get_status()
    assert (status.phase, status.monitored_features) == ("watching", ("debt",))
    assert status.counters["unlearnt"] == pytest.approx((events.time < START_TIME + 4 * DAY).sum(), abs=10)


def test_input_that_ends_without_monitorable_features_raises_an_error():
    runner = LocalRunner(make_config())
    columns = {"ts": generate_stationary_stream(1)["ts"], "debt": np.full(EVENTS_PER_DAY, np.nan)}
    runner.process_batch("events/0", decode_columns(columns))
    with pytest.raises(InputError, match="no feature that can be watched"):
        runner.finish()


@pytest.mark.parametrize(
    ("row_count", "offset_days", "outlier_count"), [(20, 5, 20), (1, 400, 1), (20, 2, 0)]
)
def test_warmup_and_replay_agree_on_leading_outliers(row_count, offset_days, outlier_count):
    columns = generate_stationary_stream(4)
    runner = LocalRunner(make_config(reference={"warmup": "2d"}))
    columns["ts"][:row_count] -= offset_days * DAY
    runner.process_batch("events/0", decode_columns(columns))
    assert runner.aggregator.get_status().counters["stray"] == outlier_count
    assert find_valid_time_range(columns["ts"])[0] == columns["ts"][outlier_count]
    assert runner.aggregator.get_status().reference_event_count > 1.9 * EVENTS_PER_DAY


def test_early_outlier_does_not_shorten_the_warmup():
    columns = generate_stationary_stream()
    columns["ts"][0] -= 9 * DAY
    alerts, status = run_monitor(columns)
    assert alerts == []
    assert status.reference_event_count > 0.95 * WARMUP_DAYS * EVENTS_PER_DAY
