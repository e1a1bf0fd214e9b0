"""Labels that carry their event's timestamp, and arrive nightly or weeks later."""

from dataclasses import replace

import numpy as np
import pytest

from streamdrift import Monitor, replay_events
from streamdrift.events.batch import DecodedBatch
from streamdrift.eventtime.label_times import WriteLags
from streamdrift.eventtime.recorded_arrivals import ArrivalRecorder
from streamdrift.eventtime.watermarks import ArrivalTimes
from streamdrift.incidents.messages import INCIDENT_OPENED
from streamdrift.replay.inputs import read_topic_inputs
from streamdrift.replay.session import run_replay
from streamdrift.times import DAY, HOUR, MIN_TIMESTAMP, MINUTE, SECOND, parse_time
from testkit.label_streams import START_TIME, generate_labeled_stream
from tests.labels.arrival_streams import (
    WALL_CLOCK_TIME,
    compute_nightly_times,
    create_partitions,
    make_config,
    make_label_table,
    run_backlog,
    run_live,
)

EVENT_TIMES = START_TIME + np.arange(0, 2 * DAY, 10 * MINUTE)


def compute_known_times(event_record_times, label_record_times):
    write_lags = WriteLags.from_events(EVENT_TIMES, event_record_times)
    return write_lags.compute_known_times(EVENT_TIMES, label_record_times, MIN_TIMESTAMP)[0]


def create_stream_partitions(stream, label_record_times, config, partition_count=1):
    return [
        *create_partitions("events", stream.to_event_table(), stream.time, config, partition_count),
        *create_partitions("labels", make_label_table(stream), label_record_times, config, partition_count),
    ]


def replay_partitions(events, labels, config):
    """Return the result of a topic's replay of one partition of events and one of labels."""
    arrival_times = ArrivalTimes(events.record_times, WALL_CLOCK_TIME)
    decoded_events = DecodedBatch(events.records, np.arange(len(events.records)), [])
    decoded_events = ArrivalRecorder(30 * SECOND).record_watermarks(decoded_events, arrival_times, [])
    write_lags = WriteLags.from_events(events.records.time, events.record_times)
    known_times, _ = write_lags.compute_known_times(labels.records.time, labels.record_times, MIN_TIMESTAMP)
    decoded_labels = DecodedBatch(replace(labels.records, time=known_times), np.arange(len(known_times)), [])
    inputs = read_topic_inputs([(events.source, decoded_events), (labels.source, decoded_labels)])
    return run_replay(inputs, config, None)


def generate_stream(change=None, days=12):
    return generate_labeled_stream(1, change, days=days, change_day=8, per_day=1200)


@pytest.mark.parametrize("record_times", [compute_nightly_times(EVENT_TIMES), EVENT_TIMES + 30 * DAY])
def test_live_label_is_known_at_its_record_time(record_times):
    assert compute_known_times(EVENT_TIMES, record_times).tolist() == record_times.tolist()


def test_punctual_label_keeps_its_timestamp():
    assert compute_known_times(EVENT_TIMES, EVENT_TIMES + 5 * SECOND).tolist() == EVENT_TIMES.tolist()


@pytest.mark.parametrize("label_offset", [-HOUR, 0, HOUR])
def test_produced_history_keeps_its_timestamps(label_offset):
    record_times = START_TIME + 400 * DAY + np.arange(len(EVENT_TIMES)) * SECOND
    assert compute_known_times(record_times, record_times + label_offset).tolist() == EVENT_TIMES.tolist()


@pytest.mark.slow
def test_nightly_labels_raise_nothing_from_the_first_night():
    # The first load covers only four hours of events.
    stream = generate_labeled_stream(1, days=4, per_day=4000)
    config = make_config("2h")
    is_sent = stream.time >= START_TIME + 20 * HOUR
    label_times = np.where(is_sent, compute_nightly_times(stream.time), -1)
    partitions = [
        *create_partitions("events", stream.to_event_table(), np.where(is_sent, stream.time, -1), config),
        *create_partitions("labels", make_label_table(stream), label_times, config),
    ]
    run = run_live(config, partitions, 4 * HOUR)
    assert run.opened_label_incidents == []
    assert run.counters["joined"] == is_sent.sum()


@pytest.mark.slow
def test_stop_of_nightly_labels_is_reported():
    stream = generate_stream()
    config = make_config()
    last_load_time = START_TIME + 6 * DAY + 2 * HOUR
    label_times = compute_nightly_times(stream.time)
    label_times[label_times > last_load_time] = -1
    (incident,) = run_live(
        config, create_stream_partitions(stream, label_times, config)
    ).opened_label_incidents
    assert incident["summary"].startswith("labels stopped")
    assert parse_time(incident["onset"]) == last_load_time


