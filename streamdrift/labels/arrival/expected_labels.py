"""Tests whether a deviation from the baseline can be explained by one outcome's labels being overdue.

Real drift leaves the number of labels at each prediction age unchanged, whereas an overdue outcome lowers it.
If all outcomes are delayed or dropped equally the number is lower too, but the labeled predictions remain
representative of all predictions. Times and durations are in microseconds.
"""

from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import FloatArray
from streamdrift.labels.arrival.delays import DELAY_TUNING, LabelDelays, compute_outcome_groups
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.baseline.outcome_model import ClassificationOutcomeModel
from streamdrift.labels.tables import LabeledPredictions, Predictions
from streamdrift.labels.task import PredictionTask
from streamdrift.times import WEEK


@dataclass(frozen=True)
class OverdueLabelTuning:
    # Standard errors by which the label count must differ from the expected count.
    min_count_z_score: float = 2.0
    # The same difference as a fraction of the expected count, where no class proportions imply a minimum.
    min_shortfall_fraction: float = 0.05
    # Class proportions that are off by less than this times the class's variance p(1 - p) are harmless.
    min_proportion_error: float = 0.1
    # The shortfall may be this many times smaller than the one that would explain the class proportions.
    shortfall_tolerance_factor: int = 3
    # Standard errors by which the labeled predictions must differ from all predictions.
    min_shift_z_score: float = 3.0
    # The factor by which that difference may deviate from the one that a missing class implies.
    shift_tolerance_factor: int = 2
    # After this duration, a shortfall that shows no dependence on the outcome is considered permanent.
    shortfall_timeout: int = 2 * WEEK


_TUNING = OverdueLabelTuning()

_MAX_SAMPLE_ROWS = 1 << 15
_MIN_PROPORTION = 1e-6  # avoids division by zero


@dataclass(frozen=True)
class ExpectedLabels:
    """One model version's predictions in a time range, and the labels expected for them by ``now``."""

    predictions: Predictions
    # [row] the probability that the label has been released by ``now``, under the earlier delay distribution.
    arrival_probabilities: FloatArray
    now: int

    @property
    def label_count(self) -> int:
        """The expected number of labels."""
        return round(float(self.arrival_probabilities.sum()))

    @property
    def _count_tolerance(self) -> float:
        """The largest difference from ``label_count`` that is not significant."""
        variance = np.sum(self.arrival_probabilities * (1 - self.arrival_probabilities))
        return _TUNING.min_count_z_score * float(np.sqrt(variance + 1))

    def can_bias_outcomes(self, task: PredictionTask, rows: LabeledPredictions) -> bool:
        """Return whether enough labels are missing from ``rows`` to bias the proportions of the outcomes.

        This uses no baseline, since one that was fitted while labels were overdue has the same bias.
        """
        rows = _drop_duplicates(rows.filter_rows(task.has_label(rows.label)))
        minority_count = len(rows) - np.bincount(compute_outcome_groups(task, rows)).max(initial=0)
        min_shortfall = DELAY_TUNING.max_missing_minority_fraction * minority_count
        return bool(self.label_count - len(rows) > max(self._count_tolerance, min_shortfall))

    def explains_deviation(
        self, baseline: ModelBaseline, rows: LabeledPredictions, observed_count: int, *, was_overdue: bool
    ) -> bool:
        """Return whether overdue or backfilled labels can explain why ``rows`` deviate from ``baseline``.

        ``rows`` are in time order, and are among the ``observed_count`` labels released for the time range.
        ``was_overdue`` is whether labels were recently overdue, in which case a surplus may be a backfill.
        """
        distinct_rows = _drop_duplicates(rows)
        observed_count -= len(rows) - len(distinct_rows)
        shortfall = self.label_count - observed_count
        if abs(shortfall) <= self._count_tolerance:
            return False
        if isinstance(baseline.outcome_model, ClassificationOutcomeModel):
            is_class_missing = self._is_class_missing(baseline.outcome_model, distinct_rows, observed_count)
            if is_class_missing is not None:
                return is_class_missing
        elif abs(shortfall) < _TUNING.min_shortfall_fraction * self.label_count:
            return False
        # Any batch of labels causes a surplus. Only after overdue labels is it likely to be a backfill.
        if shortfall < 0 and not was_overdue:
            return False
        if self.now - rows.time[0] < _TUNING.shortfall_timeout:
            return True
        delays = LabelDelays.from_sample(baseline.task, distinct_rows, self.now, _TUNING.shortfall_timeout)
        return bool(delays and delays.is_outcome_dependent)

    def _is_class_missing(
        self, model: ClassificationOutcomeModel, rows: LabeledPredictions, observed_count: int
    ) -> bool | None:
        """Return whether missing labels explain the class proportions, or ``None`` if inconclusive."""
        rows = rows.filter_rows(model.task.has_label(rows.label))
        expected_count = self.label_count
        if not rows or not expected_count:
            return False
        sample = slice(None, None, len(self.predictions) // _MAX_SAMPLE_ROWS + 1)
        weights = (self.arrival_probabilities * self.predictions.weight)[sample]
        probabilities = model.predict_probabilities(self.predictions[sample])  # [class, row]
        expected_proportions = np.average(probabilities, axis=1, weights=weights)
        expected_proportions = expected_proportions.clip(_MIN_PROPORTION, 1 - _MIN_PROPORTION)
        proportion_errors = model.task.compute_class_proportions(rows) - expected_proportions
        variances = expected_proportions * (1 - expected_proportions)
        standard_errors = np.sqrt(variances / len(rows))
        tolerances = np.maximum(_TUNING.min_proportion_error * variances, standard_errors)
        if np.all(np.abs(proportion_errors) <= tolerances):
            return False

        # Restoring the proportions takes ``required_ratio * min_count`` added or removed labels.
        shortfall = expected_count - observed_count
        min_count = min(expected_count, observed_count)
        significant_errors = np.sign(shortfall) * proportion_errors - standard_errors
        required_ratio = np.max(significant_errors / expected_proportions)
        if abs(shortfall) < required_ratio / _TUNING.shortfall_tolerance_factor * min_count:
            return False

        # If a class is missing, so are the predictions that favor it. Project the probabilities on the
        # proportion errors, and compare the labeled rows' shift with the one that this implies.
        projections = np.einsum("c,cr->r", proportion_errors, probabilities)
        projections -= np.average(projections, weights=weights)
        # [class] the first and second moments of the projection, given the class.
        class_means, class_mean_squares = (
            np.average(probabilities * values, axis=1, weights=weights) / expected_proportions
            for values in (projections, projections**2)
        )
        labeled_means = np.average(model.predict_probabilities(rows), axis=1, weights=rows.weight)
        observed_shift = np.sum(proportion_errors * (labeled_means - expected_proportions))
        implied_shift = np.sum(proportion_errors * class_means)
        unlabeled_fraction = 1 - min_count / len(self.predictions)
        shift_variance = class_mean_squares.max() * unlabeled_fraction / len(rows)
        margin = _TUNING.min_shift_z_score * np.sqrt(shift_variance)
        min_shift = min(implied_shift / _TUNING.shift_tolerance_factor, implied_shift - margin)
        max_shift = max(_TUNING.shift_tolerance_factor * implied_shift, implied_shift + margin)
        if not min_shift <= observed_shift <= max_shift:
            return False
        return True if observed_shift > margin else None


def _drop_duplicates(rows: LabeledPredictions) -> LabeledPredictions:
    """Return the first row of each id. A change of the maturity delay releases some rows a second time."""
    return rows[np.sort(np.unique(rows.id, return_index=True)[1])]
