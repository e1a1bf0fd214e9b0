"""Scores an alerting method: detection delay, miss rate and false alarm rate, with 95% intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import numpy as np
from scipy import special

from streamdrift.arrays import FloatArray
from streamdrift.backtest.cases import BacktestCase, CaseKind
from streamdrift.times import DAY, SECOND

MONTH = 30 * DAY

_INTERVAL_QUANTILES = np.array([0.025, 0.975])
_BOOTSTRAP_RESAMPLES = 2000


class AlertingMethod(Protocol):
    """What a backtest scores: streamdrift with some settings, or a baseline."""

    def get_alert_times(self) -> Sequence[int]:
        """Return the times of the alerts on the unmodified history."""

    def find_first_alert_time(self, case: BacktestCase) -> int | None:
        """Return the time of the first alert that detects ``case``, or ``None`` for a miss."""


class MethodKind(Enum):
    CURRENT_SETTINGS = auto()  # streamdrift, as configured
    CANDIDATE_SETTINGS = auto()  # streamdrift, with alternative settings
    BASELINE = auto()


@dataclass(frozen=True)
class BacktestEstimate:
    """A point estimate, with the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class CaseOutcome:
    """The result of one method on one case."""

    delay_seconds: float | None  # from the onset to the first alert; None for a miss
    censored_delay_seconds: float  # the same, except that a miss counts as an alert at the deadline


@dataclass(frozen=True)
class DetectionScore:
    """The results of one method on a set of cases."""

    case_count: int
    miss_count: int
    miss_rate: BacktestEstimate
    mean_delay_seconds: BacktestEstimate  # of the censored delays


@dataclass(frozen=True)
class AlertingScore:
    """All results of one method."""

    method_kind: MethodKind
    method_name: str
    settings_description: str
    false_alarm_count: int
    monthly_false_alarms: BacktestEstimate  # per 30 days
    detection: DetectionScore
    detection_by_kind: dict[CaseKind, DetectionScore]
    outcomes: tuple[CaseOutcome, ...]  # in the order of the cases


@dataclass(frozen=True)
class IncidentFreeIntervals:
    """The half-open time intervals in which an alert counts as a false alarm."""

    intervals: tuple[tuple[int, int], ...]

    @staticmethod
    def from_known_cases(
        known_cases: Sequence[BacktestCase], start_time: int, end_time: int, grace_period: int = 0
    ) -> IncidentFreeIntervals:
        """Return ``[start_time, end_time)`` without ``known_cases``.

        ``grace_period`` is also excluded after each case, because the data's recovery is a change too.
        """
        intervals = []
        for case in sorted(known_cases, key=lambda case: case.onset):
            intervals.append((start_time, min(case.onset, end_time)))
            start_time = max(start_time, case.deadline + grace_period)
        intervals.append((start_time, end_time))
        return IncidentFreeIntervals(tuple((start, end) for start, end in intervals if start < end))

    @property
    def duration(self) -> int:
        return sum(end - start for start, end in self.intervals)

    def contains_time(self, time: int) -> bool:
        return any(start <= time < end for start, end in self.intervals)


def score_method(
    method_kind: MethodKind,
    method_name: str,
    settings_description: str,
    method: AlertingMethod,
    cases: Sequence[BacktestCase],
    incident_free: IncidentFreeIntervals,
) -> AlertingScore:
    """Run ``method`` on each of ``cases``, and count its alerts in ``incident_free`` as false alarms."""
    outcomes = tuple(_create_outcome(method.find_first_alert_time(case), case) for case in cases)
    outcomes_by_kind: dict[CaseKind, list[CaseOutcome]] = {}
    for case, outcome in zip(cases, outcomes, strict=True):
        outcomes_by_kind.setdefault(case.kind, []).append(outcome)
    false_alarm_count = sum(map(incident_free.contains_time, method.get_alert_times()))
    return AlertingScore(
        method_kind=method_kind,
        method_name=method_name,
        settings_description=settings_description,
        false_alarm_count=false_alarm_count,
        monthly_false_alarms=estimate_monthly_rate(false_alarm_count, incident_free.duration),
        detection=_score_detection(outcomes),
        detection_by_kind={kind: _score_detection(group) for kind, group in outcomes_by_kind.items()},
        outcomes=outcomes,
    )


def _create_outcome(alert_time: int | None, case: BacktestCase) -> CaseOutcome:
    if alert_time is None:
        return CaseOutcome(None, (case.deadline - case.onset) / SECOND)
    delay_seconds = (alert_time - case.onset) / SECOND
    return CaseOutcome(delay_seconds, delay_seconds)


def _score_detection(outcomes: Sequence[CaseOutcome]) -> DetectionScore:
    miss_count = sum(outcome.delay_seconds is None for outcome in outcomes)
    miss_rate = estimate_proportion(miss_count, len(outcomes))
    delays = np.array([outcome.censored_delay_seconds for outcome in outcomes])
    return DetectionScore(len(outcomes), miss_count, miss_rate, estimate_mean(delays))


def estimate_proportion(count: int, trial_count: int) -> BacktestEstimate:
    """Return ``count / trial_count``, with the exact Clopper-Pearson interval."""
    complement = trial_count - count
    low, high = special.betaincinv([count, count + 1], [complement + 1, complement], _INTERVAL_QUANTILES)
    return BacktestEstimate(
        value=count / trial_count,
        low=float(low) if count else 0.0,
        high=float(high) if complement else 1.0,
    )


def estimate_monthly_rate(count: int, duration: int) -> BacktestEstimate:
    """Return the rate per 30 days of ``count`` events in ``duration``, with Garwood's Poisson interval."""
    low, high = special.gammaincinv([count, count + 1], _INTERVAL_QUANTILES) * MONTH / duration
    return BacktestEstimate(count * MONTH / duration, float(low) if count else 0.0, float(high))


def estimate_mean(values: FloatArray) -> BacktestEstimate:
    """Return the mean of ``values``, with a percentile bootstrap interval from a fixed seed."""
    resamples = np.random.default_rng(0).choice(values, (_BOOTSTRAP_RESAMPLES, len(values)))
    low, high = np.quantile(resamples.mean(axis=1), _INTERVAL_QUANTILES).tolist()
    return BacktestEstimate(float(values.mean()), low, high)
