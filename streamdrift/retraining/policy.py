"""The retrain policy: whether a request is due, or why not.

A training pipeline may act on every request unattended. A request therefore needs a gain that a challenger
has measured, and is never sent while a data fault explains the loss.
"""

from dataclasses import dataclass
from enum import IntEnum

from streamdrift.config.labels import RetrainSettings
from streamdrift.incidents.formatting import format_percent
from streamdrift.incidents.incident import Incident
from streamdrift.retraining.gain import Gain
from streamdrift.retraining.strategy import RetrainStrategy
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import DecisionStageV2
from streamdrift.times import format_duration

STRATEGY_REASONS: dict[RetrainStrategy, str] = {
    "recent_only": "labels from before the onset mislead",
    "recency_weighted": "older labels still help, and newer ones count for more",
    "all_data": "older labels are still valid",
    "recalibrate": "only the class shares moved, so correct the probabilities for the new prior",
    "rebuild": "retraining did not help",
}


@stored_as(DecisionStageV2)
class DecisionStage(IntEnum):
    """How near a decision is to a request. An incident is revised when its stage rises, not when it falls."""

    NOT_DUE = 0
    UNCONFIRMED = 1
    DEFERRED = 2
    REQUESTED = 3


@dataclass(frozen=True)
class RetrainDecision:
    """The policy's result. Its ``description`` is the ``retrain`` field of an incident."""

    reason: str  # display text
    strategy: RetrainStrategy | None = None  # set if a request is due
    stage: DecisionStage = DecisionStage.NOT_DUE

    @property
    def description(self) -> str:
        return f"requested ({self.strategy}): {self.reason}" if self.strategy else self.reason


def decide_on_faults(
    faults: tuple[Incident, ...], settings: RetrainSettings, *, is_rebuild_requested: bool = False
) -> RetrainDecision:
    """Return the decision for a loss that ``faults`` explain, or a change of the labels' schema if none."""
    if repairable := [incident for incident in faults if incident.kind != "schema"]:
        return RetrainDecision(
            f"withheld: broken data explains the loss (incident {repairable[0].id}); repair it instead"
        )
    if is_rebuild_requested:
        return RetrainDecision(
            "requested (rebuild): the schema change is here to stay", stage=DecisionStage.REQUESTED
        )
    return RetrainDecision(
        "withheld: a schema change explains the loss; repair it, or a rebuild is requested once it has "
        f"lasted {format_duration(settings.schema_after)} or a rebase accepts it"
    )


def decide_on_gain(
    gain: Gain | None, strategy: RetrainStrategy, settings: RetrainSettings, *, is_harmful: bool
) -> RetrainDecision:
    """Return the decision for ``gain``, which is None until it is measured. The cooldown applies later."""
    if gain and gain.low >= settings.min_harm:
        return RetrainDecision(STRATEGY_REASONS[strategy], strategy)
    if gain and gain.high < settings.min_harm:
        return RetrainDecision(
            f"not needed: retraining would save less than {format_percent(settings.min_harm)}"
        )
    if not is_harmful:
        return RetrainDecision("not needed: no harm has been measured")
    return RetrainDecision(
        "waiting for enough fresh labels to measure what retraining would gain",
        stage=DecisionStage.UNCONFIRMED,
    )
