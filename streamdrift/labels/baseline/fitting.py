"""Fits the baselines of model versions, from a reference or from a sample of the live stream."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from streamdrift.arrays import FloatArray
from streamdrift.config import Config
from streamdrift.eventtime.periods import is_outside_periods
from streamdrift.labels.baseline.model_baseline import (
    BASELINE_TUNING,
    MAX_MODEL_VERSIONS,
    MIN_BASELINE_ROWS,
    LabelBaseline,
    ModelBaseline,
    ResidualStatistic,
    compute_statistic_variances,
    compute_statistic_weights,
    fit_variance_profile,
)
from streamdrift.labels.baseline.outcome_model import (
    CONDITIONAL_RESIDUAL_TYPES,
    ClassificationOutcomeModel,
    OutcomeModel,
    RegressionOutcomeModel,
    ResidualType,
)
from streamdrift.labels.batches import LabelBatch, LabelSpec
from streamdrift.labels.encoding import UNNAMED_CODE, NamesByCode
from streamdrift.labels.join.columnar_log import ColumnarLog
from streamdrift.labels.join.hash_join import LabelJoin, LabelJoinState
from streamdrift.labels.metrics.performance import compute_performance, select_scorable
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.labels.task import PredictionTask
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import BaselineSampleV2
from streamdrift.stats.change_point import find_sustained_increase
from streamdrift.stats.quantile_histogram import QuantileHistogram
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP

_MAX_REFERENCE_ROWS = 2_000_000  # a larger reference is sampled by id, as a stream is


@stored_as(BaselineSampleV2)
@dataclass
class BaselineSample:
    """A bounded systematic sample of all added rows: one contiguous run in every ``stride`` runs."""

    log: ColumnarLog[LabeledPredictions] = field(default_factory=ColumnarLog)
    seen_count: int = 0  # rows added, whether sampled or not
    stride: int = 1

    def add(self, rows: LabeledPredictions) -> None:
        """Sample ``rows``. Whenever the sample is full, drop every other run and double ``stride``."""
        run_rows = BASELINE_TUNING.sample_run_rows
        while len(rows):
            remaining_capacity = BASELINE_TUNING.max_sample_rows * self.stride - self.seen_count
            batch = rows[:remaining_capacity]
            rows = rows[remaining_capacity:]
            run_indices = (self.seen_count + np.arange(len(batch))) // run_rows
            self.log.append(batch.filter_rows(run_indices % self.stride == 0))
            self.seen_count += len(batch)
            if len(batch) == remaining_capacity:
                sampled = self.get_rows()
                self.log = ColumnarLog()
                self.log.append(sampled[np.arange(len(sampled)) // run_rows % 2 == 0])
                self.stride *= 2

    def get_rows(self) -> LabeledPredictions:
        return self.log.slice(0, self.log.end_position)


def fit_label_baseline(batches: Iterable[LabelBatch], spec: LabelSpec, config: Config) -> LabelBaseline:
    """Fit a baseline for each of the newest model versions in a reference's time-ordered ``batches``.

    A version with too few labels is omitted, and its baseline is later fitted from the live stream.
    """
    task = spec.task
    if not task.is_labeled:
        return LabelBaseline()
    names_by_code: NamesByCode = {}
    samples_by_version: dict[int, BaselineSample] = {}
    for rows in _join_reference(batches, names_by_code, config):
        if config.labels.negative_after and task.classes:
            rows = replace(rows, label=np.nan_to_num(rows.label, nan=task.class_values[0]))
        rows = rows.filter_rows(is_outside_periods(rows.time, config.reference.exclude))
        rows = select_scorable(task, rows)
        for version in np.unique(rows.version).tolist():
            sample = samples_by_version.setdefault(version, BaselineSample())
            sample.add(rows.filter_rows(rows.version == version))
    baselines = [
        baseline
        for version, sample in samples_by_version.items()
        if (baseline := fit_model_baseline(version, sample, task, config))
    ]
    baselines.sort(key=lambda baseline: (baseline.end_time, baseline.version))
    return LabelBaseline(tuple(baselines[-MAX_MODEL_VERSIONS:]), dict(sorted(names_by_code.items())))


def fit_model_baseline(
    version: int, sample: BaselineSample, task: PredictionTask, config: Config
) -> ModelBaseline | None:
    """Fit the baseline of ``version``, or return ``None`` if ``sample`` has too few or too uniform labels.

    If the loss shows a sustained increase within the sample, only the rows before it are used.
    """
    if len(sample.log) < MIN_BASELINE_ROWS:
        return None
    rows = sample.get_rows()
    baseline = _fit_rows(version, rows, sample.seen_count, sample.stride, task, config)
    if (
        baseline is None
        or task.output_type == "none"
        or baseline.variance_duration < BASELINE_TUNING.min_degradation_search_duration
    ):
        return baseline
    rows = rows.sort_rows()
    losses = baseline.outcome_model.compute_residuals(rows)[baseline.loss_index]
    onset_index = find_sustained_increase(losses, rows.weight.astype(float), rows.time, MIN_BASELINE_ROWS)
    if onset_index is None:
        return baseline
    row_count = sample.seen_count * onset_index // len(rows)
    truncated = _fit_rows(version, rows[:onset_index], row_count, sample.stride, task, config)
    return replace(truncated, degraded_row_count=sample.seen_count - row_count) if truncated else baseline


def _join_reference(
    batches: Iterable[LabelBatch], names_by_code: NamesByCode, config: Config
) -> Iterator[LabeledPredictions]:
    """Return the predictions of ``batches`` with their labels, and add their names to ``names_by_code``."""
    settings = config.labels.model_copy(update={"max_waiting": _MAX_REFERENCE_ROWS})
    join = LabelJoin(settings, LabelJoinState())
    # Events with the latest timestamp are deferred until all have arrived, so that batching has no effect.
    deferred: LabeledPredictions | None = None
    for batch in batches:
        names_by_code |= batch.names_by_code
        join.add(None, batch.labels)
        if batch.events:
            events = LabeledPredictions.concat([deferred, batch.events]) if deferred else batch.events
            events = events.sort_rows()
            split_index = int(np.searchsorted(events.time, events.time[-1]))
            deferred = events[split_index:]
            join.add(events[:split_index], None)
        join.adjust_sampling(0)
    join.add(deferred, None)
    join.adjust_sampling(0)
    return join.iter_predictions(MIN_TIMESTAMP, MAX_TIMESTAMP)


def _fit_rows(
    version: int, rows: LabeledPredictions, row_count: int, stride: int, task: PredictionTask, config: Config
) -> ModelBaseline | None:
    """Fit a baseline to ``rows``, which were sampled from ``row_count`` rows with ``stride``."""
    tuning = BASELINE_TUNING
    scorable = select_scorable(task, rows).sort_rows()
    if len(scorable) < MIN_BASELINE_ROWS:
        return None
    majority_count = np.unique(scorable.label, return_counts=True)[1].max()
    if len(scorable) - majority_count < tuning.min_minority_labels:
        return None
    model_class = RegressionOutcomeModel if task.kind == "regression" else ClassificationOutcomeModel
    model = model_class.fit(task, scorable)
    residual_types = model.get_residual_types()
    statistics = _select_statistics(residual_types, rows)

    residuals = model.compute_residuals(rows)
    # Add one pseudo-observation of an unknown label, so that the first real one raises no alarm.
    residuals[-1, len(rows) // 2] = 1
    if len(statistics) > len(residuals):  # the segments' statistics repeat some residuals
        residuals = residuals[[statistic.residual_index for statistic in statistics]]
    weights = compute_statistic_weights(statistics, rows)
    center = np.einsum("dr,dr->d", residuals, weights) / weights.sum(axis=1)
    residuals -= center[:, None]
    residuals *= weights
    standard_deviations = np.sqrt(np.einsum("dr,dr->d", residuals, residuals) / len(rows))
    scale = np.maximum(standard_deviations, _compute_min_scale(model, statistics, weights))
    residuals /= scale[:, None]

    conditional_count = sum(residual_type in CONDITIONAL_RESIDUAL_TYPES for residual_type in residual_types)
    conditional = residuals[:conditional_count, :: 1 + len(rows) // tuning.approximation_rows]
    metrics = compute_performance(task, scorable, config.labels) if task.output_type != "none" else []
    expected_losses = model.compute_expected_loss(rows)
    subsample = rows.downsample(tuning.approximation_rows)
    return ModelBaseline(
        version,
        model if isinstance(model, ClassificationOutcomeModel) else None,
        model if isinstance(model, RegressionOutcomeModel) else None,
        statistics,
        center,
        scale,
        mean_variance=compute_statistic_variances(model, statistics, subsample).mean(axis=1),
        variance_profile=fit_variance_profile(residuals, statistics, rows, stride),
        correlation=np.einsum("dr,er->de", conditional, conditional) / conditional.shape[1],
        mean_expected_loss=float(np.average(expected_losses, weights=rows.weight)),
        expected_loss_histogram=QuantileHistogram.fit(expected_losses),
        metrics={m.metric: (float(m.value), float(m.high - m.low) / 2) for m in metrics},
        start_time=int(rows.time.min()),
        end_time=int(rows.time.max()),
        row_count=row_count,
        variance_duration=int(np.ptp(rows.time)),
        degraded_row_count=0,
    )


def _select_statistics(
    residual_types: list[ResidualType], rows: LabeledPredictions
) -> tuple[ResidualStatistic, ...]:
    """Return every residual over all rows, then the excess loss and the biases in the largest segments."""
    tuning = BASELINE_TUNING
    codes, counts = np.unique(rows.segments[rows.weight > 0], return_counts=True)
    max_count = tuning.max_segment_fraction * len(rows)
    is_eligible = (codes != UNNAMED_CODE) & (counts >= tuning.min_segment_rows) & (counts <= max_count)
    largest_first = np.argsort(-counts[is_eligible], kind="stable")
    segment_codes = codes[is_eligible][largest_first[: tuning.max_segments]].tolist()
    segment_residual_indices = [residual_types.index("surprise")]
    bias_indices = [i for i, residual_type in enumerate(residual_types) if residual_type == "bias"]
    if len(bias_indices) <= tuning.max_segment_bias_classes:
        segment_residual_indices += bias_indices
    statistics = [ResidualStatistic(residual_type, i) for i, residual_type in enumerate(residual_types)]
    for code in segment_codes:
        statistics += [ResidualStatistic(residual_types[i], i, code) for i in segment_residual_indices]
    return tuple(statistics)


def _compute_min_scale(
    model: OutcomeModel, statistics: Sequence[ResidualStatistic], weights: FloatArray
) -> FloatArray:
    """Return [statistic]: the scale that a single error causes, as a model without errors may make one."""
    max_loss = model.max_error if isinstance(model, RegressionOutcomeModel) else 1.0
    error_sizes = [max_loss if statistic.residual_type == "loss" else 1.0 for statistic in statistics]
    return np.array(error_sizes) * weights[0].mean() / np.sqrt(weights.shape[1])
