"""Cholesky factors that add jitter only when they must, and solves with them."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float

from gpjax_lite._typing import Arrays, Matrix, Scalar, Trees, Vector
from gpjax_lite.linalg.products import matmul, outer_sum
from gpjax_lite.linalg.rounding import factorisation_error
from gpjax_lite.runtime.tuning import tuning

_MAX_JITTER = 2e-2  # Rounding cannot explain more: the matrix is not a covariance.


def with_jitter[T](
    attempt: Callable[[Float[Array, ""]], tuple[T, Bool[Array, ""]]], size: int, dtype: DTypeLike
) -> tuple[T, Float[Array, ""]]:
    """Call `attempt(jitter)` with 0, then ever more, until it reports that it is done."""
    zero = jnp.zeros((), dtype)
    least = factorisation_error(size, dtype)
    attempt = jax.jit(attempt)  # Traced once, for its shapes and for the loop.
    shapes = jax.eval_shape(attempt, zero)
    nothing = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)

    def retry(state: tuple[tuple[T, Array], Array, Array]) -> tuple[tuple[T, Array], Array, Array]:
        jitter = state[2]
        return attempt(jitter), jitter, jnp.maximum(10 * jitter, least)

    def failed(state: tuple[tuple[T, Array], Array, Array]) -> Array:
        (_, succeeded), _, following = state
        return ~succeeded & (following <= _MAX_JITTER)

    (result, _), jitter, _ = jax.lax.while_loop(failed, retry, (nothing, zero, zero))
    return result, jitter


def plain_cholesky(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """On failure, its last entry is NaN. A large one goes by halves, mostly in matrix products."""
    block = max(tuning().cholesky_block, len(matrix) // 5)

    def by_halves(matrix: Array) -> Array:
        if len(matrix) < 2 * block:  # The transpose hands LAPACK its own layout without a copy.
            return jax.lax.linalg.cholesky(matrix.T, symmetrize_input=False)
        half = 16 * math.ceil(len(matrix) / 32)
        top = by_halves(matrix[:half, :half])
        corner = solve_many(top, matrix[:half, half:])
        bottom = by_halves(matrix[half:, half:] - outer_sum(corner.T))
        return jnp.block([[top, jnp.zeros_like(corner)], [corner.T, bottom]])

    return by_halves(matrix)


@jax.custom_jvp
def cholesky(
    matrix: Float[Array, "n n"], scale: Float[Array, "#n"]
) -> tuple[Float[Array, "n n"], Float[Array, ""]]:
    """The lower factor of `matrix + jitter * diag(scale)`, and the jitter; NaN if none helps."""

    def attempt(jitter: Array) -> tuple[Array, Array]:
        factor = plain_cholesky(add_diagonal(matrix, jitter * scale))
        columns = factor.T.ravel()  # Flat, it passes through the loop in LAPACK's layout.
        # Any failure reaches the last entry. No jitter mends a NaN, and in a batch each further
        # attempt would factorise every matrix again.
        return columns, jnp.isfinite(columns[-1:]).all() | jnp.isnan(matrix[:1, :1]).any()

    columns, jitter = with_jitter(attempt, len(matrix), matrix.dtype)
    return columns.reshape(matrix.shape).T, jitter


@cholesky.defjvp
def _cholesky_jvp(primals: Arrays, tangents: Arrays) -> Trees:
    factor, jitter = cholesky(*primals)
    rate = _relative_change(functools.partial(solve_lower, factor), jitter, *tangents)
    return (factor, jitter), (matmul(factor, rate), jnp.zeros_like(jitter))


def cholesky_of(build: Callable[[Scalar], Matrix], like: Matrix) -> tuple[Matrix, Scalar]:
    """`cholesky`, for a matrix that is built anew for each jitter, so that it need not be kept.

    It has no derivative. `as_factor` gives it one.
    """

    def attempt(jitter: Array) -> tuple[Array, Array]:
        factor = plain_cholesky(build(jitter))
        # Flat, it has the result's layout within the loop, so it needs no copy afterwards.
        return factor.ravel(), jnp.isfinite(factor[-1, -1])

    rows, jitter = with_jitter(attempt, len(like), like.dtype)
    return rows.reshape(like.shape), jitter


@jax.custom_jvp
def as_factor(matrix: Matrix, scale: Vector, factor: Matrix, jitter: Scalar) -> Matrix:
    """`factor`, with the derivatives of `cholesky(matrix, scale)`. Only those need the matrix."""
    return factor


@as_factor.defjvp
def _as_factor_jvp(primals: Arrays, tangents: Arrays) -> Trees:
    factor = as_factor(*primals)
    rate = _relative_change(functools.partial(solve_lower, factor), primals[3], *tangents[:2])
    return factor, matmul(factor, rate)


@jax.custom_jvp
def cholesky_with_inverse(matrix: Matrix, scale: Vector) -> tuple[Matrix, Matrix, Scalar]:
    """`cholesky`, with the factor's inverse. Its derivative takes products in place of solves."""
    factor, jitter = cholesky(matrix, scale)
    return factor, invert_lower(factor), jitter


@cholesky_with_inverse.defjvp
def _cholesky_with_inverse_jvp(primals: Arrays, tangents: Arrays) -> Trees:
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


def add_diagonal(matrix: Float[Array, "... n n"], values: ArrayLike) -> Float[Array, "... n n"]:
    values = jnp.broadcast_to(jnp.asarray(values, matrix.dtype), matrix.shape[:-1])
    diagonal = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=bool), matrix.shape)
    return matrix + jnp.where(diagonal, values[..., None], 0)


def solve_lower(
    factor: Float[Array, "n n"], rhs: Float[Array, " n *m"], transpose: bool = False
) -> Float[Array, " n *m"]:
    """`factor⁻¹ rhs`, or `factor⁻ᵀ rhs`."""
    return jax.scipy.linalg.solve_triangular(factor, rhs, lower=True, trans=int(transpose))


def solve_many(factor: Float[Array, "n n"], rhs: Float[Array, "n m"]) -> Float[Array, "n m"]:
    """`factor⁻¹ rhs` by blocks, so that most of the work is matrix products.

    The diagonal blocks are solved by substitution. A product with their inverses would be quicker,
    but loses every digit of a small posterior variance.
    """
    block = max(tuning().solve_block, len(factor) // 8)

    def by_halves(factor: Array, rhs: Array) -> Array:
        if min(len(factor) // 2, rhs.shape[1]) < block:
            # In LAPACK's layout these rows are columns, so solving from the right copies nothing.
            return jax.lax.linalg.triangular_solve(factor, rhs.T, lower=True, transpose_a=True).T
        half = 16 * math.ceil(len(factor) / 32)
        first = by_halves(factor[:half, :half], rhs[:half])
        rest = rhs[half:] - matmul(factor[half:, :half], first)
        return jnp.concatenate([first, by_halves(factor[half:, half:], rest)])

    return by_halves(factor, rhs)


def invert_lower(factor: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """`factor⁻¹`, by halves, which skips the zeros.

    The corner is solved for. As a product of the halves' inverses, its error would grow with the
    square of the condition number, and ruin the gradient for data without noise.
    """
    half = len(factor) // 2
    if half < tuning().inverse_block:
        return solve_lower(factor, jnp.eye(len(factor), dtype=factor.dtype))
    top, bottom = invert_lower(factor[:half, :half]), invert_lower(factor[half:, half:])
    corner = -solve_many(factor[half:, half:], matmul(factor[half:, :half], top))
    return jnp.block([[top, jnp.zeros_like(corner.T)], [corner, bottom]])
