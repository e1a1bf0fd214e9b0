"""Summarizes a batch of events into the mergeable per-pane sketches that the feature pipeline reads."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamdrift.arrays import CodeArray, IntArray, find_run_boundaries
from streamdrift.config import Config
from streamdrift.detection.model_versions import NO_VERSION
from streamdrift.engine.model_outputs import extract_model_outputs
from streamdrift.engine.row_sampling import sample_rows
from streamdrift.engine.spec import AggregationSpec, split_request_response
from streamdrift.events.batch import EventBatch
from streamdrift.events.hashing import hash_strings
from streamdrift.events.maps import MARKER_SUFFIX
from streamdrift.events.roles import RoleMapper
from streamdrift.labels.batches import LabelBatch, build_event_batch
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import BatchSummaryV2
from streamdrift.sketches.aggregation import summarize_panes
from streamdrift.sketches.binning import BinnedColumns, UnseenValues, bin_columns
from streamdrift.sketches.duplicates import PaneIds
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.sketches.pane_sketch import PaneSketch
from streamdrift.sketches.row_sample import RowSample
from streamdrift.sketches.slots import ADDED_FIELD_COUNT_SLOT
from streamdrift.sketches.summaries import PaneSummaries
from streamdrift.sketches.unseen_values import ADDED_FIELDS_KEY, UnseenValueSketch

_MAX_FIELD_NAME_LENGTH = 100  # characters that a sketch keeps of an added field's name


@stored_as(BatchSummaryV2)
@dataclass(frozen=True)
class BatchSummary:
    """The per-pane sketches of one batch, on the bins of the spec ``spec_id``. False if it has no pane."""

    spec_id: str
    feature_sketch: PaneSketch
    prediction_sketches: dict[str, PaneSketch]  # by model version
    pane_ids: PaneIds
    # Features of the spec that the pre-aggregator did not decode, and so counted as absent.
    ignored_features: tuple[str, ...]
    row_sample: RowSample

    def select_time_range(self, start_time: int, end_time: int) -> BatchSummary:
        """Return the summary of the panes that start in ``[start_time, end_time)``."""
        prediction_sketches = {
            version: selected
            for version, sketch in self.prediction_sketches.items()
            if (selected := sketch.select_time_range(start_time, end_time))
        }
        return BatchSummary(
            self.spec_id,
            self.feature_sketch.select_time_range(start_time, end_time),
            prediction_sketches,
            self.pane_ids.select_time_range(start_time, end_time),
            self.ignored_features,
            self.row_sample.select_time_range(start_time, end_time),
        )

    def __bool__(self) -> bool:
        return bool(self.feature_sketch or self.prediction_sketches or len(self.pane_ids))


def summarize_events(
    spec: AggregationSpec, events: EventBatch, config: Config
) -> tuple[BatchSummary, LabelBatch | None]:
    """Return the summary of ``events``, which may be in any order, and their rows for the label pipeline."""
    pane_starts = _compute_pane_starts(spec, events)
    if (pane_starts[1:] < pane_starts[:-1]).any():
        events = events.take(np.argsort(pane_starts, kind="stable"))
    field_names = spec.field_names
    feature_events, prediction_events = split_request_response(events.normalize_names(field_names), config)

    layout = spec.feature_layout
    binned = bin_columns(layout.encoders, layout.series, feature_events.get_feature, len(feature_events))
    added_fields = _find_added_fields(
        feature_events, set(field_names).difference(spec.empty_fields), spec.schema.map_paths
    )
    feature_pane_starts = _compute_pane_starts(spec, feature_events)
    feature_sketch = _build_sketch(layout, binned, feature_pane_starts, added_fields)
    # A hash of 0 means no id. The subtraction wraps it around, so it is never sampled.
    is_id_sampled = events.id - np.uint64(1) < np.uint64(spec.max_id_hash)
    summary = BatchSummary(
        spec.id,
        feature_sketch,
        _build_prediction_sketches(spec, prediction_events),
        PaneIds(_compute_pane_starts(spec, events)[is_id_sampled], events.id[is_id_sampled]),
        _find_ignored_features(spec, feature_events, config),
        sample_rows(spec, feature_events, binned, feature_pane_starts),
    )

    # The binned features line up with the predictions only if both come from the same records.
    bin_codes = binned.codes if prediction_events is feature_events else None
    segment_codes = _compute_segment_codes(spec, len(prediction_events), bin_codes)
    return summary, build_event_batch(prediction_events, segment_codes, bin_codes, spec.label_spec, config)


def _compute_pane_starts(spec: AggregationSpec, events: EventBatch) -> IntArray:
    # NumPy's integer division is much faster than its remainder.
    return events.time // spec.pane_duration * spec.pane_duration


def _find_ignored_features(spec: AggregationSpec, events: EventBatch, config: Config) -> tuple[str, ...]:
    """Return the spec's features that ``events`` lacks because of ``fields.ignore``, or as keys of a map."""
    map_prefixes = tuple(name[:-1] for name in events.feature_names if name.endswith(MARKER_SUFFIX))
    if not (config.fields.ignore or map_prefixes):
        return ()
    absent_names = {feature.name for feature in spec.schema.features}.difference(events.feature_names)
    if not absent_names:
        return ()
    is_ignored = RoleMapper(config, "events").is_feature_ignored
    return tuple(sorted(name for name in absent_names if is_ignored(name) or name.startswith(map_prefixes)))


