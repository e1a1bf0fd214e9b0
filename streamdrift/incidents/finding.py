"""Findings: what the feature pipeline detects, which ``FindingGrouper`` groups into incidents."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from streamdrift.incidents.incident import (
    Distribution,
    Evidence,
    Example,
    Impact,
    IncidentKind,
    IncidentShape,
    Severity,
    is_material_fault,
)
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.incidents import AcceptedChangeV2, FindingV2

# How a finding ends: the data recovered, its level became the baseline (by itself or on request), or its
# feature is no longer monitored.
type FindingEnding = Literal["cleared", "settled", "accepted", "ignored"]

# Of ``Evidence.detector``, if the comparison is with the last weeks' rows rather than the reference.
RECENT_DETECTOR_PREFIX = "recent_"


@stored_as(FindingV2)
@dataclass(frozen=True)
class Finding:
    """One change in the data, as one detector describes it. Times and durations are integer microseconds."""

    key: str  # identifies the finding from when it is raised until it clears
    kind: IncidentKind
    severity: Severity  # an upper bound: ``severity.assess_severity`` may lower it
    features: tuple[str, ...]
    description: str
    onset_time: int
    earliest_onset_time: int  # the lower bound of the onset
    effect_size: float  # in standard deviations of one event
    is_increase: bool
    evidence: tuple[Evidence, ...]
    segment: str | None = None
    shape: IncidentShape = "sudden"
    distribution: Distribution | None = None
    model_version: str | None = None
    last_change_time: int | None = None  # of a further change in the data, which description then reports
    expected_clear_delay: int = 0  # the approximate time from the data's recovery until it clears
    recovery_time: int | None = None  # once it clears: the estimated time of the data's recovery, if known
    later_change: str | None = None  # display text: what has happened since, which description leaves out
    has_timestamps: bool = True
    is_model_output: bool = False  # about the model's predictions, which a change in any feature can explain
    # ``features.attribution`` fills in these from the row sample, unless the detector has.
    examples: tuple[Example, ...] = ()
    impact: Impact | None = None

    @property
    def is_data_fault(self) -> bool:
        return is_material_fault(self.kind, self.severity)

    @property
    def has_recent_baseline(self) -> bool:
        return any(each.detector.startswith(RECENT_DETECTOR_PREFIX) for each in self.evidence)

    def may_predate(self, time: int) -> bool:
        """Return whether the change may have begun before ``time``."""
        return self.earliest_onset_time < time


@dataclass(frozen=True)
class FindingChange:
    """A transition of ``finding`` at the event time ``time``."""

    time: int
    finding: Finding
    # "moved" is a revision that warrants its own message, because the data changed a second time.
    transition: Literal["raised", "revised", "moved"] | FindingEnding


@stored_as(AcceptedChangeV2)
@dataclass(frozen=True)
class AcceptedChange:
    """The findings of one accepted incident. ``onset_time`` is in microseconds."""

    features: tuple[str, ...]
    onset_time: int
    includes_volume: bool
    # By finding key: True for the incident's own, and False for those of other open incidents.
    is_accepted_by_key: dict[str, bool]

    def covers_finding(self, key: str, features: Iterable[str]) -> bool:
        """Return whether the baseline moves for a finding, raised or not, with ``key`` and ``features``."""
        return self.is_accepted_by_key.get(key, not set(features).isdisjoint(self.features))
