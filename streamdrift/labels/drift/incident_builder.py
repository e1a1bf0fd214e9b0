"""Publication of an alarm's evaluation as an incident and, when the policy decides so, a retrain request."""

from dataclasses import dataclass, replace

import numpy as np

from streamdrift.incidents.formatting import round_significant
from streamdrift.incidents.incident import Evidence, Incident, IncidentSource, Severity, Subject
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.baseline.outcome_model import CONDITIONAL_RESIDUAL_TYPES
from streamdrift.labels.drift.alarm import PerformanceAlarm
from streamdrift.labels.drift.alarm_evaluator import AlarmEvaluation
from streamdrift.labels.drift.descriptions import (
    build_class_distribution,
    format_metric_changes,
    format_summary,
)
from streamdrift.labels.drift.evaluation_context import EvaluationContext
from streamdrift.labels.drift.pending_retrain import PendingRetrain
from streamdrift.labels.drift.residual_scan import Exceedance
from streamdrift.labels.drift.retrain_advisor import GainMeasurement, RetrainAdvisor
from streamdrift.retraining.policy import DecisionStage, RetrainDecision, decide_on_faults, decide_on_gain
from streamdrift.retraining.requests import RetrainRequest
from streamdrift.times import format_display_time


@dataclass(frozen=True)
class PublicationTuning:
    # Residual statistics per incident. This keeps a message small.
    max_evidence: int = 6
    # With fewer expected labels, a shortfall may only mean that a batch of labels has just started.
    min_expected_labels: int = 200
    # The window that raises an alarm is the most extreme one. The incident is revised when later labels have
    # moved a class's proportion by this fraction of the change that was published.
    max_proportion_error: float = 0.3


PUBLICATION_TUNING = PublicationTuning()


