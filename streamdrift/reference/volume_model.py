"""The reference's event count by time of week, and its variance. Times are integer microseconds."""

from dataclasses import dataclass, field

import numpy as np

from streamdrift.arrays import BoolArray, FloatArray, IntArray
from streamdrift.reference.seasonality import SeasonalModel, fit_seasonal_model
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.reference import VolumeHistoryV2, VolumeModelV2
from streamdrift.sketches.calendar_terms import TERM_SCALE, get_calendar_terms, get_time_of_week_indices
from streamdrift.stats.long_run_variance import VarianceProfile, fit_variance_profile

_MAX_BUCKET_COUNT = 8192
# The minimum expected count as a fraction of the mean, because a fitted cycle can be negative.
_MIN_EXPECTED_FRACTION = 0.02


@stored_as(VolumeHistoryV2)
@dataclass
class VolumeHistory:
    """The event counts of the non-empty time buckets. ``bucket_duration`` doubles as the period grows."""

    bucket_duration: int
    bucket_starts: IntArray = field(default_factory=lambda: np.zeros(0, np.int64))
    event_counts: IntArray = field(default_factory=lambda: np.zeros(0, np.int64))

    def add(self, pane_starts: IntArray, event_counts: IntArray) -> None:
        """Add the event counts of panes, which must be in time order and follow all earlier ones."""
        starts = np.r_[self.bucket_starts, pane_starts]
        counts = np.r_[self.event_counts, event_counts]
        if len(starts):
            while starts[-1] // self.bucket_duration - starts[0] // self.bucket_duration >= _MAX_BUCKET_COUNT:
                self.bucket_duration *= 2
        aligned_starts = starts - starts % self.bucket_duration
        self.bucket_starts, bucket_indices = np.unique(aligned_starts, return_inverse=True)
        self.event_counts = np.bincount(bucket_indices, counts).astype(np.int64)

    def get_dense_counts(self) -> tuple[IntArray, FloatArray]:
        """Return the start time and event count of each bucket, including empty ones.

        The first and last buckets are omitted, because the period may cover only part of them.
        """
        first_start = self.bucket_starts[0] if len(self.bucket_starts) else 0
        counts = np.bincount((self.bucket_starts - first_start) // self.bucket_duration, self.event_counts)
        starts = first_start + self.bucket_duration * np.arange(len(counts))
        return starts[1:-1], counts[1:-1].astype(float)


@stored_as(VolumeModelV2)
@dataclass(frozen=True)
class VolumeModel:
    """The expected event count per bucket, and the null distribution of its Anscombe residuals."""

    bucket_duration: int
    bucket_count: int
    mean_event_count: float  # per bucket
    seasonal_model: SeasonalModel
    mean_residual: float  # in the reference; bursts make it negative
    variance_profile: VarianceProfile  # of the residuals, with window sizes in buckets
    max_gap_duration: int  # the longest interval between the starts of consecutive non-empty buckets

    def predict_counts(self, bucket_starts: IntArray, timezone: str) -> FloatArray:
        """Return the expected event count of each bucket."""
        # The model has one column of coefficients if the volume is seasonal, and otherwise none.
        coefficients = self.seasonal_model.coefficients.sum(axis=1)
        seasonal_component = (get_calendar_terms() * coefficients).sum(axis=1) / TERM_SCALE
        min_count = _MIN_EXPECTED_FRACTION * self.mean_event_count
        weekly_counts = np.maximum(self.mean_event_count + seasonal_component, min_count)
        return weekly_counts[get_time_of_week_indices(bucket_starts + self.bucket_duration // 2, timezone)]


def compute_anscombe_residuals(observed_counts: FloatArray, expected_counts: FloatArray) -> FloatArray:
    """Return residuals after Anscombe's (1948) transform, which gives a Poisson count a variance near 1."""
    return 2 * (np.sqrt(observed_counts + 3 / 8) - np.sqrt(expected_counts + 1 / 8))


def fit_volume_model(
    bucket_duration: int, bucket_starts: IntArray, event_counts: FloatArray, timezone: str
) -> VolumeModel:
    """Fit a model to consecutive buckets, as ``VolumeHistory.get_dense_counts`` returns them."""
    mean_count = float(event_counts.mean())
    unit_weights = np.ones((len(event_counts), 1))
    midpoints = bucket_starts + bucket_duration // 2
    terms = get_calendar_terms()[get_time_of_week_indices(midpoints, timezone)] / TERM_SCALE
    seasonal_model, predictions = fit_seasonal_model(
        terms, (event_counts - mean_count)[:, None], unit_weights[:, 0], bucket_starts
    )
    expected_counts = np.maximum(mean_count + predictions.sum(axis=1), _MIN_EXPECTED_FRACTION * mean_count)
    residuals = compute_anscombe_residuals(event_counts, expected_counts)
    # The sentinels make gaps at either end count too.
    has_events: BoolArray = np.r_[True, event_counts > 0, True]
    return VolumeModel(
        bucket_duration=bucket_duration,
        bucket_count=len(event_counts),
        mean_event_count=mean_count,
        seasonal_model=seasonal_model,
        mean_residual=float(residuals.mean()),
        variance_profile=fit_variance_profile((residuals - residuals.mean())[:, None], unit_weights, 1),
        max_gap_duration=bucket_duration * int(np.diff(np.flatnonzero(has_events)).max()),
    )
