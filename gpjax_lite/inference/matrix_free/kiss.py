"""Structured kernel interpolation: the process lives on a grid, and rows interpolate from it."""

import math
import warnings
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from gpjax_lite._typing import Covariance, Inputs, Matrix, Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count
from gpjax_lite.inference.base import Model, observed_kernel, require_gaussian
from gpjax_lite.inference.matrix_free.base import (
    AbstractCovariance,
    AbstractMatrixFree,
    MatrixFreeState,
    in_batches,
)
from gpjax_lite.inference.matrix_free.grid import STENCIL, Circulant, Lattice
from gpjax_lite.inference.matrix_free.preconditioners import (
    Deflation,
    greedy_pivots,
    nystrom_factor,
)
from gpjax_lite.linalg.cg import AbstractSystem, posterior_covariance
from gpjax_lite.linalg.operators import (
    AbstractOperator,
    Chain,
    Dense,
    Diagonal,
    NormalMatrix,
    Sparse,
)
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.sequences import shuffled
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.kernels.coregion import Coregion
from gpjax_lite.model.kernels.derivatives import WithGradients, parts_of
from gpjax_lite.model.kernels.nonstationary import Brownian, Linear, Polynomial
from gpjax_lite.model.kernels.warped import BasisFunctions
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import cast, is_concrete, jvp_with_zeros, stop_gradient

_MOST_COLUMNS = 3
_CANDIDATES = 4096  # Pivots are chosen among this many nodes,
_FACTOR_ENTRIES = 2**25  # and a large grid gets fewer pivots.
_CHECKED, _MOST_LOST = 256, 0.1  # On so many rows, interpolation may lose this share of variance.
_NOT_STATIONARY = (Linear, Polynomial, Brownian, Coregion, BasisFunctions, WithGradients)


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

    prior: Circulant
    information: AbstractOperator  # H = Wᵀ D⁻¹ W
    deflation: Deflation
    tolerance: float = eqx.field(static=True)
    max_iterations: int = eqx.field(static=True)

    @property
    def whitener(self) -> Deflation:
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
        on_grid: Any = self.grid.deflation
        basis = Chain(self.rows, Dense(on_grid.basis.matrix))
        return Chain(Deflation(basis, on_grid.core, on_grid.log_determinant), Diagonal(self.scale))

    @property
    def interpolation(self) -> AbstractOperator:
        return Chain(Diagonal(self.deviation), self.rows)

    def covariance_times(self, v: Matrix) -> Matrix:
        smooth = Chain(self.interpolation, self.grid.prior).times(self.interpolation.transposed(v))
        return smooth + self.deviation[:, None] ** 2 * v

    def predict(
        self, kernel: AbstractKernel, weights: Float[Array, " n"], x: Inputs, full_cov: bool
    ) -> tuple[Float[Array, " m"], Covariance]:
        lattice, on_grid = self.lattice, self.interpolation.transposed(weights[:, None])[:, 0]

        def predict(x: Inputs) -> tuple[Array, Array]:
            cross = lattice.cross(kernel, x)
            prior = (
                lattice.evaluate_matrix(kernel, x)
                if full_cov
                else lattice.evaluate_diagonal(kernel, x)
            )
            return matmul(on_grid, cross), _remaining(self, cross, prior)

        return in_batches(predict, x, 2 ** x.shape[1] * lattice.size, full_cov)


@eqx.filter_custom_jvp
def _remaining(system: InterpolatedCovariance, cross: Matrix, prior: Covariance) -> Covariance:
    return posterior_covariance(system.grid, cross, prior)


@_remaining.def_jvp
def _remaining_jvp(primals: Any, tangents: Any) -> Any:
    """Derivatives solve for vectors of other forms than `W c`, so they work on the rows."""

    def on_rows(system: InterpolatedCovariance, cross: Matrix, prior: Covariance) -> Covariance:
        return posterior_covariance(system, system.interpolation.times(cross), prior)

    return jvp_with_zeros(on_rows, primals, tangents)


class KISSState(MatrixFreeState):
    """It also speaks up when the grid cannot follow the kernel."""

    def check(self) -> None:
        MatrixFreeState.check(self)
        covariance: Any = self.covariance
        if (lost := float(covariance.lost)) > _MOST_LOST:
            warnings.warn(
                f"A grid of shape {covariance.lattice.shape} is too coarse for the kernel, and "
                f"loses {lost:.0%} of its variance. Raise grid_size until a lengthscale spans "
                "several nodes, or use inference=Iterative().",
                stacklevel=3,
            )


def _read_sizes(grid_size: Any) -> int | tuple[int, ...]:
    if np.ndim(grid_size) == 0:
        return read_count(grid_size, "grid_size", STENCIL)
    return tuple(read_count(size, "grid_size", STENCIL) for size in grid_size)


