"""Runs one replay: feeds historical events and labels to the engine in time order, and collects the output.

Times and durations are integer microseconds.
"""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamdrift.arrays import IntArray
from streamdrift.config import Config
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.engine.pre_aggregator import ValidatedBatch
from streamdrift.engine.reference import Reference
from streamdrift.engine.status import status_to_dict
from streamdrift.errors import InputError
from streamdrift.events.batch import EventBatch
from streamdrift.files.concurrency import map_in_threads
from streamdrift.incidents.commands import Command
from streamdrift.incidents.messages import RETRAIN_REQUESTED, get_latest_revisions
from streamdrift.incidents.metrics import METRICS_SCHEMA, drop_superseded_rows
from streamdrift.replay.inputs import ProgressCallback, ReplayInputs, ignore_progress
from streamdrift.replay.references import fit_reference_from_events
from streamdrift.replay.rejected_records import RejectedRecordStore
from streamdrift.replay.sorted_events import SortedEvents
from streamdrift.times import DAY, MAX_TIMESTAMP, MIN_TIMESTAMP, format_display_time, format_duration

EVENTS_SOURCE = "events/0"
LABELS_SOURCE = "labels/0"

# The default warm-up covers the first fifth of the events, up to a maximum duration.
_DEFAULT_WARMUP_DIVISOR = 5
_MAX_DEFAULT_WARMUP = 28 * DAY


@dataclass(frozen=True)
class Result:
    """The output of a replay."""

    name: str  # of the monitor
    messages: list[dict[str, Any]]  # the CloudEvents that a live monitor would publish, in time order
    metrics: pa.Table
    summary: dict[str, Any]  # the content of summary.json
    rejected: RejectedRecordStore

    @property
    def alerts(self) -> list[dict[str, Any]]:
        """The messages that open, revise or resolve an incident."""
        return [message for message in self.messages if message["type"] != RETRAIN_REQUESTED]

    @property
    def retrain(self) -> list[dict[str, Any]]:
        """The retrain signals."""
        return [message for message in self.messages if message["type"] == RETRAIN_REQUESTED]

    @property
    def incidents(self) -> list[dict[str, Any]]:
        """The latest revision of each incident, in order of opening."""
        return list(get_latest_revisions(self.messages).values())


