"""Implements the protocols of ``client.py`` with kafka-python."""

import logging
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from kafka import (
    ConsumerRebalanceListener,
    KafkaAdminClient,
    KafkaConsumer,
    KafkaProducer,
    OffsetAndMetadata,
    OffsetSpec,
    TopicPartition,
    errors,
)
from kafka.admin import ConfigResource, ConfigResourceType
from kafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor

from streamdrift.config.kafka import KafkaSettings
from streamdrift.errors import InputError
from streamdrift.kafka.clients.admin_pool import AdminHandle, AdminPool
from streamdrift.kafka.clients.client import (
    FETCH_MAX_BYTES,
    FETCH_MAX_WAIT_MS,
    FETCH_MIN_BYTES,
    HEARTBEATS_PER_SESSION_TIMEOUT,
    MAX_POLL_BYTES,
    MAX_POLL_RECORDS,
    METADATA_MAX_AGE_MS,
    PRODUCER_BATCH_BYTES,
    REQUEST_TIMEOUT_SECONDS,
    Assignment,
    FatalKafkaError,
    KafkaBatch,
    KafkaRecord,
    OffsetQuery,
    Partition,
    RetriableKafkaError,
    TopicIds,
    TopicPolicyError,
    TopicSpec,
    explain_transaction_errors,
)
from streamdrift.kafka.clients.kafka_python_options import build_connection_options, translate_properties
from streamdrift.kafka.clients.kafka_python_records import (
    RawRecordBatch,
    decode_batches,
    enable_batch_passthrough,
)

_FATAL_ERROR_TYPES = (
    errors.AuthorizationError,
    errors.IncompatibleBrokerVersion,
    errors.InvalidReplicationFactorError,
    errors.InvalidSessionTimeoutError,
    errors.InvalidTopicError,
    errors.InvalidTransactionTimeoutError,
    errors.InconsistentGroupProtocolError,
    errors.MessageSizeTooLargeError,
    errors.PolicyViolationError,
    errors.RecordListTooLargeError,
    errors.UnsupportedVersionError,
)
_CLOSE_TIMEOUT_MS = 2000
_MAX_UNFLUSHED_BYTES = 8 << 20  # the producer's own buffer is unbounded


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except errors.KafkaConfigurationError as error:
        raise InputError(
            f"kafka-python rejects the settings in [kafka] or [kafka.properties]: {error}"
        ) from None
    except _FATAL_ERROR_TYPES as error:
        raise FatalKafkaError(str(error)) from error
    except errors.KafkaError as error:
        # A failed transaction reports the original error only as its cause, or as an argument.
        for cause in (error.__cause__, *error.args):
            if isinstance(cause, _FATAL_ERROR_TYPES):
                raise FatalKafkaError(str(cause)) from error
        raise RetriableKafkaError(str(error)) from error


