"""The last variable of a small Gaussian, regressed on the others.

All of it follows from u, the last row of the inverse Cholesky factor of the covariance K. For
values r, `u · r` is the standardised error of the regression, and its variance is `1 / u[-1]²`.
"""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float

from gpjax_lite._typing import Matrix, Scalar, Trees, Vector
from gpjax_lite.linalg.cholesky import add_diagonal, plain_cholesky, solve_lower
from gpjax_lite.linalg.rounding import factorisation_error
from gpjax_lite.runtime.chunking import KEPT


def masked_block(prior: Matrix, noise: Vector, used: Bool[Array, " m"]) -> Matrix:
    """The covariance, with a row of the identity for each variable that is not used."""
    return add_diagonal(jnp.where(used[:, None] & used[None], prior, 0), jnp.where(used, noise, 1))


def least_noise(prior_variance: Vector, size: int) -> Vector:
    """The noise without which rounding might make a block of this size indefinite."""
    return 2 * factorisation_error(size, prior_variance.dtype) * prior_variance


def last_row(block: Matrix) -> Vector:
    """u."""
    return _solves(block, block[:, :0])[0]


@jax.custom_jvp
def last_terms(block: Matrix, values: Float[Array, "m k"]) -> tuple[Scalar, Float[Array, " k"]]:
    """The log of the regression's variance, and its standardised error for each column."""
    factor = plain_cholesky(block)
    return 2 * jnp.log(factor[-1, -1]), solve_lower(factor, values)[-1]


@last_terms.defjvp
def _last_terms_jvp(primals: Trees, tangents: Trees) -> Trees:
    """With v the others' `K⁻¹ r`, the error z changes by `u · dr - (v + z u / 2)ᵀ dK u`."""
    u, v, z = checkpoint_name(_solves(*primals), KEPT)
    pulled = (tangents[0] * u[None]).sum(1)
    stretch = (u * pulled).sum()
    change = (u[:, None] * tangents[1] - v * pulled[:, None]).sum(0) - z * stretch / 2
    return (-2 * jnp.log(u[-1]), z), (stretch, change)


def _solves(block: Matrix, values: Matrix) -> tuple[Vector, Matrix, Vector]:
    """u, v and z."""
    factor, is_last = plain_cholesky(block), jnp.arange(len(block))[:, None] == len(block) - 1
    white = solve_lower(factor, values)
    both = jnp.column_stack([is_last.astype(block.dtype), jnp.where(is_last, 0, white)])
    solved = solve_lower(factor, both, transpose=True)
    return solved[:, 0], solved[:, 1:], white[-1]
