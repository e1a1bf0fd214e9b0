"""Covariates: a few numeric features that are stored with each prediction, as one-byte normal scores.

If the weight vector of the true relation rotates by a small angle, the loss grows with the angle's square,
but the correlation between the residuals and the features grows linearly. Products of residuals and
covariates therefore detect concept drift much sooner than any function of the prediction and the label
alone, and they identify the features involved.
"""

from dataclasses import dataclass, field

import numpy as np

from streamdrift.arrays import AnyArray, BoolArray, CodeArray, FloatArray, IntArray, jit_compile
from streamdrift.events.batch import EventBatch
from streamdrift.labels.task import PredictionTask, extract_prediction_columns
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import CovariatesV2, WhitenerV2
from streamdrift.sketches.binning import bin_columns
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.sketches.slots import ABOVE_RANGE_BIN, BELOW_RANGE_BIN, CODE_COUNT, FIXED_POINT_SCALE
from streamdrift.stats.quantile_histogram import QuantileHistogram

MAX_COVARIATES = 8

_UNITS_PER_STANDARD_DEVIATION = 30  # so that a normal score fits in an int8
_DEPENDENCE_BIN_EDGES = FIXED_POINT_SCALE * np.array([-1.2, -0.6, 0.0, 0.6, 1.2])
_MIN_SCORE_VARIANCE = 0.05  # of a normal score; a covariate with less is nearly constant
_MIN_UNEXPLAINED_FRACTION = 0.1  # of a covariate's variance, after regression on the earlier covariates
_MIN_INVALID_PROPORTION_INCREASE = 0.5  # for a covariate to count as mostly invalid
_MAX_FIT_ROWS = 1 << 14


@stored_as(CovariatesV2)
@dataclass(frozen=True)
class Covariates:
    """The series of a summary layout that are used as covariates, and the encoding of their values."""

    names: tuple[str, ...] = ()
    series_indices: tuple[int, ...] = ()
    # [covariate, bin code] the int8 score. Its lowest bit is set for a missing or out-of-range value.
    normal_scores: AnyArray = field(default_factory=lambda: np.zeros((0, CODE_COUNT), np.int8))

    @staticmethod
    def from_sample(layout: SummaryLayout, task: PredictionTask, sample: EventBatch) -> Covariates:
        """Select the numeric features that the predictions depend on most, independently of row order."""
        candidates = [
            index for index, series in enumerate(layout.series) if series.is_numeric and not series.component
        ]
        if task.output_type == "none" or not candidates:
            return Covariates()
        codes = bin_columns(layout.encoders, layout.series, sample.get_feature, len(sample)).codes[candidates]
        scores = np.take_along_axis(layout.bin_scores[candidates], codes, axis=1).astype(np.int64)
        *_, output_column = extract_prediction_columns(task, sample).values()
        outputs = output_column.to_numbers()
        sorted_outputs = np.sort(outputs)
        # Twice the mid-rank, centered on 0.
        ranks = np.searchsorted(sorted_outputs, outputs) + np.searchsorted(sorted_outputs, outputs, "right")
        ranks -= len(outputs)
        order = np.argsort([-_compute_dependence(series, ranks) for series in scores], kind="stable")
        selected = [candidates[i] for i in order if scores[i].any()][:MAX_COVARIATES]
        half_scale = _UNITS_PER_STANDARD_DEVIATION / 2 / FIXED_POINT_SCALE
        normal_scores = 2 * np.rint(layout.bin_scores[selected] * half_scale).astype(np.int8)
        normal_scores[:, : BELOW_RANGE_BIN + 1] += 1
        normal_scores[:, ABOVE_RANGE_BIN:] += 1
        return Covariates(tuple(layout.series[i].name for i in selected), tuple(selected), normal_scores)

    def encode_scores(self, bin_codes: CodeArray | None, row_count: int) -> AnyArray:
        """Return scores [row, covariate] for ``bin_codes`` [series, row], or zeros without any.

        A missing value or an extreme outlier scores about 0, and ``is_invalid_input`` identifies it.
        """
        scores = np.zeros((row_count, len(self.series_indices)), np.int8)
        if bin_codes is not None:
            for i, series_index in enumerate(self.series_indices):
                scores[:, i] = self.normal_scores[i].take(bin_codes[series_index])
        return scores


def _compute_dependence(scores: IntArray, ranks: IntArray) -> float:
    """Return the sum of squares of ``ranks`` between bins of ``scores``, which need not be monotonic."""
    bins = np.searchsorted(_DEPENDENCE_BIN_EDGES, scores)
    return float(np.sum(np.bincount(bins, ranks) ** 2 / np.bincount(bins).clip(1)))


