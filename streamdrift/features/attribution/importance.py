"""Estimates each feature's importance to the predictions, and measures how the predictions changed.

The importance comes from a surrogate of the model: an additive model on binned features, fitted to the
predictions by backfitting (Hastie and Tibshirani 1990). It needs neither the model nor labels. A feature's
importance is the standard deviation of its term, as a fraction of the sum over all features.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import AnyArray, FloatArray, IntArray
from streamdrift.sketches.row_sample import RowSample, SampleColumn


@dataclass(frozen=True)
class ImportanceTuning:
    min_rows: int = 100
    max_rows: int = 4000
    # A number has at most this many bins, and a category at most this many, with this many rows in each.
    max_numeric_bins: int = 16
    max_categorical_bins: int = 64
    min_rows_per_bin: int = 25
    # Each round adds up to this many features whose bins explain the residual by this z-score.
    round_count: int = 4
    features_per_round: int = 12
    min_feature_z: float = 4.0
    passes_per_round: int = 4
    # If the surrogate explains less of the predictions' variance, the importance is unknown.
    min_explained_variance: float = 0.3
    # The most frequent predicted classes, each of which is one output of the surrogate.
    max_classes: int = 4
    # A change in the predictions is measured on this many rows, and is 0 under this z-score.
    min_change_rows: int = 30
    min_change_z: float = 3.0


_TUNING = ImportanceTuning()


def estimate_importance(
    rows: RowSample, columns: Sequence[SampleColumn], is_multiclass: bool = False
) -> dict[str, float] | None:
    """Return the importance of every column, which sums to 1, or None if ``rows`` cannot show it.

    With ``is_multiclass``, the predictions are class indices.
    """
    rows = rows.take(~np.isnan(rows.predictions)).select_bottom_k(_TUNING.max_rows)
    if len(rows) < _TUNING.min_rows or not columns:
        return None
    residuals = _encode_outputs(rows.predictions, is_multiclass)  # [output, row]
    residuals -= residuals.mean(axis=1, keepdims=True)
    total_squares = np.square(residuals).sum()
    if not total_squares > 0:
        return None
    smoothers = [_Smoother(values, column) for values, column in zip(rows.values.T, columns, strict=True)]
    terms: dict[int, FloatArray] = {}  # by column index: [output, row]
    for _ in range(_TUNING.round_count):
        z_scores = np.array(
            [0 if index in terms else each.compute_fit_z(residuals) for index, each in enumerate(smoothers)]
        )
        best_indices = np.argsort(-z_scores, kind="stable")[: _TUNING.features_per_round]
        for index in best_indices[z_scores[best_indices] >= _TUNING.min_feature_z].tolist():
            # An earlier feature of this round may have explained the same part of the residual.
            if smoothers[index].compute_fit_z(residuals) >= _TUNING.min_feature_z:
                terms[index] = smoothers[index].fit_residuals(residuals)
                residuals -= terms[index]
        for index in list(terms) * _TUNING.passes_per_round:
            correction = smoothers[index].fit_residuals(residuals)
            terms[index] += correction
            residuals -= correction

    residual_squares = np.square(residuals).sum()
    deviations = np.zeros(len(columns))
    for index, term in terms.items():
        noise_squares = smoothers[index].degrees_of_freedom * residual_squares / len(rows)
        deviations[index] = np.sqrt(max(np.square(term).sum() - noise_squares, 0))
    if residual_squares > (1 - _TUNING.min_explained_variance) * total_squares or not deviations.any():
        return None
    fractions = (deviations / deviations.sum()).tolist()
    return {column.feature: fraction for column, fraction in zip(columns, fractions, strict=True)}


def measure_prediction_change(
    baseline: RowSample, window: RowSample, is_multiclass: bool = False
) -> float | None:
    """Return ``Impact.prediction_change``: 0 within sampling noise, and None for too few predictions."""
    before, after = (each.predictions[~np.isnan(each.predictions)] for each in (baseline, window))
    if min(len(before), len(after)) < _TUNING.min_change_rows:
        return None
    predictions = np.concatenate([before, after]).astype(np.float64)
    error_factor = np.sqrt(1 / len(before) + 1 / len(after))
    if is_multiclass:
        classes = predictions.astype(np.int64)
        pooled = np.bincount(classes) / len(classes)
        window_fractions = np.bincount(classes[len(before) :], minlength=len(pooled)) / len(after)
        changes = np.abs(window_fractions - pooled) * len(classes) / len(before)
        is_significant = changes > _TUNING.min_change_z * np.sqrt(pooled * (1 - pooled)) * error_factor
        return float(changes.sum() / 2) if is_significant.any() else 0.0
    change = predictions[len(before) :].mean() - predictions[: len(before)].mean()
    if abs(change) <= _TUNING.min_change_z * predictions.std() * error_factor:
        return 0.0
    return float(change / (predictions[: len(before)].std() or predictions.std()))


def _encode_outputs(predictions: AnyArray, is_multiclass: bool) -> FloatArray:
    """Return [output, row]: indicators of the frequent classes, or the predictions without their extremes."""
    if is_multiclass:
        frequent_classes = np.argsort(-np.bincount(predictions.astype(np.int64)), kind="stable")
        return (predictions == frequent_classes[: _TUNING.max_classes, None]).astype(np.float64)
    ordered = np.sort(predictions)
    extreme_count = len(ordered) // 1000
    return np.clip(predictions, ordered[extreme_count], ordered[-1 - extreme_count])[None].astype(np.float64)


def _assign_bins(values: AnyArray, column: SampleColumn) -> IntArray:
    """Return [row] consecutive bin indices from 0. Missing values share a bin, as do rare categories."""
    max_bins = max(len(values) // _TUNING.min_rows_per_bin, 2)
    distinct_values, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    if column.is_categorical or len(counts) <= _TUNING.max_numeric_bins:
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        return np.minimum(ranks, min(max_bins, _TUNING.max_categorical_bins) - 1)[indices]
    bin_count = min(max_bins, _TUNING.max_numeric_bins)
    quantile_bins = (np.cumsum(counts) - counts // 2 - 1) * bin_count // len(values)
    quantile_bins[np.isnan(distinct_values)] = bin_count
    return np.unique(quantile_bins, return_inverse=True)[1][indices]


class _Smoother:
    """Fits a function of one feature: a mean for each bin and, for a number, one slope within all bins."""

    def __init__(self, values: AnyArray, column: SampleColumn) -> None:
        self._bins = _assign_bins(values, column)
        self._bin_sizes = np.bincount(self._bins)
        numbers = np.zeros(len(values)) if column.is_categorical else np.nan_to_num(values.astype(np.float64))
        offsets = numbers - self._compute_bin_means(numbers)
        norm = np.sqrt(np.square(offsets).sum())
        self._unit_offsets = offsets / (norm or 1)
        self.degrees_of_freedom = len(self._bin_sizes) - 1 + bool(norm)

    def fit_residuals(self, residuals: FloatArray) -> FloatArray:
        """Return the least-squares fit to ``residuals``. Both are [output, row]."""
        offsets = self._unit_offsets
        return np.array(
            [self._compute_bin_means(each) + (each * offsets).sum() * offsets for each in residuals]
        )

    def compute_fit_z(self, residuals: FloatArray) -> float:
        """Return the standardized chi-square statistic of the variance that the fit explains."""
        residual_variance = np.square(residuals).sum() / len(self._bins)
        if not (self.degrees_of_freedom and residual_variance > 0):
            return 0.0
        chi_square = np.square(self.fit_residuals(residuals)).sum() / residual_variance
        return float((chi_square - self.degrees_of_freedom) / np.sqrt(2 * self.degrees_of_freedom))

    def _compute_bin_means(self, values: FloatArray) -> FloatArray:
        """Return [row] the mean of ``values`` in the row's bin."""
        return (np.bincount(self._bins, values) / self._bin_sizes)[self._bins]
