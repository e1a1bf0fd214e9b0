"""Infers the type of each feature from the reference data. The result is frozen with the reference.

The private ``_infer_*`` functions return a ``FeatureSpec``, or a string: the reason to exclude the feature.
"""

import re
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamdrift.arrays import BoolArray, FloatArray, IntArray
from streamdrift.config import Config
from streamdrift.events.batch import EventBatch
from streamdrift.events.column import Column, EncodedCategories
from streamdrift.events.conversion import find_digests, to_numpy_mask
from streamdrift.events.maps import SAMPLE_THRESHOLDS, find_maps, get_sparse_rows
from streamdrift.events.redaction import is_sensitive_feature
from streamdrift.events.timestamps import AMBIGUOUS_TIME, parse_timestamps
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.sketches import FeatureSchemaV2, FeatureSpecV2

MAX_FEATURE_COUNT = 2_000
MAX_VECTOR_WIDTH = 8_192


@dataclass(frozen=True)
class _InferenceTuning:
    # The fraction of values that determines a type. The others are invalid values of that type.
    min_type_fraction: float = 0.9
    # A feature is excluded if it has fewer values than this, and under one value per so many rows.
    min_value_count: int = 5
    max_rows_per_value: int = 100
    # Values needed to test for uniqueness. Fewer may all be distinct by coincidence.
    min_uniqueness_values: int = 50

    # A column is numeric, however frequent its non-numeric strings, if it has at most this many distinct
    # ones (placeholders such as "n/a") and more distinct numbers than a set of categories would have.
    max_placeholder_count: int = 2
    max_category_like_numbers: int = 20

    # The smallest number that can be a timestamp: 2001-01-01 as YYYYMMDD. Epoch numbers are larger.
    min_timestamp_number: int = 20010101
    # The range of plausible timestamps, in microseconds: the years 2001 to 2065.
    min_plausible_timestamp: float = 1e15
    max_plausible_timestamp: float = 3e15
    # The rank correlation with event time above which a column is a counter or a timestamp.
    min_time_correlation: float = 0.999
    # Distinct integers are sequential ids if their range is under this multiple of their count,
    # and random ids if their median is beyond the exact integers of a float64.
    max_id_range_ratio: int = 2
    min_random_id_magnitude: int = 2**53

    # Strings are free text above this ratio of distinct values to values, with this median of spaces.
    min_text_distinct_ratio: float = 0.5
    min_text_spaces: int = 3
    # Strings are ids above this ratio. It is near 1, since 50,000 merchants rarely repeat in a short sample.
    min_id_distinct_ratio: float = 0.995

    # A column is of lists above this fraction of its values.
    min_list_fraction: float = 0.5
    # Below this fraction of scalar items, the lists are of objects or lists, which have no categories.
    min_scalar_item_fraction: float = 0.5
    # Above this ratio of distinct items to items, too few repeat for their frequencies to be compared.
    max_item_distinct_ratio: float = 0.9


_TUNING = _InferenceTuning()
_CODE_NAME_PATTERN = re.compile(r"(^|_)(id|uuid|key|code|zip|zipcode|postcode|postalcode|mcc|sku)$")
_TIME_NAME_PATTERN = re.compile(r"(^|_)(ts|time|timestamp|date|datetime|epoch|at|created|updated)(_|$)")


@stored_as(FeatureSpecV2)
@dataclass(frozen=True)
class FeatureSpec:
    name: str
    type: Literal["numeric", "categorical", "vector", "list"]
    width: int = 0  # the length of a vector; 0 for the other types
    is_sensitive: bool = False  # its values are never quoted


@stored_as(FeatureSchemaV2)
@dataclass(frozen=True)
class FeatureSchema:
    features: tuple[FeatureSpec, ...]  # sorted by name
    excluded_features: dict[str, str]  # the reason for each, by name
    map_paths: tuple[str, ...] = ()  # excluded objects whose keys are data, so a new key is not a new field
    # The ``fields.sensitive`` that the spec has been redacted for; None if it has never been redacted.
    sensitive_paths: tuple[str, ...] | None = ()


