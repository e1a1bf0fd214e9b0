"""The boundaries of the label pipeline's processing intervals and metrics periods.

An interval opens at the first row after the previous one closed. It ends with its metrics period, or earlier
while a baseline is pending. Times and durations are integer microseconds.
"""

from dataclasses import dataclass

import numpy as np

from streamdrift.labels.baseline.model_baseline import MIN_BASELINE_ROWS
from streamdrift.labels.state import LabelPipelineState
from streamdrift.times import MINUTE


@dataclass(frozen=True)
class IntervalTuning:
    # A fast stream's metrics period is lengthened towards this duration, by at most this factor.
    target_period_duration: int = 5 * MINUTE
    max_period_factor: int = 10
    # While a baseline is pending, a period has this many intervals, so that it is fitted promptly.
    short_intervals_per_period: int = 8
    # Short intervals end after this many rows, since labels may take months to arrive, or never vary.
    max_pending_predictions: int = 2 * MIN_BASELINE_ROWS
    max_pending_joined_rows: int = 20 * MIN_BASELINE_ROWS
    max_pending_released_rows: int = 10 * MIN_BASELINE_ROWS


INTERVAL_TUNING = IntervalTuning()


def get_period_duration(state: LabelPipelineState) -> int:
    """Return the duration of a metrics period at the measured event rate."""
    duration = state.get_live_spec().period_duration
    factor = INTERVAL_TUNING.target_period_duration // duration
    return duration * int(np.clip(factor, 1, INTERVAL_TUNING.max_period_factor))


def start_interval(state: LabelPipelineState, start_time: int) -> None:
    """Open an interval at ``start_time``, and a metrics period if the current one has ended."""
    assert state.spec is not None
    if start_time >= state.current_period[1]:
        duration = get_period_duration(state)
        aligned_start = start_time // duration * duration
        state.current_period = (max(aligned_start, state.current_period[1]), aligned_start + duration)
        state.periods.open_period(*state.current_period)

    end_time = state.current_period[1]
    if start_time < state.monitors.warmup_end_time:
        end_time = min(end_time, state.monitors.warmup_end_time)
    elif _is_baseline_pending(state):
        short_duration = state.get_live_spec().period_duration // INTERVAL_TUNING.short_intervals_per_period
        end_time = min(end_time, start_time + max(short_duration, 1))
    if not state.spec.has_timestamps:
        end_time = min(end_time, state.rate_estimator.get_next_update_time(start_time))
    state.interval_start_time = start_time
    state.interval_end_time = end_time
    state.history_start_time = min(state.history_start_time, start_time)


def realign_current_period(state: LabelPipelineState, now: int) -> None:
    """End the current period at the first multiple of the period duration from ``now`` on."""
    duration = get_period_duration(state)
    end_time = -(-now // duration) * duration
    state.current_period = (state.current_period[0], end_time)
    state.periods.end_times[-1] = end_time


def _is_baseline_pending(state: LabelPipelineState) -> bool:
    """Return whether a baseline may soon be ready to fit, so that intervals should be short."""
    if state.maturity_gate.maturity_delay is None:
        return (
            state.join.predictions.end_position < INTERVAL_TUNING.max_pending_predictions
            or 0 < state.join.counts.joined < INTERVAL_TUNING.max_pending_joined_rows
        )
    return any(
        0 < monitor.recent_log.end_position < INTERVAL_TUNING.max_pending_released_rows
        for monitor in state.monitors.get_unfitted_monitors()
    )
