"""Standard drift detectors, as baselines for streamdrift: ADWIN, Page-Hinkley, KS with chi-square, and PSI.

Each tests every column independently, and has one sensitivity parameter, called its level. A column of floats
is numeric, with NaN for a missing value; any other column is categorical. Alarm times are generated lazily
and in order, and sliding windows are scored once for all levels, which keeps tuning cheap.

>>> rng = np.random.default_rng(0)
>>> reference, stream = {"x": rng.normal(size=5000)}, {"x": rng.normal(size=5000)}
>>> stream["x"][3000:] += 1
>>> get_alarm_times = create_psi().run(reference, stream, np.arange(5000))
>>> 3000 < next(get_alarm_times(0.1)) < 3500
True
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from scipy import special

from streamdrift.arrays import AnyArray, FloatArray, IntArray, jit_compile

type NamedColumns = Mapping[str, AnyArray]
# From a level to the alarm times at that level, in ascending order.
type AlarmTimesFunction = Callable[[float], Iterator[int]]
# From the reference's counts [bin], the windows' counts [window, bin] and whether the column is numeric,
# to a score per window.
type _WindowScorer = Callable[[IntArray, IntArray, bool], FloatArray]


@dataclass(frozen=True)
class StandardDetectorTuning:
    # The default levels are River's defaults, and the conventional values for a p-value and for PSI.
    adwin_default_delta: float = 0.002
    page_hinkley_default_threshold: float = 50
    ks_default_p_value: float = 0.05
    psi_default_threshold: float = 0.1
    # Rows between ADWIN's tests for a change: River's default.
    adwin_test_interval_rows: int = 32
    # KS compares the distribution functions at the edges of this many quantile bins of the reference.
    ks_bin_count: int = 200
    # PSI conventionally uses deciles, and this floor on a bin's proportion, which keeps the log finite.
    psi_bin_count: int = 10
    psi_min_proportion: float = 1e-4
    # The reference's most frequent categories are kept, and all others are merged into one.
    max_categories: int = 20
    # A sliding window advances by its size divided by this number.
    steps_per_window: int = 20


_TUNING = StandardDetectorTuning()

_RIVER_BLOCK_VALUES = 1024  # values of one column that a River detector reads before the next column's turn
_SEARCH_BLOCK_VALUES = 1024  # values that are binned together; they fit in the CPU cache


@dataclass(frozen=True)
class StandardDetector:
    name: str
    parameter_name: str  # the detector's own name for its level
    default_level: float
    candidate_levels: tuple[float, ...]  # for tuning, the most sensitive first
    # Takes the reference's columns, the stream's columns and the time of each row of the stream.
    run: Callable[[NamedColumns, NamedColumns, IntArray], AlarmTimesFunction]


def create_adwin(stride: int = 1) -> StandardDetector:
    """Return River's ADWIN, on the standardized mean of each block of ``stride`` values."""
    from river.drift import ADWIN

    def create_river_detector(delta: float) -> ADWIN:
        return ADWIN(delta=delta, clock=max(1, _TUNING.adwin_test_interval_rows // stride))

    levels = tuple(10.0 ** -np.geomspace(0.1, 300, 40))
    run = partial(_run_river_detector, create_river_detector, stride)
    return StandardDetector("ADWIN", "delta", _TUNING.adwin_default_delta, levels, run)


def create_page_hinkley(stride: int = 1) -> StandardDetector:
    """Return River's Page-Hinkley test, on the standardized mean of each block of ``stride`` values."""
    from river.drift import PageHinkley

    def create_river_detector(threshold: float) -> PageHinkley:
        return PageHinkley(threshold=threshold)

    levels = tuple(np.geomspace(10, 30_000, 48))
    run = partial(_run_river_detector, create_river_detector, stride)
    return StandardDetector("Page-Hinkley", "threshold", _TUNING.page_hinkley_default_threshold, levels, run)


def create_ks(window_size: int = 2000) -> StandardDetector:
    """Return a two-sample test of the last ``window_size`` rows against the reference.

    The test is Kolmogorov-Smirnov for numeric columns, and chi-square for categorical ones.
    """

    def run_detector(reference: NamedColumns, stream: NamedColumns, times: IntArray) -> AlarmTimesFunction:
        window_end_times, p_values = _score_sliding_windows(
            _compute_p_values, _TUNING.ks_bin_count, window_size, reference, stream, times
        )
        min_p_values = p_values.min(axis=0, initial=1)
        return lambda alpha: iter(window_end_times[min_p_values < alpha].tolist())

    levels = tuple(10.0 ** -np.geomspace(1, 300, 200))
    return StandardDetector("KS and chi-square", "p-value", _TUNING.ks_default_p_value, levels, run_detector)


def create_psi(window_size: int = 1000) -> StandardDetector:
    """Return the population stability index of the last ``window_size`` rows against the reference.

    The bins of a numeric column are the reference's deciles, and one bin for missing values.
    """

    def run_detector(reference: NamedColumns, stream: NamedColumns, times: IntArray) -> AlarmTimesFunction:
        window_end_times, psi_values = _score_sliding_windows(
            _compute_psi, _TUNING.psi_bin_count, window_size, reference, stream, times
        )
        max_psi_values = psi_values.max(axis=0, initial=0)
        return lambda threshold: iter(window_end_times[max_psi_values > threshold].tolist())

    levels = tuple(np.geomspace(0.005, 50, 200))
    return StandardDetector("PSI", "threshold", _TUNING.psi_default_threshold, levels, run_detector)


def apply_cooldown(alarm_times: Iterable[int], cooldown: int) -> Iterator[int]:
    """Yield the alert times: each alarm that is at least ``cooldown`` after the previous alert."""
    last_alert_time = None
    for time in alarm_times:
        if last_alert_time is None or time >= last_alert_time + cooldown:
            last_alert_time = time
            yield time


def tune_level(
    detector: StandardDetector,
    drift_free_runs: Sequence[AlarmTimesFunction],
    max_alert_count: int,
    cooldown: int,
) -> float:
    """Return the most sensitive level with at most ``max_alert_count`` alerts over all ``drift_free_runs``.

    If no candidate level meets that limit, return the least sensitive.
    """

    def is_within_budget(level: float) -> bool:
        alert_times = chain.from_iterable(apply_cooldown(run(level), cooldown) for run in drift_free_runs)
        return next(islice(alert_times, max_alert_count, None), None) is None

    level_index = bisect_left(detector.candidate_levels[:-1], True, key=is_within_budget)
    return float(detector.candidate_levels[level_index])


def _run_river_detector(
    create_detector: Callable[[float], Any],
    stride: int,
    reference: NamedColumns,
    stream: NamedColumns,
    times: IntArray,
) -> AlarmTimesFunction:
    z_scores_by_column = [_standardize(reference[name], stream[name], stride) for name in stream]
    z_score_times = times[stride - 1 :: stride]

    def generate_alarm_times(level: float) -> Iterator[int]:
        detectors = [create_detector(level) for _ in z_scores_by_column]
        for block_start in range(0, len(z_score_times), _RIVER_BLOCK_VALUES):
            alarm_indices = set()
            for detector, z_scores in zip(detectors, z_scores_by_column, strict=True):
                block = z_scores[block_start : block_start + _RIVER_BLOCK_VALUES]
                # One NaN would corrupt the detector's state permanently.
                finite_offsets = np.flatnonzero(np.isfinite(block))
                for offset, value in zip(
                    finite_offsets.tolist(), block[finite_offsets].tolist(), strict=True
                ):
                    detector.update(value)
                    if detector.drift_detected:
                        alarm_indices.add(block_start + offset)
            yield from z_score_times[sorted(alarm_indices)].tolist()

    return generate_alarm_times


def _standardize(reference: AnyArray, stream: AnyArray, stride: int) -> FloatArray:
    """Return the z-score of the mean of each ``stride`` values of ``stream``, or NaN if none is finite.

    A category's value is its frequency rank.
    """
    if not _is_numeric_column(reference):
        reference, stream = (ranks.astype(float) for ranks in _rank_by_frequency(reference, stream))
    finite_reference = reference[np.isfinite(reference)]
    mean = finite_reference.mean() if len(finite_reference) else 0
    standard_deviation = (finite_reference.std() or 1) if len(finite_reference) else 1
    blocks = stream[: len(stream) // stride * stride].reshape(-1, stride)
    z_scores = (blocks - mean) / standard_deviation  # [block, value]
    is_finite = np.isfinite(z_scores)
    with np.errstate(invalid="ignore"):
        return z_scores.sum(axis=1, where=is_finite) / np.sqrt(is_finite.sum(axis=1))


def _is_numeric_column(column: AnyArray) -> bool:
    return column.dtype.kind == "f"


def _rank_by_frequency(reference: AnyArray, stream: AnyArray) -> tuple[IntArray, IntArray]:
    """Replace each category with its frequency rank in ``reference``. Rare and unseen ones rank last."""
    categories, codes = np.unique(np.concatenate([reference, stream]), return_inverse=True)
    reference_counts = np.bincount(codes[: len(reference)], minlength=len(categories))
    category_ranks = np.argsort(np.argsort(-reference_counts, kind="stable"))
    unseen_rank = np.count_nonzero(reference_counts)
    row_ranks = np.minimum(category_ranks, unseen_rank).clip(max=_TUNING.max_categories)[codes]
    return row_ranks[: len(reference)], row_ranks[len(reference) :]


def _assign_bins(
    reference: AnyArray, stream: AnyArray, quantile_bin_count: int
) -> tuple[IntArray, IntArray, int]:
    """Return the bin of each row of ``reference`` and of ``stream``, and the number of bins.

    The last bin of a numeric column holds its missing values.
    """
    if not _is_numeric_column(reference):
        return *_rank_by_frequency(reference, stream), _TUNING.max_categories + 1
    finite_reference = reference[np.isfinite(reference)]
    edges = np.empty(0)
    if len(finite_reference):
        probabilities = np.arange(1, quantile_bin_count) / quantile_bin_count
        edges = np.unique(np.quantile(finite_reference, probabilities, method="lower"))
    missing_bin = len(edges) + 1
    padded_length = 1 << len(edges).bit_length()
    padded_edges = np.r_[edges, np.full(padded_length - len(edges), np.inf)]
    reference_bins = _search_bins(padded_edges, np.array(reference), missing_bin)
    stream_bins = _search_bins(padded_edges, np.array(stream), missing_bin)
    return reference_bins, stream_bins, missing_bin + 1


@jit_compile
def _search_bins(edges: FloatArray, values: FloatArray, missing_bin: int) -> IntArray:
    """Return ``np.searchsorted(edges, values)`` by branchless binary search, with ``missing_bin`` for a value
    that is not finite. The length of ``edges`` must be a power of two, and its last element infinity.
    """
    bins = np.zeros(len(values), np.int64)
    for block_start in range(0, len(values), _SEARCH_BLOCK_VALUES):
        block_values = values[block_start : block_start + _SEARCH_BLOCK_VALUES]
        block_bins = bins[block_start : block_start + _SEARCH_BLOCK_VALUES]
        step = len(edges) // 2
        while step:
            for i in range(len(block_values)):
                block_bins[i] += step * (edges[np.uint64(block_bins[i] + step - 1)] < block_values[i])
            step //= 2
        for i in range(len(block_values)):
            block_bins[i] = block_bins[i] if np.isfinite(block_values[i]) else missing_bin
    return bins


def _score_sliding_windows(
    score_windows: _WindowScorer,
    quantile_bin_count: int,
    window_size: int,
    reference: NamedColumns,
    stream: NamedColumns,
    times: IntArray,
) -> tuple[IntArray, FloatArray]:
    """Return the time of each complete window's last row [window], and the scores [column, window]."""
    step_rows = max(1, window_size // _TUNING.steps_per_window)
    step_count = len(times) // step_rows
    window_steps = window_size // step_rows
    window_end_times = times[step_rows - 1 :: step_rows][window_steps - 1 :]
    scores = np.zeros((len(stream), len(window_end_times)))
    if not len(window_end_times):
        return window_end_times, scores
    row_count = step_count * step_rows
    # Steps are numbered from 1, so that the cumulative counts start with a row of zeros.
    step_numbers = 1 + np.arange(row_count) // step_rows
    for column_index, name in enumerate(stream):
        reference_bins, stream_bins, bin_count = _assign_bins(
            reference[name], stream[name], quantile_bin_count
        )
        flat_indices = step_numbers * bin_count + stream_bins[:row_count]
        step_counts = np.bincount(flat_indices, minlength=(step_count + 1) * bin_count).reshape(-1, bin_count)
        cumulative_counts = step_counts.cumsum(axis=0)  # [step, bin]
        window_counts = cumulative_counts[window_steps:] - cumulative_counts[:-window_steps]
        reference_counts = np.bincount(reference_bins, minlength=bin_count)
        scores[column_index] = score_windows(
            reference_counts, window_counts, _is_numeric_column(stream[name])
        )
    return window_end_times, scores


def _compute_p_values(reference_counts: IntArray, window_counts: IntArray, is_numeric: bool) -> FloatArray:
    """Return each window's asymptotic p-value, or 1 if the window or the reference has no values.

    With n reference rows, m window rows and the difference d of their proportions per bin, the KS statistic
    is sqrt(nm / (n + m)) * max|cumsum(d)|, and chi-square is nm / (n + m) * sum(d² / pooled proportion).
    """
    if is_numeric:
        # KS ignores the bin of missing values.
        reference_counts = reference_counts[:-1]
        window_counts = window_counts[:, :-1]
    n = reference_counts.sum()
    m = window_counts.sum(axis=1, keepdims=True).astype(float)
    with np.errstate(invalid="ignore", divide="ignore"):
        differences = window_counts / m - reference_counts / n
        effective_sizes = (n * m / (n + m))[:, 0]
        if is_numeric:
            ks_distances = np.abs(differences.cumsum(axis=1)).max(axis=1)
            p_values = special.kolmogorov(np.sqrt(effective_sizes) * ks_distances)
        else:
            pooled_proportions = (window_counts + reference_counts) / (n + m)
            chi_square = effective_sizes * np.nansum(differences**2 / pooled_proportions, axis=1)
            degrees_of_freedom = np.maximum(np.count_nonzero(pooled_proportions, axis=1) - 1, 1)
            p_values = special.chdtrc(degrees_of_freedom, chi_square)
    return np.nan_to_num(p_values, nan=1)


def _compute_psi(reference_counts: IntArray, window_counts: IntArray, _is_numeric: bool) -> FloatArray:
    """Return each window's sum((q - p) * log(q / p)), with proportions p of the reference and q of it."""
    p = _compute_floored_proportions(reference_counts)
    q = _compute_floored_proportions(window_counts)
    return ((q - p) * np.log(q / p)).sum(axis=1)


def _compute_floored_proportions(counts: IntArray) -> FloatArray:
    totals = np.maximum(counts.sum(axis=-1, keepdims=True), 1)
    return np.maximum(counts / totals, _TUNING.psi_min_proportion)
