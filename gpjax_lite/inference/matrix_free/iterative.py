"""Exact inference without the matrix."""

import math
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite._typing import Arrays, Inputs, Matrix, Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count
from gpjax_lite.inference.base import Stage
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.matrix_free.base import (
    AbstractCovariance,
    AbstractMatrixFree,
    AbstractMatrixFreeState,
    in_batches,
)
from gpjax_lite.inference.matrix_free.preconditioners import (
    Deflation,
    earlier_neighbours,
    nystrom_factor,
    vecchia_factor,
)
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.smoothers import AbstractSmoother, KernelExpansion
from gpjax_lite.inference.solver_state import AbstractSolverState
from gpjax_lite.inference.state import AbstractProjectionState, Prediction
from gpjax_lite.inference.vecchia.method import Vecchia
from gpjax_lite.linalg.cg import posterior_covariance, solve
from gpjax_lite.linalg.gaussian import best_intercept, weighted_sum, with_rounding_error
from gpjax_lite.linalg.operators import Chain, Dense, Sparse
from gpjax_lite.linalg.products import matmul, outer_sum
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.runtime.chunking import split_rows
from gpjax_lite.runtime.devices import devices, over_devices
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import stop_gradient
from gpjax_lite.runtime.tuning import tuning

_FIRST_ROWS = 10_000  # the most on which `Vecchia` begins a fit


class TiledCovariance(AbstractCovariance):
    """The kernel's own matrix, computed again for each product."""

    kernel: AbstractKernel
    x: Inputs
    noise: Float[Array, " n"]
    local: Sparse  # the Vecchia factor of the preconditioner
    deflation: Deflation[Dense]
    log_determinant: Scalar
    tolerance: float = eqx.field(static=True)
    max_iterations: int = eqx.field(static=True)

    @property
    def whitener(self) -> Chain:
        return Chain(self.deflation, self.local)

    def covariance_times(self, v: Matrix) -> Matrix:
        return tiled_product(self.kernel, self.x, v) + self.noise[:, None] * v

    def predict(
        self, kernel: AbstractKernel, weights: Float[Array, " n"], x: Inputs, full_cov: bool
    ) -> Prediction:
        def predict(x: Inputs) -> tuple[Array, Array]:
            cross = kernel.evaluate_matrix(self.x, x)
            prior = kernel.evaluate_covariance(x, full_cov)
            left, terms = posterior_covariance(self, cross, prior), weights[:, None] * cross
            widened = with_rounding_error(left, prior, lambda: (terms**2).sum(0))
            return weighted_sum(weights, cross), widened

        return in_batches(predict, x, len(self.x), full_cov)


class IterativeState(
    AbstractMatrixFreeState[TiledCovariance], AbstractProjectionState, AbstractSolverState
):
    """The state of `Iterative`, whose solves are with the model's own covariance."""

    def solve(self, model: Model, data: Data, rhs: Matrix) -> Matrix:
        """`K⁻¹ rhs`, and zero in rows that were not observed."""
        solution = solve(self.covariance, rhs[self.order], self.covariance.tolerance)
        return solution[jnp.argsort(self.order)]

    def smooth(self, model: Model, data: Data, targets: Matrix) -> tuple[AbstractSmoother, Matrix]:
        solved = self.solve(model, data, targets)
        return KernelExpansion(solved), solved

    def inverse_diagonal(self, model: Model, data: Data) -> Float[Array, " n"]:
        """The diagonal of `K⁻¹`, at the cost of one solve for each row."""
        system, dtype = self.covariance, data.y.dtype

        def some(rows: Array) -> Array:
            units = (self.order[:, None] == rows[None]).astype(dtype)
            return -posterior_covariance(system, units, jnp.zeros(len(rows), dtype))

        return in_batches(some, jnp.arange(len(data.y)), len(data.y), full_cov=False)


