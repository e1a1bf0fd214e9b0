"""Builds the report's content on model performance: metrics over time and by segment, and calibration."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamdrift.report.charts import (
    MAX_TIME_STEPS,
    ChartSpec,
    LineStyle,
    build_line,
    build_time_axis,
    format_label,
)
from streamdrift.report.formatting import TimeFormatter
from streamdrift.report.time_series import MetricSelection, PooledMetricSeries, TimeRange, to_rounded_list
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP

# In the order of the chart's drop-down list.
_METRIC_TITLES = {
    "auc": "ROC AUC",
    "mae": "MAE",
    "accuracy": "accuracy",
    "pr_auc": "PR AUC",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "f1_macro": "macro F1",
    "f1_weighted": "weighted F1",
    "log_loss": "log loss",
    "brier": "Brier score",
    "calibration_error": "calibration error",
    "business_value": "business value",
    "rmse": "RMSE",
    "mape": "MAPE",
    "r2": "R²",
    "bias": "bias",
    "spearman": "Spearman correlation",
    "durbin_watson": "Durbin-Watson",
    "loss_p95": "95th-percentile loss",
    "loss_max": "worst loss",
    "challenger_loss_difference": "loss against the challenger",
    "label_coverage": "label coverage",
}
HEADLINE_METRICS = ("auc", "mae", "accuracy")  # the first that has values is used
CALIBRATION_METRICS = ("calibration_predicted", "calibration_observed")
_LOWER_IS_BETTER_METRICS = {"mae"}  # among the headline metrics
# The lines of one metric's chart: the suffix of the published metric name, the legend text and the style.
_METRIC_VARIANTS: tuple[tuple[str, str, LineStyle], ...] = (
    ("", "realised", "primary"),
    ("_reference", "in the reference", "reference"),
    ("_estimated", "estimated without labels", "estimate"),
    ("_baseline", "naive baseline", "baseline"),
    ("_persistence", "repeating the last label", "persistence"),
)
_RECENT_LABEL_COUNT = 2000  # the recent range is the shortest run of last periods with this many labels
_MIN_LABEL_COUNT = 200  # fewer recent labels do not count as a measurement of the model
_MAX_SEGMENTS = 60
_METRIC_CHART_HEIGHT_PIXELS = 300
_EMPTY_RANGE = TimeRange(MAX_TIMESTAMP, MAX_TIMESTAMP)


@dataclass(frozen=True)
class HeadlineMetricSummary:
    """The headline metric in the reference and in the recent range, overall or in one segment."""

    segment: str | None
    reference_value: float | None
    recent_value: float
    recent_low: float  # the bounds of the 95% interval of ``recent_value``
    recent_high: float
    recent_label_count: int
    is_provisional: bool  # whether labels that are still due may change ``recent_value``


class PerformanceSection:
    """Summaries and charts of the performance metrics in ``rows_by_metric``.

    ``headline_title`` is the headline metric's display name, and ``recent_range`` the time range of its
    recent value. A chart builder returns ``None`` if it has no data to draw.
    """

    def __init__(
        self,
        rows_by_metric: Mapping[str | None, MetricSelection],
        reference_end_time: int | None,
        time_formatter: TimeFormatter,
    ) -> None:
        self._rows = {metric: rows.filter_not_null("value") for metric, rows in rows_by_metric.items()}
        self._overall_rows = {metric: rows.filter_equal(segment=None) for metric, rows in self._rows.items()}
        self._time_formatter = time_formatter
        self._headline_metric = next(filter(self._has_values, HEADLINE_METRICS), None)
        self._reference_range = TimeRange(MIN_TIMESTAMP, reference_end_time or MIN_TIMESTAMP)
        self.headline_title = ""
        self.recent_range = _EMPTY_RANGE
        if self._headline_metric:
            self.headline_title = _METRIC_TITLES[self._headline_metric]
            headline_rows = self._overall_rows[self._headline_metric]
            monitored_rows = headline_rows.filter_by_time(self._reference_range.end, MAX_TIMESTAMP)
            self.recent_range = _find_recent_range(monitored_rows)

    def get_overall_summary(self) -> HeadlineMetricSummary | None:
        if not self._headline_metric:
            return None
        return self._summarize_headline_metric(None, self._overall_rows[self._headline_metric])

    def has_measurements_after(self, time: int) -> bool:
        """Return whether the recent range ends after ``time``, and has enough labels to measure the model."""
        summary = self.get_overall_summary()
        has_enough_labels = summary is not None and summary.recent_label_count >= _MIN_LABEL_COUNT
        return has_enough_labels and self.recent_range.end > time

    def get_segment_summaries(self) -> list[HeadlineMetricSummary]:
        """Return the summaries of the segments with recent labels, the largest degradation first."""
        if not self._headline_metric:
            return []
        rows_by_segment = self._rows[self._headline_metric].filter_not_null("segment").group_by("segment")
        summaries = [
            summary
            for segment, rows in rows_by_segment.items()
            if (summary := self._summarize_headline_metric(segment, rows))
        ]
        sign = -1 if self._headline_metric in _LOWER_IS_BETTER_METRICS else 1
        summaries.sort(key=lambda summary: sign * (summary.recent_value - (summary.reference_value or 0)))
        return summaries[:_MAX_SEGMENTS]

    def build_metric_chart(self) -> ChartSpec | None:
        """Return a line chart with a selectable view for each metric that is measured or estimated."""
        metrics = [m for m in _METRIC_TITLES if self._has_values(m) or self._has_values(f"{m}_estimated")]
        if not metrics:
            return None
        # Estimates need no labels and so extend further than measurements. The grid covers both.
        grid_metrics = filter(self._has_values, (metrics[0], f"{metrics[0]}_estimated"))
        grid_table = pa.concat_tables(self._overall_rows[metric].table for metric in grid_metrics)
        grid = MetricSelection(grid_table).build_grid(MAX_TIME_STEPS)
        views = []
        for metric in metrics:
            lines = [
                build_line(legend, style, self._overall_rows[metric + suffix].resample_mean(grid))
                for suffix, legend, style in _METRIC_VARIANTS
                if self._has_values(metric + suffix)
            ]
            views.append({"label": _METRIC_TITLES[metric], "lines": lines})
        time_axis = build_time_axis(grid, self._time_formatter)
        return {"kind": "lines", "views": views, "height": _METRIC_CHART_HEIGHT_PIXELS, **time_axis}

    def build_segment_chart(self) -> ChartSpec | None:
        """Return a line chart of the headline metric, with a selectable view for each segment."""
        segments = [summary.segment for summary in self.get_segment_summaries()]
        if not (self._headline_metric and segments):
            return None
        overall_rows = self._overall_rows[self._headline_metric]
        grid = overall_rows.build_grid(MAX_TIME_STEPS)
        overall_values = to_rounded_list(overall_rows.resample_mean(grid).value)
        overall_line = {"name": "all traffic", "style": "baseline", "y": overall_values}
        rows_by_segment = self._rows[self._headline_metric].group_by("segment")
        views = []
        for segment in segments:
            line = build_line(self.headline_title, "primary", rows_by_segment[segment].resample_mean(grid))
            views.append({"label": format_label(segment), "lines": [line, overall_line]})
        return {"kind": "lines", "views": views, **build_time_axis(grid, self._time_formatter)}

    def build_calibration_chart(self) -> ChartSpec | None:
        """Return the reliability diagram of the reference and of the recent range."""
        if not self._has_values("calibration_observed"):
            return None
        curves = []
        for is_recent, time_range in ((False, self._reference_range), (True, self.recent_range)):
            predicted_by_bin = self._pool_calibration_bins("calibration_predicted", time_range)
            observed_by_bin = self._pool_calibration_bins("calibration_observed", time_range)
            points = sorted(
                (predicted_by_bin[bin_name].value[0], observed.value[0], observed.event_count[0])
                for bin_name, observed in observed_by_bin.items()
            )
            if points:
                predicted_rates, observed_rates, event_counts = np.array(points).T
                curves.append(
                    {
                        "name": "recent" if is_recent else "reference",
                        "isRecent": is_recent,
                        "predicted": to_rounded_list(predicted_rates),
                        "observed": to_rounded_list(observed_rates),
                        "eventCounts": to_rounded_list(event_counts),
                    }
                )
        return {"kind": "calibration", "curves": curves} if curves else None

    def _has_values(self, metric: str) -> bool:
        return bool(self._overall_rows.get(metric))

    def _pool_calibration_bins(
        self, metric: str, time_range: TimeRange
    ) -> dict[str | None, PooledMetricSeries]:
        # A calibration metric has its probability bin in the ``feature`` column.
        rows_by_bin = self._overall_rows[metric].filter_by_time(*time_range).group_by("feature")
        return {bin_name: rows.pool_all_rows() for bin_name, rows in rows_by_bin.items()}

    def _summarize_headline_metric(
        self, segment: str | None, rows: MetricSelection
    ) -> HeadlineMetricSummary | None:
        recent = rows.filter_by_time(*self.recent_range).pool_all_rows()
        if not recent.event_count[0]:
            return None
        # Prefer the published reference value. Without one, pool the periods in the reference's time range.
        reference_rows = self._rows.get(f"{self._headline_metric}_reference")
        if reference_rows:
            reference_rows = reference_rows.filter_equal(segment=segment).filter_by_time(*self.recent_range)
        if not reference_rows:
            reference_rows = rows.filter_by_time(*self._reference_range)
        reference_value = reference_rows.pool_all_rows().value[0]
        return HeadlineMetricSummary(
            segment=segment,
            reference_value=None if np.isnan(reference_value) else reference_value,
            recent_value=recent.value[0],
            recent_low=recent.low[0],
            recent_high=recent.high[0],
            recent_label_count=int(recent.event_count[0]),
            is_provisional=bool(recent.provisional_proportion[0]),
        )


def _find_recent_range(rows: MetricSelection) -> TimeRange:
    """Return the range of the last periods with ``_RECENT_LABEL_COUNT`` labels, or else of all periods."""
    if not len(rows):
        return _EMPTY_RANGE
    newest_first = np.argsort(-rows.start_times)
    cumulative_counts = np.nancumsum(rows.get_float_column("events")[newest_first])
    oldest_index = min(int(np.searchsorted(cumulative_counts, _RECENT_LABEL_COUNT)), len(rows) - 1)
    return TimeRange(int(rows.start_times[newest_first[oldest_index]]), int(rows.end_times.max()))
