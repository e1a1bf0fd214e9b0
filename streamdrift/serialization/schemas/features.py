"""Format 2: the feature pipeline's monitors."""

from streamdrift.serialization.record import Record, StoredArray
from streamdrift.serialization.schemas.incidents import EvidenceV2, FindingV2
from streamdrift.serialization.schemas.reference import (
    NullModelV2,
    RiverDetectorStateV2,
    StepHistoryV2,
    VolumeHistoryV2,
    VolumeModelV2,
)
from streamdrift.serialization.schemas.sketches import RowSampleV2, StepAssemblerV2, UnseenValueSketchV2


class MetricAggregatorV2(Record):
    period_duration: int
    sums_by_period: dict[int, StoredArray]
    max_scores_by_period: dict[int, StoredArray]
    latest_scores: StoredArray | None
    last_emitted_scores: StoredArray | None


class MultiscaleScanV2(Record):
    cumulative_summaries: StoredArray
    cumulative_sums: StoredArray
    cumulative_sample_sizes: StoredArray
    start_steps: StoredArray
    start_times: StoredArray
    last_exceedance: StoredArray
    min_window_start: StoredArray


class FeatureAlarmV2(Record):
    finding: FindingV2
    trigger_statistic: int
    trigger_effect: float
    window_event_count: int
    opened_step: int
    opened_time: int
    change_step: int
    next_diagnosis_step: int
    resolve_delay: int
    reported_statistic: int
    peak_effects: StoredArray
    evidence_by_detector: dict[str, EvidenceV2]
    reported_names: list[str]
    last_exceedance_step: int


class FlapTrackerV2(Record):
    recovery_times: dict[str, int]


class ChangeHistoryV2(Record):
    largest: StoredArray
    second_largest: StoredArray
    largest_times: StoredArray
    update_time: int
    transients: list[tuple[int, str, float, int]]


class SettledBaselineV2(Record):
    effects: StoredArray
    sample_sizes: StoredArray
    excess_variances: StoredArray
    tolerances: StoredArray
    series_summaries: StoredArray


class DriftDetectorStateV2(Record):
    scan: MultiscaleScanV2
    resume_step: StoredArray
    alarms: dict[str, FeatureAlarmV2]
    flap_tracker: FlapTrackerV2
    change_detector_states: dict[str, list[RiverDetectorStateV2]]
    history: ChangeHistoryV2 | None
    baseline: SettledBaselineV2 | None


class FaultRunV2(Record):
    start_time: int
    summary: StoredArray
    llr: float
    finding: FindingV2 | None


class VersionCheckStateV2(Record):
    inherited_summary: StoredArray
    own_summary: StoredArray
    runs: dict[str, FaultRunV2]


class DriftMonitorStateV2(Record):
    step_assembler: StepAssemblerV2
    metric_aggregator: MetricAggregatorV2
    fit_end_time: int
    min_fit_events: int
    null_model: NullModelV2 | None
    fit_history: StepHistoryV2
    detector: DriftDetectorStateV2 | None
    detection_start_time: int
    unseen_values: UnseenValueSketchV2
    ignored_until: dict[str, int]
    version_check: VersionCheckStateV2 | None


class PredictionMonitorsStateV2(Record):
    fit_duration: int
    warmup_end_time: int
    unassigned_null_models: dict[str, NullModelV2]
    monitors: dict[str, DriftMonitorStateV2]
    last_seen_times: dict[str, int]


class VolumeAlarmV2(Record):
    finding: FindingV2
    stage: int
    window_bucket_count: int
    last_exceedance_time: int
    resolve_delay: int
    opened_time: int
    is_sudden_collapse: bool


class VolumeLevelV2(Record):
    history: ChangeHistoryV2
    factor: float
    block_counts: dict[int, tuple[int, int]]


class VolumeDetectorStateV2(Record):
    next_bucket_start: int | None
    pending_counts: dict[int, int]
    recent_buckets: StoredArray
    alarms: dict[str, VolumeAlarmV2]
    min_window_start: dict[str, int]
    flap_tracker: FlapTrackerV2
    level: VolumeLevelV2 | None


class ReportedOutageV2(Record):
    start: int
    end: int
    has_ended: bool


class VolumeMonitorStateV2(Record):
    fit_history: VolumeHistoryV2
    volume_model: VolumeModelV2 | None
    fit_end_time: int | None
    detector: VolumeDetectorStateV2 | None
    outages: list[ReportedOutageV2]


class AttributorStateV2(Record):
    importance: dict[str, float] | None
    importance_expires_at: int


class RecentRowsV2(Record):
    times: StoredArray
    hashes: StoredArray
    hours_of_week: StoredArray
    values: StoredArray
    previous_values: StoredArray
    entity_keys: StoredArray
    repeat_flags: StoredArray
    is_excluded: StoredArray


class RowHistoryStateV2(Record):
    latest_rows: RecentRowsV2
    baseline_rows: RecentRowsV2
    entity_columns: list[int]


class ScoreCalibrationV2(Record):
    step_counts: StoredArray
    means: StoredArray
    fourth_moments: StoredArray
    max_scores: StoredArray
    mean_window_rows: float


class RowSignalV2(Record):
    column: int
    statistic: int
    sign: int
    value: float | None
    conditions: tuple[tuple[int, float], ...]


class RecentAlarmV2(Record):
    finding: FindingV2
    signal: RowSignalV2
    columns: tuple[int, ...]
    effect: float
    variance: float
    raised_at: int
    measured_at: int
    peak_scores: StoredArray
    recovery_evidence: float
    last_affected_time: int


class RecentDetectorStateV2(Record):
    history: RowHistoryStateV2
    calibration: ScoreCalibrationV2
    pending_samples: list[RowSampleV2]
    alarms: list[RecentAlarmV2]
