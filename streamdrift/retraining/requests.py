"""Retrain requests: their public JSON, and the cooldown that every one passes through."""

from dataclasses import dataclass, replace
from typing import Any

from streamdrift.incidents.incident import Incident
from streamdrift.incidents.manager import IncidentManager
from streamdrift.retraining.gain import Gain
from streamdrift.retraining.policy import DecisionStage, RetrainDecision
from streamdrift.retraining.strategy import RetrainStrategy
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import RetrainPublisherStateV2, RetrainRequestV2
from streamdrift.times import DAY, MIN_TIMESTAMP, format_display_time, format_time

_MIN_INCIDENT_RETENTION = 90 * DAY


@stored_as(RetrainRequestV2)
@dataclass(frozen=True)
class RetrainRequest:
    """What a training pipeline needs in order to act. Times are microseconds since the epoch."""

    strategy: RetrainStrategy
    reason: str
    incidents: tuple[str, ...]  # ids; the first is the message's subject
    train_from: int
    train_to: int
    labelled_rows: int
    exclude: tuple[tuple[int, int], ...] = ()  # periods of faulty data within the range
    model_version: str | None = None
    segment: str | None = None
    half_life_seconds: float | None = None
    prior: dict[str, float] | None = None
    reference_prior: dict[str, float] | None = None
    estimated: bool = False
    expected_gain: Gain | None = None  # None if no challenger has measured it


def retrain_request_to_dict(request: RetrainRequest) -> dict[str, Any]:
    """Return the ``data`` of the retrain message, as ``schemas/retrain.json`` describes it."""
    return {
        "strategy": request.strategy,
        "reason": request.reason,
        "incidents": list(request.incidents),
        "train_from": format_time(request.train_from),
        "train_to": format_time(request.train_to),
        "labelled_rows": request.labelled_rows,
        "exclude": [{"from": format_time(start), "to": format_time(end)} for start, end in request.exclude],
        "model_version": request.model_version,
        "segment": request.segment,
        "half_life_seconds": request.half_life_seconds,
        "prior": request.prior,
        "reference_prior": request.reference_prior,
        "estimated": request.estimated,
        "expected_gain": request.expected_gain.to_dict() if request.expected_gain else None,
    }


def get_incident_retention(label_horizon: int) -> int:
    """Return for how long a resolved incident can explain a late label, or lie in a training range."""
    return max(label_horizon, _MIN_INCIDENT_RETENTION)


def find_fault_periods(
    incidents: list[Incident], start_time: int, end_time: int
) -> tuple[tuple[int, int], ...]:
    """Return the periods of repaired data faults, clipped to the range, to exclude from training."""
    periods = [
        (max(incident.onset, start_time), min(incident.end_time, end_time))
        for incident in incidents
        if incident.is_data_fault
        and incident.end_time
        and not incident.accepted
        and incident.onset < end_time
        and incident.end_time > start_time
    ]
    return tuple(sorted(periods))


@stored_as(RetrainPublisherStateV2)
@dataclass
class RetrainPublisherState:
    last_request_time: int | None = None
    deferred_request: RetrainRequest | None = None  # one that fell due during the cooldown


@dataclass(frozen=True)
class RetrainPublisher:
    """Publishes at most one request per ``cooldown`` microseconds of event time."""

    incidents: IncidentManager
    cooldown: int
    state: RetrainPublisherState

    @property
    def _cooldown_end_time(self) -> int:
        last_request_time = self.state.last_request_time
        return MIN_TIMESTAMP if last_request_time is None else last_request_time + self.cooldown

    def is_cooldown_over(self, now: int) -> bool:
        return now >= self._cooldown_end_time

    def apply_cooldown(self, decision: RetrainDecision, now: int, has_timestamps: bool) -> RetrainDecision:
        """Return ``decision``, or a decision to wait if it calls for a request during the cooldown."""
        if not decision.strategy:
            return decision
        if self.is_cooldown_over(now):
            return replace(decision, stage=DecisionStage.REQUESTED)
        end_time = format_display_time(self._cooldown_end_time, has_timestamps)
        return RetrainDecision(
            f"due, but held by the cooldown until {end_time}", stage=DecisionStage.DEFERRED
        )

    def request_retrain(self, request: RetrainRequest, now: int) -> None:
        """Publish ``request``, or keep it as ``state.deferred_request`` if the cooldown has not ended."""
        if not self.is_cooldown_over(now):
            self.state.deferred_request = request
            return
        self.incidents.publish_retrain_request(request.incidents[0], retrain_request_to_dict(request), now)
        self.state.last_request_time = now
        if request.strategy == "rebuild":  # no other strategy handles a schema change
            self.state.deferred_request = None
