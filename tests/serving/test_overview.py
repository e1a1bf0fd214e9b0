"""The overview page, and a failed monitor in the probes and metrics."""

import json
import re

import pytest

from streamdrift.serving.monitor_observer import MonitorObserver
from streamdrift.serving.overview import render_overview
from streamdrift.serving.server import MonitorHttpServer
from tests.browser import launch_chromium
from tests.serving.builders import MARKUP_INJECTION_TEXT, make_incident, make_status

LONG_NAME = "n" * 200


def create_leader(name, status):
    observer = MonitorObserver(name)
    observer.handle_leadership_change(status)
    observer.record_heartbeat(True)
    return observer


@pytest.fixture
def monitors():
    failed = MonitorObserver("failed")
    failed.record_failure(MARKUP_INJECTION_TEXT)
    stalled = create_leader("stalled", make_status())
    stalled.record_heartbeat(False, "the broker is unreachable")
    follower = MonitorObserver("follower")
    follower.record_status_source(lambda: make_status(make_incident(severity="critical")))
    follower.record_heartbeat(True)
    return [
        create_leader(LONG_NAME, make_status()),
        create_leader("warming", make_status(make_incident(severity="info"), phase="warming_up")),
        create_leader("silenced", make_status(make_incident(silenced=True))),
        create_leader("warning", make_status(make_incident(summary=MARKUP_INJECTION_TEXT))),
        MonitorObserver("starting"),
        follower,
        stalled,
        failed,
    ]


def test_monitors_are_listed_worst_first(monitors):
    html = render_overview(monitors)
    assert re.findall(r'<li class="(\w+)">\s*<h2><a href="\?monitor=(\w+)"', html) == [
        ("failed", "failed"),
        ("stalled", "stalled"),
        ("critical", "follower"),
        ("warning", "warning"),
        ("warning", "silenced"),
        ("not_started", "starting"),
        ("warming_up", "warming"),
        ("ok", LONG_NAME),
    ]
    assert "<script" not in html


def test_failure_is_shown_until_the_monitor_is_ready():
    failed = MonitorObserver("a")
    failed.record_failure("there is no topic")
    with MonitorHttpServer("127.0.0.1", 0, [failed, create_leader("b", make_status())]) as server:

        def get_response(target):
            response = server.build_response(target, "localhost", "")
            return response.status, response.body.decode()

        failed.record_heartbeat(False, "waiting for the consumer group")
        assert get_response("/healthz") == (503, "stuck: a (failed: there is no topic)\n")
        targets = ("/livez", "/readyz", "/readyz?monitor=b", "/readyz?monitor=c")
        assert [get_response(target)[0] for target in targets] == [200, 503, 200, 404]
        assert json.loads(get_response("/status")[1])["a"]["failure"] == "there is no topic"
        assert 'streamdrift_failed{monitor="a"} 1.0' in get_response("/metrics")[1]
        failed.record_heartbeat(True)
        assert get_response("/healthz")[0] == 200
        assert 'streamdrift_failed{monitor="a"} 0.0' in get_response("/metrics")[1]


@pytest.mark.slow
def test_overview_fits_a_phone_and_shows_markup_as_text(monitors):
    with launch_chromium() as browser:
        page = browser.new_page(viewport={"width": 390, "height": 800}, offline=True)
        page.set_content(render_overview(monitors))
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert "<script>alert(1)</script>" in page.locator("li.failed").inner_text()
