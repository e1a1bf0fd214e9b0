"""The global aggregation stage: merges partial aggregates, runs both pipelines, and returns their output.

The feature pipeline depends on events alone. The label pipeline runs behind it, and reads its incidents as
of the event time being processed. Neither depends on when ``advance_watermark`` is called.
Times and durations are integer microseconds.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from streamdrift.config import Config
from streamdrift.engine import status_builder
from streamdrift.engine.aggregator_state import AggregatorState
from streamdrift.engine.command_processor import CommandProcessor
from streamdrift.engine.feature_pipeline import FeaturePipeline, FeaturePipelineState
from streamdrift.engine.label_driver import advance_label_pipeline, apply_label_commands
from streamdrift.engine.latest_metrics import update_latest_metrics
from streamdrift.engine.pane_processor import PaneProcessor
from streamdrift.engine.partial_aggregate import PartialAggregate
from streamdrift.engine.pre_aggregator import get_allowed_lateness, summarize_batch
from streamdrift.engine.rebase import keep_baselines
from streamdrift.engine.reference import Reference
from streamdrift.engine.spec import AggregationSpec
from streamdrift.engine.state_redaction import needs_redaction, redact_stored_value
from streamdrift.engine.status import COUNTER_NAMES, AggregatorStatus
from streamdrift.engine.warmup import WarmupFailure
from streamdrift.errors import InputError
from streamdrift.events.batch import EventBatch
from streamdrift.eventtime.lateness import get_watermark_lag
from streamdrift.eventtime.sources import is_label_source
from streamdrift.eventtime.watermark_tracker import StreamProgress
from streamdrift.incidents import blocked_input
from streamdrift.incidents.commands import Clock, Command
from streamdrift.incidents.finding import FindingChange
from streamdrift.incidents.grouping import FindingGrouper
from streamdrift.incidents.manager import IncidentManager
from streamdrift.incidents.messages import Message
from streamdrift.incidents.metrics import METRICS_SCHEMA
from streamdrift.incidents.rebase_scope import select_kept_features
from streamdrift.labels.batches import build_label_batch
from streamdrift.labels.pipeline import LabelPipeline
from streamdrift.labels.rebase import inherit_covariates
from streamdrift.rules.monitor import RuleMonitor
from streamdrift.rules.tuning import RULE_TUNING
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP, MINUTE

# Event time, beyond the allowed lateness, for every pre-aggregator to receive a new spec.
_SPEC_PROPAGATION_DELAY = 5 * MINUTE
_EMPTY_METRICS = METRICS_SCHEMA.empty_table()


@dataclass(frozen=True)
class AggregatorOutput:
    """What is to be published since the previous output."""

    messages: list[Message]
    metrics: pa.Table
    new_specs: list[AggregationSpec]  # every pre-aggregator must receive these


class Aggregator:
    """Turns the partial aggregates of all sources into messages and metrics.

    ``state`` restores a checkpoint. ``warmup_duration`` overrides the config's and the checkpoint's.
    ``file_names`` are those that the positions of a replay's events refer to.
    """

    def __init__(
        self,
        config: Config,
        state: AggregatorState | None = None,
        *,
        warmup_duration: int | None = None,
        file_names: Sequence[str] = (),
    ) -> None:
        state = state or AggregatorState()
        if needs_redaction(state.specs, config):
            state = redact_stored_value(state, state.specs, config)
            state.unpublished_spec_count = len(state.specs)  # replaces the published ones
        state.warmup_buffer.mask_records(config)
        state.warmup_duration = warmup_duration or config.reference.warmup or state.warmup_duration
        self._config = config
        self._state = state
        self._incidents = IncidentManager(config, state.incidents)
        self._grouper = FindingGrouper(state.finding_grouper, self._incidents)
        self._label_pipeline = LabelPipeline(config, self._incidents, state.label_pipeline)
        self._rules = RuleMonitor(config, state.rules, self._incidents, state.warmup_duration, file_names)
        if config.has_label_metric_rules:
            self._label_pipeline.metric_listener = self._rules.process_label_metrics
        self.commands = CommandProcessor(state.commands, self._incidents, self._grouper, self._label_pipeline)
        self._panes = PaneProcessor(
            config,
            state,
            self._incidents,
            self._grouper,
            self._label_pipeline,
            self._rules,
            self.commands,
            file_names,
        )
        while state.migrated_labels:
            self._add_records("labels", state.migrated_labels.pop(0).to_events())

    @property
    def state(self) -> AggregatorState:
        """The state to checkpoint. Read it after ``advance_watermark``, when no output is queued."""
        self._panes.save_state()
        self._state.label_pipeline = self._label_pipeline.state
        return self._state

    @property
    def specs(self) -> list[AggregationSpec]:
        """The active spec, then the scheduled ones."""
        return self._state.specs

    @property
    def _feature_pipeline(self) -> FeaturePipeline | None:
        return self._panes.feature_pipeline

    def get_lateness(self) -> int:
        """Return how far behind the latest events panes currently close."""
        min_lateness = get_allowed_lateness(self._config, self.specs[0] if self.specs else None)
        return max(min_lateness, self._panes.scheduler.wait + get_watermark_lag(self._config))

    @property
    def max_event_time(self) -> int:
        """The latest valid event time of all sources, or ``MIN_TIMESTAMP`` before the first event."""
        return self._state.watermark_tracker.max_event_time

    def schedule_reference(
        self,
        reference: Reference,
        effective_from: int | None = None,
        *,
        backlog_end_time: int = MIN_TIMESTAMP,
        kept_features: Collection[str] | None = None,
    ) -> None:
        """Schedule ``reference``. The first applies to all events, and a later one from ``effective_from``.

        The default is the earliest safe time. That is after ``backlog_end_time``, because a pre-aggregator
        could process the whole backlog under the previous spec before it receives the new one.
        ``kept_features`` keep their baseline. By default they are those under an open fault.
        """
        state = self._state
        if state.specs and state.specs[-1].id == reference.id:
            return
        reference = redact_stored_value(reference, [reference.spec], self._config)
        start_time = self._compute_activation_time(reference.spec, effective_from, backlog_end_time)
        if kept_features is None:
            kept_features = select_kept_features(self._incidents.list_open_incidents())
        if kept_features and (previous_reference := self._get_latest_reference()):
            reference = keep_baselines(reference, previous_reference, kept_features, self._config)
            state.rebase.kept_features[start_time] = tuple(kept_features)
        spec = replace(reference.spec, effective_from=start_time)
        if state.specs:
            previous = state.specs[-1]
            label_spec = inherit_covariates(
                spec.label_spec,
                spec.feature_layout,
                reference.label_baseline,
                previous.label_spec,
                previous.feature_layout,
            )
            spec = replace(spec, label_spec=label_spec)
        reference = replace(reference, spec=spec)
        self._label_pipeline.schedule_reference(spec.label_spec, reference.label_baseline, start_time, None)
        if self._feature_pipeline:
            state.pending_references.append(reference)
        else:
            self._panes.start_feature_pipeline(FeaturePipelineState.from_reference(reference))
        self._publish_spec(spec, state.watermark_tracker.max_event_time)

    def submit_command(
        self, command: Command, default_time: int | None = None
    ) -> tuple[Command, list[Message]]:
        """Apply ``command`` now. Return it with its times, and its messages. Raises ``CommandError``.

        A silence lasts from the current event time, or from ``default_time`` before the first event.
        """
        state = self._state
        idle_duration = state.watermark_tracker.get_idle_duration() or 0
        now = self.max_event_time + idle_duration if self.max_event_time > MIN_TIMESTAMP else default_time
        times: dict[Clock, int] = {
            "features": state.pane_buffer.closed_until,
            "labels": self._label_pipeline.watermark,
            "rules": state.rules.closed_until,
        }
        applied = self.commands.submit_command(command, self._feature_pipeline, times, now)
        return applied, self._incidents.drain_messages()

    def register_sources(self, sources: Iterable[str]) -> None:
        """Declare all sources. The watermark waits for each one that is neither idle nor ended."""
        self._state.watermark_tracker.register_sources(sources)

    def end_source(self, source: str) -> None:
        """Declare that ``source`` has no more records."""
        self._state.watermark_tracker.end_source(source)

    def report_missed_records(self, source: str, end_time: int) -> None:
        """Declare that ``source`` lost its records from its watermark to ``end_time``: no volume is known."""
        progress = self._state.watermark_tracker.progress_by_source.get(source)
        if self._feature_pipeline and progress and not is_label_source(source):
            start_time = min(progress.watermark, end_time)
            self._feature_pipeline.volume_monitor.suppress_interval(start_time, end_time)

    def report_blocked_inputs(self, inputs: Sequence[blocked_input.BlockedInput], now: int) -> list[Message]:
        """Declare all inputs that cannot be read at wall-clock time ``now``, and return the messages."""
        blocked_input.update_incidents(self._incidents, inputs, now)
        return self._incidents.drain_messages()

    def add_partial_aggregate(self, aggregate: PartialAggregate) -> None:
        """Buffer ``aggregate`` and record its source's progress. No pane closes here."""
        state = self._state
        source = aggregate.source
        state.watermark_tracker.update_source(aggregate.to_progress_update())
        for name, count in aggregate.counters.items():
            state.increment_counter(name, count)
        for dropped_counts in aggregate.dropped_counts:
            is_idle = source in state.watermark_tracker.idle_sources
            state.pane_buffer.add_dropped_counts(dropped_counts, is_source_idle=is_idle)
        self._rules.add_counts(aggregate.rule_counts)
        if aggregate.write_lags:
            state.label_queue.add_write_lags(aggregate.write_lags)
        label_batches = [state.label_queue.add_batch(source, batch) for batch in aggregate.label_batches]
        self._panes.buffer_batches(aggregate.batch_summaries, label_batches)
        if aggregate.delayed_events:
            self._panes.scheduler.delayed_events.add_batch(aggregate.delayed_events)
        if aggregate.serialized_records:
            self._add_records(source, EventBatch.from_bytes(aggregate.serialized_records))
        if not state.specs and (count := state.label_queue.trim_to_size(self._config.labels.max_waiting)):
            state.increment_counter("unlearnt_labels", count)

    def compact_panes(self) -> None:
        """Bound the memory of open panes, when many aggregates arrive between two watermark advances."""
        self._state.pane_buffer.compact_panes(self._state.specs)
        self._panes.scheduler.delayed_panes.compact_panes(self._state.specs)

    def advance_watermark(self) -> AggregatorOutput:
        """Close every pane that the watermark has passed, run the detection, and return the output."""
        state = self._state
        tracker = state.watermark_tracker
        state.stall_detector.check_sources(
            tracker, self._feature_pipeline, self._grouper, state.pane_buffer, self._incidents
        )
        progress = tracker.get_event_progress(get_watermark_lag(self._config))
        self._rules.apply_config(self.max_event_time)
        self._advance_rules(self._rules.get_watermark(progress, self.max_event_time))
        self._run_feature_pipeline(progress)
        self.compact_panes()
        if self._feature_pipeline and self._feature_pipeline.output_watermark > MIN_TIMESTAMP:
            self._add_label_metrics(
                advance_label_pipeline(
                    self._label_pipeline, self._feature_pipeline, self.commands, state, progress, self._config
                )
            )
        return self._drain_output()

    def finish(self) -> AggregatorOutput:
        """Close all panes at the end of the input. Raise ``InputError`` if the last warm-up failed."""
        state = self._state
        if self._feature_pipeline:
            state.stall_detector.check_last_pane(
                state.watermark_tracker, self._feature_pipeline, state.pane_buffer, self._incidents
            )
            # Only events from clocks that are ahead lie past this time, so their volume says nothing.
            max_event_time = state.watermark_tracker.max_event_time
            self._feature_pipeline.volume_monitor.suppress_interval(max_event_time, MAX_TIMESTAMP)
        self._run_feature_pipeline(StreamProgress(MAX_TIMESTAMP, is_complete=True))
        if state.warmup_failure:
            raise InputError(state.warmup_failure.reason)
        if self._feature_pipeline:
            tables = self._feature_pipeline.flush_metrics()
            self._rules.process_feature_metrics(tables, self._feature_pipeline.output_watermark)
            self._panes.metric_tables += tables
            self._panes.buffer_batches((), state.label_queue.release_labels(MAX_TIMESTAMP))
            end_time = max(
                self._feature_pipeline.output_watermark, self._label_pipeline.state.max_event_time + 1
            )
            self._add_label_metrics(apply_label_commands(self._label_pipeline, self.commands, end_time))
            self._add_label_metrics(self._label_pipeline.finish())
        self._advance_rules(self.max_event_time + RULE_TUNING.window_duration)
        self._rules.finish(self.max_event_time)
        return self._drain_output()

    def get_status(self) -> AggregatorStatus:
        """Return the current phase, progress, counters and open incidents."""
        state = self._state
        status = status_builder.build_base_status(
            state.watermark_tracker, self._collect_counters(), self._incidents.list_open_incidents()
        )
        commands_in_force = self.commands.list_commands_in_force(self._feature_pipeline)
        status = replace(
            status, latest_metrics=state.latest_metrics, commands_in_force=tuple(commands_in_force)
        )
        if self._feature_pipeline is None:
            return status_builder.add_buffering_progress(
                status, state.warmup_buffer, state.warmup_duration, self._config
            )
        return status_builder.add_pipeline_status(
            status, self._feature_pipeline, self._label_pipeline, state.pane_buffer, self._config
        )

    def _add_records(self, source: str, records: EventBatch) -> None:
        """Add the records of a pre-aggregator that had no spec. Only in format 1 can they be labels."""
        state = self._state
        if is_label_source(source):
            if batch := build_label_batch(records):
                self._label_pipeline.add(state.label_queue.add_batch(source, batch))
        elif state.specs:
            self._panes.buffer_batches(*summarize_batch(state.specs, records, self._config))
        else:
            state.warmup_buffer.add_events(records, self._config)

    def _collect_counters(self) -> dict[str, int]:
        state = self._state
        counters = dict.fromkeys(COUNTER_NAMES, 0) | self._label_pipeline.get_counters() | state.counters
        for cause, count in state.warmup_buffer.dropped_counts.items():
            counters[cause] = counters.get(cause, 0) + count
        counters["duplicates"] = round(state.estimated_duplicate_count)
        return counters

    def _get_latest_reference(self) -> Reference | None:
        if self._state.pending_references:
            return self._state.pending_references[-1]
        return self._feature_pipeline.build_reference() if self._feature_pipeline else None

    def _compute_activation_time(
        self, spec: AggregationSpec, requested_time: int | None, backlog_end_time: int
    ) -> int:
        """Return the time from which ``spec`` applies: an open pane's start under it and its predecessor."""
        state = self._state
        if not state.specs:
            return MIN_TIMESTAMP
        previous_spec = state.specs[-1]
        if requested_time is None:
            latest_time = max(state.watermark_tracker.max_event_time, backlog_end_time)
            lateness = get_allowed_lateness(self._config, previous_spec)
            requested_time = latest_time + lateness + _SPEC_PROPAGATION_DELAY
        min_time = max(requested_time, state.pane_buffer.closed_until, previous_spec.effective_from + 1, 0)
        alignment = math.lcm(previous_spec.pane_duration, spec.pane_duration)
        return min_time + -min_time % alignment

    def _publish_spec(self, spec: AggregationSpec, time: int) -> None:
        """Queue ``spec`` for the output, and summarize the records that were buffered for lack of a spec."""
        state = self._state
        if state.warmup_failure:
            self._grouper.apply_changes(time, [FindingChange(time, state.warmup_failure.finding, "cleared")])
            state.warmup_failure = None
        state.specs.append(spec)
        state.unpublished_spec_count += 1
        for events in state.warmup_buffer.drain_events():
            self._panes.buffer_batches(*summarize_batch([spec], events, self._config))

    def _try_start_warmup(self, event_watermark: int) -> None:
        """Fit a spec to the buffered records if they suffice. A failed fit is retried on the next records."""
        state = self._state
        while True:
            result = state.warmup_buffer.try_fit_spec(
                event_watermark,
                state.warmup_duration,
                self._config,
                self._panes.scheduler.delayed_events,
            )
            if not isinstance(result, WarmupFailure):
                break
            if not state.warmup_failure:
                change = FindingChange(result.end_time, result.finding, "raised")
                self._grouper.apply_changes(change.time, [change])
            state.warmup_failure = result
            state.label_queue.discard_labels_before(result.end_time)
        if result is None:
            return
        spec = result.spec
        self._panes.start_feature_pipeline(
            FeaturePipelineState.from_warmup(spec, result.start_time, result.end_time)
        )
        self._label_pipeline.schedule_reference(spec.label_spec, None, MIN_TIMESTAMP, result.end_time)
        self._publish_spec(spec, result.sample_end_time)

    def _run_feature_pipeline(self, progress: StreamProgress) -> None:
        """Start the pipeline if a warm-up allows it, and advance it to ``progress``."""
        state = self._state
        if not (self._feature_pipeline or self._config.reference.path):
            self._try_start_warmup(progress.watermark)
        delayed_events = self._panes.scheduler.delayed_events
        if self._feature_pipeline:
            self._panes.advance_watermark(self._feature_pipeline, progress)
        elif delayed_events.is_full:
            state.increment_counter("unlearnt", len(delayed_events.pop_events_before(MAX_TIMESTAMP)[1]))

    def _add_label_metrics(self, tables: list[pa.Table]) -> None:
        self._panes.metric_tables += tables
        self._state.latest_metrics = update_latest_metrics(self._state.latest_metrics, tables)

    def _advance_rules(self, watermark: int) -> None:
        """Evaluate the rules on values up to ``watermark``, stopping at each command or expiry."""
        for time in self.commands.iter_due_times("rules", watermark, RULE_TUNING.window_duration):
            self._rules.close_windows(time)
            self.commands.apply_due_commands("rules", time, None)
        self._rules.close_windows(watermark)

    def _drain_output(self) -> AggregatorOutput:
        state = self._state
        new_specs = state.specs[max(len(state.specs) - state.unpublished_spec_count, 0) :]
        state.unpublished_spec_count = 0
        metrics = pa.concat_tables(self._panes.metric_tables or [_EMPTY_METRICS])
        self._panes.metric_tables = []
        return AggregatorOutput(self._incidents.drain_messages(), metrics, new_specs)
