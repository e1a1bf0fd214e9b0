"""Learns how long panes must wait for delayed events, from the delays of all partitions.

An event's *arrival watermark* is its partition's watermark when it was read, and its delay is how far behind
that it was. Delays are counted in geometric buckets. Panes wait for a bucket while its delays recur, and for
little longer than they have been recurring. So hourly uploads are awaited, and one back-fill is not.

The estimate is a function of the delayed events in the order of their arrival watermarks, so it does not
depend on batching. Times and durations are integer microseconds.
"""

from dataclasses import dataclass, field

import numpy as np

from streamdrift.arrays import IntArray, jit_compile
from streamdrift.config import Config
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import LatenessEstimatorV2
from streamdrift.times import HOUR, MIN_TIMESTAMP, SECOND

# The thresholds are module constants, because the compiled loops read them.
_DEFAULT_WATERMARK_LAG = 30 * SECOND
# The allowed lateness is at least this many panes, up to the limit.
_MIN_LATENESS_PANES = 4
_MIN_LATENESS_LIMIT = HOUR
# The longest delay that is awaited, within two bounds in panes. The upper one bounds the buffered summaries.
_MAX_DELAY = 6 * HOUR
_MAX_DELAY_PANE_RANGE = (24, 8192)
# A bucket's delays recur if they are at most this many times the delay apart, or this many panes.
_RECURRENCE_FACTOR = 2.5
_MIN_RECURRENCE_PANES = 200
# A bucket is awaited for this many times the duration over which its delays have recurred.
_PERSISTENCE_FACTOR = 1.5
# It is awaited only if this many events, and this share of all events, are delayed at least that long.
_MIN_DELAYED_EVENTS = 4
_MIN_DELAYED_SHARE = 0.0005
# The margin on the longest delay is the constant, plus at most one part in the divisor: see _compute_margin.
_MARGIN_DIVISOR = 10
_MARGIN = 15 * SECOND
# A longer delay that has not yet recurred is awaited too if it is at most this many buckets higher.
_JITTER_BUCKETS = 1
_COUNT_SCALE = 1024  # counts are fixed-point

