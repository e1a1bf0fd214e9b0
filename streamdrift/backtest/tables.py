"""Formats a backtest's result as tables of text, for both the terminal and the HTML report."""

from collections.abc import Sequence
from dataclasses import dataclass

from streamdrift.backtest.result import BacktestResult
from streamdrift.backtest.scores import AlertingScore, BacktestEstimate, DetectionScore, MethodKind
from streamdrift.report.formatting import format_display_number
from streamdrift.times import DAY, HOUR, MINUTE, SECOND

_DELAY_UNITS = (("days", DAY), ("hours", HOUR), ("minutes", MINUTE))
_MIN_UNITS_PER_MAX_DELAY = 10  # so that delays have about two significant digits


@dataclass(frozen=True)
class BacktestTable:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def format_seconds(result: BacktestResult, seconds: float) -> str:
    """Format a duration in seconds, or as a row count if the input has no timestamps."""
    return result.time_formatter.format_span(round(seconds * SECOND))


def get_display_name(score: AlertingScore) -> str:
    """Return a short unique name. Candidates have the same method name, so their settings identify them."""
    is_candidate = score.method_kind is MethodKind.CANDIDATE_SETTINGS
    return score.settings_description if is_candidate else score.method_name


def select_delay_unit(result: BacktestResult) -> tuple[str, int]:
    """Return the name of the unit in which to display delays, and its length in seconds."""
    if not result.time_formatter.has_timestamps:
        return "rows", 1
    for name, duration in _DELAY_UNITS:
        if result.max_detection_delay >= _MIN_UNITS_PER_MAX_DELAY * duration:
            return name, duration // SECOND
    return "seconds", 1


def build_comparison_table(result: BacktestResult, *, include_settings: bool = True) -> BacktestTable:
    """Return one row per alerting method. Without ``include_settings``, the table fits a narrow terminal."""
    unit_name, unit_seconds = select_delay_unit(result)
    rows = []
    for score in result.scores:
        names = (score.method_name, score.settings_description)
        rows.append(
            (
                *(names if include_settings else [get_display_name(score)]),
                _format_estimate(score.monthly_false_alarms),
                _format_misses(score.detection),
                _format_estimate(score.detection.mean_delay_seconds, unit_seconds),
            )
        )
    name_headers = ("alerting", "settings") if include_settings else ("alerting",)
    headers = (*name_headers, "false alarms a month", "missed", f"mean delay, {unit_name}")
    return BacktestTable("Every way of alerting, with 95% intervals", headers, rows)


def build_delay_table(result: BacktestResult) -> BacktestTable:
    """Return one row per alerting method, with one column per kind of case."""

    def format_cell(detection: DetectionScore) -> str:
        delay = format_seconds(result, detection.mean_delay_seconds.value)
        return f"{delay}, {detection.miss_count} missed" if detection.miss_count else delay

    detection_by_kind = result.current_score.detection_by_kind
    kind_headers = [f"{kind} ({detection.case_count})" for kind, detection in detection_by_kind.items()]
    rows = [
        (score.method_name, score.settings_description, *map(format_cell, score.detection_by_kind.values()))
        for score in result.scores
    ]
    return BacktestTable("Mean delay by kind of change", ("alerting", "settings", *kind_headers), rows)


def build_sensitivity_table(result: BacktestResult) -> BacktestTable:
    rows = [
        (entry.feature, format_display_number(entry.min_shift_sd), entry.description)
        for entry in result.sensitivities
    ]
    title = (
        f"The smallest shift caught within {result.time_formatter.format_span(result.sensitivity_duration)}"
    )
    return BacktestTable(title, ("feature", "standard deviations", "in its own units"), rows)


def build_case_table(result: BacktestResult) -> BacktestTable:
    rows = []
    for case, outcome in zip(result.cases, result.current_score.outcomes, strict=True):
        delay = "missed" if outcome.delay_seconds is None else format_seconds(result, outcome.delay_seconds)
        rows.append((result.time_formatter.format_time(case.onset), case.kind.value, case.name, delay))
    headers = ("onset", "kind", "change", "found after")
    return BacktestTable("Each change, under the current settings", headers, rows)


def build_false_alarm_table(result: BacktestResult) -> BacktestTable:
    rows = [
        (result.time_formatter.format_time(alarm.time), alarm.kind, alarm.summary)
        for alarm in result.false_alarms
    ]
    headers = ("opened", "kind", "summary")
    return BacktestTable("The incidents counted as false, under the current settings", headers, rows)


def _format_misses(detection: DetectionScore) -> str:
    rate = detection.miss_rate
    return f"{detection.miss_count}/{detection.case_count} ({100 * rate.low:.0f}-{rate.high:.0%})"


def _format_estimate(estimate: BacktestEstimate, divisor: int = 1) -> str:
    def format_number(number: float) -> str:
        scaled = number / divisor
        return f"{scaled:.0f}" if scaled >= 10 else f"{scaled:.1f}"

    return f"{format_number(estimate.value)} ({format_number(estimate.low)}-{format_number(estimate.high)})"
