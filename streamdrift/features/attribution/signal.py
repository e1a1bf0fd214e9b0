"""The quantity that changed, and the comparison of its histograms in a baseline and a window."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import rel_entr

from streamdrift.arrays import AnyArray, BoolArray, FloatArray, IntArray, find_run_boundaries


@dataclass(frozen=True)
class ComparisonTuning:
    # A number is binned by the baseline's quantiles. Values outside its range have bins of their own.
    quantile_bin_count: int = 16
    # So have this many of the window's most frequent numbers, if they occur this often, as a default does.
    max_point_masses: int = 4
    min_point_mass_rows: int = 3
    # A change is measurable if the z-score of a bin or of a mean rank reaches this.
    min_change_z: float = 4.0
    # A bin then holds affected rows if its z-score reaches this.
    min_bin_z: float = 2.5
    # A bin is anomalous, rather than only more frequent, if this fraction of its rows are excess.
    min_anomalous_probability: float = 0.9
    # The safety margin of the lower bound on the affected fraction, in standard errors.
    bound_margin_se: float = 3.0


_TUNING = ComparisonTuning()
_MISSING_BIN = 0


@dataclass(frozen=True)
class Signal:
    """One value per row: a feature, the prediction, or a detector's own quantity, such as a residual."""

    baseline_values: AnyArray  # [baseline row] NaN if missing
    window_values: AnyArray  # [window row]
    is_categorical: bool = False
    features: tuple[str, ...] = ()  # that it is computed from; a slice has no condition on them

    def select_rows(self, baseline_rows: IntArray | slice, window_rows: IntArray | slice) -> Signal:
        return Signal(
            self.baseline_values[baseline_rows],
            self.window_values[window_rows],
            self.is_categorical,
            self.features,
        )


