"""Builds the report's data quality table: each feature's rates of missing and invalid values."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from streamdrift.report.charts import MAX_TIME_STEPS
from streamdrift.report.time_series import MetricSelection

_FAULT_NAMES_BY_METRIC = {"missing_rate": "missing", "invalid_rate": "invalid"}


@dataclass(frozen=True)
class FeatureQualitySummary:
    """The rate of one kind of faulty value in one feature."""

    feature: str
    fault_name: str
    overall_rate: float
    peak_rate: float  # the maximum over the steps of the chart's time grid
    peak_start_time: int


def summarize_feature_quality(
    rows_by_metric: Mapping[str | None, MetricSelection],
) -> list[FeatureQualitySummary]:
    """Return a summary of each nonzero rate, sorted by how far its peak exceeds its overall value."""
    summaries = []
    for metric, fault_name in _FAULT_NAMES_BY_METRIC.items():
        if metric not in rows_by_metric:
            continue
        overall_rows = rows_by_metric[metric].filter_equal(segment=None).filter_not_null("value")
        for feature, rows in overall_rows.group_by("feature").items():
            if feature is not None and rows.get_float_column("value").any():
                summaries.append(_summarize_rate(feature, fault_name, rows))
    return sorted(summaries, key=lambda summary: summary.overall_rate - summary.peak_rate)


def _summarize_rate(feature: str, fault_name: str, rows: MetricSelection) -> FeatureQualitySummary:
    grid = rows.build_grid(MAX_TIME_STEPS)
    rates = rows.resample_mean(grid).value
    peak_index = int(np.nanargmax(rates))
    return FeatureQualitySummary(
        feature=feature,
        fault_name=fault_name,
        overall_rate=rows.pool_all_rows().value[0],
        peak_rate=rates[peak_index],
        peak_start_time=grid.start_time + peak_index * grid.step_duration,
    )
