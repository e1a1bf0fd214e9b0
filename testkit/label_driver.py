"""Runs the label pipeline alone, which is several times faster than running the whole engine."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from streamdrift.arrays import CodeArray
from streamdrift.config import Config
from streamdrift.events.batch import EventBatch
from streamdrift.events.decoder import EventDecoder
from streamdrift.events.schema import infer_schema
from streamdrift.incidents.history import IncidentHistory
from streamdrift.incidents.manager import IncidentManager, IncidentManagerState
from streamdrift.incidents.messages import INCIDENT_OPENED, RETRAIN_REQUESTED, Message
from streamdrift.incidents.metrics import METRICS_SCHEMA
from streamdrift.labels.baseline.fitting import fit_label_baseline
from streamdrift.labels.baseline.model_baseline import LabelBaseline
from streamdrift.labels.batches import LabelBatch, LabelSpec, build_event_batch, build_label_batch
from streamdrift.labels.covariates import Covariates
from streamdrift.labels.pipeline import LabelPipeline
from streamdrift.labels.task import infer_task
from streamdrift.labels.training_sample import list_sampled_series
from streamdrift.reference.layout_fitting import fit_layout
from streamdrift.sketches.binning import bin_columns
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.times import MIN_TIMESTAMP, SECOND
from testkit.engine_driver import decode_table

_EVENTS_PER_PANE = 25
_EVENTS_PER_PERIOD = 2000


@dataclass(frozen=True)
class LabelRunResult:
    messages: list[Message]
    metrics: pa.Table
    pipeline: LabelPipeline

    @property
    def opened_messages(self) -> list[Message]:
        return [message for message in self.messages if message.type == INCIDENT_OPENED]

    @property
    def retrain_requests(self) -> list[dict[str, Any]]:
        return [message.data for message in self.messages if message.type == RETRAIN_REQUESTED]

    @property
    def incidents(self) -> list[dict[str, Any]]:
        """The last revision of each incident."""
        revisions = (message for message in self.messages if message.type != RETRAIN_REQUESTED)
        return list({message.subject: message.data for message in revisions}.values())

    def get_metric_rows(self, metric: str, segment: str | None = None) -> list[dict[str, Any]]:
        rows = self.metrics.to_pylist()
        return [row for row in rows if row["metric"] == metric and row["segment"] == segment]


@dataclass(frozen=True)
class LabelRunInput:
    """What the engine would pass to the label pipeline. It has a ``baseline`` or a ``warmup_end_time``."""

    setup: LabelSpec
    layout: SummaryLayout
    baseline: LabelBaseline | None
    warmup_end_time: int | None
    row_batches: list[LabelBatch]

    def create_pipeline(self, config: Config, history: IncidentHistory | None = None) -> LabelPipeline:
        """Create an empty pipeline. ``history`` substitutes for the incidents of the feature pipeline."""
        state = IncidentManagerState(feature_history=history or IncidentHistory())
        pipeline = LabelPipeline(config, IncidentManager(config, state))
        pipeline.schedule_reference(self.setup, self.baseline, MIN_TIMESTAMP, self.warmup_end_time)
        return pipeline


def compute_bin_codes(layout: SummaryLayout, events: EventBatch) -> CodeArray:
    """Return the bin codes [series, row], which the pre-aggregator computes when it summarizes features."""
    return bin_columns(layout.encoders, layout.series, events.get_feature, len(events)).codes


def prepare_label_input(
    config: Config,
    events: pa.Table,
    labels: pa.Table | None = None,
    *,
    reference: pa.Table | None = None,
    warmup_end_time: int | None = None,
) -> LabelRunInput:
    """Decode the tables and fit the spec on ``reference``, or on the events before ``warmup_end_time``."""
    decoded_events = decode_table(events, config)
    decoded_labels = EventDecoder(config, "labels").decode_table(labels, None).events if labels else None
    warmup_labels = None
    if reference:
        reference_events = decode_table(reference, config)
    else:
        assert warmup_end_time is not None, "pass either reference or warmup_end_time"
        reference_events = decoded_events.take(decoded_events.time < warmup_end_time)
        if decoded_labels:
            warmup_labels = decoded_labels.take(decoded_labels.time < warmup_end_time)

    features = infer_schema(reference_events, config).features
    layout = fit_layout(features, reference_events.get_feature, len(reference_events))
    task = infer_task(reference_events, warmup_labels, config)
    segments = tuple(tuple(sorted(_list_segments(reference_events, name))) for name in config.fields.segments)
    events_per_second = len(reference_events) * SECOND / np.ptp(reference_events.time)
    pane_duration = int(_EVENTS_PER_PANE / events_per_second * SECOND)
    period_duration = int(_EVENTS_PER_PERIOD / events_per_second) * SECOND
    covariates = Covariates.from_sample(layout, task, reference_events)
    spec = LabelSpec(
        task,
        segments,
        pane_duration,
        period_duration,
        events_per_second,
        True,
        covariates,
        list_sampled_series(layout),
    )

    def build_rows(batch: EventBatch) -> LabelBatch | None:
        # Axes: [segment field, row].
        segment_codes = np.zeros((len(segments), len(batch)), np.uint8)
        for index, name in enumerate(config.fields.segments):
            code_mapping = np.array(
                [segments[index].index(segment) for segment in _list_segments(batch, name)]
            )
            segment_codes[index] = code_mapping[batch.get_feature(name).to_categories().codes]
        return build_event_batch(batch, segment_codes, compute_bin_codes(layout, batch), spec, config)

    baseline = None
    if reference:
        baseline = fit_label_baseline(filter(None, [build_rows(reference_events)]), spec, config)
    row_batches = [build_rows(decoded_events)]
    if decoded_labels:
        row_batches.append(build_label_batch(decoded_labels))
    return LabelRunInput(spec, layout, baseline, warmup_end_time, list(filter(None, row_batches)))


def run_label_pipeline(
    config: Config, run_input: LabelRunInput, history: IncidentHistory | None = None
) -> LabelRunResult:
    """Process all of ``run_input`` and finish the stream. See ``create_pipeline`` for ``history``."""
    pipeline = run_input.create_pipeline(config, history)
    for batch in run_input.row_batches:
        pipeline.add(batch)
    metrics = pa.concat_tables([METRICS_SCHEMA.empty_table(), *pipeline.finish()])
    return LabelRunResult(pipeline.incidents.drain_messages(), metrics, pipeline)


def _list_segments(events: EventBatch, field_name: str) -> list[str]:
    """Return ``field=value`` for each category of a field, in the order of its codes."""
    categories = events.get_feature(field_name).to_categories()
    return [f"{field_name}={value}" for value in categories.values.to_pylist()]
