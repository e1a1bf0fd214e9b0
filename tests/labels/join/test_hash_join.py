"""The join of predictions and labels, through the label pipeline."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from streamdrift.config import Config
from streamdrift.times import DAY, MAX_TIMESTAMP
from testkit.label_driver import prepare_label_input
from testkit.label_streams import START_TIME
from tests.labels.scenarios import generate_short_stream, make_table, run_as_warmup

SECONDS_PER_DAY = 86_400
EVENTS = make_table([10, 20, 30, 40], id=[1, 2, 3, 4], x=[1, 2, 3, 4], prediction=[0.9, 0.8, 0.2, 0.1])


def get_nonzero_counters(result):
    return {name: count for name, count in result.pipeline.get_counters().items() if count}


def get_metric_column(result, metric, column="value"):
    return [row[column] for row in result.get_metric_rows(metric)]


def test_counts_early_duplicate_conflicting_and_unmatched_labels():
    labels = make_table([5, 25, 26, 35, 36, 50], id=[1, 2, 2, 3, 3, 9], label=[1, 1, 1, 0, 1, 0])
    result = run_as_warmup(EVENTS, labels)
    expected_counters = {"joined": 3, "repeated_labels": 1, "conflicts": 1, "unmatched_labels": 1}
    assert get_nonzero_counters(result) == expected_counters
    assert get_metric_column(result, "accuracy") == [1.0]  # the first of the conflicting labels is used
    assert get_metric_column(result, "label_coverage") == [0.75]


def test_normalizes_label_and_id_spellings():
    ids = ["1", "1", "1", "2", "3", "4"]
    labels = make_table([50] * 6, id=ids, label=["1", "1.0", "true", "1", "false", "0.0"])
    result = run_as_warmup(EVENTS, labels)
    assert get_nonzero_counters(result) == {"joined": 4, "repeated_labels": 2}
    assert get_metric_column(result, "auc") == [1.0]


def test_duplicate_event_is_joined_once():
    events = make_table([1, 2, 3], id=[7, 7, 8], x=[1, 1, 2], prediction=[0.9, 0.9, 0.1], label=[1, 1, 0])
    assert get_metric_column(run_as_warmup(events), "accuracy", "events") == [2]


def test_label_beyond_horizon_is_counted_but_not_scored():
    labels = make_table([100, 100 + 3 * SECONDS_PER_DAY], id=[1, 2], label=[1, 0])
    result = run_as_warmup(EVENTS, labels, labels={"horizon": "2d"})
    counters = get_nonzero_counters(result)
    assert counters.pop("joined") == 1
    assert counters in ({"expired_labels": 1}, {"unmatched_labels": 1})
    assert get_metric_column(result, "accuracy", "events") == [1]


def test_joins_label_after_months_and_skips_gap_of_centuries():
    result = run_as_warmup(EVENTS, make_table([80 * SECONDS_PER_DAY, 6e9], id=[1, 2], label=[1, 0]))
    assert get_nonzero_counters(result)["joined"] == 1
    assert get_metric_column(result, "label_delay_median")[0] == 80 * SECONDS_PER_DAY - 10


def test_exceeding_max_waiting_samples_both_sides_and_warns():
    stream = generate_short_stream(days=40).with_label_delays(20 * DAY)
    result = run_as_warmup(stream.to_event_table(), stream.to_label_table(), labels={"max_waiting": 10_000})
    join_state = result.pipeline.state.join
    assert len(join_state.predictions) + len(join_state.labels) <= 15_000
    assert any("joined for a sample" in warning for warning in result.pipeline.collect_warnings())
    assert set(get_metric_column(result, "label_coverage")[:5]) == {1.0}
    assert get_metric_column(result, "label_sample_rate")[0] < 0.5
    sampled_auc = np.mean(get_metric_column(result, "auc"))
    assert sampled_auc == pytest.approx(roc_auc_score(stream.label, stream.prediction), abs=0.02)


def test_retains_no_predictions_without_label_source():
    config = Config().for_replay(has_label_files=False)
    stream = generate_short_stream(days=30)
    events = stream.to_event_table()
    reference = stream.to_event_table(include_labels=True)[:5000]
    run_input = prepare_label_input(config, events[5000:], reference=reference)
    pipeline = run_input.create_pipeline(config)
    pipeline.add(*run_input.row_batches)
    pipeline.advance(MAX_TIMESTAMP)
    assert len(pipeline.state.join.predictions) == 0
    assert prepare_label_input(config, events, warmup_end_time=START_TIME + DAY).row_batches == []
