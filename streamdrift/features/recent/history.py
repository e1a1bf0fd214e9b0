"""The rows of the recent-baseline detector, as they pass from the window into the baseline."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from streamdrift.arrays import BoolArray, find_run_boundaries
from streamdrift.features.recent.baseline import RecentBaseline, count_days, drop_expired_rows
from streamdrift.features.recent.kernels import LOWER_LIMIT, UPPER_LIMIT
from streamdrift.features.recent.rows import ENTITY_KEY_COUNT, Float32Array, RecentRows
from streamdrift.features.recent.tuning import WINDOW_TUNING
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.features import RowHistoryStateV2
from streamdrift.sketches.calendar_terms import to_local_times
from streamdrift.sketches.row_sample import RowSample, hash_rows
from streamdrift.times import DAY, HOUR, WEEK

# The Unix epoch was a Thursday.
_FIRST_MONDAY = 4 * DAY
# Entity key 0 is the stream itself. If ``fields.entity`` is set, key 1 is that field.
DECLARED_ENTITY = -1


@stored_as(RowHistoryStateV2)
@dataclass
class RowHistoryState:
    latest_rows: RecentRows  # the window, after the rows that await the next refit
    baseline_rows: RecentRows
    entity_columns: list[int]  # of the entity keys from 1; each is a column index or DECLARED_ENTITY

    @staticmethod
    def create(column_count: int) -> RowHistoryState:
        return RowHistoryState(
            RecentRows.create_empty(column_count), RecentRows.create_empty(column_count), []
        )


class RowHistory:
    """Updates ``state`` in place. Times are in microseconds."""

    def __init__(
        self,
        state: RowHistoryState,
        is_categorical: BoolArray,
        time_zone: str,
        declared_ranges: Float32Array | None = None,
    ) -> None:
        """``declared_ranges`` [column, 2] extend the limits beyond which a value is far outside."""
        tuning = WINDOW_TUNING
        self._state = state
        self._is_categorical = is_categorical
        self._time_zone = time_zone
        self._declared_ranges = declared_ranges
        self._baseline: RecentBaseline | None = None
        self._is_baseline_stale = True
        daily_rows = tuning.max_daily_baseline_values // len(is_categorical)
        self._max_daily_rows = min(
            max(daily_rows, tuning.min_daily_baseline_rows), tuning.max_daily_baseline_rows
        )

    def get_baseline(self) -> RecentBaseline | None:
        """Return the baseline, or None while it has too few rows."""
        if self._is_baseline_stale:
            rows = self._state.baseline_rows
            is_ready = (
                len(rows) >= WINDOW_TUNING.min_baseline_rows
                and count_days(rows.times) >= WINDOW_TUNING.min_baseline_days
            )
            self._baseline = RecentBaseline(rows, self._is_categorical) if is_ready else None
            if self._baseline and self._declared_ranges is not None:
                bounds = self._baseline.marginals.bounds
                bounds[:, LOWER_LIMIT] = np.minimum(bounds[:, LOWER_LIMIT], self._declared_ranges[:, 0])
                bounds[:, UPPER_LIMIT] = np.maximum(bounds[:, UPPER_LIMIT], self._declared_ranges[:, 1])
            self._is_baseline_stale = False
        return self._baseline

    def add_step(
        self, sample: RowSample, end_time: int, is_ignored: BoolArray, faulty_columns: Collection[int]
    ) -> tuple[RecentRows, int]:
        """Add the step that ends at ``end_time``. Return the window, and the step's first row in it.

        Values of the columns that are ``is_ignored`` are never used. Those of ``faulty_columns`` are tested,
        but do not enter the baseline.
        """
        state = self._state
        baseline = self.get_baseline()
        if baseline and baseline.collision_probability < WINDOW_TUNING.max_collision_probability:
            keys = hash_rows(sample.values.view(np.int32).T) ^ sample.times.astype(np.uint64)
            sample = sample.take(np.sort(np.unique(keys, return_index=True)[1]))
        if not state.entity_columns and sample.entities.any():
            state.entity_columns.append(DECLARED_ENTITY)
        entity_keys = np.zeros((len(sample), ENTITY_KEY_COUNT), np.uint64)
        entity_keys[:, 0] = 1
        for key, column in enumerate(state.entity_columns, 1):
            is_declared = column == DECLARED_ENTITY
            entity_keys[:, key] = sample.entities if is_declared else np.fmax(sample.values[:, column] + 1, 0)
        hours_of_week = (to_local_times(sample.times, self._time_zone) - _FIRST_MONDAY) % WEEK // HOUR
        is_excluded = np.tile(is_ignored, (len(sample), 1))
        rows = state.latest_rows.append_rows(
            sample.times, sample.hashes, hours_of_week, sample.values, entity_keys, is_excluded
        )
        state.latest_rows = rows

        start_row = int(rows.times.searchsorted(end_time - WINDOW_TUNING.window_duration))
        start_row = max(min(start_row, len(rows) - WINDOW_TUNING.min_window_rows, len(rows) - len(sample)), 0)
        # Only whole days enter the baseline.
        window_start_time = int(rows.times[start_row])
        old_times = rows.times[: rows.times.searchsorted(window_start_time - window_start_time % DAY)]
        is_complete = baseline is not None and 2 * baseline.day_count > WINDOW_TUNING.baseline_days
        if count_days(old_times) >= (WINDOW_TUNING.refit_days if is_complete else 1):
            self._admit_rows(len(old_times), faulty_columns)
        return rows.take(slice(start_row, None)), len(rows) - len(sample) - start_row

    def end_seed(self, is_thinned: bool) -> None:
        """Move all rows to the baseline. Consecutive rows of a thinned seed say nothing about repeats."""
        state = self._state
        self._admit_rows(len(state.latest_rows), ())
        if is_thinned:
            state.baseline_rows = replace(
                state.baseline_rows, repeat_flags=np.zeros_like(state.baseline_rows.repeat_flags)
            )

    def discard_latest_values(self, column: int, end_time: int) -> None:
        """Exclude the values of ``column`` before ``end_time`` that are not yet in the baseline."""
        rows = self._state.latest_rows
        self._state.latest_rows = rows.set_excluded(
            column, rows.is_excluded[:, column] | (rows.times < end_time)
        )

    def delete_rows(self, start_time: int, end_time: int) -> None:
        """Delete the rows in ``[start_time, end_time)``, which ``restart_baseline`` would include."""
        state = self._state
        state.latest_rows, state.baseline_rows = (
            rows.take((rows.times < start_time) | (rows.times >= end_time))
            for rows in (state.latest_rows, state.baseline_rows)
        )
        self._is_baseline_stale = True

    def restart_baseline(self, column: int, start_time: int) -> None:
        """Make the values of ``column`` from ``start_time`` on its whole baseline."""
        state = self._state
        state.latest_rows = state.latest_rows.set_excluded(column, state.latest_rows.times < start_time)
        state.baseline_rows = state.baseline_rows.set_excluded(column, state.baseline_rows.times < start_time)
        self._is_baseline_stale = True

    def restore_baseline(self, column: int, start_time: int) -> None:
        """Reverse ``restart_baseline``. The latest values are still tested."""
        state = self._state
        state.baseline_rows = state.baseline_rows.set_excluded(
            column, state.baseline_rows.times >= start_time
        )
        self._is_baseline_stale = True

    def _admit_rows(self, row_count: int, faulty_columns: Collection[int]) -> None:
        """Move the first ``row_count`` of the latest rows to the baseline, and thin them."""
        state = self._state
        rows = state.latest_rows.take(slice(row_count))
        state.latest_rows = state.latest_rows.take(np.arange(row_count, len(state.latest_rows)))
        boundaries = find_run_boundaries(rows.times // DAY)
        day_starts = np.repeat(boundaries[:-1], np.diff(boundaries))
        order = np.lexsort((rows.hashes, day_starts))
        rows = rows.take(np.sort(order[np.arange(len(rows)) - day_starts < self._max_daily_rows]))
        rows.is_excluded[:, list(faulty_columns)] = True
        state.baseline_rows = drop_expired_rows(RecentRows.concat([state.baseline_rows, rows]))
        self._is_baseline_stale = True
        if baseline := self.get_baseline():
            self._add_entity_columns(baseline)

    def _add_entity_columns(self, baseline: RecentBaseline) -> None:
        """Fill the free entity keys with the categorical columns that have the most categories."""
        columns = self._state.entity_columns
        cardinalities = baseline.cardinalities * self._is_categorical
        for column in np.argsort(-cardinalities, kind="stable")[:ENTITY_KEY_COUNT].tolist():
            is_eligible = cardinalities[column] >= WINDOW_TUNING.min_entity_count and column not in columns
            if is_eligible and len(columns) < ENTITY_KEY_COUNT - 1:
                columns.append(column)
