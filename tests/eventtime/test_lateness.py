"""How long panes wait for sources that are delayed continuously, or upload periodically."""

import numpy as np
import pytest

from streamdrift.eventtime.lateness import LatenessEstimator, WaitPolicy
from streamdrift.times import HOUR, MIN_TIMESTAMP, MINUTE, SECOND

POLICY = WaitPolicy(10 * SECOND, 2.0, min_wait=0, initial_wait=0, initial_end_time=MIN_TIMESTAMP)
EVENT_TIMES = np.arange(0, 8 * HOUR, 5 * SECOND)


def measure_wait(arrival_times, watermark):
    estimator = LatenessEstimator()
    add_events(estimator, EVENT_TIMES[arrival_times < watermark], arrival_times[arrival_times < watermark])
    return estimator.get_wait(watermark, POLICY)


def add_events(estimator, times, arrival_times):
    """Return the times of the events that arrive after their panes have closed."""
    order = np.lexsort((times, arrival_times))
    times = times[order]
    arrival_times = arrival_times[order]
    waits = estimator.add_delays(arrival_times, times, np.ones(len(times), np.int64), POLICY)
    return times[times < np.maximum.accumulate(arrival_times - waits)]


def compute_upload_times(phase=0, extra_delay=0):
    """Return hourly arrival times. The upload in the seventh hour is ``extra_delay`` behind its schedule."""
    hours = (EVENT_TIMES - phase) // HOUR + 1
    return hours * HOUR + phase + np.where(hours == 6, extra_delay, 0)


def test_wait_for_a_continuous_source_is_close_to_its_longest_delay():
    delays = np.random.default_rng(0).integers(HOUR, 2 * HOUR, len(EVENT_TIMES))
    assert 2 * HOUR <= measure_wait(EVENT_TIMES + delays, 7 * HOUR) < 2 * HOUR + 3 * MINUTE


def test_panes_that_an_upload_has_covered_wait_without_the_margin():
    assert HOUR <= measure_wait(compute_upload_times(), 6 * HOUR + 20 * MINUTE) < HOUR + MINUTE


@pytest.mark.parametrize("other_phase", [None, 0, 2 * MINUTE, 10 * MINUTE, 30 * MINUTE, 50 * MINUTE])
def test_upload_within_the_margin_is_awaited_whenever_another_source_uploads(other_phase):
    arrival_times = [compute_upload_times(extra_delay=5 * MINUTE)]
    if other_phase is not None:
        arrival_times.append(compute_upload_times(other_phase))
    times = np.tile(EVENT_TIMES, len(arrival_times))
    late_times = add_events(LatenessEstimator(), times, np.concatenate(arrival_times))
    assert late_times.max() < 3 * HOUR
