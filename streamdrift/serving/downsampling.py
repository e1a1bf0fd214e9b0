"""Reduces metric rows to one per series and time step. A series is a metric, a feature and a segment.

A period may be published again, so a provisional row is kept as it is until its final revision replaces it.
Only final rows are pooled, with the weights that the report's charts use. A pooled row cannot be revised.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamdrift.arrays import BoolArray, FloatArray, IntArray
from streamdrift.incidents.metrics import METRICS_SCHEMA
from streamdrift.report.time_series import MetricSelection

_SERIES_COLUMNS = ("metric", "feature", "segment")
_COLUMNS = ("start", "end", *_SERIES_COLUMNS, "value", "low", "high", "events", "provisional")
HISTORY_SCHEMA = pa.schema([*map(METRICS_SCHEMA.field, _COLUMNS), ("is_pooled", pa.bool_())])

_SUMMED_METRICS = ("events",)
_MAXIMIZED_METRICS = ("drift_score", "loss_max")
_MAX_PROVISIONAL_PERIODS_PER_STEP = 24  # the earliest ones; the others enter when they are final


def downsample_rows(table: pa.Table, step_duration: int) -> pa.Table:
    """Return the rows of ``table``, which has ``HISTORY_SCHEMA``, pooled by step and sorted by series.

    Of two revisions of a period, the later row applies. Rows without a value are dropped.
    """
    rows = MetricSelection(table)
    codes = [rows.encode_column(column).indices.to_numpy() for column in _SERIES_COLUMNS]
    order = np.lexsort((~_get_flags(table, "is_pooled"), rows.start_times, *codes[::-1]))
    series_ids = np.cumsum(np.diff(np.array(codes)[:, order], prepend=-1).any(axis=0))
    rows = MetricSelection(table.take(order))
    is_kept = _find_current_revisions(rows, series_ids) & np.isfinite(rows.get_float_column("value"))
    is_kept &= ~_find_excess_provisional_rows(rows, is_kept, step_duration)
    rows = MetricSelection(rows.table.filter(is_kept))
    return _pool_rows(rows, series_ids[is_kept], step_duration) if len(rows) else rows.table


def _get_flags(table: pa.Table, column: str) -> BoolArray:
    return table[column].fill_null(False).to_numpy()


def _find_current_revisions(rows: MetricSelection, series_ids: IntArray) -> BoolArray:
    """Mark the sorted rows that have no later revision, and whose period is not part of a pooled row."""
    is_pooled = _get_flags(rows.table, "is_pooled")
    is_last_revision = (np.diff(series_ids, append=-1) != 0) | (np.diff(rows.start_times, append=0) != 0)
    pooled_indices = np.maximum.accumulate(np.where(is_pooled, np.arange(len(rows)), 0))
    is_covered = (
        is_pooled[pooled_indices]
        & (series_ids[pooled_indices] == series_ids)
        & (rows.end_times <= rows.end_times[pooled_indices])
    )
    return is_pooled | (is_last_revision & ~is_covered)


def _find_excess_provisional_rows(rows: MetricSelection, is_kept: BoolArray, step_duration: int) -> BoolArray:
    is_provisional = is_kept & _get_flags(rows.table, "provisional")
    start_times = np.unique(rows.start_times[is_provisional])
    steps = start_times // step_duration
    ranks = np.arange(len(steps)) - np.searchsorted(steps, steps)
    return is_provisional & np.isin(rows.start_times, start_times[ranks >= _MAX_PROVISIONAL_PERIODS_PER_STEP])


def _pool_rows(rows: MetricSelection, series_ids: IntArray, step_duration: int) -> pa.Table:
    """Pool each run of final rows in one series and step into a row that spans their periods."""
    table = rows.table
    is_poolable = ~_get_flags(table, "provisional") & (rows.end_times - rows.start_times < step_duration)
    continues_run = (
        is_poolable[1:]
        & is_poolable[:-1]
        & (np.diff(series_ids) == 0)
        & (np.diff(rows.start_times // step_duration) == 0)
    )
    run_starts = np.flatnonzero(np.append(True, ~continues_run))
    run_lengths = np.diff(run_starts, append=len(rows))
    first_rows = table.take(run_starts)

    def sum_runs(terms: FloatArray) -> FloatArray:
        return np.add.reduceat(terms, run_starts)

    def has_metric(metrics: tuple[str, ...]) -> BoolArray:
        return pc.is_in(first_rows["metric"], pa.array(metrics)).to_numpy()

    values = rows.get_float_column("value")
    event_counts = np.nan_to_num(rows.get_float_column("events"))
    weights = np.maximum(event_counts, 1)
    weights /= np.repeat(sum_runs(weights), run_lengths)
    with np.errstate(invalid="ignore", over="ignore"):
        pooled_values = np.select(
            [has_metric(_SUMMED_METRICS), has_metric(_MAXIMIZED_METRICS)],
            [sum_runs(values), np.maximum.reduceat(values, run_starts)],
            sum_runs(weights * values),
        )
        # Periods are independent samples, so their margins of error add in quadrature.
        lows = pooled_values - np.sqrt(sum_runs((weights * (values - rows.get_float_column("low"))) ** 2))
        highs = pooled_values + np.sqrt(sum_runs((weights * (rows.get_float_column("high") - values)) ** 2))
    pooled_columns = {
        "end": np.maximum.reduceat(rows.end_times, run_starts),
        "value": pooled_values,
        "low": lows,
        "high": highs,
        "events": sum_runs(event_counts).astype(np.int64),
        "is_pooled": _get_flags(first_rows, "is_pooled") | (run_lengths > 1),
    }
    arrays = [
        pa.array(pooled_columns[field.name], field.type, from_pandas=True)
        if field.name in pooled_columns
        else first_rows[field.name]
        for field in HISTORY_SCHEMA
    ]
    return pa.Table.from_arrays(arrays, schema=HISTORY_SCHEMA)
