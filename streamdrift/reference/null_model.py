"""The null model: the distribution of every feature statistic when nothing has changed.

It is fitted to the reference, and does not depend on the false-alarm budget. The window axis of its tables is
that of the variance profile. Times are integer microseconds.
"""

from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import AnyArray, FloatArray, IntArray
from streamdrift.reference.feature_statistics import FeatureStatisticSet, StatisticType
from streamdrift.reference.seasonality import SeasonalModel, remove_seasonality
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.reference import NullModelV2
from streamdrift.sketches.calendar_terms import DAILY_TERMS, TERM_SCALE, WEEKEND_TERMS
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.sketches.slots import BIN_COUNT, EVENT_COUNT_SLOT
from streamdrift.sketches.steps import StepBatch
from streamdrift.stats.chi_square import compute_chi_square_distance
from streamdrift.stats.long_run_variance import (
    OVERLAP_DOF_FACTOR,
    VarianceProfile,
    compute_prefix_sums,
    compute_window_sums,
    fit_variance_profile,
    get_window_lengths,
)
from streamdrift.times import DAY, SECOND


@dataclass(frozen=True)
class _NullModelThresholds:
    # The cap on one location's z² in the omnibus sum, so that a single shift cannot trigger that test.
    max_omnibus_z_squared: float = 12.0
    # Fewer effective windows show no correlation that shorter windows did not.
    min_correlation_windows: int = 30
    # In microseconds. A reference this close to a week has included a weekend.
    min_full_duration: int = 6 * DAY + DAY // 2
    # Variances are compared between this many parts of the day, separately for weekdays and weekends.
    day_part_count: int = 6
    # In standard errors: the part of a day part's excess variance that is attributed to sampling error.
    peak_variance_margin: int = 2
    # The maximum factor by which a day part may raise a variance.
    max_peak_variance_ratio: float = 4.0
    # The dependence that a reference of n events may have missed is scale / sqrt(n) - offset.
    uncertainty_scale: int = 32
    uncertainty_offset: float = 0.1
    # The fractions of a series' excess variance that its categories and, at most, its pairs inherit.
    category_dependence_fraction: float = 0.3
    max_pair_dependence_fraction: float = 0.5
    # About this many windows of each length are enough to find the largest chi-square distance.
    distance_window_count: int = 256


_THRESHOLDS = _NullModelThresholds()

MAX_OMNIBUS_Z_SQUARED = _THRESHOLDS.max_omnibus_z_squared

# Blocks are converted to statistics this many at a time, which bounds the temporary arrays.
_CHUNK_BLOCK_COUNT = 256
# Prevents division by zero.
_EPSILON = 1e-9


@stored_as(NullModelV2)
@dataclass(frozen=True)
class NullModel:
    """The reference's totals, seasonality, variances and extremes."""

    summary: FloatArray  # [slot] the sum over the reference
    start_time: int
    end_time: int
    has_timestamps: bool  # false if the reference was a file without event times
    events_per_step: float
    seasonal_model: SeasonalModel
    variance_profile: VarianceProfile
    # [statistic] the variance in the noisiest part of the week, over the mean variance.
    peak_variance_ratios: FloatArray
    # [window, 3] for the z-scores of the location statistics: the sums of the squared and of the cubed
    # eigenvalues of their correlation matrix, and the largest sum of z² in the reference.
    omnibus_parameters: FloatArray
    # float32 [window, series]: a window's largest distance from the whole reference, including seasonality.
    max_chi_square_distances: AnyArray

    @property
    def event_count(self) -> int:
        return int(self.summary[EVENT_COUNT_SLOT])

    @property
    def events_per_second(self) -> float:
        return self.event_count * SECOND / (self.end_time - self.start_time)

    @property
    def is_short(self) -> bool:
        """Whether the traffic may have daily or weekly cycles that the reference does not cover."""
        return not self.has_timestamps or self.end_time - self.start_time < _THRESHOLDS.min_full_duration


def estimate_dependence_uncertainty(event_count: float) -> float:
    """Return the fraction of the serial dependence that a reference of ``event_count`` events may miss.

    It is about a third at 5,000 events, and zero from about 100,000.
    """
    return max(
        _THRESHOLDS.uncertainty_scale / float(np.sqrt(event_count)) - _THRESHOLDS.uncertainty_offset, 0
    )


