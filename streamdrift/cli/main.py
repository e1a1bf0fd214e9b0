"""The entry point of the ``streamdrift`` command.

Each subcommand is the function of its name in the module of its name. It imports slow modules inside that
function, so that ``--help`` is fast and ``configure_process`` runs before NumPy is imported.
"""

import importlib
from typing import Any

import click

from streamdrift.errors import StreamdriftError
from streamdrift.startup import configure_process

COMMAND_NAMES = (
    "demo",
    "init",
    "replay",
    "backtest",
    "run",
    "tail",
    "status",
    "produce",
    "ack",
    "silence",
    "accept",
    "undo",
    "commands",
    "rebase",
)


class LazyCommandGroup(click.Group):
    """Imports a subcommand on demand, and reports a ``StreamdriftError`` without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMAND_NAMES:
            return None
        return getattr(importlib.import_module(f"streamdrift.cli.{cmd_name}"), cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StreamdriftError as error:
            click.ClickException(str(error)).show()
            ctx.exit(error.exit_status)


@click.group(cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="streamdrift")
def main() -> None:
    """Find drift in ML event streams, and say whether retraining would help."""
    configure_process()
