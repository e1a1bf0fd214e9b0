import tomllib
from dataclasses import dataclass

import pytest

from streamdrift.backtest.cases import BacktestCase, CaseKind
from streamdrift.backtest.recommendation import (
    AlertSettingsCandidate,
    generate_candidates,
    recommend_settings,
)
from streamdrift.backtest.scores import MONTH, IncidentFreeIntervals, MethodKind, score_method
from streamdrift.config import Config, parse_config
from streamdrift.times import DAY, HOUR, MINUTE

CURRENT = AlertSettingsCandidate(30 * DAY, 0.08)
CANDIDATE = AlertSettingsCandidate(6 * DAY, 0.25)


@dataclass(frozen=True)
class FakeMethod:
    """An ``AlertingMethod`` that detects every case after ``delay``, or none if ``delay`` is ``None``."""

    false_alarm_count: int
    delay: int | None

    def get_alert_times(self):
        return range(self.false_alarm_count)

    def find_first_alert_time(self, case):
        return None if self.delay is None else case.onset + self.delay


@pytest.mark.parametrize(
    ("month_count", "current_method", "candidate_method", "expected_settings"),
    [
        pytest.param(12, FakeMethod(1, 2 * HOUR), FakeMethod(2, HOUR), CANDIDATE, id="faster-within-budget"),
        pytest.param(1, FakeMethod(0, 2 * HOUR), FakeMethod(0, HOUR), CURRENT, id="history-too-short"),
        pytest.param(12, FakeMethod(1, HOUR), FakeMethod(0, HOUR), CURRENT, id="equal-delay"),
        pytest.param(12, FakeMethod(60, HOUR), FakeMethod(6, 2 * HOUR), CANDIDATE, id="fewer-false-alarms"),
        pytest.param(12, FakeMethod(60, HOUR), FakeMethod(0, None), CURRENT, id="misses-every-case"),
    ],
)
def test_change_is_recommended_only_for_a_significant_improvement(
    month_count, current_method, candidate_method, expected_settings
):
    cases = [BacktestCase(CaseKind.SHIFT, "", day * DAY, (day + 1) * DAY) for day in range(10)]
    incident_free = IncidentFreeIntervals.from_known_cases([], 0, month_count * MONTH)
    scores = {
        CURRENT: score_method(MethodKind.CURRENT_SETTINGS, "", "", current_method, cases, incident_free),
        CANDIDATE: score_method(
            MethodKind.CANDIDATE_SETTINGS, "", "", candidate_method, cases, incident_free
        ),
    }
    recommendation = recommend_settings(scores)
    assert recommendation.toml == expected_settings.to_toml()
    assert recommendation.is_change == (expected_settings is CANDIDATE)


@pytest.mark.parametrize("min_effect", [0.0, 0.125, 0.123456789])
@pytest.mark.parametrize("false_alarm_interval", [30 * DAY, 36 * HOUR, 7 * MINUTE, 100_000_000, 1_500_000])
def test_toml_round_trips_to_the_scored_settings(false_alarm_interval, min_effect):
    for settings in generate_candidates(Config(), [false_alarm_interval], [min_effect]):
        parsed_config = parse_config(tomllib.loads(settings.to_toml()))
        assert parsed_config.alerts == settings.apply_to_config(Config()).alerts
