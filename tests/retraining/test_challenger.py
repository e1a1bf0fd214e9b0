"""Challengers on plain arrays, against the gain of the true relation."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from streamdrift.retraining.challenger import ChallengerRows
from streamdrift.retraining.gain import Gain, measure_gain
from streamdrift.retraining.objectives import ClassificationObjective, RegressionObjective
from streamdrift.retraining.strategy import select_training_plan
from streamdrift.times import HOUR

ROW_COUNT = 4500


def generate_features(seed, row_count=ROW_COUNT):
    rng = np.random.default_rng(seed)
    return rng, rng.normal(size=(row_count, 6)).astype(np.float32)


def make_rows(objective, features, predictions, targets):
    count = len(features)
    scores = objective.convert_to_scores(predictions.reshape(count, -1).astype(float))
    return ChallengerRows(
        HOUR * np.arange(count), np.ones(count), features, scores, 1.0 * targets.reshape(count, -1)
    )


@pytest.mark.parametrize(
    "compute_change",
    [
        lambda x: 0 * x[:, 0],
        lambda x: 1.2 + 0 * x[:, 0],
        lambda x: 1.5 * x[:, 4],
        lambda x: 3.0 * (x[:, 3] > 0.7),
    ],
    ids=["none", "bias", "unused feature", "threshold"],
)
def test_binary_gain_matches_gain_of_true_probabilities(compute_change):
    rng, features = generate_features(0)
    served = expit(features[:, 0])
    true = expit(features[:, 0] + compute_change(features))
    labels = rng.random(ROW_COUNT) < true
    objective = ClassificationObjective()
    gain = measure_gain(objective, make_rows(objective, features, served, labels))
    expected = 1 - np.mean((labels - true) ** 2) / np.mean((labels - served) ** 2)
    assert gain.value == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("outputs_classes", [False, True])
def test_multiclass_gain_matches_gain_of_true_probabilities(outputs_classes):
    rng, features = generate_features(1)
    served = softmax(2 * features[:, :3], axis=1)
    true = softmax(2 * features[:, [0, 1, 5]], axis=1)
    targets = np.eye(3)[(true.cumsum(axis=1) > rng.random((ROW_COUNT, 1))).argmax(axis=1)]
    if outputs_classes:
        served, true = (np.eye(3)[values.argmax(axis=1)] for values in (served, true))
    objective = ClassificationObjective(outputs_classes)
    gain = measure_gain(objective, make_rows(objective, features, served, targets))
    expected = 1 - np.mean((targets - true) ** 2) / np.mean((targets - served) ** 2)
    assert gain.value == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e9])
def test_regression_gain_is_independent_of_unit(unit):
    rng, features = generate_features(2)
    noise = rng.normal(size=ROW_COUNT)
    served = unit * features[:, 0].astype(float)
    labels = served + unit * (features[:, 1] + noise)
    objective = RegressionObjective.from_errors(labels - served)
    gain = measure_gain(objective, make_rows(objective, features, served, labels))
    assert gain.value == pytest.approx(1 - 0.5**0.5, abs=0.03)


def test_correct_model_has_no_significant_gain():
    objective = ClassificationObjective()
    for seed in range(12):
        rng, features = generate_features(seed, row_count=500)
        served = expit(features[:, 0] - 2)
        assert (
            measure_gain(objective, make_rows(objective, features, served, rng.random(500) < served)).low
            < 0.01
        )


def test_interval_covers_true_gain_of_autocorrelated_losses():
    rng = np.random.default_rng(0)
    gains = [
        Gain.from_losses(np.ones(2400), np.repeat(rng.normal(0.9, 0.2, 48), 50), np.ones(2400))
        for _ in range(400)
    ]
    assert np.mean([gain.low <= 0.1 <= gain.high for gain in gains]) == pytest.approx(0.9, abs=0.04)


def test_allowance_is_subtracted_as_a_loss_ratio():
    assert Gain(0.6, 0.0).subtract(Gain(0.5, 0.0)).value == pytest.approx(0.2)
    assert Gain(0.1, 0.01).subtract(Gain(-0.3, 0.2)) == Gain(0.1, 0.01)


def test_interval_is_continuous_at_zero_allowance():
    gain = Gain(0.04, 0.005)
    assert gain.subtract(Gain(1e-5, 0.02)).low == pytest.approx(gain.low, abs=1e-4)


def test_significant_allowance_adds_its_standard_error():
    assert Gain(0.5, 0.0).subtract(Gain(0.5, 0.05)) == Gain(0.0, 0.1)


@pytest.mark.parametrize(
    ("sign", "proposed", "expected"),
    [(-1, "all_data", {"recent_only"}), (1, "recent_only", {"all_data", "recency_weighted"})],
)
def test_clearly_better_strategy_replaces_proposal(sign, proposed, expected):
    rng, features = generate_features(3)
    onset_index = ROW_COUNT - 300
    signal = 3 * np.sin(2 * features[:, 0]) + 3 * (features[:, 1] > 0) * features[:, 2]
    labels = np.where(np.arange(ROW_COUNT) < onset_index, 1, sign) * signal + rng.normal(size=ROW_COUNT)
    objective = RegressionObjective.from_errors(labels)
    rows = make_rows(objective, features, np.zeros(ROW_COUNT), labels)
    assert select_training_plan(objective, rows, onset_index * HOUR, proposed, 0.02).strategy in expected
