"""``streamdrift accept``: makes the change of one incident the baseline of a running monitor."""

from typing import Any

import click

from streamdrift.cli.command_submission import add_command_options, send_command


@click.command()
@click.argument("incident_id", metavar="INCIDENT")
@add_command_options
def accept(incident_id: str, **options: Any) -> None:
    """Make an incident's change the baseline, for its features alone.

    INCIDENT is the id that `status` and every message show. It resolves as accepted. Other incidents stay
    open, and the metrics still compare with the reference.
    """
    effect = f"Accepted {incident_id}. It is resolved, and its current level is the baseline."
    send_command("accept", lambda _: effect, target_id=incident_id, **options)
