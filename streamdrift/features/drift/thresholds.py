"""Derives the scan's threshold for every statistic and window size from the null model and the budget.

A scale is a range of window sizes that share thresholds. Unless stated otherwise, arrays are
[scale, statistic], and ``event_counts`` [scale] is the geometric center of each scale.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri, ndtri

from streamdrift.arrays import AnyArray, FloatArray, IntArray
from streamdrift.detection.budget import (
    BUDGET_FRACTION_BY_STATISTIC_TYPE,
    OMNIBUS_BUDGET_FRACTION,
    FalseAlarmBudget,
)
from streamdrift.reference.feature_statistics import FAULT_STATISTIC_TYPES, FeatureStatisticSet, StatisticType
from streamdrift.reference.null_model import NullModel, estimate_dependence_uncertainty
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.sketches.steps import MIN_STEP_EVENTS
from streamdrift.stats.critical_values import (
    MIN_THRESHOLD_TO_PEAK_RATIO,
    compute_critical_values,
    compute_window_variance,
)
from streamdrift.stats.long_run_variance import VarianceProfile
from streamdrift.stats.tails import compute_student_quantile

_SECONDS_PER_HOUR = 3600
_HOURS_PER_DAY = 24
_EPSILON = 1e-9


@dataclass(frozen=True)
class ScanTuning:
    # Windows. The longest has the largest of a fixed event count, a step count and half the reference.
    scales_per_octave: int = 3
    longest_window_events: int = 8192
    longest_window_steps: int = 64
    max_strides_per_window: int = 16  # the stride between tests doubles when a window spans this many
    min_sample_size: int = 8  # events; no tail approximation holds for fewer
    min_coverage_fraction: float = 0.15  # of a statistic's baseline coverage; thresholds do not hold below it
    shift_side_effect: float = 0.75  # times a squared shift: the most that it moves a scale or shape

    # Dividing the budget.
    budget_octaves: int = 8  # of window sizes; longer windows are limited by the minimum effect instead
    max_tests_per_window: int = 12  # overlapping windows of one size count as at most this many tests
    min_category_weight: float = 0.01  # a rarer category gets the budget of one with this proportion
    # The bounds are conservative, so independent traffic, whose tails are known, may use a larger alpha.
    independent_alpha_multiple: float = 4.0

    # Serial dependence.
    max_series_without_allowance: int = 3  # among more series, one may appear dependent by chance
    dependent_fraction_multiple: int = 3  # the traffic is fully dependent once a third of the series are
    # The weight of the cycle's peak variance falls linearly over these hours, ending at a window of one day,
    peak_variance_decay_hours: int = 18
    # but not below this.
    min_peak_variance_weight: float = 0.3
    deviation_tail_probability: float = 1e-4  # at which the Student and normal quantiles are compared

    # The minimum effect.
    min_effect_margin_se: float = 1.5  # standard errors by which an effect must exceed it
    # A short reference has not seen all cycles, so it is multiplied by base + slope * dependence.
    short_reference_base: float = 2.0
    short_reference_slope: int = 2

    # Bursts of similar events. Products of scores and the means of small segments have the heaviest tails.
    burst_multiples: tuple[tuple[StatisticType, float], ...] = (
        (StatisticType.LOCATION, 1.0),
        (StatisticType.SCALE, 1.1),
        (StatisticType.SHAPE, 1.0),
        (StatisticType.SEGMENT, 1.2),
        (StatisticType.CORRELATION, 1.35),
    )
    burst_quantile: float = 0.8  # of one type's thresholds, representing the statistics that had bursts
    min_heavy_tail_fraction: float = 0.5  # of one type's statistics, for that quantile to apply to all

    # A shift this large is always detected, given this many events and null deviations of z.
    large_shift_sd: float = 1.6
    large_shift_min_events: int = 256
    large_shift_min_z: float = 5.0
    large_shift_max_kurtosis: float = 1  # excess; a rare indicator's tails are too heavy for the cap

    # A correlation under this multiple of the largest that chance gives may have been selected by chance.
    max_chance_multiple: float = 1.5

    # The omnibus statistic.
    omnibus_min_locations: int = 3  # for fewer, it adds nothing to the single tests
    omnibus_max_alpha: float = 0.01  # the approximation is meant for the tail
    omnibus_small_sample_factor: int = 4  # short windows have heavier tails than the approximation
    omnibus_min_effect_divisor: int = 2  # it detects shifts of the minimum effect divided by this
    omnibus_margin_sd: int = 3  # null deviations by which it must exceed the sum of such shifts
    omnibus_dependence_divisor: int = 8  # fully dependent traffic raises its threshold by an eighth


SCAN_TUNING = ScanTuning()


@dataclass(frozen=True)
class ScanThresholds:
    """Thresholds for z = sum / sqrt(sample size). Scales start at ``MIN_STEP_EVENTS`` events."""

    window_sizes: FloatArray  # [scale + 1] the event counts that bound the scales
    centers: FloatArray  # [statistic] the mean that is subtracted from each event: 0 at the reference
    upper: FloatArray  # [scale, statistic]
    lower: FloatArray  # [scale, statistic] as a distance below 0
    null_deviations: FloatArray  # [scale, statistic] of z, inflated for estimation error
    omnibus: FloatArray  # [scale] for the sum of (z / null deviation)² over the locations
    min_coverage: FloatArray  # [statistic] the fraction of a window's events that it needs to be tested
    parent_indices: IntArray  # [statistic] the location whose shift also moves it, or -1
    location_count: int  # the locations are the first statistics
    min_effect: float  # in standard deviations

    def get_scale_indices(self, event_counts: AnyArray) -> IntArray:
        return self.window_sizes[1:-1].searchsorted(event_counts, "right")


def compute_thresholds(
    layout: SummaryLayout, null_model: NullModel, statistics: FeatureStatisticSet, budget: FalseAlarmBudget
) -> ScanThresholds:
    """Return thresholds that keep the scan's false alarms within ``budget`` under ``null_model``."""
    tuning = SCAN_TUNING
    profile = null_model.variance_profile
    window_sizes = _compute_window_sizes(null_model)
    event_counts = np.sqrt(window_sizes[:-1] * window_sizes[1:])
    _, baseline_sample_sizes = statistics.compute_sums(null_model.summary[None])
    coverage = np.maximum(baseline_sample_sizes[0], 1) / null_model.event_count
    sample_sizes = np.outer(event_counts, coverage)

    variance = _compute_null_variance(null_model, event_counts)
    effective_sizes = np.maximum(sample_sizes / np.maximum(variance, 1), 1)
    skews = statistics.skews / np.sqrt(effective_sizes)
    kurtoses = statistics.kurtoses / effective_sizes
    dependence = _estimate_dependence(profile, statistics)
    alpha_multiple = tuning.independent_alpha_multiple ** (1 - dependence)
    scale_alphas = _compute_scale_alphas(null_model, budget, event_counts) * alpha_multiple
    one_sided_alphas = np.outer(scale_alphas, _compute_budget_fractions(statistics) / 2)
    critical_values = compute_critical_values(
        profile, event_counts, variance, one_sided_alphas, skews, kurtoses
    )

    # A small reference shows that traffic is dependent long before it shows how much, or in which statistics.
    uncertainty = estimate_dependence_uncertainty(null_model.event_count)
    safety_factors = 1 + dependence * uncertainty * ~statistics.get_type_mask(*FAULT_STATISTIC_TYPES)
    short_reference_factor = tuning.short_reference_base + tuning.short_reference_slope * dependence
    min_effect = budget.min_effect * (short_reference_factor if null_model.is_short else 1)
    min_thresholds = min_effect * np.sqrt(sample_sizes) + tuning.min_effect_margin_se * np.sqrt(variance)
    max_thresholds = np.maximum(
        _compute_threshold_caps(profile, statistics, event_counts, sample_sizes, variance), min_thresholds
    )

    def adjust_critical_values(values: FloatArray) -> FloatArray:
        inflated = _inflate_for_bursts(values, variance, profile, event_counts, statistics) * safety_factors
        return np.minimum(np.maximum(inflated, min_thresholds), max_thresholds)

    upper, lower = map(adjust_critical_values, critical_values)
    is_pair = statistics.get_type_mask(StatisticType.CORRELATION)
    factors, biases = _estimate_pair_selection_errors(
        layout, statistics.standard_deviations[is_pair], null_model.event_count
    )
    for side in (upper, lower):
        side[:, is_pair] = side[:, is_pair] * factors + biases * np.sqrt(sample_sizes[:, is_pair])
    lower[:, [statistic.is_one_sided for statistic in statistics.definitions]] = np.inf

    # The variance is an estimate, so it is inflated by the ratio of a Student to a normal quantile.
    degrees_of_freedom = profile.interpolate(profile.degrees_of_freedom, event_counts)
    student_quantiles = compute_student_quantile(tuning.deviation_tail_probability, degrees_of_freedom)
    student_factors = student_quantiles / -ndtri(tuning.deviation_tail_probability)
    null_deviations = np.sqrt(variance) * student_factors * safety_factors

    locations = slice(statistics.location_count)
    sensitivities = sample_sizes[:, locations] / null_deviations[:, locations] ** 2
    omnibus = _compute_omnibus_thresholds(
        null_model, event_counts, scale_alphas * OMNIBUS_BUDGET_FRACTION, sensitivities, min_effect
    )
    return ScanThresholds(
        window_sizes=window_sizes,
        centers=np.zeros(len(statistics)),
        upper=upper,
        lower=lower,
        null_deviations=null_deviations,
        omnibus=omnibus * (1 + dependence / tuning.omnibus_dependence_divisor),
        min_coverage=tuning.min_coverage_fraction * np.minimum(coverage, 1),
        parent_indices=statistics.get_parent_indices(),
        location_count=statistics.location_count,
        min_effect=min_effect,
    )


