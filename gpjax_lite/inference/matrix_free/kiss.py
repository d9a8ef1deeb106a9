"""Structured kernel interpolation: the process lives on a grid, and rows interpolate from it."""

import math
from collections.abc import Sequence
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from gpjax_lite._typing import Inputs
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count
from gpjax_lite.inference.matrix_free.base import (
    AbstractMatrixFree,
    AbstractMatrixFreeState,
)
from gpjax_lite.inference.matrix_free.grid import STENCIL, Lattice
from gpjax_lite.inference.matrix_free.interpolated import (
    GridSystem,
    InterpolatedCovariance,
    WeightedColumns,
)
from gpjax_lite.inference.matrix_free.preconditioners import (
    Deflation,
    greedy_pivots,
    nystrom_factor,
)
from gpjax_lite.inference.matrix_free.resolution import CHECKED, prior_lost
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.state import AbstractState, Prediction
from gpjax_lite.linalg.operators import (
    NormalMatrix,
    Sparse,
)
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.linalg.sequences import shuffled
from gpjax_lite.model.kernels.base import AbstractKernel, nested_kernels
from gpjax_lite.runtime.errors import Unsupported
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import cast, is_concrete, stop_gradient

_MOST_COLUMNS = 3
_CANDIDATES = 4096  # the number of nodes among which pivots are chosen
_FACTOR_ENTRIES = 2**25  # the size of the low-rank factor, which limits its rank on a large grid


class KISSState(AbstractMatrixFreeState[InterpolatedCovariance]):
    """The state of `KISS`, whose solves are with the interpolated covariance."""

    def predict_related(
        self, model: Model, other: Model, data: Data, x: Inputs, full_cov: bool
    ) -> Prediction:
        return self.predict(other, data, x, full_cov)

    def support_points(self, data: Data) -> Inputs:
        lattice = self.covariance.lattice
        nodes = lattice.nodes + (lattice.origin - lattice.step)[None]
        return min(AbstractState.support_points(self, data), nodes, key=len)


def _read_sizes(grid_size: int | Sequence[int]) -> int | tuple[int, ...]:
    if np.ndim(grid_size) == 0:
        return read_count(grid_size, "grid_size", STENCIL)
    return tuple(read_count(size, "grid_size", STENCIL) for size in np.array(grid_size, object))


class KISS(AbstractMatrixFree):
    """A stationary kernel on up to three columns, interpolated from a grid, in O(n) time.

    Args:
        grid_size: The nodes along every column, or along each. The grid spans the training inputs,
            apart from up to 16 far ones, which are treated exactly.
        rank: The size of the preconditioner.
        probes: How many random vectors estimate the log determinant.
        tolerance: The relative residual at which the solve for the mean stops.
        max_iterations: The limit for each solve.
        key: Varies the probes. Without it they are always the same.

    Raises:
        ValueError: If `grid_size` is below 4, or `probes` is below 2.

    References:
        Wilson and Nickisch (2015), "Kernel interpolation for scalable structured Gaussian processes
            (KISS-GP)".
    """

    state_type: ClassVar[type[AbstractMatrixFreeState]] = KISSState
    floor_power: ClassVar[float] = 1 / 2  # Its preconditioner is singular without noise.

    grid_size: int | tuple[int, ...] = eqx.field(static=True, converter=_read_sizes)

    def resolve(self, model: Model, data: Data) -> Self:
        model.require_gaussian()
        (n, d), kernel = data.x.shape, model.observed_kernel
        if data.schema.levels:
            raise Unsupported("KISS cannot interpolate categories. Use inference=Iterative().")
        if d > _MOST_COLUMNS:
            raise Unsupported(
                f"KISS takes at most {_MOST_COLUMNS} columns, and x has {d}. "
                "Use inference=Iterative() or SGPR(inducing)."
            )
        size = math.prod(self._shape(d))
        entries = size * (6 * self._rank(size) + 6 * 2**d * self.probes)
        entries += n * (4 * STENCIL**d + 12 * self.probes)
        task = f"KISS on {n:,} rows and a grid of shape {self._shape(d)}"
        require_memory(entries, data.y.dtype, task, "Lower grid_size, which is for each column.")
        stationary = not any(part.is_stationary is False for part in nested_kernels(kernel))
        if stationary and is_concrete(found := _is_stationary(kernel, data.x)):
            stationary = bool(found)
        if not stationary:
            raise Unsupported(
                f"KISS needs a stationary kernel, and {kernel.short_name()} is not one. Use "
                "inference=Iterative() or SGPR(inducing), or move a trend into the mean."
            )
        return self

    def covariance(
        self, kernel: AbstractKernel, x: Inputs, noise: Float[Array, " n"], observed: Array
    ) -> InterpolatedCovariance:
        n, d = x.shape
        lattice, scale = (
            Lattice.around(x, self._shape(d), observed),
            jnp.where(observed, noise**-0.5, 0),
        )
        rows = lattice.interpolation(x, scale)
        banded = (2 * STENCIL - 1) ** d * lattice.size < 2 * STENCIL**d * n
        information = lattice.square(rows) if banded else NormalMatrix(rows)
        factor = self._factor(kernel, lattice, rows)
        measured = information.times(factor)
        deflation = Deflation.of(WeightedColumns(factor, measured), matmul(factor.T, measured))
        lost = prior_lost(lattice, kernel, *(v[:CHECKED] for v in (x, noise, observed)))
        return InterpolatedCovariance(
            lattice=lattice,
            rows=rows,
            deviation=noise**0.5,
            # A traced kernel cannot be refused in advance.
            scale=jnp.where(_is_stationary(*stop_gradient((kernel, x))), scale, jnp.nan),
            grid=GridSystem(
                prior=lattice.covariance(kernel),
                information=information,
                deflation=deflation,
                tolerance=self.tolerance,
                max_iterations=self.max_iterations,
            ),
            lost=stop_gradient(lost),
            log_determinant=deflation.log_determinant + jnp.log(noise).sum(),
            tolerance=self.tolerance,
            max_iterations=self.max_iterations,
        )

    def _factor(self, kernel: AbstractKernel, lattice: Lattice, rows: Sparse) -> Array:
        """A low-rank factor of the kernel on the grid, most accurate where the data are."""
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
    """Whether k(a, a + lag) equals k(0, lag) at a few inputs a, for lags of many sizes."""
    kernel, starts = cast(kernel, x.dtype), x[np.linspace(0, len(x) - 1, 8).astype(int)]
    lags = jnp.ptp(x, axis=0)[None] * 4.0 ** -np.arange(8, dtype=x.dtype)[:, None]
    lags = jnp.vstack([jnp.zeros_like(lags[:1]), lags])

    def compare(start: Array) -> Array:
        ends = start[None] + lags
        at_origin = kernel.evaluate_block(jnp.zeros_like(start)[None], ends - start[None])[0]
        error = jnp.abs(kernel.evaluate_block(start[None], ends)[0] - at_origin)
        return (error > epsilon(x.dtype) ** (1 / 4) * at_origin[0]).any()

    return ~jax.vmap(compare)(starts).any()
