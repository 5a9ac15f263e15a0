"""The `kernel` decorator, its disk cache, and array type aliases."""

import logging
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache, NullCache
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Complexes = NDArray[np.complex64]
Ints = NDArray[np.int64]


# Allow reassociation so that loops vectorise, but preserve NaN and infinity semantics.
_FAST_MATH_FLAGS = {"reassoc", "contract", "nsz", "arcp"}


class _CompilationLogger(event.Listener):  # type: ignore[misc]
    """Logs the first kernel compilation, to explain the start-up delay."""

    has_logged = False

    def on_start(self, compile_event: Any) -> None:
        if not self.has_logged and compile_event.data["dispatcher"].__module__.startswith(
            "rtacoustic."
        ):
            self.has_logged = True
            logging.getLogger(__name__).info("Compiling kernels; later runs will start quickly.")

    def on_end(self, compile_event: Any) -> None:
        pass


event.register("numba:compile", _CompilationLogger())


@cache
def _hash_sources(directory: Path) -> bytes:
    return sha256(b"".join(path.read_bytes() for path in sorted(directory.rglob("*.py")))).digest()


class _FaultTolerantCache(FunctionCache):  # type: ignore[misc]
    """A Numba cache in which a truncated file or a full disk only causes recompilation.

    It is keyed on all sources in `dsp` and in the kernel's package, such as `rtacoustic.locate`
    with its subpackages. Numba's own key covers only the kernel's file, so after an upgrade it
    would keep stale code of callees.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        subpackage_depth = max(function.__module__.count(".") - 2, 0)
        package_directory = Path(function.__code__.co_filename).parents[subpackage_depth]
        directories = (package_directory, Path(__file__).parent)
        self._cache_file._source_stamp = tuple(map(_hash_sources, directories))

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except EOFError, OSError, pickle.UnpicklingError:
            self._clear_index()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            super().save_overload(signature, result)
        except EOFError, OSError, pickle.UnpicklingError:
            self._clear_index()  # otherwise the index could point to stale code

    def _clear_index(self) -> None:
        with suppress(OSError):
            self.flush()


def create_disk_cache(function: Callable[..., object]) -> Any:
    """Return a cache like that of Numba's `cache=True`, but tolerant of disk errors."""
    try:
        return _FaultTolerantCache(function)
    except RuntimeError:  # no writable cache directory
        return NullCache()


def kernel[F: Callable[..., object]](function: F) -> F:
    """Compile `function` on first use, cache it on disk, and run it without the GIL.

    A loop vectorises when it indexes 1-D slices by its own counter, as in `row = buffer[channel,
    start:start + n]` and then `row[k]`; indexing `buffer[channel, start + k]` prevents
    vectorisation.
    """
    compiled = numba.njit(
        function, nogil=True, fastmath=_FAST_MATH_FLAGS, error_model="numpy", no_cfunc_wrapper=True
    )
    compiled._cache = create_disk_cache(function)
    return cast(F, compiled)
