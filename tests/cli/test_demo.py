"""``streamdrift demo``: its detections, its printed command and its report."""

import shlex
from pathlib import Path
from typing import NamedTuple

import pytest
from playwright.sync_api import expect

from streamdrift.demo import DEBT_CONCEPT_DRIFT, DEMO_CHANGES
from streamdrift.incidents.messages import list_latest_incidents
from streamdrift.times import parse_time
from tests.browser import launch_chromium, open_page
from tests.cli.commands import read_json_lines, run_command


class DemoRun(NamedTuple):
    stdout_lines: list[str]
    output_directory: Path


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    # The space checks that the printed command is quoted.
    output_directory = tmp_path_factory.mktemp("demo") / "demo output"
    result = run_command(f"demo --out {shlex.quote(str(output_directory))}")
    return DemoRun(result.stdout.splitlines(), output_directory)


@pytest.mark.slow
def test_each_injected_change_is_detected_with_an_expected_kind(demo_run):
    incidents = list_latest_incidents(read_json_lines(demo_run.output_directory / "alerts.jsonl"))
    for change in DEMO_CHANGES:
        detection = change.describe_detection(incidents)
        assert detection.startswith(change.expected_kinds), change.description
        assert any(change.description in line and detection in line for line in demo_run.stdout_lines)
    # The unit change also degrades the model, which may open one more incident.
    assert len(incidents) <= len(DEMO_CHANGES) + 1


@pytest.mark.slow
def test_only_the_concept_drift_requests_retraining(demo_run):
    [signal] = read_json_lines(demo_run.output_directory / "retrain.jsonl")
    assert parse_time(signal["time"]) > DEBT_CONCEPT_DRIFT.start_time


@pytest.mark.extended
def test_printed_command_reproduces_the_alerts(demo_run):
    alerts_path = demo_run.output_directory / "alerts.jsonl"
    expected_alerts = alerts_path.read_bytes()
    alerts_path.unlink()
    run_command(demo_run.stdout_lines[-1].strip().removeprefix("streamdrift "))
    assert alerts_path.read_bytes() == expected_alerts


@pytest.mark.slow
def test_report_recommends_retraining_and_renders_every_chart(demo_run):
    with launch_chromium() as browser, open_page(browser, demo_run.output_directory / "report.html") as page:
        expect(page.locator("h1")).to_have_text("The model needs retraining")
        expect(page.locator(".tiles")).to_be_in_viewport(ratio=1)
        for chart in (
            "timeline",
            "traffic",
            "medians",
            "performance",
            "retraining",
            "calibration",
            "segments",
            "missing",
        ):
            assert page.locator(f"[data-chart={chart}] .scatterlayer .trace").count(), chart
        page.locator("#performance select").select_option(label="Brier score")
        expect(page.locator("[data-chart=performance] .legend")).to_contain_text("estimated without labels")
        expect(page.locator("#segments td:first-child")).to_have_count(4)


def test_unwritable_output_directory_exits_with_status_2(working_directory):
    (working_directory / "file").touch()
    assert "cannot write to the directory" in run_command("demo --out file", expected_exit_code=2).stderr
