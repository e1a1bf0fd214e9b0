"""Carries a partition's timestamp classification through the sort of a replay, so that it matches a live run.

Each event gets two role columns: its record timestamp, and its partition's watermark when it was read. An
event behind that watermark is delayed in the replay too. Times and durations are integer microseconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from streamdrift.arrays import IntArray
from streamdrift.events.batch import DecodedBatch, EventBatch, RejectedRecord
from streamdrift.events.column import Column
from streamdrift.eventtime.partition_clock import DELAYED, ON_TIME
from streamdrift.eventtime.watermarks import (
    REJECTION_REASONS,
    ArrivalTimes,
    TimestampResult,
    WatermarkState,
    classify_event_timestamps,
)
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP

# Their values are float64, which is exact for microseconds until the year 2255.
_WATERMARK_ROLE = "arrival_watermark"
_RECORD_TIME_ROLE = "record_time"


@dataclass
class ArrivalRecorder:
    """Classifies the events of one partition in offset order. It detects no stall, which needs a spec."""

    watermark_lag: int
    state: WatermarkState = field(default_factory=WatermarkState)

    def record_watermarks(
        self, decoded: DecodedBatch, arrival_times: ArrivalTimes, payloads: Sequence[bytes | None]
    ) -> DecodedBatch:
        """Return ``decoded`` with the watermarks, and with the events of invalid timestamps rejected."""
        events = decoded.events
        result = classify_event_timestamps(
            self.state, events.time, arrival_times, self.watermark_lag, MAX_TIMESTAMP
        )
        self.state = result.watermark_state
        times_by_role = {
            _WATERMARK_ROLE: result.watermarks,
            _RECORD_TIME_ROLE: arrival_times.get_record_times(),
        }
        columns = {
            role: Column.from_arrow(pa.array(times.astype(np.float64)))
            for role, times in times_by_role.items()
        }
        events = replace(events, roles={**events.roles, **columns})
        is_valid = result.statuses <= DELAYED
        invalid_records = [
            RejectedRecord(f"record {row + 1}", REJECTION_REASONS[status], payloads[row] or b"", row)
            for row, status in zip(
                decoded.row_indices[~is_valid].tolist(), result.statuses[~is_valid].tolist(), strict=True
            )
        ]
        rejected = sorted([*decoded.rejected, *invalid_records], key=lambda record: record.row)
        return replace(
            decoded,
            events=events.take(is_valid),
            row_indices=decoded.row_indices[is_valid],
            rejected=rejected,
        )


def has_watermarks(events: EventBatch) -> bool:
    return _WATERMARK_ROLE in events.roles


def restore_classification(
    state: WatermarkState, events: EventBatch, watermark_lag: int
) -> tuple[EventBatch, TimestampResult, IntArray]:
    """Return the next sorted ``events`` without the recorded roles, their statuses and record times."""
    roles = dict(events.roles)
    watermarks = roles.pop(_WATERMARK_ROLE).to_numbers().astype(np.int64)
    record_times = roles.pop(_RECORD_TIME_ROLE).to_numbers().astype(np.int64)
    is_delayed = events.time < watermarks
    # An on-time event is at or past its watermark, so every event before that watermark precedes it.
    stream_watermarks = np.maximum.accumulate(np.where(is_delayed, MIN_TIMESTAMP, watermarks))
    stream_watermarks = np.maximum(stream_watermarks, state.watermark)
    clocks = np.where(stream_watermarks > MIN_TIMESTAMP, stream_watermarks + watermark_lag, MIN_TIMESTAMP)
    result = TimestampResult(
        WatermarkState(int(clocks[-1]), int(stream_watermarks[-1])),
        np.where(is_delayed, DELAYED, ON_TIME).astype(np.uint8),
        events.time,
        clocks,
        watermarks,
    )
    return replace(events, roles=roles), result, record_times
