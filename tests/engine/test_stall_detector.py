"""Incidents for a stream whose event time stops: stalled timestamps, rejected records and outages."""

import numpy as np
import pytest

from streamdrift.engine.fitting import fit_reference
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.eventtime.watermarks import ArrivalTimes
from streamdrift.times import DAY, HOUR, MINUTE, SECOND
from testkit.engine_driver import run_engine
from tests.scenarios import (
    EVENTS_PER_DAY,
    ONSET_ROW,
    START_TIME,
    decode_columns,
    generate_stationary_stream,
    list_transitions_and_kinds,
    make_config,
    measure_state_bytes,
    process_events,
    report_idle_source,
)


@pytest.mark.slow
def test_stalled_event_time_opens_one_incident_in_bounded_memory():
    columns = generate_stationary_stream(24)
    runner = LocalRunner(make_config())
    recovery_row = ONSET_ROW + 9 * EVENTS_PER_DAY
    record_times = columns["ts"].copy()
    columns["ts"][ONSET_ROW:recovery_row] = columns["ts"][ONSET_ROW]
    events = decode_columns(columns)
    messages = []
    state_sizes = []
    for start in range(0, len(events), 500):
        arrival_times = ArrivalTimes(record_times[start : start + 500], int(record_times[-1]))
        batch = events.slice(start, start + 500)
        messages += runner.process_batch("events/0", batch, arrival_times=arrival_times)[1].messages
        if ONSET_ROW + 2 * EVENTS_PER_DAY < start < recovery_row - 500:
            state_sizes.append(measure_state_bytes(runner))
    assert list_transitions_and_kinds(messages) == [("opened", "data_quality"), ("resolved", "data_quality")]
    assert "event time is stuck" in messages[0].data["summary"]
    assert max(state_sizes) - min(state_sizes) < 1000
    assert runner.aggregator.get_status().counters["stray"] > 8 * EVENTS_PER_DAY


def test_replay_that_ends_with_stalled_event_time_opens_an_incident():
    columns = generate_stationary_stream()
    runner = LocalRunner(make_config())
    columns["ts"][ONSET_ROW:] = columns["ts"][ONSET_ROW]
    _, output = runner.process_batch("events/0", decode_columns(columns), is_sorted=True)
    messages = output.messages + runner.finish().messages
    assert list_transitions_and_kinds(messages) == [("opened", "data_quality")]


def test_date_only_timestamps_are_not_stalled():
    columns = generate_stationary_stream(14)
    runner = LocalRunner(make_config())
    columns["ts"] -= columns["ts"] % DAY
    events = decode_columns(columns)
    for start in range(0, len(events), 500):
        assert process_events(runner, events.slice(start, start + 500)) == []
    assert (runner.finish().messages, runner.aggregator.get_status().counters["stray"]) == ([], 0)


def run_with_outage(events_before, events_after, rejected_count=0):
    """Return the messages of a run that is idle for 11 hours, with ``rejected_count`` records each hour."""
    runner = LocalRunner(make_config())
    messages = process_events(runner, events_before)
    for hours in range(1, 12):
        messages += runner.process_batch(
            "events/0", events_before.slice(0, 0), np.zeros(rejected_count, int)
        )[1].messages
        report_idle_source(runner, "events/0", hours * HOUR)
        messages += runner.aggregator.advance_watermark().messages
    return messages + run_engine(runner, events_after)


