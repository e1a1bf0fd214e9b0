"""Format 2: fitted models of the reference period."""

from streamdrift.serialization.record import Record, StoredArray
from streamdrift.serialization.schemas.sketches import StepBatchV2


class QuantileHistogramV2(Record):
    edges: StoredArray
    proportions: StoredArray


class RiverDetectorStateV2(Record):
    has_detected_drift: bool
    adwin_window: bytes
    page_hinkley_statistics: tuple[float, ...]


class SeasonalModelV2(Record):
    seasonal_indices: StoredArray
    coefficients: StoredArray


class VarianceProfileV2(Record):
    window_sizes: StoredArray
    window_counts: StoredArray
    long_run_variance: StoredArray
    variance: StoredArray
    degrees_of_freedom: StoredArray
    skew: StoredArray
    kurtosis: StoredArray
    upper_extreme: StoredArray
    lower_extreme: StoredArray
    upper_tail_scale: StoredArray
    lower_tail_scale: StoredArray


class NullModelV2(Record):
    summary: StoredArray
    start_time: int
    end_time: int
    has_timestamps: bool
    events_per_step: float
    seasonal_model: SeasonalModelV2
    variance_profile: VarianceProfileV2
    peak_variance_ratios: StoredArray
    omnibus_parameters: StoredArray
    max_chi_square_distances: StoredArray


class StepHistoryV2(Record):
    pages: list[StepBatchV2]
    steps_per_block: int
    step_count: int
    event_count: int


class VolumeHistoryV2(Record):
    bucket_duration: int
    bucket_starts: StoredArray
    event_counts: StoredArray


class VolumeModelV2(Record):
    bucket_duration: int
    bucket_count: int
    mean_event_count: float
    seasonal_model: SeasonalModelV2
    mean_residual: float
    variance_profile: VarianceProfileV2
    max_gap_duration: int
