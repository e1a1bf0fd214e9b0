"""Tells a backlog from the unread records that a busy topic always has. Times are wall-clock microseconds."""

from collections.abc import Mapping

from streamdrift.kafka.clients.client import Partition
from streamdrift.serving.observer import Backlog
from streamdrift.times import MIN_TIMESTAMP


class BacklogTracker:
    """The monitor is catching up until it reaches a set of end offsets that is at most ``max_delay`` old."""

    def __init__(self, max_delay: int) -> None:
        self._max_delay = max_delay
        self._target_offsets: Mapping[Partition, int] | None = None
        self._target_time = MIN_TIMESTAMP  # when the target offsets were the end offsets
        self._reached_time = MIN_TIMESTAMP  # all records that were written before it have been read

    def update_offsets(
        self, positions: Mapping[Partition, int], end_offsets: Mapping[Partition, int], now: int
    ) -> Backlog:
        """Return the backlog between ``positions`` and ``end_offsets``, which have the same keys."""
        record_count = sum(max(end_offsets[p] - position, 0) for p, position in positions.items())
        targets = self._target_offsets
        if targets is None or all(positions.get(p, offset) >= offset for p, offset in targets.items()):
            self._reached_time = self._target_time
            self._target_offsets = end_offsets
            self._target_time = now
        if not record_count:
            self._reached_time = now
        return Backlog(record_count, is_catching_up=now - self._reached_time > self._max_delay)
