"""Format 2: the counts and the state of declared rules."""

from streamdrift.serialization.record import Record, StoredArray


class ViolationExampleV2(Record):
    window_start: int
    rank: int
    position: int
    id: str | None
    value: str | None
    is_missing: bool


class RuleCountsV2(Record):
    window_starts: StoredArray
    counts: StoredArray
    examples: tuple[ViolationExampleV2, ...]


class RuleAlarmV2(Record):
    incident_id: str | None
    has_values: bool
    start_time: int | None
    resolution_count: int
    last_breach_time: int
    resolve_delay: int
    published_at: int


class ViolationRunV2(Record):
    onset_time: int
    excess: float
    event_count: int
    violation_count: int
    quiet_event_count: int
    quiet_violation_count: int
    published_violation_count: int
    examples: list[ViolationExampleV2]


class ValueRuleStateV2(Record):
    alarm: RuleAlarmV2
    open_windows: list[RuleCountsV2]
    run: ViolationRunV2 | None
    absent_event_count: int


class MetricRuleStateV2(Record):
    alarm: RuleAlarmV2
    evaluated_until: int
    passed_period_ends: list[int]
    published_distance: float


class RuleMonitorStateV2(Record):
    value_rules: dict[str, ValueRuleStateV2]
    metric_rules: dict[str, MetricRuleStateV2]
    closed_until: int
