"""``streamdrift ack``: acknowledges an open incident of a running monitor."""

from typing import Any

import click

from streamdrift.cli.command_submission import add_command_options, send_command


@click.command()
@click.argument("incident_id", metavar="INCIDENT")
@add_command_options
def ack(incident_id: str, **options: Any) -> None:
    """Stop notifications about an incident until its severity rises.

    INCIDENT is the id that `status` and every message show. The incident stays open.
    """
    effect = f"Acknowledged {incident_id}. It notifies again if its severity rises."
    send_command("ack", lambda _: effect, target_id=incident_id, **options)
