"""Exact inference on a full grid, for a kernel that is a product over the columns."""

import functools
import math
import operator
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from gpjax_lite._typing import Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count
from gpjax_lite.inference.base import (
    AbstractInference,
    AbstractState,
    Evidence,
    Model,
    prior_spread,
    require_gaussian,
    residual,
    row_noise,
)
from gpjax_lite.inference.kronecker.algebra import (
    Grid,
    KroneckerMatrix,
    contract,
    contracted_rows,
    explained,
    inverse_diagonal,
    quadratic,
)
from gpjax_lite.inference.state_space.process import chosen_columns
from gpjax_lite.linalg.sorting import sort_order
from gpjax_lite.model.kernels.base import AbstractKernel, Constant, OnColumns, Product, Sum
from gpjax_lite.model.kernels.nonstationary import Brownian, White
from gpjax_lite.model.kernels.stationary import RBF, Periodic
from gpjax_lite.runtime.chunking import map_rows
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import is_concrete

_OTHERWISE = "inference=Iterative()"


class KroneckerState(AbstractState):
    """The factorised covariance of the grid, and `K⁻¹ (y - mean)` on it."""

    matrix: KroneckerMatrix
    weights: Grid
    rows: Int[Array, "*grid"]  # the row of the data at each node
    evidence: Evidence
    jitter: Scalar

    def predict(
        self, model: Model, data: Data, x: Float[Array, "m d"], full_cov: bool
    ) -> tuple[Float[Array, " m"], Float[Array, " m *m"]]:
        kernel, ticks = model.kernel, _ticks(data, self.rows)

        def at(x: Array) -> tuple[Array, Array]:
            cross = _factors(kernel, list(x.T), ticks)
            prior = prior_spread(kernel, x, full_cov)
            spread = prior - explained(self.matrix, cross, full=full_cov)
            return contract(cross, self.weights), spread

        return at(x) if full_cov else map_rows(at, x, size=contracted_rows(self.rows.shape))

    def solve(self, model: Model, data: Data, rhs: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """`K⁻¹ rhs`."""
        solved = jax.vmap(self.matrix.solve, -1, -1)(rhs[self.rows])
        return jnp.zeros_like(rhs).at[self.rows].set(solved)

    def precisions(self, model: Model, data: Data) -> Float[Array, " n"]:
        """The diagonal of `K⁻¹`."""
        return jnp.ones_like(data.y).at[self.rows].set(inverse_diagonal(self.matrix))


def _read_shape(shape: Any) -> tuple[int, ...] | None:
    if shape is None:
        return None
    return tuple(read_count(n, "An entry of shape", 1) for n in np.array(shape, object, ndmin=1))


class Kronecker(AbstractInference):
    """RBF, or a product of one-column kernels, on a full grid whose rows come in any order.

    Args:
        shape: How many distinct values each column has. Needed only when x is traced.
    """

    profiles_scale: ClassVar[bool] = True
    profiles_mean: ClassVar[bool] = True

    shape: tuple[int, ...] | None = eqx.field(static=True, default=None, converter=_read_shape)
    found: tuple[int, ...] | None = eqx.field(static=True, default=None, repr=False)

    def resolve(self, model: Model, data: Data) -> Self:
        require_gaussian(self, model)
        rows, width = data.x.shape
        _parts(model.kernel, list(range(width)))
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
        return type(self)(self.shape, shape)

    def evidence(self, model: Model, data: Data, shift: bool = False) -> Evidence:
        return self.training_step(model, data, self.start_training(model, data), shift)[0]

    def start_training(
        self, model: Model, data: Data, batch_size: Any = None, key: PRNGKeyArray | None = None
    ) -> Int[Array, "*grid"]:
        """The row at each node, so that a fit sorts them once."""
        shape = self.found or ()
        return sort_order(data.x, data.observed)[: math.prod(shape)].reshape(shape)

    def training_step(
        self, model: Model, data: Data, state: Any, shift: bool
    ) -> tuple[Evidence, Any]:
        matrix, grid, _ = _system(model, data, state)
        level = jax.lax.stop_gradient(matrix.best_constant(grid)) if shift else 0.0
        return _evidence(matrix, grid - level, data)._replace(shift=level), state

    def condition(self, model: Model, data: Data) -> KroneckerState:
        rows = self.start_training(model, data)
        matrix, grid, jitter = _system(model, data, rows)
        weights, evidence = matrix.solve(grid), _evidence(matrix, grid, data)
        return KroneckerState(
            matrix=matrix, weights=weights, rows=rows, evidence=evidence, jitter=jitter
        )


def _system(model: Model, data: Data, rows: Array) -> tuple[KroneckerMatrix, Grid, Scalar]:
    """The covariance, residuals and jitter. They are NaN if traced data are not as promised."""
    ticks, noise, empty = _ticks(data, rows), row_noise(model, data)[rows], data.count == 0
    level = noise.ravel()[0]
    nodes = jnp.stack(jnp.meshgrid(*ticks, indexing="ij"), axis=-1)
    valid = (data.observed.sum() == rows.size) & (data.x[rows] == nodes).all()
    valid &= (jnp.abs(noise - level) <= 16 * jnp.finfo(level.dtype).eps * level).all()
    level = jnp.where(empty, jnp.finfo(level.dtype).max ** 0.5, level)  # The data say nothing.
    level += jnp.where(valid | empty, 0, jnp.nan)
    matrix, jitter = KroneckerMatrix.of(_factors(model.kernel, ticks, ticks), level)
    return matrix, residual(model, data)[rows], jitter


def _evidence(matrix: KroneckerMatrix, grid: Grid, data: Data) -> Evidence:
    log_determinant = jnp.where(data.count > 0, jnp.log(matrix.spectrum).sum(), 0)
    return Evidence(quadratic(matrix, grid), log_determinant, data.count)


def _ticks(data: Data, rows: Array) -> list[Array]:
    """The values of each column along its axis."""
    lines = (jnp.moveaxis(rows, axis, 0).reshape(n, -1)[:, 0] for axis, n in enumerate(rows.shape))
    return [data.x[line, axis] for axis, line in enumerate(lines)]


def _require_even_noise(model: Model, data: Data, observed: np.ndarray) -> None:
    need = "Kronecker needs the same noise on all rows"
    if jnp.size(model.likelihood.variance) > 1:
        raise ValueError(f"{need}. Share it with Gaussian(variance=0.1), or use {_OTHERWISE}.")
    nodes = jax.tree.leaves(model.kernel, lambda node: isinstance(node, White))
    white = (
        model.kernel.evaluate_white(data.x) if any(isinstance(n, White) for n in nodes) else None
    )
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
    raise ValueError(
        f"Kronecker needs one observed row at each node of a grid. The columns of x have {shape} "
        f"distinct values, which make {math.prod(shape):,} nodes, and the {len(x):,} observed rows "
        f"leave holes or repeat nodes. Use {_OTHERWISE}."
    )


class _Part(NamedTuple):
    """A kernel on some columns, of which only `axis` varies."""

    kernel: AbstractKernel
    columns: list[int]
    axis: int

    def gram(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Float[Array, "n m"]:
        varies = np.array([self.columns]) == self.axis
        return self.kernel.evaluate_matrix(
            jnp.where(varies, a[:, None], 1), jnp.where(varies, b[:, None], 1)
        )


def _factors(kernel: AbstractKernel, first: list[Array], second: list[Array]) -> list[Array]:
    """One matrix for each column, whose product is the kernel."""
    parts = _parts(kernel, list(range(len(first))))
    return [
        math.prod(
            (part.gram(a, b) for part in parts if part.axis == axis),
            start=jnp.ones((len(a), len(b)), a.dtype),
        )
        for axis, (a, b) in enumerate(zip(first, second, strict=True))
    ]


def _parts(kernel: Any, columns: list[int]) -> list[_Part]:
    """The kernel, without `White`, as a product of parts."""
    if len(read := sorted(_columns_read(kernel, columns))) <= 1:
        return [_Part(kernel, columns, (read or columns)[0])]
    if isinstance(kernel, OnColumns):
        return _parts(kernel.kernel, chosen_columns(kernel, columns))
    if isinstance(kernel, Product):
        return [part for factor in kernel.factors for part in _parts(factor, columns)]
    if isinstance(kernel, Sum) and len(terms := [k for k in kernel.terms if not _white(k)]) == 1:
        return _parts(terms[0], columns)
    if type(kernel) in (RBF, Periodic, Brownian):  # Each is 1 in a column that is held at 1.
        unit = eqx.tree_at(lambda k: k.variance, kernel, replace_fn=jnp.ones_like)
        return [_Part(unit if axis > read[0] else kernel, columns, axis) for axis in read]
    raise ValueError(
        f"Kronecker needs RBF or a product of one-column kernels, and {kernel.short_name()} joins "
        f"columns {read}. Write a product such as Matern52().on(0) * Matern52().on(1), or use "
        f"{_OTHERWISE}."
    )


def _white(kernel: AbstractKernel) -> bool:
    if isinstance(kernel, Product):
        return any(map(_white, kernel.factors))
    return _white(kernel.kernel) if isinstance(kernel, OnColumns) else type(kernel) is White


def _columns_read(kernel: AbstractKernel, columns: list[int]) -> set[int]:
    if isinstance(kernel, OnColumns):
        return _columns_read(kernel.kernel, chosen_columns(kernel, columns))
    if isinstance(kernel, Sum | Product):
        parts = kernel.terms if isinstance(kernel, Sum) else kernel.factors
        return functools.reduce(operator.or_, (_columns_read(k, columns) for k in parts))
    return set() if type(kernel) in (Constant, White) else set(columns)
