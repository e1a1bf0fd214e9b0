"""The record of a retrain request, and the challengers' results for one model version."""

from dataclasses import dataclass, field

from streamdrift.retraining.gain import Gain
from streamdrift.retraining.requests import RetrainRequest
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import ChallengerStateV2, PendingRetrainV2


@stored_as(PendingRetrainV2)
@dataclass(frozen=True)
class PendingRetrain:
    """A published request, and what the retrained version is compared with."""

    request: RetrainRequest
    request_time: int  # in microseconds
    baseline_loss: float  # of the version that it is about, before the onset
    degraded_loss: float  # of that version, at ``request_time``
    allowances: dict[int, Gain] = field(default_factory=dict)  # those that applied to that version


@stored_as(ChallengerStateV2)
@dataclass
class ChallengerState:
    """An allowance is the gain that a challenger had on a version's first labels, and so without drift."""

    allowances: dict[int, Gain] = field(default_factory=dict)  # by row count, rounded up to a power of 2
    last_request: PendingRetrain | None = None  # about this version
    deployed_request: PendingRetrain | None = None  # the one that this version answers
    realized_gain: Gain | None = None  # over the version that ``deployed_request`` is about
    realized_label_count: int = 0  # when that was measured
    evaluation_time: int | None = None  # of the last scheduled evaluation, in microseconds
    evaluation_position: int = 0  # the version's label count at that time
    incident_id: str | None = None  # of the incident for a gain that no alarm preceded
