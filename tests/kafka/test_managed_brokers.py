"""The rules of managed services, reproduced with both clients on Apache Kafka."""

import os
import random
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest
from confluent_kafka import Producer
from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition
from kafka.admin import ConfigResource, ConfigResourceType
from kafka.record.memory_records import MemoryRecords

from streamdrift.config import Config, parse_config
from streamdrift.errors import StreamdriftError
from streamdrift.kafka.clients.bounded_reads import read_to_end
from streamdrift.kafka.clients.client import KafkaBatch, KafkaRecord, Partition, TopicSpec
from streamdrift.kafka.clients.connection import connect_cluster
from streamdrift.kafka.clock import WallClock
from streamdrift.kafka.resume import find_resume_points
from streamdrift.kafka.state.chunking import split_into_chunks
from streamdrift.kafka.state.metadata_store import LastRecord, MetadataStore, PartitionCheckpoint
from streamdrift.kafka.topics import MonitorTopics, check_compaction, create_missing_topics
from streamdrift.kafka.worker import Worker
from streamdrift.times import MINUTE
from testkit.broker import TOPIC_POLICY_SOURCE, LocalBroker
from testkit.private_ca import write_private_ca
from tests.kafka.clients.test_client_contract import make_config
from tests.kafka.null_observer import NullObserver

pytestmark = pytest.mark.slow

CLIENTS = ("kafka-python", "confluent")


@dataclass(frozen=True)
class RestrictedBroker:
    """It has a topic policy, a TLS listener with a private CA, and no working transactions."""

    broker: LocalBroker
    ca_path: Path

    def make_config(self, client: str, name: str) -> Config:
        return make_config(self.broker.address, client, name)

    def read_topic_settings(self, topic: str) -> dict[str, str]:
        """Return the settings with which ``topic`` was created."""
        with KafkaAdminClient(bootstrap_servers=self.broker.address) as admin:
            configs = admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])["topic"][
                topic
            ]
        return {name: each["value"] for name, each in configs.items() if "TOPIC" in each["config_source"]}


@pytest.fixture(scope="module")
def restricted(tmp_path_factory):
    ca_path, server_path = write_private_ca(tmp_path_factory.mktemp("ca"))
    properties = {
        "create.topic.policy.class.name": TOPIC_POLICY_SOURCE.stem,
        "transaction.state.log.replication.factor": 3,
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": server_path,
    }
    with LocalBroker(
        listeners=["SSL"], properties=properties, plugin_sources=[TOPIC_POLICY_SOURCE]
    ) as broker:
        yield RestrictedBroker(broker, ca_path)


@pytest.mark.parametrize(
    ("service", "expected_names"),
    [("confluent", {"cleanup.policy", "segment.bytes", "segment.ms"}), ("serverless", {"cleanup.policy"})],
)
def test_topics_are_created_under_policy(restricted, client, unique_name, service, expected_names):
    config = restricted.make_config(client, f"{service}-{unique_name}")
    topics = MonitorTopics.from_config(config)
    with closing(connect_cluster(config)) as cluster:
        create_missing_topics(cluster, topics.output_topic_specs)
        check_compaction(cluster, topics)
    assert restricted.read_topic_settings(topics.state).keys() == expected_names
    assert restricted.read_topic_settings(topics.summaries)["retention.bytes"] == "-1"


def test_repair_commands_omit_settings_that_policy_may_reject(restricted, client, unique_name):
    config = restricted.make_config(client, f"locked-{unique_name}")
    topics = MonitorTopics.from_config(config)
    with closing(connect_cluster(config)) as cluster, pytest.raises(StreamdriftError) as error_info:
        create_missing_topics(cluster, topics.output_topic_specs)
    assert "requested from the operator" in str(error_info.value)
    assert str(error_info.value).endswith(f"{topics.state} --partitions 1 --config cleanup.policy=compact")
    assert "segment" not in str(error_info.value)


def test_private_ca_without_key_usage_is_trusted(restricted, client):
    address = restricted.broker.addresses["SSL"]
    settings = {"bootstrap_servers": address, "client": client, "tls": {"ca": str(restricted.ca_path)}}
    with closing(connect_cluster(parse_config({"kafka": settings}))) as cluster:
        assert cluster.describe_brokers()[0] == 1


def test_broker_without_transactions_is_diagnosed_at_startup(restricted, client, unique_name):
    config = restricted.make_config(client, unique_name)
    with closing(connect_cluster(config)) as cluster:
        create_missing_topics(cluster, [TopicSpec(f"{unique_name}.events", 1, {})])
    with pytest.raises(StreamdriftError, match=r"transaction\.state\.log\.replication\.factor=3, .* is 1\."):
        Worker(config, None, connect_cluster, WallClock(), NullObserver())


