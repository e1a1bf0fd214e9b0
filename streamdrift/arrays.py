"""NumPy array type aliases, basic array functions, and the decorator that compiles loops with Numba."""

import contextlib
import zlib
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.int64]
type HashArray = NDArray[np.uint64]
type CodeArray = NDArray[np.uint8]
type BoolArray = NDArray[np.bool_]
type AnyArray = NDArray[Any]


def get_read_only_view(array: AnyArray) -> AnyArray:
    """Return a read-only view of ``array``, like an array that Arrow owns.

    Numba compiles separate specializations for writable and read-only arrays, so this saves a compilation.
    """
    view = array.view()
    view.flags.writeable = False
    return view


def find_run_boundaries(values: AnyArray) -> IntArray:
    """Return the start index of each run of equal values, followed by ``len(values)``."""
    is_boundary = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=is_boundary[1:-1])
    return np.flatnonzero(is_boundary)


def jit_compile[Loop: Callable[..., Any]](loop: Loop) -> Loop:
    """Compile ``loop`` with Numba, without fast-math, so that every machine computes the same result.

    Compilation is much faster if the loop allocates no array, and writes into its arguments instead.
    """
    import numba

    # Numba inlines the global constants that a loop reads, but invalidates its cache only when the loop's own
    # file changes. The cache is keyed by the qualified name, so a checksum of the constants is added to that.
    constants = [
        value
        for name in loop.__code__.co_names
        if isinstance(value := loop.__globals__.get(name), int | float)
    ]
    loop.__qualname__ += f"_{zlib.crc32(repr(constants).encode()):08x}"
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(loop)  # type: ignore[call-overload]
    # Without a writable cache directory, as on a read-only root file system, each process recompiles.
    with contextlib.suppress(RuntimeError):
        dispatcher.enable_caching()
        # Numba lets the error of a full disk escape from the first call, and has no setting for that.
        cache = dispatcher._cache
        cache.save_overload = _suppress_os_errors(cache.save_overload)
    return cast(Loop, dispatcher)


def _suppress_os_errors(save_overload: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def try_save_overload(signature: Any, compiled_code: Any) -> None:
        with contextlib.suppress(OSError):
            save_overload(signature, compiled_code)

    return try_save_overload
