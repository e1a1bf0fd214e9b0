"""Metrics that are estimated without labels, and the retrain requests based on them."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from streamdrift.times import from_datetime
from tests.labels.scenarios import (
    CHANGE_TIME,
    generate_short_stream,
    make_incident_history,
    run_with_reference,
)


def generate_unlabeled_stream(change, size, **options):
    return generate_short_stream(change, size, days=20, **options).with_label_delays(-1)


def iter_estimated_and_realized_auc(stream):
    """Yield the estimate, its bounds and the AUC of the withheld labels, for each period after the change."""
    for row in run_with_reference(stream, metrics=True).get_metric_rows("auc_estimated"):
        start = from_datetime(row["start"])
        end = from_datetime(row["end"])
        is_in_period = (stream.time >= start) & (stream.time < end)
        if start > CHANGE_TIME and is_in_period.sum() > 1000:
            yield (
                row["value"],
                row["low"],
                row["high"],
                roc_auc_score(stream.label[is_in_period], stream.prediction[is_in_period]),
            )


@pytest.mark.slow
def test_auc_is_estimated_without_labels_under_covariate_drift():
    streams = (generate_unlabeled_stream("spread", -0.6, seed=seed) for seed in range(4))
    value, low, high, realized = np.array(
        [row for s in streams for row in iter_estimated_and_realized_auc(s)]
    ).T
    assert realized.mean() < 0.7  # the reference's is 0.82
    assert value.mean() == pytest.approx(realized.mean(), abs=0.01)
    assert np.mean((low < realized) & (realized < high)) >= 0.85
    assert np.mean(high - low) < 0.1


def test_auc_estimate_uses_covariate_that_model_ignores():
    stream = generate_unlabeled_stream(None, 0)
    standardized_input = (stream.features["x5"] - 50) / 10 * np.where(stream.time > CHANGE_TIME, 2, 1)
    label = np.random.default_rng(0).random(len(standardized_input)) < expit(
        logit(stream.prediction) + 1.5 * standardized_input
    )
    stream = replace(
        stream, features=stream.features | {"x5": 50 + 10 * standardized_input}, label=label.astype(int)
    )
    value, *_, realized = np.mean(list(iter_estimated_and_realized_auc(stream)), axis=0)
    baseline_auc = roc_auc_score(
        label[stream.time < CHANGE_TIME], stream.prediction[stream.time < CHANGE_TIME]
    )
    assert abs(value - realized) < abs(baseline_auc - realized) / 3


def test_prior_is_estimated_without_labels_under_label_shift():
    stream = generate_unlabeled_stream("prior", 1.2)
    rows = [
        row
        for row in run_with_reference(stream, metrics=True).get_metric_rows("prior_estimated")
        if row["feature"] == "1" and from_datetime(row["start"]) > CHANGE_TIME
    ]
    actual = stream.label[stream.change_row :].mean()
    assert np.mean([row["value"] for row in rows]) == pytest.approx(actual, abs=0.03)
    assert np.mean([row["low"] < actual < row["high"] for row in rows]) >= 0.7


def test_estimate_error_is_reported_once_labels_arrive():
    result = run_with_reference(generate_short_stream("concept"), metrics=True)
    estimated, realized, error = (
        result.get_metric_rows(name)[-1]["value"] for name in ("auc_estimated", "auc", "auc_estimate_error")
    )
    assert error == pytest.approx(estimated - realized)
    assert error > 0.2


def test_estimated_degradation_request_is_opt_in_and_withheld_on_data_fault():
    stream = generate_unlabeled_stream("covariate", 2.5, intercept=-4)
    retrain_settings = {"without_labels": True}
    assert run_with_reference(stream).messages == []
    (request,) = run_with_reference(stream, retrain=retrain_settings).retrain_requests
    assert (request["strategy"], request["estimated"]) == ("all_data", True)
    result = run_with_reference(
        stream, make_incident_history("data_quality", CHANGE_TIME), retrain=retrain_settings
    )
    assert result.retrain_requests == []