def fit_null_model(
    layout: SummaryLayout, blocks: StepBatch, steps_per_block: int, has_timestamps: bool
) -> NullModel:
    """Fit a model to the reference's ``blocks``, each the sum of ``steps_per_block`` consecutive steps."""
    summary = blocks.summaries.sum(axis=0, dtype=np.float64)
    statistics = FeatureStatisticSet(layout, summary)
    sums, sample_sizes = np.empty((2, len(blocks), len(statistics)))  # [block, statistic]
    for first_block in range(0, len(blocks), _CHUNK_BLOCK_COUNT):
        rows = slice(first_block, first_block + _CHUNK_BLOCK_COUNT)
        sums[rows], sample_sizes[rows] = statistics.compute_sums(blocks.summaries[rows])
    # A rate may be tested against a higher mean than the reference's. That offset is not variance.
    total_sample_sizes = np.maximum(sample_sizes.sum(axis=0), 1)
    sums -= sample_sizes * (sums.sum(axis=0) / total_sample_sizes)

    event_counts = blocks.event_counts.astype(float)
    terms = blocks.calendar_terms / (TERM_SCALE * event_counts[:, None])
    # Without timestamps all times are 0, which disables seasonality.
    times = blocks.start_times * has_timestamps
    seasonal_model = remove_seasonality(terms, sums, sample_sizes, event_counts, times)

    profile = fit_variance_profile(sums, sample_sizes, float(event_counts.mean()))
    event_fractions = total_sample_sizes / event_counts.sum()
    uncertainty = estimate_dependence_uncertainty(event_counts.sum())
    _propagate_dependence(profile, statistics, event_fractions, layout.pairs, uncertainty)

    peak_variance_ratios = np.ones(len(statistics))
    if len(seasonal_model.seasonal_indices):
        z_scores = sums / np.sqrt(np.maximum(sample_sizes, 1))
        peak_variance_ratios = _estimate_peak_variance_ratios(z_scores, terms)

    window_lengths = get_window_lengths(len(blocks))
    locations = slice(statistics.location_count)
    omnibus_parameters = _estimate_omnibus_parameters(
        sums[:, locations], sample_sizes[:, locations], profile.variance[:, locations], window_lengths
    )
    bin_counts = layout.reshape_by_series(blocks.summaries)[..., :BIN_COUNT]
    return NullModel(
        summary=summary,
        start_time=int(blocks.start_times[0]),
        end_time=int(blocks.end_times[-1]),
        has_timestamps=has_timestamps,
        events_per_step=float(event_counts.mean() / steps_per_block),
        seasonal_model=seasonal_model,
        variance_profile=profile,
        peak_variance_ratios=peak_variance_ratios,
        omnibus_parameters=omnibus_parameters,
        max_chi_square_distances=_find_max_chi_square_distances(bin_counts, window_lengths),
    )


def _propagate_dependence(
    profile: VarianceProfile,
    statistics: FeatureStatisticSet,
    event_fractions: FloatArray,
    pairs: IntArray,
    dependence_uncertainty: float,
) -> None:
    """Raise the variances in ``profile``, in place, by the serial dependence of related statistics.

    Dependence in a series' location or categories affects its other statistics too, even if the reference
    cannot show it: for example, the reference never leaves its own range. ``event_fractions`` [statistic]
    is each sample size as a fraction of all events.
    """
    variance = profile.variance
    series_indices = statistics.series_indices
    is_source = statistics.get_type_mask(StatisticType.LOCATION, StatisticType.CATEGORY)
    source_excess = (variance[:, is_source] - 1).T * profile.is_dependent[is_source, None]
    # [series, window]. The extra last row stays zero, and NO_SERIES (-1) indexes it.
    series_excess = np.zeros((series_indices.max() + 2, len(variance)))
    np.maximum.at(series_excess, series_indices[is_source], source_excess)

    inheriting_types = (StatisticType.OUT_OF_RANGE, StatisticType.SEGMENT, StatisticType.CATEGORY)
    inherited_fractions = np.select(
        [statistics.get_type_mask(statistic_type) for statistic_type in inheriting_types],
        (1, event_fractions, _THRESHOLDS.category_dependence_fraction),
    )
    excess = series_excess[series_indices].T * inherited_fractions  # [window, statistic]
    # A product inherits about half of its factors' dependence, which a large reference shows directly.
    pair_fraction = min(dependence_uncertainty, _THRESHOLDS.max_pair_dependence_fraction)
    pair_indices = np.flatnonzero(statistics.get_type_mask(StatisticType.CORRELATION))
    excess[:, pair_indices] = series_excess[pairs].mean(axis=1).T * pair_fraction

    np.maximum(variance, 1 + excess, out=variance, where=excess > 0)
    np.maximum(profile.long_run_variance, 1 + excess[-1], out=profile.long_run_variance, where=excess[-1] > 0)


