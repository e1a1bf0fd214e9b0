"""The label pipeline's persistent state. Times are integer microseconds of event time."""

from dataclasses import dataclass, field

from streamdrift.config import Config
from streamdrift.labels.arrival.late_predictions import LatePredictions
from streamdrift.labels.arrival.maturity_gate import MaturityGateState
from streamdrift.labels.baseline.model_baseline import LabelBaseline
from streamdrift.labels.batches import MAX_ID_HASH, LabelSpec, compute_max_id_hash
from streamdrift.labels.drift.model_versions import PerformanceMonitorsState
from streamdrift.labels.drift.schema_changes import SchemaChangeTracker
from streamdrift.labels.drift.unlabeled_detectors import EstimatedDegradationDetector, LabelOutageDetector
from streamdrift.labels.join.hash_join import LabelJoinState
from streamdrift.labels.join.reorder_buffer import ReorderBuffer
from streamdrift.labels.periods import LabelPeriods
from streamdrift.labels.rate_estimator import RateEstimator
from streamdrift.labels.tables import LabeledPredictions, Labels
from streamdrift.labels.task import PredictionTask
from streamdrift.labels.training_sample import TrainingSample
from streamdrift.retraining.requests import RetrainPublisherState
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import LabelPipelineStateV2, PendingReferenceV2
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP


@stored_as(PendingReferenceV2)
@dataclass(frozen=True)
class PendingReference:
    """A reference that has been scheduled, and replaces the current one at ``effective_from``."""

    spec: LabelSpec
    baseline: LabelBaseline | None  # None for a warm-up
    effective_from: int
    warmup_end_time: int | None  # None for a reference file


@stored_as(LabelPipelineStateV2)
@dataclass
class LabelPipelineState:
    """Everything that ``LabelPipeline`` needs to continue after a restart."""

    watermark: int = MIN_TIMESTAMP  # rows before this time have been processed
    pending_references: list[PendingReference] = field(default_factory=list)
    spec: LabelSpec | None = None  # None until the first reference takes effect
    rate_estimator: RateEstimator = field(default_factory=RateEstimator)
    task: PredictionTask | None = None  # None until both predictions and labels have been seen
    unscorable_count: int = 0  # joined rows whose prediction or label is invalid for ``task``
    history_start_time: int = MAX_TIMESTAMP  # start of the reference, or else of the first interval
    reference_row_count: int = 0  # labeled rows in the reference file
    interval_start_time: int | None = None  # of the open processing interval; None if there is none
    interval_end_time: int = MIN_TIMESTAMP
    current_period: tuple[int, int] = (MIN_TIMESTAMP, MIN_TIMESTAMP)  # start and end of the metrics period
    event_buffer: ReorderBuffer[LabeledPredictions] = field(default_factory=ReorderBuffer)
    label_buffer: ReorderBuffer[Labels] = field(default_factory=ReorderBuffer)
    late_predictions: LatePredictions = field(default_factory=LatePredictions)
    max_event_time: int = MIN_TIMESTAMP  # of all events and labels added
    names_by_code: dict[int, str] = field(default_factory=dict)  # of versions, segments and text labels
    join: LabelJoinState = field(default_factory=LabelJoinState)
    maturity_gate: MaturityGateState = field(default_factory=MaturityGateState)
    periods: LabelPeriods = field(default_factory=LabelPeriods)
    monitors: PerformanceMonitorsState = field(default_factory=PerformanceMonitorsState)
    retrain_publisher: RetrainPublisherState = field(default_factory=RetrainPublisherState)
    schema_changes: SchemaChangeTracker = field(default_factory=SchemaChangeTracker)
    label_outage: LabelOutageDetector = field(default_factory=LabelOutageDetector)
    estimated_degradation: EstimatedDegradationDetector = field(default_factory=EstimatedDegradationDetector)
    training_sample: TrainingSample = field(default_factory=TrainingSample)

    def get_live_spec(self) -> LabelSpec:
        """Return the spec at the measured rate. ``spec`` keeps the rate used for sampling."""
        assert self.spec is not None
        return self.rate_estimator.apply_rate(self.spec)

    def get_sampling_fraction(self, config: Config) -> float:
        """Return the fraction of ids that pass the sampling of both the pre-aggregators and the join."""
        pre_aggregator_max_hash = compute_max_id_hash(self.spec, config) if self.spec else MAX_ID_HASH
        return min(self.join.max_id_hash, pre_aggregator_max_hash) / MAX_ID_HASH
