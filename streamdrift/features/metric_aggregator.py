"""Sums panes into reporting periods, and builds each feature's metric rows. Times are in microseconds."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from streamdrift.arrays import BoolArray, FloatArray, IntArray
from streamdrift.incidents.metrics import build_metric_table
from streamdrift.reference.bin_scores import compute_inlier_proportions
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.features import MetricAggregatorV2
from streamdrift.sketches import slots
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.sketches.summaries import CompletePanes
from streamdrift.stats.kolmogorov_smirnov import KolmogorovSmirnovTest
from streamdrift.stats.population_stability import PopulationStabilityTest

# With fewer values in a period, a distance from the reference is only sampling noise.
_MIN_VALUE_COUNT = 30
_INSUFFICIENT_DATA_NOTE = pa.array(["insufficient data"])


@dataclass(frozen=True)
class PeriodSummaries:
    start_times: IntArray  # [period]
    sums: IntArray  # [period, slot]
    drift_scores: FloatArray  # [period, series]

    def __getitem__(self, mask: BoolArray) -> PeriodSummaries:
        return PeriodSummaries(self.start_times[mask], self.sums[mask], self.drift_scores[mask])


@stored_as(MetricAggregatorV2)
@dataclass
class MetricAggregator:
    """The summaries and drift scores of the open periods, keyed by start time. Scores are [series]."""

    period_duration: int
    sums_by_period: dict[int, IntArray] = field(default_factory=dict)
    max_scores_by_period: dict[int, FloatArray] = field(default_factory=dict)
    latest_scores: FloatArray | None = None  # of the last periodic test
    last_emitted_scores: FloatArray | None = None  # repeated for a period that had no periodic test

    def add_panes(self, panes: CompletePanes, slot_count: int) -> None:
        period_starts, period_indices = np.unique(
            panes.start_times - panes.start_times % self.period_duration, return_inverse=True
        )
        sums = np.zeros((len(period_starts), slot_count), np.int64)
        panes.accumulate_into(sums, period_indices)
        for period_start, summary in zip(period_starts.tolist(), sums, strict=True):
            self.sums_by_period[period_start] = summary + self.sums_by_period.get(period_start, 0)

    def record_scores(self, end_time: int, scores: FloatArray) -> None:
        """Record the ``scores`` of the windows that end at ``end_time``, which is exclusive."""
        period_start = end_time - 1 - (end_time - 1) % self.period_duration
        previous_max = self.max_scores_by_period.get(period_start, scores)
        self.max_scores_by_period[period_start] = np.maximum(previous_max, scores)
        self.latest_scores = scores

    def close_periods(self, end_time: int, series_count: int) -> PeriodSummaries | None:
        """Remove and return the periods that have ended by ``end_time``; None if there are none."""
        period_starts = sorted(
            start for start in self.sums_by_period if start + self.period_duration <= end_time
        )
        if not period_starts:
            return None
        scores = np.full((len(period_starts), series_count), np.nan)
        for row, period_start in enumerate(period_starts):
            self.last_emitted_scores = self.max_scores_by_period.pop(period_start, self.last_emitted_scores)
            scores[row] = np.nan if self.last_emitted_scores is None else self.last_emitted_scores
        sums = np.array([self.sums_by_period.pop(start) for start in period_starts])
        return PeriodSummaries(np.array(period_starts), sums, scores)


def build_volume_metrics(periods: PeriodSummaries, period_duration: int) -> pa.Table:
    """Return one ``events`` metric row for each period."""
    event_counts = periods.sums[:, slots.EVENT_COUNT_SLOT]
    return build_metric_table(
        start=periods.start_times,
        end=periods.start_times + period_duration,
        metric=["events"] * len(event_counts),
        value=event_counts,
        events=event_counts,
    )


class FeatureMetricBuilder:
    """Builds metric rows from period summaries. A feature with several series reports their maximum."""

    def __init__(
        self, layout: SummaryLayout, baseline_summary: FloatArray, period_duration: int, version: str | None
    ) -> None:
        self._layout = layout
        self._period_duration = period_duration
        self._version = version
        all_series = layout.series
        baseline_slots = layout.reshape_by_series(baseline_summary)
        self._baseline_proportions = np.array(
            [compute_inlier_proportions(series, baseline_slots[i]) for i, series in enumerate(all_series)]
        )
        # [feature] the index of its first series.
        self._first_series_indices = np.array(
            [i for i, series in enumerate(all_series) if not i or all_series[i - 1].feature != series.feature]
        )
        self._is_numeric = np.array([series.is_numeric for series in all_series])
        bin_ranges = np.array([series.get_bin_ranges() for series in all_series])
        self._bin_minima = bin_ranges[..., 0]
        self._bin_widths = bin_ranges[..., 1] - bin_ranges[..., 0]

        first_series = [all_series[i] for i in self._first_series_indices]
        all_features = np.ones(len(first_series), bool)
        # The features that have each metric, in the order of build_table's values.
        feature_masks = {
            "psi": all_features,
            "ks": np.logical_or.reduceat(self._is_numeric, self._first_series_indices),
            "median": np.array(
                [each.is_numeric and each.is_scalar and not each.is_sensitive for each in first_series]
            ),
            "drift_score": all_features,
            "missing_rate": all_features,
            "invalid_rate": all_features,
        }
        self._metric_names = pa.array(list(feature_masks))
        self._feature_names = pa.array([series.feature for series in first_series])
        # The metric and the feature of each row of one period.
        self._metric_indices, self._feature_indices = np.nonzero(list(feature_masks.values()))

    def build_table(self, periods: PeriodSummaries) -> pa.Table:
        """Return a row for each period, metric and feature. A metric without enough values is NaN."""
        series_slots = self._layout.reshape_by_series(periods.sums)  # [period, series, slot]
        bin_counts = series_slots[..., : slots.BIN_COUNT]
        event_counts = periods.sums[:, slots.EVENT_COUNT_SLOT]
        nan_if_few_values = np.where(bin_counts.sum(axis=-1) >= _MIN_VALUE_COUNT, 1, np.nan)
        nan_if_few_events = np.where(event_counts >= _MIN_VALUE_COUNT, 1, np.nan)[:, None]
        rate_denominators = np.maximum(event_counts, 1)[:, None]
        psi = PopulationStabilityTest().compute_statistic(bin_counts, self._baseline_proportions)
        ks = KolmogorovSmirnovTest().compute_statistic(bin_counts, self._baseline_proportions)
        # [metric, period, series]
        series_values = [
            psi * nan_if_few_values,
            np.where(self._is_numeric, ks, np.nan) * nan_if_few_values,
            self._estimate_medians(bin_counts) * nan_if_few_values,
            periods.drift_scores * nan_if_few_events,
            (series_slots[..., slots.NULL_CODE] + series_slots[..., slots.ABSENT_CODE]) / rate_denominators,
            series_slots[..., slots.INVALID_CODE] / rate_denominators,
        ]
        feature_values = np.fmax.reduceat(series_values, self._first_series_indices, axis=2)
        values = feature_values[self._metric_indices, :, self._feature_indices].T.ravel()
        rows_per_period = len(self._metric_indices)
        period_count = len(event_counts)
        start_times = np.repeat(periods.start_times, rows_per_period)
        note_indices = pa.array(np.zeros(len(values), np.int8), mask=~np.isnan(values))
        return build_metric_table(
            start=start_times,
            end=start_times + self._period_duration,
            metric=self._metric_names.take(np.tile(self._metric_indices, period_count)),
            feature=self._feature_names.take(np.tile(self._feature_indices, period_count)),
            value=values,
            events=np.repeat(event_counts, rows_per_period),
            model_version=pa.repeat(pa.scalar(self._version, pa.string()), len(values)),
            note=_INSUFFICIENT_DATA_NOTE.take(note_indices),
        )

    def _estimate_medians(self, bin_counts: IntArray) -> FloatArray:
        """Return medians [period, series] of counts [period, series, bin], interpolated within the bin."""
        cumulative_counts = np.cumsum(bin_counts, axis=-1)
        half_counts = cumulative_counts[..., -1:] / 2
        median_bins = np.argmax(cumulative_counts >= half_counts, axis=-1)[..., None]
        counts_above_median = np.take_along_axis(cumulative_counts - half_counts, median_bins, axis=-1)[
            ..., 0
        ]
        median_bin_counts = np.take_along_axis(bin_counts, median_bins, axis=-1)[..., 0]
        fractions = 1 - counts_above_median / np.maximum(median_bin_counts, 1)
        cells = np.arange(bin_counts.shape[1]), median_bins[..., 0]
        return self._bin_minima[cells] + self._bin_widths[cells] * fractions
