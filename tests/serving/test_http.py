"""The HTTP server: probes, Prometheus metrics, the live report and its history, and binding."""

import json
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from streamdrift.config import parse_config
from streamdrift.errors import InputError
from streamdrift.serving import prometheus
from streamdrift.serving.history import OutputHistory
from streamdrift.serving.observer import IngestCounts
from streamdrift.serving.sidecar import Sidecar
from testkit.loopback_http import send_http_request
from tests.serving.builders import (
    BASE_TIME,
    EMPTY_METRICS,
    MARKUP_INJECTION_TEXT,
    make_incident,
    make_incident_message,
    make_resolved_message,
    make_status,
)


def make_config(name="loans", listen="127.0.0.1:0"):
    return parse_config({"name": name, "http": {"listen": listen} if listen else {}})


@pytest.fixture
def running_monitor(monkeypatch):
    """The observer and the base URL of a running monitor, with the report's cache disabled."""
    monkeypatch.setattr("streamdrift.serving.pages._MAX_RENDER_TIME_FRACTION", float("inf"))
    with Sidecar([make_config()]) as sidecar:
        yield sidecar.get_observer("loans"), sidecar.monitor_urls["loans"]


def scrape_metrics(base_url):
    """Return each sample's value, by its short name followed by its label values except the monitor's."""
    _, text = send_http_request(base_url, "/metrics")
    values = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            label_values = [value for name, value in sorted(sample.labels.items()) if name != "monitor"]
            values[sample.name.removeprefix("streamdrift_"), *label_values] = sample.value
    return values


def get_probe_statuses(base_url):
    return send_http_request(base_url, "/healthz")[0], send_http_request(base_url, "/readyz")[0]


def test_probes_reflect_the_heartbeat(running_monitor, monkeypatch):
    observer, base_url = running_monitor
    assert get_probe_statuses(base_url) == (200, 503)
    observer.record_heartbeat(True)
    assert get_probe_statuses(base_url) == (200, 200)
    monkeypatch.setattr("streamdrift.serving.monitor_observer.HEARTBEAT_TIMEOUT_SECONDS", 0)
    assert send_http_request(base_url, "/healthz") == (503, "stuck: loans\n")
    assert send_http_request(base_url, "/readyz")[0] == 503


def test_lasting_problem_fails_health_and_readiness_but_not_liveness(running_monitor, monkeypatch):
    observer, base_url = running_monitor
    observer.record_heartbeat(False, "the first error")
    problem_start_seconds = observer.snapshot.problem_start_seconds
    observer.record_heartbeat(False, "cannot reach http://user:password@registry")
    expected_suffix = "loans (cannot reach http://***@registry)\n"
    assert observer.snapshot.problem_start_seconds == problem_start_seconds
    assert send_http_request(base_url, "/readyz") == (503, f"not ready: {expected_suffix}")
    assert send_http_request(base_url, "/healthz")[0] == 200
    monkeypatch.setattr("streamdrift.serving.monitor_observer.PROBLEM_TIMEOUT_SECONDS", 0)
    assert send_http_request(base_url, "/healthz") == (503, f"stuck: {expected_suffix}")
    assert send_http_request(base_url, "/livez")[0] == 200
    observer.record_heartbeat(True)
    assert get_probe_statuses(base_url) == (200, 200)


def test_metrics_accumulate_the_reported_counts(running_monitor):
    observer, base_url = running_monitor
    assert scrape_metrics(base_url)["unused_total", "rejected", "events"] == 0
    observer.record_ingest_counts(IngestCounts("events/0", 100, rejected_count=2))
    observer.record_ingest_counts(IngestCounts("events/1", 50, rejected_count=1, invalid_timestamp_count=4))
    observer.record_ingest_counts(IngestCounts("labels/0", 9, skipped_counts={"deleted": 3}))
    observer.record_lag({"events/0": 7, "events/1": 1})
    observer.record_lag({"events/0": 5})
    status = make_status(
        make_incident(),
        drift_scores={MARKUP_INJECTION_TEXT: 1.5},
        counters={"events": 150, "labels": 6, "joined": 3},
    )
    observer.handle_commit([make_incident_message()], EMPTY_METRICS, status, ())
    expected = {
        ("records_total", "events"): 150,
        ("unused_total", "rejected", "events"): 3,
        ("unused_total", "stray", "events"): 4,
        ("unused_total", "late", "events"): 0,
        ("unused_total", "deleted", "labels"): 3,
        ("lag_records", "events", "0"): 5,
        ("lag_records", "events", "1"): None,
        ("join_coverage_ratio",): 0.02,
        ("label_match_ratio",): 0.5,
        ("drift_score", MARKUP_INJECTION_TEXT): 1.5,
        ("open_incidents", "covariate", "warning"): 1,
        ("open_incidents", "schema", "critical"): 0,
        ("messages_total", "streamdrift.incident.opened"): 1,
        ("watermark_timestamp_seconds", "features"): BASE_TIME / 1e6,
        ("judge",): 1,
    }
    samples = scrape_metrics(base_url)
    assert {key: samples.get(key) for key in expected} == expected


