"""What a challenger needs to know about a prediction task: its scores, its gradients and its loss.

All arrays are [row, output]. A score is a prediction on the scale where corrections add, such as log odds.
To support another task, implement ``Objective``.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from streamdrift.arrays import FloatArray

# Probabilities are clipped to this, so that a correction can overrule a confident model.
_MIN_PROBABILITY = 0.002
# A predicted class is treated as having about this probability of being wrong.
_CLASS_ERROR_PROBABILITY = 0.2
# Errors are winsorized at this multiple of this quantile of their magnitudes.
_MAX_ERROR_FACTOR = 2
_MAX_ERROR_QUANTILE = 0.99


class Objective(Protocol):
    @property
    def max_step(self) -> float:
        """The largest change of a score in one Newton step."""

    def convert_to_scores(self, predictions: FloatArray) -> FloatArray:
        """Return the scores that stand for the served model's ``predictions``."""

    def compute_gradients(self, scores: FloatArray, targets: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the negative gradient and the diagonal Hessian of the loss that is minimized in fitting."""

    def compute_losses(self, scores: FloatArray, targets: FloatArray) -> FloatArray:
        """Return [row] the loss that a gain is a fraction of."""


@dataclass(frozen=True)
class ClassificationObjective:
    """Fits the log loss. Measures the Brier score or, if the model outputs classes, the 0/1 error.

    Predictions and targets have one output for each class, or only the positive class's in a binary task.
    """

    outputs_classes: bool = False
    max_step: float = 2.0

    def convert_to_scores(self, predictions: FloatArray) -> FloatArray:
        margin = _CLASS_ERROR_PROBABILITY if self.outputs_classes else _MIN_PROBABILITY
        if predictions.shape[1] == 1:
            probabilities = predictions.clip(margin, 1 - margin)
            return np.log(probabilities / (1 - probabilities))
        return np.log(np.maximum(predictions, margin / predictions.shape[1]))

    def compute_gradients(self, scores: FloatArray, targets: FloatArray) -> tuple[FloatArray, FloatArray]:
        probabilities = _compute_probabilities(scores)
        # Without the factor, the diagonal step of two competing classes overshoots twofold.
        coupling_factor = 1.0 if scores.shape[1] == 1 else 1.5
        hessians = coupling_factor * np.maximum(probabilities * (1 - probabilities), _MIN_PROBABILITY)
        return targets - probabilities, hessians

    def compute_losses(self, scores: FloatArray, targets: FloatArray) -> FloatArray:
        is_binary = scores.shape[1] == 1
        if not self.outputs_classes:
            return ((targets - _compute_probabilities(scores)) ** 2).sum(axis=1) / (1 if is_binary else 2)
        if is_binary:
            return 1.0 * ((scores[:, 0] > 0) != (targets[:, 0] > 0))
        return 1.0 * (scores.argmax(axis=1) != targets.argmax(axis=1))


@dataclass(frozen=True)
class RegressionObjective:
    """Fits the Huber loss, and measures the absolute error. Both cap an error at ``max_error``."""

    max_error: float

    @staticmethod
    def from_errors(errors: FloatArray) -> RegressionObjective:
        """Return the objective whose cap affects only the outliers among the served model's ``errors``."""
        magnitudes = np.abs(errors)
        typical_max = max(np.quantile(magnitudes, _MAX_ERROR_QUANTILE), magnitudes.mean())
        return RegressionObjective(float(_MAX_ERROR_FACTOR * typical_max) or 1.0)

    @property
    def max_step(self) -> float:
        return self.max_error

    def convert_to_scores(self, predictions: FloatArray) -> FloatArray:
        return predictions

    def compute_gradients(self, scores: FloatArray, targets: FloatArray) -> tuple[FloatArray, FloatArray]:
        return (targets - scores).clip(-self.max_error, self.max_error), np.ones(scores.shape)

    def compute_losses(self, scores: FloatArray, targets: FloatArray) -> FloatArray:
        return np.minimum(np.abs(targets - scores), self.max_error).sum(axis=1)


def _compute_probabilities(scores: FloatArray) -> FloatArray:
    if scores.shape[1] == 1:
        return (1 + np.tanh(scores / 2)) / 2
    exponentials = np.exp(scores - scores.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)
