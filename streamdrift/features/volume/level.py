"""The recent level of traffic as a multiple of the reference's, and the history of its changes.

Counts are kept in blocks of the history's shortest window. Times and durations are in microseconds.
"""

from dataclasses import dataclass, field

import numpy as np

from streamdrift.arrays import FloatArray, IntArray
from streamdrift.detection.change_history import HISTORY_TUNING, ChangeHistory
from streamdrift.reference.volume_model import VolumeModel
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.features import VolumeLevelV2

BLOCK_DURATION = HISTORY_TUNING.window_durations[0]

# Expected counts are fixed-point, so that a block's sum does not depend on the batching.
_FIXED_POINT_SCALE = 1024


@stored_as(VolumeLevelV2)
@dataclass
class VolumeLevel:
    """Differences in ``history`` are in fractions of the mean traffic of their window's duration."""

    history: ChangeHistory
    factor: float = 1.0  # the baseline; 1 until a change settles
    # By start time: the events in the block, and the reference's expected count.
    block_counts: dict[int, tuple[int, int]] = field(default_factory=dict)

    @staticmethod
    def from_model(model: VolumeModel, now: int) -> VolumeLevel:
        """Return the reference's level, with its extremes as the history."""
        profile = model.variance_profile
        lengths = np.clip(
            np.array(HISTORY_TUNING.window_durations) / model.bucket_duration, 1, profile.window_sizes[-1]
        )
        z_scores = np.array(
            [profile.interpolate(each, lengths) for each in (profile.lower_extreme, profile.upper_extreme)]
        )
        fractions = z_scores / np.sqrt(lengths * model.mean_event_count)[:, None]
        return VolumeLevel(ChangeHistory.from_seed(fractions * (z_scores > HISTORY_TUNING.min_z_score), now))

    def add_buckets(self, block_start: int, event_counts: IntArray, reference_counts: FloatArray) -> None:
        event_count, expected_count = self.block_counts.get(block_start, (0, 0))
        expected_count += int(np.rint(reference_counts * _FIXED_POINT_SCALE).sum())
        self.block_counts[block_start] = event_count + int(event_counts.sum()), expected_count

    def sum_counts(self, start_time: int, end_time: int) -> tuple[int, float]:
        """Return the events and the reference's expectation in the blocks that start in that range."""
        counts = [counts for start, counts in self.block_counts.items() if start_time <= start < end_time]
        return sum(count for count, _ in counts), sum(count for _, count in counts) / _FIXED_POINT_SCALE

    def measure_factor(self, start_time: int, end_time: int) -> float:
        """Return the traffic of those blocks as a multiple of the reference's; 0 if they have no events."""
        event_count, expected_count = self.sum_counts(start_time, end_time)
        return event_count / expected_count if expected_count else 0.0

    def close_block(self, end_time: int, events_per_microsecond: float, retention: int) -> None:
        """Record the differences that end at ``end_time``, and drop the blocks older than ``retention``."""
        differences = []
        for duration in HISTORY_TUNING.window_durations:
            start_time = end_time - duration
            factor = (
                self.measure_factor(start_time - HISTORY_TUNING.preceding_duration, start_time) or self.factor
            )
            event_count, reference_count = self.sum_counts(start_time, end_time)
            excess = event_count - factor * reference_count
            is_significant = abs(excess) > HISTORY_TUNING.min_z_score * np.sqrt(factor * reference_count + 1)
            differences.append([is_significant * excess / (factor * events_per_microsecond * duration)])
        self.history.record_differences(np.array(differences), end_time)
        min_duration = HISTORY_TUNING.window_durations[-1] + HISTORY_TUNING.preceding_duration
        min_start = end_time - max(retention, min_duration)
        self.block_counts = {start: each for start, each in self.block_counts.items() if start >= min_start}
