"""The stored state of the aggregator. Durations are integer microseconds."""

from dataclasses import dataclass, field

from streamdrift.engine.command_processor import CommandProcessorState
from streamdrift.engine.early_detection import EarlyDetectionState
from streamdrift.engine.feature_pipeline import FeaturePipelineState
from streamdrift.engine.label_queue import LabelQueue
from streamdrift.engine.late_events import LateEventState
from streamdrift.engine.latest_metrics import LatestMetric
from streamdrift.engine.pane_buffer import PaneBuffer
from streamdrift.engine.pane_scheduler import PaneScheduler
from streamdrift.engine.rebase import RebaseState
from streamdrift.engine.reference import Reference
from streamdrift.engine.spec import AggregationSpec
from streamdrift.engine.stall_detector import StallDetector
from streamdrift.engine.warmup import BufferedBatch, WarmupBuffer, WarmupFailure
from streamdrift.eventtime.watermark_tracker import WatermarkTracker
from streamdrift.incidents.grouping import FindingGrouperState
from streamdrift.incidents.manager import IncidentManagerState
from streamdrift.labels.state import LabelPipelineState
from streamdrift.rules.monitor import RuleMonitorState
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import AggregatorStateV2
from streamdrift.times import WEEK

DEFAULT_WARMUP_DURATION = WEEK


@stored_as(AggregatorStateV2)
@dataclass
class AggregatorState:
    """Everything that a checkpoint must hold to restore an ``Aggregator``."""

    warmup_duration: int = DEFAULT_WARMUP_DURATION
    incidents: IncidentManagerState = field(default_factory=IncidentManagerState)
    finding_grouper: FindingGrouperState = field(default_factory=FindingGrouperState)
    label_pipeline: LabelPipelineState | None = None
    label_queue: LabelQueue = field(default_factory=LabelQueue)
    # The labels of a format-1 warm-up. Restoring the aggregator moves them to label_queue.
    migrated_labels: list[BufferedBatch] = field(default_factory=list)
    feature_pipeline: FeaturePipelineState | None = None
    warmup_buffer: WarmupBuffer = field(default_factory=WarmupBuffer)
    specs: list[AggregationSpec] = field(default_factory=list)  # the active one, then the scheduled ones
    unpublished_spec_count: int = 0  # how many of the last specs are not yet in any output
    pending_references: list[Reference] = field(default_factory=list)  # scheduled, and not yet active
    watermark_tracker: WatermarkTracker = field(default_factory=WatermarkTracker)
    pane_buffer: PaneBuffer = field(default_factory=PaneBuffer)
    stall_detector: StallDetector = field(default_factory=StallDetector)
    pane_scheduler: PaneScheduler | None = None
    late_events: LateEventState | None = None  # under the active reference
    early_detection: EarlyDetectionState | None = None  # likewise
    rules: RuleMonitorState = field(default_factory=RuleMonitorState)
    latest_metrics: tuple[LatestMetric, ...] = ()
    warmup_failure: WarmupFailure | None = None  # the latest one, until there is a spec
    counters: dict[str, int] = field(default_factory=dict)
    estimated_duplicate_count: float = 0.0
    commands: CommandProcessorState = field(default_factory=CommandProcessorState)
    rebase: RebaseState = field(default_factory=RebaseState)

    def increment_counter(self, name: str, count: int) -> None:
        self.counters[name] = self.counters.get(name, 0) + count
