"""The result of a backtest, and its JSON form.

The JSON keys are a public interface. They are spelled out here, so renaming an attribute cannot change them.
"""

from dataclasses import dataclass
from typing import Any

from streamdrift.backtest.cases import BacktestCase
from streamdrift.backtest.recommendation import SettingsRecommendation
from streamdrift.backtest.scores import AlertingScore, BacktestEstimate, DetectionScore
from streamdrift.backtest.sensitivity import FeatureSensitivity
from streamdrift.report.formatting import TimeFormatter
from streamdrift.times import SECOND, format_time


@dataclass(frozen=True)
class FalseAlarmRecord:
    """An incident that opened in the unmodified history, outside all known incidents."""

    time: int
    kind: str
    summary: str


@dataclass(frozen=True)
class BacktestResult:
    monitor_name: str
    time_formatter: TimeFormatter
    event_count: int  # after the reference
    start_time: int
    end_time: int
    max_detection_delay: int  # a later alert is a miss
    cases: list[BacktestCase]
    scores: list[AlertingScore]  # the current settings first
    false_alarms: list[FalseAlarmRecord]  # of the current settings
    sensitivity_duration: int  # the time allowed to detect the shifts of ``sensitivities``
    sensitivities: list[FeatureSensitivity]
    recommendation: SettingsRecommendation
    notes: list[str]

    @property
    def current_score(self) -> AlertingScore:
        return self.scores[0]

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of backtest.json, with RFC 3339 times and durations in seconds."""
        return {
            "name": self.monitor_name,
            "timed": self.time_formatter.has_timestamps,
            "events": self.event_count,
            "start": format_time(self.start_time),
            "end": format_time(self.end_time),
            "within_seconds": self.max_detection_delay / SECOND,
            "changes": [
                {"kind": case.kind.value, "name": case.name, "onset": format_time(case.onset)}
                for case in self.cases
            ],
            "scores": [_score_to_dict(score) for score in self.scores],
            "false_alarms": [
                {"time": format_time(alarm.time), "kind": alarm.kind, "summary": alarm.summary}
                for alarm in self.false_alarms
            ],
            "sensitivity_seconds": self.sensitivity_duration / SECOND,
            "sensitivity": [
                {"feature": entry.feature, "size": entry.min_shift_sd, "meaning": entry.description}
                for entry in self.sensitivities
            ],
            "advice": {
                "changed": self.recommendation.is_change,
                "reason": self.recommendation.reason,
                "snippet": self.recommendation.toml,
            },
            "notes": self.notes,
        }


def _score_to_dict(score: AlertingScore) -> dict[str, Any]:
    return {
        "method": score.method_name,
        "settings": score.settings_description,
        "false_alarm_count": score.false_alarm_count,
        "false_alarms": _estimate_to_dict(score.monthly_false_alarms),
        "detection": _detection_to_dict(score.detection),
        "by_kind": {
            kind.value: _detection_to_dict(detection) for kind, detection in score.detection_by_kind.items()
        },
        "outcomes": [
            {"delay_seconds": outcome.delay_seconds, "charged": outcome.censored_delay_seconds}
            for outcome in score.outcomes
        ],
    }


def _detection_to_dict(detection: DetectionScore) -> dict[str, Any]:
    return {
        "changes": detection.case_count,
        "missed": detection.miss_count,
        "miss_rate": _estimate_to_dict(detection.miss_rate),
        "delay_seconds": _estimate_to_dict(detection.mean_delay_seconds),
    }


def _estimate_to_dict(estimate: BacktestEstimate) -> dict[str, float]:
    return {"value": estimate.value, "low": estimate.low, "high": estimate.high}
