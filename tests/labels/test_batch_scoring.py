"""A daily job that stamps all of its predictions with one time."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from streamdrift import Monitor, replay_events
from streamdrift.incidents.messages import INCIDENT_OPENED
from streamdrift.times import DAY, HOUR
from testkit.label_streams import START_TIME, generate_labeled_stream

pytestmark = pytest.mark.slow

BATCH_ROWS = 100_000


def replay_daily_batches(change, batch_count):
    """Use the first batch as the reference. The change starts with the last batch."""
    stream = generate_labeled_stream(
        1, change, days=batch_count, change_day=batch_count - 1, per_day=BATCH_ROWS
    )
    stream = replace(stream, time=stream.time // DAY * DAY).with_label_delays(5 * HOUR)
    reference_rows = int(np.sum(stream.time == START_TIME))
    result = replay_events(
        stream.to_event_table()[reference_rows:],
        labels=stream.to_label_table()[reference_rows:],
        reference=stream.to_event_table(include_labels=True)[:reference_rows],
    )
    return stream, result


def test_unchanged_batches_join_all_labels_and_raise_nothing():
    stream, result = replay_daily_batches(None, 4)
    assert result.summary["joined"] == np.sum(stream.time > START_TIME)
    assert result.incidents == []
    auc_rows = [row for row in result.metrics.to_pylist() if row["metric"] == "auc"]
    batch_masks = [stream.time == START_TIME + day * DAY for day in (1, 2, 3)]
    expected_values = [roc_auc_score(stream.label[mask], stream.prediction[mask]) for mask in batch_masks]
    assert [row["value"] for row in auc_rows] == pytest.approx(expected_values, abs=1e-4)


def test_concept_change_is_found_in_its_first_batch():
    _, result = replay_daily_batches("concept", 3)
    assert [(incident["kind"], incident["onset"][:10]) for incident in result.incidents] == [
        ("concept", "2025-01-08")
    ]
    assert len(result.retrain) == 1


def test_monitor_evaluates_a_batch_when_its_labels_arrive():
    stream = generate_labeled_stream(1, "concept", days=3, change_day=2, per_day=20_000)
    stream = replace(stream, time=stream.time // DAY * DAY).with_label_delays(5 * HOUR)
    events = stream.to_event_table()
    labels = stream.to_label_table()
    monitor = Monitor(stream.to_event_table(include_labels=True).filter(stream.time == START_TIME))
    kinds_by_day = []
    for day in (1, 2):
        is_in_batch = stream.time == START_TIME + day * DAY
        messages = monitor.update(events.filter(is_in_batch)) + monitor.flush()
        messages += monitor.update_labels(labels.filter(is_in_batch)) + monitor.flush()
        kinds_by_day.append([each["data"]["kind"] for each in messages if each["type"] == INCIDENT_OPENED])
    assert monitor.status()["joined"] == np.sum(stream.time > START_TIME)
    assert kinds_by_day == [[], ["concept"]]
