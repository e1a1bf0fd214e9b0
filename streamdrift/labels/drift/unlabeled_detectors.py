"""The two detectors that work while no labels arrive: label outage, and estimated degradation.

Both run once per metrics period. Times are integer microseconds.
"""

from dataclasses import dataclass, replace

import numpy as np

from streamdrift.incidents.incident import Evidence, Incident, IncidentSource, Subject
from streamdrift.incidents.manager import IncidentManager
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.drift.descriptions import format_value_change
from streamdrift.labels.drift.evaluation_context import EvaluationContext
from streamdrift.labels.drift.root_causes import InvalidInputMask, OnsetEstimate, RootCauses
from streamdrift.labels.tables import Predictions
from streamdrift.retraining.policy import RetrainDecision, decide_on_faults
from streamdrift.retraining.requests import RetrainRequest, find_fault_periods
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import EstimatedDegradationDetectorV2, LabelOutageDetectorV2
from streamdrift.times import MIN_TIMESTAMP, format_display_time


@dataclass(frozen=True)
class EstimatedDegradationTuning:
    # Consecutive metrics periods needed to open the incident, and to resolve it.
    min_consecutive_periods: int = 3
    # The relative increase of the expected loss, in multiples of ``retrain.min_harm``.
    harm_factor: int = 2
    # The increase in standard errors of the realized loss, which is far noisier than the expected loss.
    min_z_score: float = 3.0
    # Hysteresis: an incident stays open down to this fraction of the threshold.
    resolve_fraction: float = 0.5


ESTIMATED_DEGRADATION_TUNING = EstimatedDegradationTuning()


@stored_as(LabelOutageDetectorV2)
@dataclass
class LabelOutageDetector:
    """Reports that labels have stopped arriving."""

    incident_id: str | None = None  # while the incident is open
    # Kept after its resolution, since it explains the labels of the predictions made during the outage.
    last_incident: Incident | None = None
    # The event times around the end of history that was written to the topic. None while unknown.
    grace_range: tuple[int, int] | None = None

    def is_schedule_unknown(self, now: int, median_delay: float) -> bool:
        """Return whether ``now`` is near the end of history whose labels have their events' timestamps.

        Such labels do not show how often live labels arrive, so a gap in them is not an outage.
        """
        start_time, end_time = self.grace_range or (now, now)
        return median_delay == 0 and start_time < now < end_time

    def check_outage(
        self,
        overdue_count: int,
        last_label_time: int | None,
        now: int,
        incidents: IncidentManager,
        has_timestamps: bool,
    ) -> None:
        """Open an incident if ``overdue_count`` is positive, or resolve it once a newer label has arrived."""
        if last_label_time is None:
            return
        open_incident = incidents.find_incident(self.incident_id)
        if open_incident and last_label_time > open_incident.onset:
            self.last_incident = incidents.resolve_incident(open_incident, now, "labels are arriving again")
            self.incident_id = None
        elif overdue_count and not open_incident:
            onset = format_display_time(last_label_time, has_timestamps)
            incident = Incident(
                incidents.derive_incident_id("labels stopped", last_label_time),
                "volume",
                "critical",
                onset=last_label_time,
                opened=now,
                summary=f"labels stopped: none since {onset}, though about {overdue_count:,} were due",
                features=("label",),
                evidence=(Evidence("overdue_labels", "label", float(overdue_count), 0),),
                retrain="withheld: performance cannot be measured without labels",
                source=IncidentSource.LABEL_PIPELINE,
                subjects=(Subject.LABELS,),
            )
            self.last_incident = incidents.open_incident(incident)
            self.incident_id = incident.id


