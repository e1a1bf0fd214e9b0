"""The monitor of one model version: it scans labeled rows, and opens, evaluates and resolves its alarm."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from streamdrift.config import Config
from streamdrift.detection.flap_damping import PERFORMANCE_FLAP_DAMPING
from streamdrift.incidents.incident import Incident
from streamdrift.incidents.manager import IncidentManager
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.baseline.outcome_model import CONDITIONAL_RESIDUAL_TYPES, COVARIATE_RESIDUAL_TYPES
from streamdrift.labels.baseline.scan_windows import LABELS_PER_STEP, MAX_WINDOW_SIZE, WINDOW_SIZES
from streamdrift.labels.batches import LabelSpec
from streamdrift.labels.drift.alarm import PerformanceAlarm
from streamdrift.labels.drift.alarm_evaluator import AlarmEvaluation, AlarmEvaluator
from streamdrift.labels.drift.baseline_fitter import BaselineFitter
from streamdrift.labels.drift.evaluation_context import EvaluationContext
from streamdrift.labels.drift.incident_builder import IncidentBuilder
from streamdrift.labels.drift.monitor_state import RETAINED_ROWS, PerformanceMonitorState
from streamdrift.labels.drift.post_retrain import is_realized_gain_due, update_realized_gain
from streamdrift.labels.drift.residual_scan import Exceedance, ResidualScan
from streamdrift.labels.drift.root_causes import select_unresolved_at
from streamdrift.labels.drift.staleness import (
    StalenessEvaluator,
    is_evaluation_due,
    resolve_staleness_incident,
)
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.labels.task import PredictionTask

# Takes a monitor's state, an event time in microseconds, and the count of its rows at that time.
type ContextFactory = Callable[[PerformanceMonitorState, int, int], EvaluationContext]


@dataclass(frozen=True)
class MonitorTuning:
    """A score is a window mean over its threshold. Effects are in baseline standard deviations."""

    # An evaluation reads this multiple of the rows since the onset, plus a margin, so that it finds the start
    # of a ramp even if the previous evaluation fitted a step.
    lookback_factor: int = 3
    lookback_margin_rows: int = 6144
    # Once the onset is fixed, it reads no more than this.
    max_fixed_onset_rows: int = MAX_WINDOW_SIZE // 2
    # The interval between evaluations is the alarm's age over this divisor, within these step counts.
    evaluation_interval_divisor: int = 8
    min_evaluation_steps: int = 4
    max_evaluation_steps: int = 256
    # River's detectors compare the stream with itself, so the loss must also reach this score.
    min_river_support_score: float = 0.85
    # A segment's statistic leads only if its score is this factor above that of all rows.
    segment_lead_factor: float = 1.15
    # The score after correcting for shifted inputs. Below 1, or a noisy correction would block alarms.
    min_corrected_score: float = 0.95
    # Scale inflation is measured on at most this many rows, and tolerated up to this ratio at any score.
    scale_inflation_rows: int = 4096
    tolerated_scale_inflation: float = 1.05
    # Recovery is tested on the shortest window, from this size up, where the effect would have this z-score.
    min_recovery_window_size: int = 512
    recovery_window_z_score: float = 10.0
    # The lead statistic has recovered below this z-score, bounded by these fractions of the effect size.
    recovered_z_score: float = 1.5
    min_recovered_fraction: float = 1 / 8
    max_recovered_fraction: float = 1 / 2
    # The loss has recovered below this z-score, bounded by these effects.
    recovered_loss_z_score: int = 3
    min_recovered_loss_effect: float = 0.05
    max_recovered_loss_effect: float = 0.3


MONITOR_TUNING = MonitorTuning()


class PerformanceMonitor:
    """Monitors the version of ``state``. Scanning starts once the version has a baseline."""

    def __init__(
        self, state: PerformanceMonitorState, spec: LabelSpec, config: Config, incidents: IncidentManager
    ) -> None:
        self.state = state
        self._spec = spec
        self._config = config
        self._incidents = incidents
        self._scan = self._create_scan()

    @property
    def incident(self) -> Incident | None:
        """The latest revision of the open incident, if there is one."""
        return self._incidents.find_incident(self.state.alarm.incident_id) if self.state.alarm else None

    @property
    def _fitter(self) -> BaselineFitter:
        # Not an attribute: the bound method would form a reference cycle, and delay freeing a replaced log.
        return BaselineFitter(
            self.state, self._spec.has_timestamps, self._config, self._is_loss_near_threshold
        )

    def process_labels(self, rows: LabeledPredictions, create_context: ContextFactory) -> Iterator[int]:
        """Scan ``rows``, which are in order of release. The caller must exhaust the iterator.

        It yields the event time of each evaluation before running it, so that versions can be interleaved.
        """
        state = self.state
        log = state.recent_log
        self._fitter.add_rows(rows)
        is_monitored = (rows.time >= state.warmup_end_time) & ~self._incidents.mutes.find_muted(rows.time)
        log.append(rows.filter_rows(is_monitored))
        if self._scan and log.end_position // LABELS_PER_STEP > state.scan.scanned_step_count:
            yield from self._scan_new_steps(self._scan, create_context)
        log.drop_before(log.end_position // LABELS_PER_STEP * LABELS_PER_STEP - RETAINED_ROWS)

    def update_baseline(self, task: PredictionTask, now: int, other_baseline: ModelBaseline | None) -> None:
        """Fit the baseline if that is due. ``other_baseline`` is another version's, to take variance from."""
        state = self.state
        state.is_fitting_paused = self.incident is not None
        if state.is_fitting_paused or now < state.warmup_end_time:
            return
        baseline = self._fitter.fit_if_due(task, now, other_baseline)
        if baseline is None:
            return
        if state.baseline is None:
            state.scan.min_window_start = -(-state.recent_log.start_position // LABELS_PER_STEP)
            state.scan.scanned_step_count = state.recent_log.end_position // LABELS_PER_STEP
        if state.alarm:
            state.alarm.discard()
        state.baseline = baseline
        state.alarm = None
        state.evaluated_statistics = []
        self._scan = self._create_scan()

    def resolve_alarm(self, now: int, resolution: str, *, is_accepted: bool = False) -> None:
        """End the alarm, if there is one, and resolve or accept its incident with the text ``resolution``."""
        state = self.state
        if incident := self.incident:
            close = self._incidents.accept_incident if is_accepted else self._incidents.resolve_incident
            close(incident, now, resolution)
            state.last_resolved_time = now
            state.attributed_incident_ids = incident.related
        if state.alarm:
            state.alarm.resolve()
        state.alarm = None
        state.evaluated_statistics = []
        state.next_evaluation_step = None
        state.scan.river_alarms = {}

    def evaluate_challenger(self, now: int, create_context: ContextFactory) -> None:
        """Measure the realized gain and run the scheduled challenger, if they are due."""
        state = self.state
        baseline = state.baseline
        if not baseline or state.is_retired or baseline.task.output_type == "none":
            return
        position = state.recent_log.end_position
        if is_realized_gain_due(state, self._config.retrain):
            update_realized_gain(baseline, create_context(state, now, position))
        if is_evaluation_due(state, self._config.retrain, now) and not self._incidents.mutes.is_muted(now):
            StalenessEvaluator(baseline, create_context(state, now, position)).evaluate_gain()

    def resolve_incidents(self, now: int, resolution: str, *, is_accepted: bool = False) -> None:
        """End the alarm and the incident of the scheduled challenger, if there are any."""
        if self.state.alarm:
            self.resolve_alarm(now, resolution, is_accepted=is_accepted)
        resolve_staleness_incident(self.state, self._incidents, now, resolution, is_accepted=is_accepted)

    def _create_scan(self) -> ResidualScan | None:
        state = self.state
        if state.baseline is None:
            return None
        return ResidualScan(state.baseline, state.recent_log, state.scan, self._spec, self._config)

    def _is_loss_near_threshold(self) -> bool:
        if self._scan is None:
            return False
        loss_indices = self._scan.baseline.get_statistic_indices("loss", "surprise", "slope")
        exceedances = self._scan.find_exceedances(self.state.scan.scanned_step_count)
        return any(e.statistic_index in loss_indices and e.score < 1 for e in exceedances)

    def _scan_new_steps(self, scan: ResidualScan, create_context: ContextFactory) -> Iterator[int]:
        """Evaluate each new step that has a new exceedance, a River alarm or a scheduled evaluation."""
        state = self.state
        first_step = state.scan.scanned_step_count
        alarm_mask, river_alarms_by_step = scan.scan_new_steps()
        step = first_step
        while True:
            remaining_mask = alarm_mask[step - first_step :]
            has_new_alarm = np.delete(remaining_mask, state.evaluated_statistics, axis=1).any(axis=1)
            due_steps = [step + 1 + int(has_new_alarm.argmax())] if has_new_alarm.any() else []
            due_steps += [
                candidate
                for candidate in (*river_alarms_by_step, state.next_evaluation_step)
                if candidate and step < candidate <= state.scan.scanned_step_count
            ]
            if not due_steps:
                return
            step = min(due_steps)
            position = step * LABELS_PER_STEP
            now = int(state.recent_log.slice(position - 1, position).label_time[0])
            yield now
            previous_window_start = state.scan.min_window_start
            context = create_context(state, now, position)
            self._evaluate_step(scan, step, river_alarms_by_step.get(step, {}), context)
            if state.scan.min_window_start != previous_window_start:
                alarm_mask[step - first_step :] = scan.compute_alarm_mask(step)

    def _evaluate_step(
        self, scan: ResidualScan, step: int, river_alarms: dict[str, float], context: EvaluationContext
    ) -> None:
        tuning = MONITOR_TUNING
        state = self.state
        baseline = scan.baseline
        exceedances = scan.find_exceedances(step)
        triggers = [e for e in exceedances if e.score >= 1]
        if river_alarms:
            loss_exceedances = [e for e in exceedances if e.statistic_index == baseline.loss_index]
            if supporting := [e for e in loss_exceedances if e.score >= tuning.min_river_support_score]:
                state.scan.river_alarms |= river_alarms
                triggers += supporting
        if not state.evaluated_statistics and not state.alarm:
            state.alarm_step = step
        state.evaluated_statistics = sorted(
            {
                e.statistic_index
                for e in exceedances
                if e in triggers or e.statistic_index in state.evaluated_statistics
            }
        )
        interval = (step - state.alarm_step) // tuning.evaluation_interval_divisor
        interval = int(np.clip(interval, tuning.min_evaluation_steps, tuning.max_evaluation_steps))
        state.next_evaluation_step = step + interval

        if state.is_retired or self._incidents.mutes.is_muted(context.now):
            return
        if state.alarm and self._check_recovery(scan, state.alarm, step, context.now):
            self.resolve_alarm(context.now, "the labels agree with the baseline again")
            state.scan.min_window_start = step
            return
        if valid_triggers := [e for e in triggers if self._is_valid_trigger(baseline, e, context)]:
            self._update_alarm(baseline, _select_lead_exceedance(baseline, valid_triggers), step, context.now)
        alarm = state.alarm
        if not alarm:
            if not state.evaluated_statistics:
                state.next_evaluation_step = None
            return
        evaluator = AlarmEvaluator(
            alarm, baseline, self._get_evaluation_rows(alarm, context.position), context
        )
        evaluation = evaluator.evaluate_alarm(exceedances)
        if evaluator.is_repaired:
            self.resolve_alarm(context.now, "the data is repaired, and the loss is back to normal")
            state.scan.min_window_start = step
            state.last_resolved_time = None
        elif evaluation and self._should_publish(evaluation, has_trigger=bool(triggers)):
            builder = IncidentBuilder(alarm, evaluation, baseline, context, evaluator.advisor)
            builder.publish_incident(exceedances, scan.get_river_evidence())

    def _get_evaluation_rows(self, alarm: PerformanceAlarm, position: int) -> LabeledPredictions:
        tuning = MONITOR_TUNING
        max_count = RETAINED_ROWS if alarm.is_onset_adjustable(position) else tuning.max_fixed_onset_rows
        row_count = tuning.lookback_factor * (position - alarm.onset_position) + tuning.lookback_margin_rows
        min_position = self.state.scan.min_window_start * LABELS_PER_STEP
        return self.state.recent_log.slice(max(min_position, position - min(row_count, max_count)), position)

    def _should_publish(self, evaluation: AlarmEvaluation, *, has_trigger: bool) -> bool:
        if self.incident:
            return has_trigger or evaluation.is_confirmed
        # Late labels keep showing the loss from a repaired fault, which the last incident has reported.
        faults = evaluation.diagnosis.causes.faults
        is_reported = faults and all(
            f.resolved and f.id in self.state.attributed_incident_ids for f in faults
        )
        return has_trigger and not is_reported

    def _is_valid_trigger(
        self, baseline: ModelBaseline, exceedance: Exceedance, context: EvaluationContext
    ) -> bool:
        """Return whether ``exceedance`` remains after correcting for the inputs of its own window."""
        tuning = MONITOR_TUNING
        index = exceedance.statistic_index
        if self.state.alarm and self.state.alarm.lead_statistic == index:
            return True
        rows = self.state.recent_log.slice(context.position - exceedance.window_size, context.position)
        residual_type = baseline.statistics[index].residual_type
        if residual_type in COVARIATE_RESIDUAL_TYPES:
            # An imperfect model's residuals correlate differently with inputs that have changed.
            overlapping = select_unresolved_at(context.incidents, int(rows.time.min()))
            if any(incident.kind != "volume" for incident in overlapping):
                return False
        if residual_type == "input":
            covariance_fraction = 1 - baseline.compute_mean_product(rows, index) / exceedance.mean
            if covariance_fraction * exceedance.score < tuning.min_corrected_score:
                return False
        scale_inflation = baseline.compute_scale_inflation(rows[-tuning.scale_inflation_rows :], [index])[0]
        return bool(scale_inflation <= max(exceedance.score, tuning.tolerated_scale_inflation))

    def _update_alarm(self, baseline: ModelBaseline, lead: Exceedance, step: int, now: int) -> None:
        """Open an alarm for ``lead``, or make it the lead of the open alarm if it is more informative."""
        state = self.state
        alarm = state.alarm
        position = step * LABELS_PER_STEP
        if alarm is None:
            onset_position = position - lead.window_size
            alarm = PerformanceAlarm(
                lead.statistic_index, lead.sign, abs(lead.mean), position, onset_position, now
            )
            state.alarm = alarm.open(state.alarm)
            self._reset_evaluation_interval(step)
            if state.last_resolved_time is not None:
                resolve_delay = PERFORMANCE_FLAP_DAMPING.compute_resolve_delay(now - state.last_resolved_time)
                state.resolve_delay = max(state.resolve_delay, resolve_delay)
            return
        old_type = baseline.statistics[alarm.lead_statistic].residual_type
        new_type = baseline.statistics[lead.statistic_index].residual_type
        was_conditional = old_type in CONDITIONAL_RESIDUAL_TYPES
        is_conditional = new_type in CONDITIONAL_RESIDUAL_TYPES
        is_new_class = (
            new_type == "unknown" and old_type != "unknown" and baseline.classification_model is not None
        )
        if is_new_class or (is_conditional and not was_conditional and not alarm.pending_retrain):
            alarm.restart_from_exceedance(lead, position, now)
            self._reset_evaluation_interval(step)
        elif (
            was_conditional
            and not is_conditional
            and new_type != "unknown"
            and alarm.lead_statistic in state.evaluated_statistics
        ):
            # A conditional residual that is just under its threshold is still the more informative.
            return
        if not alarm.pending_retrain:
            alarm.revise_lead(lead)

    def _reset_evaluation_interval(self, step: int) -> None:
        self.state.alarm_step = step
        self.state.next_evaluation_step = step + MONITOR_TUNING.min_evaluation_steps

    def _check_recovery(self, scan: ResidualScan, alarm: PerformanceAlarm, step: int, now: int) -> bool:
        """Record whether the lead statistic and the loss have recovered, and return whether to resolve."""
        tuning = MONITOR_TUNING
        profile = scan.baseline.variance_profile
        lead_index = alarm.lead_statistic
        sufficient_sizes = (
            size
            for size in WINDOW_SIZES[tuning.min_recovery_window_size <= WINDOW_SIZES].tolist()
            if alarm.effect_size
            >= tuning.recovery_window_z_score * profile.compute_standard_error(size)[lead_index]
        )
        window_size = next(sufficient_sizes, MAX_WINDOW_SIZE)
        if step * LABELS_PER_STEP - alarm.alarm_position < window_size:
            return False
        means = scan.compute_window_mean(step, window_size)
        standard_errors = profile.compute_standard_error(window_size)
        lead_threshold = np.clip(
            tuning.recovered_z_score * standard_errors[lead_index],
            tuning.min_recovered_fraction * alarm.effect_size,
            tuning.max_recovered_fraction * alarm.effect_size,
        )
        loss_indices = scan.baseline.get_statistic_indices("surprise", "loss")
        loss_thresholds = np.clip(
            tuning.recovered_loss_z_score * standard_errors[loss_indices],
            tuning.min_recovered_loss_effect,
            tuning.max_recovered_loss_effect,
        )
        if np.any(means[loss_indices] > loss_thresholds) or alarm.sign * means[lead_index] > lead_threshold:
            alarm.cancel_recovery()
            return False
        return alarm.record_recovery(now) >= self.state.resolve_delay


def _select_lead_exceedance(baseline: ModelBaseline, exceedances: list[Exceedance]) -> Exceedance:
    """Return the most informative: a new class, a conditional residual, the loss, then the highest score."""

    def get_priority(exceedance: Exceedance) -> tuple[bool, bool, bool, float]:
        statistic = baseline.statistics[exceedance.statistic_index]
        return (
            statistic.residual_type == "unknown" and baseline.classification_model is not None,
            statistic.residual_type in CONDITIONAL_RESIDUAL_TYPES,
            statistic.residual_type == "loss",
            exceedance.score / (MONITOR_TUNING.segment_lead_factor if statistic.segment_code else 1),
        )

    return max(exceedances, key=get_priority)
