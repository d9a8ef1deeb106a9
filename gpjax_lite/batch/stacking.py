"""Models whose parameters have a leading axis, with one entry for each dataset."""

import functools

import equinox as eqx
import jax
import numpy as np

from gpjax_lite.batch.datasets import Indices
from gpjax_lite.data.labels import Labels, are_positions, find
from gpjax_lite.gp.gp import GP
from gpjax_lite.parameters.module import parameters
from gpjax_lite.parameters.spec import Parameter
from gpjax_lite.runtime.trees import with_fields


def stack(gp: GP, ids: np.ndarray) -> GP:
    """Give every value and bound the axis, without copying those that all datasets have alike."""
    count, positions = len(ids), functools.cache(functools.partial(_positions, ids))

    def visit(name: str, parameter: Parameter) -> Parameter:
        value, rank = np.asarray(parameter.value), parameter.spec.each_ndim
        labels, rows = parameter.spec.labels, slice(None)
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
        stacked = rank is not None and any(np.ndim(end) > rank for end in parameter.bounds or ())
        bounds = parameter.bounds and tuple(
            np.broadcast_to(end, value.shape)[rows]
            if stacked
            else np.broadcast_to(end, (count, *np.shape(end)))
            for end in parameter.bounds
        )
        return Parameter(value[rows], bounds, parameter.spec).replace(each_ndim=None, labels=labels)

    return with_fields(gp, schema=None).map_parameters(visit)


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
        bounds = p.bounds and tuple(np.broadcast_to(end.T, p.value.T.shape).T for end in p.bounds)
        stacked = Parameter(p.value, bounds, p.spec)
        return stacked.replace(each_ndim=p.value.ndim - 1, labels=labels)

    return gp.map_parameters(visit)


def take(gp: GP, indices: Indices | int) -> GP:
    """The entries of a stacked model for one dataset, or for several."""
    gp = gp.map_parameters(lambda _, p: p.without_ids())
    return jax.tree.map(lambda v: np.asarray(v[indices]) if eqx.is_inexact_array(v) else v, gp)


def has_one_covariance(gp: GP, fitted: bool) -> bool:
    """Whether the datasets of a stacked model differ only in their means, and will stay so."""
    others = (p for name, p in parameters(gp).items() if not name.startswith("mean"))
    return all((fitted or p.spec.fixed) and (p.value == p.value[:1]).all() for p in others)
