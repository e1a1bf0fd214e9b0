"""Probability calibration: estimates P(label | prediction) from the baseline's rows.

Models are seldom calibrated, so their probabilities are not used directly. Each class gets a logistic
regression on its own score (Platt, 1999), extended by a linear spline if that fits significantly better.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from streamdrift.arrays import FloatArray, IntArray, get_read_only_view, jit_compile
from streamdrift.labels.task import PredictionTask
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import (
    CovariateCalibratorV2,
    PiecewiseLinearCurveV2,
    ProbabilityCalibratorV2,
)
from streamdrift.stats.jackknife import sum_by_group


@dataclass(frozen=True)
class CalibrationTuning:
    """Ridge penalties are in units of deviance per squared coefficient."""

    # Probabilities are clipped to this distance from 0 and 1, so that their logits are finite.
    min_probability: float = 1e-5
    # The quantiles of the score at which the spline has knots.
    knot_quantiles: tuple[float, ...] = (0.05, 0.25, 0.5, 0.75, 0.95)
    # The spline is used if it lowers the deviance by this much per knot: about the 1% point of chi-square.
    min_deviance_gain_per_knot: int = 3
    # These keep the coefficients finite when the classes are separable.
    intercept_penalty: float = 1e-3
    slope_penalty: float = 0.02
    term_penalty: float = 0.5
    # Shrinks the knots of a spline that was not significant.
    insignificant_knot_penalty: float = 100.0
    # A curve is linear up to this many standard deviations of the score, and constant beyond.
    max_z_score: float = 50.0
    # Scores are binned at this resolution, so that the cost of a fit does not depend on the row count.
    bins_per_standard_deviation: int = 128

    # A product of covariates becomes a term if its t statistic over this many contiguous blocks is large.
    selection_block_count: int = 20
    min_term_t_statistic: float = 4.0
    max_covariate_terms: int = 6
    # If the residuals' block sums have this many times the variance of independent rows, the relation is
    # not stationary. Covariate effects would not persist, so no term is selected.
    max_variance_inflation: float = 4.0

    # The resolution of ``fit_binned_means``.
    min_rows_per_mean_bin: int = 200
    max_mean_bins: int = 10


_TUNING = CalibrationTuning()

_MAX_LOG_ODDS = 30
_MAX_NEWTON_ITERATIONS = 30
_NEWTON_DECREMENT_TOLERANCE = 1e-3
_MIN_NEWTON_STEP = 1e-6


@stored_as(PiecewiseLinearCurveV2)
@dataclass(frozen=True)
class PiecewiseLinearCurve:
    """Interpolates linearly between the knots ``(x, y)``, and is constant outside them."""

    x: FloatArray  # [knot] ascending
    y: FloatArray  # [knot]

    def __call__(self, inputs: FloatArray) -> FloatArray:
        outputs = np.full(len(inputs), self.y[0])
        inputs = get_read_only_view(np.ascontiguousarray(inputs))
        _add_linear_segments(inputs, self.x.copy(), self.y.copy(), outputs)
        return outputs


@jit_compile
def _add_linear_segments(
    inputs: FloatArray, knot_x: FloatArray, knot_y: FloatArray, outputs: FloatArray
) -> None:
    """With few knots, one pass per segment is several times faster than the search in ``np.interp``."""
    for i in range(len(knot_x) - 1):
        low = knot_x[i]
        high = knot_x[i + 1]
        slope = (knot_y[i + 1] - knot_y[i]) / (high - low) if high > low else 0.0
        for row in range(len(inputs)):
            outputs[row] += slope * (min(max(inputs[row], low), high) - low)


@stored_as(ProbabilityCalibratorV2)
@dataclass(frozen=True)
class ProbabilityCalibrator:
    """Maps a model's scores to calibrated class probabilities."""

    curves: tuple[PiecewiseLinearCurve, ...]  # score to log odds, per class; if binary, of the positive only
    uses_logits: bool  # whether the curves take the logit of the score

    @staticmethod
    def fit(
        task: PredictionTask, scores: FloatArray, targets: FloatArray, weights: FloatArray
    ) -> ProbabilityCalibrator:
        """Fit to ``scores`` and one-hot ``targets``, both [class, row]."""
        class_indices = [1] if task.kind == "binary" else range(len(scores))
        uses_logits = task.has_probabilities
        curves = tuple(
            _fit_log_odds_curve(_transform_scores(scores[i], uses_logits), targets[i], weights)
            for i in class_indices
        )
        return ProbabilityCalibrator(curves, uses_logits)

    def __call__(self, scores: FloatArray) -> FloatArray:
        """Return calibrated probabilities [class, row] for ``scores`` [class, row]."""
        log_odds = [
            curve(_transform_scores(class_scores, self.uses_logits))
            for curve, class_scores in zip(self.curves, scores[-len(self.curves) :], strict=True)
        ]
        return _convert_to_probabilities(np.array(log_odds))