@stored_as(EstimatedDegradationDetectorV2)
@dataclass
class EstimatedDegradationDetector:
    """Reports an increase in the loss that the calibrated predictions expect (``retrain.without_labels``)."""

    incident_id: str | None = None
    onset_time: int = 0
    consecutive_period_count: int = 0  # above the threshold if positive, and below it if negative
    is_retrain_requested: bool = False

    def check_expected_loss(
        self, baseline: ModelBaseline, predictions: Predictions, period_start: int, context: EvaluationContext
    ) -> None:
        """Test the ``predictions`` of one metrics period, and open, revise or resolve the incident."""
        tuning = ESTIMATED_DEGRADATION_TUNING
        previous = context.incident_manager.find_incident(self.incident_id)
        baseline_loss = baseline.mean_expected_loss
        expected_losses = baseline.outcome_model.compute_expected_loss(predictions)
        expected_loss = float(np.average(expected_losses, weights=predictions.weight))
        min_increase = max(
            tuning.harm_factor * context.config.retrain.min_inferred_harm * baseline_loss,
            tuning.min_z_score * baseline.compute_loss_standard_error(len(predictions)),
        )
        if expected_loss - baseline_loss < min_increase * (tuning.resolve_fraction if previous else 1):
            self.consecutive_period_count = min(self.consecutive_period_count, 0) - 1
            if self.consecutive_period_count <= -tuning.min_consecutive_periods:
                resolution = "the expected loss is back at its usual level"
                self.close_incident(context.incident_manager, context.now, resolution)
            return
        self.consecutive_period_count = max(self.consecutive_period_count, 0) + 1
        if self.consecutive_period_count == 1 and not previous:
            self.onset_time = period_start
        if self.consecutive_period_count < tuning.min_consecutive_periods or self.is_retrain_requested:
            return
        threshold = float(baseline_loss + min_increase)
        evidence = Evidence(
            "expected_loss", "loss", round(expected_loss, 6), len(predictions), round(threshold, 6)
        )
        self._publish_degradation(
            previous, format_value_change(baseline_loss, expected_loss), evidence, context
        )

    def close_incident(
        self, incidents: IncidentManager, now: int, resolution: str, *, is_accepted: bool = False
    ) -> None:
        """Resolve or accept the incident, if one is open, and allow a new retrain request."""
        if incident := incidents.find_incident(self.incident_id):
            close = incidents.accept_incident if is_accepted else incidents.resolve_incident
            close(incident, now, resolution)
        self.incident_id = None
        self.is_retrain_requested = False

    def _publish_degradation(
        self, previous: Incident | None, loss_change: str, evidence: Evidence, context: EvaluationContext
    ) -> None:
        """Publish the incident if it is new or its retrain decision changed, and any due request."""
        now = context.now
        manager = context.incident_manager
        onset = OnsetEstimate(self.onset_time, uncertainty=now - self.onset_time)
        causes = RootCauses.from_incidents(context.incidents, onset, MIN_TIMESTAMP, InvalidInputMask())
        # A fault in the labels cannot affect the expected loss.
        causes = replace(causes, faults=tuple(i for i in causes.faults if Subject.LABELS not in i.subjects))
        decision = RetrainDecision("the inputs moved to where the model is weak", "all_data")
        if causes.faults:
            decision = decide_on_faults(causes.faults, context.config.retrain)
        decision = context.publisher.apply_cooldown(decision, now, context.has_timestamps)
        if previous and previous.retrain == decision.description:
            return
        related_incidents = causes.faults or causes.drifts
        incident = Incident(
            previous.id if previous else manager.derive_incident_id("estimated harm", self.onset_time),
            "performance",
            "warning",
            onset=self.onset_time,
            opened=now,
            summary=f"estimated without labels: the loss rose from {loss_change} "
            f"since {format_display_time(self.onset_time, context.has_timestamps)}",
            features=tuple(dict.fromkeys(name for cause in related_incidents for name in cause.features)),
            evidence=(evidence,),
            related=tuple(cause.id for cause in related_incidents),
            model_version=context.model_version,
            retrain=decision.description,
            source=IncidentSource.LABEL_PIPELINE,
            subjects=(Subject.PREDICTIONS,),
        )
        if previous:
            manager.revise_incident(incident, now)
        else:
            self.incident_id = manager.open_incident(incident).id
        if decision.strategy:
            request = RetrainRequest(
                decision.strategy,
                f"{decision.reason} (estimated loss {loss_change})",
                (incident.id, *incident.related),
                train_from=context.history_start_time,
                train_to=now,
                labelled_rows=context.other_row_count + context.position,
                exclude=find_fault_periods(context.incidents, context.history_start_time, now),
                model_version=context.model_version,
                estimated=True,
            )
            context.publisher.request_retrain(request, now)
            self.is_retrain_requested = True
