"""The scheduled evaluation of a model version, which finds a gain that no alarm has led to.

A model can go stale without ever getting worse, and a new version can be poor from its first label, which its
own baseline then treats as normal. Times and durations are integer microseconds.
"""

from dataclasses import dataclass, replace

import numpy as np

from streamdrift.config.labels import RetrainSettings
from streamdrift.incidents.formatting import format_percent, round_significant
from streamdrift.incidents.incident import Evidence, Incident, IncidentSource, Subject
from streamdrift.incidents.manager import IncidentManager
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.drift.evaluation_context import EvaluationContext
from streamdrift.labels.drift.monitor_state import PerformanceMonitorState
from streamdrift.labels.drift.retrain_advisor import GainMeasurement, RetrainAdvisor
from streamdrift.retraining.policy import DecisionStage, RetrainDecision
from streamdrift.retraining.requests import RetrainRequest
from streamdrift.times import WEEK, format_display_time


@dataclass(frozen=True)
class StalenessTuning:
    # Evaluations are at least this far apart, and ``retrain.min_labels`` labels. A younger alarm postpones
    # them, because its onset gives a better training range.
    evaluation_interval: int = WEEK
    # The evaluated window has this duration, and at least this multiple of ``retrain.min_labels``.
    window_duration: int = 3 * WEEK
    window_label_factor: int = 2


STALENESS_TUNING = StalenessTuning()


def is_evaluation_due(monitor: PerformanceMonitorState, settings: RetrainSettings, now: int) -> bool:
    state = monitor.challenger
    last_times = [state.evaluation_time or monitor.first_seen_time]
    if monitor.alarm:
        last_times.append(monitor.alarm.alarm_time)
    return (
        now - max(last_times) >= STALENESS_TUNING.evaluation_interval
        and monitor.recent_log.end_position - state.evaluation_position >= settings.min_labels
    )


def resolve_staleness_incident(
    monitor: PerformanceMonitorState,
    incidents: IncidentManager,
    now: int,
    resolution: str,
    *,
    is_accepted: bool = False,
) -> None:
    if incident := incidents.find_incident(monitor.challenger.incident_id):
        close = incidents.accept_incident if is_accepted else incidents.resolve_incident
        close(incident, now, resolution)
    monitor.challenger.incident_id = None


