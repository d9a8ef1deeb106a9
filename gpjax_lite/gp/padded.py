"""Let small exact posteriors of many sizes share a few compiled programs.

The programs see rows that are padded with unobserved ones. The host cuts those off again, which
compiles nothing, so a posterior and its predictions keep the user's own shapes.
"""

import weakref
from collections.abc import Callable

import jax
import numpy as np

from gpjax_lite._typing import CheckedArray
from gpjax_lite.data.dataset import Data, repeat_last
from gpjax_lite.data.padding import shared_size
from gpjax_lite.gp.linearisation import Linearisation
from gpjax_lite.inference.exact import Exact, ExactState
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.smoothers import KernelExpansion
from gpjax_lite.inference.state import AbstractState
from gpjax_lite.runtime.jit import is_tracing
from gpjax_lite.runtime.trees import is_concrete, with_fields

Parts = tuple[AbstractState, Data, Linearisation | None]

_KEPT: dict[int, Parts] = {}  # by the id of a living posterior, which is immutable


def can_pad(model: Model, data: Data, *more: object) -> bool:
    """With several devices, a trip to the host would lose the arrays' placement."""
    return (
        type(model.inference) is Exact
        and shared_size(len(data.y)) is not None
        and jax.device_count() == 1
        and not is_tracing()
        and is_concrete(model, data, more)
    )


def padded_data(data: Data) -> Data:
    return jax.tree.map(np.asarray, data).padded(shared_size(len(data.y)) or len(data.y))


def parts(state: AbstractState, data: Data, fit: Linearisation | None) -> Parts:
    """Those of a posterior, padded."""
    data = jax.device_put(padded_data(data))
    state, fit = resized(state, fit, len(data.y))
    return state, data, fit


def kept_for(owner: object, make: Callable[[], Parts]) -> Parts:
    """What `make` returns, made once for as long as `owner` lives."""
    if id(owner) not in _KEPT:
        _KEPT[id(owner)] = make()
        weakref.finalize(owner, _KEPT.pop, id(owner), None)
    return _KEPT[id(owner)]


def padded_points(values: CheckedArray) -> CheckedArray:
    """Rows of test inputs or of their noise, followed by copies of the last."""
    size = shared_size(len(values)) if len(values) > 1 else None
    return np.asarray(values)[repeat_last(len(values), size)] if size else values


def first_rows[T](prediction: T, count: int) -> T:
    def cut(leaf: CheckedArray) -> CheckedArray:
        return _resized(leaf, count) if np.ndim(leaf) and len(leaf) > count else leaf

    return jax.tree.map(cut, prediction)


def resized(
    state: AbstractState, fit: Linearisation | None, rows: int
) -> tuple[AbstractState, Linearisation | None]:
    """Both, with unobserved rows added at the end or taken from it."""
    assert isinstance(state, ExactState)
    factor, kept = np.eye(rows, dtype=state.factor.dtype), slice(min(rows, len(state.factor)))
    factor[kept, kept] = np.asarray(state.factor)[kept, kept]
    state = with_fields(state, factor=jax.device_put(factor), weights=_resized(state.weights, rows))
    if fit is None:
        return state, None
    solved = _resized(fit.solved, rows)
    weights = None if fit.weights is None else _resized(fit.weights, rows)
    return state, with_fields(fit, weights=weights, solved=solved, smoother=KernelExpansion(solved))


def _resized(array: CheckedArray, rows: int) -> CheckedArray:
    result = np.zeros((rows, *array.shape[1:]), array.dtype)
    result[: len(array)] = np.asarray(array)[:rows]
    return jax.device_put(result)
