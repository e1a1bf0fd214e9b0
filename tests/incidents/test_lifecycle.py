"""How feature incidents open, are revised, resolve and recur as the data changes."""

import numpy as np
import pytest

from streamdrift.incidents.messages import list_latest_incidents
from streamdrift.times import DAY, HOUR, parse_time
from tests.scenarios import (
    EVENTS_PER_DAY,
    ONSET_ROW,
    START_TIME,
    add_predictions,
    detect_incidents,
    detect_single_incident,
    generate_stationary_stream,
    make_period_setting,
    run_monitor,
    sample_row_indices,
)

pytestmark = pytest.mark.slow


def list_transitions(alerts):
    return [alert["type"].rpartition(".")[2] for alert in alerts]


def test_incident_resolves_on_recovery_and_links_its_recurrence():
    columns = generate_stationary_stream(26)
    for day in (10, 20):
        columns["debt"][day * EVENTS_PER_DAY : (day + 2) * EVENTS_PER_DAY] += 1.5
    alerts, status = run_monitor(columns)
    assert list_transitions(alerts) == ["opened", "resolved", "opened", "resolved"]
    assert 0 < parse_time(alerts[1]["time"]) - columns["ts"][12 * EVENTS_PER_DAY] < DAY
    assert (alerts[2]["data"]["shape"], alerts[2]["data"]["related"]) == ("recurring", [alerts[0]["subject"]])
    assert status.open_incidents == ()


def test_small_persistent_shift_does_not_flap():
    columns = generate_stationary_stream(60)
    columns["debt"][ONSET_ROW:] += 0.3
    alerts, _ = run_monitor(columns)
    assert [each for each in list_transitions(alerts) if each != "updated"] == ["opened", "resolved"]
    assert alerts[-1]["data"]["settled"]


def test_nightly_fault_does_not_open_an_incident_every_night():
    columns = generate_stationary_stream(30)
    is_night = (columns["ts"] % DAY < 3 * HOUR) & (np.arange(len(columns["ts"])) >= ONSET_ROW)
    columns["debt"][is_night] = np.nan
    assert 1 <= len(detect_incidents(columns)) <= 2


def test_change_in_working_hours_does_not_warn_every_week():
    columns = generate_stationary_stream(38)
    is_weekday = (columns["ts"] - START_TIME) // DAY % 7 < 5
    is_working_hour = is_weekday & (abs(columns["ts"] % DAY - 13 * HOUR) < 4 * HOUR)
    columns["debt"][is_working_hour & (np.arange(len(is_working_hour)) >= ONSET_ROW)] += 1.5
    revisions = [alert["data"] for alert in run_monitor(columns)[0] if "debt" in alert["data"]["features"]]
    assert 1 <= len({revision["id"] for revision in revisions if revision["severity"] != "info"}) <= 3


def test_open_incident_does_not_mask_a_new_cause():
    columns = generate_stationary_stream(18)
    columns["debt"][ONSET_ROW:] += 1.5
    columns["months"][ONSET_ROW + 4 * EVENTS_PER_DAY :] *= 1.4
    assert [incident["features"][0] for incident in detect_incidents(columns)] == ["debt", "months"]


def test_second_change_of_the_same_feature_is_reported():
    columns = generate_stationary_stream(20)
    columns["debt"][ONSET_ROW:] += 1
    columns["debt"][ONSET_ROW + 6 * EVENTS_PER_DAY :] -= 3
    alerts, _ = run_monitor(columns)
    assert alerts[0]["data"]["summary"].startswith("debt rose")
    assert alerts[-1]["data"]["summary"].startswith("debt fell")


def test_gradual_drift_has_the_gradual_shape():
    columns = generate_stationary_stream(24)
    columns["debt"][ONSET_ROW:] += np.linspace(0, 2, len(columns["ts"]) - ONSET_ROW)
    alerts, _ = run_monitor(columns)
    assert len({alert["subject"] for alert in alerts}) == 1
    assert alerts[-1]["data"]["shape"] == "gradual"


def test_fault_keeps_its_diagnosis_until_it_resolves():
    columns = generate_stationary_stream(20)
    columns["months"][ONSET_ROW : ONSET_ROW + 3 * EVENTS_PER_DAY] /= 12
    alerts, _ = run_monitor(columns)
    assert list_transitions(alerts)[-1] == "resolved"
    diagnoses = {(alert["data"]["kind"], alert["data"]["features"][0]) for alert in alerts}
    assert diagnoses == {("schema", "months")}


def test_prediction_drift_is_grouped_with_the_feature_that_explains_it():
    columns = generate_stationary_stream()
    columns["debt"][ONSET_ROW:] += 1.5
    alerts, _ = run_monitor(add_predictions(columns))
    assert len({alert["subject"] for alert in alerts}) == 1
    incident = alerts[-1]["data"]
    assert (incident["kind"], incident["features"]) == ("covariate", ["debt", "prediction"])


