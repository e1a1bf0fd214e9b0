"""Finds the offset at which to resume each input partition, whose log may have changed since its checkpoint.

| change                | evidence                                                 | resumes at              |
|-----------------------|----------------------------------------------------------|-------------------------|
| recreated             | another topic id                                         | the earliest offset     |
| deleted by retention  | the offset is before the earliest                        | the earliest offset     |
| truncated             | the offset is past the end, or holds another last record | the first newer record  |
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from streamdrift.kafka.clients.bounded_reads import read_until_offsets
from streamdrift.kafka.clients.client import KafkaCluster, Partition, TopicIds, is_other_topic
from streamdrift.kafka.state.metadata_store import LastRecord, MetadataStore, PartitionCheckpoint

log = logging.getLogger(__name__)

_TIMESTAMP_RESOLUTION = 1000  # Kafka's timestamps are milliseconds


@dataclass(frozen=True)
class ResumePoint:
    checkpoint: PartitionCheckpoint
    missed_count: int = 0  # offsets that were deleted before they were read


def find_resume_points(
    cluster: KafkaCluster,
    metadata_store: MetadataStore,
    partitions: Sequence[Partition],
    topic_ids: TopicIds,
    now: int,
) -> list[ResumePoint]:
    """Return where to resume each of ``partitions``, and log every change. ``now`` is wall-clock time."""
    earliest_offsets = cluster.get_offsets(partitions, "earliest")
    end_offsets = cluster.get_offsets(partitions, "latest")
    checkpoints = {p: _get_checkpoint(metadata_store, p, earliest_offsets[p], now) for p in partitions}
    last_records = {
        partition: checkpoint.last_record
        for partition, checkpoint in checkpoints.items()
        if checkpoint.last_record
    }
    # In an unchanged log, no record up to the last one read is newer than all that were read.
    newer_offsets = {
        partition: cluster.get_offsets([partition], record.max_record_time + _TIMESTAMP_RESOLUTION)[partition]
        for partition, record in last_records.items()
    }
    overwritten_partitions = _find_overwritten_partitions(
        cluster, {p: record for p, record in last_records.items() if newer_offsets[p] <= record.offset}
    )

    def find_resume_point(checkpoint: PartitionCheckpoint) -> ResumePoint:
        partition = checkpoint.partition
        topic_id = topic_ids[partition.topic]
        earliest_offset = earliest_offsets[partition]
        end_offset = end_offsets[partition]
        is_past_end = checkpoint.offset > end_offset
        has_topic_ids = bool(checkpoint.topic_id and topic_id)
        missed_count = 0
        if is_other_topic(checkpoint.topic_id, topic_id) or (is_past_end and not has_topic_ids):
            message = "the topic was recreated; resuming at the earliest offset"
            offset = earliest_offset
        elif checkpoint.offset < earliest_offset:
            message = "the position is no longer in the log; resuming at the earliest offset"
            offset = earliest_offset
            missed_count = earliest_offset - checkpoint.offset
        elif is_past_end or partition in overwritten_partitions:
            message = "the log was truncated; resuming at the first record that is newer than those read"
            offset = min(newer_offsets.get(partition, end_offset), end_offset)
        else:
            return ResumePoint(replace(checkpoint, topic_id=topic_id))
        log_fields = {
            "partition": str(partition),
            "position": checkpoint.offset,
            "earliest": earliest_offset,
            "end": end_offset,
            "resumed": offset,
        }
        log.warning(message, extra=log_fields)
        # The lost records may have arrived until now, so the time before now does not count as idle.
        moved = replace(checkpoint, offset=offset, topic_id=topic_id, last_record=None, last_active_at=now)
        return ResumePoint(moved, missed_count)

    return list(map(find_resume_point, checkpoints.values()))


def _get_checkpoint(
    metadata_store: MetadataStore, partition: Partition, earliest_offset: int, now: int
) -> PartitionCheckpoint:
    """Return the committed checkpoint, or else one at the partition's start offset."""
    if checkpoint := metadata_store.partition_checkpoints.get(partition):
        return checkpoint
    start = metadata_store.start_offsets[partition.topic]
    if partition.number not in start.offsets:
        return PartitionCheckpoint(partition, earliest_offset, now)
    return PartitionCheckpoint(partition, start.offsets[partition.number], now, topic_id=start.topic_id)


def _find_overwritten_partitions(
    cluster: KafkaCluster, last_records: Mapping[Partition, LastRecord]
) -> set[Partition]:
    """Return the partitions in which another committed record has the offset of the last one read.

    A timestamp lookup alone proves nothing: it also finds transaction markers, aborted records, and records
    from before the start offset.
    """
    stable_offsets = cluster.get_offsets(last_records, "stable")
    start_offsets = {
        p: record.offset for p, record in last_records.items() if record.offset < stable_offsets[p]
    }
    overwritten_partitions: set[Partition] = set()
    if not start_offsets:
        return overwritten_partitions
    with closing(cluster.create_reader(start_offsets)) as reader:
        for batch in read_until_offsets(reader, {p: offset + 1 for p, offset in start_offsets.items()}):
            expected = last_records[batch.partition]
            if np.any(batch.record_times[batch.offsets == expected.offset] != expected.record_time):
                overwritten_partitions.add(batch.partition)
    return overwritten_partitions
