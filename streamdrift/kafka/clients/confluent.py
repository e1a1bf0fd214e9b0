"""Implements the protocols of ``client.py`` with confluent-kafka, which the ``fast`` extra installs."""

import struct
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import filterfalse, groupby
from operator import itemgetter
from typing import Any

import numpy as np
from confluent_kafka import (
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Producer,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka import Message as KafkaMessage
from confluent_kafka.admin import AdminClient, ConfigResource, OffsetSpec, ResourceType  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from streamdrift.config.kafka import KafkaSettings
from streamdrift.errors import InputError
from streamdrift.kafka.clients import credentials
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
from streamdrift.kafka.clients.confluent_options import build_connection_options
from streamdrift.serving.logs import redact_secrets
from streamdrift.times import SECOND

_FATAL_ERROR_CODES = {
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.INCONSISTENT_GROUP_PROTOCOL,
    KafkaError.INVALID_REPLICATION_FACTOR,
    KafkaError.INVALID_SESSION_TIMEOUT,
    KafkaError.INVALID_TRANSACTION_TIMEOUT,
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    KafkaError.UNSUPPORTED_VERSION,
    KafkaError._UNSUPPORTED_FEATURE,
}
# librdkafka derives these from the transaction timeout, and rejects any value above it.
_NON_TRANSACTIONAL_PROPERTIES = ("message.timeout.ms", "socket.timeout.ms")
_REBALANCE_POLL_TIMEOUT_SECONDS = 0.1  # the client runs rebalance callbacks only while it is polled
_ABORT_TIMEOUT_SECONDS = 2


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except KafkaException as exception:
        error = exception.args[0]
        if error.code() in (KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG):
            raise TopicPolicyError(error.str()) from exception
        error_type = FatalKafkaError if error.code() in _FATAL_ERROR_CODES else RetriableKafkaError
        raise error_type(error.str()) from exception


@contextmanager
def _suppress_error_code(code: int, topic: str) -> Iterator[None]:
    """Suppress the error ``code``, and add ``topic`` to the message of any other."""
    try:
        yield
    except KafkaException as exception:
        error = exception.args[0]
        if error.code() != code:
            raise KafkaException(KafkaError(error.code(), f"{error.str()} ({topic})")) from None


def _wait_for_result(future: Future[Any], timeout_seconds: float = REQUEST_TIMEOUT_SECONDS) -> Any:
    """Return an admin request's result, without relying on the client to enforce ``timeout_seconds``."""
    try:
        return future.result(timeout_seconds + 1)  # the client's own timeout error is more specific
    except TimeoutError:
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT)) from None


