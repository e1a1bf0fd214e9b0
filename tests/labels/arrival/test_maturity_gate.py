"""Label delays and missing labels are not reported as drift."""

import numpy as np
import pyarrow as pa
import pytest

from streamdrift.config import Config
from streamdrift.incidents.messages import RETRAIN_REQUESTED
from streamdrift.labels.arrival.delays import LabelDelays
from streamdrift.replay.references import load_reference
from streamdrift.times import DAY, HOUR, from_datetime, parse_time
from testkit.label_driver import prepare_label_input, run_label_pipeline
from testkit.label_streams import (
    START_TIME,
    batch_labels_nightly,
    delay_labels_by_class,
    drop_unapproved_labels,
)
from tests.labels.scenarios import (
    generate_short_stream,
    get_incident_kinds,
    get_retrain_strategies,
    run_with_reference,
)

pytestmark = pytest.mark.slow

NO_LABEL = -1  # as a delay


def delay_negatives_by_week(stream):
    return stream.with_label_delays(np.where(stream.label, HOUR, 7 * DAY))


def delay_labels_exponentially(stream):
    return stream.with_label_delays(np.random.default_rng(0).exponential(3 * DAY, len(stream.time)))


def keep_every_fifth_label(stream):
    return stream.with_label_delays(np.where(np.arange(len(stream.time)) % 5, NO_LABEL, HOUR))


def delay_negatives_after(stream, start_day, delay):
    is_delayed = (stream.time > START_TIME + start_day * DAY) & (stream.label == 0)
    return stream.with_label_delays(np.where(is_delayed, delay, HOUR))


def run_with_warmup(stream, warmup_days):
    config = Config()
    warmup_end_time = START_TIME + warmup_days * DAY
    run_input = prepare_label_input(
        config, stream.to_event_table(), stream.to_label_table(), warmup_end_time=warmup_end_time
    )
    return run_label_pipeline(config, run_input)


@pytest.mark.extended
@pytest.mark.parametrize(
    "apply_delays",
    [
        delay_labels_by_class,
        delay_negatives_by_week,
        drop_unapproved_labels,
        batch_labels_nightly,
        delay_labels_exponentially,
        keep_every_fifth_label,
    ],
)
def test_reports_only_concept_drift_for_any_delay_pattern(apply_delays):
    stream = apply_delays(generate_short_stream("concept", days=45, change_day=38, per_day=800))
    result = run_with_reference(stream)
    assert get_incident_kinds(result) == ["concept"]
    assert abs(parse_time(result.incidents[0]["onset"]) - START_TIME - 38 * DAY) < DAY


@pytest.mark.parametrize(("change", "strategy"), [("concept", "recent_only"), ("prior", "recalibrate")])
def test_out_of_order_labels_cause_one_request_with_exact_row_count(change, strategy):
    stream = delay_labels_exponentially(generate_short_stream(change, days=25))
    result = run_with_reference(stream, retrain={"cooldown": "1h"})
    assert get_retrain_strategies(result) == [strategy]
    (request,) = (message for message in result.messages if message.type == RETRAIN_REQUESTED)
    is_usable = (stream.time >= parse_time(request.data["train_from"])) & (stream.label_time <= request.time)
    assert request.data["labelled_rows"] == is_usable.sum() >= 500


@pytest.mark.parametrize(
    ("apply_delays", "expected_bias"), [(delay_labels_exponentially, False), (drop_unapproved_labels, True)]
)
def test_drift_in_recent_predictions_is_not_selection_bias(apply_delays, expected_bias):
    stream = apply_delays(generate_short_stream("covariate", -2.0, days=2, change_day=0.6, per_day=10_000))
    now = START_TIME + 2 * DAY
    run_input = prepare_label_input(Config(), stream.to_event_table(include_labels=True), warmup_end_time=now)
    has_arrived = (stream.label_time >= 0) & (stream.label_time < now)
    predictions = run_input.row_batches[0].events.to_predictions()
    sample = predictions.with_labels(np.where(has_arrived, stream.label, np.nan), stream.label_time)
    delays = LabelDelays.from_sample(run_input.setup.task, sample, now, 90 * DAY)
    assert delays.has_selection_bias == expected_bias


def test_warmup_baseline_uses_labels_that_arrive_after_warmup():
    stream = generate_short_stream("concept").with_label_delays(20 * DAY)
    assert get_retrain_strategies(run_with_warmup(stream, warmup_days=8)) == ["recent_only"]


