"""Exact inference on a full grid, for a kernel that is a product over the columns."""

import math
from collections.abc import Sequence
from typing import ClassVar, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from gpjax_lite._typing import Inputs, Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count
from gpjax_lite.inference.base import AbstractInference, AbstractTrainer
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.kronecker.algebra import (
    Grid,
    KroneckerMatrix,
    contract,
    contracted_rows,
    explained,
    inverse_diagonal,
    log_determinant,
    quadratic,
)
from gpjax_lite.inference.kronecker.separation import axis_matrices, separate
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.solver_state import AbstractSolverState
from gpjax_lite.inference.state import Prediction
from gpjax_lite.linalg.gaussian import with_rounding_error
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.linalg.sorting import sort_order
from gpjax_lite.model.kernels.base import nested_kernels
from gpjax_lite.runtime.chunking import map_rows
from gpjax_lite.runtime.errors import NotAGrid
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import is_concrete, with_fields

_OTHERWISE = "inference=Iterative()"


class KroneckerState(AbstractSolverState):
    """The factorised covariance of the grid, and `K⁻¹ (y - mean)` on it."""

    shared_fields: ClassVar[tuple[str, ...]] = ("matrix", "rows")

    matrix: KroneckerMatrix
    weights: Grid
    rows: Int[Array, "*grid"]  # the row of the data at each node
    evidence: Evidence
    jitter: Scalar

    def predict(self, model: Model, data: Data, x: Inputs, full_cov: bool) -> Prediction:
        kernel, ticks = model.kernel, _ticks(data, self.rows)

        def at(x: Array) -> tuple[Array, Array]:
            cross = axis_matrices(kernel, list(x.T), ticks)
            prior = kernel.evaluate_covariance(x, full_cov)
            covariance = prior - explained(self.matrix, cross, full=full_cov)
            return contract(cross, self.weights), with_rounding_error(
                covariance, prior, lambda: contract([c**2 for c in cross], self.weights**2)
            )

        return at(x) if full_cov else map_rows(at, x, size=contracted_rows(self.rows.shape))

    def solve(self, model: Model, data: Data, rhs: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """`K⁻¹ rhs`."""
        solved = jax.vmap(self.matrix.solve, -1, -1)(rhs[self.rows])
        return jnp.zeros_like(rhs).at[self.rows].set(solved)

    def inverse_diagonal(self, model: Model, data: Data) -> Float[Array, " n"]:
        """The diagonal of `K⁻¹`."""
        return jnp.ones_like(data.y).at[self.rows].set(inverse_diagonal(self.matrix))


class _SortedRows(AbstractTrainer):
    """Keeps the row at each node, so that a fit sorts them once."""

    rows: Int[Array, "*grid"]

    def step(self, model: Model, data: Data, profile_mean: bool) -> tuple[Evidence, Self]:
        matrix, grid, _ = _system(model, data, self.rows)
        intercept = jax.lax.stop_gradient(matrix.best_constant(grid)) if profile_mean else 0.0
        return _evidence(matrix, grid - intercept, data)._replace(intercept=intercept), self


def _read_shape(shape: int | Sequence[int] | None) -> tuple[int, ...] | None:
    if shape is None:
        return None
    return tuple(read_count(n, "An entry of shape", 1) for n in np.array(shape, object, ndmin=1))


class Kronecker(AbstractInference):
    """RBF, or a product of one-column kernels, on a full grid whose rows come in any order.

    Args:
        shape: How many distinct values each column has. Needed only when x is traced.

    References:
        Saatçi (2011), "Scalable inference for structured Gaussian process models".
    """

    profiles_scale: ClassVar[bool] = True
    profiles_mean: ClassVar[bool] = True

    shape: tuple[int, ...] | None = eqx.field(static=True, default=None, converter=_read_shape)
    # The shape of the grid that `resolve` last saw.
    found: tuple[int, ...] | None = eqx.field(static=True, default=None, init=False, repr=False)

    def resolve(self, model: Model, data: Data) -> Self:
        model.require_independent_noise()
        rows, width = data.x.shape
        separate(model.kernel, width)
        observed = ~data.missing if is_concrete(data.y) else np.ones(rows, bool)
        if is_concrete(data.x) and (is_concrete(data.y) or self.shape is None):
            shape = _grid_shape(np.asarray(data.x)[observed]) if observed.any() else (1,) * width
            if observed.any() and self.shape not in (None, shape):
                raise ValueError(f"shape is {self.shape}, but x is a grid of {shape}. Drop shape.")
        elif (shape := self.shape or self.found) is None:
            raise ValueError(
                "Kronecker cannot see the grid when x is traced, as under jit or in fit_many. "
                "Pass Kronecker(shape=...), with the number of distinct values in each column."
            )
        elif len(shape) != width or math.prod(shape) > rows:
            raise ValueError(
                f"shape is {shape}, but x has shape {data.x.shape}. Pass Kronecker(shape=...), "
                "with the number of distinct values in each column."
            )
        _require_even_noise(model, data, observed)
        entries, advice = 5 * sum(n**2 for n in shape), f"Use StateSpace() or {_OTHERWISE}."
        require_memory(entries, data.y.dtype, f"Kronecker inference on a grid of {shape}", advice)
        return with_fields(self, found=shape)

    def evidence(self, model: Model, data: Data, profile_mean: bool = False) -> Evidence:
        return _SortedRows(self._sort(data)).step(model, data, profile_mean)[0]

    def trainer(
        self, model: Model, data: Data, batch_size: int | None, key: PRNGKeyArray
    ) -> AbstractTrainer:
        return _SortedRows(self._sort(data))

    def _sort(self, data: Data) -> Int[Array, "*grid"]:
        """The row at each node."""
        shape = self.found or ()
        return sort_order(data.x, data.observed)[: math.prod(shape)].reshape(shape)

    @final
    def condition(self, model: Model, data: Data) -> KroneckerState:
        rows = self._sort(data)
        matrix, grid, jitter = _system(model, data, rows)
        weights, evidence = matrix.solve(grid), _evidence(matrix, grid, data)
        return KroneckerState(
            matrix=matrix, weights=weights, rows=rows, evidence=evidence, jitter=jitter
        )


def _system(model: Model, data: Data, rows: Array) -> tuple[KroneckerMatrix, Grid, Scalar]:
    """The covariance, residuals and jitter. They are NaN if traced data are not such a grid."""
    ticks, noise, empty = _ticks(data, rows), model.noise_variance(data)[rows], data.count == 0
    variance = noise.ravel()[0]
    nodes = jnp.stack(jnp.meshgrid(*ticks, indexing="ij"), axis=-1)
    valid = (data.observed.sum() == rows.size) & (data.x[rows] == nodes).all()
    valid &= (jnp.abs(noise - variance) <= 16 * epsilon(variance.dtype) * variance).all()
    # Without observations, a huge noise variance makes the posterior equal the prior.
    variance = jnp.where(empty, jnp.finfo(variance.dtype).max ** 0.5, variance)
    variance += jnp.where(valid | empty, 0, jnp.nan)
    matrix, jitter = KroneckerMatrix.of(axis_matrices(model.kernel, ticks, ticks), variance)
    return matrix, model.residual(data)[rows], jitter


def _evidence(matrix: KroneckerMatrix, grid: Grid, data: Data) -> Evidence:
    volume = jnp.where(data.count > 0, log_determinant(matrix), 0)
    return Evidence(quadratic(matrix, grid), volume, data.count)


def _ticks(data: Data, rows: Array) -> list[Array]:
    """The values of each column along its axis."""
    lines = (jnp.moveaxis(rows, axis, 0).reshape(n, -1)[:, 0] for axis, n in enumerate(rows.shape))
    return [data.x[line, axis] for axis, line in enumerate(lines)]


def _require_even_noise(model: Model, data: Data, observed: np.ndarray) -> None:
    need = "Kronecker needs the same noise on all rows"
    if jnp.size(model.require_gaussian().variance) > 1:
        raise ValueError(f"{need}. Share it with Gaussian(variance=0.1), or use {_OTHERWISE}.")
    has_white = any(kernel.is_white for kernel in nested_kernels(model.kernel))
    white = model.kernel.evaluate_white(data.x) if has_white else None
    for name, noise in (("y_std", data.y_std), ("the White term", white)):
        if noise is not None and is_concrete(noise) and observed.any():
            low, high = np.percentile(np.asarray(noise)[observed], [0, 100])
            if high - low > 4 * np.finfo(noise.dtype).eps * high:
                raise ValueError(f"{need}, and {name} runs from {low} to {high}. Use {_OTHERWISE}.")


def _grid_shape(x: np.ndarray) -> tuple[int, ...]:
    ticks = [np.unique(column) for column in x.T]
    shape = tuple(map(len, ticks))
    if math.prod(shape) == len(x):
        nodes = np.ravel_multi_index(tuple(map(np.searchsorted, ticks, x.T)), shape)
        if np.bincount(nodes, minlength=len(x)).all():
            return shape
    raise NotAGrid(
        f"Kronecker needs one observed row at each node of a grid. The columns of x have {shape} "
        f"distinct values, which make {math.prod(shape):,} nodes, and the {len(x):,} observed rows "
        f"leave holes or repeat nodes. Use {_OTHERWISE}. For scattered runs that share a grid of "
        "times, pass a row of x for each run and y of shape (runs, times), with Exact()."
    )