class KafkaPythonCluster:
    """A ``KafkaCluster``. The constructor waits up to ``kafka.connect_timeout`` for a broker."""

    def __init__(self, settings: KafkaSettings, group_id: str, admin_pool: AdminPool) -> None:
        self._settings = settings
        self._group_id = group_id
        self._connection_options = build_connection_options(settings)
        check_admin = _translate_errors()(lambda admin: admin.describe_topics([]))
        self._admin_handle = admin_pool.acquire_handle(settings, self._create_admin, check_admin)

    @property
    def _admin(self) -> KafkaAdminClient:
        return self._admin_handle.client

    def get_partitions(self, topics: Collection[str]) -> dict[str, list[Partition]]:
        return {
            topic: [Partition(topic, number) for number in range(len(description["partitions"]))]
            for topic, description in self._describe_topics(topics).items()
        }

    def get_topic_ids(self, topics: Collection[str]) -> TopicIds:
        return {topic: each.get("topic_id") for topic, each in self._describe_topics(topics).items()}

    @_translate_errors()
    def describe_brokers(self) -> tuple[int, Mapping[str, str | None]]:
        brokers = [each for each in self._admin.describe_cluster()["brokers"] if not each.get("is_fenced")]
        broker_id = str(brokers[0]["broker_id"])
        resource = ConfigResource(ConfigResourceType.BROKER, broker_id)
        configs = self._admin.describe_configs([resource], config_filter="all")["broker"][broker_id]
        return len(brokers), {name: config["value"] for name, config in configs.items()}

    @_translate_errors()
    def create_topic(self, spec: TopicSpec) -> None:
        topic_options = {
            "num_partitions": spec.partition_count,
            "replication_factor": self._settings.replication_factor or -1,  # -1 is the broker's default
            "configs": dict(spec.settings),
        }
        [response] = self._admin.create_topics({spec.name: topic_options}, raise_errors=False)["topics"]
        error_type = errors.for_code(response["error_code"])
        if error_type in (errors.PolicyViolationError, errors.InvalidConfigurationError):
            raise TopicPolicyError(response["error_message"])
        if error_type not in (errors.NoError, errors.TopicAlreadyExistsError):
            raise error_type(response["error_message"])

    @_translate_errors()
    def get_cleanup_policy(self, topic: str) -> str:
        resource = ConfigResource(ConfigResourceType.TOPIC, topic)
        topic_configs = self._admin.describe_configs([resource], config_filter="all")["topic"][topic]
        if "cleanup.policy" not in topic_configs:
            raise FatalKafkaError(f"the broker returned no cleanup.policy for the topic {topic}")
        return topic_configs["cleanup.policy"]["value"]

    @_translate_errors()
    def get_offsets(self, partitions: Collection[Partition], query: OffsetQuery) -> dict[Partition, int]:
        if isinstance(query, int):
            offset_spec = max(query // 1000, 0)
        else:
            offset_spec = OffsetSpec.EARLIEST if query == "earliest" else OffsetSpec.LATEST
        response = self._admin.list_partition_offsets(
            {TopicPartition(*partition): offset_spec for partition in partitions},
            isolation_level="read_committed" if query == "stable" else "read_uncommitted",
        )
        offsets = {partition: response[partition].offset for partition in partitions}
        # A negative offset means that the timestamp is after the last record.
        if unresolved_partitions := [partition for partition, offset in offsets.items() if offset < 0]:
            offsets |= self.get_offsets(unresolved_partitions, "latest")
        return offsets

    @_translate_errors()
    def create_reader(self, offsets: Mapping[Partition, int]) -> _KafkaPythonReader:
        consumer = self._create_consumer(
            fetch_min_bytes=FETCH_MIN_BYTES,
            fetch_max_wait_ms=FETCH_MAX_WAIT_MS,
            fetch_max_bytes=FETCH_MAX_BYTES,
        )
        return _KafkaPythonReader(consumer, offsets)

    @_translate_errors()
    def join_group(
        self, topics: Collection[str], transactional_id: str, transaction_timeout: int
    ) -> _KafkaPythonGroupMember:
        session_timeout_ms = self._settings.session_timeout // 1000
        producer = self._create_producer(
            transactional_id=transactional_id, transaction_timeout_ms=transaction_timeout // 1000
        )
        try:
            with explain_transaction_errors(), _translate_errors():
                _run_with_timeout(producer.init_transactions)
            consumer = self._create_consumer(
                group_id=self._group_id,
                partition_assignment_strategy=(RoundRobinPartitionAssignor,),
                session_timeout_ms=session_timeout_ms,
                heartbeat_interval_ms=session_timeout_ms // HEARTBEATS_PER_SESSION_TIMEOUT,
            )
        except BaseException:
            _close_producer(producer)
            raise
        return _KafkaPythonGroupMember(consumer, producer, topics)

    @_translate_errors()
    def send_records(self, records: Iterable[KafkaRecord]) -> None:
        producer = self._create_producer(linger_ms=20, compression_type="lz4")
        try:
            _send_and_flush(producer, records)
        finally:
            _close_producer(producer)

    def close(self) -> None:
        del self._admin_handle

    def _create_admin(self) -> AdminHandle:
        with _translate_errors(), _capture_connection_errors():
            handle = AdminHandle(KafkaAdminClient(**self._merge_options(KafkaAdminClient, {})))
        weakref.finalize(handle, handle.client.close)
        return handle

    @_translate_errors()
    def _describe_topics(self, topics: Collection[str]) -> dict[str, dict[str, Any]]:
        descriptions = {}
        for description in self._admin.describe_topics(list(topics)):
            error_type = errors.for_code(description["error_code"])
            if error_type is errors.NoError:
                descriptions[description["name"]] = description
            elif error_type is not errors.UnknownTopicOrPartitionError:
                raise error_type(description["name"])
        return descriptions

    def _merge_options(self, client_class: type, options: Mapping[str, object]) -> dict[str, Any]:
        return {**self._connection_options, **options, **translate_properties(self._settings, client_class)}

    def _create_consumer(self, **options: object) -> KafkaConsumer:
        merged_options = self._merge_options(KafkaConsumer, options)
        if "group_id" in options:  # a longer age would leave an added partition unassigned for that long
            merged_options["metadata_max_age_ms"] = METADATA_MAX_AGE_MS
        return KafkaConsumer(
            isolation_level="read_committed",
            enable_auto_commit=False,
            auto_offset_reset="none",
            allow_auto_create_topics=False,
            metrics_enabled=False,
            **merged_options,
        )

    def _create_producer(self, **options: object) -> KafkaProducer:
        merged_options = self._merge_options(KafkaProducer, {"batch_size": PRODUCER_BATCH_BYTES, **options})
        merged_options.setdefault("delivery_timeout_ms", 2 * merged_options["request_timeout_ms"])
        return KafkaProducer(
            enable_idempotence=True,
            allow_auto_create_topics=False,
            metrics_enabled=False,
            max_block_ms=REQUEST_TIMEOUT_SECONDS * 1000,
            **merged_options,
        )


class _KafkaPythonReader:
    """Drains each fetch into its own queues at once, and decodes the record batches over several polls.

    The client omits a partition from the next fetch while it still buffers records of that partition. A
    fetch of only idle partitions would then delay a backlog by the full ``FETCH_MAX_WAIT_MS``.
    """

    def __init__(self, consumer: KafkaConsumer, offsets: Mapping[Partition, int]) -> None:
        self._consumer = consumer
        self._start_offsets = dict(offsets)
        self._queues: dict[Partition, deque[RawRecordBatch]] = {partition: deque() for partition in offsets}
        enable_batch_passthrough(consumer)
        consumer.assign([TopicPartition(*partition) for partition in offsets])
        for partition, offset in offsets.items():
            consumer.seek(TopicPartition(*partition), offset)

    @_translate_errors()
    def poll(self, timeout_seconds: float) -> list[KafkaBatch]:
        if not self._get_readable_partitions():
            for topic_partition, records in self._consumer.poll(timeout_seconds * 1000, sys.maxsize).items():
                self._queues[Partition(*topic_partition)].extend(record.value for record in records)
        readable_partitions = self._get_readable_partitions()
        batches = []
        for partition in readable_partitions:
            queue = self._queues[partition]
            raw_batches = []
            record_count = 0
            remaining_bytes = MAX_POLL_BYTES / len(readable_partitions)
            while (
                queue and remaining_bytes > 0 and record_count < MAX_POLL_RECORDS / len(readable_partitions)
            ):
                raw_batches.append(queue.popleft())
                record_count += raw_batches[-1].records_count
                remaining_bytes -= len(raw_batches[-1].get_body())
            if batch := decode_batches(partition, raw_batches, self._start_offsets[partition]):
                batches.append(batch)
        return batches

    @_translate_errors()
    def get_position(self, partition: Partition) -> int:
        if queue := self._queues[partition]:
            return max(queue[0].base_offset, self._start_offsets[partition])
        return self._consumer.position(TopicPartition(*partition), timeout_ms=0)

    def set_paused_partitions(self, partitions: Collection[Partition]) -> None:
        requested_partitions = {TopicPartition(*partition) for partition in partitions}
        paused_partitions = self._consumer.paused()
        self._consumer.pause(*(requested_partitions - paused_partitions))
        self._consumer.resume(*(paused_partitions - requested_partitions))

    def close(self) -> None:
        with suppress(errors.KafkaError):
            self._consumer.close(timeout_ms=_CLOSE_TIMEOUT_MS)

    def _get_readable_partitions(self) -> list[Partition]:
        paused_partitions = self._consumer.paused()
        return [p for p, queue in self._queues.items() if queue and p not in paused_partitions]


class _KafkaPythonGroupMember(ConsumerRebalanceListener):  # type: ignore[misc]
    """The listener methods run on the client's I/O thread, so they only record the assignment."""

    def __init__(self, consumer: KafkaConsumer, producer: KafkaProducer, topics: Collection[str]) -> None:
        self._consumer = consumer
        self._producer = producer
        self._assignment: Assignment | None = None
        consumer.subscribe(list(topics), listener=self)

    def on_partitions_revoked(self, revoked: object) -> None:
        self._assignment = None

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        for partition in assigned:
            self._consumer.seek(partition, 0)  # prevents the client's own offset lookup
        self._consumer.pause(*assigned)
        # Captured now: after an eviction the client reports generation -1, which no broker fences.
        group_metadata = self._consumer.group_metadata()
        self._assignment = Assignment(frozenset(Partition(*p) for p in assigned), group_metadata)

    @_translate_errors()
    def poll(self, timeout_seconds: float) -> Assignment | None:
        self._consumer.poll(0 if self._assignment else timeout_seconds * 1000)
        if not self._assignment:  # the client restarts a join that completes between two polls
            self._consumer.poll(timeout_seconds * 1000)
        return self._assignment

    @_translate_errors()
    def wait_for_stable_offsets(self, assignment: Assignment) -> None:
        for partition in assignment.partitions:
            self._consumer.committed(TopicPartition(*partition), timeout_ms=REQUEST_TIMEOUT_SECONDS * 1000)

    @_translate_errors()
    def commit(
        self, assignment: Assignment, records: Sequence[KafkaRecord], offsets: Mapping[Partition, int]
    ) -> None:
        def run_transaction() -> None:
            self._producer.begin_transaction()
            try:
                _send_and_flush(self._producer, records)
                positions = {
                    TopicPartition(*partition): OffsetAndMetadata(offset, "", -1)
                    for partition, offset in offsets.items()
                }
                self._producer.send_offsets_to_transaction(positions, assignment.group_metadata)
                self._producer.commit_transaction()
            except errors.KafkaError:
                # Abort, so that readers need not wait for the transaction timeout.
                with suppress(errors.KafkaError):
                    self._producer.abort_transaction()
                raise

        _run_with_timeout(run_transaction)

    def close(self) -> None:
        _close_producer(self._producer)
        with suppress(errors.KafkaError):
            self._consumer.close(timeout_ms=_CLOSE_TIMEOUT_MS)


def _send_and_flush(producer: KafkaProducer, records: Iterable[KafkaRecord]) -> None:
    delivery_futures: list[Any] = []
    unflushed_bytes = 0

    def flush_producer() -> None:
        producer.flush(REQUEST_TIMEOUT_SECONDS)
        while delivery_futures:
            delivery_futures.pop().get(REQUEST_TIMEOUT_SECONDS)

    for topic, key, value, headers, partition in records:
        delivery_futures.append(producer.send(topic, value, key, list(headers), partition))
        unflushed_bytes += len(value or b"")
        if unflushed_bytes > _MAX_UNFLUSHED_BYTES:
            flush_producer()
            unflushed_bytes = 0
    flush_producer()


def _close_producer(producer: KafkaProducer) -> None:
    with suppress(errors.KafkaError):
        producer.close(timeout=_CLOSE_TIMEOUT_MS / 1000)


def _run_with_timeout(run_transaction: Callable[[], None]) -> None:
    """Run it on a daemon thread that can be abandoned: the client's transaction calls take no timeout."""
    future: Future[None] = Future()

    def complete_future() -> None:
        try:
            run_transaction()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=complete_future, name="transaction", daemon=True).start()
    try:
        future.result(REQUEST_TIMEOUT_SECONDS)
    except TimeoutError:
        raise RetriableKafkaError(f"a transaction timed out after {REQUEST_TIMEOUT_SECONDS} s") from None


@contextmanager
def _capture_connection_errors() -> Iterator[None]:
    """Report the cause of a connection timeout. The client only logs it, at every attempt."""
    logged_errors: list[Exception] = []

    def capture_log_record(record: logging.LogRecord) -> bool:
        for argument in record.args or ():
            if isinstance(argument, Exception) and not isinstance(argument, errors.KafkaTimeoutError):
                logged_errors.append(argument)
        return False

    logger = logging.getLogger("kafka.net.manager")
    logger.addFilter(capture_log_record)
    try:
        yield
    except errors.KafkaTimeoutError as error:
        raise RetriableKafkaError(str(logged_errors[0]) if logged_errors else "no response") from error
    finally:
        logger.removeFilter(capture_log_record)
