"""The worker's only source of wall-clock time, so that a simulation can replace it."""

import time
from typing import Protocol


class Clock(Protocol):
    def now(self) -> int:
        """Return the time in microseconds since the epoch."""

    def sleep(self, seconds: float) -> None: ...


class WallClock:
    """A monotonic clock that starts at the system time, and ignores later adjustments to it."""

    def __init__(self) -> None:
        self._epoch_offset_ns = time.time_ns() - time.monotonic_ns()

    def now(self) -> int:
        return (self._epoch_offset_ns + time.monotonic_ns()) // 1000

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
