"""The thresholds of volume detection. Durations are in microseconds."""

from dataclasses import dataclass

from streamdrift.times import DAY, MINUTE, WEEK


@dataclass(frozen=True)
class VolumeTuning:
    # Fitting.
    min_bucket_duration: int = MINUTE  # in a shorter bucket, a producer's pause would look like a stop
    min_fit_buckets: int = 4  # fewer cannot estimate a variance
    default_fit_duration: int = WEEK  # one weekly cycle
    # The model is refitted if the stream starts at this multiple of its rate, as with a sampled reference.
    min_refit_factor: float = 3.0
    # The stream starts with a bucket of this share of the expected count, or with this many events in total.
    min_start_share: float = 0.2
    max_events_before_start: int = 100

    # Opening an alarm.
    window_bucket_counts: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64, 128, 256)
    max_tests_per_window: int = 6  # overlapping windows of one length count as at most this many tests
    max_gap_buckets: int = 4096  # that are tested; by then the gap is reported, and the rest adds nothing
    count_margin_se: float = 3.5  # Poisson standard errors by which a count must pass a rate limit
    # (minimum reference duration, minimum change factor): a short reference has seen no full cycle.
    change_factors: tuple[tuple[int, float], ...] = ((6 * DAY, 1.35), (2 * DAY, 2.5), (0, 5.0))
    # The drop threshold is capped at the larger of these two, since a count cannot fall below 0.
    drop_cap_extreme_multiple: float = 1.75  # of the deepest drop in the reference
    drop_cap_sd: float = 5.5
    onset_search_multiple: int = 2  # of the window over its threshold, which may have missed the onset

    # Escalation.
    collapse_fraction: float = 0.2  # of the expected traffic
    min_stop_expected_events: int = 15  # in an empty window; by chance that has probability e^-15
    min_idle_expected_events: int = 30  # higher for an idle stream, where no later event confirms the gap
    min_idle_gap_multiple: int = 2  # of the longest gap in the reference

    # Resolving. The quiet interval is the longer of a multiple of the window and a part of the alarm's age.
    recovery_window_multiple: int = 4
    recovery_age_divisor: int = 3
    max_recovery_duration: int = DAY  # caps the part of the age
    min_recovery_expected_events: int = 200  # to estimate the rate within about 7%

    # Settling.
    max_sudden_duration: int = DAY  # from the onset to a collapse, for that to be a fault
    max_held_factor: float = 1.2  # between the last day and the time that becomes the baseline
    max_reference_factor: float = 1.05  # a baseline this near to the reference becomes the reference again
    min_settled_threshold: float = 6.0  # thresholds fall with the traffic, but not below Poisson noise


VOLUME_TUNING = VolumeTuning()
