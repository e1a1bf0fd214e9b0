"""Prediction drift, with one baseline per model version, so that a deploy or a canary is not drift.

Until a version has its baseline, ``version_check.py`` tests its predictions for faults.
All times and durations are in microseconds.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from streamdrift.arrays import FloatArray
from streamdrift.config import Config
from streamdrift.detection.budget import PREDICTION_BUDGET_FRACTION, FalseAlarmBudget
from streamdrift.detection.model_versions import NO_VERSION, select_reference_version
from streamdrift.features.drift_monitor import DriftMonitor, DriftMonitorState
from streamdrift.features.spec import FeatureMonitorSpec
from streamdrift.features.version_check import VersionCheckState
from streamdrift.incidents.finding import AcceptedChange, FindingChange
from streamdrift.incidents.muting import MuteSchedule
from streamdrift.reference.null_model import NullModel
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.features import PredictionMonitorsStateV2
from streamdrift.sketches.pane_sketch import PaneSketch
from streamdrift.sketches.slots import SERIES_STRIDE
from streamdrift.times import DAY, MAX_TIMESTAMP, MIN_TIMESTAMP


@dataclass(frozen=True)
class _VersionTuning:
    max_version_count: int = 16  # monitored at once; the least recently seen version is evicted
    min_fit_events: int = 100  # for a version's baseline, however long they take to arrive
    idle_timeout: int = DAY  # without a prediction while another version serves; its findings then clear
    budgeted_version_count: int = 2  # can serve at once without exceeding the false-alarm budget


_TUNING = _VersionTuning()


@stored_as(PredictionMonitorsStateV2)
@dataclass
class PredictionMonitorsState:
    fit_duration: int  # of a new version's baseline
    warmup_end_time: int
    unassigned_null_models: dict[str, NullModel]  # the reference's baselines, until their versions appear
    monitors: dict[str, DriftMonitorState] = field(default_factory=dict)
    last_seen_times: dict[str, int] = field(default_factory=dict)


class PredictionMonitors:
    """Keeps a ``DriftMonitor`` for each recently seen model version."""

    def __init__(
        self, spec: FeatureMonitorSpec, config: Config, mutes: MuteSchedule, state: PredictionMonitorsState
    ) -> None:
        self._spec = spec
        self._config = config
        self._mutes = mutes
        self._state = state
        self.monitors = {
            version: self._build_monitor(version, monitor_state)
            for version, monitor_state in state.monitors.items()
        }

    def save_state(self) -> PredictionMonitorsState:
        self._state.monitors = {version: monitor.save_state() for version, monitor in self.monitors.items()}
        return self._state

    def process_panes(self, sketches: dict[str, PaneSketch]) -> tuple[list[FindingChange], list[pa.Table]]:
        """Process each version's complete panes. Return finding changes and metric tables.

        Versions must appear and expire in event-time order, so the panes are split at each such time.
        """
        changes: list[FindingChange] = []
        metric_tables: list[pa.Table] = []
        while sketches:
            now = min(sketch.first_pane_start for sketch in sketches.values())
            serving_versions = sorted(
                version for version, sketch in sketches.items() if sketch.first_pane_start == now
            )
            cleared, final_tables = self._activate_versions(
                serving_versions[: _TUNING.max_version_count], now
            )
            changes += cleared
            metric_tables += final_tables
            split_time = self._find_next_split_time(sketches, now)
            for version in sorted(sketches.keys() & self.monitors):
                if sketch := sketches[version].select_time_range(MIN_TIMESTAMP, split_time):
                    version_changes, version_tables = self.monitors[version].process_panes(sketch)
                    changes += [self._attribute_to_version(change, version) for change in version_changes]
                    metric_tables += version_tables
                    self._state.last_seen_times[version] = sketch.last_pane_start
            sketches = {
                version: remainder
                for version, sketch in sketches.items()
                if (remainder := sketch.select_time_range(split_time, MAX_TIMESTAMP))
            }
        return changes, metric_tables

    def select_changed_monitors(
        self, change: AcceptedChange
    ) -> Iterator[tuple[DriftMonitor, AcceptedChange]]:
        """Yield the monitor of each version that has a finding in ``change``, and ``change`` in its keys."""
        for version, monitor in self.monitors.items():
            prefix = _get_key_prefix(version)
            is_accepted_by_key = {
                key.removeprefix(prefix): is_accepted
                for key, is_accepted in change.is_accepted_by_key.items()
                if key.startswith(prefix)
            }
            if any(is_accepted_by_key.values()):
                yield monitor, replace(change, is_accepted_by_key=is_accepted_by_key)

    def _find_next_split_time(self, sketches: dict[str, PaneSketch], now: int) -> int:
        """Return the first time after ``now`` at which a version appears or may become idle."""
        arrival_times = [
            sketch.first_pane_start for version, sketch in sketches.items() if version not in self.monitors
        ]
        idle_times = [time + _TUNING.idle_timeout for time in self._state.last_seen_times.values()]
        future_idle_times = [time for time in idle_times if time > now]
        return max(min([*arrival_times, *future_idle_times, now + _TUNING.idle_timeout]), now + 1)

    def _activate_versions(
        self, serving_versions: list[str], now: int
    ) -> tuple[list[FindingChange], list[pa.Table]]:
        """Create monitors for new versions. Return the final output of idle and evicted versions."""
        last_seen_times = self._state.last_seen_times
        last_seen_times.update(dict.fromkeys(serving_versions, now))
        oldest_first = sorted(last_seen_times, key=lambda version: (last_seen_times[version], version))
        evicted_versions = oldest_first[: -_TUNING.max_version_count]
        changes = list(self._clear_inactive_alarms(evicted_versions, now))
        metric_tables = []
        for version in evicted_versions:
            del last_seen_times[version]
            metric_tables += self.monitors.pop(version).flush_metrics(MAX_TIMESTAMP)
        for version in serving_versions:
            if version not in self.monitors:
                self.monitors[version] = self._build_monitor(
                    version, self._create_monitor_state(version, now)
                )
        return changes, metric_tables

    def _clear_inactive_alarms(self, evicted_versions: list[str], now: int) -> Iterator[FindingChange]:
        for version, monitor in self.monitors.items():
            is_idle = self._state.last_seen_times[version] + _TUNING.idle_timeout <= now
            if version in evicted_versions or is_idle:
                for finding in monitor.clear_findings():
                    change = FindingChange(now + self._spec.pane_duration, finding, "cleared")
                    yield self._attribute_to_version(change, version)

    def _create_monitor_state(self, version: str, now: int) -> DriftMonitorState:
        state = self._state
        reference_version = select_reference_version(
            version,
            list(state.unassigned_null_models),
            unnamed_version=NO_VERSION,
            is_first_version=not self.monitors,
            allow_ambiguous=False,
        )
        null_model = None
        if reference_version is not None:
            null_model = state.unassigned_null_models.pop(reference_version)
        # A version that appears with over half a fit duration of warm-up left finishes with the warm-up.
        is_early = now < state.warmup_end_time - state.fit_duration // 2
        fit_end_time = state.warmup_end_time if is_early else now + state.fit_duration
        layout = self._spec.prediction_layout
        monitor_state = DriftMonitorState.create(
            self._spec, layout, null_model, fit_end_time, _TUNING.min_fit_events
        )
        if null_model is None and layout.series:
            no_events = np.zeros(SERIES_STRIDE)
            inherited_summary = self._find_previous_baseline()
            monitor_state.version_check = VersionCheckState(
                no_events if inherited_summary is None else inherited_summary, no_events
            )
        return monitor_state

    def _find_previous_baseline(self) -> FloatArray | None:
        """Return the sound predictions of the version that served last, or else of the reference's."""
        state = self._state
        newest_first = sorted(self.monitors, key=lambda version: (-state.last_seen_times[version], version))
        layout = self._spec.prediction_layout
        summaries = [
            *(self.monitors[version].get_first_series_baseline() for version in newest_first),
            *(layout.reshape_by_series(model.summary)[0] for model in state.unassigned_null_models.values()),
        ]
        return next((each.copy() for each in summaries if each is not None and each.any()), None)

    def _build_monitor(self, version: str, state: DriftMonitorState) -> DriftMonitor:
        budget_fraction = PREDICTION_BUDGET_FRACTION / _TUNING.budgeted_version_count
        budget = FalseAlarmBudget.from_config(self._config, budget_fraction)
        return DriftMonitor(self._spec, self._config, self._mutes, budget, state, version)

    def _attribute_to_version(self, change: FindingChange, version: str) -> FindingChange:
        """Return ``change`` with its finding restated as one about the output of ``version``."""
        finding = change.finding
        # The argmax of a fixed set of classes has a fixed schema, even if a class appears or disappears.
        is_predicted_class = self._spec.has_class_probabilities and finding.features == ("prediction",)
        if finding.kind == "covariate":
            finding = replace(finding, kind="prediction")
        elif finding.kind == "schema" and is_predicted_class:
            finding = replace(finding, kind="prediction", severity="warning")
        key = _get_key_prefix(version) + finding.key
        finding = replace(finding, key=key, model_version=version or None, is_model_output=True)
        return replace(change, finding=finding)


def _get_key_prefix(version: str) -> str:
    """Return the start of the keys of a version's findings, which are hashed into incident ids."""
    return f"version\x1f{version}\x1f"
