"""Fitting of a summary layout to a sample of the reference: its series, bin scores, pairs and segments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import AnyArray, BoolArray, CodeArray, FloatArray, IntArray
from streamdrift.events.column import Column
from streamdrift.events.schema import FeatureSpec
from streamdrift.reference.bin_scores import (
    compute_inlier_proportions,
    compute_normal_scores,
    get_inlier_mask,
    standardize_scores,
)
from streamdrift.reference.bins import fit_encoder, fit_series
from streamdrift.sketches.binning import bin_columns
from streamdrift.sketches.layout import SegmentField, SummaryLayout
from streamdrift.sketches.series import BinnedSeries
from streamdrift.sketches.slots import BIN_COUNT, CODE_COUNT, FIXED_POINT_SCALE
from streamdrift.stats.moments import compute_moments


@dataclass(frozen=True)
class _LayoutThresholds:
    # All pairs of up to 23 features are monitored. Beyond that only the most correlated are, up to the
    # larger of these two limits, so that the cost stays linear.
    max_pairs: int = 256
    max_pairs_per_series: int = 2
    # A feature is paired only if this fraction of the events differs from its median. Otherwise its
    # correlations depend on a few events.
    min_varying_fraction: float = 0.08
    # How many values of a field have a dedicated segment. The rest are pooled in one.
    max_segments_per_field: int = 16
    # A segment needs this many reference events for its own moments and statistics.
    min_segment_events: int = 30
    # The minimum standard deviation within a segment, relative to that of all events.
    min_segment_deviation_ratio: float = 0.7
    # In standard deviations. The rare value of a binary feature would otherwise exceed it.
    max_score: float = 4.0
    # Moments come from at most this many rows, which is enough for a kurtosis.
    max_moment_rows: int = 16_384


_THRESHOLDS = _LayoutThresholds()

MIN_SEGMENT_EVENTS = _THRESHOLDS.min_segment_events

# Fibonacci hashing.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def fit_layout(
    features: Sequence[FeatureSpec],
    get_column: Callable[[str], Column],
    row_count: int,
    segment_fields: Sequence[str] = (),
) -> SummaryLayout:
    """Fit a layout to the ``row_count`` sample rows that ``get_column`` returns by feature name.

    ``segment_fields`` names the features that define segments. Those that are not categorical are ignored.
    """
    encoders = tuple(fit_encoder(feature, get_column(feature.name)) for feature in features)
    all_series = tuple(
        series for encoder in encoders for series in fit_series(encoder, get_column(encoder.feature.name))
    )
    codes = bin_columns(encoders, all_series, get_column, row_count).codes
    bin_scores = np.zeros((len(all_series), CODE_COUNT), np.int16)
    for index, series in enumerate(all_series):
        code_counts = np.bincount(codes[index], minlength=CODE_COUNT)
        bin_scores[index, :BIN_COUNT] = _compute_fixed_point_scores(series, code_counts)

    sampled_codes = _sample_rows_by_hash(codes)
    scores = np.take_along_axis(bin_scores, sampled_codes, axis=1) / FIXED_POINT_SCALE  # [series, row]
    pairs, pair_moments = _select_pairs(all_series, scores)
    fields = tuple(
        _build_segment_field(index, series)
        for name in segment_fields
        for index, series in enumerate(all_series)
        if series.name == name and not series.is_numeric
    )
    moments: list[FloatArray] = []
    for field in fields:
        segment_count = len(field.segment_names)
        segment_codes = np.minimum(sampled_codes[field.series_index], segment_count - 1)
        moments += (_compute_segment_moments(scores, segment_codes == k) for k in range(segment_count))
    segment_moments = np.array(moments).reshape(len(moments), len(all_series), 3)
    return SummaryLayout(encoders, all_series, bin_scores, pairs, pair_moments, fields, segment_moments)


def get_other_segment_name(field: str) -> str:
    """Return the name of a field's last segment, which holds all values without a dedicated segment."""
    return f"{field}=(other)"


def compute_scale_weight(correlation: float) -> float:
    """Return the regression coefficient of ab on a² + b², for standard normal a and b with ``correlation``.

    A pair's statistic is the residual of that regression, so that it is insensitive to changes of scale.
    """
    return correlation / (1 + correlation**2)


