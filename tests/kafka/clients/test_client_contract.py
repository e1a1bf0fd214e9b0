"""Contract tests for both client adapters on a real broker, and for the simulation's in-memory broker."""

import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from itertools import islice

import pytest
from kafka import KafkaConsumer, KafkaProducer, OffsetAndMetadata, TopicPartition

from streamdrift.config import Config, parse_config
from streamdrift.kafka.clients.bounded_reads import read_to_end
from streamdrift.kafka.clients.client import (
    FETCH_MAX_BYTES,
    Assignment,
    GroupMember,
    KafkaBatch,
    KafkaCluster,
    KafkaRecord,
    Partition,
    RetriableKafkaError,
    TopicSpec,
)
from streamdrift.kafka.clients.connection import connect_cluster, get_group_id
from streamdrift.kafka.clock import WallClock
from streamdrift.kafka.topics import create_missing_topics
from streamdrift.times import DAY, MINUTE
from testkit.broker import find_free_port
from tests.kafka.memory_broker import MemoryBroker, MemoryCluster


class FaultFreeHost(WallClock):
    unresponsive_since = None

    def inject_fault(self, fault_point: str) -> None:
        pass


@pytest.fixture
def topic(unique_name: str) -> str:
    return unique_name


@pytest.fixture(
    params=[
        pytest.param("kafka-python", marks=pytest.mark.slow),
        pytest.param("confluent", marks=pytest.mark.slow),
        "memory",
    ]
)
def cluster(request: pytest.FixtureRequest, unique_name: str) -> Iterator[KafkaCluster]:
    if request.param == "memory":
        yield MemoryCluster(MemoryBroker(), FaultFreeHost())
        return
    config = make_config(request.getfixturevalue("broker"), request.param, unique_name)
    with closing(connect_cluster(config)) as connection:
        yield connection


@pytest.fixture
def broker_config(broker: str, client: str, unique_name: str) -> Config:
    return make_config(broker, client, unique_name)


def make_config(bootstrap_servers: str, client: str, name: str) -> Config:
    return parse_config({"name": name, "kafka": {"bootstrap_servers": bootstrap_servers, "client": client}})


def read_values(cluster: KafkaCluster, partition: Partition) -> list[bytes | None]:
    return [value for batch in read_to_end(cluster, partition) for value in batch.values]


