"""How large each statistic's window-to-window differences have been lately.

Real traffic departs from any null model all the time, so significance alone does not make a change worth a
warning. A change is *unusual* if it is a multiple of the statistic's typical excursion: the second largest
of its recent, separate excursions. One fault therefore never makes the next one ordinary. Only differences
beyond sampling error are recorded, so on stable traffic every detected change is unusual.

Times and durations are in microseconds.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from streamdrift.arrays import FloatArray, IntArray
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.features import ChangeHistoryV2
from streamdrift.times import DAY, HOUR


@dataclass(frozen=True)
class HistoryTuning:
    # A difference is between the latest window of one of these durations, the scales,
    window_durations: tuple[int, ...] = (6 * HOUR, DAY)
    # and this much time before it: whole days, so that a daily cycle cancels.
    preceding_duration: int = 2 * DAY
    update_interval: int = 3 * HOUR  # half the shortest window, so that no excursion is cut in two
    separation_factor: float = 1.25  # of the time for which one step change shows in the differences
    half_life: int = 90 * DAY  # of an excursion's size: about one season
    min_z_score: float = 5.0  # of a difference, if events were independent; noise almost never reaches it
    unusual_multiple: float = 2.0  # of the typical excursion
    # A fault in this fraction of a whole day's events is unusual, since no fraction can exceed 1.
    total_fault_fraction: float = 0.8
    # A transient is a fault that ends by itself within this time. After two of a kind, on any features and
    # within the half-life, another such fault is ordinary until it has lasted an unusual multiple of the
    # shorter one's duration, or this time.
    max_transient_duration: int = 12 * HOUR
    max_transients: int = 32  # that are kept


HISTORY_TUNING = HistoryTuning()

_WINDOW_DURATIONS = np.array(HISTORY_TUNING.window_durations)
_SEPARATIONS = HISTORY_TUNING.separation_factor * (_WINDOW_DURATIONS + HISTORY_TUNING.preceding_duration)


@stored_as(ChangeHistoryV2)
@dataclass
class ChangeHistory:
    """Arrays are [side, scale, statistic]. Side 0 holds the sizes of decreases, and side 1 of increases."""

    largest: FloatArray
    second_largest: FloatArray
    largest_times: IntArray  # when that excursion began
    update_time: int
    # (onset time, type of fault, fraction of the events, duration), oldest first.
    transients: list[tuple[int, str, float, int]] = field(default_factory=list)

    @classmethod
    def from_seed(cls, excursions: FloatArray, now: int) -> Self:
        """Return a history whose typical excursions are ``excursions``, such as the reference's extremes."""
        return cls(
            excursions.copy(),
            excursions.copy(),
            np.full(excursions.shape, now - HISTORY_TUNING.half_life),
            now,
        )

    @property
    def next_update_time(self) -> int:
        interval = HISTORY_TUNING.update_interval
        return self.update_time - self.update_time % interval + interval

    def record_differences(self, differences: FloatArray, now: int) -> None:
        """Record ``differences`` [scale, statistic], in which those within sampling error are 0."""
        # A gap in the traffic says nothing about its variation, so it counts as one day at most.
        decay = 0.5 ** (min(now - self.update_time, DAY) / HISTORY_TUNING.half_life)
        largest = self.largest * decay
        sizes = np.maximum([-differences, differences], 0)
        is_separate = now - self.largest_times > _SEPARATIONS[:, None]
        self.second_largest = np.maximum(
            self.second_largest * decay, np.minimum(sizes, largest) * is_separate
        )
        self.largest_times = np.where((sizes > largest) & is_separate, now, self.largest_times)
        self.largest = np.maximum(largest, sizes)
        self.update_time = now

    def record_fault(self, fault_type: str, fraction: float, onset_time: int, end_time: int) -> None:
        """Record a fault that has ended by itself, if it was a transient."""
        if end_time - onset_time <= HISTORY_TUNING.max_transient_duration:
            self.transients.append((onset_time, fault_type, fraction, end_time - onset_time))
            del self.transients[: -HISTORY_TUNING.max_transients]

    def is_usual_transient(self, fault_type: str, fraction: float, onset_time: int, now: int) -> bool:
        """Return whether a fault is, so far, like the transients of two separate recent days."""
        tuning = HISTORY_TUNING
        duration = now - onset_time
        times = [
            time
            for time, other_type, other_fraction, other_duration in self.transients
            if other_type == fault_type
            and fraction < tuning.unusual_multiple * other_fraction
            and duration <= min(tuning.unusual_multiple * other_duration, tuning.max_transient_duration)
            and now - time < tuning.half_life
        ]
        return bool(times) and max(times) - min(times) > DAY

    def get_typical_excursions(self) -> FloatArray:
        """Return sizes [scale, statistic]. A short excursion also shows, diluted, in longer windows."""
        durations = _WINDOW_DURATIONS[:, None]
        return np.maximum.accumulate(self.second_largest.max(axis=0) * durations, axis=0) / durations


def is_unusual_change(fractions: FloatArray, typical_fractions: FloatArray, *, is_fault: bool) -> bool:
    """Return whether a change is unusual at any scale. Both arrays are [scale], in fractions of events."""
    is_total_fault = is_fault and fractions[-1] >= HISTORY_TUNING.total_fault_fraction
    return bool(is_total_fault or (fractions >= HISTORY_TUNING.unusual_multiple * typical_fractions).any())
