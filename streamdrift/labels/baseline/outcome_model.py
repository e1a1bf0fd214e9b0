"""Models of the label given the prediction, fitted on the baseline, and the residuals that they define.

A residual is one number per labeled prediction, so that drift detection can test its mean over a window.

========  ==============================================================================================
type      value
========  ==============================================================================================
bias      the label minus its expected value, per class
surprise  the log loss (in a regression, the scaled absolute error) in excess of its expected value
slope     the same with the bias removed: a change in how well the predictions discriminate the labels
input     the bias (if multiclass, the excess log loss) times a covariate: a change in its effect
border    if binary, the slope and the bias, weighted by the proximity to the decision boundary
loss      the Brier score, the 0/1 error of a predicted class, or the absolute error
prior     the one-hot label, per class
score     the calibrated probability, per class; it raises no alarm, and is used only for diagnosis
unknown   1 if the label is an unknown class or outside the target's range
========  ==============================================================================================

The first five are conditional on the prediction, and detect concept drift from far fewer labels than the 0/1
error does. The first three have mean 0 under any covariate shift that leaves P(label | prediction) unchanged.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from streamdrift.arrays import FloatArray, IntArray, jit_compile
from streamdrift.labels.baseline.boundary_surrogate import BoundarySurrogate
from streamdrift.labels.baseline.calibration import (
    CovariateCalibrator,
    PiecewiseLinearCurve,
    ProbabilityCalibrator,
    fit_binned_means,
)
from streamdrift.labels.covariates import Whitener
from streamdrift.labels.tables import LabeledPredictions, Predictions
from streamdrift.labels.task import PredictionTask
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import ClassificationOutcomeModelV2, RegressionOutcomeModelV2

type ResidualType = Literal[
    "bias", "surprise", "slope", "input", "border", "loss", "prior", "score", "unknown"
]
CONDITIONAL_RESIDUAL_TYPES: tuple[ResidualType, ...] = ("bias", "surprise", "slope", "input", "border")
COVARIATE_RESIDUAL_TYPES: tuple[ResidualType, ...] = ("input", "border")


@dataclass(frozen=True)
class OutcomeModelTuning:
    # Only this many of the most frequent classes get residuals of their own.
    max_monitored_classes: int = 12
    # The covariate calibrator and the boundary surrogate are fitted on at most this many rows.
    max_covariate_fit_rows: int = 1 << 15
    # This probability caps one label's log loss, so that a few wrong labels cannot raise an alarm.
    min_probability: float = 0.003
    # The same cap for a regression's error, in mean absolute errors.
    max_scaled_error: float = 6.0
    # The same cap for a regression's prediction, in standard deviations.
    max_prediction_z_score: int = 3
    # A regression's errors are winsorized at these quantiles for fitting.
    error_clip_quantiles: tuple[float, float] = (0.002, 0.998)
    # Its loss is capped at this factor times the largest winsorized error.
    max_error_factor: int = 2
    # Its error scale is at least the mean scale over this divisor, since residuals are divided by it.
    min_scale_divisor: int = 10
    # A target is bounded if this many labels lie within this fraction of the range from each of its ends.
    min_boundary_labels: int = 10
    boundary_range_fraction: float = 0.02


_TUNING = OutcomeModelTuning()

# The order of the first residuals, in both models.
_EXCESS_LOSS_INDEX = 0
_SLOPE_INDEX = 1
_FIRST_BIAS_INDEX = 2
_SLOPE_AND_BIAS = slice(_SLOPE_INDEX, _FIRST_BIAS_INDEX + 1)
# For a normal error e, hypot(E|e - bias|, this factor * bias) approximates E|e|.
_FOLDED_NORMAL_BIAS_FACTOR = 0.9


@stored_as(ClassificationOutcomeModelV2)
@dataclass(frozen=True)
class ClassificationOutcomeModel:
    """P(class | prediction) in the baseline. In formulas, y is the one-hot label and q is that estimate."""

    task: PredictionTask
    calibrator: ProbabilityCalibrator
    whitener: Whitener
    covariate_calibrator: CovariateCalibrator | None  # for a binary task with scores
    boundary_surrogate: BoundarySurrogate | None  # for a binary task
    monitored_classes: tuple[int, ...]  # ascending indices of the classes with residuals of their own
    baseline_log_loss: FloatArray  # [class] the mean of -log q, weighted by q(1 - q)
    baseline_bias: FloatArray  # [class] the mean of y minus the model's own probability
    prior: FloatArray  # [class] the mean of y
    confusion_matrix: FloatArray  # [actual class, class] the mean of q
    true_class_variance: FloatArray  # [class] the variance of q among the rows of that class

    @staticmethod
    def fit(task: PredictionTask, rows: LabeledPredictions) -> ClassificationOutcomeModel:
        """Fit to ``rows``, which must be scorable and in time order."""
        scores = task.get_class_scores(rows)
        targets = task.encode_one_hot(rows.label)
        weights = rows.weight.astype(float)
        calibrator = ProbabilityCalibrator.fit(task, scores, targets, weights)
        calibrated = calibrator(scores)
        class_weights = (targets * weights).sum(axis=1)
        within_class_weights = targets * weights / np.maximum(class_weights, 1e-300)[:, None]
        confusion_matrix = np.einsum("ar,cr->ac", within_class_weights, calibrated)
        squared_deviations = (calibrated - np.diag(confusion_matrix)[:, None]) ** 2
        frequent_classes = np.argsort(-class_weights, kind="stable")[: _TUNING.max_monitored_classes]
        variances = weights * calibrated * (1 - calibrated)
        whitener = Whitener.fit(rows.covariates, variances.sum(axis=0))

        covariate_calibrator = None
        boundary_surrogate = None
        if task.kind == "binary" and task.output_type != "none":
            sample = slice(None, None, 1 + len(rows) // _TUNING.max_covariate_fit_rows)
            whitened_inputs = whitener.transform(rows.covariates[sample])
            is_positive = calibrated[1, sample] > calibrated[0, sample]
            boundary_surrogate = BoundarySurrogate.fit(whitened_inputs, is_positive)
            if task.output_type != "class":
                covariate_calibrator = CovariateCalibrator.fit(
                    calibrator, scores[1, sample], whitened_inputs, targets[1, sample], weights[sample]
                )
        model_probabilities = _get_model_probabilities(task, scores, calibrated)
        return ClassificationOutcomeModel(
            task,
            calibrator,
            whitener,
            covariate_calibrator,
            boundary_surrogate,
            monitored_classes=(1,) if task.kind == "binary" else tuple(sorted(frequent_classes.tolist())),
            baseline_log_loss=(variances * _compute_log_loss(calibrated)).sum(axis=1) / variances.sum(axis=1),
            baseline_bias=np.average(targets - model_probabilities, axis=1, weights=weights),
            prior=class_weights / class_weights.sum(),
            confusion_matrix=confusion_matrix,
            true_class_variance=(within_class_weights * squared_deviations).sum(axis=1),
        )

    @property
    def interaction_residual_index(self) -> int:
        """The index of the residual that is multiplied by the covariates."""
        return _FIRST_BIAS_INDEX if self.task.kind == "binary" else _EXCESS_LOSS_INDEX

    def get_residual_types(self) -> list[ResidualType]:
        """Return the type of each residual of ``compute_residuals``."""
        class_count = len(self.monitored_classes)
        counts: dict[ResidualType, int] = {
            "surprise": 1,
            "slope": 1,
            "bias": class_count,
            "input": len(self.whitener.covariate_indices),
            "border": 2 if self.boundary_surrogate else 0,
            "prior": class_count,
            "score": class_count,
            "loss": 1,
            "unknown": 1,
        }
        return [residual_type for residual_type, count in counts.items() for _ in range(count)]

    def predict_probabilities(self, rows: Predictions) -> FloatArray:
        """Return calibrated probabilities [class, row]."""
        return self.calibrator(self.task.get_class_scores(rows))

    def predict_with_covariates(self, rows: Predictions) -> FloatArray:
        """Return calibrated probabilities [class, row], also conditioned on any informative covariates."""
        if self.covariate_calibrator is None:
            return self.predict_probabilities(rows)
        if len(self.covariate_calibrator.term_axes):
            whitened_inputs = self.whitener.transform(rows.covariates)
        else:
            whitened_inputs = np.empty((0, len(rows)))
        return self.covariate_calibrator(self.task.get_class_scores(rows)[1], whitened_inputs)

    def compute_residuals(self, rows: LabeledPredictions) -> FloatArray:
        """Return [residual, row]. A label of an unknown class deviates only in the ``unknown`` residual."""
        scores = self.task.get_class_scores(rows)
        calibrated = self.calibrator(scores)
        residuals = np.empty((len(self.get_residual_types()), len(rows)))
        _fill_class_residuals(
            calibrated,
            _compute_log_loss(calibrated),
            _get_model_probabilities(self.task, scores, calibrated),
            self.task.get_class_indices(rows.label),
            self.baseline_log_loss,
            np.array(self.monitored_classes),
            residuals,
        )
        whitened_inputs = self.whitener.transform(rows.covariates)
        inputs_start = _FIRST_BIAS_INDEX + len(self.monitored_classes)
        inputs_end = inputs_start + len(whitened_inputs)
        interaction_residuals = residuals[self.interaction_residual_index]
        np.multiply(whitened_inputs, interaction_residuals, out=residuals[inputs_start:inputs_end])
        if self.boundary_surrogate:
            boundary_weights = self.boundary_surrogate.compute_boundary_weight(whitened_inputs)
            boundary_residuals = residuals[inputs_end : inputs_end + 2]
            np.multiply(residuals[_SLOPE_AND_BIAS], boundary_weights, out=boundary_residuals)
        return residuals

    def compute_residual_variances(self, rows: Predictions) -> FloatArray:
        """Return [conditional residual, row]: the variance if the labels follow this model."""
        calibrated = self.predict_probabilities(rows)
        log_loss = _compute_log_loss(calibrated)
        loss_variances = [
            sum(calibrated * loss**2) - sum(calibrated * loss) ** 2
            for loss in (log_loss, log_loss - self.baseline_log_loss[:, None])
        ]
        bias_variances = (calibrated * (1 - calibrated))[list(self.monitored_classes)]
        variances = np.vstack([*loss_variances, bias_variances])
        whitened_inputs = self.whitener.transform(rows.covariates)
        blocks = [variances, variances[self.interaction_residual_index] * whitened_inputs**2]
        if self.boundary_surrogate:
            boundary_weights = self.boundary_surrogate.compute_boundary_weight(whitened_inputs)
            blocks.append(variances[_SLOPE_AND_BIAS] * boundary_weights**2)
        return np.vstack(blocks)

    def compute_expected_loss(self, rows: Predictions) -> FloatArray:
        """Return [row]: the expected value of the ``loss`` residual."""
        scores = self.task.get_class_scores(rows)
        calibrated = self.calibrator(scores)
        model_probabilities = _get_model_probabilities(self.task, scores, calibrated)
        return (1 + (model_probabilities * (model_probabilities - 2 * calibrated)).sum(axis=0)) / 2

    def compute_discrimination_loss(self, rows: LabeledPredictions) -> float:
        """Return the fraction of the log loss that is neither expected under q nor due to a bias."""
        calibrated = self.predict_probabilities(rows)
        targets = self.task.encode_one_hot(rows.label)
        log_loss = _compute_log_loss(calibrated)
        excess_loss = (targets - calibrated) * (log_loss - self.baseline_log_loss[:, None])
        total_loss = np.sum(targets * log_loss * rows.weight)
        return float(np.sum(excess_loss * rows.weight) / max(total_loss, 1e-300))

    def compute_calibration_loss(self, rows: LabeledPredictions) -> float:
        """Return the fraction of the log loss that correcting the new bias would remove, to second order.

        A model that was biased in the baseline loses nothing if the labels shift toward its probabilities.
        """
        scores = self.task.get_class_scores(rows)
        targets = self.task.encode_one_hot(rows.label)
        weights = rows.weight.astype(float)
        calibrated = self.calibrator(scores)
        model_probabilities = _get_model_probabilities(self.task, scores, calibrated)
        # These are all [class].
        bias = np.average(targets - calibrated, axis=1, weights=weights)
        model_bias = np.average(targets - model_probabilities, axis=1, weights=weights)
        variance = np.average(calibrated * (1 - calibrated), axis=1, weights=weights)
        bias_increase = model_bias**2 - self.baseline_bias**2 if self.task.has_probabilities else np.inf
        sampling_variance = variance * np.sum(weights**2) / weights.sum() ** 2
        squared_bias = np.clip(bias_increase, 0, bias**2) - sampling_variance
        # Bernstein's approximation of the Kullback-Leibler divergence: b^2 / (2 (variance + |b| / 3)).
        divergence = np.sum(squared_bias / (variance + np.abs(bias) / 3) * (1 - self.prior)) / 2
        return divergence / np.average((targets * _compute_log_loss(calibrated)).sum(axis=0), weights=weights)


@stored_as(RegressionOutcomeModelV2)
@dataclass(frozen=True)
class RegressionOutcomeModel:
    """The location and scale of the error, label minus prediction, in the baseline."""

    task: PredictionTask
    whitener: Whitener
    bias_curve: PiecewiseLinearCurve  # prediction to mean error
    scale_curve: PiecewiseLinearCurve  # prediction to mean absolute deviation from that error
    prediction_mean: float
    prediction_std: float
    max_error: float  # caps the loss of one row
    label_range: tuple[float, float]
    is_bounded: bool  # whether labels are dense at both ends of their range, as ratings and percentages are

    @staticmethod
    def fit(task: PredictionTask, rows: LabeledPredictions) -> RegressionOutcomeModel:
        """Fit to ``rows``, which must be scorable."""
        predicted = task.get_predicted_values(rows)
        weights = rows.weight.astype(float)
        errors = rows.label - predicted
        errors = errors.clip(*np.quantile(errors, _TUNING.error_clip_quantiles))
        bias_curve = fit_binned_means(predicted, errors, weights)
        deviations = np.abs(errors - bias_curve(predicted))
        # The fallbacks keep the scale positive for a model without errors.
        min_scale = deviations.mean() / _TUNING.min_scale_divisor or np.abs(rows.label).mean() * 1e-6 or 1e-12
        labels = np.sort(rows.label)
        boundary_width = _TUNING.boundary_range_fraction * (labels[-1] - labels[0])
        has_lower_bound = labels[_TUNING.min_boundary_labels - 1] - labels[0] < boundary_width
        has_upper_bound = labels[-1] - labels[-_TUNING.min_boundary_labels] < boundary_width
        return RegressionOutcomeModel(
            task,
            Whitener.fit(rows.covariates, weights),
            bias_curve,
            scale_curve=fit_binned_means(predicted, np.maximum(deviations, min_scale), weights),
            prediction_mean=float(predicted.mean()),
            prediction_std=float(predicted.std()) or 1.0,
            max_error=float(max(_TUNING.max_error_factor * np.abs(errors).max(), min_scale)),
            label_range=(float(labels[0]), float(labels[-1])),
            is_bounded=bool(has_lower_bound and has_upper_bound),
        )

    @property
    def interaction_residual_index(self) -> int:
        """The index of the residual that is multiplied by the covariates."""
        return _FIRST_BIAS_INDEX

    def get_residual_types(self) -> list[ResidualType]:
        """Return the type of each residual of ``compute_residuals``."""
        input_types: list[ResidualType] = ["input"] * len(self.whitener.covariate_indices)
        return ["surprise", "slope", "bias", *input_types, "loss", "unknown"]

    def compute_residuals(self, rows: LabeledPredictions) -> FloatArray:
        """Return [residual, row]. A label that is not a number deviates only in the ``unknown`` residual."""
        predicted = self.task.get_predicted_values(rows)
        has_label = self.task.has_label(rows.label)
        bias = self.bias_curve(predicted)
        errors = np.where(has_label, rows.label - predicted, bias)
        limit = _TUNING.max_scaled_error
        scaled_errors = np.clip((errors - bias) / self.scale_curve(predicted), -limit, limit)
        min_label, max_label = self.label_range if self.is_bounded else (-np.inf, np.inf)
        return np.vstack(
            [
                (np.abs(scaled_errors) - 1) * has_label,
                -scaled_errors * self._standardize_predictions(predicted),
                scaled_errors,
                self.whitener.transform(rows.covariates) * scaled_errors,
                np.minimum(np.abs(errors), self.max_error),
                ~has_label | (rows.label < min_label) | (rows.label > max_label),
            ]
        )

    def compute_residual_variances(self, rows: Predictions) -> FloatArray:
        """Return [conditional residual, row]: the variance up to a factor per residual, for use in ratios."""
        ones = np.ones(len(rows))
        z_scores = self._standardize_predictions(self.task.get_predicted_values(rows))
        return np.vstack([ones, z_scores, ones, self.whitener.transform(rows.covariates)]) ** 2

    def compute_expected_loss(self, rows: Predictions) -> FloatArray:
        """Return [row]: the approximate expected absolute error."""
        predicted = self.task.get_predicted_values(rows)
        return np.hypot(self.scale_curve(predicted), _FOLDED_NORMAL_BIAS_FACTOR * self.bias_curve(predicted))

    def compute_calibration_loss(self, rows: LabeledPredictions) -> float:
        """Return 0, since the absolute error already includes any new bias."""
        return 0.0

    def _standardize_predictions(self, predicted: FloatArray) -> FloatArray:
        limit = _TUNING.max_prediction_z_score
        return np.clip((predicted - self.prediction_mean) / self.prediction_std, -limit, limit)


OutcomeModel = ClassificationOutcomeModel | RegressionOutcomeModel


@jit_compile
def _fill_class_residuals(
    calibrated: FloatArray,
    log_loss: FloatArray,
    model_probabilities: FloatArray,
    actual_classes: IntArray,
    baseline_log_loss: FloatArray,
    monitored_classes: IntArray,
    residuals: FloatArray,
) -> None:
    """Write all ``residuals`` [residual, row] except those of the types ``input`` and ``border``.

    The first three arguments are [class, row], and ``actual_classes`` is -1 for an unknown class. The loss is
    half the squared distance from the one-hot label: the binary Brier score, or the 0/1 error of a class.
    """
    first_prior_index = len(residuals) - 2 - 2 * len(monitored_classes)
    first_score_index = first_prior_index + len(monitored_classes)
    # Slice assignments would add two seconds of compile time.
    for row in range(len(actual_classes)):
        residuals[_EXCESS_LOSS_INDEX, row] = 0.0
        residuals[_SLOPE_INDEX, row] = 0.0
        residuals[-2, row] = 0.5  # loss
        residuals[-1, row] = actual_classes[row] < 0  # unknown
    offset = -1  # in ``monitored_classes``
    for i in range(len(calibrated)):
        is_monitored = offset + 1 < len(monitored_classes) and monitored_classes[offset + 1] == i
        offset += is_monitored
        for row in range(len(actual_classes)):
            target = calibrated[i, row] if actual_classes[row] < 0 else 1.0 * (actual_classes[row] == i)
            error = target - calibrated[i, row]
            residuals[_EXCESS_LOSS_INDEX, row] += error * log_loss[i, row]
            residuals[_SLOPE_INDEX, row] += error * (log_loss[i, row] - baseline_log_loss[i])
            residuals[-2, row] += model_probabilities[i, row] * (model_probabilities[i, row] / 2 - target)
            if is_monitored:
                residuals[_FIRST_BIAS_INDEX + offset, row] = error
                residuals[first_prior_index + offset, row] = target
                residuals[first_score_index + offset, row] = calibrated[i, row]


def _compute_log_loss(probabilities: FloatArray) -> FloatArray:
    """Return [class, row]: the capped log loss if the label is that class."""
    return -np.log(np.maximum(probabilities, _TUNING.min_probability))


def _get_model_probabilities(task: PredictionTask, scores: FloatArray, calibrated: FloatArray) -> FloatArray:
    """Return the model's own probabilities or one-hot classes, or ``calibrated`` if it outputs neither."""
    return calibrated if task.output_type in ("score", "none") else scores
