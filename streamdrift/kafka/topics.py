"""The names and required settings of a monitor's topics, and their creation and validation."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace

from streamdrift.config import Config
from streamdrift.errors import InputError, StateError, StreamdriftError
from streamdrift.events.roles import StreamKind
from streamdrift.kafka.clients.client import (
    REQUEST_TIMEOUT_SECONDS,
    FatalKafkaError,
    KafkaCluster,
    Partition,
    RetriableKafkaError,
    TopicIds,
    TopicPolicyError,
    TopicSpec,
    is_other_topic,
)
from streamdrift.times import DAY, MINUTE

log = logging.getLogger(__name__)

# Kafka never compacts the active segment, so small segments bound what a starting instance has to read.
_COMPACTED_TOPIC_SETTINGS = {
    "cleanup.policy": "compact",
    "segment.bytes": str(50 << 20),  # the minimum on Confluent Cloud
    "segment.ms": str(10 * MINUTE // 1000),
}
_SUMMARIES_TOPIC_SETTINGS = {
    "cleanup.policy": "delete",
    "retention.ms": str(7 * DAY // 1000),
    "retention.bytes": "-1",
}
_LEADER_POLL_INTERVAL_SECONDS = 0.1


class MissingTopicError(InputError):
    """A topic that streamdrift only reads does not exist."""


@dataclass(frozen=True)
class MonitorTopics:
    """The topic name for each role. The last three topics are internal."""

    events: str
    labels: str | None
    alerts: str
    retrain: str
    metrics: str | None
    dead_letters: str
    summaries: str  # summary records and rebase requests, which the leader reads
    board: str  # the metadata topic, named after its public suffix; every instance reads it
    state: str  # the aggregator's checkpoint

    @staticmethod
    def from_config(config: Config) -> MonitorTopics:
        """Apply the default names. Raises ``InputError`` if an input or internal topic has a second role."""
        settings = config.topics
        internal_prefix = settings.internal_prefix or f"{config.name}.streamdrift"
        topics = MonitorTopics(
            events=config.events_topic,
            labels=settings.labels,
            alerts=settings.alerts or f"{config.name}.alerts",
            retrain=settings.retrain or f"{config.name}.retrain",
            metrics=settings.metrics,
            dead_letters=settings.dead_letters or f"{config.name}.dead-letters",
            summaries=f"{internal_prefix}.summaries",
            board=f"{internal_prefix}.board",
            state=f"{internal_prefix}.state",
        )
        role_counts = Counter(astuple(topics))
        for topic in (*topics.input_topics, topics.summaries, topics.board, topics.state):
            if role_counts[topic] > 1:
                raise InputError(f"[topics] uses {topic} for two roles; set a separate topic for each")
        return topics

    @property
    def input_topics(self) -> list[str]:
        return [self.events, self.labels] if self.labels else [self.events]

    @property
    def all_topics(self) -> list[str]:
        return [*self.input_topics, *(spec.name for spec in self.output_topic_specs)]

    @property
    def output_topic_specs(self) -> list[TopicSpec]:
        """The topics that ``streamdrift run`` writes, including the internal ones."""
        public_topics = filter(None, (self.alerts, self.retrain, self.metrics, self.dead_letters))
        return [
            *(TopicSpec(name, 1, {}) for name in dict.fromkeys(public_topics)),
            TopicSpec(self.summaries, 1, _SUMMARIES_TOPIC_SETTINGS),
            TopicSpec(self.board, 1, _COMPACTED_TOPIC_SETTINGS),
            TopicSpec(self.state, 1, _COMPACTED_TOPIC_SETTINGS),
        ]

    def get_stream(self, partition: Partition) -> StreamKind:
        """Return which kind of record the input partition holds."""
        return "events" if partition.topic == self.events else "labels"

    def get_source_name(self, partition: Partition) -> str:
        """Return the engine's name for an input partition, such as "events/3"."""
        return f"{self.get_stream(partition)}/{partition.number}"


def get_required_partitions(cluster: KafkaCluster, topic_names: Sequence[str], hint: str) -> list[Partition]:
    """Return all partitions of the topics. Raises ``MissingTopicError``, which ends in ``hint``."""
    partitions_by_topic = cluster.get_partitions(topic_names)
    if missing_names := [name for name in topic_names if name not in partitions_by_topic]:
        raise MissingTopicError(f"there is no topic {' or '.join(missing_names)} on the broker; {hint}")
    return [partition for name in topic_names for partition in partitions_by_topic[name]]


def get_input_partitions(cluster: KafkaCluster, topics: MonitorTopics) -> list[Partition]:
    """Return the current partitions of the events topic, followed by those of the labels topic."""
    hint = "check the names under [topics], or create it (`streamdrift produce` does so)"
    return get_required_partitions(cluster, topics.input_topics, hint)


