"""Evaluates all declared rules in the aggregator. Times and durations are integer microseconds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from streamdrift.config import Config
from streamdrift.events.positions import InputNames
from streamdrift.eventtime.lateness import get_watermark_lag
from streamdrift.eventtime.watermark_tracker import StreamProgress
from streamdrift.incidents.manager import IncidentManager
from streamdrift.rules.counts import RuleCounts
from streamdrift.rules.metric_rule import MetricRule, MetricRuleState
from streamdrift.rules.tuning import RULE_TUNING as _TUNING
from streamdrift.rules.value_rule import ValueRule, ValueRuleState
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.rules import RuleMonitorStateV2
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP

_MAX_UNMERGED_PARTS = 64  # of one rule's open windows


@stored_as(RuleMonitorStateV2)
@dataclass
class RuleMonitorState:
    """The dicts are keyed by ``RuleSettings.key``."""

    value_rules: dict[str, ValueRuleState] = field(default_factory=dict)
    metric_rules: dict[str, MetricRuleState] = field(default_factory=dict)
    closed_until: int = MIN_TIMESTAMP  # the windows that start before this time have been evaluated


class RuleMonitor:
    """Evaluates the rules of ``config``, and updates ``state`` in place.

    ``state`` may be from another config, so call ``apply_config`` before anything is evaluated.
    """

    def __init__(
        self,
        config: Config,
        state: RuleMonitorState,
        incidents: IncidentManager,
        warmup_duration: int,
        file_names: Sequence[str],
    ) -> None:
        self._state = state
        self._incidents = incidents
        self._lag = get_watermark_lag(config)
        self._value_rules: dict[str, ValueRule] = {}
        self._metric_rules: dict[str, MetricRule] = {}
        input_names = InputNames(config.events_topic, file_names)
        initial_delay = 0 if config.reference.path else warmup_duration
        for rule in config.rules:
            if not rule.metric:
                value_state = state.value_rules.setdefault(rule.key, ValueRuleState())
                self._value_rules[rule.key] = ValueRule(rule, value_state, config, incidents, input_names)
                continue
            timeout = (
                _TUNING.label_metric_timeout if rule.is_on_label_metric else _TUNING.feature_metric_timeout
            )
            metric_state = state.metric_rules.setdefault(rule.key, MetricRuleState())
            self._metric_rules[rule.key] = MetricRule(rule, metric_state, incidents, initial_delay + timeout)

    def apply_config(self, time: int) -> None:
        """Resolve the incidents of rules that the config no longer has, and apply changed severities."""
        for states, rules in (
            (self._state.value_rules, self._value_rules),
            (self._state.metric_rules, self._metric_rules),
        ):
            for key in list(states):
                if key in rules:
                    states[key].alarm.apply_severity(self._incidents, rules[key].rule, time)
                else:
                    resolution = "the rule was changed or removed"
                    states.pop(key).alarm.resolve_incident(self._incidents, time, resolution)

    def add_counts(self, counts_by_key: Mapping[str, RuleCounts]) -> None:
        """Buffer one batch's counts. Those of other rules, from an instance's older config, are dropped."""
        for key in counts_by_key.keys() & self._value_rules.keys():
            parts = self._state.value_rules[key].open_windows
            parts.append(counts_by_key[key])
            if len(parts) > _MAX_UNMERGED_PARTS:
                parts[:] = [RuleCounts.merge(parts, self._state.closed_until)]

    def get_watermark(self, progress: StreamProgress, max_event_time: int) -> int:
        """Return how far windows are complete. If every source is idle, the wall clock completes the last."""
        watermark = progress.watermark
        if progress.has_batch_ended or (progress.idle_duration or 0) >= _TUNING.window_duration + self._lag:
            watermark += _TUNING.window_duration
        return min(watermark, max_event_time + _TUNING.window_duration)

    def close_windows(self, watermark: int) -> None:
        """Evaluate the windows that end by ``watermark``."""
        end_time = watermark - watermark % _TUNING.window_duration
        if end_time <= self._state.closed_until:
            return
        for value_rule in self._value_rules.values():
            if parts := value_rule.state.open_windows:
                complete, remainder = RuleCounts.merge(parts, self._state.closed_until).split_at(end_time)
                parts[:] = [remainder]
                value_rule.process_windows(complete)
        self._state.closed_until = end_time

    def process_feature_metrics(self, tables: Sequence[pa.Table], complete_until: int) -> None:
        """Evaluate the feature pipeline's new rows. A period past ``complete_until`` was cut off."""
        rules = [each for each in self._metric_rules.values() if not each.rule.is_on_label_metric]
        if not (rules and tables):
            return
        table = pa.concat_tables(tables)
        if not len(table):
            return
        end_times = pc.min_max(table["end"].cast(pa.int64())).as_py()
        for metric_rule in rules:
            if metric_rule.state.alarm.start_time is None:
                metric_rule.check_timeout(end_times["min"])
                if metric_rule.rule.metric == "events":
                    # The stream may have started within its first period.
                    metric_rule.state.evaluated_until = end_times["min"]
            metric_rule.process_rows(table, None, complete_until)
            metric_rule.check_timeout(min(end_times["max"], complete_until))

    def process_label_metrics(self, tables: Sequence[pa.Table], now: int | None) -> None:
        """Evaluate the rows that the label pipeline published at ``now``, or with None each at its end."""
        for metric_rule in self._metric_rules.values():
            if metric_rule.rule.is_on_label_metric:
                if now is not None:
                    metric_rule.check_timeout(now)
                for table in tables:
                    metric_rule.process_rows(table, now, MAX_TIMESTAMP if now is None else now)

    def finish(self, time: int) -> None:
        """At the end of the input, evaluate the open windows, and report the rules that never had a value."""
        self.close_windows(MAX_TIMESTAMP)
        for value_rule in self._value_rules.values():
            value_rule.report_unknown_feature(time)
        for metric_rule in self._metric_rules.values() if time > MIN_TIMESTAMP else ():
            metric_rule.report_missing_metric(time)
