"""The Python API: the engine of ``run`` and ``replay``, for dicts, DataFrames and Arrow tables."""

import time
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from streamdrift.arrays import IntArray
from streamdrift.config import Config, load_config, parse_config
from streamdrift.engine.aggregator import AggregatorOutput
from streamdrift.engine.aggregator_state import AggregatorState
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.engine.partial_aggregate import PartialAggregate
from streamdrift.engine.reference import Reference
from streamdrift.engine.status import status_to_dict
from streamdrift.errors import InputError
from streamdrift.events.batch import DecodedBatch, EventBatch, RejectedRecord
from streamdrift.events.chunks import to_json_builtin
from streamdrift.events.roles import StreamKind
from streamdrift.eventtime.label_times import clamp_label_times, compute_min_known_time
from streamdrift.eventtime.watermarks import ArrivalTimes
from streamdrift.files.incremental_reader import (
    IncrementalReader,
    IncrementalReaderState,
    locate_rejected_records,
    logger,
    sort_batches_by_time,
)
from streamdrift.incidents.commands import Command, CommandAction, command_to_dict
from streamdrift.incidents.messages import derive_id
from streamdrift.incidents.metrics import METRICS_SCHEMA
from streamdrift.replay import output, session
from streamdrift.replay.commands import CommandSource, read_commands
from streamdrift.replay.inputs import read_inputs
from streamdrift.replay.references import load_reference
from streamdrift.replay.serialized_files import read_serialized_file, write_serialized_file
from streamdrift.replay.session import EVENTS_SOURCE, LABELS_SOURCE, Result
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import SavedMonitorV2
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP, parse_duration, parse_time
from streamdrift.user_name import get_user_name

__all__ = ["Monitor", "Result", "replay_events", "save_reference"]

type ConfigSource = Config | Mapping[str, Any] | str | PathLike[str] | None
type Messages = list[dict[str, Any]]

# Single records are processed as a batch once there are this many, or on the first call after the delay.
_MAX_BUFFERED_RECORDS = 4_000
_MAX_BUFFER_DELAY_SECONDS = 1.0
_MAX_RETAINED_REJECTED_RECORDS = 1_000
_MAX_RETAINED_METRIC_ROWS = 1_000_000


def replay_events(
    events: Any,
    *,
    labels: Any = None,
    reference: Any = None,
    config: ConfigSource = None,
    out: str | PathLike[str] | None = None,
    commands: CommandSource = None,
) -> Result:
    """Run a replay as ``streamdrift replay`` does, and write its files to the directory ``out``, if given.

    ``events``, ``labels`` and ``reference`` may each be a path, a glob, a DataFrame, an Arrow table or dicts.
    ``config`` is the path of a TOML file, or a mapping with the same structure. ``commands`` is the path of a
    file from ``streamdrift commands --export``, or the result of ``Monitor.export_commands``.
    """
    config = _resolve_config(config)
    parsed_commands = read_commands(commands)
    inputs = read_inputs(events, labels, config)
    fitted_reference = _resolve_reference(reference, config, inputs.events.feature_names)
    if fitted_reference is None:
        inputs.notes.append(session.describe_warmup(inputs.events, config))
    result = session.run_replay(inputs, config, fitted_reference, commands=parsed_commands)
    if out is not None:
        output.write_result(result, Path(out))
    return result


def save_reference(events: Any, path: str | PathLike[str], *, config: ConfigSource = None) -> None:
    """Fit a reference to ``events``, and save it to ``path``: a small file that any ``reference`` accepts."""
    write_serialized_file(load_reference(events, _resolve_config(config), logger.warning), path)


@stored_as(SavedMonitorV2)
@dataclass(frozen=True)
class _SavedMonitor:
    """The content of the file that ``Monitor.save`` writes."""

    aggregator_state: AggregatorState
    reader_states: dict[StreamKind, IncrementalReaderState]
    watermark_states: dict[str, str]  # by source
    last_event_time: int
    min_label_time: int
    pending_messages: Messages


@dataclass
class _RecordBuffer:
    """Records that were passed one at a time, and are not yet decoded."""

    records: dict[StreamKind, list[Any]] = field(default_factory=lambda: {"events": [], "labels": []})
    # For each buffered label, the number of buffered events that were passed before it.
    preceding_event_counts: list[int] = field(default_factory=list)
    created_at_seconds: float = field(default_factory=time.monotonic)


