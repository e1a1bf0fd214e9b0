from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from streamdrift.backtest.baselines import compute_losses
from streamdrift.backtest.cases import BacktestCase, CaseKind, generate_cases
from streamdrift.backtest.fault_catalog import RowSelection, create_null_fault, create_unit_fault
from streamdrift.backtest.history import BacktestHistory
from streamdrift.backtest.injection import (
    LabelShuffle,
    QuantileShift,
    _stable_argsort,
)
from streamdrift.events.batch import EventBatch
from streamdrift.events.column import Column
from streamdrift.events.schema import FeatureSpec
from streamdrift.labels.task import PredictionTask

EVENT_COUNT = 20_000
LABEL_DELAY = 700


@pytest.fixture(scope="module")
def history():
    """One event per microsecond, with predictions that equal the labels."""
    rng = np.random.default_rng(0)
    normal_values = rng.normal(10, 2, EVENT_COUNT)
    columns = {
        "normal": normal_values,
        "count": rng.poisson(2, EVENT_COUNT),
        "constant": np.ones(EVENT_COUNT),
        "color": rng.choice(["red", "green", "blue"], EVENT_COUNT, p=[0.7, 0.2, 0.1]),
        "vector": (rng.normal(size=(EVENT_COUNT, 3)) * [1, 5, 1]).tolist(),
        "tags": [["a", "b"] if has_tag else ["b"] for has_tag in rng.random(EVENT_COUNT) < 0.2],
    }
    features = {name: Column.from_arrow(pa.array(values)) for name, values in columns.items()}
    labels = Column.from_arrow(pa.array((normal_values > 11).astype(int)))
    times = np.arange(EVENT_COUNT)
    ids = np.arange(1, EVENT_COUNT + 1, dtype=np.uint64)
    events = EventBatch(times, ids, features, {"prediction": labels})
    return BacktestHistory(events, EventBatch(times + LABEL_DELAY, ids, roles={"label": labels}))


def apply_change(history, change, feature_name):
    """Return the column ``feature_name`` after ``change``."""
    return change.apply(history, np.random.default_rng(1)).events.get_feature(feature_name)


def shift_feature(history, feature, size_sd):
    return apply_change(history, QuantileShift(feature, size_sd), feature.name)


def test_quantile_shift_moves_a_normal_feature_by_size_sd(history):
    shift = QuantileShift(FeatureSpec("normal", "numeric"), 0.5)
    shifted = apply_change(history, shift, "normal").to_numbers()
    assert stats.kstest(shifted, stats.norm(11, 2).cdf).statistic < 0.015
    assert np.corrcoef(shifted, history.events.get_feature("normal").to_numbers())[0, 1] > 0.999
    assert shift.describe_effect(history).startswith("mean 10, up by 0.99")


@pytest.mark.parametrize("cardinality", [1, 2, 50, 2**40])
def test_stable_argsort_matches_numpy(cardinality):
    values = (np.random.default_rng(0).integers(cardinality, size=5000) - cardinality // 2) / 3
    assert (_stable_argsort(values) == np.argsort(values, kind="stable")).all()


def test_quantile_shift_of_a_count_uses_only_existing_values(history):
    original = history.events.get_feature("count").to_numbers()
    shifted = shift_feature(history, FeatureSpec("count", "numeric"), 0.3).to_numbers()
    assert set(shifted) <= set(original)
    assert (shifted - original).mean() == pytest.approx(0.3 * original.std(), rel=0.15)


def test_quantile_shift_raises_the_proportion_of_a_category_or_list_item(history):
    expected_proportion = pytest.approx(stats.norm.cdf(stats.norm.ppf(0.2) + 0.5), abs=0.01)
    colors = shift_feature(history, FeatureSpec("color", "categorical"), 0.5).to_categories()
    assert np.mean(colors.values.take(colors.codes).to_numpy(False) == "green") == expected_proportion
    tags = shift_feature(history, FeatureSpec("tags", "list"), 0.5)
    assert np.mean(tags.get_list_lengths() == 2) == expected_proportion


def test_quantile_shift_moves_a_vector_along_its_first_principal_component(history):
    vectors = shift_feature(history, FeatureSpec("vector", "vector", 3), 0.5).to_vectors(3)
    np.testing.assert_allclose(np.abs(vectors.mean(axis=0)), [0, 2.5, 0], atol=0.15)


def test_unit_scaling_multiplies_every_value(history):
    original = history.events.get_feature("normal").to_numbers()
    scaled = apply_change(history, create_unit_fault("normal", 12), "normal").to_numbers()
    np.testing.assert_allclose(scaled, 12 * original)


def test_null_injection_replaces_only_its_proportion_of_values(history):
    original = history.events.get_feature("normal").to_numbers()
    fault = replace(create_null_fault("normal"), selection=RowSelection(0.1))
    modified = apply_change(history, fault, "normal").to_numbers()
    assert np.isnan(modified).mean() == pytest.approx(0.1, abs=0.01)
    assert (modified == original)[~np.isnan(modified)].all()


def test_label_shuffle_raises_the_loss_only_after_the_label_delay(history):
    case = BacktestCase(CaseKind.CONCEPT, "", 5000, 15_000, change=LabelShuffle(0.5))
    shuffled_labels = case.build_modified_history(history).labels
    original_labels = history.select_time_range(5000, 15_000).labels
    assert np.array_equal(shuffled_labels.time, original_labels.time)
    assert shuffled_labels.label.to_numbers().sum() == original_labels.label.to_numbers().sum()

    task = PredictionTask("binary", "class", ("0", "1"))
    losses = compute_losses(BacktestHistory(history.events, shuffled_labels), task)
    error_times = losses.times[losses.columns["loss"] > 0]
    assert 5000 + LABEL_DELAY <= error_times.min() < 5050 + LABEL_DELAY
    positive_rate = stats.norm.sf(0.5)
    expected_error_rate = 0.5 * 2 * positive_rate * (1 - positive_rate)
    assert len(error_times) / (10_000 - LABEL_DELAY) == pytest.approx(expected_error_rate, abs=0.02)


def test_generate_cases_skips_inapplicable_changes(history):
    features = [FeatureSpec("constant", "numeric"), FeatureSpec("color", "categorical")]
    kinds = (CaseKind.SHIFT, CaseKind.UNIT, CaseKind.CONCEPT)
    for seed in range(10):
        cases = generate_cases(
            kinds, history, features, 0, EVENT_COUNT, label_delay=None, shift_sd=0.5, seed=seed
        )
        assert [(case.kind, case.feature) for case in cases] == [(CaseKind.SHIFT, "color")]
