"""Acknowledging, silencing and accepting through the Python API, and replaying the exported commands."""

from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest

from streamdrift import InputError, Monitor, replay_events
from streamdrift.incidents.messages import INCIDENT_OPENED, INCIDENT_RESOLVED, INCIDENT_UPDATED
from streamdrift.times import DAY, HOUR, MAX_TIMESTAMP, format_time, parse_time
from testkit.kafka_instances import group_by_incident
from tests.scenarios import (
    EVENTS_PER_DAY,
    ONSET_ROW,
    START_TIME,
    add_predictions,
    generate_stationary_stream,
    make_config,
    make_period_setting,
    sample_row_indices,
)

pytestmark = pytest.mark.slow


def to_table(columns):
    return pa.table({**columns, "ts": pa.array(columns["ts"], pa.timestamp("us", "UTC"))})


class MonitorDriver:
    """Feeds a stream to a ``Monitor`` up to given days, and collects all messages."""

    def __init__(self, columns):
        self.table = to_table(columns)
        self.monitor = Monitor(config=make_config())
        self.messages = []
        self._times = columns["ts"]
        self._next_row = 0

    def advance_to_day(self, day):
        end_row = int(np.searchsorted(self._times, START_TIME + day * DAY))
        self.messages += self.monitor.update(self.table[self._next_row : end_row])
        self._next_row = end_row

    def call_method(self, name, *arguments, **options):
        messages = getattr(self.monitor, name)(*arguments, **options)
        self.messages += messages
        return messages

    def restart_monitor(self, directory):
        self.monitor.save(directory / "monitor")
        self.monitor = Monitor.load(directory / "monitor", config=make_config())

    def list_open_incidents(self):
        return self.monitor.status()["open_incidents"]

    def get_open_incident(self, kind):
        [incident] = [each for each in self.list_open_incidents() if each["kind"] == kind]
        return incident

    def assert_equals_replay(self):
        self.call_method("finish")
        result = replay_events(self.table, config=make_config(), commands=self.monitor.export_commands())
        assert group_by_incident(self.messages, MAX_TIMESTAMP) == group_by_incident(
            result.messages, MAX_TIMESTAMP
        )
        assert not [note for note in result.summary["notes"] if "had no effect" in note]


def generate_drift_and_fault(days, fault_feature="income"):
    """``months`` drifts from day 10, and from day 11 a fifth of ``fault_feature`` is null."""
    columns = generate_stationary_stream(days)
    columns["months"][ONSET_ROW:] = np.rint(columns["months"][ONSET_ROW:] * 1.4)
    columns[fault_feature][sample_row_indices(columns, 0.2, ONSET_ROW + EVENTS_PER_DAY)] = np.nan
    return columns


@pytest.mark.parametrize("fault_feature", ["income", "months"])
def test_accept_leaves_another_fault_open_and_its_undo_reports_the_change_again(fault_feature, tmp_path):
    driver = MonitorDriver(generate_drift_and_fault(15, fault_feature))
    driver.advance_to_day(12)
    drift = driver.get_open_incident("covariate")
    fault = driver.get_open_incident("data_quality")
    [message] = driver.call_method("accept", drift["id"], by="ana", comment="new terms")
    assert (message["type"], message["subject"]) == (INCIDENT_RESOLVED, drift["id"])
    assert (message["data"]["accepted"], message["data"]["resolution"]) == (
        True,
        "accepted by ana: new terms",
    )

    driver.restart_monitor(tmp_path)
    driver.advance_to_day(14)
    assert [each["id"] for each in driver.list_open_incidents()] == [fault["id"]]
    [command] = driver.monitor.list_commands()
    assert (command["action"], command["target"], command["by"]) == ("accept", drift["id"], "ana")

    driver.call_method("undo", command["id"])
    driver.advance_to_day(15)
    assert driver.monitor.list_commands() == []
    assert any(
        "months" in each["features"] for each in driver.list_open_incidents() if each["id"] != fault["id"]
    )
    driver.assert_equals_replay()


def test_silence_expires_in_event_time_and_detection_continues(tmp_path):
    driver = MonitorDriver(generate_drift_and_fault(13))
    driver.call_method("silence", "months", timedelta(days=12))
    driver.advance_to_day(11.5)
    drift = driver.get_open_incident("covariate")
    fault = driver.get_open_incident("data_quality")
    assert (drift["silenced"], fault["silenced"]) == (True, False)

    [message] = driver.call_method("acknowledge", fault["id"], by="ana")
    assert (message["type"], message["data"]["acknowledged"]["by"]) == (INCIDENT_UPDATED, "ana")
    [message] = driver.call_method("silence", kind="data_quality", duration="1w")
    assert (message["subject"], message["data"]["silenced"]) == (fault["id"], True)
    driver.restart_monitor(tmp_path)
    [message] = driver.call_method("undo", driver.monitor.list_commands()[1]["id"])
    assert (message["data"]["silenced"], message["data"]["acknowledged"]["by"]) == (False, "ana")

    driver.advance_to_day(13)
    revisions = [each for each in driver.messages if each["subject"] == drift["id"]]
    expiry = next(each for each in revisions if not each["data"]["silenced"])
    assert (revisions[0]["type"], revisions[0]["data"]["silenced"]) == (INCIDENT_OPENED, True)
    assert 0 <= parse_time(expiry["time"]) - (START_TIME + 12 * DAY) < HOUR
    assert [command["action"] for command in driver.monitor.list_commands()] == ["ack"]
    driver.assert_equals_replay()


