"""Advances the label pipeline behind the feature pipeline. Times and durations are integer microseconds."""

import pyarrow as pa

from streamdrift.config import Config
from streamdrift.engine.aggregator_state import AggregatorState
from streamdrift.engine.command_processor import CommandProcessor
from streamdrift.engine.feature_pipeline import FeaturePipeline
from streamdrift.eventtime.label_times import estimate_next_batch_time
from streamdrift.eventtime.watermark_tracker import StreamProgress
from streamdrift.labels.pipeline import LabelPipeline
from streamdrift.retraining.requests import get_incident_retention


def advance_label_pipeline(
    label_pipeline: LabelPipeline,
    feature_pipeline: FeaturePipeline,
    commands: CommandProcessor,
    state: AggregatorState,
    progress: StreamProgress,
    config: Config,
) -> list[pa.Table]:
    """Process the predictions and labels that both watermarks have passed, and return the new metrics."""
    queue = state.label_queue
    spec = feature_pipeline.spec
    max_event_time = state.watermark_tracker.max_event_time
    end_time = event_watermark = feature_pipeline.output_watermark
    is_between_batches = progress.has_batch_ended and state.pane_buffer.closed_until > max_event_time
    if is_between_batches:
        batch_interval = int(spec.burst_factor * spec.pane_duration)
        event_watermark = max(end_time, estimate_next_batch_time(max_event_time, batch_interval))
    for batch in queue.release_labels(event_watermark):
        label_pipeline.add(batch)
    if is_between_batches:
        # No event advances the time, so the labels and the wall clock do.
        idle_time = max_event_time + (progress.idle_duration or 0)
        current_time = max(end_time, idle_time, label_pipeline.state.max_event_time + 1)
        end_time = min(current_time, event_watermark)
    end_time = min(end_time, queue.get_watermark(state.watermark_tracker))
    outage = label_pipeline.state.label_outage
    outage.grace_range = outage.grace_range or queue.write_lags.find_grace_range(end_time)
    metric_tables = apply_label_commands(label_pipeline, commands, end_time)
    metric_tables += label_pipeline.advance(end_time)
    expiry_time = end_time - config.labels.horizon
    queue.evict_write_lags(expiry_time)
    min_resolved_time = end_time - get_incident_retention(config.labels.horizon)
    state.incidents.feature_history.prune_revisions(
        min(label_pipeline.watermark, end_time), min_resolved_time
    )
    return metric_tables


def apply_label_commands(
    label_pipeline: LabelPipeline, commands: CommandProcessor, end_time: int
) -> list[pa.Table]:
    """Advance to each command or expiry up to ``end_time``, apply it, and return the new metrics."""
    metric_tables = []
    for time in commands.iter_due_times("labels", end_time, 1):
        metric_tables += label_pipeline.advance(max(time, label_pipeline.watermark))
        commands.apply_due_commands("labels", time, None)
    return metric_tables