def test_small_drift_does_not_explain_a_constant_prediction():
    columns = add_predictions(generate_stationary_stream())
    columns["debt"][ONSET_ROW:] += 0.25
    columns["prediction"][ONSET_ROW:] = 0.5
    kinds_by_feature = {incident["features"][0]: incident["kind"] for incident in detect_incidents(columns)}
    assert kinds_by_feature == {"debt": "covariate", "prediction": "data_quality"}


def test_muted_change_opens_an_incident_only_if_it_outlasts_the_mute():
    columns = generate_stationary_stream(16)
    columns["debt"][ONSET_ROW + 300 : ONSET_ROW + EVENTS_PER_DAY] += 3
    assert detect_incidents(columns, alerts={"mute": [make_period_setting(10, 12)]}) == []
    columns["debt"][ONSET_ROW + EVENTS_PER_DAY :] += 3
    incident = detect_single_incident(columns, alerts={"mute": [make_period_setting(10, 12)]})
    assert parse_time(incident["opened"]) > START_TIME + 12 * DAY


@pytest.mark.extended
@pytest.mark.parametrize("gap_rows", [1500, 6000])
@pytest.mark.parametrize(
    ("first_change", "second_change", "expected_prefix"),
    [
        ("spread", "shift", "debt rose"),
        ("shift", "spread", "debt spread out"),
        ("segment", "shift", "debt rose: "),
    ],
)
def test_open_incident_does_not_mask_another_kind_of_change_in_its_feature(
    first_change, second_change, expected_prefix, gap_rows
):
    columns = generate_stationary_stream(days=18)
    debt = columns["debt"]
    is_east = columns["region"] == "east"
    for change, start in ((first_change, ONSET_ROW), (second_change, ONSET_ROW + gap_rows)):
        mean = debt[start:].mean()
        debt[start:] = {
            "spread": mean + (debt[start:] - mean) * (1.4 if start == ONSET_ROW else 2),
            "shift": debt[start:] + (0.6 if start == ONSET_ROW else 2),
            "segment": debt[start:] - 1.5 * is_east[start:],
        }[change]
    del columns["income"]
    alerts, _ = run_monitor(columns, fields={"segments": ["region"]})
    change_time, deadline = columns["ts"][[ONSET_ROW + gap_rows, ONSET_ROW + gap_rows + 1800]]
    (incident,) = [
        alert["data"]
        for alert in alerts
        if alert["type"].endswith("opened") and change_time < parse_time(alert["time"]) < deadline
    ]
    assert incident["summary"].startswith(expected_prefix)
    assert abs(parse_time(incident["onset"]) - change_time) < 6 * HOUR


def get_alert_after_second_change(columns, apply_change):
    """Apply a second change while an incident is open, and return the first alert within 36 hours."""
    start = ONSET_ROW + 3 * EVENTS_PER_DAY // 2
    apply_change(np.arange(len(columns["ts"])) >= start)
    change_time = columns["ts"][start]
    alerts, _ = run_monitor(columns)
    alerts = [alert for alert in alerts if not alert["data"]["settled"]]
    return next(
        alert for alert in alerts if change_time < parse_time(alert["time"]) < change_time + 36 * HOUR
    )


def test_shift_is_not_grouped_with_an_earlier_change_of_correlation():
    columns = generate_stationary_stream(16)
    np.random.default_rng(3).shuffle(columns["debt"][ONSET_ROW:])
    alert = get_alert_after_second_change(
        columns, lambda is_after: np.add(columns["debt"], 1.5 * is_after, out=columns["debt"])
    )
    assert list_transitions([alert]) == ["opened"]
    assert alert["data"]["summary"].startswith("debt rose")


def test_category_that_vanishes_from_a_drifted_feature_is_reported():
    columns = generate_stationary_stream(16)
    region = columns["region"]
    region[sample_row_indices(columns, 0.2)] = "south"
    alert = get_alert_after_second_change(
        columns, lambda is_after: np.putmask(region, is_after & (region == "west"), "north")
    )
    data = alert["data"]
    assert data["kind"] == "schema"
    assert data["summary"].startswith('region no longer has "west"')


def test_second_new_category_is_reported():
    columns = generate_stationary_stream(16)
    columns["region"][sample_row_indices(columns, 0.1)] = "moon"
    is_sampled = columns["id"] % 20 == 0
    alert = get_alert_after_second_change(
        columns, lambda is_after: np.putmask(columns["region"], is_after & is_sampled, "mars")
    )
    assert '"mars"' in alert["data"]["summary"]


def test_two_steps_in_one_direction_are_not_gradual_drift():
    columns = generate_stationary_stream(17)
    columns["debt"][ONSET_ROW:] += 0.9
    columns["debt"][ONSET_ROW + 3 * EVENTS_PER_DAY :] += 2.2
    incidents = list_latest_incidents(run_monitor(columns)[0])
    assert len(incidents) == 2
    for incident, row in zip(incidents, (ONSET_ROW, ONSET_ROW + 3 * EVENTS_PER_DAY), strict=True):
        assert incident["shape"] != "gradual"
        assert abs(parse_time(incident["onset"]) - columns["ts"][row]) < 3 * HOUR
