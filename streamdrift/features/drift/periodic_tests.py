"""The tests that run at fixed step intervals: window tests on histograms, change detectors on z-scores."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import FloatArray, IntArray
from streamdrift.detection.budget import (
    CHANGE_DETECTOR_BUDGET_FRACTION,
    WINDOW_TEST_BUDGET_FRACTION,
    FalseAlarmBudget,
)
from streamdrift.detection.river_adapter import RiverDetectorState
from streamdrift.features.drift.registry import CHANGE_DETECTORS, WINDOW_TESTS
from streamdrift.features.drift.scan import ScanWindows
from streamdrift.features.drift.thresholds import ScanThresholds
from streamdrift.features.drift.tuning import DRIFT_TUNING
from streamdrift.incidents.formatting import round_significant
from streamdrift.incidents.incident import Evidence
from streamdrift.reference.bin_scores import get_inlier_mask
from streamdrift.reference.feature_statistics import FeatureStatisticSet, StatisticType
from streamdrift.reference.null_model import NullModel
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.sketches.slots import BIN_COUNT, EVENT_COUNT_SLOT


@dataclass(frozen=True)
class _PeriodicTestTuning:
    min_window_values: int = 200  # with fewer, most bins have an expected count under 5
    max_series_alpha: float = 0.1  # per test interval; a slow stream's budget could otherwise exceed 1
    sampling_noise_sd: int = 4  # of a chi-square distance, subtracted from the reference's own maximum
    margin_multiple: float = 1.5  # of the reference's own variation, which is only a sample maximum


_TUNING = _PeriodicTestTuning()


class PeriodicTests:
    """Runs the registered window tests and change detectors on every series of ``layout``."""

    def __init__(
        self,
        layout: SummaryLayout,
        null_model: NullModel,
        statistics: FeatureStatisticSet,
        thresholds: ScanThresholds,
        budget: FalseAlarmBudget,
        detector_states: dict[str, list[RiverDetectorState]],
    ) -> None:
        self._layout = layout
        self._thresholds = thresholds
        series_count = len(layout.series)
        # [series, bin]
        self._is_inlier = np.array([get_inlier_mask(series) for series in layout.series]).reshape(
            -1, BIN_COUNT
        )
        baseline_counts = layout.reshape_by_series(null_model.summary)[:, :BIN_COUNT] * self._is_inlier
        self._baseline_value_counts = np.maximum(baseline_counts.sum(axis=1), 1)
        self._baseline_proportions = baseline_counts / self._baseline_value_counts[:, None]
        self._occupied_bin_counts = np.maximum((baseline_counts > 0).sum(axis=1), 1)
        self._is_numeric = np.array([series.is_numeric for series in layout.series], bool)
        self._variance_inflation = _compute_variance_inflation(series_count, statistics, thresholds)
        self._margins = _compute_margins(null_model, self._occupied_bin_counts, thresholds)

        events_per_test = null_model.events_per_step * DRIFT_TUNING.test_interval_steps
        tests_per_second = null_model.events_per_second / events_per_test
        series_alpha = min(
            budget.false_alarms_per_second / tests_per_second / max(series_count, 1), _TUNING.max_series_alpha
        )
        # Each window test runs on two window lengths.
        self._window_test_alpha = series_alpha * WINDOW_TEST_BUDGET_FRACTION / max(2 * len(WINDOW_TESTS), 1)
        self._detector_alpha = series_alpha * CHANGE_DETECTOR_BUDGET_FRACTION / max(len(CHANGE_DETECTORS), 1)

        # The change detectors track one statistic per series: its location, or its first category.
        candidates = np.flatnonzero(statistics.get_type_mask(StatisticType.LOCATION, StatisticType.CATEGORY))
        self._tracked_series, first_indices = np.unique(
            statistics.series_indices[candidates], return_index=True
        )
        self._tracked_statistics: IntArray = candidates[first_indices]
        # They assume independent input, so it is divided by the null deviation of the longest windows.
        longest_scale = thresholds.get_scale_indices(null_model.variance_profile.window_sizes[-1:])[0]
        self._z_deviations = np.maximum(
            thresholds.null_deviations[longest_scale, self._tracked_statistics], 1
        )
        self._detectors = {
            name: [
                create_detector(
                    self._detector_alpha, detector_states[name][i] if name in detector_states else None
                )
                for i in range(len(self._tracked_statistics))
            ]
            for name, create_detector in CHANGE_DETECTORS.items()
        }

    def run_window_tests(self, summaries: IntArray) -> list[list[Evidence]]:
        """Return, for each of the ``summaries`` [window, slot], the evidence of the tests that reject."""
        evidence_by_window: list[list[Evidence]] = [[] for _ in summaries]
        # [window, series, bin]
        counts = self._layout.reshape_by_series(summaries)[..., :BIN_COUNT] * self._is_inlier
        if not counts.size:
            return evidence_by_window
        value_counts = counts.sum(axis=-1)
        scale_indices = self._thresholds.get_scale_indices(summaries[:, EVENT_COUNT_SLOT])
        two_sample_sizes = 1 / (1 / np.maximum(value_counts, 1) + 1 / self._baseline_value_counts)
        effective_sizes = two_sample_sizes / self._variance_inflation[scale_indices]
        for test in WINDOW_TESTS:
            statistics = test.compute_statistic(counts, self._baseline_proportions)
            thresholds = test.compute_threshold(
                self._window_test_alpha,
                effective_sizes,
                self._occupied_bin_counts,
                self._margins[scale_indices],
            )
            is_supported = np.where(self._is_numeric, test.supports_numeric, test.supports_categorical)
            is_rejected = (
                is_supported & (value_counts >= _TUNING.min_window_values) & (statistics > thresholds)
            )
            for window_index, series_index in zip(*np.nonzero(is_rejected), strict=True):
                evidence = Evidence(
                    test.name,
                    self._layout.series[series_index].feature,
                    round_significant(statistics[window_index, series_index]),
                    int(value_counts[window_index, series_index]),
                    round_significant(thresholds[window_index, series_index]),
                )
                evidence_by_window[window_index].append(evidence)
        return evidence_by_window

    def update_change_detectors(self, recent_windows: ScanWindows) -> Iterator[Evidence]:
        """Update the detectors with the first window, the one since the last test. Yield their detections."""
        z_scores = (recent_windows.z_scores[0, self._tracked_statistics] / self._z_deviations).tolist()
        event_count = int(recent_windows.event_counts[0])
        for name, detectors in self._detectors.items():
            changed_indices = [i for i, detector in enumerate(detectors) if detector.update(z_scores[i])]
            for i in changed_indices:
                feature = self._layout.series[self._tracked_series[i]].feature
                yield Evidence(name, feature, round_significant(z_scores[i]), event_count)

    def reset_change_detectors(self, feature: str) -> None:
        """Reset the detectors of ``feature``, so that the end of a resolved alarm is not a new change."""
        for i, series_index in enumerate(self._tracked_series.tolist()):
            if self._layout.series[series_index].feature == feature:
                for name, create_detector in CHANGE_DETECTORS.items():
                    self._detectors[name][i] = create_detector(self._detector_alpha, None)

    def get_state(self) -> dict[str, list[RiverDetectorState]]:
        return {
            name: [detector.get_state() for detector in detectors]
            for name, detectors in self._detectors.items()
        }


def _compute_variance_inflation(
    series_count: int, statistics: FeatureStatisticSet, thresholds: ScanThresholds
) -> FloatArray:
    """Return the events per independent event [scale, series], from the series' noisiest statistic."""
    inflation = np.ones((len(thresholds.null_deviations), series_count))
    histogram_statistics = np.flatnonzero(
        statistics.get_type_mask(
            StatisticType.LOCATION, StatisticType.SCALE, StatisticType.SHAPE, StatisticType.CATEGORY
        )
    )
    null_variances = thresholds.null_deviations[:, histogram_statistics].T ** 2
    np.maximum.at(inflation.T, statistics.series_indices[histogram_statistics], null_variances)
    return inflation


def _compute_margins(null_model: NullModel, bin_counts: IntArray, thresholds: ScanThresholds) -> FloatArray:
    """Return the tolerated distance [scale, series], from the variation within the reference itself."""
    profile = null_model.variance_profile
    # A chi-square variable with k degrees of freedom has mean k and variance 2k.
    max_null_chi_square = bin_counts + _TUNING.sampling_noise_sd * np.sqrt(2 * bin_counts)
    sampling_distances = max_null_chi_square / profile.window_sizes[:, None]
    excess_distances = profile.interpolate(
        np.maximum(null_model.max_chi_square_distances - sampling_distances, 0), thresholds.window_sizes[:-1]
    )
    return np.maximum(_TUNING.margin_multiple * np.sqrt(excess_distances), thresholds.min_effect)
