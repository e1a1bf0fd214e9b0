"""The aggregation spec: the schema, bins and pane duration that a pre-aggregator needs to summarize events.

A pane is a non-overlapping slice of event time from which windows are built (Li et al. 2005), not Beam's
trigger pane. Times and durations are integer microseconds.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamdrift.arrays import IntArray
from streamdrift.config import Config
from streamdrift.engine.model_outputs import fit_prediction_layout
from streamdrift.errors import InputError
from streamdrift.events.batch import EventBatch
from streamdrift.events.maps import BATCH_THRESHOLDS, MARKER_SUFFIX
from streamdrift.events.schema import FeatureSchema, infer_schema
from streamdrift.labels.batches import MAX_ID_HASH, LabelSpec
from streamdrift.labels.covariates import Covariates
from streamdrift.labels.rate_estimator import PERIOD_DURATIONS, select_label_period
from streamdrift.labels.task import get_prediction_features, infer_task
from streamdrift.labels.training_sample import list_sampled_series
from streamdrift.reference.layout_fitting import fit_layout, get_other_segment_name
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import AggregationSpecV2
from streamdrift.sketches.layout import SummaryLayout
from streamdrift.sketches.sample_spec import SampleSpec, derive_sample_spec
from streamdrift.times import DAY, HOUR, MIN_TIMESTAMP, MINUTE, SECOND, WEEK

MIN_REFERENCE_EVENTS = 100
# The sample of a warm-up ends once its ``measure_row_bytes`` reach this.
MAX_SAMPLE_BYTES = 32 << 20
# Consecutive events that may have one timestamp, until a spec reflects the timestamps' resolution.
DEFAULT_MAX_EQUAL_TIMESTAMPS = 100_000

_MAX_REASONS_IN_ERROR = 10
_MIN_EVENTS_PER_SECOND = 1e-9  # keeps the logarithm of the rate finite
# Each divides a day, so that panes and periods are aligned with the time of day.
# Nothing is tested before its pane closes, so a longer one would delay a fault by most of a day.
_PANE_DURATIONS = (
    *(seconds * SECOND for seconds in (1, 2, 3, 5, 10, 15, 20, 30)),
    *(minutes * MINUTE for minutes in (1, 2, 3, 5, 10, 15, 20, 30)),
    *(hours * HOUR for hours in (1, 2, 3, 6)),
)


@dataclass(frozen=True)
class _SpecTuning:
    # Events per pane, so that one pane is usually enough for a step of the sequential tests.
    target_pane_events: int = 25
    # Panes in a period of the feature metrics.
    min_period_panes: int = 24
    # Ids per pane. Above this, duplicates are counted on a hash sample of the ids.
    max_pane_ids: int = 2000
    # A field with more distinct values than this in the reference does not hold model versions.
    max_model_versions: int = 64
    # Event time has stalled once a run of equal timestamps exceeds all three of: a number of events,
    # a duration of average traffic, and a multiple of the longest run in the reference.
    min_stall_events: int = 1000
    min_stall_duration: int = 10 * MINUTE
    stall_burst_factor: int = 10
    # A gap between events is an outage, and does not count towards the rate, if it exceeds both the
    # total span divided by this number and this quantile of the gaps.
    outage_span_divisor: int = 10
    outage_gap_quantile: float = 0.99
    # The assumed interval between batches, if all events have one timestamp.
    default_batch_interval: int = DAY
    # The sample that a spec is fitted to holds about this many values, within two bounds on its events.
    target_sample_values: int = 3_000_000
    min_sample_events: int = 4_000
    max_sample_events: int = 50_000


_TUNING = _SpecTuning()


@stored_as(AggregationSpecV2)
@dataclass(frozen=True)
class AggregationSpec:
    """How to summarize the records whose event time is ``effective_from`` or later."""

    id: str  # also the reference's id
    effective_from: int
    schema: FeatureSchema
    feature_layout: SummaryLayout
    prediction_layout: SummaryLayout  # summarized separately for each model version
    label_spec: LabelSpec
    pane_duration: int
    period_duration: int  # of the feature metrics
    max_id_hash: int  # ids with a hash up to this are checked for duplicates
    has_model_versions: bool
    time_zone: str  # of the daily and weekly cycles
    empty_fields: tuple[str, ...]  # had no value in the reference, so a value counts as an added field
    max_equal_timestamps: int  # consecutive events for which event time may fail to advance
    burst_factor: float  # the size of a typical non-empty pane, as a multiple of the mean size of all panes

    @cached_property
    def sample_spec(self) -> SampleSpec:
        """The columns and sizes of the row sample."""
        return derive_sample_spec(
            self.feature_layout.series,
            self.pane_duration,
            self.label_spec.events_per_second,
            self.burst_factor,
        )

    @property
    def field_names(self) -> list[str]:
        """The names of all fields in the reference, monitored or not."""
        return [*(feature.name for feature in self.schema.features), *self.schema.excluded_features]


def fit_spec(
    sample: EventBatch,
    labels: EventBatch | None,
    events_per_second: float,
    has_timestamps: bool,
    config: Config,
) -> AggregationSpec:
    """Return a spec, with an empty id, for a stream of ``events_per_second`` that ``sample`` was drawn from.

    ``labels`` helps to infer the prediction task. Raise ``InputError`` if there is nothing to monitor.
    """
    feature_events, prediction_events = split_request_response(sample, config)
    # Sampling shortens the runs of equal timestamps, so their length is scaled back up.
    sampling_weight = max(events_per_second / estimate_event_rate(np.sort(sample.time)), 1)
    max_burst_size = np.unique(sample.time, return_counts=True)[1].max() * sampling_weight
    events_per_second *= len(feature_events) / len(sample)

    schema = infer_schema(feature_events, config)
    task = infer_task(prediction_events, labels, config)
    if not schema.features and not get_prediction_features(task):
        exclusions = list(schema.excluded_features.items())[:_MAX_REASONS_IN_ERROR]
        reasons = "; ".join(f"{name}: {reason}" for name, reason in exclusions) or "it has no features"
        raise InputError(f"the reference has no feature that can be watched ({reasons})")
    layout = fit_layout(
        schema.features, feature_events.get_feature, len(feature_events), config.fields.segments
    )

    pane_duration, period_duration = _select_durations(events_per_second)
    has_joint_records = feature_events is prediction_events
    label_spec = LabelSpec(
        task,
        get_segment_names(layout, config),
        pane_duration,
        max(period_duration, select_label_period(events_per_second)),
        events_per_second,
        has_timestamps,
        Covariates.from_sample(layout, task, sample) if has_joint_records else Covariates(),
        list_sampled_series(layout) if has_joint_records else (),
    )
    # With coarse timestamps, a pane that is not empty holds far more events than the rate implies.
    sampled_pane_sizes = np.unique(sample.time // pane_duration, return_counts=True)[1]
    events_per_pane = max(events_per_second * pane_duration / SECOND, float(np.median(sampled_pane_sizes)))
    # A sampled event adds 1 to the size of its own pane, whatever the sampling rate.
    typical_pane_size = np.median(sampled_pane_sizes - 1) * sampling_weight + 1
    mean_pane_size = max(events_per_second * pane_duration / SECOND, 1)
    version_count = len(np.unique(prediction_events.model_version.to_categories().codes))
    return AggregationSpec(
        id="",
        effective_from=MIN_TIMESTAMP,
        schema=schema,
        feature_layout=layout,
        prediction_layout=fit_prediction_layout(task, prediction_events),
        label_spec=label_spec,
        pane_duration=pane_duration,
        period_duration=period_duration,
        max_id_hash=min(int(2**64 * _TUNING.max_pane_ids / events_per_pane), MAX_ID_HASH),
        has_model_versions=version_count <= _TUNING.max_model_versions,
        time_zone=config.time.zone,
        empty_fields=tuple(
            name
            for name in schema.excluded_features
            if not feature_events.get_feature(name).is_present().any()
        ),
        max_equal_timestamps=_compute_max_equal_timestamps(events_per_second, max_burst_size),
        burst_factor=max(float(typical_pane_size / mean_pane_size), 1.0),
    )


def split_request_response(events: EventBatch, config: Config) -> tuple[EventBatch, EventBatch]:
    """Return the rows that carry features, and the rows that carry a prediction.

    Both are ``events`` itself, unless the format logs requests and responses as separate records.
    """
    if not config.format.split_request_response:
        return events, events
    has_prediction = ~events.prediction.is_absent()
    is_response_only = has_prediction.copy()
    for name in events.feature_names:
        is_response_only &= events.get_feature(name).is_absent()
    return events.take(~is_response_only), events.take(has_prediction)


def estimate_event_rate(sorted_times: IntArray) -> float:
    """Return the events per second, without counting the duration of long outages."""
    gaps = np.diff(sorted_times)
    span = gaps.sum()
    if not span:
        return len(sorted_times) * SECOND / _TUNING.default_batch_interval
    max_normal_gap = max(span / _TUNING.outage_span_divisor, np.quantile(gaps, _TUNING.outage_gap_quantile))
    active_duration = gaps[gaps <= max_normal_gap].sum()
    return len(sorted_times) * SECOND / max(int(active_duration or span), SECOND)


def compute_sample_size(events: EventBatch) -> int:
    """Return how many events as wide as ``events`` to fit a spec to, so that memory stays bounded."""
    # The keys of a map are rare, and must not count, whether or not the decoder has dropped them.
    names = [name for name in events.feature_names if not name.endswith(MARKER_SUFFIX)]
    min_frequency = BATCH_THRESHOLDS.max_key_frequency
    columns = [
        column for column in map(events.get_feature, names) if column.is_present().mean() >= min_frequency
    ]
    values_per_event = sum(max(int(column.get_list_lengths().max()), 1) for column in columns)
    event_count = _TUNING.target_sample_values // max(values_per_event, 1)
    return int(np.clip(event_count, _TUNING.min_sample_events, _TUNING.max_sample_events))


def get_segment_names(layout: SummaryLayout, config: Config) -> tuple[tuple[str, ...], ...]:
    """Return the segments of each field in ``fields.segments``. A field not in ``layout`` has only one."""
    names_by_field = {
        layout.series[each.series_index].feature: each.segment_names for each in layout.segment_fields
    }
    return tuple(names_by_field.get(name, (get_other_segment_name(name),)) for name in config.fields.segments)


def _select_durations(events_per_second: float) -> tuple[int, int]:
    """Return the pane duration, and the period duration of the feature metrics."""
    rate = max(events_per_second, _MIN_EVENTS_PER_SECOND)
    pane_duration = min(
        _PANE_DURATIONS,
        key=lambda duration: abs(np.log(rate * duration / SECOND / _TUNING.target_pane_events)),
    )
    min_period = _TUNING.min_period_panes * pane_duration
    periods = (period for period in PERIOD_DURATIONS if period >= min_period and period % pane_duration == 0)
    return pane_duration, next(periods, WEEK)


def _compute_max_equal_timestamps(events_per_second: float, max_burst_size: float) -> int:
    traffic_limit = min(events_per_second * _TUNING.min_stall_duration / SECOND, DEFAULT_MAX_EQUAL_TIMESTAMPS)
    return int(max(_TUNING.min_stall_events, traffic_limit, _TUNING.stall_burst_factor * max_burst_size))