class KISS(AbstractMatrixFree):
    """A stationary kernel on up to three columns, interpolated from a grid, in O(n) time.

    Args:
        grid_size: The nodes along every column, or along each. The grid spans the training inputs.
        rank: The size of the preconditioner.
        probes: How many random vectors estimate the log determinant.
        tolerance: The relative residual at which the solve for the mean stops.
        max_iterations: The limit for each solve.
        key: Varies the probes. Without it they are always the same.
    """

    state_type: ClassVar[type[MatrixFreeState]] = KISSState
    floor_power: ClassVar[float] = 1 / 2  # Its preconditioner is singular without noise.

    grid_size: int | tuple[int, ...] = eqx.field(static=True, converter=_read_sizes)

    def resolve(self, model: Model, data: Data) -> Self:
        require_gaussian(self, model, correlated=True)
        (n, d), kernel = data.x.shape, observed_kernel(model)
        if d > _MOST_COLUMNS:
            raise ValueError(
                f"KISS takes at most {_MOST_COLUMNS} columns, and x has {d}. "
                "Use inference=Iterative() or SGPR(inducing)."
            )
        size = math.prod(self._shape(d))
        entries = size * (6 * self._rank(size) + 6 * 2**d * self.probes)
        entries += n * (4 * STENCIL**d + 12 * self.probes)
        task = f"KISS on {n:,} rows and a grid of shape {self._shape(d)}"
        require_memory(entries, data.y.dtype, task, "Lower grid_size, which is for each column.")
        stationary = not any(isinstance(part, _NOT_STATIONARY) for part in parts_of(kernel))
        if stationary and is_concrete(found := _is_stationary(kernel, data.x)):
            stationary = bool(found)
        if not stationary:
            raise ValueError(
                f"KISS needs a stationary kernel, and {kernel.short_name()} is not one. Use "
                "inference=Iterative() or SGPR(inducing), or move a trend into the mean."
            )
        return self

    def covariance(
        self, kernel: AbstractKernel, x: Inputs, noise: Float[Array, " n"], observed: Array
    ) -> InterpolatedCovariance:
        n, d = x.shape
        limits: Any = {"tolerance": self.tolerance, "max_iterations": self.max_iterations}
        lattice, scale = Lattice.around(x, self._shape(d)), jnp.where(observed, noise**-0.5, 0)
        rows = lattice.interpolation(x, scale)
        banded = (2 * STENCIL - 1) ** d * lattice.size < 2 * STENCIL**d * n
        information = lattice.square(rows) if banded else NormalMatrix(rows)
        factor = self._factor(kernel, lattice, rows)
        measured = information.times(factor)
        deflation = Deflation.of(WeightedColumns(factor, measured), matmul(factor.T, measured))
        prior, some = lattice.circulant(kernel), x[:_CHECKED]
        exact = kernel.evaluate_diagonal(some)
        lost = (exact - lattice.evaluate_diagonal(kernel, some) - noise[:_CHECKED]) / exact
        return InterpolatedCovariance(
            lattice=lattice,
            rows=rows,
            deviation=noise**0.5,
            # A traced kernel cannot be refused in advance.
            scale=jnp.where(_is_stationary(*stop_gradient((kernel, x))), scale, jnp.nan),
            grid=GridSystem(prior=prior, information=information, deflation=deflation, **limits),
            lost=stop_gradient(jnp.mean(lost, where=observed[:_CHECKED])),
            log_determinant=deflation.log_determinant + jnp.log(noise).sum(),
            **limits,
        )

    def _factor(self, kernel: AbstractKernel, lattice: Lattice, rows: Sparse) -> Array:
        """A low-rank factor of the kernel on the grid, at its best where the data are."""
        squares = Sparse(rows.indices, rows.entries**2, rows.width)
        weight = squares.transposed(jnp.ones_like(rows.entries[:1].T))[:, 0]
        rank, nodes = self._rank(lattice.size), lattice.nodes
        chosen = shuffled(weight > 0, self.seed)[: max(_CANDIDATES, 2 * rank)]
        if rank < len(chosen):
            chosen = chosen[
                greedy_pivots(*stop_gradient((kernel, nodes[chosen], weight[chosen])), rank)
            ]
        return nystrom_factor(kernel, nodes, nodes[chosen], jnp.ones(rank, bool))

    def _rank(self, size: int) -> int:
        return min(self.rank, size, max(_FACTOR_ENTRIES // size, 32))

    def _shape(self, columns: int) -> tuple[int, ...]:
        if isinstance(self.grid_size, int):
            return (self.grid_size,) * columns
        if len(self.grid_size) != columns:
            raise ValueError(
                f"grid_size is {self.grid_size}, but x has {columns} column(s). "
                "Give one number, or one per column."
            )
        return self.grid_size


@compiled
def _is_stationary(kernel: AbstractKernel, x: Inputs) -> Bool[Array, ""]:
    """Whether the kernel gives the same at some inputs as at the origin, over many distances."""
    kernel, starts = cast(kernel, x.dtype), x[np.linspace(0, len(x) - 1, 8).astype(int)]
    lags = jnp.ptp(x, axis=0)[None] * 4.0 ** -np.arange(8, dtype=x.dtype)[:, None]
    lags = jnp.vstack([jnp.zeros_like(lags[:1]), lags])

    def compare(start: Array) -> Array:
        ends = start[None] + lags
        at_origin = kernel.evaluate_block(jnp.zeros_like(start)[None], ends - start[None])[0]
        error = jnp.abs(kernel.evaluate_block(start[None], ends)[0] - at_origin)
        return (error > jnp.finfo(x.dtype).eps ** (1 / 4) * at_origin[0]).any()

    return ~jax.vmap(compare)(starts).any()
