"""Interval operations on the periods that a config mutes, or excludes from the reference."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from streamdrift.arrays import BoolArray, IntArray


class PeriodLike(Protocol):
    """The half-open interval ``[start, end)``, in microseconds since the epoch."""

    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...


def is_outside_periods(start_times: IntArray, periods: Sequence[PeriodLike], duration: int = 1) -> BoolArray:
    """Return, for each start time, whether ``[start, start + duration)`` overlaps none of ``periods``."""
    is_outside = np.ones(len(start_times), bool)
    for period in periods:
        is_outside &= (start_times + duration <= period.start) | (start_times >= period.end)
    return is_outside


def subtract_periods(
    start_time: int, end_time: int, periods: Sequence[PeriodLike], pane_duration: int
) -> Iterator[tuple[int, int]]:
    """Yield the subranges of ``[start_time, end_time)`` in which a pane that starts overlaps no period."""
    for period in sorted(periods, key=lambda period: period.start):
        range_end_time = min(period.start - period.start % pane_duration, end_time)
        if start_time < range_end_time:
            yield start_time, range_end_time
        start_time = max(start_time, period.end)
    if start_time < end_time:
        yield start_time, end_time
