"""Deployments, canaries, and the evaluation of the version that follows a retrain request."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit

from streamdrift.times import DAY, HOUR, parse_time
from testkit.label_streams import START_TIME
from tests.labels.scenarios import (
    CHANGE_TIME,
    generate_short_stream,
    get_incident_kinds,
    get_request_times,
    get_retrain_strategies,
    make_incident_history,
    run_with_reference,
)

pytestmark = pytest.mark.slow


def deploy_new_version(stream, prediction, day):
    is_new_version = stream.time > START_TIME + day * DAY
    return replace(
        stream,
        prediction=np.where(is_new_version, prediction, stream.prediction),
        model_version=np.where(is_new_version, "v2", "v1"),
    )


def test_changed_predictions_are_drift_only_without_new_version():
    stream = generate_short_stream(days=20)
    stream = deploy_new_version(stream, stream.prediction**0.3, 10)
    assert run_with_reference(stream).messages == []
    assert get_incident_kinds(run_with_reference(replace(stream, model_version=None))) != []


def test_canary_version_is_monitored_separately():
    stream = generate_short_stream(days=24)
    is_canary = (stream.time > CHANGE_TIME) & (np.arange(len(stream.time)) % 3 == 0)
    prediction = np.where(
        is_canary & (stream.time > START_TIME + 20 * DAY), 1 - stream.prediction, stream.prediction
    )
    result = run_with_reference(
        replace(stream, prediction=prediction, model_version=np.where(is_canary, "v2", "v1"))
    )
    assert [incident["model_version"] for incident in result.incidents] == ["v2"]
    assert [request["model_version"] for request in result.retrain_requests] == ["v2"]


@pytest.mark.parametrize("has_recovered", [True, False])
def test_new_version_resolves_incident_and_is_rebuilt_unless_recovered(has_recovered):
    stream = generate_short_stream("concept", 2.0, days=22)
    stream = replace(
        stream,
        label=np.where(stream.time > CHANGE_TIME, 1 - generate_short_stream(days=22).label, stream.label),
    )
    result = run_with_reference(
        deploy_new_version(stream, 1 - stream.prediction if has_recovered else stream.prediction, 12)
    )
    resolutions = [incident["resolution"] for incident in result.incidents]
    assert resolutions == ["replaced by model version v2"] + ([] if has_recovered else [None])
    assert get_retrain_strategies(result) == ["recent_only"] + ([] if has_recovered else ["rebuild"])
    assert np.all(np.diff(get_request_times(result)) >= 7 * DAY)


def generate_partial_recovery_stream(*versions, days):
    """Each of ``versions`` is its first day, and the fraction of the true log odds that it predicts.

    The true log odds change sign on days 10 and 30. A version keeps the sign of its first day.
    """
    stream = generate_short_stream(days=days)
    rng = np.random.default_rng(0)
    day = (stream.time - START_TIME) / DAY
    log_odds = logit(stream.prediction) + 1.3
    sign = np.where((day >= 10) & (day < 30), -1, 1)
    first_days, fractions = np.array([(0, 1), *versions]).T
    version_index = np.searchsorted(first_days, day, side="right") - 1
    model_factor = fractions[version_index] * sign[np.searchsorted(day, first_days)][version_index]
    label = (rng.random(len(day)) < expit(sign * log_odds)).astype(int)
    return replace(
        stream,
        prediction=expit(model_factor * log_odds),
        label=label,
        model_version=np.char.add("v", version_index.astype(str)),
    )


@pytest.mark.parametrize(("log_odds_fraction", "request_count"), [(1.0, 1), (0.25, 2)])
def test_partially_recovered_version_is_retrained_on_more_labels(log_odds_fraction, request_count):
    first, *follow_ups = run_with_reference(
        generate_partial_recovery_stream((11, log_odds_fraction), days=29)
    ).retrain_requests
    assert len(follow_ups) == request_count - 1
    for request in follow_ups:
        assert (request["strategy"], request["model_version"]) == ("recent_only", "v1")
        assert request["train_from"] == first["train_from"]
        assert request["labelled_rows"] >= 3 * first["labelled_rows"]


def test_poor_version_does_not_relax_target_loss():
    requests = run_with_reference(
        generate_partial_recovery_stream((11, 0.25), (33, 0.25), days=48)
    ).retrain_requests
    assert [request["model_version"] for request in requests] == ["v0", "v1", "v1", "v2"]


def test_repaired_fault_is_excluded_from_follow_up_request():
    fault = make_incident_history("data_quality", START_TIME + 13 * DAY, START_TIME + 14 * DAY)
    _, follow_up = run_with_reference(
        generate_partial_recovery_stream((11, 0.25), days=29), fault
    ).retrain_requests
    assert [parse_time(period["from"]) for period in follow_up["exclude"]] == [START_TIME + 13 * DAY]


def test_data_fault_suppresses_follow_up_request():
    stream = generate_short_stream("concept", 2.0, days=22)
    stream = replace(
        stream,
        label=np.where(stream.time > CHANGE_TIME, 1 - generate_short_stream(days=22).label, stream.label),
    )
    result = run_with_reference(
        deploy_new_version(stream, stream.prediction, 12),
        make_incident_history("data_quality", START_TIME + 12 * DAY + HOUR),
    )
    assert get_retrain_strategies(result) == ["recent_only"]


@pytest.mark.parametrize("is_permanent", [True, False])
def test_recalibration_is_reversed_if_class_proportions_revert(is_permanent):
    stream = generate_short_stream("prior", 1.5, days=22, last_days=np.inf if is_permanent else 2)
    corrected = expit(logit(stream.prediction) + 1.5)
    first, *follow_ups = run_with_reference(deploy_new_version(stream, corrected, 12)).retrain_requests
    assert [request["strategy"] for request in (first, *follow_ups)] == ["recalibrate"] * (
        1 if is_permanent else 2
    )
    for request in follow_ups:
        assert request["model_version"] == "v2"
        assert request["prior"]["1"] == pytest.approx(first["reference_prior"]["1"], abs=0.06)
        assert request["reference_prior"]["1"] == pytest.approx(corrected[-9000:].mean(), abs=0.06)