def _build_sketch(
    layout: SummaryLayout,
    binned: BinnedColumns,
    pane_starts: IntArray,
    added_fields: UnseenValues | None = None,
) -> PaneSketch:
    """Aggregate binned rows by pane. ``pane_starts`` has each row's pane, in ascending order."""
    summaries = []
    if len(pane_starts):
        boundaries = find_run_boundaries(pane_starts)
        summaries.append(summarize_panes(layout, binned, pane_starts[boundaries[:-1]], boundaries))
    unseen_values = list(binned.unseen_values)
    if added_fields:
        affected_rows = np.unique(added_fields.row_indices)
        affected_panes, row_counts = np.unique(pane_starts[affected_rows], return_counts=True)
        summaries.append(PaneSummaries.from_slot(affected_panes, ADDED_FIELD_COUNT_SLOT, row_counts))
        unseen_values.append(added_fields)
    return PaneSketch(summaries, UnseenValueSketch.from_values(unseen_values, pane_starts))


def _find_added_fields(
    events: EventBatch, known_names: set[str], map_paths: tuple[str, ...]
) -> UnseenValues | None:
    """Return one entry, the field's name, for each value of a field that is neither known nor a map's key."""
    map_prefixes = tuple(f"{path}." for path in map_paths)
    rows_by_name = {
        name: np.flatnonzero(events.get_feature(name).is_present())
        for name in events.feature_names
        if name not in known_names and not name.startswith(map_prefixes)
    }
    names = [name for name, rows in rows_by_name.items() if len(rows)]
    if not names:
        return None
    name_indices = np.repeat(np.arange(len(names)), [len(rows_by_name[name]) for name in names])
    row_indices = np.concatenate([rows_by_name[name] for name in names])
    return UnseenValues(
        np.full(len(row_indices), ADDED_FIELDS_KEY),
        row_indices,
        hash_strings(pa.array(names))[name_indices],
        lambda entry_index: names[name_indices[entry_index]][:_MAX_FIELD_NAME_LENGTH],
    )


def _build_prediction_sketches(spec: AggregationSpec, events: EventBatch) -> dict[str, PaneSketch]:
    """Return a sketch of the model's outputs for each model version in ``events``."""
    layout = spec.prediction_layout
    events, outputs = extract_model_outputs(spec.label_spec.task, events)
    pane_starts = _compute_pane_starts(spec, events)
    versions = events.model_version.to_categories()
    # [row] An index into versions.values, or -1 for no version.
    version_codes = np.maximum(versions.codes, -1) if spec.has_model_versions else np.full(len(events), -1)
    sketches = {}
    for code in np.flatnonzero(np.bincount(version_codes + 1)) - 1:
        rows = np.flatnonzero(version_codes == code)
        columns = outputs
        if len(rows) < len(events):
            columns = {name: column.take(rows) for name, column in outputs.items()}
        binned = bin_columns(layout.encoders, layout.series, columns.__getitem__, len(rows))
        version = NO_VERSION if code < 0 else versions.values[code].as_py()
        sketches[version] = _build_sketch(layout, binned, pane_starts[rows])
    return sketches


def _compute_segment_codes(spec: AggregationSpec, row_count: int, bin_codes: CodeArray | None) -> CodeArray:
    """Return the segment indices, with axes [segment field, row].

    A field's last segment is the catch-all. It takes every row if the reference lacks the field, or if
    ``bin_codes`` is ``None`` because the features are in other records than the predictions.
    """
    segment_names = spec.label_spec.segment_names
    catch_all_codes = np.array([[len(names) - 1] for names in segment_names], np.uint8).reshape(-1, 1)
    segment_codes = np.repeat(catch_all_codes, row_count, axis=1)
    if bin_codes is not None:
        layout = spec.feature_layout
        for segment_field, codes in zip(
            layout.segment_fields, layout.get_segment_codes(bin_codes), strict=True
        ):
            segment_codes[segment_names.index(segment_field.segment_names)] = codes
    return segment_codes
