"""Format 2: the label pipeline and retrain requests."""

from enum import IntEnum
from typing import Literal

from streamdrift.serialization.record import Record, StoredArray
from streamdrift.serialization.schemas.incidents import IncidentV2
from streamdrift.serialization.schemas.reference import QuantileHistogramV2, RiverDetectorStateV2


class PredictionTaskV2(Record):
    kind: Literal["binary", "multiclass", "regression"]
    output_type: Literal["none", "probability", "score", "class", "probabilities", "value"]
    classes: tuple[str, ...]
    probability_keys: tuple[str, ...]
    is_labeled: bool


class CovariatesV2(Record):
    names: tuple[str, ...]
    series_indices: tuple[int, ...]
    normal_scores: StoredArray


class SampledSeriesV2(Record):
    feature: str
    is_numeric: bool


class LabelSpecV2(Record):
    task: PredictionTaskV2
    segment_names: tuple[tuple[str, ...], ...]
    pane_duration: int
    period_duration: int
    events_per_second: float
    has_timestamps: bool
    covariates: CovariatesV2
    sampled_series: tuple[SampledSeriesV2, ...]
    renamed_segment_codes: dict[str, int]


class PiecewiseLinearCurveV2(Record):
    x: StoredArray
    y: StoredArray


class ProbabilityCalibratorV2(Record):
    curves: tuple[PiecewiseLinearCurveV2, ...]
    uses_logits: bool


class WhitenerV2(Record):
    covariate_indices: tuple[int, ...]
    center: StoredArray
    whitening_matrix: StoredArray
    histograms: tuple[QuantileHistogramV2, ...]
    invalid_proportions: StoredArray


class CovariateCalibratorV2(Record):
    curve: PiecewiseLinearCurveV2
    uses_logits: bool
    term_axes: StoredArray
    coefficients: StoredArray


class BoundarySurrogateV2(Record):
    term_axes: StoredArray
    coefficients: StoredArray


class ClassificationOutcomeModelV2(Record):
    task: PredictionTaskV2
    calibrator: ProbabilityCalibratorV2
    whitener: WhitenerV2
    covariate_calibrator: CovariateCalibratorV2 | None
    boundary_surrogate: BoundarySurrogateV2 | None
    monitored_classes: tuple[int, ...]
    baseline_log_loss: StoredArray
    baseline_bias: StoredArray
    prior: StoredArray
    confusion_matrix: StoredArray
    true_class_variance: StoredArray


class RegressionOutcomeModelV2(Record):
    task: PredictionTaskV2
    whitener: WhitenerV2
    bias_curve: PiecewiseLinearCurveV2
    scale_curve: PiecewiseLinearCurveV2
    prediction_mean: float
    prediction_std: float
    max_error: float
    label_range: tuple[float, float]
    is_bounded: bool


class ResidualStatisticV2(Record):
    residual_type: Literal[
        "bias", "surprise", "slope", "input", "border", "loss", "prior", "score", "unknown"
    ]
    residual_index: int
    segment_code: int


class ResidualVarianceProfileV2(Record):
    variance_inflation: StoredArray
    degrees_of_freedom: StoredArray
    skewness: StoredArray
    excess_kurtosis: StoredArray
    row_count: int


class ModelBaselineV2(Record):
    version: int
    classification_model: ClassificationOutcomeModelV2 | None
    regression_model: RegressionOutcomeModelV2 | None
    statistics: tuple[ResidualStatisticV2, ...]
    center: StoredArray
    scale: StoredArray
    mean_variance: StoredArray
    variance_profile: ResidualVarianceProfileV2
    correlation: StoredArray
    mean_expected_loss: float
    expected_loss_histogram: QuantileHistogramV2
    metrics: dict[str, tuple[float, float]]
    start_time: int
    end_time: int
    row_count: int
    variance_duration: int
    degraded_row_count: int


class LabelBaselineV2(Record):
    model_baselines: tuple[ModelBaselineV2, ...]
    names_by_code: dict[int, str]


class PendingReferenceV2(Record):
    spec: LabelSpecV2
    baseline: LabelBaselineV2 | None
    effective_from: int
    warmup_end_time: int | None


