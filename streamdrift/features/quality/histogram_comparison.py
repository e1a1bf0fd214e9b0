"""One series' histogram in a window and in its baseline, with estimates in the feature's own units."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamdrift.arrays import AnyArray, FloatArray
from streamdrift.config.rules import DeclaredRange, widen_range
from streamdrift.features.quality.tuning import FAULT_TUNING
from streamdrift.incidents.formatting import format_distinct_pair, format_number, format_value
from streamdrift.incidents.incident import Distribution
from streamdrift.reference.bin_scores import compute_inlier_proportions
from streamdrift.sketches import slots
from streamdrift.sketches.series import BinnedSeries
from streamdrift.sketches.slots import ABOVE_RANGE_BIN, BELOW_RANGE_BIN, HIGH_OUTLIER_BIN, LOW_OUTLIER_BIN

_MAX_UNSEEN_VALUE_WEIGHT = 9  # repeats of one value in a quantile estimate
_MAX_DISPLAYED_BINS = 10  # within the range of a numeric distribution in a message
_MAX_DISPLAYED_VALUES = 16  # a discrete series with at most this many values displays each
_SINGLE_VALUE_RELATIVE_WIDTH = 1e-6
_EPSILON = 1e-9


def compute_log_moments(series_summary: FloatArray) -> tuple[float, float]:
    """Return the mean and standard deviation of log2 |x|. The mean excludes the series' ``log_offset``."""
    nonzero_count = max(series_summary[slots.LOG_COUNT_SLOT], 1)
    mean, mean_square = series_summary[[slots.LOG_SUM_SLOT, slots.LOG_SQUARE_SUM_SLOT]] / nonzero_count
    deviation = float(np.sqrt(max(mean_square - mean**2, 0)))
    return mean / slots.FIXED_POINT_SCALE, deviation / slots.FIXED_POINT_SCALE


