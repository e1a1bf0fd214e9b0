"""A model version's baseline: its outcome model, and the null distribution of its residual statistics.

A statistic is one residual of the outcome model, over all rows or over one segment. The statistics over all
rows come first, in the order of the residuals. Times and durations are in microseconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from streamdrift.arrays import FloatArray, IntArray
from streamdrift.labels.baseline.outcome_model import (
    CONDITIONAL_RESIDUAL_TYPES,
    ClassificationOutcomeModel,
    OutcomeModel,
    RegressionOutcomeModel,
    ResidualType,
)
from streamdrift.labels.baseline.scan_windows import LABELS_PER_STEP, MAX_WINDOW_SIZE
from streamdrift.labels.encoding import UNNAMED_CODE
from streamdrift.labels.tables import LabeledPredictions, Predictions
from streamdrift.labels.task import PredictionTask
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import LabelBaselineV2, ModelBaselineV2, ResidualStatisticV2
from streamdrift.stats.change_point import remove_level_shifts
from streamdrift.stats.jackknife import sum_by_group
from streamdrift.stats.quantile_histogram import QuantileHistogram
from streamdrift.stats.residual_variance import ResidualVarianceProfile
from streamdrift.times import DAY, WEEK

MIN_BASELINE_ROWS = 300
MAX_MODEL_VERSIONS = 8


@dataclass(frozen=True)
class BaselineTuning:
    # The size limit of a baseline's sample, which is thinned in contiguous runs to preserve autocorrelation.
    max_sample_rows: int = 1 << 17
    sample_run_rows: int = 1024
    # Rows that suffice for a mean that need only be approximate.
    approximation_rows: int = 1 << 14
    # A baseline needs this many labels that differ from the most frequent class or value.
    min_minority_labels: int = 5
    # Only a sample of this duration is searched for degradation, which needs a week on either side.
    min_degradation_search_duration: int = 2 * WEEK

    # A segment gets statistics if it has this many rows, but not so many that they repeat the overall ones.
    min_segment_rows: int = 50
    max_segment_fraction: float = 0.9
    max_segments: int = 64
    # Segments get bias statistics only if at most this many classes are monitored.
    max_segment_bias_classes: int = 3

    # Residuals have low-frequency variation if this many labels are worth one independent label.
    min_low_frequency_inflation: float = 3.0
    # That is tested at this window size. In longer windows a small baseline's inflation is extrapolated.
    low_frequency_window_rows: int = 256

    # A baseline shorter than about a week, or a day, may have missed that cycle, and gets these factors.
    min_weekly_cycle_duration: int = 6 * DAY
    min_daily_cycle_duration: float = 0.9 * DAY
    missed_weekly_cycle_factor: float = 2.0
    missed_daily_cycle_factor: float = 4.0


BASELINE_TUNING = BaselineTuning()


@stored_as(ResidualStatisticV2)
@dataclass(frozen=True)
class ResidualStatistic:
    residual_type: ResidualType
    residual_index: int  # in the result of the outcome model's ``compute_residuals``
    segment_code: int = UNNAMED_CODE  # ``UNNAMED_CODE`` means all rows


@stored_as(ModelBaselineV2)
@dataclass(frozen=True)
class ModelBaseline:
    """How one model version's predictions relate to the labels in the absence of drift."""

    version: int  # the name code of the model version
    classification_model: ClassificationOutcomeModel | None  # exactly one of the two models is set
    regression_model: RegressionOutcomeModel | None
    statistics: tuple[ResidualStatistic, ...]
    center: FloatArray  # [statistic] the weighted mean of the residual
    scale: FloatArray  # [statistic] the standard deviation of the centered, weighted residual
    mean_variance: FloatArray  # [statistic] the mean of ``compute_statistic_variances``
    variance_profile: ResidualVarianceProfile
    correlation: FloatArray  # [conditional residual, conditional residual] over all rows
    mean_expected_loss: float
    expected_loss_histogram: QuantileHistogram
    metrics: dict[str, tuple[float, float]]  # name to (value, margin of the confidence interval)
    start_time: int
    end_time: int
    row_count: int  # before sampling
    variance_duration: int  # of the rows that ``variance_profile`` was fitted on
    degraded_row_count: int  # rows after ``end_time`` that were excluded because the model had degraded

    @property
    def outcome_model(self) -> OutcomeModel:
        model = self.classification_model or self.regression_model
        assert model is not None
        return model

    @property
    def task(self) -> PredictionTask:
        return self.outcome_model.task

    @property
    def mean_loss(self) -> float:
        return float(self.center[self.loss_index])

    @property
    def loss_index(self) -> int:
        """The index of the loss statistic over all rows."""
        return self.get_statistic_indices("loss")[0]

    @property
    def has_low_frequency_variation(self) -> bool:
        """Whether the residuals are so autocorrelated that a few weeks are not representative of the next."""
        inflation = self.variance_profile.get_variance_inflation(BASELINE_TUNING.low_frequency_window_rows)
        max_inflation = inflation[self.get_statistic_indices("surprise", "bias")].max()
        return bool(max_inflation >= BASELINE_TUNING.min_low_frequency_inflation)

    def compute_mean_loss(self, rows: LabeledPredictions) -> float:
        losses = self.outcome_model.compute_residuals(rows)[self.loss_index]
        return float(np.average(losses, weights=rows.weight))

    def compute_effective_sample_size(self, rows: Predictions) -> float:
        """Return the baseline's sample size divided by the largest design effect of reweighting to ``rows``.

        The result decreases as the expected loss or any covariate shifts away from the baseline.
        """
        model = self.outcome_model
        variables = [
            (self.expected_loss_histogram, model.compute_expected_loss(rows)),
            *zip(model.whitener.histograms, rows.covariates.T, strict=False),
        ]
        design_effect = max(histogram.compute_design_effect(values) for histogram, values in variables)
        return self.variance_profile.row_count / design_effect

    def compute_loss_standard_error(self, label_count: int) -> float:
        """Return the standard error of the mean loss of ``label_count`` labels minus ``mean_loss``."""
        standard_errors = self.variance_profile.compute_standard_error(label_count)
        return float(standard_errors[self.loss_index] * self.scale[self.loss_index])

    def get_statistic_indices(self, *residual_types: ResidualType) -> list[int]:
        """Return the indices of the statistics over all rows that have one of ``residual_types``."""
        return [
            index
            for index, statistic in enumerate(self.statistics)
            if statistic.residual_type in residual_types and not statistic.segment_code
        ]

    def get_short_baseline_factor(self, has_timestamps: bool) -> float:
        """Return a safety factor for thresholds: above 1 if a daily or weekly cycle may have been missed."""
        tuning = BASELINE_TUNING
        if not has_timestamps or self.variance_duration >= tuning.min_weekly_cycle_duration:
            return 1.0
        if self.variance_duration >= tuning.min_daily_cycle_duration:
            return tuning.missed_weekly_cycle_factor
        return tuning.missed_daily_cycle_factor

    def compute_standardized_residuals(self, rows: LabeledPredictions, indices: list[int]) -> FloatArray:
        """Return [statistic, row] for the statistics at ``indices``: mean 0, variance 1 in the baseline."""
        statistics = [self.statistics[index] for index in indices]
        residual_indices = [statistic.residual_index for statistic in statistics]
        residuals = self.outcome_model.compute_residuals(rows)[residual_indices]
        weights = compute_statistic_weights(statistics, rows)
        return (residuals - self.center[indices, None]) * weights / self.scale[indices, None]

    def compute_scale_inflation(self, rows: LabeledPredictions, indices: list[int]) -> FloatArray:
        """Return, per index, the statistic's null standard deviation on ``rows`` over the baseline's.

        The ratio is at least 1. Harmless covariate shift can move traffic to uncertain predictions, or into
        a small segment.
        """
        statistics = [self.statistics[index] for index in indices]
        mean_variances = compute_statistic_variances(self.outcome_model, statistics, rows).mean(axis=1)
        return np.sqrt(np.maximum(mean_variances / np.maximum(self.mean_variance[indices], 1e-300), 1))

    def compute_mean_product(self, rows: LabeledPredictions, statistic_index: int) -> float:
        """Return mean(covariate) * mean(residual) for an ``input`` statistic, in units of its scale.

        This part of the statistic is not a covariance, so it is no evidence of a changed effect. If both
        means vary slowly, their product has a much heavier tail than either.
        """
        model = self.outcome_model
        axis = self.get_statistic_indices("input").index(statistic_index)
        covariate = model.whitener.transform(rows.covariates)[axis]
        residuals = model.compute_residuals(rows)[model.interaction_residual_index]
        means = np.average((covariate, residuals), axis=1, weights=rows.weight)
        return float(means.prod() * rows.weight.mean() / self.scale[statistic_index])

    def with_variance_from_baseline(self, other: ModelBaseline) -> ModelBaseline:
        """Return a baseline whose variance inflation is at least that of ``other``, for common statistics."""
        other_index_by_statistic = {statistic: index for index, statistic in enumerate(other.statistics)}
        is_common = np.array([statistic in other_index_by_statistic for statistic in self.statistics])
        other_indices = [other_index_by_statistic.get(statistic, 0) for statistic in self.statistics]
        profile = self.variance_profile.with_min_inflation(
            other.variance_profile.variance_inflation[:, other_indices] * is_common,
            other.variance_profile.degrees_of_freedom[:, other_indices],
        )
        return replace(self, variance_profile=profile)

    def with_variance_from_rows(self, rows: LabeledPredictions) -> ModelBaseline:
        """Return a baseline with the same means, whose variance inflation is at least that within ``rows``.

        A level shift in ``rows`` is removed first, since it may be drift that has not yet raised an alarm.
        """
        rows = rows[np.argsort(rows.time, kind="stable")]
        all_indices = list(range(len(self.statistics)))
        residuals = remove_level_shifts(self.compute_standardized_residuals(rows, all_indices))
        residuals /= np.maximum(residuals.std(axis=1), 1)[:, None]
        observed = fit_variance_profile(residuals, self.statistics, rows, stride=1)
        profile = self.variance_profile.with_min_inflation(
            observed.variance_inflation, observed.degrees_of_freedom
        )
        duration = max(self.variance_duration, int(np.ptp(rows.time)))
        return replace(self, variance_profile=profile, variance_duration=duration)

    def compute_step_sums(self, rows: LabeledPredictions) -> FloatArray:
        """Return [step, statistic]: the standardized residuals summed over each ``LABELS_PER_STEP`` rows.

        ``rows`` must be a whole number of steps. A segment's statistics read only that segment's rows, so the
        cost hardly grows with the number of segments.
        """
        residuals = self.outcome_model.compute_residuals(rows)
        weights = rows.weight.astype(float)
        overall_count = len(residuals)
        step_count = len(rows) // LABELS_PER_STEP
        residual_sums = np.empty((len(self.statistics), step_count))
        weight_sums = np.empty_like(residual_sums)
        residuals_by_step = residuals.reshape(overall_count, -1, LABELS_PER_STEP)
        weights_by_step = weights.reshape(-1, LABELS_PER_STEP)
        residual_sums[:overall_count] = np.einsum("dsr,sr->ds", residuals_by_step, weights_by_step)
        weight_sums[:overall_count] = weights_by_step.sum(axis=1)

        # Segment code to (row indices, their step indices, weight per step).
        segments: dict[int, tuple[IntArray, IntArray, FloatArray]] = {}
        for index, statistic in enumerate(self.statistics[overall_count:], overall_count):
            if statistic.segment_code not in segments:
                row_indices = np.flatnonzero(rows.is_in_segment(statistic.segment_code))
                step_indices = row_indices // LABELS_PER_STEP
                step_weights = sum_by_group(step_indices, weights[row_indices], step_count)
                segments[statistic.segment_code] = row_indices, step_indices, step_weights
            row_indices, step_indices, step_weights = segments[statistic.segment_code]
            weighted_residuals = residuals[statistic.residual_index, row_indices] * weights[row_indices]
            residual_sums[index] = sum_by_group(step_indices, weighted_residuals, step_count)
            weight_sums[index] = step_weights
        return ((residual_sums - weight_sums * self.center[:, None]) / self.scale[:, None]).T


