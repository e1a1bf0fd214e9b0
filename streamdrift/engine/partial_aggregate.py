"""What a pre-aggregator sends to the aggregator. Times and durations are integer microseconds."""

from dataclasses import dataclass, field

import numpy as np

from streamdrift.arrays import IntArray
from streamdrift.engine.batch_summary import BatchSummary
from streamdrift.engine.delayed_events import DelayedEvents
from streamdrift.eventtime.label_times import WriteLags
from streamdrift.eventtime.watermark_tracker import ProgressUpdate
from streamdrift.labels.batches import LabelBatch
from streamdrift.rules.counts import RuleCounts
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import DroppedCountsV2, PartialAggregateV2


@stored_as(DroppedCountsV2)
@dataclass(frozen=True)
class DroppedCounts:
    """Counts of records that were not summarized, by their partition's maximum event time when read."""

    slot_index: int  # the summary slot that counts this cause, such as rejected
    event_times: IntArray  # distinct and ascending
    counts: IntArray

    @staticmethod
    def from_event_times(
        slot_index: int, event_times: IntArray, counts: IntArray | None = None
    ) -> DroppedCounts:
        """Sum ``counts`` (default: 1 each) by event time. The times may repeat, in any order."""
        distinct_times, time_indices = np.unique(event_times, return_inverse=True)
        return DroppedCounts(slot_index, distinct_times, np.bincount(time_indices, counts).astype(np.int64))

    def select_time_range(self, start_time: int, end_time: int) -> DroppedCounts:
        """Return the counts in ``[start_time, end_time)``."""
        rows = slice(*np.searchsorted(self.event_times, (start_time, end_time)))
        return DroppedCounts(self.slot_index, self.event_times[rows], self.counts[rows])

    def __len__(self) -> int:
        return len(self.event_times)


@stored_as(PartialAggregateV2)
@dataclass(frozen=True)
class PartialAggregate:
    """The summaries and counters of one batch of one source, and that source's progress after it."""

    source: str
    max_event_time: int
    watermark: int
    counters: dict[str, int] = field(default_factory=dict)
    batch_summaries: tuple[BatchSummary, ...] = ()
    label_batches: tuple[LabelBatch, ...] = ()
    dropped_counts: tuple[DroppedCounts, ...] = ()
    write_lags: WriteLags | None = None  # of live events whose labels arrive separately
    serialized_records: bytes | None = None  # the decoded records, while there is no spec to summarize them
    idle_duration: int | None = None  # set if the source is idle: wall-clock time without a usable record
    is_stalled: bool = False  # the batch ends in events that were dropped because event time has stalled
    delayed_events: DelayedEvents | None = None  # behind the watermark; each is due at the watermark it met
    rule_counts: dict[str, RuleCounts] = field(default_factory=dict)  # by the key of each value rule

    def to_progress_update(self) -> ProgressUpdate:
        delayed_count = len(self.delayed_events.due_times) if self.delayed_events else 0
        return ProgressUpdate(
            source=self.source,
            max_event_time=self.max_event_time,
            watermark=self.watermark,
            event_count=max(self.counters.get("events", 0) - delayed_count, 0),
            has_usable_records=bool(self.batch_summaries or self.label_batches or self.serialized_records),
            idle_duration=self.idle_duration,
            is_stalled=self.is_stalled,
        )
