"""Format 1: fitted models of the reference period."""

from msgspec import field

from streamdrift.serialization.migrations.format_1.sketches import StepBatchV1
from streamdrift.serialization.record import Record, StoredArray


class QuantileHistogramV1(Record):
    edges: StoredArray
    proportions: StoredArray = field(name="shares")


class RiverDetectorStateV1(Record):
    has_detected_drift: bool = field(name="detected")
    adwin_window: bytes = field(name="window")
    page_hinkley_statistics: tuple[float, ...] = field(name="numbers")


class SeasonalModelV1(Record):
    seasonal_indices: StoredArray = field(name="series")
    coefficients: StoredArray = field(name="weights")


class VarianceProfileV1(Record):
    window_sizes: StoredArray = field(name="events")
    window_counts: StoredArray = field(name="windows")
    long_run_variance: StoredArray = field(name="long_run")
    variance: StoredArray
    degrees_of_freedom: StoredArray = field(name="dof")
    skew: StoredArray
    kurtosis: StoredArray
    upper_extreme: StoredArray = field(name="highest")
    lower_extreme: StoredArray = field(name="lowest")
    upper_tail_scale: StoredArray = field(name="upper_slope")
    lower_tail_scale: StoredArray = field(name="lower_slope")


class NullModelV1(Record):
    summary: StoredArray = field(name="totals")
    start_time: int = field(name="start")
    end_time: int = field(name="end")
    has_timestamps: bool = field(name="timed")
    events_per_step: float = field(name="look_events")
    seasonal_model: SeasonalModelV1 = field(name="seasons")
    variance_profile: VarianceProfileV1 = field(name="dispersion")
    peak_variance_ratios: StoredArray = field(name="noisiest")
    omnibus_parameters: StoredArray = field(name="together")
    max_chi_square_distances: StoredArray = field(name="departures")


class StepHistoryV1(Record):
    pages: list[StepBatchV1]
    steps_per_block: int = field(name="length")
    step_count: int = field(name="looks")
    event_count: int = field(name="events")


class VolumeHistoryV1(Record):
    bucket_duration: int = field(name="bucket")
    bucket_starts: StoredArray = field(name="starts")
    event_counts: StoredArray = field(name="events")


class VolumeModelV1(Record):
    bucket_duration: int = field(name="bucket")
    bucket_count: int = field(name="buckets")
    mean_event_count: float = field(name="mean")
    seasonal_model: SeasonalModelV1 = field(name="seasons")
    mean_residual: float = field(name="bias")
    variance_profile: VarianceProfileV1 = field(name="dispersion")
    max_gap_duration: int = field(name="longest_gap")
