"""Which methods to offer when the chosen one cannot fit in memory."""

__lazy_modules__ = [
    "gpjax_lite.inference.inducing.collapsed",
    "gpjax_lite.inference.kronecker.method",
    "gpjax_lite.inference.matrix_free.iterative",
    "gpjax_lite.inference.matrix_free.kiss",
    "gpjax_lite.inference.state_space.method",
    "gpjax_lite.inference.vecchia.method",
]

import contextlib

from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.inducing.collapsed import SGPR
from gpjax_lite.inference.kronecker.method import Kronecker
from gpjax_lite.inference.matrix_free.iterative import Iterative
from gpjax_lite.inference.matrix_free.kiss import KISS
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.state_space.method import StateSpace
from gpjax_lite.inference.vecchia.method import Vecchia


def alternatives(model: Model, data: Data) -> str:
    """A sentence that names the methods which accept this model and these data, if any do."""
    candidates = {
        "StateSpace() (exact)": StateSpace(),
        "Kronecker() (exact)": Kronecker(),
        "Vecchia()": Vecchia(),
        "SGPR(inducing)": SGPR(data.x[:1]),
        "KISS(grid_size)": KISS(8),
        "Iterative() (exact, in O(n²) time)": Iterative(),
    }
    suited = []
    for name, method in candidates.items():
        if type(method) is type(model.inference):
            continue
        with contextlib.suppress(ValueError, MemoryError):
            method.resolve(model, data)
            suited.append(name)
    return f" These data suit inference={' or '.join(suited)}." if suited else ""
