"""Format 2: incidents and findings."""

from enum import StrEnum
from typing import Literal

from streamdrift.serialization.record import Record


class EvidenceV2(Record):
    detector: str
    feature: str | None
    statistic: float
    events: int
    threshold: float | None
    segment: str | None


class DistributionV2(Record):
    feature: str
    bins: tuple[str, ...]
    before: tuple[float, ...]
    after: tuple[float, ...]


class ExampleV2(Record):
    id: str | None
    topic: str | None
    partition: int | None
    offset: int | None
    file: str | None
    row: int | None


class ImpactV2(Record):
    affected_fraction: float | None
    importance: float | None
    prediction_change: float | None


class IncidentSourceV2(StrEnum):
    BLOCKED_INPUT = "blocked_input"
    STALL_DETECTOR = "stall_detector"
    FEATURE_PIPELINE = "feature_pipeline"
    LABEL_PIPELINE = "label_pipeline"
    RULES = "rules"


class SubjectV2(StrEnum):
    INPUTS = "inputs"
    PREDICTIONS = "predictions"
    LABELS = "labels"


class AcknowledgementV2(Record):
    by: str
    at: int
    comment: str | None


class IncidentV2(Record):
    id: str
    kind: Literal[
        "data_quality", "schema", "volume", "covariate", "prediction", "label", "concept", "performance"
    ]
    severity: Literal["info", "warning", "critical"]
    onset: int
    opened: int
    summary: str
    features: tuple[str, ...]
    segment: str | None
    shape: Literal["sudden", "gradual", "recurring"]
    evidence: tuple[EvidenceV2, ...]
    distributions: tuple[DistributionV2, ...]
    related: tuple[str, ...]
    model_version: str | None
    retrain: str | None
    resolved: int | None
    resolution: str | None
    accepted: bool
    settled: bool
    recovered: int | None
    revision: int
    source: IncidentSourceV2
    subjects: tuple[SubjectV2, ...]
    examples: tuple[ExampleV2, ...]
    impact: ImpactV2 | None
    acknowledged: AcknowledgementV2 | None
    silenced: bool


class IncidentHistoryV2(Record):
    revisions: list[tuple[int, IncidentV2]]


class CommandV2(Record):
    id: str
    action: Literal["ack", "silence", "accept", "undo"]
    by: str
    comment: str | None
    target_id: str | None
    feature: str | None
    kind: str | None
    duration: int | None
    time: int
    label_time: int
    rule_time: int
    end_time: int | None


class AcceptedChangeV2(Record):
    features: tuple[str, ...]
    onset_time: int
    includes_volume: bool
    is_accepted_by_key: dict[str, bool]


class IncidentManagerStateV2(Record):
    open_incidents: dict[str, IncidentV2]
    feature_history: IncidentHistoryV2
    revision_times: dict[str, int]
    clocks: dict[str, Literal["features", "labels", "rules"]]
    silences: dict[Literal["features", "labels", "rules"], list[CommandV2]]


class FindingV2(Record):
    key: str
    kind: Literal[
        "data_quality", "schema", "volume", "covariate", "prediction", "label", "concept", "performance"
    ]
    severity: Literal["info", "warning", "critical"]
    features: tuple[str, ...]
    description: str
    onset_time: int
    earliest_onset_time: int
    effect_size: float
    is_increase: bool
    evidence: tuple[EvidenceV2, ...]
    segment: str | None
    shape: Literal["sudden", "gradual", "recurring"]
    distribution: DistributionV2 | None
    model_version: str | None
    last_change_time: int | None
    expected_clear_delay: int
    recovery_time: int | None
    later_change: str | None
    has_timestamps: bool
    is_model_output: bool
    examples: tuple[ExampleV2, ...]
    impact: ImpactV2 | None


class FindingGroupV2(Record):
    incident_id: str
    published_at: int
    findings: dict[str, FindingV2]
    endings: dict[str, tuple[int, Literal["cleared", "settled", "accepted", "ignored"]]]


class FindingGrouperStateV2(Record):
    open_groups: list[FindingGroupV2]
    incident_ids_by_signature: dict[str, str]
