"""Where to look for the parameters of a user's mean, which come with no scale of their own."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from gpjax_lite._typing import Scalar, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.model import Model
from gpjax_lite.linalg.gaussian import ridge
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.parameters.module import parameters, with_values
from gpjax_lite.parameters.search_ranges import SearchRange
from gpjax_lite.parameters.spec import Parameter
from gpjax_lite.runtime.trees import cast, select, stop_gradient

_ROWS = 4096  # on which least squares are solved
_STEPS = 40
_MOST_ENTRIES, _MOST_WEIGHTS = 256, 16  # Of a larger mean, only single numbers are solved for.
_FAR = 25.0  # A start whose squared error is this many times the least is moved.


def unscaled_parameters(model: Model, ranged: Collection[str]) -> tuple[list[str], bool]:
    """The trained parameters of the mean that least squares will place, and if those are all."""
    found = {
        name: p
        for name, p in parameters(model).items()
        if name.startswith("mean") and name not in ranged and not p.spec.fixed
    }
    most = _MOST_WEIGHTS if any(p.spec.weight for p in found.values()) else _MOST_ENTRIES
    is_small = sum(np.size(p.value) for p in found.values()) <= most
    names = [k for k, p in found.items() if not p.spec.shared and (is_small or p.value.size == 1)]
    return names, len(names) == len(found)


def least_squares_ranges(model: Model, data: Data, names: list[str]) -> dict[str, SearchRange]:
    """For each name, one start at the least-squares fit that is found from the present value.

    Its step is the change that moves the mean by the size of the residuals. A given value stays the
    first start unless it is so far off that the kernel would end up explaining the difference.
    """
    model, data = stop_gradient((model, data))
    if len(data.y) > _ROWS:
        chosen = np.random.default_rng(0).choice(len(data.y), _ROWS, replace=False)
        data = jax.tree.map(lambda rows: rows[chosen], data)
    declared = {name: parameters(model)[name] for name in names}
    given, unravel = ravel_pytree({name: p.value for name, p in declared.items()})
    lower, upper = (_flat_limits(declared, end).astype(given.dtype) for end in (0, 1))

    def residuals(values: Vector) -> Vector:
        return cast(with_values(model, unravel(values)), data.y.dtype).residual(data)

    def step(_: int, state: tuple[Vector, Scalar]) -> tuple[Vector, Scalar]:
        """One step of Levenberg and Marquardt's method, which goes at most half way to a bound."""
        values, damping = state
        slopes, errors = jax.jacfwd(residuals)(values), residuals(values)
        sizes = jnp.maximum(jnp.linalg.norm(slopes, axis=0), jnp.finfo(values.dtype).tiny)
        change = -ridge(slopes / sizes[None], errors, damping) / sizes
        # A parameter in which the mean is not linear could leap onto a plateau, so it moves little.
        alone = jax.vmap(residuals)(values[None] + jnp.diag(change)) - errors[None]
        curved = jnp.linalg.norm(alone - (slopes * change[None]).T, axis=1)
        reach = jnp.where(values == 0, 1, jnp.abs(values)) / 2
        reach = jnp.where(curved <= sizes * jnp.abs(change) / 2, jnp.inf, reach)
        moved = jnp.clip(
            values + jnp.clip(change, -reach, reach), (values + lower) / 2, (values + upper) / 2
        )
        better = (residuals(moved) ** 2).sum() < (errors**2).sum()
        return select(better, (moved, damping / 10 + epsilon(values.dtype)), (values, damping * 10))

    best, _ = jax.lax.fori_loop(0, _STEPS, step, (given, jnp.full((), 1e-3, given.dtype)))
    # With too few rows, least squares would interpolate them, and show no scale.
    best = jnp.where(data.count > 2 * len(given), best, given)
    before, after = (data.average(residuals(values) ** 2) for values in (given, best))
    error = jnp.sqrt(jnp.maximum(after, 1e-8 * jnp.var(data.masked(data.y), where=data.observed)))
    steps = error / jnp.sqrt(data.average(jax.jacfwd(residuals)(best) ** 2))
    steps = jnp.where((steps > 0) & (steps < jnp.inf), steps, jnp.maximum(jnp.abs(best), 1))
    best, first, steps = map(unravel, (best, jnp.where(before > _FAR * after, best, given), steps))
    return {
        name: _range(p, best[name], steps[name])._replace(first=first[name])
        for name, p in declared.items()
    }


def _flat_limits(declared: dict[str, Parameter], end: int) -> Array:
    limits = {k: jnp.full(jnp.shape(p.value), p.limits[end], float) for k, p in declared.items()}
    return ravel_pytree(limits)[0]


def _range(parameter: Parameter, centre: Array, step: Array) -> SearchRange:
    if not parameter.spec.positive:
        return SearchRange.around(centre, step)
    centre = jnp.where(centre > 0, centre, step)
    return SearchRange.relative(centre, 1.0, 1.0, 1e12)._replace(step=jnp.minimum(step / centre, 1))
