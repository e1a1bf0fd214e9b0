"""Buffers the first records of a warm-up in the aggregator, until there are enough to fit a spec.

The records travel in partial aggregates and are checkpointed with the rest of the state. So a warm-up
survives both a crash and a short topic retention, and no input is read twice. Their long, personal and
sensitive values are masked, and the sample and the buffer are bounded in bytes.
Times and durations are integer microseconds.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from streamdrift.arrays import AnyArray, BoolArray, IntArray
from streamdrift.config import Config
from streamdrift.engine.delayed_events import DelayedEventQueue
from streamdrift.engine.spec import (
    MAX_SAMPLE_BYTES,
    MIN_REFERENCE_EVENTS,
    AggregationSpec,
    compute_sample_size,
    estimate_event_rate,
    fit_spec,
)
from streamdrift.errors import InputError, StateError
from streamdrift.events.batch import EventBatch
from streamdrift.events.maps import collapse_maps
from streamdrift.events.masking import mask_values, measure_row_bytes
from streamdrift.events.roles import RoleMapper
from streamdrift.eventtime.periods import is_outside_periods
from streamdrift.eventtime.timestamp_outliers import MIN_OUTLIER_GAP, count_leading_outliers
from streamdrift.incidents.finding import Finding
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.content_ids import compute_content_id
from streamdrift.serialization.schemas.engine import BufferedBatchV2, WarmupBufferV2, WarmupFailureV2
from streamdrift.times import DAY, MAX_TIMESTAMP, MINUTE, SECOND

# Smaller batches are merged, because each one repeats the column names.
_TARGET_BATCH_BYTES = 1 << 20
# Beyond this many bytes of events, the spec is fitted without waiting for the watermarks.
_MAX_BUFFERED_BYTES = 2 * MAX_SAMPLE_BYTES
# The continuation marker with which an Arrow IPC stream begins.
_IPC_PREFIX = b"\xff\xff\xff\xff"


@stored_as(BufferedBatchV2)
@dataclass(frozen=True)
class BufferedBatch:
    """A serialized batch, with its event times readable without deserializing it."""

    times: IntArray
    serialized_events: AnyArray  # uint8, from EventBatch.to_bytes

    @staticmethod
    def from_events(events: EventBatch) -> BufferedBatch:
        return BufferedBatch(np.array(events.time), np.frombuffer(events.to_bytes(), np.uint8))

    def to_events(self) -> EventBatch:
        return EventBatch.from_bytes(pa.py_buffer(self.serialized_events))

    @cached_property
    def row_bytes(self) -> IntArray:
        return measure_row_bytes(self.to_events())

    @cached_property
    def total_bytes(self) -> int:
        return int(self.row_bytes.sum())


@dataclass(frozen=True)
class WarmupSpec:
    """A fitted spec, and the time range of the warm-up that uses it."""

    spec: AggregationSpec
    start_time: int
    end_time: int
    sample_end_time: int  # the spec was fitted to the events before this time


@stored_as(WarmupFailureV2)
@dataclass(frozen=True)
class WarmupFailure:
    """A time range to which no spec could be fitted. The warm-up restarts after it."""

    start_time: int
    end_time: int
    reason: str

    @property
    def finding(self) -> Finding:
        return Finding(
            key="warm-up",
            kind="data_quality",
            severity="critical",
            features=(),
            description=f"{self.reason}, so the warm-up begins again; nothing has been watched",
            onset_time=self.start_time,
            earliest_onset_time=self.start_time,
            effect_size=0,
            is_increase=False,
            evidence=(),
        )


@stored_as(WarmupBufferV2)
@dataclass
class WarmupBuffer:
    """The events that have arrived while there is no spec."""

    event_batches: list[BufferedBatch] = field(default_factory=list)
    # The sample size for the spec. It depends on the width of the first events.
    required_event_count: int | None = None
    dropped_counts: dict[str, int] = field(default_factory=dict)  # records, by the name of their counter

    def add_events(self, events: EventBatch, config: Config) -> None:
        """Buffer a batch, and merge small batches of similar size, so that the amortized cost stays low."""
        batches = self.event_batches
        batches.append(BufferedBatch.from_events(_reduce_events(events, config)))
        while len(batches) > 1:
            previous_bytes, last_bytes = (len(batch.serialized_events) for batch in batches[-2:])
            if previous_bytes >= min(2 * last_bytes, _TARGET_BATCH_BYTES):
                break
            batches[-2:] = [BufferedBatch.from_events(_collapse_maps(_concat_batches(batches[-2:]), config))]

    def mask_records(self, config: Config) -> None:
        """Apply ``fields.ignore`` and ``fields.sensitive`` to restored records, which may predate them."""
        for index, batch in enumerate(self.event_batches):
            self.event_batches[index] = BufferedBatch.from_events(_reduce_events(batch.to_events(), config))

    def get_eligible_times(self, end_time: int, warmup_duration: int, config: Config) -> IntArray:
        """Return the sorted times of the events before ``end_time`` that count towards the warm-up."""
        times = _get_sorted_times(self.event_batches)
        times = times[(times < end_time) & is_outside_periods(times, config.reference.exclude)]
        if len(times) < MIN_REFERENCE_EVENTS:
            return times
        # A few events long before the rest, such as a smoke test, must not start the warm-up period.
        min_gap = min(max(warmup_duration // 2, DAY), MIN_OUTLIER_GAP)
        return times[count_leading_outliers(times[:MIN_REFERENCE_EVENTS], min_gap) :]

    def try_fit_spec(
        self,
        event_watermark: int,
        warmup_duration: int,
        config: Config,
        delayed_events: DelayedEventQueue,
    ) -> WarmupSpec | WarmupFailure | None:
        """Fit a spec once the watermark has passed its sample, and return ``None`` until then.

        A full buffer does not wait. On a failure the sample is dropped, so the next call tries the records
        after it.
        The sample includes the ``delayed_events`` that arrived before its end, so a slow source gets bins.
        """
        if is_full := self._is_full():
            event_watermark = MAX_TIMESTAMP
        times = self.get_eligible_times(event_watermark, warmup_duration, config)
        start_time = int(times[0]) if len(times) else event_watermark
        if len(times) < MIN_REFERENCE_EVENTS:
            self._drop_excluded_events(event_watermark, config)
            return None
        min_end_time = int(times[MIN_REFERENCE_EVENTS - 1]) + 1
        if not self.required_event_count:
            first_events = self._select_events(start_time, min_end_time, config)
            self.required_event_count = compute_sample_size(first_events)
        end_time = max(start_time + warmup_duration, min_end_time)
        sample_end_time = end_time
        if len(times) >= self.required_event_count:
            sample_end_time = min(end_time, int(times[self.required_event_count - 1]) + 1)
        byte_limit_time = self._find_byte_limit_time(start_time, config)
        sample_end_time = min(sample_end_time, max(byte_limit_time, min_end_time))
        if is_full:
            sample_end_time = min(sample_end_time, int(times[-1]) + 1)
        self._drop_excluded_events(min(event_watermark, sample_end_time), config)
        if event_watermark < sample_end_time:
            return None

        self._drop_leading_outliers(start_time, sample_end_time)
        try:
            spec = self._fit_sample(times[times < sample_end_time], sample_end_time, config, delayed_events)
        except InputError as error:
            self._drop_events("unlearnt", lambda times: times < sample_end_time)
            self.required_event_count = None
            return WarmupFailure(start_time, sample_end_time, str(error))
        spec = replace(spec, id=compute_content_id(spec.feature_layout.series, start_time, end_time))
        aligned_end_time = end_time + -end_time % spec.pane_duration
        return WarmupSpec(spec, start_time, aligned_end_time, sample_end_time)

    def drain_events(self) -> Iterator[EventBatch]:
        """Remove and yield the events, a batch at a time."""
        while self.event_batches:
            yield self.event_batches.pop(0).to_events()

    def _is_full(self) -> bool:
        """Return whether the batches before the latest exceed _MAX_BUFFERED_BYTES."""
        return sum(batch.total_bytes for batch in self.event_batches[:-1]) > _MAX_BUFFERED_BYTES

    def _find_byte_limit_time(self, start_time: int, config: Config) -> int:
        """Return the time by which the eligible events from ``start_time`` exceed MAX_SAMPLE_BYTES."""
        if sum(batch.total_bytes for batch in self.event_batches) <= MAX_SAMPLE_BYTES:
            return MAX_TIMESTAMP
        times = np.concatenate([batch.times for batch in self.event_batches])
        row_bytes = np.concatenate([batch.row_bytes for batch in self.event_batches])
        row_bytes *= (times >= start_time) & is_outside_periods(times, config.reference.exclude)
        order = np.argsort(times, kind="stable")
        index = np.searchsorted(np.cumsum(row_bytes[order]), MAX_SAMPLE_BYTES, "right")
        return int(times[order[index]]) + 1 if index < len(times) else MAX_TIMESTAMP

    def _select_events(self, start_time: int, end_time: int, config: Config) -> EventBatch:
        """Return the events in ``[start_time, end_time)`` that are in no excluded period.

        Very many events can share a timestamp. Only the first _MAX_BUFFERED_BYTES to arrive are returned.
        """
        parts = []
        remaining_bytes = _MAX_BUFFERED_BYTES
        for batch in self.event_batches:
            is_in_range = (batch.times >= start_time) & (batch.times < end_time)
            rows = np.flatnonzero(is_in_range & is_outside_periods(batch.times, config.reference.exclude))
            cumulative_bytes = np.cumsum(batch.row_bytes[rows])
            if len(rows) and remaining_bytes > 0:
                parts.append(batch.to_events().take(rows[cumulative_bytes <= remaining_bytes]))
                remaining_bytes -= int(cumulative_bytes[-1])
        return EventBatch.concat(parts)

    def _fit_sample(
        self, sample_times: IntArray, end_time: int, config: Config, delayed_events: DelayedEventQueue
    ) -> AggregationSpec:
        start_time = int(sample_times[0])
        # A file without timestamps is numbered at one row per second from the epoch.
        has_timestamps = not (0 <= start_time < MINUTE and np.median(np.diff(sample_times)) == SECOND)
        delayed = delayed_events.get_events_before(end_time)
        is_eligible = (delayed.time >= start_time) & is_outside_periods(
            delayed.time, config.reference.exclude
        )
        sample = EventBatch.concat(
            [self._select_events(start_time, end_time, config), delayed.take(is_eligible)]
        )
        events_per_second = estimate_event_rate(np.sort(sample.time))
        return fit_spec(sample, None, events_per_second, has_timestamps, config)

    def _drop_excluded_events(self, end_time: int, config: Config) -> None:
        """Drop the events before ``end_time`` that are in an excluded period."""
        if periods := config.reference.exclude:
            self._drop_events(
                "excluded", lambda times: (times < end_time) & ~is_outside_periods(times, periods)
            )

    def _drop_leading_outliers(self, start_time: int, sample_end_time: int) -> None:
        all_times = _get_sorted_times(self.event_batches)
        outlier_count = count_leading_outliers(all_times[all_times < sample_end_time])
        first_valid_time = min(all_times[outlier_count], start_time)
        self._drop_events("stray", lambda times: times < first_valid_time)

    def _drop_events(self, counter_name: str, should_drop: Callable[[IntArray], BoolArray]) -> None:
        """Remove the events whose times ``should_drop`` selects, and count them under ``counter_name``."""
        remaining = []
        for batch in self.event_batches:
            is_dropped = should_drop(batch.times)
            if dropped_count := int(is_dropped.sum()):
                self.dropped_counts[counter_name] = self.dropped_counts.get(counter_name, 0) + dropped_count
            if is_dropped.all():
                continue
            remaining.append(
                BufferedBatch.from_events(batch.to_events().take(~is_dropped)) if dropped_count else batch
            )
        self.event_batches = remaining


def reduce_stored_array(array: AnyArray, config: Config) -> AnyArray:
    """Return an array of a checkpoint, masked if it holds a buffered batch.

    Format 1 buffered whole records. Masking each batch as it is read keeps such a checkpoint within memory.
    """
    if array.dtype != np.uint8 or array.ndim != 1 or array[: len(_IPC_PREFIX)].tobytes() != _IPC_PREFIX:
        return array
    try:
        events = EventBatch.from_bytes(pa.py_buffer(array))
    except StateError:
        return array
    return BufferedBatch.from_events(_reduce_events(events, config)).serialized_events


def _reduce_events(events: EventBatch, config: Config) -> EventBatch:
    """Drop ignored fields and maps, and mask values. A pre-aggregator may have had another config."""
    if config.fields.ignore:
        is_ignored = RoleMapper(config, "events").is_feature_ignored
        features = {name: column for name, column in events.features.items() if not is_ignored(name)}
        events = replace(events, features=features)
    return mask_values(_collapse_maps(events, config), config)


def _collapse_maps(events: EventBatch, config: Config) -> EventBatch:
    declared_names = (*config.fields.segments, *config.fields.types)
    return replace(events, features=collapse_maps(events.features, declared_names))


def _get_sorted_times(batches: list[BufferedBatch]) -> IntArray:
    return np.sort(np.concatenate([np.zeros(0, np.int64), *(batch.times for batch in batches)]))


def _concat_batches(batches: list[BufferedBatch]) -> EventBatch:
    return EventBatch.concat(batch.to_events() for batch in batches)