@stored_as(LabelBaselineV2)
@dataclass(frozen=True)
class LabelBaseline:
    """The baselines of the model versions in a reference, and the names that their codes stand for."""

    model_baselines: tuple[ModelBaseline, ...] = ()  # the newest last
    names_by_code: dict[int, str] = field(default_factory=dict)


def fit_variance_profile(
    residuals: FloatArray, statistics: Sequence[ResidualStatistic], rows: LabeledPredictions, stride: int
) -> ResidualVarianceProfile:
    """Fit the long-run variance of standardized ``residuals`` [statistic, row].

    ``rows`` are one in every ``stride`` runs of the stream. A segment has too few rows to reveal variation
    that is common to all rows, so it inherits part of the inflation of the same residual over all rows.
    """
    rows_per_week = len(rows) * stride * WEEK / max(int(np.ptp(rows.time)), 1)
    input_indices = [i for i, statistic in enumerate(statistics) if statistic.residual_type == "input"]
    run_length = MAX_WINDOW_SIZE if stride == 1 else BASELINE_TUNING.sample_run_rows
    profile = ResidualVarianceProfile.fit(residuals, run_length, rows_per_week, input_indices)
    overall_indices = [statistic.residual_index for statistic in statistics]
    weights = compute_statistic_weights(statistics, rows.downsample(BASELINE_TUNING.approximation_rows))
    inherited_fractions = np.sqrt((weights > 0).mean(axis=1))
    return profile.with_min_inflation(
        1 + inherited_fractions * (profile.variance_inflation[:, overall_indices] - 1),
        profile.degrees_of_freedom[:, overall_indices],
    )


def compute_statistic_weights(
    statistics: Sequence[ResidualStatistic], rows: LabeledPredictions
) -> FloatArray:
    """Return [statistic, row]: the row's weight, or 0 outside the statistic's segment."""
    weights = rows.weight.astype(float)
    segment_codes = [statistic.segment_code for statistic in statistics]
    if not any(segment_codes):
        return np.broadcast_to(weights, (len(statistics), len(rows)))
    return np.stack([weights * rows.is_in_segment(code) if code else weights for code in segment_codes])


def compute_statistic_variances(
    model: OutcomeModel, statistics: Sequence[ResidualStatistic], rows: LabeledPredictions
) -> FloatArray:
    """Return [statistic, row]: the weighted residual's null variance, up to a factor per statistic."""
    conditional_variances = model.compute_residual_variances(rows)
    constant_variance = np.ones(len(rows))
    variances = [
        conditional_variances[statistic.residual_index]
        if statistic.residual_type in CONDITIONAL_RESIDUAL_TYPES
        else constant_variance
        for statistic in statistics
    ]
    return np.stack(variances) * compute_statistic_weights(statistics, rows) ** 2
