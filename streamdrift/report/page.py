"""Renders the HTML report of a replay, which the sidecar also serves as its live page."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from streamdrift.incidents.messages import RETRAIN_REQUESTED, CloudEvent
from streamdrift.report import charts
from streamdrift.report.document import render_document
from streamdrift.report.formatting import TimeFormatter, to_epoch_microseconds
from streamdrift.report.health_summary import build_retrain_action, get_priority_key, summarize_health
from streamdrift.report.incidents import build_incident_views
from streamdrift.report.live_state import CHART_RANGE_DURATIONS, LiveState
from streamdrift.report.performance import PerformanceSection
from streamdrift.report.quality import summarize_feature_quality
from streamdrift.report.retraining import build_retraining_chart
from streamdrift.report.time_series import MetricSelection, TimeRange

_RELOAD_INTERVAL_SECONDS = 30

# These limits keep the page under 5 MB. The output files and topics are complete.
_MAX_DETAILED_INCIDENTS = 150
_MAX_TIMELINE_INCIDENTS = 1500
_MAX_DISTRIBUTIONS_PER_INCIDENT = 3
_MAX_TABLE_ROWS = 100


def render_report(
    monitor_name: str,
    messages: Sequence[CloudEvent],
    metrics: pa.Table,
    summary: Mapping[str, Any],
    *,
    live_state: LiveState | None = None,
    chart_start_time: int | None = None,
) -> str:
    """Return the HTML page for the published ``messages`` and ``metrics``, and the contents of summary.json.

    ``metrics`` has one revision of each row. With ``live_state``, the page reloads itself. The time charts
    and the rates of faulty values start at ``chart_start_time``; it does not affect the health summary.
    """
    time_formatter = TimeFormatter.from_summary(summary)
    metric_rows = MetricSelection(metrics)
    rows_by_metric = metric_rows.group_by("metric")
    # The sort is stable, so incidents of equal priority are listed newest first.
    incident_views = build_incident_views(messages)
    incidents = sorted((view.data for view in reversed(incident_views.values())), key=get_priority_key)
    detailed_incidents = incidents[:_MAX_DETAILED_INCIDENTS]
    signals = [message for message in messages if message["type"] == RETRAIN_REQUESTED][-_MAX_TABLE_ROWS:]
    time_range = _compute_time_range(rows_by_metric.get("events", metric_rows), incidents, summary)
    start_time, end_time = time_range or (0, 0)
    reference_range = _get_reference_range(summary)
    reference_end_time = reference_range.end if reference_range else None
    performance = PerformanceSection(rows_by_metric, reference_end_time, time_formatter)
    has_recent_performance = performance.has_measurements_after((start_time + end_time) // 2)
    charted_performance = performance
    if chart_start_time is not None and chart_start_time > start_time:
        start_time = chart_start_time
        rows_by_metric = {
            metric: charted_rows
            for metric, rows in rows_by_metric.items()
            if (charted_rows := rows.filter_ending_after(start_time))
        }
        charted_performance = PerformanceSection(rows_by_metric, reference_end_time, time_formatter)
    quality_summaries = summarize_feature_quality(rows_by_metric)[:_MAX_TABLE_ROWS]

    def select_overall_rows(metric: str) -> MetricSelection:
        return rows_by_metric.get(metric, MetricSelection(metrics[:0])).filter_equal(segment=None)

    optional_charts = {
        "timeline": charts.build_timeline_chart(
            incidents[:_MAX_TIMELINE_INCIDENTS], signals, end_time, time_formatter
        ),
        "traffic": charts.build_volume_chart(select_overall_rows("events"), end_time, time_formatter),
        "retraining": build_retraining_chart(rows_by_metric, time_formatter),
        "performance": charted_performance.build_metric_chart(),
        "calibration": performance.build_calibration_chart(),
        "segments": charted_performance.build_segment_chart(),
        **charts.build_feature_charts(
            select_overall_rows("drift_score"), select_overall_rows("median"), time_formatter
        ),
        "missing": charts.build_feature_metric_chart(
            select_overall_rows("missing_rate"),
            [quality.feature for quality in quality_summaries],
            "missing",
            time_formatter,
            is_percentage=True,
        ),
    }
    chart_specs = {key: chart for key, chart in optional_charts.items() if chart}
    chart_specs |= _build_distribution_charts(detailed_incidents)

    to_position = time_formatter.to_axis_position
    right_padding = (end_time - start_time) // 100
    visible_reference = reference_range if reference_range and reference_range.end > start_time else None
    chart_data = {
        "charts": chart_specs,
        "hasTimestamps": time_formatter.has_timestamps,
        "axisRange": [to_position(start_time), to_position(end_time + right_padding)],
        "referenceRange": visible_reference and [to_position(time) for time in visible_reference],
        "reloadSeconds": _RELOAD_INTERVAL_SECONDS if live_state else None,
    }

    # A replay also counts records with invalid timestamps as rejected, so they must not be added again.
    deduplicated_summary = summary if live_state else {**summary, "stray": 0}
    return render_document(
        "report.html",
        chart_data,
        monitor_name=monitor_name,
        is_live=live_state is not None,
        live_state=live_state,
        chart_range_names=CHART_RANGE_DURATIONS.keys(),
        summary=summary,
        time_formatter=time_formatter,
        time_range=time_range,
        reference_range=reference_range,
        health=summarize_health(incidents, signals, deduplicated_summary, has_recent_performance, live_state),
        incidents=incidents,
        incident_views=incident_views,
        detailed_incidents=detailed_incidents,
        brief_incidents=incidents[_MAX_DETAILED_INCIDENTS:_MAX_TIMELINE_INCIDENTS],
        retrain_signals=[(s, build_retrain_action(s, time_formatter)) for s in reversed(signals)],
        performance=performance,
        quality_summaries=quality_summaries,
        chart_keys=chart_specs.keys(),
        max_table_rows=_MAX_TABLE_ROWS,
    )


def _build_distribution_charts(incidents: Sequence[Mapping[str, Any]]) -> dict[str, charts.ChartSpec]:
    """Return the incidents' histograms, under the keys that incident.html uses."""
    return {
        f"{incident['id']}-{index}": charts.build_distribution_chart(distribution)
        for incident in incidents
        for index, distribution in enumerate(incident["distributions"][:_MAX_DISTRIBUTIONS_PER_INCIDENT])
    }


def _get_reference_range(summary: Mapping[str, Any]) -> TimeRange | None:
    start = summary.get("reference_start")
    end = summary.get("reference_end")
    if start is None or end is None:
        return None
    return TimeRange(to_epoch_microseconds(start), to_epoch_microseconds(end))


def _compute_time_range(
    metric_rows: MetricSelection, incidents: Sequence[Mapping[str, Any]], summary: Mapping[str, Any]
) -> TimeRange | None:
    """Return the range that covers all incidents and events, or ``None`` if there are none."""
    times = [
        to_epoch_microseconds(incident[key])
        for incident in incidents
        for key in ("onset", "opened", "resolved")
        if incident[key]
    ]
    if len(metric_rows):
        times.append(int(metric_rows.start_times.min()))
        # The last reporting period may extend past the newest event.
        times.append(to_epoch_microseconds(summary.get("newest") or int(metric_rows.end_times.max())))
    return TimeRange(min(times), max(times)) if times else None
