"""The label pipeline's columnar tables: labels, predictions, and predictions joined with their labels.

Times are in microseconds. Values and name codes are encoded as ``streamdrift.labels.encoding`` describes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from streamdrift.arrays import AnyArray, BoolArray, FloatArray, HashArray, IntArray
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import LabeledPredictionsV2, LabelsV2, PredictionsV2

# The variable-width columns of ``Predictions``, and the values that pad rows from before they were widened.
_FILL_VALUE_BY_COLUMN = {"segments": 0, "covariates": 0, "challenger": np.nan}


@dataclass(frozen=True)
class ColumnarTable:
    """A set of arrays whose first axis is the row. An unused column has the shape [row, 0]."""

    id: HashArray  # the hash of the event id, or 0 if there is none
    time: IntArray

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, rows: AnyArray | slice) -> Self:
        """Select rows by a slice, which returns views, or by a mask or an array of indices."""
        columns = self.get_columns()
        if isinstance(rows, slice):
            return self._replace_fields({name: column[rows] for name, column in columns.items()})
        indices = np.flatnonzero(rows) if rows.dtype == bool else rows
        return self._replace_fields({name: _take_rows(column, indices) for name, column in columns.items()})

    def get_columns(self) -> dict[str, AnyArray]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def filter_rows(self, mask: AnyArray) -> Self:
        """Return ``self[mask]``, without copying if ``mask`` selects every row."""
        return self if mask.all() else self[mask]

    def downsample(self, max_rows: int) -> Self:
        """Return at most ``max_rows`` evenly spaced rows."""
        return self[np.arange(max_rows) * len(self) // max_rows] if len(self) > max_rows else self

    @classmethod
    def concat(cls, tables: Sequence[Self]) -> Self:
        """Concatenate one or more ``tables``. A single non-empty table is returned without copying."""
        tables = [table for table in tables if len(table)] or tables[:1]
        if len(tables) == 1:
            return tables[0]
        tables = cls._align_columns(tables)
        names = tables[0].get_columns()
        columns = {name: np.concatenate([getattr(table, name) for table in tables]) for name in names}
        return tables[0]._replace_fields(columns)

    def freeze(self) -> Self:
        """Mark the columns read-only, so that incremental snapshots hash them only once."""
        for column in self.get_columns().values():
            column.flags.writeable = False
        return self

    def sort_rows(self, *leading_keys: AnyArray) -> Self:
        """Sort by ``leading_keys``, time, id and then all columns, so that arrival order has no effect."""
        keys = [*leading_keys, self.time, self.id]
        if _is_strictly_increasing(keys):
            return self
        # Use a more expensive sort only if the cheaper one leaves rows tied or out of order.
        order = np.argsort(keys[0], kind="stable")
        if not _is_strictly_increasing([key[order] for key in keys]):
            order = np.lexsort(keys[::-1])
            if not _is_strictly_increasing([key[order] for key in keys]):
                keys += [key for column in self.get_columns().values() for key in np.atleast_2d(column.T)]
                order = np.lexsort(keys[::-1])
        return self[order]

    @classmethod
    def _align_columns(cls, tables: Sequence[Self]) -> Sequence[Self]:
        """Return ``tables`` with equal column widths. Subclasses with variable widths override this."""
        return tables

    def _replace_fields(self, fields: dict[str, Any]) -> Self:
        return type(self)(**(vars(self) | fields))


@stored_as(LabelsV2)
@dataclass(frozen=True)
class Labels(ColumnarTable):
    """``time`` is when the label became known."""

    label: FloatArray


@stored_as(PredictionsV2)
@dataclass(frozen=True)
class Predictions(ColumnarTable):
    """``time`` is when the prediction was made."""

    value: FloatArray  # NaN if the prediction is not a scalar
    weight: AnyArray  # float32
    version: AnyArray  # uint32 name codes
    segments: AnyArray  # [row, segment field] uint32 name codes
    covariates: AnyArray  # [row, covariate] int8 normal scores
    challenger: FloatArray  # [row, 1] the challenger model's prediction, or [row, 0]
    probabilities: AnyArray  # [row, class] float32; all 0 if the event has none
    classes: tuple[str, ...]  # the column names of ``probabilities``

    def get_probabilities(self, classes: Sequence[str]) -> AnyArray:
        """Return [row, class] in the order of ``classes``, with 0 for a class that the table lacks."""
        if tuple(classes) == self.classes:
            return self.probabilities
        probabilities = np.zeros((len(self), len(classes)), np.float32)
        for class_index, name in enumerate(classes):
            if name in self.classes:
                probabilities[:, class_index] = self.probabilities[:, self.classes.index(name)]
        return probabilities

    def is_in_segment(self, segment_code: int) -> BoolArray:
        """Return a row mask. A segment's name includes its field's, so the code is unique across fields."""
        mask = np.zeros(len(self), bool)
        for column in self.segments.T:
            mask |= column == segment_code
        return mask

    def with_labels(self, label: FloatArray, label_time: IntArray) -> LabeledPredictions:
        return LabeledPredictions(**vars(self), label=label, label_time=label_time)

    @classmethod
    def _align_columns(cls, tables: Sequence[Self]) -> Sequence[Self]:
        """Unify the classes and the column widths, which a rebase or a configuration change can alter."""
        widths = [tuple(getattr(table, name).shape[1] for name in _FILL_VALUE_BY_COLUMN) for table in tables]
        if len(set(widths)) == len({table.classes for table in tables}) == 1:
            return tables
        classes = tuple(sorted({name for table in tables for name in table.classes}))
        max_widths = dict(zip(_FILL_VALUE_BY_COLUMN, np.max(widths, axis=0).tolist(), strict=True))
        aligned_tables = []
        for table in tables:
            padded_columns = {
                name: _pad_column(getattr(table, name), width, _FILL_VALUE_BY_COLUMN[name])
                for name, width in max_widths.items()
            }
            class_fields = {"probabilities": table.get_probabilities(classes), "classes": classes}
            aligned_tables.append(table._replace_fields(padded_columns | class_fields))
        return aligned_tables


@stored_as(LabeledPredictionsV2)
@dataclass(frozen=True)
class LabeledPredictions(Predictions):
    """Predictions joined with their labels."""

    label: FloatArray  # NaN if there is none
    label_time: IntArray  # when the label became known

    def drop_unlabeled(self) -> LabeledPredictions:
        return self.filter_rows(~np.isnan(self.label))

    def to_predictions(self) -> Predictions:
        fields = {name: value for name, value in vars(self).items() if name not in ("label", "label_time")}
        return Predictions(**fields)


def _take_rows(column: AnyArray, indices: IntArray) -> AnyArray:
    # ``take`` would iterate over every index even for a column of width 0.
    if column.shape[1:] == (0,):
        return np.empty((len(indices), 0), column.dtype)
    return column.take(indices, axis=0)


def _pad_column(column: AnyArray, width: int, fill_value: float) -> AnyArray:
    return np.pad(column, ((0, 0), (0, width - column.shape[1])), constant_values=fill_value)


def _is_strictly_increasing(keys: list[AnyArray]) -> bool:
    """Return whether the rows are in strictly increasing lexicographic order of ``keys``."""
    is_tied = np.ones(max(len(keys[0]) - 1, 0), bool)
    for key in keys:
        if np.any(is_tied & (key[1:] < key[:-1])):
            return False
        is_tied &= key[1:] == key[:-1]
        if not is_tied.any():
            return True
    return False
