"""The performance monitors of all model versions, and the request that a new version answers.

Each version has its own baseline, so a deployment or a canary is not drift. Times and durations are integer
microseconds, and a version is identified by the code of its name.
"""

import heapq
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from streamdrift.config import Config
from streamdrift.detection.model_versions import select_reference_version
from streamdrift.incidents.incident import Incident
from streamdrift.incidents.manager import IncidentManager
from streamdrift.labels.baseline.fitting import BaselineSample
from streamdrift.labels.baseline.model_baseline import MAX_MODEL_VERSIONS, ModelBaseline
from streamdrift.labels.batches import LabelSpec
from streamdrift.labels.drift.monitor_state import PerformanceMonitorState
from streamdrift.labels.drift.pending_retrain import PendingRetrain
from streamdrift.labels.drift.performance_monitor import ContextFactory, PerformanceMonitor
from streamdrift.labels.encoding import UNNAMED_CODE, NamesByCode, decode_name
from streamdrift.labels.tables import LabeledPredictions, Predictions
from streamdrift.labels.task import PredictionTask
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import PerformanceMonitorsStateV2
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP


@dataclass(frozen=True)
class ModelVersionTuning:
    # Bounds memory. Retired monitors are dropped above ``MAX_MODEL_VERSIONS``, to admit new ones.
    max_monitors: int = 2 * MAX_MODEL_VERSIONS
    # A baseline that spans this many maturity delays lacks too few of its slow outcomes to be biased.
    min_baseline_maturity_delays: int = 7


MODEL_VERSION_TUNING = ModelVersionTuning()


@stored_as(PerformanceMonitorsStateV2)
@dataclass
class PerformanceMonitorsState:
    monitor_states: list[PerformanceMonitorState] = field(
        default_factory=list
    )  # in order of first appearance
    reference_baselines: tuple[ModelBaseline, ...] = ()  # from the reference file
    effective_from: int = MIN_TIMESTAMP  # earlier predictions belong to the reference before a rebase
    warmup_end_time: int = MIN_TIMESTAMP
    pending_retrain: PendingRetrain | None = None  # the latest request of any version
    released_count: int = 0  # labeled rows of all versions
    unmonitored_count: int = 0  # labeled rows of the versions beyond ``max_monitors``

    def get_unfitted_monitors(self) -> list[PerformanceMonitorState]:
        """Return the states of the serving versions that have no baseline yet."""
        return [state for state in self.monitor_states if state.baseline is None and not state.is_retired]

    def count_labels_since(self, time: int) -> int:
        """Return the count of labeled rows predicted from ``time`` on, among those that monitors retain."""
        return sum(
            len(rows)
            for state in self.monitor_states
            for rows in state.recent_log.iter_time_range(time, MAX_TIMESTAMP)
        )


