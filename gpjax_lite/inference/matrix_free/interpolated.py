"""The covariance of rows that are interpolated from a grid."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gpjax_lite._typing import Covariance, Inputs, Matrix, Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.matrix_free.base import AbstractCovariance, in_batches
from gpjax_lite.inference.matrix_free.grid import Bordered, Lattice
from gpjax_lite.inference.matrix_free.preconditioners import Deflation
from gpjax_lite.inference.matrix_free.resolution import CHECKED, MOST_LOST, signal_lost
from gpjax_lite.inference.state import Prediction
from gpjax_lite.inference.status import Status, unless
from gpjax_lite.linalg.cg import AbstractSystem, posterior_covariance
from gpjax_lite.linalg.operators import AbstractOperator, Chain, Dense, Diagonal, Sparse
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.runtime.trees import jvp_with_zeros


class WeightedColumns(AbstractOperator):
    """A matrix L whose transpose is taken in the inner product of H."""

    matrix: Float[Array, "size r"]
    measured: Float[Array, "size r"]  # H L

    def times(self, v: Matrix) -> Matrix:
        return matmul(self.matrix, v)

    def transposed(self, v: Matrix) -> Matrix:
        return matmul(v.T, self.measured).T


class GridSystem(AbstractSystem):
    """The system for vectors `W c`, in terms of c. Its cost does not depend on n."""

    prior: Bordered
    information: AbstractOperator  # H = Wᵀ D⁻¹ W
    deflation: Deflation[WeightedColumns]
    tolerance: float = eqx.field(static=True)
    max_iterations: int = eqx.field(static=True)

    @property
    def whitener(self) -> Deflation[WeightedColumns]:
        return self.deflation

    def covariance_times(self, v: Matrix) -> Matrix:
        return v + self.prior.times(self.metric(v))

    def metric(self, v: Matrix) -> Matrix:
        return self.information.times(v)


class InterpolatedCovariance(AbstractCovariance):
    """`W K Wᵀ + D`, where K is the kernel on the grid. `V` is `W` with its rows over `√D`."""

    lattice: Lattice
    rows: Sparse  # V
    deviation: Float[Array, " n"]  # √D
    scale: Float[Array, " n"]  # its inverse, and zero in unobserved rows
    grid: GridSystem
    lost: Scalar  # the share of the prior variance that interpolation loses, beyond the noise
    log_determinant: Scalar
    tolerance: float = eqx.field(static=True)
    max_iterations: int = eqx.field(static=True)

    @property
    def whitener(self) -> AbstractOperator:
        on_grid = self.grid.deflation
        basis = Chain(self.rows, Dense(on_grid.basis.matrix))
        return Chain(Deflation(basis, on_grid.core, on_grid.log_determinant), Diagonal(self.scale))

    def diagnose(self, data: Data, order: Int[Array, " n"], solution: Matrix) -> Scalar:
        residual = self.deviation**2 * self.whitener.transposed(solution)[:, 0]
        some = order[:CHECKED]
        signal = signal_lost(self.lattice, data.x[some], residual[:CHECKED], data.observed[some])
        variance = jnp.var(data.masked(data.y), where=data.observed)
        coarse = (self.lost > MOST_LOST) | (signal > MOST_LOST * variance)
        return unless(~coarse, Status.COARSE_GRID)

    @property
    def interpolation(self) -> AbstractOperator:
        return Chain(Diagonal(self.deviation), self.rows)

    def covariance_times(self, v: Matrix) -> Matrix:
        smooth = Chain(self.interpolation, self.grid.prior).times(self.interpolation.transposed(v))
        return smooth + self.deviation[:, None] ** 2 * v

    def predict(
        self, kernel: AbstractKernel, weights: Float[Array, " n"], x: Inputs, full_cov: bool
    ) -> Prediction:
        lattice, on_grid = self.lattice, self.interpolation.transposed(weights[:, None])[:, 0]

        def predict(x: Inputs) -> tuple[Array, Array]:
            cross = lattice.cross(kernel, x)
            prior = (
                lattice.evaluate_matrix(kernel, x)
                if full_cov
                else lattice.evaluate_diagonal(kernel, x)
            )
            return matmul(on_grid, cross), _posterior_covariance(self, cross, prior)

        return in_batches(predict, x, 2 ** x.shape[1] * lattice.size, full_cov)


@eqx.filter_custom_jvp
def _posterior_covariance(
    system: InterpolatedCovariance, cross: Matrix, prior: Covariance
) -> Covariance:
    return posterior_covariance(system.grid, cross, prior)


@_posterior_covariance.def_jvp
def _posterior_covariance_jvp(
    primals: tuple[InterpolatedCovariance, Matrix, Covariance],
    tangents: tuple[InterpolatedCovariance, Matrix, Covariance],
) -> tuple[Covariance, Covariance]:
    """Tangents need not have the form `W c`, so derivatives solve on the rows, not the grid."""

    def on_rows(system: InterpolatedCovariance, cross: Matrix, prior: Covariance) -> Covariance:
        return posterior_covariance(system, system.interpolation.times(cross), prior)

    return jvp_with_zeros(on_rows, primals, tangents)
