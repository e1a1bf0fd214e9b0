"""Turns the counts of one rule on values into incidents.

The test is a Bernoulli CUSUM over windows: the excess is the number of violations beyond ``max_share`` of the
events, since it was last 0. A window *breaches* the rule if it takes the excess over the limit, which is 0
for a ``max_share`` of 0. Times and durations are integer microseconds.
"""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from streamdrift.config import Config
from streamdrift.config.rules import RuleSettings
from streamdrift.detection.flap_damping import FEATURE_FLAP_DAMPING
from streamdrift.events.conversion import NUMBER_PATTERN
from streamdrift.events.positions import InputNames
from streamdrift.events.redaction import is_sensitive_feature
from streamdrift.incidents.finding_group import RETRAIN_ADVICE
from streamdrift.incidents.formatting import format_percent, round_significant
from streamdrift.incidents.incident import Evidence, Example, Impact, Incident
from streamdrift.incidents.manager import IncidentManager
from streamdrift.rules.alarm import RULE_DETECTOR, RuleAlarm, format_bound
from streamdrift.rules.counts import RuleCounts, ViolationExample
from streamdrift.rules.tuning import RULE_TUNING as _TUNING
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.rules import ValueRuleStateV2, ViolationRunV2
from streamdrift.times import format_display_time, format_duration


@stored_as(ViolationRunV2)
@dataclass
class ViolationRun:
    """The windows since the excess was last 0 without an open incident."""

    onset_time: int
    excess: float = 0
    # Up to the latest breach, or up to now before the first.
    event_count: int = 0
    violation_count: int = 0
    # Since the latest breach.
    quiet_event_count: int = 0
    quiet_violation_count: int = 0
    published_violation_count: int = 0
    examples: list[ViolationExample] = field(default_factory=list)


@stored_as(ValueRuleStateV2)
@dataclass
class ValueRuleState:
    alarm: RuleAlarm = field(default_factory=RuleAlarm)
    open_windows: list[RuleCounts] = field(default_factory=list)
    run: ViolationRun | None = None
    absent_event_count: int = 0  # before the field first occurred