class Monitor:
    """Monitors one stream inside your process. Each call returns the messages that have become due.

    Without ``reference``, or a reference path in ``config``, it starts with a warm-up. Events should arrive
    roughly in time order, as on a topic. A monitor is not thread-safe.
    """

    def __init__(self, reference: Any = None, *, config: ConfigSource = None) -> None:
        config = _resolve_config(config)
        self._initialize_state(LocalRunner(config, reference=_resolve_reference(reference, config)))
        self._runner.register_sources([EVENTS_SOURCE])

    def _initialize_state(self, runner: LocalRunner) -> None:
        # Only the latest rejected records are kept. status() counts all of them.
        self.rejected: deque[RejectedRecord] = deque(maxlen=_MAX_RETAINED_REJECTED_RECORDS)
        self._runner = runner
        self._readers: dict[StreamKind, IncrementalReader] = {
            "events": IncrementalReader(runner.config, "events"),
            "labels": IncrementalReader(runner.config, "labels"),
        }
        self._buffer = _RecordBuffer()
        self._pending_messages: Messages = []
        self._metric_tables: deque[pa.Table] = deque()
        self._metric_row_count = 0
        self._last_event_time = 0
        self._min_label_time = MIN_TIMESTAMP  # the labels that are passed next became known no earlier
        self._is_finished = False

    def update(self, events: Any) -> Messages:
        """Add one event as a dict, or many as a list, a DataFrame or an Arrow table."""
        return self._add_records("events", events)

    def update_labels(self, labels: Any) -> Messages:
        """Add labels, in the forms that ``update`` takes. A label without a time gets the last event's.

        A label counts as known no earlier than the events that were passed before the latest ``update``.
        """
        return self._add_records("labels", labels)

    def flush(self) -> Messages:
        """Process the buffered single records, and return all pending messages in time order.

        If the latest events are a batch with one timestamp, this ends that batch, so that it is tested now.
        """
        self._process_buffer()
        pre_aggregator = self._runner.pre_aggregator
        if pre_aggregator.is_in_batch(EVENTS_SOURCE) and not self._is_finished:
            for source in (EVENTS_SOURCE, LABELS_SOURCE):
                self._runner.aggregator.add_partial_aggregate(pre_aggregator.create_idle_aggregate(source, 0))
            self._store_output(self._runner.aggregator.advance_watermark())
        return self._drain_messages()

    def _drain_messages(self) -> Messages:
        self._process_buffer()
        messages = self._pending_messages
        self._pending_messages = []
        return sorted(messages, key=lambda message: parse_time(message["time"]))

    def finish(self) -> Messages:
        """End the stream, process its last events, and return the remaining messages."""
        self._process_buffer()
        if not self._is_finished:
            self._is_finished = True
            self._store_output(self._runner.finish())
        return self.flush()

    def acknowledge(self, incident_id: str, *, by: str | None = None, comment: str | None = None) -> Messages:
        """Acknowledge an open incident, until its severity rises. ``by`` defaults to the login name."""
        return self._submit_command("ack", by, comment, target_id=incident_id)

    def silence(
        self,
        feature: str | None = None,
        duration: str | timedelta | None = None,
        *,
        kind: str | None = None,
        by: str | None = None,
        comment: str | None = None,
    ) -> Messages:
        """Mark the incidents about ``feature``, of ``kind`` or both as silenced. Detection continues.

        ``duration``, such as ``"2d"``, is event time from the latest event, or else from the first.
        """
        microseconds = _parse_silence_duration(duration)
        return self._submit_command("silence", by, comment, feature=feature, kind=kind, duration=microseconds)

    def accept(self, incident_id: str, *, by: str | None = None, comment: str | None = None) -> Messages:
        """Resolve an open incident, and make its change the baseline of its features alone."""
        return self._submit_command("accept", by, comment, target_id=incident_id)

    def undo(self, target_id: str, *, by: str | None = None, comment: str | None = None) -> Messages:
        """Reverse the command in force that has the id ``target_id``, or is about that incident."""
        return self._submit_command("undo", by, comment, target_id=target_id)

    def list_commands(self) -> list[dict[str, Any]]:
        """Return the acknowledgements, silences and accepts in force."""
        return self.status()["commands"]

    def export_commands(self) -> list[dict[str, Any]]:
        """Return the latest 2,000 applied commands, oldest first, for ``replay_events``."""
        self._process_buffer()
        return [command_to_dict(command) for command in self._runner.aggregator.commands.state.history]

    def _submit_command(
        self, action: CommandAction, by: str | None, comment: str | None, **fields: Any
    ) -> Messages:
        self._check_not_finished()
        self._process_buffer()
        aggregator = self._runner.aggregator
        command_id = derive_id(self._runner.config.name, "command", aggregator.commands.state.command_count)
        command = Command(command_id, action, get_user_name() if by is None else by, comment, **fields)
        _, messages = aggregator.submit_command(command)
        self._pending_messages += [message.to_dict() for message in messages]
        return self._drain_messages()

    def status(self) -> dict[str, Any]:
        """Return the phase, counters, drift scores and open incidents, as in summary.json."""
        self._process_buffer()
        return status_to_dict(self._runner.aggregator.get_status())

    def take_metrics(self) -> pa.Table:
        """Return the metric rows since the last call. Beyond a million rows, the oldest are dropped."""
        self._process_buffer()
        table = pa.concat_tables([METRICS_SCHEMA.empty_table(), *self._metric_tables])
        self._metric_tables.clear()
        self._metric_row_count = 0
        return table

    def save(self, path: str | PathLike[str]) -> None:
        """Write everything that ``load`` needs, except the config. The file is replaced atomically."""
        self._process_buffer()
        self._check_not_finished()
        saved = _SavedMonitor(
            aggregator_state=self._runner.aggregator.state,
            reader_states={stream: reader.state for stream, reader in self._readers.items()},
            watermark_states={
                source: self._runner.pre_aggregator.serialize_watermark_state(source)
                for source in (EVENTS_SOURCE, LABELS_SOURCE)
            },
            last_event_time=self._last_event_time,
            min_label_time=self._min_label_time,
            pending_messages=self._pending_messages,
        )
        write_serialized_file(saved, path)

    @classmethod
    def load(cls, path: str | PathLike[str], *, config: ConfigSource = None) -> Monitor:
        """Restore a monitor from ``save``. Pass the same ``config``, because the file does not contain it."""
        saved = read_serialized_file(path, _SavedMonitor, "the monitor")
        runner = LocalRunner(_resolve_config(config), state=saved.aggregator_state)
        monitor = cls.__new__(cls)
        monitor._initialize_state(runner)
        monitor._readers = {
            stream: IncrementalReader(runner.config, stream, state)
            for stream, state in saved.reader_states.items()
        }
        monitor._last_event_time = saved.last_event_time
        monitor._min_label_time = saved.min_label_time
        monitor._pending_messages = saved.pending_messages
        for source, watermark_state in saved.watermark_states.items():
            runner.pre_aggregator.restore_watermark_state(source, watermark_state)
        return monitor

    def _check_not_finished(self) -> None:
        if self._is_finished:
            raise InputError("this monitor has finished; create a new one, or load one saved before finish()")

    def _add_records(self, stream: StreamKind, records: Any) -> Messages:
        self._check_not_finished()
        if isinstance(records, dict):
            return self._buffer_record(stream, records)
        self._process_buffer()
        batches = self._decode_records(stream, records)
        if stream == "labels":
            batches = [
                self._assign_label_times(decoded, self._last_event_time, self._min_label_time)
                for decoded in batches
            ]
        elif batches:
            self._advance_min_label_time()
        is_event_stream = stream == "events"
        watermark = (
            self._runner.pre_aggregator.get_watermark(EVENTS_SOURCE) if is_event_stream else MIN_TIMESTAMP
        )
        self._process_batches(stream, sort_batches_by_time(batches, watermark))
        return self._drain_messages()

    def _buffer_record(self, stream: StreamKind, record: dict[str, Any]) -> Messages:
        buffer = self._buffer
        buffer.records[stream].append(_copy_record(record))
        if stream == "labels":
            buffer.preceding_event_counts.append(len(buffer.records["events"]))
        # The first record is processed at once, so that an invalid config fails in the call that reveals it.
        is_first_record = not self._readers[stream].state.record_count
        is_full = len(buffer.records[stream]) >= _MAX_BUFFERED_RECORDS
        is_expired = time.monotonic() - buffer.created_at_seconds > _MAX_BUFFER_DELAY_SECONDS
        return self._drain_messages() if is_first_record or is_full or is_expired else []

    def _process_buffer(self) -> None:
        buffer = self._buffer
        self._buffer = _RecordBuffer()
        # For each buffered label, the time of the last event before it.
        default_times: IntArray | int = self._last_event_time
        # The buffered events decode to at most one batch.
        for decoded in self._decode_records("events", buffer.records["events"]):
            preceding_row_counts = np.searchsorted(decoded.row_indices, buffer.preceding_event_counts)
            default_times = np.append(self._last_event_time, decoded.events.time)[preceding_row_counts]
            self._process_batches("events", [locate_rejected_records(decoded)])
        for decoded in self._decode_records("labels", buffer.records["labels"]):
            times = default_times if isinstance(default_times, int) else default_times[decoded.row_indices]
            # The maximum event time excludes timestamps that are wrongly in the future.
            min_times = compute_min_known_time(np.minimum(times, self._runner.aggregator.max_event_time))
            labels = self._assign_label_times(decoded, times, min_times)
            self._process_batches("labels", [locate_rejected_records(labels)])
        if buffer.records["events"]:
            self._advance_min_label_time()

    def _assign_label_times(
        self, decoded: DecodedBatch, default_times: IntArray | int, min_times: IntArray | int
    ) -> DecodedBatch:
        """Set when each label became known. The decoder marks a missing time with ``MAX_TIMESTAMP``."""
        labels = decoded.events
        times = np.where(labels.time == MAX_TIMESTAMP, default_times, labels.time)
        times = clamp_label_times(times, min_times, self._runner.config.labels.horizon)
        return replace(decoded, events=replace(labels, time=times))

    def _advance_min_label_time(self) -> None:
        """Advance the label watermark to the events so far, so that absent labels do not hold it back."""
        aggregator = self._runner.aggregator
        min_time = self._min_label_time = int(compute_min_known_time(aggregator.max_event_time))
        if self._readers["labels"].state.record_count:
            aggregator.add_partial_aggregate(PartialAggregate(LABELS_SOURCE, min_time, min_time))

    def _decode_records(self, stream: StreamKind, records: Any) -> list[DecodedBatch]:
        has_timestamps = self._readers["events"].state.has_timestamps
        batches = self._readers[stream].read_batches(records, use_label_timestamps=has_timestamps)
        for decoded in batches:
            self.rejected += decoded.rejected
        return batches

    def _process_batches(self, stream: StreamKind, batches: Iterable[tuple[EventBatch, IntArray]]) -> None:
        source = EVENTS_SOURCE if stream == "events" else LABELS_SOURCE
        for events, rejected_positions in batches:
            aggregator = self._runner.aggregator
            if stream == "events" and len(events) and aggregator.max_event_time == MIN_TIMESTAMP:
                aggregator.commands.start_silences(int(events.time[0]))
            arrival_times = None
            if self._readers["events"].state.has_timestamps:
                wall_clock_time = time.time_ns() // 1000
                arrival_times = ArrivalTimes(np.full(len(events), wall_clock_time), wall_clock_time)
            _, aggregator_output = self._runner.process_batch(
                source, events, rejected_positions, arrival_times=arrival_times
            )
            self._store_output(aggregator_output)
            if stream == "events" and len(events):
                self._last_event_time = int(events.time[-1])

    def _store_output(self, aggregator_output: AggregatorOutput) -> None:
        self._pending_messages += [message.to_dict() for message in aggregator_output.messages]
        if len(aggregator_output.metrics):
            self._metric_tables.append(aggregator_output.metrics)
            self._metric_row_count += len(aggregator_output.metrics)
        while self._metric_row_count > _MAX_RETAINED_METRIC_ROWS and len(self._metric_tables) > 1:
            self._metric_row_count -= len(self._metric_tables.popleft())


def _resolve_config(source: ConfigSource) -> Config:
    if isinstance(source, Config):
        return source
    if isinstance(source, Mapping):
        return parse_config(source)
    return load_config(None if source is None else Path(source))


def _resolve_reference(source: Any, config: Config, feature_names: Iterable[str] = ()) -> Reference | None:
    """Load or fit the reference from ``source``, or else from ``reference.path``, if either is set."""
    source = config.reference.path if source is None else source
    return None if source is None else load_reference(source, config, logger.warning, feature_names)


def _parse_silence_duration(duration: str | timedelta | None) -> int:
    """Return microseconds, or raise ``InputError``."""
    text = f"{duration.total_seconds():f}s" if isinstance(duration, timedelta) else str(duration)
    try:
        return parse_duration(text)
    except ValueError as error:
        raise InputError(f"duration: {error}") from None


def _copy_record(record: dict[str, Any]) -> Any:
    """Return a copy, deep if possible, because the caller may modify ``record`` while it is buffered."""
    try:
        return msgspec.to_builtins(record, enc_hook=to_json_builtin, builtin_types=(bytes,))
    except TypeError, RecursionError:
        return dict(record)