def _estimate_pair_selection_errors(
    layout: SummaryLayout, deviations: FloatArray, reference_event_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return how far the reference may understate each pair's deviation, and misstate its mean [pair].

    The monitored pairs have the largest correlations of all. With many features and few rows, those are
    chance: the largest of n is about sqrt(2 ln n) standard errors. Two skewed features may also never have
    had their rare values together, which leaves their product with almost no variance.
    """
    correlations = layout.pair_moments[:, 0]
    factors = np.maximum((1 - correlations**2) / deviations, 1)
    candidate_count = max(math.comb(len(layout.series), 2), 1)
    chance_correlation = math.sqrt(2 * math.log(candidate_count) / reference_event_count)
    is_chance = np.abs(correlations) < SCAN_TUNING.max_chance_multiple * chance_correlation
    return factors**is_chance, np.abs(correlations).clip(max=chance_correlation) * is_chance / deviations


def _compute_window_sizes(null_model: NullModel) -> FloatArray:
    max_event_count = max(
        SCAN_TUNING.longest_window_events,
        null_model.event_count / 2,
        SCAN_TUNING.longest_window_steps * null_model.events_per_step,
    )
    scale_count = int(np.ceil(SCAN_TUNING.scales_per_octave * np.log2(max_event_count / MIN_STEP_EVENTS)))
    return MIN_STEP_EVENTS * 2 ** (np.arange(scale_count + 1) / SCAN_TUNING.scales_per_octave)


def _compute_null_variance(null_model: NullModel, event_counts: FloatArray) -> FloatArray:
    """Return the variance of z. A window of a few hours can lie wholly in the noisiest part of the cycle."""
    variance = compute_window_variance(null_model.variance_profile, event_counts, null_model.event_count)
    window_hours = event_counts / null_model.events_per_second / _SECONDS_PER_HOUR
    peak_weights = np.clip(
        (_HOURS_PER_DAY - window_hours) / SCAN_TUNING.peak_variance_decay_hours,
        SCAN_TUNING.min_peak_variance_weight,
        1,
    )
    variance *= 1 + np.outer(peak_weights, null_model.peak_variance_ratios - 1)
    return variance


def _compute_scale_alphas(
    null_model: NullModel, budget: FalseAlarmBudget, event_counts: FloatArray
) -> FloatArray:
    """Return the false-alarm probability [scale] of one test, for all statistics together."""
    step_counts = np.maximum(event_counts / null_model.events_per_step, 1)
    windows_per_second = null_model.events_per_second / (step_counts * null_model.events_per_step)
    tests_per_second = windows_per_second * np.minimum(step_counts**2, SCAN_TUNING.max_tests_per_window)
    return budget.false_alarms_per_second / SCAN_TUNING.budget_octaves / tests_per_second


def _estimate_dependence(profile: VarianceProfile, statistics: FeatureStatisticSet) -> float:
    """Return the traffic's serial dependence, from 0 (no more dependent series than by chance) to 1."""
    is_primary = statistics.get_type_mask(StatisticType.LOCATION, StatisticType.CATEGORY)
    series_count = len(np.unique(statistics.series_indices[is_primary]))
    dependent_count = len(np.unique(statistics.series_indices[is_primary & profile.is_dependent]))
    excess_count = dependent_count - (series_count > SCAN_TUNING.max_series_without_allowance)
    return float(np.clip(SCAN_TUNING.dependent_fraction_multiple * excess_count / max(series_count, 1), 0, 1))


def _compute_budget_fractions(statistics: FeatureStatisticSet) -> FloatArray:
    """Return each statistic's fraction of the budget. Categories are weighted by their proportions."""
    is_category = statistics.get_type_mask(StatisticType.CATEGORY)
    weights = np.where(is_category, np.maximum(statistics.means, SCAN_TUNING.min_category_weight), 1.0)
    fractions = np.zeros(len(statistics))
    for statistic_type, type_fraction in BUDGET_FRACTION_BY_STATISTIC_TYPE.items():
        is_member = statistics.get_type_mask(statistic_type)
        fractions[is_member] = type_fraction * weights[is_member] / max(weights[is_member].sum(), _EPSILON)
    return fractions


def _inflate_for_bursts(
    thresholds: FloatArray,
    variance: FloatArray,
    profile: VarianceProfile,
    event_counts: FloatArray,
    statistics: FeatureStatisticSet,
) -> FloatArray:
    """Raise ``thresholds`` for bursts of similar events, which can exceed any that the reference contains."""
    has_heavy_tail = profile.interpolate(profile.upper_tail_scale, event_counts) > 0
    standardized = thresholds / np.sqrt(variance)
    for statistic_type, multiple in SCAN_TUNING.burst_multiples:
        members = np.flatnonzero(statistics.get_type_mask(statistic_type) & profile.is_dependent)
        if members.size:
            # If most members have heavy tails, those without a burst in the reference get the same minimum.
            minima = np.quantile(standardized[:, members], SCAN_TUNING.burst_quantile, axis=1)
            minima *= has_heavy_tail[:, members].mean(axis=1) > SCAN_TUNING.min_heavy_tail_fraction
            standardized[:, members] = np.maximum(standardized[:, members], minima[:, None])
            standardized[:, members] *= multiple ** np.clip(profile.long_run_variance[members] - 1, 0, 1)
    # A burst that a short window tolerates is also in the longer ones, so a sum's threshold never decreases.
    root_counts = np.sqrt(event_counts)[:, None]
    return np.maximum.accumulate(standardized * np.sqrt(variance) * root_counts, axis=0) / root_counts


def _compute_threshold_caps(
    profile: VarianceProfile,
    statistics: FeatureStatisticSet,
    event_counts: FloatArray,
    sample_sizes: FloatArray,
    variance: FloatArray,
) -> FloatArray:
    """Return upper bounds for the location thresholds, and infinity for the other statistics.

    Scores are clipped, so the safety margins could otherwise make even a large shift undetectable. Where most
    locations have heavy tails, one long burst can resemble such a shift, so there is no bound.
    """
    is_location = statistics.get_type_mask(StatisticType.LOCATION)
    has_heavy_tail = profile.interpolate(profile.upper_tail_scale, event_counts)[:, is_location] > 0
    is_bursty = 2 * has_heavy_tail.sum(axis=1) > is_location.sum()
    is_capped = np.outer(
        (event_counts >= SCAN_TUNING.large_shift_min_events) & ~is_bursty,
        is_location & (statistics.kurtoses < SCAN_TUNING.large_shift_max_kurtosis),
    )
    caps = np.maximum(
        SCAN_TUNING.large_shift_sd * np.sqrt(sample_sizes), SCAN_TUNING.large_shift_min_z * np.sqrt(variance)
    )
    return np.where(is_capped, caps, np.inf)


def _compute_omnibus_thresholds(
    null_model: NullModel,
    event_counts: FloatArray,
    alphas: FloatArray,
    sensitivities: FloatArray,
    min_effect: float,
) -> FloatArray:
    """Return thresholds [scale] by Pearson's three-moment approximation to a sum of correlated squares.

    ``sensitivities`` [scale, location] is the standardized z² per squared shift.
    """
    tuning = SCAN_TUNING
    location_count = sensitivities.shape[1]
    if location_count < tuning.omnibus_min_locations:
        return np.full(len(event_counts), np.inf)
    # The traces of the squared and cubed correlation matrix, and the statistic's maximum in the reference.
    parameters = null_model.variance_profile.interpolate(null_model.omnibus_parameters, event_counts)
    square_traces, cube_traces, baseline_peaks = parameters.T
    square_traces = np.maximum(square_traces, location_count)
    cube_traces = np.maximum(cube_traces, location_count)
    degrees_of_freedom = square_traces**3 / cube_traces**2
    quantiles = chdtri(degrees_of_freedom, np.minimum(alphas, tuning.omnibus_max_alpha))
    thresholds = location_count + (quantiles - degrees_of_freedom) * np.sqrt(
        square_traces / degrees_of_freedom
    )
    thresholds *= 1 + tuning.omnibus_small_sample_factor / np.sqrt(event_counts) / np.sqrt(location_count)
    min_effect_thresholds = (
        location_count
        + (min_effect / tuning.omnibus_min_effect_divisor) ** 2 * sensitivities.sum(axis=1)
        + tuning.omnibus_margin_sd * np.sqrt(2 * square_traces)
    )
    return np.maximum.reduce(
        [thresholds, min_effect_thresholds, MIN_THRESHOLD_TO_PEAK_RATIO * baseline_peaks]
    )
