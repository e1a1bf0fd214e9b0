"""Format 1: the label pipeline and retrain requests."""

from typing import Literal

from msgspec import field

from streamdrift.serialization.migrations.format_1.incidents import IncidentV1
from streamdrift.serialization.migrations.format_1.reference import QuantileHistogramV1, RiverDetectorStateV1
from streamdrift.serialization.record import Record, StoredArray


class PredictionTaskV1(Record):
    kind: Literal["binary", "multiclass", "regression"]
    output_type: Literal["none", "probability", "score", "class", "probabilities", "value"] = field(
        name="form"
    )
    classes: tuple[str, ...]
    probability_keys: tuple[str, ...] = field(name="keys")
    is_labeled: bool = field(name="labelled")


class CovariatesV1(Record):
    names: tuple[str, ...]
    series_indices: tuple[int, ...] = field(name="tracks")
    normal_scores: StoredArray = field(name="scores")


class LabelSpecV1(Record):
    task: PredictionTaskV1
    segment_names: tuple[tuple[str, ...], ...] = field(name="segments")
    pane_duration: int = field(name="pane")
    period_duration: int = field(name="period")
    events_per_second: float = field(name="rate")
    has_timestamps: bool = field(name="timed")
    covariates: CovariatesV1 = field(name="inputs")


class PiecewiseLinearCurveV1(Record):
    x: StoredArray
    y: StoredArray


class ProbabilityCalibratorV1(Record):
    curves: tuple[PiecewiseLinearCurveV1, ...]
    uses_logits: bool = field(name="of_logits")


class WhitenerV1(Record):
    covariate_indices: tuple[int, ...] = field(name="columns")
    center: StoredArray = field(name="centre")
    whitening_matrix: StoredArray = field(name="whitening")
    histograms: tuple[QuantileHistogramV1, ...] = field(name="spreads")
    invalid_proportions: StoredArray = field(name="odd")


class CovariateCalibratorV1(Record):
    curve: PiecewiseLinearCurveV1
    uses_logits: bool = field(name="of_logits")
    term_axes: StoredArray = field(name="factors")
    coefficients: StoredArray


class BoundarySurrogateV1(Record):
    term_axes: StoredArray = field(name="factors")
    coefficients: StoredArray


class ClassificationOutcomeModelV1(Record):
    task: PredictionTaskV1
    calibrator: ProbabilityCalibratorV1 = field(name="calibration")
    whitener: WhitenerV1 = field(name="axes")
    covariate_calibrator: CovariateCalibratorV1 | None = field(name="refinement")
    boundary_surrogate: BoundarySurrogateV1 | None = field(name="border")
    monitored_classes: tuple[int, ...] = field(name="watched")
    baseline_log_loss: StoredArray = field(name="usual_surprise")
    baseline_bias: StoredArray = field(name="usual_bias")
    prior: StoredArray
    confusion_matrix: StoredArray = field(name="confusion")
    true_class_variance: StoredArray = field(name="own_variance")


class RegressionOutcomeModelV1(Record):
    task: PredictionTaskV1
    whitener: WhitenerV1 = field(name="axes")
    bias_curve: PiecewiseLinearCurveV1 = field(name="offset")
    scale_curve: PiecewiseLinearCurveV1 = field(name="scale")
    prediction_mean: float = field(name="centre")
    prediction_std: float = field(name="width")
    max_error: float = field(name="largest_error")
    label_range: tuple[float, float]
    is_bounded: bool = field(name="bounded")


class ResidualStatisticV1(Record):
    residual_type: Literal[
        "bias", "surprise", "slope", "input", "border", "loss", "prior", "score", "unknown"
    ] = field(name="role")
    residual_index: int = field(name="row")
    segment_code: int = field(name="segment")


class ResidualVarianceProfileV1(Record):
    variance_inflation: StoredArray = field(name="inflation")
    degrees_of_freedom: StoredArray = field(name="dof")
    skewness: StoredArray = field(name="skew")
    excess_kurtosis: StoredArray = field(name="kurtosis")
    row_count: int = field(name="rows")


class ModelBaselineV1(Record):
    version: int
    classification_model: ClassificationOutcomeModelV1 | None = field(name="of_classes")
    regression_model: RegressionOutcomeModelV1 | None = field(name="of_values")
    statistics: tuple[ResidualStatisticV1, ...] = field(name="directions")
    center: StoredArray = field(name="centre")
    scale: StoredArray
    mean_variance: StoredArray = field(name="usual_variance")
    variance_profile: ResidualVarianceProfileV1 = field(name="noise")
    correlation: StoredArray
    mean_expected_loss: float = field(name="usual_expected_loss")
    expected_loss_histogram: QuantileHistogramV1 = field(name="expected_losses")
    recoverable_loss: float = field(name="usual_headroom")
    metrics: dict[str, tuple[float, float]] = field(name="figures")
    start_time: int = field(name="start")
    end_time: int = field(name="end")
    row_count: int = field(name="rows")
    variance_duration: int = field(name="span")
    degraded_row_count: int = field(name="worse_rows")