def _estimate_peak_variance_ratios(z_scores: FloatArray, terms: FloatArray) -> FloatArray:
    """Return ``NullModel.peak_variance_ratios``, from ``z_scores`` [block, statistic] and calendar terms."""
    sine, cosine = terms[:, DAILY_TERMS[:2]].T
    day_phase = np.arctan2(sine, cosine) / (2 * np.pi) + 0.5
    is_weekend = terms[:, WEEKEND_TERMS[0]] > 0.5
    part_count = _THRESHOLDS.day_part_count
    week_parts = np.floor(day_phase * part_count) % part_count + part_count * is_weekend  # [block]
    squares = z_scores * z_scores
    mean_square = np.maximum(squares.mean(axis=0), _EPSILON)
    square_deviation = squares.std(axis=0)
    ratios = np.ones(z_scores.shape[1])
    for week_part in np.unique(week_parts):
        part_squares = squares[week_parts == week_part]
        margin = _THRESHOLDS.peak_variance_margin * square_deviation / np.sqrt(len(part_squares))
        ratios = np.maximum(ratios, (part_squares.mean(axis=0) - margin) / mean_square)
    return np.minimum(ratios, _THRESHOLDS.max_peak_variance_ratio)


def _estimate_omnibus_parameters(
    sums: FloatArray, sample_sizes: FloatArray, variance: AnyArray, window_lengths: list[int]
) -> FloatArray:
    """Return ``NullModel.omnibus_parameters``.

    ``sums`` and ``sample_sizes`` are [block, location], and ``variance`` is [window, location].
    """
    prefix_sums = compute_prefix_sums(sums)
    prefix_sample_sizes = compute_prefix_sums(sample_sizes)
    location_count = sums.shape[1]
    parameters = np.zeros((len(window_lengths), 3))
    for k, length in enumerate(window_lengths):
        window_sizes = np.maximum(compute_window_sums(prefix_sample_sizes, length), 1)
        z = compute_window_sums(prefix_sums, length) / np.sqrt(window_sizes * variance[k])
        normalized = z / np.maximum(np.sqrt((z * z).sum(axis=0)), _EPSILON)
        # The two Gram matrices have the same nonzero eigenvalues, so the smaller one is used.
        gram = normalized.T @ normalized if len(z) > location_count else normalized @ normalized.T
        # The traces of its square and cube, minus those of the identity matrix.
        excess_traces = np.array([(gram * gram).sum(), (gram @ gram * gram).sum()]) - location_count
        # A finite number of windows shows spurious correlations, which are discounted.
        window_count = OVERLAP_DOF_FACTOR * len(sums) / length
        spurious_fraction = location_count**2 / window_count / max(excess_traces[0], _EPSILON)
        is_informative = window_count >= _THRESHOLDS.min_correlation_windows or k == 0
        shrinkage = max(1 - spurious_fraction, 0) * is_informative
        # The traces never decrease with the length. For k = 0, the row at -1 is still zero.
        parameters[k, :2] = np.maximum(location_count + shrinkage * excess_traces, parameters[k - 1, :2])
        parameters[k, 2] = np.minimum(z * z, MAX_OMNIBUS_Z_SQUARED).sum(axis=1).max()
    return parameters


def _find_max_chi_square_distances(bin_counts: AnyArray, window_lengths: list[int]) -> AnyArray:
    """Return ``NullModel.max_chi_square_distances``, from ``bin_counts`` [block, series, bin]."""
    prefix_counts = compute_prefix_sums(bin_counts)
    proportions = prefix_counts[-1] / np.maximum(prefix_counts[-1].sum(axis=-1, keepdims=True), 1)
    max_distances = np.zeros((len(window_lengths), bin_counts.shape[1]), np.float32)
    for k, length in enumerate(window_lengths):
        stride = max(length // 2, len(prefix_counts) // _THRESHOLDS.distance_window_count, 1)
        starts = np.arange(0, len(prefix_counts) - length, stride)
        window_counts = prefix_counts[starts + length] - prefix_counts[starts]
        max_distances[k] = compute_chi_square_distance(window_counts, proportions).max(axis=0)
    return max_distances
