"""Quadrature rules, and the searches in one variable that place them."""

__lazy_modules__ = ["scipy.special"]

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from gpjax_lite._typing import Number, Scalar
from gpjax_lite.linalg.rounding import positive_sqrt
from gpjax_lite.linalg.sequences import sobol_points

Function = Callable[[Scalar], Scalar]

_BULK = np.array([-9, -6, -4, -2.5, -1.25, 0, 1.25, 2.5, 4, 6, 9])  # panel edges, in deviations
_LADDER = 9 * 3.0 ** -np.arange(12)  # distances of further edges from a peak or a step


@functools.cache
def normal_rule(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes of shape `(count, size)` and weights, for `size` independent standard normals."""
    if size > 2:
        nodes = sobol_normals(size, 256)
        return nodes, np.full(len(nodes), 1 / len(nodes))
    nodes, weights = np.polynomial.hermite_e.hermegauss(32 if size == 1 else 16)
    index = np.indices((len(nodes),) * size).reshape(size, -1).T
    return nodes[index], (weights / weights.sum())[index].prod(1)


@functools.cache
def sobol_normals(size: int, count: int) -> np.ndarray:
    """At least `count` mirrored quasi-random points, whose covariance is exactly the identity."""
    half = 2 ** math.ceil(math.log2(max(count / 2, 4 * size)))
    nodes = scipy.special.ndtri(0.5 + (1 - 1e-10) * (sobol_points(half, size) - 0.5))
    nodes = np.linalg.solve(np.linalg.cholesky(nodes.T @ nodes / half), nodes.T).T
    return np.concatenate([nodes, -nodes])


def expectation(function: Callable[[Array], Array], mean: Array, variance: Array) -> Scalar:
    """The mean of a smooth function of independent Gaussians."""
    nodes, weights = (v.astype(mean.dtype) for v in normal_rule(mean.size))
    f = mean[None] + positive_sqrt(variance)[None] * nodes.reshape(-1, *mean.shape)
    return (weights * jax.vmap(function)(f)).sum()


def log_expectation(
    log_function: Function, mean: Scalar, variance: Scalar, feature: Number | None = None
) -> Scalar:
    """`log E[exp(log_function(f))]` for a Gaussian f, however narrow the function is.

    `feature` is the value of f where it peaks or steps, if that is known.
    """
    std, dtype = positive_sqrt(variance), mean.dtype

    def at(z: Array, weight: Number = 1) -> Array:
        return log_function(mean + std * z) - weight * z**2 / 2

    if feature is None:  # The function's own peak, and that of its product with the Gaussian.
        search = jax.vmap(lambda weight: peak(lambda z: at(z, weight), 1e4, dtype))
        features = search(jnp.array([1e-6, 1], dtype))
    else:
        features = jnp.clip((feature - mean) / std, -20, 20)[None]
    z, log_weights = _panels(features)
    values = lowest_for_nan(jax.vmap(at)(z)) + 0 * (mean + std)
    return jax.nn.logsumexp(values + log_weights) - math.log(2 * math.pi) / 2


def gamma_expectation(
    function: Callable[[Array], Array], shape: Scalar, step: Number = 0
) -> Scalar:
    """The mean of `function(log g)`, for a gamma variable g of mean 1. It may jump at `step`."""
    width = jax.lax.stop_gradient(2.5 / jnp.sqrt(shape))
    z, log_weights = _panels(jnp.stack([0 * width, jnp.clip(step / width, -9, 9)]))
    u = jnp.minimum(width * z, 40)
    return (jax.nn.softmax(log_weights + shape * (u - jnp.expm1(u))) * function(u)).sum()


def beta_expectation(
    function: Callable[[Array], Array], a: Scalar, b: Scalar, step: Number = 0
) -> Scalar:
    """The mean of `function(log g - log h)`, for gamma variables of mean 1 and shapes a and b.

    That is the log odds of a beta variable, less `log(a / b)`. The function may jump at `step`.
    """
    sign, small = jnp.where(a <= b, 1, -1).astype(a.dtype), jnp.minimum(a, b)
    width = 2.5 * jnp.sqrt((1 / a + 1 / b) / jnp.minimum(small, 1))
    width = jax.lax.stop_gradient(width)
    z, log_weights = _panels(jnp.stack([0 * width, jnp.clip(sign * step / width, -9, 9)]))
    u = width * z  # With the smaller shape first, its log density does not cancel.
    share, near = small / (a + b), jnp.minimum(u, 80)
    log_density = small * u - (a + b) * (jnp.log1p(share * jnp.expm1(near)) + (u - near))
    return (jax.nn.softmax(log_weights + log_density) * function(sign * u)).sum()


def _panels(features: Float[Array, " k"]) -> tuple[Array, Array]:
    """Gauss-Legendre nodes and log weights, on panels that shrink towards each feature."""
    dtype = features.dtype
    ladder = np.concatenate([-_LADDER, [0], _LADDER]).astype(dtype)
    edges = jnp.concatenate([_BULK.astype(dtype), (features[:, None] + ladder[None]).ravel()])
    edges = jnp.sort(jax.lax.stop_gradient(edges))[:, None]
    nodes, weights = (v[None].astype(dtype) for v in np.polynomial.legendre.leggauss(6))
    half = jnp.diff(edges, axis=0) / 2
    return (edges[:-1] + half * (1 + nodes)).ravel(), jnp.log(half * weights).ravel()


def lowest_for_nan(values: Array) -> Array:
    return jnp.where(jnp.isnan(values), -jnp.inf, values)


def peak(function: Function, reach: float, dtype: DTypeLike) -> Scalar:
    """Where a unimodal function is highest within ±`reach`, by successively finer grids."""
    steps = np.array(sorted(np.linspace(-1, 1, 17), key=abs), dtype)  # A tie keeps the centre.

    def zoom(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        grid = state[0] + state[1] * steps
        values = jax.lax.stop_gradient(jax.vmap(function)(jnp.sinh(grid)))
        return grid[jnp.argmax(lowest_for_nan(values))], state[1] / 8

    start = jnp.zeros((), dtype), jnp.asarray(math.asinh(reach), dtype)
    return jnp.sinh(jax.lax.fori_loop(0, 10, zoom, start)[0])


def invert(cdf: Function, probability: Scalar, centre: Scalar, scale: Scalar) -> Scalar:
    """Where an increasing function reaches `probability`, by bisection."""
    centre, scale = jax.lax.stop_gradient((centre, scale))

    def bisect(excess: Function, _: Array) -> Array:
        def halve(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            t, width = state
            return t - width * jnp.sign(excess(centre + scale * jnp.sinh(t))), width / 2

        start = jnp.zeros_like(centre), jnp.full_like(centre, 16)
        steps = 30 if centre.dtype == jnp.float32 else 42
        return centre + scale * jnp.sinh(jax.lax.fori_loop(0, steps, halve, start)[0])

    def divide(linear: Function, change: Array) -> Array:
        return change / linear(jnp.ones_like(change))

    return jax.lax.custom_root(lambda y: cdf(y) - probability, centre, bisect, divide)
