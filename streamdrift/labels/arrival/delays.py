"""Estimates the distribution of label delays and the label coverage, and tests both for bias.

Delays are right-truncated: a recent prediction can only have a label with a short delay. Each label is
therefore weighted by one over the number of predictions that are at least as old as its delay (the risk
set). The cumulative weight estimates the fraction of all predictions that are labeled by each age.
Times, delays and ages are in microseconds.
"""

from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import BoolArray, FloatArray, IntArray
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.labels.task import PredictionTask
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import LabelDelaysV2
from streamdrift.stats.jackknife import sum_by_group


@dataclass(frozen=True)
class DelayTuning:
    """Effect sizes are in standard deviations of one row."""

    # Labels needed for any estimate.
    min_labels: int = 100
    # At this fraction of labeled predictions, the missing labels are too few to bias the rest.
    min_full_coverage: float = 0.9
    # A risk set counts as at least this many predictions, since fewer say little about an age.
    min_risk_set_rows: int = 50
    # Labels that an outcome group needs for its own percentiles, and for a comparison with the others.
    min_group_rows: int = 10
    # This many consecutive predictions count as having the same age.
    age_stratum_rows: int = 32
    # A difference between groups must exceed both this many standard errors and the effect size of its test.
    min_z_score: float = 4.0
    min_outcome_dependence_effect: float = 0.15
    min_selection_bias_effect: float = 0.1
    # The percentile of the delay by which nearly all labels have arrived.
    maturity_percentile: int = 98
    # Arrivals have plateaued once this many labels are outside the largest group, and the oldest
    # predictions are ``plateau_age_factor`` times as old as every group's ``plateau_percentile``.
    min_plateau_minority_labels: int = 30
    plateau_age_factor: int = 2
    plateau_percentile: int = 95
    # Missing labels cannot hide an outcome if they are at most this fraction of the minority labels.
    max_missing_minority_fraction: float = 0.1


DELAY_TUNING = DelayTuning()

_PERCENTILE_LEVELS = np.linspace(0, 1, 101)
_ROUNDING_TOLERANCE = 1e-9


@stored_as(LabelDelaysV2)
@dataclass(frozen=True)
class LabelDelays:
    """An estimate of when labels arrive. ``compute_outcome_groups`` defines the groups."""

    coverage: float  # the fraction of predictions that get a label at any observable age
    percentiles: FloatArray  # [percentile 0 to 100] of the delay
    group_percentiles: FloatArray  # [outcome group, percentile 0 to 100]
    is_outcome_dependent: bool  # the delay differs between outcome groups
    has_selection_bias: bool  # labeled predictions differ from unlabeled ones
    is_complete: bool  # the sample is old enough to include the longest delays

    @staticmethod
    def from_sample(
        task: PredictionTask, sample: LabeledPredictions, now: int, horizon: int
    ) -> LabelDelays | None:
        """Estimate from a time-ordered ``sample`` of predictions, with the labels that arrived by ``now``.

        ``horizon`` is the maximum delay of a usable label. Return ``None`` if there are too few labels.
        """
        tuning = DELAY_TUNING
        sample = sample.filter_rows(task.has_prediction(sample))
        has_label = task.has_label(sample.label)
        labeled = sample.filter_rows(has_label)
        if len(labeled) < tuning.min_labels:
            return None
        labeled = labeled[np.argsort(compute_label_delays(labeled), kind="stable")]
        delays = compute_label_delays(labeled)
        groups = compute_outcome_groups(task, labeled)
        sorted_ages = np.sort(now - sample.time)
        risk_set_sizes = len(sorted_ages) - np.searchsorted(sorted_ages, delays)
        weights = 1 / np.maximum(risk_set_sizes, tuning.min_risk_set_rows)
        coverage = min(float(weights.sum()), 1.0)

        percentiles = _compute_weighted_percentiles(delays, weights)
        group_sizes = np.bincount(groups, minlength=max(len(task.classes), 2))
        group_percentiles = np.tile(percentiles, (len(group_sizes), 1))
        for group in np.flatnonzero(group_sizes >= tuning.min_group_rows):
            in_group = groups == group
            group_percentiles[group] = _compute_weighted_percentiles(delays[in_group], weights[in_group])

        minority_count = len(labeled) - group_sizes.max()
        max_observable_age = sorted_ages[-min(tuning.min_risk_set_rows, len(sorted_ages))]
        plateau_age = tuning.plateau_age_factor * group_percentiles[:, tuning.plateau_percentile].max()
        has_plateaued = (
            minority_count >= tuning.min_plateau_minority_labels and max_observable_age >= plateau_age
        )
        max_missing_fraction = tuning.max_missing_minority_fraction * minority_count / len(labeled)
        is_fully_labeled = 1 - coverage <= max_missing_fraction + _ROUNDING_TOLERANCE

        is_past_median_delay = now - sample.time >= percentiles[50]
        has_selection_bias = coverage < tuning.min_full_coverage and _has_selection_bias(
            task, sample[is_past_median_delay], has_label[is_past_median_delay]
        )
        return LabelDelays(
            coverage,
            percentiles,
            group_percentiles,
            is_outcome_dependent=_is_outcome_dependent(delays, now - labeled.time, weights, groups),
            has_selection_bias=has_selection_bias,
            is_complete=bool(is_fully_labeled or has_plateaued or sorted_ages[-1] >= horizon),
        )

    @property
    def maturity_delay(self) -> int:
        """The age by which nearly all labels of every outcome group have arrived."""
        if self.is_outcome_dependent:
            return int(self.group_percentiles[:, DELAY_TUNING.maturity_percentile].max())
        return int(self.percentiles[DELAY_TUNING.maturity_percentile])

    def compute_coverage_at(self, ages: IntArray) -> FloatArray:
        """Return the fraction of predictions that are labeled at each of ``ages``."""
        return self.coverage * np.searchsorted(self.percentiles[1:], ages, "right") / 100

    def compute_arrival_probabilities(self, groups: IntArray, ages: IntArray) -> FloatArray:
        """Return [row]: P(delay <= age | outcome group), or 1 for a group without an estimate."""
        probabilities = np.ones(len(groups))
        for group in np.unique(groups[groups < len(self.group_percentiles)]).tolist():
            in_group = groups == group
            percentile_ranks = np.searchsorted(self.group_percentiles[group, 1:], ages[in_group], "right")
            probabilities[in_group] = percentile_ranks / 100
        return probabilities


