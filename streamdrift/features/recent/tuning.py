"""The statistics of the recent-baseline detector, and its thresholds."""

from dataclasses import dataclass
from enum import IntEnum

from streamdrift.times import DAY, HOUR, WEEK


class Statistic(IntEnum):
    """A score of each value, whose mean over a window is tested. Those before ``LOCATION`` are 0 or 1.

    The values index stored arrays.
    """

    MISSING = 0
    FAR_OUTSIDE = 1  # of the baseline's range, or a negative amount
    UNFAMILIAR = 2  # a number with more decimals than the baseline, or a category that the baseline lacks
    ROUNDED = 3  # a multiple of 10 times the baseline's resolution
    COARSELY_ROUNDED = 4  # of 100 times
    REPEATED = 5  # equal to the previous event's value
    REPEATED_IN_ENTITY_1 = 6  # equal to the previous value of the same entity
    REPEATED_IN_ENTITY_2 = 7
    REPEATED_IN_ENTITY_3 = 8
    LARGE_RESIDUAL = 9
    OFF_SCHEDULE = 10  # differs from the value that the hour of the week implies
    POINT_MASS = 11  # equal to the window's most over-represented value
    DEFICIT = 12  # equal to its most under-represented value
    LOCATION = 13  # the normal score
    SPREAD = 14  # its magnitude
    RESIDUAL = 15  # the normal score minus its prediction from other features, standardized
    JUMP = 16  # the distance from the previous event's normal score, standardized


INDICATOR_COUNT = int(Statistic.LOCATION)
RELATION_STATISTICS = [Statistic.LARGE_RESIDUAL, Statistic.RESIDUAL]
TWO_SIDED_STATISTICS = [Statistic.LOCATION, Statistic.RESIDUAL]
# The world moves these too, so their tails are heavier than those of the other statistics.
MAGNITUDE_STATISTICS = [*RELATION_STATISTICS, Statistic.LOCATION, Statistic.SPREAD, Statistic.JUMP]


class Scope(IntEnum):
    """The rows that a test covers. The values index stored arrays."""

    WINDOW = 0
    STEP = 1
    SLICE = 2  # the window's most deviant slice, against its other rows


@dataclass(frozen=True)
class WindowTuning:
    """Which rows are compared. Durations are in microseconds."""

    # Tests run at the end of each step, on that step and on a window that ends with it.
    step_duration: int = 6 * HOUR
    window_duration: int = DAY
    min_window_rows: int = 16
    # The rows kept of a step, and of a day of the baseline. Wide events get fewer, down to the minimum.
    max_step_rows: int = 256
    max_step_values: int = 16_384
    min_step_rows: int = 32
    max_daily_baseline_rows: int = 128
    max_daily_baseline_values: int = 8192
    min_daily_baseline_rows: int = 16
    # The baseline of a feature has the rows of this many days with events, and at least this many rows.
    baseline_days: int = 21
    target_baseline_rows: int = 200
    # Rows from before open faults are retained, up to this multiple of the baseline's size in all.
    max_retention_factor: int = 3
    # Nothing is tested against less than this.
    min_baseline_days: int = 3
    min_baseline_rows: int = 48
    # A complete baseline is refitted once this many days have left the window.
    refit_days: int = 2
    # Identical rows, such as those of a group booking, count once if chance repeats rows less than this.
    max_collision_probability: float = 1e-4
    # An undeclared entity field has at least this many categories.
    min_entity_count: int = 3


@dataclass(frozen=True)
class BaselineTuning:
    # A slice is a category, or a value of a numeric feature with few values, with a share in this range.
    max_code_cardinality: int = 12
    min_slice_share: float = 0.04
    max_slice_share: float = 0.9
    max_slices: int = 32
    # The widths of the quantile intervals and of the tails are at least these fractions of the deviation.
    min_interval_sd: float = 0.1
    min_tail_sd: float = 0.3
    # The resolution is the largest power of ten that divides this share of the nonzero values.
    resolution_share: float = 0.9
    resolution_sample_rows: int = 128
    # New decimals are not tested if more than this share of the baseline is finer than the resolution.
    max_unrounded_share: float = 0.3
    # A predictor has this correlation with the feature, and is present in this share of the feature's rows.
    max_predictors: int = 6
    min_predictor_correlation: float = 0.1
    min_predictor_presence: float = 0.6
    # The ridge penalty is the first plus the second for each row.
    ridge_penalty: float = 2.0
    ridge_penalty_per_row: float = 0.003
    # A relation is tested if the residual's deviation is under this fraction of the feature's.
    max_residual_ratio: float = 0.9
    # The smallest deviation of a residual or a jump, in normal scores, and the smallest variance of a score.
    min_deviation: float = 0.05
    min_score_variance: float = 0.05
    # A feature follows a schedule if this share of values match the next week's, and none is this frequent.
    min_schedule_agreement: float = 0.99
    max_schedule_value_share: float = 0.5
    min_schedule_rows: int = 20
    # A window is compared with its own phases of the baseline. These are the weights of the same hours
    # on the other kind of day, and of all rows.
    other_day_weight: float = 0.15
    uniform_weight: float = 0.03