def test_long_baseline_is_kept_when_one_class_is_slightly_delayed():
    stream = generate_short_stream("concept", 0.7, days=25, change_day=10)
    stream = delay_negatives_after(stream, start_day=9, delay=2 * HOUR)
    result = run_with_reference(stream, retrain={"min_labels": 15_000})
    assert result.pipeline.state.maturity_gate.maturity_delay
    assert get_incident_kinds(result) == ["concept"]
    assert get_retrain_strategies(result) == ["recent_only"]


def test_new_maturity_delay_does_not_end_warmup():
    stream = generate_short_stream("concept", days=22, change_day=17, last_days=1)
    result = run_with_warmup(delay_negatives_after(stream, start_day=2, delay=2 * DAY), warmup_days=20)
    assert result.pipeline.state.maturity_gate.maturity_delay
    assert result.messages == []


def test_immature_metrics_are_provisional_and_corrected_for_delayed_class():
    stream = delay_labels_by_class(generate_short_stream(days=50))
    arrives_before_end = stream.label_time < stream.time[-1]
    stream = stream.with_label_delays(np.where(arrives_before_end, stream.label_time - stream.time, NO_LABEL))
    result = run_with_reference(stream, metrics=True)
    rows = [row for row in result.get_metric_rows("prior") if row["feature"] == "1"]
    recent_rows = [row for row in rows if from_datetime(row["start"]) > START_TIME + 44 * DAY]
    assert recent_rows and all(row["provisional"] for row in recent_rows)
    assert not any(row["provisional"] for row in rows if from_datetime(row["end"]) < START_TIME + 25 * DAY)
    has_recent_label = (stream.label_time >= 0) & (stream.time > START_TIME + 44 * DAY)
    assert stream.label[has_recent_label].mean() > stream.label.mean() + 0.1
    assert np.mean([row["value"] for row in recent_rows]) == pytest.approx(stream.label.mean(), abs=0.04)


def test_metrics_are_revised_as_labels_arrive():
    stream = delay_labels_exponentially(generate_short_stream(days=20))
    rows = run_with_reference(stream, metrics=True, labels={"revisions": True}).get_metric_rows("auc")
    revisions = [row for row in rows if row["start"] == rows[-1]["start"]]
    assert revisions[0]["provisional"] and not revisions[-1]["provisional"]
    assert revisions[0]["events"] < revisions[-1]["events"]


def test_positive_only_labels_require_negative_after():
    stream = generate_short_stream("concept", days=20, change_day=15)
    stream = stream.with_label_delays(np.where(stream.label, DAY, NO_LABEL))
    configured = run_with_reference(stream, metrics=True, labels={"negative_after": "2d"})
    assert get_incident_kinds(configured) == ["concept"]
    assert get_retrain_strategies(configured) == ["recent_only"]
    assert configured.get_metric_rows("auc")[1]["value"] == pytest.approx(0.83, abs=0.03)

    unconfigured = run_with_reference(stream)
    assert unconfigured.messages == []
    assert any("labels.negative_after" in warning for warning in unconfigured.pipeline.collect_warnings())


@pytest.mark.parametrize("delay", [HOUR, 3 * DAY])
def test_label_outage_is_an_incident_until_labels_resume(delay):
    stream = generate_short_stream(days=30)
    is_in_outage = (stream.time > START_TIME + 15 * DAY) & (stream.time < START_TIME + 20 * DAY)
    stream = stream.with_label_delays(np.where(is_in_outage, NO_LABEL, delay))
    (incident,) = run_with_reference(stream).incidents
    assert (incident["kind"], incident["features"]) == ("volume", ["label"])
    assert parse_time(incident["opened"]) - delay < START_TIME + 17 * DAY
    assert parse_time(incident["resolved"]) - delay > START_TIME + 20 * DAY


def test_outage_of_positive_only_labels_requests_no_retrain():
    stream = generate_short_stream(days=25)
    has_label = stream.label & (stream.time < START_TIME + 15 * DAY)
    stream = stream.with_label_delays(np.where(has_label, DAY, NO_LABEL))
    result = run_with_reference(stream, labels={"negative_after": "2d"})
    assert "volume" in get_incident_kinds(result)
    assert result.retrain_requests == []


def test_negative_after_does_not_affect_regression_baseline():
    rng = np.random.default_rng(0)
    predictions = rng.normal(size=3000)
    labels = predictions + rng.normal(size=3000)
    times = 1.74e9 + 60 * np.arange(3000)
    table = pa.table({"ts": times, "x": predictions, "prediction": predictions, "label": labels})

    def fit_baseline_mae(label_settings):
        reference = load_reference(table, Config.model_validate({"labels": label_settings}))
        return reference.label_baseline.model_baselines[0].metrics["mae"]

    assert fit_baseline_mae({"negative_after": "2d"}) == fit_baseline_mae({})
