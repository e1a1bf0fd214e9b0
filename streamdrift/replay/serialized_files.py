"""Reads and writes files in the stored format: saved references and saved monitors."""

from os import PathLike
from pathlib import Path

from streamdrift.atomic_files import replace_file
from streamdrift.errors import InputError
from streamdrift.serialization import codec


def write_serialized_file(value: object, path: str | PathLike[str]) -> None:
    """Serialize ``value`` to ``path`` by an atomic rename, so that a crash leaves an existing file intact."""
    try:
        replace_file(Path(path), codec.serialize(value))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def read_serialized_file[T](path: str | PathLike[str], expected_type: type[T], description: str) -> T:
    """Deserialize the file at ``path``. ``description``, such as "the reference", names it in errors.

    Raises ``InputError`` if the file is unreadable, and ``StateError`` if its content is invalid.
    """
    try:
        return codec.deserialize(Path(path).read_bytes(), expected_type, f"{description} in {path}")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
