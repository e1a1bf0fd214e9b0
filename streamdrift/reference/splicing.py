"""Builds a layout and a null model in which some features keep the bins and statistics of an earlier one.

The two models were fitted to different events, so they say nothing about the joint distribution of a kept
feature and any other. A kept feature therefore has no correlation or segment statistic.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from streamdrift.arrays import AnyArray, FloatArray, IntArray
from streamdrift.reference.feature_statistics import NO_SERIES, FeatureStatisticSet, StatisticType
from streamdrift.reference.null_model import NullModel
from streamdrift.reference.seasonality import SeasonalModel
from streamdrift.sketches import slots
from streamdrift.sketches.layout import SummaryLayout

# A statistic's type, series name, target, and its number among those that share the three.
type _StatisticKey = tuple[StatisticType, str | None, object, int]

_WINDOW_TABLE_NAMES = (
    "variance",
    "degrees_of_freedom",
    "skew",
    "kurtosis",
    "upper_extreme",
    "lower_extreme",
    "upper_tail_scale",
    "lower_tail_scale",
)


class ModelSplice:
    """Combines ``kept_features`` of the ``old`` layout with the other features of the ``new`` one."""

    def __init__(self, new: SummaryLayout, old: SummaryLayout, kept_features: Collection[str]) -> None:
        self._new = new
        self._old = old
        self._kept_features = kept_features
        encoders = [each for each in new.encoders if each.feature.name not in kept_features]
        encoders += [each for each in old.encoders if each.feature.name in kept_features]
        encoders.sort(key=lambda encoder: encoder.feature.name)

        all_series = (*new.series, *old.series)
        selected = [
            index
            for index, series in enumerate(all_series)
            if (series.feature in kept_features) == (index >= len(new.series))
        ]
        selected.sort(key=lambda index: all_series[index].feature)
        # [spliced series] its index in all_series, and whether it is from the new layout.
        self._series_sources = np.array(selected, np.int64)
        self._is_new_series = self._series_sources < len(new.series)
        # [series of the new layout] its index in the spliced layout, or -1.
        spliced_indices = np.full(len(new.series), -1)
        spliced_indices[self._series_sources[self._is_new_series]] = np.flatnonzero(self._is_new_series)

        self._pair_sources = np.flatnonzero((spliced_indices[new.pairs] >= 0).all(axis=1))
        self._segment_sources = np.flatnonzero(spliced_indices[new.segment_series_indices] >= 0)
        self.layout = SummaryLayout(
            encoders=tuple(encoders),
            series=tuple(all_series[index] for index in selected),
            bin_scores=self._select_new_series(new.bin_scores, axis=0),
            pairs=spliced_indices[new.pairs[self._pair_sources]],
            pair_moments=new.pair_moments[self._pair_sources],
            segment_fields=tuple(
                replace(field, series_index=int(spliced_indices[field.series_index]))
                for field in new.segment_fields
                if spliced_indices[field.series_index] >= 0
            ),
            segment_moments=self._select_new_series(new.segment_moments[self._segment_sources], axis=1),
        )

    def splice_null_models(self, new: NullModel, old: NullModel, *, keep_record_rates: bool) -> NullModel:
        """Return the model of ``layout``. ``keep_record_rates`` also keeps the old rate of duplicates."""
        summary = self._splice_summaries(new, old, keep_record_rates=keep_record_rates)
        statistics = FeatureStatisticSet(self.layout, summary)
        new_statistics = FeatureStatisticSet(self._new, new.summary)
        sources = self._find_statistic_sources(
            statistics,
            new_statistics,
            FeatureStatisticSet(self._old, old.summary),
            keep_record_rates=keep_record_rates,
        )
        new_profile = new.variance_profile
        old_profile = old.variance_profile
        # [window of the new model] the old model's nearest window.
        size_ratios = new_profile.window_sizes[:, None] / old_profile.window_sizes
        old_rows = np.abs(np.log(size_ratios)).argmin(axis=1)

        def splice_tables(new_table: AnyArray, old_table: AnyArray, columns: IntArray) -> AnyArray:
            return np.ascontiguousarray(np.concatenate([new_table, old_table[old_rows]], axis=1)[:, columns])

        profile = replace(
            new_profile,
            long_run_variance=np.r_[new_profile.long_run_variance, old_profile.long_run_variance][sources],
            **{
                name: splice_tables(getattr(new_profile, name), getattr(old_profile, name), sources)
                for name in _WINDOW_TABLE_NAMES
            },
        )
        # Each location statistic adds 1 to both traces.
        added_location_count = statistics.location_count - new_statistics.location_count
        return replace(
            new,
            summary=summary,
            seasonal_model=_splice_seasonal_models(
                new.seasonal_model, old.seasonal_model, len(new_statistics), sources
            ),
            variance_profile=profile,
            peak_variance_ratios=np.r_[new.peak_variance_ratios, old.peak_variance_ratios][sources],
            omnibus_parameters=new.omnibus_parameters + added_location_count * np.array([1, 1, 0]),
            max_chi_square_distances=splice_tables(
                new.max_chi_square_distances, old.max_chi_square_distances, self._series_sources
            ),
        )

    def _select_new_series(self, values: AnyArray, axis: int) -> AnyArray:
        """Reindex ``axis`` from the new layout's series to the spliced ones, with zeros for the kept ones."""
        padding = [(0, int(index == axis)) for index in range(values.ndim)]
        return np.pad(values, padding).take(np.minimum(self._series_sources, values.shape[axis]), axis)

    def _splice_summaries(self, new: NullModel, old: NullModel, *, keep_record_rates: bool) -> FloatArray:
        """Return [slot]. The old counts are scaled to the new event count."""
        old_summary = old.summary * new.event_count / old.event_count
        header = new.summary[: slots.HEADER_SIZE].copy()
        if keep_record_rates:
            old_rate = old.summary[slots.DUPLICATE_COUNT_SLOT] / max(old.summary[slots.ID_COUNT_SLOT], 1)
            header[slots.DUPLICATE_COUNT_SLOT] = old_rate * header[slots.ID_COUNT_SLOT]
        series_slots = np.concatenate(
            [self._new.reshape_by_series(new.summary), self._old.reshape_by_series(old_summary)]
        )[self._series_sources]
        pair_slots = new.summary[self._new.first_pair_slot + self._pair_sources]
        segments = new.summary[self._new.get_segment_offset(0) :].reshape(-1, self._new.segment_stride)
        counts, *series_tables = np.split(segments[self._segment_sources], [1, 1 + len(self._new.series)], 1)
        segment_slots = np.hstack(
            [counts, *(self._select_new_series(each, axis=1) for each in series_tables)]
        )
        return np.concatenate([header, series_slots.ravel(), pair_slots, segment_slots.ravel()])

    def _find_statistic_sources(
        self,
        statistics: FeatureStatisticSet,
        new_statistics: FeatureStatisticSet,
        old_statistics: FeatureStatisticSet,
        *,
        keep_record_rates: bool,
    ) -> IntArray:
        """Return [statistic] its index in the new model's statistics followed by the old model's."""
        new_indices = {key: i for i, key in enumerate(_list_statistic_keys(self._new, new_statistics))}
        old_keys = _list_statistic_keys(self._old, old_statistics)
        old_indices = {key: i for i, key in enumerate(old_keys, start=len(new_statistics))}
        # Scaled counts can admit a borderline statistic, which copies the first one of its series.
        first_old_indices = {key[1]: index for key, index in reversed(old_indices.items())}
        keys = _list_statistic_keys(self.layout, statistics)
        sources = []
        for key, series_index in zip(keys, statistics.series_indices.tolist(), strict=True):
            is_kept = (
                keep_record_rates if series_index == NO_SERIES else not self._is_new_series[series_index]
            )
            sources.append(old_indices.get(key, first_old_indices[key[1]]) if is_kept else new_indices[key])
        return np.array(sources, np.int64)


