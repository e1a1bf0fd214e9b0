"""Replaces files atomically: a crash or a full disk leaves the previous content, never a truncated file."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replace_files() -> Iterator[Callable[[Path], Path]]:
    """Yield a function that maps a destination to the temporary path to write instead.

    The destinations are replaced only once the ``with`` block has succeeded and all files are on disk.
    """
    temporary_paths: dict[Path, Path] = {}  # by destination

    def get_temporary_path(destination: Path) -> Path:
        # A device or a pipe, such as /dev/stdout, must not be replaced by a file.
        if destination.exists() and not destination.is_file():
            return destination
        target = destination.resolve()  # a symbolic link keeps pointing to it
        return temporary_paths.setdefault(target, target.with_name(f".{uuid.uuid4().hex}.partial"))

    try:
        yield get_temporary_path
        for destination, temporary_path in temporary_paths.items():
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            if destination.exists():
                shutil.copymode(destination, temporary_path)
        for destination, temporary_path in temporary_paths.items():
            temporary_path.replace(destination)
    finally:
        for temporary_path in temporary_paths.values():
            temporary_path.unlink(missing_ok=True)


def replace_file(path: Path, content: bytes) -> None:
    """Write ``content`` to ``path`` atomically."""
    with replace_files() as get_temporary_path:
        get_temporary_path(path).write_bytes(content)
