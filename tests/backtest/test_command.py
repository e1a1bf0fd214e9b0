"""End-to-end tests of ``streamdrift backtest``."""

import contextlib
import json
import tomllib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from streamdrift.cli.main import main
from streamdrift.config import Config, parse_config
from streamdrift.replay.inputs import read_inputs
from streamdrift.replay.session import run_replay
from streamdrift.times import DAY, HOUR, SECOND, parse_time
from tests.browser import launch_chromium, open_page

pytestmark = pytest.mark.slow

START_TIME = parse_time("2025-01-06")
EVENTS_PER_DAY = 1000
EVENT_COUNT = 30 * EVENTS_PER_DAY
LABEL_DELAY = 12 * HOUR
MARKUP_FEATURE = "<img src=x onerror=alert(1)>"
MINIMAL_OPTIONS = ["--seeds", "2", "--min-effect", "0.08"]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Parquet files of a stationary stream, of its labels, and of variants of the stream."""
    directory = tmp_path_factory.mktemp("backtest")
    rng = np.random.default_rng(0)
    ids = np.arange(EVENT_COUNT)
    times = START_TIME + ids * (DAY // EVENTS_PER_DAY)
    values = rng.normal(size=EVENT_COUNT)
    predictions = 1 / (1 + np.exp(-3 * values))
    events = {
        "id": ids,
        "ts": times,
        MARKUP_FEATURE: values,
        "constant": np.ones(EVENT_COUNT),
        "prediction": predictions,
    }
    is_shifted = (times >= parse_time("2025-01-20")) & (times < parse_time("2025-01-22"))
    columns_by_file = {
        "stationary": events,
        "labels": {"id": ids, "ts": times + LABEL_DELAY, "label": rng.random(EVENT_COUNT) < predictions},
        "shifted": events | {MARKUP_FEATURE: values + is_shifted},
        "short": {name: column[:550] for name, column in events.items()},
        "no_timestamps": {"x": values[:10_000]},
    }
    for name, columns in columns_by_file.items():
        pq.write_table(pa.table(columns), directory / f"{name}.parquet")
    return directory


def invoke_backtest(directory, *arguments, output_name="out"):
    with contextlib.chdir(directory):
        return CliRunner().invoke(
            main, ["backtest", *arguments, "--out", output_name], catch_exceptions=False
        )


@pytest.fixture(scope="module")
def injection_result(input_directory):
    """The JSON output of a backtest that injects every kind of change into the stationary stream."""
    arguments = ["stationary.parquet", "--labels", "labels.parquet", "--seeds", "2", "--json"]
    invocation = invoke_backtest(input_directory, *arguments, output_name="injection")
    assert invocation.exit_code == 0, invocation.output
    return json.loads(invocation.stdout)


@pytest.fixture(scope="module")
def injection_output_directory(input_directory, injection_result):
    return input_directory / "injection"


def test_injected_changes_are_detected_without_false_alarms(injection_result):
    current_score = injection_result["scores"][0]
    miss_counts = {kind: detection["missed"] for kind, detection in current_score["by_kind"].items()}
    assert miss_counts == {"shift": 0, "unit": 0, "nulls": 0, "concept": 0}
    assert current_score["false_alarm_count"] == 0


def test_output_files_hold_the_result_and_the_recommendation(injection_result, injection_output_directory):
    assert json.loads((injection_output_directory / "backtest.json").read_text()) == injection_result
    recommended = tomllib.loads((injection_output_directory / "recommended.toml").read_text())
    assert parse_config(recommended).alerts.min_effect == 0.08


def test_json_keys_are_stable(injection_result):
    score = injection_result["scores"][0]
    assert " ".join(injection_result) == (
        "name timed events start end within_seconds changes scores false_alarms sensitivity_seconds "
        "sensitivity advice notes"
    )
    assert " ".join(score) == "method settings false_alarm_count false_alarms detection by_kind outcomes"
    assert list(score["false_alarms"]) == ["value", "low", "high"]
    assert list(score["detection"]) == ["changes", "missed", "miss_rate", "delay_seconds"]
    assert list(score["outcomes"][0]) == ["delay_seconds", "charged"]
    assert list(injection_result["changes"][0]) == ["kind", "name", "onset"]
    assert list(injection_result["sensitivity"][0]) == ["feature", "size", "meaning"]
    assert list(injection_result["advice"]) == ["changed", "reason", "snippet"]


def test_concept_change_is_not_detected_before_the_label_delay(injection_result):
    concept_indices = [
        i for i, change in enumerate(injection_result["changes"]) if change["kind"] == "concept"
    ]
    for method in ("streamdrift, current", "streamdrift", "ADWIN, tuned"):
        scores = [score for score in injection_result["scores"] if score["method"] == method]
        delays = [score["outcomes"][index]["charged"] for score in scores for index in concept_indices]
        assert min(delays) >= LABEL_DELAY / SECOND, method


def test_baselines_have_the_expected_false_alarms_and_misses(injection_result):
    scores = {score["method"]: score for score in injection_result["scores"]}
    assert scores["always"]["false_alarms"]["value"] == pytest.approx(30 * 4, rel=0.02)
    assert scores["always"]["detection"]["missed"] == 0
    assert scores["never"]["detection"]["missed"] == 8
    assert scores["Page-Hinkley, default"]["false_alarm_count"] > 10
    assert scores["Page-Hinkley, tuned"]["false_alarm_count"] == 0


@pytest.mark.parametrize(("size_factor", "expected_incident_count"), [(0.4, 0), (1.6, 1)])
def test_replay_confirms_the_minimum_detectable_shift(
    input_directory, injection_result, size_factor, expected_incident_count
):
    varying_feature, constant_feature = injection_result["sensitivity"]
    assert varying_feature["feature"] == MARKUP_FEATURE
    assert constant_feature["meaning"] == "not tried: constant"
    events = pq.read_table(input_directory / "stationary.parquet").to_pydict()
    is_last_day = np.arange(EVENT_COUNT) >= EVENT_COUNT - EVENTS_PER_DAY
    events[MARKUP_FEATURE] = events[MARKUP_FEATURE] + size_factor * varying_feature["size"] * is_last_day
    replay_result = run_replay(read_inputs(pa.table(events), None, Config()), Config(), None)
    assert len(replay_result.incidents) == expected_incident_count


def test_report_draws_its_charts_and_escapes_names(injection_result, injection_output_directory):
    with launch_chromium() as browser, open_page(browser, injection_output_directory / "report.html") as page:
        expect(page.locator("h1")).to_have_text("Keep the current settings")
        expect(page.locator("[data-chart=delay] .point")).to_have_count(len(injection_result["scores"]))
        expect(page.get_by_role("cell", name=MARKUP_FEATURE, exact=True)).to_have_count(1)


def test_known_incidents_are_scored_and_excluded_from_false_alarms(input_directory):
    lines = [
        "Start;End;Name",
        "20.01.2025;22.01.2025;shift",
        "28.01.2025;;no change",
        "13.01.2020;;too early",
    ]
    (input_directory / "known.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    arguments = ["shifted.parquet", "--incidents", "known.csv", *MINIMAL_OPTIONS, "--json"]
    result = json.loads(invoke_backtest(input_directory, *arguments).stdout)
    assert [change["name"] for change in result["changes"]] == ["shift", "no change"]
    shift_outcome, no_change_outcome = result["scores"][0]["outcomes"]
    assert 0 < shift_outcome["delay_seconds"] < 4 * 3600
    assert no_change_outcome["delay_seconds"] is None
    assert result["false_alarms"] == []
    assert any("too early" in note for note in result["notes"])


def test_input_without_timestamps_or_labels_is_scored_in_rows(input_directory):
    arguments = ["no_timestamps.parquet", "--reference", "no_timestamps.parquet", *MINIMAL_OPTIONS]
    invocation = invoke_backtest(input_directory, *arguments)
    assert "The smallest shift caught within 2,000 rows" in invocation.stdout
    assert "No concept change was injected" in invocation.stdout


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["short.parquet"], "events follow the reference"),
        (["stationary.parquet", "--within", "20d"], "--within is over half"),
        (["stationary.parquet", "--within", "soon"], "not a duration"),
        (["stationary.parquet", "--inject", "concept", *MINIMAL_OPTIONS], "it needs predictions, and labels"),
    ],
)
def test_invalid_arguments_exit_with_an_error_message(input_directory, arguments, expected_error):
    invocation = invoke_backtest(input_directory, *arguments)
    assert invocation.exit_code == 2
    assert expected_error in invocation.stderr


@pytest.mark.parametrize(
    ("incidents_csv", "expected_error"),
    [
        ("when,name\n2025-01-20,a", 'no column "start"'),
        ("start,name\nlast week,a", "incident 1: the start 'last week'"),
        ("start,end\n2025-01-20,2025-01-19", "ends before it starts"),
        ("start,feature\n2025-01-20,z", "not a monitored feature"),
        ("start,name\n45738.875,a", "spreadsheet serial dates"),
        ("start,name\n2031-01-20,a", "none of the known incidents"),
        ("start,end\n2025-01-01,2026-01-01", "cover all of the history"),
    ],
)
def test_invalid_incidents_file_exits_with_an_error_message(input_directory, incidents_csv, expected_error):
    (input_directory / "invalid.csv").write_text(incidents_csv)
    invocation = invoke_backtest(input_directory, "stationary.parquet", "--incidents", "invalid.csv")
    assert invocation.exit_code == 2
    assert expected_error in invocation.stderr
