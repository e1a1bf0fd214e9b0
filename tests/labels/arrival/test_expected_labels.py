"""A change in label delays neither causes a retrain request nor suppresses a justified one."""

from dataclasses import replace

import numpy as np
import pytest

from streamdrift.times import DAY, HOUR
from testkit.label_streams import START_TIME
from tests.labels.scenarios import (
    generate_short_stream,
    get_incident_kinds,
    get_retrain_strategies,
    run_with_reference,
)

CHANGE_DAY = 22
CHANGE_TIME = START_TIME + CHANGE_DAY * DAY
NO_LABEL = -1  # as a delay


def draw_long_delays(stream, rng):
    return rng.exponential(5 * DAY, len(stream.time))


def draw_backfill_delays(stream, rng):
    return np.maximum(CHANGE_TIME + 4 * DAY - stream.time, rng.exponential(DAY / 2, len(stream.time)))


def draw_half_missing_delays(stream, rng):
    return np.where(rng.random(len(stream.time)) < 0.5, NO_LABEL, HOUR)


def change_delays(stream, draw_delays, is_affected, baseline_mean_delay=DAY / 2):
    """Return ``stream`` with delays from ``draw_delays`` for the affected rows after ``CHANGE_TIME``."""
    rng = np.random.default_rng(0)
    baseline_delays = rng.exponential(baseline_mean_delay, len(stream.time))
    is_changed = is_affected & (stream.time > CHANGE_TIME)
    return stream.with_label_delays(np.where(is_changed, draw_delays(stream, rng), baseline_delays))


def generate_long_stream(change=None):
    return generate_short_stream(change, days=40, change_day=CHANGE_DAY, per_day=1000)


@pytest.mark.slow
@pytest.mark.parametrize("delayed_class", [0, 1])
@pytest.mark.parametrize("draw_delays", [draw_long_delays, draw_backfill_delays])
def test_delayed_class_withholds_retrain_request(draw_delays, delayed_class):
    stream = generate_long_stream()
    result = run_with_reference(change_delays(stream, draw_delays, stream.label == delayed_class))
    assert result.retrain_requests == []
    assert set(get_incident_kinds(result)) == {"volume"}
    assert result.incidents[0]["retrain"].startswith("withheld: labels are overdue")


@pytest.mark.slow
def test_further_delay_of_slower_class_withholds_retrain_request():
    stream = generate_long_stream()
    mean_delays = np.where(stream.label, HOUR, DAY / 2)
    result = run_with_reference(change_delays(stream, draw_long_delays, stream.label == 0, mean_delays))
    assert set(get_incident_kinds(result)) == {"volume"}
    assert result.retrain_requests == []


@pytest.mark.extended
@pytest.mark.parametrize(("shift", "expected_strategies"), [(0, []), (5, ["recent_only"])])
def test_regression_distinguishes_delayed_high_labels_from_shift(shift, expected_strategies):
    stream = generate_long_stream()
    errors = np.random.default_rng(1).normal(0, 5, len(stream.time))
    predictions = stream.features["x0"]
    labels = predictions + errors + shift * (stream.time > CHANGE_TIME)
    stream = replace(stream, prediction=predictions, label=labels)
    if shift:
        stream = change_delays(stream, draw_half_missing_delays, is_affected=True)
    else:
        stream = change_delays(stream, draw_long_delays, is_affected=errors > 0)
    assert get_retrain_strategies(run_with_reference(stream)) == expected_strategies


@pytest.mark.extended
@pytest.mark.parametrize("draw_delays", [draw_long_delays, draw_half_missing_delays])
@pytest.mark.parametrize(("change", "strategy"), [("concept", "recent_only"), ("prior", "recalibrate")])
def test_drift_requests_retrain_when_all_classes_are_affected_equally(draw_delays, change, strategy):
    stream = change_delays(generate_long_stream(change), draw_delays, is_affected=True)
    assert get_retrain_strategies(run_with_reference(stream)) == [strategy]
