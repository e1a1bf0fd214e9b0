"""Builds an ``AggregatorStatus`` from the aggregator's components, without changing them."""

from collections.abc import Iterable
from dataclasses import replace

from streamdrift.config import Config
from streamdrift.engine.feature_pipeline import FeaturePipeline
from streamdrift.engine.pane_buffer import PaneBuffer
from streamdrift.engine.status import AggregatorStatus
from streamdrift.engine.status_warnings import collect_warnings
from streamdrift.engine.warmup import WarmupBuffer
from streamdrift.eventtime.watermark_tracker import WatermarkTracker
from streamdrift.incidents.incident import Incident
from streamdrift.labels.pipeline import LabelPipeline
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP

# Events that must have been tested before a monitor without incidents counts as healthy.
_MIN_TESTED_EVENTS = 100
# A progress of 1 is reserved for a warm-up that has ended.
_MAX_INCOMPLETE_PROGRESS = 0.99


def build_base_status(
    tracker: WatermarkTracker, counters: dict[str, int], open_incidents: Iterable[Incident]
) -> AggregatorStatus:
    """Return a status with the fields that are known in every phase."""
    return AggregatorStatus(
        max_event_time=_to_optional_time(tracker.max_event_time),
        slowest_partition=tracker.get_slowest_source(is_label_stream=False),
        idle_sources=tracker.idle_sources,
        counters=counters,
        open_incidents=tuple(open_incidents),
    )


def add_buffering_progress(
    status: AggregatorStatus, warmup_buffer: WarmupBuffer, warmup_duration: int, config: Config
) -> AggregatorStatus:
    """Return ``status`` with the progress of a warm-up that has no spec yet."""
    times = warmup_buffer.get_eligible_times(MAX_TIMESTAMP, warmup_duration, config)
    if not len(times) or status.max_event_time is None:
        return status
    return replace(
        status, warmup_progress=_compute_progress(times[0], warmup_duration, status.max_event_time)
    )


def add_pipeline_status(
    status: AggregatorStatus,
    feature_pipeline: FeaturePipeline,
    label_pipeline: LabelPipeline,
    pane_buffer: PaneBuffer,
    config: Config,
) -> AggregatorStatus:
    """Return ``status`` with the phase, reference, watermarks, warnings and scores of running pipelines."""
    spec = feature_pipeline.spec
    status = replace(
        status,
        reference_id=spec.id,
        warnings=(
            *collect_warnings(feature_pipeline, pane_buffer, config),
            *label_pipeline.collect_warnings(),
        ),
        monitored_features=tuple(feature.name for feature in spec.schema.features),
        unmonitored_features=dict(spec.schema.excluded_features),
        feature_watermark=_to_optional_time(feature_pipeline.output_watermark),
        label_watermark=_to_optional_time(label_pipeline.watermark),
    )
    feature_monitor = feature_pipeline.feature_monitor
    null_model = feature_monitor.null_model
    if null_model is None or feature_monitor.detector is None:
        start_time, end_time = feature_pipeline.warmup_range or (MIN_TIMESTAMP, MAX_TIMESTAMP)
        progress = _compute_progress(start_time, end_time - start_time, status.max_event_time or start_time)
        return replace(status, warmup_progress=progress)

    drift_scores = feature_monitor.drift_scores
    for prediction_monitor in feature_pipeline.prediction_monitors.monitors.values():
        drift_scores |= prediction_monitor.drift_scores
    return replace(
        status,
        phase="watching"
        if feature_monitor.detector.event_count >= _MIN_TESTED_EVENTS
        else "insufficient_data",
        warmup_progress=1.0,
        reference_start_time=null_model.start_time if null_model.has_timestamps else None,
        reference_end_time=null_model.end_time if null_model.has_timestamps else None,
        reference_event_count=null_model.event_count,
        drift_scores=drift_scores,
    )


def _to_optional_time(time: int) -> int | None:
    """Return ``None`` for a sentinel, even one that was rounded or offset by a duration."""
    return int(time) if MIN_TIMESTAMP // 2 < time < MAX_TIMESTAMP // 2 else None


def _compute_progress(start_time: int, duration: int, current_time: int) -> float:
    elapsed_fraction = (int(current_time) - int(start_time)) / duration
    return round(min(max(elapsed_fraction, 0.0), _MAX_INCOMPLETE_PROGRESS), 4)
