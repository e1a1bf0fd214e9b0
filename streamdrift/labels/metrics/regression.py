"""Weighted regression metrics with confidence intervals. Arrays are [row], in order of prediction time."""

import numpy as np

from streamdrift.arrays import FloatArray
from streamdrift.stats.jackknife import (
    JackknifeReplicates,
    MetricValue,
    assign_blocks,
    compute_replicate_sums,
    sum_by_group,
    summarize_replicates,
)

_NORMAL_QUANTILE = 1.96  # for a two-sided 95% interval
_UNDEFINED_REASONS = {
    "mape": "every label is 0",
    "r2": "the labels do not vary",
    "spearman": "the labels or the predictions do not vary",
    "durbin_watson": "there is no error",
}


@np.errstate(all="ignore")
def compute_regression_metrics(
    predicted: FloatArray, actual: FloatArray, weights: FloatArray
) -> list[MetricValue]:
    """Return the metrics. ``bias`` is the mean of ``predicted - actual``, and ``mape`` omits labels of 0."""
    row_count = len(weights)
    blocks = assign_blocks(row_count)
    total_weight = compute_replicate_sums(blocks, weights)

    def compute_mean(values: FloatArray) -> JackknifeReplicates:
        return compute_replicate_sums(blocks, weights * values) / total_weight

    def compute_covariance(first: FloatArray, second: FloatArray) -> JackknifeReplicates:
        # Shifting avoids catastrophic cancellation, and makes the result exactly 0 for a constant.
        first = first - first[0]
        second = second - second[0]
        return compute_mean(first * second) - compute_mean(first) * compute_mean(second)

    errors = predicted - actual
    absolute_errors = np.abs(errors)
    mean_squared_error = compute_mean(errors**2)
    is_nonzero = actual != 0
    relative_errors = np.where(is_nonzero, absolute_errors / np.abs(actual), 0)
    predicted_ranks = _compute_weighted_ranks(predicted, weights)
    actual_ranks = _compute_weighted_ranks(actual, weights)
    predicted_rank_variance = compute_covariance(predicted_ranks, predicted_ranks)
    actual_rank_variance = compute_covariance(actual_ranks, actual_ranks)
    rank_covariance = compute_covariance(predicted_ranks, actual_ranks)
    squared_step_sum = compute_replicate_sums(blocks, np.diff(errors, prepend=errors[0]) ** 2)
    metrics = {
        "mae": compute_mean(absolute_errors),
        "rmse": np.sqrt(mean_squared_error),
        "mape": compute_mean(relative_errors) / compute_mean(is_nonzero.astype(float)),
        "r2": 1 - mean_squared_error / compute_covariance(actual, actual),
        "bias": compute_mean(errors),
        "spearman": rank_covariance / np.sqrt(predicted_rank_variance * actual_rank_variance),
        "durbin_watson": squared_step_sum / compute_replicate_sums(blocks, errors**2),
    }
    return [
        *summarize_replicates(metrics, row_count, _UNDEFINED_REASONS),
        _compute_loss_p95(absolute_errors, weights),
        MetricValue("loss_max", absolute_errors.max(), row_count),
    ]


def compute_naive_regression_metrics(actual: FloatArray, weights: FloatArray) -> dict[str, list[MetricValue]]:
    """Return the metrics of two models that ignore the inputs.

    ``"baseline"`` predicts the mean of ``actual``, and ``"persistence"`` the previous label.
    """
    constant_predictions = np.full(len(actual), np.average(actual, weights=weights))
    metrics_by_model = {"baseline": compute_regression_metrics(constant_predictions, actual, weights)}
    if weights[1:].any():
        metrics_by_model["persistence"] = compute_regression_metrics(actual[:-1], actual[1:], weights[1:])
    return metrics_by_model


def _compute_weighted_ranks(values: FloatArray, weights: FloatArray) -> FloatArray:
    """Return mid-ranks: ties get their mean rank, and a row of weight 2 occupies two ranks."""
    value_indices = np.unique(values, return_inverse=True)[1]
    value_weights = sum_by_group(value_indices, weights)
    return (value_weights.cumsum() - value_weights / 2)[value_indices]


def _compute_loss_p95(losses: FloatArray, weights: FloatArray) -> MetricValue:
    """Return the 95th percentile of ``losses``, with the binomial confidence interval of its rank."""
    margin = _NORMAL_QUANTILE * np.sqrt(0.95 * 0.05 * np.sum(weights**2)) / weights.sum()
    levels = np.clip([0.95, 0.95 - margin, 0.95 + margin], 0, 1)
    quantile_weights = None if np.ptp(weights) == 0 else weights
    value, low, high = np.quantile(losses, levels, method="inverted_cdf", weights=quantile_weights)
    return MetricValue("loss_p95", value, len(losses), low, high)
