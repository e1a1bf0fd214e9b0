"""Topics that are recreated, deleted, expired or blocked, with both clients on a real broker."""

from contextlib import closing

import pytest
from confluent_kafka import Producer
from kafka import TopicPartition

from streamdrift.errors import StateError
from streamdrift.kafka.clients.client import TopicSpec
from streamdrift.kafka.clients.connection import connect_cluster
from streamdrift.kafka.input_reader import read_time_range
from streamdrift.kafka.topics import create_missing_topics
from testkit.kafka_traffic import TimestampedRecord
from tests.kafka.clients.test_client_contract import make_config
from tests.kafka.live_monitor import LiveMonitor

pytestmark = pytest.mark.slow


@pytest.fixture
def monitor(scenario, broker, client, unique_name):
    settings = {"bootstrap_servers": broker, "client": client, "blocked_after": "1s"}
    with LiveMonitor(scenario, unique_name, **settings) as live_monitor:
        live_monitor.send_records(live_monitor.events[:300])
        live_monitor.run_until_counted(300)
        yield live_monitor


def test_clients_report_the_same_topic_id(broker, unique_name):
    topic_ids = []
    for client in ("kafka-python", "confluent"):
        with closing(connect_cluster(make_config(broker, client, unique_name))) as cluster:
            create_missing_topics(cluster, [TopicSpec(unique_name, 1, {})])
            topic_ids.append(cluster.get_topic_ids([unique_name, f"{unique_name}.absent"]))
    assert topic_ids[0] == topic_ids[1]
    assert list(topic_ids[0]) == [unique_name]
    assert topic_ids[0][unique_name]


def test_recreated_input_topic_is_read_from_its_start(monitor, caplog):
    monitor.stop_worker()
    monitor.delete_topic(monitor.topics.events)
    monitor.create_events_topic()
    monitor.send_records(monitor.events[300:700])
    monitor.run_until_counted(700)
    assert "the topic was recreated" in caplog.text

    monitor.delete_topic(monitor.topics.events)
    monitor.run_until(
        lambda: monitor.observer.snapshot.status and monitor.observer.snapshot.status.open_incidents
    )
    assert f"{monitor.topics.events} was deleted" in monitor.get_probe("/readyz")[1]
    monitor.create_events_topic()
    monitor.send_records(monitor.events[700:1100])
    monitor.run_until_counted(1100)


@pytest.mark.extended
def test_deleted_output_topic_is_recreated_and_deleted_state_topic_is_fatal(monitor):
    monitor.delete_topic(monitor.topics.dead_letters)
    monitor.send_records([TimestampedRecord(0, "events", b"not json")])
    monitor.run_until_counted(301)
    assert [each["payload"] for each in monitor.read_messages(monitor.topics.dead_letters)] == ["not json"]

    monitor.delete_topic(monitor.topics.state)
    with pytest.raises(StateError, match=f"the topic {monitor.topics.state} was deleted"):
        monitor.run_until(lambda: False)


def test_open_transaction_is_reported_and_history_ends_at_it(monitor, broker, monkeypatch, caplog):
    monkeypatch.setattr("streamdrift.serving.monitor_observer.PROBLEM_TIMEOUT_SECONDS", 0)
    partition_name = f"{monitor.topics.events}/0"
    producer = Producer({"bootstrap.servers": broker, "transactional.id": monitor.config.name})
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce(monitor.topics.events, monitor.events[300].payload)
    assert producer.flush(30) == 0
    monitor.send_records(monitor.events[301:400])

    monitor.run_until(lambda: monitor.observer.snapshot.status.open_incidents)
    for path in ("/healthz", "/readyz"):
        status, body = monitor.get_probe(path)
        assert status == 503
        assert f"open at offset 300 of {partition_name}" in body
    assert monitor.get_probe("/livez")[0] == 200
    batches = read_time_range(monitor.config, monitor.events[0].time, monitor.events[400].time)
    assert sum(len(batch.events) for _, batch in batches) == 300
    assert f"{partition_name} was read only up to offset 300" in caplog.text

    producer.commit_transaction(30)
    monitor.run_until_counted(400)
    monitor.run_until(lambda: not monitor.observer.snapshot.status.open_incidents)
    opened, resolved = monitor.read_messages(monitor.topics.alerts)
    assert partition_name in opened["data"]["summary"]
    assert (resolved["type"], resolved["subject"]) == ("streamdrift.incident.resolved", opened["subject"])
    assert monitor.get_probe("/healthz") == monitor.get_probe("/readyz") == (200, "ok\n")


def test_records_deleted_by_retention_are_only_counted_as_missed(monitor):
    monitor.stop_worker()
    monitor.send_records(monitor.events[300:1100])
    monitor.admin.delete_records({TopicPartition(monitor.topics.events, 0): 900})
    monitor.run_until_counted(500)
    monitor.run_until(lambda: monitor.observer.snapshot.status.feature_watermark > monitor.events[1050].time)
    assert monitor.get_counter("missed") == 600
    assert any("Offsets 300 to 899" in warning for warning in monitor.observer.snapshot.status.warnings)
    assert monitor.read_messages(monitor.topics.alerts) == []
