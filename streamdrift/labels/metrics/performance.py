"""Performance metrics of labeled predictions for any task, and comparisons with other models."""

import numpy as np
from scipy.special import stdtr, stdtrit

from streamdrift.arrays import FloatArray
from streamdrift.config.labels import LabelSettings
from streamdrift.labels.encoding import is_text
from streamdrift.labels.metrics.classification import (
    compute_classification_metrics,
    compute_naive_classification_metrics,
)
from streamdrift.labels.metrics.regression import compute_naive_regression_metrics, compute_regression_metrics
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.labels.task import PredictionTask
from streamdrift.stats.jackknife import MetricValue

_MIN_CHALLENGER_ROWS = 10
_INTERVAL_QUANTILE = 0.975  # for a two-sided 95% interval


def select_scorable(task: PredictionTask, rows: LabeledPredictions) -> LabeledPredictions:
    """Return the rows that have a positive weight, and a prediction and a label that fit ``task``."""
    return rows.filter_rows(task.has_prediction(rows) & task.has_label(rows.label) & (rows.weight > 0))


def compute_performance(
    task: PredictionTask, rows: LabeledPredictions, settings: LabelSettings, *, include_tables: bool = False
) -> list[MetricValue]:
    """Return the metrics of ``rows``, which must be scorable, non-empty and in order of prediction time.

    ``include_tables`` adds a classifier's confusion matrix, class proportions and calibration curve.
    """
    weights = rows.weight.astype(float)
    if task.kind == "regression":
        return compute_regression_metrics(rows.value, rows.label, weights)
    scores = task.get_class_scores(rows)
    targets = task.encode_one_hot(rows.label)
    return compute_classification_metrics(
        task, scores, targets, weights, settings, include_tables=include_tables
    )


def compute_naive_performance(
    task: PredictionTask, rows: LabeledPredictions, settings: LabelSettings
) -> list[MetricValue]:
    """Return ``<metric>_baseline`` for a constant model, and ``<metric>_persistence`` for the last label."""
    weights = rows.weight.astype(float)
    if task.kind == "regression":
        metrics_by_model = compute_naive_regression_metrics(rows.label, weights)
    else:
        actual_classes = task.get_class_indices(rows.label)
        metrics_by_model = compute_naive_classification_metrics(task, actual_classes, weights, settings)
    return [
        MetricValue(f"{result.metric}_{model_name}", result.value, len(rows), note=result.note)
        for model_name, results in metrics_by_model.items()
        for result in results
    ]


def compare_challenger(
    task: PredictionTask, rows: LabeledPredictions, settings: LabelSettings
) -> list[MetricValue]:
    """Test whether the challenger's loss differs from the model's. A negative difference favors it.

    Return no metrics if too few ``rows`` have a challenger's prediction.
    """
    if not rows.challenger.shape[1]:
        return []
    rows = rows.filter_rows(~np.isnan(rows.challenger[:, 0]))
    if len(rows) < _MIN_CHALLENGER_ROWS:
        return []
    differences = _compute_loss_differences(task, rows, settings.threshold)
    return compute_diebold_mariano(np.nan_to_num(differences), rows.weight.astype(float))


def compute_diebold_mariano(differences: FloatArray, weights: FloatArray) -> list[MetricValue]:
    """Return the mean of the loss ``differences`` [row], and its Diebold-Mariano (1995) test.

    The variance is the Newey-West estimate, with the cube root of the row count as the number of lags.
    """
    row_count = len(weights)
    mean = np.average(differences, weights=weights)
    centered = (differences - mean) * weights / weights.mean()
    # The Bartlett kernel estimate equals the variance of moving sums over one more row than there are lags.
    window_size = int(row_count ** (1 / 3)) + 1
    prefix_sums = np.cumsum(np.pad(centered, window_size))
    moving_sums = prefix_sums[window_size:] - prefix_sums[:-window_size]
    standard_error = np.sqrt(np.sum(moving_sums**2) / window_size) / row_count
    margin = stdtrit(row_count - 1, _INTERVAL_QUANTILE) * standard_error
    statistic = mean / standard_error if standard_error > 0 else np.nan
    note = None if standard_error > 0 else "the losses differ by a constant"
    p_value = 2 * stdtr(row_count - 1, -abs(statistic))
    return [
        MetricValue("challenger_loss_difference", mean, row_count, mean - margin, mean + margin),
        MetricValue("diebold_mariano", statistic, row_count, note=note),
        MetricValue("diebold_mariano_p", p_value, row_count, note=note),
    ]


def _compute_loss_differences(task: PredictionTask, rows: LabeledPredictions, threshold: float) -> FloatArray:
    """Return [row]: the challenger's loss minus the model's.

    The loss is the squared error of a regression or a binary probability, and otherwise the 0/1 error.
    """
    challenger = rows.challenger[:, 0]
    if task.kind == "regression":
        differences = (challenger - rows.label) ** 2 - (rows.value - rows.label) ** 2
        return np.where(is_text(challenger), np.nan, differences)
    scores = task.get_class_scores(rows)
    actual_classes = task.get_class_indices(rows.label)
    challenger_classes = task.get_class_indices(challenger)
    if task.kind == "binary" and task.has_probabilities:
        challenger_scores = np.where(is_text(challenger), challenger_classes, challenger)
        return (challenger_scores - actual_classes) ** 2 - (scores[1] - actual_classes) ** 2
    challenger_decisions = challenger >= threshold if task.output_type == "score" else challenger_classes
    model_decisions = task.get_predicted_classes(scores, threshold)
    return 1.0 * (challenger_decisions != actual_classes) - (model_decisions != actual_classes)
