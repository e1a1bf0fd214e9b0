import pytest
from playwright.sync_api import expect

from streamdrift.report.live_state import LiveState, SidecarActivity
from streamdrift.report.page import render_report
from streamdrift.times import DAY
from tests.browser import launch_chromium, open_page
from tests.report.builders import make_incident_message, make_metric_table, make_retrain_message, make_summary

MARKUP_NAMES = [
    "</script><script>alert(1)</script>",
    "<img src=x onerror=alert(1)>",
    '<a href="http://127.0.0.1:1/">a</a>',
    "<b>&amp;</b> %{x} {{ 7*7 }} $x$",
    "=1+1 <i>x</i>",
    "<!--<script>",
    'a"b\n',
]


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


def write_report(output_directory, messages, metrics, summary, *, monitor_name="loans", live=False):
    report_path = output_directory / "report.html"
    live_state = LiveState(SidecarActivity.LIVE, now=0) if live else None
    report_path.write_text(
        render_report(monitor_name, messages, metrics, summary, live_state=live_state), encoding="utf-8"
    )
    return report_path


@pytest.mark.slow
def test_markup_in_names_is_escaped(browser, tmp_path):
    alerts = [make_incident_message(index, feature=name) for index, name in enumerate(MARKUP_NAMES)]
    messages = [*alerts, make_retrain_message(alerts[0])]
    metrics = make_metric_table(MARKUP_NAMES, 30, 28)
    summary = make_summary(MARKUP_NAMES, notes=MARKUP_NAMES, unwatched={name: name for name in MARKUP_NAMES})
    report_path = write_report(tmp_path, messages, metrics, summary, monitor_name=MARKUP_NAMES[0])
    expected_names = {name.replace("\n", "\\n") for name in MARKUP_NAMES}
    with open_page(browser, report_path) as page:
        assert set(page.locator("[data-chart=drift-scores] g.ytick").all_text_contents()) == expected_names
        assert set(page.locator("#features option").all_text_contents()) == expected_names
        assert all(name in page.locator("#incidents").text_content() for name in expected_names)
        page.locator(f"#incident-{alerts[4]['subject']} summary").click()
        expect(page.locator("details[open] g.xtick").first).to_have_text(MARKUP_NAMES[4])
        assert page.locator("img, svg a, a[href^=http]").count() == 0


@pytest.mark.extended
def test_report_of_500_features_over_a_year_is_under_5_mb_and_navigable(browser, tmp_path):
    features = [f"a_rather_long_feature_name_{i}" for i in range(500)]
    alerts = [
        make_incident_message(i, feature=features[i % 500], day=15 + i / 6, resolved=i > 0)
        for i in range(2000)
    ]
    metrics = make_metric_table(features, 365, 360, period_duration=DAY)
    report_path = write_report(tmp_path, alerts, metrics, make_summary(features))
    assert report_path.stat().st_size < 5_000_000
    with open_page(browser, report_path) as page:
        expect(page.locator("h1")).to_have_text("The model's inputs have changed")
        expect(page.locator("#health-summary")).to_be_in_viewport(ratio=1)
        heat_map_labels = page.locator("[data-chart=drift-scores] g.ytick")
        assert heat_map_labels.count() == 25
        assert page.locator("[id^=incident-]").count() == 1500
        page.get_by_role("searchbox").fill("name_499")
        expect(heat_map_labels).to_have_text([features[499]])
        page.locator("#health-summary a").click()
        expect(page.locator("details[open] [data-state=drawn]")).to_have_count(3)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.slow
def test_chart_times_are_utc_in_any_browser_time_zone(browser, tmp_path):
    metrics = make_metric_table(["income"], 30)
    report_path = write_report(tmp_path, [make_incident_message(1)], metrics, make_summary())
    with open_page(browser, report_path, timezone_id="Asia/Tokyo") as page:
        page.locator("[data-chart=timeline] .scatterlayer .point").hover(force=True)
        expect(page.locator(".hovertext")).to_contain_text("Jan 21, 2025, 01:00")


@pytest.mark.slow
@pytest.mark.parametrize("live", [False, True])
def test_report_during_warmup_states_that_data_is_insufficient(browser, tmp_path, live):
    empty_metrics = make_metric_table(["income"], 0)
    report_path = write_report(tmp_path, [], empty_metrics, {"phase": "warming_up"}, live=live)
    with open_page(browser, report_path) as page:
        expect(page.locator("h1")).to_have_text("Not enough data to evaluate the model")
        assert "No incidents" not in page.locator("body").inner_text()


@pytest.mark.parametrize(
    ("labeled_day_count", "expected_text"),
    [(98, "The model looks all right"), (20, "performance is unknown")],
)
def test_only_recent_labels_count_as_a_performance_measurement(labeled_day_count, expected_text):
    metrics = make_metric_table(["income"], 100, labeled_day_count)
    assert expected_text in render_report("loans", [], metrics, make_summary())
