"""The training sample: its labels, its size limit and its sampling weights."""

from dataclasses import replace

import numpy as np
import pytest

from streamdrift.config import Config
from streamdrift.labels import training_sample
from streamdrift.labels.training_sample import TrainingSample, sample_predictions
from streamdrift.times import DAY, HOUR
from testkit.label_driver import prepare_label_input
from testkit.label_streams import START_TIME, generate_labeled_stream

MAX_HASH = 2**64 - 1


@pytest.fixture(scope="module")
def batch():
    events = generate_labeled_stream(0, days=20, per_day=500).to_event_table(include_labels=True)
    return prepare_label_input(Config(), events, warmup_end_time=START_TIME + DAY).row_batches[0]


def test_label_is_visible_from_its_release_and_duplicates_count_once(batch):
    sample = TrainingSample()
    sample.buffer.add(batch.sample)
    sample.buffer.add(batch.sample[:100])
    sample.admit_rows(START_TIME + 20 * DAY)
    sample.add_labels(replace(batch.events, label_time=batch.events.time + HOUR), MAX_HASH)
    rows = sample.get_labeled_rows(START_TIME + 3 * DAY)
    expected = batch.events[batch.events.time + HOUR <= START_TIME + 3 * DAY]
    assert (rows.id.tolist(), rows.label.tolist()) == (expected.id.tolist(), expected.label.tolist())


@pytest.mark.parametrize(("keep_unidentified", "expected_count"), [(True, 2500), (False, 0)])
def test_rows_without_id_are_sampled_by_content(batch, keep_unidentified, expected_count):
    events = replace(batch.events, id=np.zeros_like(batch.events.id))
    rows = sample_predictions(
        events, batch.sample.bin_codes.T, MAX_HASH // 4, keep_unidentified=keep_unidentified
    )
    assert len(rows or ()) == pytest.approx(expected_count, rel=0.06)


def test_compaction_bounds_rows_and_weights_preserve_counts(batch, monkeypatch):
    tuning = replace(training_sample.TRAINING_SAMPLE_TUNING, max_rows=1500)
    monkeypatch.setattr(training_sample, "TRAINING_SAMPLE_TUNING", tuning)
    sample = TrainingSample()
    sample.buffer.add(batch.sample)
    for now in START_TIME + DAY * np.arange(1, 21):
        sample.admit_rows(now)
        sample.add_labels(
            batch.events[(batch.events.time >= now - DAY) & (batch.events.time < now)], MAX_HASH
        )
        sample.compact_rows(now, horizon=90 * DAY)
        assert len(sample.rows) <= 3750
    rows = sample.get_labeled_rows(START_TIME + 20 * DAY)
    is_old = rows.time < START_TIME + 10 * DAY
    assert is_old.sum() < 1000
    assert rows.weight[is_old].sum() == pytest.approx(5000, rel=0.15)
