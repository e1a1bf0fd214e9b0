"""Groups the statistics that share one alarm and one finding.

A feature's distribution is one group, and each type of fault is another, so that an alarm for nulls does not
mask a later shift, nor the reverse.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamdrift.arrays import IntArray
from streamdrift.reference.feature_statistics import NO_SERIES, FeatureStatisticSet, StatisticType
from streamdrift.sketches.layout import SummaryLayout

DISTRIBUTION_CATEGORY = "values"

_DISTRIBUTION_STATISTIC_TYPES = {
    StatisticType.LOCATION,
    StatisticType.SCALE,
    StatisticType.SHAPE,
    StatisticType.CATEGORY,
    StatisticType.OUT_OF_RANGE,
    StatisticType.SEGMENT,
}


@dataclass(frozen=True)
class StatisticGroup:
    key: str
    category: str  # DISTRIBUTION_CATEGORY, or the StatisticType of its statistics
    features: tuple[str, ...]
    statistic_indices: IntArray
    # The statistics that change as a side effect. They are suppressed while the group has an alarm.
    dependent_statistics: IntArray

    @property
    def evaluation_order(self) -> int:
        """The sort key: faults, distributions, then correlations, since each can explain the later ones."""
        if self.category == StatisticType.CORRELATION:
            return 2
        return 1 if self.category == DISTRIBUTION_CATEGORY else 0


class StatisticGroupIndex(dict[str, StatisticGroup]):
    """All groups of one layout, by key."""

    @cached_property
    def by_statistic(self) -> dict[int, StatisticGroup]:
        """The group of each statistic index."""
        return {index: group for group in self.values() for index in group.statistic_indices.tolist()}


def make_group_key(category: str, features: tuple[str, ...]) -> str:
    """Return the key of a group and of its finding. It is hashed into incident ids, so it must not change."""
    return "\x1f".join((category, *features))


def build_statistic_groups(layout: SummaryLayout, statistics: FeatureStatisticSet) -> StatisticGroupIndex:
    """Partition ``statistics`` by category and features."""
    members: defaultdict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
    # By feature, the correlation and segment statistics that depend on it.
    dependents: defaultdict[str, list[int]] = defaultdict(list)
    segment_series_indices = layout.segment_series_indices
    other_segment_indices = layout.other_segment_indices
    for index, statistic in enumerate(statistics.definitions):
        statistic_type = statistic.statistic_type
        is_correlation = statistic_type == StatisticType.CORRELATION
        is_segment = statistic_type == StatisticType.SEGMENT
        series_indices = layout.pairs[statistic.target_index] if is_correlation else [statistic.series_index]
        features = tuple(layout.series[i].feature for i in series_indices if i != NO_SERIES)
        is_distribution = statistic_type in _DISTRIBUTION_STATISTIC_TYPES
        category = DISTRIBUTION_CATEGORY if is_distribution else str(statistic_type)
        members[category, features].append(index)
        if is_correlation or is_segment:
            for feature in features:
                dependents[feature].append(index)
        # Missing or unseen values of a segment field change the population of its catch-all segment.
        if is_segment and statistic.target_index in other_segment_indices:
            segment_feature = layout.series[segment_series_indices[statistic.target_index]].feature
            dependents[segment_feature].append(index)
    groups = StatisticGroupIndex()
    for (category, features), indices in members.items():
        dependent_indices = np.array(dependents[features[0]] if len(features) == 1 else [], np.int64)
        key = make_group_key(category, features)
        groups[key] = StatisticGroup(key, category, features, np.array(indices), dependent_indices)
    return groups
