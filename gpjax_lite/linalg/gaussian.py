"""Conditioning one block of a Gaussian on another, for GPs and finite Gaussians alike."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite._typing import Covariance, Matrix, Number, Trees, Vector
from gpjax_lite.linalg.cholesky import add_diagonal, invert_lower, log_determinant, solve_lower
from gpjax_lite.linalg.products import matmul, squares
from gpjax_lite.linalg.rounding import epsilon


class GaussianSolve(NamedTuple):
    """What an observed residual r with covariance K contributes."""

    weights: Float[Array, " n"]  # K⁻¹r
    quadratic: Float[Array, ""]  # rᵀK⁻¹r
    log_determinant: Float[Array, ""]  # log|K|


def solve_observed(factor: Matrix, residual: Float[Array, " n"]) -> GaussianSolve:
    """From the lower Cholesky factor of K. Stored by rows, its transpose has LAPACK's layout."""
    white = jax.scipy.linalg.solve_triangular(factor.T, residual, trans=1)
    weights = jax.scipy.linalg.solve_triangular(factor.T, white)
    return GaussianSolve(weights, (white**2).sum(), log_determinant(factor.T))


def solve_both(factor: Matrix, rhs: Float[Array, " n *k"]) -> Float[Array, " n *k"]:
    """`K⁻¹ rhs`, from the lower Cholesky factor of K."""
    return solve_lower(factor, solve_lower(factor, rhs), transpose=True)


def conditional(
    prior: Covariance, cross: Matrix, white: Matrix, weights: Vector
) -> tuple[Vector, Covariance]:
    """The change in some variables' mean, and their covariance, given what was observed.

    `cross` is their covariance with the observations, and `white` is `factor⁻¹ cross`.
    """
    return weighted_sum(weights, cross), conditional_covariance(prior, white)


def weighted_sum(weights: Vector, rows: Matrix) -> Vector:
    """`weights @ rows`. The terms nearly cancel, so float32 needs a sum's pairwise order."""
    return (weights[:, None] * rows).sum(0) if rows.dtype == jnp.float32 else matmul(weights, rows)


def with_rounding_error(
    covariance: Covariance, prior: Covariance, squared_terms: Callable[[], Number] = float
) -> Covariance:
    """A covariance that was found by subtracting from `prior`, widened by float32's errors.

    Those are the error of that subtraction, which could otherwise leave no variance at all, and the
    error of the mean, for which `squared_terms` gives the sum of the squares of its terms.
    """
    if covariance.dtype != jnp.float32:
        return covariance
    before, after = (v if v.ndim == 1 else jnp.diagonal(v) for v in (prior, covariance))
    error = 12 * epsilon(jnp.float32) * before + 8 * epsilon(jnp.float32) ** 2 * squared_terms()
    error = jax.lax.stop_gradient(error + jnp.maximum(-after, 0))
    return covariance + error if prior.ndim == 1 else add_diagonal(covariance, error)


def conditional_covariance(
    prior: Covariance, left: Matrix, right: Matrix | None = None
) -> Covariance:
    """`prior - leftᵀ right`, or only its diagonal if `prior` holds variances.

    For `crossᵀ K⁻¹ cross`, pass `cross` and `K⁻¹ cross`, or `factor⁻¹ cross` alone.
    """
    if right is None:
        return prior - squares(left, full=prior.ndim == 2)
    if prior.ndim == 1:
        return prior - (left * right).sum(0)
    explained = matmul(left.T, right)
    return prior - (explained + explained.T) / 2


@jax.custom_jvp
def precision(covariance: Matrix, factor: Matrix) -> tuple[Matrix, Float[Array, " n"]]:
    """`covariance⁻¹` and its diagonal, from its `factor`.

    Values come from the factor alone and derivatives from the covariance alone, which costs a
    fraction of differentiating the factor. Whatever is not used is never computed.
    """
    root = invert_lower(factor)
    return matmul(root.T, root), (root**2).sum(0)


@precision.defjvp
def _precision_jvp(primals: Trees, tangents: Trees) -> Trees:
    inverse, diagonal = precision(*primals)
    half = -matmul(inverse, tangents[0])
    return (inverse, diagonal), (matmul(half, inverse), (half * inverse).sum(1))


def best_intercept(cross: Array, square: Array) -> Array:
    """The constant that best explains a residual r, from `1ᵀK⁻¹r` and `1ᵀK⁻¹1`."""
    return jnp.where(square > 0, cross, 0) / jnp.where(square > 0, square, 1)


def ridge(basis: Float[Array, "n m"], y: Float[Array, " n"], penalty: Number) -> Float[Array, " m"]:
    """Penalised least-squares coefficients, for basis functions of about unit size."""
    return jnp.linalg.solve(add_diagonal(matmul(basis.T, basis), penalty), matmul(y, basis))