def is_invalid_input(covariates: AnyArray) -> BoolArray:
    """Return which scores stand for a value that is missing, invalid or outside the reference's range."""
    return covariates % 2 == 1


@stored_as(WhitenerV2)
@dataclass(frozen=True)
class Whitener:
    """The covariates' distribution in a baseline, and their ZCA whitening transform.

    ZCA decorrelates with minimal distortion, so axis i still corresponds to ``covariate_indices[i]``.
    Every ``covariates`` argument holds int8 scores [row, covariate].
    """

    covariate_indices: tuple[int, ...]  # those that vary, and are not collinear with earlier ones
    center: FloatArray  # [covariate]
    whitening_matrix: FloatArray  # [axis, covariate]
    histograms: tuple[QuantileHistogram, ...]  # [covariate]
    invalid_proportions: FloatArray  # [covariate] the mean of ``is_invalid_input``

    @staticmethod
    def fit(covariates: AnyArray, weights: FloatArray) -> Whitener:
        """Fit to ``covariates``, with ``weights`` [row] proportional to the variance of the residuals."""
        stride = 1 + len(covariates) // _MAX_FIT_ROWS
        covariates = covariates[::stride]
        weights = weights[::stride]
        values = np.ascontiguousarray(covariates.T, float)
        center = np.einsum("ir,r->i", values, weights) / weights.sum()
        centered = values - center[:, None]
        covariance = np.einsum("ir,jr->ij", centered * weights, centered) / weights.sum()
        indices = _select_independent_covariates(covariance)
        eigenvalues, eigenvectors = np.linalg.eigh(covariance[np.ix_(indices, indices)])
        matrix = np.zeros((len(indices), len(values)))
        matrix[:, indices] = np.einsum("ak,ik->ai", eigenvectors / np.sqrt(eigenvalues), eigenvectors)
        histograms = tuple(map(QuantileHistogram.fit, values))
        return Whitener(tuple(indices), center, matrix, histograms, is_invalid_input(covariates).mean(axis=0))

    def transform(self, covariates: AnyArray) -> FloatArray:
        """Return the whitened covariates [axis, row]."""
        whitened = np.zeros((len(self.covariate_indices), len(covariates)))
        if self.covariate_indices:
            _apply_whitening(np.array(covariates.T, order="C"), self.center, self.whitening_matrix, whitened)
        return whitened

    def has_mostly_invalid_input(self, covariates: AnyArray) -> bool:
        """Return whether most values of some covariate have become missing or out of range."""
        columns = zip(is_invalid_input(covariates).T, self.invalid_proportions, strict=False)
        return any(
            is_invalid.mean() - baseline_proportion > _MIN_INVALID_PROPORTION_INCREASE
            for is_invalid, baseline_proportion in columns
        )

    def mask_outliers(self, covariates: AnyArray) -> list[BoolArray]:
        """Return [covariate, row]: which values are invalid, or in the baseline's extreme tails."""
        columns = zip(self.histograms, covariates.T, strict=False)
        return [histogram.is_in_tails(values) | is_invalid_input(values) for histogram, values in columns]

    def compute_importance_weights(self, covariates: AnyArray, weights: FloatArray) -> FloatArray:
        """Return ``weights`` [row] after one iteration of raking to the baseline's marginal distributions."""
        for histogram, values in zip(self.histograms, covariates.T, strict=False):
            weights = histogram.compute_importance_weights(values, weights)
        return weights


def _select_independent_covariates(covariance: FloatArray) -> list[int]:
    """Run a Cholesky elimination, and return the indices of the covariates with enough residual variance."""
    residual_covariance = covariance.copy()
    min_variance = _MIN_SCORE_VARIANCE * _UNITS_PER_STANDARD_DEVIATION**2
    indices = []
    for i, variance in enumerate(np.diag(covariance)):
        pivot = residual_covariance[i, i]
        if pivot >= max(_MIN_UNEXPLAINED_FRACTION * variance, min_variance):
            indices.append(i)
            residual_covariance -= np.outer(residual_covariance[i], residual_covariance[i]) / pivot
    return indices


@jit_compile
def _apply_whitening(columns: AnyArray, center: FloatArray, matrix: FloatArray, whitened: FloatArray) -> None:
    """Add ``matrix @ (columns - center)`` to ``whitened`` [axis, row]. ``columns`` is [covariate, row].

    Unlike BLAS, this loop rounds a row identically in any batch.
    """
    for axis in range(len(matrix)):
        axis_values = whitened[axis]
        for i in range(len(center)):
            column = columns[i]
            mean = center[i]
            coefficient = matrix[axis, i]
            for row in range(len(axis_values)):
                axis_values[row] += coefficient * (column[row] - mean)
