"""The thresholds of the rules in ``faults.py`` and ``histogram_comparison.py``.

Proportions and rates are fractions of 1. LLR is a log-likelihood ratio, in nats.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class FaultTuning:
    # Shared rules.
    min_total_fault_fraction: float = 0.97  # under 1, since a window may begin slightly before the fault
    min_conclusive_llr: float = 9.0  # rules out a coincidence
    min_suspicious_llr: float = 3.0  # justifies waiting for more events
    min_rate_multiple: int = 4  # of the baseline rate, for a rate to count as increased
    piecewise_constant_inflation: int = 8  # a discrete series with a higher variance inflation moves in steps
    min_log_count: int = 10  # nonzero values, to estimate the moments of log2 |x|
    narrow_bin_proportion: float = 0.02  # a bin that holds less is a wide outer bin

    # Missing, unseen and stuck values.
    max_baseline_fault_proportion: float = 0.9  # a field absent or constant more often was never informative
    min_critical_unseen_rate: float = 0.5  # most events are affected
    max_category_proportion: float = 0.99  # keeps ln(1 - p) finite
    max_constant_log2_sd: float = 0.004  # one unit of the fixed-point logarithms
    max_stuck_inflation: int = 2  # a more dependent series stays in one bin by itself
    # A series with this variance inflation holds each state for long, so the reference has seen few states.
    # New categories, and constant runs at an end of its range, are only information under this fraction.
    min_persistent_inflation: int = 8
    min_persistent_fault_fraction: float = 0.8
    min_sentinel_count: int = 3  # repeats of one unseen value

    # The test that the values outside some bins are unchanged.
    min_remainder_count: int = 8  # values; fewer show nothing
    remainder_margin_se: float = 2.5  # for sampling error
    remainder_margin_sd: float = 0.1  # for cycles, which move even an unchanged feature
    remainder_chi_square_sd: int = 3  # for sampling error
    remainder_chi_square_margin: float = 0.03  # per event, for cycles
    # A point mass leaves its two neighboring bins under this multiple of their expected count, plus noise.
    max_neighbor_multiple: float = 1.3
    neighbor_margin_se: float = 2.5

    # Point masses.
    min_occupied_bins: int = 8  # with fewer, one bin's growth is an ordinary change of proportions
    min_point_mass_llr: int = 12  # above min_conclusive_llr, since every bin is tested
    min_runner_up_multiple: int = 5  # of the second-highest bin's LLR
    min_point_mass_multiple: float = 2.5  # of the bin's expected count
    max_point_mass_baseline: float = 0.1  # a bin with a larger proportion is already a point mass
    min_expected_proportion: float = 0.002  # keeps the LLR of an empty bin finite
    outer_bin_llr_divisor: int = 2  # a larger scale also fills the outer bins, so they need more evidence
    min_dominant_fraction: float = 0.6  # of the window in one bin; the remainder is then not tested
    min_spike_bin_proportion: float = 0.004  # a rarer bin is too noisy to compare with its neighbors
    max_cycle_distance: float = 0.5  # chi-square per event, as from a shift of 0.6 standard deviations
    # A spike leaves each neighboring bin under this multiple of the count that the next implies, plus noise.
    max_spike_neighbor_multiple: float = 1.5
    spike_neighbor_margin_se: int = 3

    # Out-of-range values.
    min_bounded_width_fraction: float = 0.85  # central 95% / range, for a feature to have hard limits
    min_out_of_range_fraction: float = 0.005  # of the window; fewer are ordinary tail values
    min_range_change_count: int = 2  # values beyond each limit
    min_out_of_range_count: int = 4  # values beyond both limits together
    max_out_of_range_inflation: int = 4  # a more dependent series leaves its range by itself
    min_gap_fraction: float = 0.1  # of the central 95% interval, between the range and detached values
    min_shifted_gap_fraction: float = 0.75  # the same if the opposite tail is depleted, as by a shift
    min_tail_expected_count: int = 4  # to call the opposite tail depleted
    tail_depletion_divisor: int = 5  # a depleted tail has at most its expected count divided by this
    max_attached_outlier_fraction: float = 0.03  # more outliers next to the range are a heavier tail


FAULT_TUNING = FaultTuning()
