"""Scaled squared distances, accurate whatever offset the inputs carry."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite._typing import Arrays
from gpjax_lite.linalg.products import matmul
from gpjax_lite.runtime.chunking import split_rows

_FEW_COLUMNS = 4  # are written out one by one, which XLA fuses into a single pass
_COLUMNS = 16  # handled at once, so that memory does not grow with their number


def squared_distance(
    x1: Float[Array, "n d"], x2: Float[Array, "m d"], lengthscale: Float[Array, " d"], smooth: bool
) -> Float[Array, "n m"]:
    """Σ ((x1 - x2) / lengthscale)², subtracting first so that nothing cancels.

    `smooth` says that the kernel's derivative in this distance is bounded. Derivatives may then
    be matrix products, whose rounding error a cusp at zero distance would magnify.
    """
    many_columns = x1.shape[1] > (_FEW_COLUMNS if x1.dtype == jnp.float64 else _COLUMNS)
    distance = _with_matmul_derivative if smooth and many_columns else _direct
    return distance(x1, x2, 1 / lengthscale)


def _direct(x1: Array, x2: Array, weight: Array) -> Array:
    def part(a: Array, b: Array, w: Array) -> Array:
        return (((a[:, :, None] - b[:, None, :]) * w[:, None, None]) ** 2).sum(0)

    if 1 < len(weight) <= _FEW_COLUMNS:
        a, b = jax.lax.optimization_barrier((x1.T, x2.T))  # Each column is then contiguous.
        squares = (((a[k, :, None] - b[k, None]) * weight[k]) ** 2 for k in range(len(weight)))
        return functools.reduce(jnp.add, squares)
    if len(weight) <= _COLUMNS:
        return part(x1.T, x2.T, weight)
    count = math.ceil(len(weight) / _COLUMNS)
    groups = [split_rows(v, count, math.ceil(len(weight) / count)) for v in (x1.T, x2.T, weight)]
    add = jax.checkpoint(lambda total, group: (total + part(*group), None), prevent_cse=False)
    return jax.lax.scan(add, jnp.zeros((len(x1), len(x2)), x1.dtype), groups)[0]


_with_matmul_derivative = jax.custom_jvp(_direct)


@_with_matmul_derivative.defjvp
def _matmul_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    def scaled(x1: Array, x2: Array, weight: Array) -> tuple[Array, Array]:
        centre = jax.lax.stop_gradient(x2.mean(0))
        return (x1 - centre) * weight, (x2 - centre) * weight

    (a, b), (da, db) = jax.jvp(scaled, primals, tangents)
    own = (a * da).sum(1)[:, None] + (b * db).sum(1)
    return _with_matmul_derivative(*primals), 2 * (own - matmul(da, b.T) - matmul(a, db.T))