_BUCKET_COUNT = 56
# [bucket + 1] From 0 and 10 seconds up to 24 days, each 5/4 of the previous one.
_BUCKET_EDGES = np.array([0, *(10 * SECOND * 5**index // 4**index for index in range(_BUCKET_COUNT))])
# The columns of the bucket table.
_FIRST_ARRIVAL, _LAST_ARRIVAL, _LAST_EVENT_TIME, _DECAYED_COUNT, _LONGEST_DELAY, _PAUSE, _EXPIRY_TIME = range(
    7
)


def get_watermark_lag(config: Config) -> int:
    """Return how far an event partition's watermark is behind its clock. It is the same under every spec."""
    return _DEFAULT_WATERMARK_LAG if config.time.lateness is None else config.time.lateness


def get_min_lateness(config: Config, pane_duration: int) -> int:
    """Return the allowed lateness on punctual traffic. It includes the watermark's lag."""
    if config.time.lateness is not None:
        return config.time.lateness
    return max(min(_MIN_LATENESS_PANES * pane_duration, _MIN_LATENESS_LIMIT), _DEFAULT_WATERMARK_LAG)


@dataclass(frozen=True)
class WaitPolicy:
    """The inputs, besides the delays, that decide how far behind the watermark panes close."""

    pane_duration: int
    events_per_second: float
    min_wait: int
    # Until the watermark reaches initial_end_time, panes wait at least initial_wait.
    initial_wait: int
    initial_end_time: int

    @property
    def max_delay(self) -> int:
        min_panes, max_panes = _MAX_DELAY_PANE_RANGE
        return min(max(_MAX_DELAY, min_panes * self.pane_duration), max_panes * self.pane_duration)


@stored_as(LatenessEstimatorV2)
@dataclass
class LatenessEstimator:
    # [bucket, column] It has no row until the first delay.
    buckets: IntArray = field(default_factory=lambda: np.zeros((0, _EXPIRY_TIME + 1), np.int64))

    def add_delays(
        self, arrival_watermarks: IntArray, times: IntArray, counts: IntArray, policy: WaitPolicy
    ) -> IntArray:
        """Learn from ``counts`` events at each of ``times``, sorted by arrival watermark and then by time.

        Return, for each entry, how long panes were waiting when it arrived.
        """
        buckets = np.full((_BUCKET_COUNT, _EXPIRY_TIME + 1), MIN_TIMESTAMP)
        buckets[: len(self.buckets)] = self.buckets
        waits = np.empty(len(times), np.int64)
        _update_buckets(
            buckets,
            _BUCKET_EDGES,
            np.array([arrival_watermarks, times, counts], np.int64),
            policy.max_delay,
            _MIN_RECURRENCE_PANES * policy.pane_duration,
            policy.events_per_second / SECOND,
            waits,
        )
        self.buckets = buckets
        initial_waits = np.where(arrival_watermarks < policy.initial_end_time, policy.initial_wait, 0)
        return np.maximum(np.maximum(waits, initial_waits), policy.min_wait)

    def get_wait(self, watermark: int, policy: WaitPolicy) -> int:
        """Return how long panes wait at ``watermark``, once all delays that arrived before it are added."""
        learned_wait = int(_find_wait(self.buckets.copy(), watermark)) if len(self.buckets) else 0
        initial_wait = policy.initial_wait if watermark < policy.initial_end_time else 0
        return max(learned_wait, initial_wait, policy.min_wait)


@jit_compile
def _compute_margin(delay: int, pause: int, silence: int) -> int:
    """Return the allowance for the slowest source being later than ``delay``, which is its longest so far.

    ``pause`` is the typical gap between that source's arrivals, and ``silence`` the time since the last.
    A source that arrives continuously reveals a longer delay within one pause. One whose pause is about its
    delay uploads everything at once, so only the panes after its last upload need the margin.
    """
    max_margin = delay // _MARGIN_DIVISOR
    if pause >= delay - max_margin and silence >= max_margin:
        return min(max(silence - min(pause, delay), 0), max_margin)
    return min(max(pause, silence), max_margin)


@jit_compile
def _find_wait(buckets: IntArray, watermark: int) -> int:
    for index in range(len(buckets) - 1, -1, -1):
        if watermark < buckets[index, _EXPIRY_TIME]:
            delay: int = buckets[index, _LONGEST_DELAY]
            for higher_index in range(index + 1, min(index + 1 + _JITTER_BUCKETS, len(buckets))):
                if buckets[higher_index, _LAST_ARRIVAL] >= buckets[index, _FIRST_ARRIVAL]:
                    delay = buckets[higher_index, _LONGEST_DELAY]
            # The highest bucket may have few events, so the next lower one times the arrivals.
            bucket = buckets[max(index - 1, 0)]
            margin: int = _compute_margin(delay, bucket[_PAUSE], watermark - bucket[_LAST_ARRIVAL])
            return delay + margin + _MARGIN
    return 0


@jit_compile
def _update_buckets(
    buckets: IntArray,
    edges: IntArray,
    entries: IntArray,
    max_delay: int,
    min_recurrence_interval: int,
    events_per_microsecond: float,
    waits: IntArray,
) -> None:
    """``entries`` is [3, entry]: arrival watermark, time and count. A delay counts in lower buckets too."""
    for entry in range(len(waits)):
        arrival = entries[0, entry]
        time = entries[1, entry]
        delay = arrival - time
        waits[entry] = _find_wait(buckets, arrival)
        for index in range(len(buckets)):
            if not edges[index] < delay <= max_delay:
                break
            bucket = buckets[index]
            interval = max(int(_RECURRENCE_FACTOR * edges[index + 1]), min_recurrence_interval)
            if arrival > bucket[_LAST_ARRIVAL] + interval:
                bucket[_FIRST_ARRIVAL] = bucket[_LAST_ARRIVAL] = arrival
                bucket[_DECAYED_COUNT] = bucket[_LONGEST_DELAY] = bucket[_PAUSE] = 0
            elif time == bucket[_LAST_EVENT_TIME] and arrival > bucket[_LAST_ARRIVAL]:
                # The delay of a producer whose clock has stopped grows without bound, and is not awaited.
                continue
            pause = arrival - bucket[_LAST_ARRIVAL]
            # Keep the longest of the short pauses, and the latest of those between two uploads.
            if pause > min(bucket[_PAUSE], edges[index] // _MARGIN_DIVISOR):
                bucket[_PAUSE] = pause
            decay = interval / (interval + pause)
            bucket[_DECAYED_COUNT] = int(bucket[_DECAYED_COUNT] * decay) + entries[2, entry] * _COUNT_SCALE
            bucket[_LAST_ARRIVAL] = arrival
            bucket[_LAST_EVENT_TIME] = time
            bucket[_LONGEST_DELAY] = max(bucket[_LONGEST_DELAY], min(delay, edges[index + 1]))
            span = min(arrival - bucket[_FIRST_ARRIVAL], interval)
            min_count = max(_MIN_DELAYED_SHARE * events_per_microsecond * span, _MIN_DELAYED_EVENTS)
            if bucket[_DECAYED_COUNT] >= min_count * _COUNT_SCALE:
                bucket[_EXPIRY_TIME] = arrival + min(int(_PERSISTENCE_FACTOR * span), interval)