class HistogramDifference:
    """Compares the two sides of ``signal``, neither of which may be empty.

    An array with the axis [row] has the baseline's rows and then the window's.
    """

    def __init__(self, signal: Signal) -> None:
        self._signal = signal
        self._values = np.concatenate([signal.baseline_values, signal.window_values]).astype(np.float64)
        self._baseline_size = len(signal.baseline_values)
        self._window_size = len(signal.window_values)
        self._bins = self._assign_bins()
        bin_count = self._bins.max() + 1
        self._baseline_counts = np.bincount(self._bins[: self._baseline_size], minlength=bin_count)
        self._window_counts = np.bincount(self._bins[self._baseline_size :], minlength=bin_count)
        self._expected_counts = self._baseline_counts * self._window_size / self._baseline_size

    @cached_property
    def is_measurable(self) -> bool:
        """Whether the rows show a change beyond sampling noise."""
        rank_z_scores = (abs(self._compute_mean_z(scores)) for scores in self._rank_scores)
        return bool(max([np.abs(self._bin_z_scores).max(), *rank_z_scores]) >= _TUNING.min_change_z)

    @property
    def distance(self) -> float:
        """A lower bound on the total variation distance that leaves out sampling noise, from 0 to 1."""
        if not self.is_measurable:
            return 0.0
        differences = (self._window_counts - self._expected_counts) / self._window_size
        differences = differences * (np.abs(self._bin_z_scores) >= _TUNING.min_bin_z)
        # The mean of a score from 0 to 1 differs by at most the distance. A shift's is about 0.7 of it.
        rank_changes = (abs(self._compute_mean_change(scores)) for scores in self._rank_scores)
        return float(max(differences.clip(min=0).sum(), -differences.clip(max=0).sum(), *rank_changes))

    def estimate_affected_fraction(self) -> float:
        """Return a lower bound on the fraction of the window's rows that do not follow the baseline.

        If a fraction f is affected, every bin keeps at least 1 - f of its proportion. That is not applied to
        categories, where it would count every row once one category has stopped.
        """
        if self._signal.is_categorical:
            return self.distance
        margin = _TUNING.bound_margin_se / 2  # the square root of a count has a standard error of 1/2
        max_counts = (np.sqrt(self._window_counts) + margin) ** 2
        min_baseline_counts = np.maximum(np.sqrt(self._baseline_counts) - margin, 0) ** 2
        min_expected_counts = min_baseline_counts * self._window_size / self._baseline_size
        retained_fraction = (max_counts / np.maximum(min_expected_counts, 1)).min()
        return float(max(self.distance, 1 - retained_fraction))

    def get_affected_probabilities(self) -> FloatArray:
        """Return [window row] the fraction of its bin's rows that are excess, or 0 if that may be noise."""
        return self._excess_fractions[self._bins[self._baseline_size :]]

    def iter_scores(self) -> Iterator[FloatArray]:
        """Yield scores [row] from 0 to 1 whose mean is higher in the window, one for each kind of change."""
        is_anomalous = self._excess_fractions >= _TUNING.min_anomalous_probability
        if is_anomalous.any():
            yield is_anomalous[self._bins].astype(np.float64)
        if (self._bin_z_scores[~is_anomalous] >= _TUNING.min_change_z).any():
            yield self._excess_fractions[self._bins]
        for scores in self._rank_scores:
            if abs(z_score := self._compute_mean_z(scores)) >= _TUNING.min_bin_z:
                yield scores if z_score > 0 else 1 - scores

    @cached_property
    def _bin_z_scores(self) -> FloatArray:
        """[bin] The signed root of the G-statistic of its 2 x 2 table."""
        pooled = (self._baseline_counts + self._window_counts) / len(self._values)
        deviance = np.zeros(len(pooled))
        for counts, size in (
            (self._baseline_counts, self._baseline_size),
            (self._window_counts, self._window_size),
        ):
            deviance += 2 * (rel_entr(counts, size * pooled) + rel_entr(size - counts, size * (1 - pooled)))
        return np.sign(self._window_counts - self._expected_counts) * np.sqrt(np.maximum(deviance, 0))

    @cached_property
    def _excess_fractions(self) -> FloatArray:
        is_excess = (self._bin_z_scores >= _TUNING.min_bin_z) & self.is_measurable
        return np.where(is_excess, 1 - self._expected_counts / np.maximum(self._window_counts, 1), 0)

    @cached_property
    def _rank_scores(self) -> list[FloatArray]:
        """Of a number, [row] its midrank in the baseline, and that rank's distance from the median."""
        ordered = self._sorted_baseline
        if self._signal.is_categorical or not len(ordered):
            return []
        ranks = compute_midranks(self._values, ordered)
        is_missing = np.isnan(self._values)
        # A missing value has about the mean score, so that it moves neither.
        return [np.where(is_missing, 0.5, scores) for scores in (ranks, 2 * np.abs(ranks - 0.5))]

    @cached_property
    def _sorted_baseline(self) -> FloatArray:
        return np.sort(_drop_missing(self._values[: self._baseline_size]))

    def _compute_mean_change(self, scores: FloatArray) -> float:
        return float(scores[self._baseline_size :].mean() - scores[: self._baseline_size].mean())

    def _compute_mean_z(self, scores: FloatArray) -> float:
        variance = scores.var() * (1 / self._baseline_size + 1 / self._window_size)
        return self._compute_mean_change(scores) / np.sqrt(variance) if variance > 0 else 0.0

    def _assign_bins(self) -> IntArray:
        values = self._values
        is_missing: BoolArray = np.isnan(values)
        if self._signal.is_categorical:
            bins = np.unique(values, return_inverse=True)[1] + 2
            # Categories that the baseline lacks share one bin, since each may occur only once.
            bins[~np.isin(values, self._sorted_baseline)] = 1
            return np.where(is_missing, _MISSING_BIN, bins)
        edges = np.zeros(0)
        if len(ordered := self._sorted_baseline):
            inner_edges = ordered[
                np.arange(_TUNING.quantile_bin_count) * len(ordered) // _TUNING.quantile_bin_count
            ]
            span = ordered[-1] - ordered[0]
            upper_edges = np.nextafter([ordered[-1], ordered[-1] + span], np.inf)
            edges = np.unique(np.r_[ordered[0] - span, inner_edges, upper_edges])
        bins = edges.searchsorted(values, "right") + 1
        for index, value in enumerate(_find_point_masses(values[self._baseline_size :])):
            bins[values == value] = len(edges) + 2 + index
        return np.where(is_missing, _MISSING_BIN, bins)


def compute_midranks(values: AnyArray, sorted_values: AnyArray) -> FloatArray:
    """Return the rank of each value among ``sorted_values``, from 0 to 1. NaN stays NaN."""
    rank_sums = sorted_values.searchsorted(values, "left") + sorted_values.searchsorted(values, "right")
    return np.where(np.isnan(values), np.nan, rank_sums / max(2 * len(sorted_values), 1))


def _drop_missing(values: FloatArray) -> FloatArray:
    return values[~np.isnan(values)]


def _find_point_masses(values: FloatArray) -> FloatArray:
    ordered = np.sort(_drop_missing(values))
    boundaries = find_run_boundaries(ordered)
    counts = np.diff(boundaries)
    most_frequent = np.argsort(-counts, kind="stable")[: _TUNING.max_point_masses]
    return ordered[boundaries[most_frequent[counts[most_frequent] >= _TUNING.min_point_mass_rows]]]
