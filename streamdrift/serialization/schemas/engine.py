"""Format 2: the aggregator, references, partial aggregates and a saved ``Monitor``."""

from typing import Any, Literal

from streamdrift.serialization.record import Record, StoredArray
from streamdrift.serialization.schemas.features import (
    AttributorStateV2,
    DriftDetectorStateV2,
    DriftMonitorStateV2,
    PredictionMonitorsStateV2,
    RecentDetectorStateV2,
    VolumeMonitorStateV2,
)
from streamdrift.serialization.schemas.incidents import (
    AcceptedChangeV2,
    CommandV2,
    FindingGrouperStateV2,
    FindingV2,
    IncidentManagerStateV2,
    IncidentV2,
)
from streamdrift.serialization.schemas.labels import (
    LabelBaselineV2,
    LabelBatchV2,
    LabelPipelineStateV2,
    LabelSpecV2,
    LabelsV2,
    ModelBaselineV2,
)
from streamdrift.serialization.schemas.reference import NullModelV2, VolumeModelV2
from streamdrift.serialization.schemas.rules import RuleCountsV2, RuleMonitorStateV2
from streamdrift.serialization.schemas.sketches import (
    DuplicateCounterStateV2,
    FeatureSchemaV2,
    PaneIdsV2,
    PaneSketchV2,
    RowSampleV2,
    SampleStoreStateV2,
    StepAssemblerV2,
    SummaryLayoutV2,
    UnseenValueSketchV2,
)


class AggregationSpecV2(Record):
    id: str
    effective_from: int
    schema: FeatureSchemaV2
    feature_layout: SummaryLayoutV2
    prediction_layout: SummaryLayoutV2
    label_spec: LabelSpecV2
    pane_duration: int
    period_duration: int
    max_id_hash: int
    has_model_versions: bool
    time_zone: str
    empty_fields: tuple[str, ...]
    max_equal_timestamps: int
    burst_factor: float


class FeaturePipelineStateV2(Record):
    spec: AggregationSpecV2
    feature_monitor: DriftMonitorStateV2
    prediction_monitors: PredictionMonitorsStateV2
    volume_monitor: VolumeMonitorStateV2
    warmup_range: tuple[int, int] | None
    seen_ids: DuplicateCounterStateV2
    output_watermark: int
    sample_store: SampleStoreStateV2
    attributor: AttributorStateV2
    recent_detector: RecentDetectorStateV2 | None


class BufferedBatchV2(Record):
    times: StoredArray
    serialized_events: StoredArray


class WarmupBufferV2(Record):
    event_batches: list[BufferedBatchV2]
    required_event_count: int | None
    dropped_counts: dict[str, int]


class ReferenceV2(Record):
    spec: AggregationSpecV2
    feature_null_model: NullModelV2
    prediction_null_models: dict[str, NullModelV2]
    volume_model: VolumeModelV2 | None
    label_baseline: LabelBaselineV2
    seed_sample: RowSampleV2


class SourceProgressV2(Record):
    watermark: int
    idle_duration: int | None
    max_event_time: int
    last_stalled_time: int


class WatermarkTrackerV2(Record):
    progress_by_source: dict[str, SourceProgressV2]
    max_event_time: int
    consecutive_unusable_count: int


class BatchSummaryV2(Record):
    spec_id: str
    feature_sketch: PaneSketchV2
    prediction_sketches: dict[str, PaneSketchV2]
    pane_ids: PaneIdsV2
    ignored_features: tuple[str, ...]
    row_sample: RowSampleV2


class DroppedCountsV2(Record):
    slot_index: int
    event_times: StoredArray
    counts: StoredArray


class PaneBufferV2(Record):
    batch_summaries: list[BatchSummaryV2]
    dropped_counts: list[DroppedCountsV2]
    closed_until: int
    compacted_bytes: int
    suppressed_until: int


class DelayedEventsV2(Record):
    due_times: StoredArray
    serialized_events: StoredArray


class DelayedEventQueueV2(Record):
    batches: list[DelayedEventsV2]
    min_due_time: int
    byte_count: int


class LatenessEstimatorV2(Record):
    buckets: StoredArray


class ColdStartV2(Record):
    start_time: int | None
    end_time: int
    tested_until: int
    expected_count: float
    summary: StoredArray


class PaneSchedulerV2(Record):
    delayed_events: DelayedEventQueueV2
    late_events: DelayedEventQueueV2
    delayed_panes: PaneBufferV2
    estimator: LatenessEstimatorV2
    cold_start: ColdStartV2
    watermark: int
    close_time: int
    wait: int


class LateEventTestV2(Record):
    step_assembler: StepAssemblerV2
    summary: StoredArray
    expiry_time: int
    detector: DriftDetectorStateV2 | None
    findings: dict[str, FindingV2]