@dataclass(frozen=True)
class IncidentBuilder:
    """Publishes one ``evaluation``, and records the incident and the request in ``alarm``."""

    alarm: PerformanceAlarm
    evaluation: AlarmEvaluation
    baseline: ModelBaseline
    context: EvaluationContext
    advisor: RetrainAdvisor

    @property
    def _published_incident(self) -> Incident | None:
        """The latest revision of the alarm's incident, if it has one."""
        return self.context.incident_manager.find_incident(self.alarm.incident_id)

    def publish_incident(self, exceedances: list[Exceedance], river_evidence: list[Evidence]) -> None:
        """Open the incident, or revise it if it changed materially, and request retraining if that is due."""
        if self._handle_overdue_labels():
            return
        context = self.context
        evaluation = self.evaluation
        decision = context.publisher.apply_cooldown(
            self._decide_retraining(), context.now, context.has_timestamps
        )
        earlier_request = self._find_earlier_request()
        request = None
        if earlier_request:
            decision = RetrainDecision(
                earlier_request.request.reason, earlier_request.request.strategy, DecisionStage.REQUESTED
            )
        elif decision.strategy and evaluation.measurement:
            request = self._build_request(evaluation.measurement)
            decision = replace(decision, reason=request.reason, strategy=request.strategy)
        elif decision.strategy:
            decision = RetrainDecision(
                "due, if the newest labels confirm the gain", stage=DecisionStage.DEFERRED
            )
        previous = self._published_incident
        incident = self._build_incident(decision, (*self._build_evidence(exceedances), *river_evidence))
        # Only a higher stage causes a revision, so that an incident near a threshold does not flap.
        if (
            not previous
            or decision.stage > self.alarm.decision_stage
            or self._is_material_change(previous, incident)
        ):
            summary = format_summary(evaluation, self.baseline, context)
            self._publish_revision(replace(incident, summary=summary), decision.stage)
        if earlier_request:
            self.alarm.record_retrain_request(earlier_request)
        elif request:
            metric_changes = format_metric_changes(
                self.baseline, evaluation.recent_predictions, context.config.labels
            )
            request = replace(
                request,
                reason=f"{request.reason} ({metric_changes})",
                incidents=(incident.id, *incident.related),
                segment=incident.segment,
            )
            self.alarm.record_retrain_request(
                self.advisor.publish_request(request, evaluation.labeled_predictions)
            )

    def _find_earlier_request(self) -> PendingRetrain | None:
        """Return the scheduled challenger's open request, if it has covered this confirmed change."""
        state = self.context.monitor.challenger
        if not (state.incident_id and state.last_request and self.evaluation.is_confirmed):
            return None
        return (
            state.last_request if self.evaluation.onset_time < state.last_request.request.train_to else None
        )

    def _is_material_change(self, previous: Incident, current: Incident) -> bool:
        """Return whether ``current`` is worth publishing.

        An uncertain change of kind is not. Nor is the loss of a related drift, which varies with the onset
        estimate, unless the incident is of the kind ``performance``.
        """
        if previous.severity != current.severity:
            return True
        if previous.kind != current.kind:
            return self.evaluation.is_kind_known
        if current.kind == "performance":
            return previous.related != current.related
        if current.kind == "label" and self.evaluation.label_count >= self.context.config.retrain.min_labels:
            for old, new in zip(previous.distributions, current.distributions, strict=False):
                error = np.abs(np.subtract(new.after, old.after)).max()
                if (
                    error
                    > PUBLICATION_TUNING.max_proportion_error
                    * np.abs(np.subtract(old.after, old.before)).max()
                ):
                    return True
        return not set(current.related) <= set(previous.related)

    def _publish_revision(self, incident: Incident, stage: DecisionStage) -> None:
        manager = self.context.incident_manager
        incident_id = self.alarm.incident_id
        if incident_id is None:
            incident_id = manager.open_incident(incident).id
        else:
            manager.revise_incident(incident, self.context.now)
        self.alarm.record_publication(incident_id, stage)

    def _handle_overdue_labels(self) -> bool:
        """Return whether overdue labels may explain the deviation. If so, report them instead of it."""
        evaluation = self.evaluation
        rows = evaluation.labeled_predictions
        expected = self.context.estimate_expected_labels(rows)
        previous = self._published_incident
        was_overdue = previous is not None and previous.kind == "volume"
        if expected and expected.explains_deviation(
            self.baseline, rows, evaluation.label_count, was_overdue=was_overdue
        ):
            if not was_overdue and expected.label_count >= PUBLICATION_TUNING.min_expected_labels:
                self._publish_overdue_incident(expected.label_count)
            return True
        # Late labels arrive in a burst, which moves the onset and biases the newest rows.
        has_few_labels = evaluation.label_count < self.context.config.retrain.min_labels
        is_unconfirmed = evaluation.diagnosis.kind in ("label", "concept") and not evaluation.is_confirmed
        return was_overdue and (has_few_labels or is_unconfirmed)

    def _publish_overdue_incident(self, expected_count: int) -> None:
        label_count = self.evaluation.label_count
        decision = RetrainDecision("withheld: labels are overdue, and those at hand may favour one outcome")
        evidence = Evidence(
            "overdue_labels", "label", float(max(expected_count - label_count, 0)), expected_count
        )
        onset = format_display_time(self.evaluation.onset_time, self.context.has_timestamps)
        summary = (
            f"labels are overdue or came late: {label_count:,} were judged of about {expected_count:,} due "
            f"for the predictions since {onset}"
        )
        incident = self._build_incident(decision, (evidence,))
        incident = replace(
            incident, kind="volume", severity="critical", summary=summary, features=("label",), related=()
        )
        self._publish_revision(incident, decision.stage)

    def _decide_retraining(self) -> RetrainDecision:
        if self.baseline.task.output_type == "none":
            return RetrainDecision("not known: there are no predictions to measure harm on")
        context = self.context
        diagnosis = self.evaluation.diagnosis
        settings = context.config.retrain
        faults = diagnosis.causes.faults
        if faults or diagnosis.kind == "schema":
            incident_ids = {self.alarm.incident_id, *(fault.id for fault in faults)}
            is_rebuild_requested = not incident_ids.isdisjoint(context.rebuild_incident_ids)
            return decide_on_faults(faults, settings, is_rebuild_requested=is_rebuild_requested)
        strategy = self.evaluation.proposed_strategy
        return decide_on_gain(self.alarm.gain, strategy, settings, is_harmful=diagnosis.is_harmful)

    def _build_incident(self, decision: RetrainDecision, evidence: tuple[Evidence, ...]) -> Incident:
        """Return the next revision of the alarm's incident, with an empty summary."""
        context = self.context
        evaluation = self.evaluation
        diagnosis = evaluation.diagnosis
        previous = self._published_incident
        if previous:
            incident_id = previous.id
        else:
            incident_id = context.incident_manager.derive_incident_id(
                "labels", context.model_version, context.now
            )
        severity: Severity = "info" if diagnosis.is_improvement else "warning"
        if diagnosis.is_harmful or (previous and previous.severity == "critical"):
            severity = "critical"
        causes = diagnosis.causes.faults or (diagnosis.causes.drifts if diagnosis.kind != "concept" else ())
        features = tuple(dict.fromkeys(name for cause in causes for name in cause.features))
        segments = evaluation.worst_segments
        is_gradual = self.alarm.is_gradual and (self.alarm.is_shape_certain or evaluation.is_confirmed)
        distribution = build_class_distribution(self.baseline, evaluation.labeled_predictions)
        return Incident(
            id=incident_id,
            kind=diagnosis.kind if evaluation.is_kind_known else "performance",
            severity=severity,
            onset=evaluation.onset_time,
            opened=context.now,
            summary="",
            features=features if features and diagnosis.kind == "performance" else ("label",),
            segment=segments[0].name if segments and segments[0].is_localized else None,
            shape="gradual" if is_gradual else "sudden",
            evidence=evidence or (previous.evidence if previous else ()),
            distributions=(distribution,) if distribution else (),
            related=tuple(cause.id for cause in causes),
            model_version=context.model_version,
            retrain=decision.description,
            source=IncidentSource.LABEL_PIPELINE,
            subjects=(Subject.LABELS,),
        )

    def _build_request(self, measurement: GainMeasurement) -> RetrainRequest:
        """Return the request without its incidents, which are not published yet."""
        baseline = self.baseline
        context = self.context
        evaluation = self.evaluation
        segments = evaluation.worst_segments
        segment_code = segments[0].code if segments and segments[0].is_localized else None
        request = self.advisor.build_request(
            measurement, evaluation.onset_time, evaluation.label_count, segment_code
        )
        if (
            baseline.degraded_row_count
            and self.alarm.onset_position < context.config.retrain.min_labels
            and request.train_from == evaluation.onset_time > baseline.end_time
        ):
            # The degradation started within the reference, where the baseline was cut off.
            row_count = context.position + baseline.degraded_row_count
            request = replace(request, train_from=baseline.end_time + 1, labelled_rows=row_count)
        if request.strategy == "recalibrate" and (
            priors := build_class_distribution(baseline, evaluation.recent_predictions)
        ):
            prior = dict(zip(priors.bins, priors.after, strict=True))
            return replace(
                request, prior=prior, reference_prior=dict(zip(priors.bins, priors.before, strict=True))
            )
        return request

    def _build_evidence(self, exceedances: list[Exceedance]) -> list[Evidence]:
        """Return window means and thresholds in baseline standard deviations, the lead statistic first."""
        ranked = sorted(exceedances, key=lambda e: (e.statistic_index != self.alarm.lead_statistic, -e.score))
        evidence = []
        for exceedance in ranked[: PUBLICATION_TUNING.max_evidence]:
            statistic = self.baseline.statistics[exceedance.statistic_index]
            prefix = "residual_" if statistic.residual_type in CONDITIONAL_RESIDUAL_TYPES else ""
            segment = (
                self.context.names_by_code.get(statistic.segment_code) if statistic.segment_code else None
            )
            evidence.append(
                Evidence(
                    detector=prefix + statistic.residual_type,
                    feature=self._get_feature_name(exceedance.statistic_index),
                    statistic=round_significant(exceedance.mean),
                    events=exceedance.window_size,
                    threshold=round_significant(exceedance.threshold),
                    segment=segment,
                )
            )
        return evidence

    def _get_feature_name(self, statistic_index: int) -> str:
        baseline = self.baseline
        input_indices = baseline.get_statistic_indices("input")
        if statistic_index in input_indices:
            covariate_indices = baseline.outcome_model.whitener.covariate_indices
            return self.context.covariate_names[covariate_indices[input_indices.index(statistic_index)]]
        return "loss" if baseline.statistics[statistic_index].residual_type == "loss" else "label"
