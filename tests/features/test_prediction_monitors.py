"""Prediction drift, which is monitored separately for each model version."""

import numpy as np
import pytest

from streamdrift.engine.fitting import fit_reference
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.times import parse_time
from testkit.engine_driver import filter_opened_messages, run_engine
from tests.scenarios import (
    EVENTS_PER_DAY,
    ONSET_ROW,
    add_predictions,
    decode_columns,
    detect_incidents,
    detect_single_incident,
    generate_stationary_stream,
    make_config,
    run_monitor,
    sample_row_indices,
)

pytestmark = pytest.mark.slow


def test_canary_and_deployment_are_not_drift_but_the_new_version_is_monitored():
    columns = add_predictions(generate_stationary_stream(26))
    rows = np.arange(len(columns["ts"]))
    rollout_fraction = np.select([rows < ONSET_ROW, rows < 12 * EVENTS_PER_DAY], [0, 0.1], 1)
    is_new_version = np.random.default_rng(1).random(len(rows)) < rollout_fraction
    columns["model_version"] = np.where(is_new_version, "v2", "v1")
    columns["prediction"][is_new_version] **= 2
    assert detect_incidents(columns) == []
    columns["prediction"][22 * EVENTS_PER_DAY :] **= 2
    incident = detect_single_incident(columns)
    assert (incident["kind"], incident["model_version"]) == ("prediction", "v2")


def generate_stream_with_wider_version(range_width):
    """v1 predicts within [0.4, 0.6]. v2 spans ``range_width`` around 0.5, clipped to [0, 1]."""
    columns = generate_stationary_stream(26)
    quantiles = np.random.default_rng(1).random(len(columns["ts"]))
    is_new_version = columns["id"] >= ONSET_ROW
    columns["model_version"] = np.where(is_new_version, "v2", "v1")
    columns["prediction"] = np.where(
        is_new_version, (0.5 + range_width * (quantiles - 0.5)).clip(0, 1), 0.4 + 0.2 * quantiles
    )
    return columns


@pytest.mark.parametrize("range_width", [0.3, 1.0, 1.3])
@pytest.mark.parametrize("power", [0.7, 1.5])
def test_drift_of_a_version_with_a_wider_range_is_not_a_fault(range_width, power):
    columns = generate_stream_with_wider_version(range_width)
    columns["prediction"][22 * EVENTS_PER_DAY :] **= power
    incident = detect_single_incident(columns)
    assert (incident["kind"], incident["model_version"]) == ("prediction", "v2")


@pytest.mark.parametrize("range_width", [0.3, 1.0])
def test_fault_of_a_version_with_a_wider_range_is_detected(range_width):
    columns = generate_stream_with_wider_version(range_width)
    columns["prediction"][22 * EVENTS_PER_DAY :] = -1
    assert detect_single_incident(columns)["kind"] == "data_quality"


def test_newly_predicted_class_is_not_a_schema_change():
    columns = generate_stationary_stream()
    scores = np.random.default_rng(2).uniform(1, 2, (len(columns["ts"]), 3)) * [1, 1, 0.2]
    rows = sample_row_indices(columns, 0.1)
    scores[rows] = scores[rows, ::-1]
    columns["prediction"] = (scores / scores.sum(axis=1, keepdims=True)).tolist()
    incident = detect_single_incident(columns)
    assert (incident["kind"], incident["severity"]) == ("prediction", "warning")
    assert '"2"' in incident["summary"]


def test_prediction_baseline_is_fitted_from_the_stream_if_the_reference_has_none():
    reference_events = decode_columns(generate_stationary_stream(8, seed=5))
    columns = add_predictions(generate_stationary_stream())
    columns["prediction"][ONSET_ROW:] **= 2
    runner = LocalRunner(make_config(), reference=fit_reference(lambda: [reference_events], make_config()))
    opened_messages = filter_opened_messages(run_engine(runner, decode_columns(columns)))
    assert [message.data["kind"] for message in opened_messages] == ["prediction"]


def test_version_with_only_out_of_range_predictions_does_not_stop_monitoring():
    columns = generate_stationary_stream(22)
    is_new_version = columns["id"] >= ONSET_ROW
    columns["prediction"] = columns["debt"] + 1e6 * is_new_version
    columns["model_version"] = np.where(is_new_version, "v2", "v1")
    columns["months"][20 * EVENTS_PER_DAY :] *= 1.5
    assert detect_incidents(columns)[-1]["features"][0] == "months"


@pytest.mark.parametrize("broken_value", [0, 0.5, np.nan])
@pytest.mark.parametrize("versions_per_day", [0, 1])
def test_broken_predictions_of_a_new_version_are_critical_at_once(broken_value, versions_per_day):
    columns = add_predictions(generate_stationary_stream(12))
    days = columns["id"] // EVENTS_PER_DAY
    columns["model_version"] = np.char.add("v", (days if versions_per_day else days >= 10).astype(str))
    columns["prediction"][ONSET_ROW : ONSET_ROW + 1000] = broken_value
    opened, resolved = (alert["data"] for alert in run_monitor(columns)[0])
    assert (opened["kind"], opened["severity"]) == ("data_quality", "critical")
    assert opened["model_version"] == columns["model_version"][ONSET_ROW]
    assert columns["ts"][ONSET_ROW] < parse_time(opened["opened"]) < columns["ts"][ONSET_ROW + 100]
    assert parse_time(resolved["resolved"]) < columns["ts"][ONSET_ROW + 1500]


def test_broken_predictions_stay_out_of_the_baseline_of_their_version():
    columns = add_predictions(generate_stationary_stream(22))
    columns["model_version"] = np.where(columns["id"] >= ONSET_ROW, "v2", "v1")
    columns["prediction"][ONSET_ROW : ONSET_ROW + 8 * EVENTS_PER_DAY] = 0
    opened, resolved = (alert["data"] for alert in run_monitor(columns)[0])
    assert opened["summary"].startswith("prediction is stuck at 0")
    assert parse_time(resolved["resolved"]) > columns["ts"][ONSET_ROW + 8 * EVENTS_PER_DAY]
