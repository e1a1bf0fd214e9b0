"""The encoding of features as scalar series, and the bins of each series.

A numeric or categorical feature is one series. A vector becomes its distance from the center and a few
projections. A list becomes its length, a 0/1 indicator for each frequent item, and its first other item.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamdrift.arrays import AnyArray, CodeArray, FloatArray, HashArray
from streamdrift.events import column as column_codes
from streamdrift.events.column import Column, EncodedCategories
from streamdrift.events.hashing import hash_category_keys
from streamdrift.events.redaction import redact_category
from streamdrift.events.schema import FeatureSpec
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.sketches import BinnedSeriesV2, FeatureEncoderV2, RandomProjectionV2
from streamdrift.sketches.slots import (
    ABSENT_CODE,
    BIN_COUNT,
    HASH_BUCKET_COUNT,
    INVALID_CODE,
    MAX_FREQUENT_CATEGORIES,
    NULL_CODE,
    UNSEEN_CATEGORY_BIN,
)

# The category of a list that has only frequent items.
NO_OTHER_ITEM = "(none)"

# A column's status codes are negative. Indexed by one of them, this table returns the summary's code.
_STATUS_CODE_TABLE = np.empty(3, np.uint8)
_STATUS_CODE_TABLE[column_codes.NULL_CODE] = NULL_CODE
_STATUS_CODE_TABLE[column_codes.ABSENT_CODE] = ABSENT_CODE
_STATUS_CODE_TABLE[column_codes.INVALID_CODE] = INVALID_CODE

# In quantization steps. Coordinates are clipped to this, so that their sums of squares are exact in float64.
_MAX_QUANTIZED_COORDINATE = 2**18


class ComponentType(Enum):
    """The part of a feature that a series measures. Each value is the start of a stored ``component``."""

    SCALAR = ""  # the whole of a numeric or categorical feature
    DISTANCE = "distance from the centre"
    PROJECTION = "projection "  # followed by its number
    LENGTH = "length"
    ITEM_INDICATOR = "has "  # followed by the item
    OTHER_ITEMS = "other items"


@stored_as(BinnedSeriesV2)
@dataclass(frozen=True)
class BinnedSeries:
    """One scalar series of a feature, with the histogram bins that were fitted to the reference."""

    feature: str
    component: str = ""  # which series of a vector or list this is; see ``ComponentType``

    # Numeric series only.
    edges: FloatArray | None = None  # a value's bin is the number of edges at or below it
    bin_maxima: FloatArray | None = None  # [in-range bin] the largest reference value
    is_discrete: bool = False  # each in-range bin holds a single value
    log_offset: int = 0  # a typical log2 |x| in fixed point, subtracted to keep the sums small

    # Categorical series only.
    frequent_categories: tuple[str, ...] = ()  # those with a dedicated bin, in bin order
    category_hashes: HashArray | None = None  # of all categories, sorted; None if new ones are expected

    # The expected fraction of values that are outside the reference's range, or are unseen categories.
    unseen_probability: float = 0.0

    is_sensitive: bool = False  # the feature is in ``fields.sensitive``
    # [frequent category] the hashes of the original texts, if any of them has been replaced by a stand-in.
    redacted_category_hashes: HashArray | None = None

    @property
    def is_numeric(self) -> bool:
        return self.edges is not None

    @property
    def is_scalar(self) -> bool:
        """Whether the series is a whole feature, rather than a component of a vector or list."""
        return not self.component

    @property
    def component_type(self) -> ComponentType:
        matches = (member for member in ComponentType if self.component.startswith(member.value))
        return max(matches, key=lambda member: len(member.value))

    @property
    def name(self) -> str:
        return f"{self.feature} ({self.component})" if self.component else self.feature

    def redact_categories(self, is_sensitive: bool) -> BinnedSeries:
        """Return the series with stand-ins for the texts that may not be quoted. It bins the same way."""
        names, hashes = _redact_names(self.frequent_categories, self.redacted_category_hashes, is_sensitive)
        component = self.component
        if self.component_type is ComponentType.ITEM_INDICATOR:
            prefix = ComponentType.ITEM_INDICATOR.value
            component = prefix + redact_category(component.removeprefix(prefix), is_sensitive)
        return replace(
            self,
            component=component,
            frequent_categories=names,
            is_sensitive=is_sensitive,
            redacted_category_hashes=hashes,
        )

    def get_bin_ranges(self) -> FloatArray:
        """Return [bin, 2]: each bin's lowest and highest value, or zeros for a categorical series.

        Outside the reference's range the bounds are edges. Both bounds of an outlier bin are its only edge.
        """
        if self.edges is None or self.bin_maxima is None:
            return np.zeros((BIN_COUNT, 2))
        lower_bounds = (self.edges[:1], self.edges)
        upper_bounds = (self.edges[:2], self.bin_maxima, self.edges[-2:])
        return np.concatenate([*lower_bounds, *upper_bounds]).reshape(2, BIN_COUNT).T

    def get_category_codes(self, values: pa.Array) -> CodeArray:
        """Return a table from a column's dictionary indices to bin codes, for the dictionary ``values``.

        The table has three more elements, so that the column's negative status codes index it too.
        """
        hashes = hash_category_keys(values)
        known_hashes, known_codes = self._category_index
        indices = known_hashes.searchsorted(hashes, "right") - 1
        fallback_codes = _get_bucket_codes(hashes) if self.category_hashes is None else UNSEEN_CATEGORY_BIN
        codes = np.where(known_hashes[indices] == hashes, known_codes[indices], fallback_codes)
        return np.concatenate([codes, _STATUS_CODE_TABLE])

    @cached_property
    def _category_index(self) -> tuple[HashArray, AnyArray]:
        """The sorted hashes of the known categories, after a sentinel 0, and the bin code of each."""
        frequent_hashes = _get_original_hashes(self.frequent_categories, self.redacted_category_hashes)
        hashes = frequent_hashes if self.category_hashes is None else self.category_hashes
        known_hashes = np.unique(np.r_[np.zeros(1, np.uint64), hashes])
        codes = _get_bucket_codes(known_hashes)
        codes[known_hashes.searchsorted(frequent_hashes)] = np.arange(len(frequent_hashes))
        return known_hashes, codes


def _get_original_hashes(names: tuple[str, ...], redacted_hashes: HashArray | None) -> HashArray:
    return hash_category_keys(pa.array(names, pa.string())) if redacted_hashes is None else redacted_hashes


def _redact_names(
    names: tuple[str, ...], redacted_hashes: HashArray | None, is_sensitive: bool
) -> tuple[tuple[str, ...], HashArray | None]:
    """Return the redacted ``names`` and, if any differs from its original, the originals' hashes."""
    redacted_names = tuple(redact_category(name, is_sensitive) for name in names)
    if redacted_names == names:
        return names, redacted_hashes
    return redacted_names, _get_original_hashes(names, redacted_hashes)