def test_non_leader_exposes_no_model_status(running_monitor):
    observer, base_url = running_monitor
    observer.record_heartbeat(True)
    observer.handle_commit(
        [make_incident_message()],
        EMPTY_METRICS,
        make_status(make_incident(), drift_scores={"income": 2.0}),
        (),
    )
    observer.handle_leadership_change(None)
    observer.record_heartbeat(True)
    assert not {"open_incidents", "drift_score", "phase"} & {key[0] for key in scrape_metrics(base_url)}
    assert "not the leader" in send_http_request(base_url, "/")[1]
    assert json.loads(send_http_request(base_url, "/status")[1])["loans"]["status"] is None


def test_number_of_series_is_bounded(running_monitor):
    observer, base_url = running_monitor
    observer.handle_leadership_change(make_status())
    initial_series_count = len(scrape_metrics(base_url))
    observer.handle_leadership_change(
        make_status(
            *(make_incident(str(n)) for n in range(300)), drift_scores={f"f{n}": n for n in range(3000)}
        )
    )
    samples = scrape_metrics(base_url)
    assert len(samples) == initial_series_count + prometheus.MAX_DRIFT_SCORE_SERIES
    assert samples["drift_score", "f2999"] == 2999


def test_report_after_a_restart_has_open_incidents_and_the_stored_history(running_monitor):
    observer, base_url = running_monitor
    observer.record_heartbeat(True)
    observer.handle_leadership_change(make_status(make_incident("open", summary=MARKUP_INJECTION_TEXT)))
    messages = [make_incident_message("resolved"), make_resolved_message("resolved")]
    observer.record_history(OutputHistory().add_output(messages, EMPTY_METRICS))
    status_code, page = send_http_request(base_url, "/")
    assert status_code == 200
    assert "&lt;script&gt;alert(1)" in page
    assert "<script>alert(1)" not in page
    assert "resolved: income rose" in page


def test_report_shows_its_age_while_the_worker_is_blocked(running_monitor, monkeypatch):
    observer, base_url = running_monitor
    observer.handle_leadership_change(make_status())
    observer.record_heartbeat(True)
    assert (
        "This is the last known state, from"
        not in send_http_request(base_url, "/?range=day")[1].split("<script")[0]
    )
    monkeypatch.setattr("streamdrift.serving.monitor_observer.MAX_STATUS_AGE_SECONDS", 0)
    page = send_http_request(base_url, "/")[1]
    assert "<h1>Recent events have not been evaluated</h1>" in page
    assert "This is the last known state, from" in page.split("<script")[0]


def test_server_is_read_only(running_monitor):
    _, base_url = running_monitor
    assert send_http_request(base_url, "/", "POST")[0] == 501
    assert send_http_request(base_url, "/streamdrift.toml")[0] == 404
    assert send_http_request(base_url, "/metrics", "HEAD") == (200, "")


def test_loopback_server_serves_only_probes_to_another_host_name(running_monitor):
    _, base_url = running_monitor
    for path, expected_status in (("/", 403), ("/metrics", 403), ("/healthz", 200)):
        assert send_http_request(base_url, path, Host="other.example")[0] == expected_status
    assert send_http_request(base_url, "/", Host="localhost:9464")[0] == 200


def test_monitors_in_one_process_use_one_server():
    with Sidecar([make_config("a"), make_config("b")]) as sidecar:
        (base_url,) = set(sidecar.monitor_urls.values())
        sidecar.get_observer("a").record_heartbeat(True)
        sidecar.get_observer("a").handle_leadership_change(make_status(make_incident()))
        assert send_http_request(base_url, "/readyz") == (503, "not ready: b\n")
        assert 'href="?monitor=a"' in send_http_request(base_url, "/")[1]
        assert "i1: income rose" in send_http_request(base_url, "/?monitor=a")[1]
        assert send_http_request(base_url, "/metrics")[1].count("streamdrift_ready{") == 2


def test_instances_with_the_default_address_get_distinct_loopback_ports():
    with ExitStack() as stack:
        sidecars = [stack.enter_context(Sidecar([make_config(listen=None)])) for _ in range(3)]
        base_urls = {sidecar.monitor_urls["loans"] for sidecar in sidecars}
    assert len(base_urls) == 3
    assert all(base_url.startswith("http://127.0.0.1:") for base_url in base_urls)


def test_explicit_address_in_use_raises_an_input_error(running_monitor):
    used_address = running_monitor[1].removeprefix("http://")
    with (
        pytest.raises(InputError, match=f"cannot listen on {used_address}.*http.listen"),
        Sidecar([make_config(listen=used_address)]),
    ):
        pass


@pytest.mark.parametrize("listen", ["9464", ":9464", "localhost", "127.0.0.1:99999", "http://127.0.0.1:1"])
def test_address_requires_a_host_and_a_port(listen):
    with pytest.raises(InputError, match=r"http\.listen"):
        make_config(listen=listen)
