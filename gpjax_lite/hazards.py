"""Ways in which XLA's CPU runtime hangs or crashes, and how to keep clear of them."""

import sys
import threading
from pathlib import Path

from jax.extend.core import Jaxpr, jaxprs_in_params

MOST_MAPS = 45_000  # of the 65,530 that Linux allows a process by default
_LAPACK = {"cholesky", "triangular_solve", "lu", "eigh", "qr", "svd"}

# A batched LAPACK call blocks one of XLA's threads until others have done its parts. If every
# thread makes such a call, none is left to do them. So programs that have one take turns.
batch_turn = threading.Lock()
# Lowering can fail, rarely, while another thread compiles.
compile_turn = threading.RLock()


def batches_lapack(jaxpr: Jaxpr) -> bool:
    """Whether a program factorises, or solves with, several matrices in one call."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in _LAPACK:
            if any(size > 1 for size in getattr(equation.invars[0].aval, "shape", ())[:-2]):
                return True
        elif any(map(batches_lapack, jaxprs_in_params(equation.params))):
            return True
    return False


def is_short_of_maps() -> bool:
    """Each program takes hundreds of memory maps, and XLA crashes when there are none left."""
    maps = Path("/proc/self/maps")
    return sys.platform == "linux" and maps.read_bytes().count(b"\n") > MOST_MAPS