class PerformanceMonitors:
    """Routes labeled rows to one ``PerformanceMonitor`` per version, and creates and retires the monitors."""

    def __init__(
        self,
        state: PerformanceMonitorsState,
        spec: LabelSpec,
        config: Config,
        incidents: IncidentManager,
        names_by_code: NamesByCode,
    ) -> None:
        self.state = state
        self._spec = spec
        self._config = config
        self._incidents = incidents
        self._names_by_code = names_by_code
        self.monitors_by_version = {s.version: self._create_monitor(s) for s in state.monitor_states}

    def get_version_name(self, version: int) -> str | None:
        return None if version == UNNAMED_CODE else decode_name(version, self._names_by_code)

    def get_serving_version(self) -> str | None:
        """Return the name of the version that made the newest prediction."""
        newest = max(self.state.monitor_states, key=lambda state: state.last_prediction_time, default=None)
        return self.get_version_name(newest.version) if newest else None

    def get_largest_baseline(self) -> ModelBaseline | None:
        """Return the baseline with the highest row count."""
        baselines = [m.state.baseline for m in self.monitors_by_version.values() if m.state.baseline]
        return max(baselines, key=lambda baseline: baseline.row_count, default=None)

    def record_predictions(self, predictions: Predictions) -> None:
        """Add monitors for new versions, and update ``last_prediction_time``. The rows are in time order."""
        versions = predictions.version
        is_single_version = np.ptp(versions) == 0
        codes, first_rows = (
            (versions[:1], [0]) if is_single_version else np.unique(versions, return_index=True)
        )
        for first_row, version in sorted(zip(first_rows, codes.tolist(), strict=True)):
            has_capacity = len(self.monitors_by_version) < MODEL_VERSION_TUNING.max_monitors
            if version not in self.monitors_by_version and has_capacity:
                self._add_monitor(version, int(predictions.time[first_row]))
            if monitor := self.monitors_by_version.get(version):
                max_time = int(predictions.time[versions == version].max())
                monitor.state.last_prediction_time = max(monitor.state.last_prediction_time, max_time)

    def process_labels(
        self, task: PredictionTask, rows: LabeledPredictions, create_context: ContextFactory
    ) -> None:
        """Pass ``rows``, which are in order of release, to the monitors of their versions."""
        state = self.state
        rows = rows.filter_rows(
            task.has_prediction(rows) & (rows.weight > 0) & (rows.time >= state.effective_from)
        )
        rows_by_version = {
            version: rows.filter_rows(rows.version == version) for version in self.monitors_by_version
        }
        state.released_count += len(rows)
        state.unmonitored_count += len(rows) - sum(map(len, rows_by_version.values()))
        evaluation_times = [
            self.monitors_by_version[version].process_labels(version_rows, create_context)
            for version, version_rows in rows_by_version.items()
            if version_rows
        ]
        # Exhausting the merged iterators runs all evaluations in time order, as the common cooldown requires.
        deque(heapq.merge(*evaluation_times), maxlen=0)

    def update_baselines(self, task: PredictionTask, now: int) -> None:
        """Fit the baselines that are due, and assign the latest retrain request to the next new version."""
        largest_baseline = self.get_largest_baseline()
        for monitor in self.monitors_by_version.values():
            state = monitor.state
            self._track_request(state)
            if state.baseline is None:
                state.scan.use_lower_thresholds = state.challenger.deployed_request is not None
            is_other_version = largest_baseline and largest_baseline.version != state.version
            monitor.update_baseline(task, now, largest_baseline if is_other_version else None)
            state.other_row_count = self.state.released_count - state.recent_log.end_position

    def evaluate_challengers(self, now: int, create_context: ContextFactory) -> None:
        for monitor in self.monitors_by_version.values():
            monitor.evaluate_challenger(now, create_context)

    def retire_replaced_versions(self, period_start: int, now: int) -> None:
        """Retire each version that made no prediction since ``period_start``, if another version did."""
        monitors = self.monitors_by_version
        serving_versions = [
            v for v, monitor in monitors.items() if monitor.state.last_prediction_time >= period_start
        ]
        if serving_versions:
            for version, monitor in monitors.items():
                monitor.state.is_retired = version not in serving_versions
                if monitor.state.is_retired:
                    successor_name = self.get_version_name(serving_versions[-1])
                    monitor.resolve_incidents(now, f"replaced by model version {successor_name}")
        for state in self.state.monitor_states:
            if state.is_retired and len(monitors) > MAX_MODEL_VERSIONS:
                del monitors[state.version]
        self.state.monitor_states = [monitor.state for monitor in monitors.values()]

    def handle_delayed_outcome(self, now: int, maturity_delay: int) -> None:
        """Discard the short baselines, which may lack an outcome that takes ``maturity_delay``."""
        min_duration = MODEL_VERSION_TUNING.min_baseline_maturity_delays * maturity_delay
        self.state.reference_baselines = tuple(
            b for b in self.state.reference_baselines if b.end_time - b.start_time >= min_duration
        )
        for state in list(self.state.monitor_states):
            baseline = state.baseline
            duration = baseline.end_time - baseline.start_time if baseline else now - state.first_seen_time
            if duration < min_duration:
                self._reset_monitor(state, now, "some outcomes turned out to be known sooner than others")

    def handle_selection_bias(self, now: int) -> None:
        """Discard the reference file's baselines, since live labels cover a biased subset of the rows."""
        self.state.reference_baselines = ()
        for state in list(self.state.monitor_states):
            if state.has_reference_baseline:
                self._reset_monitor(state, now, "unlike in the reference, only some cases get a label")

    def accept_performance(self, incident: Incident, now: int, resolution: str) -> ModelBaseline | None:
        """Accept the incidents of ``incident``'s version, and fit its baseline to the rows since the onset.

        Return the replaced baseline. If the version has none, return None and change nothing.
        """
        monitors = (
            m
            for v, m in self.monitors_by_version.items()
            if self.get_version_name(v) == incident.model_version
        )
        monitor = next(monitors, None)
        if monitor is None or monitor.state.baseline is None:
            return None
        old_state = monitor.state
        monitor.resolve_incidents(now, resolution, is_accepted=True)
        sample = BaselineSample()
        for rows in old_state.recent_log.iter_time_range(incident.onset, MAX_TIMESTAMP):
            sample.add(rows)
        self._restart_monitor(old_state, sample=sample)
        return old_state.baseline

    def restore_baseline(self, baseline: ModelBaseline, now: int, resolution: str) -> None:
        """Reverse ``accept_performance``, which returned ``baseline``, unless its version was dropped."""
        if monitor := self.monitors_by_version.get(baseline.version):
            monitor.resolve_incidents(now, resolution)
            self._restart_monitor(monitor.state, baseline=baseline)

    def _create_monitor(self, state: PerformanceMonitorState) -> PerformanceMonitor:
        return PerformanceMonitor(state, self._spec, self._config, self._incidents)

    def _add_monitor(self, version: int, now: int) -> None:
        baselines_by_version = {baseline.version: baseline for baseline in self.state.reference_baselines}
        reference_version = select_reference_version(
            version,
            [baseline.version for baseline in self.state.reference_baselines],
            unnamed_version=UNNAMED_CODE,
            is_first_version=not self.monitors_by_version,
            allow_ambiguous=True,
        )
        baseline = None if reference_version is None else baselines_by_version[reference_version]
        if baseline and baseline.version != version:
            baseline = replace(baseline, version=version)
        state = PerformanceMonitorState(
            version,
            first_seen_time=now,
            warmup_end_time=self.state.warmup_end_time if now < self.state.warmup_end_time else MIN_TIMESTAMP,
            baseline=baseline,
            has_reference_baseline=baseline is not None,
            sample=None if baseline else BaselineSample(),
        )
        self.state.monitor_states.append(state)
        self.monitors_by_version[version] = self._create_monitor(state)

    def _reset_monitor(self, old_state: PerformanceMonitorState, now: int, resolution: str) -> None:
        """Resolve the version's alarm, and replace its monitor with one that fits a new baseline."""
        self.monitors_by_version[old_state.version].resolve_incidents(now, resolution)
        state = self._restart_monitor(old_state, sample=BaselineSample())
        if now < old_state.warmup_end_time:
            state.warmup_end_time = old_state.warmup_end_time
            # The rest of the warm-up may have too few rows.
            state.sample_growth_start_time = now

    def _restart_monitor(
        self,
        old_state: PerformanceMonitorState,
        *,
        sample: BaselineSample | None = None,
        baseline: ModelBaseline | None = None,
    ) -> PerformanceMonitorState:
        """Replace a version's monitor with one that fits ``sample`` or has ``baseline``. Return its state."""
        state = PerformanceMonitorState(
            old_state.version,
            old_state.first_seen_time,
            baseline=baseline,
            sample=sample,
            last_prediction_time=old_state.last_prediction_time,
        )
        self.monitors_by_version[state.version] = self._create_monitor(state)
        self.state.monitor_states = [monitor.state for monitor in self.monitors_by_version.values()]
        return state

    def _track_request(self, monitor: PerformanceMonitorState) -> None:
        """Record the version's request if it is the latest, or that the version is the first to follow it."""
        tracked = self.state.pending_retrain
        request = monitor.challenger.last_request
        if request and (not tracked or request.request_time > tracked.request_time):
            self.state.pending_retrain = request
        elif tracked and not monitor.challenger.deployed_request:
            successors = (s for s in self.state.monitor_states if s.first_seen_time >= tracked.request_time)
            if next(successors, None) is monitor:
                monitor.challenger.deployed_request = tracked
