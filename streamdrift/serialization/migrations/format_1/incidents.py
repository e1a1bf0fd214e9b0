"""Format 1: incidents and findings."""

from typing import Literal

from msgspec import field

from streamdrift.serialization.record import Record


class EvidenceV1(Record):
    detector: str
    feature: str | None
    statistic: float
    events: int
    threshold: float | None
    segment: str | None


class DistributionV1(Record):
    feature: str
    bins: tuple[str, ...]
    before: tuple[float, ...]
    after: tuple[float, ...]


class IncidentV1(Record):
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
    evidence: tuple[EvidenceV1, ...]
    distributions: tuple[DistributionV1, ...]
    related: tuple[str, ...]
    model_version: str | None
    retrain: str | None
    resolved: int | None
    resolution: str | None
    accepted: bool
    revision: int


class FindingV1(Record):
    key: str
    kind: Literal[
        "data_quality", "schema", "volume", "covariate", "prediction", "label", "concept", "performance"
    ]
    severity: Literal["info", "warning", "critical"]
    features: tuple[str, ...]
    description: str = field(name="sentence")
    onset_time: int = field(name="onset")
    earliest_onset_time: int = field(name="earliest")
    effect_size: float = field(name="strength")
    is_increase: bool = field(name="rose")
    evidence: tuple[EvidenceV1, ...]
    segment: str | None
    shape: Literal["sudden", "gradual", "recurring"]
    distribution: DistributionV1 | None
    model_version: str | None
    last_change_time: int | None = field(name="again")
    expected_clear_delay: int = field(name="settling")
    has_timestamps: bool = field(name="timed")
    is_model_output: bool = field(name="output")


class FindingGroupV1(Record):
    incident: IncidentV1
    published_at: int = field(name="published")
    findings: dict[str, FindingV1]
    cleared_times: dict[str, int] = field(name="cleared")
    former_findings: dict[str, FindingV1] = field(name="former")


class FindingGrouperV1(Record):
    monitor_name: str = field(name="monitor")
    open_groups: list[FindingGroupV1] = field(name="causes")
    incident_ids_by_signature: dict[str, str] = field(name="earlier")


class IncidentHistoryV1(Record):
    revisions: list[tuple[int, IncidentV1]]
