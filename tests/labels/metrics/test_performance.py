"""Compares the label pipeline's performance metrics with scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.calibration import calibration_curve

from streamdrift.config.labels import LabelSettings
from streamdrift.labels.metrics.classification import compute_classification_metrics
from streamdrift.labels.metrics.performance import compute_diebold_mariano
from streamdrift.labels.task import PredictionTask
from streamdrift.times import from_datetime
from tests.labels.scenarios import make_table, run_as_warmup

ROW_COUNT = 900
EVENT_SECONDS = np.linspace(0, 0.9, ROW_COUNT)  # all in one period


def get_metric_values(result, segment=None):
    """Return the only period's values, keyed by metric name or by ``(metric name, feature)``."""
    rows = [row for row in result.metrics.to_pylist() if row["segment"] == segment]
    assert len({row["start"] for row in rows}) == 1
    return {
        row["metric"] if row["feature"] is None else (row["metric"], row["feature"]): row["value"]
        for row in rows
    }


def assert_metrics_match(actual, expected):
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-5, abs=1e-7)


def generate_binary_sample(decimals=6):
    """Return miscalibrated probabilities, rounded to ``decimals``, and their labels."""
    rng = np.random.default_rng(1)
    log_odds = rng.normal(-1, 1.5, ROW_COUNT)
    labels = (rng.random(ROW_COUNT) < expit(0.7 * log_odds)).astype(int)
    return expit(log_odds).round(decimals).clip(0.001, 0.999), labels


@pytest.fixture(params=["unweighted", "weighted"])
def weights(request):
    if request.param == "weighted":
        return np.random.default_rng(0).choice([0.5, 1, 8], ROW_COUNT)
    return np.ones(ROW_COUNT)


@pytest.mark.parametrize("decimals", [6, 1])
def test_binary_metrics_match_scikit_learn(weights, decimals):
    scores, labels = generate_binary_sample(decimals)
    events = make_table(EVENT_SECONDS, x=scores, prediction=scores, label=labels, weight=weights)
    business_values = {"1": {"1": 100, "0": -40}, "0": {"1": -5}}
    result = run_as_warmup(events, labels={"threshold": 0.35, "values": business_values})
    predicted = (scores >= 0.35).astype(int)
    constant_scores = np.full(ROW_COUNT, np.average(labels, weights=weights))
    confusion = metrics.confusion_matrix(labels, predicted, sample_weight=weights)
    expected = {
        "accuracy": metrics.accuracy_score(labels, predicted, sample_weight=weights),
        "precision": metrics.precision_score(labels, predicted, sample_weight=weights),
        "recall": metrics.recall_score(labels, predicted, sample_weight=weights),
        "f1": metrics.f1_score(labels, predicted, sample_weight=weights),
        "f1_macro": metrics.f1_score(labels, predicted, average="macro", sample_weight=weights),
        "f1_weighted": metrics.f1_score(labels, predicted, average="weighted", sample_weight=weights),
        "auc": metrics.roc_auc_score(labels, scores, sample_weight=weights),
        "pr_auc": metrics.average_precision_score(labels, scores, sample_weight=weights),
        "log_loss": metrics.log_loss(labels, scores, sample_weight=weights),
        "brier": metrics.brier_score_loss(labels, scores, sample_weight=weights),
        "business_value": np.sum(confusion * [[0, -5], [-40, 100]]) / weights.sum(),
        **{("confusion", f"{i} -> {j}"): confusion[i, j] for i in (0, 1) for j in (0, 1)},
        "accuracy_baseline": metrics.accuracy_score(labels, np.zeros(ROW_COUNT), sample_weight=weights),
        "log_loss_baseline": metrics.log_loss(labels, constant_scores, sample_weight=weights),
        "accuracy_persistence": metrics.accuracy_score(labels[1:], labels[:-1], sample_weight=weights[1:]),
        "f1_persistence": metrics.f1_score(labels[1:], labels[:-1], sample_weight=weights[1:]),
    }
    assert_metrics_match(get_metric_values(result), expected)


