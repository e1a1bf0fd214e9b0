"""Times the conditions under which an input cannot be read: an open transaction, or a deleted topic.

A ``read_committed`` reader stops at the last stable offset, which is the first offset of the oldest open
transaction. All times are wall-clock microseconds.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from streamdrift.incidents.blocked_input import BlockedInput
from streamdrift.kafka.clients.client import Partition, TopicIds

# A producer such as Flink opens each transaction as it commits the last, and keeps it open for minutes.
# Such a transaction is overdue only when it has lasted this many times as long as its predecessor.
_PREVIOUS_DURATION_MULTIPLE = 2


@dataclass(frozen=True)
class PartitionProgress:
    position: int  # of the next record to process
    stable: int  # the last stable offset
    end: int
    grace_period: int = 0  # how much longer a transaction in this partition may stay open


@dataclass(frozen=True)
class _OpenTransaction:
    first_offset: int
    start_time: int
    overdue_time: int


class BlockageTracker:
    """Outlives assignments and connections, so that neither restarts a timer."""

    def __init__(self, blocked_after: int) -> None:
        """A blockage is overdue when it has lasted for ``blocked_after``."""
        self._blocked_after = blocked_after
        self._transactions: dict[Partition, _OpenTransaction] = {}
        self._deletion_times: dict[str, int] = {}

    def track_transactions(
        self, offsets_by_partition: Mapping[Partition, PartitionProgress], topic_ids: TopicIds, now: int
    ) -> list[BlockedInput]:
        """Return the open transactions. One is overdue only if no record before it is left to process."""
        self._deletion_times = {}
        self._transactions = {
            partition: self._get_transaction(partition, offsets.stable, now)
            for partition, offsets in offsets_by_partition.items()
            if offsets.stable < offsets.end
        }
        blocked_inputs = []
        for partition, transaction in self._transactions.items():
            offsets = offsets_by_partition[partition]
            is_reached = offsets.stable <= offsets.position < offsets.end
            blocked_input = BlockedInput(
                key=f"{partition}/{topic_ids[partition.topic]}@{offsets.stable}",
                description=f"a producer's transaction is still open at offset {offsets.stable:,} of "
                f"{partition}, and no later record can be read until it is committed or aborted",
                start_time=transaction.start_time,
                is_overdue=is_reached and now >= transaction.overdue_time + offsets.grace_period,
            )
            blocked_inputs.append(blocked_input)
        return blocked_inputs

    def track_deleted_topics(self, last_topic_ids: TopicIds, now: int) -> list[BlockedInput]:
        """Return a blockage for each missing topic. ``last_topic_ids`` has the ids that they had."""
        self._transactions = {}
        self._deletion_times = {topic: self._deletion_times.get(topic, now) for topic in last_topic_ids}
        return [
            BlockedInput(
                key=f"{topic}/{last_topic_ids[topic]}",
                description=f"the input topic {topic} was deleted",
                start_time=deletion_time,
                is_overdue=now - deletion_time >= self._blocked_after,
            )
            for topic, deletion_time in self._deletion_times.items()
        ]

    def _get_transaction(self, partition: Partition, first_offset: int, now: int) -> _OpenTransaction:
        previous = self._transactions.get(partition)
        if previous and previous.first_offset == first_offset:
            return previous
        previous_duration = now - previous.start_time if previous else 0
        timeout = max(self._blocked_after, _PREVIOUS_DURATION_MULTIPLE * previous_duration)
        return _OpenTransaction(first_offset, now, now + timeout)
