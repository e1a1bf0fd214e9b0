"""The incident model: one cause, as the on-call engineer reads it."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.incidents import (
    AcknowledgementV2,
    DistributionV2,
    EvidenceV2,
    ExampleV2,
    ImpactV2,
    IncidentSourceV2,
    IncidentV2,
    SubjectV2,
)

type IncidentKind = Literal[
    "data_quality", "schema", "volume", "covariate", "prediction", "label", "concept", "performance"
]
type Severity = Literal["info", "warning", "critical"]
type IncidentShape = Literal["sudden", "gradual", "recurring"]

DATA_FAULT_KINDS: tuple[IncidentKind, ...] = ("data_quality", "schema")
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")  # ascending


def is_material_fault(kind: IncidentKind, severity: Severity) -> bool:
    """Return whether the data is broken. An ``info`` fault affects few events or recurs routinely."""
    return kind in DATA_FAULT_KINDS and severity != "info"


@stored_as(IncidentSourceV2)
class IncidentSource(StrEnum):
    """The component that reports an incident. ``status`` lists open incidents in this order."""

    BLOCKED_INPUT = "blocked_input"
    STALL_DETECTOR = "stall_detector"
    FEATURE_PIPELINE = "feature_pipeline"
    LABEL_PIPELINE = "label_pipeline"
    RULES = "rules"


@stored_as(SubjectV2)
class Subject(StrEnum):
    """The part of the data that an incident is about.

    Logic tests this, never ``Incident.features``: a user's feature may be called ``label`` or ``prediction``.
    """

    INPUTS = "inputs"  # feature values, or the stream of events as a whole
    PREDICTIONS = "predictions"
    LABELS = "labels"


@stored_as(EvidenceV2)
@dataclass(frozen=True)
class Evidence:
    """One detector's statistic over a window of ``events`` events, with its threshold if it has one."""

    detector: str
    feature: str | None
    statistic: float
    events: int
    threshold: float | None = None
    segment: str | None = None


@stored_as(DistributionV2)
@dataclass(frozen=True)
class Distribution:
    """The proportion of a feature's values in each bin: in the reference, and since the onset."""

    feature: str
    bins: tuple[str, ...]
    before: tuple[float, ...]
    after: tuple[float, ...]


@stored_as(ExampleV2)
@dataclass(frozen=True)
class Example:
    """An affected event: its id, and its position in a topic or in a file. It has no feature values."""

    id: str | None
    topic: str | None = None
    partition: int | None = None
    offset: int | None = None
    file: str | None = None
    row: int | None = None  # from 1, as in error messages: the line of a JSON Lines file


@stored_as(ImpactV2)
@dataclass(frozen=True)
class Impact:
    """How much a change matters. None means not measured, which is not the same as 0."""

    affected_fraction: float | None = None  # of the events since the onset, from 0 to 1
    importance: float | None = None  # the features' fraction of the importance of all features, from 0 to 1
    # The signed change of the mean prediction over all events, in standard deviations of one prediction.
    # With more than two classes, it is the total variation distance between the predicted classes.
    prediction_change: float | None = None


@stored_as(AcknowledgementV2)
@dataclass(frozen=True)
class Acknowledgement:
    """Who has taken an incident on, at which event time in microseconds, and why."""

    by: str
    at: int
    comment: str | None = None


@stored_as(IncidentV2)
@dataclass(frozen=True)
class Incident:
    """One revision of an incident. Times are event time, in microseconds since the epoch.

    Detectors fill in the description. ``IncidentManager`` alone sets ``resolved``, ``resolution``,
    ``accepted``, ``settled``, ``acknowledged``, ``silenced`` and ``revision``, and keeps ``opened`` as it was
    in the first revision.
    """

    id: str
    kind: IncidentKind
    severity: Severity
    onset: int
    opened: int
    summary: str
    features: tuple[str, ...] = ()  # most likely cause first
    segment: str | None = None  # such as "region=north"
    shape: IncidentShape = "sudden"
    evidence: tuple[Evidence, ...] = ()
    distributions: tuple[Distribution, ...] = ()
    related: tuple[str, ...] = ()  # ids of the incidents that explain this one, or that it repeats
    model_version: str | None = None
    retrain: str | None = None  # display text: whether retraining would help, or why no request is sent
    resolved: int | None = None
    resolution: str | None = None
    accepted: bool = False  # resolved by accepting the change, not by a recovery
    settled: bool = False  # resolved because a harmless level held, and became the recent baseline
    recovered: int | None = None  # once resolved: the estimated time of the data's recovery, if known
    revision: int = 0  # 0 when opened, and one more in each later message
    source: IncidentSource = IncidentSource.FEATURE_PIPELINE
    subjects: tuple[Subject, ...] = (Subject.INPUTS,)
    examples: tuple[Example, ...] = ()
    impact: Impact | None = None
    acknowledged: Acknowledgement | None = None  # cleared when the severity rises
    silenced: bool = False  # a silence in force covers it

    @property
    def is_data_fault(self) -> bool:
        return is_material_fault(self.kind, self.severity)

    @property
    def end_time(self) -> int | None:
        """When the change in the data ended, which precedes ``resolved``. None while the incident is open."""
        return self.resolved if self.recovered is None else self.recovered

    @property
    def is_about_predictions_only(self) -> bool:
        return self.subjects == (Subject.PREDICTIONS,)
