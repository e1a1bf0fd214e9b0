"""Decoded events that were behind their partition's watermark, until the aggregator assigns them.

They are not summarized by the pre-aggregator, because only the aggregator knows whether their panes are open.
Times are integer microseconds.
"""

from dataclasses import dataclass, field

import numpy as np

from streamdrift.arrays import AnyArray, IntArray
from streamdrift.events.batch import EventBatch
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import DelayedEventQueueV2, DelayedEventsV2
from streamdrift.times import MAX_TIMESTAMP

# Beyond this size a queue is emptied at once. That is the only case in which batching changes the output.
_MAX_QUEUE_BYTES = 64 << 20


@stored_as(DelayedEventsV2)
@dataclass(frozen=True)
class DelayedEvents:
    """A serialized batch, with the time at which each row is due."""

    due_times: IntArray
    serialized_events: AnyArray  # uint8, from EventBatch.to_bytes

    @staticmethod
    def from_events(events: EventBatch, due_times: IntArray) -> DelayedEvents:
        return DelayedEvents(due_times, np.frombuffer(events.to_bytes(), np.uint8))

    def to_events(self) -> EventBatch:
        return EventBatch.from_bytes(self.serialized_events.tobytes())


@stored_as(DelayedEventQueueV2)
@dataclass
class DelayedEventQueue:
    """Releases events by their due times."""

    batches: list[DelayedEvents] = field(default_factory=list)
    min_due_time: int = MAX_TIMESTAMP
    byte_count: int = 0

    @property
    def is_full(self) -> bool:
        return self.byte_count > _MAX_QUEUE_BYTES

    def add_batch(self, batch: DelayedEvents) -> None:
        self.batches.append(batch)
        self.min_due_time = min(self.min_due_time, int(batch.due_times.min()))
        self.byte_count += len(batch.serialized_events)

    def get_events_before(self, end_time: int) -> EventBatch:
        """Return the events that are due before ``end_time``, without removing them."""
        return EventBatch.concat(batch.to_events().take(batch.due_times < end_time) for batch in self.batches)

    def pop_events_before(self, end_time: int) -> tuple[EventBatch, IntArray]:
        """Remove and return the events that are due before ``end_time``, and their due times."""
        batches = self.batches
        self.batches = []
        self.min_due_time = MAX_TIMESTAMP
        self.byte_count = 0
        due_events = []
        due_times = [np.zeros(0, np.int64)]
        for batch in batches:
            is_due = batch.due_times < end_time
            if not is_due.any():
                self.add_batch(batch)
                continue
            events = batch.to_events()
            due_events.append(events.take(is_due))
            due_times.append(batch.due_times[is_due])
            if not is_due.all():
                self.add_batch(DelayedEvents.from_events(events.take(~is_due), batch.due_times[~is_due]))
        return EventBatch.concat(due_events), np.concatenate(due_times)