@stored_as(CovariateCalibratorV2)
@dataclass(frozen=True)
class CovariateCalibrator:
    """A binary calibrator that also uses the covariates, for performance estimates without labels.

    If a model omits a covariate's effect or an interaction, its calibration changes when the covariates
    shift. Products of whitened covariates that significantly explain the residuals are therefore added to
    the log odds.
    """

    curve: PiecewiseLinearCurve  # score to log odds
    uses_logits: bool
    term_axes: IntArray  # [term, 2] the factors of each product: 0 is the constant 1, and i is axis i - 1
    coefficients: FloatArray  # [term]

    @staticmethod
    def fit(
        calibrator: ProbabilityCalibrator,
        scores: FloatArray,
        whitened_inputs: FloatArray,
        targets: FloatArray,
        weights: FloatArray,
    ) -> CovariateCalibrator:
        """Extend ``calibrator`` with ``whitened_inputs`` [axis, row], whose rows are in time order.

        ``scores`` and ``targets`` are [row], for the positive class.
        """
        factors = _prepend_constant_axis(whitened_inputs)
        probabilities = calibrator(scores[None])[1]
        term_axes = _select_product_terms(factors, weights * (targets - probabilities))
        products = factors[term_axes[:, 0]] * factors[term_axes[:, 1]]
        z_scores, center, scale = _standardize_scores(_transform_scores(scores, calibrator.uses_logits))
        knots = _select_knots(z_scores)
        weights = weights / weights.mean()
        if not len(term_axes):
            z_scores, targets, weights = _aggregate_by_score(z_scores, targets, weights)
        terms = np.vstack([_build_spline_basis(z_scores, knots), *products])
        has_spline = len(calibrator.curves[0].x) > 2
        knot_penalty = _TUNING.term_penalty if has_spline else _TUNING.insignificant_knot_penalty
        penalties = [knot_penalty] * len(knots) + [_TUNING.term_penalty] * len(term_axes)
        coefficients, _ = fit_ridge_logistic(terms, targets, weights, penalties)
        spline_coefficients, product_coefficients = np.split(coefficients, [len(knots) + 2])
        curve = _build_curve(spline_coefficients, knots, center, scale)
        return CovariateCalibrator(curve, calibrator.uses_logits, term_axes, product_coefficients)

    def __call__(self, scores: FloatArray, whitened_inputs: FloatArray) -> FloatArray:
        """Return calibrated probabilities [class, row] for the positive class's ``scores`` [row]."""
        log_odds = self.curve(_transform_scores(scores, self.uses_logits))
        factors = _prepend_constant_axis(whitened_inputs)
        for (first_axis, second_axis), coefficient in zip(self.term_axes, self.coefficients, strict=True):
            log_odds += coefficient * factors[first_axis] * factors[second_axis]
        return _convert_to_probabilities(log_odds[None])


