"""Format 1: the feature pipeline's monitors."""

from msgspec import field

from streamdrift.serialization.migrations.format_1.incidents import EvidenceV1, FindingV1
from streamdrift.serialization.migrations.format_1.reference import (
    NullModelV1,
    RiverDetectorStateV1,
    StepHistoryV1,
    VolumeHistoryV1,
    VolumeModelV1,
)
from streamdrift.serialization.migrations.format_1.sketches import StepAssemblerV1, UnseenValueSketchV1
from streamdrift.serialization.record import Record, StoredArray


class MetricAggregatorV1(Record):
    period_duration: int = field(name="period")
    sums_by_period: dict[int, StoredArray] = field(name="sums")
    max_scores_by_period: dict[int, StoredArray] = field(name="scores")
    latest_scores: StoredArray | None = field(name="latest")
    last_emitted_scores: StoredArray | None = field(name="carried")


class MultiscaleScanV1(Record):
    cumulative_summaries: StoredArray = field(name="summaries")
    cumulative_sums: StoredArray = field(name="sums")
    cumulative_sample_sizes: StoredArray = field(name="counts")
    start_steps: StoredArray = field(name="looks")
    start_times: StoredArray = field(name="starts")
    last_exceedance: StoredArray = field(name="crossed")
    min_window_start: StoredArray = field(name="heeded")


class FeatureAlarmV1(Record):
    finding: FindingV1
    trigger_statistic: int = field(name="lead")
    trigger_effect: float = field(name="effect")
    window_event_count: int = field(name="window_events")
    opened_step: int = field(name="raised")
    change_step: int = field(name="began")
    next_diagnosis_step: int = field(name="describe_at")
    resolve_delay: int = field(name="patience")
    reported_statistic: int = field(name="told")
    peak_effects: StoredArray = field(name="levels")
    evidence_by_detector: dict[str, EvidenceV1] = field(name="alarms")
    reported_names: list[str] = field(name="named")
    change_count: int = field(name="moves")
    last_exceedance_step: int = field(name="alarmed")


class FlapTrackerV1(Record):
    resolutions: dict[str, tuple[int, int]] = field(name="last")


class DriftDetectorStateV1(Record):
    scan: MultiscaleScanV1 = field(name="ladder")
    resume_step: StoredArray = field(name="since")
    alarms: dict[str, FeatureAlarmV1] = field(name="episodes")
    flap_tracker: FlapTrackerV1 = field(name="rhythms")
    change_detector_states: dict[str, list[RiverDetectorStateV1]] = field(name="river")


class DriftMonitorStateV1(Record):
    step_assembler: StepAssemblerV1 = field(name="gatherer")
    metric_aggregator: MetricAggregatorV1 = field(name="meter")
    fit_end_time: int = field(name="learn_until")
    min_fit_events: int = field(name="least_events")
    null_model: NullModelV1 | None = field(name="calibration")
    fit_history: StepHistoryV1 = field(name="history")
    detector: DriftDetectorStateV1 | None = field(name="watch")
    detection_start_time: int = field(name="watching_from")
    unseen_values: UnseenValueSketchV1 = field(name="unknown")
    ignored_until: dict[str, int] = field(name="ignored")


class PredictionMonitorsStateV1(Record):
    fit_duration: int = field(name="learning")
    warmup_end_time: int = field(name="learn_until")
    unassigned_null_models: dict[str, NullModelV1] = field(name="unclaimed")
    monitors: dict[str, DriftMonitorStateV1] = field(name="lookouts")
    last_seen_times: dict[str, int] = field(name="last_seen")


class VolumeAlarmV1(Record):
    finding: FindingV1
    stage: int
    window_bucket_count: int = field(name="length")
    last_exceedance_time: int = field(name="alarmed")
    resolve_delay: int = field(name="patience")


class VolumeDetectorStateV1(Record):
    next_bucket_start: int | None = field(name="next_bucket")
    pending_counts: dict[int, int] = field(name="waiting")
    recent_buckets: StoredArray = field(name="recent")
    alarms: dict[str, VolumeAlarmV1] = field(name="spells")
    min_window_start: dict[str, int] = field(name="since")
    flap_tracker: FlapTrackerV1 = field(name="rhythms")


class ReportedOutageV1(Record):
    start: int
    end: int
    has_ended: bool = field(name="over")


class VolumeMonitorStateV1(Record):
    fit_history: VolumeHistoryV1 = field(name="history")
    volume_model: VolumeModelV1 | None = field(name="traffic")
    fit_end_time: int | None = field(name="learn_until")
    detector: VolumeDetectorStateV1 | None = field(name="watch")
    outages: list[ReportedOutageV1]
