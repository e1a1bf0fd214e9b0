"""Format 1: the aggregator, references, partial aggregates and a saved ``Monitor``."""

from typing import Any, Literal

from msgspec import field

from streamdrift.serialization.migrations.format_1.features import (
    DriftMonitorStateV1,
    PredictionMonitorsStateV1,
    VolumeMonitorStateV1,
)
from streamdrift.serialization.migrations.format_1.incidents import (
    FindingGrouperV1,
    IncidentHistoryV1,
    IncidentV1,
)
from streamdrift.serialization.migrations.format_1.labels import (
    LabelBaselineV1,
    LabelBatchV1,
    LabelPipelineStateV1,
    LabelSpecV1,
)
from streamdrift.serialization.migrations.format_1.reference import NullModelV1, VolumeModelV1
from streamdrift.serialization.migrations.format_1.sketches import (
    DuplicateCounterStateV1,
    FeatureSchemaV1,
    PaneIdsV1,
    PaneSketchV1,
    SummaryLayoutV1,
)
from streamdrift.serialization.record import Record, StoredArray


class AggregationSpecV1(Record):
    id: str
    effective_from: int = field(name="holds_from")
    schema: FeatureSchemaV1
    feature_layout: SummaryLayoutV1 = field(name="layout")
    prediction_layout: SummaryLayoutV1 = field(name="predictions")
    label_spec: LabelSpecV1 = field(name="labels")
    pane_duration: int = field(name="pane")
    period_duration: int = field(name="period")
    max_id_hash: int = field(name="highest_id")
    has_model_versions: bool = field(name="versioned")
    time_zone: str = field(name="zone")
    empty_fields: tuple[str, ...]
    max_equal_timestamps: int = field(name="standstill")


class FeaturePipelineStateV1(Record):
    spec: AggregationSpecV1 = field(name="plan")
    feature_monitor: DriftMonitorStateV1 = field(name="features")
    prediction_monitors: PredictionMonitorsStateV1 = field(name="versions")
    volume_monitor: VolumeMonitorStateV1 = field(name="volume")
    warmup_range: tuple[int, int] | None = field(name="warmup")
    seen_ids: DuplicateCounterStateV1 = field(name="seen")
    output_watermark: int = field(name="frontier")


class BufferedBatchV1(Record):
    times: StoredArray
    serialized_events: StoredArray = field(name="data")


class WarmupBufferV1(Record):
    event_batches: list[BufferedBatchV1] = field(name="events")
    label_batches: list[BufferedBatchV1] = field(name="labels")
    required_event_count: int | None = field(name="wanted")
    dropped_counts: dict[str, int] = field(name="dropped")


class ReferenceV1(Record):
    spec: AggregationSpecV1 = field(name="plan")
    feature_null_model: NullModelV1 = field(name="features")
    prediction_null_models: dict[str, NullModelV1] = field(name="predictions")
    volume_model: VolumeModelV1 | None = field(name="traffic")
    label_baseline: LabelBaselineV1 = field(name="baseline")


class SourceProgressV1(Record):
    watermark: int
    idle_duration: int | None = field(name="quiet_for")
    max_event_time: int = field(name="newest")
    last_stalled_time: int = field(name="frozen_seen")


class WatermarkTrackerV1(Record):
    progress_by_source: dict[str, SourceProgressV1] = field(name="progress")
    max_event_time: int = field(name="newest")
    consecutive_unusable_count: int = field(name="unusable")


class BatchSummaryV1(Record):
    spec_id: str = field(name="plan")
    feature_sketch: PaneSketchV1 = field(name="features")
    prediction_sketches: dict[str, PaneSketchV1] = field(name="predictions")
    pane_ids: PaneIdsV1 = field(name="ids")
    ignored_features: tuple[str, ...] = field(name="ignored")


class DroppedCountsV1(Record):
    slot_index: int = field(name="slot")
    event_times: StoredArray = field(name="clocks")
    counts: StoredArray


class PaneBufferV1(Record):
    batch_summaries: list[BatchSummaryV1] = field(name="digests")
    dropped_counts: list[DroppedCountsV1] = field(name="unused")
    closed_until: int
    compacted_bytes: int = field(name="compact")
    suppressed_until: int = field(name="excused_until")


class StallDetectorV1(Record):
    onset_time: int | None = field(name="since")
    incident: IncidentV1 | None


class WarmupFailureV1(Record):
    start_time: int = field(name="start")
    end_time: int = field(name="end")
    reason: str


class AggregatorStateV1(Record):
    finding_grouper: FindingGrouperV1 = field(name="book")
    warmup_duration: int = field(name="warmup")
    label_pipeline: LabelPipelineStateV1 | None = field(name="labels")
    feature_pipeline: FeaturePipelineStateV1 | None = field(name="lane")
    warmup_buffer: WarmupBufferV1 = field(name="holding")
    specs: list[AggregationSpecV1] = field(name="plans")
    unpublished_spec_count: int = field(name="unpublished")
    pending_references: list[ReferenceV1] = field(name="coming")
    watermark_tracker: WatermarkTrackerV1 = field(name="sources")
    pane_buffer: PaneBufferV1 = field(name="panes")
    incident_history: IncidentHistoryV1 = field(name="history")
    stall_detector: StallDetectorV1 = field(name="stalls")
    warmup_failure: WarmupFailureV1 | None = field(name="false_start")
    counters: dict[str, int] = field(name="counts")
    estimated_duplicate_count: float = field(name="duplicates")


class AggregatorStatusV1(Record):
    phase: Literal["warming_up", "insufficient_data", "watching"]
    warmup_progress: float
    reference_id: str | None
    reference_start_time: int | None = field(name="reference_start")
    reference_end_time: int | None = field(name="reference_end")
    reference_event_count: int = field(name="reference_events")
    warnings: tuple[str, ...] = field(name="notes")
    monitored_features: tuple[str, ...] = field(name="features")
    unmonitored_features: dict[str, str] = field(name="unwatched")
    feature_watermark: int | None = field(name="watermark")
    label_watermark: int | None
    max_event_time: int | None = field(name="newest")
    slowest_partition: str | None = field(name="held_by")
    idle_sources: tuple[str, ...] = field(name="idle")
    counters: dict[str, int] = field(name="counts")
    drift_scores: dict[str, float] = field(name="scores")
    open_incidents: tuple[IncidentV1, ...]


class PartialAggregateV1(Record):
    source: str
    max_event_time: int = field(name="newest")
    watermark: int
    counters: dict[str, int] = field(name="counts")
    batch_summaries: tuple[BatchSummaryV1, ...] = field(name="digests")
    label_batches: tuple[LabelBatchV1, ...] = field(name="rows")
    dropped_counts: tuple[DroppedCountsV1, ...] = field(name="unused")
    serialized_records: bytes | None = field(name="raw")
    idle_duration: int | None = field(name="quiet_for")
    is_stalled: bool = field(name="frozen")


class IncrementalReaderStateV1(Record):
    field_overrides: dict[str, Any] | None = field(name="fields")
    has_timestamps: bool = field(name="timed")
    record_count: int = field(name="records")


class SavedMonitorV1(Record):
    aggregator_state: AggregatorStateV1 = field(name="judge")
    reader_states: dict[Literal["events", "labels"], IncrementalReaderStateV1] = field(name="intakes")
    watermark_states: dict[str, str] = field(name="marks")
    last_event_time: int = field(name="newest")
    pending_messages: list[dict[str, Any]] = field(name="unsent")
