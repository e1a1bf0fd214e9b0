"""Daily and weekly seasonality, for the series in which the reference shows it significantly.

A few harmonic regression models are compared by cross-validation over whole days. The residuals come from the
same out-of-fold predictions, so they include the error that the model will have on new data.
"""

from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import AnyArray, FloatArray, IntArray
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.reference import SeasonalModelV2
from streamdrift.sketches.calendar_terms import (
    DAILY_TERMS,
    DAY_OF_WEEK_TERMS,
    INTERCEPT_TERMS,
    TERM_COUNT,
    WEEKEND_DAILY_TERMS,
    WEEKEND_TERMS,
    WEEKLY_TERMS,
)
from streamdrift.times import DAY

# Each model is a list of calendar terms. The first has no seasonality.
_CANDIDATE_MODELS = (
    INTERCEPT_TERMS,
    INTERCEPT_TERMS + WEEKEND_TERMS,
    INTERCEPT_TERMS + DAY_OF_WEEK_TERMS,
    INTERCEPT_TERMS + DAILY_TERMS[:4],
    INTERCEPT_TERMS + DAILY_TERMS[:4] + WEEKEND_TERMS,
    INTERCEPT_TERMS + DAILY_TERMS[:4] + WEEKLY_TERMS,
    INTERCEPT_TERMS + DAILY_TERMS[:4] + DAY_OF_WEEK_TERMS + WEEKLY_TERMS,
    INTERCEPT_TERMS + DAILY_TERMS,
    INTERCEPT_TERMS + DAILY_TERMS + WEEKEND_TERMS + WEEKEND_DAILY_TERMS,
    INTERCEPT_TERMS + DAILY_TERMS + WEEKEND_TERMS + WEEKEND_DAILY_TERMS + DAY_OF_WEEK_TERMS + WEEKLY_TERMS,
)


@dataclass(frozen=True)
class _SeasonalityThresholds:
    # Days are assigned to folds in rotation. The count is coprime to 7, so no fold holds every Monday.
    fold_count: int = 5
    # In microseconds. With less than about two days, no time of day can be cross-validated.
    min_duration: int = 2 * DAY - DAY // 8
    # In variances of one row: the reduction in squared error that a seasonal model needs, plus a penalty for
    # each term. Noise achieves it in about one series in a thousand.
    min_error_reduction: float = 10.0
    penalty_per_term: float = 0.5
    # A series that covers this fraction of the events is weighted by the event counts without a test.
    min_full_coverage: float = 0.99
    # Relative to the total weight. It keeps at 0 the terms that are collinear in the reference.
    ridge_penalty: float = 1e-4


_THRESHOLDS = _SeasonalityThresholds()

_MIN_NOISE_VARIANCE = 1e-12
# The group of the series that are weighted by the event counts.
_DEFAULT_GROUP = -1


@stored_as(SeasonalModelV2)
@dataclass(frozen=True)
class SeasonalModel:
    """The regression of each seasonal series on the calendar terms."""

    seasonal_indices: IntArray  # [seasonal series] its index among all series
    coefficients: AnyArray  # float32 [term, seasonal series]


def remove_seasonality(
    terms: FloatArray, sums: FloatArray, sample_sizes: FloatArray, event_counts: FloatArray, times: IntArray
) -> SeasonalModel:
    """Fit a seasonal model, subtract its out-of-fold predictions from ``sums`` in place, and return it.

    ``terms`` is [row, term], ``sums`` and ``sample_sizes`` are [row, series], and ``event_counts`` and
    ``times`` (microseconds) are [row]. A series whose fraction of the events is itself seasonal, as a
    segment's may be, is weighted by its own sample sizes.
    """
    coverages = np.maximum(sample_sizes.sum(axis=0), 1) / event_counts.sum()
    partial_indices = np.flatnonzero(coverages < _THRESHOLDS.min_full_coverage)
    # Many series count the same events. A weighted sum of their sample sizes identifies those groups.
    fingerprints = np.sqrt(np.arange(1, len(event_counts) + 1)) @ sample_sizes[:, partial_indices]
    _, first_indices, fingerprint_indices = np.unique(fingerprints, return_index=True, return_inverse=True)
    representatives = partial_indices[first_indices]
    row_coverages = sample_sizes[:, representatives] / event_counts[:, None]
    coverage_model, _ = fit_seasonal_model(terms, row_coverages, event_counts, times)
    has_seasonal_coverage = np.isin(fingerprint_indices, coverage_model.seasonal_indices)
    # [series] the index of the series whose sample sizes are its weights, or _DEFAULT_GROUP.
    groups = np.full(len(coverages), _DEFAULT_GROUP)
    groups[partial_indices[has_seasonal_coverage]] = representatives[
        fingerprint_indices[has_seasonal_coverage]
    ]

    seasonal_indices = []
    coefficients = []
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        if group == _DEFAULT_GROUP:
            weights = event_counts
            expected_sizes = np.outer(event_counts, coverages[members])
        else:
            weights = sample_sizes[:, group]
            expected_sizes = np.maximum(weights, 1)[:, None]
        model, predictions = fit_seasonal_model(terms, sums[:, members] / expected_sizes, weights, times)
        seasonal_members = members[model.seasonal_indices]
        seasonal_indices.append(seasonal_members)
        coefficients.append(model.coefficients)
        sums[:, seasonal_members] -= sample_sizes[:, seasonal_members] * predictions
    return SeasonalModel(np.concatenate(seasonal_indices), np.concatenate(coefficients, axis=1))


