"""Conditioning one block of a Gaussian on another, for GPs and finite Gaussians alike."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite._typing import Matrix
from gpjax_lite.linalg.cholesky import add_diagonal, invert_lower, log_determinant, solve_lower
from gpjax_lite.linalg.products import matmul, squares


class GaussianSolve(NamedTuple):
    """What an observed residual r with covariance K contributes."""

    weights: Float[Array, " n"]  # K⁻¹r
    quadratic: Float[Array, ""]  # rᵀK⁻¹r
    log_determinant: Float[Array, ""]  # log|K|


def solve_observed(factor: Matrix, residual: Float[Array, " n"]) -> GaussianSolve:
    """From the lower Cholesky factor of K."""
    white = solve_lower(factor, residual)
    weights = solve_lower(factor, white, transpose=True)
    return GaussianSolve(weights, (white**2).sum(), log_determinant(factor))


def solve_both(factor: Matrix, rhs: Float[Array, " n *k"]) -> Float[Array, " n *k"]:
    """`K⁻¹ rhs`, from the lower Cholesky factor of K."""
    return solve_lower(factor, solve_lower(factor, rhs), transpose=True)


def conditional(
    prior: Float[Array, " m *m"],
    cross: Float[Array, "n m"],
    white: Float[Array, "n m"],
    weights: Float[Array, " n"],
) -> tuple[Float[Array, " m"], Float[Array, " m *m"]]:
    """The change in some variables' mean, and what is left of their `prior` spread.

    `prior` holds variances or a covariance, `cross` is their covariance with what was observed,
    and `white` is `factor⁻¹ cross`.
    """
    return matmul(weights, cross), prior - squares(white, full=prior.ndim == 2)


@jax.custom_jvp
def precision(covariance: Matrix, factor: Matrix) -> tuple[Matrix, Float[Array, " n"]]:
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


def best_intercept(form: Float[Array, "2 2"]) -> Float[Array, ""]:
    """The constant that best explains a residual, from `TᵀK⁻¹T` for the residual and ones."""
    known = form[1, 1] > 0
    return jnp.where(known, form[0, 1], 0) / jnp.where(known, form[1, 1], 1)


def ridge(basis: Float[Array, "n m"], y: Float[Array, " n"], penalty: float) -> Float[Array, " m"]:
    """Penalised least-squares coefficients, for basis functions of about unit size."""
    return jnp.linalg.solve(add_diagonal(matmul(basis.T, basis), penalty), matmul(y, basis))