def _build_segment_field(series_index: int, series: BinnedSeries) -> SegmentField:
    values = series.frequent_categories[: _THRESHOLDS.max_segments_per_field]
    names = [f"{series.name}={value}" for value in values]
    return SegmentField(series_index, (*names, get_other_segment_name(series.name)))


def _sample_rows_by_hash(codes: CodeArray) -> CodeArray:
    """Subsample ``codes`` [series, row] in hash order, so that rounding does not depend on the row order."""
    row_count = codes.shape[1]
    row_hashes = np.zeros(row_count, np.uint64)
    for series_codes in codes:
        row_hashes = (row_hashes + series_codes) * _HASH_MULTIPLIER
    stride = 1 + row_count // _THRESHOLDS.max_moment_rows
    return codes[:, np.argsort(row_hashes)[::stride]]


def _compute_fixed_point_scores(series: BinnedSeries, code_counts: AnyArray) -> AnyArray:
    """Return standardized scores [bin].

    A categorical series is scored by the indicator of its most frequent category, so that it can be part
    of pairs and segment statistics.
    """
    proportions = compute_inlier_proportions(series, code_counts)
    if series.is_numeric:
        raw_scores = compute_normal_scores(proportions)
    else:
        raw_scores = (np.arange(BIN_COUNT) == 0).astype(float)
    scores = np.clip(
        standardize_scores(raw_scores, proportions), -_THRESHOLDS.max_score, _THRESHOLDS.max_score
    )
    return np.rint(scores * FIXED_POINT_SCALE) * get_inlier_mask(series)


def _compute_segment_moments(scores: FloatArray, in_segment: BoolArray) -> FloatArray:
    """Return [series, 3]: the standard deviation, skewness and kurtosis of ``scores`` in a segment.

    A segment's few rows may lack a rare value, so its tails are at least as heavy as those of all rows.
    """
    overall = compute_moments(scores)
    has_enough_rows = in_segment.sum() >= _THRESHOLDS.min_segment_events
    moments = compute_moments(scores[:, in_segment]) if has_enough_rows else overall.copy()
    min_deviations = _THRESHOLDS.min_segment_deviation_ratio * overall[:, 0]
    has_lighter_tails = (moments[:, 2] < overall[:, 2]) | (moments[:, 0] < min_deviations)
    moments[has_lighter_tails, 1:] = overall[has_lighter_tails, 1:]
    moments[:, 0] = np.maximum(moments[:, 0], min_deviations)
    return moments


def _select_pairs(all_series: Sequence[BinnedSeries], scores: FloatArray) -> tuple[IntArray, FloatArray]:
    """Return ``SummaryLayout.pairs`` and ``SummaryLayout.pair_moments``, from ``scores`` [series, row]."""
    # The products are exact, because the scores are multiples of 1 / FIXED_POINT_SCALE.
    gram = scores @ scores.T
    norms = np.sqrt(np.diag(gram))
    eligible = np.array(
        [i for i, series in enumerate(all_series) if series.is_scalar and _has_enough_variation(scores[i])],
        np.int64,
    )
    first_series, second_series = (eligible[side] for side in np.triu_indices(len(eligible), 1))
    correlations = gram[first_series, second_series] / (norms[first_series] * norms[second_series])
    max_pair_count = max(_THRESHOLDS.max_pairs, _THRESHOLDS.max_pairs_per_series * len(eligible))
    selected = np.sort(np.argsort(-np.abs(correlations), kind="stable")[:max_pair_count])
    pairs = np.stack([first_series[selected], second_series[selected]], axis=1)
    pair_moments = np.zeros((len(pairs), 4))
    for index, correlation in enumerate(correlations[selected]):
        a = scores[pairs[index, 0]]
        b = scores[pairs[index, 1]]
        statistic = a * b - compute_scale_weight(correlation) * (a * a + b * b)
        pair_moments[index] = correlation, *compute_moments(statistic)
    return pairs, pair_moments


def _has_enough_variation(scores: FloatArray) -> bool:
    return bool(np.mean(scores != np.median(scores)) >= _THRESHOLDS.min_varying_fraction)
