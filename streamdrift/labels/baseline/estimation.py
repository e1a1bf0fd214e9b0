"""Estimates a period's performance and class proportions before its labels arrive.

The two estimates make opposite assumptions. Both fail under concept drift, which only labels can reveal.

* Performance assumes covariate shift: P(label | prediction) is as in the baseline.
* The class proportions assume label shift: P(prediction | label) is as in the baseline.
"""

import numpy as np

from streamdrift.config.labels import LabelSettings
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.baseline.outcome_model import ClassificationOutcomeModel
from streamdrift.labels.metrics.classification import compute_classification_metrics
from streamdrift.labels.tables import Predictions
from streamdrift.stats.jackknife import (
    MetricValue,
    assign_blocks,
    build_metric_value,
    compute_margins,
    compute_replicate_sums,
)

ESTIMATED_METRICS = (
    "auc",
    "pr_auc",
    "accuracy",
    "precision",
    "recall",
    "f1",
    "log_loss",
    "brier",
    "business_value",
    "mae",
)

_MAX_SAMPLE_ROWS = 4096  # predictions from which the confidence intervals are estimated
_MIN_SINGULAR_VALUE = 0.02  # a confusion matrix with a smaller one is too ill-conditioned to invert


def estimate_performance(
    versions: list[tuple[ModelBaseline, Predictions]], settings: LabelSettings
) -> list[MetricValue]:
    """Return the expected ``ESTIMATED_METRICS`` over all ``versions``, and a classifier's class proportions.

    ``versions`` holds each model version's baseline and predictions. The confidence intervals and the class
    proportions are based on the version with the most predictions.
    """
    baseline, main_predictions = max(versions, key=lambda version: len(version[1]))
    profile = baseline.variance_profile
    rows = Predictions.concat([predictions for _, predictions in versions])
    weights = rows.weight.astype(float)
    sample = main_predictions.downsample(_MAX_SAMPLE_ROWS)
    if model := baseline.classification_model:
        probabilities = [
            version_baseline.classification_model.predict_with_covariates(predictions)
            for version_baseline, predictions in versions
            if version_baseline.classification_model
        ]
        scores = baseline.task.get_class_scores(rows)
        metrics = compute_classification_metrics(
            baseline.task, scores, np.hstack(probabilities), weights, settings
        )
        unit_margins = _simulate_unit_margins(model, sample, settings)
        slope_indices = baseline.get_statistic_indices("slope")
        inflation = float(profile.get_variance_inflation(len(rows))[slope_indices].max())
        priors = _estimate_class_priors(model, main_predictions, profile.row_count)
    else:
        losses = [
            version_baseline.outcome_model.compute_expected_loss(predictions)
            for version_baseline, predictions in versions
        ]
        mae = np.average(np.concatenate(losses), weights=weights)
        metrics = [MetricValue("mae", mae, len(rows))]
        baseline_mae, baseline_margin = baseline.metrics["mae"]
        mae_ratio = mae / baseline_mae if baseline_mae else 1
        unit_margins = {"mae": baseline_margin * np.sqrt(profile.row_count) * mae_ratio}
        inflation = 1.0  # the baseline's margin already includes the autocorrelation
        priors = []
    # Both the future labels and those that the calibration was fitted on contribute sampling error.
    margin_factor = np.sqrt(inflation * (1 / len(rows) + 1 / baseline.compute_effective_sample_size(sample)))
    estimates = []
    for result in metrics:
        if result.metric in ESTIMATED_METRICS and result.metric in baseline.metrics:
            margin = unit_margins[result.metric] * margin_factor
            estimate = build_metric_value(result.metric, result.value, margin, len(rows))
            estimates.append(estimate._replace(note=result.note))
    return estimates + priors


def _simulate_unit_margins(
    model: ClassificationOutcomeModel, rows: Predictions, settings: LabelSettings
) -> dict[str, float]:
    """Return each metric's margin scaled to one label, using labels drawn from the calibrated model."""
    task = model.task
    cumulative_probabilities = model.predict_with_covariates(rows).cumsum(axis=0)
    drawn_classes = (cumulative_probabilities[:-1] < np.random.default_rng(0).random(len(rows))).sum(axis=0)
    targets = task.encode_one_hot(task.class_values[drawn_classes])
    scores = task.get_class_scores(rows)
    metrics = compute_classification_metrics(task, scores, targets, rows.weight.astype(float), settings)
    return {m.metric: max(m.high - m.value, m.value - m.low) * np.sqrt(len(rows)) for m in metrics}


def _estimate_class_priors(
    model: ClassificationOutcomeModel, predictions: Predictions, baseline_row_count: int
) -> list[MetricValue]:
    """Apply Black Box Shift Estimation (Lipton, Wang and Smola, 2018) with the soft confusion matrix."""
    row_count = len(predictions)
    class_indices = np.flatnonzero(model.prior > 0)
    class_names = [model.task.classes[i] for i in class_indices]
    confusion = model.confusion_matrix[np.ix_(class_indices, class_indices)]
    if np.linalg.svd(confusion, compute_uv=False).min() < _MIN_SINGULAR_VALUE:
        note = "the predictions do not tell the classes apart well enough"
        return [MetricValue("prior", np.nan, row_count, feature=name, note=note) for name in class_names]
    blocks = assign_blocks(row_count)
    weights = predictions.weight.astype(float)
    probabilities = model.predict_probabilities(predictions)
    with np.errstate(invalid="ignore"):
        sums = np.stack([compute_replicate_sums(blocks, weights * probabilities[i]) for i in class_indices])
        mean_probabilities = sums / compute_replicate_sums(blocks, weights)  # [class, replicate]
    priors = np.linalg.solve(confusion.T, mean_probabilities).T.astype(float)  # [replicate, class]
    margins = compute_margins(priors, row_count) * np.sqrt(1 + row_count / baseline_row_count)
    proportions = priors[0].clip(0) / priors[0].clip(0).sum()
    return [
        build_metric_value("prior", proportions[i], margins[i], row_count, name)
        for i, name in enumerate(class_names)
    ]
