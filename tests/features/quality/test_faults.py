"""Data faults are distinguished from drift, and do not mask other changes."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from streamdrift.engine.local_runner import LocalRunner
from streamdrift.events.batch import EventBatch
from streamdrift.times import HOUR, parse_time
from testkit.detection_trials import run_detection_trial
from testkit.engine_driver import filter_opened_messages, run_engine
from testkit.feature_streams import FAULT_CHANGES
from tests.scenarios import (
    ONSET_ROW,
    decode_columns,
    detect_incidents,
    detect_single_incident,
    generate_stationary_stream,
    make_config,
    run_monitor,
    sample_row_indices,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("reformat", [str.upper, lambda text: text.replace(" ", "\N{NO-BREAK SPACE} ")])
@pytest.mark.parametrize(
    ("fraction", "start_row"), [(1, ONSET_ROW), (0.3, 0)], ids=["from the onset", "throughout"]
)
def test_category_case_and_whitespace_are_normalized(reformat, fraction, start_row):
    columns = generate_stationary_stream()
    columns["region"] += np.array([f" Zone {n}" for n in range(10)], object)[columns["id"] % 10]
    expected = run_monitor(columns)
    rows = sample_row_indices(columns, fraction, start_row)
    columns["region"][rows] = list(map(reformat, columns["region"][rows]))
    assert run_monitor(columns) == expected


@pytest.mark.parametrize(
    ("feature", "fraction", "value", "kind", "expected_text"),
    [
        ("income", 0.1, np.nan, "data_quality", "income is missing in"),
        ("income", 1, np.nan, "data_quality", "income is missing in 100%"),
        ("debt", 0.1, np.inf, "data_quality", "debt is not a number"),
        ("months", 0.05, -999, "data_quality", "months is -999 in"),
        ("income", 0.05, 0, "data_quality", "income is 0 in"),
        ("debt", 1, 10.5, "data_quality", "debt is stuck at about 10.5"),
        ("region", 1, "south", "data_quality", 'region is stuck at "south"'),
        ("region", 0.05, "<script>", "schema", 'region has the new value "<script>"'),
    ],
)
def test_faulty_values_are_diagnosed(feature, fraction, value, kind, expected_text):
    columns = generate_stationary_stream()
    columns[feature][sample_row_indices(columns, fraction)] = value
    incident = detect_single_incident(columns)
    assert (incident["kind"], incident["features"]) == (kind, [feature])
    assert incident["summary"].startswith(expected_text)


@pytest.mark.parametrize("statistic", [np.mean, np.median])
def test_imputed_mean_or_median_is_detected_within_400_events(statistic):
    columns = generate_stationary_stream()
    columns["income"][sample_row_indices(columns, 0.2)] = statistic(columns["income"][:ONSET_ROW])
    incident = detect_single_incident(columns)
    assert incident["summary"].count("as if a default were filled in") == 1
    assert parse_time(incident["opened"]) < columns["ts"][ONSET_ROW + 400]


@pytest.mark.extended
@pytest.mark.parametrize("traffic_pattern", ["seasonal", "autocorrelated", "visitors"])
def test_imputed_default_is_a_fault_in_dependent_traffic(traffic_pattern):
    change = replace(
        next(fault for fault in FAULT_CHANGES if "filled" in fault.name), traffic_pattern=traffic_pattern
    )
    assert run_detection_trial(change, 79).is_initial_diagnosis_correct


@pytest.mark.parametrize("value", [np.nan, -999, np.inf])
@pytest.mark.parametrize("region", ["west", "north", None])
def test_fault_is_attributed_to_its_segment(value, region):
    columns = generate_stationary_stream()
    columns["debt"][sample_row_indices(columns, 0.02, 0, seed=2)] = np.nan
    rows = sample_row_indices(columns, 0.5 if region else 0.2)
    columns["debt"][rows[columns["region"][rows] == region] if region else rows] = value
    alerts, _ = run_monitor(columns, fields={"segments": ["region"]})
    assert len({alert["subject"] for alert in alerts}) == 1
    last_incident = alerts[-1]["data"]
    assert (last_incident["kind"], last_incident["segment"]) == (
        "data_quality",
        region and f"region={region}",
    )


@pytest.mark.parametrize(
    ("name", "convert", "expected_text"),
    [
        ("airTemp", lambda x: 1.8 * x + 32, "from Celsius to Fahrenheit"),
        ("temperature", lambda x: x + 273.15, "from Celsius to kelvin"),
        ("attempts", lambda x: 1.8 * x + 32, "is outside its range"),
        ("balance", lambda x: -x, "the opposite sign"),
    ],
)
def test_temperature_and_sign_changes_are_diagnosed(name, convert, expected_text):
    columns = generate_stationary_stream()
    columns[name] = columns.pop("debt")
    columns[name][ONSET_ROW:] = convert(columns[name][ONSET_ROW:])
    assert expected_text in detect_single_incident(columns)["summary"]


def test_hour_in_another_time_zone_is_not_stuck():
    columns = generate_stationary_stream()
    columns["hour"] = (columns["ts"] // HOUR + 5 * (columns["id"] >= ONSET_ROW)) % 24
    alerts, _ = run_monitor(columns)
    assert {(alert["data"]["kind"], alert["data"]["features"][0]) for alert in alerts} == {
        ("covariate", "hour")
    }
    assert len(alerts) <= 4


def test_text_in_a_numeric_feature_is_invalid():
    columns = generate_stationary_stream()
    columns["debt"] = columns["debt"].astype(str)
    columns["debt"][sample_row_indices(columns, 0.1)] = "n/a"
    assert detect_single_incident(columns)["summary"].startswith("debt is not a number")


def test_outliers_with_unchanged_inliers_are_a_fault():
    columns = generate_stationary_stream()
    columns["debt"][sample_row_indices(columns, 0.03)] *= 3
    incident = detect_single_incident(columns)
    assert incident["kind"] == "data_quality"
    assert "outside its range" in incident["summary"]


def test_removed_category_is_named():
    columns = generate_stationary_stream()
    columns["region"][ONSET_ROW:][columns["region"][ONSET_ROW:] == "west"] = "north"
    incident = detect_single_incident(columns)
    assert incident["kind"] == "schema"
    assert '"west"' in incident["summary"]


@pytest.mark.parametrize(("factor", "expected_text"), [(1 / 12, "months to years"), (1000, "1,000 times")])
def test_unit_change_reports_its_factor(factor, expected_text):
    columns = generate_stationary_stream()
    columns["months"][ONSET_ROW:] *= factor
    incident = detect_single_incident(columns)
    assert incident["kind"] == "schema"
    assert expected_text in incident["summary"]


def test_wider_score_range_is_a_schema_change():
    columns = generate_stationary_stream()
    rng = np.random.default_rng(1)
    columns["score"] = np.r_[
        rng.integers(300, 851, ONSET_ROW), rng.integers(250, 901, len(columns["ts"]) - ONSET_ROW)
    ]
    alerts, _ = run_monitor(columns)
    assert len({alert["subject"] for alert in alerts}) == 1
    assert alerts[-1]["data"]["kind"] == "schema"
    assert "300 to 850" in alerts[-1]["data"]["summary"]


@pytest.mark.parametrize("is_added", [True, False])
def test_added_or_removed_field_is_a_schema_change(is_added):
    columns = generate_stationary_stream()
    with_field = decode_columns({**columns, "bonus": columns["debt"][::-1]})
    before, after = (
        (decode_columns(columns), with_field) if is_added else (with_field, decode_columns(columns))
    )
    events = EventBatch.concat([before.slice(0, ONSET_ROW), after.slice(ONSET_ROW, len(after))])
    (message,) = filter_opened_messages(run_engine(LocalRunner(make_config()), events))
    assert (message.data["kind"], message.data["features"]) == ("schema", ["bonus"])
    assert ("added" if is_added else "removed") in message.data["summary"]


def test_duplicate_events_are_counted_and_reported():
    columns = generate_stationary_stream()
    duplicate_rows = sample_row_indices(columns, 0.1)
    rows = np.sort(np.r_[: len(columns["ts"]), duplicate_rows])
    alerts, status = run_monitor({name: column[rows] for name, column in columns.items()})
    assert status.counters["duplicates"] == len(duplicate_rows)
    assert [alert["data"]["kind"] for alert in alerts] == ["data_quality"]


def test_duplicating_every_event_is_not_drift():
    columns = generate_stationary_stream(40)
    rows = np.sort(np.r_[: len(columns["ts"]), sample_row_indices(columns, 1)])
    kinds = {
        incident["kind"]
        for incident in detect_incidents({name: column[rows] for name, column in columns.items()})
    }
    assert kinds == {"data_quality", "volume"}


def test_late_events_are_counted_and_open_no_incident():
    columns = generate_stationary_stream()
    late_rows = sample_row_indices(columns, 0.2)
    columns["ts"][late_rows] -= 36 * HOUR
    runner = LocalRunner(make_config())
    _, output = runner.process_batch("events/0", decode_columns(columns))
    assert output.messages + runner.finish().messages == []
    assert runner.aggregator.get_status().counters["late"] == len(late_rows)


def test_rejected_records_are_counted_and_reported():
    columns = generate_stationary_stream()
    dropped_rows = sample_row_indices(columns, 0.2)
    runner = LocalRunner(make_config())
    _, output = runner.process_batch("events/0", decode_columns(columns), dropped_rows)
    (message,) = filter_opened_messages(output.messages)
    assert (message.data["kind"], message.data["evidence"][0]["detector"]) == ("data_quality", "rejected")
    assert runner.aggregator.get_status().counters["rejected"] == len(dropped_rows)


@pytest.mark.extended
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_single_extreme_value_does_not_change_detection(value):
    columns = generate_stationary_stream()
    columns["debt"][ONSET_ROW:] += 1
    expected = detect_single_incident(columns)
    columns["debt"][ONSET_ROW - 500] = value
    assert [detect_single_incident(columns)[key] for key in ("features", "opened")] == [
        expected["features"],
        expected["opened"],
    ]


def test_nulls_do_not_mask_a_later_shift():
    columns = generate_stationary_stream(16)
    columns["debt"][sample_row_indices(columns, 0.2)] = np.nan
    columns["debt"][ONSET_ROW + 4000 :] += 1.5
    assert [incident["kind"] for incident in detect_incidents(columns)] == ["data_quality", "covariate"]


def test_drift_does_not_mask_a_later_stuck_value():
    columns = generate_stationary_stream(16)
    columns["debt"][ONSET_ROW:] += 1.5
    columns["debt"][ONSET_ROW + 4000 : ONSET_ROW + 4100] = 11.0
    assert [incident["kind"] for incident in detect_incidents(columns)] == ["covariate", "data_quality"]


def test_all_null_reference_column_is_excluded_from_monitoring():
    columns = generate_stationary_stream()
    columns["empty"] = pa.nulls(len(columns["ts"]), pa.float64())
    columns["debt"][ONSET_ROW:] += 1
    alerts, status = run_monitor(columns)
    assert "null" in status.unmonitored_features["empty"]
    assert alerts[0]["data"]["features"] == ["debt"]


def test_constant_feature_alerts_only_when_it_varies():
    columns = generate_stationary_stream()
    columns["rate"] = np.full(len(columns["ts"]), 0.25)
    assert detect_incidents(columns) == []
    columns["rate"][ONSET_ROW:] = np.random.default_rng(1).random(len(columns["ts"]) - ONSET_ROW)
    assert detect_single_incident(columns)["summary"].startswith("rate was always 0.25")


def test_baseline_rate_of_unseen_categories_raises_no_alert():
    columns = generate_stationary_stream(30)
    columns["merchant"] = np.char.add(
        "m", (np.random.default_rng(1).zipf(1.2, len(columns["ts"])) % 50_000).astype(str)
    )
    alerts, status = run_monitor(columns)
    assert alerts == []
    assert "merchant" in status.monitored_features


def test_float32_rounding_raises_no_alert():
    columns = generate_stationary_stream()
    columns["rate"] = np.random.default_rng(1).choice([0.1, 0.3, 0.7], len(columns["ts"]))
    columns["rate"][ONSET_ROW:] = columns["rate"][ONSET_ROW:].astype(np.float32)
    assert detect_incidents(columns) == []