@pytest.mark.extended
def test_nightly_labels_give_the_same_messages_in_any_interleaving():
    stream = generate_stream("concept")
    config = make_config()
    # Each load takes half a minute, and is in random order.
    write_delays = np.random.default_rng(0).integers(1, 30 * SECOND, len(stream.time))
    partitions = create_stream_partitions(
        stream, compute_nightly_times(stream.time) + write_delays, config, 2
    )
    live_run = run_live(config, partitions)
    assert [incident["kind"] for incident in live_run.opened_label_incidents] == ["concept"]
    for seed in range(2):
        run = run_backlog(config, partitions, seed)
        assert run.label_messages == live_run.label_messages
        assert run.get_metric_rows("auc") == live_run.get_metric_rows("auc")


@pytest.mark.slow
def test_labels_30_days_late_hold_neither_the_warmup_nor_the_join():
    stream = generate_labeled_stream(1, days=40, per_day=400)
    config = make_config("2d")
    start_time = START_TIME + 30 * DAY
    label_times = np.where(stream.time < START_TIME + 10 * DAY, stream.time + 30 * DAY, -1)
    event_times = np.where(stream.time >= start_time, stream.time, -1)
    partitions = [
        *create_partitions("events", stream.to_event_table(), event_times, config),
        *create_partitions("labels", make_label_table(stream), label_times, config),
    ]
    run = run_backlog(config, partitions, 0, should_finish=False)
    state = run.runner.aggregator.state
    assert run.runner.aggregator.get_status().phase == "watching"
    assert state.warmup_buffer.event_batches == []
    assert state.label_pipeline.watermark > START_TIME + 39 * DAY


@pytest.mark.extended
def test_produced_history_gives_the_messages_of_a_replay():
    stream = generate_stream("concept")
    config = make_config()
    events = stream.to_event_table()
    labels = stream.to_label_table()
    record_times = START_TIME + 900 * DAY + np.arange(len(events)) * 100
    partitions = [
        *create_partitions("events", events, record_times, config),
        *create_partitions("labels", labels, record_times + MINUTE, config),
    ]
    expected_messages = replay_events(events, labels=labels, config=config).messages
    assert run_backlog(config, partitions, 0).label_messages == expected_messages != []


@pytest.mark.slow
@pytest.mark.parametrize(("has_live_labels", "expected_count"), [(True, 0), (False, 1)])
def test_history_followed_by_nightly_labels_reports_only_a_real_stop(has_live_labels, expected_count):
    stream = generate_labeled_stream(1, days=5, per_day=4500)
    config = make_config("1d")
    write_time = START_TIME + 2 * DAY + 6 * HOUR
    nightly_times = compute_nightly_times(stream.time)
    label_times = np.where(nightly_times < write_time, write_time, nightly_times if has_live_labels else -1)
    partitions = [
        *create_partitions("events", stream.to_event_table(), np.maximum(stream.time, write_time), config),
        *create_partitions("labels", make_label_table(stream), label_times, config),
    ]
    run = run_live(config, partitions, 6 * HOUR)
    summaries = [incident["summary"] for incident in run.opened_label_incidents]
    assert [summary.partition(":")[0] for summary in summaries] == ["labels stopped"] * expected_count
    assert replay_partitions(*partitions, config).messages == run.label_messages


@pytest.mark.slow
@pytest.mark.parametrize(("label_delay", "last_label_day"), [(0, 12), (0, 5), (3 * DAY, 12)])
def test_monitor_reports_only_a_real_stop_of_nightly_labels(label_delay, last_label_day):
    stream = generate_stream()
    events = stream.to_event_table()
    labels = make_label_table(stream)
    label_times = compute_nightly_times(stream.time + label_delay)
    label_times[label_times > START_TIME + last_label_day * DAY] = -1
    monitor = Monitor(config=make_config("2d"))
    messages = []
    for time in range(START_TIME, START_TIME + 12 * DAY, 6 * HOUR):
        messages += monitor.update(events.filter((stream.time >= time) & (stream.time < time + 6 * HOUR)))
        if (is_due := (label_times >= time) & (label_times < time + 6 * HOUR)).any():
            messages += monitor.update_labels(labels.filter(is_due))
    summaries = [message["data"]["summary"] for message in messages if message["type"] == INCIDENT_OPENED]
    assert [summary.partition(":")[0] for summary in summaries] == ["labels stopped"] * (last_label_day == 5)
    assert monitor.status()["joined"] == (label_times >= 0).sum()