def fit_binned_means(inputs: FloatArray, targets: FloatArray, weights: FloatArray) -> PiecewiseLinearCurve:
    """Return the curve through the weighted means of ``targets`` in quantile bins of ``inputs``."""
    bin_count = np.clip(len(inputs) // _TUNING.min_rows_per_mean_bin, 1, _TUNING.max_mean_bins)
    edges = np.quantile(inputs, np.linspace(0, 1, bin_count + 1)[1:-1])
    bins = np.searchsorted(edges, inputs)
    input_means, target_means, _ = _compute_bin_means(bins, weights, inputs, targets)
    return PiecewiseLinearCurve(input_means, target_means)


def fit_ridge_logistic(
    terms: FloatArray, targets: FloatArray, weights: FloatArray, penalties: list[float]
) -> tuple[FloatArray, float]:
    """Fit a ridge logistic regression by Newton's method with step halving.

    ``terms`` is [term, row], and term 0 is the constant 1. ``penalties`` are for the terms from index 2 on.
    Return the coefficients [term] and the penalized deviance. Sums over rows avoid BLAS, whose rounding
    depends on the thread count.
    """
    penalty_matrix = np.diag([_TUNING.intercept_penalty, _TUNING.slope_penalty, *penalties])

    def compute_deviance(coefficients: FloatArray) -> float:
        log_odds = np.einsum("t,tr->r", coefficients, terms)
        # ``np.logaddexp`` computes the same, but is not vectorized.
        softplus = np.maximum(log_odds, 0) + np.log(1 + np.exp(-np.abs(log_odds)))
        penalty = coefficients @ penalty_matrix @ coefficients
        return 2 * np.sum(weights * (softplus - targets * log_odds)) + penalty

    coefficients = np.zeros(len(terms))
    coefficients[0] = logit((np.sum(weights * targets) + 0.5) / (weights.sum() + 1))
    deviance = compute_deviance(coefficients)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        probabilities = expit(np.einsum("t,tr->r", coefficients, terms))
        residuals = weights * (targets - probabilities)
        gradient = np.einsum("tr,r->t", terms, residuals) - penalty_matrix @ coefficients
        variances = weights * probabilities * (1 - probabilities)
        hessian = np.einsum("tr,ur->tu", terms * variances, terms) + penalty_matrix
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < _NEWTON_DECREMENT_TOLERANCE:
            break
        new_deviance = compute_deviance(coefficients + step)
        while new_deviance > deviance and np.abs(step).max() > _MIN_NEWTON_STEP:
            step /= 2
            new_deviance = compute_deviance(coefficients + step)
        coefficients = coefficients + step
        deviance = new_deviance
    return coefficients, deviance


def _fit_log_odds_curve(scores: FloatArray, targets: FloatArray, weights: FloatArray) -> PiecewiseLinearCurve:
    """Fit both a line and a linear spline, and choose between them by a likelihood-ratio test."""
    z_scores, center, scale = _standardize_scores(scores)
    no_knots = np.empty(0)
    knots = _select_knots(z_scores)
    z_scores, targets, weights = _aggregate_by_score(z_scores, targets, weights / weights.mean())
    line_coefficients, line_deviance = fit_ridge_logistic(
        _build_spline_basis(z_scores, no_knots), targets, weights, []
    )
    spline_coefficients, spline_deviance = fit_ridge_logistic(
        _build_spline_basis(z_scores, knots), targets, weights, [_TUNING.term_penalty] * len(knots)
    )
    if line_deviance - spline_deviance > _TUNING.min_deviance_gain_per_knot * len(knots):
        return _build_curve(spline_coefficients, knots, center, scale)
    return _build_curve(line_coefficients, no_knots, center, scale)


def _select_product_terms(factors: FloatArray, residuals: FloatArray) -> IntArray:
    """Return [term, 2]: the axes of ``factors`` [axis, row] whose product correlates with ``residuals``.

    The test is Student's t over contiguous blocks, so the correlation must hold throughout the sample.
    """
    block_count = _TUNING.selection_block_count
    row_count = len(residuals) // block_count * block_count
    factor_blocks = factors[:, :row_count].reshape(len(factors), block_count, -1)
    residual_blocks = residuals[:row_count].reshape(block_count, -1)
    sums = np.einsum("ibr,jbr->ijb", factor_blocks * residual_blocks, factor_blocks)  # [axis, axis, block]
    effects = np.abs(sums.mean(axis=2)) / np.maximum(sums.std(axis=2), 1e-300)
    t_statistics = np.triu(effects) * np.sqrt(block_count - 1)
    t_statistics[0, 0] = 0  # the intercept is always fitted
    if sums[0, 0].var() * block_count >= _TUNING.max_variance_inflation * np.sum(residuals**2):
        t_statistics[:] = 0
    candidates = np.argsort(-t_statistics, axis=None, kind="stable")[: _TUNING.max_covariate_terms]
    selected = candidates[t_statistics.flat[candidates] >= _TUNING.min_term_t_statistic]
    return np.stack(np.divmod(selected, len(factors)), axis=1)


def _transform_scores(scores: FloatArray, uses_logits: bool) -> FloatArray:
    if not uses_logits:
        return scores
    clipped = scores.clip(_TUNING.min_probability, 1 - _TUNING.min_probability)
    return np.log(clipped / (1 - clipped))


def _standardize_scores(scores: FloatArray) -> tuple[FloatArray, float, float]:
    """Return ``(scores - center) / scale``, ``center`` and ``scale``."""
    center = scores.mean()
    scale = scores.std() or 1.0
    return (scores - center) / scale, center, scale


def _convert_to_probabilities(log_odds: FloatArray) -> FloatArray:
    """Return normalized probabilities [class, row] from one-vs-rest ``log_odds`` [curve, row]."""
    # This is several times faster than SciPy's ``expit``.
    probabilities = 1 / (1 + np.exp(-log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)))
    if len(probabilities) == 1:
        return np.stack([1 - probabilities[0], probabilities[0]])
    return probabilities / sum(probabilities)


