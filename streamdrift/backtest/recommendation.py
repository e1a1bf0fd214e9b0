"""Generates the candidate alert settings of a backtest, and recommends one from their scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import tomlkit

from streamdrift.arrays import FloatArray
from streamdrift.backtest.scores import MONTH, AlertingScore, estimate_mean
from streamdrift.config import Config
from streamdrift.report.formatting import format_display_number
from streamdrift.times import DAY, HOUR, MINUTE, SECOND

# Settings that are recommended for their lower false alarm rate may raise the miss rate by this much.
_MAX_MISS_RATE_INCREASE = 0.15


@dataclass(frozen=True)
class AlertSettingsCandidate:
    """Values for the two keys of the config's ``[alerts]`` section that a backtest varies."""

    false_alarm_every: int
    min_effect: float

    def __str__(self) -> str:
        return f"every {_format_exact_duration(self.false_alarm_every)}, effect {self.min_effect:g}"

    def apply_to_config(self, config: Config) -> Config:
        return config.with_overrides(
            "alerts", false_alarm_every=self.false_alarm_every, min_effect=self.min_effect
        )

    def to_toml(self) -> str:
        """Return the ``[alerts]`` section for a config file."""
        section = {
            "false_alarm_every": _format_exact_duration(self.false_alarm_every),
            "min_effect": self.min_effect,
        }
        return tomlkit.dumps({"alerts": section})


@dataclass(frozen=True)
class SettingsRecommendation:
    is_change: bool  # whether the recommended settings differ from the current ones
    reason: str
    toml: str  # the recommended ``[alerts]`` section

    @property
    def headline(self) -> str:
        return "Change to these settings" if self.is_change else "Keep the current settings"


def generate_candidates(
    config: Config, false_alarm_intervals: Sequence[int], min_effects: Sequence[float]
) -> list[AlertSettingsCandidate]:
    """Return the current settings, and then every distinct combination of the two sequences.

    An empty sequence stands for the current value. If both are empty, the default candidates are used.
    """
    current = AlertSettingsCandidate(config.alerts.false_alarm_every, config.alerts.min_effect)
    if false_alarm_intervals or min_effects:
        grid = product(
            false_alarm_intervals or [current.false_alarm_every], min_effects or [current.min_effect]
        )
        alternatives = [AlertSettingsCandidate(interval, effect) for interval, effect in grid]
    else:
        alternatives = _generate_default_candidates(current)
    return list(dict.fromkeys([current, *alternatives]))


def recommend_settings(scores: Mapping[AlertSettingsCandidate, AlertingScore]) -> SettingsRecommendation:
    """Recommend one key of ``scores``, whose first entry must be the current settings.

    The current settings are kept unless the confidence intervals support a change.
    """
    current_settings, current_score = next(iter(scores.items()))
    monthly_budget = MONTH / current_settings.false_alarm_every
    if current_score.monthly_false_alarms.low > monthly_budget:
        alternative, explanation = _select_lower_false_alarm_rate(scores, current_score, monthly_budget)
    else:
        alternative, explanation = _select_lower_delay(scores, current_score, monthly_budget)
    reason = (
        f"The current settings raise {format_display_number(current_score.monthly_false_alarms.value)} "
        f"false alarms a month ({current_score.false_alarm_count} in all), "
        f"against a budget of {format_display_number(monthly_budget)}. {explanation}"
    )
    return SettingsRecommendation(
        alternative is not None, reason, (alternative or current_settings).to_toml()
    )


def _generate_default_candidates(current: AlertSettingsCandidate) -> list[AlertSettingsCandidate]:
    """Return one more sensitive and three less sensitive variants of ``current``."""
    short_interval = current.false_alarm_every // 5
    long_interval = 6 * current.false_alarm_every
    medium_effect = round(max(0.2, 2.5 * current.min_effect), 3)
    large_effect = round(max(0.5, 5 * current.min_effect), 3)
    return [
        AlertSettingsCandidate(short_interval, current.min_effect),
        AlertSettingsCandidate(long_interval, current.min_effect),
        AlertSettingsCandidate(current.false_alarm_every, medium_effect),
        AlertSettingsCandidate(long_interval, large_effect),
    ]


def _select_lower_false_alarm_rate(
    scores: Mapping[AlertSettingsCandidate, AlertingScore], current: AlertingScore, monthly_budget: float
) -> tuple[AlertSettingsCandidate | None, str]:
    """Return settings with significantly fewer false alarms than ``current``, if any, and an explanation."""

    def get_sort_key(settings: AlertSettingsCandidate) -> tuple[float, float]:
        # All rates within the budget tie, and the mean delay breaks the tie.
        score = scores[settings]
        return max(score.monthly_false_alarms.value, monthly_budget), _get_delays(score).mean()

    max_miss_rate = current.detection.miss_rate.value + _MAX_MISS_RATE_INCREASE
    eligible = [key for key, score in scores.items() if score.detection.miss_rate.value <= max_miss_rate]
    best_settings = min(eligible, key=get_sort_key)
    best_rate = scores[best_settings].monthly_false_alarms.value
    if best_rate >= current.monthly_false_alarms.low:
        return None, "No others were clearly quieter without missing changes. Were those incidents real?"
    detection = scores[best_settings].detection
    return best_settings, (
        f"These raise {format_display_number(best_rate)}, and miss {detection.miss_count} of "
        f"{detection.case_count} changes, against {current.detection.miss_count}."
    )


def _select_lower_delay(
    scores: Mapping[AlertSettingsCandidate, AlertingScore], current: AlertingScore, monthly_budget: float
) -> tuple[AlertSettingsCandidate | None, str]:
    """Return significantly faster settings within ``monthly_budget``, if any, and an explanation."""
    eligible = [key for key, score in scores.items() if score.monthly_false_alarms.high <= monthly_budget]
    if eligible:
        best_settings = min(eligible, key=lambda settings: _get_delays(scores[settings]).mean())
        # A paired comparison: all settings were scored on the same cases.
        delay_reduction = estimate_mean(_get_delays(current) - _get_delays(scores[best_settings]))
        if delay_reduction.low > 0:
            relative_reduction = delay_reduction.value / _get_delays(current).mean()
            return best_settings, f"These find changes {relative_reduction:.0%} sooner, within that budget."
    return None, "No others were clearly both faster and within that budget."


def _get_delays(score: AlertingScore) -> FloatArray:
    return np.array([outcome.censored_delay_seconds for outcome in score.outcomes], float)


def _format_exact_duration(duration: int) -> str:
    """Format ``duration`` without rounding, in the largest unit that divides it."""
    for unit, suffix in ((DAY, "d"), (HOUR, "h"), (MINUTE, "m")):
        if duration % unit == 0:
            return f"{duration // unit}{suffix}"
    return f"{duration / SECOND:f}".rstrip("0").rstrip(".") + "s"
