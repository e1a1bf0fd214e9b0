"""Builds the JSON specs of the incident, feature and volume charts, which ``assets/charts.js`` draws.

A spec's ``kind`` selects its renderer there. A builder returns ``None`` if it has no data to draw.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from streamdrift.incidents.messages import CloudEvent
from streamdrift.report.formatting import TimeFormatter, truncate_middle
from streamdrift.report.time_series import ChartTimeGrid, MetricSelection, PooledMetricSeries, to_rounded_list

type ChartSpec = dict[str, Any]
# The keys of LINE_STYLES in charts.js.
type LineStyle = Literal["primary", "reference", "estimate", "baseline", "persistence"]

MAX_TIME_STEPS = 120  # points along a time axis

_MAX_CHART_FEATURES = 600
_MAX_LABEL_LENGTH = 300  # charts.js searches the whole label, and shortens it for an axis
_MAX_BIN_LABEL_LENGTH = 24
_MAX_TOOLTIP_LENGTH = 140
_ALARM_DRIFT_SCORE = 1  # a drift score is a statistic divided by its threshold
_VOLUME_CHART_HEIGHT_PIXELS = 160


def format_label(text: str | None) -> str:
    return truncate_middle(text or "", _MAX_LABEL_LENGTH)


def build_time_axis(grid: ChartTimeGrid, time_formatter: TimeFormatter) -> ChartSpec:
    """Return the first point's position and the points' spacing. Each point is at the center of its step."""
    return {
        "x0": time_formatter.to_axis_position(grid.start_time + grid.step_duration // 2),
        "dx": time_formatter.to_axis_position(grid.step_duration),
    }


def build_line(
    name: str, style: LineStyle, series: PooledMetricSeries, significant_digits: int = 4
) -> ChartSpec:
    """Return one line of a line chart, with its confidence band if ``series`` has one."""
    line: ChartSpec = {"name": name, "style": style, "y": to_rounded_list(series.value, significant_digits)}
    if np.isfinite(series.low).any():
        line["low"] = to_rounded_list(series.low, significant_digits)
        line["high"] = to_rounded_list(series.high, significant_digits)
    is_provisional = series.provisional_proportion > 0
    if style == "primary" and is_provisional.any():
        line["isProvisional"] = is_provisional.astype(int).tolist()
    return line


def build_timeline_chart(
    incidents: Sequence[Mapping[str, Any]],
    retrain_signals: Sequence[CloudEvent],
    end_time: int,
    time_formatter: TimeFormatter,
) -> ChartSpec | None:
    """Return a bar per incident and a marker per signal. The bar of an open incident ends at ``end_time``."""
    if not incidents:
        return None
    to_position = time_formatter.to_axis_position
    bars = [
        {
            "id": incident["id"],
            "kind": incident["kind"],
            "severity": incident["severity"],
            "onset": min(to_position(incident["onset"]), to_position(incident["opened"])),
            "opened": to_position(incident["opened"]),
            "end": to_position(incident["resolved"] or end_time),
            "summary": truncate_middle(incident["summary"], _MAX_TOOLTIP_LENGTH),
        }
        for incident in incidents
    ]
    markers = [
        {"position": to_position(signal["time"]), "strategy": signal["data"]["strategy"]}
        for signal in retrain_signals
    ]
    return {"kind": "timeline", "incidents": bars, "signals": markers}


def build_distribution_chart(distribution: Mapping[str, Any]) -> ChartSpec:
    """Return the histograms of one entry of an incident's ``distributions``."""
    return {
        "kind": "distribution",
        "bins": [truncate_middle(name, _MAX_BIN_LABEL_LENGTH) for name in distribution["bins"]],
        "before": to_rounded_list(np.array(distribution["before"], float), 3),
        "after": to_rounded_list(np.array(distribution["after"], float), 3),
    }


def build_feature_charts(
    drift_scores: MetricSelection, medians: MetricSelection, time_formatter: TimeFormatter
) -> dict[str, ChartSpec | None]:
    """Return a heat map of each feature's maximum drift score per step, and a chart of the medians.

    Features are sorted by their number of steps in alarm, and then by their maximum score, both descending.
    """
    drift_scores = drift_scores.filter_not_null("value")
    if not len(drift_scores):
        return {}
    grid = drift_scores.build_grid(MAX_TIME_STEPS)
    max_scores = {
        feature: rows.resample_mean(grid).max_value
        for feature, rows in drift_scores.group_by("feature").items()
        if feature is not None
    }

    def get_sort_key(feature: str) -> tuple[float, float]:
        alarm_step_count = np.sum(max_scores[feature] >= _ALARM_DRIFT_SCORE, dtype=float)
        return -alarm_step_count, -np.fmax.reduce(max_scores[feature], initial=0)

    features = sorted(max_scores, key=get_sort_key)[:_MAX_CHART_FEATURES]
    rows = [{"name": format_label(name), "z": to_rounded_list(max_scores[name], 2)} for name in features]
    return {
        "drift-scores": {"kind": "heatMap", "rows": rows, **build_time_axis(grid, time_formatter)},
        "medians": build_feature_metric_chart(medians, features, "median", time_formatter),
    }


def build_feature_metric_chart(
    metric_rows: MetricSelection,
    features: Sequence[str],
    line_name: str,
    time_formatter: TimeFormatter,
    *,
    is_percentage: bool = False,
) -> ChartSpec | None:
    """Return a line chart of one metric, with a selectable view for each of ``features`` that has values."""
    rows_by_feature = metric_rows.filter_not_null("value").group_by("feature")
    features = [feature for feature in dict.fromkeys(features) if feature in rows_by_feature]
    if not features:
        return None
    grid = metric_rows.build_grid(MAX_TIME_STEPS)
    views = []
    for feature in features:
        series = rows_by_feature[feature].resample_mean(grid)
        line = build_line(line_name, "primary", series, significant_digits=3)
        views.append({"label": format_label(feature), "lines": [line]})
    time_axis = build_time_axis(grid, time_formatter)
    return {"kind": "lines", "views": views, "isPercentage": is_percentage, **time_axis}


def build_volume_chart(
    event_counts: MetricSelection, end_time: int, time_formatter: TimeFormatter
) -> ChartSpec | None:
    """Return a line chart of the events per step, up to ``end_time``."""
    if not len(event_counts) or not time_formatter.has_timestamps:
        return None
    grid = event_counts.build_grid(MAX_TIME_STEPS)
    # A last step that is under 95% complete is omitted, because it would appear as a drop in volume.
    tolerance = grid.step_duration // 20
    complete_step_count = (end_time + tolerance - grid.start_time) // grid.step_duration
    line = {
        "name": f"events per {time_formatter.format_span(grid.step_duration)}",
        "style": "primary",
        "y": to_rounded_list(event_counts.resample_sum(grid)[:complete_step_count]),
    }
    return {
        "kind": "lines",
        "views": [{"label": "", "lines": [line]}],
        "includeZero": True,
        "height": _VOLUME_CHART_HEIGHT_PIXELS,
        **build_time_axis(grid, time_formatter),
    }
