"""One evaluation of an open alarm: its onset, root causes and diagnosis, and whether it is confirmed."""

from dataclasses import dataclass, replace

import numpy as np

from streamdrift.arrays import FloatArray
from streamdrift.incidents.incident import DATA_FAULT_KINDS, Incident
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.drift.alarm import AttributedFault, PerformanceAlarm
from streamdrift.labels.drift.broken_rows import mask_broken_rows
from streamdrift.labels.drift.diagnosis import (
    AffectedSegment,
    Degradation,
    PerformanceDiagnosis,
    diagnose_performance,
    find_worst_segments,
    revise_diagnosis,
)
from streamdrift.labels.drift.evaluation_context import EvaluationContext
from streamdrift.labels.drift.label_schema import detect_label_schema_change
from streamdrift.labels.drift.onset_estimator import OnsetEstimator, select_rows_since
from streamdrift.labels.drift.residual_scan import Exceedance
from streamdrift.labels.drift.residual_window import SIGNIFICANCE_TUNING
from streamdrift.labels.drift.retrain_advisor import GainMeasurement, RetrainAdvisor
from streamdrift.labels.drift.root_causes import InvalidInputMask, OnsetEstimate, RootCauses
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.retraining.policy import DecisionStage
from streamdrift.retraining.strategy import RetrainStrategy
from streamdrift.times import DAY, WEEK


@dataclass(frozen=True)
class EvaluationTuning:
    """Durations are in microseconds."""

    # Standard errors by which the rows after an alarm must deviate on their own to confirm it.
    min_confirmation_z_score: float = 2.5
    # The newest rows must keep this fraction of the mean deviation, or the change is fading.
    min_persistence_fraction: float = 0.5
    # Standard errors at which the rows after the alarm are precise enough to replace its effect size.
    min_effect_revision_z_score: int = 4
    # After this duration or this many labels, an uncertain diagnosis is accepted as the likelier one.
    diagnosis_timeout: int = 3 * DAY
    diagnosis_timeout_labels: int = 6000
    # A subset of the rows accounts for the excess loss if it holds more than this fraction of it.
    dominant_loss_fraction: float = 2 / 3
    # The challenger runs again when the labels since the onset have grown by this factor.
    gain_growth_factor: float = 1.3
    # A fault is not the cause if at least this fraction of the rows is intact, and they show the loss too.
    min_intact_fraction: float = 0.5
    # From this fraction on, the burden of proof is reversed: the few broken rows must hold the loss.
    rare_fault_intact_fraction: float = 0.9
    # A data fault can look like drift while it clears, so it counts as drift only after this duration.
    fault_reclassification_delay: int = WEEK


EVALUATION_TUNING = EvaluationTuning()


@dataclass(frozen=True)
class AlarmEvaluation:
    """The result of an evaluation that found something to report."""

    diagnosis: PerformanceDiagnosis
    onset_time: int
    labeled_predictions: LabeledPredictions  # since the onset, sorted by prediction time
    label_count: int  # since the onset, including rows that are too old for ``labeled_predictions``
    recent_predictions: LabeledPredictions  # the part that represents the current state
    worst_segments: list[AffectedSegment]
    is_confirmed: bool  # the change has persisted, and is certain enough to select a retrain strategy
    is_kind_known: bool  # the diagnosis is certain, was so before, or has timed out
    proposed_strategy: RetrainStrategy
    measurement: GainMeasurement | None  # set if this evaluation has run the challenger


