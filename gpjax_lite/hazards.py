"""Ways in which XLA's CPU runtime hangs, crashes or crawls, and how to keep clear of them."""

import math
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

MOST_MAPS = 45_000  # of the 65,530 that Linux allows a process by default
_FEW_INDICES = 256
_LAPACK = {"cholesky", "triangular_solve", "lu", "eigh", "qr", "svd"}

# A batched LAPACK call blocks one of XLA's threads until others have done its parts. If every
# thread makes such a call, none is left to do them. So programs that have one take turns.
batch_turn = threading.Lock()
# Lowering can fail, rarely, while another thread compiles.
compile_turn = threading.RLock()


def batches_lapack(jaxpr: Jaxpr) -> bool:
    """Whether a program factorises, or solves with, several matrices in one call."""
    calls = (e for e in _equations(jaxpr) if e.primitive.name in _LAPACK)
    return any(_entries(call.invars[0], -2) > 1 for call in calls)


def scatters_much(jaxpr: Jaxpr) -> bool:
    """XLA's earlier code generator turns a scatter into a loop of some microseconds an index."""
    calls = (e for e in _equations(jaxpr) if e.primitive.name.startswith("scatter"))
    return any(_entries(call.invars[1], -1) > _FEW_INDICES for call in calls)


def is_short_of_maps() -> bool:
    """Each program takes hundreds of memory maps, and XLA crashes when there are none left."""
    maps = Path("/proc/self/maps")
    return sys.platform == "linux" and maps.read_bytes().count(b"\n") > MOST_MAPS


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _entries(variable: Any, axes: int) -> int:
    return math.prod(variable.aval.shape[:axes])
