"""Exact inference without the matrix."""

from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite.compilation import frozen
from gpjax_lite.data import Data, read_count
from gpjax_lite.inference.base import Evidence, Model, Scalar, prior_spread, require_gaussian
from gpjax_lite.inference.matrix_free.base import (
    AbstractCovariance,
    AbstractMatrixFree,
    MatrixFreeState,
    Spread,
    in_batches,
)
from gpjax_lite.kernels.base import AbstractKernel, Inputs
from gpjax_lite.linalg.blocks import matmul, require_memory
from gpjax_lite.linalg.conditioning import best_shift
from gpjax_lite.linalg.conjugate import remaining, solve
from gpjax_lite.linalg.operators import Chain, Columns, Dense, Sparse, tiled_product
from gpjax_lite.linalg.products import outer_sum
from gpjax_lite.linalg.whitening import Deflation, earlier_neighbours, local_regression, low_rank


class TiledCovariance(AbstractCovariance):
    """The kernel's own matrix, computed again for each product."""

    kernel: AbstractKernel
    x: Inputs
    noise: Float[Array, " n"]
    local: Sparse
    deflation: Deflation
    log_determinant: Scalar
    tolerance: float = eqx.field(static=True)
    max_iterations: int = eqx.field(static=True)

    @property
    def whitener(self) -> Chain:
        return Chain(self.deflation, self.local)

    def covariance_times(self, v: Columns) -> Columns:
        return tiled_product(self.kernel, self.x, v) + self.noise[:, None] * v

    def predict(
        self, kernel: AbstractKernel, weights: Float[Array, " n"], x: Inputs, full_cov: bool
    ) -> tuple[Float[Array, " m"], Spread]:
        def predict(x: Inputs) -> tuple[Array, Array]:
            cross = kernel.gram(self.x, x)
            prior = prior_spread(kernel, x, full_cov)
            return matmul(weights, cross), remaining(self, cross, prior)

        return in_batches(predict, x, len(self.x), full_cov)


class IterativeState(MatrixFreeState):
    """It solves with the model's own covariance, which every reading of a posterior can use."""

    def solve(self, model: Model, data: Data, rhs: Columns) -> Columns:
        """`K⁻¹ rhs`, and zero in rows that were not observed."""
        solution = solve(self.covariance, rhs[self.order], self.covariance.tolerance)
        return solution[jnp.argsort(self.order)]

    def precisions(self, model: Model, data: Data) -> Float[Array, " n"]:
        """The diagonal of `K⁻¹`, for one solve a row."""
        system, dtype = self.covariance, data.y.dtype

        def some(rows: Array) -> Array:
            units = (self.order[:, None] == rows[None]).astype(dtype)
            return -remaining(system, units, jnp.zeros(len(rows), dtype))

        return in_batches(some, jnp.arange(len(data.y)), len(data.y), full_cov=False)


class Iterative(AbstractMatrixFree):
    """Any kernel, in O(n²) time and O(n) memory.

    Args:
        rank: The size of the preconditioner's low-rank part.
        neighbours: How many other rows it regresses each row on.
        probes: How many random vectors estimate the log determinant.
        tolerance: The relative residual at which the solve for the mean stops.
        max_iterations: The limit for each solve.
        key: Varies the probes and the order of rows. Without it they are always the same.
    """

    state_type: ClassVar[type[MatrixFreeState]] = IterativeState
    training_power: ClassVar[float] = 1 / 3  # Beyond this, the noise of the probes dominates.

    neighbours: int = eqx.field(static=True, default=24, kw_only=True)

    def __check_init__(self) -> None:
        read_count(self.neighbours, "neighbours", least=1)

    def resolve(self, model: Model, data: Data) -> Self:
        require_gaussian(self, model, correlated=True)
        n = len(data.y)
        columns = 6 * min(self.rank, n) + 4 * min(self.neighbours, n) + 12 * self.probes
        advice = "Lower rank, or use inference=SGPR(inducing)."
        require_memory(n * columns, data.y.dtype, f"Iterative inference on {n:,} rows", advice)
        return self

    def covariance(
        self, kernel: AbstractKernel, x: Inputs, noise: Float[Array, " n"], observed: Array
    ) -> TiledCovariance:
        factor = low_rank(kernel, x, x[: self.rank], observed[: self.rank])
        neighbours = earlier_neighbours(*frozen((kernel, x, noise)), min(self.neighbours, len(x)))
        local = local_regression(kernel, x, noise, factor, neighbours)
        diagonal = jnp.where(observed, local.entries[0], 1)
        local = Sparse(local.indices, jnp.where(observed[None], local.entries, 0), local.width)
        basis = local.times(factor)
        deflation = Deflation.of(Dense(basis), outer_sum(basis.T))
        return TiledCovariance(
            kernel=kernel,
            x=x,
            noise=noise,
            local=local,
            deflation=deflation,
            log_determinant=deflation.log_determinant - 2 * jnp.log(diagonal).sum(),
            tolerance=self.tolerance,
            max_iterations=self.max_iterations,
        )

    def screen(self, model: Model, data: Data, state: Columns, shift: bool) -> Evidence:
        """The evidence of the preconditioner, which is close and needs no solve."""
        covariance, _, white, _ = self.whitened(model, data)
        level = best_shift(matmul(white.T, white)) * shift
        quadratic = ((white[:, 0] - level * white[:, 1]) ** 2).sum()
        return Evidence(quadratic, covariance.log_determinant, data.count, shift=level)