@pytest.mark.slow
@pytest.mark.parametrize(("rejected_count", "kind"), [(0, "volume"), (100, "data_quality")])
def test_outage_opens_one_incident(rejected_count, kind):
    events = decode_columns(generate_stationary_stream(16))
    events_after = events.slice(ONSET_ROW + EVENTS_PER_DAY // 2, len(events))
    messages = run_with_outage(events.slice(0, ONSET_ROW), events_after, rejected_count)
    assert list_transitions_and_kinds(messages) == [("opened", kind), ("resolved", kind)]


def test_low_traffic_after_an_outage_opens_a_new_incident():
    events = decode_columns(generate_stationary_stream(16))
    events_after = events.take(np.arange(ONSET_ROW + EVENTS_PER_DAY // 2, len(events), 3))
    messages = run_with_outage(events.slice(0, ONSET_ROW), events_after)
    assert list_transitions_and_kinds(messages) == [
        ("opened", "volume"),
        ("resolved", "volume"),
        ("opened", "volume"),
        ("resolved", "volume"),
    ]
    assert messages[-1].data["settled"]
    assert "dropped" in messages[-1].data["summary"]


def test_traffic_that_drops_and_then_stops_is_one_incident():
    events = decode_columns(generate_stationary_stream(18))
    events_before = events.take(np.r_[:ONSET_ROW, ONSET_ROW : ONSET_ROW + EVENTS_PER_DAY : 3])
    messages = run_with_outage(events_before, events.slice(ONSET_ROW + 3 * EVENTS_PER_DAY // 2, len(events)))
    assert list_transitions_and_kinds(messages) == [
        ("opened", "volume"),
        ("updated", "volume"),
        ("resolved", "volume"),
    ]
    assert messages[1].data["severity"] == "critical"
    assert "stopped" in messages[1].data["summary"]


def test_idle_stream_has_an_open_incident_until_traffic_resumes():
    events = decode_columns(generate_stationary_stream(10))
    runner = LocalRunner(make_config())
    runner.process_batch("events/0", events.slice(0, 9 * EVENTS_PER_DAY))

    def advance_while_idle(idle_duration):
        report_idle_source(runner, "events/0", idle_duration)
        return runner.aggregator.advance_watermark().messages

    assert advance_while_idle(5 * MINUTE) == []
    (opened,) = advance_while_idle(2 * HOUR)
    assert (opened.data["kind"], opened.data["severity"]) == ("volume", "critical")
    assert advance_while_idle(3 * HOUR) == []
    (resolved,) = runner.process_batch("events/0", events.slice(9 * EVENTS_PER_DAY, len(events)))[1].messages
    assert (resolved.subject, resolved.type) == (opened.subject, "streamdrift.incident.resolved")


def test_stream_of_only_rejected_records_opens_an_incident_during_the_warmup():
    events = decode_columns(generate_stationary_stream(1))
    runner = LocalRunner(make_config())
    runner.process_batch("events/0", events)
    runner.process_batch("events/0", events.slice(0, 0), np.zeros(500, int))
    report_idle_source(runner, "events/0", MINUTE)
    (message,) = runner.aggregator.advance_watermark().messages
    assert message.data["summary"].startswith("all of 500 records were rejected")


@pytest.mark.slow
def test_outage_reported_live_is_not_reported_again_when_it_ends():
    rng = np.random.default_rng(0)
    reference_days = 24  # long enough for a volume bucket to span several panes
    times = START_TIME + np.sort(rng.integers(0, (reference_days + 1) * DAY, (reference_days + 1) * 36_000))
    events = decode_columns({"ts": times, "x": rng.normal(size=len(times))})

    def select_events(start, end):
        return events.slice(*np.searchsorted(times, (start, end)))

    reference_end_time = START_TIME + reference_days * DAY
    config = make_config(time={"lateness": "0s"})
    runner = LocalRunner(
        config, reference=fit_reference(lambda: [select_events(START_TIME, reference_end_time)], config)
    )
    runner.process_batch("events/0", select_events(reference_end_time, reference_end_time + HOUR))
    report_idle_source(runner, "events/0", HOUR)
    (opened,) = runner.aggregator.advance_watermark().messages
    resume_time = reference_end_time + 4 * HOUR + 350 * SECOND
    messages = []
    for start in range(resume_time, resume_time + HOUR, 20 * SECOND):
        messages += process_events(runner, select_events(start, start + 20 * SECOND))
    assert [(m.subject, m.type) for m in messages] == [(opened.subject, "streamdrift.incident.resolved")]
