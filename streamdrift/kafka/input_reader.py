"""Reads past records of the input topics, without joining the consumer group or writing anything."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from streamdrift.arrays import IntArray
from streamdrift.config import Config
from streamdrift.errors import InputError
from streamdrift.events.batch import DecodedBatch
from streamdrift.events.positions import add_kafka_positions
from streamdrift.events.roles import StreamKind
from streamdrift.eventtime.label_times import WriteLags
from streamdrift.eventtime.lateness import get_watermark_lag
from streamdrift.eventtime.recorded_arrivals import ArrivalRecorder
from streamdrift.eventtime.watermarks import ArrivalTimes
from streamdrift.formats.envelope import Row
from streamdrift.formats.envelope_detection import unwrap_sample
from streamdrift.formats.reader import RecordReader
from streamdrift.kafka.clients.bounded_reads import read_last_records, read_to_end, read_until_offsets
from streamdrift.kafka.clients.client import KafkaBatch, KafkaCluster, Partition
from streamdrift.kafka.clients.connection import open_cluster
from streamdrift.kafka.topics import MonitorTopics, get_input_partitions, get_required_partitions
from streamdrift.times import DAY, MIN_TIMESTAMP

log = logging.getLogger(__name__)

# Kafka indexes records by record timestamp, whereas a range is in event time. A record is written after its
# event, so a read can start at the range's start minus this margin, but cannot stop at the range's end.
_CLOCK_SKEW_MARGIN = DAY
# A partition is finished after this many consecutive events that are at least the margin past the range.
_MAX_EVENTS_PAST_END = 10_000
# How many offsets before a timestamp lookup's result the event time is sampled, to validate that result.
_LOOKUP_VALIDATION_OFFSETS = 100
# How many records of each partition estimate its latest event time.
_MAX_EVENT_TIME_SAMPLE_SIZE = 9
# With topics.filter, a sample reads this many times as many records, as most are other monitors'.
_FILTERED_INIT_SAMPLE_FACTOR = 10
_FILTERED_EVENT_TIME_SAMPLE_FACTOR = 100


@dataclass
class _PartitionCursor:
    """Filters the batches of one partition to the event times from ``start_time`` up to ``end_time``."""

    partition: Partition
    record_reader: RecordReader
    start_time: int
    end_time: int
    arrival_recorder: ArrivalRecorder | None  # None for labels
    last_event_time: int = MIN_TIMESTAMP
    past_end_count: int = 0  # consecutive events at least _CLOCK_SKEW_MARGIN after end_time

    def select_records_in_range(self, batch: KafkaBatch) -> DecodedBatch:
        """Decode and filter ``batch``. A rejected record is assigned the time of the next valid event."""
        decoded = _decode_batch(self.record_reader, batch)
        if self.arrival_recorder:
            arrival_times = ArrivalTimes(batch.record_times[decoded.row_indices], time.time_ns() // 1000)
            decoded = self.arrival_recorder.record_watermarks(decoded, arrival_times, batch.values)
        event_times = decoded.events.time
        if len(event_times):
            self.last_event_time = int(event_times[-1])
            is_past_end = event_times.min() >= self.end_time + _CLOCK_SKEW_MARGIN
            self.past_end_count = self.past_end_count + len(event_times) if is_past_end else 0
        # One extra element is the time of the rejected records that no valid event in the batch follows.
        trailing_time = self.start_time if self.last_event_time == MIN_TIMESTAMP else self.last_event_time
        padded_times = np.append(event_times, trailing_time)
        is_in_range = (self.start_time <= padded_times) & (padded_times < self.end_time)
        rejected_records = [
            replace(record, position=f"{self.partition}@{batch.offsets[record.row]}")
            for record in decoded.rejected
            if is_in_range[np.searchsorted(decoded.row_indices, record.row)]
        ]
        event_mask = is_in_range[:-1]
        events = add_kafka_positions(
            decoded.events, self.partition.number, batch.offsets[decoded.row_indices]
        )
        return DecodedBatch(events.take(event_mask), decoded.row_indices[event_mask], rejected_records)


def read_time_range(
    config: Config, start_time: int, end_time: int, streams: Sequence[StreamKind] = ("events", "labels")
) -> Iterator[tuple[str, DecodedBatch]]:
    """Yield (source name, batch) for the event times from ``start_time`` up to ``end_time`` (microseconds).

    Events are validated as in a live monitor, and carry their partitions' watermarks.
    Labels are read for ``labels.horizon`` beyond ``end_time``. As in a live run, their times are corrected to
    when they became known. That depends on the events, which are therefore read first.
    Reading stops at an open transaction.
    """
    write_lags = WriteLags()
    clock_by_source: dict[str, int] = {}
    for stream in sorted(streams):
        for source, decoded, record_times in _read_streams(config, start_time, end_time, [stream]):
            if stream == "events":
                write_lags = write_lags.merge_with(WriteLags.from_events(decoded.events.time, record_times))
                yield source, decoded
                continue
            known_times, clock_by_source[source] = write_lags.compute_known_times(
                decoded.events.time, record_times, clock_by_source.get(source, MIN_TIMESTAMP)
            )
            yield source, replace(decoded, events=replace(decoded.events, time=known_times))


def _read_streams(
    config: Config, start_time: int, end_time: int, streams: Sequence[StreamKind]
) -> Iterator[tuple[str, DecodedBatch, IntArray]]:
    """Yield (source name, batch, record timestamps), for the records whose own time is in the range."""
    topics = MonitorTopics.from_config(config)
    record_readers = {stream: RecordReader(config, stream) for stream in streams}
    end_times = {"events": end_time, "labels": end_time + config.labels.horizon}
    with open_cluster(config) as cluster:
        cursors = {
            partition: _PartitionCursor(
                partition,
                record_readers[stream],
                start_time,
                end_times[stream],
                ArrivalRecorder(get_watermark_lag(config)) if stream == "events" else None,
            )
            for partition in get_input_partitions(cluster, topics)
            if (stream := topics.get_stream(partition)) in streams
        }
        if not cursors:
            return
        start_offsets = {p: _find_start_offset(cluster, cursor) for p, cursor in cursors.items()}
        latest_offsets = cluster.get_offsets(list(cursors), "latest")
        end_offsets = cluster.get_offsets(list(cursors), "stable")
        with closing(cluster.create_reader(start_offsets)) as reader:
            for batch in read_until_offsets(reader, end_offsets):
                cursor = cursors[batch.partition]
                decoded = cursor.select_records_in_range(batch)
                yield (
                    topics.get_source_name(batch.partition),
                    decoded,
                    batch.record_times[decoded.row_indices],
                )
                if cursor.past_end_count >= _MAX_EVENTS_PAST_END:
                    end_offsets.pop(batch.partition, None)
                    reader.set_paused_partitions(cursors.keys() - end_offsets.keys())
    for partition, offset in end_offsets.items():
        cursor = cursors[partition]
        if offset < latest_offsets[partition] and cursor.last_event_time < cursor.end_time:
            log.warning("%s was read only up to offset %d, where a transaction is open", partition, offset)


def read_sample(config: Config, stream: StreamKind, topic: str, record_count: int) -> tuple[str, list[Row]]:
    """Return the envelope format and the unwrapped rows of about the last ``record_count`` records.

    Raises ``InputError`` if ``topic`` is missing or empty, or none of those records can be decoded.
    """
    if config.topics.filter:
        record_count *= _FILTERED_INIT_SAMPLE_FACTOR
    with open_cluster(config) as cluster:
        partitions = get_required_partitions(cluster, [topic], "check its name, and kafka.bootstrap_servers")
        batches = read_last_records(cluster, partitions, math.ceil(record_count / len(partitions)))
    if not batches:
        raise InputError(f"the topic {topic} is empty; send some events first, or use a file")
    sample = KafkaBatch.concat(batches)
    envelope, rows = unwrap_sample(config, stream, sample.values, sample.get_headers())
    if not rows:
        rejected_records = _decode_batch(RecordReader(config, stream), sample).rejected
        detail = f"; the first error: {rejected_records[0].cause}" if rejected_records else ""
        condition = "matches topics.filter and can be used" if config.topics.filter else "can be used"
        raise InputError(f"none of the newest records of the topic {topic} {condition}{detail}")
    return envelope, rows


def estimate_max_event_time(cluster: KafkaCluster, config: Config) -> int:
    """Return the approximate event time at the end of the events topic, or ``MIN_TIMESTAMP`` if it is empty.

    It uses the median of each partition's last events, so that a single wrong timestamp has no effect.
    """
    topics = MonitorTopics.from_config(config)
    record_reader = RecordReader(config, "events")
    partitions = [p for p in get_input_partitions(cluster, topics) if topics.get_stream(p) == "events"]
    sample_size = _MAX_EVENT_TIME_SAMPLE_SIZE
    sample_factor = _FILTERED_EVENT_TIME_SAMPLE_FACTOR if config.topics.filter else 1
    batches = read_last_records(cluster, partitions, sample_size * sample_factor)
    time_samples = (_decode_batch(record_reader, batch).events.time[-sample_size:] for batch in batches)
    return max((int(np.median(times)) for times in time_samples if len(times)), default=MIN_TIMESTAMP)


def _find_start_offset(cluster: KafkaCluster, cursor: _PartitionCursor) -> int:
    """Look up the range's start by record timestamp, unless the events before it are already in the range."""
    partition = cursor.partition
    earliest_offset = cluster.get_offsets([partition], "earliest")[partition]
    lookup_offset = cluster.get_offsets([partition], cursor.start_time - _CLOCK_SKEW_MARGIN)[partition]
    lookup_offset = min(lookup_offset, cluster.get_offsets([partition], "stable")[partition])
    if lookup_offset > earliest_offset:
        for batch in read_to_end(cluster, partition, lookup_offset - _LOOKUP_VALIDATION_OFFSETS, "stable"):
            event_times = _decode_batch(cursor.record_reader, batch).events.time
            if len(event_times):
                return lookup_offset if event_times[0] < cursor.start_time else earliest_offset
    return earliest_offset


def _decode_batch(record_reader: RecordReader, batch: KafkaBatch) -> DecodedBatch:
    return record_reader.read_batch(batch.values, batch.get_headers, batch.record_times)
