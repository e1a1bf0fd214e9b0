"""Per-partition timestamp validation, and the partition's watermark: its clock minus a fixed duration.

The state advances record by record, and depends only on the partition's earlier records. A record behind
the watermark is *delayed*. Whether its pane has waited for it is decided by the aggregator.

Times and durations are integer microseconds.
"""

from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from streamdrift.arrays import CodeArray, IntArray
from streamdrift.errors import StateError
from streamdrift.eventtime.partition_clock import (
    FUTURE_TIMESTAMP,
    INVALID_TIMESTAMP,
    MAX_BATCH_ARRIVAL_GAP,
    MIN_MAX_GAP,
    ON_TIME,
    STALLED_TIMESTAMP,
    WINDOW_OFFSET,
    WINDOW_SIZE,
    advance_clock,
    mark_stalled_records,
)
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP

REJECTION_REASONS = {
    INVALID_TIMESTAMP: "its time is far from that of its neighbours",
    FUTURE_TIMESTAMP: "its time was in the future when it was written",
    STALLED_TIMESTAMP: "its time is that of too many records before it, so the producer's clock has stopped",
}

# A run of equal timestamps after a gap is a batch if it has this many records, arriving in a burst.
_MIN_BATCH_RECORDS = 16


@dataclass(frozen=True)
class ArrivalTimes:
    """When the records of a live batch arrived."""

    record_times: IntArray  # [record] Kafka's record timestamp, which is the same on every read
    wall_clock_time: int  # the fallback for record timestamps that are wrong too

    def get_record_times(self) -> IntArray:
        """Return ``record_times``, with the wall-clock time in place of those in the future."""
        return np.minimum(self.record_times, self.wall_clock_time)


class WatermarkState(msgspec.Struct, frozen=True):
    """One partition's state. The field order is that of the loops' state array, and the names are stored."""

    max_event_time: int = MIN_TIMESTAMP  # the clock
    watermark: int = MIN_TIMESTAMP  # a later record before this time is delayed
    record_count: int = 0  # of the records that have entered the window
    max_gap: int = MIN_MAX_GAP  # a record at most this far ahead of the clock advances it at once
    clock_limit: int = MIN_TIMESTAMP  # the furthest that the window's median supports
    clock_skew: int = 0  # how far the clock was ahead of the arrival of the record that last advanced it
    future_start_time: int = MAX_TIMESTAMP  # the minimum of the current sequence of future timestamps
    # A run is the on-time records since the clock last advanced.
    run_length: int = 0
    max_run_length: int = 0  # of the runs that have ended, except stalls
    run_duration: int = 0  # in arrival time
    run_preceding_gap: int = 0  # the clock's jump at the run's start, or 0 if that was no gap
    last_record_time: int = MAX_TIMESTAMP
    window: tuple[int, ...] = (MIN_TIMESTAMP,) * WINDOW_SIZE  # a ring buffer of timestamps

    @property
    def is_in_batch(self) -> bool:
        """Whether the latest records were written in a burst, all with one timestamp."""
        is_burst = self.run_duration <= self.run_length * MAX_BATCH_ARRIVAL_GAP
        return bool(self.run_preceding_gap) and self.run_length >= _MIN_BATCH_RECORDS and is_burst

    def to_text(self) -> str:
        return msgspec.json.encode(self).decode()

    @staticmethod
    def from_text(text: str) -> WatermarkState:
        """Parse the result of ``to_text``. Raise ``StateError`` if it is malformed."""
        try:
            if text.startswith("{"):
                state = msgspec.json.decode(text, type=WatermarkState)
            else:
                # Format 1 is a list of integers that starts with these two.
                max_event_time, watermark, *_ = map(int, text.split())
                state = WatermarkState(max_event_time, watermark)
            if len(state.window) == WINDOW_SIZE:
                return state
        except ValueError, msgspec.DecodeError:
            pass
        raise StateError(f"the saved watermark state {text!r} is damaged")


@dataclass(frozen=True)
class TimestampResult:
    """The classification of one batch. Each array has one entry per record."""

    watermark_state: WatermarkState  # after the batch
    statuses: CodeArray
    times: IntArray  # with the future timestamps of labels corrected
    max_event_times: IntArray  # the clock after each record
    watermarks: IntArray  # after each record


def classify_event_timestamps(
    state: WatermarkState,
    times: IntArray,
    arrival_times: ArrivalTimes | None,
    lateness: int,
    max_equal_timestamps: int,
) -> TimestampResult:
    """Classify the next ``times`` of an event partition, whose watermark is ``lateness`` behind its clock.

    A run of up to ``max_equal_timestamps`` records is never a stall, nor is any without ``arrival_times``.
    """
    return _classify_timestamps(
        state, times, arrival_times, lateness, max_equal_timestamps, correct_future_times=False
    )


def classify_label_timestamps(
    state: WatermarkState, times: IntArray, arrival_times: ArrivalTimes | None, lateness: int
) -> TimestampResult:
    """Advance a label partition's watermark. Every label is on time, because it can join at any time.

    A timestamp in the future is replaced by the label's arrival time.
    """
    result = _classify_timestamps(
        state, times, arrival_times, lateness, MAX_TIMESTAMP, correct_future_times=True
    )
    return replace(result, statuses=np.full(len(times), ON_TIME, np.uint8))


def accept_sorted_timestamps(state: WatermarkState, times: IntArray) -> TimestampResult:
    """Accept every record of a source that is sorted by time. The watermark is the last timestamp."""
    max_event_time = int(times[-1]) if len(times) else state.max_event_time
    statuses = np.zeros(len(times), np.uint8)
    return TimestampResult(WatermarkState(max_event_time, max_event_time), statuses, times, times, times)


def _classify_timestamps(
    state: WatermarkState,
    times: IntArray,
    arrival_times: ArrivalTimes | None,
    lateness: int,
    max_equal_timestamps: int,
    *,
    correct_future_times: bool,
) -> TimestampResult:
    wall_clock_time = MAX_TIMESTAMP
    record_times = np.full(len(times), MAX_TIMESTAMP)
    if arrival_times:
        wall_clock_time = arrival_times.wall_clock_time
        # Kafka reports a missing timestamp as a negative one.
        has_record_time = arrival_times.record_times > 0
        np.minimum(arrival_times.record_times, wall_clock_time, out=record_times, where=has_record_time)
    state_array = np.array([*msgspec.structs.astuple(state)[:WINDOW_OFFSET], *state.window], np.int64)
    times = np.array(times)
    statuses = np.empty(len(times), np.uint8)
    clocks = np.empty(len(times), np.int64)
    follows_gap = np.empty(len(times), bool)
    advance_clock(
        state_array,
        times,
        record_times,
        wall_clock_time,
        lateness,
        correct_future_times,
        np.empty((2, WINDOW_SIZE), np.int64),
        statuses,
        clocks,
        follows_gap,
    )
    mark_stalled_records(
        state_array,
        state.max_event_time,
        times,
        record_times,
        clocks,
        follows_gap,
        max_equal_timestamps,
        statuses,
    )
    watermarks = np.maximum(clocks - lateness, state.watermark)
    values = state_array.tolist()
    fields: list[Any] = [*values[:WINDOW_OFFSET], tuple(values[WINDOW_OFFSET:])]
    return TimestampResult(WatermarkState(*fields), statuses, times, clocks, watermarks)