@dataclass(frozen=True)
class HistogramComparison:
    """The input of the fault rules and drift descriptions. A ``code`` is the index of a bin or count slot."""

    series: BinnedSeries
    window_summary: FloatArray  # [slot of the series]
    baseline_summary: FloatArray  # [slot of the series]
    unseen_values: list[tuple[str | float, int]]  # a sample of (value, count), most frequent first
    variance_inflation: float  # events per independent event
    is_reference: bool = False  # otherwise the baseline is recent traffic
    declared_ranges: Sequence[DeclaredRange] = ()

    @property
    def baseline_name(self) -> str:
        return "reference" if self.is_reference else "recent baseline"

    @cached_property
    def baseline_proportions(self) -> FloatArray:
        """[bin] the proportions of the reference's inliers."""
        return compute_inlier_proportions(self.series, self.baseline_summary)

    @property
    def window_counts(self) -> FloatArray:
        return self.window_summary[: slots.BIN_COUNT]

    @property
    def value_count(self) -> float:
        """The number of values in the window that are neither missing nor invalid."""
        return float(self.window_counts.sum())

    @property
    def is_baseline_constant(self) -> bool:
        """Whether the baseline fills one bin, other than the wide ones outside the range."""
        is_saturated = (
            self.series.is_numeric and self.baseline_proportions[[BELOW_RANGE_BIN, ABOVE_RANGE_BIN]].any()
        )
        return np.count_nonzero(self.baseline_proportions) == 1 and not is_saturated

    @property
    def baseline_median(self) -> float:
        """Where the bins are saturated, it is estimated by the geometric mean."""
        counts = self.baseline_summary[: slots.BIN_COUNT]
        code = int(np.searchsorted(np.cumsum(counts), counts.sum() / 2))
        if BELOW_RANGE_BIN < code < ABOVE_RANGE_BIN:
            return self.estimate_quantile(self.baseline_proportions, 0.5)
        log_mean, _ = compute_log_moments(self.baseline_summary)
        magnitude = 2 ** (log_mean + self.series.log_offset / slots.FIXED_POINT_SCALE)
        return float(np.copysign(magnitude, self.series.get_bin_ranges()[code].sum()))

    @property
    def is_piecewise_constant(self) -> bool:
        """Whether the reference has long runs of one value, as a month or an interest rate does."""
        event_count = self.baseline_summary[: slots.CODE_COUNT].sum()
        stuck_count = self.baseline_summary[slots.STUCK_COUNT_SLOT]
        return (
            self.is_baseline_constant
            or stuck_count >= slots.MIN_PIECEWISE_CONSTANT_FRACTION * event_count
            or (
                self.series.is_discrete
                and self.variance_inflation > FAULT_TUNING.piecewise_constant_inflation
            )
        )

    @property
    def has_comparable_magnitudes(self) -> bool:
        """Whether the series is a varying scalar with enough nonzero values to compare their logarithms."""
        log_count = min(
            self.window_summary[slots.LOG_COUNT_SLOT], self.baseline_summary[slots.LOG_COUNT_SLOT]
        )
        return (
            self.series.is_scalar
            and not self.is_piecewise_constant
            and log_count >= FAULT_TUNING.min_log_count
        )

    def get_rates(self, *codes: int) -> tuple[float, float]:
        """Return the fraction of events with one of ``codes``, in the reference and in the window."""
        baseline_rate, window_rate = (
            sum(counts[code] for code in codes) / max(sum(counts), 1) for counts in self._counts_by_code
        )
        return baseline_rate, window_rate

    @cached_property
    def _counts_by_code(self) -> tuple[list[float], list[float]]:
        """The reference's and the window's counts. Lists are faster than arrays for many small sums."""
        codes = slice(slots.CODE_COUNT)
        return self.baseline_summary[codes].tolist(), self.window_summary[codes].tolist()

    @property
    def out_of_range_rate(self) -> float:
        return self.get_rates(LOW_OUTLIER_BIN, BELOW_RANGE_BIN, ABOVE_RANGE_BIN, HIGH_OUTLIER_BIN)[1]

    def has_rate_increase(self, *codes: int) -> bool:
        """Return whether the rate of ``codes`` is far above its baseline.

        The bins come from the reference, so a later model version's baseline can already be out of range.
        """
        baseline_rate, window_rate = self.get_rates(*codes)
        return window_rate > FAULT_TUNING.min_rate_multiple * baseline_rate

    @property
    def out_of_range_counts(self) -> tuple[float, float]:
        """The number of values below the reference's range, and above it."""
        return self.window_counts[: BELOW_RANGE_BIN + 1].sum(), self.window_counts[ABOVE_RANGE_BIN:].sum()

    @property
    def geometric_mean_magnitude(self) -> float:
        """The geometric mean of |x| in the window."""
        log_mean, _ = compute_log_moments(self.window_summary)
        return 2 ** (log_mean + self.series.log_offset / slots.FIXED_POINT_SCALE)

    def format_category(self, code: int) -> str:
        """Return the category or discrete value of bin ``code`` as text."""
        if self.series.is_numeric:
            is_in_range = BELOW_RANGE_BIN < code < ABOVE_RANGE_BIN
            return format_number(self.bin_edges[code], 6) if is_in_range else "values out of range"
        categories = self.series.frequent_categories
        return format_value(categories[code]) if code < len(categories) else "some rare values"

    @cached_property
    def bin_edges(self) -> FloatArray:
        """[bin + 1] for a numeric series. The two outlier bins end at the most extreme sampled values."""
        assert self.series.edges is not None
        edges = self.series.edges
        values = np.array([value for value, _ in self.unseen_values if isinstance(value, float)])
        minimum = values[values < edges[0]].min(initial=edges[0])
        maximum = values[values >= edges[-1]].max(initial=edges[-1])
        return np.r_[minimum, edges, maximum]

    @property
    def baseline_range(self) -> tuple[float, float]:
        return self.bin_edges[BELOW_RANGE_BIN + 1], self.bin_edges[ABOVE_RANGE_BIN]

    @property
    def is_within_declared_range(self) -> bool:
        """Whether rules allow the values outside the reference's range, as far as those were sampled."""
        low, high = widen_range(*self.baseline_range, self.series.feature, self.declared_ranges)
        is_widened = (low, high) != self.baseline_range
        return is_widened and all(low <= float(value) <= high for value, _ in self.unseen_values)

    @property
    def baseline_range_text(self) -> str:
        return " to ".join(format_distinct_pair(*self.baseline_range))

    @property
    def central_interval_width(self) -> float:
        """The width of the reference's central 95% interval."""
        high = self.estimate_quantile(self.baseline_proportions, 0.975)
        low = self.estimate_quantile(self.baseline_proportions, 0.025)
        return high - low

    def estimate_quantile(self, counts: FloatArray, probability: float) -> float:
        """Return a quantile of ``counts`` [bin]: interpolated, or from the sampled values if out of range."""
        rank = probability * counts.sum()
        code = min(int(np.searchsorted(np.cumsum(counts), rank)), slots.BIN_COUNT - 1)
        is_in_range = BELOW_RANGE_BIN < code < ABOVE_RANGE_BIN
        if not is_in_range and (values := self._list_unseen_values(is_above=code > BELOW_RANGE_BIN)):
            return float(np.median(values))
        fraction = (rank - counts[:code].sum()) / max(counts[code], _EPSILON)
        low, high = self.series.get_bin_ranges()[code]
        return float(low + fraction * (high - low))

    def _list_unseen_values(self, *, is_above: bool) -> list[float]:
        """Return the sampled values on one side of the range, each repeated by its capped count."""
        return [
            float(value)
            for value, count in self.unseen_values
            if (float(value) > self.baseline_range[0]) == is_above
            for _ in range(min(count, _MAX_UNSEEN_VALUE_WEIGHT))
        ]

    def estimate_baseline_cdf(self, value: float) -> float:
        return float(np.interp(value, self.bin_edges, np.r_[0, np.cumsum(self.baseline_proportions)]))

    def estimate_mean(self, counts: FloatArray) -> float:
        """Return the mean of the bin midpoints, weighted by ``counts`` [bin]."""
        return float(counts @ self.series.get_bin_ranges().mean(axis=1) / max(counts.sum(), _EPSILON))

    def to_distribution(self) -> Distribution:
        """Return both histograms as labeled rates for an incident message, without empty bins."""
        groups = self._group_numeric_bins() if self.series.is_numeric else self._group_category_bins()
        groups += [("missing", [slots.NULL_CODE, slots.ABSENT_CODE]), ("invalid", [slots.INVALID_CODE])]
        rows = [(label, *(round(rate, 4) for rate in self.get_rates(*codes))) for label, codes in groups]
        nonempty_rows = [row for row in rows if any(row[1:])] or rows[-1:]
        labels, baseline_rates, window_rates = zip(*nonempty_rows, strict=True)
        return Distribution(self.series.feature, labels, baseline_rates, window_rates)

    def _group_category_bins(self) -> list[tuple[str, list[int]]]:
        return [
            *((name, [code]) for code, name in enumerate(self.series.frequent_categories)),
            ("(rare values)", list(range(slots.MAX_FREQUENT_CATEGORIES, slots.UNSEEN_CATEGORY_BIN))),
            ("(new values)", [slots.UNSEEN_CATEGORY_BIN]),
        ]

    def _group_numeric_bins(self) -> list[tuple[str, list[int]]]:
        in_range_widths = np.diff(self.bin_edges)[BELOW_RANGE_BIN + 1 : ABOVE_RANGE_BIN]
        codes = np.flatnonzero(in_range_widths > 0) + BELOW_RANGE_BIN + 1
        displays_each_value = self.series.is_discrete and len(codes) <= _MAX_DISPLAYED_VALUES
        group_count = len(codes) if displays_each_value else min(_MAX_DISPLAYED_BINS, len(codes))
        low, high = format_distinct_pair(*self.baseline_range)
        return [
            (f"below {low}", [LOW_OUTLIER_BIN, BELOW_RANGE_BIN]),
            *((self.format_bin_range(group), group.tolist()) for group in np.array_split(codes, group_count)),
            (f"above {high}", [ABOVE_RANGE_BIN, HIGH_OUTLIER_BIN]),
        ]

    def format_bin_range(self, codes: AnyArray) -> str:
        """Return the range of values in the adjacent bins ``codes`` as text."""
        bin_ranges = self.series.get_bin_ranges()
        low = bin_ranges[codes[0], 0]
        high = bin_ranges[codes[-1], 1]
        if high - low <= _SINGLE_VALUE_RELATIVE_WIDTH * abs(high):
            return format_number(high, 6)
        return " to ".join(format_distinct_pair(low, high))
