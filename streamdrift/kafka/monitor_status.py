"""Reads a monitor's status from its metadata topic, so that no instance needs to be running."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from streamdrift.config import Config
from streamdrift.errors import StreamdriftError
from streamdrift.kafka.clients.admin_pool import AdminPool
from streamdrift.kafka.clients.client import KafkaCluster, Partition
from streamdrift.kafka.clients.connection import open_cluster
from streamdrift.kafka.state.metadata_store import MetadataStore, StatusRecord
from streamdrift.kafka.topics import MonitorTopics, get_input_partitions
from streamdrift.times import MIN_TIMESTAMP

_MAX_CONCURRENT_READS = 32


class MonitorNotStartedError(StreamdriftError):
    """The monitor has published neither a status nor a failure."""


@dataclass(frozen=True)
class PartitionStatus:
    """The committed progress in one input partition."""

    source: str  # the engine's name for the partition, such as "events/3"
    partition: Partition
    offset: int | None  # of the next record; None until an instance has committed one
    lag: int  # offsets from there to the end of the partition
    watermark: int | None  # None before the first event
    is_idle: bool


@dataclass(frozen=True)
class MonitorStatus:
    status_record: StatusRecord
    partitions: list[PartitionStatus]
    failure: str | None = None  # the cause, if the monitor has failed since that status


def read_metadata_store(cluster: KafkaCluster, config: Config) -> tuple[MetadataStore, StatusRecord]:
    """Return the monitor's metadata and last status. Raises ``StreamdriftError`` if it has never run."""
    topic = MonitorTopics.from_config(config).board
    metadata_store = MetadataStore(topic)
    if cluster.get_partitions([topic]):
        metadata_store.read_updates(cluster)
    status_record = metadata_store.status_record
    if not status_record and metadata_store.failure_record:
        raise StreamdriftError(f"{config.name} failed to start: {metadata_store.failure_record.cause}")
    if not status_record:
        raise MonitorNotStartedError(
            f"the monitor {config.name} has not run on {config.kafka.bootstrap_servers} yet "
            f"(the topic {topic} has no status record); start it with `streamdrift run`"
        )
    return metadata_store, status_record


def read_fleet_status(configs: Sequence[Config]) -> list[MonitorStatus | StreamdriftError]:
    """Return each monitor's status, or the error that prevents reading it."""
    admin_pool = AdminPool()

    def read_status_or_error(config: Config) -> MonitorStatus | StreamdriftError:
        try:
            return read_monitor_status(config, admin_pool)
        except StreamdriftError as error:
            return error

    with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as executor:
        return list(executor.map(read_status_or_error, configs))


def read_monitor_status(config: Config, admin_pool: AdminPool | None = None) -> MonitorStatus:
    """Return the leader's last committed status, and the progress in every input partition."""
    topics = MonitorTopics.from_config(config)
    with open_cluster(config, admin_pool) as cluster:
        metadata_store, status_record = read_metadata_store(cluster, config)
        input_partitions = get_input_partitions(cluster, topics)
        earliest_offsets = cluster.get_offsets(input_partitions, "earliest")
        end_offsets = cluster.get_offsets(input_partitions, "latest")

    def get_partition_status(partition: Partition) -> PartitionStatus:
        source = topics.get_source_name(partition)
        checkpoint = metadata_store.partition_checkpoints.get(partition)
        if not checkpoint:
            lag = end_offsets[partition] - earliest_offsets[partition]
            return PartitionStatus(source, partition, offset=None, lag=lag, watermark=None, is_idle=False)
        lag = max(end_offsets[partition] - checkpoint.offset, 0)
        watermark = checkpoint.watermark if checkpoint.watermark > MIN_TIMESTAMP // 2 else None
        return PartitionStatus(source, partition, checkpoint.offset, lag, watermark, checkpoint.is_idle)

    failure = metadata_store.failure_record.cause if metadata_store.failure_record else None
    return MonitorStatus(status_record, list(map(get_partition_status, input_partitions)), failure)
