"""Selects the metric period for an event rate, and measures that rate if the reference has no timestamps."""

from dataclasses import dataclass, replace

from streamdrift.labels.batches import LabelSpec
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import RateEstimatorV2
from streamdrift.times import DAY, HOUR, MINUTE, SECOND, WEEK

PERIOD_DURATIONS = (MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY, WEEK)

_MIN_PERIOD_EVENTS = 1000
_RATE_HYSTERESIS_FACTOR = 1.25  # a smaller change of the rate is ignored, so that the period does not flap


def select_label_period(events_per_second: float) -> int:
    """Return the shortest period, in microseconds, that holds enough events for performance metrics."""
    for duration in PERIOD_DURATIONS:
        if duration * events_per_second >= _MIN_PERIOD_EVENTS * SECOND:
            return duration
    return WEEK


@stored_as(RateEstimatorV2)
@dataclass
class RateEstimator:
    """The mean event rate since the first event. Times are event time, in microseconds."""

    first_event_time: int | None = None
    event_count: int = 0
    measured_event_count: int = 0  # ``event_count`` at the last measurement
    events_per_second: float | None = None

    def add_events(self, event_count: int, start_time: int) -> None:
        self.event_count += event_count
        if self.first_event_time is None:
            self.first_event_time = start_time

    def update_rate(self, now: int) -> bool:
        """Measure the rate, and return whether ``events_per_second`` changed.

        Without new events nothing is measured, so labels that follow the last event do not lower the rate.
        """
        if self.first_event_time is None or self.event_count == self.measured_event_count:
            return False
        self.measured_event_count = self.event_count
        rate = self.event_count * SECOND / max(now - self.first_event_time, SECOND)
        previous_rate = self.events_per_second
        if previous_rate and 1 / _RATE_HYSTERESIS_FACTOR < rate / previous_rate < _RATE_HYSTERESIS_FACTOR:
            return False
        self.events_per_second = rate
        return True

    def get_next_update_time(self, now: int) -> int:
        """Return the time at which the observed duration has doubled, since early estimates are imprecise."""
        observed_duration = 0 if self.first_event_time is None else now - self.first_event_time
        return now + max(observed_duration, MINUTE)

    def apply_rate(self, spec: LabelSpec) -> LabelSpec:
        """Return ``spec`` with the measured rate and its period, or unchanged before any measurement."""
        rate = self.events_per_second
        if rate is None:
            return spec
        return replace(spec, period_duration=select_label_period(rate), events_per_second=rate)
