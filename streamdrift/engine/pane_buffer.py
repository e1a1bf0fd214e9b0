"""The aggregator's window state: summaries of the panes that the watermark has not yet passed."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from streamdrift.engine.batch_summary import BatchSummary
from streamdrift.engine.compaction import compact_batch_summaries, count_summary_bytes
from streamdrift.engine.partial_aggregate import DroppedCounts
from streamdrift.engine.spec import AggregationSpec
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import PaneBufferV2
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP

_MAX_UNCOMPACTED_BYTES = 6 << 20
# Closing panes visits every summary, so they are also merged by count: one per this many bytes, plus a base.
_BYTES_PER_SUMMARY = 64 << 10
_BASE_SUMMARY_COUNT = 128


@stored_as(PaneBufferV2)
@dataclass
class PaneBuffer:
    """Holds batch summaries and dropped-record counts until their panes close."""

    batch_summaries: list[BatchSummary] = field(default_factory=list)
    dropped_counts: list[DroppedCounts] = field(default_factory=list)  # one for each slot
    closed_until: int = MIN_TIMESTAMP  # panes that start before this time are closed
    compacted_bytes: int = 0  # the approximate size of the summaries that are already merged
    suppressed_until: int = MIN_TIMESTAMP  # records dropped before this time already have an incident

    def add_batch_summary(self, summary: BatchSummary) -> BatchSummary | None:
        """Buffer ``summary``. Return its part, if any, whose panes closed while its source was idle."""
        sketches = [summary.feature_sketch, *summary.prediction_sketches.values()]
        has_closed_panes = any(sketch.first_pane_start < self.closed_until for sketch in sketches if sketch)
        open_part = summary.select_time_range(self.closed_until, MAX_TIMESTAMP)
        if open_part:
            self.batch_summaries.append(open_part)
        return summary.select_time_range(MIN_TIMESTAMP, self.closed_until) if has_closed_panes else None

    def add_dropped_counts(self, dropped: DroppedCounts, *, is_source_idle: bool) -> None:
        """Merge ``dropped`` into the counts of its slot.

        The event time of an idle source does not advance, so its records count in the first open pane.
        """
        slot_index = dropped.slot_index
        times = np.maximum(dropped.event_times, self.closed_until) if is_source_idle else dropped.event_times
        has_time = times > MIN_TIMESTAMP
        same_slot = [each for each in self.dropped_counts if each.slot_index == slot_index]
        other_slots = [each for each in self.dropped_counts if each.slot_index != slot_index]
        merged = DroppedCounts.from_event_times(
            slot_index,
            np.concatenate([times[has_time], *(each.event_times for each in same_slot)]),
            np.concatenate([dropped.counts[has_time], *(each.counts for each in same_slot)]),
        )
        self.dropped_counts = [*other_slots, merged]

    def close_panes(self, end_time: int) -> tuple[list[BatchSummary], list[DroppedCounts]]:
        """Remove and return the summaries and dropped counts of the panes that start before ``end_time``."""
        closed_summaries = _select_time_range(self.batch_summaries, MIN_TIMESTAMP, end_time)
        self.batch_summaries = _select_time_range(self.batch_summaries, end_time, MAX_TIMESTAMP)
        start_time = min(max(self.closed_until, self.suppressed_until), end_time)
        closed_counts = _select_time_range(self.dropped_counts, start_time, end_time)
        self.dropped_counts = _select_time_range(self.dropped_counts, end_time, MAX_TIMESTAMP)
        self.closed_until = end_time
        return closed_summaries, closed_counts

    def compact_panes(self, specs: Iterable[AggregationSpec]) -> None:
        """Merge the summaries once enough have accumulated, as in a backlog on many partitions.

        The threshold grows with the merged size, so the amortized cost is linear in the input.
        """
        total_bytes = count_summary_bytes(self.batch_summaries)
        self.compacted_bytes = min(self.compacted_bytes, total_bytes)
        is_large = total_bytes - self.compacted_bytes > max(_MAX_UNCOMPACTED_BYTES, self.compacted_bytes // 2)
        if is_large or len(self.batch_summaries) > _BASE_SUMMARY_COUNT + total_bytes // _BYTES_PER_SUMMARY:
            sample_specs = {spec.id: spec.sample_spec for spec in specs}
            self.batch_summaries = compact_batch_summaries(self.batch_summaries, sample_specs)
            self.compacted_bytes = count_summary_bytes(self.batch_summaries)


def _select_time_range[T: (BatchSummary, DroppedCounts)](
    items: Iterable[T], start_time: int, end_time: int
) -> list[T]:
    """Return each item's part in ``[start_time, end_time)``, without the empty ones."""
    return [part for item in items if (part := item.select_time_range(start_time, end_time))]
