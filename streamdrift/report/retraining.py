"""Builds the report's chart of what retraining would gain over time, and of what it has gained."""

from collections.abc import Mapping

import pyarrow as pa

from streamdrift.report.charts import MAX_TIME_STEPS, ChartSpec, LineStyle, build_line, build_time_axis
from streamdrift.report.formatting import TimeFormatter
from streamdrift.report.time_series import ChartTimeGrid, MetricSelection

# Each line's metric, legend text and style.
_LINES: tuple[tuple[str, str, LineStyle], ...] = (
    ("retrain_gain", "what retraining would gain", "primary"),
    ("retrain_gain_expected", "expected of the deployed version", "estimate"),
    ("retrain_gain_realised", "realised by the deployed version", "reference"),
)


def build_retraining_chart(
    rows_by_metric: Mapping[str | None, MetricSelection], time_formatter: TimeFormatter
) -> ChartSpec | None:
    """Return a line chart of the gains over the periods that they were measured on, or None without any."""
    lines = [(name, style, rows) for metric, name, style in _LINES if (rows := rows_by_metric.get(metric))]
    if not lines:
        return None
    all_rows = MetricSelection(pa.concat_tables(rows.table for *_, rows in lines))
    start_time = int(all_rows.start_times.min())
    # The periods overlap and differ in duration, so none of them is a suitable step.
    duration = int(all_rows.end_times.max()) - start_time
    grid = ChartTimeGrid(start_time, duration // MAX_TIME_STEPS + 1, MAX_TIME_STEPS)
    view = {
        "label": "",
        "lines": [build_line(name, style, rows.resample_mean(grid)) for name, style, rows in lines],
    }
    return {"kind": "lines", "views": [view], "isPercentage": True, **build_time_axis(grid, time_formatter)}