class Iterative(AbstractMatrixFree):
    """Preconditioned conjugate gradients: any kernel, in O(n²) time and O(n) memory.

    Args:
        rank: The size of the preconditioner's low-rank part.
        neighbours: How many other rows it regresses each row on.
        probes: How many random vectors estimate the log determinant.
        tolerance: The relative residual at which the solve for the mean stops.
        max_iterations: The limit for each solve.
        key: Varies the probes and the order of rows. Without it they are always the same.

    Raises:
        ValueError: If `probes` is below 2.

    References:
        Gardner et al. (2018), "GPyTorch: blackbox matrix-matrix Gaussian process inference with GPU
            acceleration".
        Ubaru, Chen and Saad (2017), "Fast estimation of tr(f(A)) via stochastic Lanczos
            quadrature".
    """

    state_type: ClassVar[type[AbstractMatrixFreeState]] = IterativeState
    training_power: ClassVar[float] = 1 / 3  # The probes' noise hides any tighter solve.

    neighbours: int = eqx.field(static=True, default=24, kw_only=True)

    def __check_init__(self) -> None:
        read_count(self.neighbours, "neighbours", least=1)

    def resolve(self, model: Model, data: Data) -> Self:
        model.require_gaussian()
        n, neighbours = len(data.y), min(self.neighbours, len(data.y))
        columns = 6 * min(self.rank, n) + 4 * neighbours + 12 * self.probes
        columns += neighbours * (neighbours + min(self.rank, n)) // 16
        advice = "Lower rank, neighbours or probes, or use inference=SGPR(inducing)."
        require_memory(n * columns, data.y.dtype, f"Iterative inference on {n:,} rows", advice)
        return self

    def first_stage(self, model: Model, data: Data) -> Stage | None:
        rows = int(np.sum(~data.missing))
        return Stage(Vecchia(), min(rows, _FIRST_ROWS)) if rows > _FIRST_ROWS // 4 else None

    def covariance(
        self, kernel: AbstractKernel, x: Inputs, noise: Float[Array, " n"], observed: Array
    ) -> TiledCovariance:
        factor = nystrom_factor(kernel, x, x[: self.rank], observed[: self.rank])
        neighbours = earlier_neighbours(
            *stop_gradient((kernel, x, noise)), min(self.neighbours, len(x))
        )
        # With less noise than this, rounding would swamp the identity in the deflation's I + UᵀU.
        least = 48 * epsilon(x.dtype) * jax.lax.stop_gradient((factor**2).sum())
        local = vecchia_factor(kernel, x, jnp.maximum(noise, least), factor, neighbours)
        diagonal = jnp.where(observed, local.entries[-1], 1)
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

    def screen(self, model: Model, data: Data, guess: Matrix, profile_mean: bool) -> Evidence:
        """The evidence of the preconditioner, which is close and needs no solve."""
        covariance, _, white, _ = self.whitened(model, data)
        intercept = best_intercept(*matmul(white[:, 1], white)) * profile_mean
        quadratic = ((white[:, 0] - intercept * white[:, 1]) ** 2).sum()
        return Evidence(quadratic, covariance.log_determinant, data.count, intercept=intercept)


def tiled_product(kernel: AbstractKernel, x: Float[Array, "n d"], v: Matrix) -> Matrix:
    """`kernel.evaluate_matrix(x, x) @ v`, one tile at a time, in derivatives too.

    Block i is paired with block i + k, cyclically, for k up to half their number. Each tile then
    serves for its transpose as well, and the devices get equal shares of the rows.
    """
    n, shares = len(x), len(devices())
    count = shares * math.ceil(n / tuning().product_tile / shares)
    size = math.ceil(n / count)
    x, v = split_rows(x, count, size, mode="edge"), split_rows(v, count, size)

    def products(kernel: AbstractKernel, blocks: Arrays) -> tuple[Array, Array]:
        def both_ways(block: Arrays) -> tuple[Array, Array]:
            x1, v1, x2, v2 = block
            tile = kernel.evaluate_block(x1, x2)
            return matmul(tile, v2), matmul(v1.T, tile).T

        return jax.lax.map(jax.checkpoint(both_ways, prevent_cse=False), blocks)

    def add(total: Array, k: Array) -> tuple[Array, None]:
        others = (jnp.roll(blocks, -k, axis=0) for blocks in (x, v))
        own, theirs = over_devices(products, kernel, (x, v, *others))
        repeated = (k == 0) | (2 * k == count)
        return total + (own + jnp.roll(theirs, k, axis=0)) * jnp.where(repeated, 0.5, 1), None

    step = jax.checkpoint(add, prevent_cse=False)
    total, _ = jax.lax.scan(step, jnp.zeros_like(v), np.arange(count // 2 + 1))
    return total.reshape(count * size, v.shape[-1])[:n]