def test_accepted_loss_becomes_the_performance_baseline_until_the_undo(tmp_path):
    columns = add_predictions(generate_stationary_stream(16))
    probabilities = columns["prediction"].copy()
    probabilities[ONSET_ROW:] = 0.8 - 0.6 * probabilities[ONSET_ROW:]
    columns["label"] = (np.random.default_rng(3).random(len(probabilities)) < probabilities).astype(int)
    driver = MonitorDriver(columns)
    driver.advance_to_day(11)
    [incident] = driver.list_open_incidents()
    driver.call_method("acknowledge", incident["id"])
    driver.call_method("silence", kind=incident["kind"], duration="6h")
    driver.advance_to_day(12)
    [message] = driver.call_method("accept", incident["id"])
    assert (message["data"]["accepted"], message["data"]["silenced"]) == (True, False)
    driver.restart_monitor(tmp_path)
    driver.advance_to_day(15)
    assert driver.list_open_incidents() == []
    driver.call_method("undo", incident["id"])
    driver.advance_to_day(16)
    assert [each["kind"] for each in driver.list_open_incidents()] == [incident["kind"]]
    driver.assert_equals_replay()


def test_accepted_traffic_level_is_the_baseline_until_the_undo():
    columns = generate_stationary_stream(15)
    is_sent = (columns["id"] < ONSET_ROW) | (columns["id"] % 3 == 0)
    driver = MonitorDriver({name: column[is_sent] for name, column in columns.items()})
    driver.advance_to_day(11)
    incident = driver.get_open_incident("volume")
    driver.call_method("accept", incident["id"])
    driver.advance_to_day(14)
    assert driver.list_open_incidents() == []
    driver.call_method("undo", incident["id"])
    driver.advance_to_day(15)
    assert driver.get_open_incident("volume")["id"] != incident["id"]
    driver.assert_equals_replay()


def test_invalid_commands_are_refused_and_have_no_effect():
    driver = MonitorDriver(generate_stationary_stream(9))
    driver.advance_to_day(9)
    monitor = driver.monitor
    for call, expected_error in (
        (lambda: monitor.acknowledge("abc"), "no open incident has the id 'abc'"),
        (lambda: monitor.accept(None), "accept needs the id"),
        (lambda: monitor.undo("abc"), "no command in force"),
        (lambda: monitor.silence("incme", "1h"), "no feature 'incme'; did you mean 'income'"),
        (lambda: monitor.silence("income", "soon"), "not a duration"),
        (lambda: monitor.silence("income", "0s"), "positive duration"),
        (lambda: monitor.silence(duration="1h"), "a feature, a kind or both"),
        (lambda: monitor.silence(kind="drift", duration="1h"), "kind must be one of"),
        (lambda: monitor.silence("income", "1h", by=" "), "by must be a name"),
        (lambda: monitor.silence("income", "1h", comment="x" * 1001), "at most 1,000"),
    ):
        with pytest.raises(InputError, match=expected_error):
            call()
    assert monitor.export_commands() == []


def test_replay_names_the_commands_that_had_no_effect(tmp_path):
    table = to_table(generate_stationary_stream(9))
    commands = [
        {"action": "ack", "target": "abc", "at": format_time(START_TIME + 8 * DAY)},
        {"action": "accept", "target": "abc", "at": "2030-01-01"},
    ]
    assert replay_events(table, config=make_config(), commands=commands).summary["notes"][-2:] == [
        "The command 1 (ack abc) had no effect: its target was not open or in force at its time.",
        "The command 2 (accept abc) had no effect: the input ends before its time.",
    ]
    path = tmp_path / "commands.jsonl"
    path.write_text('\n{"action": "silence", "kind": "volume", "at": "2025-03-04"}\n')
    with pytest.raises(InputError, match='line 2: a silence needs "until"'):
        replay_events(table, commands=path)


def insert_nulls(values, rows):
    values[rows[::5]] = np.nan


def remove_all_values(values, rows):
    values[rows] = np.nan


def insert_magic_values(values, rows):
    values[rows[::5]] = -999


@pytest.mark.parametrize("inject_fault", [insert_nulls, remove_all_values, insert_magic_values])
def test_rebase_keeps_the_baseline_of_a_fault_until_its_repair(inject_fault):
    columns = generate_stationary_stream(27)
    columns["months"][12 * EVENTS_PER_DAY :] /= 12
    inject_fault(columns["income"], np.arange(ONSET_ROW, 24 * EVENTS_PER_DAY))
    config = make_config(
        reference={"warmup": "8d", "rebase": [make_period_setting(13, 20)]}, fields={"segments": ["region"]}
    )
    fault, unit_change = replay_events(to_table(columns), config=config).incidents
    assert (unit_change["features"], unit_change["accepted"]) == (["months"], True)
    assert parse_time(unit_change["resolved"]) == START_TIME + 20 * DAY
    assert (fault["features"][0], fault["kind"], fault["accepted"]) == ("income", "data_quality", False)
    assert abs(parse_time(fault["onset"]) - (START_TIME + 10 * DAY)) < 6 * HOUR
    assert 24 * DAY < parse_time(fault["resolved"]) - START_TIME < 26 * DAY


def test_fault_that_is_repaired_as_a_rebase_takes_effect_resolves():
    columns = generate_stationary_stream(21)
    insert_nulls(columns["income"], np.flatnonzero(np.abs(columns["ts"] - START_TIME - 14 * DAY) < 4 * DAY))
    config = make_config(reference={"warmup": "8d", "rebase": [make_period_setting(11, 18)]})
    [fault] = replay_events(to_table(columns), config=config).incidents
    assert not fault["accepted"]
    assert 18 * DAY < parse_time(fault["resolved"]) - START_TIME < 20 * DAY
