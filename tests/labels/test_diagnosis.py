"""The incident kind and the retrain strategy that each type of change causes."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit, softmax

from streamdrift.config import Config
from streamdrift.times import DAY, HOUR, SECOND, parse_time
from testkit.boundary_streams import generate_boundary_stream
from testkit.label_driver import prepare_label_input, run_label_pipeline
from testkit.label_streams import START_TIME, TRAFFIC_PATTERNS
from testkit.retrain_cases import RETRAIN_CASES, generate_case_stream, replay_labeled_stream
from tests.labels.scenarios import (
    CHANGE_DAY,
    CHANGE_TIME,
    generate_short_stream,
    get_incident_kinds,
    get_retrain_strategies,
    make_incident_history,
    make_table,
    run_as_warmup,
    run_with_reference,
)

pytestmark = pytest.mark.slow


def test_stationary_traffic_stays_within_false_alarm_budget():
    results = [
        run_with_reference(generate_short_stream(traffic=traffic, days=30), fields={"segments": ["region"]})
        for traffic in TRAFFIC_PATTERNS
    ]
    # The label pipeline's false alarm budget for these 88 days is 0.6.
    assert sum(len(result.opened_messages) for result in results) <= 1
    assert not any(result.retrain_requests for result in results)


def test_sudden_concept_drift_requests_training_from_onset_once():
    stream = generate_short_stream("concept", 0.7, days=25)
    result = run_with_reference(stream)
    (incident,) = result.incidents
    (request,) = result.retrain_requests
    assert (incident["kind"], incident["severity"], incident["shape"]) == ("concept", "critical", "sudden")
    assert (request["strategy"], request["incidents"]) == ("recent_only", [incident["id"]])
    start = parse_time(request["train_from"])
    end = parse_time(request["train_to"])
    assert abs(start - CHANGE_TIME) < 2 * HOUR
    assert request["labelled_rows"] == np.sum((stream.time >= start) & (stream.time < end)) >= 500


def test_gradual_concept_drift_requests_recency_weighting_once():
    result = run_with_reference(generate_short_stream("concept", ramp_days=8, days=30))
    (request,) = result.retrain_requests
    assert request["strategy"] == "recency_weighted"
    assert request["half_life_seconds"] > 0
    assert parse_time(request["train_from"]) < START_TIME + HOUR
    assert result.incidents[0]["shape"] == "gradual"


@pytest.mark.parametrize("size", [1.0, -1.2])
def test_label_shift_requests_new_prior(size):
    stream = generate_short_stream("prior", size)
    result = run_with_reference(stream)
    assert (get_incident_kinds(result), get_retrain_strategies(result)) == (["label"], ["recalibrate"])
    assert result.retrain_requests[0]["prior"]["1"] == pytest.approx(
        stream.label[stream.change_row :].mean(), abs=0.05
    )


def test_intercept_change_is_concept_drift_not_label_shift():
    assert get_incident_kinds(run_with_reference(generate_short_stream("intercept"))) == ["concept"]


def test_harmless_covariate_drift_causes_no_request():
    result = run_with_reference(
        generate_short_stream("covariate", days=30), make_incident_history("covariate", CHANGE_TIME)
    )
    assert result.retrain_requests == []
    assert set(get_incident_kinds(result)) <= {"performance"}


def test_spurious_bias_under_covariate_drift_is_not_label_shift():
    assert replay_labeled_stream(generate_case_stream(RETRAIN_CASES["harmless covariate drift"], 15011)) == (
        [],
        [],
    )


def test_covariate_drift_into_high_error_region_requests_all_data():
    stream = generate_short_stream("covariate", 2.5)
    x0 = (stream.features["x0"] - 50) / 10
    label = np.where(x0 > 3, 0, stream.label)  # a constant rule, in a region that is rare in the reference
    result = run_with_reference(replace(stream, label=label), make_incident_history("covariate", CHANGE_TIME))
    assert (get_incident_kinds(result), get_retrain_strategies(result)) == (["performance"], ["all_data"])
    assert result.incidents[0]["related"] == ["cause"]


def test_drift_outside_covariates_with_unchanged_relation_requests_all_data():
    stream = generate_short_stream("covariate", 2.5)
    label = np.where(stream.features["x0"] > 70, 0, stream.label)
    result = run_with_reference(
        replace(stream, label=label), make_incident_history("covariate", CHANGE_TIME, feature="region")
    )
    assert (get_incident_kinds(result), get_retrain_strategies(result)) == (
        ["performance"],
        ["all_data"],
    )


def test_errors_on_outliers_are_not_concept_drift_before_feature_incident_opens():
    stream = generate_short_stream("covariate", 2.5)
    label = np.where(stream.features["x0"] > 75, 0, stream.label)
    result = run_with_reference(
        replace(stream, label=label),
        make_incident_history("covariate", CHANGE_TIME, opened_at=CHANGE_TIME + 5 * HOUR),
    )
    assert result.opened_messages[0].time < CHANGE_TIME + 5 * HOUR
    assert {message.data.get("kind") for message in result.messages} == {"performance", None}


@pytest.mark.parametrize("seed", [3, 20])  # seeds at which the bias and an input are extreme at once
def test_autocorrelated_bias_and_input_cause_no_incident(seed):
    result = run_with_reference(
        generate_short_stream(traffic="autocorrelated", seed=seed, days=30, per_day=3000)
    )
    assert result.opened_messages == []


@pytest.mark.parametrize("shift", [-1.5, 1.5])
def test_concept_drift_is_detected_during_covariate_drift(shift):
    stream = generate_short_stream("covariate", shift, days=16)
    log_odds_shift = np.where(stream.time > CHANGE_TIME, (stream.features["x1"] - 50) / 10 * 1.5, 0)
    label = np.random.default_rng(0).random(len(log_odds_shift)) < expit(
        logit(stream.prediction) + log_odds_shift
    )
    result = run_with_reference(
        replace(stream, label=label.astype(int)), make_incident_history("covariate", CHANGE_TIME)
    )
    assert (get_incident_kinds(result), get_retrain_strategies(result)) == (["concept"], ["recent_only"])


def test_small_coefficient_change_is_attributed_to_its_input():
    stream = generate_short_stream(days=12)  # 3,000 labels follow the change
    log_odds_shift = np.where(stream.time > CHANGE_TIME, (stream.features["x4"] - 50) / 10 * 0.5, 0)
    label = np.random.default_rng(0).random(len(log_odds_shift)) < expit(
        logit(stream.prediction) + log_odds_shift
    )
    (opened,) = run_with_reference(replace(stream, label=label.astype(int))).opened_messages
    lead_evidence = opened.data["evidence"][0]
    assert (opened.data["kind"], lead_evidence["detector"], lead_evidence["feature"]) == (
        "concept",
        "residual_input",
        "x4",
    )
    assert opened.time > CHANGE_TIME
    assert opened.data["summary"].endswith("it shows most in the effect of x4")


def test_tree_boundary_shift_is_detected_by_boundary_residual():
    stream = generate_boundary_stream(1, "a threshold on a sum moves", days=11, change_day=CHANGE_DAY)
    (opened,) = run_with_reference(stream).opened_messages
    assert (opened.data["kind"], opened.data["evidence"][0]["detector"]) == ("concept", "residual_border")
    assert 0 < np.searchsorted(stream.label_time, opened.time) - stream.change_row < 500


def test_covariate_selection_finds_linear_and_nonlinear_inputs():
    inputs = np.random.default_rng(0).normal(size=(50, 4000))
    features = {f"x{i}": values for i, values in enumerate(inputs)}
    events = make_table(np.arange(4000), **features, prediction=expit(inputs[41] ** 2 - 1 - inputs[17] / 3))
    assert run_as_warmup(events).pipeline.state.spec.covariates.names[:2] == ("x41", "x17")


def test_gradual_label_shift_requests_prior_of_newest_labels():
    stream = generate_short_stream("prior", 2.0, ramp_days=10, days=20, per_day=4000)
    (request,) = run_with_reference(stream).retrain_requests
    end = parse_time(request["train_to"])
    prior_since_onset, prior_of_last_day = (
        stream.label[(stream.time > start) & (stream.time < end)].mean() for start in (CHANGE_TIME, end - DAY)
    )
    assert request["strategy"] == "recalibrate"
    assert abs(request["prior"]["1"] - prior_of_last_day) < abs(request["prior"]["1"] - prior_since_onset)


def test_harmless_drift_does_not_mask_later_concept_drift():
    stream = generate_short_stream("covariate", days=24)
    label = np.where(
        stream.time > START_TIME + 20 * DAY, np.random.default_rng(0).permutation(stream.label), stream.label
    )
    result = run_with_reference(replace(stream, label=label), make_incident_history("covariate", CHANGE_TIME))
    assert get_retrain_strategies(result) == ["recent_only"]
    assert abs(parse_time(result.retrain_requests[0]["train_from"]) - START_TIME - 20 * DAY) < 3 * HOUR


def test_incident_names_worst_segment():
    (incident,) = run_with_reference(
        generate_short_stream("segment", 1.2), fields={"segments": ["region"]}
    ).incidents
    assert incident["segment"] == "region=north"
    assert "worst in region=north" in incident["summary"]


def test_segment_concept_drift_is_not_attributed_to_global_covariate_drift():
    stream = generate_short_stream("segment", 1.2, days=16)
    drifted_stream = replace(
        stream, features=stream.features | {"x5": stream.features["x5"] + 5 * (stream.time > CHANGE_TIME)}
    )
    result = run_with_reference(
        drifted_stream,
        make_incident_history("covariate", CHANGE_TIME, feature="x5"),
        fields={"segments": ["region"]},
    )
    assert (get_incident_kinds(result), get_retrain_strategies(result)) == (["concept"], ["recent_only"])


def test_transient_drift_resolves_without_request():
    result = run_with_reference(generate_short_stream("concept", 2.0, last_days=0.1))
    assert result.retrain_requests == []
    assert [incident["resolved"] is not None for incident in result.incidents] == [True]


def test_evidence_includes_river_detectors():
    result = run_with_reference(generate_short_stream("concept", 0.7), retrain={"min_labels": 3000})
    assert {"adwin", "page_hinkley"} <= {evidence["detector"] for evidence in result.incidents[0]["evidence"]}


def test_muted_period_produces_no_messages():
    mute = [{"from": "2025-01-16", "to": "2025-01-17"}]
    result = run_with_reference(generate_short_stream("concept", last_days=1), alerts={"mute": mute})
    assert result.messages == []


def test_new_label_is_reported_as_schema_change():
    stream = generate_short_stream()
    label = np.where(
        (stream.time > CHANGE_TIME) & (np.arange(len(stream.time)) % 20 == 0),
        "disputed",
        stream.label.astype(str),
    )
    result = run_with_reference(replace(stream, label=label))
    assert (get_incident_kinds(result), result.retrain_requests) == (["schema"], [])
    assert '"disputed"' in result.incidents[0]["summary"]


def generate_regression_stream(change):
    stream = generate_short_stream()
    prediction = 575 + 70 * logit(stream.prediction) + 90
    label = (prediction + np.random.default_rng(0).normal(0, 40, len(prediction))).clip(300, 850)
    return replace(
        stream,
        prediction=prediction.clip(300, 850),
        label=np.where(stream.time > CHANGE_TIME, change(label), label),
    )


@pytest.mark.parametrize(
    ("change", "kind", "expected_text"),
    [
        (lambda y: 250 + (y - 300) * 650 / 550, "schema", "range changed from 300-850 to 2"),
        (lambda y: y * 100, "schema", "change of unit"),
        (lambda y: np.clip(y + 25, 300, 850), "concept", "MAE"),
    ],
)
def test_regression_target_change_is_classified(change, kind, expected_text):
    result = run_with_reference(generate_regression_stream(change))
    assert get_incident_kinds(result) == [kind]
    assert expected_text in result.incidents[0]["summary"]
    assert get_retrain_strategies(result) == (["recent_only"] if kind == "concept" else [])


@pytest.mark.parametrize("factor", [0.001, 1000])
def test_regression_incidents_are_scale_invariant(factor):
    stream = generate_regression_stream(lambda y: y + 15)
    scaled = replace(stream, prediction=stream.prediction * factor, label=stream.label * factor)
    assert (
        [m.id for m in run_with_reference(scaled).messages]
        == [m.id for m in run_with_reference(stream).messages]
        != []
    )


@pytest.mark.parametrize("output_type", ["probabilities", "class"])
@pytest.mark.parametrize(("change", "kind"), [("swap", "concept"), ("prior", "label"), (None, None)])
def test_multiclass_change_is_classified(output_type, change, kind):
    stream = generate_short_stream()
    rng = np.random.default_rng(0)
    is_after_change = stream.time > CHANGE_TIME
    label = rng.integers(0, 4, len(is_after_change))
    if change == "prior":
        label[is_after_change & (rng.random(len(is_after_change)) < 0.3)] = 0
    probabilities = softmax(
        1.5 * (np.eye(4)[label] * 1.5 + rng.normal(size=(len(is_after_change), 4))), axis=1
    )
    if change == "swap":
        label = np.where(is_after_change & (label < 2), 1 - label, label)
    prediction = list(probabilities) if output_type == "probabilities" else probabilities.argmax(axis=1)
    result = run_with_reference(replace(stream, prediction=prediction, label=label))
    assert get_incident_kinds(result) == ([kind] if kind else [])


def test_uncalibrated_scores_are_monitored():
    stream = generate_short_stream("concept")
    result = run_with_reference(replace(stream, prediction=logit(stream.prediction)))
    assert get_retrain_strategies(result) == ["recent_only"]


def test_weighted_class_downsampling_is_not_drift():
    stream = generate_short_stream(days=20)
    config = Config()
    is_downsampled = (stream.time > CHANGE_TIME) & (stream.label == 0)
    events = stream.to_event_table(include_labels=True).append_column(
        "weight", [np.where(is_downsampled, 4.0, 1.0)]
    )
    events = events.filter(~is_downsampled | (np.arange(len(is_downsampled)) % 4 == 0))
    result = run_label_pipeline(
        config, prepare_label_input(config, events, warmup_end_time=START_TIME + 8 * DAY)
    )
    assert result.messages == []
    unweighted = prepare_label_input(
        config, events.drop_columns("weight"), warmup_end_time=START_TIME + 8 * DAY
    )
    assert get_incident_kinds(run_label_pipeline(config, unweighted)) == ["label"]


@pytest.mark.parametrize("missing_columns", [["label"], ["prediction"], ["label", "prediction"]])
def test_reference_may_lack_labels_or_predictions(missing_columns):
    stream = generate_short_stream("concept")
    config = Config()
    stream = replace(stream, label=np.array(["repaid", "defaulted"])[stream.label])
    reference = stream.to_event_table(include_labels=True)[:3000].drop_columns(missing_columns)
    result = run_label_pipeline(
        config,
        prepare_label_input(
            config, stream.to_event_table()[3000:], stream.to_label_table()[3000:], reference=reference
        ),
    )
    assert (get_incident_kinds(result), get_retrain_strategies(result)) == (["concept"], ["recent_only"])


def test_label_shift_without_predictions_causes_no_request():
    stream = generate_short_stream("prior")
    config = Config()
    events = stream.to_event_table(include_labels=True).drop_columns("prediction")
    result = run_label_pipeline(
        config, prepare_label_input(config, events, warmup_end_time=START_TIME + 8 * DAY)
    )
    assert (get_incident_kinds(result), result.retrain_requests) == (["label"], [])


def test_errors_are_detected_after_error_free_baseline():
    stream = generate_short_stream("noise", 0.2)
    label = np.where(stream.time > CHANGE_TIME, stream.label, stream.prediction > 0.5).astype(int)
    result = run_with_reference(
        replace(stream, prediction=expit(1e6 * logit(stream.prediction)).round(), label=label)
    )
    assert get_incident_kinds(result) == ["concept"]


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_lost_discrimination_of_rare_class_requests_retraining_despite_lower_prior(seed):
    stream = generate_short_stream(days=30, per_day=3000, seed=seed)
    rng = np.random.default_rng(seed)
    score = (stream.features["x0"] - 50) / 10
    true_probability = np.where(stream.time < CHANGE_TIME, expit(1.3 * score - 5.4), 0.008)
    label = 1 * (rng.random(len(true_probability)) < true_probability)
    result = run_with_reference(replace(stream, prediction=expit(1.3 * score - 5.4), label=label))
    assert get_retrain_strategies(result) in (["recent_only"], ["recency_weighted"])


def test_class_absent_from_first_labels_is_inferred_from_warmup():
    rng = np.random.default_rng(0)
    label = np.r_[rng.choice(list("abc"), 4000), rng.choice(list("abcd"), 6000, p=[0.32, 0.32, 0.31, 0.05])]
    events = make_table(np.arange(len(label)), x=rng.normal(size=len(label)), label=label)
    state = run_label_pipeline(
        Config(), prepare_label_input(Config(), events, warmup_end_time=START_TIME + 5000 * SECOND)
    ).pipeline.state
    assert (state.task.classes, state.unscorable_count) == (("a", "b", "c", "d"), 0)
