"""Derives the time limits of a backtest's trials from the history's duration and event rate."""

from dataclasses import dataclass

from streamdrift.backtest.baselines import compute_losses
from streamdrift.backtest.context import BacktestContext
from streamdrift.errors import InputError
from streamdrift.times import DAY, MAX_TIMESTAMP, MINUTE

_MIN_SCORED_EVENTS = 500  # after the reference; a concept change needs as many labeled predictions
# On a low-rate stream, each default duration is extended until it holds its minimum event count.
_DEFAULT_DETECTION_DELAY = 3 * DAY
_MIN_DETECTION_EVENTS = 2000
_DEFAULT_SENSITIVITY_DURATION = DAY
_MIN_SENSITIVITY_EVENTS = 200


@dataclass(frozen=True)
class BacktestTiming:
    max_detection_delay: int  # a later alert is a miss
    sensitivity_duration: int  # the time allowed to detect a shift in the sensitivity search
    label_delay: int | None  # the median; None if labels are too few or too late to score a concept change

    @property
    def max_trial_duration(self) -> int:
        return max(self.max_detection_delay + (self.label_delay or 0), self.sensitivity_duration)


def compute_timing(context: BacktestContext, requested_detection_delay: int | None) -> BacktestTiming:
    """Return the time limits. ``requested_detection_delay`` is the value of ``--within``, if any.

    Raises ``InputError`` if the history after the reference is too short.
    """
    duration = context.history.end_time - context.start_time
    event_count = context.scored_event_count
    if event_count < _MIN_SCORED_EVENTS:
        raise InputError(
            f"only {event_count:,} events follow the reference, and a backtest needs {_MIN_SCORED_EVENTS}; "
            "provide a longer history, or shorten reference.warmup"
        )
    if duration < MINUTE:
        raise InputError("the events after the reference span under a minute; check fields.time")
    # Derived durations are capped, so that most of the history remains available for onsets.
    max_duration = duration // 4
    has_timestamps = context.time_formatter.has_timestamps

    default_delay = duration * _MIN_DETECTION_EVENTS // event_count
    if has_timestamps:
        default_delay = max(_DEFAULT_DETECTION_DELAY, default_delay)
    max_detection_delay = requested_detection_delay or min(default_delay, max_duration)
    if max_detection_delay > duration // 2:
        span = context.time_formatter.format_span(duration)
        raise InputError(f"--within is over half of the {span} after the reference; shorten it")

    sensitivity_duration = max_detection_delay
    if has_timestamps:
        min_events_duration = duration * _MIN_SENSITIVITY_EVENTS // event_count
        sensitivity_duration = max(_DEFAULT_SENSITIVITY_DURATION, min_events_duration)

    losses = compute_losses(context.history, context.task).select_time_range(
        context.start_time, MAX_TIMESTAMP
    )
    label_delay = context.history.compute_median_label_delay()
    has_usable_labels = len(losses) >= _MIN_SCORED_EVENTS and label_delay <= max_duration
    return BacktestTiming(
        max_detection_delay=max_detection_delay,
        sensitivity_duration=min(sensitivity_duration, max_duration),
        label_delay=label_delay if has_usable_labels else None,
    )
