"""``streamdrift replay``: runs historical events from files or Kafka through the same engine as ``run``."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamdrift.cli.options import (
    MonitorSelection,
    labels_option,
    monitor_options,
    output_directory_option,
    parse_time_range,
)

if TYPE_CHECKING:
    from streamdrift.config import Config
    from streamdrift.replay.inputs import ReplayInputs
    from streamdrift.replay.session import Result

DRIFT_EXIT_STATUS = 3

_MAX_LISTED_UNMONITORED_FEATURES = 8


@click.command()
@click.argument("event_paths", metavar="[EVENTS]...", nargs=-1)
@labels_option
@click.option(
    "--reference",
    "reference_path",
    metavar="FILE",
    help="Events from a healthy period, or a saved .sdref file.",
)
@monitor_options("Settings; everything has a default.", required=False)
@click.option("--from", "from_text", metavar="TIME", help="Read the config's topics from this time.")
@click.option("--to", "to_text", metavar="TIME", help="Read them up to this time.")
@click.option(
    "--commands", "commands_path", metavar="FILE", help="Apply the commands from `commands --export`."
)
@output_directory_option
@click.option(
    "--save-reference",
    "save_reference_path",
    metavar="FILE",
    help="Also save the reference, as a small .sdref file.",
)
@click.option(
    "--fail-on-drift", is_flag=True, help="Exit with status 3 if an incident reaches warning or critical."
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary and incidents as JSON.")
def replay(
    event_paths: tuple[str, ...],
    label_paths: tuple[str, ...],
    reference_path: str | None,
    selection: MonitorSelection,
    from_text: str | None,
    to_text: str | None,
    commands_path: str | None,
    output_directory: Path,
    save_reference_path: str | None,
    fail_on_drift: bool,
    as_json: bool,
) -> None:
    """Find drift in past events, and write a report.

    EVENTS are JSON Lines, CSV or Parquet files, directories or globs, or - for standard input.
    """
    if bool(event_paths) == bool(from_text or to_text):
        raise click.UsageError("pass either EVENTS, or --config with --from and --to")
    if not event_paths and (label_paths or not (from_text and to_text and selection.config_paths)):
        raise click.UsageError("a replay from Kafka needs --config, --from and --to, and takes no --labels")

    from streamdrift.cli.terminal import print_line
    from streamdrift.errors import InputError

    if not selection.config_paths and Path("streamdrift.toml").is_file():
        print_line(
            "Using the defaults. To use streamdrift.toml, add --config streamdrift.toml.", to_stderr=True
        )
    result = replay_to_directory(
        output_directory,
        selection.load_config(),
        event_paths,
        label_paths,
        time_range=parse_time_range(from_text, to_text) if from_text and to_text else None,
        reference_path=reference_path,
        save_reference_path=save_reference_path,
        commands_path=commands_path,
        as_json=as_json,
    )
    if fail_on_drift and any(alert["data"]["severity"] != "info" for alert in result.alerts):
        raise SystemExit(DRIFT_EXIT_STATUS)
    if fail_on_drift and not _has_sufficient_data(result):
        raise InputError("there were too few events to evaluate, so --fail-on-drift cannot pass")


def replay_to_directory(
    output_directory: Path,
    config: Config,
    event_paths: Sequence[str | Path],
    label_paths: Sequence[str | Path] = (),
    *,
    time_range: tuple[int, int] | None = None,
    reference_path: str | Path | None = None,
    save_reference_path: str | None = None,
    commands_path: str | None = None,
    as_json: bool = False,
) -> Result:
    """Run a replay, write ``output_directory`` and print the result.

    With a ``time_range``, in microseconds, the input is the config's topics instead of the paths.
    ``reference_path`` overrides ``reference.path``. With neither, the reference is learned in a warm-up.
    """
    from streamdrift.cli.terminal import print_json, print_line, show_progress
    from streamdrift.files.sources import find_files, is_pipe
    from streamdrift.replay.commands import read_commands
    from streamdrift.replay.output import prepare_output_directory, write_result
    from streamdrift.replay.references import load_reference
    from streamdrift.replay.serialized_files import write_serialized_file
    from streamdrift.replay.session import describe_warmup, fit_warmup_reference, run_replay

    commands = read_commands(commands_path)
    prepare_output_directory(output_directory)
    reference_path = reference_path or config.reference.path
    if reference_path and not is_pipe(str(reference_path)):
        # Fail on a wrong path before the events are read.
        find_files(str(reference_path))
    inputs = _read_replay_inputs(config, event_paths, label_paths, time_range)
    reference = None
    if reference_path:
        with show_progress("Fitting the reference"):
            reference = load_reference(
                reference_path, config, inputs.notes.append, inputs.events.feature_names
            )
    else:
        inputs.notes.append(describe_warmup(inputs.events, config))
    for note in inputs.notes:
        print_line(note, style="dim", to_stderr=True)

    record_count = inputs.events.record_count + (inputs.labels.record_count if inputs.labels else 0)
    with show_progress("Evaluating", total=record_count) as on_progress:
        result = run_replay(inputs, config, reference, on_progress, commands)
    write_result(result, output_directory)
    if save_reference_path:
        write_serialized_file(reference or fit_warmup_reference(inputs.events, config), save_reference_path)
    if as_json:
        print_json({"summary": result.summary, "incidents": result.incidents, "retrain": result.retrain})
    else:
        _print_result(result, output_directory, printed_note_count=len(inputs.notes))
    return result


def _read_replay_inputs(
    config: Config,
    event_paths: Sequence[str | Path],
    label_paths: Sequence[str | Path],
    time_range: tuple[int, int] | None,
) -> ReplayInputs:
    from streamdrift.cli.terminal import show_progress
    from streamdrift.replay.inputs import read_inputs, read_topic_inputs

    with show_progress("Reading") as on_progress:
        if time_range is None:
            return read_inputs(event_paths, label_paths or None, config, on_progress, use_subprocess=True)

        from streamdrift.kafka.input_reader import read_time_range

        return read_topic_inputs(read_time_range(config, *time_range), on_progress)


def _print_result(result: Result, output_directory: Path, *, printed_note_count: int) -> None:
    """Print incidents, warnings and counts. The first ``printed_note_count`` notes are skipped."""
    from streamdrift.cli.terminal import print_incidents, print_line

    summary = result.summary
    print_incidents(result.messages, summary["timed"])
    for note in summary["notes"][printed_note_count:]:
        print_line(note, style="yellow")
    if unmonitored := [f"{name} ({reason})" for name, reason in summary["unwatched"].items()]:
        listed = unmonitored[:_MAX_LISTED_UNMONITORED_FEATURES]
        omitted_count = len(unmonitored) - len(listed)
        suffix = f", and {omitted_count:,} more in summary.json" if omitted_count else ""
        print_line(f"Not monitored: {', '.join(listed)}{suffix}.", style="yellow")
    if first_rejection := result.rejected.first_description:
        print_line(
            f"{len(result.rejected):,} rejected, in rejected.jsonl. The first: {first_rejection}",
            style="yellow",
        )
    if summary["labels"] and not summary["joined"]:
        print_line("No label matched the id of an event that has a prediction.", style="yellow")
    counts = [
        f"{summary[key]:,} {key}" for key in ("events", "labels", "joined", "duplicates") if summary[key]
    ]
    print_line(f"{_describe_outcome(result)} ({', '.join(counts)}).", style="bold")
    print_line(f"Report: {output_directory / 'report.html'}")


def _has_sufficient_data(result: Result) -> bool:
    return result.summary["phase"] == "watching"


def _describe_outcome(result: Result) -> str:
    incident_count = len(result.incidents)
    signal_count = len(result.retrain)
    if not incident_count and not _has_sufficient_data(result):
        return "Insufficient data: neither healthy nor drifted"
    outcome = f"{incident_count or 'No'} incident{'s' * (incident_count != 1)}"
    if signal_count:
        outcome += f" and {signal_count} retrain signal{'s' * (signal_count != 1)}"
    return outcome
