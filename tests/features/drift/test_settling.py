"""Harmless drift settles, faults stay open, nothing is masked, and severity follows impact."""

import numpy as np
import pytest
from scipy.signal import lfilter

from streamdrift.engine.aggregator import Aggregator
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.incidents.commands import Command
from streamdrift.incidents.messages import list_latest_incidents
from streamdrift.retraining.requests import find_fault_periods
from streamdrift.serialization import codec
from streamdrift.times import DAY, HOUR, MAX_TIMESTAMP, parse_time
from tests.scenarios import (
    EVENTS_PER_DAY,
    ONSET_ROW,
    START_TIME,
    add_predictions,
    decode_columns,
    generate_stationary_stream,
    make_config,
    process_events,
    run_monitor,
    sample_row_indices,
)

pytestmark = pytest.mark.slow


def list_incidents(columns, **settings):
    """Return the last revision of each incident."""
    return list_latest_incidents(run_monitor(columns, **settings)[0])


def get_day(time_text):
    return (parse_time(time_text) - START_TIME) / DAY


def generate_weather(columns, seed=3):
    """Return a standard normal series that all events of an hour share, and that changes over about a day."""
    hours = (columns["ts"] - START_TIME) // HOUR
    correlation = 0.96
    innovations = np.random.default_rng(seed).normal(size=hours[-1] + 1)
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], innovations)[hours]


@pytest.mark.parametrize(("settle_after", "expected_day"), [("3d", 13), ("1d", 11)])
def test_shift_settles_and_stays_visible_in_the_drift_score(settle_after, expected_day):
    columns = generate_stationary_stream(20)
    columns["debt"][ONSET_ROW:] += 2
    alerts, status = run_monitor(columns, alerts={"settle_after": settle_after})
    (incident,) = list_latest_incidents(alerts)
    assert alerts[0]["data"]["severity"] == "warning"
    assert (incident["settled"], incident["accepted"]) == (True, False)
    assert expected_day <= get_day(incident["resolved"]) < expected_day + 1
    assert status.drift_scores["debt"] > 1


@pytest.mark.parametrize("shift", [0.75, 5])
def test_return_to_the_reference_is_no_incident(shift):
    columns = generate_stationary_stream(22)
    columns["x"] = np.random.default_rng(5).normal(size=len(columns["ts"]))
    columns["x"][ONSET_ROW : ONSET_ROW + 6 * EVENTS_PER_DAY] += shift
    assert [incident["settled"] for incident in list_incidents(columns)] == [True]


@pytest.mark.parametrize(("feature", "expected_severity"), [("debt", "critical"), ("months", "warning")])
def test_fault_stays_open_and_its_exclusion_ends_with_its_repair(feature, expected_severity):
    """The predictions depend on ``debt`` alone."""
    columns = add_predictions(generate_stationary_stream(20))
    repair_row = ONSET_ROW + 8 * EVENTS_PER_DAY
    columns[feature][ONSET_ROW:repair_row] /= 12
    runner = LocalRunner(make_config())
    messages = process_events(runner, decode_columns(columns))
    (incident,) = list_latest_incidents(message.to_dict() for message in messages)
    assert (incident["severity"], incident["settled"]) == (expected_severity, False)
    assert 18 < get_day(incident["resolved"]) < 19.6
    history = runner.aggregator.state.incidents.feature_history.get_incidents_at(MAX_TIMESTAMP)
    ((_, end_time),) = find_fault_periods(history, START_TIME, MAX_TIMESTAMP)
    assert -HOUR < end_time - columns["ts"][repair_row] < 8 * HOUR