class LabelBaselineV1(Record):
    model_baselines: tuple[ModelBaselineV1, ...] = field(name="models")
    names_by_code: dict[int, str] = field(name="names")


class PendingReferenceV1(Record):
    spec: LabelSpecV1 = field(name="setup")
    baseline: LabelBaselineV1 | None
    effective_from: int = field(name="holds_from")
    warmup_end_time: int | None = field(name="learn_until")


class RateEstimatorV1(Record):
    first_event_time: int | None = field(name="since")
    event_count: int = field(name="events")
    measured_event_count: int = field(name="measured")
    events_per_second: float | None = field(name="rate")


class ReorderBufferV1[T](Record):
    batches: list[T] = field(name="parts")


class LabeledPredictionsV1(Record):
    id: StoredArray
    time: StoredArray
    value: StoredArray
    weight: StoredArray
    version: StoredArray
    segments: StoredArray
    covariates: StoredArray = field(name="inputs")
    challenger: StoredArray
    probabilities: StoredArray
    classes: tuple[str, ...]
    label: StoredArray
    label_time: StoredArray = field(name="known")


class LabelsV1(Record):
    id: StoredArray
    time: StoredArray
    label: StoredArray


class ColumnarLogV1[T](Record):
    blocks: list[T]
    block_time_ranges: list[tuple[int, int]] = field(name="spans")
    start_position: int = field(name="start")
    end_position: int = field(name="end")


class PredictionsV1(Record):
    id: StoredArray
    time: StoredArray
    value: StoredArray
    weight: StoredArray
    version: StoredArray
    segments: StoredArray
    covariates: StoredArray = field(name="inputs")
    challenger: StoredArray
    probabilities: StoredArray
    classes: tuple[str, ...]


class JoinCountsV1(Record):
    joined: int
    repeated_labels: int
    conflicts: int
    unmatched_labels: int
    expired_labels: int
    unusable_labels: int
    unsampled_labels: int


class LabelJoinStateV1(Record):
    predictions: ColumnarLogV1[PredictionsV1]
    labels: ColumnarLogV1[LabelsV1]
    counts: JoinCountsV1
    max_id_hash: int = field(name="highest_id")
    missing_id_count: int = field(name="unnamed")
    first_label_time: int | None = field(name="first_label")
    last_label_time: int | None = field(name="last_label")
    max_label_gap: int = field(name="longest_pause")


class LabelDelaysV1(Record):
    coverage: float
    percentiles: StoredArray = field(name="overall")
    group_percentiles: StoredArray = field(name="by_group")
    is_outcome_dependent: bool = field(name="uneven")
    has_selection_bias: bool = field(name="selective")
    is_complete: bool = field(name="complete")


class MaturityGateStateV1(Record):
    delays: LabelDelaysV1 | None
    maturity_delay: int | None = field(name="wait")
    released_until: int = field(name="cursor")
    next_measurement_row_count: int = field(name="measure_at")
    delay_history: list[tuple[int, LabelDelaysV1]] = field(name="earlier")


class LabelPeriodsV1(Record):
    start_times: StoredArray = field(name="start")
    end_times: StoredArray = field(name="end")
    prediction_counts: StoredArray = field(name="predicted")
    label_counts: StoredArray = field(name="labelled")
    published_label_counts: StoredArray = field(name="published")
    is_final: StoredArray = field(name="settled")
    estimates: StoredArray


class BaselineSampleV1(Record):
    log: ColumnarLogV1[LabeledPredictionsV1] = field(name="pairs")
    seen_count: int = field(name="seen")
    stride: int


class ResidualScanStateV1(Record):
    use_lower_thresholds: bool = field(name="wary")
    min_window_start: int = field(name="reach")
    scanned_step_count: int = field(name="scanned")
    adwin: RiverDetectorStateV1 | None
    page_hinkley: RiverDetectorStateV1 | None
    river_alarms: dict[str, float]


class RetrainRequestV1(Record):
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


class TrainingRangesV1(Record):
    onset_time: int = field(name="onset")
    recent_row_count: int = field(name="fresh_rows")
    history_start_time: int = field(name="origin")
    total_row_count: int = field(name="all_rows")
    uses_full_history: bool = field(name="wide")


class PendingRetrainV1(Record):
    request: RetrainRequestV1 = field(name="signal")
    request_time: int = field(name="time")
    training_ranges: TrainingRangesV1 = field(name="ranges")
    baseline_loss: float = field(name="usual_loss")
    min_baseline_loss: float = field(name="best_loss")
    baseline_recoverable_loss: float = field(name="usual_headroom")
    degraded_loss: float = field(name="harmed_loss")
    has_predictive_skill: bool = field(name="kept_skill")
    previous_attempt_loss: float | None = field(name="last_try")
    recoverable_loss: float | None = field(name="headroom")
    is_rebuild_requested: bool = field(name="rebuilt")
    is_settled: bool = field(name="settled")


class AttributedFaultV1(Record):
    incident: IncidentV1 = field(name="fault")
    last_fault_time: int = field(name="time")


