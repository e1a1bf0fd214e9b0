"""Reads the recorded commands that a replay applies."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import orjson

from streamdrift.errors import InputError
from streamdrift.incidents.commands import Command, CommandError, parse_command

type CommandSource = str | PathLike[str] | Iterable[Mapping[str, Any]] | None


def read_commands(source: CommandSource) -> list[Command]:
    """Parse the JSON Lines file of ``commands --export``, or the dicts of ``Monitor.export_commands``."""
    is_file = isinstance(source, str | PathLike)
    try:
        entries: Iterable[Any] = (
            Path(source).read_bytes().splitlines() if isinstance(source, str | PathLike) else source or ()
        )
    except OSError as error:
        raise InputError(f"cannot read the commands in {source}: {error.strerror}") from None
    commands: dict[str, Command] = {}
    for number, entry in enumerate(entries, start=1):
        if is_file and not entry.strip():
            continue
        try:
            command = parse_command(orjson.loads(entry) if is_file else entry, default_id=str(number))
            if command.id in commands:
                raise CommandError(f"an earlier command has the id {command.id!r}")
        except (CommandError, orjson.JSONDecodeError) as error:
            location = f"{source}, line {number}" if is_file else f"command {number}"
            raise InputError(f"{location}: {error}") from None
        commands[command.id] = command
    return list(commands.values())
