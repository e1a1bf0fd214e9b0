"""What the report shows of an incident and of a retrain signal, and how a reader navigates it."""

import copy
import html
import re

import pytest
from playwright.sync_api import expect

from streamdrift.report.page import render_report
from tests.browser import launch_chromium, open_page
from tests.report.builders import make_incident_message, make_metric_table, make_retrain_message, make_summary

LONG_FEATURE_NAME = (
    "customer_profile_aggregates_v2_" + "rolling_chargeback_ratio" + "_over_the_last_ninety_days" * 2
)
FEATURES = [*(f"feature_{index}" for index in range(30)), LONG_FEATURE_NAME]
CAUSE_ID = f"incident-{1:016x}"
EFFECT_ID = f"incident-{2:016x}"


def revise_message(message, time, **changes):
    revised = copy.deepcopy(message) | {"time": time}
    revised["data"] |= changes | {"revision": message["data"]["revision"] + 1}
    return revised


@pytest.fixture(scope="module")
def report_html():
    cause = make_incident_message(1, feature=LONG_FEATURE_NAME)
    escalated = revise_message(cause, "2025-01-21T05:00:00Z", severity="critical", summary="it doubled")
    acknowledged = revise_message(
        escalated,
        "2025-01-21T06:00:00Z",
        acknowledged={"by": "ana", "at": "2025-01-21T06:00:00Z", "comment": "ticket 7"},
        silenced=True,
        examples=[{"id": "a-1042", "topic": "loans.events", "partition": 0, "offset": 18211}],
        impact={"share": 0.41, "importance": None, "prediction_change": -0.27},
    )
    effect = make_incident_message(2, "concept", day=22)
    effect["data"]["related"] = [cause["subject"]]
    settled = make_incident_message(3, day=15, resolved=True)
    settled["data"]["settled"] = True
    signal = make_retrain_message(effect)
    signal["data"] |= {
        "strategy": "recency_weighted",
        "half_life_seconds": 3 * 86_400,
        "exclude": [{"from": "2025-01-23T00:10:00Z", "to": "2025-01-23T00:20:00Z"}],
        "expected_gain": {"value": 0.12, "low": 0.08, "high": 0.16},
    }
    messages = [settled, cause, escalated, acknowledged, effect, signal]
    return render_report("loans", messages, make_metric_table(FEATURES[::-1], 30, 28), make_summary(FEATURES))


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def report_path(report_html, tmp_path):
    path = tmp_path / "report.html"
    path.write_text(report_html, encoding="utf-8")
    return path


def get_element_text(report_html, tag, element_id):
    markup = re.search(rf'<{tag}[^>]* id="{element_id}".*?</{tag}>', report_html, re.S)[0]
    return " ".join(html.unescape(re.sub("<.*?>", " ", markup)).split())


def test_incident_shows_its_state_history_slice_examples_and_impact(report_html):
    text = get_element_text(report_html, "details", CAUSE_ID)
    for expected_text in (
        "open, acknowledged, silenced",
        "by ana at 2025-01-21 06:00: ticket 7",
        "figures are as of 2025-01-21 05:00",
        "2025-01-21 01:00 opened as covariate, warning",
        "2025-01-21 05:00 now critical : it doubled",
        "2025-01-21 06:00 acknowledged by ana, silenced",
        f"Slice region={LONG_FEATURE_NAME}",
        "id a-1042 , topic loans.events , partition 0 , offset 18211",
        "41% of the events since the onset",
        "predictions changed by -0.27",
        "Explains concept of 2025-01-23 01:00",
    ):
        assert expected_text in text
    assert "importance" not in text
    effect_text = get_element_text(report_html, "details", EFFECT_ID)
    assert "Explained by covariate of 2025-01-21 01:00" in effect_text
    assert "Impact not measured" in effect_text
    assert "Settled 2025-01-17 00:00" in get_element_text(report_html, "details", f"incident-{3:016x}")


def test_resolved_warning_is_listed_before_later_minor_changes():
    messages = [
        make_incident_message(1, day=15, resolved=True),
        make_incident_message(2, day=20, resolved=True, severity="info"),
        make_incident_message(3, day=17, resolved=True),
    ]
    report_html = render_report("loans", messages, make_metric_table(["income"], 0), make_summary())
    assert re.findall(r'id="incident-0+(\d)"', report_html) == ["3", "1", "2"]


def test_verdict_has_the_complete_retraining_step(report_html):
    text = get_element_text(report_html, "section", "health-summary")
    for expected_text in (
        "Strategy recency_weighted",
        "1,200 labelled rows from 2025-01-23 00:00 to 2025-01-23 01:00",
        "Exclude 2025-01-23 00:10 to 2025-01-23 00:20",
        "Half-life 3 days",
        "Expected gain 12.0% of the current model's loss (90% interval: 8.0% to 16.0%)",
        "Signalled 2025-01-23 01:00; its figures are from the labels known by then",
    ):
        assert expected_text in text
    assert "on 2,000 labelled predictions since 2025-01-28 12:00" in report_html


@pytest.mark.slow
def test_links_open_incidents_and_time_charts_zoom_together(browser, report_path):
    with open_page(browser, f"{report_path.as_uri()}#{CAUSE_ID}") as page:
        expect(page.locator(f"#{CAUSE_ID} > div")).to_be_in_viewport()
        page.locator(f"#{CAUSE_ID} a[href='#{EFFECT_ID}']").click()
        expect(page.locator(f"#{EFFECT_ID} a[href='#{CAUSE_ID}']")).to_be_in_viewport()
        expect(page.locator("details[open] [data-chart]:not([data-state=drawn])")).to_have_count(0)

        def read_axis_ranges():
            ranges = page.locator("[data-time-axis]").evaluate_all(
                "all => all.map(c => c.layout.xaxis.range)"
            )
            assert len(ranges) >= 7
            return set(map(tuple, ranges))

        (whole_range,) = read_axis_ranges()
        page.locator("[data-chart=traffic]").scroll_into_view_if_needed()
        box = page.locator("[data-chart=traffic] .nsewdrag").bounding_box()
        y = box["y"] + box["height"] / 2
        page.mouse.move(box["x"] + 200, y)
        page.mouse.down()
        page.mouse.move(box["x"] + 400, y, steps=2)
        page.mouse.up()
        expect(page.locator("#reset-zoom")).to_be_visible()
        (zoomed_range,) = read_axis_ranges()
        assert whole_range[0] < zoomed_range[0] < zoomed_range[1] < whole_range[1]
        page.mouse.dblclick(box["x"] + 300, y)
        expect(page.locator("#reset-zoom")).to_be_hidden()
        assert read_axis_ranges() == {whole_range}


@pytest.mark.slow
def test_nothing_overflows_at_390_pixels_and_the_search_finds_a_long_name(browser, report_path):
    with open_page(
        browser, f"{report_path.as_uri()}#{CAUSE_ID}", viewport={"width": 390, "height": 844}
    ) as page:
        page.get_by_role("searchbox").fill("chargeback")
        expect(page.locator("[data-chart=drift-scores] g.ytick")).to_have_count(1)
        expect(page.locator("#features select")).to_have_value(LONG_FEATURE_NAME)
        overflowing_elements = page.locator(
            "html, section, table, .scroll-container, [data-chart]"
        ).evaluate_all(
            "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.outerHTML.slice(0, 80))"
        )
        assert overflowing_elements == []
        plot_widths = page.locator(".nsewdrag").evaluate_all("all => all.map(e => e.getBBox().width)")
        assert min(plot_widths) >= 200
