"""Tests windows of bucket counts against the volume model.

Each new bucket ends one window of every length, whose statistic is
z = sum(Anscombe residuals) / sqrt(buckets). All times and durations are in microseconds.
"""

import math
from dataclasses import dataclass
from typing import Final

import numpy as np

from streamdrift.arrays import BoolArray, FloatArray, IntArray
from streamdrift.detection.budget import FalseAlarmBudget
from streamdrift.detection.change_history import HISTORY_TUNING, ChangeHistory, is_unusual_change
from streamdrift.features.volume.alarm import CHANGED_STAGE, COLLAPSED_STAGE, STOPPED_STAGE
from streamdrift.features.volume.tuning import VOLUME_TUNING as _TUNING
from streamdrift.reference.volume_model import VolumeModel, compute_anscombe_residuals
from streamdrift.stats.critical_values import compute_critical_values, compute_window_variance
from streamdrift.stats.long_run_variance import compute_prefix_sums
from streamdrift.times import SECOND

# The two sides of the test. They are also the stored alarm and finding keys.
SURGE: Final = "surge"
DROP: Final = "drop"

# The columns of an array of buckets.
START_TIME, EVENT_COUNT, EXPECTED_COUNT = range(3)

WINDOW_LENGTHS = np.array(_TUNING.window_bucket_counts)
_FIXED_POINT_SCALE = 1024
_EPSILON = 1e-9


@dataclass(frozen=True)
class VolumeWindows:
    """One side's windows that end with each new bucket. All but ``end_times`` are [bucket, length]."""

    end_times: IntArray
    start_times: IntArray
    event_counts: FloatArray
    expected_counts: FloatArray
    z_scores: FloatArray
    change_factors: FloatArray  # observed / expected for a surge; expected / observed for a drop
    exceeds_threshold: BoolArray


@dataclass(frozen=True)
class VolumeTest:
    """The test of traffic against ``level_factor`` times the prediction of ``model``."""

    model: VolumeModel
    reference_thresholds: dict[str, FloatArray]  # by side: z thresholds [length] for a level_factor of 1
    min_change_factor: float
    level_factor: float = 1.0

    @staticmethod
    def from_model(model: VolumeModel, budget: FalseAlarmBudget) -> VolumeTest:
        reference_duration = model.bucket_count * model.bucket_duration
        min_change_factor = next(
            factor for min_duration, factor in _TUNING.change_factors if reference_duration >= min_duration
        )
        return VolumeTest(model, _compute_thresholds(model, budget), min_change_factor)

    def get_thresholds(self, side: str) -> FloatArray:
        """Return z thresholds [length]. Variation beyond Poisson's is proportional to the traffic."""
        thresholds = self.reference_thresholds[side]
        return np.maximum(
            thresholds * math.sqrt(self.level_factor), np.minimum(thresholds, _TUNING.min_settled_threshold)
        )

    def compute_residuals(self, buckets: FloatArray) -> FloatArray:
        residuals = compute_anscombe_residuals(buckets[:, EVENT_COUNT], buckets[:, EXPECTED_COUNT])
        return residuals - self.model.mean_residual * math.sqrt(self.level_factor)

    def compute_windows(self, side: str, buckets: FloatArray, first_new_index: int) -> VolumeWindows:
        sign = 1 if side == SURGE else -1
        bucket_starts = buckets[:, START_TIME].astype(np.int64)
        # The prefix sums are fixed-point, so that a window's sum does not depend on where the batch began.
        columns = np.c_[self.compute_residuals(buckets), buckets[:, EVENT_COUNT:]]
        prefix_sums = compute_prefix_sums(np.rint(columns * _FIXED_POINT_SCALE).astype(np.int64))
        end_indices = np.arange(first_new_index, len(buckets))[:, None] + 1
        start_indices = np.maximum(end_indices - WINDOW_LENGTHS, 0)
        window_sums = prefix_sums[end_indices] - prefix_sums[start_indices]
        residual_sums, event_counts, expected_counts = np.moveaxis(window_sums, 2, 0) / _FIXED_POINT_SCALE
        expected_counts = np.maximum(expected_counts, _EPSILON)
        z_scores = sign * residual_sums / np.sqrt(WINDOW_LENGTHS)
        conservative_counts = event_counts - sign * _TUNING.count_margin_se * np.sqrt(event_counts)
        conservative_factors = (np.maximum(conservative_counts, _EPSILON) / expected_counts) ** sign
        return VolumeWindows(
            end_times=bucket_starts[first_new_index:] + self.model.bucket_duration,
            start_times=bucket_starts[start_indices],
            event_counts=event_counts,
            expected_counts=expected_counts,
            z_scores=z_scores,
            change_factors=(np.maximum(event_counts, _EPSILON) / expected_counts) ** sign,
            exceeds_threshold=(
                (z_scores > self.get_thresholds(side))
                & (conservative_factors > self.min_change_factor)
                & (end_indices >= WINDOW_LENGTHS)
            ),
        )

    def is_unusual(self, side: str, windows: VolumeWindows, row: int, history: ChangeHistory) -> bool:
        """Return whether the change exceeds the recent history, and is no return towards the reference."""
        sign = 1 if side == SURGE else -1
        factor = self.level_factor
        max_change_factor = windows.change_factors[row, windows.exceeds_threshold[row]].max()
        if max_change_factor * factor**sign < self.min_change_factor:
            return False
        excess_counts = sign * (windows.event_counts[row] - windows.expected_counts[row])
        lengths = np.clip(
            np.array(HISTORY_TUNING.window_durations) / self.model.bucket_duration, 1, WINDOW_LENGTHS[-1]
        )
        excess_counts = np.maximum.accumulate(excess_counts)[
            WINDOW_LENGTHS.searchsorted(lengths, "right") - 1
        ]
        fractions = excess_counts / (factor * self.model.mean_event_count * lengths)
        return is_unusual_change(fractions, history.get_typical_excursions()[:, 0], is_fault=False)