class LateEventStateV2(Record):
    test: LateEventTestV2 | None
    pending_summaries: list[BatchSummaryV2]
    period_starts: StoredArray
    period_event_counts: StoredArray


class PunctualEventTestV2(Record):
    start_time: int
    tested_until: int
    step_assembler: StepAssemblerV2
    baseline_summary: StoredArray
    baseline_end_time: int
    detector: DriftDetectorStateV2 | None
    unseen_values: UnseenValueSketchV2


class EarlyDetectionStateV2(Record):
    test: PunctualEventTestV2 | None
    unconfirmed_findings: dict[str, tuple[FindingV2, int]]
    last_message_time: int


class StallDetectorV2(Record):
    onset_time: int | None
    incident_id: str | None


class WarmupFailureV2(Record):
    start_time: int
    end_time: int
    reason: str


class WriteLagsV2(Record):
    bucket_end_times: StoredArray
    lags: StoredArray


class QueuedLabelsV2(Record):
    labels: LabelsV2
    record_times: StoredArray
    min_time: int


class LabelQueueV2(Record):
    write_lags: WriteLagsV2
    batches_by_source: dict[str, list[QueuedLabelsV2]]
    clock_by_source: dict[str, int]
    min_label_time: int


class LatestMetricV2(Record):
    metric: str
    is_provisional: bool
    end_time: int
    value: float
    low: float | None
    high: float | None


class ReversibleCommandV2(Record):
    command: CommandV2
    clock: Literal["features", "labels", "rules"]
    accepted_change: AcceptedChangeV2 | None
    replaced_baseline: ModelBaselineV2 | None


class CommandProcessorStateV2(Record):
    history: list[CommandV2]
    command_count: int
    reversible_commands: list[ReversibleCommandV2]


class RebaseStateV2(Record):
    kept_features: dict[int, tuple[str, ...]]
    carried_findings: dict[str, tuple[FindingV2, int]]


class AggregatorStateV2(Record):
    warmup_duration: int
    incidents: IncidentManagerStateV2
    finding_grouper: FindingGrouperStateV2
    label_pipeline: LabelPipelineStateV2 | None
    label_queue: LabelQueueV2
    migrated_labels: list[BufferedBatchV2]
    feature_pipeline: FeaturePipelineStateV2 | None
    warmup_buffer: WarmupBufferV2
    specs: list[AggregationSpecV2]
    unpublished_spec_count: int
    pending_references: list[ReferenceV2]
    watermark_tracker: WatermarkTrackerV2
    pane_buffer: PaneBufferV2
    stall_detector: StallDetectorV2
    pane_scheduler: PaneSchedulerV2 | None
    late_events: LateEventStateV2 | None
    early_detection: EarlyDetectionStateV2 | None
    rules: RuleMonitorStateV2
    latest_metrics: tuple[LatestMetricV2, ...]
    warmup_failure: WarmupFailureV2 | None
    counters: dict[str, int]
    estimated_duplicate_count: float
    commands: CommandProcessorStateV2
    rebase: RebaseStateV2


class AggregatorStatusV2(Record):
    phase: Literal["warming_up", "insufficient_data", "watching"]
    warmup_progress: float
    reference_id: str | None
    reference_start_time: int | None
    reference_end_time: int | None
    reference_event_count: int
    warnings: tuple[str, ...]
    monitored_features: tuple[str, ...]
    unmonitored_features: dict[str, str]
    feature_watermark: int | None
    label_watermark: int | None
    max_event_time: int | None
    slowest_partition: str | None
    idle_sources: tuple[str, ...]
    counters: dict[str, int]
    drift_scores: dict[str, float]
    latest_metrics: tuple[LatestMetricV2, ...]
    open_incidents: tuple[IncidentV2, ...]
    commands_in_force: tuple[CommandV2, ...]


class PartialAggregateV2(Record):
    source: str
    max_event_time: int
    watermark: int
    counters: dict[str, int]
    batch_summaries: tuple[BatchSummaryV2, ...]
    label_batches: tuple[LabelBatchV2, ...]
    dropped_counts: tuple[DroppedCountsV2, ...]
    write_lags: WriteLagsV2 | None
    serialized_records: bytes | None
    idle_duration: int | None
    is_stalled: bool
    delayed_events: DelayedEventsV2 | None
    rule_counts: dict[str, RuleCountsV2]


class IncrementalReaderStateV2(Record):
    field_overrides: dict[str, Any] | None
    has_timestamps: bool
    record_count: int


class SavedMonitorV2(Record):
    aggregator_state: AggregatorStateV2
    reader_states: dict[Literal["events", "labels"], IncrementalReaderStateV2]
    watermark_states: dict[str, str]
    last_event_time: int
    min_label_time: int
    pending_messages: list[dict[str, Any]]
