"""Fitting of a feature's encoder and bins to a sample of the reference, independently of row order."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy.special import ndtr

from streamdrift.arrays import FloatArray, IntArray
from streamdrift.events.column import Column, EncodedCategories
from streamdrift.events.hashing import hash_category_keys
from streamdrift.events.schema import FeatureSpec
from streamdrift.sketches.series import BinnedSeries, FeatureEncoder, RandomProjection
from streamdrift.sketches.slots import (
    ABOVE_RANGE_BIN,
    BELOW_RANGE_BIN,
    FIXED_POINT_SCALE,
    MAX_FREQUENT_CATEGORIES,
    MAX_MAGNITUDE,
)


@dataclass(frozen=True)
class _BinningThresholds:
    # In standard deviations. Edges are evenly spaced normal scores up to this, which makes the bins fine in
    # the tails, where a change of location or scale is most visible.
    max_edge_score: float = 2.6
    # Relative to a value's magnitude. Edges are offset by this, so that float32 rounding keeps a value's bin.
    edge_offset: float = 2.0**-22
    # An outlier is beyond the range by this multiple of its extent from the median. It is not an integer,
    # so that no integer value falls on the edge.
    outlier_distance_factor: float = 3.001
    # A category with a smaller fraction of the events has no dedicated bin, unless all categories fit.
    min_category_fraction: float = 0.001
    # The vocabulary is open, and new categories are expected, if it has more distinct values than this...
    max_vocabulary_size: int = 1000
    # ...or if the values that occur once exceed both this fraction of the events and this count.
    max_singleton_fraction: float = 0.002
    max_singleton_count: int = 2
    # In an open vocabulary, a category with fewer events has no dedicated bin.
    min_open_category_count: int = 3
    # How many items of a list have an indicator series. Each needs this fraction of the events.
    max_frequent_items: int = 24
    min_item_fraction: float = 0.01
    # A shift of a vector is visible in about this many independent projections, whatever its width.
    projection_count: int = 24
    # A vector's scale is this quantile of its largest absolute deviation, divided into this many steps.
    vector_scale_quantile: float = 0.9
    quantization_step_count: int = 4096


_THRESHOLDS = _BinningThresholds()

_IN_RANGE_BIN_COUNT = ABOVE_RANGE_BIN - BELOW_RANGE_BIN - 1
_EDGE_QUANTILES = ndtr(
    np.linspace(-_THRESHOLDS.max_edge_score, _THRESHOLDS.max_edge_score, _IN_RANGE_BIN_COUNT - 1)
)


def fit_encoder(feature: FeatureSpec, column: Column) -> FeatureEncoder:
    """Return the encoder of ``feature``, with the projection or frequent items of the sample ``column``."""
    if feature.type == "vector":
        return FeatureEncoder(feature, projection=_fit_projection(column.to_vectors(feature.width)))
    if feature.type == "list":
        items = column.to_list_items()
        values, counts = _count_categories(items.categories)
        frequent_count = int((counts >= _THRESHOLDS.min_item_fraction * len(items.status_codes)).sum())
        frequent_items = values[: min(_THRESHOLDS.max_frequent_items, frequent_count)]
        return FeatureEncoder(feature, frequent_items=tuple(frequent_items)).redact_items()
    return FeatureEncoder(feature)


def fit_series(encoder: FeatureEncoder, column: Column) -> list[BinnedSeries]:
    """Return the bins of each series that ``encoder`` produces from the sample ``column``."""
    all_series = [
        _fit_categorical_series(encoder.feature.name, component, values)
        if isinstance(values, EncodedCategories)
        else _fit_numeric_series(encoder.feature.name, component, values)
        for component, values in encoder.encode_column(column)
    ]
    return [series.redact_categories(encoder.feature.is_sensitive) for series in all_series]


def _fit_numeric_series(feature: str, component: str, numbers: FloatArray) -> BinnedSeries:
    values = np.sort(numbers[np.abs(numbers) <= MAX_MAGNITUDE])
    if not len(values):
        values = np.zeros(1)
    distinct = values[np.r_[True, values[1:] != values[:-1]]]
    is_discrete = len(distinct) <= _IN_RANGE_BIN_COUNT
    # [used bin] the index in ``distinct`` of its smallest value.
    if is_discrete:
        bin_starts = np.arange(len(distinct))
    else:
        quantile_indices = np.searchsorted(distinct, values[(_EDGE_QUANTILES * len(values)).astype(int)])
        # A value that spans several quantiles gets a dedicated bin.
        after_ties = quantile_indices[1:][quantile_indices[1:] == quantile_indices[:-1]] + 1
        bin_starts = np.unique(np.r_[0, quantile_indices, after_ties[after_ties < len(distinct)]])

    gaps = np.diff(distinct, prepend=-np.inf, append=np.inf)
    offsets = np.abs(distinct) * _THRESHOLDS.edge_offset
    lower_edges = distinct[bin_starts] - np.minimum(offsets[bin_starts], gaps[bin_starts] / 2)
    upper_edge = np.nextafter(distinct[-1] + min(offsets[-1], gaps[-2] / 2), np.inf)
    low_outlier_edge, high_outlier_edge = _compute_outlier_edges(values, lower_edges[0], upper_edge)

    # The last used bin ends at ``upper_edge``, and the unused bins after it have zero width.
    padding_count = _IN_RANGE_BIN_COUNT + 1 - len(bin_starts)
    quartiles = values[[len(values) // 4, -1 - len(values) // 4]]
    return BinnedSeries(
        feature,
        component,
        edges=np.r_[low_outlier_edge, lower_edges, np.full(padding_count, upper_edge), high_outlier_edge],
        bin_maxima=np.r_[distinct[bin_starts[1:] - 1], np.full(padding_count, distinct[-1])],
        is_discrete=is_discrete,
        log_offset=round(np.log2(np.abs(quartiles).max() or 1)) * FIXED_POINT_SCALE,
        # A new value is the minimum or the maximum of n + 1 exchangeable values with this probability.
        unseen_probability=2 / (len(values) + 1),
    )


def _compute_outlier_edges(
    sorted_values: FloatArray, lower_edge: float, upper_edge: float
) -> tuple[float, float]:
    """Return the low and high edges beyond which a value is an outlier.

    If no value is negative, any value below the range that is not positive is an outlier too.
    """
    minimum = sorted_values[0]
    median = sorted_values[len(sorted_values) // 2]
    maximum = sorted_values[-1]
    half_range = maximum / 2 - minimum / 2
    low_edge = lower_edge - _THRESHOLDS.outlier_distance_factor * max(median - minimum, half_range)
    high_edge = upper_edge + _THRESHOLDS.outlier_distance_factor * max(maximum - median, half_range)
    if minimum >= 0:
        low_edge = max(low_edge, min(np.nextafter(0, 1), lower_edge))
    return low_edge, high_edge


def _fit_categorical_series(feature: str, component: str, categories: EncodedCategories) -> BinnedSeries:
    values, counts = _count_categories(categories)
    event_count = int(counts.sum())
    singleton_count = int((counts == 1).sum())
    frequent = values
    if len(values) > MAX_FREQUENT_CATEGORIES:
        frequent_count = int((counts >= _THRESHOLDS.min_category_fraction * event_count).sum())
        frequent = values[: min(MAX_FREQUENT_CATEGORIES, frequent_count)]
    max_singletons = max(_THRESHOLDS.max_singleton_count, _THRESHOLDS.max_singleton_fraction * event_count)
    if len(values) > _THRESHOLDS.max_vocabulary_size or singleton_count > max_singletons:
        repeated_count = (counts >= _THRESHOLDS.min_open_category_count).sum()
        return BinnedSeries(feature, component, frequent_categories=tuple(frequent[:repeated_count]))
    return BinnedSeries(
        feature,
        component,
        frequent_categories=tuple(frequent),
        category_hashes=np.sort(hash_category_keys(pa.array(values, pa.string()))),
        # The Good-Turing estimate: unseen categories are about as probable as those that occurred once.
        unseen_probability=(singleton_count + 1) / (event_count + 1),
    )


def _count_categories(categories: EncodedCategories) -> tuple[list[str], IntArray]:
    """Return the categories and their counts, most frequent first.

    Spellings that normalize to the same category are merged under the most frequent one. The list of
    categories is truncated just past the maximum vocabulary size, but the counts are complete.
    """
    counts = np.bincount(categories.codes[categories.codes >= 0], minlength=len(categories.values))
    spelling_table = _sort_by_count(categories.values, counts)
    spellings = spelling_table["value"].combine_chunks()
    category_indices = pa.array(hash_category_keys(spellings)).dictionary_encode().indices.to_numpy()
    category_counts = np.bincount(category_indices, spelling_table["count"].to_numpy()).astype(np.int64)
    _, first_spelling_indices = np.unique(category_indices, return_index=True)
    table = _sort_by_count(spellings.take(first_spelling_indices), category_counts)
    return table["value"][: _THRESHOLDS.max_vocabulary_size + 1].to_pylist(), table["count"].to_numpy()


def _sort_by_count(values: pa.Array, counts: IntArray) -> pa.Table:
    """Return the values that occur and their counts, by descending count and then by value."""
    table = pa.table({"value": values, "count": counts}).filter(pa.array(counts > 0))
    return table.sort_by([("count", "descending"), ("value", "ascending")])


def _fit_projection(vectors: FloatArray) -> RandomProjection:
    """Fit to ``vectors`` [row, dimension]. A vector with few dimensions is projected on its own axes."""
    width = vectors.shape[1]
    valid_vectors = vectors[(np.abs(vectors) <= MAX_MAGNITUDE).all(axis=1)]
    if not len(valid_vectors):
        valid_vectors = np.zeros((1, width))
    center = np.median(valid_vectors, axis=0)
    max_deviations = np.abs(valid_vectors - center).max(axis=1)
    scale = float(np.quantile(max_deviations, _THRESHOLDS.vector_scale_quantile)) or 1.0
    random_signs = np.random.default_rng(0).choice([-1, 1], (width, _THRESHOLDS.projection_count))
    signs = np.eye(width) if width <= _THRESHOLDS.projection_count else random_signs
    return RandomProjection(center, scale / _THRESHOLDS.quantization_step_count, signs.astype(np.int8))
