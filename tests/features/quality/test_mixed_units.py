"""A fraction of values in another unit is a data fault. Drift that resembles it stays drift."""

import re

import numpy as np
import pytest
from scipy.special import expit, ndtr

from tests.scenarios import ONSET_ROW, generate_stationary_stream, run_monitor, sample_row_indices

FEATURE_TRANSFORMS = {
    "log-normal": lambda z_scores: np.rint(50_000 * np.exp(0.4 * z_scores)),
    "skewed": lambda z_scores: 50 * np.exp(0.7 * z_scores),
    "normal": lambda z_scores: 45 + 10 * z_scores,
    "count": lambda z_scores: np.rint(30 + 5.5 * z_scores),
    "bounded": lambda z_scores: expit(0.5 + 0.8 * z_scores),
    "often zero": lambda z_scores: np.where(np.arange(len(z_scores)) % 3, 100 * np.exp(0.5 * z_scores), 0),
    "uniform": ndtr,
}
DRIFT_TRANSFORMS = {
    "shift": lambda z_scores, rng: z_scores - 1.5,
    "spread": lambda z_scores, rng: 1.5 * z_scores,
    "heavier tails": lambda z_scores, rng: rng.standard_t(5, len(z_scores)),
    "longer lower half": lambda z_scores, rng: np.where(z_scores < 0, 2.2 * z_scores, z_scores),
    "longer lower tail": lambda z_scores, rng: (
        z_scores - (rng.random(len(z_scores)) < 0.2) * rng.exponential(1.5, len(z_scores))
    ),
    "gradual": lambda z_scores, rng: z_scores - np.linspace(0, 3, len(z_scores)),
    "small population": lambda z_scores, rng: z_scores - 2.5 * (rng.random(len(z_scores)) < 0.1),
    "large population": lambda z_scores, rng: z_scores + 2 * (rng.random(len(z_scores)) < 0.4),
}


def generate_feature_stream(feature, drift=None):
    columns = generate_stationary_stream(12)
    rng = np.random.default_rng(2)
    z_scores = rng.normal(size=len(columns["ts"]))
    if drift:
        z_scores[ONSET_ROW:] = DRIFT_TRANSFORMS[drift](z_scores[ONSET_ROW:], rng)
    return {
        "id": columns["id"],
        "ts": columns["ts"],
        "region": columns["region"],
        "x": FEATURE_TRANSFORMS[feature](z_scores),
    }


def collect_incident_updates(columns, **settings):
    return [alert["data"] for alert in run_monitor(columns, **settings)[0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("feature", "factor", "fraction"),
    [
        ("log-normal", 1 / 12, 0.05),
        ("log-normal", 1 / 12, 0.4),
        ("log-normal", 1 / 12, 0.9),
        ("skewed", 12, 0.4),
        ("skewed", 1 / 100, 0.2),
        ("normal", 1 / 12, 0.2),
        ("bounded", 1 / 12, 0.3),
        ("often zero", 1 / 100, 0.2),
        ("uniform", 1 / 100, 0.4),
    ],
)
def test_mixed_units_report_their_fraction_and_factor(feature, factor, fraction):
    columns = generate_feature_stream(feature)
    columns["x"][sample_row_indices(columns, fraction)] *= factor
    last_incident = collect_incident_updates(columns)[-1]
    assert last_incident["kind"] == "data_quality"
    summary_match = re.search(r"about ([\d.]+)% of values are about (1/)?([\d,.]+)", last_incident["summary"])
    assert summary_match, last_incident["summary"]
    assert float(summary_match[1]) / 100 == pytest.approx(fraction, rel=0.3)
    assert float(summary_match[3].replace(",", "")) ** (-1 if summary_match[2] else 1) == pytest.approx(
        factor, rel=0.3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("feature", "factor", "fraction"),
    [("log-normal", 12, 0.4), ("log-normal", 1000, 0.1), ("count", 1 / 12, 0.2), ("count", 100, 0.6)],
)
def test_mixed_units_first_reported_as_outliers_stay_a_fault(feature, factor, fraction):
    columns = generate_feature_stream(feature)
    columns["x"][sample_row_indices(columns, fraction)] *= factor
    assert collect_incident_updates(columns)[-1]["kind"] == "data_quality"


def test_unit_change_in_one_segment_is_attributed_to_it():
    columns = generate_feature_stream("log-normal")
    columns["x"][ONSET_ROW:][columns["region"][ONSET_ROW:] == "west"] /= 12
    last_incident = collect_incident_updates(columns, fields={"segments": ["region"]})[-1]
    assert (last_incident["kind"], last_incident["segment"]) == ("data_quality", "region=west")


@pytest.mark.extended
@pytest.mark.parametrize("drift", DRIFT_TRANSFORMS)
@pytest.mark.parametrize("feature", ["log-normal", "skewed", "bounded"])
def test_drift_resembling_mixed_units_is_covariate(feature, drift):
    assert {alert["kind"] for alert in collect_incident_updates(generate_feature_stream(feature, drift))} == {
        "covariate"
    }


def test_heavier_lower_tail_is_not_a_unit_change():
    columns = generate_feature_stream("often zero")
    rows = sample_row_indices(columns, 0.2)
    columns["x"][rows] *= np.exp(-np.random.default_rng(3).exponential(1.5, len(rows)))
    assert not any("unit" in alert["summary"] for alert in collect_incident_updates(columns))
