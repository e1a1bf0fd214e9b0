"""Alerts in real Alertmanager replicas, through a replica's restart and a real Kafka outage."""

import json
import shutil
import subprocess
import threading
import time
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime, timedelta

import orjson
import pytest

from streamdrift.config import parse_config
from streamdrift.incidents.incident import Acknowledgement
from streamdrift.kafka.clients.client import KafkaRecord, TopicSpec
from streamdrift.kafka.clients.connection import connect_cluster
from streamdrift.kafka.clock import WallClock
from streamdrift.kafka.topics import create_missing_topics
from streamdrift.kafka.worker import Worker
from streamdrift.serving import notification_policy, payloads, webhook
from streamdrift.serving.sidecar import Sidecar
from testkit.broker import LocalBroker, find_free_port
from testkit.loopback_http import send_http_request, wait_until
from tests.serving.builders import (
    BASE_TIME,
    EMPTY_METRICS,
    MARKUP_INJECTION_TEXT,
    make_incident,
    make_incident_message,
    make_resolved_message,
    make_retrain_message,
    make_status,
)

pytestmark = pytest.mark.slow

ALERT_TTL = timedelta(seconds=4)


class LocalAlertmanager:
    """One unclustered Alertmanager on loopback. It holds alerts in memory, so a restart loses them."""

    def __init__(self, directory):
        directory.mkdir()
        (directory / "alertmanager.yml").write_text(
            "route: {receiver: unused}\nreceivers: [{name: unused}]\n"
        )
        self.address = f"127.0.0.1:{find_free_port()}"
        self.webhook_settings = {"url": f"http://{self.address}/api/v2/alerts"}
        self._directory = directory

    def start(self):
        executable = shutil.which("prometheus-alertmanager") or shutil.which("alertmanager")
        assert executable, "Alertmanager is not on the PATH; see docs/methods/testing.md"
        command = [executable, "--config.file=alertmanager.yml", "--storage.path=data"]
        command += [f"--web.listen-address={self.address}", "--cluster.listen-address="]
        self._process = subprocess.Popen(command, cwd=self._directory, stderr=subprocess.DEVNULL)
        wait_until(lambda: self.fetch_alerts() is not None)

    def close(self):
        self._process.kill()
        self._process.wait()

    def fetch_alerts(self):
        """Return the firing alerts, or None while the server is unreachable."""
        with suppress(OSError):
            return json.loads(send_http_request(self.address, "/api/v2/alerts")[1])

    def wait_for_alerts(self, expected_labels):
        """Wait until the (incident, severity) of the firing alerts are exactly ``expected_labels``."""

        def list_labels():
            return sorted(
                (each["labels"]["incident"], each["labels"]["severity"]) for each in self.fetch_alerts()
            )

        wait_until(lambda: list_labels() == expected_labels)


@pytest.fixture
def replicas(tmp_path, monkeypatch):
    monkeypatch.setattr(webhook, "RESEND_INTERVAL_SECONDS", 0.5)
    monkeypatch.setattr(webhook, "RETRY_DELAYS_SECONDS", (0.2,) * 1000)
    monkeypatch.setattr(notification_policy, "CATCH_UP_WINDOW_SECONDS", 0)
    with ExitStack() as exit_stack:
        servers = [LocalAlertmanager(tmp_path / name) for name in ("first", "second")]
        for server in servers:
            server.start()
            exit_stack.callback(server.close)
        yield servers


def test_each_replica_follows_an_incident_and_a_restarted_one_catches_up(replicas):
    first, second = replicas
    http_settings = {"listen": "off", "public_url": "http://127.0.0.1:9/drift"}
    settings = {
        "name": "loans",
        "http": http_settings,
        "webhook": [each.webhook_settings for each in replicas],
    }
    with Sidecar([parse_config(settings)]) as sidecar:
        observer = sidecar.get_observer("loans")

        def commit_revision(**fields):
            status = make_status(make_incident(**fields))
            observer.handle_commit([make_incident_message(**fields)], EMPTY_METRICS, status, ())

        commit_revision(summary=MARKUP_INJECTION_TEXT)
        for replica in replicas:
            replica.wait_for_alerts([("i1", "warning")])
        (alert,) = second.fetch_alerts()
        assert alert["annotations"]["summary"] == MARKUP_INJECTION_TEXT
        assert alert["annotations"]["acknowledge"] == "streamdrift ack i1"
        assert alert["generatorURL"] == "http://127.0.0.1:9/drift/?monitor=loans#incident-i1"

        first.close()
        commit_revision(revision=1, severity="critical")
        second.wait_for_alerts([("i1", "critical")])
        first.start()
        first.wait_for_alerts([("i1", "critical")])

        commit_revision(revision=2, severity="critical", acknowledged=Acknowledgement("ada", BASE_TIME))
        for replica in replicas:
            replica.wait_for_alerts([])
        commit_revision(revision=3)
        second.wait_for_alerts([("i1", "warning")])
        observer.handle_commit(
            [make_retrain_message(), make_resolved_message()], EMPTY_METRICS, make_status(), ()
        )
        for replica in replicas:
            replica.wait_for_alerts([("i1", "info")])


def test_alerts_keep_firing_through_a_kafka_outage(replicas, monkeypatch):
    monkeypatch.setattr(payloads, "_INCIDENT_ALERT_TTL", ALERT_TTL)
    monkeypatch.setattr("streamdrift.kafka.clients.kafka_python.REQUEST_TIMEOUT_SECONDS", 6)
    monkeypatch.setattr("streamdrift.kafka.clients.kafka_python_options.REQUEST_TIMEOUT_SECONDS", 6)
    with ExitStack() as exit_stack:
        broker = exit_stack.enter_context(LocalBroker())
        config = parse_config(
            {
                "name": "loans",
                "kafka": {
                    "bootstrap_servers": broker.address,
                    "client": "kafka-python",
                    "connect_timeout": "3s",
                    "start": "earliest",
                    "commit_interval": "200ms",
                },
                "http": {"listen": "off"},
                "rules": [{"feature": "age", "min": 18}],
                "webhook": [each.webhook_settings for each in replicas],
            }
        )
        start_seconds = int(time.time()) - 600
        events = ({"id": i, "ts": start_seconds + i, "age": 12} for i in range(600))
        with closing(connect_cluster(config)) as cluster:
            create_missing_topics(cluster, [TopicSpec(config.events_topic, 1, {})])
            cluster.send_records(
                KafkaRecord(config.events_topic, None, orjson.dumps(each)) for each in events
            )
        observer = exit_stack.enter_context(Sidecar([config])).get_observer("loans")
        worker = Worker(config, None, connect_cluster, WallClock(), observer)
        stop_event = threading.Event()

        def run_worker():
            with closing(worker):
                while not stop_event.is_set():
                    worker.run_iteration()

        thread = threading.Thread(target=run_worker)
        thread.start()
        exit_stack.callback(thread.join)
        exit_stack.callback(stop_event.set)
        start_times = [wait_until(replica.fetch_alerts, 120)[0]["startsAt"] for replica in replicas]

        broker.kill()
        wait_until(lambda: observer.snapshot.status is None, 180)
        min_end_time = datetime.now(UTC) + 2 * ALERT_TTL
        for replica, start_time in zip(replicas, start_times, strict=True):
            wait_until(
                lambda each=replica: datetime.fromisoformat(each.fetch_alerts()[0]["endsAt"]) > min_end_time
            )
            # An alert that had expired and fired again would have a later start.
            assert [alert["startsAt"] for alert in replica.fetch_alerts()] == [start_time]
