"""``streamdrift undo``: reverses an ``ack``, a ``silence`` or an ``accept``."""

from typing import Any

import click

from streamdrift.cli.command_submission import add_command_options, send_command


@click.command()
@click.argument("target_id", metavar="ID")
@add_command_options
def undo(target_id: str, **options: Any) -> None:
    """Reverse an ack, a silence or an accept.

    ID is the command's id, as `commands` lists it, or the id of its incident. After an accept is undone, the
    change opens a new incident if it persists.
    """
    send_command("undo", lambda undo: f"Undid the command {undo.target_id}.", target_id=target_id, **options)
