"""Faults in JAX that the library has to avoid. A test shows the need for each."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path

import jax

_SPARE_MAPS = 6000  # enough for the programs of about ten fits


class ProgramCache:
    """The library's jitted functions, whose code is dropped before it can crash the process.

    On a CPU, XLA gives a program several memory maps for each of its kernels. Linux limits the
    maps of a process (`vm.max_map_count`), and XLA aborts on reaching that limit, after some 120
    fits of different models or sizes. The user's own programs are never touched.
    """

    def __init__(self) -> None:
        self._functions: list[Callable[[], None]] = []
        self._maps_after_clearing = 0

    def add[F: jax.stages.Wrapped](self, function: F) -> F:
        self._functions.append(function.clear_cache)  # ty: ignore[missing-attribute]
        return function

    def make_room(self) -> None:
        """Call it before compiling."""
        if sys.platform != "linux":
            return
        # Where the maps are mostly the user's, clearing at once again would gain nothing.
        limit = max(map_limit() - _SPARE_MAPS, self._maps_after_clearing + _SPARE_MAPS // 3)
        if map_count() > limit:
            for clear in self._functions:
                clear()
            self._maps_after_clearing = map_count()


PROGRAMS = ProgramCache()


def map_count() -> int:
    return Path("/proc/self/maps").read_bytes().count(b"\n")


@functools.cache
def map_limit() -> int:
    setting = Path("/proc/sys/vm/max_map_count")
    return int(setting.read_text()) if setting.exists() else 65_530  # Sandboxes may hide it.
