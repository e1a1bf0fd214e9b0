"""The poll, process and commit loop for one consumer group assignment.

A session owns all uncommitted state, and is discarded when its assignment ends or a Kafka call fails.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from streamdrift.config import Config
from streamdrift.engine.reference import Reference
from streamdrift.errors import StateError
from streamdrift.events.roles import StreamKind
from streamdrift.formats.reader import RecordReader
from streamdrift.incidents.blocked_input import BlockedInput
from streamdrift.kafka.aggregator_task import AggregatorTask
from streamdrift.kafka.backlog_tracker import BacklogTracker
from streamdrift.kafka.blockage_tracker import BlockageTracker, PartitionProgress
from streamdrift.kafka.clients.client import (
    Assignment,
    GroupMember,
    KafkaCluster,
    Partition,
    PartitionReader,
    RetriableKafkaError,
    TopicIds,
)
from streamdrift.kafka.clock import Clock
from streamdrift.kafka.pre_aggregator_task import PreAggregatorTask
from streamdrift.kafka.resume import find_resume_points
from streamdrift.kafka.state.metadata_store import MetadataStore, StartOffsets
from streamdrift.kafka.topics import MonitorTopics, find_changed_topics, get_input_partitions
from streamdrift.serving.observer import WorkerObserver
from streamdrift.times import MIN_TIMESTAMP, MINUTE, SECOND

POLL_TIMEOUT_SECONDS = 0.5

_FILE_REFERENCE_TIMEOUT = 30 * SECOND
_END_OFFSET_REFRESH_INTERVAL = 2 * SECOND
# Records that stay unread for this long, plus two commit intervals, are a backlog.
_MAX_READ_DELAY = 10 * SECOND
# Not zero: a transaction that begins immediately after another is rejected, and has to wait for a retry.
_URGENT_COMMIT_INTERVAL = SECOND // 8


class CommitTimeoutError(RetriableKafkaError):
    """A commit failed after running for at least ``kafka.transaction_timeout``."""


@dataclass(frozen=True)
class WorkerContext:
    """The dependencies of one instance of a monitor that outlive connections and assignments."""

    config: Config
    topics: MonitorTopics
    file_reference: Reference | None  # loaded from reference.path
    start_offsets: Sequence[StartOffsets]  # kafka.start, resolved when the process started
    record_readers: Mapping[StreamKind, RecordReader]
    metadata_store: MetadataStore
    blockage_tracker: BlockageTracker
    clock: Clock
    observer: WorkerObserver


@dataclass(frozen=True)
class GroupConnection:
    """The clients of one consumer group membership."""

    cluster: KafkaCluster
    member: GroupMember
    connected_at: int  # wall-clock time
    topic_ids: TopicIds  # of the monitor's topics that existed at that time

    def check_topics(self, topics: MonitorTopics) -> None:
        """Raise ``RetriableKafkaError`` if one of ``topics`` was deleted or created since connecting."""
        current_ids = self.cluster.get_topic_ids(topics.all_topics)
        if changed_topics := find_changed_topics(self.topic_ids, current_ids):
            changes = (
                f"{name} was {'recreated' if name in current_ids else 'deleted'}" for name in changed_topics
            )
            raise RetriableKafkaError(f"the topic {', and '.join(changes)}")


class AssignmentSession:
    """Runs the pre-aggregator task, and on the leader also the aggregator task, for one assignment."""

    def __init__(self, context: WorkerContext, connection: GroupConnection, assignment: Assignment) -> None:
        """Wait for the transactions of the partitions' previous owners, then restore what they committed."""
        topics = context.topics
        self.assignment = assignment
        self.aggregator_task: AggregatorTask | None = None
        self._context = context
        self._clock = context.clock
        self._connection = connection
        self._cluster = connection.cluster
        self._summaries_partition = Partition(topics.summaries, 0)
        self._assigned_inputs = sorted(p for p in assignment.partitions if p.topic in topics.input_topics)
        # While an input topic is missing, nothing is read, and the leader only reports that.
        self._deleted_inputs = [topic for topic in topics.input_topics if topic not in connection.topic_ids]
        self._all_inputs = [] if self._deleted_inputs else get_input_partitions(self._cluster, topics)
        self._blocked_inputs: list[BlockedInput] = []
        self._backlog_tracker = BacklogTracker(_MAX_READ_DELAY + 2 * context.config.kafka.commit_interval)
        self._reader: PartitionReader | None = None
        self._start_time = self._clock.now()
        self._last_commit_time = MIN_TIMESTAMP
        self._last_refresh_time = MIN_TIMESTAMP
        # The end offset of the summaries topic at the last refresh, and at the one before it.
        self._summaries_end_offset = 0
        self._previous_summaries_end_offset = 0

        connection.check_topics(topics)
        if assignment.partitions:
            connection.member.wait_for_stable_offsets(assignment)
        context.metadata_store.read_updates(self._cluster)
        event_partition_count = sum(partition.topic == topics.events for partition in self._all_inputs)
        self._pre_aggregator_task = PreAggregatorTask(
            context.config, context.metadata_store, context.record_readers, event_partition_count
        )
        if self._summaries_partition in assignment.partitions:
            self.aggregator_task = self._restore_aggregator_task()
            self.aggregator_task.apply_config(context.start_offsets, context.file_reference)
            if not self._deleted_inputs:
                self.aggregator_task.advance_watermark(self._clock.now())
            self.commit()
            context.observer.handle_leadership_change(self.aggregator_task.get_status())

    def get_problem(self) -> str | None:
        """Return why the input is not being processed, or ``None`` if it is."""
        descriptions = [
            each.description for each in self._blocked_inputs if each.is_overdue or self._deleted_inputs
        ]
        if descriptions:
            return "; ".join(descriptions)
        if not self._reader or self._pre_aggregator_task.is_waiting_for_spec():
            return "waiting for the leader to publish the start offsets and the reference"
        if self._pre_aggregator_task.is_registry_unavailable:
            return "the Schema Registry is unavailable"
        return None

    def run_iteration(self) -> None:
        """Poll once, pass the records to the tasks, and commit if a commit is due."""
        clock = self._clock
        metadata_store = self._context.metadata_store
        if not (self._reader or self._deleted_inputs):
            self._reader = self._try_create_reader()
        if not self._reader:
            self._wait_for_input()
            return
        self._reader.set_paused_partitions(self._select_paused_partitions(self._reader))
        seconds_until_commit = max(self._get_next_commit_time() - clock.now(), 0) / SECOND
        for batch in self._reader.poll(min(seconds_until_commit, POLL_TIMEOUT_SECONDS)):
            if batch.partition == metadata_store.partition:
                metadata_store.add_batch(batch)
            elif self.aggregator_task and batch.partition == self._summaries_partition:
                self.aggregator_task.add_batch(batch)
            else:
                self._pre_aggregator_task.add_batch(batch, clock.now())
        if self.aggregator_task:
            self.aggregator_task.advance_watermark(clock.now())
        if clock.now() - self._last_refresh_time >= _END_OFFSET_REFRESH_INTERVAL:
            self._refresh_end_offsets(self._reader)
        if clock.now() >= self._get_next_commit_time():
            self.commit()

    def commit(self, *, is_final: bool = False) -> None:
        """Write the output and the offsets of both tasks in one transaction, then notify the observer.

        Everything is computed before the transaction begins, because an open one blocks every reader.
        ``is_final`` marks the last commit before a shutdown, which includes a checkpoint if one is needed.
        """
        clock = self._clock
        self._pre_aggregator_task.process_buffered_batches(clock.now())
        records, ingest_counts = self._pre_aggregator_task.prepare_commit()
        offsets = self._pre_aggregator_task.offsets
        output = None
        if self.aggregator_task:
            output = self.aggregator_task.prepare_commit(clock.now(), is_final=is_final)
            # Even unchanged offsets are sent: they let the group fence this member, and they make the next
            # owner wait for this transaction.
            offsets[self._summaries_partition] = self.aggregator_task.checkpoint_offset
        if output:
            records += output.records
        if records:
            # The reader may have continued in a recreated topic, and a write to a deleted one would time out.
            self._connection.check_topics(self._context.topics)

        commit_start_time = clock.now()
        try:
            if records:
                self._connection.member.commit(self.assignment, records, offsets)
        except RetriableKafkaError as error:
            if clock.now() - commit_start_time >= self._context.config.kafka.transaction_timeout:
                raise CommitTimeoutError(str(error)) from error
            raise
        self._last_commit_time = clock.now()

        observer = self._context.observer
        for counts in ingest_counts:
            observer.record_ingest_counts(counts)
        if self.aggregator_task:
            observer.record_history(self.aggregator_task.output_history)
        if output:
            observer.handle_commit(output.messages, output.metrics, output.status, output.backfill_ids)

    def close(self) -> None:
        """Report the end of the assignment to the observer and close the reader, without committing."""
        self._context.observer.record_lag({})
        if self.aggregator_task:
            self._context.observer.handle_leadership_change(None)
        if self._reader:
            self._reader.close()

    def _restore_aggregator_task(self) -> AggregatorTask:
        context = self._context
        try:
            return AggregatorTask(
                context.config,
                self._cluster,
                context.metadata_store,
                self._connection.topic_ids[context.topics.summaries],
                lambda: context.observer.record_heartbeat(False),
            )
        except StateError:
            # An instance with a stale assignment reads while its successor writes, which resembles damaged
            # state. The group accepts this empty transaction only if no other instance can have written.
            self._connection.member.commit(self.assignment, [], {self._summaries_partition: 0})
            raise

    def _wait_for_input(self) -> None:
        """Report the deleted input topics, if any, and sleep. Their recreation ends this session."""
        context = self._context
        self._connection.check_topics(context.topics)
        if self._deleted_inputs:
            last_ids = {
                topic: context.metadata_store.get_last_topic_id(topic) for topic in self._deleted_inputs
            }
            self._report_blocked_inputs(
                context.blockage_tracker.track_deleted_topics(last_ids, self._clock.now())
            )
            if self.aggregator_task and self.aggregator_task.has_urgent_output:
                self.commit()
        self._clock.sleep(POLL_TIMEOUT_SECONDS / 2)

    def _report_blocked_inputs(self, blocked_inputs: list[BlockedInput]) -> None:
        self._blocked_inputs = blocked_inputs
        if self.aggregator_task:
            self.aggregator_task.report_blocked_inputs(blocked_inputs, self._clock.now())

    def _track_transactions(self, reader: PartitionReader, end_offsets: Mapping[Partition, int]) -> None:
        """Report the open transactions before ``end_offsets``, which were fetched before this call."""
        context = self._context
        progress_by_partition = {}
        for partition, stable_offset in self._cluster.get_offsets(end_offsets, "stable").items():
            if partition == self._summaries_partition:
                position = reader.get_position(partition)
                # The broker aborts a crashed instance's transaction only some time after its timeout.
                grace_period = context.config.kafka.transaction_timeout + MINUTE
            else:
                checkpoint = context.metadata_store.partition_checkpoints.get(partition)
                position = checkpoint.offset if checkpoint else 0
                grace_period = 0
            progress_by_partition[partition] = PartitionProgress(
                position, stable_offset, end_offsets[partition], grace_period
            )
        topic_ids = self._connection.topic_ids
        self._report_blocked_inputs(
            context.blockage_tracker.track_transactions(progress_by_partition, topic_ids, self._clock.now())
        )

    def _can_start_reading(self) -> bool:
        """Return whether the leader has published the start offsets, and applied ``file_reference``.

        In a rolling update the leader may still have another file, so the second condition has a timeout.
        """
        metadata_store = self._context.metadata_store
        reference = self._context.file_reference
        status_record = metadata_store.status_record
        applied_reference_id = status_record.file_reference_id if status_record else None
        is_reference_applied = not reference or reference.id == applied_reference_id
        has_timed_out = self._clock.now() - self._start_time >= _FILE_REFERENCE_TIMEOUT
        has_start_offsets = all(p.topic in metadata_store.start_offsets for p in self._assigned_inputs)
        return has_start_offsets and (is_reference_applied or has_timed_out)

    def _try_create_reader(self) -> PartitionReader | None:
        """Restore the assigned partitions and return their reader, or ``None`` if it is too early."""
        metadata_store = self._context.metadata_store
        if not self._can_start_reading():
            metadata_store.read_updates(self._cluster)
            if not self._can_start_reading():
                return None
        summaries_partition = self._summaries_partition
        metadata_partition = metadata_store.partition
        partitions = [summaries_partition, metadata_partition]
        earliest_offsets = self._cluster.get_offsets(partitions, "earliest")
        end_offsets = self._cluster.get_offsets(partitions, "latest")
        for resume_point in find_resume_points(
            self._cluster,
            metadata_store,
            self._assigned_inputs,
            self._connection.topic_ids,
            self._clock.now(),
        ):
            self._pre_aggregator_task.restore_partition(resume_point)
        offsets = self._pre_aggregator_task.offsets
        offsets[metadata_partition] = max(metadata_store.offset, earliest_offsets[metadata_partition])
        if self.aggregator_task:
            restored_offset = self.aggregator_task.summaries_offset
            earliest_offset = earliest_offsets[summaries_partition]
            # Summary records that were deleted unread are reported as a gap at their partition's next one.
            is_in_range = earliest_offset <= restored_offset <= end_offsets[summaries_partition]
            offsets[summaries_partition] = restored_offset if is_in_range else earliest_offset
        return self._cluster.create_reader(offsets)

    def _select_paused_partitions(self, reader: PartitionReader) -> list[Partition]:
        # In a backlog a fetch returns no more of the summaries than of any one input partition, which would
        # starve the aggregator. So all input is paused while it is more than one refresh behind.
        is_aggregator_lagging = (
            self.aggregator_task is not None
            and reader.get_position(self._summaries_partition) < self._previous_summaries_end_offset
        )
        if is_aggregator_lagging:
            return self._assigned_inputs
        return self._pre_aggregator_task.select_paused_partitions(self._all_inputs)

    def _get_next_commit_time(self) -> int:
        now = self._clock.now()
        commit_interval = self._context.config.kafka.commit_interval
        if self._pre_aggregator_task.is_transaction_full:
            return self._last_commit_time
        if self.aggregator_task and self.aggregator_task.has_urgent_output:
            return self._last_commit_time + min(commit_interval, _URGENT_COMMIT_INTERVAL)
        if self._pre_aggregator_task.has_uncommitted_changes or (
            self.aggregator_task and self.aggregator_task.has_output(now)
        ):
            return self._last_commit_time + commit_interval
        return now + max(commit_interval, SECOND)

    def _refresh_end_offsets(self, reader: PartitionReader) -> None:
        """Fetch the end offsets, to detect idleness and open transactions, and to report lag."""
        topics = self._context.topics
        now = self._clock.now()
        self._last_refresh_time = now
        self._connection.check_topics(topics)
        self._all_inputs = get_input_partitions(self._cluster, topics)
        source_names = {partition: topics.get_source_name(partition) for partition in self._assigned_inputs}
        if self.aggregator_task:
            source_names[self._summaries_partition] = "summaries/0"
        # A transaction in any partition blocks the leader's watermark.
        tracked_inputs = self._all_inputs if self.aggregator_task else self._assigned_inputs
        end_offsets = self._cluster.get_offsets({*source_names, *tracked_inputs}, "latest")
        self._track_transactions(reader, end_offsets)
        self._previous_summaries_end_offset = self._summaries_end_offset
        self._summaries_end_offset = end_offsets.get(self._summaries_partition, 0)
        self._pre_aggregator_task.process_buffered_batches(now)
        self._pre_aggregator_task.skip_transaction_markers(reader.get_position)
        self._pre_aggregator_task.mark_idle_partitions(end_offsets, self._connection.connected_at, now)
        lag_by_source = {
            source_name: max(end_offsets[partition] - reader.get_position(partition), 0)
            for partition, source_name in source_names.items()
        }
        self._context.observer.record_lag(lag_by_source)
        if self.aggregator_task:
            self._report_backlog(reader, end_offsets)

    def _report_backlog(self, reader: PartitionReader, end_offsets: Mapping[Partition, int]) -> None:
        """Report the unread records of all instances. Another's position is its last committed offset."""
        checkpoints = self._context.metadata_store.partition_checkpoints
        positions = {p: checkpoints[p].offset for p in end_offsets if p in checkpoints}
        positions |= {p: reader.get_position(p) for p in (*self._assigned_inputs, self._summaries_partition)}
        tracked_offsets = {partition: end_offsets[partition] for partition in positions}
        backlog = self._backlog_tracker.update_offsets(positions, tracked_offsets, self._clock.now())
        self._context.observer.record_backlog(backlog)
