"""Finds each feature's minimum detectable shift, by binary search over a fixed grid of sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamdrift.backtest.cases import BacktestCase, CaseKind, is_change_applicable
from streamdrift.backtest.history import BacktestHistory
from streamdrift.backtest.injection import QuantileShift
from streamdrift.backtest.monitor_run import BacktestMonitorRun
from streamdrift.events.schema import FeatureSpec

_SHIFT_SIZES_SD = (0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0)
_MAX_ONSETS = 3
# With more features than this, one trial shifts several, which keeps the cost linear in the feature count.
_FEATURE_GROUP_COUNT = 20


@dataclass(frozen=True)
class FeatureSensitivity:
    feature: str
    min_shift_sd: float | None  # None if no size was detected, or the feature could not be shifted
    description: str  # the shift in the feature's own units, or the reason why ``min_shift_sd`` is None


class _SearchResult(NamedTuple):
    size_index: int  # into _SHIFT_SIZES_SD; equal to its length if no size was detected
    onset: int


@dataclass(frozen=True)
class _CompositeShift:
    """An ``InjectedChange`` that shifts several features."""

    shifts: Sequence[QuantileShift]

    def apply(self, history: BacktestHistory, rng: np.random.Generator) -> BacktestHistory:
        for shift in self.shifts:
            history = shift.apply(history, rng)
        return history


def measure_sensitivities(
    run: BacktestMonitorRun,
    history: BacktestHistory,
    features: Sequence[FeatureSpec],
    onsets: Sequence[int],
    max_delay: int,
    on_progress: Callable[[float], None],
) -> list[FeatureSensitivity]:
    """Return the smallest shift of each feature that ``run`` detects within ``max_delay``, smallest first.

    Each size is the median over those ``onsets`` at which the fewest features are already in an incident.
    The increments that ``on_progress`` receives sum to 1.
    """
    in_incidents = {onset: run.find_features_in_incidents(onset, onset + max_delay) for onset in onsets}
    selected_onsets = sorted(in_incidents, key=lambda onset: len(in_incidents[onset]))[:_MAX_ONSETS]
    donor_histories = {
        onset: BacktestCase(CaseKind.SHIFT, "", onset, onset + max_delay).get_donor_history(history)
        for onset in selected_onsets
    }
    search_results: dict[FeatureSpec, list[_SearchResult]] = {feature: [] for feature in features}
    for onset in selected_onsets:
        eligible_features = [
            feature
            for feature in features
            if feature.name not in in_incidents[onset]
            and is_change_applicable(CaseKind.SHIFT, feature, donor_histories[onset])
        ]
        for group_index in range(_FEATURE_GROUP_COUNT):
            group = eligible_features[group_index::_FEATURE_GROUP_COUNT]
            for feature, size_index in _search_size_indices(run, group, onset, max_delay).items():
                search_results[feature].append(_SearchResult(size_index, onset))
            on_progress(1 / (_FEATURE_GROUP_COUNT * len(selected_onsets)))

    def summarize_feature(feature: FeatureSpec) -> FeatureSensitivity:
        results = sorted(search_results[feature])
        if not results:
            is_always_in_incident = all(feature.name in in_incidents[onset] for onset in selected_onsets)
            reason = "already in an incident" if is_always_in_incident else "constant"
            return FeatureSensitivity(feature.name, None, f"not tried: {reason}")
        median = results[len(results) // 2]
        if median.size_index == len(_SHIFT_SIZES_SD):
            description = f"not caught, even at {_SHIFT_SIZES_SD[-1]:g} standard deviations"
            return FeatureSensitivity(feature.name, None, description)
        size_sd = _SHIFT_SIZES_SD[median.size_index]
        description = QuantileShift(feature, size_sd).describe_effect(donor_histories[median.onset])
        return FeatureSensitivity(feature.name, size_sd, description)

    return sorted(map(summarize_feature, features), key=lambda entry: entry.min_shift_sd or np.inf)


def _search_size_indices(
    run: BacktestMonitorRun, features: Sequence[FeatureSpec], onset: int, max_delay: int
) -> dict[FeatureSpec, int]:
    """Return the index of each feature's smallest detected size. Each trial advances every search."""
    bounds = dict.fromkeys(features, (0, len(_SHIFT_SIZES_SD)))
    while midpoints := {feature: (low + high) // 2 for feature, (low, high) in bounds.items() if low < high}:
        shifts = [QuantileShift(feature, _SHIFT_SIZES_SD[index]) for feature, index in midpoints.items()]
        case = BacktestCase(CaseKind.SHIFT, "", onset, onset + max_delay, change=_CompositeShift(shifts))
        detected_names = run.find_detected_features(case, [feature.name for feature in midpoints])
        for feature, midpoint in midpoints.items():
            low, high = bounds[feature]
            bounds[feature] = (low, midpoint) if feature.name in detected_names else (midpoint + 1, high)
    return {feature: low for feature, (low, _) in bounds.items()}