def test_calibration_curve_and_error_match_scikit_learn():
    scores, labels = generate_binary_sample()
    events = make_table(EVENT_SECONDS, x=scores, prediction=scores, label=labels)
    actual = get_metric_values(run_as_warmup(events))
    observed, predicted = calibration_curve(labels, scores, n_bins=10, strategy="uniform")
    for name, expected in (("calibration_observed", observed), ("calibration_predicted", predicted)):
        assert [value for key, value in actual.items() if key[0] == name] == pytest.approx(expected)
    bin_counts = np.histogram(scores, np.linspace(0, 1, 11))[0]
    expected_error = np.average(np.abs(observed - predicted), weights=bin_counts)
    assert actual["calibration_error"] == pytest.approx(expected_error)


@pytest.mark.parametrize("output_format", ["map", "list", "class"])
def test_multiclass_metrics_match_scikit_learn(weights, output_format):
    rng = np.random.default_rng(2)
    classes = np.array(["ant", "bee", "fly", "wasp"])
    scores = softmax(rng.normal(0, 1.5, (ROW_COUNT, 4)), axis=1)
    labels = classes[(rng.random(ROW_COUNT)[:, None] > scores.cumsum(axis=1)).sum(axis=1)]
    predicted = classes[scores.argmax(axis=1)]
    outputs_by_format = {
        "map": [dict(zip(classes, row, strict=True)) for row in scores],
        "list": list(scores),
        "class": predicted,
    }
    outputs = outputs_by_format[output_format]
    events = make_table(EVENT_SECONDS, x=scores[:, 0], prediction=outputs, label=labels, weight=weights)
    actual = get_metric_values(run_as_warmup(events))
    confusion = metrics.confusion_matrix(labels, predicted, sample_weight=weights)
    expected = {
        "accuracy": metrics.accuracy_score(labels, predicted, sample_weight=weights),
        "precision": metrics.precision_score(labels, predicted, average="macro", sample_weight=weights),
        "recall": metrics.recall_score(labels, predicted, average="macro", sample_weight=weights),
        "f1_macro": metrics.f1_score(labels, predicted, average="macro", sample_weight=weights),
        "f1_weighted": metrics.f1_score(labels, predicted, average="weighted", sample_weight=weights),
        ("confusion", "bee -> wasp"): confusion[1, 3],
    }
    if output_format == "class":
        assert "auc" not in actual
    else:
        one_hot_labels = labels[:, None] == classes
        expected["auc"] = metrics.roc_auc_score(labels, scores, multi_class="ovr", sample_weight=weights)
        expected["pr_auc"] = metrics.average_precision_score(one_hot_labels, scores, sample_weight=weights)
        expected["log_loss"] = metrics.log_loss(labels, scores, sample_weight=weights)
        expected["brier"] = metrics.brier_score_loss(labels, scores, sample_weight=weights)
    assert_metrics_match(actual, expected)


def test_regression_metrics_match_scikit_learn(weights):
    rng = np.random.default_rng(3)
    labels = rng.gamma(4, 25, ROW_COUNT).round() + 1e6
    predicted = (labels + rng.normal(3, 20, ROW_COUNT)).round()
    events = make_table(EVENT_SECONDS, x=predicted, prediction=predicted, label=labels, weight=weights)
    errors = predicted - labels
    repeats = (2 * weights).astype(int)  # SciPy's Spearman correlation takes no weights
    constant = np.full(ROW_COUNT, np.average(labels, weights=weights))
    expected = {
        "mae": metrics.mean_absolute_error(labels, predicted, sample_weight=weights),
        "rmse": metrics.root_mean_squared_error(labels, predicted, sample_weight=weights),
        "mape": metrics.mean_absolute_percentage_error(labels, predicted, sample_weight=weights),
        "r2": metrics.r2_score(labels, predicted, sample_weight=weights),
        "bias": np.average(errors, weights=weights),
        "spearman": stats.spearmanr(np.repeat(predicted, repeats), np.repeat(labels, repeats)).statistic,
        "durbin_watson": np.sum(np.diff(errors) ** 2) / np.sum(errors**2),
        "loss_p95": float(np.quantile(np.abs(errors), 0.95, weights=weights, method="inverted_cdf")),
        "loss_max": metrics.max_error(labels, predicted),
        "mae_baseline": metrics.mean_absolute_error(labels, constant, sample_weight=weights),
        "rmse_persistence": metrics.root_mean_squared_error(
            labels[1:], labels[:-1], sample_weight=weights[1:]
        ),
    }
    assert_metrics_match(get_metric_values(run_as_warmup(events)), expected)


