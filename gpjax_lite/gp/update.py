"""Add observations to a posterior."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gpjax_lite._typing import UserArray
from gpjax_lite.data.conversion import as_points
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import cast_inputs, read_points, read_targets
from gpjax_lite.data.tables import check_alignment
from gpjax_lite.gp.operations import conditioned_state
from gpjax_lite.gp.prepare import prepare
from gpjax_lite.inference.exact import Exact
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.state import AbstractState
from gpjax_lite.model.kernels.base import bind
from gpjax_lite.runtime.errors import NotAGrid
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import cast, is_concrete, with_fields


def read_rows(data: Data, x: UserArray, y: UserArray, y_std: UserArray | None) -> Data | None:
    """Further rows, checked, in the columns and dtype of `data`. None if there are none."""
    check_alignment({"x": x, "y": y, "y_std": y_std})
    given = as_points(x, "x", data.columns)
    if _is_empty(data) and not data.schema.times:  # No row has shown the columns' kinds yet.
        data = with_fields(data, schema=dataclasses.replace(given.schema, names=data.columns))
    points, schema = read_points(given if given.x.shape[1] == data.x.shape[1] else x, like=data)
    if not schema.origins:  # The old rows may have been too few to show that a cast blurs x.
        cast_inputs(given, "x", points.dtype)
    targets, std = read_targets(y, y_std, len(points), points.dtype)
    return with_fields(data, x=points, y=targets, y_std=std, schema=schema) if len(points) else None


def updated(
    model: Model, data: Data, state: AbstractState, new: Data, in_place: bool
) -> tuple[Model, Data, AbstractState]:
    """The parts of a posterior that has seen `new` too."""
    model, data = bind(model, new), with_fields(data, schema=new.schema)
    if in_place:
        _require_room(data, new)
    elif _is_empty(data):
        return _conditioned(model, new)
    if not state.can_extend or model.transform is not None:
        return _conditioned(model, _joined(data, new, in_place)[0])
    if not is_concrete(model, data, state, new):
        return model, *_extended_or_refactored(model, data, state, new, in_place)
    joined, state, succeeded = _extended(model, data, state, new, in_place)
    return (model, joined, state) if succeeded else _conditioned(model, joined)


def _conditioned(model: Model, data: Data) -> tuple[Model, Data, AbstractState]:
    try:
        model = prepare(model, data)
    except NotAGrid:  # The new rows lie off a grid, and `Exact` gives the same results without one.
        model = prepare(with_fields(model, inference=Exact()), data)
    return model, data, conditioned_state(model, data)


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
    return with_fields(data, y_std=std if with_std else None).padded(len(data.y) + rows)


@compiled
def _joined(data: Data, new: Data, in_place: bool) -> tuple[Data, Data, Array]:
    """The joined data, the old data padded to that shape, and the index of the first new row."""
    start, rows = len(data.y), len(new.y)
    if in_place:
        start = jnp.where(data.observed, jnp.arange(start) + 1, 0).max()
        # Traced data without room cannot raise, so they give NaN.
        new = jax.tree.map(lambda v: jnp.where(start + rows > len(data.y), np.inf, v), new)
    old = _padded(data, 0 if in_place else rows, new.y_std is not None)
    put = jax.lax.dynamic_update_slice_in_dim
    return jax.tree.map(lambda a, b: put(a, b, start, 0), old, new), old, jnp.asarray(start)


@compiled
def _extended(
    model: Model, data: Data, state: AbstractState, new: Data, in_place: bool
) -> tuple[Data, AbstractState, Array]:
    """The joined data, their state, and whether the factor could be extended."""
    joined, old, start = _joined(data, new, in_place)
    new = jax.tree.map(lambda v: jax.lax.dynamic_slice_in_dim(v, start, len(new.y)), joined)
    state = state.extend(cast(model, data.y.dtype), old, new, start)
    return joined, state, jnp.isfinite(state.evidence.log_determinant)


@compiled
def _extended_or_refactored(
    model: Model, data: Data, state: AbstractState, new: Data, in_place: bool
) -> tuple[Data, AbstractState]:
    # Extending again inside `cond` keeps the NaN of a failed extension out of the derivatives.
    joined, _, succeeded = _extended(model, data, state, new, in_place)
    return joined, jax.lax.cond(
        succeeded,
        lambda: _extended(model, data, state, new, in_place)[1],
        lambda: conditioned_state(model, joined),
    )
