"""The persistent state of one model version's performance monitor."""

from dataclasses import dataclass, field

from streamdrift.labels.baseline.fitting import BaselineSample
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.baseline.scan_windows import LABELS_PER_STEP, MAX_WINDOW_SIZE
from streamdrift.labels.drift.alarm import PerformanceAlarm
from streamdrift.labels.drift.pending_retrain import ChallengerState
from streamdrift.labels.drift.residual_scan import ResidualScanState
from streamdrift.labels.join.columnar_log import ColumnarLog
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import PerformanceMonitorStateV2
from streamdrift.stats.residual_variance import ResidualVarianceProfile
from streamdrift.times import MIN_TIMESTAMP

# More than the longest window, since a gradual change starts well before the window that detects it.
RETAINED_ROWS = 4 * MAX_WINDOW_SIZE


@stored_as(PerformanceMonitorStateV2)
@dataclass
class PerformanceMonitorState:
    """Times and durations are integer microseconds. A step is ``LABELS_PER_STEP`` rows of ``recent_log``."""

    version: int  # the code of the version's name
    first_seen_time: int
    warmup_end_time: int = MIN_TIMESTAMP  # rows predicted before this are used for fitting, and not scanned
    baseline: ModelBaseline | None = None
    has_reference_baseline: bool = False  # the baseline comes from the reference file
    sample: BaselineSample | None = None  # the rows to fit on; None once the baseline is final
    # Since when all rows are added to ``sample``, and not only those of the warm-up.
    sample_growth_start_time: int | None = None
    is_fitting_paused: bool = False  # while an incident is open
    variance_row_count: int = 0  # the live rows that were available when the variance was last updated
    # The baseline's own profile, kept once live rows have updated it.
    initial_variance_profile: ResidualVarianceProfile | None = None
    recent_log: ColumnarLog[LabeledPredictions] = field(default_factory=ColumnarLog)  # in order of release
    scan: ResidualScanState = field(default_factory=ResidualScanState)
    alarm: PerformanceAlarm | None = None
    # The statistics whose current exceedance has been evaluated, and so triggers no extra evaluation.
    evaluated_statistics: list[int] = field(default_factory=list)
    alarm_step: int = 0  # the interval between evaluations grows from this step on
    next_evaluation_step: int | None = None
    last_resolved_time: int | None = None  # of the last incident
    attributed_incident_ids: tuple[str, ...] = ()  # the causes that the last incident named
    resolve_delay: int = 0  # how long a recovery must last to resolve an alarm; 0 unless alarms have flapped
    last_prediction_time: int = MIN_TIMESTAMP
    is_retired: bool = False  # another version has replaced this one
    other_row_count: int = 0  # rows released since the reference that ``recent_log`` did not receive
    challenger: ChallengerState = field(default_factory=ChallengerState)

    def get_recent_rows(self, position: int) -> LabeledPredictions:
        """Return the rows before ``position`` that every batching retains, in order of release."""
        return self.recent_log.slice(max(position - RETAINED_ROWS + LABELS_PER_STEP, 0), position)
