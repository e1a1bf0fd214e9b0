"""Options that several subcommands share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streamdrift.times import parse_time

if TYPE_CHECKING:
    from streamdrift.config import Config

type _CommandFunction = Callable[..., None]

output_directory_option = click.option(
    "--out",
    "output_directory",
    required=True,
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="The output directory.",
)
labels_option = click.option(
    "--labels", "label_paths", multiple=True, metavar="FILE", help="Delayed labels, joined to events by id."
)


@dataclass(frozen=True)
class MonitorSelection:
    """The values of ``--config`` and ``--monitor``."""

    config_paths: tuple[Path, ...]
    monitor_name: str | None

    def load_config(self) -> Config:
        """Return the one selected monitor, or the defaults without ``--config``. Raises ``InputError``."""
        from streamdrift.config.loading import load_config, load_single_config

        if not self.config_paths:
            return load_config(None)
        return load_single_config(self.config_paths, self.monitor_name)

    def load_configs(self) -> list[Config]:
        """Return every monitor, or only the one that ``--monitor`` names. Raises ``InputError``."""
        from streamdrift.config.loading import load_configs

        return load_configs(self.config_paths, self.monitor_name)


def monitor_options(
    config_help: str = "The config; repeatable.", *, required: bool = True
) -> Callable[[_CommandFunction], _CommandFunction]:
    """Add ``--config`` and ``--monitor`` to a command, which receives both as ``selection``."""

    def add_options(command_function: _CommandFunction) -> _CommandFunction:
        @click.option(
            "--config",
            "config_paths",
            metavar="FILE",
            type=click.Path(path_type=Path),
            multiple=True,
            required=required,
            help=config_help,
        )
        @click.option("--monitor", "monitor_name", metavar="NAME", help="One of the config's monitors.")
        @functools.wraps(command_function)
        def invoke_command(config_paths: tuple[Path, ...], monitor_name: str | None, **options: Any) -> None:
            if monitor_name is not None and not config_paths:
                raise click.UsageError("--monitor needs --config")
            command_function(selection=MonitorSelection(config_paths, monitor_name), **options)

        return invoke_command

    return add_options


def parse_time_range(from_text: str, to_text: str) -> tuple[int, int]:
    """Return the values of ``--from`` and ``--to`` in microseconds. Raises ``click.UsageError``."""
    try:
        start = parse_time(from_text)
        end = parse_time(to_text)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if end <= start:
        raise click.UsageError(f"--to must come after --from, but {to_text} is not after {from_text}")
    return start, end
