"""The display text of label incidents and retrain requests, in terms of familiar metrics."""

from dataclasses import dataclass

import numpy as np

from streamdrift.config.labels import LabelSettings
from streamdrift.incidents.formatting import format_distinct_pair, format_list, format_percent
from streamdrift.incidents.incident import Distribution
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.drift.alarm_evaluator import AlarmEvaluation
from streamdrift.labels.drift.evaluation_context import EvaluationContext
from streamdrift.labels.drift.residual_window import ResidualWindow
from streamdrift.labels.metrics.performance import compute_performance, select_scorable
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.times import format_display_time

# In order of preference.
_METRIC_TITLES = {"auc": "AUC", "accuracy": "accuracy", "brier": "Brier score", "mae": "MAE", "r2": "R²"}
_LOWER_IS_BETTER_METRICS = ("brier", "mae")


@dataclass(frozen=True)
class DescriptionTuning:
    # A metric is listed if it got worse by more than this fraction of its baseline value.
    min_relative_change: float = 0.01
    # The bias is listed from this many standard deviations plus this many standard errors.
    min_bias_effect: float = 0.1
    min_bias_z_score: int = 2
    # An input is listed from this z-score, and from this fraction of the largest input's z-score.
    min_input_z_score: float = 4.0
    min_input_z_fraction: float = 0.5
    # These keep a summary short.
    max_metrics: int = 2
    max_inputs: int = 3


DESCRIPTION_TUNING = DescriptionTuning()


def format_summary(evaluation: AlarmEvaluation, baseline: ModelBaseline, context: EvaluationContext) -> str:
    """Return the incident's ``summary``: what changed, by how much, since when and in which segments."""
    diagnosis = evaluation.diagnosis
    rows = evaluation.labeled_predictions
    scope = f"since {format_display_time(evaluation.onset_time, context.has_timestamps)}"
    if evaluation.worst_segments:
        scope += f", worst in {format_list([segment.name for segment in evaluation.worst_segments])}"
    if diagnosis.schema_change:
        return f"{diagnosis.schema_change} {scope}"
    if baseline.task.output_type == "none":
        return f"labels changed: {_format_label_change(baseline, rows)} {scope}"
    if not evaluation.is_kind_known:
        is_worse = baseline.compute_mean_loss(rows) > baseline.mean_loss
        change = "the model got worse" if is_worse else "the labels depart from the predictions"
        return f"{change}: {format_metric_changes(baseline, rows, context.config.labels)} {scope}"
    if diagnosis.kind == "label":
        label_change = _format_label_change(baseline, rows)
        return f"the label mix changed, while each class looks as before: {label_change} {scope}"
    metric_changes = format_metric_changes(baseline, rows, context.config.labels)
    if diagnosis.kind == "concept":
        input_names = _find_inputs_with_changed_effect(baseline, rows, context.covariate_names)
        suffix = f"; it shows most in the effect of {format_list(input_names)}" if input_names else ""
        return f"the relation between inputs and labels changed: {metric_changes} {scope}{suffix}"
    if diagnosis.causes.faults:
        return f"the model suffers from broken data: {metric_changes} {scope}"
    cause = "harder cases" if diagnosis.is_loss_expected else "changed inputs"
    return f"the model got worse on {cause}: {metric_changes} {scope}"


def build_class_distribution(baseline: ModelBaseline, rows: LabeledPredictions) -> Distribution | None:
    """Return the class proportions in the baseline and in ``rows``, or None for a regression."""
    if not baseline.classification_model:
        return None
    before = tuple(baseline.classification_model.prior.round(6).tolist())
    after = tuple(baseline.task.compute_class_proportions(rows).round(6).tolist())
    return Distribution("label", baseline.task.classes, before, after)


def format_metric_changes(baseline: ModelBaseline, rows: LabeledPredictions, settings: LabelSettings) -> str:
    """List the metrics that got worse, and the bias if it is large or no metric got worse."""
    tuning = DESCRIPTION_TUNING
    rows = select_scorable(baseline.task, rows)
    if not rows:
        return "no label is of a known class"
    values = {result.metric: result.value for result in compute_performance(baseline.task, rows, settings)}
    changes = []
    for metric, title in _METRIC_TITLES.items():
        baseline_value = baseline.metrics.get(metric, (np.nan,))[0]
        sign = 1 if metric in _LOWER_IS_BETTER_METRICS else -1
        if (values.get(metric, np.nan) - baseline_value) * sign > tuning.min_relative_change * abs(
            baseline_value
        ):
            changes.append(f"{title} {format_value_change(baseline_value, values[metric])}")
    changes = changes[: tuning.max_metrics]

    bias_indices = baseline.get_statistic_indices("bias")
    biases = np.abs(baseline.compute_standardized_residuals(rows, bias_indices).mean(axis=1))
    if changes and biases.max() < tuning.min_bias_effect + tuning.min_bias_z_score / np.sqrt(len(rows)):
        return ", ".join(changes)
    model = baseline.classification_model
    if not model:
        return ", ".join(
            [*changes, f"bias {format_value_change(baseline.metrics['bias'][0], values['bias'])}"]
        )
    class_index = model.monitored_classes[int(biases.argmax())]
    expected = np.average(model.predict_probabilities(rows)[class_index], weights=rows.weight)
    observed = np.average(baseline.task.encode_one_hot(rows.label)[class_index], weights=rows.weight)
    bias_text = (
        f'"{baseline.task.classes[class_index]}" in {format_percent(observed)} of labels '
        f"where predictions imply {format_percent(expected)}"
    )
    return ", ".join([*changes, bias_text])


def format_value_change(before: float, after: float) -> str:
    """Return "``before`` to ``after``", with enough digits to distinguish the two."""
    return " to ".join(format_distinct_pair(float(before), float(after)))


def _find_inputs_with_changed_effect(
    baseline: ModelBaseline, rows: LabeledPredictions, covariate_names: tuple[str, ...]
) -> list[str]:
    """Return the names of the inputs that correlate with the residuals, by descending z-score."""
    tuning = DESCRIPTION_TUNING
    z_scores = np.abs(ResidualWindow(baseline, rows).get_z_scores("input"))
    covariate_indices = baseline.outcome_model.whitener.covariate_indices
    return [
        covariate_names[covariate_indices[i]]
        for i in np.argsort(-z_scores)[: tuning.max_inputs]
        if z_scores[i] >= max(tuning.min_input_z_score, tuning.min_input_z_fraction * z_scores.max())
    ]


def _format_label_change(baseline: ModelBaseline, rows: LabeledPredictions) -> str:
    """Describe the proportion of the positive or most changed class, or the mean of a regression label."""
    if distribution := build_class_distribution(baseline, rows):
        differences = np.abs(np.subtract(distribution.after, distribution.before))
        class_index = 1 if baseline.task.kind == "binary" else int(differences.argmax())
        before = format_percent(distribution.before[class_index])
        after = format_percent(distribution.after[class_index])
        return f'label "{distribution.bins[class_index]}" {before} to {after}'
    assert baseline.regression_model
    labels = rows.label[baseline.task.has_label(rows.label)]
    if not len(labels):
        return "none is a number"
    return f"mean {format_value_change(baseline.regression_model.bias_curve.y[0], labels.mean())}"
