"""The leader's task: it reads summary records, and produces messages, metrics, specs and checkpoints.

The summaries topic is the aggregator's write-ahead log. A checkpoint is written in the same transaction as
any output, and otherwise only periodically: after a crash, the summary records since the last checkpoint
are read again.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import orjson
import pyarrow as pa

from streamdrift.config import Config
from streamdrift.engine.aggregator import Aggregator
from streamdrift.engine.partial_aggregate import PartialAggregate
from streamdrift.engine.reference import Reference
from streamdrift.engine.status import AggregatorStatus
from streamdrift.errors import StateError
from streamdrift.incidents.blocked_input import BlockedInput
from streamdrift.incidents.commands import Command, CommandError
from streamdrift.incidents.messages import Message
from streamdrift.incidents.metrics import METRICS_SCHEMA
from streamdrift.kafka.clients.bounded_reads import read_to_end
from streamdrift.kafka.clients.client import KafkaBatch, KafkaCluster, KafkaRecord, Partition, is_other_topic
from streamdrift.kafka.state.checkpoint import AggregatorCheckpoint, CheckpointStore
from streamdrift.kafka.state.metadata_store import (
    CommandResult,
    MetadataEntry,
    MetadataStore,
    StartOffsets,
    StatusRecord,
)
from streamdrift.kafka.state.summary_records import RebaseRequest, SummaryRecord, deserialize_record
from streamdrift.kafka.topics import MonitorTopics, get_input_partitions
from streamdrift.serialization import codec
from streamdrift.serialization.framing import FORMAT_VERSION
from streamdrift.serving.history import OutputHistory
from streamdrift.times import HOUR, MIN_TIMESTAMP, SECOND

log = logging.getLogger(__name__)

BACKFILL_HEADER = ("backfill", b"true")

_CONTENT_TYPE_HEADER = ("content-type", b"application/cloudevents+json")
# The watermark advances at most once per interval, unless this many bytes of summary records arrive sooner.
_MIN_ADVANCE_INTERVAL = SECOND // 4
_MAX_UNPROCESSED_BYTES = 1 << 20
# Without urgent output, a checkpoint is due after this many commit intervals or buffered metric rows.
_COMMIT_INTERVALS_PER_CHECKPOINT = 15
_MAX_BUFFERED_METRIC_ROWS = 10_000
_MAX_GAP_WARNINGS = 10
# A message about live traffic lags the wall clock by a few panes and the allowed lateness. One that lags
# by this margin more is backfill.
_DETECTION_DELAY_PANES = 4
_BACKFILL_MARGIN = HOUR


@dataclass
class AggregatorCommit:
    """The leader's records for one transaction, and what to report to the observer once it commits."""

    records: list[KafkaRecord]
    status: AggregatorStatus
    messages: list[Message] = field(default_factory=list)
    metrics: pa.Table = field(default_factory=METRICS_SCHEMA.empty_table)
    backfill_ids: set[str] = field(default_factory=set)  # ids of the messages with BACKFILL_HEADER


