"""Events that reach the label pipeline after its watermark: delayed uploads and backfills."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from streamdrift.times import DAY, HOUR
from testkit.label_streams import START_TIME, generate_labeled_stream
from tests.labels.arrival_streams import create_partitions, make_config, run_backlog, run_live

pytestmark = pytest.mark.slow

BACKFILL_TIME = START_TIME + 12 * DAY


def generate_backfilled_stream():
    """Return a stream, and a mask of half of the rows of days 6 and 7, whose labels are inverted."""
    stream = generate_labeled_stream(1, days=14, per_day=1200)
    days = (stream.time - START_TIME) // DAY
    is_backfilled = np.isin(days, (6, 7)) & (np.arange(len(days)) % 2 == 0)
    return replace(stream, label=np.where(is_backfilled, 1 - stream.label, stream.label)), is_backfilled


def create_stream_partitions(stream, event_record_times, config, partition_count=1):
    labels = stream.to_label_table()
    return [
        *create_partitions("events", stream.to_event_table(), event_record_times, config, partition_count),
        *create_partitions("labels", labels, np.sort(stream.label_time), config, partition_count),
    ]


def assert_auc_matches(stream, metric_rows, is_included):
    """Compare the last revision of each period with scikit-learn's value on the included rows."""
    latest_rows = {(row["start"], row["end"]): row for row in metric_rows}
    assert sum(row["events"] for row in latest_rows.values()) == is_included.sum()
    for (start, end), row in latest_rows.items():
        seconds = stream.time / 1e6
        mask = is_included & (seconds >= start.timestamp()) & (seconds < end.timestamp())
        assert row["value"] == pytest.approx(
            roc_auc_score(stream.label[mask], stream.prediction[mask]), abs=1e-4
        )


@pytest.mark.parametrize("label_arrival", ["before", "after", "inline"])
def test_backfill_revises_its_periods_and_raises_nothing(label_arrival):
    stream, is_backfilled = generate_backfilled_stream()
    config = make_config(separate=label_arrival != "inline")
    event_record_times = np.where(is_backfilled, BACKFILL_TIME, stream.time)
    if label_arrival == "after":
        stream = replace(stream, label_time=event_record_times + np.where(is_backfilled, DAY, HOUR))
    if label_arrival == "inline":
        events = stream.to_event_table(include_labels=True)
        partitions = create_partitions("events", events, event_record_times, config)
    else:
        partitions = create_stream_partitions(stream, event_record_times, config)
    run = run_live(config, partitions)
    assert (run.counters["joined"], run.counters["unmatched_labels"]) == (len(stream.time), 0)
    assert run.label_messages == []
    assert_auc_matches(stream, run.get_metric_rows("auc"), np.ones(len(stream.time), bool))


def test_backfill_of_an_evicted_period_is_published_as_a_segment():
    stream, is_backfilled = generate_backfilled_stream()
    config = make_config(separate=False, max_waiting=10_000)
    events = stream.to_event_table(include_labels=True)
    partitions = create_partitions(
        "events", events, np.where(is_backfilled, BACKFILL_TIME, stream.time), config
    )
    run = run_live(config, partitions)
    assert_auc_matches(stream, run.get_metric_rows("auc"), ~is_backfilled)
    assert_auc_matches(stream, run.get_metric_rows("auc", "arrival=late"), is_backfilled)


@pytest.mark.extended
@pytest.mark.parametrize("change", [None, "segment"])
def test_daily_upload_of_a_region_is_monitored_in_any_interleaving(change):
    stream = generate_labeled_stream(1, change, days=13, change_day=8, per_day=1500)
    config = make_config()
    is_late = (stream.features["region"] == "north") & (stream.time >= START_TIME + 6 * DAY)
    upload_times = np.minimum((stream.time // DAY + 1) * DAY, stream.time[-1])
    partitions = create_stream_partitions(stream, np.where(is_late, upload_times, stream.time), config, 2)
    first_run, second_run = (run_backlog(config, partitions, seed) for seed in range(2))
    assert first_run.counters["joined"] == len(stream.time)
    assert [each["kind"] for each in first_run.opened_label_incidents] == (["concept"] if change else [])
    assert first_run.label_messages == second_run.label_messages
    assert first_run.get_metric_rows("auc") == second_run.get_metric_rows("auc")
