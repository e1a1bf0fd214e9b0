"""Every instance's task: it turns input records into summary records, checkpoints and dead letters."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from streamdrift.config import Config
from streamdrift.engine.pre_aggregator import BatchResult, PreAggregator
from streamdrift.events.batch import DecodedBatch
from streamdrift.events.positions import add_kafka_positions
from streamdrift.events.roles import StreamKind
from streamdrift.eventtime.watermarks import ArrivalTimes
from streamdrift.formats import RegistryUnavailableError
from streamdrift.formats.reader import RecordReader
from streamdrift.kafka.clients.client import KafkaBatch, KafkaRecord, Partition
from streamdrift.kafka.dead_letters import create_dead_letter
from streamdrift.kafka.resume import ResumePoint
from streamdrift.kafka.state.metadata_store import LastRecord, MetadataStore, PartitionCheckpoint
from streamdrift.kafka.state.summary_records import SummaryRecord, serialize_record
from streamdrift.kafka.topics import MonitorTopics
from streamdrift.serialization import codec
from streamdrift.serving.observer import IngestCounts
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP, SECOND

log = logging.getLogger(__name__)

# Records per call of the engine: enough to amortize its fixed cost. More would only use memory.
_EVENT_BATCH_SIZE = 3000
_LABEL_BATCH_SIZE = 12_000
_MAX_BATCH_BYTES = 3 << 20  # of one partition; decoding takes several times as much
# The aggregator buffers about one batch per partition while it waits for the slowest, so the event batches
# of all partitions together are limited to this many records.
_MAX_TOTAL_EVENT_BATCH_SIZE = 48_000
_MAX_BUFFERED_BYTES = 8 << 20  # fetched but not yet processed, over all partitions
# These limits let a transaction finish well within its timeout.
_MAX_INPUT_BYTES_PER_COMMIT = 16 << 20
_MAX_DEAD_LETTERS_PER_COMMIT = 5000
# Another instance's watermark is one or two commits old, so it is allowed the full skew. An assigned
# partition's watermark is current, so it is allowed the skew divided by this.
_ASSIGNED_SKEW_DIVISOR = 4
_MAX_READ_AHEAD_LABELS = 500_000  # divided among the assigned partitions
_REGISTRY_RETRY_INTERVAL = 2 * SECOND
_FIRST_EVENT_SAMPLE_SIZE = 9  # their median time is used, so that one wrong timestamp has no effect
_UNKNOWN_OFFSET = MAX_TIMESTAMP  # larger than any real offset


@dataclass
class _InputPartitionState:
    source_name: str
    stream: StreamKind
    checkpoint: PartitionCheckpoint
    published_checkpoint: PartitionCheckpoint | None  # the last one written to the metadata topic
    summary_start_offset: int  # where the next summary record begins
    buffered_batches: list[KafkaBatch] = field(default_factory=list)
    buffered_bytes: int = 0
    serialized_aggregates: list[bytes] = field(default_factory=list)
    first_event_time: int | None = None  # of the next summary record
    last_refresh_offset: int = _UNKNOWN_OFFSET  # checkpoint.offset when the end offset was last fetched
    last_refresh_end_offset: int = _UNKNOWN_OFFSET
    idle_declared_at: int = MIN_TIMESTAMP  # wall-clock time of the last idle aggregate
    read_ahead_end_offset: int = 0  # reading continues up to here after the watermark limit is exceeded


class PreAggregatorTask:
    """Drives a ``PreAggregator`` for the assigned input partitions.

    Each ``now`` is wall-clock time in microseconds.
    """

    def __init__(
        self,
        config: Config,
        metadata_store: MetadataStore,
        record_readers: Mapping[StreamKind, RecordReader],
        event_partition_count: int,
    ) -> None:
        """``event_partition_count`` counts all partitions of the events topic, assigned or not."""
        self._config = config
        self._topics = MonitorTopics.from_config(config)
        self._metadata_store = metadata_store
        self._record_readers = record_readers
        self._pre_aggregator = PreAggregator(config)
        self._loaded_spec_count = 0
        self._states: dict[Partition, _InputPartitionState] = {}
        self._dead_letters: list[KafkaRecord] = []
        self._ingest_counts: list[IngestCounts] = []
        self._uncommitted_input_bytes = 0
        self._registry_retry_time = MIN_TIMESTAMP
        self._batch_sizes = {
            "events": min(_EVENT_BATCH_SIZE, _MAX_TOTAL_EVENT_BATCH_SIZE // max(event_partition_count, 1)),
            "labels": _LABEL_BATCH_SIZE,
        }
        self._load_new_specs()

    @property
    def offsets(self) -> dict[Partition, int]:
        """A new dict with the offset of each assigned partition's next unprocessed record."""
        return {partition: state.checkpoint.offset for partition, state in self._states.items()}

    @property
    def has_uncommitted_changes(self) -> bool:
        return any(
            state.buffered_batches
            or state.serialized_aggregates
            or state.checkpoint != state.published_checkpoint
            for state in self._states.values()
        )

    @property
    def is_transaction_full(self) -> bool:
        return (
            self._uncommitted_input_bytes >= _MAX_INPUT_BYTES_PER_COMMIT
            or len(self._dead_letters) >= _MAX_DEAD_LETTERS_PER_COMMIT
        )

    @property
    def is_registry_unavailable(self) -> bool:
        """Whether the last attempt to decode a batch could not reach the Schema Registry."""
        return self._registry_retry_time != MIN_TIMESTAMP

    def restore_partition(self, resume_point: ResumePoint) -> None:
        """Add an assigned partition, which continues from ``resume_point``."""
        checkpoint = resume_point.checkpoint
        partition = checkpoint.partition
        source_name = self._topics.get_source_name(partition)
        if missed_count := resume_point.missed_count:
            self._ingest_counts.append(IngestCounts(source_name, 0, skipped_counts={"missed": missed_count}))
        self._pre_aggregator.restore_watermark_state(source_name, checkpoint.watermark_state)
        self._states[partition] = _InputPartitionState(
            source_name=source_name,
            stream=self._topics.get_stream(partition),
            checkpoint=checkpoint,
            published_checkpoint=self._metadata_store.partition_checkpoints.get(partition),
            summary_start_offset=checkpoint.offset,
        )

    def add_batch(self, batch: KafkaBatch, now: int) -> None:
        """Buffer ``batch``. Process its partition's buffer if it is full, or the largest if memory is."""
        state = self._states[batch.partition]
        needs_headers = self._record_readers[state.stream].needs_headers
        state.buffered_batches.append(batch if needs_headers else batch.drop_keys_and_headers())
        state.buffered_bytes += batch.count_value_bytes()
        buffered_record_count = sum(len(buffered.values) for buffered in state.buffered_batches)
        if (
            buffered_record_count >= self._batch_sizes[state.stream]
            or state.buffered_bytes >= _MAX_BATCH_BYTES
        ):
            self._process_buffer(state, now)
        elif sum(each.buffered_bytes for each in self._states.values()) >= _MAX_BUFFERED_BYTES:
            self._process_buffer(max(self._states.values(), key=lambda each: each.buffered_bytes), now)

    def process_buffered_batches(self, now: int) -> None:
        """Process the partitions' buffers, lowest watermark first, until the transaction is full."""
        for state in sorted(self._states.values(), key=lambda each: each.checkpoint.watermark):
            if state.buffered_batches and not self.is_transaction_full:
                self._process_buffer(state, now)

    def skip_transaction_markers(self, get_reader_position: Callable[[Partition], int]) -> None:
        """Advance over offsets without a record, or a transactional topic's end would never be reached."""
        for partition, state in self._states.items():
            if state.buffered_batches:
                continue
            reader_position = get_reader_position(partition)
            if reader_position > state.checkpoint.offset:
                state.checkpoint = replace(state.checkpoint, offset=reader_position)

    def select_paused_partitions(self, input_partitions: Collection[Partition]) -> list[Partition]:
        """Return the assigned partitions that are too far ahead of the others among ``input_partitions``.

        This is watermark alignment. The aggregator buffers everything that is ahead of the slowest
        partition, so in a backlog the others wait for that one. It is never paused itself, and events never
        wait for labels. A client discards what it has fetched from a paused partition, and one fetch returns
        very many labels, so label partitions may read ahead.
        """
        if self.is_registry_unavailable or self.is_waiting_for_spec():
            return list(self._states)
        watermark_limits = self._get_watermark_limits(input_partitions)
        paused_partitions = []
        for partition, state in self._states.items():
            checkpoint = state.checkpoint
            read_ahead_count = _MAX_READ_AHEAD_LABELS // len(self._states) if state.stream == "labels" else 0
            if checkpoint.is_idle or checkpoint.watermark <= watermark_limits[state.stream]:
                state.read_ahead_end_offset = checkpoint.offset + read_ahead_count
            elif checkpoint.offset >= state.read_ahead_end_offset:
                paused_partitions.append(partition)
        return paused_partitions

    def mark_idle_partitions(self, end_offsets: Mapping[Partition, int], connected_at: int, now: int) -> None:
        """Mark each partition idle that is at its end and had no valid record for ``kafka.idle_after``.

        This is the only decision that depends on the wall clock. Time before ``connected_at`` does not
        count, because the broker may have been unreachable.
        """
        for partition, state in self._states.items():
            checkpoint = state.checkpoint
            # Under a steady flow of invalid records the end keeps moving, so the previous end suffices.
            has_advanced = checkpoint.offset > state.last_refresh_offset
            required_offset = state.last_refresh_end_offset if has_advanced else end_offsets[partition]
            state.last_refresh_offset = checkpoint.offset
            state.last_refresh_end_offset = end_offsets[partition]
            is_at_end = checkpoint.offset >= required_offset and not state.buffered_batches
            timer_start_time = max(checkpoint.last_active_at, connected_at, state.idle_declared_at)
            if is_at_end and now - timer_start_time >= self._config.kafka.idle_after:
                self._mark_idle(state, now)

    def prepare_commit(self) -> tuple[list[KafkaRecord], list[IngestCounts]]:
        """Return the records to commit, and the counts to report once they are committed.

        If the commit fails, this task must be discarded.
        """
        records = self._dead_letters
        ingest_counts = self._ingest_counts
        self._dead_letters = []
        self._ingest_counts = []
        self._uncommitted_input_bytes = 0
        for partition, state in self._states.items():
            checkpoint = state.checkpoint
            if not state.serialized_aggregates and checkpoint == state.published_checkpoint:
                continue
            summary_record = SummaryRecord(
                partition=partition,
                start_offset=state.summary_start_offset,
                end_offset=checkpoint.offset,
                is_idle=checkpoint.is_idle,
                serialized_aggregates=state.serialized_aggregates,
                first_event_time=state.first_event_time,
            )
            records += serialize_record(self._topics.summaries, summary_record)
            records += self._metadata_store.to_records(checkpoint)
            state.serialized_aggregates = []
            state.first_event_time = None
            state.summary_start_offset = checkpoint.offset
            state.published_checkpoint = checkpoint
        return records, ingest_counts

    def _mark_idle(self, state: _InputPartitionState, now: int) -> None:
        idle_duration = now - state.checkpoint.last_active_at
        aggregate = self._pre_aggregator.create_idle_aggregate(state.source_name, idle_duration)
        state.serialized_aggregates.append(codec.serialize(aggregate))
        watermark_state = self._pre_aggregator.serialize_watermark_state(state.source_name)
        state.checkpoint = replace(state.checkpoint, is_idle=True, watermark_state=watermark_state)
        state.idle_declared_at = now

    def is_waiting_for_spec(self) -> bool:
        """Return whether ``reference.path`` is set and the leader has not yet published a spec."""
        return bool(self._config.reference.path) and not self._metadata_store.specs

    def _get_watermark_limits(self, input_partitions: Collection[Partition]) -> dict[StreamKind, int]:
        """Return the event time up to which each stream may be read."""
        max_skew = self._pre_aggregator.get_max_watermark_skew()
        limits: dict[StreamKind, int] = {"events": MAX_TIMESTAMP, "labels": MAX_TIMESTAMP}
        published_checkpoints = self._metadata_store.partition_checkpoints
        for partition in input_partitions:
            state = self._states.get(partition)
            checkpoint = state.checkpoint if state else published_checkpoints.get(partition)
            if checkpoint and checkpoint.is_idle:
                continue
            allowed_skew = max_skew // _ASSIGNED_SKEW_DIVISOR if state else max_skew
            watermark = checkpoint.watermark if checkpoint else MIN_TIMESTAMP
            stream = self._topics.get_stream(partition)
            limits[stream] = min(limits[stream], watermark + allowed_skew)
        limits["labels"] = min(limits.values())
        return limits

    def _load_new_specs(self) -> None:
        for spec in self._metadata_store.specs[self._loaded_spec_count :]:
            self._pre_aggregator.add_spec(spec)
        self._loaded_spec_count = len(self._metadata_store.specs)

    def _process_buffer(self, state: _InputPartitionState, now: int) -> None:
        """Decode and pre-aggregate a partition's buffer. It is kept if a schema or a spec is unavailable."""
        self._load_new_specs()
        if now < self._registry_retry_time or self.is_waiting_for_spec():
            return
        batch = KafkaBatch.concat(state.buffered_batches)
        record_reader = self._record_readers[state.stream]
        try:
            decoded = record_reader.read_batch(batch.values, batch.get_headers, batch.record_times)
        except RegistryUnavailableError as error:
            if not self.is_registry_unavailable:
                log.warning("waiting for the Schema Registry", extra={"reason": str(error)})
            self._registry_retry_time = now + _REGISTRY_RETRY_INTERVAL
            return
        self._registry_retry_time = MIN_TIMESTAMP
        self._uncommitted_input_bytes += state.buffered_bytes
        state.buffered_batches = []
        state.buffered_bytes = 0
        last_record = LastRecord.from_batch(batch, state.checkpoint.last_record)
        state.checkpoint = replace(state.checkpoint, offset=batch.next_offset, last_record=last_record)
        if decoded.filtered_count == len(batch.values):
            return

        # For each rejected record, the number of decoded events before it.
        rejected_positions = np.searchsorted(decoded.row_indices, [each.row for each in decoded.rejected])
        arrival_times = ArrivalTimes(batch.record_times[decoded.row_indices], now)
        events = decoded.events
        if state.stream == "events":
            events = add_kafka_positions(events, batch.partition.number, batch.offsets[decoded.row_indices])
        result = self._pre_aggregator.process_batch(
            state.source_name, events, rejected_positions, arrival_times=arrival_times
        )
        state.serialized_aggregates.append(codec.serialize(result.partial_aggregate, fast_compression=True))
        if state.first_event_time is None and len(decoded.events):
            state.first_event_time = int(np.median(decoded.events.time[:_FIRST_EVENT_SAMPLE_SIZE]))

        self._dead_letters += _create_dead_letters(self._topics.dead_letters, batch, decoded, result)
        counts = IngestCounts(
            source=state.source_name,
            record_count=len(batch.values) - decoded.filtered_count,
            rejected_count=len(decoded.rejected),
            invalid_timestamp_count=len(result.invalid_timestamp_rows),
            skipped_counts=decoded.skipped_counts,
        )
        self._ingest_counts.append(counts)
        state.checkpoint = replace(
            state.checkpoint,
            watermark_state=self._pre_aggregator.serialize_watermark_state(state.source_name),
            watermark=self._pre_aggregator.get_watermark(state.source_name),
        )
        if len(decoded.events) > len(result.delayed_rows) + counts.invalid_timestamp_count:
            state.checkpoint = replace(state.checkpoint, last_active_at=now, is_idle=False)


def _create_dead_letters(
    topic: str, batch: KafkaBatch, decoded: DecodedBatch, result: BatchResult
) -> list[KafkaRecord]:
    """Return a dead letter for each record that is undecodable or has an invalid timestamp, by offset."""
    causes_by_row = {record.row: record.cause for record in decoded.rejected}
    invalid_timestamp_rows = decoded.row_indices[result.invalid_timestamp_rows].tolist()
    causes_by_row.update(zip(invalid_timestamp_rows, result.invalid_timestamp_reasons, strict=True))
    return [
        create_dead_letter(topic, batch.partition, int(batch.offsets[row]), cause, batch.values[row])
        for row, cause in sorted(causes_by_row.items())
    ]