def _get_bucket_codes(hashes: HashArray) -> CodeArray:
    return (MAX_FREQUENT_CATEGORIES + hashes % HASH_BUCKET_COUNT).astype(np.uint8)


@stored_as(RandomProjectionV2)
@dataclass(frozen=True)
class RandomProjection:
    """A projection of quantized vectors on random ±1 (Rademacher) axes.

    Sums of integers are exact in any order. Unlike those of PCA, the axes cannot overfit the reference.
    """

    center: FloatArray  # [dimension]
    quantization_step: float
    signs: AnyArray  # [dimension, projection]

    def transform(self, vectors: FloatArray) -> FloatArray:
        """Map ``vectors`` [row, dimension] to [series, row]: the distance from the center, then projections.

        A row that is not finite keeps the status that its first element encodes, or else is invalid (+inf).
        """
        is_finite = np.isfinite(vectors).all(axis=1)
        max_offset = _MAX_QUANTIZED_COORDINATE * self.quantization_step
        offsets = np.clip(vectors[is_finite] - self.center, -max_offset, max_offset)
        quantized = np.rint(offsets / self.quantization_step)
        series = np.empty((1 + self.signs.shape[1], len(vectors)))
        series[0, is_finite] = np.sqrt(np.einsum("ij,ij->i", quantized, quantized)) * self.quantization_step
        series[1:, is_finite] = (quantized @ self.signs.astype(np.float64)).T * self.quantization_step
        first_elements = vectors[~is_finite, 0]
        series[:, ~is_finite] = np.where(np.isfinite(first_elements), np.inf, first_elements)
        return series


