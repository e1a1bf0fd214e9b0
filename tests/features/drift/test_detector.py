"""Each kind of drift opens one incident that describes it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from streamdrift.times import DAY, HOUR, parse_time
from tests.scenarios import (
    ONSET_ROW,
    START_TIME,
    detect_incidents,
    detect_single_incident,
    generate_stationary_stream,
    run_monitor,
)

pytestmark = pytest.mark.slow


def test_stationary_stream_raises_no_incident():
    assert detect_incidents(generate_stationary_stream(30)) == []


def test_step_change_reports_its_onset_and_medians():
    columns = generate_stationary_stream()
    columns["income"][ONSET_ROW:] *= 1.5
    incident = detect_single_incident(columns)
    assert (incident["kind"], incident["features"][0], incident["shape"]) == ("covariate", "income", "sudden")
    assert abs(parse_time(incident["onset"]) - columns["ts"][ONSET_ROW]) < HOUR
    assert incident["summary"].startswith(("income rose: median 49,", "income rose: median 50,"))
    assert {"location", "ks", "psi"} <= {evidence["detector"] for evidence in incident["evidence"]}
    assert sum(incident["distributions"][0]["after"]) == pytest.approx(1, abs=0.001)


@pytest.mark.parametrize("shift", [0.1, -0.1, 0.3])
def test_bounded_feature_shifted_past_its_bounds_is_drift(shift):
    columns = generate_stationary_stream()
    columns["ratio"] = np.random.default_rng(8).random(len(columns["ts"]))
    columns["ratio"][ONSET_ROW:] += shift
    assert detect_single_incident(columns)["kind"] == "covariate"


def test_scale_increase_is_described():
    columns = generate_stationary_stream()
    columns["debt"][ONSET_ROW:] = 10 + 1.5 * (columns["debt"][ONSET_ROW:] - 10)
    assert detect_single_incident(columns)["summary"].startswith("debt spread out")


@pytest.mark.parametrize(
    "draw_values",
    [
        lambda rng, n: rng.uniform(-(3**0.5), 3**0.5, n),
        lambda rng, n: rng.laplace(0, 0.5**0.5, n),
        lambda rng, n: rng.gamma(4, 0.5, n) - 2,
        lambda rng, n: 0.5 * rng.normal(size=n) + 0.75**0.5 * rng.choice([-1, 1], n),
    ],
    ids=["flat", "peaked", "skewed", "bimodal"],
)
def test_shape_change_is_detected_within_500_events(draw_values):
    columns = generate_stationary_stream()
    rng = np.random.default_rng(5)
    row_count = len(columns["ts"])
    columns["x"] = np.r_[rng.normal(size=ONSET_ROW), draw_values(rng, row_count - ONSET_ROW)]
    incident = detect_single_incident(columns)
    assert (incident["kind"], incident["features"][0]) == ("covariate", "x")
    assert parse_time(incident["opened"]) < columns["ts"][ONSET_ROW + 500]


def test_correlation_change_with_constant_marginals_is_detected():
    columns = generate_stationary_stream()
    np.random.default_rng(1).shuffle(columns["debt"][ONSET_ROW:])
    incident = detect_single_incident(columns)
    assert set(incident["features"]) == {"debt", "income"}
    assert "correlation" in incident["summary"]


@pytest.mark.extended
def test_omnibus_test_detects_many_small_shifts():
    columns = generate_stationary_stream()
    rng = np.random.default_rng(2)
    for k in range(40):
        columns[f"x{k}"] = rng.normal(size=len(columns["ts"]))
        columns[f"x{k}"][ONSET_ROW:] += 0.07 * (-1) ** k  # each is below min_effect
    first_day_incidents = [
        alert["data"]
        for alert in run_monitor(columns)[0]
        if 0 < parse_time(alert["time"]) - columns["ts"][ONSET_ROW] < DAY
    ]
    assert "together" in {
        evidence["detector"] for data in first_day_incidents for evidence in data["evidence"]
    }


def test_shift_in_one_segment_is_attributed_to_it():
    columns = generate_stationary_stream()
    columns["months"][ONSET_ROW:] *= np.where(columns["region"][ONSET_ROW:] == "west", 1.6, 1)
    incident = detect_single_incident(columns, fields={"segments": ["region"]})
    assert (incident["features"], incident["segment"]) == (["months"], "region=west")


def test_shift_smaller_than_the_daily_cycle_is_detected():
    columns = generate_stationary_stream()
    columns["load"] = np.random.default_rng(3).normal(size=len(columns["ts"]))
    columns["load"] += 2 * np.sin(2 * np.pi * columns["ts"] / DAY)
    assert detect_incidents(columns) == []
    columns["load"][ONSET_ROW:] += 0.5
    assert detect_single_incident(columns)["features"] == ["load"]


def test_local_time_cycle_follows_daylight_saving_time():
    columns = generate_stationary_stream(20)  # New York moves its clocks on the seventh day
    columns["ts"] += parse_time("2025-02-26") - START_TIME
    local_times = pc.local_timestamp(pa.array(columns["ts"], pa.timestamp("us", "America/New_York")))
    noise = np.random.default_rng(3).normal(size=len(local_times))
    columns["load"] = noise + 3 * np.sin(2 * np.pi * local_times.cast(pa.int64()).to_numpy() / DAY)
    assert detect_incidents(columns) != []
    assert detect_incidents(columns, time={"zone": "America/New_York"}) == []


def test_embedding_shift_is_detected():
    columns = generate_stationary_stream()
    rng = np.random.default_rng(4)
    vectors = rng.normal(size=(len(columns["ts"]), 64))
    vectors[ONSET_ROW:] += 0.3 * rng.normal(size=64)
    columns["embedding"] = pa.FixedSizeListArray.from_arrays(pa.array(vectors.ravel()), 64)
    assert detect_single_incident(columns)["features"] == ["embedding"]


def test_list_item_frequency_increase_is_described():
    columns = generate_stationary_stream()
    rng = np.random.default_rng(5)
    probabilities = np.full((len(columns["ts"]), 3), 0.2)
    probabilities[ONSET_ROW:, 1] = 0.45
    tags = np.array(["new", "sale", "gift"])
    columns["tags"] = pa.array(
        [tags[row].tolist() for row in rng.random(probabilities.shape) < probabilities]
    )
    assert detect_single_incident(columns)["summary"].startswith("tags has sale in")


def test_rare_flag_increase_from_one_to_four_percent_is_detected():
    columns = generate_stationary_stream()
    row_count = len(columns["ts"])
    columns["flag"] = (
        np.random.default_rng(6).random(row_count) < np.where(np.arange(row_count) < ONSET_ROW, 0.01, 0.04)
    ) * 1
    assert detect_single_incident(columns)["features"] == ["flag"]


@pytest.mark.extended
def test_shifts_below_min_effect_raise_no_incident():
    rng = np.random.default_rng(7)
    row_count = 1_200_000
    values = rng.normal(size=(3, row_count)) + np.array([[0.01], [0.01], [0.03]]) * (
        np.arange(row_count) > 200_000
    )
    columns = {
        "ts": START_TIME + np.arange(row_count) * (48 * DAY // row_count),
        **{f"x{k}": column for k, column in enumerate(values)},
    }
    # The default budget allows a false alarm within these 40 days.
    strict_budget = {"false_alarm_every": "1000d"}
    assert detect_incidents(columns, alerts=strict_budget) == []
    assert detect_incidents(columns, alerts={**strict_budget, "min_effect": 0.005})[0]["features"] == ["x2"]


@pytest.mark.extended
@pytest.mark.parametrize("factor", [0.001, 1000])
def test_detection_is_scale_invariant(factor):
    columns = generate_stationary_stream()
    columns["debt"][ONSET_ROW:] += 0.7
    scaled_columns = {**columns, **{name: columns[name] * factor for name in ("income", "debt", "months")}}
    keys = ("kind", "features", "onset", "opened", "evidence")
    assert [detect_single_incident(scaled_columns)[key] for key in keys] == [
        detect_single_incident(columns)[key] for key in keys
    ]
