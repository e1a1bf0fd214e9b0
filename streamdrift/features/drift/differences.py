"""Window-to-window differences of the scan's statistics, and their comparison with their recent history.

Effects are in standard deviations of one reference event. To compare statistics with each other, an effect is
converted to the approximate fraction of events that would have to move to cause it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamdrift.arrays import BoolArray, FloatArray, IntArray
from streamdrift.detection.change_history import HISTORY_TUNING, ChangeHistory, is_unusual_change
from streamdrift.features.drift.scan import MultiscaleScan
from streamdrift.features.drift.statistic_groups import (
    DISTRIBUTION_CATEGORY,
    StatisticGroup,
    StatisticGroupIndex,
    make_group_key,
)
from streamdrift.reference.feature_statistics import FeatureStatisticSet
from streamdrift.reference.null_model import NullModel
from streamdrift.times import SECOND

# The peak of the normal density: a small shift of one standard deviation moves this fraction of events.
_FRACTION_PER_SD = 0.4


@dataclass(frozen=True)
class WindowDifferences:
    """The latest window of each scale against the time before it. Arrays are [scale, statistic]."""

    differences: FloatArray
    is_significant: BoolArray

    @property
    def significant_differences(self) -> FloatArray:
        return self.differences * self.is_significant


class DifferenceAnalyzer:
    """Measures the differences in ``scan``, and tests whether they are unusual."""

    def __init__(
        self,
        scan: MultiscaleScan,
        null_model: NullModel,
        statistics: FeatureStatisticSet,
        groups: StatisticGroupIndex,
    ) -> None:
        self._scan = scan
        self._null_model = null_model
        self._groups = groups
        self._skews = np.abs(statistics.skews)
        _, sample_sizes = statistics.compute_sums(null_model.summary[None])
        self.coverage = np.maximum(sample_sizes[0], 1) / null_model.event_count  # [statistic]
        # [statistic] For a rare event's rate, the standard deviation is about 1 / skew.
        self.fractions_per_sd = self.coverage / np.maximum(self._skews, 1 / _FRACTION_PER_SD)
        # [statistic] of one event; under 1 where a cycle explains a part of the variance
        self._deviations = np.sqrt(np.minimum(null_model.variance_profile.variance[0], 1))
        self._latest: tuple[int, WindowDifferences] | None = None  # with its step count

    def create_history(self, now: int) -> ChangeHistory:
        """Return a history that is seeded with the extremes of the reference's dependent statistics."""
        null_model = self._null_model
        profile = null_model.variance_profile
        event_counts = null_model.events_per_second * np.array(HISTORY_TUNING.window_durations) / SECOND
        event_counts = np.clip(event_counts, profile.window_sizes[0], profile.window_sizes[-1])
        sample_sizes = np.outer(event_counts, self.coverage)
        extremes = (profile.lower_extreme, profile.upper_extreme)
        z_scores = np.array([profile.interpolate(table, event_counts) for table in extremes])
        is_significant = profile.is_dependent & (z_scores > self._get_min_z_scores(sample_sizes))
        return ChangeHistory.from_seed(z_scores * is_significant / np.sqrt(sample_sizes), now)

    def measure_differences(self, now: int) -> WindowDifferences:
        """Return the differences at the latest step, which ends at ``now``."""
        scan = self._scan
        if self._latest and self._latest[0] == scan.step_count:
            return self._latest[1]
        rows = scan.get_active_rows()
        start_indices = [scan.find_window_index(rows, now - each) for each in HISTORY_TUNING.window_durations]
        by_scale = [self.measure_difference(rows, index) for index in start_indices]
        self._latest = scan.step_count, WindowDifferences(*map(np.array, zip(*by_scale, strict=True)))
        return self._latest[1]

    def measure_difference(self, rows: IntArray, index: int) -> tuple[FloatArray, BoolArray]:
        """Return the difference [statistic] for the window from ``rows[index]``, and its significance."""
        scan = self._scan
        preceding_start = int(scan.start_times[rows[index]]) - HISTORY_TUNING.preceding_duration
        preceding_index = min(max(scan.find_window_index(rows, preceding_start), index + 1), len(rows) - 1)
        effects, sizes = scan.get_interval_effects(rows[index])
        # Without earlier events these effects are 0, which is the reference.
        preceding_effects, preceding_sizes = scan.get_interval_effects(rows[preceding_index], rows[index])
        differences = (effects - preceding_effects) * (sizes > 0)
        effective_sizes = np.maximum(sizes * preceding_sizes / np.maximum(sizes + preceding_sizes, 1), 1)
        z_scores = np.abs(differences) * np.sqrt(effective_sizes)
        return differences, (z_scores > self._get_min_z_scores(effective_sizes)) & (preceding_sizes > 0)

    def is_unusual(
        self,
        history: ChangeHistory,
        group: StatisticGroup,
        statistic_indices: IntArray,
        differences: FloatArray,
        *,
        is_fault: bool,
        is_near_range: bool = False,
    ) -> bool:
        """Return whether ``differences`` [scale, index] of those statistics are unusual for ``group``.

        Drift must also be unusual for the stream's median feature. Outliers that are drift, or are just past
        the range (``is_near_range``), must also be unusual for their feature's distribution.
        """
        typical = history.get_typical_excursions() * self.fractions_per_sd
        compared_groups = [group]
        if is_near_range or not is_fault:
            compared_groups.append(
                self._groups.get(make_group_key(DISTRIBUTION_CATEGORY, group.features), group)
            )
        limits = [typical[:, each.statistic_indices].max(axis=1) for each in compared_groups]
        if not is_fault:
            indices, starts = self._distribution_indices
            limits.append(np.median(np.maximum.reduceat(typical[:, indices], starts, axis=1), axis=1))
        fractions = (np.abs(differences) * self.fractions_per_sd[statistic_indices]).max(axis=1, initial=0)
        return is_unusual_change(fractions, np.max(limits, axis=0), is_fault=is_fault and not is_near_range)

    @cached_property
    def _distribution_indices(self) -> tuple[IntArray, IntArray]:
        """The statistics of all distribution groups, and the position at which each group begins."""
        members = [g.statistic_indices for g in self._groups.values() if g.category == DISTRIBUTION_CATEGORY]
        return np.concatenate(members), np.cumsum([0, *map(len, members[:-1])])

    def _get_min_z_scores(self, sample_sizes: FloatArray) -> FloatArray:
        """Return the significance threshold, with the Cornish-Fisher correction for skew."""
        z_score = HISTORY_TUNING.min_z_score
        return self._deviations * (z_score + (z_score**2 - 1) / 6 * self._skews / np.sqrt(sample_sizes))
