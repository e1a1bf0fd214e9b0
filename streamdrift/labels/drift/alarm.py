"""The alarm of one model version, from the first exceedance to the retrain request and the resolution.

An open alarm is evaluated at growing intervals. Each evaluation estimates the onset, diagnoses the rows since
then, and opens or revises the incident. An alarm without a diagnosis never has an incident.
Times and durations are integer microseconds, and a position is a count of the version's rows.
"""

from dataclasses import dataclass, field

from streamdrift.detection.alarm_state import PERFORMANCE_TRANSITIONS, Alarm, AlarmEvent, AlarmState
from streamdrift.incidents.incident import Incident
from streamdrift.labels.baseline.scan_windows import MAX_WINDOW_SIZE
from streamdrift.labels.drift.pending_retrain import PendingRetrain
from streamdrift.labels.drift.residual_scan import Exceedance
from streamdrift.retraining.gain import Gain
from streamdrift.retraining.policy import DecisionStage
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import AttributedFaultV2, PerformanceAlarmV2
from streamdrift.stats.change_point import ChangePoint
from streamdrift.times import MIN_TIMESTAMP

# An onset that is this many labels old is not estimated again.
MAX_ONSET_LOOKBACK_LABELS = 2 * MAX_WINDOW_SIZE


@stored_as(AttributedFaultV2)
@dataclass(frozen=True)
class AttributedFault:
    """A data fault to which an alarm's loss was attributed."""

    incident: Incident  # its revision at ``last_fault_time``
    last_fault_time: int  # the last evaluation at which the incident's kind was a data fault


