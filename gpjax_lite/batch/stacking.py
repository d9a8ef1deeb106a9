"""Models whose parameters have a leading axis, with one entry for each dataset."""

import equinox as eqx
import jax
import numpy as np

from gpjax_lite.batch.datasets import Indices
from gpjax_lite.gp.gp import GP
from gpjax_lite.parameters.module import parameters
from gpjax_lite.parameters.spec import Parameter


def stack(gp: GP, count: int) -> GP:
    """Give every value and bound the axis, without copying those that all datasets have alike."""

    def visit(name: str, parameter: Parameter) -> Parameter:
        value, rank = np.asarray(parameter.value), parameter.spec.each_ndim
        if rank is None or value.ndim == rank:
            value = np.broadcast_to(value, (count, *value.shape))
        elif len(value) != count:
            raise ValueError(f"{name} has values for {len(value)} datasets, but there are {count}.")
        # Bounds have the axis already if they come from a fitted batch.
        stacked = rank is not None and any(np.ndim(end) > rank for end in parameter.bounds or ())
        bounds = parameter.bounds and tuple(
            np.broadcast_to(end, value.shape if stacked else (count, *np.shape(end)))
            for end in parameter.bounds
        )
        return Parameter(value, bounds, parameter.spec).replace(each_ndim=None)

    return gp.map_parameters(visit)


def as_each(gp: GP) -> GP:
    """Declare a stacked model's values as `each` would, so that it can start another batch."""

    def visit(_: str, p: Parameter) -> Parameter:
        bounds = p.bounds and tuple(np.broadcast_to(end.T, p.value.T.shape).T for end in p.bounds)
        return Parameter(p.value, bounds, p.spec).replace(each_ndim=p.value.ndim - 1)

    return gp.map_parameters(visit)


def take(gp: GP, indices: Indices | int) -> GP:
    """The entries of a stacked model for one dataset, or for several."""
    gp = gp.map_parameters(lambda _, p: p.replace(each_ndim=None))
    return jax.tree.map(lambda v: np.asarray(v[indices]) if eqx.is_inexact_array(v) else v, gp)


def has_one_covariance(gp: GP, fitted: bool) -> bool:
    """Whether the datasets of a stacked model differ only in their means, and will stay so."""
    others = (p for name, p in parameters(gp).items() if not name.startswith("mean"))
    return all((fitted or p.spec.fixed) and (p.value == p.value[:1]).all() for p in others)
