"""Models whose parameters have a leading axis, with one entry for each dataset.

The weights of a network that is shared or fixed are marked `common`, and have no such axis.
"""

import functools

import jax
import numpy as np
from jaxtyping import PyTree

from gpjax_lite.batch.datasets import Indices
from gpjax_lite.data.labels import Labels, are_positions, find
from gpjax_lite.gp.gp import GP
from gpjax_lite.inference.model import AbstractModel
from gpjax_lite.parameters.module import parameters, with_values
from gpjax_lite.parameters.spec import Parameter
from gpjax_lite.runtime.trees import with_fields


def stack(gp: GP, ids: np.ndarray) -> GP:
    """Give every value and bound the axis, without copying those that all datasets have alike."""
    count, positions = len(ids), functools.cache(functools.partial(_positions, ids))

    def visit(name: str, parameter: Parameter) -> Parameter:
        value, rank = np.asarray(parameter.value), parameter.spec.each_ndim
        labels, rows = parameter.spec.labels, slice(None)
        if _is_common(name, parameter):
            return parameter.without_ids().replace(value, common=True)
        if rank is None or value.ndim == rank:
            value = np.broadcast_to(value, (count, *value.shape))
        else:
            rows = rows if labels is None else positions(labels)
            if len(value[rows]) != count:
                raise ValueError(
                    f"{name} has values for {len(value)} datasets, but there are {count}."
                )
            labels = None
        # Bounds have the axis already if they come from a fitted batch.
        has_axis = rank is not None and any(np.ndim(end) > rank for end in parameter.bounds or ())
        bounds = parameter.bounds and tuple(
            np.broadcast_to(end, value.shape)[rows]
            if has_axis
            else np.broadcast_to(end, (count, *np.shape(end)))
            for end in parameter.bounds
        )
        stacked = Parameter(value[rows], bounds, parameter.spec)
        return stacked.replace(each_ndim=None, labels=labels, common=False)

    return with_fields(gp, schema=None).map_parameters(visit)


def _is_common(name: str, p: Parameter) -> bool:
    """Inducing points are not, since each dataset's method may rearrange them."""
    alike = p.spec.each_ndim in (None, np.ndim(p.value)) and (p.spec.shared or p.spec.fixed)
    return alike and p.spec.weight and not name.startswith("inference.")


def _positions(ids: np.ndarray, labels: Labels) -> Indices | slice:
    """Where each dataset's value is. They pair by position only if one side has no ids."""
    if are_positions(ids) and are_positions(labels.values):
        return slice(None)
    found = find(ids, labels.values)
    if (found >= 0).all():
        return found
    if (found < 0).all() and (are_positions(ids) or are_positions(labels.values)):
        return slice(None)
    raise ValueError(
        f"The model has values by id, and none for {(found < 0).sum():,} of these datasets, such "
        f"as {ids[found < 0].tolist()[0]!r}. Fit those with a model that has no such values."
    )


def as_each(gp: GP, ids: np.ndarray) -> GP:
    """Declare a stacked model's values as `each` would, so that it can start another batch."""
    labels = Labels(ids)

    def visit(_: str, p: Parameter) -> Parameter:
        if p.spec.common:
            return p
        bounds = p.bounds and tuple(np.broadcast_to(end.T, p.value.T.shape).T for end in p.bounds)
        stacked = Parameter(p.value, bounds, p.spec)
        return stacked.replace(each_ndim=p.value.ndim - 1, labels=labels)

    return gp.map_parameters(visit)


def take[T: AbstractModel](gp: T, indices: Indices | int) -> T:
    """The entries of a stacked model for one dataset, or for several."""

    def visit(_: str, p: Parameter) -> Parameter:
        if p.spec.common:
            return p
        bounds = p.bounds and tuple(np.asarray(end[indices]) for end in p.bounds)
        return Parameter(np.asarray(p.value[indices]), bounds, p.spec).without_ids()

    return gp.map_parameters(visit)


def stacked_leaves(gp: GP, within: str = "") -> PyTree:
    """For each leaf, whether it has the axis and belongs to a parameter whose name starts so."""
    own = (p for name, p in parameters(gp).items() if name.startswith(within) and not p.spec.common)
    found = {id(leaf) for p in own for leaf in (p.value, *(p.bounds or ()))}
    return jax.tree.map(lambda leaf: id(leaf) in found, gp)


def without_common[T: AbstractModel](model: T) -> T:
    """The model without what all datasets have alike, so that stacking does not copy that."""
    empty = model.map_parameters(lambda _, p: p.replace(np.zeros(0)) if p.spec.common else p)
    return with_fields(empty, population=None)


def with_common[T: AbstractModel](model: T, source: AbstractModel) -> T:
    """The reverse of `without_common`."""
    values = {name: p.value for name, p in parameters(source).items() if p.spec.common}
    return with_fields(with_values(model, values), population=source.population)


def has_one_covariance(gp: GP, fitted: bool) -> bool:
    """Whether the datasets of a stacked model differ only in their means, and will stay so."""
    others = (p for name, p in parameters(gp).items() if not name.startswith("mean"))
    return all(
        (fitted or p.spec.fixed) and (p.spec.common or (p.value == p.value[:1]).all())
        for p in others
    )