class RateEstimatorV2(Record):
    first_event_time: int | None
    event_count: int
    measured_event_count: int
    events_per_second: float | None


class ReorderBufferV2[T](Record):
    batches: list[T]


class LabeledPredictionsV2(Record):
    id: StoredArray
    time: StoredArray
    value: StoredArray
    weight: StoredArray
    version: StoredArray
    segments: StoredArray
    covariates: StoredArray
    challenger: StoredArray
    probabilities: StoredArray
    classes: tuple[str, ...]
    label: StoredArray
    label_time: StoredArray


class SampledPredictionsV2(LabeledPredictionsV2):
    bin_codes: StoredArray
    sampling_weight: StoredArray


class LabelsV2(Record):
    id: StoredArray
    time: StoredArray
    label: StoredArray


class ColumnarLogV2[T](Record):
    blocks: list[T]
    block_time_ranges: list[tuple[int, int]]
    start_position: int
    end_position: int


class TrainingSampleStateV2(Record):
    buffer: ReorderBufferV2[SampledPredictionsV2]
    rows: ColumnarLogV2[SampledPredictionsV2]
    labels: ColumnarLogV2[LabelsV2]


class PredictionsV2(Record):
    id: StoredArray
    time: StoredArray
    value: StoredArray
    weight: StoredArray
    version: StoredArray
    segments: StoredArray
    covariates: StoredArray
    challenger: StoredArray
    probabilities: StoredArray
    classes: tuple[str, ...]


class JoinCountsV2(Record):
    joined: int
    repeated_labels: int
    conflicts: int
    unmatched_labels: int
    expired_labels: int
    unusable_labels: int
    unsampled_labels: int


class LabelJoinStateV2(Record):
    predictions: ColumnarLogV2[PredictionsV2]
    labels: ColumnarLogV2[LabelsV2]
    counts: JoinCountsV2
    max_id_hash: int
    missing_id_count: int
    first_label_time: int | None
    last_label_time: int | None
    max_label_gap: int
    evicted_time_range: tuple[int, int]


class LabelDelaysV2(Record):
    coverage: float
    percentiles: StoredArray
    group_percentiles: StoredArray
    is_outcome_dependent: bool
    has_selection_bias: bool
    is_complete: bool


class MaturityGateStateV2(Record):
    delays: LabelDelaysV2 | None
    maturity_delay: int | None
    released_until: int
    next_measurement_row_count: int
    delay_history: list[tuple[int, LabelDelaysV2]]


class LabelPeriodsV2(Record):
    start_times: StoredArray
    end_times: StoredArray
    prediction_counts: StoredArray
    label_counts: StoredArray
    published_label_counts: StoredArray
    is_final: StoredArray
    estimates: StoredArray


class BaselineSampleV2(Record):
    log: ColumnarLogV2[LabeledPredictionsV2]
    seen_count: int
    stride: int


class ResidualScanStateV2(Record):
    use_lower_thresholds: bool
    min_window_start: int
    scanned_step_count: int
    adwin: RiverDetectorStateV2 | None
    page_hinkley: RiverDetectorStateV2 | None
    river_alarms: dict[str, float]


class GainV2(Record):
    value: float
    standard_error: float


class RetrainRequestV2(Record):
    strategy: Literal["recent_only", "recency_weighted", "all_data", "recalibrate", "rebuild"]
    reason: str
    incidents: tuple[str, ...]
    train_from: int
    train_to: int
    labelled_rows: int
    exclude: tuple[tuple[int, int], ...]
    model_version: str | None
    segment: str | None
    half_life_seconds: float | None
    prior: dict[str, float] | None
    reference_prior: dict[str, float] | None
    estimated: bool
    expected_gain: GainV2 | None


class PendingRetrainV2(Record):
    request: RetrainRequestV2
    request_time: int
    baseline_loss: float
    degraded_loss: float
    allowances: dict[int, GainV2]


class ChallengerStateV2(Record):
    allowances: dict[int, GainV2]
    last_request: PendingRetrainV2 | None
    deployed_request: PendingRetrainV2 | None
    realized_gain: GainV2 | None
    realized_label_count: int
    evaluation_time: int | None
    evaluation_position: int
    incident_id: str | None