@dataclass(frozen=True)
class StalenessEvaluator:
    baseline: ModelBaseline
    context: EvaluationContext

    def evaluate_gain(self) -> None:
        """Measure and report the gain. Request retraining if it is due, and resolve the incident if not."""
        context = self.context
        settings = context.config.retrain
        state = context.monitor.challenger
        state.evaluation_time = context.now
        state.evaluation_position = context.position
        advisor = RetrainAdvisor(self.baseline, context)
        start_time = self._find_window_start(advisor)
        if start_time is None:
            return
        was_recalibrated = state.deployed_request and state.deployed_request.request.strategy == "recalibrate"
        measurement = advisor.measure_since(
            start_time, "recalibrate" if was_recalibrated else "recency_weighted"
        )
        if measurement is None:
            return
        if measurement.gain.value < settings.min_harm:
            resolution = "retraining would no longer gain anything"
            resolve_staleness_incident(context.monitor, context.incident_manager, context.now, resolution)
        elif (
            measurement.gain.low >= settings.min_harm
            and self._is_request_allowed(start_time)
            and not self._is_gain_due_to_overdue_labels(advisor, measurement, start_time)
        ):
            self._request_retrain(advisor, measurement, start_time)

    def _find_window_start(self, advisor: RetrainAdvisor) -> int | None:
        """Return None if the version has too few labels for both a window and an allowance."""
        tuning = STALENESS_TUNING
        context = self.context
        min_labels = context.config.retrain.min_labels
        times = advisor.get_version_rows(advisor.end_time - tuning.window_duration).time
        if len(times) < min_labels:
            return None
        start_index = min(
            int(np.searchsorted(times, times[-1] - tuning.window_duration)),
            max(len(times) - tuning.window_label_factor * min_labels, 0),
        )
        if advisor.needs_own_allowance():
            # The allowance needs equally many rows before the window.
            start_index = max(start_index, len(times) // 2)
            if np.searchsorted(times, times[start_index]) < min_labels:
                return None
        return int(times[start_index])

    def _is_request_allowed(self, start_time: int) -> bool:
        context = self.context
        alarm = context.monitor.alarm
        if context.monitor.challenger.incident_id or not context.publisher.is_cooldown_over(context.now):
            return False
        last_request = context.monitor.challenger.last_request
        if last_request and start_time < last_request.request.train_to:
            return False
        incident = context.incident_manager.find_incident(alarm.incident_id if alarm else None)
        if alarm and incident:
            is_blamed = any(
                i.resolved is None and i.id in incident.related and i.id in alarm.attributed_faults
                for i in context.incidents
            )
            if alarm.pending_retrain or is_blamed or incident.kind in ("schema", "volume"):
                return False
        return True

    def _is_gain_due_to_overdue_labels(
        self, advisor: RetrainAdvisor, measurement: GainMeasurement, start_time: int
    ) -> bool:
        """Return whether the labels that are missing since ``start_time`` can account for the gain.

        Missing labels of one class add a constant to the log odds, so an intercept's gain is no evidence.
        """
        context = self.context
        rows = context.monitor.get_recent_rows(context.position)
        rows = rows.filter_rows(rows.time >= start_time).sort_rows()
        expected = context.estimate_expected_labels(rows)
        if expected is None:
            return False
        return expected.explains_deviation(self.baseline, rows, len(rows), was_overdue=False) or (
            expected.can_bias_outcomes(self.baseline.task, rows)
            and advisor.subtract_intercept_gain(measurement).low < context.config.retrain.min_harm
        )

    def _request_retrain(
        self, advisor: RetrainAdvisor, measurement: GainMeasurement, start_time: int
    ) -> None:
        """Publish the request under the alarm's incident if there is one, and else under a new incident."""
        context = self.context
        manager = context.incident_manager
        alarm = context.monitor.alarm
        rows = measurement.rows
        label_count = max(
            len(rows), sum(map(len, context.monitor.recent_log.iter_time_range(start_time, context.now)))
        )
        request = advisor.build_request(measurement, start_time, label_count)
        if request.strategy == "recalibrate":
            request = self._add_priors(request, measurement)
        description = RetrainDecision(request.reason, request.strategy).description
        incident = manager.find_incident(alarm.incident_id if alarm else None)
        if alarm and incident:
            manager.revise_incident(replace(incident, retrain=description), context.now)
            alarm.record_publication(incident.id, DecisionStage.REQUESTED)
            alarm.record_retrain_request(
                advisor.publish_request(replace(request, incidents=(incident.id,)), rows)
            )
            return
        incident = manager.open_incident(self._build_incident(measurement, start_time, description))
        context.monitor.challenger.incident_id = incident.id
        advisor.publish_request(replace(request, incidents=(incident.id,)), rows)

    def _add_priors(self, request: RetrainRequest, measurement: GainMeasurement) -> RetrainRequest:
        """The baseline has absorbed the shift, so the reference prior is the predicted one."""
        task = self.baseline.task
        rows = measurement.rows
        observed = task.compute_class_proportions(rows)
        predicted = np.average(task.get_class_scores(rows), axis=1, weights=rows.weight)
        prior, reference_prior = (
            dict(zip(task.classes, values.round(6).tolist(), strict=True)) for values in (observed, predicted)
        )
        return replace(request, prior=prior, reference_prior=reference_prior)

    def _build_incident(self, measurement: GainMeasurement, start_time: int, description: str) -> Incident:
        context = self.context
        gain = measurement.gain
        threshold = context.config.retrain.min_harm
        return Incident(
            context.incident_manager.derive_incident_id("out of date", context.model_version, context.now),
            "performance",
            "warning",
            onset=start_time,
            opened=context.now,
            summary=f"the model is out of date: a challenger saves {format_percent(gain.value)} of its loss "
            f"since {format_display_time(start_time, context.has_timestamps)}",
            features=("label",),
            shape="gradual",
            evidence=(
                Evidence(
                    "retrain_gain", "loss", round_significant(gain.value), len(measurement.rows), threshold
                ),
            ),
            model_version=context.model_version,
            retrain=description,
            source=IncidentSource.LABEL_PIPELINE,
            subjects=(Subject.LABELS,),
        )
