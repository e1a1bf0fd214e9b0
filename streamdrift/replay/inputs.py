"""Decodes and sorts the events and labels of a replay, and collects the records that it cannot use.

Events of a file whose timestamps are far from all others are rejected here, before the engine runs.
Times are integer microseconds.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from streamdrift.arrays import IntArray
from streamdrift.config import Config
from streamdrift.errors import InputError
from streamdrift.events.batch import DecodedBatch, RejectedRecord, casefold_name
from streamdrift.events.record_filter import RecordFilter
from streamdrift.eventtime.watermarks import REJECTION_REASONS
from streamdrift.files.blocks import RecordBlock
from streamdrift.files.external_sort import MAX_IN_MEMORY_BYTES
from streamdrift.files.field_inference import FieldMapping, format_missing_field_error, resolve_fields
from streamdrift.files.source_decoder import SourceDecoder
from streamdrift.files.sources import RecordSource
from streamdrift.files.two_pass_reader import SortRequiredError, TwoPassReader
from streamdrift.replay.rejected_records import RejectedRecordStore
from streamdrift.replay.sorted_events import EventTimeIndex, SortedEvents
from streamdrift.times import format_display_time

# Takes the amount of work completed since the previous call. In this module that is a record count.
type ProgressCallback = Callable[[float], None]


def ignore_progress(amount: float) -> None:
    """The default ``ProgressCallback``, which does nothing."""


@dataclass
class ReplayInputs:
    """All input of a replay except the reference."""

    events: SortedEvents = field(default_factory=SortedEvents)
    labels: SortedEvents | None = None
    rejected_records: RejectedRecordStore = field(default_factory=RejectedRecordStore)
    invalid_timestamp_count: int = 0  # these records are also in ``rejected_records``
    notes: list[str] = field(default_factory=list)  # for the user, on how the input was read
    file_names: list[str] = field(default_factory=list)  # of the events, by the index in their positions


def read_inputs(
    events: Any,
    labels: Any,
    config: Config,
    on_progress: ProgressCallback = ignore_progress,
    *,
    use_subprocess: bool = False,
) -> ReplayInputs:
    """Read ``events`` and optional ``labels``, each of which is anything that ``RecordSource`` accepts.

    ``use_subprocess`` allows a second process for large JSON input. That process imports the main module
    again, so only the command line sets it.
    """
    event_filter = RecordFilter.from_config(config, selects_missing=False)
    label_filter = RecordFilter.from_config(config, selects_missing=True)
    event_source = RecordSource(events, config.files, "the table of events", event_filter)
    label_source = (
        None if labels is None else RecordSource(labels, config.files, "the table of labels", label_filter)
    )
    mapping = resolve_fields(event_source, config, "events", ("time", "prediction", "challenger"))
    if label_source and "id" not in mapping.role_paths:
        raise InputError(
            format_missing_field_error(event_source, "id", config.fields.id, mapping.field_paths)
        )
    inputs = _scan_sorted_parquet(event_source, mapping, on_progress)
    if inputs is None:
        inputs = read_events(event_source, mapping, on_progress, use_subprocess=use_subprocess)
    if label_source:
        _add_labels(inputs, label_source, config, on_progress)
    elif "label" not in mapping.role_paths and config.fields.label not in ("", "label"):
        inputs.notes.append(
            f'{event_source.name} has no field "{config.fields.label}", so there are no labels.'
        )
    return inputs


def read_events(
    source: RecordSource,
    mapping: FieldMapping,
    on_progress: ProgressCallback = ignore_progress,
    *,
    feature_names: Iterable[str] = (),
    use_subprocess: bool = False,
) -> ReplayInputs:
    """Decode all events of ``source`` into an external sorter. The result has no separate labels.

    ``feature_names`` come from another source, whose letter case is reconciled with this one's.
    """
    decoder = SourceDecoder(source, mapping.config, "events", mapping.has_timestamps)
    blocks = decoder.decode_blocks(use_subprocess=use_subprocess)
    events = SortedEvents(has_timestamps=mapping.has_timestamps, feature_names=feature_names)
    return _collect_events(source, mapping, blocks, events, on_progress)


def read_topic_inputs(
    batches: Iterable[tuple[str, DecodedBatch]], on_progress: ProgressCallback = ignore_progress
) -> ReplayInputs:
    """Collect batches from Kafka, each with its source name, such as "events/3" or "labels/0"."""
    inputs = ReplayInputs()
    labels = SortedEvents()
    for source_name, decoded in batches:
        destination = labels if source_name.startswith("labels") else inputs.events
        destination.add_decoded(decoded)
        inputs.rejected_records.add(decoded.rejected)
        inputs.invalid_timestamp_count += sum(
            each.cause in REJECTION_REASONS.values() for each in decoded.rejected
        )
        on_progress(len(decoded.events))
    if not len(inputs.events):
        first_rejection = inputs.rejected_records.first_description
        detail = f"; the first was rejected at {first_rejection}" if first_rejection else ""
        raise InputError(f"the events topic holds no usable event in that period{detail}")
    inputs.labels = labels if len(labels) else None
    return inputs


def _scan_sorted_parquet(
    source: RecordSource, mapping: FieldMapping, on_progress: ProgressCallback
) -> ReplayInputs | None:
    """Return inputs backed by the files themselves, or None unless they are large, sorted Parquet."""
    if source.estimate_parquet_bytes() <= MAX_IN_MEMORY_BYTES:
        return None
    reader = TwoPassReader(SourceDecoder(source, mapping.config, "events", mapping.has_timestamps))
    events = SortedEvents(has_timestamps=mapping.has_timestamps, store=reader)
    try:
        # Progress is reported only on success, since the fallback reads the same records again.
        inputs = _collect_events(source, mapping, reader.scan_timestamps(), events, ignore_progress)
    except SortRequiredError:
        return None
    on_progress(events.record_count)
    return inputs


class _BlockTimestamps(NamedTuple):
    """The event times of one block, kept to trace an invalid timestamp back to its record."""

    first_record_index: int  # zero-based, in the whole source
    row_indices: IntArray | None  # [event] its row in the block; None if no record was rejected
    times: IntArray  # [event]

    def find_records_outside(self, start: int, end: int) -> IntArray:
        """Return the source indices of the records whose time is outside ``[start, end)``."""
        event_indices = np.flatnonzero((self.times < start) | (self.times >= end))
        row_indices = event_indices if self.row_indices is None else self.row_indices[event_indices]
        return self.first_record_index + row_indices


def _collect_events(
    source: RecordSource,
    mapping: FieldMapping,
    blocks: Iterable[tuple[RecordBlock, DecodedBatch]],
    events: SortedEvents,
    on_progress: ProgressCallback,
) -> ReplayInputs:
    """Add ``blocks`` to the empty ``events``, validate the result, and reject invalid timestamps."""
    inputs = ReplayInputs(events, notes=list(mapping.notes), file_names=source.file_names)
    block_timestamps = []
    record_count = 0
    for block, decoded in blocks:
        events.add_decoded(decoded)
        inputs.rejected_records.add(decoded.rejected)
        row_indices = decoded.row_indices if decoded.rejected else None
        block_timestamps.append(_BlockTimestamps(record_count, row_indices, decoded.events.time))
        record_count += len(block)
        on_progress(len(block))

    _check_not_empty(source, events, inputs.rejected_records.first_description)
    casefolded_features = set(map(casefold_name, events.feature_names))
    for segment in mapping.config.fields.segments:
        if casefold_name(segment) not in casefolded_features:
            raise InputError(format_missing_field_error(source, "segments", segment, events.feature_names))

    if valid_range := events.exclude_invalid_timestamps():
        invalid_indices = np.concatenate(
            [timestamps.find_records_outside(*valid_range) for timestamps in block_timestamps]
        )
        cause = _describe_invalid_timestamp(*valid_range)
        inputs.rejected_records.add(_reject_records(source, invalid_indices, cause))
        inputs.invalid_timestamp_count = len(invalid_indices)
    return inputs


def _reject_records(source: RecordSource, record_indices: IntArray, cause: str) -> Iterator[RejectedRecord]:
    """Read ``source`` again for the positions and payloads of the ascending ``record_indices``."""
    remaining_indices = record_indices  # relative to the start of the current block
    for block in source.read_blocks():
        count_in_block = int(np.searchsorted(remaining_indices, len(block)))
        yield from block.reject_rows(remaining_indices[:count_in_block].tolist(), cause)
        remaining_indices = remaining_indices[count_in_block:] - len(block)
        if not len(remaining_indices):
            return


def _add_labels(
    inputs: ReplayInputs, source: RecordSource, config: Config, on_progress: ProgressCallback
) -> None:
    """Read ``source`` into ``inputs.labels``. A label without a timestamp gets that of its event."""
    if not inputs.events.has_timestamps:
        # The events' times are row indices, with which real label times are not comparable.
        config = config.with_overrides("fields", label_time="")
    mapping = resolve_fields(source, config, "labels", required_roles=("time",))
    inputs.notes += mapping.notes
    inputs.labels = SortedEvents()
    event_times = EventTimeIndex(inputs.events)
    first_rejection = None
    decoder = SourceDecoder(source, mapping.config, "labels", mapping.has_timestamps)
    for block, decoded in decoder.decode_blocks():
        inputs.labels.add_decoded(replace(decoded, events=event_times.fill_label_times(decoded.events)))
        inputs.rejected_records.add(decoded.rejected)
        if first_rejection is None and decoded.rejected:
            first_rejection = f"{decoded.rejected[0].position}: {decoded.rejected[0].cause}"
        on_progress(len(block))
    _check_not_empty(source, inputs.labels, first_rejection)


def _describe_invalid_timestamp(valid_start: int, valid_end: int) -> str:
    valid_range = f"{format_display_time(valid_start)} to {format_display_time(valid_end)}"
    return f"a stray date, far from the other events ({valid_range})"


def _check_not_empty(source: RecordSource, events: SortedEvents, first_rejection: str | None) -> None:
    if not len(events):
        raise InputError(f"no record of {source.name} can be used; the first: {first_rejection}")