def wait_for_assignments(*members: GroupMember, partition_count: int) -> list[Assignment]:
    """Poll until every member has an assignment, and they total ``partition_count`` partitions."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        assignments = [member.poll(0.3) for member in members]
        if all(assignments) and sum(len(each.partitions) for each in assignments) == partition_count:
            return assignments
    raise AssertionError(f"the group did not assign {partition_count} partitions within 60 s")


def test_round_trip_preserves_keys_headers_offsets_and_timestamps(cluster, topic):
    assert cluster.get_partitions([topic]) == {}
    create_missing_topics(cluster, [TopicSpec(topic, 2, {"cleanup.policy": "compact"})])
    cluster.create_topic(TopicSpec(topic, 5, {}))
    empty, written = cluster.get_partitions([topic, f"{topic}.absent"])[topic]
    earlier_time = WallClock().now() - MINUTE
    cluster.send_records(
        [KafkaRecord(topic, b"a", b"1", (("h", b"v"),), 1), KafkaRecord(topic, b"b", None, (), 1)]
    )

    batches = list(read_to_end(cluster, written))
    assert [value for batch in batches for value in batch.values] == [b"1", None]
    assert batches[0].get_keys()[0] == b"a"
    assert list(batches[0].get_headers()[0]) == [("h", b"v")]
    assert batches[-1].offsets[-1] == 1
    assert earlier_time < batches[0].record_times[0] < earlier_time + 3 * MINUTE
    assert cluster.get_cleanup_policy(topic) == "compact"
    assert cluster.get_offsets([empty, written], "latest") == {empty: 0, written: 2}
    assert cluster.get_offsets([written], "earliest") == {written: 0}
    assert cluster.get_offsets([written], earlier_time) == {written: 0}
    assert cluster.get_offsets([written], earlier_time + DAY) == {written: 2}


def test_reader_skips_paused_partitions_and_rejects_out_of_range_offset(cluster, topic):
    create_missing_topics(cluster, [TopicSpec(topic, 2, {})])
    first, second = cluster.get_partitions([topic])[topic]
    cluster.send_records(
        [KafkaRecord(topic, None, b"first", (), 0), KafkaRecord(topic, None, b"second", (), 1)]
    )

    def poll_values(reader):
        batches = next(filter(None, (reader.poll(0.2) for _ in range(100))))
        return [value for batch in batches for value in batch.values]

    with closing(cluster.create_reader({first: 0, second: 0})) as reader:
        reader.set_paused_partitions([first])
        assert poll_values(reader) == [b"second"]
        assert (reader.get_position(first), reader.get_position(second)) == (0, 1)
        reader.set_paused_partitions([])
        assert poll_values(reader) == [b"first"]
    with closing(cluster.create_reader({first: 99})) as reader, pytest.raises(RetriableKafkaError):
        poll_values(reader)


def test_stale_assignment_is_fenced_and_its_records_are_invisible(cluster, topic):
    output = Partition(f"{topic}.out", 0)
    create_missing_topics(cluster, [TopicSpec(topic, 2, {}), TopicSpec(output.topic, 1, {})])

    def commit_value(member, assignment, value):
        offsets = dict.fromkeys(assignment.partitions, 0)
        member.commit(assignment, [KafkaRecord(output.topic, b"k", value)], offsets)

    with ExitStack() as stack:
        old_member = stack.enter_context(closing(cluster.join_group([topic], f"{topic}.old", MINUTE)))
        [stale_assignment] = wait_for_assignments(old_member, partition_count=2)
        old_member.wait_for_stable_offsets(stale_assignment)
        commit_value(old_member, stale_assignment, b"before")
        new_member = stack.enter_context(closing(cluster.join_group([topic], f"{topic}.new", MINUTE)))
        new_assignment, renewed_assignment = wait_for_assignments(new_member, old_member, partition_count=2)
        assert renewed_assignment is not stale_assignment
        with pytest.raises(RetriableKafkaError):
            commit_value(old_member, stale_assignment, b"zombie")
        # The read must terminate although the log now ends in an aborted record and a marker.
        assert read_values(cluster, output) == [b"before"]
        if new_assignment.partitions:
            commit_value(new_member, new_assignment, b"after")
            assert read_values(cluster, output) == [b"before", b"after"]


def test_offsets_skip_transaction_markers(cluster, topic):
    partition = Partition(topic, 0)
    create_missing_topics(cluster, [TopicSpec(topic, 1, {})])
    with closing(cluster.join_group([topic], topic, MINUTE)) as member:
        [assignment] = wait_for_assignments(member, partition_count=1)
        member.wait_for_stable_offsets(assignment)
        for _ in range(3):
            member.commit(assignment, [KafkaRecord(topic, b"k", b"v")] * 2, {partition: 0})
    batch = KafkaBatch.concat(list(read_to_end(cluster, partition)))
    assert batch.offsets.tolist() == [0, 1, 3, 4, 6, 7]


def test_wait_for_stable_offsets_and_read_to_end_block_on_open_transaction(broker, broker_config, topic):
    with closing(connect_cluster(broker_config)) as cluster, ExitStack() as stack:
        create_missing_topics(cluster, [TopicSpec(topic, 1, {})])
        member = stack.enter_context(closing(cluster.join_group([topic], f"{topic}.next", MINUTE)))
        [assignment] = wait_for_assignments(member, partition_count=1)
        previous_owner = stack.enter_context(KafkaProducer(bootstrap_servers=broker, transactional_id=topic))
        previous_owner.init_transactions()
        executor = stack.enter_context(ThreadPoolExecutor())

        previous_owner.begin_transaction()
        previous_owner.send(topic, b"pending").get(30)
        offsets = {TopicPartition(topic, 0): OffsetAndMetadata(0, "", -1)}
        previous_owner.send_offsets_to_transaction(offsets, get_group_id(broker_config))
        offsets_future = executor.submit(member.wait_for_stable_offsets, assignment)
        read_future = executor.submit(read_values, cluster, Partition(topic, 0))
        completed_before_commit = wait([offsets_future, read_future], timeout=1.5).done
        previous_owner.commit_transaction()
        assert not completed_before_commit
        assert offsets_future.result() is None
        assert read_future.result() == [b"pending"]


@pytest.mark.parametrize("timestamp_type", ["CreateTime", "LogAppendTime"])
def test_read_from_inside_a_batch_matches_standard_consumer(broker, broker_config, topic, timestamp_type):
    value_sizes = random.Random(0).choices([0, 1, 63, 64, 9000, 70_000], k=200)
    with closing(connect_cluster(broker_config)) as cluster:
        create_missing_topics(cluster, [TopicSpec(topic, 1, {"message.timestamp.type": timestamp_type})])
        with KafkaProducer(bootstrap_servers=broker, linger_ms=200, batch_size=500_000) as producer:
            for index, value_size in enumerate(value_sizes):
                key = b"k" * index if index % 3 else None
                value = bytes([index]) * value_size if index % 9 != 1 else None
                headers = [("n", b"%d" % index)] * (index % 2)
                timestamp_ms = int(time.time() * 1000) - index**3
                producer.send(topic, value, key, headers, 0, timestamp_ms)
        actual = KafkaBatch.concat(list(read_to_end(cluster, Partition(topic, 0), start_offset=3)))
    with KafkaConsumer(topic, bootstrap_servers=broker, auto_offset_reset="earliest") as consumer:
        expected = list(islice(consumer, 3, len(value_sizes)))
    assert actual.values == [record.value for record in expected]
    assert actual.get_keys() == [record.key for record in expected]
    assert [headers or [] for headers in actual.get_headers()] == [record.headers for record in expected]
    assert actual.offsets.tolist() == [record.offset for record in expected]
    assert actual.record_times.tolist() == [record.timestamp * 1000 for record in expected]


def test_record_larger_than_fetch_max_bytes_is_read(broker, broker_config, topic):
    large_value = random.Random(0).randbytes(3 * FETCH_MAX_BYTES)
    max_message_bytes = 2 * len(large_value)
    values = [b"before", large_value, b"after"]
    with closing(connect_cluster(broker_config)) as cluster:
        create_missing_topics(cluster, [TopicSpec(topic, 1, {"max.message.bytes": str(max_message_bytes)})])
        with KafkaProducer(bootstrap_servers=broker, max_request_size=max_message_bytes) as producer:
            for value in values:
                producer.send(topic, value).get(30)
        assert read_values(cluster, Partition(topic, 0)) == values


def test_all_compression_codecs_are_read(broker, broker_config, topic):
    codecs = ("gzip", "snappy", "lz4", "zstd")
    with closing(connect_cluster(broker_config)) as cluster:
        create_missing_topics(cluster, [TopicSpec(topic, 1, {})])
        for codec in codecs:
            with KafkaProducer(bootstrap_servers=broker, compression_type=codec) as producer:
                producer.send(topic, codec.encode() * 1000).get(30)
        assert read_values(cluster, Partition(topic, 0)) == [codec.encode() * 1000 for codec in codecs]


@pytest.mark.slow
def test_connection_error_includes_address_and_cause(client):
    address = f"127.0.0.1:{find_free_port()}"
    kafka_settings = {"bootstrap_servers": address, "client": client, "connect_timeout": "1s"}
    with pytest.raises(RetriableKafkaError, match=f"cannot connect to Kafka at {address} .*(?i:refused)"):
        connect_cluster(parse_config({"kafka": kafka_settings}))