@dataclass(frozen=True)
class AlarmTuning:
    """A score is a z-score in units of its null scale. Durations are in microseconds."""

    # The null scale is averaged over this many steps, with each z-score clipped to this multiple of it.
    memory_steps: int = 240
    max_learned_score: float = 4.0
    # The one step that raises an alarm is clipped less, so that an event that recurs soon scores lower.
    max_learned_alarm_score: float = 7.0
    # It is inflated by the factor 1 + this / steps, and unknown before the minimum of steps.
    uncertainty_steps: float = 6.0
    min_learned_steps: int = 8
    # The weights of the scores of ``MAGNITUDE_STATISTICS``, and of each ``Scope``.
    magnitude_weight: float = 0.75
    scope_weights: tuple[float, float, float] = (1.0, 0.7, 0.7)
    # The threshold is a multiple of a quantile of the recent steps' largest scores, and at least the minimum.
    threshold_quantile: float = 0.9
    threshold_factor: float = 1.4
    min_threshold: float = 3.3
    # That holds for this budget. Another scales it as for a power-law tail with this index.
    nominal_false_alarm_interval: int = 30 * DAY
    tail_index: float = 5.0

    # An indicator must change in this share of the tested rows and in this many rows.
    min_affected_share: float = 0.04
    min_affected_rows: float = 2.5
    # Its odds must change by this factor. A change in the mix of traffic moves them less.
    min_odds_ratio: float = 2.0
    # Another statistic must move by this many of its standard deviations: overall, and in a slice.
    min_effect_sd: float = 0.3
    min_slice_effect_sd: float = 1.0

    # A statistic supports an alarm from this fraction of the threshold.
    supporting_fraction: float = 0.6
    # The most specific indicator explains an alarm if it flags this fraction of the rows that any flags.
    min_explained_fraction: float = 0.8
    # From these multiples of the threshold, a change of representation is a fault, and any change is gross.
    fault_factor: float = 1.3
    gross_fault_factor: float = 3.0
    # Any other change is only information until it spans this share of the window's rows.
    min_lasting_share: float = 0.45
    # A shift explains a broken relation or a wider spread if its own score is this fraction of theirs.
    min_shift_score_fraction: float = 0.5
    # A move is abrupt if one step between consecutive events covers this fraction of it.
    min_abrupt_step_fraction: float = 0.5
    # Values far outside the range extend a tail if the margin between the range and the limit holds this many
    # values for each of them. They are drift if this many other features of their rows also have a mean
    # normal score of this magnitude.
    min_tail_margin_ratio: float = 0.2
    min_joint_shift_features: int = 2
    min_joint_shift: float = 2.0
    # A shift is a return if its distance from the reference is under this fraction of both its distance from
    # the baseline and the reference's standard deviation.
    max_return_distance_ratio: float = 0.4
    # A series is smooth if its steps have at most this deviation, in normal scores; independent values have
    # 1.41. It saturates at a value within this many standard deviations of an end of its range.
    max_smooth_jump_sd: float = 1.0
    max_saturation_gap_sd: float = 0.25
    # A value is a default if its share grew by this factor, and has vanished if it fell by this one.
    min_default_ratio: float = 3.0
    min_vanished_ratio: float = 10.0
    # Rounding is a fault if its step is this many standard deviations. New decimals are only information,
    # unless the values that have them are this far from the baseline, in normal scores.
    min_rounding_step_sd: float = 0.5
    min_unfamiliar_shift: float = 0.6
    # Rounding to a step under this many standard deviations is only information too.
    max_harmless_step_sd: float = 0.03
    # A feature that repeats in this share of the baseline's rows moves in steps, which are no faults.
    min_stepwise_repeat_share: float = 0.9
    # A feature with an open alarm raises another if a score exceeds this multiple of its peak since then.
    new_alarm_factor: float = 2.0

    # An alarm clears at this log-likelihood ratio of recovery, plus an amount for each row of the step.
    min_recovery_evidence: float = 4.0
    recovery_evidence_per_row: float = 0.1
    max_recovery_evidence: float = 15.0
    # A moderate change of magnitude shows only at some hours, so its recovery must last this long.
    min_recovery_duration: int = 18 * HOUR
    # An alarm whose statistic has had no rows for this long is closed.
    max_unmeasured_duration: int = WEEK


WINDOW_TUNING = WindowTuning()
BASELINE_TUNING = BaselineTuning()
ALARM_TUNING = AlarmTuning()
