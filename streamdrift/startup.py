"""Process-wide settings for the command line. The Python API does not change its caller's process."""

import atexit
import gc
import os
import sys


class _PandasImportBlocker:
    """A meta path finder that makes ``import pandas`` fail."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def configure_process() -> None:
    """Configure BLAS, the garbage collector and Arrow. Call this before NumPy is imported."""
    # The matrices are small, so more BLAS threads only busy-wait, and their number can change the rounding.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and records allocate many objects with few reference cycles, and exit needs no collection.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)

    import pyarrow as pa

    # Arrow tries to import pandas once, on first use. That costs 0.25 s and 45 MB, and pandas is not needed.
    blocker = _PandasImportBlocker()
    sys.meta_path.insert(0, blocker)
    pa.array([0])
    sys.meta_path.remove(blocker)