class AlarmEvaluator:
    """Evaluates ``alarm`` once, and revises its onset, effect size and attributed faults.

    ``rows`` end at ``context.position``, and start before the onset if such rows are still retained.
    """

    def __init__(
        self,
        alarm: PerformanceAlarm,
        baseline: ModelBaseline,
        rows: LabeledPredictions,
        context: EvaluationContext,
    ) -> None:
        self._alarm = alarm
        self._baseline = baseline
        self._context = context
        self._min_labels = context.config.retrain.min_labels
        self._start_position = context.position - len(rows)
        order = np.argsort(rows.time, kind="stable")
        is_eligible = rows.time[order] >= alarm.min_onset_time
        if is_eligible.any():
            order = order[is_eligible]
        self._rows = rows[order]
        # Labels arrive in another order than their predictions, so each sorted row keeps its position.
        self._positions = self._start_position + order
        # Set by ``evaluate_alarm`` if a data fault was the cause, and the rows since its repair are normal.
        self.is_repaired = False
        self.advisor = RetrainAdvisor(baseline, context)

    @property
    def _labels_since_alarm(self) -> int:
        return self._context.position - self._alarm.alarm_position

    def evaluate_alarm(self, exceedances: list[Exceedance]) -> AlarmEvaluation | None:
        """Return None if there is nothing to report, or if retraining has already been requested."""
        alarm = self._alarm
        context = self._context
        onset_estimator = OnsetEstimator(alarm, self._baseline, self._rows, self._positions)
        onset_time = onset_estimator.update_onset(exceedances, context.position, context.now)
        if alarm.pending_retrain:
            return None
        rows = select_rows_since(self._rows, onset_time)
        label_count = len(rows) + max(self._start_position - alarm.onset_position, 0)
        rows, causes = self._attribute_causes(rows, onset_time)
        if self.is_repaired:
            return None
        if alarm.min_onset_time > onset_time:
            # The next evaluation estimates the onset among the rows since the repair.
            alarm.restart(context.position, context.now)
            return None

        segments = find_worst_segments(
            self._baseline, rows, alarm.lead_statistic, alarm.sign, context.names_by_code
        )
        recent_rows = rows[-max(len(rows) // 2, self._min_labels) :] if alarm.is_gradual else rows
        diagnosis = self._diagnose_change(rows, recent_rows, segments, causes, exceedances)
        has_enough_labels = label_count >= self._min_labels
        is_persistent = self._check_persistence(rows) and has_enough_labels
        if diagnosis is None:
            return None
        # With few labels, the feature pipeline may not have reported the drift of these inputs yet.
        if diagnosis.kind == "concept" and not has_enough_labels and self._is_loss_in_outliers(rows):
            diagnosis = replace(diagnosis, kind="performance", is_certain=False)
        is_unexplained = diagnosis.kind == "performance" and not causes.faults
        if is_unexplained and self._baseline.outcome_model.whitener.has_mostly_invalid_input(rows.covariates):
            # The feature pipeline may still classify it as a change of unit.
            diagnosis = replace(diagnosis, is_certain=False)

        is_confirmed = is_persistent and self._can_select_strategy(diagnosis)
        proposed = self._propose_strategy(diagnosis)
        measurement = None
        if is_confirmed and self._is_challenger_due(diagnosis, label_count):
            segment_code = segments[0].code if segments and segments[0].is_localized else None
            measurement = self.advisor.measure_since(onset_time, proposed, segment_code)
            alarm.record_gain(measurement.gain if measurement else None, label_count)
        diagnosis = revise_diagnosis(diagnosis, alarm.gain, context.config.retrain.min_harm)
        published = context.incident_manager.find_incident(alarm.incident_id)
        has_named_kind = published is not None and published.kind == diagnosis.kind != "performance"
        is_kind_known = diagnosis.is_certain or has_named_kind or self._has_diagnosis_timed_out()
        return AlarmEvaluation(
            diagnosis,
            onset_time,
            rows,
            label_count,
            recent_rows,
            segments,
            is_confirmed,
            is_kind_known,
            proposed,
            measurement,
        )

    def _propose_strategy(self, diagnosis: PerformanceDiagnosis) -> RetrainStrategy:
        """Return the strategy that applies unless another one's challenger is clearly better."""
        if diagnosis.kind == "label":
            return "recalibrate"
        if self._baseline.has_low_frequency_variation:
            return "recency_weighted"
        if diagnosis.kind == "performance":
            return "all_data"
        return "recency_weighted" if self._alarm.is_gradual else "recent_only"

    def _is_challenger_due(self, diagnosis: PerformanceDiagnosis, label_count: int) -> bool:
        """Return whether the labels have grown enough, or a request is due and needs a current result."""
        alarm = self._alarm
        context = self._context
        if diagnosis.causes.faults or diagnosis.kind == "schema" or self._baseline.task.output_type == "none":
            return False
        is_request_due = (
            alarm.decision_stage is DecisionStage.DEFERRED
            and alarm.gain is not None
            and alarm.gain.low >= context.config.retrain.min_harm
            and context.publisher.is_cooldown_over(context.now)
        )
        factor = EVALUATION_TUNING.gain_growth_factor
        # The count falls when the onset is revised.
        return (
            is_request_due
            or not alarm.gain_label_count / factor < label_count < factor * alarm.gain_label_count
        )

    def _diagnose_change(
        self,
        rows: LabeledPredictions,
        recent_rows: LabeledPredictions,
        segments: list[AffectedSegment],
        causes: RootCauses,
        exceedances: list[Exceedance],
    ) -> PerformanceDiagnosis | None:
        baseline = self._baseline
        context = self._context
        lead_type = baseline.statistics[self._alarm.lead_statistic].residual_type
        has_unknown_labels = lead_type == "unknown" or any(
            baseline.statistics[e.statistic_index].residual_type == "unknown" and e.score >= 1
            for e in exceedances
        )
        schema_change = detect_label_schema_change(
            baseline, rows, has_unknown_labels, causes, context.names_by_code
        )
        if schema_change:
            return PerformanceDiagnosis("schema", True, causes, schema_change=schema_change)
        short_baseline_factor = baseline.get_short_baseline_factor(context.has_timestamps)
        min_harm = context.config.retrain.min_inferred_harm * short_baseline_factor**0.5
        degradation = self._measure_degradation(recent_rows, segments)
        return diagnose_performance(
            baseline, rows, lead_type, degradation, causes, min_harm, context.covariate_names
        )

    def _attribute_causes(
        self, rows: LabeledPredictions, onset_time: int
    ) -> tuple[LabeledPredictions, RootCauses]:
        """Return the rows to diagnose and their causes, and set ``is_repaired``.

        If the loss also shows outside the data faults, it has a separate cause. Only the rows outside them
        are then returned, with no faults.
        """
        causes = self._update_root_causes(rows, onset_time)
        if cleared_ids := [f.id for f in causes.faults if self._is_loss_in_intact_rows(f, onset_time)]:
            self._alarm.revise_attributed_faults([], cleared_ids, self._context.now)
            causes = replace(causes, faults=tuple(f for f in causes.faults if f.id not in cleared_ids))
        is_outside_faults = causes.mask_outside_faults(rows.time)
        if is_outside_faults is None:
            return rows, causes
        repair_time = max(fault.resolved or 0 for fault in causes.faults)
        repaired_rows = rows[np.searchsorted(rows.time, repair_time) :]
        self.is_repaired = (
            len(repaired_rows) >= self._min_labels
            and self._compute_z_score(repaired_rows) < EVALUATION_TUNING.min_confirmation_z_score
        )
        outside_count = is_outside_faults.sum()
        if (
            self.is_repaired
            or outside_count < self._min_labels
            or self._compute_z_score(rows[is_outside_faults]) < SIGNIFICANCE_TUNING.min_standalone_z_score
        ):
            return rows, causes
        if len(repaired_rows) and outside_count - len(repaired_rows) < self._min_labels // 2:
            # The separate cause did not start before the fault.
            self._alarm.revise_min_onset_time(repair_time + 1)
        return rows[is_outside_faults], replace(causes, faults=())

    def _update_root_causes(self, rows: LabeledPredictions, onset_time: int) -> RootCauses:
        """Find the incidents that may explain ``rows``, and record their data faults in the alarm."""
        alarm = self._alarm
        context = self._context
        incidents = [
            _retain_fault_kind(incident, alarm.attributed_faults.get(incident.id), context.now)
            for incident in context.incidents
        ]
        rows_before_onset = self._rows[: len(self._rows) - len(rows)]
        invalid_inputs = InvalidInputMask.from_rows(
            rows_before_onset, rows, self._baseline.outcome_model.whitener, context.covariate_names
        )
        onset = OnsetEstimate(
            onset_time, alarm.onset_uncertainty, alarm.is_gradual and alarm.is_shape_certain
        )
        published = context.incident_manager.find_incident(alarm.incident_id)
        published_ids = alarm.attributed_faults.keys() & (published.related if published else ())
        causes = RootCauses.from_incidents(
            incidents, onset, context.deployment_time, invalid_inputs, published_ids
        )
        fault_ids = {incident.id for incident in context.incidents if incident.kind in DATA_FAULT_KINDS}
        alarm.revise_attributed_faults(
            [fault for fault in causes.faults if fault.id in fault_ids],
            [incident.id for incident in incidents if incident.kind not in DATA_FAULT_KINDS],
            context.now,
        )
        return causes

    def _compute_excess_loss(self, rows: LabeledPredictions) -> FloatArray:
        """Return the [row] loss above the baseline's mean, in baseline standard deviations."""
        return self._baseline.compute_standardized_residuals(rows, [self._baseline.loss_index])[0]

    def _compute_lead_series(self, rows: LabeledPredictions) -> FloatArray:
        """Return the [row] standardized lead statistic, signed so that the alarm's deviation is positive."""
        alarm = self._alarm
        return alarm.sign * self._baseline.compute_standardized_residuals(rows, [alarm.lead_statistic])[0]

    def _compute_z_score(self, rows: LabeledPredictions) -> float:
        """Return the largest z-score of the signed lead statistic, the excess log loss and the loss."""
        baseline = self._baseline
        indices = [self._alarm.lead_statistic, *baseline.get_statistic_indices("surprise", "loss")]
        means = baseline.compute_standardized_residuals(rows, indices).mean(axis=1)
        z_scores = means / baseline.variance_profile.compute_standard_error(len(rows))[indices]
        return max(self._alarm.sign * z_scores[0], *z_scores[1:])

    def _is_loss_in_outliers(self, rows: LabeledPredictions) -> bool:
        """Return whether the excess loss lies mainly where one input has values rare in the baseline."""
        excess_loss = self._compute_excess_loss(rows)
        threshold = max(
            EVALUATION_TUNING.dominant_loss_fraction * excess_loss.sum(),
            SIGNIFICANCE_TUNING.min_standalone_z_score * np.sqrt(len(rows)),
        )
        outlier_masks = self._baseline.outcome_model.whitener.mask_outliers(rows.covariates)
        return any(excess_loss[mask].sum() > threshold for mask in outlier_masks)

    def _is_loss_in_intact_rows(self, fault: Incident, onset_time: int) -> bool:
        """Return whether the rows that ``fault`` has not broken deviate about as much as all rows."""
        tuning = EVALUATION_TUNING
        rows = self.advisor.get_version_rows(onset_time)
        is_recent = rows.time >= onset_time
        is_intact = ~mask_broken_rows(fault, rows, self._context.sampled_series)[is_recent]
        if not is_intact.any() or is_intact.mean() < tuning.min_intact_fraction:
            return False
        rows = rows[is_recent]
        excess_loss = self._compute_excess_loss(rows)
        if is_intact.mean() >= tuning.rare_fault_intact_fraction:
            return bool(
                excess_loss[~is_intact].sum() <= (1 - tuning.dominant_loss_fraction) * abs(excess_loss.sum())
            )
        return bool(
            fault.resolved is None
            and is_intact.sum() >= self._min_labels
            and excess_loss[is_intact].mean() > tuning.dominant_loss_fraction * excess_loss.mean()
            and self._compute_z_score(rows[is_intact]) >= tuning.min_confirmation_z_score
        )

    def _measure_degradation(self, rows: LabeledPredictions, segments: list[AffectedSegment]) -> Degradation:
        """Measure ``rows``, or only those in the worst segment if the change is localized to it."""
        if not segments or not segments[0].is_localized:
            return Degradation.from_rows(self._baseline, rows)
        segment_rows = rows.filter_rows(segments[0].row_mask[-len(rows) :])
        degradation = Degradation.from_rows(self._baseline, segment_rows or rows)
        # The baseline does not store a segment's mean loss, so its expected loss is the only comparison.
        return replace(degradation, loss_increase=degradation.unexpected_loss)

    def _check_persistence(self, rows: LabeledPredictions) -> bool:
        """Return whether the rows since the alarm show the change alone, and revise the effect size."""
        min_row_count = self._min_labels // 2
        newest_rows = rows[-max(2 * self._labels_since_alarm // 3, min_row_count) :]
        if (
            self._labels_since_alarm < min_row_count
            or self._compute_z_score(newest_rows) < EVALUATION_TUNING.min_confirmation_z_score
        ):
            return False
        effect_size = self._compute_lead_series(newest_rows).mean()
        standard_errors = self._baseline.variance_profile.compute_standard_error(len(newest_rows))
        lead_error = standard_errors[self._alarm.lead_statistic]
        if effect_size >= EVALUATION_TUNING.min_effect_revision_z_score * lead_error:
            self._alarm.revise_effect_size(float(effect_size))
        return self._is_ongoing(newest_rows)

    def _is_ongoing(self, rows: LabeledPredictions) -> bool:
        """Return whether the last ``min_labels / 2`` rows keep enough of the mean deviation of ``rows``."""
        series = self._compute_lead_series(rows)
        newest_mean = series[-self._min_labels // 2 :].mean()
        return bool(newest_mean >= EVALUATION_TUNING.min_persistence_fraction * series.mean())

    def _can_select_strategy(self, diagnosis: PerformanceDiagnosis) -> bool:
        """Return whether the diagnosis is certain, including the shape of concept drift, or has timed out."""
        is_certain = diagnosis.is_certain and (self._alarm.is_shape_certain or diagnosis.kind != "concept")
        return is_certain or self._has_diagnosis_timed_out()

    def _has_diagnosis_timed_out(self) -> bool:
        return (
            self._labels_since_alarm >= EVALUATION_TUNING.diagnosis_timeout_labels
            or self._context.now - self._alarm.alarm_time >= EVALUATION_TUNING.diagnosis_timeout
        )


def _retain_fault_kind(incident: Incident, attributed: AttributedFault | None, now: int) -> Incident:
    """Return ``incident`` with its former fault kind, unless it has stayed open as drift for long enough.

    A fault in the predictions alone, with valid inputs, is reclassified without delay.
    """
    if not attributed or incident.kind in DATA_FAULT_KINDS:
        return incident
    is_reclassified = incident.resolved is None and (
        attributed.incident.is_about_predictions_only
        or now - attributed.last_fault_time >= EVALUATION_TUNING.fault_reclassification_delay
    )
    return incident if is_reclassified else replace(incident, kind=attributed.incident.kind)
