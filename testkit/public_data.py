"""Locates the public datasets that benchmarks and some tests read. They are not part of the repository."""

import os
from pathlib import Path

_DEFAULT_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
DATA_DIRECTORY = Path(os.environ.get("STREAMDRIFT_DATA", _DEFAULT_DIRECTORY))


def find_dataset(name: str) -> Path | None:
    """Return the path of a dataset's Parquet file, or ``None`` if it does not exist."""
    path = DATA_DIRECTORY / f"{name}.parquet"
    return path if path.exists() else None
