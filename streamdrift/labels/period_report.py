"""Computes one period's label metrics, as rows for the metrics topic and metrics.parquet."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from streamdrift.arrays import AnyArray, FloatArray
from streamdrift.config.labels import LabelSettings
from streamdrift.incidents.metrics import build_metric_table
from streamdrift.labels.arrival.delays import LabelDelays, compute_label_delays, compute_outcome_groups
from streamdrift.labels.baseline.estimation import ESTIMATED_METRICS
from streamdrift.labels.baseline.model_baseline import MAX_MODEL_VERSIONS, ModelBaseline
from streamdrift.labels.encoding import UNNAMED_CODE, NamesByCode, decode_name, find_most_frequent
from streamdrift.labels.metrics.performance import (
    compare_challenger,
    compute_naive_performance,
    compute_performance,
    select_scorable,
)
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.labels.task import PredictionTask
from streamdrift.stats.jackknife import MetricValue
from streamdrift.times import SECOND

# A prediction younger than this percentile of any outcome's delay is excluded, which bounds the weights.
_MIN_ARRIVAL_PERCENTILE = 20
_MAX_SEGMENTS_PER_FIELD = 17
_LATE_SEGMENT = "arrival=late"


@dataclass
class MetricBuffer:
    """Accumulates metric rows, so that one Arrow table is built for all of them."""

    _rows: list[tuple[object, ...]] = field(default_factory=list)

    def add(
        self,
        period: tuple[int, int],
        metrics: list[MetricValue],
        is_provisional: bool = False,
        segment: str | None = None,
        version: str | None = None,
    ) -> None:
        common_columns = (*period, is_provisional, segment, version)
        self._rows += [metric + common_columns for metric in metrics]

    def drain(self) -> list[pa.Table]:
        """Empty the buffer, and return its rows as one table, or no table if there are none."""
        if not self._rows:
            return []
        names = (*MetricValue._fields, "start", "end", "provisional", "segment", "model_version")
        columns = dict(zip(names, zip(*self._rows, strict=True), strict=True))
        self._rows = []
        return [build_metric_table(**columns)]


@dataclass(frozen=True)
class PeriodReport:
    """The metrics of one period as of ``now``. Times are in microseconds."""

    period: tuple[int, int]  # start and end time
    predictions: LabeledPredictions  # all predictions of the period, labeled or not
    is_provisional: bool  # whether more labels are expected
    now: int
    task: PredictionTask
    delays: LabelDelays | None
    settings: LabelSettings
    names_by_code: NamesByCode

    def write_metrics(
        self,
        buffer: MetricBuffer,
        estimates: FloatArray,
        baseline: ModelBaseline | None,
        sampling_rate: float | None,
    ) -> None:
        """Add the metrics of label arrival and performance, overall and by segment, to ``buffer``.

        ``estimates`` are the period's earlier estimates of ``ESTIMATED_METRICS``. ``sampling_rate`` is the
        fraction of ids that are joined, or ``None`` if unlabeled events are not sent to the label pipeline.
        """
        task = self.task
        buffer.add(self.period, self._compute_arrival_metrics(sampling_rate), self.is_provisional)
        rows = self._correct_for_delays(select_scorable(task, self._impute_negatives()))
        if task.output_type == "none" or not rows:
            return
        metrics = compute_performance(task, rows, self.settings, include_tables=True)
        measured = {result.metric: result.value for result in metrics if result.feature is None}
        metrics += compute_naive_performance(task, rows, self.settings)
        metrics += compare_challenger(task, rows, self.settings)
        metrics += [
            MetricValue(f"{name}_estimate_error", estimate - measured[name], len(rows))
            for name, estimate in zip(ESTIMATED_METRICS, estimates.tolist(), strict=True)
            if np.isfinite(estimate - measured.get(name, np.nan))
        ]
        if baseline:
            metrics += [
                MetricValue(f"{name}_reference", value, baseline.row_count)
                for name, (value, _) in baseline.metrics.items()
                if name in ESTIMATED_METRICS
            ]
        buffer.add(self.period, metrics, self.is_provisional)
        for segment, version, segment_rows in self._iter_segments(rows):
            segment_metrics = compute_performance(task, segment_rows, self.settings)
            buffer.add(self.period, segment_metrics, self.is_provisional, segment, version)

    def write_late_metrics(self, buffer: MetricBuffer) -> None:
        """Add the performance as a segment, because ``predictions`` lacks the period's evicted rows."""
        rows = self._correct_for_delays(select_scorable(self.task, self._impute_negatives()))
        if self.task.output_type != "none" and rows:
            metrics = compute_performance(self.task, rows, self.settings)
            buffer.add(self.period, metrics, self.is_provisional, _LATE_SEGMENT)

    def _compute_arrival_metrics(self, sampling_rate: float | None) -> list[MetricValue]:
        labeled = self.predictions.drop_unlabeled()
        prediction_count = len(self.predictions)
        metrics = []
        if sampling_rate is not None:
            metrics.append(MetricValue("label_coverage", len(labeled) / prediction_count, prediction_count))
            if sampling_rate < 1:
                metrics.append(MetricValue("label_sample_rate", sampling_rate, prediction_count))
        if labeled:
            median_seconds, p95_seconds = np.quantile(compute_label_delays(labeled), [0.5, 0.95]) / SECOND
            metrics.append(MetricValue("label_delay_median", median_seconds, len(labeled)))
            metrics.append(MetricValue("label_delay_p95", p95_seconds, len(labeled)))
        return metrics

    def _impute_negatives(self) -> LabeledPredictions:
        """With ``labels.negative_after``, keep only predictions of that age, and default to negative."""
        negative_after = self.settings.negative_after
        if not negative_after or not self.task.classes:
            return self.predictions
        mature = self.predictions.filter_rows(self.now - self.predictions.time >= negative_after)
        return replace(mature, label=np.nan_to_num(mature.label, nan=self.task.class_values[0]))

    def _correct_for_delays(self, rows: LabeledPredictions) -> LabeledPredictions:
        """While an outcome's labels are still delayed, apply inverse probability weighting by arrival."""
        delays = self.delays
        if not rows or not self.is_provisional or self.settings.negative_after:
            return rows
        if not delays or not delays.is_outcome_dependent:
            return rows
        min_age = delays.group_percentiles[:, _MIN_ARRIVAL_PERCENTILE].max()
        rows = rows.filter_rows(self.now - rows.time >= min_age)
        if not rows:
            return rows
        groups = compute_outcome_groups(self.task, rows)
        arrival_probabilities = delays.compute_arrival_probabilities(groups, self.now - rows.time)
        return replace(rows, weight=rows.weight / arrival_probabilities)

    def _iter_segments(
        self, rows: LabeledPredictions
    ) -> Iterator[tuple[str, str | None, LabeledPredictions]]:
        """Yield ``(segment name, version name, rows)`` per segment and, if there are several, per version."""
        for column in rows.segments.T:
            for name, code in self._find_frequent_names(column, _MAX_SEGMENTS_PER_FIELD):
                yield name, None, rows[column == code]
        if np.ptp(rows.version) > 0:
            for name, code in self._find_frequent_names(rows.version, MAX_MODEL_VERSIONS):
                yield f"model_version={name}", name, rows[rows.version == code]

    def _find_frequent_names(self, codes: AnyArray, max_count: int) -> list[tuple[str, int]]:
        """Return ``(name, code)`` for the ``max_count`` most frequent name ``codes``, sorted by name."""
        frequent_codes = find_most_frequent(codes[codes != UNNAMED_CODE], max_count)
        return sorted((decode_name(code, self.names_by_code), code) for code in frequent_codes)
