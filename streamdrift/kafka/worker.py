"""One instance of a monitor: consumer group membership, and recovery from failures.

There is a single recovery path. Aborting a transaction rewinds neither the in-memory state nor the reader,
and a commit that timed out may have succeeded. So after any retriable error the worker discards its clients
and all uncommitted state, rejoins the group, and restores the committed state from Kafka.
"""

import logging
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from typing import get_args

from streamdrift.config import Config
from streamdrift.config.run_mode import RunMode
from streamdrift.engine.reference import Reference
from streamdrift.engine.status import AggregatorStatus
from streamdrift.errors import StateError
from streamdrift.events.roles import StreamKind
from streamdrift.formats.reader import RecordReader
from streamdrift.kafka.assignment_session import (
    POLL_TIMEOUT_SECONDS,
    AssignmentSession,
    CommitTimeoutError,
    GroupConnection,
    WorkerContext,
)
from streamdrift.kafka.blockage_tracker import BlockageTracker
from streamdrift.kafka.broker_checks import check_coordinator_topics
from streamdrift.kafka.clients.client import (
    Assignment,
    KafkaCluster,
    RetriableKafkaError,
    TopicIds,
)
from streamdrift.kafka.clients.connection import get_group_id
from streamdrift.kafka.clock import Clock
from streamdrift.kafka.state.metadata_store import MetadataStore, StartOffsets
from streamdrift.kafka.topics import (
    MissingTopicError,
    MonitorTopics,
    check_compaction,
    check_internal_topics,
    create_missing_topics,
    get_input_partitions,
)
from streamdrift.serving.observer import WorkerObserver
from streamdrift.times import MINUTE

log = logging.getLogger(__name__)

_RETRY_DELAY_SECONDS = 1.0
# An error counts as over after this many commit intervals without a problem, and not on reconnecting: a
# worker whose commits all fail reconnects successfully every time.
_RECOVERY_COMMIT_INTERVALS = 3
# The transaction timeout is multiplied by the number of commit timeouts in this window, up to the maximum.
_COMMIT_TIMEOUT_WINDOW = 10 * MINUTE
_MAX_TRANSACTION_TIMEOUT_FACTOR = 5


