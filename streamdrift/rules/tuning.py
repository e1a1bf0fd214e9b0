"""The thresholds that turn violations of a rule into one incident."""

from dataclasses import dataclass

from streamdrift.times import DAY, HOUR, MINUTE, WEEK


@dataclass(frozen=True)
class RuleTuning:
    """Durations are in microseconds."""

    # Violations are counted in windows of this duration. It needs no spec, so rules hold during a warm-up.
    window_duration: int = MINUTE
    # With a max_share above 0, violations must exceed that share by this many events. It keeps the sampling
    # noise of a few events from opening an incident.
    max_excess_count: int = 20
    # A value rule resolves after this long and this many events without a breach, and after this multiple of
    # the mean number of events between violations. So a rare violation that goes on stays one incident.
    min_quiet_duration: int = HOUR
    min_quiet_event_count: int = 30
    quiet_gap_multiple: int = 15
    # An open incident is updated when its violations have grown by this factor, at most this often.
    update_growth_factor: int = 2
    min_update_interval: int = HOUR
    max_example_count: int = 10
    # A feature is unknown if no event has had it, in this many events and this duration.
    unknown_feature_event_count: int = 100
    unknown_feature_duration: int = 10 * MINUTE
    # A metric rule resolves after this many later periods within its limits.
    min_passed_period_count: int = 3
    # A metric is unavailable if it has had no value for this long, after the warm-up.
    feature_metric_timeout: int = DAY
    label_metric_timeout: int = WEEK


RULE_TUNING = RuleTuning()
