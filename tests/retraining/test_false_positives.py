"""Changes that raise the loss, but that retraining would not correct."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit

from streamdrift.times import DAY, HOUR
from tests.labels.scenarios import (
    CHANGE_TIME,
    generate_short_stream,
    get_incident_kinds,
    get_retrain_strategies,
    make_incident_history,
    run_with_reference,
)

pytestmark = pytest.mark.slow


def test_gain_present_in_first_labels_causes_no_request():
    stream = generate_short_stream("noise", 0.2)
    biased_stream = replace(stream, prediction=expit(logit(stream.prediction) + 2))
    result = run_with_reference(biased_stream)
    assert result.incidents
    assert result.retrain_requests == []


@pytest.mark.parametrize("seed", [1, 2])
def test_inputs_concentrating_at_decision_boundary_cause_no_request(seed):
    stream = generate_short_stream("spread", -0.45, seed, days=18, intercept=0)
    result = run_with_reference(
        replace(stream, prediction=1 * (stream.prediction > 0.5)),
        make_incident_history("covariate", CHANGE_TIME),
    )
    assert get_incident_kinds(result) == ["performance"]
    assert result.retrain_requests == []


def test_hard_classifier_is_retrained_on_concept_drift_during_covariate_drift():
    stream = generate_short_stream("concept", days=18, intercept=0)
    result = run_with_reference(
        replace(stream, prediction=1 * (stream.prediction > 0.5)),
        make_incident_history("covariate", CHANGE_TIME),
    )
    assert get_retrain_strategies(result) == ["recent_only"]


@pytest.mark.extended
@pytest.mark.parametrize("seed", [1, 2, 3, 4])
def test_claims_that_grow_as_predicted_cause_no_request(seed):
    stream = generate_short_stream("covariate", 1.0, seed, days=30, per_day=800)
    claim_probability = expit(logit(stream.prediction) / 2 - 2.3)
    rng = np.random.default_rng(seed + 100)
    claims = (rng.random(len(claim_probability)) < claim_probability) * rng.lognormal(
        7, 1.2, len(claim_probability)
    )
    result = run_with_reference(
        replace(stream, prediction=claim_probability * np.exp(7.72), label=claims),
        make_incident_history("covariate", CHANGE_TIME),
    )
    assert result.incidents
    assert result.retrain_requests == []


def test_constant_label_is_schema_change_despite_covariate_drift():
    stream = generate_short_stream()
    result = run_with_reference(
        replace(stream, label=stream.label * (stream.time < CHANGE_TIME)),
        make_incident_history("covariate", CHANGE_TIME),
    )
    assert get_incident_kinds(result) == ["schema"]
    assert result.retrain_requests == []


def test_late_labels_of_repaired_fault_open_no_further_incident():
    stream = generate_short_stream("unit", days=24, last_days=2)
    delayed_stream = stream.with_label_delays(np.random.default_rng(0).exponential(2 * DAY, len(stream.time)))
    result = run_with_reference(
        delayed_stream, make_incident_history("data_quality", CHANGE_TIME, CHANGE_TIME + 2 * DAY)
    )
    assert get_incident_kinds(result) == ["performance"]


def test_loss_is_attributed_to_fault_reported_later():
    result = run_with_reference(
        generate_short_stream("unit"),
        make_incident_history("schema", CHANGE_TIME, opened_at=CHANGE_TIME + 6 * HOUR),
    )
    (incident,) = result.incidents
    assert (incident["kind"], incident["related"]) == ("performance", ["cause"])
    assert incident["retrain"].startswith("withheld")