def create_missing_topics(cluster: KafkaCluster, specs: Sequence[TopicSpec]) -> None:
    """Create the topics in ``specs`` that do not exist, and wait until they can be used.

    If the broker denies that, raises ``StreamdriftError`` with the commands that create the remaining ones.
    """
    topic_names = [spec.name for spec in specs]
    existing_topics = cluster.get_partitions(topic_names)
    missing_specs = [spec for spec in specs if spec.name not in existing_topics]
    for index, spec in enumerate(missing_specs):
        try:
            _create_topic(cluster, spec)
        except FatalKafkaError as error:
            remaining_specs = missing_specs[index:]
            if isinstance(error, TopicPolicyError):
                remaining_specs = list(map(_remove_optional_settings, remaining_specs))
            commands = "\n".join(map(_format_create_command, remaining_specs))
            raise StreamdriftError(
                f"the broker does not allow streamdrift to create its topics ({error}); "
                f"create them as follows, where the only required setting is cleanup.policy:\n{commands}"
            ) from error
        log.info("created a topic", extra={"topic": spec.name})
    if missing_specs:
        _wait_for_partition_leaders(cluster, topic_names)


def check_internal_topics(topics: MonitorTopics, previous_ids: TopicIds, current_ids: TopicIds) -> None:
    """Raise ``StreamdriftError`` if an internal topic was deleted since it had its id in ``previous_ids``."""
    changed_topics = find_changed_topics(previous_ids, current_ids)
    if state_topics := [topic for topic in (topics.board, topics.state) if topic in changed_topics]:
        raise StateError(
            f"the topic {' and '.join(state_topics)} was deleted, and the monitor's state with it"
        )
    if topics.summaries in changed_topics:
        raise StreamdriftError(
            f"the topic {topics.summaries} was deleted. The next start creates it again, and counts the "
            "records that were summarized since the last checkpoint as missed"
        )


def find_changed_topics(previous_ids: TopicIds, current_ids: TopicIds) -> list[str]:
    """Return the topics that were created, deleted or recreated between two calls of ``get_topic_ids``."""
    recreated_topics = {
        name for name in previous_ids if is_other_topic(previous_ids[name], current_ids.get(name))
    }
    return sorted(recreated_topics | (previous_ids.keys() ^ current_ids.keys()))


def check_compaction(cluster: KafkaCluster, topics: MonitorTopics) -> None:
    """Raise ``InputError`` unless the metadata and state topics are compacted.

    A topic that was created manually may be set to delete old records, and the monitor's state with them.
    """
    for topic in (topics.board, topics.state):
        try:
            policy = cluster.get_cleanup_policy(topic)
        except FatalKafkaError:
            log.warning("cannot check that cleanup.policy is compact", extra={"topic": topic})
            continue
        if policy != "compact":
            raise InputError(
                f"the topic {topic} has cleanup.policy={policy}, so Kafka would delete the monitor's state; "
                "set cleanup.policy=compact"
            )


def _create_topic(cluster: KafkaCluster, spec: TopicSpec) -> None:
    """Create the topic, without its optional settings if a managed service's policy rejects one."""
    try:
        cluster.create_topic(spec)
    except TopicPolicyError as error:
        cluster.create_topic(_remove_optional_settings(spec))
        log_fields = {"topic": spec.name, "reason": str(error)}
        log.warning("the broker rejected a setting; the topic has only cleanup.policy", extra=log_fields)


def _remove_optional_settings(spec: TopicSpec) -> TopicSpec:
    return replace(
        spec, settings={key: value for key, value in spec.settings.items() if key == "cleanup.policy"}
    )


def _wait_for_partition_leaders(cluster: KafkaCluster, topic_names: Sequence[str]) -> None:
    """Wait until every partition answers an offset request: a new topic's metadata spreads with a delay."""
    deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(RetriableKafkaError):
            partitions_by_topic = cluster.get_partitions(topic_names)
            if len(partitions_by_topic) == len(topic_names):
                partitions = [partition for name in topic_names for partition in partitions_by_topic[name]]
                cluster.get_offsets(partitions, "latest")
                return
        time.sleep(_LEADER_POLL_INTERVAL_SECONDS)
    raise RetriableKafkaError(
        f"the new topics among {', '.join(topic_names)} have no leader after {REQUEST_TIMEOUT_SECONDS} s"
    )


def _format_create_command(spec: TopicSpec) -> str:
    options = "".join(f" --config {key}={value}" for key, value in spec.settings.items())
    return f"  kafka-topics.sh --create --topic {spec.name} --partitions {spec.partition_count}{options}"
