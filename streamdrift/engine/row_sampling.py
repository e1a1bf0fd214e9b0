"""Draws the row sample from a batch of events, reusing the values that binning has converted."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamdrift.arrays import AnyArray, HashArray, IntArray, find_run_boundaries
from streamdrift.engine.spec import AggregationSpec
from streamdrift.events.batch import EventBatch
from streamdrift.events.column import EncodedCategories
from streamdrift.events.conversion import convert_to_strings, normalize_categories
from streamdrift.events.hashing import hash_strings
from streamdrift.events.positions import get_positions
from streamdrift.events.redaction import redact_category
from streamdrift.labels.encoding import encode_values
from streamdrift.labels.task import PredictionTask
from streamdrift.sketches.binning import BinnedColumns
from streamdrift.sketches.row_sample import RowSample, hash_categories, hash_rows, mix_bits
from streamdrift.sketches.series import BinnedSeries

# A longer id or category name is left out, since a truncated one would be wrong.
_MAX_ID_BYTES = 128
_MAX_CATEGORY_NAME_LENGTH = 80


def sample_rows(
    spec: AggregationSpec, events: EventBatch, binned: BinnedColumns, pane_starts: IntArray
) -> RowSample:
    """Return the sample of ``events``, whose features are ``binned`` and whose ``pane_starts`` ascend."""
    sample_spec = spec.sample_spec
    if not len(events):
        return RowSample.create_empty(len(sample_spec.columns))
    hashes = _compute_sampling_hashes(events, binned)
    boundaries = find_run_boundaries(pane_starts)
    max_hashes = np.maximum(np.minimum.reduceat(hashes, boundaries[:-1]), np.uint64(sample_spec.max_hash))
    rows = np.flatnonzero(hashes <= np.repeat(max_hashes, np.diff(boundaries)))

    values, category_names = _extract_values(spec, binned, rows)
    entities = _hash_role(events, "entity", rows)
    sample = RowSample(
        times=events.time[rows],
        hashes=hashes[rows],
        values=values,
        predictions=_convert_to_float32(_extract_predictions(spec.label_spec.task, events, rows)),
        entities=np.zeros(len(rows), np.uint64) if entities is None else entities,
        category_names=category_names,
        ids=_extract_ids(events, rows),
        positions=get_positions(events, rows),
        model_versions=_hash_role(events, "model_version", rows) if spec.has_model_versions else None,
    )
    return sample.sort_rows().select_bottom_k(sample_spec.max_pane_rows, spec.pane_duration)


def _compute_sampling_hashes(events: EventBatch, binned: BinnedColumns) -> HashArray:
    """Return [row] the hash of the id or, without one, of the time and the binned values."""
    if events.id.all():
        return events.id
    content_hashes = mix_bits(hash_rows(binned.log_magnitudes * 64 + binned.codes) ^ mix_bits(events.time))
    return np.where(events.id == 0, content_hashes, events.id)


def _extract_values(
    spec: AggregationSpec, binned: BinnedColumns, rows: IntArray
) -> tuple[NDArray[np.float32], dict[int, str]]:
    """Return the ``values`` [row, column] and the ``category_names`` of the sampled ``rows``."""
    series_indices = spec.sample_spec.series_indices
    values = np.empty((len(series_indices), len(rows)), np.float32)
    categorical_columns: dict[int, EncodedCategories] = {}
    with np.errstate(over="ignore"):
        for column_index, series_index in enumerate(series_indices):
            if isinstance(source := binned.values[series_index], EncodedCategories):
                categorical_columns[column_index] = source
            else:
                values[column_index] = source.take(rows)
    names: dict[int, str] = {}
    if categorical_columns:
        series = [spec.feature_layout.series[series_indices[index]] for index in categorical_columns]
        values[list(categorical_columns)], names = _encode_categories(
            list(categorical_columns.values()), series, rows, spec.sample_spec.reference_category_names
        )
    return _convert_to_float32(values.T), names


def _encode_categories(
    columns: list[EncodedCategories],
    series: list[BinnedSeries],
    rows: IntArray,
    reference_names: dict[int, str],
) -> tuple[NDArray[np.float32], dict[int, str]]:
    """Return [column, row] the hashes of the categories in ``rows``, and the names that may be quoted.

    The columns' dictionaries are concatenated, so that each call to Arrow is made once for all of them.
    """
    dictionary = pa.concat_arrays([column.values for column in columns])
    offsets = np.cumsum([0, *(len(column.values) for column in columns)])
    codes = np.array([column.codes.take(rows) for column in columns])
    # The index -1 stands for no category, and selects an extra last element.
    indices = np.where(codes < 0, -1, codes + offsets[:-1, None])
    is_used = np.zeros(len(dictionary) + 1, bool)
    is_used[indices] = True
    used_indices = np.flatnonzero(is_used[:-1])
    hashes = np.full(len(dictionary) + 1, np.nan, np.float32)
    hashes[used_indices] = hash_categories(dictionary.take(used_indices))

    # An open set of categories, such as user ids, is named only by the reference's frequent ones.
    is_closed = np.array([each.category_hashes is not None for each in series])
    named_indices = used_indices[is_closed[offsets.searchsorted(used_indices, "right") - 1]]
    names = {}
    named_values = dictionary.take(named_indices)
    for category_hash, text, key, column_index in zip(
        hashes[named_indices].astype(int).tolist(),
        named_values.to_pylist(),
        normalize_categories(named_values).to_pylist(),
        (offsets.searchsorted(named_indices, "right") - 1).tolist(),
        strict=True,
    ):
        name = redact_category(text, series[column_index].is_sensitive)
        if name == text:
            # All spellings share a hash, so the name must not depend on which of them a batch has.
            name = reference_names.get(category_hash, key)
        if len(name) <= _MAX_CATEGORY_NAME_LENGTH:
            names[category_hash] = name
    return hashes[indices], names


def _convert_to_float32(numbers: AnyArray) -> NDArray[np.float32]:
    """Return a row-major copy of ``numbers``, with NaN for each that is infinite as a float32."""
    with np.errstate(over="ignore"):
        converted = numbers.astype(np.float32, order="C")
    converted[np.isinf(converted)] = np.nan
    return converted


def _extract_predictions(task: PredictionTask, events: EventBatch, rows: IntArray) -> AnyArray:
    """Return the number, the positive class's probability, or the index of the predicted class."""
    column = events.prediction.take(rows)
    if task.output_type == "class":
        class_indices = task.get_class_indices(encode_values(column, {}))
        return np.where(class_indices >= 0, class_indices, np.nan)
    if task.output_type != "probabilities":
        return column.to_numbers()
    probabilities = column.to_probabilities(task.probability_keys)
    predictions = probabilities[:, 1] if task.kind == "binary" else probabilities.argmax(axis=1)
    return np.where(np.isfinite(probabilities).all(axis=1), predictions, np.nan)


def _hash_role(events: EventBatch, role: str, rows: IntArray) -> HashArray | None:
    """Return [row] the hash of the role's value, or 0 if it has none. Return None if no event has it."""
    if role not in events.roles:
        return None
    categories = events.roles[role].take(rows).to_categories()
    return np.append(hash_strings(categories.values), np.uint64(0))[np.maximum(categories.codes, -1)]


def _extract_ids(events: EventBatch, rows: IntArray) -> NDArray[np.bytes_] | None:
    if "id" not in events.roles:
        return None
    ids = np.zeros(len(rows), "S1")
    for chunk in events.roles["id"].take(rows).chunks:
        strings = convert_to_strings(chunk.array).fill_null("")
        lengths = pc.binary_length(strings).to_numpy()
        is_kept = lengths <= _MAX_ID_BYTES
        ids = ids.astype(f"S{lengths[is_kept].max(initial=ids.itemsize)}")
        byte_strings = strings.view(pa.binary()).to_numpy(zero_copy_only=False)
        ids[chunk.get_row_indices()[is_kept]] = byte_strings[is_kept]
    return ids
