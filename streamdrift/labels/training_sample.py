"""The training sample: a bounded sample of predictions with the bin codes of all their features.

The pre-aggregators keep the rows whose id hash is under a threshold, so a label finds its row by id. The
sample is part of the label pipeline's state because that pipeline may run weeks behind the feature pipeline.
When it is full, rows are dropped by priority sampling (Duffield, Lund and Thorup 2007), so that a row's
probability of being kept is inversely proportional to its age. Times are integer microseconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from streamdrift.arrays import AnyArray, CodeArray, HashArray
from streamdrift.labels.join.columnar_log import ColumnarLog
from streamdrift.labels.join.reorder_buffer import ReorderBuffer
from streamdrift.labels.tables import LabeledPredictions, Labels
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import (
    SampledPredictionsV2,
    SampledSeriesV2,
    TrainingSampleStateV2,
)
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.sketches.row_sample import hash_rows, mix_bits
from streamdrift.times import DAY, MAX_TIMESTAMP, SECOND


@dataclass(frozen=True)
class TrainingSampleTuning:
    daily_rows: int = 8000
    max_series: int = 512
    # The limits of the labeled rows, and separately of those that await a label.
    max_rows: int = 1 << 15
    max_bytes: int = 4 << 20
    # The sample is compacted when it exceeds those limits together by this factor.
    compaction_factor: float = 1.25


TRAINING_SAMPLE_TUNING = TrainingSampleTuning()

_MAX_HASH = 2**64 - 1


@stored_as(SampledSeriesV2)
@dataclass(frozen=True)
class SampledSeries:
    """One column of ``SampledPredictions.bin_codes``."""

    feature: str
    is_numeric: bool


@stored_as(SampledPredictionsV2)
@dataclass(frozen=True)
class SampledPredictions(LabeledPredictions):
    """``label_time`` is when the label was released for evaluation."""

    bin_codes: CodeArray  # [row, series]; see ``sketches.slots``
    sampling_weight: AnyArray  # float32: the inverse of the probability that compaction has kept the row

    @classmethod
    def _align_columns(cls, tables: Sequence[Self]) -> Sequence[Self]:
        """Rows from before and after a rebase may meet in a buffer."""
        width = max(table.bin_codes.shape[1] for table in tables)
        return super()._align_columns([table.with_series_count(width) for table in tables])

    def with_series_count(self, count: int) -> Self:
        if (missing_count := count - self.bin_codes.shape[1]) == 0:
            return self
        return replace(
            self, bin_codes=np.pad(self.bin_codes, ((0, 0), (0, max(missing_count, 0))))[:, :count]
        )


def list_sampled_series(layout: SummaryLayout) -> tuple[SampledSeries, ...]:
    series = layout.series[: TRAINING_SAMPLE_TUNING.max_series]
    return tuple(SampledSeries(each.feature, each.is_numeric) for each in series)


def compute_max_sample_hash(events_per_second: float) -> int:
    """Return the largest hash that the pre-aggregators sample."""
    sampling_rate = TRAINING_SAMPLE_TUNING.daily_rows / max(events_per_second * DAY / SECOND, 1)
    return min(int(sampling_rate * _MAX_HASH), _MAX_HASH)


def sample_predictions(
    rows: LabeledPredictions, bin_codes: CodeArray, max_hash: int, *, keep_unidentified: bool
) -> SampledPredictions | None:
    """Return the sample of ``rows``, whose features are ``bin_codes`` [series, row].

    A row with an id gets its label when that is released. If ``keep_unidentified``, a row without an id is
    sampled by its content, provided that it has an inline label.
    """
    hashes = rows.id
    is_eligible = hashes != 0
    if keep_unidentified and not is_eligible.all():
        hashes = np.where(is_eligible, hashes, _hash_content(rows, bin_codes))
        is_eligible |= ~np.isnan(rows.label)
    indices = np.flatnonzero(is_eligible & (hashes <= np.uint64(max_hash)))
    if not len(indices):
        return None
    rows = rows[indices]
    columns = vars(replace(rows, label=np.where(rows.id == 0, rows.label, np.nan)))
    codes = np.ascontiguousarray(bin_codes[:, indices].T)
    return SampledPredictions(**columns, bin_codes=codes, sampling_weight=np.ones(len(rows), np.float32))


@stored_as(TrainingSampleStateV2)
@dataclass
class TrainingSample:
    """Its content depends only on the rows, and on the times at which ``compact_rows`` is called."""

    buffer: ReorderBuffer[SampledPredictions] = field(default_factory=ReorderBuffer)
    rows: ColumnarLog[SampledPredictions] = field(default_factory=ColumnarLog)
    # The labels released since the last compaction. Their ``time`` is that of the release.
    labels: ColumnarLog[Labels] = field(default_factory=ColumnarLog)

    def admit_rows(self, end_time: int) -> None:
        """Move the rows before ``end_time`` from the buffer to the sample."""
        if rows := self.buffer.pop_before(end_time):
            self.rows.append(rows)

    def add_labels(self, released: LabeledPredictions, max_hash: int) -> None:
        is_sampled = released.id <= np.uint64(max_hash)
        if is_sampled.any():
            self.labels.append(
                Labels(released.id, released.label_time, released.label).filter_rows(is_sampled)
            )

    def get_labeled_rows(self, now: int) -> SampledPredictions | None:
        """Return the rows whose label was released by ``now``, in time order, with their sampling weights."""
        if not self.rows:
            return None
        rows = self._attach_labels(now)
        rows = rows.filter_rows(~np.isnan(rows.label) & (rows.label_time <= now))
        return replace(rows, weight=rows.weight * rows.sampling_weight) or None

    def compact_rows(self, now: int, horizon: int) -> None:
        """Enforce the size limits, and drop the rows that have awaited a label for over ``horizon``."""
        tuning = TRAINING_SAMPLE_TUNING
        if not self.rows:
            if self.labels:
                self.clear_rows()
            return
        last_row = self.rows.slice(self.rows.end_position - 1, self.rows.end_position)
        row_bytes = last_row.bin_codes.nbytes + last_row.probabilities.nbytes
        max_row_count = min(tuning.max_rows, tuning.max_bytes // max(row_bytes, 1))
        if max(len(self.rows), len(self.labels)) <= 2 * tuning.compaction_factor * max_row_count:
            return
        rows = self._attach_labels(MAX_TIMESTAMP)
        is_labeled = ~np.isnan(rows.label)
        parts = (rows[is_labeled], rows[~is_labeled & (rows.time >= now - horizon)])
        rows = rows.concat([_downsample_by_age(part, max_row_count, now) for part in parts])
        self.clear_rows()
        self.rows.append(rows[np.argsort(rows.time, kind="stable")])

    def clear_rows(self) -> None:
        self.rows = ColumnarLog()
        self.labels = ColumnarLog()

    def _attach_labels(self, now: int) -> SampledPredictions:
        """Return the first row of each id, with the first label that was released for it by ``now``."""
        rows = self.rows.slice(0, self.rows.end_position)
        is_first = rows.id == 0
        is_first[np.unique(rows.id, return_index=True)[1]] = True
        rows = rows.filter_rows(is_first)
        labels = self.labels.slice(0, self.labels.end_position) if self.labels else None
        if not labels or not (labels := labels.filter_rows(labels.time <= now)):
            return rows
        ids, first_indices = np.unique(labels.id, return_index=True)
        indices = first_indices[np.searchsorted(ids, rows.id).clip(max=len(ids) - 1)]
        is_joined = (labels.id[indices] == rows.id) & np.isnan(rows.label)
        return replace(
            rows,
            label=np.where(is_joined, labels.label[indices], rows.label),
            label_time=np.where(is_joined, labels.time[indices], rows.label_time),
        )


def _hash_content(rows: LabeledPredictions, bin_codes: CodeArray) -> HashArray:
    return mix_bits(hash_rows(bin_codes.astype(np.int32)) ^ mix_bits(rows.time))


def _downsample_by_age(rows: SampledPredictions, max_row_count: int, now: int) -> SampledPredictions:
    if len(rows) <= max_row_count:
        return rows
    # Mixing again makes these independent of the hashes that selected the rows.
    uniforms = mix_bits(rows.id ^ _hash_content(rows, rows.bin_codes.T)) / _MAX_HASH
    ages = np.maximum(now - rows.time, 1)
    priorities = uniforms * ages
    order = np.argsort(priorities, kind="stable")
    weights = np.maximum(rows.sampling_weight, ages / priorities[order[max_row_count]])
    return replace(rows, sampling_weight=weights.astype(np.float32))[np.sort(order[:max_row_count])]
