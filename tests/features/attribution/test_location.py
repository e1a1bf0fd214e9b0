"""The slice, affected fraction, examples and importance, against the faults and models that made the rows."""

from dataclasses import replace

import numpy as np
import pytest

from streamdrift.features.attribution.change import get_feature_signal, locate_change
from streamdrift.features.attribution.importance import estimate_importance, measure_prediction_change
from streamdrift.sketches.row_sample import RowSample, SampleColumn, mix_bits

CATEGORY_NAMES = dict(enumerate(["a0", "a1", "a2", "a3", "a4", "de", "fr", "it"]))
COLUMNS = [
    SampleColumn(name, name in ("app", "country"))
    for name in ("fare", "distance", "age", "seats", "hour", "app", "country")
]
FARE, DISTANCE, AGE, SEATS, HOUR, APP, COUNTRY = range(len(COLUMNS))


def build_sample(values, predictions=None):
    rows = np.arange(len(values))
    predictions = np.full(len(rows), np.nan) if predictions is None else predictions
    no_entities = np.zeros(len(rows), np.uint64)
    values, predictions = values.astype(np.float32), predictions.astype(np.float32)
    return RowSample(rows, mix_bits(rows), values, predictions, no_entities, CATEGORY_NAMES)


def generate_trips(row_count, seed):
    """``fare`` follows ``distance`` closely, and ``hour`` follows the time."""
    rng = np.random.default_rng(seed)
    distance = rng.lognormal(size=row_count)
    columns = [
        3 + 2 * distance * rng.lognormal(sigma=0.15, size=row_count),
        distance,
        np.floor(rng.uniform(20, 70, row_count)),
        rng.integers(1, 5, row_count),
        np.arange(row_count) * 24 // row_count,
        rng.integers(0, 4, row_count),
        rng.integers(5, 8, row_count),
    ]
    return build_sample(np.column_stack(columns))


def locate_fault(window, features=("fare",), **options):
    baseline = generate_trips(3000, seed=100)
    signal = get_feature_signal(baseline, window, COLUMNS, features)
    return locate_change(baseline, window, COLUMNS, signal, **options)


FAULTS = {
    "null": lambda fares: np.nan,
    "unit": lambda fares: fares * 1000,
    "default": lambda fares: 5.0,
    "offset": lambda fares: fares + 8,
}
SLICES = {
    "app=a3": lambda values: values[:, APP] == 3,
    "app=a3 & country=fr": lambda values: (values[:, APP] == 3) & (values[:, COUNTRY] == 6),
    "seats=2": lambda values: values[:, SEATS] == 2,
    None: lambda values: np.random.default_rng(0).random(len(values)) < 0.3,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("segment", SLICES)
def test_fault_is_located(fault, segment):
    window = generate_trips(1500, seed=1)
    is_affected = SLICES[segment](window.values)
    window.values[is_affected, FARE] = FAULTS[fault](window.values[is_affected, FARE])
    location = locate_fault(window)
    assert location.segment == segment
    assert location.affected_fraction == pytest.approx(is_affected.mean(), rel=0.25)
    assert len(location.example_rows) == 10
    # An offset in scattered rows leaves values that other rows have too.
    assert is_affected[location.example_rows].sum() >= (7 if (fault, segment) == ("offset", None) else 10)


def test_numeric_range_is_named_by_a_threshold():
    window = generate_trips(1500, seed=2)
    window.values[window.values[:, AGE] < 30, FARE] = np.nan
    assert locate_fault(window).segment in ("age<29", "age<30")


def test_category_that_the_baseline_lacks_is_named():
    window = generate_trips(1500, seed=3)
    window.values[::7, APP] = 4
    window.values[::7, FARE] *= 100
    assert locate_fault(window).segment == "app=a4"
    assert locate_fault(window, excluded_features=["app"]).segment is None


def test_broken_relation_is_located():
    window = generate_trips(3000, seed=4)
    rows = np.flatnonzero(window.values[:, APP] == 1)
    window.values[rows, FARE] = window.values[rows[::-1], FARE]
    assert locate_fault(window) is None
    assert locate_fault(window, ("fare", "distance")).segment == "app=a1"


@pytest.mark.parametrize("factor", [1.2, 2.2, 10])
def test_change_in_all_rows_is_not_attributed_to_a_correlated_feature(factor):
    window = generate_trips(3000, seed=5)
    window.values[:, FARE] *= factor
    assert locate_fault(window).segment is None


@pytest.mark.parametrize("segment", [None, "app=a3"])
def test_fault_in_a_part_of_the_window_is_not_attributed_to_the_hour(segment):
    window = generate_trips(3000, seed=6)
    is_affected = (window.values[:, HOUR] >= 18) & (window.values[:, APP] == 3 if segment else True)
    window.values[is_affected, FARE] = np.nan
    assert locate_fault(window).segment == segment


def test_second_broken_feature_is_not_a_slice():
    window = generate_trips(1500, seed=7)
    window.values[::4, [FARE, AGE]] *= 100
    assert locate_fault(window).segment is None


@pytest.mark.slow
def test_few_scattered_faults_and_unchanged_rows_have_no_slice():
    for seed in range(30):
        window = generate_trips(400, seed)
        assert locate_fault(window) is None
        window.values[np.random.default_rng(seed).choice(400, 5, replace=False), FARE] = np.nan
        assert locate_fault(window).segment is None


def test_importance_of_500_features_matches_the_terms_of_the_model():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(2000, 500))
    values[:, 1] = 0.9 * values[:, 7] + 0.44 * values[:, 1]  # correlated with an input, but unused
    values[:, 499] = rng.integers(0, 6, len(values))
    terms = {7: 2 * values[:, 7], 300: np.abs(values[:, 300]), 499: 2.0 * (values[:, 499] == 3)}
    columns = [SampleColumn(f"x{index}", index == 499) for index in range(500)]
    importance = estimate_importance(build_sample(values, sum(terms.values())), columns)
    total_deviation = sum(term.std() for term in terms.values())
    expected = [terms[index].std() / total_deviation if index in terms else 0 for index in range(500)]
    assert list(importance.values()) == pytest.approx(expected, abs=0.04)


