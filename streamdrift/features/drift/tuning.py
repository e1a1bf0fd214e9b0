"""The drift detector's schedule, and its thresholds for opening, updating and resolving alarms.

Effects are in standard deviations of one reference event. A ratio is a z-score divided by its threshold.
Durations are in microseconds. The scan's own thresholds are derived in ``thresholds.py``.
"""

from dataclasses import dataclass

from streamdrift.times import DAY, HOUR


@dataclass(frozen=True)
class DriftTuning:
    # Schedule, in steps. The intervals are powers of two, because the scan retains those window starts.
    test_interval_steps: int = 32  # between periodic tests
    long_test_interval_steps: int = 256  # between window tests on a longer window
    evaluation_interval_steps: int = 4  # between evaluations of a new alarm
    new_alarm_steps: int = 64  # an older alarm is evaluated only with each periodic test
    score_window_steps: tuple[int, ...] = (32, 128, 512)  # the windows behind a drift score

    # Opening an alarm.
    min_confirmation_ratio: float = 0.7  # that the scan must show for a change known from another source
    duplicate_variance_factor: float = 2.5  # the relative variance of z added per unit of duplicate rate
    onset_search_multiple: int = 6  # of the window over its threshold, which may have missed the onset
    max_window_multiple: int = 4  # of the longest tested window; no threshold applies to longer ones
    # A single step that is longer than this duration, and has this many events, is reported without waiting.
    slow_step_duration: int = HOUR
    batch_gap_multiple: int = 4  # of a step's duration; after a longer gap, the step is a batch
    min_single_step_events: int = 100
    # These bound how far a weak detection lengthens the recovery window, and a strong one shortens it.
    recovery_ratio_range: tuple[float, float] = (0.4, 2.0)
    # An omnibus alarm names the locations whose z is at most this far below the expected null maximum,
    omnibus_z_margin: float = 0.5
    # and at least this large.
    min_omnibus_member_z: float = 2.0

    # Diagnosing an open alarm.
    max_outlier_fraction: float = 0.7  # above it, an outlier alarm explains any change of the distribution
    min_ramp_steps: int = 12  # fewer cannot distinguish a ramp from a step change
    min_persistence: float = 0.6  # latest effect / effect since the change, for a new diagnosis
    min_reclassification_persistence: float = 0.9  # the same, for a fault to be reclassified as drift

    # Reporting a step change under an open alarm.
    step_change_span_multiple: int = 4  # of the later interval: both together, short enough to ignore a ramp
    min_step_change_ratio: float = 1.25  # over 1, since the variance at the alarm's level is only estimated
    min_step_change_sd: float = 0.4
    min_step_change_events: int = 8  # in a two-sample test's effective size
    min_cycle_span: int = 42 * HOUR  # for a seasonal feature: two days, to the scan's resolution
    max_cycle_leakage: float = 0.3  # of the largest recent excursion, into such inexact days
    min_peak_multiple: float = 1.2  # of the reported peak effect, which a relapse reaches again
    min_new_name_events: int = 10  # since the last periodic test, for a new category or field to be reported
    max_reported_names: int = 4  # beyond these, a description lists only examples

    # Resolving an alarm, on a window without exceedances.
    max_residual_fraction: float = 0.35  # of the trigger effect, and of the threshold
    recovery_window_multiple: int = 3  # of the events that detection took
    min_recovery_events: int = 256  # for an alarm that a few events opened, unless they take over a day
    recovery_age_divisor: int = 6  # the window spans this part of the age, so long alarms resolve slowly
    max_recovery_duration: int = DAY  # caps that part
    max_recovered_effect_fraction: float = 0.1  # of the trigger effect, in the steps that count as recovered

    # Settling.
    min_moving_effect_sd: float = 0.15  # a level with a smaller difference from the last days has held
    min_trend_z: float = 2.0  # and so has one whose later half is less than this far beyond its earlier half
    baseline_lag: int = 6 * HOUR  # the latest steps, which a settled baseline does not follow yet
    baseline_refresh_interval: int = DAY
    max_reference_ratio: float = 0.7  # below it, a settled group matches the reference again


DRIFT_TUNING = DriftTuning()