def get_warmup_duration(events: SortedEvents, config: Config) -> int:
    """Return ``reference.warmup``, or else the duration of the first fifth of the events, up to 28 days."""
    first_fifth_duration = int(events.times[len(events) // _DEFAULT_WARMUP_DIVISOR] - events.times[0])
    return config.reference.warmup or min(max(first_fifth_duration, 1), _MAX_DEFAULT_WARMUP)


def create_runner(inputs: ReplayInputs, config: Config, reference: Reference | None) -> LocalRunner:
    """Return an engine with the sources of ``inputs`` registered. Without a ``reference`` it warms up."""
    has_labels = inputs.labels is not None
    config = config.for_replay(has_label_files=has_labels)
    warmup_duration = None if reference else get_warmup_duration(inputs.events, config)
    runner = LocalRunner(
        config, warmup_duration=warmup_duration, reference=reference, file_names=inputs.file_names
    )
    runner.register_sources([EVENTS_SOURCE, LABELS_SOURCE] if has_labels else [EVENTS_SOURCE])
    return runner


def run_replay(
    inputs: ReplayInputs,
    config: Config,
    reference: Reference | None,
    on_progress: ProgressCallback = ignore_progress,
    commands: Iterable[Command] = (),
) -> Result:
    """Process all ``inputs``, with ``commands`` and the rebases in ``config``.

    ``on_progress`` receives record counts.
    """
    runner = create_runner(inputs, config, reference)
    runner.aggregator.commands.schedule_commands(commands)
    rebases_by_time = {rebase.at or rebase.end: rebase for rebase in config.reference.rebase}
    outputs = []
    for start, end in pairwise([MIN_TIMESTAMP, *sorted(rebases_by_time), MAX_TIMESTAMP]):
        if start in rebases_by_time:
            rebase = rebases_by_time[start]
            new_reference = _fit_time_range(inputs.events, rebase.start, rebase.end, config)
            runner.schedule_reference(new_reference, start, rebase.keep)
        streams = [_read_source_batches(EVENTS_SOURCE, inputs.events, start, end)]
        if inputs.labels is not None:
            streams.append(_read_source_batches(LABELS_SOURCE, inputs.labels, start, end))
        source_batches = heapq.merge(*streams, key=lambda source_batch: source_batch.batch.time[0])
        # The pre-aggregator runs ahead of the aggregator. Until it has a spec, it forwards raw events.
        tasks = (_validate_batch(runner, source_batch).summarize_events for source_batch in source_batches)
        for batch_result in map_in_threads(tasks):
            runner.aggregator.add_partial_aggregate(batch_result.partial_aggregate)
            outputs.append(runner.aggregator.advance_watermark())
            counters = batch_result.partial_aggregate.counters
            on_progress(counters.get("events", 0) + counters.get("labels", 0))
    outputs.append(runner.finish())

    # The feature and label pipelines alternate per batch, and batch sizes depend on the file format.
    # Sorting makes the message order independent of both.
    messages = sorted((message for output in outputs for message in output.messages), key=attrgetter("time"))
    metric_tables = [output.metrics for output in outputs if len(output.metrics)]
    metrics = pa.concat_tables([METRICS_SCHEMA.empty_table(), *metric_tables])
    return Result(
        name=config.name,
        messages=[message.to_dict() for message in messages],
        metrics=drop_superseded_rows(metrics) if config.has_label_metric_rules else metrics,
        summary=_build_summary(runner, inputs),
        rejected=inputs.rejected_records,
    )


def fit_warmup_reference(events: SortedEvents, config: Config) -> Reference:
    """Fit a reference on the warm-up period that a replay without a reference would use."""
    start = int(events.times[0])
    return _fit_time_range(events, start, start + get_warmup_duration(events, config), config)


def describe_warmup(events: SortedEvents, config: Config) -> str:
    """Return a sentence for the user on the warm-up period of a replay without a reference."""
    duration = get_warmup_duration(events, config)
    end_time = events.times[0] + duration
    event_count = int(np.searchsorted(events.times, end_time))
    if config.reference.warmup:
        return f"Learning the reference from the first {format_duration(duration)} ({event_count:,} events)."
    period = "first 28 days" if duration == _MAX_DEFAULT_WARMUP else "first fifth of the input"
    end_clause = f", up to {format_display_time(end_time)}" if events.has_timestamps else ""
    return f"No reference given, so learning one from the {period} ({event_count:,} events{end_clause})."


class _SourceBatch(NamedTuple):
    source: str
    batch: EventBatch
    rejected_positions: IntArray  # [rejected record] the number of events in ``batch`` that precede it


def _read_source_batches(source: str, events: SortedEvents, start: int, end: int) -> Iterator[_SourceBatch]:
    """Yield the batches in ``[start, end)``, each with the rejected records up to its last event."""
    rejected_times = events.rejected_times
    start_index = int(np.searchsorted(rejected_times, start))
    for batch in events.read_range(start, end):
        end_index = int(np.searchsorted(rejected_times, batch.time[-1], "right"))
        rejected_positions = np.searchsorted(batch.time, rejected_times[start_index:end_index], "right")
        yield _SourceBatch(source, batch, rejected_positions)
        start_index = end_index


def _validate_batch(runner: LocalRunner, source_batch: _SourceBatch) -> ValidatedBatch:
    """Pass the current specs and the batch to the pre-aggregator. This runs on the prefetch thread."""
    # The specs are copied because the main thread may add one concurrently.
    for spec in tuple(runner.aggregator.specs):
        runner.pre_aggregator.add_spec(spec)
    return runner.pre_aggregator.validate_batch(
        source_batch.source, source_batch.batch, source_batch.rejected_positions, is_sorted=True
    )


def _fit_time_range(events: SortedEvents, start: int, end: int, config: Config) -> Reference:
    """Fit a reference on ``[start, end)``, and name that range in any error."""
    try:
        return fit_reference_from_events(events, config, start, end)
    except InputError as error:
        raise InputError(
            f"from {format_display_time(start)} to {format_display_time(end)}, {error}"
        ) from None


def _build_summary(runner: LocalRunner, inputs: ReplayInputs) -> dict[str, Any]:
    status = status_to_dict(runner.aggregator.get_status())
    # Invalid timestamps that were found while reading never reach the engine, so the inputs have the counts.
    return status | {
        "events": inputs.events.record_count,
        "labels": 0 if inputs.labels is None else inputs.labels.record_count,
        "rejected": len(inputs.rejected_records),
        "stray": inputs.invalid_timestamp_count + status["stray"],
        "timed": inputs.events.has_timestamps,
        "notes": [*inputs.notes, *status["notes"], *runner.aggregator.commands.describe_unapplied_commands()],
    }
