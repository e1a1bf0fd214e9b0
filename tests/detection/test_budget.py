"""The division of the false-alarm budget, and its effect on detection."""

import pytest

from streamdrift.detection import budget
from streamdrift.reference.feature_statistics import StatisticType
from tests.scenarios import ONSET_ROW, generate_stationary_stream, run_monitor


def test_budget_fractions_sum_to_one():
    assert (
        sum(budget.BUDGET_FRACTION_BY_STATISTIC_TYPE.values())
        + budget.OMNIBUS_BUDGET_FRACTION
        + budget.WINDOW_TEST_BUDGET_FRACTION
        + budget.CHANGE_DETECTOR_BUDGET_FRACTION
        == pytest.approx(1)
    )
    assert set(budget.BUDGET_FRACTION_BY_STATISTIC_TYPE) == set(StatisticType)


@pytest.mark.slow
def test_stricter_budget_delays_detection():
    columns = generate_stationary_stream()
    columns["debt"][ONSET_ROW:] += 0.4
    loose_alert, strict_alert = (
        run_monitor(columns, alerts={"false_alarm_every": interval})[0][0] for interval in ("7d", "36500d")
    )
    assert loose_alert["time"] < strict_alert["time"]
