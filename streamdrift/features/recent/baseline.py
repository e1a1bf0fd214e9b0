"""The recent baseline: models of the last weeks' rows, and the tests of a window against them."""

from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import BoolArray, FloatArray, IntArray, find_run_boundaries
from streamdrift.features.recent import fitting, kernels
from streamdrift.features.recent.rows import DAILY_PHASE_COUNT, PHASE_COUNT, Float32Array, RecentRows
from streamdrift.features.recent.tuning import (
    BASELINE_TUNING,
    INDICATOR_COUNT,
    WINDOW_TUNING,
    Scope,
    Statistic,
)
from streamdrift.times import DAY

_VALUE_STATISTICS = slice(Statistic.POINT_MASS, Statistic.DEFICIT + 1)
# Added to the row count of a phase, so that a phase with very few rows does not get a large weight.
_PHASE_PRIOR_ROWS = 3
# The integer that represents a weight of 1.
_WEIGHT_SCALE = 1 << 20


@dataclass(frozen=True)
class WindowComparison:
    """The tests at the end of one step. The first three arrays are [scope, column, statistic]."""

    z_scores: FloatArray  # NaN if not measured
    effects: FloatArray  # as in ``kernels.compare_sums``
    row_counts: FloatArray
    rows: RecentRows  # of the window
    step_start_row: int
    row_scores: Float32Array  # [row, column, statistic] without the point mass and the deficit
    extreme_values: Float32Array  # [column, 2] the window's point mass and deficit


