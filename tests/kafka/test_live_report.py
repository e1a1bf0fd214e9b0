"""The live report of real workers on the in-memory broker: restarts, backlogs and outages."""

import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from streamdrift.kafka.backlog_tracker import BacklogTracker
from streamdrift.kafka.clients.client import Partition, RetriableKafkaError
from streamdrift.serving.monitor_observer import MonitorObserver
from streamdrift.serving.pages import LiveReportPage
from streamdrift.serving.server import bind_server
from streamdrift.times import SECOND
from tests.browser import launch_chromium, open_page
from tests.kafka.memory_broker import MemoryCluster
from tests.kafka.scenario import MONITOR_NAME, build_scenario

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def disable_wall_clock_limits(monkeypatch):
    """The simulated workers send no heartbeat while the test inspects the page."""
    for name in ("MAX_STATUS_AGE_SECONDS", "HEARTBEAT_TIMEOUT_SECONDS", "PROBLEM_TIMEOUT_SECONDS"):
        monkeypatch.setattr(f"streamdrift.serving.monitor_observer.{name}", float("inf"))


@pytest.fixture
def scenario():
    return build_scenario(is_short=True)


def start_observed_instance(simulation):
    observer = MonitorObserver(MONITOR_NAME)
    simulation.start_instance(observer)
    return observer


def render_page(observer, range_name=""):
    return LiveReportPage(observer).render_html(range_name)


def get_banner_text(html):
    return " ".join(re.sub("<.*?>", "", re.search(r'<p id="live-state".*?</p>', html, re.S)[0]).split())


@contextmanager
def serve_page(observer, address="127.0.0.1:0"):
    server = bind_server(address, [observer])
    server.start()
    try:
        yield server.url
    finally:
        server.stop()


def test_new_leader_serves_the_same_page_after_crashes(scenario):
    simulation = scenario.create_simulation()
    simulation.fault_rate = 0.05
    for records in scenario.split_records(15):
        simulation.send_records(records)
        if not simulation.running_instances:
            simulation.start_instance()
        simulation.run_for(8)
    assert simulation.fault_counts
    simulation.fault_rate = 0
    simulation.stop_all_instances()
    observers = [start_observed_instance(simulation) for _ in range(2)]
    simulation.run_until(lambda: scenario.is_fully_consumed(simulation))
    simulation.run_for(60)
    observers_by_role = {observer.snapshot.status is not None: observer for observer in observers}
    leader, follower = observers_by_role[True], observers_by_role[False]
    expected_html = render_page(leader)
    assert all(f'data-chart="{key}"' in expected_html for key in ("traffic", "drift-scores", "performance"))
    assert "not the leader" in render_page(follower)
    stored_messages = leader.snapshot.history.list_messages(MONITOR_NAME, leader.snapshot.status)
    assert sorted((message["subject"], message["time"]) for message in stored_messages) == sorted(
        (message["subject"], message["time"]) for message in simulation.read_published_messages()
    )

    simulation.running_instances[observers.index(leader)].is_stopping = True
    simulation.run_for(30)
    assert render_page(follower) == expected_html
    assert render_page(follower, "day") != expected_html


def test_page_reads_starting_catching_up_live_and_last_known(scenario, monkeypatch):
    simulation = scenario.create_simulation()
    simulation.broker.fetch_sizes = [5]
    backlog, *later_parts = scenario.split_records(12)
    simulation.send_records(backlog)
    observer = start_observed_instance(simulation)
    assert "The sidecar is starting" in render_page(observer)
    while not observer.snapshot.is_ready:
        simulation.run_for(0.001)
    html = render_page(observer)
    lag = int(re.match(r"catching up Lag: ([\d,]+) unread", get_banner_text(html))[1].replace(",", ""))
    assert lag > len(backlog) / 2
    assert "<h1>The sidecar is catching up</h1>" in html

    simulation.broker.fetch_sizes = [1000]
    while not (observer.snapshot.status.open_incidents and observer.snapshot.history.metrics.blocks):
        simulation.send_records(later_parts.pop(0))
        simulation.run_for(4)
    simulation.run_for(20)
    live_html = render_page(observer)
    assert get_banner_text(live_html).startswith("live Lag: 0 unread records.")
    open_incidents = observer.snapshot.status.open_incidents
    assert open_incidents

    def raise_unreachable(*_):
        raise RetriableKafkaError("the broker is unreachable")

    monkeypatch.setattr(MemoryCluster, "get_topic_ids", raise_unreachable)
    simulation.run_for(10)
    html = render_page(observer)
    assert re.search(r"the broker is unreachable\. This is the last known state, from \d+ s ago", html)
    assert html.count("open (last known)") == len(open_incidents)
    chart_data_pattern = re.compile(r'id="chart-data">(.*?)</script>')
    assert '"kind":"lines"' in chart_data_pattern.search(html)[1]
    assert chart_data_pattern.search(html)[1] == chart_data_pattern.search(live_html)[1]


def test_unread_records_of_a_busy_topic_are_a_backlog_only_when_they_grow_old():
    partition = Partition("events", 0)
    tracker = BacklogTracker(10 * SECOND)

    def is_catching_up(second, position):
        backlog = tracker.update_offsets({partition: position}, {partition: 1000 * second}, second * SECOND)
        assert backlog.record_count == 1000 * second - position
        return backlog.is_catching_up

    assert is_catching_up(100, 0)
    assert not any(is_catching_up(second, 1000 * second - 900) for second in range(102, 130, 2))
    assert [is_catching_up(second, 127_100) for second in (130, 140)] == [False, True]


def test_browser_keeps_the_page_and_its_view_through_a_restart(scenario):
    simulation = scenario.create_simulation()
    simulation.send_records(scenario.traffic.records)
    observer = start_observed_instance(simulation)
    simulation.run_until(lambda: scenario.is_fully_consumed(simulation))
    simulation.run_for(30)
    server = bind_server("127.0.0.1:0", [observer])
    server.start()

    def read_view(page):
        return {
            "text": page.locator("body").inner_text(),
            "scroll_offset": page.evaluate("Math.round(scrollY)"),
            "metric": page.locator("#performance select").first.input_value(),
            "charts": page.locator("[data-time-axis]").evaluate_all(
                "charts => charts.map(chart => [chart.layout.xaxis.range, chart.data.map(t => t.z ?? t.y)])"
            ),
        }

    with (
        launch_chromium() as browser,
        open_page(browser, f"{server.url}/", expected_errors=("ERR_CONNECTION_REFUSED",)) as page,
    ):
        page.locator("details[id^=incident-] summary").first.click()
        page.locator("details[open] [data-zoom-incident]").click()
        page.locator("#performance select").first.select_option(label="Brier score")
        expect(page.locator("details[open] [data-chart]:not([data-state=drawn])")).to_have_count(0)
        page.evaluate("document.getElementById('features').scrollIntoView()")
        expected_view = read_view(page)
        assert expected_view["scroll_offset"] > 500

        server.stop()
        simulation.stop_all_instances()
        page.clock.install()
        page.keyboard.press("Shift")  # restarts the reload timer on the installed clock
        page.clock.fast_forward(31_000)
        expect(page.locator("#connection-error")).to_contain_text("This is the last known state")

        observer = start_observed_instance(simulation)
        simulation.run_for(30)
        with serve_page(observer, server.url.removeprefix("http://")):
            with page.expect_navigation():
                page.clock.fast_forward(31_000)
            page.locator("body[data-state=drawn]").wait_for()
            assert read_view(page) == expected_view
