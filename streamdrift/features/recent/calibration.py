"""Learns how large each z-score usually is, and the threshold on the scaled scores.

Real rows are dependent and the world drifts, so z-scores are far larger than sampling alone makes them. The
null scale is the fourth root of the fourth moment, which gives a statistic with heavy tails a wider margin.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from streamdrift.arrays import BoolArray, FloatArray
from streamdrift.detection.budget import FalseAlarmBudget
from streamdrift.features.recent.baseline import WindowComparison
from streamdrift.features.recent.rows import Float32Array
from streamdrift.features.recent.tuning import (
    ALARM_TUNING,
    BASELINE_TUNING,
    INDICATOR_COUNT,
    MAGNITUDE_STATISTICS,
    TWO_SIDED_STATISTICS,
    WINDOW_TUNING,
    Scope,
    Statistic,
)
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.features import ScoreCalibrationV2
from streamdrift.times import SECOND

_STATISTICS = np.arange(len(Statistic))
_IS_TWO_SIDED = np.isin(_STATISTICS, TWO_SIDED_STATISTICS)
_SIGNS = np.where(_STATISTICS == Statistic.DEFICIT, -1, 1)
# [scope, 1, statistic]
_WEIGHTS = np.multiply.outer(
    np.array(ALARM_TUNING.scope_weights)[:, None],
    np.where(np.isin(_STATISTICS, MAGNITUDE_STATISTICS), ALARM_TUNING.magnitude_weight, 1),
)
# The fourth moment of the positive part of a standard normal variable.
_NORMAL_FOURTH_MOMENT = 1.5


@stored_as(ScoreCalibrationV2)
@dataclass
class ScoreCalibration:
    """Exponentially weighted moments of the z-scores. The first three are [scope, column, statistic]."""

    step_counts: Float32Array
    means: Float32Array
    fourth_moments: Float32Array  # of the excess over the mean
    max_scores: Float32Array  # [step] the largest score of each recent step without an open alarm
    mean_window_rows: float

    @staticmethod
    def create(column_count: int) -> ScoreCalibration:
        counts, means, moments = np.zeros((3, len(Scope), column_count, len(Statistic)), np.float32)
        return ScoreCalibration(counts, means, moments, np.zeros(0, np.float32), 0.0)

    def compute_scores(self, comparison: WindowComparison) -> FloatArray:
        """Return [scope, column, statistic] the weighted z-scores over their null scale, or 0 if unknown."""
        scores = _WEIGHTS * self._compute_excesses(comparison) / self._compute_scales(comparison)
        return np.where((scores > 0) & (self.step_counts >= ALARM_TUNING.min_learned_steps), scores, 0)

    def compute_threshold(self, false_alarm_interval: int) -> float:
        """Return the score that raises an alarm, for ``alerts.false_alarm_every`` in microseconds."""
        tuning = ALARM_TUNING
        threshold = tuning.min_threshold
        if len(self.max_scores):
            quantile = np.sort(self.max_scores)[int(tuning.threshold_quantile * len(self.max_scores))]
            threshold = max(threshold, tuning.threshold_factor * float(quantile))
        return threshold * (false_alarm_interval / tuning.nominal_false_alarm_interval) ** (
            1 / tuning.tail_index
        )

    def update(
        self,
        comparison: WindowComparison,
        is_learned: BoolArray,
        is_alarming: BoolArray,
        max_score: float | None,
    ) -> None:
        """Learn from the tests that are ``is_learned``, and from the step's ``max_score``, if any.

        ``is_alarming`` is whether a column has just raised an alarm. Both masks broadcast to the tests.
        """
        tuning = ALARM_TUNING
        excesses = self._compute_excesses(comparison)
        is_learned = is_learned & ~np.isnan(excesses)
        max_scores = np.where(is_alarming, tuning.max_learned_alarm_score, tuning.max_learned_score)
        limits = max_scores * self._compute_scales(comparison)
        excesses = np.where(is_learned, np.minimum(excesses, limits), 0)
        self.step_counts = self.step_counts + is_learned
        rates = is_learned / np.clip(self.step_counts, 1, tuning.memory_steps)
        squares = np.maximum(excesses, 0) ** 2
        self.fourth_moments = (self.fourth_moments + rates * (squares**2 - self.fourth_moments)).astype(
            np.float32
        )
        self.means = (self.means + rates * (excesses - np.minimum(self.means, 0))).astype(np.float32)
        rate = 1 / min(max(float(self.step_counts.max()), 1), tuning.memory_steps)
        self.mean_window_rows += rate * (len(comparison.rows) - self.mean_window_rows)
        if max_score is not None:
            self.max_scores = np.append(self.max_scores[1 - tuning.memory_steps :], np.float32(max_score))

    def _compute_excesses(self, comparison: WindowComparison) -> FloatArray:
        return _orient(comparison.z_scores) - np.maximum(self.means, 0)

    def _compute_scales(self, comparison: WindowComparison) -> FloatArray:
        # The variance beyond sampling grows with the rows, as after a reference's thinned seed.
        growth = max(len(comparison.rows) / max(self.mean_window_rows, 1), 1)
        extra_variances = np.maximum(np.sqrt(self.fourth_moments / _NORMAL_FOURTH_MOMENT) - 1, 0)
        uncertainty = 1 + ALARM_TUNING.uncertainty_steps / np.maximum(self.step_counts, 1)
        return np.sqrt(1 + growth * extra_variances) * uncertainty


def find_large_effects(comparison: WindowComparison, min_effect: float) -> BoolArray:
    """Return [scope, column, statistic] whether the effect is large enough to matter."""
    tuning = ALARM_TUNING
    effects = _orient(comparison.effects)
    window_rows = len(comparison.rows)
    scope_rows = np.array([window_rows, window_rows - comparison.step_start_row, window_rows])[:, None, None]
    min_rows = np.maximum(tuning.min_affected_share * scope_rows, tuning.min_affected_rows)
    min_effects = np.array([tuning.min_effect_sd, tuning.min_effect_sd, tuning.min_slice_effect_sd])
    return np.where(
        _STATISTICS < INDICATOR_COUNT,
        effects * comparison.row_counts >= min_rows,
        (effects >= np.maximum(min_effects, min_effect)[:, None, None]) & (comparison.row_counts >= min_rows),
    )


def find_significant_tests(comparison: WindowComparison, budget: FalseAlarmBudget) -> BoolArray:
    """Return [scope, column, statistic] whether sampling alone cannot explain it, by the Bonferroni bound."""
    test_counts = comparison.z_scores[0].size * len(Scope) * np.array([1, 1, BASELINE_TUNING.max_slices])
    step_budget = min(budget.false_alarms_per_second * WINDOW_TUNING.step_duration / SECOND, 1)
    critical_values = -ndtri(step_budget / test_counts)
    return np.abs(comparison.z_scores) >= critical_values[:, None, None]


def _orient(values: FloatArray) -> FloatArray:
    """Make the direction that suggests a fault positive. The last axis is the statistic."""
    return np.where(_IS_TWO_SIDED, np.abs(values), values * _SIGNS)
