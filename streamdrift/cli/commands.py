"""``streamdrift commands``: lists the acks, silences and accepts in force, or exports all of them."""

from typing import TYPE_CHECKING, BinaryIO

import click

from streamdrift.cli.options import MonitorSelection, monitor_options
from streamdrift.times import format_display_time

if TYPE_CHECKING:
    from streamdrift.config import Config


@click.command()
@monitor_options()
@click.option(
    "--export",
    "export_file",
    type=click.File("wb", lazy=True),
    metavar="FILE",
    help="Write every applied command for `replay --commands`, or print them with -.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
def commands(selection: MonitorSelection, export_file: BinaryIO | None, as_json: bool) -> None:
    """List the acks, silences and accepts in force.

    It reads only Kafka, so it works whether or not an instance is running.
    """
    from streamdrift.cli.terminal import print_json, print_line, print_table
    from streamdrift.incidents.commands import command_to_dict
    from streamdrift.kafka.commands import read_commands_in_force

    config = selection.load_config()
    if export_file:
        _export_commands(config, export_file)
        return
    in_force = read_commands_in_force(config)
    if as_json:
        print_json([command_to_dict(command) for command in in_force])
    elif in_force:
        rows = [
            (
                command.id,
                command.action,
                command.format_target(),
                format_display_time(command.time) if command.time else "the start",
                format_display_time(command.end_time) if command.end_time else "",
                command.by,
                command.comment or "",
            )
            for command in in_force
        ]
        print_table(("id", "action", "target", "since", "until", "by", "comment"), rows)
    else:
        print_line("No commands are in force.")


def _export_commands(config: Config, export_file: BinaryIO) -> None:
    import orjson

    from streamdrift.cli.terminal import print_line
    from streamdrift.incidents.commands import command_to_dict
    from streamdrift.kafka.commands import read_command_history

    history, dropped_count = read_command_history(config)
    export_file.write(b"".join(orjson.dumps(command_to_dict(command)) + b"\n" for command in history))
    print_line(f"Exported {len(history):,} command{'s' * (len(history) != 1)}.", to_stderr=True)
    if dropped_count:
        print_line(f"The {dropped_count:,} oldest are no longer retained.", style="yellow", to_stderr=True)