class Worker:
    """Keeps one instance in the consumer group, and runs an ``AssignmentSession`` for each assignment."""

    def __init__(
        self,
        config: Config,
        file_reference: Reference | None,
        connect: Callable[[Config], KafkaCluster],
        clock: Clock,
        observer: WorkerObserver,
    ) -> None:
        """Check the input topics and create the output topics. Unlike later failures, these are not retried.

        ``file_reference`` is the reference at ``reference.path``. ``connect`` opens each new connection.
        """
        topics = MonitorTopics.from_config(config)
        config = config.with_run_mode(RunMode.SIDECAR)
        record_readers = {stream: RecordReader(config, stream) for stream in get_args(StreamKind.__value__)}
        with closing(connect(config)) as cluster:
            input_partitions = get_input_partitions(cluster, topics)
            check_coordinator_topics(cluster)
            create_missing_topics(cluster, topics.output_topic_specs)
            check_compaction(cluster, topics)
            topic_ids = cluster.get_topic_ids(topics.input_topics)
            offsets = cluster.get_offsets(input_partitions, config.kafka.start)
        start_offsets = [
            StartOffsets(
                topic,
                {p.number: offset for p, offset in offsets.items() if p.topic == topic},
                topic_ids.get(topic),
            )
            for topic in topics.input_topics
        ]
        self._context = WorkerContext(
            config=config,
            topics=topics,
            file_reference=file_reference,
            start_offsets=start_offsets,
            record_readers=record_readers,
            metadata_store=MetadataStore(topics.board),
            blockage_tracker=BlockageTracker(config.kafka.effective_blocked_after),
            clock=clock,
            observer=observer,
        )
        self._connect = connect
        # All of this worker's producers use one id, so that each aborts its predecessor's open transaction.
        self._transactional_id = f"{get_group_id(config)}.{uuid.uuid4().hex}"
        self._connection: GroupConnection | None = None
        self._session: AssignmentSession | None = None
        self._commit_timeout_times: list[int] = []
        self._topic_ids: TopicIds = {}  # at the last connection
        self._last_error_message: str | None = None  # until the worker has recovered
        self._last_problem_time = clock.now()

    def run_iteration(self) -> None:
        """Poll and process once. Returns within a second, unless the broker is slow to respond."""
        context = self._context
        try:
            self._poll_and_process()
        except (RetriableKafkaError, MissingTopicError) as error:
            log_fields = {"monitor": context.config.name, "reason": str(error)}
            log.warning("starting again from the last commit", extra=log_fields)
            if isinstance(error, CommitTimeoutError):
                self._commit_timeout_times.append(context.clock.now())
            self._last_error_message = str(error)
            context.observer.record_heartbeat(False, self._last_error_message)
            self.close()
            context.clock.sleep(_RETRY_DELAY_SECONDS)
        self._report_health()

    def get_published_status(self) -> AggregatorStatus | None:
        """Return the last status of any leader, unless it is stale. Any thread may call this method."""
        context = self._context
        with suppress(StateError):  # the worker's own thread reports that
            record = context.metadata_store.status_record
            if record and not record.is_stale(context.clock.now(), context.config.kafka.idle_after):
                return record.status
        return None

    def commit_pending(self) -> None:
        """Commit what has been read, before a shutdown. If that fails, the next owner reads it again."""
        if self._session:
            with suppress(RetriableKafkaError):
                self._session.commit(is_final=True)

    def close(self) -> None:
        """Leave the group, so that the partitions are reassigned without waiting for the session timeout."""
        self._close_session()
        if connection := self._connection:
            self._connection = None
            connection.member.close()
            connection.cluster.close()

    def _poll_and_process(self) -> None:
        self._connection = self._connection or self._join_group()
        assignment = self._connection.member.poll(POLL_TIMEOUT_SECONDS)
        if self._session and self._session.assignment is not assignment:
            self._close_session()
        if assignment and not self._session:
            self._open_session(self._connection, assignment)
        if self._session:
            self._session.run_iteration()
        else:
            self._connection.check_topics(self._context.topics)

    def _report_health(self) -> None:
        context = self._context
        now = context.clock.now()
        if self._session:
            problem = self._session.get_problem()
        else:
            problem = self._last_error_message or "waiting for the consumer group to assign partitions"
        recovery_duration = _RECOVERY_COMMIT_INTERVALS * context.config.kafka.commit_interval
        if problem:
            self._last_problem_time = now
        elif now - self._last_problem_time >= recovery_duration:
            self._last_error_message = None
        problem = problem or self._last_error_message
        context.observer.record_heartbeat(problem is None, problem)

    def _prepare_topics(self, cluster: KafkaCluster) -> TopicIds:
        """Recreate any deleted output topic, and return the ids. Fail if an internal topic was deleted."""
        topics = self._context.topics
        if self._topic_ids:
            check_internal_topics(topics, self._topic_ids, cluster.get_topic_ids(topics.all_topics))
        create_missing_topics(cluster, topics.output_topic_specs)
        topic_ids = cluster.get_topic_ids(topics.all_topics)
        if unknown_topics := [spec.name for spec in topics.output_topic_specs if spec.name not in topic_ids]:
            raise RetriableKafkaError(f"a broker has no metadata for {', '.join(unknown_topics)} yet")
        self._topic_ids = topic_ids
        return topic_ids

    def _join_group(self) -> GroupConnection:
        config = self._context.config
        topics = self._context.topics
        now = self._context.clock.now()
        # One timeout may be a process pause. Several indicate a transaction that is too large for its
        # timeout, and would fail on every retry.
        self._commit_timeout_times = [
            time for time in self._commit_timeout_times if now - time < _COMMIT_TIMEOUT_WINDOW
        ]
        timeout_factor = min(max(len(self._commit_timeout_times), 1), _MAX_TRANSACTION_TIMEOUT_FACTOR)
        transaction_timeout = config.kafka.transaction_timeout * timeout_factor
        cluster = self._connect(config)
        try:
            topic_ids = self._prepare_topics(cluster)
            subscribed_topics = [
                name for name in (*topics.input_topics, topics.summaries) if name in topic_ids
            ]
            member = cluster.join_group(subscribed_topics, self._transactional_id, transaction_timeout)
        except BaseException:
            cluster.close()
            raise
        return GroupConnection(cluster, member, self._context.clock.now(), topic_ids)

    def _open_session(self, connection: GroupConnection, assignment: Assignment) -> None:
        self._session = AssignmentSession(self._context, connection, assignment)
        is_leader = self._session.aggregator_task is not None
        log_fields = {
            "monitor": self._context.config.name,
            "partitions": " ".join(map(str, sorted(assignment.partitions))),
            "judge": is_leader,  # log keys are a public interface
        }
        log.info("took over", extra=log_fields)

    def _close_session(self) -> None:
        if session := self._session:
            self._session = None
            session.close()