def fit_seasonal_model(
    terms: FloatArray, values: FloatArray, weights: FloatArray, times: IntArray
) -> tuple[SeasonalModel, FloatArray]:
    """Regress ``values`` [row, series] on ``terms`` [row, term] by weighted ridge regression.

    ``weights`` and ``times`` (microseconds) are [row]. Returns the model, and its out-of-fold predictions
    [row, seasonal series].
    """
    fold_indices = (times - times[0]) // DAY % _THRESHOLDS.fold_count
    fold_masks = [fold_indices == fold_index for fold_index in np.unique(fold_indices)]
    if len(fold_masks) < 2 or times[-1] - times[0] < _THRESHOLDS.min_duration:
        return SeasonalModel(np.zeros(0, np.int64), np.zeros((TERM_COUNT, 0), np.float32)), values[:, :0]
    weighted_terms = terms * weights[:, None]
    # The normal equations of each fold: X'WX [fold, term, term] and X'Wy [fold, term, series].
    grams = np.array([weighted_terms[mask].T @ terms[mask] for mask in fold_masks])
    cross_products = np.array([weighted_terms[mask].T @ values[mask] for mask in fold_masks])
    # The intercept is not penalized.
    ridge = _THRESHOLDS.ridge_penalty * weights.sum() * np.diag(np.arange(TERM_COUNT) > 0)

    def solve_coefficients(model: list[int], gram: FloatArray, cross_product: FloatArray) -> FloatArray:
        """Return [term, series], with zeros for the terms that are not in ``model``."""
        solution = np.zeros(cross_product.shape)
        solution[model] = np.linalg.solve((gram + ridge)[np.ix_(model, model)], cross_product[model])
        return solution

    def fit_out_of_fold(model: list[int], series: slice | IntArray) -> FloatArray:
        """Return coefficients [fold, term, series], each fitted to all other folds."""
        products = cross_products[:, :, series]
        return np.array(
            [
                solve_coefficients(model, grams.sum(0) - fold_gram, products.sum(0) - fold_product)
                for fold_gram, fold_product in zip(grams, products, strict=True)
            ]
        )

    squared_errors = np.empty((len(_CANDIDATE_MODELS), values.shape[1]))
    for model_index, model in enumerate(_CANDIDATE_MODELS):
        # The sum over the folds of y'Wy + b'(X'WX b - 2 X'Wy).
        b = fit_out_of_fold(model, slice(None))
        error_change = (b * (grams @ b - 2 * cross_products)).sum(axis=(0, 1))
        squared_errors[model_index] = weights @ values**2 + error_change
    noise_variances = squared_errors.min(axis=0) / np.count_nonzero(weights) + _MIN_NOISE_VARIANCE
    term_counts = np.array([len(model) for model in _CANDIDATE_MODELS])
    penalties = _THRESHOLDS.min_error_reduction + _THRESHOLDS.penalty_per_term * term_counts
    penalties[0] = 0
    best_models = np.argmin(squared_errors + np.outer(penalties, noise_variances), axis=0)  # [series]

    seasonal_indices = np.flatnonzero(best_models)
    coefficients = np.zeros((TERM_COUNT, len(seasonal_indices)))
    predictions = np.zeros((len(values), len(seasonal_indices)))
    for model_index in np.unique(best_models[seasonal_indices]):
        model = _CANDIDATE_MODELS[model_index]
        columns = np.flatnonzero(best_models[seasonal_indices] == model_index)
        series = seasonal_indices[columns]
        coefficients[:, columns] = solve_coefficients(model, grams.sum(0), cross_products.sum(0)[:, series])
        for mask, fold_coefficients in zip(fold_masks, fit_out_of_fold(model, series), strict=True):
            predictions[np.ix_(mask, columns)] = terms[mask] @ fold_coefficients
    return SeasonalModel(seasonal_indices, coefficients.astype(np.float32)), predictions
