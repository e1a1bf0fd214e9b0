"""The local aggregation stage: validates each batch's timestamps, and reduces it to a partial aggregate.

Its only state is the specs and each source's watermark state. Times and durations are integer microseconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from streamdrift.arrays import IntArray
from streamdrift.config import Config
from streamdrift.engine.batch_summary import BatchSummary, summarize_events
from streamdrift.engine.delayed_events import DelayedEvents
from streamdrift.engine.field_projection import project_monitored_fields
from streamdrift.engine.partial_aggregate import DroppedCounts, PartialAggregate
from streamdrift.engine.spec import DEFAULT_MAX_EQUAL_TIMESTAMPS, AggregationSpec, split_request_response
from streamdrift.engine.state_redaction import redact_stored_value
from streamdrift.events.batch import EventBatch
from streamdrift.events.masking import mask_values
from streamdrift.eventtime import partition_clock, recorded_arrivals, watermarks
from streamdrift.eventtime.label_times import WriteLags
from streamdrift.eventtime.lateness import get_min_lateness, get_watermark_lag
from streamdrift.eventtime.sources import is_label_source
from streamdrift.eventtime.watermarks import ArrivalTimes, TimestampResult, WatermarkState
from streamdrift.labels.batches import MAX_ID_HASH, LabelBatch, build_label_batch, compute_max_id_hash
from streamdrift.rules.counts import RuleCounts, count_violations
from streamdrift.sketches import slots
from streamdrift.times import HOUR, MAX_TIMESTAMP, MINUTE

_MAX_SKEW_PANES = 2000
# These apply until a spec sets the pane duration.
_INITIAL_LATENESS = 5 * MINUTE
_INITIAL_MAX_SKEW = HOUR


@dataclass(frozen=True)
class BatchResult:
    """A batch's partial aggregate, and the indices of the rows that it does not summarize."""

    partial_aggregate: PartialAggregate
    delayed_rows: IntArray  # rows behind the source's watermark, which the aggregate holds unsummarized
    invalid_timestamp_rows: IntArray
    invalid_timestamp_reasons: list[str]  # one for each of invalid_timestamp_rows


@dataclass(frozen=True)
class ValidatedBatch:
    """A batch that has advanced its source's watermark. Summarizing it does not use the pre-aggregator."""

    result: BatchResult  # its partial aggregate has no summaries yet
    usable_events: EventBatch
    specs: Sequence[AggregationSpec]
    config: Config
    record_times: IntArray | None  # [usable event] None unless the source is live or a topic's replay

    def summarize_events(self) -> BatchResult:
        """Return ``result`` with the summaries of the usable events or, without a spec, the masked events."""
        aggregate = self.result.partial_aggregate
        if (
            self.record_times is not None
            and self.config.has_separate_labels
            and not is_label_source(aggregate.source)
        ):
            write_lags = WriteLags.from_events(self.usable_events.time, self.record_times)
            aggregate = replace(aggregate, write_lags=write_lags)
        if is_label_source(aggregate.source):
            # Labels need no spec, so they never enter the warm-up's buffer.
            max_id_hashes = (compute_max_id_hash(spec.label_spec, self.config) for spec in self.specs)
            max_id_hash = max(max_id_hashes, default=MAX_ID_HASH)
            label_batch = build_label_batch(self.usable_events, max_id_hash, self.record_times)
            aggregate = replace(aggregate, label_batches=(label_batch,) if label_batch else ())
        elif self.specs:
            summaries, label_batches = summarize_batch(self.specs, self.usable_events, self.config)
            aggregate = replace(aggregate, batch_summaries=summaries, label_batches=label_batches)
        elif len(self.usable_events):
            aggregate = replace(
                aggregate, serialized_records=mask_values(self.usable_events, self.config).to_bytes()
            )
        return replace(self.result, partial_aggregate=aggregate)


def get_allowed_lateness(config: Config, spec: AggregationSpec | None) -> int:
    """Return the allowed lateness of punctual traffic, which also is the lag of a label watermark."""
    if spec is None and config.time.lateness is None:
        return _INITIAL_LATENESS
    return get_min_lateness(config, spec.pane_duration if spec else 0)


