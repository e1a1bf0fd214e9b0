"""Estimates each event's proximity to a binary model's decision boundary from its covariates.

Concept drift mostly moves the boundary, so the new errors lie along it. A tree model is as confident there as
elsewhere, so its scores do not locate the boundary. A smooth surrogate of its decisions does: a logistic
regression on the whitened covariates and their products.
"""

from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import BoolArray, FloatArray, IntArray, jit_compile
from streamdrift.labels.baseline.calibration import fit_ridge_logistic
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import BoundarySurrogateV2

_MAX_FIT_ROWS = 4096
_MAX_INTERACTION_AXES = 3  # only the first axes are multiplied with each other
_BOUNDARY_ROW_FRACTION = 0.4  # of the baseline's rows, that get a positive boundary weight
_MIN_ROWS_PER_CLASS = 20
_RIDGE_PENALTY = 0.5


@stored_as(BoundarySurrogateV2)
@dataclass(frozen=True)
class BoundarySurrogate:
    term_axes: IntArray  # [term, 2] the two axes of each product, where -1 is the constant 1
    coefficients: FloatArray  # [term] of the log odds, scaled so that the boundary region is [-1, 1]

    @staticmethod
    def fit(whitened_inputs: FloatArray, is_positive: BoolArray) -> BoundarySurrogate | None:
        """Fit the model's decisions ``is_positive`` [row] from ``whitened_inputs`` [axis, row].

        Return ``None`` if there are no axes, or if nearly all decisions are the same.
        """
        sample = slice(None, None, 1 + len(is_positive) // _MAX_FIT_ROWS)
        whitened_inputs = whitened_inputs[:, sample]
        is_positive = is_positive[sample]
        axes = range(len(whitened_inputs))
        if not axes or min(is_positive.sum(), (~is_positive).sum()) < _MIN_ROWS_PER_CLASS:
            return None
        quadratic_axes = [(i, j) for i in axes for j in axes if i == j or i < j < _MAX_INTERACTION_AXES]
        term_axes = np.array([(-1, -1), *((-1, axis) for axis in axes), *quadratic_axes])
        terms = np.vstack([whitened_inputs, np.ones(len(is_positive))])[term_axes].prod(axis=1)
        coefficients, _ = fit_ridge_logistic(
            terms, is_positive.astype(float), np.ones(len(is_positive)), [_RIDGE_PENALTY] * (len(terms) - 2)
        )
        half_width = np.quantile(np.abs(np.einsum("t,tr->r", coefficients, terms)), _BOUNDARY_ROW_FRACTION)
        return BoundarySurrogate(term_axes, coefficients / max(half_width, 1e-9))

    def compute_boundary_weight(self, whitened_inputs: FloatArray) -> FloatArray:
        """Return [row]: an Epanechnikov kernel of the scaled log odds, which is 1 on the boundary."""
        log_odds = np.zeros(whitened_inputs.shape[1])
        _add_terms(whitened_inputs, np.ones(len(log_odds)), self.term_axes, self.coefficients, log_odds)
        return np.maximum(1 - log_odds**2, 0.0)


@jit_compile
def _add_terms(
    whitened_inputs: FloatArray,
    ones: FloatArray,
    term_axes: IntArray,
    coefficients: FloatArray,
    log_odds: FloatArray,
) -> None:
    for term, coefficient in enumerate(coefficients):
        first_factor = ones if term_axes[term, 0] < 0 else whitened_inputs[term_axes[term, 0]]
        second_factor = ones if term_axes[term, 1] < 0 else whitened_inputs[term_axes[term, 1]]
        for row in range(len(log_odds)):
            log_odds[row] += coefficient * first_factor[row] * second_factor[row]