def classify_drop(event_counts: FloatArray, expected_counts: FloatArray) -> tuple[int, int]:
    """Return the most severe stage among windows [length], and the index of the shortest one that has it."""
    # Once traffic is low, an empty bucket is likely, so the expectation is scaled to the longest window.
    current_level = min(event_counts[-1] / expected_counts[-1], 1)
    is_stopped = (event_counts == 0) & (expected_counts * current_level >= _TUNING.min_stop_expected_events)
    upper_bounds = event_counts + _TUNING.count_margin_se * np.sqrt(event_counts + 1)
    is_collapsed = upper_bounds < _TUNING.collapse_fraction * expected_counts
    stages = np.select([is_stopped, is_collapsed], [STOPPED_STAGE, COLLAPSED_STAGE], CHANGED_STAGE)
    return int(stages.max()), int(np.argmax(stages))


def _compute_thresholds(model: VolumeModel, budget: FalseAlarmBudget) -> dict[str, FloatArray]:
    """Return each side's z thresholds [length]. The budget is split evenly over sides and lengths."""
    profile = model.variance_profile
    lengths = WINDOW_LENGTHS.astype(float)
    tests_per_window = np.minimum(lengths, _TUNING.max_tests_per_window)
    tests_per_second = SECOND / model.bucket_duration / lengths * tests_per_window
    alphas = (budget.false_alarms_per_second / (2 * len(lengths)) / tests_per_second)[:, None]
    variance = compute_window_variance(profile, lengths, model.bucket_count)
    upper, lower = compute_critical_values(profile, lengths, variance, alphas, np.zeros(1), np.zeros(1))
    # A count cannot fall below 0, so one outage in the reference must not make a drop undetectable.
    deepest_drop = profile.interpolate(profile.lower_extreme, lengths)
    drop_cap = np.maximum(
        _TUNING.drop_cap_extreme_multiple * deepest_drop, _TUNING.drop_cap_sd * np.sqrt(variance)
    )
    return {SURGE: upper[:, 0], DROP: np.minimum(lower, drop_cap)[:, 0]}
