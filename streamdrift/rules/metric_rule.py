"""Turns the rows of one metric into the incidents of a rule. Times and durations are integer microseconds.

A final value is compared with the limits as it is. A provisional one, or that of a period that was cut off,
counts only if its whole confidence interval lies on one side of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamdrift.config.metric_names import PER_FEATURE_METRICS
from streamdrift.config.rules import RuleSettings
from streamdrift.incidents.formatting import format_distinct_pair, round_significant
from streamdrift.incidents.incident import Evidence, Incident, IncidentKind, Subject
from streamdrift.incidents.manager import IncidentManager
from streamdrift.rules.alarm import RULE_DETECTOR, RuleAlarm, format_bound
from streamdrift.rules.tuning import RULE_TUNING as _TUNING
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.rules import MetricRuleStateV2
from streamdrift.times import MIN_TIMESTAMP, format_display_time

_KINDS_BY_METRIC: dict[str, IncidentKind] = {
    **dict.fromkeys(PER_FEATURE_METRICS, "covariate"),
    **dict.fromkeys(("missing_rate", "invalid_rate"), "data_quality"),
    **dict.fromkeys(("events", "label_coverage", "label_delay_median", "label_delay_p95"), "volume"),
    **dict.fromkeys(("prior", "prior_estimated"), "label"),
}


class _MetricRow(NamedTuple):
    end: int
    start: int
    feature: str | None
    value: float
    low: float | None
    high: float | None
    events: int
    model_version: str | None
    provisional: bool | None


@stored_as(MetricRuleStateV2)
@dataclass
class MetricRuleState:
    alarm: RuleAlarm = field(default_factory=RuleAlarm)
    # Revisions of the periods that end by this time are ignored, so that old periods cannot reopen it.
    evaluated_until: int = MIN_TIMESTAMP
    passed_period_ends: list[int] = field(default_factory=list)  # after the latest breach; distinct
    published_distance: float = 0  # of the value in the latest message from its limit


class MetricRule:
    """Evaluates ``rule`` on metric rows, and updates ``state`` in place.

    ``timeout`` is how long the metric may have no value before that is reported.
    """

    def __init__(
        self, rule: RuleSettings, state: MetricRuleState, incidents: IncidentManager, timeout: int
    ) -> None:
        self.rule = rule
        self.state = state
        self._incidents = incidents
        self._timeout = timeout

    def process_rows(self, table: pa.Table, publication_time: int | None, complete_until: int) -> None:
        """Evaluate the rows of ``table`` for all traffic. A period past ``complete_until`` was cut off.

        A ``publication_time`` of None means that each row was published at the end of its period.
        """
        for end_time, group in groupby(self._select_rows(table), lambda row: row.end):
            time = min(end_time, complete_until) if publication_time is None else publication_time
            if self.state.alarm.start_time is not None:
                self.check_timeout(time)
            self.state.alarm.record_value(self._incidents, time)
            rows = list(group)
            start_time = rows[0].start
            is_muted = self._incidents.mutes.find_muted(np.array([start_time]), end_time - start_time)
            if end_time > self.state.evaluated_until and not is_muted[0]:
                self._evaluate_period(rows, time, is_cut_off=end_time > complete_until)

    def check_timeout(self, time: int) -> None:
        """Report a metric that has had no value from the first call until ``time``."""
        alarm = self.state.alarm
        if alarm.start_time is None:
            alarm.start_time = time
        if time > alarm.start_time + self._timeout:
            self.report_missing_metric(alarm.start_time + self._timeout)

    def report_missing_metric(self, time: int) -> None:
        """Open an incident if the metric has never had a value."""
        advice = "check the labels and the task" if self.rule.is_on_label_metric else "check the feature"
        reason = f"that metric has had no value; {advice}"
        self.state.alarm.report_missing_subject(self._incidents, self.rule, time, reason)

    def _select_rows(self, table: pa.Table) -> list[_MetricRow]:
        """Return the rule's rows that have a value, in the order of their periods."""
        table = table.filter(pc.equal(table["metric"], self.rule.metric))
        is_selected = pc.and_(table["segment"].is_null(), table["value"].is_valid())
        if self.rule.feature:
            is_selected = pc.and_(is_selected, pc.equal(table["feature"], self.rule.feature))
        table = table.filter(is_selected).sort_by("end")
        columns = (
            table[name].cast(pa.int64()) if name in ("start", "end") else table[name]
            for name in _MetricRow._fields
        )
        return list(map(_MetricRow, *(column.to_pylist() for column in columns), strict=True))

    def _evaluate_period(self, rows: Sequence[_MetricRow], time: int, *, is_cut_off: bool) -> None:
        """``rows`` has one row for each feature or model version. All must be within the limits."""
        rule = self.rule
        state = self.state
        violations = []
        has_passed = True
        for row in rows:
            low, high = (row.low, row.high) if row.provisional or is_cut_off else (row.value, row.value)
            if low is None or high is None:
                has_passed = False
                continue
            has_passed &= max(self._measure_distance(low), self._measure_distance(high)) <= 0
            if (rule.min is not None and high < rule.min) or (rule.max is not None and low > rule.max):
                violations.append(row)
        end_time = rows[0].end
        if violations:
            self._record_breach(violations, time)
        elif has_passed and state.alarm.incident_id and end_time not in state.passed_period_ends:
            state.passed_period_ends = sorted([*state.passed_period_ends, end_time])
            del state.passed_period_ends[: -_TUNING.min_passed_period_count]
            quiet_duration = time - state.alarm.last_breach_time
            has_enough_periods = len(state.passed_period_ends) == _TUNING.min_passed_period_count
            if has_enough_periods and quiet_duration >= state.alarm.resolve_delay:
                state.evaluated_until = state.passed_period_ends[-1]
                resolution = f"{self.rule.metric} is within its rule again"
                state.alarm.resolve_incident(self._incidents, time, resolution)

    def _record_breach(self, violations: list[_MetricRow], time: int) -> None:
        state = self.state
        violations.sort(key=lambda row: (-self._measure_distance(row.value), row.feature or ""))
        worst = violations[0]
        state.evaluated_until = worst.end
        state.passed_period_ends = [end for end in state.passed_period_ends if end > worst.end]
        distance = self._measure_distance(worst.value)
        previous = self._incidents.find_incident(state.alarm.incident_id)
        if not previous or distance >= _TUNING.update_growth_factor * state.published_distance:
            incident = self._build_incident(violations[: _TUNING.max_example_count], time)
            incident = replace(incident, onset=previous.onset) if previous else incident
            state.alarm.publish_incident(self._incidents, self.rule, incident)
            state.published_distance = distance
        state.alarm.last_breach_time = time

    def _get_nearest_limit(self, value: float) -> float:
        limits = (limit for limit in (self.rule.min, self.rule.max) if limit is not None)
        return min(limits, key=lambda limit: abs(value - limit))

    def _measure_distance(self, value: float) -> float:
        """Return how far ``value`` is outside the limits, or 0 if it is within them."""
        rule = self.rule
        return max(
            0 if rule.min is None else rule.min - value, 0 if rule.max is None else value - rule.max, 0
        )

    def _build_incident(self, violations: Sequence[_MetricRow], time: int) -> Incident:
        rule = self.rule
        worst = violations[0]
        limit = self._get_nearest_limit(worst.value)
        subject = " of ".join(filter(None, (rule.metric, worst.feature)))
        relation = "below its declared minimum" if worst.value < limit else "above its declared maximum"
        has_features = rule.metric in PER_FEATURE_METRICS
        return Incident(
            id="",
            kind=_KINDS_BY_METRIC.get(rule.metric or "", "performance"),
            severity=rule.severity,
            onset=worst.start,
            opened=time,
            summary=f"{subject} is {format_distinct_pair(worst.value, limit)[0]}, {relation} of "
            f"{format_bound(limit)}, over {worst.events:,} events from {format_display_time(worst.start)}",
            features=tuple(dict.fromkeys(row.feature or "" for row in violations)) if has_features else (),
            evidence=tuple(
                Evidence(
                    RULE_DETECTOR,
                    row.feature,
                    round_significant(row.value),
                    row.events,
                    self._get_nearest_limit(row.value),
                )
                for row in violations
            ),
            model_version=worst.model_version,
            retrain="Not on this alone: a rule does not measure whether retraining would help.",
            subjects=(Subject.LABELS if rule.is_on_label_metric else Subject.INPUTS,),
        )
