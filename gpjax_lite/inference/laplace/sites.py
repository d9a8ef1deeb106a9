"""The Gaussian posterior in which each observation adds a precision W to its latent values.

That is GP regression with noise 1 / W, one latent function at a time. A shift-invariant likelihood
couples them: their common shift is unknown at every row, and integrating it out takes one more
factor.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite._typing import Arrays, Matrix, Scalar
from gpjax_lite.linalg.cholesky import (
    add_diagonal,
    cholesky,
    log_determinant,
    solve_lower,
    solve_many,
)
from gpjax_lite.linalg.gaussian import (
    conditional_covariance,
    precision,
    solve_both,
    with_rounding_error,
)
from gpjax_lite.linalg.products import matmul

LatentValues = Float[Array, "latents n"]
LatentMatrices = Float[Array, "#latents n n"]  # one for each latent function, or one that all share


def map_latents[T](function: Callable[..., T], *arrays: Array) -> T:
    """Map over latent functions. An array of length 1 is shared."""
    axes = tuple(None if len(array) == 1 else 0 for array in arrays)
    arrays = tuple(array[0] if len(array) == 1 else array for array in arrays)
    if 0 in axes:
        return jax.vmap(function, axes)(*arrays)
    return jax.tree.map(lambda result: result[None], function(*arrays))


def site_noise(precisions: LatentValues) -> LatentValues:
    """1 / W, by way of a logarithm: the derivative of a tiny W's reciprocal would overflow."""
    return jnp.exp(-jnp.log(precisions))


class Sites(NamedTuple):
    """The factors of C = K + 1 / W and, if they are coupled, of the sum of their inverses."""

    precisions: LatentValues  # W
    uppers: LatentMatrices  # Lᵀ, which is L in LAPACK's own layout
    coupling: Matrix | None
    log_determinant: Scalar  # log|I + W K|
    jitter: Scalar

    @staticmethod
    def of(covariances: LatentMatrices, precisions: LatentValues, coupled: bool) -> "Sites":
        def factorise(covariance: Matrix, noise: Array) -> Arrays:
            return _factorise(add_diagonal(covariance, noise), jnp.diagonal(covariance))

        uppers, inverses, logs, jitters = map_latents(
            factorise, covariances, site_noise(precisions)
        )
        coupling, total_log = None, logs.sum() + jnp.log(precisions).sum()
        if coupled:
            total = inverses.sum(0)
            coupling, _, more, _ = _factorise(total, jnp.diagonal(total))
            total_log += more - jnp.log(precisions.sum(0)).sum()
        return Sites(precisions, uppers, coupling, total_log, jitters.max())

    @staticmethod
    def blank(covariances: LatentMatrices, precisions: LatentValues, coupled: bool) -> "Sites":
        """Zeros in the shapes that `of` would give, to start a loop."""
        shapes = jax.eval_shape(lambda: Sites.of(covariances, precisions, coupled))
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)

    def solve(self, rhs: LatentValues) -> LatentValues:
        """`(I + W K)⁻¹ rhs`. If coupled, `rhs` must sum to 0 over the latent functions."""
        solved = map_latents(_solve, self.uppers, rhs / self.precisions)
        if self.coupling is None:
            return solved
        return solved - map_latents(_solve, self.uppers, _solve(self.coupling, solved.sum(0))[None])

    def row_precisions(self) -> Float[Array, "n latents latents"]:
        """The precision matrix that each row adds to its own latent values."""
        diagonal = self.precisions.T
        matrices = jax.vmap(jnp.diag)(diagonal)
        if self.coupling is None:
            return matrices
        return (
            matrices - diagonal[:, :, None] * (diagonal / diagonal.sum(1, keepdims=True))[:, None]
        )

    def posterior_covariance(
        self, prior: Float[Array, "#latents m *m"], cross: Float[Array, "#latents n m"]
    ) -> Float[Array, "m latents *m latents"]:
        """The posterior variances or covariances of latent values with this `prior`."""
        joint, identity = prior.ndim == 3, jnp.eye(len(self.uppers), dtype=prior.dtype)
        white = map_latents(lambda upper, k: solve_many(upper.T, k), self.uppers, cross)
        own = map_latents(
            lambda k, w: with_rounding_error(conditional_covariance(k, w), k), prior, white
        )
        covariance = jnp.einsum("ci...,cd->ic...d", own, identity, precision="highest")
        if self.coupling is None:
            return covariance
        solved = map_latents(
            lambda upper, v: solve_lower(upper.T, v, transpose=True), self.uppers, white
        )
        root = jax.vmap(solve_lower, (None, 0))(self.coupling.T, solved)
        pairs = "cni,dnj->icjd" if joint else "cni,dni->icd"
        return covariance + jnp.einsum(pairs, root, root, precision="highest")


def residual_share(covariance: Matrix, precisions: Float[Array, " n"]) -> Float[Array, " n"]:
    """One less each row's leverage: the share of its noise that stays in its residual."""
    noise = site_noise(precisions)
    matrix = add_diagonal(covariance, noise)
    factor, _ = cholesky(*jax.lax.stop_gradient((matrix, jnp.diagonal(covariance))))
    return noise * precision(matrix, factor)[1]


def _solve(upper: Matrix, rhs: Array) -> Array:
    return solve_both(upper.T, rhs)


def _factorise(matrix: Matrix, scale: Array) -> tuple[Matrix, Matrix, Scalar, Scalar]:
    """The upper factor, inverse, log determinant and jitter. What is not used is not computed."""
    factor, jitter = cholesky(matrix, scale)
    constant = jax.lax.stop_gradient(factor)
    inverse, _ = precision(matrix, constant)
    return factor.T, inverse, _log_determinant(matrix, constant), jitter * scale.max()


@jax.custom_jvp
def _log_determinant(matrix: Matrix, factor: Matrix) -> Scalar:
    return log_determinant(factor)


@_log_determinant.defjvp
def _log_determinant_jvp(primals: Arrays, tangents: Arrays) -> tuple[Scalar, Scalar]:
    return _log_determinant(*primals), (precision(*primals)[0] * tangents[0]).sum()


def covariance_times(covariances: LatentMatrices, vectors: LatentValues) -> LatentValues:
    """`K v` for each latent function."""
    return map_latents(matmul, covariances, vectors)