@pytest.mark.parametrize("accept_delay_hours", [3, 48])
def test_accepted_fault_becomes_the_baseline_of_its_feature_alone(accept_delay_hours):
    """After 3 hours, only the reference detectors have reported it."""
    columns = generate_stationary_stream(20)
    columns["months"][ONSET_ROW:] /= 12
    columns["income"][sample_row_indices(columns, 0.3, ONSET_ROW + EVENTS_PER_DAY)] = np.nan
    events = decode_columns(columns)
    runner = LocalRunner(make_config())
    accept_row = ONSET_ROW + accept_delay_hours * EVENTS_PER_DAY // 24
    messages = process_events(runner, events.slice(0, accept_row))
    [incident_id] = {message.subject for message in messages if message.data["features"] == ["months"]}
    messages += runner.aggregator.submit_command(Command("1", "accept", "ana", target_id=incident_id))[1]
    messages += process_events(runner, events.slice(accept_row, len(events)))
    incidents = list_latest_incidents(message.to_dict() for message in messages)
    assert [(each["features"], each["accepted"], bool(each["resolved"])) for each in incidents] == [
        (["months"], True, True),
        (["income"], False, False),
    ]


def test_settling_does_not_depend_on_batching_or_restarts():
    columns = generate_stationary_stream(20)
    columns["debt"][ONSET_ROW:] += 2 + 2 * generate_weather(columns)[ONSET_ROW:]
    is_kept = (columns["id"] < ONSET_ROW) | (columns["id"] % 2 == 0)
    events = decode_columns({name: column[is_kept] for name, column in columns.items()})
    expected = process_events(LocalRunner(make_config()), events)
    assert {message.data["kind"] for message in expected if message.data["settled"]} == {
        "covariate",
        "volume",
    }
    runner = LocalRunner(make_config())
    messages = []
    for start_row in range(0, len(events), 997):
        messages += process_events(runner, events.slice(start_row, min(start_row + 997, len(events))))
        state = runner.aggregator.state
        restored_state = codec.deserialize(codec.serialize(state), type(state), "the state")
        runner.aggregator = Aggregator(make_config(), restored_state)
    assert messages == expected


@pytest.mark.parametrize("switch_day", [20, 22.5, 27])
def test_seasonal_temperature_that_switches_to_celsius_is_a_new_critical_incident(switch_day):
    columns = generate_stationary_stream(29)
    days = (columns["ts"] - START_TIME) / DAY
    noise = np.random.default_rng(4).normal(size=len(days))
    fahrenheit = np.interp(days, [10, 22], [38, 80]) + 3 * generate_weather(columns) + 3 * noise
    columns["temperature"] = np.where(days < switch_day, fahrenheit, (fahrenheit - 32) / 1.8)
    seasonal, *others = list_incidents(columns)
    assert seasonal["kind"] == "covariate"
    (fault,) = [incident for incident in others if incident["kind"] == "schema"]
    assert (fault["severity"], fault["resolved"]) == ("critical", None)
    assert "from Fahrenheit to Celsius" in fault["summary"]
    assert switch_day < get_day(fault["opened"]) < switch_day + 0.5


def test_open_fault_does_not_mask_a_change_in_a_correlation_of_its_feature():
    columns = generate_stationary_stream(15)
    np.random.default_rng(1).shuffle(columns["income"][ONSET_ROW + 2 * EVENTS_PER_DAY :])
    columns["debt"][sample_row_indices(columns, 0.1)] = np.nan
    fault, correlation = list_incidents(columns)
    assert fault["summary"].startswith("debt is missing")
    assert correlation["summary"].startswith("the correlation of debt and income")
    assert 12 < get_day(correlation["opened"]) < 13


def test_cold_day_and_fog_are_info_at_most():
    columns = generate_stationary_stream(36)
    days = (columns["ts"] - START_TIME) / DAY
    noise = np.random.default_rng(4).normal(size=(2, len(days)))
    cold_spell = np.interp(days, [30, 31, 32, 33], [0, 1, 1, 0])
    columns["temperature"] = (
        35 + 9 * generate_weather(columns) * (1 - cold_spell) - 34 * cold_spell + noise[0]
    )
    columns["visibility"] = np.clip(6 + 3 * generate_weather(columns, seed=5) + noise[1], 0.1, 10)
    columns["visibility"][(days > 34) & (days < 34.2)] = 0
    incidents = list_incidents(columns, reference={"warmup": "28d"})
    assert {incident["features"][0] for incident in incidents} == {"temperature", "visibility"}
    assert {incident["severity"] for incident in incidents} == {"info"}


