"""``streamdrift silence``: stops a running monitor's notifications about a feature or a kind of incident."""

from typing import TYPE_CHECKING, Any

import click

from streamdrift.cli.command_submission import add_command_options, send_command
from streamdrift.times import format_optional_time, parse_duration

if TYPE_CHECKING:
    from streamdrift.incidents.commands import Command


@click.command()
@click.option("--feature", metavar="NAME", help="Incidents whose first feature is this one.")
@click.option("--kind", metavar="KIND", help="Incidents of this kind, such as volume.")
@click.option(
    "--for", "duration", type=parse_duration, required=True, metavar="DURATION", help="Such as 2h or 2d."
)
@add_command_options
def silence(**options: Any) -> None:
    """Stop notifications about a feature or a kind of incident, for a duration.

    Detection continues, and messages are published with silenced set to true. With both --feature and
    --kind, an incident must match both.
    """
    send_command("silence", _describe_silence, **options)


def _describe_silence(command: Command) -> str:
    return (
        f"Silenced {command.format_target()} until {format_optional_time(command.end_time)}, in event time."
    )
