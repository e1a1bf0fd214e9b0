"""Traffic that drops, stops or surges opens a volume incident."""

import numpy as np
import pytest

from streamdrift.incidents.messages import list_latest_incidents
from streamdrift.times import DAY, HOUR, parse_time
from tests.scenarios import (
    ONSET_ROW,
    START_TIME,
    detect_single_incident,
    generate_stationary_stream,
    run_monitor,
    sample_row_indices,
)


@pytest.mark.parametrize(("fraction", "expected_text"), [(0.4, "traffic dropped"), (0, "traffic stopped")])
def test_traffic_drop_opens_and_resolves_one_incident(fraction, expected_text):
    columns = generate_stationary_stream()
    rows = np.r_[
        :ONSET_ROW,
        sample_row_indices(columns, fraction, end_row=ONSET_ROW + 3000),
        ONSET_ROW + 3000 : len(columns["ts"]),
    ]
    alerts, _ = run_monitor({name: column[rows] for name, column in columns.items()})
    assert {(alert["subject"], alert["data"]["kind"]) for alert in alerts} == {
        (alerts[0]["subject"], "volume")
    }
    assert alerts[-1]["data"]["summary"].startswith(expected_text)
    assert alerts[-1]["type"].endswith("resolved")


def test_second_stop_is_reported_within_the_open_incident():
    columns = generate_stationary_stream()
    rows = np.r_[:ONSET_ROW, ONSET_ROW + 1500 : ONSET_ROW + 1700, ONSET_ROW + 3200 : len(columns["ts"])]
    alerts, _ = run_monitor({name: column[rows] for name, column in columns.items()})
    assert len({alert["subject"] for alert in alerts}) == 1
    later_alerts = [alert for alert in alerts if columns["ts"][ONSET_ROW + 1700] < parse_time(alert["time"])]
    assert later_alerts[0]["data"]["summary"].startswith("traffic stopped")
    assert parse_time(later_alerts[0]["time"]) < columns["ts"][ONSET_ROW + 1900]


def test_traffic_surge_is_described():
    columns = generate_stationary_stream()
    columns["ts"][ONSET_ROW:] = (
        columns["ts"][ONSET_ROW] + (columns["ts"][ONSET_ROW:] - columns["ts"][ONSET_ROW]) // 3
    )
    assert detect_single_incident(columns)["summary"].startswith("traffic surged")


def select_rows(columns, keep_probabilities):
    is_kept = np.random.default_rng(2).random(len(keep_probabilities)) < keep_probabilities
    return {name: column[is_kept] for name, column in columns.items()}


def test_gradual_collapse_settles_and_a_later_stop_is_a_new_incident():
    columns = generate_stationary_stream(30)
    days = (columns["ts"] - START_TIME) / DAY
    probabilities = np.interp(days, [10, 16], [1, 0.12]) * ((days < 26) | (days > 27))
    collapse, stop = list_latest_incidents(run_monitor(select_rows(columns, probabilities))[0])
    assert collapse["summary"].startswith("traffic dropped")
    assert 10 <= (parse_time(collapse["onset"]) - START_TIME) / DAY < 14
    assert collapse["settled"]
    assert (stop["severity"], stop["settled"]) == ("critical", False)
    assert abs(parse_time(stop["onset"]) - START_TIME - 26 * DAY) < 3 * HOUR


def test_later_stop_does_not_replace_the_drop_that_came_first():
    columns = generate_stationary_stream(13)
    days = (columns["ts"] - START_TIME) / DAY
    probabilities = np.where(days < 10, 1, 0.4) * ((days < 12) | (days > 12.3))
    (incident,) = list_latest_incidents(run_monitor(select_rows(columns, probabilities))[0])
    assert incident["summary"].startswith("traffic dropped")
    assert "; then traffic stopped" in incident["summary"]
    assert abs(parse_time(incident["onset"]) - START_TIME - 10 * DAY) < 3 * HOUR


def test_sudden_collapse_does_not_settle():
    columns = generate_stationary_stream(18)
    _, status = run_monitor(select_rows(columns, np.where(columns["id"] < ONSET_ROW, 1, 0.08)))
    assert [(each.kind, each.severity) for each in status.open_incidents] == [("volume", "critical")]