class AttributedFaultV2(Record):
    incident: IncidentV2
    last_fault_time: int


class DecisionStageV2(IntEnum):
    NOT_DUE = 0
    UNCONFIRMED = 1
    DEFERRED = 2
    REQUESTED = 3


class PerformanceAlarmV2(Record):
    lead_statistic: int
    sign: int
    effect_size: float
    alarm_position: int
    onset_position: int
    alarm_time: int
    effect_lower_bound: float
    onset_time: int | None
    is_secondary_change: bool
    min_onset_time: int
    onset_uncertainty: int
    is_gradual: bool
    is_shape_certain: bool
    incident_id: str | None
    pending_retrain: PendingRetrainV2 | None
    attributed_faults: dict[str, AttributedFaultV2]
    decision_stage: DecisionStageV2
    recovery_start_time: int | None
    gain: GainV2 | None
    gain_label_count: int


class PerformanceMonitorStateV2(Record):
    version: int
    first_seen_time: int
    warmup_end_time: int
    baseline: ModelBaselineV2 | None
    has_reference_baseline: bool
    sample: BaselineSampleV2 | None
    sample_growth_start_time: int | None
    is_fitting_paused: bool
    variance_row_count: int
    initial_variance_profile: ResidualVarianceProfileV2 | None
    recent_log: ColumnarLogV2[LabeledPredictionsV2]
    scan: ResidualScanStateV2
    alarm: PerformanceAlarmV2 | None
    evaluated_statistics: list[int]
    alarm_step: int
    next_evaluation_step: int | None
    last_resolved_time: int | None
    attributed_incident_ids: tuple[str, ...]
    resolve_delay: int
    last_prediction_time: int
    is_retired: bool
    other_row_count: int
    challenger: ChallengerStateV2


class PerformanceMonitorsStateV2(Record):
    monitor_states: list[PerformanceMonitorStateV2]
    reference_baselines: tuple[ModelBaselineV2, ...]
    effective_from: int
    warmup_end_time: int
    pending_retrain: PendingRetrainV2 | None
    released_count: int
    unmonitored_count: int


class RetrainPublisherStateV2(Record):
    last_request_time: int | None
    deferred_request: RetrainRequestV2 | None


class SchemaChangeTrackerV2(Record):
    released_counts_at_onset: dict[str, int]
    requested_incident_ids: list[str]


class LabelOutageDetectorV2(Record):
    incident_id: str | None
    last_incident: IncidentV2 | None
    grace_range: tuple[int, int] | None


class EstimatedDegradationDetectorV2(Record):
    incident_id: str | None
    onset_time: int
    consecutive_period_count: int
    is_retrain_requested: bool


class LatePredictionsV2(Record):
    arrival_buffer: ReorderBufferV2[LabeledPredictionsV2]
    release_buffer: ReorderBufferV2[LabeledPredictionsV2]
    backfill_ids: StoredArray
    backfill_times: StoredArray


class LabelPipelineStateV2(Record):
    watermark: int
    pending_references: list[PendingReferenceV2]
    spec: LabelSpecV2 | None
    rate_estimator: RateEstimatorV2
    task: PredictionTaskV2 | None
    unscorable_count: int
    history_start_time: int
    reference_row_count: int
    interval_start_time: int | None
    interval_end_time: int
    current_period: tuple[int, int]
    event_buffer: ReorderBufferV2[LabeledPredictionsV2]
    label_buffer: ReorderBufferV2[LabelsV2]
    late_predictions: LatePredictionsV2
    max_event_time: int
    names_by_code: dict[int, str]
    join: LabelJoinStateV2
    maturity_gate: MaturityGateStateV2
    periods: LabelPeriodsV2
    monitors: PerformanceMonitorsStateV2
    retrain_publisher: RetrainPublisherStateV2
    schema_changes: SchemaChangeTrackerV2
    label_outage: LabelOutageDetectorV2
    estimated_degradation: EstimatedDegradationDetectorV2
    training_sample: TrainingSampleStateV2


class LabelBatchV2(Record):
    events: LabeledPredictionsV2 | None
    labels: LabelsV2 | None
    names_by_code: dict[int, str]
    unusable_count: int
    record_times: StoredArray | None
    sample: SampledPredictionsV2 | None