@stored_as(PerformanceAlarmV2)
@dataclass
class PerformanceAlarm(Alarm):
    """Change its fields only through its methods. Its lifecycle is in ``detection/alarm_state.py``."""

    transitions = PERFORMANCE_TRANSITIONS

    lead_statistic: int  # index in ``ModelBaseline.statistics`` of the one that shows the change best
    sign: int  # of the lead statistic's deviation: 1 or -1
    effect_size: float  # of the lead statistic, in baseline standard deviations
    alarm_position: int  # where the alarm opened or last restarted
    onset_position: int  # of the first row that was predicted after the onset
    alarm_time: int
    effect_lower_bound: float = 0.0  # the largest excess of a window mean over its threshold
    onset_time: int | None = None  # None until the next evaluation estimates it
    # The change follows an earlier one, whose level would bias a new search for the onset.
    is_secondary_change: bool = False
    min_onset_time: int = MIN_TIMESTAMP  # the end of a data fault that was not the only cause
    onset_uncertainty: int = 0  # the plausible error of ``onset_time``
    is_gradual: bool = False
    is_shape_certain: bool = False  # a step or a ramp fits clearly better than the other
    incident_id: str | None = None
    pending_retrain: PendingRetrain | None = None
    attributed_faults: dict[str, AttributedFault] = field(default_factory=dict)  # by incident id
    decision_stage: DecisionStage = DecisionStage.NOT_DUE  # of the last published retrain decision
    recovery_start_time: int | None = None  # since when the residuals have been at the baseline
    gain: Gain | None = None  # the challenger's last result since the onset
    gain_label_count: int = 0  # the labels since the onset when the challenger last ran

    def is_onset_adjustable(self, position: int) -> bool:
        """Return whether an evaluation at ``position`` may still change the onset."""
        return self.onset_time is None or not (
            self.pending_retrain
            or self.is_secondary_change
            or position - self.onset_position >= MAX_ONSET_LOOKBACK_LABELS
        )

    def _derive_active_state(self) -> AlarmState:
        if self.pending_retrain:
            return AlarmState.RETRAIN_REQUESTED
        return AlarmState.PENDING if self.incident_id is None else AlarmState.FIRING

    def record_recovery(self, now: int) -> int:
        """Record that the residuals are at the baseline, and return for how long, in microseconds."""
        with self._apply_event(AlarmEvent.OBSERVE):
            if self.recovery_start_time is None:
                self.recovery_start_time = now
        return now - self.recovery_start_time

    def cancel_recovery(self) -> None:
        with self._apply_event(AlarmEvent.OBSERVE):
            self.recovery_start_time = None

    def record_gain(self, gain: Gain | None, label_count: int) -> None:
        with self._apply_event(AlarmEvent.OBSERVE):
            self.gain = gain
            self.gain_label_count = label_count

    def record_lead_statistic(self, statistic_index: int, sign: int) -> None:
        """Record the statistic in which a second change was found, ahead of the restart for that change."""
        with self._apply_event(AlarmEvent.OBSERVE):
            self.lead_statistic = statistic_index
            self.sign = sign

    def revise_lead(self, lead: Exceedance) -> None:
        """Take the lead statistic and the effect size from ``lead``."""
        with self._apply_event(AlarmEvent.REVISE):
            self.lead_statistic = lead.statistic_index
            self.sign = lead.sign
            # The first window over its threshold overstates the effect, and later ones dilute a short change.
            self.effect_lower_bound = max(self.effect_lower_bound, abs(lead.mean) - lead.threshold)
            self.effect_size = max(abs(lead.mean), self.effect_lower_bound)

    def revise_effect_size(self, effect_size: float) -> None:
        with self._apply_event(AlarmEvent.REVISE):
            self.effect_size = effect_size

    def revise_onset(self, change: ChangePoint, time: int, position: int, uncertainty: int) -> None:
        """Set the onset, and take its shape from ``change``. ``uncertainty`` is in microseconds."""
        with self._apply_event(AlarmEvent.REVISE):
            self.is_gradual = change.is_gradual
            self.is_shape_certain = change.is_shape_certain
            self.onset_time = time
            self.onset_position = position
            self.onset_uncertainty = uncertainty

    def revise_min_onset_time(self, time: int) -> None:
        with self._apply_event(AlarmEvent.REVISE):
            self.min_onset_time = time

    def revise_attributed_faults(self, faults: list[Incident], removed_ids: list[str], now: int) -> None:
        """Attribute the loss to ``faults``, and no longer to the incidents in ``removed_ids``."""
        with self._apply_event(AlarmEvent.REVISE):
            self.attributed_faults |= {fault.id: AttributedFault(fault, now) for fault in faults}
            for incident_id in removed_ids:
                self.attributed_faults.pop(incident_id, None)

    def record_publication(self, incident_id: str, decision_stage: DecisionStage) -> None:
        """Record that the alarm's incident was opened or revised."""
        with self._apply_event(AlarmEvent.PUBLISH):
            self.incident_id = incident_id
            self.decision_stage = decision_stage

    def record_retrain_request(self, pending_retrain: PendingRetrain) -> None:
        with self._apply_event(AlarmEvent.REQUEST_RETRAIN):
            self.pending_retrain = pending_retrain

    def restart(self, position: int, now: int, *, is_secondary_change: bool = False) -> None:
        """Start over for an additional cause, which keeps the incident and may request retraining."""
        with self._apply_event(AlarmEvent.RESTART):
            self.onset_time = None
            self.pending_retrain = None
            self.gain = None
            self.gain_label_count = 0
            self.alarm_position = position
            self.alarm_time = now
            self.decision_stage = DecisionStage.NOT_DUE
            self.is_secondary_change = is_secondary_change

    def restart_from_exceedance(self, lead: Exceedance, position: int, now: int) -> None:
        """Restart for a cause that shows in the window of ``lead``, which ends at ``position``."""
        self.restart(position, now)
        self.onset_position = position - lead.window_size
        self.effect_lower_bound = 0.0

    def discard(self) -> None:
        """End an unpublished alarm because its baseline was replaced. The owner must then drop it."""
        with self._apply_event(AlarmEvent.DISCARD):
            self._has_ended = True
