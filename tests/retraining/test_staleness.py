"""The scheduled challenger: models that are out of date although no alarm has opened."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit

from streamdrift.times import DAY, parse_time
from testkit.label_streams import START_TIME
from tests.labels.scenarios import (
    CHANGE_TIME,
    generate_short_stream,
    get_incident_kinds,
    get_retrain_strategies,
    make_incident_history,
    run_with_reference,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("bias", "expects_warning"), [(0, False), (2, True)])
def test_gain_on_first_labels_causes_warning_and_no_request(bias, expects_warning):
    stream = generate_short_stream(days=16)
    result = run_with_reference(replace(stream, prediction=expit(logit(stream.prediction) + bias)))
    assert result.messages == []
    assert (
        any("may have been out of date" in warning for warning in result.pipeline.collect_warnings())
        == expects_warning
    )


def generate_biased_retrain_stream(*versions, days):
    """The true log odds change sign and grow on day 10. Each of ``versions`` is its first day and bias."""
    stream = generate_short_stream(days=days)
    day = (stream.time - START_TIME) / DAY
    log_odds = logit(stream.prediction) + 1.3
    true_log_odds = np.where(day < 10, log_odds / 3, -1.5 * log_odds)
    first_days, biases = np.array([(0, 0), *versions]).T
    version_index = np.searchsorted(first_days, day, side="right") - 1
    label = (np.random.default_rng(0).random(len(day)) < expit(true_log_odds)).astype(int)
    prediction = expit(np.where(version_index, true_log_odds + biases[version_index], log_odds / 3))
    return replace(
        stream, prediction=prediction, label=label, model_version=np.char.add("v", version_index.astype(str))
    )


@pytest.mark.parametrize(("bias", "expected"), [(0, []), (1.2, ["recent_only"]), (2.5, ["recent_only"])])
def test_version_biased_from_deployment_is_retrained(bias, expected):
    result = run_with_reference(generate_biased_retrain_stream((11, bias), days=24))
    assert get_retrain_strategies(result) == ["recent_only", *expected]
    for request in result.retrain_requests[1:]:
        assert "out of date" in result.incidents[-1]["summary"] and request["model_version"] == "v1"
        assert abs(parse_time(request["train_from"]) - CHANGE_TIME) < DAY / 10


def test_gain_unchanged_by_retraining_causes_no_further_request():
    result = run_with_reference(generate_biased_retrain_stream((11, 1.5), (19, 1.5), days=34))
    assert [request["model_version"] for request in result.retrain_requests] == ["v0", "v1"]


def test_gain_causes_no_request_during_data_fault():
    fault = make_incident_history("data_quality", START_TIME + 10 * DAY + DAY * 9 // 10)
    assert get_retrain_strategies(
        run_with_reference(generate_biased_retrain_stream((11, 2.5), days=24), fault)
    ) == ["recent_only"]


@pytest.mark.parametrize(("hard_prediction", "expected"), [(0.5, []), (0.85, ["all_data"])])
def test_harder_inputs_cause_request_only_if_loss_is_recoverable(hard_prediction, expected):
    stream = generate_short_stream(days=16)
    rng = np.random.default_rng(0)
    is_hard = rng.random(len(stream.time)) < np.where(stream.time > CHANGE_TIME, 0.7, 0.25)
    true_probability = np.where(is_hard, 0.5, np.where(stream.prediction > 0.3, 0.97, 0.03))
    label = (rng.random(len(true_probability)) < true_probability).astype(int)
    stream = replace(stream, prediction=np.where(is_hard, hard_prediction, true_probability), label=label)
    result = run_with_reference(stream, make_incident_history("covariate", CHANGE_TIME))
    assert (get_incident_kinds(result), get_retrain_strategies(result)) == (["performance"], expected)
