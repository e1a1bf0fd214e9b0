"""Loads the input of a backtest. Each file is decoded once, and reused for all candidate settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from streamdrift.backtest.history import BacktestHistory
from streamdrift.backtest.known_incidents import KnownIncident, read_known_incidents
from streamdrift.backtest.monitor_run import feed_history
from streamdrift.backtest.scores import MONTH
from streamdrift.config import Config
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.errors import InputError
from streamdrift.events.batch import EventBatch, casefold_name
from streamdrift.events.schema import FeatureSpec
from streamdrift.labels.task import PredictionTask, infer_task
from streamdrift.replay.inputs import ProgressCallback, ReplayInputs, ignore_progress, read_inputs
from streamdrift.replay.references import fit_reference_from_events
from streamdrift.replay.session import create_runner, describe_warmup
from streamdrift.report.formatting import TimeFormatter
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP

_MAX_HISTORY_BYTES = 2**30  # of decoded events, all of which stay in memory


@dataclass(frozen=True)
class BacktestContext:
    """The decoded input of a backtest."""

    config: Config
    history: BacktestHistory
    reference_history: BacktestHistory  # the reference's rows, which the standard detectors need
    start_time: int  # scoring covers the history from this time
    features: Sequence[FeatureSpec]
    task: PredictionTask
    known_incidents: Sequence[KnownIncident]
    time_formatter: TimeFormatter
    runner_factory: Callable[[Config], LocalRunner]  # creates a runner that has processed no events
    notes: Sequence[str]  # remarks about the input, for the user

    @property
    def scored_event_count(self) -> int:
        return len(self.history.select_time_range(self.start_time, MAX_TIMESTAMP).events)


def load_backtest_context(
    events: Any,
    labels: Any,
    reference: Any,
    incidents_path: str | None,
    config: Config,
    on_progress: ProgressCallback = ignore_progress,
) -> BacktestContext:
    """Read the input, and fit the reference.

    ``events``, ``labels`` and ``reference`` are sources that ``read_inputs`` accepts. Without ``reference``
    or ``config.reference.path``, the warm-up at the start of ``events`` is the reference.
    """
    known_incidents = read_known_incidents(incidents_path, config) if incidents_path else []
    inputs = read_inputs(events, labels, config, on_progress)
    time_formatter = TimeFormatter(inputs.events.has_timestamps)
    history = _load_history(inputs)
    notes = _collect_input_notes(inputs, history, config, time_formatter)

    if reference_source := reference or config.reference.path:
        reference_inputs = read_inputs(reference_source, None, config, on_progress)
        fitted_reference = fit_reference_from_events(reference_inputs.events, config)
        runner_factory = partial(create_runner, inputs, reference=fitted_reference)
        spec = fitted_reference.spec
        reference_history = _load_history(reference_inputs)
        start_time = int(history.events.time[0])
        history = replace(history, events=history.events.normalize_names(spec.field_names))
    else:
        notes.append(describe_warmup(inputs.events, config))
        runner_factory = partial(create_runner, inputs, reference=None)
        warmup_runner = runner_factory(config)
        start_time = _run_warmup(warmup_runner, history)
        spec = warmup_runner.aggregator.specs[0]
        reference_history = history.select_time_range(MIN_TIMESTAMP, start_time)

    features = spec.schema.features
    known_incidents = [_resolve_feature_name(incident, features) for incident in known_incidents]
    task = spec.label_spec.task
    if not task.is_labeled:
        task = infer_task(history.events, history.labels, config)
    return BacktestContext(
        config=config,
        history=history,
        reference_history=reference_history,
        start_time=start_time,
        features=features,
        task=task,
        known_incidents=known_incidents,
        time_formatter=time_formatter,
        runner_factory=runner_factory,
        notes=notes,
    )


def _load_history(inputs: ReplayInputs) -> BacktestHistory:
    """Read events until they exceed ``_MAX_HISTORY_BYTES``, and the labels up to the last event read."""
    event_batches = []
    total_bytes = 0
    for batch in inputs.events.read_range():
        event_batches.append(batch)
        total_bytes += batch.nbytes
        if total_bytes > _MAX_HISTORY_BYTES:
            break
    events = EventBatch.concat(event_batches)
    label_batches = inputs.labels.read_range(MIN_TIMESTAMP, int(events.time[-1]) + 1) if inputs.labels else ()
    return BacktestHistory(events, EventBatch.concat(label_batches))


def _collect_input_notes(
    inputs: ReplayInputs, history: BacktestHistory, config: Config, time_formatter: TimeFormatter
) -> list[str]:
    notes = list(inputs.notes)
    if len(history.events) < len(inputs.events):
        end_time = time_formatter.format_time(history.end_time)
        notes.append(f"A backtest holds 1 GiB of events, so it stops at {end_time}.")
    rejected = inputs.rejected_records
    if len(rejected):
        notes.append(f"{len(rejected):,} records were left out. The first: {rejected.first_description}")
    if not time_formatter.has_timestamps:
        notes.append(f"Without times, a month stands for {time_formatter.format_span(MONTH)}.")
    if config.reference.rebase:
        notes.append("A backtest keeps one reference throughout, so reference.rebase is not applied.")
    return notes


def _run_warmup(runner: LocalRunner, history: BacktestHistory) -> int:
    """Feed ``runner`` until it has fitted its reference, and return the reference's end time."""
    for _ in feed_history(runner, history):
        status = runner.aggregator.get_status()
        if status.phase != "warming_up":
            return status.reference_end_time or history.get_time_after_events(
                MIN_TIMESTAMP, status.reference_event_count
            )
    raise InputError(
        "the history ends before the warm-up does; provide a longer history, or shorten reference.warmup"
    )


def _resolve_feature_name(incident: KnownIncident, features: Sequence[FeatureSpec]) -> KnownIncident:
    """Return ``incident`` with its feature spelled as in the schema. The match ignores case."""
    if incident.feature is None:
        return incident
    schema_names = {casefold_name(feature.name): feature.name for feature in features}
    schema_name = schema_names.get(casefold_name(incident.feature))
    if schema_name is None:
        raise InputError(
            f'the incident "{incident.name}" names "{incident.feature}", which is not a monitored feature; '
            "correct the name, or leave it empty"
        )
    return replace(incident, feature=schema_name)
