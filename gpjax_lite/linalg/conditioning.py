"""Conditioning one block of a Gaussian on another, for GPs and finite Gaussians alike."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite.linalg.blocks import matmul, on_cpu
from gpjax_lite.linalg.cholesky import log_determinant, solve_lower
from gpjax_lite.linalg.products import outer_sum

Square = Float[Array, "n n"]


class Solved(NamedTuple):
    """What an observed residual r with covariance K contributes."""

    weights: Float[Array, " n"]  # K⁻¹r
    quadratic: Float[Array, ""]  # rᵀK⁻¹r
    log_determinant: Float[Array, ""]  # log|K|


def solve_observed(factor: Square, residual: Float[Array, " n"]) -> Solved:
    """From the lower Cholesky factor of K."""
    white = solve_lower(factor, residual)
    weights = solve_lower(factor, white, transpose=True)
    return Solved(weights, (white**2).sum(), log_determinant(factor))


def solve_both(factor: Square, rhs: Float[Array, "n *k"]) -> Float[Array, "n *k"]:
    """`K⁻¹ rhs`, from the lower Cholesky factor of K."""
    return solve_lower(factor, solve_lower(factor, rhs), transpose=True)


def conditional(
    prior: Float[Array, "m *m"],
    cross: Float[Array, "n m"],
    white: Float[Array, "n m"],
    weights: Float[Array, " n"],
) -> tuple[Float[Array, " m"], Float[Array, "m *m"]]:
    """The change in some variables' mean, and what is left of their `prior` spread.

    `prior` holds variances or a covariance, `cross` is their covariance with what was observed,
    and `white` is `factor⁻¹ cross`.
    """
    explained = (white**2).sum(0) if prior.ndim == 1 else outer_sum(white.T)
    return matmul(weights, cross), prior - explained


def invert_lower(factor: Square, halvings: int = 3) -> Square:
    """`factor⁻¹`. On a CPU, working by halves skips the zeros and runs as matrix products."""
    half = len(factor) // 2
    if halvings == 0 or half < 192 or not on_cpu():
        return solve_lower(factor, jnp.eye(len(factor), dtype=factor.dtype))
    top = invert_lower(factor[:half, :half], halvings - 1)
    bottom = invert_lower(factor[half:, half:], halvings - 1)
    corner = -matmul(bottom, matmul(factor[half:, :half], top))
    return jnp.block([[top, jnp.zeros_like(corner.T)], [corner, bottom]])


@jax.custom_jvp
def precision(covariance: Square, factor: Square) -> tuple[Square, Float[Array, " n"]]:
    """`covariance⁻¹` and its diagonal, from its `factor`.

    Values come from the factor alone and derivatives from the covariance alone, which costs a
    fraction of differentiating the factor. Whatever is not used is never computed.
    """
    root = invert_lower(factor)
    return matmul(root.T, root), (root**2).sum(0)


@precision.defjvp
def _precision_jvp(primals: Any, tangents: Any) -> Any:
    inverse, diagonal = precision(*primals)
    half = -matmul(inverse, tangents[0])
    return (inverse, diagonal), (matmul(half, inverse), (half * inverse).sum(1))
