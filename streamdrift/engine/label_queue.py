"""Holds each partition's labels until the events show when they became known.

The rule is in ``eventtime.label_times``. A label is released only when the write lag that it needs is final,
so its time does not depend on how partitions interleave. Times are integer microseconds.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from streamdrift.arrays import IntArray
from streamdrift.eventtime.label_times import WriteLags
from streamdrift.eventtime.sources import is_label_source
from streamdrift.eventtime.watermark_tracker import WatermarkTracker
from streamdrift.labels.batches import LabelBatch
from streamdrift.labels.tables import Labels
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import LabelQueueV2, QueuedLabelsV2
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP

# A smaller batch absorbs the next one, so that a slow stream does not queue one batch per poll.
_MIN_BATCH_ROWS = 1024


@stored_as(QueuedLabelsV2)
@dataclass(frozen=True)
class QueuedLabels:
    """Consecutive labels of one partition, with their own timestamps. It has at least one row."""

    labels: Labels
    record_times: IntArray  # [label]
    min_time: int  # of ``labels``


@stored_as(LabelQueueV2)
@dataclass
class LabelQueue:
    write_lags: WriteLags = field(default_factory=WriteLags)  # of the events
    batches_by_source: dict[str, list[QueuedLabels]] = field(default_factory=dict)  # in partition order
    clock_by_source: dict[str, int] = field(default_factory=dict)  # the latest corrected time
    min_label_time: int = MIN_TIMESTAMP  # earlier labels belong to events that were discarded

    def add_write_lags(self, write_lags: WriteLags) -> None:
        self.write_lags = self.write_lags.merge_with(write_lags)

    def evict_write_lags(self, retain_from: int) -> None:
        """Keep only the lags that labels with a timestamp of ``retain_from`` or later need."""
        self.write_lags = self.write_lags.drop_before(retain_from)

    def add_batch(self, source: str, batch: LabelBatch) -> LabelBatch:
        """Queue the separate labels of ``batch``, and return the rest of it."""
        if not batch.labels:
            return batch
        record_times = batch.labels.time if batch.record_times is None else batch.record_times
        self._append_labels(source, batch.labels, record_times)
        return replace(batch, labels=None, record_times=None)

    def discard_labels_before(self, time: int) -> None:
        """Drop the queued and all future labels whose timestamp is before ``time``."""
        self.min_label_time = time
        batches_by_source = self.batches_by_source
        self.batches_by_source = {}
        for source, batches in batches_by_source.items():
            for batch in batches:
                self._append_labels(source, batch.labels, batch.record_times)

    def trim_to_size(self, max_label_count: int) -> int:
        """Drop the oldest labels beyond ``max_label_count``, and return their number."""
        queues = self.batches_by_source.values()
        excess_count = max(sum(len(batch.labels) for queue in queues for batch in queue) - max_label_count, 0)
        remaining_count = excess_count
        while remaining_count > 0:
            queue = min(filter(None, queues), key=lambda batches: batches[0].min_time)
            batch = queue.pop(0)
            if labels := batch.labels[remaining_count:]:
                queue.insert(
                    0, QueuedLabels(labels, batch.record_times[remaining_count:], int(labels.time.min()))
                )
            remaining_count -= len(batch.labels)
        return excess_count

    def release_labels(self, event_watermark: int) -> list[LabelBatch]:
        """Remove and return the labels whose known time is final, with that as their time.

        All events before ``event_watermark`` have arrived. ``MAX_TIMESTAMP`` releases every label.
        """
        released = []
        for source, batches in self.batches_by_source.items():
            while batches and (labels := self._pop_resolvable_labels(source, event_watermark)):
                released.append(LabelBatch(None, labels, {}))
        return released

    def get_watermark(self, tracker: WatermarkTracker) -> int:
        """Return the time before which all labels are released: ``MAX_TIMESTAMP`` if none is outstanding."""
        watermark = MAX_TIMESTAMP
        for source, progress in tracker.progress_by_source.items():
            if is_label_source(source):
                limits = [batch.min_time for batch in self.batches_by_source.get(source, ())]
                limits.append(progress.watermark if progress.idle_duration is None else MAX_TIMESTAMP)
                watermark = min(watermark, max(min(limits), self.clock_by_source.get(source, MIN_TIMESTAMP)))
        return watermark

    def _append_labels(self, source: str, labels: Labels, record_times: IntArray) -> None:
        is_kept = labels.time >= self.min_label_time
        labels = labels.filter_rows(is_kept)
        record_times = record_times[is_kept]
        if not labels:
            return
        batches = self.batches_by_source.setdefault(source, [])
        if batches and len(batches[-1].labels) < _MIN_BATCH_ROWS:
            previous = batches.pop()
            labels = Labels.concat([previous.labels, labels])
            record_times = np.concatenate([previous.record_times, record_times])
        batches.append(QueuedLabels(labels, record_times, int(labels.time.min())))

    def _pop_resolvable_labels(self, source: str, event_watermark: int) -> Labels | None:
        """Remove and return the leading resolvable labels of the source's first batch."""
        batches = self.batches_by_source[source]
        labels = batches[0].labels
        record_times = batches[0].record_times
        is_resolvable = self.write_lags.is_resolvable(labels.time, record_times, event_watermark)
        if event_watermark == MAX_TIMESTAMP or is_resolvable.all():
            row_count = len(batches.pop(0).labels)
        elif row_count := int(is_resolvable.argmin()):
            remaining = labels[row_count:]
            batches[0] = QueuedLabels(remaining, record_times[row_count:], int(remaining.time.min()))
        else:
            return None
        known_times, self.clock_by_source[source] = self.write_lags.compute_known_times(
            labels.time[:row_count], record_times[:row_count], self.clock_by_source.get(source, MIN_TIMESTAMP)
        )
        return replace(labels[:row_count], time=known_times)
