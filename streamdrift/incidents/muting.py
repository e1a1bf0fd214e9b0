"""The periods of ``alerts.mute``. Data in them is counted in the metrics, but cannot raise an incident."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import BoolArray, IntArray
from streamdrift.eventtime.periods import PeriodLike, is_outside_periods, subtract_periods


@dataclass(frozen=True)
class MuteSchedule:
    """Answers whether event times are muted. All times and durations are in microseconds."""

    periods: Sequence[PeriodLike] = ()

    def is_muted(self, time: int) -> bool:
        return bool(self.find_muted(np.array([time]))[0])

    def find_muted(self, start_times: IntArray, duration: int = 1) -> BoolArray:
        """Return, for each start time, whether the interval of ``duration`` overlaps a muted period."""
        return ~is_outside_periods(start_times, self.periods, duration)

    def iter_unmuted_ranges(self, start: int, end: int, pane_duration: int) -> Iterator[tuple[int, int]]:
        """Yield the parts of ``[start, end)`` whose panes overlap no muted period."""
        return subtract_periods(start, end, self.periods, pane_duration)
