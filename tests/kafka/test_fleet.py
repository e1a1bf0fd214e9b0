"""Several monitors in one process: failure isolation, restarts, the shared admin client and ``status``."""

import json
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from unittest.mock import Mock

import pytest

from streamdrift.config import parse_config
from streamdrift.config.loading import load_configs
from streamdrift.errors import InputError, StateError
from streamdrift.kafka.clients.admin_pool import AdminHandle, AdminPool
from streamdrift.kafka.clients.client import KafkaRecord, RetriableKafkaError, TopicSpec
from streamdrift.kafka.clients.connection import connect_cluster
from streamdrift.kafka.monitor_thread import MonitorThread, ProcessContext, RestartPolicy
from streamdrift.kafka.supervisor import supervise_threads
from streamdrift.kafka.topics import create_missing_topics
from streamdrift.serving.monitor_observer import MonitorObserver
from tests.cli.commands import run_command

TIMEOUT_SECONDS = 120


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def create_failing_thread(error, stop_event):
    """Return the thread of a monitor whose reference raises ``error``, and which cannot reach a broker."""
    config = parse_config({"reference": {"path": "reference.csv"}})
    connect = Mock(side_effect=RetriableKafkaError("unreachable"))
    context = ProcessContext(Mock(side_effect=error), connect, stop_event, RestartPolicy())
    return MonitorThread(config, MonitorObserver(config.name), context)


def test_supervisor_raises_the_first_error_once_all_monitors_have_failed():
    stop_event = threading.Event()
    threads = [
        create_failing_thread(error, stop_event) for error in (InputError("no file"), KeyError("secret"))
    ]
    with pytest.raises(InputError, match="no file"):
        supervise_threads(threads, stop_event)
    failures = [thread.observer.snapshot.failure for thread in threads]
    assert failures == ["no file", "an internal KeyError; see the log"]


@pytest.mark.parametrize(
    ("error", "expected_delays"),
    [(InputError("no file"), [5, 10, 20, 40, 80, 160, 300, 300]), (StateError("damaged"), [float("inf")])],
)
def test_restarts_back_off_and_never_follow_a_state_error(monkeypatch, error, expected_delays):
    stop_event = threading.Event()
    thread = create_failing_thread(error, stop_event)
    delays = []

    def record_delay(delay_seconds, _):
        delays.append(delay_seconds)
        if len(delays) == len(expected_delays):
            stop_event.set()

    monkeypatch.setattr(thread, "_wait_for_restart", record_delay)
    thread.run()
    assert delays == expected_delays


def test_admin_client_is_shared_by_equal_credentials_until_it_fails():
    pool = AdminPool()

    def acquire_handle(password, error=None, **overrides):
        sasl = {"mechanism": "PLAIN", "username": "user", "password": password}
        settings = parse_config({"kafka": {"sasl": sasl, **overrides}}).kafka
        return pool.acquire_handle(settings, lambda: AdminHandle(None), Mock(side_effect=error))

    first_handle = acquire_handle("a")
    assert acquire_handle("a", group="other") is first_handle
    assert acquire_handle("b") is not first_handle
    replacement = acquire_handle("a", RetriableKafkaError)
    assert acquire_handle("a") is replacement is not first_handle
    weak_replacement = weakref.ref(replacement)
    del replacement
    assert weak_replacement() is None


def test_failed_monitor_is_listed_first_and_recovers_beside_the_others(broker, client, unique_name, tmp_path):
    fraud, churn, broken = (f"{unique_name}-{suffix}" for suffix in ("fraud", "churn", "broken"))
    config_path = tmp_path / "fleet.toml"
    config_path.write_text(f"""
        kafka = {{ bootstrap_servers = "{broker}", client = "{client}", start = "earliest" }}
        topics.events = "{unique_name}"
        monitor = [
            {{ name = "{fraud}", topics.filter.model = "fraud" }},
            {{ name = "{churn}", topics.filter.model = "churn" }},
            {{ name = "{broken}", topics.events = "{broken}" }},
        ]
    """)
    configs = load_configs([config_path])
    connect = partial(connect_cluster, admin_pool=AdminPool())
    stop_event = threading.Event()
    context = ProcessContext(lambda _: None, connect, stop_event, RestartPolicy(2, 2))
    threads = [MonitorThread(config, MonitorObserver(config.name), context) for config in configs]

    def get_event_counts():
        statuses = [thread.observer.snapshot.status for thread in threads]
        return [status and status.counters["events"] for status in statuses]

    def read_status(options=""):
        return json.loads(run_command(f"status --config {config_path} --json {options}").stdout)

    with closing(connect(configs[0])) as cluster, ThreadPoolExecutor() as executor:
        create_missing_topics(cluster, [TopicSpec(unique_name, 1, {})])
        events = [{"model": "churn" if index % 4 else "fraud", "x": index} for index in range(40)]
        cluster.send_records(KafkaRecord(unique_name, None, json.dumps(event).encode()) for event in events)
        supervisor = executor.submit(supervise_threads, threads, stop_event)
        try:
            wait_until(lambda: get_event_counts() == [10, 30, None] and threads[2].error)
            entries = read_status()["monitors"]
            assert [(entry["name"], entry["condition"], entry.get("events")) for entry in entries] == [
                (broken, "failed", None),
                (churn, "warming_up", 30),
                (fraud, "warming_up", 10),
            ]
            assert f"there is no topic {broken}" in entries[0]["detail"]
            assert (
                "3 monitors: 1 failed, 2 warming up" in run_command(f"status --config {config_path}").stdout
            )

            create_missing_topics(cluster, [TopicSpec(broken, 1, {})])
            wait_until(lambda: threads[2].observer.snapshot.is_ready)
            assert threads[2].observer.snapshot.failure is None
            assert not read_status(f"--monitor {broken}").keys() & {"failure", "condition", "monitors"}
            assert get_event_counts() == [10, 30, 0]
        finally:
            stop_event.set()
        supervisor.result()
