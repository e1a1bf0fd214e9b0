"""Converts labeled predictions to a challenger's plain arrays, and selects the task's ``Objective``."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from streamdrift.arrays import AnyArray, CodeArray, FloatArray
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.baseline.outcome_model import ClassificationOutcomeModel
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.labels.training_sample import SampledPredictions, SampledSeries
from streamdrift.retraining.challenger import ChallengerRows, ChallengerType
from streamdrift.retraining.objectives import ClassificationObjective, Objective, RegressionObjective
from streamdrift.sketches.slots import BIN_COUNT, CODE_COUNT


@dataclass(frozen=True)
class ChallengerInputTuning:
    # These bound the time of a fit. The other classes are merged into one.
    max_classes: int = 16
    max_indicators: int = 768
    # A category gets an indicator if it has this many rows.
    min_category_rows: int = 10


CHALLENGER_INPUT_TUNING = ChallengerInputTuning()


def build_challenger_input(
    baseline: ModelBaseline,
    rows: LabeledPredictions,
    series: tuple[SampledSeries, ...],
    challenger_type: ChallengerType,
) -> tuple[Objective, ChallengerRows]:
    """Convert scorable ``rows``. Their features are ``series`` if sampled, else the covariates."""
    objective, predictions, targets = _select_objective(baseline, rows, challenger_type)
    if challenger_type is ChallengerType.RECALIBRATION:
        features = np.zeros((len(rows), 0), np.float32)
    elif isinstance(rows, SampledPredictions):
        features = _encode_bin_codes(rows.bin_codes, series)
    else:
        features = rows.covariates.astype(np.float32)
        features = np.hstack([features, np.abs(features)])
    scores = objective.convert_to_scores(predictions)
    return objective, ChallengerRows(rows.time, rows.weight.astype(float), features, scores, targets)


def downsample_by_error(
    baseline: ModelBaseline, rows: LabeledPredictions, max_row_count: int
) -> LabeledPredictions:
    """Return at most ``max_row_count`` of the scorable ``rows``, weighted to represent all of them.

    A classifier's gain lies in the rows with large errors, and a uniform sample has few of a rare class.
    Half of the sample is therefore drawn in proportion to the error, as in local case-control sampling
    (Fithian and Hastie 2014).
    """
    if len(rows) <= max_row_count or not baseline.classification_model:
        return rows.downsample(max_row_count)
    errors = np.sqrt(baseline.outcome_model.compute_residuals(rows)[baseline.loss_index])
    sizes = 1 + errors / (errors.mean() or 1.0)
    probabilities = np.minimum(sizes * max_row_count / sizes.sum(), 1)
    is_drawn = np.diff(np.floor(np.cumsum(probabilities) + 0.5), prepend=0) > 0
    return replace(rows, weight=(rows.weight / probabilities).astype(np.float32)).filter_rows(is_drawn)


def _select_objective(
    baseline: ModelBaseline, rows: LabeledPredictions, challenger_type: ChallengerType
) -> tuple[Objective, FloatArray, FloatArray]:
    """Return the objective, and the served predictions and the targets as [row, output]."""
    model = baseline.outcome_model
    task = model.task
    if not isinstance(model, ClassificationOutcomeModel):
        initial_values = rows.value.mean() if challenger_type is ChallengerType.STANDALONE else rows.value
        objective = RegressionObjective.from_errors(rows.label - initial_values)
        return objective, rows.value[:, None], rows.label[:, None]

    # An intercept cannot correct a bare class, so it is fitted to the calibrated probabilities instead.
    outputs_classes = task.output_type == "class" and challenger_type is ChallengerType.CORRECTION
    is_served_output = task.has_probabilities or outputs_classes
    predictions = task.get_class_scores(rows) if is_served_output else model.predict_probabilities(rows)
    targets = task.encode_one_hot(rows.label)
    if task.kind == "binary":
        predictions = predictions[1:]
        targets = targets[1:]
    elif len(targets) > (max_classes := CHALLENGER_INPUT_TUNING.max_classes):
        order = np.argsort(-targets.sum(axis=1), kind="stable")
        predictions, targets = (
            np.add.reduceat(values[order], np.arange(max_classes)) for values in (predictions, targets)
        )
    return ClassificationObjective(outputs_classes), predictions.T, targets.T


def _encode_bin_codes(bin_codes: CodeArray, series: tuple[SampledSeries, ...]) -> AnyArray:
    """Return [row, feature]: normal scores and their magnitudes, and indicators of categories and nulls."""
    tuning = CHALLENGER_INPUT_TUNING
    max_categories = tuning.max_indicators // max(sum(not each.is_numeric for each in series), 1)
    columns = [np.zeros((0, len(bin_codes)), np.float32)]
    for each, codes in zip(series, bin_codes.T, strict=False):
        counts = np.bincount(codes, minlength=CODE_COUNT)
        if each.is_numeric:
            bin_counts = counts[:BIN_COUNT]
            scores = np.zeros(CODE_COUNT)
            scores[:BIN_COUNT] = ndtri((bin_counts.cumsum() - bin_counts / 2 + 0.5) / (bin_counts.sum() + 1))
            is_missing = np.arange(CODE_COUNT) >= BIN_COUNT
            table = np.array([scores, np.abs(scores), is_missing][: 2 + counts[BIN_COUNT:].any()])
        else:
            categories = np.argsort(-counts, kind="stable")[:max_categories]
            table = np.eye(CODE_COUNT)[categories[counts[categories] >= tuning.min_category_rows]]
        columns.append(table.astype(np.float32)[:, codes])
    return np.ascontiguousarray(np.vstack(columns).T)
