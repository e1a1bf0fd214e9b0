"""Webhook payloads, retries and secrecy of the URL, against a mock receiver."""

import base64
import json
import logging
import shlex
import threading
from contextlib import closing, contextmanager
from datetime import datetime

import pytest

from streamdrift.config import load_config, parse_config
from streamdrift.errors import InputError
from streamdrift.incidents.incident import Evidence, Impact
from streamdrift.serving import webhook
from streamdrift.serving.sidecar import Sidecar
from testkit.loopback_http import MockWebhookServer, wait_until
from tests.serving.builders import (
    EMPTY_METRICS,
    MARKUP_INJECTION_TEXT,
    make_incident,
    make_incident_message,
    make_resolved_message,
    make_retrain_message,
    make_status,
)


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setattr(webhook, "RETRY_DELAYS_SECONDS", (0, 0, 0))
    with closing(MockWebhookServer()) as server:
        yield server


@contextmanager
def start_webhook(**settings):
    """Yield the observer of a monitor with these ``[webhook]`` settings."""
    config = parse_config({"name": "loans", "http": {"listen": "off"}, "webhook": settings})
    with Sidecar([config]) as sidecar:
        yield sidecar.get_observer("loans")


def commit_messages(observer, *messages):
    observer.handle_commit(messages, EMPTY_METRICS, make_status(), ())


def test_slack_payload_has_user_data_as_plain_text(receiver):
    with start_webhook(url=receiver.url) as observer:
        commit_messages(
            observer,
            make_incident_message(summary=MARKUP_INJECTION_TEXT + "x" * 5000),
            make_retrain_message(),
        )
        incident_payload = receiver.wait_for_body()
        retrain_payload = receiver.wait_for_body()
    assert "&lt;!channel&gt;" in incident_payload["text"]
    assert "<" not in incident_payload["text"]
    blocks = [block["text"] for block in incident_payload["blocks"]]
    assert all(block["type"] == "plain_text" and 0 < len(block["text"]) <= 3000 for block in blocks)
    assert blocks[1]["text"].startswith(MARKUP_INJECTION_TEXT)
    assert "retraining requested (recent_only)" in retrain_payload["text"]


def test_alertmanager_alert_fires_and_resolves_with_the_same_labels(receiver):
    with start_webhook(url=receiver.url + "/api/v2/alerts") as observer:
        commit_messages(
            observer, make_incident_message(summary=MARKUP_INJECTION_TEXT), make_resolved_message()
        )
        (firing,) = receiver.wait_for_body()
        (resolved,) = receiver.wait_for_body()
    assert firing["labels"] == resolved["labels"]
    assert firing["annotations"]["summary"] == MARKUP_INJECTION_TEXT
    ttls = [
        datetime.fromisoformat(alert["endsAt"]) - datetime.fromisoformat(alert["startsAt"])
        for alert in (firing, resolved)
    ]
    assert ttls[0].total_seconds() > 3 * webhook.RESEND_INTERVAL_SECONDS
    assert ttls[1].total_seconds() == 0


