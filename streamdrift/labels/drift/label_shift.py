"""Tests that distinguish label shift from concept drift in a classification task.

Under label shift, P(label) changes and P(prediction | label) does not. The true class therefore keeps its
mean predicted probability, and the mean prediction changes by (new prior - old prior) @ confusion matrix.
Concept drift leaves the mean prediction unchanged, and covariate drift changes it as much as the labels.
"""

from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import FloatArray
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.drift.residual_window import SIGNIFICANCE_TUNING, ResidualWindow
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.stats.change_point import (
    MIN_LOG_LIKELIHOOD_RATIO,
    ChangePoint,
    estimate_block_variance,
    find_change_point,
)


@dataclass(frozen=True)
class LabelShiftTuning:
    # Standard errors by which a class proportion must have changed for label shift to be considered.
    min_prior_z_score: float = 1.5
    # Standard errors by which a consequence of label shift must fail for it to be rejected.
    min_rejection_z_score: float = 3.5
    # The goodness-of-fit limit grows by this chi-square for each monitored class after the first,
    chi_square_per_class: int = 2
    # and by the squared expected shift over this, which tolerates an error of a third of that shift.
    expected_shift_divisor: int = 9
    # Standard errors, for a decline that is tested at every evaluation without an alarm of its own.
    min_repeated_test_z_score: float = 6.0
    # Above this mean probability of the true class, predictions follow the labels, and show no bias.
    max_imperfect_accuracy: float = 0.97


LABEL_SHIFT_TUNING = LabelShiftTuning()


def detect_label_shift(window: ResidualWindow) -> tuple[bool, bool]:
    """Return whether ``window`` shows a label shift, and whether that result is conclusive."""
    tuning = LABEL_SHIFT_TUNING
    baseline = window.baseline
    rows = window.rows
    model = baseline.classification_model
    assert model is not None
    if np.abs(window.get_z_scores("prior")).max() < tuning.min_prior_z_score:
        return False, True
    if not is_biased(window, SIGNIFICANCE_TUNING.min_post_alarm_z_score):
        return False, True
    class_weights = (baseline.task.encode_one_hot(rows.label) * rows.weight).sum(axis=1)
    if not np.any(class_weights * model.prior):
        return False, True
    if _has_discrimination_declined(baseline, rows, tuning.min_rejection_z_score):
        return False, True

    # Compare the z-scores of the mean predictions, [monitored class], with two hypotheses: that they
    # shifted as label shift implies, and that they did not shift.
    score_indices = baseline.get_statistic_indices("score")
    expected_shifts = (class_weights / class_weights.sum() - model.prior) @ model.confusion_matrix
    expected_effects = expected_shifts[list(model.monitored_classes)] / baseline.scale[score_indices]
    expected_z_scores = expected_effects / window.standard_errors[score_indices]
    z_scores = window.get_z_scores("score")
    shift_chi_square = np.sum((z_scores - expected_z_scores) ** 2)
    null_chi_square = np.sum(z_scores**2)
    max_chi_square = (
        tuning.min_rejection_z_score**2
        + tuning.chi_square_per_class * (len(score_indices) - 1)
        + np.sum(expected_z_scores**2) / tuning.expected_shift_divisor
    )
    is_label_shift = shift_chi_square <= max_chi_square and shift_chi_square < null_chi_square
    log_likelihood_ratio = abs(null_chi_square - shift_chi_square) / 2
    return bool(is_label_shift), bool(log_likelihood_ratio >= MIN_LOG_LIKELIHOOD_RATIO)


def is_biased(window: ResidualWindow, min_z_score: float) -> bool:
    """Return whether the class proportions differ from those that the predictions imply.

    A nearly perfect model cannot show such a bias, so the result for one is always True.
    """
    model = window.baseline.classification_model
    assert model is not None
    accuracy = np.sum(model.prior * np.diag(model.confusion_matrix))
    return bool(
        accuracy > LABEL_SHIFT_TUNING.max_imperfect_accuracy
        or np.abs(window.get_z_scores("bias")).max() >= min_z_score
    )


def find_discrimination_decline(baseline: ModelBaseline, rows: LabeledPredictions) -> ChangePoint | None:
    """Return where the true class's probability fell, if the decline is significant and its shape certain."""
    deficits, _ = _compute_probability_deficits(baseline, rows)
    variance_inflation = _estimate_variance_inflation(baseline, deficits)
    change = find_change_point(deficits / (deficits.std() or 1.0), variance_inflation)
    if change.is_shape_certain and _has_discrimination_declined(
        baseline, rows[-change.post_change_count :], LABEL_SHIFT_TUNING.min_repeated_test_z_score
    ):
        return change
    return None


def _has_discrimination_declined(
    baseline: ModelBaseline, rows: LabeledPredictions, min_z_score: float
) -> bool:
    deficits, scales = _compute_probability_deficits(baseline, rows)
    standard_error = np.sqrt(_estimate_variance_inflation(baseline, deficits) * np.sum(scales**2))
    threshold = max(min_z_score * standard_error, SIGNIFICANCE_TUNING.negligible_effect * scales.sum())
    return bool(deficits.sum() > threshold)


def _compute_probability_deficits(
    baseline: ModelBaseline, rows: LabeledPredictions
) -> tuple[FloatArray, FloatArray]:
    """Return two weighted [row] arrays: the deficit, and its standard deviation in the baseline.

    The deficit is the true class's mean probability in the baseline, minus its probability in the row. Its
    mean is 0 under any class proportions. Rarer classes weigh more, so that with two classes a shift of all
    predictions in one direction cancels.
    """
    model = baseline.classification_model
    assert model is not None
    # ``weights`` and ``deficits`` are [class, row].
    weights = baseline.task.encode_one_hot(rows.label) * rows.weight * (model.prior > 0)[:, None]
    class_weights = np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
    weights /= class_weights if len(class_weights) == 2 else np.sqrt(class_weights)
    deficits = np.diag(model.confusion_matrix)[:, None] - model.predict_probabilities(rows)
    scales = np.sqrt(model.true_class_variance + 1e-6)[:, None]
    return (weights * deficits).sum(axis=0), (weights * scales).sum(axis=0)


def _estimate_variance_inflation(baseline: ModelBaseline, deficits: FloatArray) -> float:
    """Return the larger of the deficits' own inflation and that of the similar ``slope`` in the baseline."""
    slope_index = baseline.get_statistic_indices("slope")[0]
    baseline_inflation = baseline.variance_profile.get_variance_inflation(len(deficits))[slope_index]
    return max(float(baseline_inflation), estimate_block_variance(deficits) / (float(deficits.var()) or 1.0))
