"""Integrals against a Gaussian."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Scalar = Float[Array, ""]

_BULK = np.array([-9, -6, -4, -2.5, -1.25, 0, 1.25, 2.5, 4, 6, 9])
_LADDER = 9 * 3.0 ** -np.arange(11)


@functools.cache
def normal_rule(size: int, points: int = 256) -> tuple[np.ndarray, np.ndarray]:
    """Nodes of shape `(count, size)` and weights, for `size` independent standard normals.

    Gauss-Hermite in one or two dimensions. Beyond, mirrored Sobol points with exact covariance.
    """
    if size <= 2:
        nodes, weights = np.polynomial.hermite_e.hermegauss(32 if size == 1 else 16)
        index = np.indices((len(nodes),) * size).reshape(size, -1).T
        return nodes[index], (weights / weights.sum())[index].prod(1)
    from scipy.stats import qmc  # Slow to import, and seldom needed.

    half = 2 ** math.ceil(math.log2(max(points / 2, 4 * size)))
    nodes = qmc.MultivariateNormalQMC(np.zeros(size), seed=0).random(half)
    nodes = np.linalg.solve(np.linalg.cholesky(nodes.T @ nodes / half), nodes.T).T
    return np.concatenate([nodes, -nodes]), np.full(2 * half, 0.5 / half)


def deviation(variance: Array) -> Array:
    """A square root whose derivative is finite at 0."""
    return jnp.sqrt(jnp.maximum(variance, jnp.finfo(variance.dtype).tiny ** 0.5))


def peak(function: Callable[[Scalar], Scalar], reach: float, dtype: Any) -> Scalar:
    """Where a unimodal function is highest within ±`reach`, by ever finer grids.

    It uses no derivative and has none. NaN counts as lowest.
    """
    grid = np.linspace(-1, 1, 17).astype(dtype)
    grid = jnp.asarray(grid[np.argsort(np.abs(grid), kind="stable")])  # Ties stay put.

    def zoom(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        centre, width = state
        values = jax.vmap(function)(jnp.sinh(centre + width * grid))
        best = jnp.argmax(jnp.where(jnp.isnan(values), -jnp.inf, values))
        return centre + width * grid[best], width / 8

    start = jnp.zeros((), dtype), jnp.asarray(math.asinh(reach), dtype)
    rounds = math.ceil(math.log(1e6 * reach, 8))
    return jax.lax.stop_gradient(jnp.sinh(jax.lax.fori_loop(0, rounds, zoom, start)[0]))


def log_expectation(
    log_function: Callable[[Scalar], Scalar], mean: Scalar, variance: Scalar, *features: Scalar
) -> Scalar:
    """`log E[exp(log_function(f))]` for a Gaussian f, however narrow the function is.

    Gauss-Legendre panels cover the Gaussian, and shrink geometrically towards each of the
    `features`: the values of f where the function peaks or steps. Without any, they are sought.
    """
    std, dtype = deviation(variance), mean.dtype

    def at(z: Array, weight: Any = 1) -> Array:
        return log_function(mean + std * z) - weight * z**2 / 2

    if features:
        centres = jnp.clip((jnp.stack(features) - mean) / std, -12, 12)
    else:  # The function's own peak, and that of its product with the Gaussian.
        search = jax.vmap(lambda weight: peak(lambda z: at(z, weight), 1e4, dtype))
        centres = search(jnp.array([1e-6, 1], dtype))
    ladder = np.concatenate([-_LADDER, [0], _LADDER]).astype(dtype)
    edges = jnp.concatenate([_BULK.astype(dtype), (centres[:, None] + ladder[None]).ravel()])
    edges = jnp.sort(jax.lax.stop_gradient(edges))[:, None]
    nodes, weights = (v[None].astype(dtype) for v in np.polynomial.legendre.leggauss(5))
    half = jnp.diff(edges, axis=0) / 2
    values = jax.vmap(at)((edges[:-1] + half * (1 + nodes)).ravel())
    values = jnp.where(jnp.isnan(values), -jnp.inf, values) + 0 * (mean + std)
    return jax.nn.logsumexp(values + jnp.log(half * weights).ravel()) - math.log(2 * math.pi) / 2