def summarize_batch(
    specs: Sequence[AggregationSpec], events: EventBatch, config: Config
) -> tuple[tuple[BatchSummary, ...], tuple[LabelBatch, ...]]:
    """Return the input of both pipelines, with each record under the spec that is in effect at its time.

    ``specs`` is sorted by ``effective_from``.
    """
    summaries = []
    label_batches = []
    end_times = [*(spec.effective_from for spec in specs[1:]), MAX_TIMESTAMP]
    for spec, end_time in zip(specs, end_times, strict=True):
        is_in_range = (events.time >= spec.effective_from) & (events.time < end_time)
        if not is_in_range.any():
            continue
        selected = events if is_in_range.all() else events.take(is_in_range)
        summary, label_batch = summarize_events(spec, selected, config)
        summaries.append(summary)
        label_batches.append(label_batch)
    return tuple(summaries), tuple(filter(None, label_batches))


class PreAggregator:
    """Processes the batches of any number of sources, each in the order of its partition."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._specs: list[AggregationSpec] = []  # sorted by effective_from
        self._watermark_states: dict[str, WatermarkState] = {}

    def add_spec(self, spec: AggregationSpec) -> None:
        """Add a spec that the aggregator has published. This is idempotent."""
        spec = redact_stored_value(spec, [spec], self._config)
        other_specs = [each for each in self._specs if each.effective_from != spec.effective_from]
        self._specs = sorted([*other_specs, spec], key=lambda each: each.effective_from)

    def process_batch(
        self,
        source: str,
        events: EventBatch,
        rejected_positions: Sequence[int] | IntArray = (),
        *,
        is_sorted: bool = False,
        arrival_times: ArrivalTimes | None = None,
    ) -> BatchResult:
        """Run ``validate_batch``, and summarize the usable events."""
        validated = self.validate_batch(
            source, events, rejected_positions, is_sorted=is_sorted, arrival_times=arrival_times
        )
        return validated.summarize_events()

    def validate_batch(
        self,
        source: str,
        events: EventBatch,
        rejected_positions: Sequence[int] | IntArray = (),
        *,
        is_sorted: bool = False,
        arrival_times: ArrivalTimes | None = None,
    ) -> ValidatedBatch:
        """Classify the timestamps of the next batch of ``source``, and advance its watermark.

        ``rejected_positions`` has, for each record that could not be decoded, the number of ``events``
        before it. ``is_sorted`` guarantees that the source is sorted by time, so that only a record with a
        recorded watermark can be delayed.
        ``arrival_times``, which a live source has, is used to detect timestamps in the future.
        """
        previous_state = self._get_watermark_state(source)
        record_times = arrival_times.get_record_times() if arrival_times else None
        if is_sorted and recorded_arrivals.has_watermarks(events):
            lag = get_watermark_lag(self._config)
            events, timestamps, record_times = recorded_arrivals.restore_classification(
                previous_state, events, lag
            )
        elif is_sorted:
            timestamps = watermarks.accept_sorted_timestamps(previous_state, events.time)
        else:
            timestamps = self._classify_timestamps(source, events.time, arrival_times)
        state = timestamps.watermark_state
        statuses = timestamps.statuses
        self._watermark_states[source] = state
        events = replace(events, time=timestamps.times)
        delayed_rows = np.flatnonzero(statuses == partition_clock.DELAYED)
        invalid_rows = np.flatnonzero(statuses > partition_clock.DELAYED)
        delayed_events = None
        if len(delayed_rows):
            projected_events = project_monitored_fields(events.take(delayed_rows), self._specs)
            masked_events = mask_values(projected_events, self._config)
            delayed_events = DelayedEvents.from_events(masked_events, timestamps.watermarks[delayed_rows])

        dropped_counts: tuple[DroppedCounts, ...] = ()
        if is_label_source(source):
            counters = {"labels": len(events) + len(rejected_positions)}
        else:
            feature_events, _ = split_request_response(events, self._config)
            counters = {"events": len(feature_events) + len(rejected_positions)}
            dropped_counts = _count_dropped_records(previous_state, timestamps, rejected_positions)
        counters |= {"rejected": len(rejected_positions), "stray": len(invalid_rows)}

        is_in_last_run = timestamps.max_event_times == state.max_event_time
        is_stalled = bool((is_in_last_run & (statuses == partition_clock.STALLED_TIMESTAMP)).any())
        aggregate = PartialAggregate(
            source,
            state.max_event_time,
            state.watermark,
            counters,
            dropped_counts=dropped_counts,
            is_stalled=is_stalled,
            delayed_events=delayed_events,
            rule_counts=self._count_rule_violations(source, events, timestamps),
        )
        reasons = [watermarks.REJECTION_REASONS[status] for status in statuses[invalid_rows].tolist()]
        if len(delayed_rows) or len(invalid_rows):
            events = events.take(statuses == partition_clock.ON_TIME)
        result = BatchResult(aggregate, delayed_rows, invalid_rows, reasons)
        if record_times is not None:
            record_times = record_times[statuses == partition_clock.ON_TIME]
        return ValidatedBatch(result, events, self._specs, self._config, record_times)

    def create_idle_aggregate(self, source: str, idle_duration: int) -> PartialAggregate:
        """Report that ``source`` is fully read, with no usable record for ``idle_duration`` of wall time."""
        state = self._get_watermark_state(source)
        has_batch_ended = state.is_in_batch and not is_label_source(source)
        watermark = state.max_event_time + 1 if has_batch_ended else state.watermark
        return PartialAggregate(source, state.max_event_time, watermark, idle_duration=idle_duration)

    def is_in_batch(self, source: str) -> bool:
        """Return whether the latest records of ``source`` were written in a burst, with one timestamp."""
        return self._get_watermark_state(source).is_in_batch

    def serialize_watermark_state(self, source: str) -> str:
        return self._get_watermark_state(source).to_text()

    def restore_watermark_state(self, source: str, text: str | None) -> None:
        """Restore the result of ``serialize_watermark_state``, or with ``None`` reset the source."""
        self._watermark_states[source] = WatermarkState.from_text(text) if text else WatermarkState()

    def get_watermark(self, source: str) -> int:
        return self._get_watermark_state(source).watermark

    def get_max_watermark_skew(self) -> int:
        """Return how far a source may lead the slowest one before the aggregator buffers too many panes."""
        return _MAX_SKEW_PANES * self._specs[-1].pane_duration if self._specs else _INITIAL_MAX_SKEW

    def _count_rule_violations(
        self, source: str, events: EventBatch, timestamps: TimestampResult
    ) -> dict[str, RuleCounts]:
        """Test each event with a valid timestamp. A delayed one counts at the watermark that it met."""
        if not self._config.value_rules or is_label_source(source):
            return {}
        events = replace(events, time=np.maximum(events.time, timestamps.watermarks))
        events = events.take(timestamps.statuses <= partition_clock.DELAYED)
        return count_violations(*split_request_response(events, self._config), self._config)

    def _get_watermark_state(self, source: str) -> WatermarkState:
        return self._watermark_states.get(source, WatermarkState())

    def _classify_timestamps(
        self, source: str, times: IntArray, arrival_times: ArrivalTimes | None
    ) -> TimestampResult:
        state = self._get_watermark_state(source)
        spec = next(
            (each for each in reversed(self._specs) if each.effective_from <= state.max_event_time), None
        )
        if is_label_source(source):
            lateness = get_allowed_lateness(self._config, spec)
            return watermarks.classify_label_timestamps(state, times, arrival_times, lateness)
        max_equal_timestamps = spec.max_equal_timestamps if spec else DEFAULT_MAX_EQUAL_TIMESTAMPS
        return watermarks.classify_event_timestamps(
            state, times, arrival_times, get_watermark_lag(self._config), max_equal_timestamps
        )


def _count_dropped_records(
    previous_state: WatermarkState, timestamps: TimestampResult, rejected_positions: Sequence[int] | IntArray
) -> tuple[DroppedCounts, ...]:
    """Count the rejected records. An invalid timestamp counts as rejected.

    Records with a stalled timestamp are left out, because the stall detector reports them.
    """
    statuses = timestamps.statuses
    invalid_rows = np.flatnonzero(
        (statuses > partition_clock.DELAYED) & (statuses != partition_clock.STALLED_TIMESTAMP)
    )
    positions = np.concatenate([np.asarray(rejected_positions, np.int64), invalid_rows + 1])
    if not len(positions):
        return ()
    # [position] The maximum event time after that many events of the batch.
    times_by_position = np.append(previous_state.max_event_time, timestamps.max_event_times)
    return (DroppedCounts.from_event_times(slots.REJECTED_COUNT_SLOT, times_by_position[positions]),)
