"""What the live report says about the sidecar itself, as opposed to the model."""

from dataclasses import dataclass
from enum import Enum

from streamdrift.times import DAY, WEEK, format_duration, to_datetime

# The chart ranges that a reader can choose instead of the whole history, by the ``range`` query parameter.
CHART_RANGE_DURATIONS = {"day": DAY, "week": WEEK, "month": 30 * DAY}


class SidecarActivity(Enum):
    """Each value is its display text."""

    STARTING = "starting"
    CATCHING_UP = "catching up"
    LIVE = "live"
    INTERRUPTED = "not processing"


@dataclass(frozen=True)
class LiveState:
    activity: SidecarActivity
    now: int  # wall-clock time in microseconds
    unread_record_count: int | None = None  # None if it is not measured
    problem: str | None = None  # why the worker makes no progress
    status_age: int | None = None  # microseconds since the status was last current; None without a status

    @property
    def is_last_known(self) -> bool:
        """Whether the model's status may have changed without the report showing it."""
        return self.activity in (SidecarActivity.STARTING, SidecarActivity.INTERRUPTED)

    def describe_progress(self) -> str:
        """Return sentences on the problem and the age of the status, or else on the lag."""
        if not self.is_last_known:
            count = self.unread_record_count
            return "The lag is not measured yet." if count is None else f"Lag: {count:,} unread records."
        is_starting = self.activity is SidecarActivity.STARTING
        text = "The sidecar is starting" if is_starting else "The sidecar is not processing its input"
        text += f": {self.problem}." if self.problem else "."
        if self.status_age is not None:
            time_text = f"{to_datetime(self.now - self.status_age):%Y-%m-%d %H:%M:%S} UTC"
            text += (
                f" This is the last known state, from {format_duration(self.status_age)} ago ({time_text})."
            )
        return text