class PerformanceAlarmV1(Record):
    lead_statistic: int = field(name="lead")
    sign: int
    effect_size: float = field(name="effect")
    alarm_position: int = field(name="alarmed")
    onset_position: int = field(name="began")
    alarm_time: int = field(name="alarmed_time")
    effect_lower_bound: float = field(name="proven")
    onset_time: int | None = field(name="onset")
    is_secondary_change: bool = field(name="on_top")
    min_onset_time: int = field(name="not_before")
    onset_uncertainty: int = field(name="slack")
    is_gradual: bool = field(name="gradual")
    is_shape_certain: bool = field(name="shape_clear")
    incident: IncidentV1 | None
    pending_retrain: PendingRetrainV1 | None = field(name="sent")
    attributed_faults: dict[str, AttributedFaultV1] = field(name="faults")
    decision_stage: int = field(name="stage")
    recovery_start_time: int | None = field(name="quiet_since")


class PerformanceMonitorStateV1(Record):
    version: int
    first_seen_time: int = field(name="first_seen")
    warmup_end_time: int = field(name="warm_until")
    baseline: ModelBaselineV1 | None
    has_reference_baseline: bool = field(name="from_file")
    sample: BaselineSampleV1 | None
    sample_growth_start_time: int | None = field(name="growing_since")
    is_fitting_paused: bool = field(name="paused")
    variance_row_count: int = field(name="noise_rows")
    initial_variance_profile: ResidualVarianceProfileV1 | None = field(name="fitted_noise")
    recent_log: ColumnarLogV1[LabeledPredictionsV1] = field(name="recent")
    scan: ResidualScanStateV1 = field(name="scanner")
    alarm: PerformanceAlarmV1 | None = field(name="episode")
    evaluated_statistics: list[int] = field(name="alarmed")
    alarm_step: int = field(name="alarmed_at")
    next_evaluation_step: int | None = field(name="review_at")
    last_resolved_time: int | None = field(name="last_end")
    attributed_incident_ids: tuple[str, ...] = field(name="blamed")
    resolve_delay: int = field(name="hold")
    last_prediction_time: int = field(name="last_served")
    is_retired: bool = field(name="retired")
    other_row_count: int = field(name="older_rows")


class PerformanceMonitorsStateV1(Record):
    monitor_states: list[PerformanceMonitorStateV1] = field(name="watches")
    reference_baselines: tuple[ModelBaselineV1, ...] = field(name="given")
    effective_from: int = field(name="since")
    warmup_end_time: int = field(name="warm_until")
    pending_retrain: PendingRetrainV1 | None = field(name="awaited")
    released_count_at_request: int = field(name="awaited_from")
    next_evaluation_row_count: int = field(name="judge_at")
    released_count: int = field(name="released")
    unmonitored_count: int = field(name="unwatched")


class RetrainPublisherStateV1(Record):
    last_request_time: int | None = field(name="last_signal")
    deferred_request: RetrainRequestV1 | None = field(name="deferred")


class SchemaChangeTrackerV1(Record):
    released_counts_at_onset: dict[str, int] = field(name="released_before")
    requested_incident_ids: list[str] = field(name="signalled")


class LabelOutageDetectorV1(Record):
    incident: IncidentV1 | None
    last_incident: IncidentV1 | None = field(name="last")


class EstimatedDegradationDetectorV1(Record):
    incident: IncidentV1 | None
    onset_time: int = field(name="onset")
    consecutive_period_count: int = field(name="streak")
    is_retrain_requested: bool = field(name="signalled")


class LabelPipelineStateV1(Record):
    watermark: int = field(name="time")
    pending_references: list[PendingReferenceV1] = field(name="adoptions")
    spec: LabelSpecV1 | None = field(name="setup")
    rate_estimator: RateEstimatorV1 = field(name="pace")
    task: PredictionTaskV1 | None
    unscorable_count: int = field(name="unfit")
    history_start_time: int = field(name="history_from")
    reference_row_count: int = field(name="reference_rows")
    interval_start_time: int | None = field(name="opened")
    interval_end_time: int = field(name="round_end")
    current_period: tuple[int, int] = field(name="period")
    event_buffer: ReorderBufferV1[LabeledPredictionsV1] = field(name="events")
    label_buffer: ReorderBufferV1[LabelsV1] = field(name="labels")
    max_event_time: int = field(name="newest")
    names_by_code: dict[int, str] = field(name="names")
    join: LabelJoinStateV1
    maturity_gate: MaturityGateStateV1 = field(name="flow")
    periods: LabelPeriodsV1
    monitors: PerformanceMonitorsStateV1 = field(name="versions")
    retrain_publisher: RetrainPublisherStateV1 = field(name="outbox")
    schema_changes: SchemaChangeTrackerV1
    label_outage: LabelOutageDetectorV1 = field(name="silence")
    estimated_degradation: EstimatedDegradationDetectorV1 = field(name="estimated_harm")


class LabelBatchV1(Record):
    events: LabeledPredictionsV1 | None
    labels: LabelsV1 | None
    names_by_code: dict[int, str] = field(name="names")
    unusable_count: int = field(name="unusable")
