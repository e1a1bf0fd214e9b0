"""Loads a saved reference, or fits one on historical events."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from streamdrift.config import Config
from streamdrift.config.run_mode import RunMode
from streamdrift.engine.fitting import fit_reference
from streamdrift.engine.reference import Reference
from streamdrift.engine.state_redaction import redact_stored_value
from streamdrift.errors import InputError
from streamdrift.events.record_filter import RecordFilter
from streamdrift.files.external_sort import break_ties
from streamdrift.files.field_inference import resolve_fields
from streamdrift.files.sources import RecordSource
from streamdrift.replay.inputs import read_events
from streamdrift.replay.serialized_files import read_serialized_file
from streamdrift.replay.sorted_events import SortedEvents
from streamdrift.serialization.framing import has_magic_prefix
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP

_REFERENCE_SUFFIX = ".sdref"
_MAGIC_DETECTION_BYTES = 16


def load_reference(
    data: Any,
    config: Config,
    on_note: Callable[[str], None] = lambda note: None,
    feature_names: Iterable[str] = (),
) -> Reference:
    """Load the saved reference at the path ``data``, or fit one on anything that ``RecordSource`` accepts.

    ``on_note`` is called with each message for the user on how the events were read. ``feature_names``
    are those of the events to be monitored, whose letter case may differ from the reference's.
    """
    if isinstance(data, str | PathLike) and _is_serialized_file(Path(data)):
        reference = read_serialized_file(data, Reference, "the reference")
        return redact_stored_value(reference, [reference.spec], config)
    record_filter = RecordFilter.from_config(config, selects_missing=True)
    source = RecordSource(data, config.files, "the reference", record_filter)
    # No live consumer decodes these records, so their roles may be inferred from conventional names.
    mapping = resolve_fields(source, config.with_run_mode(RunMode.REFERENCE), "events")
    inputs = read_events(source, mapping, feature_names=feature_names)
    for note in inputs.notes:
        on_note(note)
    if rejected := inputs.rejected_records:
        on_note(
            f"Left {len(rejected):,} records out of the reference. The first: {rejected.first_description}"
        )
    try:
        return fit_reference_from_events(inputs.events, config)
    except InputError as error:
        raise InputError(f"{source.name}: {error}") from None


def fit_reference_from_events(
    events: SortedEvents, config: Config, start: int = MIN_TIMESTAMP, end: int = MAX_TIMESTAMP
) -> Reference:
    """Fit a reference on the events with ``start <= time < end``, in microseconds."""
    return fit_reference(
        lambda: break_ties(events.read_range(start, end)), config, has_timestamps=events.has_timestamps
    )


def _is_serialized_file(path: Path) -> bool:
    """Return False for an unreadable file too, so that ``RecordSource`` reports the cause."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return path.suffix == _REFERENCE_SUFFIX or has_magic_prefix(file.read(_MAGIC_DETECTION_BYTES))
    return False