class AggregatorTask:
    """Drives an ``Aggregator`` from the summaries topic. Each ``now`` is wall-clock time in microseconds."""

    def __init__(
        self,
        config: Config,
        cluster: KafkaCluster,
        metadata_store: MetadataStore,
        summaries_topic_id: str | None,
        record_heartbeat: Callable[[], None],
    ) -> None:
        """Restore the aggregator from its checkpoint, calling ``record_heartbeat`` while that is read.

        ``metadata_store`` must have been read to its end after the previous leader's transactions ended.
        """
        self._config = config
        self._cluster = cluster
        self._metadata_store = metadata_store
        self._topics = MonitorTopics.from_config(config)
        self._summaries_partition = Partition(self._topics.summaries, 0)
        self._checkpoint_store = CheckpointStore(self._topics.state)

        status_record = metadata_store.status_record
        expected_number = status_record.checkpoint_number if status_record else None
        checkpoint = self._checkpoint_store.restore_checkpoint(
            cluster, expected_number, record_heartbeat, config
        )
        self._aggregator = Aggregator(config, checkpoint.aggregator_state if checkpoint else None)
        self._state = checkpoint or self._create_initial_checkpoint()
        if is_other_topic(self._state.summaries_topic_id, summaries_topic_id):
            log.warning(
                "the topic was recreated; reading it from its start", extra={"topic": self._topics.summaries}
            )
            self._state.summaries_offset = 0
        self._state.summaries_topic_id = summaries_topic_id
        self._state.output_history = self.output_history.apply_sensitive_paths(config.fields.sensitive)
        # The offset on the summaries topic at which the last checkpoint resumes.
        self.checkpoint_offset = self._state.summaries_offset

        self._pending_metadata: list[MetadataEntry] = []
        self._unapplied_commands: list[tuple[Command, int]] = []  # each with its summaries offset
        self._pending_messages: list[Message] = []
        self._pending_metrics: list[pa.Table] = []
        self._awaited_end_offsets: dict[Partition, int] = {}
        self._needs_advance = True
        self._needs_status_record = False
        self._needs_checkpoint = False
        self._last_advance_time = MIN_TIMESTAMP
        self._last_checkpoint_time = MIN_TIMESTAMP
        self._unprocessed_bytes = 0
        self._max_pending_lateness = 0  # since the pending messages were last flushed

    @property
    def summaries_offset(self) -> int:
        """The offset of the next record to read from the summaries topic."""
        return self._state.summaries_offset

    @property
    def output_history(self) -> OutputHistory:
        """The output up to the last ``prepare_commit``."""
        return self._state.output_history

    @property
    def has_urgent_output(self) -> bool:
        """Whether messages, or metadata that pre-aggregators wait for, are ready to commit."""
        return bool(self._pending_messages or self._pending_metadata)

    def has_output(self, now: int) -> bool:
        """Return whether a status record or a checkpoint is due."""
        return self._needs_status_record or self._is_checkpoint_due(now)

    def get_status(self) -> AggregatorStatus:
        """Return the aggregator's status, with the count and the warnings of gaps in the input."""
        status = self._aggregator.get_status()
        counters = status.counters | {"missed": self._state.missed_offset_count}
        return replace(status, counters=counters, warnings=(*status.warnings, *self._state.gap_warnings))

    def apply_config(self, start_offsets: Sequence[StartOffsets], file_reference: Reference | None) -> None:
        """Register new input topics at ``start_offsets``, and schedule ``file_reference`` if it changed."""
        for start in start_offsets:
            if start.topic not in self._metadata_store.start_offsets:
                self._pending_metadata.append(start)
                self._state.input_offsets |= {
                    str(Partition(start.topic, number)): offset for number, offset in start.offsets.items()
                }
        # Compared with the file's last id and not with the active reference, so a restart undoes no rebase.
        if not file_reference or file_reference.id == self._state.file_reference_id:
            return
        if self._has_file_reference_changed(file_reference):
            # Pre-aggregators wait for its spec, so no summary record after these uses the old one.
            for batch in read_to_end(self._cluster, self._summaries_partition, self._state.summaries_offset):
                self.add_batch(batch)
            self._aggregator.schedule_reference(file_reference)
        self._state.file_reference_id = file_reference.id
        self._state.file_reference_format = FORMAT_VERSION
        self._needs_checkpoint = True

    def add_batch(self, batch: KafkaBatch) -> None:
        """Apply the next records of the summaries topic."""
        topic = self._topics.summaries
        for key, chunk, offset in zip(batch.get_keys(), batch.values, batch.offsets.tolist(), strict=True):
            try:
                assembled = self._state.chunk_assembler.add_chunk(key, chunk, topic)
            except StateError:
                # If this was a damaged summary record, the partition's next one reveals the gap.
                log.warning("ignored a record that streamdrift did not write", extra={"topic": topic})
                continue
            if not assembled:
                continue
            record = deserialize_record(topic, *assembled)
            if isinstance(record, RebaseRequest):
                self._aggregator.schedule_reference(
                    record.reference,
                    backlog_end_time=record.backlog_end_time,
                    kept_features=record.kept_features,
                )
            elif isinstance(record, Command):
                self._unapplied_commands.append((record, offset))
            else:
                self._add_summary_record(record)
        self._state.summaries_offset = batch.next_offset
        self._unprocessed_bytes += batch.count_value_bytes()
        self._needs_advance = True
        self._needs_checkpoint = True

    def report_blocked_inputs(self, blocked_inputs: Sequence[BlockedInput], now: int) -> None:
        """Open and resolve the incidents of blocked inputs, and buffer their messages."""
        self._pending_messages += self._aggregator.report_blocked_inputs(blocked_inputs, now)

    def advance_watermark(self, now: int) -> None:
        """Run detection on the summary records added so far, and buffer its output. Rate-limited."""
        self._apply_commands(now)
        is_throttled = (
            now - self._last_advance_time < _MIN_ADVANCE_INTERVAL
            and self._unprocessed_bytes < _MAX_UNPROCESSED_BYTES
        )
        if not self._needs_advance or is_throttled:
            return
        self._last_advance_time = now
        self._unprocessed_bytes = 0
        # Not cached: producers may already be writing to a partition that was just added.
        input_partitions = get_input_partitions(self._cluster, self._topics)
        self._aggregator.register_sources(map(self._topics.get_source_name, input_partitions))
        if self._must_wait_for_idle_partitions(input_partitions):
            return
        self._max_pending_lateness = max(self._max_pending_lateness, self._aggregator.get_lateness())
        output = self._aggregator.advance_watermark()
        self._pending_messages += output.messages
        self._pending_metadata += output.new_specs
        if output.metrics.num_rows:
            self._pending_metrics.append(output.metrics)
            self._needs_checkpoint = True
        self._needs_advance = False
        self._needs_status_record = True

    def prepare_commit(self, now: int, *, is_final: bool = False) -> AggregatorCommit | None:
        """Return what to commit, if anything. If the commit fails, this task must be discarded.

        With ``is_final``, any change since the last checkpoint causes a new one.
        """
        self._apply_commands(now)  # a checkpoint must include every command before its offset
        writes_checkpoint = self._is_checkpoint_due(now) or (is_final and self._needs_checkpoint)
        if not (writes_checkpoint or self._needs_status_record):
            return None
        commit = AggregatorCommit([], self.get_status())
        if writes_checkpoint:
            self._flush_pending_output(commit, now)
            self._state.output_history = self.output_history.add_output(commit.messages, commit.metrics)
            self._state.aggregator_state = self._aggregator.state
            self._state.number += 1
            commit.records += self._checkpoint_store.to_records(self._state)
            self.checkpoint_offset = self._state.summaries_offset
            self._last_checkpoint_time = now
            self._needs_checkpoint = False
        status_record = StatusRecord(commit.status, self._state.number, now, self._state.file_reference_id)
        commit.records += self._metadata_store.to_records(status_record)
        self._needs_status_record = False
        return commit

    def _create_initial_checkpoint(self) -> AggregatorCheckpoint:
        # Pre-aggregators wait for the first leader, so existing summary records predate a reset.
        partition = self._summaries_partition
        end_offset = self._cluster.get_offsets([partition], "latest")[partition]
        return AggregatorCheckpoint(self._aggregator.state, summaries_offset=end_offset)

    def _has_file_reference_changed(self, reference: Reference) -> bool:
        """Return whether ``reference``, whose id is not the stored one, was fitted to other events.

        After a format upgrade the same events have another id. They are then recognized by their count and
        start time. If a rebase has replaced their reference, there is nothing to compare, and it stays.
        """
        state = self._state
        pipeline = self._aggregator.state.feature_pipeline
        if state.file_reference_id is None or state.file_reference_format == FORMAT_VERSION:
            return True
        if pipeline is None or pipeline.spec.id != state.file_reference_id:
            return False
        active_model = pipeline.feature_monitor.null_model
        file_model = reference.feature_null_model
        return (
            not active_model
            or active_model.event_count != file_model.event_count
            or active_model.start_time != file_model.start_time
        )

    def _apply_commands(self, now: int) -> None:
        """Apply or refuse each command that has been read. Its result commits with its messages."""
        command_state = self._aggregator.commands.state
        commands, self._unapplied_commands = self._unapplied_commands, []
        for command, offset in commands:
            if any(applied.id == command.id for applied in command_state.history):
                continue  # the sender's producer has retried
            try:
                applied, messages = self._aggregator.submit_command(command, default_time=now)
            except CommandError as error:
                self._pending_metadata.append(CommandResult(command, offset, str(error)))
            else:
                self._pending_messages += messages
                self._pending_metadata.append(CommandResult(applied, command_state.command_count - 1))

    def _add_summary_record(self, record: SummaryRecord) -> None:
        state = self._state
        partition_name = str(record.partition)
        expected_offset = state.input_offsets.get(partition_name, record.start_offset)
        if record.start_offset != expected_offset:
            warning = _describe_gap(partition_name, expected_offset, record.start_offset)
            state.missed_offset_count += max(record.start_offset - expected_offset, 0)
            state.gap_warnings = [*state.gap_warnings, warning][-_MAX_GAP_WARNINGS:]
            log.warning("a gap in the input", extra={"gap": warning})
            state.partitions_in_gap = state.partitions_in_gap | {partition_name}
        if partition_name in state.partitions_in_gap and record.first_event_time is not None:
            source = self._topics.get_source_name(record.partition)
            self._aggregator.report_missed_records(source, record.first_event_time)
            state.partitions_in_gap = state.partitions_in_gap - {partition_name}
        state.input_offsets[partition_name] = record.end_offset
        if record.is_idle:
            state.idle_partitions = state.idle_partitions | {partition_name}
        else:
            state.idle_partitions = state.idle_partitions - {partition_name}
        description = f"a partial aggregate in the topic {self._topics.summaries}"
        for serialized in record.serialized_aggregates:
            aggregate = codec.deserialize(serialized, PartialAggregate, description)
            self._aggregator.add_partial_aggregate(aggregate)
            self._aggregator.compact_panes()

    def _must_wait_for_idle_partitions(self, input_partitions: Sequence[Partition]) -> bool:
        """Return whether an idle partition holds records that no summary record has covered yet.

        After a pause or a shutdown, all partitions are idle and then fill at once. Advancing on the first
        summary record would close panes before the other partitions' records arrive, and make them late.
        """
        summarized_offsets = self._state.input_offsets
        idle_partitions = [p for p in input_partitions if str(p) in self._state.idle_partitions]
        end_offsets = self._cluster.get_offsets(idle_partitions, "latest") if idle_partitions else {}
        # An awaited offset is never raised, or a steady flow of invalid records would block the aggregator.
        # It is lowered if the log is truncated.
        self._awaited_end_offsets = {
            partition: min(
                self._awaited_end_offsets.get(partition, end_offsets[partition]), end_offsets[partition]
            )
            for partition in idle_partitions
            if partition in self._awaited_end_offsets
            or end_offsets[partition] > summarized_offsets[str(partition)]
        }
        if any(offset > summarized_offsets[str(p)] for p, offset in self._awaited_end_offsets.items()):
            return True
        self._awaited_end_offsets = {}
        return False

    def _is_checkpoint_due(self, now: int) -> bool:
        checkpoint_interval = _COMMIT_INTERVALS_PER_CHECKPOINT * self._config.kafka.commit_interval
        metric_row_count = sum(table.num_rows for table in self._pending_metrics)
        return (
            self.has_urgent_output
            or metric_row_count >= _MAX_BUFFERED_METRIC_ROWS
            or (self._needs_checkpoint and now - self._last_checkpoint_time >= checkpoint_interval)
        )

    def _flush_pending_output(self, commit: AggregatorCommit, now: int) -> None:
        """Move the buffered messages, metrics and metadata into ``commit``."""
        max_live_age = self._get_max_live_message_age()
        commit.messages = self._pending_messages
        commit.backfill_ids = {message.id for message in commit.messages if now - message.time > max_live_age}
        for message in commit.messages:
            is_backfill = message.id in commit.backfill_ids
            commit.records.append(self._create_message_record(message, is_backfill=is_backfill))

        commit.metrics = pa.concat_tables([commit.metrics, *self._pending_metrics])
        if self._topics.metrics:
            for row in commit.metrics.to_pylist():
                value = orjson.dumps(row, option=orjson.OPT_UTC_Z)
                commit.records.append(KafkaRecord(self._topics.metrics, row["metric"].encode(), value))

        for entry in self._pending_metadata:
            commit.records += self._metadata_store.to_records(entry)
        self._pending_messages = []
        self._pending_metrics = []
        self._pending_metadata = []
        self._max_pending_lateness = 0

    def _get_max_live_message_age(self) -> int:
        spec = self._aggregator.specs[0] if self._aggregator.specs else None
        detection_delay = _DETECTION_DELAY_PANES * spec.pane_duration if spec else 0
        return (
            _BACKFILL_MARGIN
            + detection_delay
            + max(self._max_pending_lateness, self._aggregator.get_lateness())
        )

    def _create_message_record(self, message: Message, *, is_backfill: bool) -> KafkaRecord:
        topic = self._topics.retrain if message.topic_role == "retrain" else self._topics.alerts
        headers = (_CONTENT_TYPE_HEADER, BACKFILL_HEADER) if is_backfill else (_CONTENT_TYPE_HEADER,)
        return KafkaRecord(topic, message.subject.encode(), message.to_json(), headers)


def _describe_gap(partition_name: str, expected_offset: int, actual_offset: int) -> str:
    if actual_offset > expected_offset:
        return (
            f"Offsets {expected_offset:,} to {actual_offset - 1:,} of {partition_name} "
            "were deleted before they were processed."
        )
    return (
        f"{partition_name} went back from offset {expected_offset:,} to {actual_offset:,}: "
        "it was recreated or truncated."
    )