def infer_schema(sample: EventBatch, config: Config) -> FeatureSchema:
    """Infer the features of ``sample``. The result does not depend on the order of its rows.

    A type in ``fields.types`` overrides inference, and a segment is categorical. Those declared features
    also have priority under MAX_FEATURE_COUNT.
    """
    declared_types = dict(config.fields.types)
    declared_types.update((name, "categorical") for name in config.fields.segments)
    parent_paths = {name[:i] for name in sample.feature_names for i, char in enumerate(name) if char == "."}
    maps = find_maps(get_sparse_rows(sample.features), len(sample), SAMPLE_THRESHOLDS, declared_types)
    field_names = set(sample.feature_names).difference(maps, *maps.values())
    names = sorted({*field_names, *declared_types}, key=lambda n: (n not in declared_types, n))
    min_value_count = min(_TUNING.min_value_count, len(sample) / _TUNING.max_rows_per_value)
    features: list[FeatureSpec] = []
    excluded_features = dict.fromkeys(maps, "a map whose keys are data, such as ids")
    for name in names:
        column = sample.get_feature(name)
        value_count = int(column.is_present().sum())
        result: FeatureSpec | str
        if not value_count:
            if name in parent_paths:
                continue  # a nested object that is sometimes null
            result = "not in the reference" if column.is_absent().all() else "all null in the reference"
        elif name not in declared_types and value_count < min_value_count:
            result = "almost always missing in the reference"
        elif len(features) == MAX_FEATURE_COUNT:
            result = f"over the limit of {MAX_FEATURE_COUNT:,} features"
        elif declared_types.get(name) == "vector":
            result = _infer_vector_width(name, column.get_list_lengths())
        elif name in declared_types:
            result = FeatureSpec(name, declared_types[name])
        else:
            result = _infer_feature(name, column, value_count, sample.time)
        if isinstance(result, FeatureSpec):
            features.append(replace(result, is_sensitive=is_sensitive_feature(name, config.fields.sensitive)))
        else:
            excluded_features[name] = result
    features.sort(key=lambda feature: feature.name)
    return FeatureSchema(
        tuple(features), dict(sorted(excluded_features.items())), tuple(sorted(maps)), config.fields.sensitive
    )


def to_snake_case(name: str) -> str:
    """Convert a field name to snake case: ``PULocationID`` becomes ``pulocation_id``."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[\W_]+", "_", separated).strip("_").lower()


def is_timestamp_column(column: Column) -> bool:
    """Return whether most values are timestamps or date strings. Numbers of any size do not count."""
    is_present = column.is_present()
    non_numbers = column.take(np.flatnonzero(is_present & ~np.isfinite(column.to_numbers())))
    timestamp_count = (parse_timestamps(non_numbers, None) >= AMBIGUOUS_TIME).sum()
    for chunk in non_numbers.chunks:
        if pa.types.is_string(chunk.array.type):
            timestamp_count += sum(digest.is_timestamp for digest in find_digests(chunk.array).values())
    return bool(timestamp_count >= _TUNING.min_type_fraction * is_present.sum() > 0)


def _infer_feature(name: str, column: Column, value_count: int, event_times: IntArray) -> FeatureSpec | str:
    numbers = column.to_numbers()
    is_finite = np.isfinite(numbers)
    if is_finite.any() and _is_numeric(column, numbers, is_finite):
        return _infer_from_numbers(name, column, numbers, is_finite, event_times)
    list_lengths = column.get_list_lengths()
    if (list_lengths >= 0).sum() > _TUNING.min_list_fraction * value_count:
        return _infer_from_lists(name, column, list_lengths)
    categories = column.to_categories()
    if not len(categories.values):
        return "holds neither numbers, categories nor lists"
    if is_timestamp_column(column):
        return "a timestamp"
    return _infer_from_categories(name, categories)


def _is_numeric(column: Column, numbers: FloatArray, is_finite: BoolArray) -> bool:
    """Return whether the non-numeric values are rare, or are only placeholders such as "n/a"."""
    is_invalid = numbers == np.inf
    if is_finite.sum() >= _TUNING.min_type_fraction * (is_finite | is_invalid).sum():
        return True
    placeholders = column.take(np.flatnonzero(is_invalid)).to_categories().values
    return (
        len(placeholders) <= _TUNING.max_placeholder_count
        and len(np.unique(numbers[is_finite])) > _TUNING.max_category_like_numbers
    )


def _infer_from_numbers(
    name: str, column: Column, numbers: FloatArray, is_finite: BoolArray, event_times: IntArray
) -> FeatureSpec | str:
    """Distinguish measurements from the timestamps, codes, booleans and ids that also parse as numbers."""
    values = numbers[is_finite]
    event_times = event_times[is_finite]
    snake_case_name = to_snake_case(name)
    has_time_name = _TIME_NAME_PATTERN.search(snake_case_name)
    if values.max() >= _TUNING.min_timestamp_number and (has_time_name or np.ptp(event_times) > 0):
        times = parse_timestamps(column, None)[is_finite]
        is_plausible = (times > _TUNING.min_plausible_timestamp) & (times < _TUNING.max_plausible_timestamp)
        is_mostly_plausible = np.mean(is_plausible) >= _TUNING.min_type_fraction
        if is_mostly_plausible and (has_time_name or _increases_with_time(values, event_times)):
            return "a timestamp"
    if (values != np.floor(values)).any():
        return FeatureSpec(name, "numeric")

    categories = column.to_categories()
    has_leading_zeros = pc.any(pc.match_substring_regex(categories.values, r"^0\d")).as_py()
    # Card and phone numbers parse as numbers too. ``mask_values`` has replaced them with digests.
    is_personal = len(find_digests(categories.values)) >= _TUNING.min_type_fraction * len(categories.values)
    if has_leading_zeros or is_personal or _CODE_NAME_PATTERN.search(snake_case_name):
        return _infer_from_categories(name, categories)
    if to_numpy_mask(pc.match_substring_regex(categories.values, "^(true|false)$")).all():
        return FeatureSpec(name, "categorical")
    if len(values) >= _TUNING.min_uniqueness_values and len(categories.values) == len(values):
        # Amounts in cents can be all distinct too, but they neither fill their range nor increase with time.
        is_dense = np.ptp(values) < _TUNING.max_id_range_ratio * len(values)
        if (
            is_dense
            or _increases_with_time(values, event_times)
            or np.median(np.abs(values)) > _TUNING.min_random_id_magnitude
        ):
            return "a unique id"
    return FeatureSpec(name, "numeric")


def _increases_with_time(values: FloatArray, event_times: IntArray) -> bool:
    """Return whether Spearman's correlation, on dense ranks, is near 1. False if either is constant."""
    ranks = [np.unique(series, return_inverse=True)[1] for series in (values, event_times)]
    return all(map(np.any, ranks)) and bool(np.corrcoef(ranks).min() > _TUNING.min_time_correlation)