class ConfluentCluster:
    """A ``KafkaCluster``. The constructor waits up to ``kafka.connect_timeout`` for a broker."""

    @_translate_errors()
    def __init__(self, settings: KafkaSettings, group_id: str, admin_pool: AdminPool) -> None:
        self._settings = settings
        self._group_id = group_id
        self._connection_options = build_connection_options(settings)
        self._properties = credentials.read_properties(settings)
        self._last_error_message = "no response"
        self._admin_handle = admin_pool.acquire_handle(settings, self._create_admin, self._check_admin)

    @property
    def _admin(self) -> AdminClient:
        return self._admin_handle.client

    def get_partitions(self, topics: Collection[str]) -> dict[str, list[Partition]]:
        return {
            topic: [Partition(topic, number) for number in range(len(description.partitions))]
            for topic, description in self._describe_topics(topics).items()
        }

    def get_topic_ids(self, topics: Collection[str]) -> TopicIds:
        return {topic: _format_id(each.topic_id) for topic, each in self._describe_topics(topics).items()}

    @_translate_errors()
    def describe_brokers(self) -> tuple[int, Mapping[str, str | None]]:
        nodes = _wait_for_result(self._admin.describe_cluster(request_timeout=REQUEST_TIMEOUT_SECONDS)).nodes
        return len(nodes), self._describe_configs(ConfigResource(ResourceType.BROKER, str(nodes[0].id)))

    @_translate_errors()
    def create_topic(self, spec: TopicSpec) -> None:
        replication_factor = self._settings.replication_factor or -1  # -1 is the broker's default
        new_topic = NewTopic(spec.name, spec.partition_count, replication_factor, config=dict(spec.settings))
        with _suppress_error_code(KafkaError.TOPIC_ALREADY_EXISTS, spec.name):
            futures = self._admin.create_topics([new_topic], request_timeout=REQUEST_TIMEOUT_SECONDS)
            _wait_for_result(futures[spec.name])

    @_translate_errors()
    def get_cleanup_policy(self, topic: str) -> str:
        return self._describe_configs(ConfigResource(ResourceType.TOPIC, topic))["cleanup.policy"]

    @_translate_errors()
    def get_offsets(self, partitions: Collection[Partition], query: OffsetQuery) -> dict[Partition, int]:
        if not partitions:
            return {}
        self._admin.poll(0)
        if isinstance(query, int):
            offset_spec = OffsetSpec.for_timestamp(max(query // 1000, 0))
        else:
            offset_spec = OffsetSpec.earliest() if query == "earliest" else OffsetSpec.latest()
        futures = self._admin.list_offsets(
            {TopicPartition(*partition): offset_spec for partition in partitions},
            isolation_level=IsolationLevel["READ_COMMITTED" if query == "stable" else "READ_UNCOMMITTED"],
            request_timeout=REQUEST_TIMEOUT_SECONDS,
        )
        offsets = {
            Partition(p.topic, p.partition): _wait_for_result(future).offset for p, future in futures.items()
        }
        # A negative offset means that the timestamp is after the last record.
        return offsets | self.get_offsets([p for p, offset in offsets.items() if offset < 0], "latest")

    @_translate_errors()
    def create_reader(self, offsets: Mapping[Partition, int]) -> _ConfluentReader:
        options = {
            "enable.partition.eof": True,
            "fetch.min.bytes": FETCH_MIN_BYTES,
            "fetch.wait.max.ms": FETCH_MAX_WAIT_MS,
            "fetch.max.bytes": FETCH_MAX_BYTES,
            "queued.max.messages.kbytes": 4 << 10,
            "queued.min.messages": 2 * MAX_POLL_RECORDS,  # a queued label occupies ten times its own size
            "fetch.queue.backoff.ms": 10,  # by default a full queue stops fetching for a second
        }
        return _ConfluentReader(self._create_consumer(options), offsets)

    @_translate_errors()
    def join_group(
        self, topics: Collection[str], transactional_id: str, transaction_timeout: int
    ) -> _ConfluentGroupMember:
        producer = self._create_producer(
            {"transactional.id": transactional_id, "transaction.timeout.ms": transaction_timeout // 1000}
        )
        with explain_transaction_errors(), _translate_errors():
            producer.init_transactions(REQUEST_TIMEOUT_SECONDS)
        session_timeout_ms = self._settings.session_timeout // 1000
        consumer_options = {
            "partition.assignment.strategy": "roundrobin",
            "session.timeout.ms": session_timeout_ms,
            "heartbeat.interval.ms": session_timeout_ms // HEARTBEATS_PER_SESSION_TIMEOUT,
            "topic.metadata.refresh.interval.ms": METADATA_MAX_AGE_MS,
        }
        return _ConfluentGroupMember(self._create_consumer(consumer_options), producer, topics)

    @_translate_errors()
    def send_records(self, records: Iterable[KafkaRecord]) -> None:
        options = {
            "linger.ms": 20,
            "compression.type": "lz4",
            "message.timeout.ms": REQUEST_TIMEOUT_SECONDS * 1000,
        }
        _send_and_flush(self._create_producer(options), records)

    def close(self) -> None:
        # AdminClient has no close method: it shuts down when its last reference is deleted.
        del self._admin_handle

    def _create_admin(self) -> AdminHandle:
        # Admin requests go to the last known controller or leader, which may have failed.
        options = {"error_cb": self._record_error, "topic.metadata.refresh.interval.ms": METADATA_MAX_AGE_MS}
        admin = self._create_client(AdminClient, options)
        self._check_admin(admin)
        return AdminHandle(admin)

    def _check_admin(self, admin: AdminClient) -> None:
        timeout_seconds = self._settings.connect_timeout / SECOND
        try:
            _wait_for_result(admin.describe_cluster(request_timeout=timeout_seconds), timeout_seconds)
        except KafkaException:
            admin.poll(0)
            raise RetriableKafkaError(self._last_error_message) from None

    def _record_error(self, error: KafkaError) -> None:
        # "All brokers down" follows the error that names the cause, and would overwrite it.
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error_message = error.str()

    @_translate_errors()
    def _describe_topics(self, topics: Collection[str]) -> dict[str, Any]:
        self._admin.poll(0)  # runs the callbacks for logging and OAuth token renewal
        collection = TopicCollection(list(topics))
        futures = self._admin.describe_topics(collection, request_timeout=REQUEST_TIMEOUT_SECONDS)
        descriptions = {}
        for topic, future in futures.items():
            with _suppress_error_code(KafkaError.UNKNOWN_TOPIC_OR_PART, topic):
                descriptions[topic] = _wait_for_result(future)
        return descriptions

    def _describe_configs(self, resource: ConfigResource) -> dict[str, str]:
        [future] = self._admin.describe_configs([resource], request_timeout=REQUEST_TIMEOUT_SECONDS).values()
        return {name: entry.value for name, entry in _wait_for_result(future).items()}

    def _create_client[T](self, client_class: Callable[[dict[str, Any]], T], options: Mapping[str, Any]) -> T:
        excluded_names = _NON_TRANSACTIONAL_PROPERTIES if "transactional.id" in options else ()
        properties = {name: value for name, value in self._properties.items() if name not in excluded_names}
        try:
            return client_class({**self._connection_options, **options, **properties})
        except KafkaException as exception:
            reason = redact_secrets(exception.args[0].str())
            raise InputError(
                f"librdkafka rejects the settings in [kafka] or [kafka.properties]: {reason}"
            ) from None

    def _create_consumer(self, options: Mapping[str, Any]) -> Consumer:
        base_options = {
            "group.id": self._group_id,  # required even by a consumer that never joins the group
            "isolation.level": "read_committed",
            "enable.auto.commit": False,
            "enable.auto.offset.store": False,
            "auto.offset.reset": "error",
        }
        return self._create_client(Consumer, {**base_options, **options})

    def _create_producer(self, options: Mapping[str, Any]) -> Producer:
        base_options = {
            "enable.idempotence": True,
            "batch.size": PRODUCER_BATCH_BYTES,
            "partitioner": "murmur2_random",
            "delivery.report.only.error": True,
            "queue.buffering.max.kbytes": 32 << 10,
        }
        return self._create_client(Producer, {**base_options, **options})


def _format_id(topic_id: Any) -> str | None:
    """Return a topic id in the form that kafka-python uses, or ``None`` if it is zero."""
    halves = topic_id.get_most_significant_bits(), topic_id.get_least_significant_bits()
    return str(uuid.UUID(bytes=struct.pack(">qq", *halves))) if any(halves) else None


class _ConfluentReader:
    def __init__(self, consumer: Consumer, offsets: Mapping[Partition, int]) -> None:
        self._consumer = consumer
        self._positions = dict(offsets)
        self._paused_partitions: set[Partition] = set()
        consumer.assign([TopicPartition(*partition, offset) for partition, offset in offsets.items()])

    @_translate_errors()
    def poll(self, timeout_seconds: float) -> list[KafkaBatch]:
        # ``consume`` would wait for a full batch, so wait for one message and then drain the queue.
        first_message = self._consumer.poll(timeout_seconds)
        if first_message is None:
            return []
        record_count = min(MAX_POLL_BYTES // max(len(first_message), 1) + 1, MAX_POLL_RECORDS)
        messages = [first_message, *self._consumer.consume(record_count, 0)]
        if error_events := list(filter(KafkaMessage.error, messages)):
            messages = list(filterfalse(KafkaMessage.error, messages))
        for event in error_events:
            self._handle_error_event(event)
        grouped: dict[Partition, list[KafkaMessage]] = {}
        for topic, topic_messages in groupby(messages, KafkaMessage.topic):
            for number, partition_messages in groupby(topic_messages, KafkaMessage.partition):
                partition = Partition(topic, number)  # type: ignore[arg-type]
                grouped.setdefault(partition, []).extend(partition_messages)
        batches = [_create_batch(partition, group) for partition, group in grouped.items()]
        for batch in batches:
            self._advance_position(batch.partition, batch.next_offset)
        return batches

    def get_position(self, partition: Partition) -> int:
        return self._positions[partition]

    @_translate_errors()
    def set_paused_partitions(self, partitions: Collection[Partition]) -> None:
        requested_partitions = set(partitions)
        if to_pause := requested_partitions - self._paused_partitions:
            self._consumer.pause([TopicPartition(*partition) for partition in to_pause])
        if to_resume := self._paused_partitions - requested_partitions:
            self._consumer.resume([TopicPartition(*partition) for partition in to_resume])
        self._paused_partitions = requested_partitions

    def close(self) -> None:
        with suppress(KafkaException):
            self._consumer.close()

    def _handle_error_event(self, event: Any) -> None:
        error = event.error()
        if error.code() == KafkaError._PARTITION_EOF:
            self._advance_position(Partition(event.topic(), event.partition()), event.offset())
        elif error.code() != KafkaError.GROUP_AUTHORIZATION_FAILED:  # a reader needs no access to the group
            raise KafkaException(error)

    def _advance_position(self, partition: Partition, offset: int) -> None:
        self._positions[partition] = max(self._positions[partition], offset)


def _create_batch(partition: Partition, messages: Sequence[KafkaMessage]) -> KafkaBatch:
    timestamps_ms = map(itemgetter(1), map(KafkaMessage.timestamp, messages))
    offsets = np.arange(len(messages)) + (messages[0].offset() or 0)
    if offsets[-1] != messages[-1].offset():  # transaction markers, aborts and compaction leave gaps
        offsets = np.fromiter(map(KafkaMessage.offset, messages), np.int64, len(messages))
    return KafkaBatch(
        partition=partition,
        values=list(map(KafkaMessage.value, messages)),
        offsets=offsets,
        record_times=np.fromiter(timestamps_ms, np.int64, len(messages)) * 1000,
        get_keys=lambda: list(map(KafkaMessage.key, messages)),
        get_headers=lambda: list(map(KafkaMessage.headers, messages)),  # type: ignore[arg-type]
    )


class _ConfluentGroupMember:
    def __init__(self, consumer: Consumer, producer: Producer, topics: Collection[str]) -> None:
        self._consumer = consumer
        self._producer = producer
        self._assignment: Assignment | None = None
        consumer.subscribe(list(topics), on_assign=self._on_assign, on_revoke=self._on_revoke)

    @_translate_errors()
    def poll(self, timeout_seconds: float) -> Assignment | None:
        self._producer.poll(0)
        self._poll_consumer(0)
        deadline = time.monotonic() + timeout_seconds
        while not self._assignment and time.monotonic() < deadline:
            self._poll_consumer(_REBALANCE_POLL_TIMEOUT_SECONDS)
        return self._assignment

    @_translate_errors()
    def wait_for_stable_offsets(self, assignment: Assignment) -> None:
        partitions = [TopicPartition(*partition) for partition in assignment.partitions]
        for partition in self._consumer.committed(partitions, REQUEST_TIMEOUT_SECONDS):
            if partition.error:
                raise KafkaException(partition.error)

    @_translate_errors()
    def commit(
        self, assignment: Assignment, records: Sequence[KafkaRecord], offsets: Mapping[Partition, int]
    ) -> None:
        self._producer.begin_transaction()
        try:
            _send_and_flush(self._producer, records)
            positions = [TopicPartition(*partition, offset) for partition, offset in offsets.items()]
            self._producer.send_offsets_to_transaction(
                positions, assignment.group_metadata, REQUEST_TIMEOUT_SECONDS
            )
            self._producer.commit_transaction(REQUEST_TIMEOUT_SECONDS)
        except KafkaException:
            # Abort, so that readers need not wait for the transaction timeout.
            with suppress(KafkaException):
                self._producer.abort_transaction(_ABORT_TIMEOUT_SECONDS)
            raise

    def close(self) -> None:
        self._producer.purge(blocking=False)
        del self._producer
        with suppress(KafkaException):
            self._consumer.close()

    def _on_assign(self, consumer: Consumer, assigned: Sequence[TopicPartition]) -> None:
        # The group still counts the partitions as this member's, but this consumer fetches none of them.
        consumer.assign([])
        partitions = frozenset(Partition(partition.topic, partition.partition) for partition in assigned)
        self._assignment = Assignment(partitions, consumer.consumer_group_metadata())

    def _on_revoke(self, consumer: Consumer, revoked: object) -> None:
        self._assignment = None

    def _poll_consumer(self, timeout_seconds: float) -> None:
        event = self._consumer.poll(timeout_seconds)
        if event is not None and event.error():
            raise KafkaException(event.error())


def _send_and_flush(producer: Producer, records: Iterable[KafkaRecord]) -> None:
    delivery_errors: list[KafkaError] = []

    def on_delivery(error: KafkaError | None, _: object) -> None:
        if error:
            delivery_errors.append(error)

    def flush_producer() -> None:
        unsent_count = producer.flush(REQUEST_TIMEOUT_SECONDS)
        if delivery_errors:
            raise KafkaException(delivery_errors[0])
        if unsent_count:
            raise KafkaException(KafkaError(KafkaError._MSG_TIMED_OUT))

    for topic, key, value, headers, partition in records:
        partition_number = -1 if partition is None else partition  # -1 leaves it to the partitioner
        try:
            producer.produce(topic, value, key, partition_number, on_delivery, headers=list(headers))
        except BufferError:
            flush_producer()
            producer.produce(topic, value, key, partition_number, on_delivery, headers=list(headers))
    flush_producer()
