"""``streamdrift rebase``: replaces the reference of a running monitor."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from streamdrift.cli.options import MonitorSelection, monitor_options, parse_time_range

if TYPE_CHECKING:
    from streamdrift.config import Config
    from streamdrift.engine.reference import Reference
    from streamdrift.incidents.incident import Incident

_ACKNOWLEDGMENT_TIMEOUT_SECONDS = 60


@click.command()
@monitor_options()
@click.option("--from", "from_text", metavar="TIME", help="The period's start, in event time.")
@click.option("--to", "to_text", metavar="TIME", help="The period's end.")
@click.option(
    "--reference", "reference_path", metavar="FILE", help="Fit on a file, or use a saved reference, instead."
)
@click.option("--dry-run", is_flag=True, help="Fit the reference and print its effect, but do not send it.")
def rebase(
    selection: MonitorSelection,
    from_text: str | None,
    to_text: str | None,
    reference_path: str | None,
    dry_run: bool,
) -> None:
    """Accept a stated period as the new reference of a running monitor.

    The period's events are read from the topic again. Open drift and schema incidents resolve as accepted.
    A feature with broken values, such as nulls, keeps its baseline, and its incident stays open.
    """
    from streamdrift.cli.terminal import print_line
    from streamdrift.incidents.rebase_scope import select_kept_features
    from streamdrift.kafka.rebase import read_open_incidents, submit_reference
    from streamdrift.replay.references import load_reference
    from streamdrift.times import MIN_TIMESTAMP, format_time

    has_only_time_range = from_text and to_text and not reference_path
    has_only_reference = reference_path and not from_text and not to_text
    if not (has_only_time_range or has_only_reference):
        raise click.UsageError("pass either --from and --to, or --reference")
    time_range = parse_time_range(from_text, to_text) if from_text and to_text else None
    config = selection.load_config()
    read_open_incidents(config)  # fails before the fit if the monitor has never run

    if time_range:
        reference = _fit_reference_from_topic(config, *time_range)
    else:
        reference = load_reference(reference_path, config, lambda note: print_line(note, to_stderr=True))
    incidents = read_open_incidents(config)
    kept_features = select_kept_features(incidents)
    _print_preview(reference, incidents, kept_features)
    if dry_run:
        print_line("This was a dry run, so nothing has changed.", style="bold")
        return
    spec = submit_reference(config, reference, kept_features, _ACKNOWLEDGMENT_TIMEOUT_SECONDS)
    has_effective_time = spec.effective_from > MIN_TIMESTAMP
    effective_from = format_time(spec.effective_from) if has_effective_time else "the start"
    print_line(f"The reference {spec.id} is effective from {effective_from}.", style="bold")
    if time_range and has_effective_time:
        _print_replay_schedule(*time_range, spec.effective_from, kept_features)


def _print_preview(reference: Reference, incidents: Sequence[Incident], kept_features: Sequence[str]) -> None:
    """Print which of the open ``incidents`` the rebase accepts, and which stay open."""
    from streamdrift.cli.terminal import print_line
    from streamdrift.incidents.incident import IncidentSource
    from streamdrift.incidents.rebase_scope import is_incident_kept

    print_line(f"The new reference has {reference.feature_null_model.event_count:,} events.")
    for incident in incidents:
        if incident.source is IncidentSource.FEATURE_PIPELINE:
            is_accepted = not is_incident_kept(incident, kept_features)
        else:
            has_labels = bool(reference.label_baseline.model_baselines)
            is_outage = incident.kind == "volume"
            is_accepted = incident.source is IncidentSource.LABEL_PIPELINE and has_labels and not is_outage
        effect = "Accepts" if is_accepted else "Leaves open"
        print_line(f"{effect} {incident.id} ({incident.kind}): {incident.summary}")
    if not incidents:
        print_line("No incident is open.")
    if kept_features:
        print_line(f"Keeps the previous baseline of: {', '.join(kept_features)}.")


def _fit_reference_from_topic(config: Config, start: int, end: int) -> Reference:
    from streamdrift.cli.terminal import show_progress
    from streamdrift.kafka.input_reader import read_time_range
    from streamdrift.replay.inputs import read_topic_inputs
    from streamdrift.replay.references import fit_reference_from_events

    with show_progress("Reading the period") as on_progress:
        inputs = read_topic_inputs(read_time_range(config, start, end, streams=["events"]), on_progress)
    with show_progress("Fitting the reference"):
        return fit_reference_from_events(inputs.events, config)


def _print_replay_schedule(start: int, end: int, effective_from: int, kept_features: Sequence[str]) -> None:
    """Print the config entry with which a replay performs the same rebase. Times are in microseconds."""
    import tomlkit

    from streamdrift.cli.terminal import print_line
    from streamdrift.times import format_time

    period = {"from": format_time(start), "to": format_time(end)}
    entry = {**period, "at": format_time(effective_from), "keep": list(kept_features)}
    print_line("For `replay` to follow the same schedule, add this to its config:")
    for line in tomlkit.dumps({"reference": {"rebase": [entry]}}).splitlines():
        print_line(line)