@pytest.mark.extended
def test_log_that_lost_its_tail_and_grew_again_resumes_at_first_new_record(restricted, unique_name):
    partition = Partition(unique_name, 0)
    segment_path = restricted.broker.data_directory / f"{unique_name}-0" / f"{0:020}.log"
    records = [KafkaRecord(unique_name, None, b"value")] * 10
    metadata_store = MetadataStore("unused")
    with closing(connect_cluster(restricted.make_config("confluent", unique_name))) as cluster:
        create_missing_topics(cluster, [TopicSpec(unique_name, 1, {})])
        cluster.send_records(records)
        flushed_size = segment_path.stat().st_size
        cluster.send_records(records)
        last_record = LastRecord.from_batch(KafkaBatch.concat(list(read_to_end(cluster, partition))), None)
        topic_ids = cluster.get_topic_ids([unique_name])
    metadata_store.partition_checkpoints[partition] = PartitionCheckpoint(
        partition, 20, 0, topic_id=topic_ids[unique_name], last_record=last_record
    )
    restricted.broker.kill()
    os.truncate(segment_path, flushed_size)
    restricted.broker.start()

    for client in CLIENTS * 2:  # the log ends at offsets 14, 18, 22 and 26
        with closing(connect_cluster(restricted.make_config(client, unique_name))) as cluster:
            cluster.send_records(records[:4])
            [resume_point] = find_resume_points(cluster, metadata_store, [partition], topic_ids, 0)
        assert resume_point.checkpoint.offset == 10


def test_chunks_fit_a_message_limit_of_512_kib(broker, client, unique_name):
    value = random.Random(0).randbytes(2 << 20)
    small_records = [KafkaRecord(unique_name, None, value[:100_000])] * 20
    records = [*small_records, *split_into_chunks(unique_name, "value", value), *small_records]
    partition = Partition(unique_name, 0)
    with closing(connect_cluster(make_config(broker, client, unique_name))) as cluster:
        create_missing_topics(cluster, [TopicSpec(unique_name, 1, {"max.message.bytes": str(512 << 10)})])
        with closing(cluster.join_group([unique_name], unique_name, MINUTE)) as member:
            while not (assignment := member.poll(0.5)):
                pass
            member.commit(assignment, records, {partition: 0})
        actual_values = [value for batch in read_to_end(cluster, partition) for value in batch.values]
    assert actual_values == [record.value for record in records]


def has_empty_control_batch(broker: str, topic: str, monkeypatch: pytest.MonkeyPatch) -> bool:
    """Inspect the batches that a plain ``read_uncommitted`` consumer fetches."""
    batches = []
    read_next_batch = MemoryRecords.next_batch

    def record_batch(memory_records):
        batches.append(read_next_batch(memory_records))
        return batches[-1]

    with monkeypatch.context() as patch, KafkaConsumer(bootstrap_servers=broker) as consumer:
        patch.setattr(MemoryRecords, "next_batch", record_batch)
        consumer.assign([TopicPartition(topic, 0)])
        consumer.seek_to_beginning()
        consumer.poll(5000)
    return any(batch is not None and batch.is_control_batch and not batch.records_count for batch in batches)


def test_empty_control_batch_left_by_log_cleaner_is_skipped(broker, unique_name, monkeypatch):
    settings = {
        "cleanup.policy": "compact",
        "segment.ms": "100",
        "delete.retention.ms": "0",
        "min.cleanable.dirty.ratio": "0",
    }
    with closing(connect_cluster(make_config(broker, "confluent", unique_name))) as cluster:
        create_missing_topics(cluster, [TopicSpec(unique_name, 1, settings)])
        producer_options = {"bootstrap.servers": broker, "transactional.id": unique_name, "log_level": 0}
        producer = Producer(producer_options)
        producer.init_transactions(30)
        producer.begin_transaction()
        producer.produce(unique_name, b"aborted", b"key")
        assert producer.flush(30) == 0
        # The successor's abort marker is the only batch of its epoch, so the cleaner keeps its header.
        Producer(producer_options).init_transactions(30)
        deadline = time.monotonic() + 60
        while not has_empty_control_batch(broker, unique_name, monkeypatch):
            assert time.monotonic() < deadline
            cluster.send_records([KafkaRecord(unique_name, b"key", b"latest")])
            time.sleep(1)
    for client in CLIENTS:
        with closing(connect_cluster(make_config(broker, client, unique_name))) as cluster:
            batches = read_to_end(cluster, Partition(unique_name, 0))
            assert {value for batch in batches for value in batch.values} == {b"latest"}
