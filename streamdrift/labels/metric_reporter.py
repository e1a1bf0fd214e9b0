"""Publishes each period's estimated metrics when it ends, and its measured metrics as its labels arrive."""

import numpy as np

from streamdrift.arrays import BoolArray
from streamdrift.config import Config
from streamdrift.labels.arrival.maturity_gate import MaturityGate
from streamdrift.labels.baseline.estimation import ESTIMATED_METRICS, estimate_performance
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.batches import should_send_all_events
from streamdrift.labels.join.hash_join import LabelJoin
from streamdrift.labels.period_report import MetricBuffer, PeriodReport
from streamdrift.labels.state import LabelPipelineState
from streamdrift.labels.tables import LabeledPredictions, Predictions
from streamdrift.labels.task import infer_task_from_rows


class LabelMetricReporter:
    """Writes metric rows to ``metric_buffer``, and updates ``state.periods``. Times are in microseconds."""

    def __init__(
        self, config: Config, state: LabelPipelineState, join: LabelJoin, maturity_gate: MaturityGate
    ) -> None:
        self._config = config
        self._state = state
        self._join = join
        self._maturity_gate = maturity_gate
        self.metric_buffer = MetricBuffer()
        settings = config.labels
        # How long after its end a period stays open for labels.
        self._label_timeout = settings.horizon if config.has_separate_labels else settings.negative_after or 0

    def publish_estimates(self) -> list[tuple[ModelBaseline, Predictions]]:
        """Publish the estimates for the current period, which has just ended.

        Return the baseline and the period's predictions of each model version that has both.
        """
        state = self._state
        task = state.task
        settings = self._config.labels
        baselines = [monitor.baseline for monitor in state.monitors.monitor_states if monitor.baseline]
        is_enabled = settings.metrics or self._config.retrain.without_labels
        if not is_enabled or not baselines or not task or task.output_type == "none":
            return []
        batches = list(state.join.predictions.iter_time_range(*state.current_period))
        if not batches:
            return []
        rows = Predictions.concat(batches)
        rows = rows.filter_rows(task.has_prediction(rows) & (rows.weight > 0))
        versions = [
            (baseline, version_rows)
            for baseline in baselines
            if (version_rows := rows.filter_rows(rows.version == baseline.version))
        ]
        if versions and settings.metrics:
            estimates = estimate_performance(versions, settings)
            renamed = [estimate._replace(metric=f"{estimate.metric}_estimated") for estimate in estimates]
            self.metric_buffer.add(state.current_period, renamed)
            value_by_metric = {estimate.metric: estimate.value for estimate in estimates}
            state.periods.estimates[-1] = [value_by_metric.get(name, np.nan) for name in ESTIMATED_METRICS]
        return versions

    def publish_due_periods(self, now: int) -> None:
        """Publish the revisions that are due, and close the periods that can receive no more labels."""
        periods = self._state.periods
        is_closed = periods.is_closed(now, self._label_timeout)
        if self._config.labels.revisions:
            is_due = periods.is_publication_due(now, self._maturity_gate.get_maturity_age())
            self._publish_periods(is_due & ~is_closed, now)
        self.close_periods(is_closed, now)

    def close_periods(self, mask: BoolArray, now: int) -> None:
        """Drop the periods in ``mask``, after publishing those whose metrics are not final or are stale."""
        periods = self._state.periods
        is_stale = (periods.is_final == 0) | (periods.label_counts != periods.published_label_counts)
        self._publish_periods(mask & is_stale, now)
        periods.drop_periods(mask)

    def _publish_periods(self, mask: BoolArray, now: int) -> None:
        periods = self._state.periods
        for i in np.flatnonzero(mask).tolist():
            is_complete = periods.label_counts[i] >= periods.prediction_counts[i] or not self._label_timeout
            is_mature = now - int(periods.end_times[i]) >= self._maturity_gate.get_maturity_age()
            is_provisional = not (is_complete or is_mature)
            periods.published_label_counts[i] = periods.label_counts[i]
            periods.is_final[i] = not is_provisional
            if self._config.labels.metrics and self._state.join.counts.joined:
                self._write_period_metrics(i, is_provisional, now)

    def _write_period_metrics(self, period_index: int, is_provisional: bool, now: int) -> None:
        state = self._state
        settings = self._config.labels
        assert state.spec is not None
        period = int(state.periods.start_times[period_index]), int(state.periods.end_times[period_index])
        batches = list(self._join.iter_predictions(*period))
        if not batches:
            return
        rows = LabeledPredictions.concat(batches)
        task = state.task or infer_task_from_rows(rows, state.names_by_code, settings)
        task = task.with_observed_classes(rows, state.names_by_code)
        latest_version = rows.version[-1]
        monitors = state.monitors.monitor_states
        baseline = next((monitor.baseline for monitor in monitors if monitor.version == latest_version), None)
        has_all_events = should_send_all_events(state.spec, self._config)
        sampling_rate = state.get_sampling_fraction(self._config) if has_all_events else None
        report = PeriodReport(
            period, rows, is_provisional, now, task, state.maturity_gate.delays, settings, state.names_by_code
        )
        if state.join.has_evicted_rows(*period):
            report.write_late_metrics(self.metric_buffer)
            return
        estimates = state.periods.estimates[period_index]
        report.write_metrics(self.metric_buffer, estimates, baseline, sampling_rate)
