"""Fits a reference to events that can be read twice, such as a file or a time range of a topic."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from streamdrift.arrays import FloatArray
from streamdrift.config import Config
from streamdrift.engine.batch_summary import summarize_events
from streamdrift.engine.feature_pipeline import FeaturePipeline, FeaturePipelineState
from streamdrift.engine.pane_buffer import PaneBuffer
from streamdrift.engine.reference import Reference
from streamdrift.engine.spec import (
    MAX_SAMPLE_BYTES,
    MIN_REFERENCE_EVENTS,
    AggregationSpec,
    compute_sample_size,
    estimate_event_rate,
    fit_spec,
)
from streamdrift.errors import InputError
from streamdrift.events.batch import EventBatch
from streamdrift.events.masking import mask_values, measure_row_bytes
from streamdrift.eventtime.periods import is_outside_periods
from streamdrift.incidents.muting import MuteSchedule
from streamdrift.labels.baseline.fitting import fit_label_baseline
from streamdrift.labels.batches import LabelBatch
from streamdrift.serialization.content_ids import compute_content_id
from streamdrift.times import MAX_TIMESTAMP

# The sample may be this many times a warm-up's, because it is never checkpointed.
_SAMPLE_SIZE_FACTOR = 2
# The sampling rate is multiplied by this whenever the sample exceeds its maximum size.
_SAMPLING_RATE_DECAY = 0.7


def fit_reference(
    read_batches: Callable[[], Iterable[EventBatch]], config: Config, *, has_timestamps: bool = True
) -> Reference:
    """Return the reference of the events that each call of ``read_batches`` yields in time order.

    The first pass fits the spec to a sample. The second fits the null models and the label baseline.
    Raise ``InputError`` if there are too few events, or no feature can be monitored.
    """
    excluded_periods = config.reference.exclude if has_timestamps else ()

    def read_included_batches() -> Iterator[EventBatch]:
        for batch in read_batches():
            is_included = is_outside_periods(batch.time, excluded_periods)
            if is_included.any():
                yield batch if is_included.all() else batch.take(is_included)

    sample, event_count = _sample_events(read_included_batches(), config)
    if event_count < MIN_REFERENCE_EVENTS:
        raise InputError(
            f"the reference has {event_count:,} usable events; it needs at least {MIN_REFERENCE_EVENTS}"
        )
    events_per_second = estimate_event_rate(sample.time) * event_count / len(sample)
    spec = fit_spec(sample, None, events_per_second, has_timestamps, config)

    pipeline_state = FeaturePipelineState.from_warmup(spec, int(sample.time[0]), MAX_TIMESTAMP)
    pipeline = FeaturePipeline(config, pipeline_state, MuteSchedule())
    label_batches = _run_feature_pipeline(spec, pipeline, read_included_batches(), config)
    label_baseline = fit_label_baseline(label_batches, spec.label_spec, config)
    # The label baseline may stop reading early, but the feature pipeline needs every batch.
    for _ in label_batches:
        pass

    feature_model = pipeline.feature_monitor.fit_null_model()
    if feature_model is None:
        raise InputError("the reference has too few events with features")
    prediction_models = {
        version: null_model
        for version, monitor in sorted(pipeline.prediction_monitors.monitors.items())
        if (null_model := monitor.fit_null_model())
    }
    volume_model = pipeline.volume_monitor.fit_model() if has_timestamps else None
    reference_id = compute_content_id(
        spec.feature_layout.series,
        spec.label_spec.task,
        feature_model.summary,
        feature_model.start_time,
        spec.time_zone,
        label_baseline,
        [null_model.summary for null_model in prediction_models.values()],
    )
    seed_sample = pipeline.sample_store.create_seed(pipeline.output_watermark)
    return Reference(
        replace(spec, id=reference_id),
        feature_model,
        prediction_models,
        volume_model,
        label_baseline,
        seed_sample,
    )


def _sample_events(batches: Iterable[EventBatch], config: Config) -> tuple[EventBatch, int]:
    """Return a masked uniform sample, bounded in events and in bytes, and the total number of events.

    This is Bernoulli sampling with a decreasing rate. A row's random key depends only on its index in the
    stream, and the row is kept while its key is below the rate.
    """
    rng = np.random.default_rng(0)
    parts: list[tuple[EventBatch, FloatArray]] = []  # sampled events, and their keys
    part_bytes: list[int] = []
    sampling_rate = 1.0
    event_count = 0
    max_size = 0  # unknown until there are enough events to measure their width
    for batch in batches:
        keys = rng.random(len(batch))
        parts.append((mask_values(batch.take(keys < sampling_rate), config), keys[keys < sampling_rate]))
        part_bytes.append(int(measure_row_bytes(parts[-1][0]).sum()))
        event_count += len(batch)
        if not max_size and event_count >= MIN_REFERENCE_EVENTS:
            first_events = EventBatch.concat(events for events, _ in parts).slice(0, MIN_REFERENCE_EVENTS)
            max_size = _SAMPLE_SIZE_FACTOR * compute_sample_size(first_events)
        while max_size and _is_sample_too_large(
            sum(len(keys) for _, keys in parts), sum(part_bytes), max_size
        ):
            sampling_rate *= _SAMPLING_RATE_DECAY
            parts = [
                (events.take(keys < sampling_rate), keys[keys < sampling_rate]) for events, keys in parts
            ]
            part_bytes = [int(measure_row_bytes(events).sum()) for events, _ in parts]
    return EventBatch.concat(events for events, _ in parts), event_count


def _is_sample_too_large(event_count: int, byte_count: int, max_event_count: int) -> bool:
    has_excess_bytes = byte_count > _SAMPLE_SIZE_FACTOR * MAX_SAMPLE_BYTES
    return event_count > max_event_count or (has_excess_bytes and event_count > 2 * MIN_REFERENCE_EVENTS)


def _run_feature_pipeline(
    spec: AggregationSpec, pipeline: FeaturePipeline, batches: Iterable[EventBatch], config: Config
) -> Iterator[LabelBatch]:
    """Pass ``batches`` through ``pipeline`` lazily, and yield their rows for the label baseline."""
    pane_buffer = PaneBuffer()
    for batch in batches:
        summary, label_batch = summarize_events(spec, batch, config)
        pane_buffer.add_batch_summary(summary)
        last_pane_start = int(batch.time[-1] - batch.time[-1] % spec.pane_duration)
        pipeline.process_panes(*pane_buffer.close_panes(last_pane_start))
        if label_batch:
            yield label_batch
    pipeline.process_panes(*pane_buffer.close_panes(MAX_TIMESTAMP))
