"""Cholesky factors that add jitter only when they must, and solves with them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from gpjax_lite._typing import Arrays, Matrix, Scalar, Vector
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.rounding import factorisation_error
from gpjax_lite.runtime.tuning import tuning

_MAX_JITTER = 2e-2  # Rounding cannot explain more: the matrix is not a covariance.


def with_jitter[T](
    attempt: Callable[[Float[Array, ""]], tuple[T, Bool[Array, ""]]], size: int, dtype: DTypeLike
) -> tuple[T, Float[Array, ""]]:
    """Call `attempt(jitter)` with 0, then ever more, until it reports success."""
    zero = jnp.zeros((), dtype)
    least = factorisation_error(size, dtype)
    attempt = jax.jit(attempt)  # Traced once, for its shapes and for the loop.
    shapes = jax.eval_shape(attempt, zero)
    nothing = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)

    def retry(state: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        jitter = state[2]
        return attempt(jitter), jitter, jnp.maximum(10 * jitter, least)

    def failed(state: tuple[Any, Array, Array]) -> Array:
        (_, succeeded), _, following = state
        return ~succeeded & (following <= _MAX_JITTER)

    (result, _), jitter, _ = jax.lax.while_loop(failed, retry, (nothing, zero, zero))
    return result, jitter


def plain_cholesky(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """NaN on failure. The transpose hands LAPACK its own layout without a copy."""
    return jax.lax.linalg.cholesky(matrix.T, symmetrize_input=False)


@jax.custom_jvp
def cholesky(
    matrix: Float[Array, "n n"], scale: Float[Array, "#n"]
) -> tuple[Float[Array, "n n"], Float[Array, ""]]:
    """The lower factor of `matrix + jitter * diag(scale)`, and the jitter; NaN if none helps."""

    def attempt(jitter: Array) -> tuple[Array, Array]:
        factor = plain_cholesky(add_diagonal(matrix, jitter * scale))
        columns = factor.T.ravel()  # Flat, it passes through the loop in LAPACK's layout.
        return columns, jnp.isfinite(columns[-1:]).all()  # Any failure reaches the last entry.

    columns, jitter = with_jitter(attempt, len(matrix), matrix.dtype)
    return columns.reshape(matrix.shape).T, jitter


@cholesky.defjvp
def _cholesky_jvp(primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    factor, jitter = cholesky(*primals)
    rate = _relative_change(functools.partial(solve_lower, factor), jitter, *tangents)
    return (factor, jitter), (matmul(factor, rate), jnp.zeros_like(jitter))


@jax.custom_jvp
def cholesky_with_inverse(matrix: Matrix, scale: Vector) -> tuple[Matrix, Matrix, Scalar]:
    """`cholesky`, with the factor's inverse. Its derivative takes products in place of solves."""
    factor, jitter = cholesky(matrix, scale)
    return factor, invert_lower(factor, halvings=0), jitter


@cholesky_with_inverse.defjvp
def _cholesky_with_inverse_jvp(primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    factor, inverse, jitter = results = cholesky_with_inverse(*primals)
    rate = _relative_change(functools.partial(matmul, inverse), jitter, *tangents)
    return results, (matmul(factor, rate), -matmul(rate, inverse), jnp.zeros_like(jitter))


def _relative_change(
    whiten: Callable[[Matrix], Matrix], jitter: Scalar, d_matrix: Matrix, d_scale: Vector
) -> Matrix:
    """`L⁻¹ dL`, where `whiten` applies `L⁻¹`: the lower half of `L⁻¹ dK L⁻ᵀ`."""
    change = add_diagonal(d_matrix, jitter * d_scale)
    inner = whiten(whiten((change + change.T) / 2).T)
    return inner * add_diagonal(jnp.tril(jnp.ones(inner.shape, inner.dtype)), -0.5)


def log_determinant(factor: Float[Array, "n n"]) -> Float[Array, ""]:
    """Of the matrix that has this Cholesky factor."""
    return 2 * jnp.log(jax.lax.slice(factor.T.ravel(), [0], [factor.size], [len(factor) + 1])).sum()


def add_diagonal(matrix: Float[Array, "... n n"], values: Any) -> Float[Array, "... n n"]:
    values = jnp.asarray(values, matrix.dtype)
    return matrix + jnp.where(jnp.eye(matrix.shape[-1], dtype=bool), values[..., None], 0)


def solve_lower(
    factor: Float[Array, "n n"], rhs: Float[Array, " n *m"], transpose: bool = False
) -> Float[Array, " n *m"]:
    """`factor⁻¹ rhs`, or `factor⁻ᵀ rhs`."""
    return jax.scipy.linalg.solve_triangular(factor, rhs, lower=True, trans=int(transpose))


def invert_lower(factor: Float[Array, "n n"], halvings: int = 3) -> Float[Array, "n n"]:
    """`factor⁻¹`. On a CPU, working by halves skips the zeros and runs as matrix products."""
    half = len(factor) // 2
    if halvings == 0 or half < tuning().inverse_block:
        return solve_lower(factor, jnp.eye(len(factor), dtype=factor.dtype))
    top = invert_lower(factor[:half, :half], halvings - 1)
    bottom = invert_lower(factor[half:, half:], halvings - 1)
    corner = -matmul(bottom, matmul(factor[half:, :half], top))
    return jnp.block([[top, jnp.zeros_like(corner.T)], [corner, bottom]])


def solver(factor: Float[Array, "n n"], columns: int) -> Callable[[Array], Array]:
    """`rhs -> factor⁻¹ rhs`, prepared for about `columns` right-hand sides in all.

    On a CPU, inverting the diagonal blocks turns a large solve into matrix products, which
    XLA runs much faster than LAPACK's substitution.
    """
    if len(factor) < tuning().blocked_solve or columns < 256:
        return lambda rhs: solve_lower(factor, rhs)
    return _by_halves(factor, 2 if len(factor) < 1536 else 3)


def _by_halves(factor: Float[Array, "n n"], halvings: int) -> Callable[[Array], Array]:
    if halvings == 0:
        inverse = invert_lower(factor, halvings=0)
        return lambda rhs: matmul(inverse, rhs)
    half = 16 * math.ceil(len(factor) / 32)
    top, bottom = (_by_halves(factor[s, s], halvings - 1) for s in np.s_[:half, half:])
    corner = factor[half:, :half]

    def solve(rhs: Array) -> Array:
        first = top(rhs[:half])
        return jnp.concatenate([first, bottom(rhs[half:] - matmul(corner, first))])

    return solve