def _prepend_constant_axis(whitened_inputs: FloatArray) -> FloatArray:
    return np.vstack([np.ones(whitened_inputs.shape[1]), whitened_inputs])


def _select_knots(z_scores: FloatArray) -> FloatArray:
    indices = (np.array(_TUNING.knot_quantiles) * len(z_scores)).astype(int)
    return np.unique(np.sort(z_scores)[indices].clip(1 - _TUNING.max_z_score, _TUNING.max_z_score - 1))


def _aggregate_by_score(
    z_scores: FloatArray, targets: FloatArray, weights: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Merge the rows that have nearly the same score, and return the three arrays for the merged rows."""
    limit = _TUNING.max_z_score
    bins = np.rint((z_scores.clip(-limit, limit) + limit) * _TUNING.bins_per_standard_deviation)
    return _compute_bin_means(bins.astype(np.int64), weights, z_scores, targets)


def _compute_bin_means(
    bins: IntArray, weights: FloatArray, inputs: FloatArray, targets: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the mean input, the mean target and the total weight of each bin that has any weight."""
    bin_weights = sum_by_group(bins, weights)
    has_weight = bin_weights > 0
    bin_weights = bin_weights[has_weight]
    input_means = sum_by_group(bins, weights * inputs)[has_weight] / bin_weights
    target_means = sum_by_group(bins, weights * targets)[has_weight] / bin_weights
    return input_means, target_means, bin_weights


def _build_curve(
    coefficients: FloatArray, knots: FloatArray, center: float, scale: float
) -> PiecewiseLinearCurve:
    """Convert a spline of ``(score - center) / scale`` to a curve of the score."""
    z_scores = np.array([-_TUNING.max_z_score, *knots, _TUNING.max_z_score])
    log_odds = np.einsum("t,tr->r", coefficients, _build_spline_basis(z_scores, knots))
    return PiecewiseLinearCurve(center + scale * z_scores, log_odds)


def _build_spline_basis(z_scores: FloatArray, knots: FloatArray) -> FloatArray:
    """Return [term, row]: 1, z, and max(z - knot, 0) for each knot."""
    return np.vstack([np.ones(len(z_scores)), z_scores, np.maximum(z_scores - knots[:, None], 0)])
