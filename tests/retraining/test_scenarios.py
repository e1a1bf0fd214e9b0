"""Retrain decisions of the whole monitor: the demo's story, blame, severity and rebases."""

import tomllib
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit

from streamdrift import demo
from streamdrift.api import replay_events
from streamdrift.config import parse_config
from streamdrift.engine.fitting import fit_reference
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.labels.rebase import inherit_covariates
from streamdrift.retraining.requests import find_fault_periods
from streamdrift.times import DAY, HOUR, MAX_TIMESTAMP, parse_time
from testkit.engine_driver import decode_table, run_engine
from testkit.label_driver import compute_bin_codes, prepare_label_input
from testkit.label_streams import START_TIME
from tests.labels.scenarios import (
    CHANGE_TIME,
    generate_short_stream,
    get_incident_kinds,
    get_retrain_strategies,
    make_incident_history,
    run_with_reference,
)


@pytest.mark.extended
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_demo_step_is_sudden_concept_drift_with_one_recent_only_request(seed):
    events, labels = demo.generate_lending_stream(seed)
    config = tomllib.loads(demo.CONFIG_TOML)
    config["labels"]["metrics"] = False
    result = replay_events(events, labels=labels, config=config)
    onset = demo.DEBT_CONCEPT_DRIFT.start_time
    (request,) = [message["data"] for message in result.retrain]
    revisions = [
        message["data"] for message in result.alerts if message["subject"] == request["incidents"][0]
    ]
    assert (request["strategy"], request["exclude"]) == ("recent_only", [])
    assert (revisions[-1]["kind"], revisions[-1]["shape"]) == ("concept", "sudden")
    assert abs(parse_time(revisions[-1]["onset"]) - onset) < 12 * HOUR
    assert request["train_from"] == revisions[-1]["onset"]
    for revision in revisions:
        assert revision["kind"] == "concept" or revision["summary"].startswith("the model got worse:")


@pytest.mark.slow
def test_demo_unit_change_is_excluded_only_until_its_repair():
    config = parse_config(tomllib.loads(demo.CONFIG_TOML))
    events = decode_table(demo.generate_lending_stream()[0], config)
    runner = LocalRunner(config)
    run_engine(runner, events)
    incidents = runner.aggregator.state.incidents.feature_history.get_incidents_at(MAX_TIMESTAMP)
    change = demo.EMPLOYMENT_UNIT_CHANGE
    start_time, end_time = find_fault_periods(incidents, demo.START_TIME, MAX_TIMESTAMP)[-1]
    assert abs(start_time - change.start_time) <= HOUR
    assert 0 <= end_time - change.end_time <= 12 * HOUR


def test_new_categories_in_few_rows_are_not_blamed_for_loss_in_all():
    stream = generate_short_stream("concept")
    is_new = (stream.time > CHANGE_TIME) & (np.arange(len(stream.time)) % 500 == 0)
    stream.features["region"] = np.where(is_new, "centre", stream.features["region"])
    result = run_with_reference(stream, make_incident_history("schema", CHANGE_TIME, feature="region"))
    assert (get_incident_kinds(result), get_retrain_strategies(result)) == (["concept"], ["recent_only"])


@pytest.mark.slow
def test_lasting_schema_change_without_harm_requests_no_rebuild():
    stream = generate_short_stream(days=44, per_day=300)
    stream.features["x5"][stream.time > CHANGE_TIME] /= 12  # the model does not use it
    assert (
        run_with_reference(stream, make_incident_history("schema", CHANGE_TIME, feature="x5")).messages == []
    )


@pytest.mark.slow
def test_hour_feature_in_another_time_zone_is_critical():
    stream = generate_short_stream(days=16)
    hour = stream.time // HOUR % 24
    logged_hour = np.where(stream.time > CHANGE_TIME, (hour + 5) % 24, hour)
    true_probability, prediction = (
        expit(logit(stream.prediction) / 2 + 0.8 * np.sin(2 * np.pi * values / 24))
        for values in (hour, logged_hour)
    )
    label = (np.random.default_rng(0).random(len(hour)) < true_probability).astype(int)
    stream = replace(
        stream, features=stream.features | {"hour": logged_hour}, prediction=prediction, label=label
    )
    result = run_with_reference(stream, make_incident_history("covariate", CHANGE_TIME, feature="hour"))
    assert [incident["severity"] for incident in result.incidents] == ["critical"]