def _list_statistic_keys(layout: SummaryLayout, statistics: FeatureStatisticSet) -> list[_StatisticKey]:
    """Return a key for each statistic that does not depend on the order of the layout's series."""
    segment_names = layout.segment_names
    counts = Counter[object]()
    keys = []
    for definition in statistics.definitions:
        target: object = definition.target_index
        if definition.statistic_type == StatisticType.CORRELATION:
            target = layout.series[layout.pairs[definition.target_index, 1]].name
        elif definition.statistic_type == StatisticType.SEGMENT:
            target = segment_names[definition.target_index]
        is_record_rate = definition.series_index == NO_SERIES
        series_name = None if is_record_rate else layout.series[definition.series_index].name
        key = (definition.statistic_type, series_name, target)
        keys.append((*key, counts[key]))
        counts[key] += 1
    return keys


def _splice_seasonal_models(
    new: SeasonalModel, old: SeasonalModel, new_statistic_count: int, sources: IntArray
) -> SeasonalModel:
    seasonal_sources = np.r_[new.seasonal_indices, old.seasonal_indices + new_statistic_count]
    column_by_source = {source: column for column, source in enumerate(seasonal_sources.tolist())}
    indices = np.flatnonzero(np.isin(sources, seasonal_sources))
    columns = np.array([column_by_source[source] for source in sources[indices].tolist()], np.int64)
    coefficients = np.concatenate([new.coefficients, old.coefficients], axis=1)
    return SeasonalModel(indices, np.ascontiguousarray(coefficients[:, columns]))