@stored_as(FeatureEncoderV2)
@dataclass(frozen=True)
class FeatureEncoder:
    """Converts one feature's column into the values of its series."""

    feature: FeatureSpec
    projection: RandomProjection | None = None  # of a vector feature
    frequent_items: tuple[str, ...] = ()  # of a list feature
    # [frequent item] the hashes of the original texts, if any of them has been replaced by a stand-in.
    redacted_item_hashes: HashArray | None = None

    def redact_items(self) -> FeatureEncoder:
        """Return the encoder with stand-ins for the items that may not be quoted. It encodes the same way."""
        items, hashes = _redact_names(
            self.frequent_items, self.redacted_item_hashes, self.feature.is_sensitive
        )
        return replace(self, frequent_items=items, redacted_item_hashes=hashes)

    def encode_column(self, column: Column) -> Iterator[tuple[str, FloatArray | EncodedCategories]]:
        """Yield the component name and the values [row] of each series."""
        if self.projection is not None:
            distances, *projections = self.projection.transform(column.to_vectors(self.feature.width))
            yield ComponentType.DISTANCE.value, distances
            for number, values in enumerate(projections, start=1):
                yield f"{ComponentType.PROJECTION.value}{number}", values
        elif self.feature.type == "list":
            yield from self._encode_lists(column)
        else:
            is_numeric = self.feature.type == "numeric"
            yield ComponentType.SCALAR.value, column.to_numbers() if is_numeric else column.to_categories()

    def _encode_lists(self, column: Column) -> Iterator[tuple[str, FloatArray | EncodedCategories]]:
        items = column.to_list_items()
        status_codes = items.status_codes  # [row] 0 for a valid list
        row_count = len(status_codes)
        dictionary = items.categories.values
        is_valid_item = items.categories.codes >= 0
        item_rows = items.row_indices[is_valid_item]
        item_codes = items.categories.codes[is_valid_item]
        # [row] 0 for a valid list, else the non-finite number that encodes the row's status.
        status_values = np.select(
            [
                status_codes == column_codes.NULL_CODE,
                status_codes == column_codes.ABSENT_CODE,
                status_codes == column_codes.INVALID_CODE,
            ],
            [np.nan, -np.inf, np.inf],
        )
        yield ComponentType.LENGTH.value, status_values + np.bincount(item_rows, minlength=row_count)

        item_hashes = _get_original_hashes(self.frequent_items, self.redacted_item_hashes)
        dictionary_matches = pc.index_in(hash_category_keys(dictionary), pa.array(item_hashes))
        # [item] its index in ``frequent_items``, or -1.
        frequent_indices = dictionary_matches.fill_null(-1).to_numpy()[item_codes]
        for index, item in enumerate(self.frequent_items):
            has_item = np.bincount(item_rows[frequent_indices == index], minlength=row_count) > 0
            yield ComponentType.ITEM_INDICATOR.value + item, status_values + has_item

        is_other_item = frequent_indices < 0
        other_codes = np.where(status_codes == 0, len(dictionary), status_codes).astype(np.int32)
        rows_with_other, first_item_indices = np.unique(item_rows[is_other_item], return_index=True)
        other_codes[rows_with_other] = item_codes[is_other_item][first_item_indices]
        other_dictionary = pa.concat_arrays([dictionary, pa.array([NO_OTHER_ITEM], dictionary.type)])
        yield ComponentType.OTHER_ITEMS.value, EncodedCategories(other_codes, other_dictionary)
