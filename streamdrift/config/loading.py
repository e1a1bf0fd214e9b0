"""Builds a ``Config`` from a TOML file or a mapping. Every failure is an ``InputError``."""

import os
import re
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from streamdrift.config.error_messages import format_toml_error, format_validation_error
from streamdrift.config.field_types import BASE_DIRECTORY_CONTEXT_KEY
from streamdrift.config.model import Config, ConfigOrigin
from streamdrift.errors import InputError

_VARIABLE_PATTERN = re.compile(r"\$\{(\w+)\}")


def load_config(path: str | Path | None, monitor_name: str | None = None) -> Config:
    """Load one monitor from the TOML file at ``path``, or return the defaults if it is None.

    ``monitor_name`` is required if the file defines several monitors.
    """
    return Config() if path is None else load_single_config([path], monitor_name)


def load_single_config(paths: Sequence[str | Path], monitor_name: str | None) -> Config:
    """Return the only monitor that ``load_configs`` would return. Raises ``InputError`` if there are more."""
    definitions = _select_definitions(paths, monitor_name)
    if len(definitions) > 1:
        raise InputError(
            f"there are {len(definitions)} monitors in {', '.join(map(str, paths))}; "
            f"select one with --monitor: {', '.join(definition.name for definition in definitions)}"
        )
    return definitions[0].build_config()


def load_configs(paths: Sequence[str | Path], monitor_name: str | None = None) -> list[Config]:
    """Load every monitor in the TOML files at ``paths``, or only the one called ``monitor_name``.

    A file defines one monitor, or one per ``[[monitor]]`` table, which overrides the file's top level.
    ``${NAME}`` in a string is replaced by that environment variable. Relative paths are resolved against
    the file's directory.
    """
    return [definition.build_config() for definition in _select_definitions(paths, monitor_name)]


def parse_config(
    settings: Mapping[str, Any], base_directory: Path = Path(), source_name: str = "config"
) -> Config:
    """Validate ``settings``, which has the structure of the TOML file.

    Relative paths are resolved against ``base_directory``. Error messages start with ``source_name``.
    """
    try:
        return Config.model_validate(settings, context={BASE_DIRECTORY_CONTEXT_KEY: base_directory})
    except ValidationError as error:
        raise InputError(f"{source_name}: {format_validation_error(error)}") from None


@dataclass(frozen=True)
class _MonitorDefinition:
    """One monitor's unvalidated settings. Only a selected monitor needs its variables and files to exist."""

    settings: Mapping[str, Any]
    path: Path
    is_monitor_table: bool

    @property
    def name(self) -> str:
        return str(
            _expand_variables(self.settings.get("name", Config.model_fields["name"].default), self.path)
        )

    def build_config(self) -> Config:
        source_name = f"{self.path}, monitor {self.name!r}" if self.is_monitor_table else str(self.path)
        config = parse_config(_expand_variables(self.settings, self.path), self.path.parent, source_name)
        return config.with_origin(ConfigOrigin(self.path.absolute(), self.is_monitor_table))


def _select_definitions(paths: Sequence[str | Path], monitor_name: str | None) -> list[_MonitorDefinition]:
    definitions = [definition for path in paths for definition in _read_definitions(Path(path))]
    names = [definition.name for definition in definitions]
    if duplicate_names := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"two monitors have the same name, {duplicate_names[0]!r}; each needs its own")
    if monitor_name is None:
        return definitions
    if monitor_name not in names:
        raise InputError(
            f"there is no monitor {monitor_name!r} in {', '.join(map(str, paths))}, only {', '.join(names)}"
        )
    return [definitions[names.index(monitor_name)]]


def _read_definitions(path: Path) -> list[_MonitorDefinition]:
    defaults = _read_toml(path)
    if "monitor" not in defaults:
        return [_MonitorDefinition(defaults, path, is_monitor_table=False)]
    tables = defaults.pop("monitor")
    if not (isinstance(tables, list) and tables and all(isinstance(table, dict) for table in tables)):
        raise InputError(f"{path}: monitor should be a list of tables; start each with [[monitor]]")
    for number, table in enumerate(tables, start=1):
        if "name" not in table:
            raise InputError(f"{path}: [[monitor]] number {number} has no name; each needs its own")
    return [
        _MonitorDefinition(_merge_settings(defaults, table), path, is_monitor_table=True) for table in tables
    ]


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"the config {path} is not UTF-8 text; save it as UTF-8") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"the config {path} is not valid TOML: {format_toml_error(error, text)}") from None


def _merge_settings(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge tables key by key, recursively. Any other override, including a list, replaces its default."""
    merged = dict(defaults)
    for key, value in overrides.items():
        are_both_tables = isinstance(value, dict) and isinstance(defaults.get(key), dict)
        merged[key] = _merge_settings(defaults[key], value) if are_both_tables else value
    return merged


def _expand_variables(value: Any, config_path: Path) -> Any:
    """Replace ``${NAME}`` with the environment variable in every string of ``value``, recursively."""

    def get_variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(f"{config_path} uses {match[0]}, which is not set in the environment")
        return os.environ[match[1]]

    if isinstance(value, dict):
        return {key: _expand_variables(item, config_path) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand_variables(item, config_path) for item in value]
    return _VARIABLE_PATTERN.sub(get_variable, value) if isinstance(value, str) else value
