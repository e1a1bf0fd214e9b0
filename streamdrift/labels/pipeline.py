"""The label pipeline: it takes event and label rows, and produces incidents, retrain requests and metrics.

Event time is divided into the processing intervals of ``intervals.py``. Within an interval, rows are joined
and scanned in time order, so the result does not depend on the arguments of ``advance``. Fitting, joining
late events, publishing metrics and eviction happen when an interval closes. Time without rows has no
intervals and no cost. Times and durations are integer microseconds.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from streamdrift.config import Config
from streamdrift.incidents.incident import Incident
from streamdrift.incidents.manager import IncidentManager
from streamdrift.labels.arrival.maturity_gate import MaturityGate
from streamdrift.labels.baseline.model_baseline import LabelBaseline, ModelBaseline
from streamdrift.labels.batches import LabelBatch, LabelSpec, compute_max_id_hash
from streamdrift.labels.drift.evaluation_context import EvaluationContext
from streamdrift.labels.drift.model_versions import PerformanceMonitors, PerformanceMonitorsState
from streamdrift.labels.drift.monitor_state import PerformanceMonitorState
from streamdrift.labels.eviction import evict_expired_rows
from streamdrift.labels.intervals import get_period_duration, realign_current_period, start_interval
from streamdrift.labels.join.hash_join import LabelJoin
from streamdrift.labels.metric_reporter import LabelMetricReporter
from streamdrift.labels.pipeline_warnings import generate_label_warnings
from streamdrift.labels.rate_estimator import RateEstimator
from streamdrift.labels.rebase import can_keep_baselines
from streamdrift.labels.schema_rebuild import request_schema_rebuild
from streamdrift.labels.state import LabelPipelineState, PendingReference
from streamdrift.labels.tables import LabeledPredictions, Labels, Predictions
from streamdrift.labels.task import infer_task_from_rows
from streamdrift.labels.training_sample import compute_max_sample_hash
from streamdrift.retraining.requests import RetrainPublisher
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP


@dataclass(frozen=True)
class PipelineTuning:
    # Bounds the memory for the names of versions, segments and text labels.
    max_names: int = 10_000
    # Labels needed to infer the task from the live stream.
    min_task_labels: int = 200


PIPELINE_TUNING = PipelineTuning()


class LabelPipeline:
    """Pass ``state`` to resume from a snapshot. Incidents and retrain requests go to ``incidents``."""

    def __init__(
        self, config: Config, incidents: IncidentManager, state: LabelPipelineState | None = None
    ) -> None:
        state = state or LabelPipelineState()
        self.state = state
        self.incidents = incidents
        self._config = config
        self._join = LabelJoin(config.labels, state.join)
        self._gate = MaturityGate(config.labels, self._join, state.maturity_gate)
        self._publisher = RetrainPublisher(incidents, config.retrain.cooldown, state.retrain_publisher)
        self._reporter = LabelMetricReporter(config, state, self._join, self._gate)
        # Receives new metric rows, and the end of the interval that published them, or None within one.
        self.metric_listener: Callable[[list[pa.Table], int | None], None] | None = None
        if state.spec:
            self._monitors = self._create_monitors()

    @property
    def watermark(self) -> int:
        return self.state.watermark

    def schedule_reference(
        self,
        spec: LabelSpec,
        baseline: LabelBaseline | None,
        effective_from: int,
        warmup_end_time: int | None,
    ) -> None:
        """Use a reference from ``effective_from`` on. A warm-up has an end time instead of a baseline."""
        self.state.pending_references.append(
            PendingReference(spec, baseline, effective_from, warmup_end_time)
        )

    def add(self, batch: LabelBatch, arrival_time: int = MIN_TIMESTAMP) -> None:
        """Buffer ``batch`` until ``advance`` passes its rows. Their order and batching have no effect.

        Events before ``arrival_time``, or before the watermark, are late and are joined at that time.
        """
        state = self.state
        arrival_time = max(arrival_time, state.watermark)
        if batch.events:
            is_late = batch.events.time < arrival_time
            state.event_buffer.add(batch.events.filter_rows(~is_late))
            if is_late.any():
                state.late_predictions.add_events(batch.events.filter_rows(is_late), arrival_time)
        state.label_buffer.add(batch.labels)
        if batch.sample:
            state.training_sample.buffer.add(batch.sample.filter_rows(batch.sample.time >= arrival_time))
        for table in (batch.events, batch.labels):
            if table:
                state.max_event_time = max(state.max_event_time, int(table.time.max()))
        state.join.counts.unusable_labels += batch.unusable_count
        if len(state.names_by_code) < PIPELINE_TUNING.max_names:
            state.names_by_code.update(batch.names_by_code)

    def advance(self, until: int) -> list[pa.Table]:
        """Process the rows before ``until``, which must all have been added. Return the new metrics."""
        state = self.state
        tables = []
        while state.interval_start_time is not None or self._open_interval(until):
            end_time = state.interval_end_time
            if state.pending_references:
                end_time = min(end_time, max(state.pending_references[0].effective_from, state.watermark))
            self._process_rows(min(end_time, until))
            tables += self._notify_metric_listener(None)
            if until < end_time:
                break
            self._close_interval(end_time)
            tables += self._notify_metric_listener(end_time)
        if state.spec:
            state.watermark = max(state.watermark, until)
        return tables + self._reporter.metric_buffer.drain()

    def finish(self) -> list[pa.Table]:
        """At the end of the input, process all buffered rows, close every period and return the metrics."""
        state = self.state
        now = state.max_event_time + 1
        # A watermark near MAX_TIMESTAMP marks the end of the input, and is not an event time.
        if state.watermark < MAX_TIMESTAMP // 2:
            now = max(state.watermark, now)
        if state.late_predictions.arrival_buffer.batches:
            now += 1  # they may have arrived at the watermark
            state.late_predictions.limit_arrival_times(now - 1)
        tables = self.advance(now)
        if state.interval_start_time is not None:
            self._close_interval(now)
        if now < state.current_period[1] and len(state.periods.start_times):
            self._reporter.publish_estimates()
        self._reporter.close_periods(np.ones(len(state.periods.start_times), bool), state.max_event_time + 1)
        return tables + self._notify_metric_listener(now) + self._reporter.metric_buffer.drain()

    def accept_incident(self, incident: Incident, now: int, resolution: str) -> ModelBaseline | None:
        """Make the performance since the onset of ``incident`` its version's baseline. Return the old one.

        Return None, and change nothing, if the incident is not a comparison with a baseline.
        """
        state = self.state
        if incident.id == state.label_outage.incident_id:
            return None
        baseline = self._monitors.accept_performance(incident, now, resolution)
        if baseline and incident.id == state.estimated_degradation.incident_id:
            state.estimated_degradation.close_incident(self.incidents, now, resolution, is_accepted=True)
        return baseline

    def restore_baseline(self, baseline: ModelBaseline, now: int, resolution: str) -> None:
        """Reverse ``accept_incident``. An incident under the accepted baseline ends with ``resolution``."""
        self._monitors.restore_baseline(baseline, now, resolution)

    def get_counters(self) -> dict[str, int]:
        """Return the join's cumulative counters and, as ``waiting``, the count of unlabeled predictions."""
        return asdict(self.state.join.counts) | {"waiting": self.state.periods.count_unlabeled()}

    def collect_warnings(self) -> list[str]:
        return list(generate_label_warnings(self.state, self._config))

    def _notify_metric_listener(self, now: int | None) -> list[pa.Table]:
        """If there is a ``metric_listener``, pass it the buffered rows, and remove and return them."""
        if not self.metric_listener:
            return []
        tables = self._reporter.metric_buffer.drain()
        self.metric_listener(tables, now)
        return tables

    def _open_interval(self, until: int) -> bool:
        """Open an interval at the oldest buffered row. Return False if there is no row before ``until``."""
        state = self.state
        buffers = (state.event_buffer, state.label_buffer, state.late_predictions.arrival_buffer)
        min_buffered_time = min(buffer.get_min_time() for buffer in buffers)
        start_time = max(min_buffered_time, state.watermark)
        while state.pending_references and (
            state.spec is None or state.pending_references[0].effective_from <= min(start_time, until)
        ):
            self._activate_reference(state.pending_references.pop(0))
        if state.spec is None or min_buffered_time >= until or start_time > until:
            return False
        start_interval(state, start_time)
        return True

    def _activate_reference(self, reference: PendingReference) -> None:
        """Accept the open label incidents, and replace all monitors with those of ``reference``.

        A reference without labels says nothing about performance, so the monitors continue if they can.
        """
        state = self.state
        now = max(reference.effective_from, state.watermark)
        is_first_reference = state.spec is None
        if not is_first_reference:
            self._request_schema_rebuild(now, is_accepted=True)
            state.schema_changes.released_counts_at_onset = {}
            state.training_sample.clear_rows()  # their bin codes are those of the previous reference
            if (
                state.task
                and state.spec
                and can_keep_baselines(state.spec, reference.spec, reference.baseline)
            ):
                state.spec = reference.spec
                state.rate_estimator = RateEstimator()
                self._monitors = self._create_monitors()
                return
            resolution = "accepted by a rebase"
            for monitor in self._monitors.monitors_by_version.values():
                monitor.resolve_incidents(now, resolution, is_accepted=True)
            state.estimated_degradation.close_incident(self.incidents, now, resolution, is_accepted=True)
        spec = reference.spec
        label_baseline = reference.baseline or LabelBaseline()
        state.spec = spec
        state.maturity_gate.next_measurement_row_count = 0
        state.rate_estimator = RateEstimator()
        state.task = spec.task if spec.task.is_labeled and spec.task.output_type != "none" else None
        # With a maturity delay, a recent reference lacks its slow outcomes, so its labels are biased.
        has_usable_labels = state.task and not state.maturity_gate.maturity_delay
        baselines = label_baseline.model_baselines if has_usable_labels else ()
        state.monitors = PerformanceMonitorsState(
            reference_baselines=baselines,
            effective_from=MIN_TIMESTAMP if is_first_reference else now,
            warmup_end_time=reference.warmup_end_time or MIN_TIMESTAMP,
        )
        state.names_by_code.update(label_baseline.names_by_code)
        state.history_start_time = min(
            (baseline.start_time for baseline in baselines if spec.has_timestamps), default=MAX_TIMESTAMP
        )
        state.reference_row_count = sum(b.row_count + b.degraded_row_count for b in baselines)
        self._monitors = self._create_monitors()

    def _create_monitors(self) -> PerformanceMonitors:
        state = self.state
        spec = state.get_live_spec()
        return PerformanceMonitors(state.monitors, spec, self._config, self.incidents, state.names_by_code)

    def _process_rows(self, end_time: int) -> None:
        """Join and scan the buffered rows before ``end_time``."""
        state = self.state
        assert state.interval_start_time is not None and state.spec is not None
        events = state.event_buffer.pop_before(end_time)
        state.training_sample.admit_rows(end_time)
        if events and not state.spec.has_timestamps:
            state.rate_estimator.add_events(len(events), state.interval_start_time)
        predictions, joined = self._join_rows(events, state.label_buffer.pop_before(end_time))
        if predictions:
            self._monitors.record_predictions(predictions)
        if state.task:
            start_time = max(state.interval_start_time, state.watermark)
            released = self._gate.release_mature_rows(state.task, joined, start_time, end_time)
            self._scan_rows(state.late_predictions.merge_due_rows(released, start_time, end_time))
        state.watermark = max(state.watermark, end_time)

    def _process_late_events(self, now: int) -> None:
        """Join the late events that arrived before ``now``, and schedule a revision of their periods."""
        state = self.state
        late = state.late_predictions
        events = late.pop_events_before(now)
        if not events:
            return
        predictions, joined = self._join_rows(events, None)
        if not predictions:
            return
        state.periods.reopen_periods(
            predictions.time, get_period_duration(state), self._join.iter_predictions
        )
        if recent_predictions := late.record_backfill(predictions, now):
            self._monitors.record_predictions(recent_predictions)
        # In its other states, the gate takes rows from the join.
        if joined and state.maturity_gate.maturity_delay == 0:
            late.schedule_release(joined, now)

    def _join_rows(
        self, events: LabeledPredictions | None, labels: Labels | None
    ) -> tuple[Predictions | None, LabeledPredictions | None]:
        """Return the result of ``LabelJoin.add``, after counting it in the open periods."""
        state = self.state
        assert state.spec is not None
        if labels:
            # A pre-aggregator without a spec has not sampled them.
            labels = labels.filter_rows(labels.id <= compute_max_id_hash(state.spec, self._config))
        predictions, joined = self._join.add(events, labels)
        if predictions:
            state.periods.increment_counts(state.periods.prediction_counts, predictions.time)
        if joined:
            state.periods.increment_counts(state.periods.label_counts, joined.time)
        if joined and state.task:
            is_scorable = state.task.has_prediction(joined) & state.task.has_label(joined.label)
            state.unscorable_count += int(np.sum(~is_scorable))
        return predictions, joined

    def _scan_rows(self, rows: LabeledPredictions | None) -> None:
        if rows and self.state.task and (rows := self.state.late_predictions.drop_backfill(rows)):
            assert self.state.spec is not None
            max_hash = compute_max_sample_hash(self.state.spec.events_per_second)
            self.state.training_sample.add_labels(rows, max_hash)
            self._monitors.process_labels(self.state.task, rows, self._create_context)

    def _create_context(self, monitor: PerformanceMonitorState, now: int, position: int) -> EvaluationContext:
        state = self.state
        assert state.spec is not None and state.task is not None
        # If only positives are labeled, an outage makes every prediction count as a negative.
        outage = state.label_outage.last_incident
        outages = [outage] if outage and self._config.labels.negative_after else []
        is_reference_version = monitor.has_reference_baseline or monitor.warmup_end_time > MIN_TIMESTAMP
        return EvaluationContext(
            monitor=monitor,
            now=now,
            position=position,
            incidents=self.incidents.get_feature_incidents_at(now) + outages,
            names_by_code=state.names_by_code,
            model_version=self._monitors.get_version_name(monitor.version),
            deployment_time=MIN_TIMESTAMP if is_reference_version else monitor.first_seen_time,
            has_timestamps=state.spec.has_timestamps,
            covariate_names=state.spec.covariates.names,
            history_start_time=state.history_start_time,
            other_row_count=state.reference_row_count + monitor.other_row_count,
            rebuild_incident_ids=state.schema_changes.requested_incident_ids,
            estimate_expected_labels=partial(
                self._gate.estimate_expected_labels, state.task, self.incidents.mutes, now
            ),
            get_sampled_rows=partial(state.training_sample.get_labeled_rows, now),
            sampled_series=state.spec.sampled_series,
            metric_buffer=self._reporter.metric_buffer,
            incident_manager=self.incidents,
            publisher=self._publisher,
            config=self._config,
        )

    def _close_interval(self, now: int) -> None:
        state = self.state
        if state.rate_estimator.update_rate(now):
            self._monitors = self._create_monitors()  # their thresholds depend on the rate
            realign_current_period(state, now)
        self._process_late_events(now)
        self._measure_labels(now)
        if state.task:
            self._monitors.update_baselines(state.task, now)
            self._monitors.evaluate_challengers(now, self._create_context)
        state.training_sample.compact_rows(now, self._config.labels.horizon)
        self._request_schema_rebuild(now, is_accepted=False)
        if state.retrain_publisher.deferred_request:
            self._publisher.request_retrain(state.retrain_publisher.deferred_request, now)
        state.interval_start_time = None
        if now >= state.current_period[1]:
            self._close_period(now)

    def _request_schema_rebuild(self, now: int, *, is_accepted: bool) -> None:
        request_schema_rebuild(
            self.state,
            self._monitors,
            self._publisher,
            self.incidents,
            self._config.retrain,
            now,
            is_accepted=is_accepted,
        )

    def _measure_labels(self, now: int) -> None:
        """Measure the label delays, and infer the task if the reference did not determine it."""
        state = self.state
        if not self._gate.claim_measurement() or (sample := self._join.sample_predictions()) is None:
            return
        sample = state.late_predictions.drop_backfill(sample)
        sample = sample[np.argsort(sample.time, kind="stable")]  # the join has late rows out of order
        is_positives_only = bool(self._config.labels.negative_after)
        if state.task is None:
            labels = sample.drop_unlabeled().label
            has_varied_labels = len(labels) >= PIPELINE_TUNING.min_task_labels and np.ptp(labels) > 0
            if not has_varied_labels and not (is_positives_only and len(labels)):
                return
            assert state.spec is not None
            task = infer_task_from_rows(sample, state.names_by_code, self._config.labels)
            state.task = task.with_reference_classes(state.spec.task)
        gate_state = state.maturity_gate
        was_gate_closed = gate_state.maturity_delay is None
        if self._gate.update_delays(state.task, sample, self._monitors.get_largest_baseline(), now):
            self._monitors.handle_delayed_outcome(now, gate_state.maturity_delay or 0)
        elif gate_state.delays and gate_state.delays.has_selection_bias and not is_positives_only:
            self._monitors.handle_selection_bias(now)
        if was_gate_closed:
            self._scan_rows(self._gate.release_backlog(now))

    def _close_period(self, now: int) -> None:
        state = self.state
        assert state.spec is not None
        period_start = state.current_period[0]
        predictions_by_baseline = self._reporter.publish_estimates()
        self._monitors.retire_replaced_versions(period_start, now)
        if not self.incidents.mutes.is_muted(now):
            overdue_count = self._gate.count_overdue_labels(now)
            delays = state.maturity_gate.delays
            if delays and state.label_outage.is_schedule_unknown(now, delays.percentiles[50]):
                overdue_count = 0
            state.label_outage.check_outage(
                overdue_count, state.join.last_label_time, now, self.incidents, state.spec.has_timestamps
            )
            if predictions_by_baseline and self._config.retrain.without_labels:
                baseline, predictions = max(predictions_by_baseline, key=lambda entry: len(entry[1]))
                monitor = self._monitors.monitors_by_version[baseline.version].state
                context = self._create_context(monitor, now, monitor.recent_log.end_position)
                state.estimated_degradation.check_expected_loss(baseline, predictions, period_start, context)
        self._reporter.publish_due_periods(now)

        evict_expired_rows(state, self._join, self._config.labels.horizon, now)