def test_new_leader_keeps_open_incidents_firing(receiver, monkeypatch):
    monkeypatch.setattr(webhook, "RESEND_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr("streamdrift.serving.notification_policy.CATCH_UP_WINDOW_SECONDS", 0)
    with start_webhook(url=receiver.url, format="alertmanager") as observer:
        observer.handle_leadership_change(make_status(make_incident("a"), make_incident("b")))
        observer.record_heartbeat(True)
        for _ in range(2):
            assert [alert["labels"]["incident"] for alert in receiver.wait_for_body()] == ["a", "b"]


def test_deferred_backfill_is_posted_after_catching_up(receiver, monkeypatch):
    monkeypatch.setattr("streamdrift.serving.notification_policy.CATCH_UP_WINDOW_SECONDS", 0)
    with start_webhook(url=receiver.url, format="cloudevents") as observer:
        messages = [
            make_incident_message("resolved"),
            make_incident_message("open"),
            make_resolved_message("resolved"),
        ]
        observer.handle_commit(
            messages, EMPTY_METRICS, make_status(make_incident("open")), {m.id for m in messages}
        )
        observer.record_heartbeat(True)
        assert receiver.wait_for_body() == make_incident_message("open").to_dict()
    assert receiver.received_requests.empty()


@pytest.mark.parametrize(
    ("statuses", "retry_count", "failure_count"),
    [([503, 429], 2, 0), ([500] * 4, 3, 1), ([404], 0, 1), ([302], 0, 1)],
)
def test_only_transient_failures_are_retried_and_order_is_preserved(
    receiver, statuses, retry_count, failure_count
):
    receiver.response_statuses = list(statuses)
    with start_webhook(url=receiver.url, format="cloudevents") as observer:
        commit_messages(observer, make_incident_message("a"), make_incident_message("b"))
        subjects = [receiver.wait_for_body()["subject"] for _ in range(retry_count + 2)]
        assert subjects == ["a"] * (retry_count + 1) + ["b"]
    assert observer.webhook.outcome_counts == {
        "delivered": 2 - failure_count,
        "retried": retry_count,
        "failed": failure_count,
        "dropped": 0,
    }


def test_blocked_receiver_does_not_block_commits_and_the_oldest_messages_are_dropped(receiver, monkeypatch):
    monkeypatch.setattr(webhook, "MAX_QUEUED_MESSAGES", 3)
    receiver.responses_enabled.clear()
    with start_webhook(url=receiver.url, format="cloudevents") as observer:
        commit_messages(observer, make_incident_message("first"))
        receiver.wait_for_body()
        commit_messages(observer, *(make_incident_message(str(index)) for index in range(10)))
        assert observer.webhook.outcome_counts["dropped"] == 7
        receiver.responses_enabled.set()
        assert [receiver.wait_for_body()["subject"] for _ in range(3)] == ["7", "8", "9"]


def test_url_is_never_logged(receiver, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    url = receiver.url.replace("://", "://bot:p%40ss@") + "/services/T0KEN"
    url_file = tmp_path / "url"
    url_file.write_text(url + "\n")
    receiver.response_statuses = [500, 403]
    with start_webhook(url_file=str(url_file)) as observer:
        commit_messages(observer, make_incident_message())
        receiver.wait_for_body()
        wait_until(lambda: observer.webhook.outcome_counts["failed"] == 1)
        receiver.close()
        commit_messages(observer, make_incident_message())
        wait_until(lambda: observer.webhook.outcome_counts["failed"] == 2)
    assert receiver.last_headers["Authorization"] == "Basic " + base64.b64encode(b"bot:p@ss").decode()
    assert {record.cause for record in caplog.records} == {
        "HTTP status 500",
        "HTTP status 403",
        "Connection refused",
    }
    assert "T0KEN" not in json.dumps([vars(record) for record in caplog.records], default=str)
    assert "T0KEN" not in repr(parse_config({"webhook": {"url": url}}))


@pytest.mark.parametrize(
    "url", ["hooks/T0KEN", "file:///T0KEN", "http://127.0.0.1:T0KEN", "http://127.0.0.1/a T0KEN"]
)
def test_invalid_url_is_rejected_without_being_shown(url, tmp_path):
    url_file = tmp_path / "url"
    url_file.write_text(url)
    for settings in ({"url": url}, {"url_file": str(url_file)}):
        with pytest.raises(InputError, match=r"webhook\.url") as error_info:
            Sidecar([parse_config({"webhook": settings})])
        assert "T0KEN" not in str(error_info.value)


def test_each_webhook_has_its_own_filter_and_a_blocked_one_delays_no_other(receiver):
    with closing(MockWebhookServer()) as blocked:
        blocked.responses_enabled.clear()
        entries = [
            {"url": blocked.url, "format": "cloudevents", "kinds": ["covariate"]},
            {"url": receiver.url, "format": "cloudevents", "min_severity": "critical"},
        ]
        with Sidecar(
            [parse_config({"name": "loans", "http": {"listen": "off"}, "webhook": entries})]
        ) as sidecar:
            messages = (
                make_incident_message("a"),
                make_incident_message("b", kind="schema", severity="critical"),
            )
            commit_messages(sidecar.get_observer("loans"), *messages)
            assert [server.wait_for_body()["subject"] for server in (blocked, receiver)] == ["a", "b"]
            blocked.responses_enabled.set()
        assert blocked.received_requests.empty() and receiver.received_requests.empty()


def test_slack_message_has_the_impact_slice_link_and_quoted_commands(receiver, tmp_path):
    path = tmp_path / "ada's $HOME.toml"
    path.write_text(
        f'http.listen = "127.0.0.1:0"\nwebhook.url = "{receiver.url}"\n[[monitor]]\nname = "loans"'
    )
    with Sidecar([load_config(path)]) as sidecar:
        commit_messages(
            sidecar.get_observer("loans"),
            make_incident_message(
                segment="app=a3", impact=Impact(0.2, 0.5), evidence=(Evidence("ks", "income", 0.2, 100),)
            ),
            make_incident_message("i2", evidence=(Evidence("rule", "age", 0.1, 10),)),
        )
        lines = [block["text"]["text"] for block in receiver.wait_for_body()["blocks"]]
        rule_text = receiver.wait_for_body()["text"]
    assert lines[2:4] == ["Impact: 20% of events; 50% of the features' importance", "Slice: app=a3"]
    assert [shlex.split(line.partition(": ")[2]) for line in lines[4:6]] == [
        ["streamdrift", action, "i1", "--config", str(path), "--monitor", "loans"]
        for action in ("ack", "accept")
    ]
    assert lines[6] == f"<{sidecar.monitor_urls['loans']}/?monitor=loans#incident-i1|Open the incident>"
    assert "streamdrift ack i2" in rule_text
    assert "streamdrift accept" not in rule_text


def test_idle_webhook_has_no_thread(receiver):
    def has_webhook_thread():
        return any(
            thread.name == "webhook" and thread not in earlier_threads for thread in threading.enumerate()
        )

    earlier_threads = threading.enumerate()
    with start_webhook(url=receiver.url) as observer:
        assert not has_webhook_thread()
        for incident_id in ("i1", "i2"):
            commit_messages(observer, make_incident_message(incident_id))
            assert incident_id in receiver.wait_for_body()["text"]
            wait_until(lambda: not has_webhook_thread())
