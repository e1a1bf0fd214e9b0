"""Thresholds for the window means of the residual statistics, derived from the false alarm budget."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtri, ndtri

from streamdrift.arrays import BoolArray, FloatArray
from streamdrift.config import Config
from streamdrift.detection.budget import BUDGET_FRACTION_BY_RESIDUAL_GROUP
from streamdrift.labels.baseline.model_baseline import ModelBaseline, ResidualStatistic
from streamdrift.labels.baseline.outcome_model import (
    CONDITIONAL_RESIDUAL_TYPES,
    COVARIATE_RESIDUAL_TYPES,
    ResidualType,
)
from streamdrift.labels.baseline.scan_windows import WINDOW_SIZES, ResidualThresholds, compute_step_alphas
from streamdrift.labels.batches import LabelSpec
from streamdrift.times import SECOND, WEEK


@dataclass(frozen=True)
class ThresholdTuning:
    # No threshold is below this fraction of ``alerts.min_effect``.
    min_effect_fraction: float = 0.5
    # Dependence of the inputs within this many labels widens their thresholds at every window size.
    input_dependence_labels: int = 1024
    # A principal component of the residuals with less variance is redundant, and is not pooled.
    min_component_variance: float = 0.25
    # Caps the significance level of a pooled test, and of its members.
    max_pooled_alpha: float = 0.01
    # A sustained increase in the loss needs this many standard errors, this many weeks, this multiple of
    # ``retrain.min_harm`` and this fraction of ``retrain.min_labels``.
    sustained_z_score: float = 2.5
    sustained_weeks: int = 2
    sustained_harm_factor: int = 3
    sustained_labels_fraction: float = 0.5
    # The same after a retrain request, when the stream is known to change.
    post_retrain_weeks: int = 1
    post_retrain_harm_factor: int = 2


THRESHOLD_TUNING = ThresholdTuning()


def compute_scan_thresholds(
    baseline: ModelBaseline, false_alarms_per_label: float, spec: LabelSpec, config: Config
) -> ResidualThresholds:
    """Return [window, statistic] thresholds, in baseline standard deviations, that keep to the given rate."""
    statistics = baseline.statistics
    profile = baseline.variance_profile
    input_indices = baseline.get_statistic_indices("input")
    covariate_indices = baseline.get_statistic_indices(*COVARIATE_RESIDUAL_TYPES)
    is_two_sided = _mask_two_sided(baseline)
    alphas = compute_step_alphas(false_alarms_per_label * _allocate_budget(statistics) / (1 + is_two_sided))
    floors = _compute_threshold_floors(baseline, spec, config)

    # Autocorrelated inputs come in clusters, whose sums have far heavier tails.
    tail_factors = np.ones(len(statistics))
    if input_indices:
        inflations = profile.get_variance_inflation(THRESHOLD_TUNING.input_dependence_labels)
        tail_factors[covariate_indices] = inflations[input_indices].mean()
    upper = np.maximum(tail_factors * profile.compute_thresholds(alphas, 1), floors)
    lower = np.maximum(tail_factors * profile.compute_thresholds(alphas, -1), floors)

    critical_z_scores = -ndtri(alphas.clip(max=THRESHOLD_TUNING.max_pooled_alpha))
    indices_by_group = {
        "inputs": input_indices,
        "residuals": baseline.get_statistic_indices(*CONDITIONAL_RESIDUAL_TYPES),
    }
    projections = []
    for group, indices in indices_by_group.items():
        group_alphas = compute_step_alphas(false_alarms_per_label * BUDGET_FRACTION_BY_RESIDUAL_GROUP[group])
        projections.append(_compute_pooled_projection(baseline, indices, critical_z_scores, group_alphas))
    pooled_score_mask = np.isin(np.arange(len(statistics)), covariate_indices)
    return ResidualThresholds(
        upper, np.where(is_two_sided, lower, np.inf), np.stack(projections), pooled_score_mask
    )


def lower_sustained_loss_thresholds(
    thresholds: ResidualThresholds,
    baseline: ModelBaseline,
    spec: LabelSpec,
    config: Config,
    *,
    is_post_retrain: bool,
) -> ResidualThresholds:
    """Return ``thresholds`` with lower ones for a large increase in the loss over a window of weeks.

    A year has few such windows, so each can have a large alpha. This affects only slow streams, where
    low-frequency variation in the baseline would otherwise hide months of degradation.
    """
    tuning = THRESHOLD_TUNING
    weeks = tuning.post_retrain_weeks if is_post_retrain else tuning.sustained_weeks
    harm_factor = tuning.post_retrain_harm_factor if is_post_retrain else tuning.sustained_harm_factor
    min_effect = (
        harm_factor
        * config.retrain.min_inferred_harm
        * baseline.mean_loss
        / baseline.scale[baseline.loss_index]
    )
    min_window_size = max(
        tuning.sustained_labels_fraction * config.retrain.min_labels,
        spec.events_per_second * weeks * WEEK / SECOND,
    )
    upper = thresholds.upper.copy()
    loss_indices = baseline.get_statistic_indices("surprise", "loss")
    for i in np.flatnonzero(min_window_size <= WINDOW_SIZES):
        standard_errors = baseline.variance_profile.compute_standard_error(int(WINDOW_SIZES[i]))[loss_indices]
        lowered = np.maximum(tuning.sustained_z_score * standard_errors, min_effect)
        upper[i, loss_indices] = np.minimum(upper[i, loss_indices], lowered)
    return replace(thresholds, upper=upper)


def _mask_two_sided(baseline: ModelBaseline) -> BoolArray:
    """Return the [statistic] mask of those whose decrease also raises an alarm."""
    two_sided_types: list[ResidualType] = ["bias", "prior", "input"]
    if baseline.regression_model:
        two_sided_types.append("slope" if baseline.task.output_type != "none" else "surprise")
    is_two_sided = np.array([statistic.residual_type in two_sided_types for statistic in baseline.statistics])
    # The second boundary statistic is a bias.
    is_two_sided[baseline.get_statistic_indices("border")[1:]] = True
    return is_two_sided


def _compute_threshold_floors(baseline: ModelBaseline, spec: LabelSpec, config: Config) -> FloatArray:
    """Return the [statistic] minimum thresholds, which are higher if the baseline may have missed a cycle."""
    floor = THRESHOLD_TUNING.min_effect_fraction * config.alerts.min_effect
    short_baseline_factor = baseline.get_short_baseline_factor(spec.has_timestamps)
    # Daily and weekly cycles affect the loss and the class proportions far more than conditional residuals.
    is_conditional = [
        statistic.residual_type in CONDITIONAL_RESIDUAL_TYPES for statistic in baseline.statistics
    ]
    floors = floor * np.where(is_conditional, short_baseline_factor, 2 * short_baseline_factor - 1)
    floors[baseline.get_statistic_indices("unknown")] = floor
    floors[baseline.get_statistic_indices("score")] = np.inf
    if baseline.task.output_type != "none":
        # The residuals also detect a label shift, so a short baseline's proportions need not be trusted.
        floors[baseline.get_statistic_indices("prior")] = floor * short_baseline_factor**2
    return floors


def _compute_pooled_projection(
    baseline: ModelBaseline, member_indices: list[int], critical_z_scores: FloatArray, alphas: FloatArray
) -> FloatArray:
    """Return the [window, component, residual] projection for Hotelling's T² test of ``member_indices``.

    It maps signed scores, each a mean over its threshold, to a vector whose norm is 1 at level ``alphas``.
    ``critical_z_scores`` is [window, statistic]: the normal quantile that corresponds to each threshold.
    """
    residual_count = len(baseline.correlation)
    variances, components = np.linalg.eigh(baseline.correlation[np.ix_(member_indices, member_indices)])
    is_kept = variances >= THRESHOLD_TUNING.min_component_variance
    whitening = np.zeros((residual_count, residual_count))
    whitening[: is_kept.sum(), member_indices] = (components[:, is_kept] / np.sqrt(variances[is_kept])).T
    degrees_of_freedom = max(is_kept.sum(), 1)
    critical_norms = np.sqrt(chdtri(degrees_of_freedom, alphas.clip(max=THRESHOLD_TUNING.max_pooled_alpha)))
    return whitening * (critical_z_scores[:, :residual_count] / critical_norms)[:, None]


def _allocate_budget(statistics: Sequence[ResidualStatistic]) -> FloatArray:
    """Return each statistic's fraction of the budget. Each residual type is a group, as are all segments."""
    groups = ["segment" if statistic.segment_code else statistic.residual_type for statistic in statistics]
    group_sizes = Counter(groups)
    return np.array([BUDGET_FRACTION_BY_RESIDUAL_GROUP[group] / group_sizes[group] for group in groups])
