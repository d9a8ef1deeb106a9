"""Matrix products that skip, on a CPU, the blocks that symmetry or zeros make needless."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite._typing import Trees
from gpjax_lite.runtime.tuning import tuning

# Derivative rules are traced outside `compiled`, so they ask for full precision themselves.
matmul = functools.partial(jnp.matmul, precision="highest")


@jax.custom_jvp
def outer_sum(columns: Float[Array, "m n"]) -> Float[Array, "m m"]:
    """`columns @ columns.T`, whose derivative takes one product rather than two."""

    def by_halves(rows: Array, halvings: int) -> Array:
        half = len(rows) // 2
        if halvings == 0 or half < tuning().symmetric_block:
            return matmul(rows, rows.T)
        top, bottom = (by_halves(part, halvings - 1) for part in (rows[:half], rows[half:]))
        corner = matmul(rows[half:], rows[:half].T)
        return jnp.block([[top, corner.T], [corner, bottom]])

    return by_halves(columns, 2)


@outer_sum.defjvp
def _outer_sum_jvp(primals: Trees, tangents: Trees) -> Trees:
    half = matmul(tangents[0], primals[0].T)
    return outer_sum(*primals), half + half.T


def lower_times(lower: Float[Array, "m m"], matrix: Float[Array, "m n"]) -> Float[Array, "m n"]:
    """`lower @ matrix`, for a lower triangular matrix."""
    half = len(lower) // 2
    if half < tuning().symmetric_block:
        return matmul(lower, matrix)
    top = matmul(lower[:half, :half], matrix[:half])
    return jnp.concatenate([top, matmul(lower[half:], matrix)])


def squares(columns: Float[Array, "m n"], full: bool) -> Float[Array, " n *n"]:
    """The inner products of all pairs of columns, or of each column with itself."""
    return outer_sum(columns.T) if full else (columns**2).sum(0)
