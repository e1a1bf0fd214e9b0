"""Determines when a label became known, since many producers copy its timestamp from its event.

A record's *write lag* is its Kafka record timestamp minus its own timestamp. If a label's write lag exceeds
that of the events of its time, the label became known that much later than its timestamp says. On a live
topic events have almost no lag, so this is the label's record timestamp. In history that is produced today,
events and labels have the same lag, so each label keeps its timestamp.

Times and durations are integer microseconds.
"""

from dataclasses import dataclass, field

import numpy as np

from streamdrift.arrays import BoolArray, IntArray, find_run_boundaries
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import WriteLagsV2
from streamdrift.times import DAY, HOUR, MIN_TIMESTAMP, MINUTE, SECOND


@dataclass(frozen=True)
class LabelTimeTuning:
    # The events' write lag is the minimum over this much event time, so that delayed events do not count.
    bucket_duration: int = HOUR
    # A label keeps its timestamp if its excess lag is at most the events' lag, clipped to these bounds. The
    # lower one is the smallest default lateness. The upper one lets history be produced one topic at a time.
    min_tolerance: int = 30 * SECOND
    max_tolerance: int = DAY
    # Corrected times are rounded up to this, so that a bulk load is ordered by event time, not as written.
    resolution: int = MINUTE
    # The next batch of a scoring job is assumed to come no sooner than this fraction of the batch interval.
    min_batch_interval_fraction: float = 0.75
    # Within this of the time at which history was written, a nightly load of labels may be outstanding.
    history_grace_duration: int = 36 * HOUR


_TUNING = LabelTimeTuning()


def _create_int_column() -> IntArray:
    return np.empty(0, np.int64)


@stored_as(WriteLagsV2)
@dataclass(frozen=True)
class WriteLags:
    """The minimum write lag of events, by bucket of event time. Merging is commutative and associative."""

    bucket_end_times: IntArray = field(default_factory=_create_int_column)  # distinct and ascending
    lags: IntArray = field(default_factory=_create_int_column)  # not negative

    @staticmethod
    def from_events(event_times: IntArray, record_times: IntArray) -> WriteLags:
        """Return the lags of events in any order. Kafka marks a missing record time as negative."""
        has_record_time = record_times >= 0
        bucket_end_times = (event_times // _TUNING.bucket_duration + 1) * _TUNING.bucket_duration
        lags = np.maximum(record_times - event_times, 0)
        return _reduce_buckets(bucket_end_times[has_record_time], lags[has_record_time])

    def merge_with(self, other: WriteLags) -> WriteLags:
        return _reduce_buckets(
            np.concatenate([self.bucket_end_times, other.bucket_end_times]),
            np.concatenate([self.lags, other.lags]),
        )

    def drop_before(self, time: int) -> WriteLags:
        """Return the buckets that the labels with a timestamp of ``time`` or later need."""
        if len(self.lags) < 2 or time < self.bucket_end_times[1]:
            return self
        start_index = int(self._find_buckets(np.array([time]))[0])
        return WriteLags(self.bucket_end_times[start_index:], self.lags[start_index:])

    def find_grace_range(self, event_watermark: int) -> tuple[int, int] | None:
        """Return the event times around the end of a stream's initial history, or ``None`` while unknown.

        The range is empty if the first events were written live. Call this before any ``drop_before``.
        """
        if not len(self.lags) or self.bucket_end_times[0] > event_watermark:
            return None
        bucket_end_time = int(self.bucket_end_times[0])
        if self.lags[0] <= _TUNING.bucket_duration:
            return bucket_end_time, bucket_end_time
        write_time = bucket_end_time + int(self.lags[0])
        start_time = max(write_time - _TUNING.history_grace_duration, bucket_end_time)
        return start_time, write_time + _TUNING.history_grace_duration

    def is_resolvable(self, label_times: IntArray, record_times: IntArray, event_watermark: int) -> BoolArray:
        """Return [label]: whether no event from ``event_watermark`` on can change its known time."""
        is_punctual = record_times - label_times <= _TUNING.min_tolerance
        if not len(self.lags) or self.bucket_end_times[0] > event_watermark:
            return is_punctual
        bucket_start_times = label_times // _TUNING.bucket_duration * _TUNING.bucket_duration
        return is_punctual | (bucket_start_times <= event_watermark)

    def compute_known_times(
        self, label_times: IntArray, record_times: IntArray, partition_clock: int
    ) -> tuple[IntArray, int]:
        """Return when the next labels of one partition became known, and the partition's new clock.

        ``partition_clock`` is the latest corrected time so far. No later record became known before it.
        """
        clocks = np.full(len(label_times), partition_clock)
        if len(self.lags):
            lags = self.lags[self._find_buckets(label_times)]
            write_times = record_times - lags
            is_delayed = write_times - label_times > lags.clip(_TUNING.min_tolerance, _TUNING.max_tolerance)
            rounded_times = write_times + -write_times % _TUNING.resolution
            clocks = np.maximum.accumulate(np.maximum(clocks, np.where(is_delayed, rounded_times, clocks)))
        return np.maximum(label_times, clocks), int(clocks.max(initial=partition_clock))

    def _find_buckets(self, times: IntArray) -> IntArray:
        """Return [time]: the index of the last bucket that has ended by then, or else of the first."""
        return np.maximum(np.searchsorted(self.bucket_end_times, times, side="right") - 1, 0)


def compute_min_known_time(max_event_time: IntArray | int) -> IntArray:
    """Return the earliest time at which a label became known, if it follows that event time."""
    min_known_time: IntArray = np.maximum(max_event_time - _TUNING.min_tolerance, MIN_TIMESTAMP)
    return min_known_time


def clamp_label_times(label_times: IntArray, min_known_times: IntArray | int, horizon: int) -> IntArray:
    """Return when labels became known, in a source whose only evidence is the order of events and labels.

    A label that would be delayed by more than ``horizon`` is history, and keeps its timestamp.
    """
    is_history = min_known_times - horizon > label_times
    return np.where(is_history, label_times, np.maximum(label_times, min_known_times))


def estimate_next_batch_time(batch_time: int, batch_interval: int) -> int:
    """Return the earliest likely time of a scoring job's next batch. Earlier labels need not wait for it."""
    return batch_time + int(_TUNING.min_batch_interval_fraction * batch_interval)


def _reduce_buckets(bucket_end_times: IntArray, lags: IntArray) -> WriteLags:
    if not len(lags):
        return WriteLags()
    order = np.argsort(bucket_end_times, kind="stable")
    sorted_end_times = bucket_end_times[order]
    first_indices = find_run_boundaries(sorted_end_times)[:-1]
    return WriteLags(sorted_end_times[first_indices], np.minimum.reduceat(lags[order], first_indices))
