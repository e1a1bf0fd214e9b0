"""Filters and groups rows of the metric table, and resamples them to a chart's time grid.

A row holds one metric's value over one reporting period, from its ``start`` to its ``end``.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamdrift.arrays import FloatArray, IntArray
from streamdrift.incidents.formatting import round_significant
from streamdrift.stats.jackknife import sum_by_group
from streamdrift.times import DAY, HOUR, WEEK

# Steps that divide a day, or are whole days or weeks. Others would alias with daily and weekly seasonality.
_CALENDAR_STEP_DURATIONS = (
    *(hours * HOUR for hours in (1, 2, 3, 6, 12)),
    *(days * DAY for days in (1, 2, 3)),
    *(weeks * WEEK for weeks in (1, 2, 4)),
)
_MAX_STEP_ROUNDING_FACTOR = 3  # a calendar step is used only if it is under this multiple of the minimum


class TimeRange(NamedTuple):
    start: int
    end: int


@dataclass(frozen=True)
class PooledMetricSeries:
    """Event-weighted statistics of metric rows. Each array is [step], with NaN for a step without values."""

    value: FloatArray  # the mean
    low: FloatArray  # the bounds of the mean's confidence interval
    high: FloatArray
    max_value: FloatArray
    event_count: FloatArray  # 0 for a step without values
    provisional_proportion: FloatArray  # of the events, in rows that may still be revised


@dataclass(frozen=True)
class ChartTimeGrid:
    """Consecutive time steps of equal duration."""

    start_time: int
    step_duration: int
    step_count: int


class _Overlaps(NamedTuple):
    """One entry for each combination of a row and a step that its period overlaps."""

    rows: IntArray
    steps: IntArray
    fractions: FloatArray  # of the row's period that is in the step


@dataclass(frozen=True)
class MetricSelection:
    """An immutable subset of the metric table's rows."""

    table: pa.Table

    def __len__(self) -> int:
        return self.table.num_rows

    @cached_property
    def start_times(self) -> IntArray:
        return self.table["start"].cast(pa.int64()).to_numpy()

    @cached_property
    def end_times(self) -> IntArray:
        """Each row's exclusive end. An empty period is extended to one microsecond."""
        return np.maximum(self.table["end"].cast(pa.int64()).to_numpy(), self.start_times + 1)

    def get_float_column(self, column: str) -> FloatArray:
        """Return ``column`` as floats, with NaN for null."""
        return self.table[column].cast(pa.float64(), safe=False).to_numpy()

    def filter_equal(self, **values_by_column: str | None) -> MetricSelection:
        """Return the rows that have the given value in each column. ``None`` matches null."""
        table = self.table
        for column, value in values_by_column.items():
            table = table.filter(table[column].is_null() if value is None else pc.equal(table[column], value))
        return MetricSelection(table)

    def filter_not_null(self, column: str) -> MetricSelection:
        return MetricSelection(self.table.filter(self.table[column].is_valid()))

    def filter_by_time(self, start: int, end: int) -> MetricSelection:
        """Return the rows whose period's midpoint is in ``[start, end)``."""
        midpoints = (self.start_times + self.end_times) // 2
        return MetricSelection(self.table.filter((start <= midpoints) & (midpoints < end)))

    def filter_ending_after(self, time: int) -> MetricSelection:
        return MetricSelection(self.table.filter(self.end_times > time))

    def group_by(self, column: str) -> dict[str | None, MetricSelection]:
        """Return the rows for each value of ``column``, in the order of the values' first occurrence."""
        encoded = self.encode_column(column)
        codes = encoded.indices.to_numpy()
        sorted_table = self.table.take(np.argsort(codes, kind="stable"))
        row_counts = np.bincount(codes)
        offsets = np.cumsum(row_counts) - row_counts
        return {
            value: MetricSelection(sorted_table.slice(offset, row_count))
            for value, offset, row_count in zip(
                encoded.dictionary.to_pylist(), offsets, row_counts, strict=True
            )
        }

    def build_grid(self, max_steps: int) -> ChartTimeGrid:
        """Cover all rows with at most ``max_steps``. A step is a multiple of the median period."""
        start_time = int(self.start_times.min())
        duration = int(self.end_times.max()) - start_time
        period = int(np.median(self.end_times - self.start_times))
        min_step = period * _divide_ceil(duration, period * max_steps)
        calendar_steps = (
            step
            for step in _CALENDAR_STEP_DURATIONS
            if min_step <= step < _MAX_STEP_ROUNDING_FACTOR * min_step and step % period == 0
        )
        step_duration = next(calendar_steps, min_step)
        return ChartTimeGrid(start_time, step_duration, _divide_ceil(duration, step_duration))

    def pool_all_rows(self) -> PooledMetricSeries:
        """Return the statistics of all rows, as a series of one step."""
        row_count = len(self)
        overlaps = _Overlaps(np.arange(row_count), np.zeros(row_count, np.int64), np.ones(row_count))
        return self._pool_rows(overlaps, step_count=1)

    def resample_mean(self, grid: ChartTimeGrid) -> PooledMetricSeries:
        """Return the statistics per step. A row's weight is divided among the steps that it overlaps."""
        return self._pool_rows(self._find_overlaps(grid), grid.step_count)

    def resample_sum(self, grid: ChartTimeGrid) -> FloatArray:
        """Return the sum per step. A row's value is divided among the steps that it overlaps."""
        overlaps = self._find_overlaps(grid)
        values = np.nan_to_num(self.get_float_column("value"))[overlaps.rows]
        return sum_by_group(overlaps.steps, values * overlaps.fractions, grid.step_count)

    def encode_column(self, column: str) -> pa.DictionaryArray:
        """Return ``column`` as codes in the order of first occurrence. Null has a code too."""
        return self.table[column].combine_chunks().dictionary_encode(null_encoding="encode")

    def _find_overlaps(self, grid: ChartTimeGrid) -> _Overlaps:
        # [row], with times relative to the start of the grid
        starts = self.start_times - grid.start_time
        ends = self.end_times - grid.start_time
        start_steps = np.clip(starts // grid.step_duration, 0, grid.step_count)
        end_steps = np.clip(_divide_ceil(ends, grid.step_duration), 0, grid.step_count)
        step_counts = end_steps - start_steps
        # [overlap]
        rows = np.repeat(np.arange(len(self)), step_counts)
        steps: IntArray = end_steps[rows] - np.cumsum(step_counts)[rows] + np.arange(len(rows))
        overlap_starts = np.maximum(starts[rows], steps * grid.step_duration)
        overlap_ends = np.minimum(ends[rows], (steps + 1) * grid.step_duration)
        return _Overlaps(rows, steps, (overlap_ends - overlap_starts) / (ends - starts)[rows])

    def _pool_rows(self, overlaps: _Overlaps, step_count: int) -> PooledMetricSeries:
        has_value = np.isfinite(self.get_float_column("value")[overlaps.rows])
        rows = overlaps.rows[has_value]
        steps = overlaps.steps[has_value]
        values = self.get_float_column("value")[rows]
        weights = np.fmax(self.get_float_column("events")[rows], 1) * overlaps.fractions[has_value]
        total_weights = sum_by_group(steps, weights, step_count)

        def compute_mean(terms: FloatArray) -> FloatArray:
            return sum_by_group(steps, weights * terms, step_count) / total_weights

        def pool_margins(margins: FloatArray) -> FloatArray:
            # Periods are independent samples, so their margins of error add in quadrature.
            return np.sqrt(sum_by_group(steps, (weights * margins) ** 2, step_count)) / total_weights

        max_values = np.full(step_count, np.nan)
        np.fmax.at(max_values, steps, values)
        with np.errstate(invalid="ignore", over="ignore"):
            means = compute_mean(values)
            return PooledMetricSeries(
                value=means,
                low=means - pool_margins(values - self.get_float_column("low")[rows]),
                high=means + pool_margins(self.get_float_column("high")[rows] - values),
                max_value=max_values,
                event_count=total_weights,
                provisional_proportion=compute_mean(
                    np.nan_to_num(self.get_float_column("provisional")[rows])
                ),
            )


def to_rounded_list(values: FloatArray, significant_digits: int = 4) -> list[float | None]:
    """Round ``values`` for the page's JSON, with ``None`` for a value that is not finite."""
    return [round_significant(v, significant_digits) if np.isfinite(v) else None for v in values.tolist()]


def _divide_ceil[T: (int, IntArray)](dividend: T, divisor: int) -> T:
    return -(-dividend // divisor)