def test_metrics_are_reported_per_segment_and_version():
    scores, labels = generate_binary_sample()
    regions = np.resize(["north", "south", "south"], ROW_COUNT)
    versions = np.resize(["v1", "v2"], ROW_COUNT)
    events = make_table(
        EVENT_SECONDS, region=regions, prediction=scores, label=labels, model_version=versions
    )
    result = run_as_warmup(events, fields={"segments": ["region"]})
    for segment, mask in (("region=north", regions == "north"), ("model_version=v2", versions == "v2")):
        expected_auc = metrics.roc_auc_score(labels[mask], scores[mask])
        assert get_metric_values(result, segment)["auc"] == pytest.approx(expected_auc)


def test_periods_are_assigned_by_prediction_time():
    rng = np.random.default_rng(4)
    scores = rng.random(6000)
    labels = rng.integers(0, 2, 6000)
    ids = np.arange(6000)
    events = make_table(ids * 10, id=ids, x=scores, prediction=scores)
    label_table = make_table(ids * 10 + rng.exponential(50_000, 6000), id=ids, label=labels)
    rows = run_as_warmup(events, label_table).get_metric_rows("auc")
    times = events["ts"].to_numpy().astype(np.int64)
    assert sum(row["events"] for row in rows) == 6000
    for row in rows:
        in_period = (times >= from_datetime(row["start"])) & (times < from_datetime(row["end"]))
        assert row["value"] == pytest.approx(metrics.roc_auc_score(labels[in_period], scores[in_period]))


def test_single_class_yields_null_auc_with_note_and_valid_accuracy():
    scores, _ = generate_binary_sample()
    events = make_table(EVENT_SECONDS, x=scores, prediction=scores, label=np.zeros(ROW_COUNT, int))
    result = run_as_warmup(events)
    (auc_row,) = result.get_metric_rows("auc")
    assert (auc_row["value"], auc_row["note"]) == (None, "the labels hold only one class")
    assert get_metric_values(result)["accuracy"] == pytest.approx(np.mean(scores < 0.5))


def test_confidence_intervals_have_95_percent_coverage():
    task = PredictionTask("binary", "probability", ("0", "1"))
    rng = np.random.default_rng(5)

    def simulate_metrics(row_count):
        probabilities = expit(rng.normal(-1, 1.5, row_count))
        is_positive = rng.random(row_count) < probabilities
        scores = np.stack([1 - probabilities, probabilities])
        targets = np.stack([~is_positive, is_positive]) * 1.0
        results = compute_classification_metrics(task, scores, targets, np.ones(row_count), LabelSettings())
        # The calibration error is biased upward.
        return [result for result in results if result.metric != "calibration_error"]

    true_values = [result.value for result in simulate_metrics(400_000)]
    is_covered = [
        [m.low <= value <= m.high for m, value in zip(simulate_metrics(1000), true_values, strict=True)]
        for _ in range(300)
    ]
    assert np.mean(is_covered, axis=0) == pytest.approx(0.95, abs=0.04)


def test_diebold_mariano_uses_newey_west_variance():
    differences = np.convolve(np.random.default_rng(6).normal(0.02, 1, 1002), np.ones(3), "valid")
    centered = differences - differences.mean()
    max_lag = 9
    variance = sum(
        (1 - abs(lag) / (max_lag + 1)) * centered[abs(lag) :] @ centered[: 1000 - abs(lag)]
        for lag in range(-max_lag, max_lag + 1)
    )
    statistic = differences.mean() / np.sqrt(variance / 1000**2)
    actual = {result.metric: result.value for result in compute_diebold_mariano(differences, np.ones(1000))}
    expected = {"diebold_mariano": statistic, "diebold_mariano_p": 2 * stats.t.sf(abs(statistic), 999)}
    assert_metrics_match(actual, expected)


def test_better_challenger_has_significantly_lower_loss():
    scores, labels = generate_binary_sample()
    challenger_scores = (scores + labels) / 2
    events = make_table(EVENT_SECONDS, x=scores, prediction=scores, label=labels, next=challenger_scores)
    actual = get_metric_values(run_as_warmup(events, fields={"challenger": "next"}))
    difference = metrics.brier_score_loss(labels, challenger_scores) - metrics.brier_score_loss(
        labels, scores
    )
    assert_metrics_match(actual, {"challenger_loss_difference": difference})
    assert actual["diebold_mariano_p"] < 1e-6
