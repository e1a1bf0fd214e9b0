"""The options and the Kafka round trip of ``ack``, ``silence``, ``accept`` and ``undo``."""

import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from streamdrift.cli.options import MonitorSelection, monitor_options
from streamdrift.times import SECOND, parse_duration
from streamdrift.user_name import get_user_name

if TYPE_CHECKING:
    from streamdrift.incidents.commands import Command, CommandAction

_COMMAND_ID_BYTES = 6


def add_command_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add the options that ``send_command`` takes."""
    options: tuple[Callable[..., Any], ...] = (
        monitor_options(),
        click.option("--by", default=get_user_name, metavar="NAME", help="Who. Default: the login name."),
        click.option("--comment", "-m", metavar="TEXT", help="Why."),
        click.option(
            "--timeout",
            type=parse_duration,
            default="60s",
            metavar="DURATION",
            help="How long to wait for the monitor's confirmation. Default: 60s.",
        ),
        click.option("--json", "as_json", is_flag=True, help="Print the applied command as JSON."),
    )
    for option in reversed(options):
        function = option(function)
    return function


def send_command(
    action: CommandAction,
    describe_effect: Callable[[Command], str],
    *,
    selection: MonitorSelection,
    timeout: int,
    as_json: bool,
    **fields: Any,
) -> None:
    """Send a ``Command`` with ``fields``, wait ``timeout`` microseconds for its commit, and print it."""
    from streamdrift.cli.terminal import print_json, print_line
    from streamdrift.incidents.commands import Command, command_to_dict
    from streamdrift.kafka.commands import submit_command

    command = Command(secrets.token_hex(_COMMAND_ID_BYTES), action, **fields)
    applied = submit_command(selection.load_config(), command, timeout / SECOND)
    if as_json:
        print_json(command_to_dict(applied))
        return
    print_line(describe_effect(applied), style="bold")
    if action != "undo":
        print_line(f"To reverse it, run `streamdrift undo {applied.id}` for the same monitor.")