def compute_label_delays(rows: LabeledPredictions) -> IntArray:
    """Return [row]: the time from the prediction to its label, or 0 if the label arrived first."""
    return np.maximum(rows.label_time - rows.time, 0)


def compute_outcome_groups(task: PredictionTask, rows: LabeledPredictions) -> IntArray:
    """Return [row]: the class index or, in a regression, 1 if the label exceeds its prediction and else 0."""
    if task.kind != "regression":
        return task.get_class_indices(rows.label)
    predicted = rows.value if task.output_type != "none" else np.median(rows.label)
    return (rows.label > predicted).astype(np.int64)


def _compute_weighted_percentiles(sorted_delays: IntArray, weights: FloatArray) -> FloatArray:
    cumulative_weights = np.cumsum(weights)
    indices = np.searchsorted(cumulative_weights, _PERCENTILE_LEVELS * cumulative_weights[-1])
    return sorted_delays[indices.clip(max=len(sorted_delays) - 1)].astype(float)


def _is_outcome_dependent(delays: IntArray, ages: IntArray, weights: FloatArray, groups: IntArray) -> bool:
    """Test whether the delay depends on the outcome group. All arrays are [label], sorted by delay.

    Under independence, a delay's mid-rank among the delays observable at its prediction's age is uniform.
    """
    cdf = np.concatenate([[0], np.cumsum(weights)])
    mid_ranks = (cdf[np.searchsorted(delays, delays)] + cdf[np.searchsorted(delays, delays, "right")]) / 2
    ranks = mid_ranks / cdf[np.searchsorted(delays, np.maximum(ages, delays), "right")]
    # Stratify by age: otherwise time is a confounder when all delays grow while the class proportions shift.
    strata = np.argsort(np.argsort(ages, kind="stable")) // DELAY_TUNING.age_stratum_rows
    stratum_means = _compute_stratum_means(ranks, strata)
    min_effect = DELAY_TUNING.min_outcome_dependence_effect
    return any(
        _has_mean_difference(ranks, groups == group, min_effect, stratum_means) for group in np.unique(groups)
    )


def _has_selection_bias(task: PredictionTask, sample: LabeledPredictions, has_label: BoolArray) -> bool:
    """Test whether the model's outputs differ between the labeled and the unlabeled rows of ``sample``."""
    if task.output_type == "none":
        return False
    outputs = [sample.value] if task.kind == "regression" else task.get_class_scores(sample)
    # Stratify by age: older predictions have more labels, so drift would otherwise resemble selection.
    strata = np.arange(len(sample)) // DELAY_TUNING.age_stratum_rows
    min_effect = DELAY_TUNING.min_selection_bias_effect
    return any(
        _has_mean_difference(output - _compute_stratum_means(output, strata), has_label, min_effect)
        for output in outputs
    )


def _compute_stratum_means(values: FloatArray, strata: IntArray) -> FloatArray:
    """Return [row]: the mean of ``values`` in the row's stratum."""
    return (sum_by_group(strata, values) / np.bincount(strata))[strata]


def _has_mean_difference(
    values: FloatArray, in_group: BoolArray, min_effect: float, offsets: FloatArray | float = 0.0
) -> bool:
    """Apply a two-sample z-test to ``values - offsets``, between the rows ``in_group`` and the others.

    The difference must also exceed ``min_effect`` standard deviations of ``values``.
    """
    group_count = int(in_group.sum())
    other_count = int((~in_group).sum())
    if min(group_count, other_count) < DELAY_TUNING.min_group_rows or np.ptp(values) == 0:
        return False
    centered = values - offsets
    effect = abs(centered[in_group].mean() - centered[~in_group].mean()) / values.std()
    standard_error = np.sqrt(1 / group_count + 1 / other_count)
    return bool(effect > max(min_effect, DELAY_TUNING.min_z_score * standard_error))