def _infer_from_categories(name: str, categories: EncodedCategories) -> FeatureSpec | str:
    codes = categories.codes[categories.codes >= 0]
    if len(codes) >= _TUNING.min_uniqueness_values:
        distinct_ratio = len(categories.values) / len(codes)
        space_counts = np.array(pc.count_substring(categories.values, " "))
        for index, digest in find_digests(categories.values).items():
            space_counts[index] = digest.space_count
        has_many_words = np.median(space_counts[codes]) >= _TUNING.min_text_spaces
        if distinct_ratio > _TUNING.min_text_distinct_ratio and has_many_words:
            return "free text"
        if distinct_ratio > _TUNING.min_id_distinct_ratio:
            return "a unique id"
    return FeatureSpec(name, "categorical")


def _infer_from_lists(name: str, column: Column, list_lengths: IntArray) -> FeatureSpec | str:
    """``list_lengths`` is [row] the length of the list, or -1 if the value is not a list."""
    list_lengths = list_lengths[list_lengths >= 0]
    modal_length = int(np.bincount(list_lengths).argmax())
    if modal_length > MAX_VECTOR_WIDTH:
        return _infer_vector_width(name, list_lengths)
    if modal_length > 0:
        vector_count = np.count_nonzero(np.isfinite(column.to_vectors(modal_length)[:, 0]))
        if vector_count >= _TUNING.min_type_fraction * len(list_lengths):
            return FeatureSpec(name, "vector", modal_length)
    items = column.to_list_items().categories
    item_count = len(items.codes)
    if item_count and np.mean(items.codes >= 0) < _TUNING.min_scalar_item_fraction:
        return "a list of objects or lists"
    is_mostly_distinct = len(items.values) > _TUNING.max_item_distinct_ratio * item_count
    if item_count >= _TUNING.min_uniqueness_values and is_mostly_distinct:
        return "a list whose items hardly ever repeat"
    return FeatureSpec(name, "list")


def _infer_vector_width(name: str, list_lengths: IntArray) -> FeatureSpec | str:
    """Use the most frequent non-zero list length as the width."""
    if not (list_lengths > 0).any():
        return "declared a vector, but holds no lists"
    width = int(np.bincount(list_lengths[list_lengths > 0]).argmax())
    if width > MAX_VECTOR_WIDTH:
        return f"a vector of {width:,} numbers, over the limit of {MAX_VECTOR_WIDTH:,}"
    return FeatureSpec(name, "vector", width)