def test_importance_of_a_multiclass_model_ignores_the_order_of_the_classes():
    rows = generate_trips(2000, seed=8)
    classes = np.array([2, 0, 1, 0], np.float32)[rows.values[:, APP].astype(int)]
    assert estimate_importance(replace(rows, predictions=classes), COLUMNS, is_multiclass=True)["app"] == 1


@pytest.mark.parametrize("predictions", [np.full(2000, np.nan), np.ones(2000), np.sin(np.arange(2000) ** 2)])
def test_importance_is_unknown_without_predictions_that_the_features_explain(predictions):
    assert (
        estimate_importance(build_sample(generate_trips(2000, seed=9).values, predictions), COLUMNS) is None
    )


def test_prediction_change_is_in_standard_deviations():
    rng = np.random.default_rng(0)
    baseline, unchanged, shifted, short = (
        build_sample(np.zeros((row_count, 1)), rng.normal(mean, 2, row_count))
        for mean, row_count in ((0, 4000), (0, 4000), (-1, 4000), (9, 10))
    )
    assert measure_prediction_change(baseline, shifted) == pytest.approx(-0.5, abs=0.07)
    assert measure_prediction_change(baseline, unchanged) == 0
    assert measure_prediction_change(baseline, short) is None


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["null", "offset"])
@pytest.mark.parametrize("segment", SLICES)
def test_fault_is_located_among_200_columns(fault, segment):
    extra_columns = [SampleColumn(f"noise_{index}", index < 20) for index in range(200 - len(COLUMNS))]
    samples = []
    for row_count, seed in ((3000, 100), (1500, 1)):
        noise = np.random.default_rng(seed + 1).normal(size=(row_count, len(extra_columns)))
        noise[:, :20] = np.floor(np.abs(2 * noise[:, :20])) % 5
        samples.append(build_sample(np.column_stack([generate_trips(row_count, seed).values, noise])))
    baseline, window = samples
    is_affected = SLICES[segment](window.values)
    window.values[is_affected, FARE] = FAULTS[fault](window.values[is_affected, FARE])
    columns = COLUMNS + extra_columns
    signal = get_feature_signal(baseline, window, columns, ["fare"])
    assert locate_change(baseline, window, columns, signal).segment == segment
