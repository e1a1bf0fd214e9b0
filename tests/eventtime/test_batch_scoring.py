"""Batches with one timestamp, and references whose rate is not the stream's."""

from functools import reduce

import numpy as np
import pyarrow as pa
import pytest

from streamdrift import Monitor, replay_events
from streamdrift.times import DAY, HOUR, MINUTE
from testkit.arrival_streams import (
    START_TIME,
    ArrivalStream,
    fit_default_reference,
    fit_stream_reference,
    generate_batch,
    generate_stream,
    run_live,
    run_sorted,
)

pytestmark = pytest.mark.slow


def generate_daily_batches(first_day, day_count):
    """Return batches of 5,000 to 15,000 rows, which start within half an hour of the same time of day."""
    rng = np.random.default_rng(first_day + 100)
    return [
        generate_batch(
            START_TIME + day * DAY + rng.integers(30 * MINUTE), rng.integers(5000, 15_000), day + 100
        )
        for day in range(first_day, first_day + day_count)
    ]


def concat_streams(streams):
    return reduce(ArrivalStream.append_stream, streams)


@pytest.mark.parametrize(("reference_days", "partition_count"), [(0, 1), (1, 12), (8, 1)])
def test_daily_batch_is_tested_when_it_ends(reference_days, partition_count):
    reference = fit_default_reference()
    if reference_days:
        reference = fit_stream_reference(
            concat_streams(generate_daily_batches(-reference_days, reference_days))
        )
    batches = generate_daily_batches(0, 12)
    batches[10].x[:] += 0.5
    stream = concat_streams(batches)
    result = run_live(stream, reference, partition_count, poll_interval=2 * HOUR)
    [(publish_time, message)] = result.openings
    assert message.data["features"] == ["x"]
    assert 0 < publish_time - batches[10].times[0] < 5 * HOUR
    assert [each.to_json() for each in result.messages] == [
        each.to_json() for each in run_sorted(stream, reference)
    ]
    assert (result.counters["stray"], result.counters["late"]) == (0, 0)


def test_flush_ends_a_batch():
    reference, batch = generate_daily_batches(0, 2)
    batch.x[:] += 0.5
    monitor = Monitor(reference.to_table())
    assert monitor.update(batch.to_table()) == []
    assert [message["data"]["features"] for message in monitor.flush()] == [["x"]]


def test_all_labels_of_large_batches_join():
    def build_table(batch):
        return batch.to_table().append_column("prediction", pa.array(1 / (1 + np.exp(10 - batch.x))))

    reference = build_table(generate_batch(START_TIME - DAY, 100_000, 1))
    events = build_table(
        concat_streams([generate_batch(START_TIME + day * DAY, 100_000, day) for day in (0, 1)])
    )
    labels = events.select(["id", "ts"]).append_column("label", pa.array(np.arange(len(events)) % 2))
    assert replay_events(events, labels=labels, reference=reference).summary["joined"] == len(events)


def test_reference_that_is_a_one_percent_sample_opens_no_incident():
    history = generate_stream(8 * HOUR, 1, START_TIME - DAY)
    reference = fit_stream_reference(
        history.select_rows(np.random.default_rng(0).random(len(history)) < 0.01)
    )
    stream = generate_stream(10 * HOUR)
    assert run_sorted(stream, reference) == []
    result = run_live(stream, reference, poll_interval=HOUR)
    assert (result.messages, result.counters["stray"]) == ([], 0)


def test_stuck_clock_on_a_steady_stream_is_reported():
    stream = generate_stream(2 * HOUR)
    stream.times[7000:] = stream.times[7000]
    [(publish_time, message)] = run_live(stream, fit_default_reference()).openings
    assert "event time is stuck" in message.data["summary"]
    assert publish_time - stream.times[7000] < 20 * MINUTE
