"""Builds the compact batches of predictions and labels that a pre-aggregator sends to the label pipeline."""

from dataclasses import dataclass, field

import numpy as np

from streamdrift.arrays import AnyArray, CodeArray, IntArray
from streamdrift.config import Config
from streamdrift.events.batch import EventBatch
from streamdrift.labels.covariates import Covariates
from streamdrift.labels.encoding import UNNAMED_CODE, NamesByCode, hash_names
from streamdrift.labels.extraction import extract_labeled_predictions, extract_labels
from streamdrift.labels.tables import LabeledPredictions, Labels
from streamdrift.labels.task import PredictionTask
from streamdrift.labels.training_sample import (
    SampledPredictions,
    SampledSeries,
    compute_max_sample_hash,
    sample_predictions,
)
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import LabelBatchV2, LabelSpecV2

MAX_ID_HASH = 2**64 - 1

# If ``labels.max_waiting`` is less than this many seconds of events, the pre-aggregators sample by id.
_MIN_RETENTION_SECONDS = 600
_SEGMENT_CODE_COUNT = 256  # a pre-aggregator's segment code is one byte


@stored_as(LabelSpecV2)
@dataclass(frozen=True)
class LabelSpec:
    """The label pipeline's parameters that derive from a reference. Durations are in microseconds."""

    task: PredictionTask
    segment_names: tuple[tuple[str, ...], ...]  # [segment field, segment code], such as "region=north"
    pane_duration: int
    period_duration: int  # of the performance metrics
    events_per_second: float
    has_timestamps: bool  # whether the reference had any
    covariates: Covariates
    sampled_series: tuple[SampledSeries, ...] = ()  # the features of the training sample
    # A segment's code is the hash of its name. One that was redacted after the fit keeps its code.
    renamed_segment_codes: dict[str, int] = field(default_factory=dict)


@stored_as(LabelBatchV2)
@dataclass(frozen=True)
class LabelBatch:
    events: LabeledPredictions | None  # with their inline labels, if any
    labels: Labels | None
    names_by_code: dict[int, str]  # decodes the name codes in both tables
    unusable_count: int = 0  # labels that were dropped for having no id or no value
    record_times: IntArray | None = None  # [row of labels] Kafka's record timestamps, if the source has them
    sample: SampledPredictions | None = None  # the part of ``events`` that is in the training sample


def should_send_all_events(spec: LabelSpec, config: Config) -> bool:
    """Return whether labels are expected. If not, only events with an inline label are sent."""
    return config.has_separate_labels or spec.task.is_labeled or bool(config.labels.negative_after)


def compute_max_id_hash(spec: LabelSpec, config: Config) -> int:
    """Return the largest id hash that the pre-aggregators send."""
    sampling_rate = config.labels.max_waiting / max(spec.events_per_second * _MIN_RETENTION_SECONDS, 1)
    return MAX_ID_HASH if sampling_rate >= 1 else int(sampling_rate * MAX_ID_HASH)


def build_event_batch(
    events: EventBatch, segment_codes: CodeArray, bin_codes: CodeArray | None, spec: LabelSpec, config: Config
) -> LabelBatch | None:
    """Return the sampled predictions of ``events``, or ``None`` if the label pipeline needs none of them.

    ``segment_codes`` is [segment field, row]. ``bin_codes`` is [series, row], or ``None`` without features.
    """
    send_all_events = should_send_all_events(spec, config)
    if not len(events) or not (send_all_events or events.label.is_present().any()):
        return None
    names_by_code: NamesByCode = {}
    rows = extract_labeled_predictions(
        events,
        _encode_segments(segment_codes, spec, len(events), names_by_code),
        names_by_code,
        spec.task.probability_keys if spec.task.output_type != "none" else None,
        covariates=spec.covariates.encode_scores(bin_codes, len(events)),
        has_challenger=config.fields.challenger is not None,
    )
    is_needed = ~np.isnan(rows.label)
    if send_all_events:
        is_needed |= (rows.id != 0) | ~np.isnan(rows.value) | rows.probabilities.any(axis=1)
    is_sampled = rows.id <= compute_max_id_hash(spec, config)
    sample = None
    if spec.sampled_series and bin_codes is not None:
        sample = sample_predictions(
            rows,
            bin_codes[: len(spec.sampled_series)],
            compute_max_sample_hash(spec.events_per_second),
            # Without an id, a negative outcome would never reach its row.
            keep_unidentified=not config.labels.negative_after,
        )
    return LabelBatch(rows.filter_rows(is_needed & is_sampled), None, names_by_code, sample=sample)


def build_label_batch(
    labels: EventBatch, max_id_hash: int = MAX_ID_HASH, record_times: IntArray | None = None
) -> LabelBatch | None:
    """Return the ``labels`` that have a value and an id up to ``max_id_hash``, or ``None`` if given none."""
    if not len(labels):
        return None
    names_by_code: NamesByCode = {}
    rows = extract_labels(labels, names_by_code)
    is_usable = (rows.id != 0) & ~np.isnan(rows.label)
    is_sent = is_usable & (rows.id <= max_id_hash)
    unusable_count = int(np.count_nonzero(~is_usable))
    sent_record_times = None if record_times is None else record_times[is_sent]
    return LabelBatch(None, rows.filter_rows(is_sent), names_by_code, unusable_count, sent_record_times)


def _encode_segments(
    segment_codes: CodeArray, spec: LabelSpec, row_count: int, names_by_code: NamesByCode
) -> AnyArray:
    """Return name codes [row, segment field], and add the segments' names to ``names_by_code``."""
    segments = np.zeros((row_count, len(spec.segment_names)), np.uint32)
    for field_index, (names, codes) in enumerate(zip(spec.segment_names, segment_codes, strict=True)):
        name_codes = np.full(_SEGMENT_CODE_COUNT, UNNAMED_CODE, np.uint32)
        name_codes[: len(names)] = hash_names(names)
        if spec.renamed_segment_codes:
            for index, name in enumerate(names):
                name_codes[index] = spec.renamed_segment_codes.get(name, name_codes[index])
        names_by_code.update(zip(name_codes[: len(names)].tolist(), names, strict=True))
        segments[:, field_index] = name_codes[codes]
    return segments
