"""A streaming drift detector for ML event pipelines."""

from typing import TYPE_CHECKING, Any

from streamdrift.errors import InputError, StateError, StreamdriftError

if TYPE_CHECKING:
    from streamdrift.api import Monitor, Result, replay_events, save_reference

__all__ = [
    "InputError",
    "Monitor",
    "Result",
    "StateError",
    "StreamdriftError",
    "replay_events",
    "save_reference",
]


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that ``streamdrift --help`` does not load the engine."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module("streamdrift.api"), name)