def test_two_new_airports_in_a_few_events_are_info_at_most():
    columns = generate_stationary_stream(20)
    airports = np.array([f"airport_{index}" for index in range(30)], object)
    columns["airport"] = np.random.default_rng(6).choice(airports, len(columns["ts"]))
    rows = sample_row_indices(columns, 0.002)
    columns["airport"][rows] = np.where(rows % 2, "LEX", "ANC")
    assert {incident["severity"] for incident in list_incidents(columns)} <= {"info"}


def test_new_category_in_a_tenth_of_the_events_is_a_warning_and_no_default():
    columns = generate_stationary_stream(13)
    columns["region"][sample_row_indices(columns, 0.1)] = "moon"
    alerts, _ = run_monitor(columns)
    assert {(alert["data"]["kind"], alert["data"]["severity"]) for alert in alerts} == {("schema", "warning")}
    (incident,) = list_latest_incidents(alerts)
    assert incident["summary"].count('"moon"') == 1


@pytest.mark.parametrize(("is_persistent", "expected_severity"), [(False, "warning"), (True, "info")])
def test_new_state_of_a_persistent_feature_is_info(is_persistent, expected_severity):
    columns = generate_stationary_stream(12)
    rng = np.random.default_rng(7)
    states = np.array(["clear", "clouds", "rain"], object)
    run_indices = columns["id"] // (150 if is_persistent else 1)
    columns["sky"] = rng.choice(states, run_indices[-1] + 1)[run_indices]
    columns["sky"][sample_row_indices(columns, 0.03)] = "snow"
    (incident,) = list_incidents(columns)
    assert (incident["features"], incident["severity"]) == (["sky"], expected_severity)


def test_rare_new_category_is_info_and_settles():
    columns = generate_stationary_stream(20)
    columns["region"][sample_row_indices(columns, 0.008)] = "moon"
    (incident,) = list_incidents(columns)
    assert (incident["kind"], incident["severity"], incident["settled"]) == ("schema", "info", True)


@pytest.mark.parametrize("new_category_fraction", [0.02, 0.2])
def test_new_category_an_hour_after_a_default_fill_is_another_incident(new_category_fraction):
    columns = generate_stationary_stream(12)
    columns["income"][sample_row_indices(columns, 0.4)] = 50_000
    start_row = ONSET_ROW + EVENTS_PER_DAY // 24
    columns["region"][sample_row_indices(columns, new_category_fraction, start_row, seed=2)] = "moon"
    severities = {tuple(incident["features"]): incident["severity"] for incident in list_incidents(columns)}
    assert severities.keys() == {("income",), ("region",)}
    assert severities["income",] == "critical"


def test_recurring_short_fault_becomes_ordinary_but_a_lasting_one_does_not():
    columns = generate_stationary_stream(32)
    days = (columns["ts"] - START_TIME) / DAY
    for start_day, duration_days in ((10, 0.1), (15, 0.1), (20, 0.1), (25, 2)):
        columns["debt"][(days > start_day) & (days < start_day + duration_days)] = np.nan
    alerts, _ = run_monitor(columns)
    severities = [incident["severity"] for incident in list_latest_incidents(alerts)]
    assert severities == ["critical", "critical", "info", "critical"]
    critical_days = [get_day(alert["time"]) for alert in alerts if alert["data"]["severity"] == "critical"]
    assert any(25 < day < 25.5 for day in critical_days)


def test_ignored_feature_resolves_with_that_reason():
    columns = generate_stationary_stream(12)
    columns["months"][ONSET_ROW:] = np.nan
    events = decode_columns(columns)
    runner = LocalRunner(make_config())
    split_row = ONSET_ROW + EVENTS_PER_DAY
    process_events(runner, events.slice(0, split_row))
    runner.aggregator = Aggregator(make_config(fields={"ignore": ["months"]}), runner.aggregator.state)
    (message,) = process_events(runner, events.slice(split_row, len(events)))
    assert "fields.ignore" in message.data["resolution"]