class ValueRule:
    """Evaluates ``rule`` on complete windows, and updates ``state`` in place."""

    def __init__(
        self,
        rule: RuleSettings,
        state: ValueRuleState,
        config: Config,
        incidents: IncidentManager,
        input_names: InputNames,
    ) -> None:
        self.rule = rule
        self.state = state
        self._incidents = incidents
        self._input_names = input_names
        self._max_excess = _TUNING.max_excess_count if rule.max_share else 0
        self._is_sensitive = is_sensitive_feature(rule.feature or "", config.fields.sensitive)
        if self._is_sensitive and state.run:
            state.run.examples = [replace(example, value=None) for example in state.run.examples]

    def process_windows(self, windows: RuleCounts) -> None:
        """Process complete windows, which are later than all previous ones."""
        state = self.state
        if state.alarm.has_values and not (state.run or windows.examples):
            return
        examples = iter(windows.examples)
        is_muted = self._incidents.mutes.find_muted(windows.window_starts, _TUNING.window_duration)
        rows = np.column_stack([windows.window_starts, is_muted, windows.counts]).tolist()
        for start_time, is_window_muted, event_count, present_count, violation_count in rows:
            example = next(examples) if violation_count else None
            if is_window_muted:
                continue
            end_time = start_time + _TUNING.window_duration
            if not state.alarm.has_values:
                self._track_presence(start_time, event_count, bool(present_count or violation_count))
            if example:
                state.run = state.run or ViolationRun(start_time)
                if len(state.run.examples) < _TUNING.max_example_count:
                    state.run.examples.append(example)
            if state.run:
                self._update_run(state.run, end_time, event_count, violation_count)

    def report_unknown_feature(self, time: int) -> None:
        """Open an incident if there have been events, and none of them had the field."""
        if event_count := self.state.absent_event_count:
            reason = f"none of {event_count:,} events has that field; check its name"
            self.state.alarm.report_missing_subject(self._incidents, self.rule, time, reason, event_count)

    def _track_presence(self, start_time: int, event_count: int, has_values: bool) -> None:
        state = self.state
        end_time = start_time + _TUNING.window_duration
        if state.alarm.start_time is None:
            state.alarm.start_time = start_time
        if has_values:
            state.alarm.record_value(self._incidents, end_time)
            return
        state.absent_event_count += event_count
        if (
            state.absent_event_count >= _TUNING.unknown_feature_event_count
            and end_time - state.alarm.start_time >= _TUNING.unknown_feature_duration
        ):
            self.report_unknown_feature(end_time)

    def _update_run(self, run: ViolationRun, time: int, event_count: int, violation_count: int) -> None:
        alarm = self.state.alarm
        excess = run.excess + violation_count - self.rule.max_share * event_count
        run.excess = min(max(excess, 0), self._max_excess)
        run.quiet_event_count += event_count
        run.quiet_violation_count += violation_count
        if excess > self._max_excess:
            self._record_breach(run, time)
        elif not run.excess and not alarm.incident_id:
            self.state.run = None
        elif not run.excess and self._has_recovered(run, time):
            resolution = (
                f"the rule has held for {format_duration(time - alarm.last_breach_time)}, "
                f"in {run.quiet_event_count:,} events"
            )
            incident = replace(self._build_incident(run, time), recovered=alarm.last_breach_time)
            alarm.resolve_incident(self._incidents, time, resolution, incident)
            self.state.run = None

    def _record_breach(self, run: ViolationRun, time: int) -> None:
        alarm = self.state.alarm
        run.event_count += run.quiet_event_count
        run.violation_count += run.quiet_violation_count
        run.quiet_event_count = run.quiet_violation_count = 0
        has_grown = run.violation_count >= _TUNING.update_growth_factor * run.published_violation_count
        if not alarm.incident_id or (has_grown and time - alarm.published_at >= _TUNING.min_update_interval):
            run.published_violation_count = run.violation_count
            alarm.publish_incident(self._incidents, self.rule, self._build_incident(run, time))
        alarm.last_breach_time = time

    def _has_recovered(self, run: ViolationRun, time: int) -> bool:
        alarm = self.state.alarm
        min_event_count = _TUNING.quiet_gap_multiple * run.event_count / run.violation_count
        # After a flap, the interval before the first violation also shows how rare violations are.
        gap_duration = _TUNING.quiet_gap_multiple * alarm.resolve_delay // run.violation_count
        gap_duration = min(gap_duration, FEATURE_FLAP_DAMPING.max_quiet_duration)
        min_duration = max(_TUNING.min_quiet_duration, alarm.resolve_delay, gap_duration)
        return (
            run.quiet_event_count >= max(_TUNING.min_quiet_event_count, min_event_count)
            and time - alarm.last_breach_time >= min_duration
        )

    def _build_incident(self, run: ViolationRun, time: int) -> Incident:
        rule = self.rule
        share = round_significant(run.violation_count / run.event_count)
        allowance = f"; {format_percent(rule.max_share)} allowed" if rule.max_share else ""
        summary = (
            f"{rule.feature} violates its rule ({_format_limits(rule)}) in {run.violation_count:,} of "
            f"{run.event_count:,} events ({format_percent(share)}{allowance}) "
            f"since {format_display_time(run.onset_time)}{self._format_example(run.examples[0])}"
        )
        examples = (
            Example(each.id, **self._input_names.decode_position(each.position)) for each in run.examples
        )
        return Incident(
            id="",
            kind="data_quality",
            severity=rule.severity,
            onset=run.onset_time,
            opened=time,
            summary=summary,
            features=(rule.feature or "",),
            evidence=(Evidence(RULE_DETECTOR, rule.feature, share, run.event_count, rule.max_share),),
            retrain=RETRAIN_ADVICE["data_quality"],
            examples=tuple(example for example in examples if example != Example(None)),
            impact=Impact(affected_fraction=share),
        )

    def _format_example(self, example: ViolationExample) -> str:
        if example.is_missing:
            return ", such as a missing value"
        if example.value is None or self._is_sensitive:
            return ""
        is_number = re.match(NUMBER_PATTERN, example.value)
        return f", such as {example.value}" if is_number else f', such as "{example.value}"'


def _format_limits(rule: RuleSettings) -> str:
    """Describe the rule. Its allowed values are only counted, because they can be personal data."""
    limits = []
    if rule.min is not None and rule.max is not None:
        limits.append(f"from {format_bound(rule.min)} to {format_bound(rule.max)}")
    elif rule.min is not None:
        limits.append(f"at least {format_bound(rule.min)}")
    elif rule.max is not None:
        limits.append(f"at most {format_bound(rule.max)}")
    if rule.values:
        limits.append(f"one of {len(rule.values):,} values" if len(rule.values) > 1 else "one fixed value")
    if not rule.nullable:
        limits.append("never missing")
    return ", ".join(limits)
