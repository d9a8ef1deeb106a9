"""Add observations to a posterior."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import in_order, read_data, read_points, read_vector
from gpjax_lite.inference.base import AbstractState
from gpjax_lite.inference.exact import ExactState
from gpjax_lite.model.kernels.base import bind
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import cast, is_concrete


def read_rows(data: Data, x: Any, y: Any, y_std: Any) -> Data | None:
    """Further rows, checked, in the columns and dtype of `data`. None if there are none."""
    points = read_points(x, like=data).x
    if len(points) == 0:
        read_vector(y, "y", 0)
        return None
    new = read_data(in_order(x, data.columns, "x"), y, y_std)
    std = None if new.y_std is None else new.y_std.astype(points.dtype)
    return dataclasses.replace(data, x=points, y=new.y.astype(points.dtype), y_std=std)


def updated(
    gp: Any, data: Data, state: AbstractState, new: Data, in_place: bool
) -> tuple[Any, Data, AbstractState]:
    """The parts of a posterior that has seen `new` too."""
    bind(gp, new)
    if in_place:
        _require_room(data, new)
    elif _is_empty(data):
        return _conditioned(gp, new)
    if not isinstance(state, ExactState):
        return _conditioned(gp, _joined(data, new, in_place)[0])
    if not is_concrete(gp, data, state, new):
        return gp, *_extended_or_refactored(gp, data, state, new, in_place)
    joined, state, holds = _extended(gp, data, state, new, in_place)
    return (gp, joined, state) if holds else _conditioned(gp, joined)


def _conditioned(gp: Any, data: Data) -> tuple[Any, Data, AbstractState]:
    posterior = gp.condition(data.x, data.y, data.y_std)
    return posterior.model, data, posterior.state


def _is_empty(data: Data) -> bool:
    """Whether it is the one unobserved row that stands for no data."""
    if len(data.y) > 1 or not is_concrete(data):
        return False
    return bool(data.missing.all() and not np.any(data.x))


def _require_room(data: Data, new: Data) -> None:
    used = len(np.trim_zeros(~data.missing, "b")) if is_concrete(data.y) else 0
    if len(new.y) > (room := len(data.y) - used):
        raise ValueError(
            f"in_place needs {len(new.y)} unobserved row(s) at the end of the data, and there "
            f"is room for {room}. Condition on data padded with NaN in y, or drop in_place."
        )


def _padded(data: Data, rows: int, with_std: bool) -> Data:
    std = jnp.zeros_like(data.y) if data.y_std is None else data.y_std
    x = jnp.pad(data.x, ((0, rows), (0, 0)), mode="edge")
    y = jnp.pad(data.y, (0, rows), constant_values=np.nan)
    return dataclasses.replace(data, x=x, y=y, y_std=jnp.pad(std, (0, rows)) if with_std else None)


@compiled
def _joined(data: Data, new: Data, in_place: bool) -> tuple[Data, Data, Any]:
    """All the rows; the same shape without the new ones; and where those start."""
    start, rows = len(data.y), len(new.y)
    if in_place:
        start = jnp.where(data.observed, jnp.arange(start) + 1, 0).max()
        # Traced data without room cannot raise, so they give NaN.
        new = jax.tree.map(lambda v: jnp.where(start + rows > len(data.y), np.inf, v), new)
    old = _padded(data, 0 if in_place else rows, new.y_std is not None)
    put = jax.lax.dynamic_update_slice_in_dim
    return jax.tree.map(lambda a, b: put(a, b, start, 0), old, new), old, start


@compiled
def _extended(
    gp: Any, data: Data, state: ExactState, new: Data, in_place: bool
) -> tuple[Data, ExactState, Array]:
    """The joined data, their state, and whether the factor could be extended."""
    joined, old, start = _joined(data, new, in_place)
    new = jax.tree.map(lambda v: jax.lax.dynamic_slice_in_dim(v, start, len(new.y)), joined)
    state = state if in_place else state.padded(len(new.y))
    state = state.filled(cast(gp, data.y.dtype), old, new, start)
    return joined, state, jnp.isfinite(state.evidence.log_determinant)


@compiled
def _extended_or_refactored(
    gp: Any, data: Data, state: ExactState, new: Data, in_place: bool
) -> tuple[Data, ExactState]:
    # Choosing first keeps the NaN of a failed extension out of the derivatives.
    joined, _, holds = _extended(gp, data, state, new, in_place)
    return joined, jax.lax.cond(
        holds,
        lambda: _extended(gp, data, state, new, in_place)[1],
        lambda: cast(gp.inference.condition(cast(gp, data.y.dtype), joined), data.y.dtype),
    )
