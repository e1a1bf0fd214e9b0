import numpy as np
import pytest
from scipy import stats

from streamdrift.backtest.baselines import AlwaysAlarmBaseline, PeriodicBaseline
from streamdrift.backtest.cases import BacktestCase, CaseKind
from streamdrift.backtest.scores import (
    MONTH,
    IncidentFreeIntervals,
    MethodKind,
    estimate_mean,
    estimate_monthly_rate,
    estimate_proportion,
    score_method,
)
from streamdrift.times import DAY


@pytest.mark.parametrize(("count", "trial_count"), [(0, 8), (3, 8), (8, 8), (1, 1)])
def test_proportion_has_the_exact_binomial_interval(count, trial_count):
    estimate = estimate_proportion(count, trial_count)
    expected_interval = stats.binomtest(count, trial_count).proportion_ci()
    assert (estimate.low, estimate.high) == pytest.approx(expected_interval)


@pytest.mark.parametrize("count", [0, 1, 40])
def test_monthly_rate_has_the_exact_poisson_interval(count):
    estimate = estimate_monthly_rate(count, 3 * MONTH)
    assert estimate.value == pytest.approx(count / 3)
    assert stats.poisson.cdf(count, 3 * estimate.high) == pytest.approx(0.025)
    assert stats.poisson.sf(count - 1, 3 * estimate.low) == pytest.approx(0.025 if count else 1)


def test_bootstrap_interval_of_a_mean_has_about_its_nominal_coverage():
    samples = np.random.default_rng(0).exponential(size=(200, 32))
    coverage = np.mean([estimate.low <= 1 <= estimate.high for estimate in map(estimate_mean, samples)])
    assert 0.88 < coverage < 0.99


def test_alerts_during_known_incidents_are_detections_and_not_false_alarms():
    cases = [
        BacktestCase(CaseKind.KNOWN, "a", 10 * DAY, 20 * DAY),
        BacktestCase(CaseKind.KNOWN, "b", 12 * DAY, 13 * DAY),
    ]
    incident_free = IncidentFreeIntervals.from_known_cases(cases, 0, 40 * DAY)
    assert incident_free.duration == 30 * DAY

    def score_baseline(baseline):
        return score_method(MethodKind.BASELINE, "", "", baseline, cases, incident_free)

    weekly_score = score_baseline(PeriodicBaseline(range(0, 40 * DAY, 7 * DAY)))
    assert weekly_score.monthly_false_alarms.value == 5
    assert [outcome.delay_seconds for outcome in weekly_score.outcomes] == [4 * 86_400, None]
    assert weekly_score.detection.mean_delay_seconds.value == 2.5 * 86_400
    assert score_baseline(AlwaysAlarmBaseline(range(0, 40 * DAY, DAY))).detection.mean_delay_seconds.high == 0
    assert score_baseline(PeriodicBaseline(range(0))).detection.miss_count == 2