def count_days(times: IntArray) -> int:
    """Return the number of UTC days among the ascending ``times``."""
    return len(find_run_boundaries(times // DAY)) - 1


def drop_expired_rows(rows: RecentRows) -> RecentRows:
    """Return the rows that are in some column's baseline."""
    is_needed = _find_baseline_cells(rows).any(axis=1)
    return rows.take(np.flatnonzero(is_needed)[-WINDOW_TUNING.max_retention_factor * _get_capacity(rows) :])


class RecentBaseline:
    """A function of ``rows`` alone, so it is refitted rather than stored."""

    def __init__(self, rows: RecentRows, is_categorical: BoolArray) -> None:
        tuning = BASELINE_TUNING
        self.rows = rows
        self.day_count = count_days(rows.times)
        self.is_categorical = is_categorical
        is_used = _find_baseline_cells(rows)
        self.values = np.where(is_used, rows.values, np.float32(np.nan))
        self._values_by_column = self.values.T.copy()
        self.marginals = fitting.fit_marginals(self.values, rows.previous_values, is_categorical)
        self.relations = fitting.fit_relations(
            self.marginals.compute_normal_scores(rows.included_values), is_used
        )

        distinct = fitting.ValueCounts.from_sorted(self.marginals.sorted_values)
        column_count = len(is_categorical)
        shares = distinct.counts / self.marginals.value_counts[distinct.columns]
        max_shares = np.zeros(column_count)
        np.maximum.at(max_shares, distinct.columns, shares)
        self._schedule = fitting.fit_schedule(rows, self.values, max_shares)
        self.cardinalities = np.bincount(distinct.columns, minlength=column_count)
        # Whether a column has few enough values to define slices.
        self.is_code = is_categorical | (self.cardinalities <= tuning.max_code_cardinality)
        collision_probabilities = np.bincount(distinct.columns, shares**2)
        # The probability that two rows are identical, if the columns are independent.
        self.collision_probability = float(collision_probabilities[collision_probabilities > 0].prod())

        row_shares = distinct.counts / is_used.sum(axis=0)[distinct.columns]
        is_slice = (row_shares >= tuning.min_slice_share) & (row_shares <= tuning.max_slice_share)
        slices = np.flatnonzero(is_slice & self.is_code[distinct.columns])
        slices = slices[np.lexsort((-row_shares[slices], ~is_categorical[distinct.columns[slices]]))]
        self._slice_columns = distinct.columns[slices[: tuning.max_slices]]
        self._slice_values = distinct.values[slices[: tuning.max_slices]]

        is_category = is_categorical[distinct.columns]
        category_keys = _encode_categories(distinct.columns[is_category], distinct.values[is_category])
        self._category_keys = category_keys
        # A baseline row's own category does not make it familiar.
        self.row_scores = self._score_rows(rows, is_used, category_keys[distinct.counts[is_category] > 1])
        # Numbers that are never rounded have no baseline count of decimals.
        unfamiliar_shares = fitting.compute_column_means(
            self.row_scores[:, :, Statistic.UNFAMILIAR].astype(np.float64)
        )
        self._is_unrounded = ~is_categorical & (unfamiliar_shares > tuning.max_unrounded_share)
        self._variances = np.ones((column_count, len(Statistic)))
        variances = fitting.compute_column_variances(
            self.row_scores[:, :, INDICATOR_COUNT:].astype(np.float64)
        )
        self._variances[:, INDICATOR_COUNT:] = np.maximum(variances, tuning.min_score_variance)
        self._phases = rows.phases
        self._phase_counts = np.bincount(self._phases, minlength=PHASE_COUNT)
        is_in_phase = self._phases[:, None] == np.arange(PHASE_COUNT)
        sums = _sum_scores(
            self.row_scores, np.column_stack([is_in_phase, self._match_slices(rows.included_values)])
        )
        self._phase_sums = sums[:PHASE_COUNT]
        self._slice_sums = sums[PHASE_COUNT:]

    def compare_window(self, rows: RecentRows, step_start_row: int, is_faulty: BoolArray) -> WindowComparison:
        """Test ``rows``, those from ``step_start_row``, and the slices of columns not ``is_faulty``."""
        row_scores = self._score_rows(rows, ~rows.is_excluded, self._category_keys)
        row_scores[:, self._is_unrounded, Statistic.UNFAMILIAR] = np.nan
        values = rows.included_values
        phases = rows.phases
        is_in_step = np.arange(len(rows)) >= step_start_row
        is_in_slice = self._match_slices(values) & ~is_faulty[self._slice_columns]
        sums = _sum_scores(row_scores, np.column_stack([is_in_step, np.ones(len(rows), bool), is_in_slice]))
        baseline_sums = np.concatenate([np.empty_like(sums[:2]), self._slice_sums])
        # A slice's baseline covers all phases, as the contrast with the other rows removes their effect.
        baseline_sums[1] = self._phase_sums.sum(axis=0)
        sums[2 + np.arange(len(self._slice_columns)), 1, self._slice_columns] = 0
        results = np.empty((3, len(Scope), *row_scores.shape[1:]))
        results[:, Scope.SLICE] = self._compare_sums(sums[1:], baseline_sums[1:])[:, 1]
        for scope, group, start_row in ((Scope.STEP, 0, step_start_row), (Scope.WINDOW, 1, 0)):
            weights = self._compute_phase_weights(phases[start_row:])
            baseline_sums[group] = np.einsum("p,pkcs->kcs", weights, self._phase_sums)
            extreme_values = self._sum_extreme_values(
                values[start_row:], weights, sums[group], baseline_sums[group]
            )
            groups = slice(group, group + 1)
            results[:, scope] = self._compare_sums(sums[groups], baseline_sums[groups])[:, 0]
        z_scores, effects, row_counts = results
        return WindowComparison(
            z_scores, effects, row_counts, rows, step_start_row, row_scores, extreme_values
        )

    def compute_row_weights(self, rows: RecentRows) -> Float32Array:
        """Return [baseline row] the weights that match the baseline to the hours of ``rows``."""
        return self._compute_phase_weights(rows.phases)[self._phases]

    def _score_rows(self, rows: RecentRows, is_tested: BoolArray, familiar_keys: IntArray) -> Float32Array:
        """Return [row, column, statistic]. A category is familiar if it is among ``familiar_keys``."""
        values = rows.included_values
        normal_scores = self.marginals.compute_normal_scores(values)
        scores = np.full((*values.shape, len(Statistic)), np.nan, np.float32)
        kernels.score_values(
            values,
            is_tested,
            rows.repeat_flags.copy(),
            self._schedule[rows.hours_of_week],
            normal_scores,
            self.marginals.compute_normal_scores(rows.previous_values.copy()),
            self.relations.compute_residuals(normal_scores),
            self.marginals.bounds,
            scores,
        )
        if len(familiar_keys):
            row_indices, columns = np.nonzero(is_tested & self.is_categorical & ~np.isnan(values))
            keys = _encode_categories(columns, values[row_indices, columns])
            nearest_keys = familiar_keys.take(familiar_keys.searchsorted(keys), mode="clip")
            scores[row_indices, columns, Statistic.UNFAMILIAR] = nearest_keys != keys
        return scores

    def _match_slices(self, values: Float32Array) -> BoolArray:
        """Return [row, slice]."""
        return values[:, self._slice_columns] == self._slice_values

    def _compute_phase_weights(self, phases: IntArray) -> Float32Array:
        """Return [phase] the weight of a baseline row, at most 1, for a window with ``phases``."""
        shares = np.bincount(phases, minlength=PHASE_COUNT) / len(phases)
        other_day_shares = np.concatenate([shares[DAILY_PHASE_COUNT:], shares[:DAILY_PHASE_COUNT]])
        weights = (shares + BASELINE_TUNING.other_day_weight * other_day_shares) / (
            self._phase_counts + _PHASE_PRIOR_ROWS
        )
        weights = (weights + BASELINE_TUNING.uniform_weight / len(self.rows)) * (self._phase_counts > 0)
        return (weights / weights.max()).astype(np.float32)

    def _sum_extreme_values(
        self,
        values: Float32Array,
        phase_weights: Float32Array,
        sums: Float32Array,
        baseline_sums: Float32Array,
    ) -> Float32Array:
        """Return [column, 2] the point mass and the deficit, and write their sums [2, column, statistic]."""
        sorted_values = np.sort(values.T.copy())
        counts = np.count_nonzero(~np.isnan(sorted_values), axis=1)
        extreme_values = np.full((len(counts), 2), np.nan, np.float32)
        marginals = self.marginals
        kernels.find_extreme_values(
            sorted_values, counts, marginals.sorted_values, marginals.value_counts, extreme_values
        )
        sums[0, :, _VALUE_STATISTICS] = np.count_nonzero(
            sorted_values[:, None] == extreme_values[:, :, None], axis=2
        )
        sums[1, :, _VALUE_STATISTICS] = counts[:, None]
        weight_sums = np.empty(extreme_values.shape)
        row_weights = np.rint(phase_weights * _WEIGHT_SCALE).astype(np.int64)[self._phases]
        kernels.sum_matching_weights(self._values_by_column, row_weights, extreme_values, weight_sums)
        baseline_sums[0, :, _VALUE_STATISTICS] = weight_sums / _WEIGHT_SCALE
        missing_sums = baseline_sums[:, :, Statistic.MISSING]
        baseline_sums[1, :, _VALUE_STATISTICS] = (missing_sums[1] - missing_sums[0])[:, None]
        return extreme_values

    def _compare_sums(self, sums: Float32Array, baseline_sums: Float32Array) -> FloatArray:
        output = np.full((3, 2, *sums.shape[2:]), np.nan)
        kernels.compare_sums(sums, baseline_sums, self._variances, output)
        return output


def _get_capacity(rows: RecentRows) -> int:
    """Return the number of values in a column's baseline."""
    day_starts = find_run_boundaries(rows.times // DAY)[:-1][-WINDOW_TUNING.baseline_days :]
    return max(len(rows) - int(day_starts.min(initial=len(rows))), WINDOW_TUNING.target_baseline_rows)


def _find_baseline_cells(rows: RecentRows) -> BoolArray:
    """Return [row, column] the newest values that are not excluded. A faulty column's reach further back."""
    is_included = ~rows.is_excluded
    return is_included & (np.cumsum(is_included[::-1], axis=0)[::-1] <= _get_capacity(rows))


def _encode_categories(columns: IntArray, codes: Float32Array) -> IntArray:
    return columns << 32 | codes.astype(np.int64)


def _sum_scores(scores: Float32Array, membership: BoolArray) -> Float32Array:
    """Return [group, sum or count, column, statistic] for ``membership`` [row, group]."""
    sums = np.zeros((membership.shape[1], 2 * scores[0].size), np.float32)
    flat_scores = scores.reshape(len(scores), -1)
    kernels.sum_scores(flat_scores, np.ascontiguousarray(membership), np.empty_like(sums[0]), sums)
    return sums.reshape(len(sums), 2, *scores.shape[1:])