def test_expected_gain_matches_gain_of_true_probabilities_and_realized_gain():
    stream = generate_short_stream(days=16)
    log_odds = logit(stream.prediction) / 2
    change = (stream.time > CHANGE_TIME) * (stream.features["x5"] - 50) / 7
    true_probability = expit(log_odds + change)
    label = (np.random.default_rng(0).random(len(change)) < true_probability).astype(int)
    is_deployed = stream.time > CHANGE_TIME + 3 * DAY
    stream = replace(
        stream,
        prediction=np.where(is_deployed, true_probability, expit(log_odds)),
        label=label,
        model_version=np.where(is_deployed, "v2", "v1"),
    )
    result = run_with_reference(stream, metrics=True)
    true_losses, old_losses = (((label - p) ** 2)[is_deployed] for p in (true_probability, expit(log_odds)))
    true_gain = 1 - true_losses.mean() / old_losses.mean()
    (request,) = result.retrain_requests
    assert request["expected_gain"]["low"] <= true_gain <= request["expected_gain"]["high"]
    expected, realized = (
        result.get_metric_rows(f"retrain_gain_{name}")[-1] for name in ("expected", "realised")
    )
    assert expected["value"] == pytest.approx(request["expected_gain"]["value"], abs=1e-4)
    assert (realized["model_version"], realized["value"]) == ("v2", pytest.approx(true_gain, abs=0.07))


@pytest.mark.slow
@pytest.mark.parametrize(("change", "expected"), [("concept", {"concept"}), (None, set())])
def test_rebase_without_labels_keeps_performance_baseline(change, expected):
    stream = generate_short_stream(change, days=13)
    config = parse_config({"labels": {"separate": True, "metrics": False}})
    events = decode_table(stream.to_event_table(include_labels=True), config)
    start_row, rebase_row = np.searchsorted(stream.time, [START_TIME + 8 * DAY, CHANGE_TIME - 3 * HOUR])
    runner = LocalRunner(config, reference=fit_reference(lambda: [events.slice(0, start_row)], config))
    runner.register_sources(["events/0"])
    runner.process_batch("events/0", events.slice(start_row, rebase_row), is_sorted=True)
    unlabeled = stream.to_event_table()[rebase_row - 5000 : rebase_row]
    runner.schedule_reference(fit_reference(lambda: [decode_table(unlabeled, config)], config))
    baseline = runner.aggregator.state.label_pipeline.monitors.monitor_states[0].baseline
    messages = run_engine(runner, events.slice(rebase_row, len(events)))
    assert runner.aggregator.state.label_pipeline.monitors.monitor_states[0].baseline is baseline
    kinds = {m.subject: m.data["kind"] for m in messages if m.data.get("features") == ["label"]}
    assert set(kinds.values()) == expected


def test_inherited_covariates_keep_their_scores_under_other_bins():
    config = parse_config({})
    stream = generate_short_stream(days=4)
    events = stream.to_event_table()
    shifted = generate_short_stream("spread", 0.6, seed=2, days=4, change_day=0).to_event_table()
    previous, new = (prepare_label_input(config, events, reference=table) for table in (events, shifted))
    spec = inherit_covariates(new.setup, new.layout, new.baseline, previous.setup, previous.layout)
    codes = compute_bin_codes(new.layout, decode_table(events, config))
    scores = spec.covariates.encode_scores(codes, len(events)).astype(float)
    expected = previous.setup.covariates.encode_scores(
        compute_bin_codes(previous.layout, decode_table(events, config)), len(events)
    )
    assert scores.std(axis=0) == pytest.approx(expected.std(axis=0), rel=0.05)
    assert np.abs(scores - expected).mean() < 0.15 * expected.std()
