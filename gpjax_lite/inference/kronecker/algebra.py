"""`K₁ ⊗ K₂ ⊗ ... + noise I`, through the eigenvectors of its factors.

Eigenvectors have no derivative where eigenvalues repeat, as a smooth kernel's do near zero.
Solves and variances are therefore differentiated as functions of the factors themselves.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite._typing import Arrays
from gpjax_lite.linalg.gaussian import best_intercept
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.runtime.chunking import map_rows, rows_at_once

Grid = Float[Array, "*grid"]
RankOneRows = Sequence[Float[Array, "m _"]]  # m vectors on the grid, each an outer product


class KroneckerMatrix(NamedTuple):
    """The factors and their eigendecompositions. It acts on arrays in the shape of the grid."""

    factors: list[Float[Array, "_ _"]]
    noise: Float[Array, ""]
    values: list[Float[Array, " _"]]
    vectors: list[Float[Array, "_ _"]]

    @staticmethod
    def of(factors: list[Array], noise: Array) -> tuple["KroneckerMatrix", Float[Array, ""]]:
        """The matrix, and the jitter in its noise: 0 unless it is singular to working precision."""
        values, vectors = (list(part) for part in zip(*map(_eigh, factors), strict=True))
        least, most = (math.prod(v[end] for v in values) for end in (0, -1))
        mean, eps = math.prod(v.mean() for v in values), epsilon(noise.dtype)
        jitter = jnp.where(least + noise > eps * mean, 0, 4 * eps * jnp.where(most > 0, most, 1))
        jitter = jax.lax.stop_gradient(jitter)
        return KroneckerMatrix(factors, noise + jitter, values, vectors), jitter

    @property
    def spectrum(self) -> Grid:
        return _outer(self.values) + self.noise

    def multiply(self, grid: Grid) -> Grid:
        return _apply(self.factors, grid) + self.noise * grid

    def rotate(self, grid: Grid) -> Grid:
        """The coordinates of `grid` in the basis of eigenvectors."""
        return _apply([vectors.T for vectors in self.vectors], grid)

    def solve(self, grid: Grid) -> Grid:
        def solve(_: object, grid: Grid) -> Grid:
            return _apply(self.vectors, self.rotate(grid) / self.spectrum)

        return jax.lax.custom_linear_solve(self.multiply, grid, solve, symmetric=True)

    def best_constant(self, grid: Grid) -> Float[Array, ""]:
        """The c that minimises `quadratic(grid - c)`."""
        ones = _outer([vectors.sum(0) for vectors in self.vectors])
        weights = ones / self.spectrum
        return best_intercept((weights * self.rotate(grid)).sum(), (weights * ones).sum())


@jax.custom_jvp
def quadratic(matrix: KroneckerMatrix, grid: Grid) -> Float[Array, ""]:
    """`gridᵀ K⁻¹ grid`."""
    return (matrix.rotate(grid) ** 2 / matrix.spectrum).sum()


@quadratic.defjvp
def _quadratic_jvp(
    primals: tuple[KroneckerMatrix, Grid], tangents: tuple[KroneckerMatrix, Grid]
) -> tuple[Array, Array]:
    matrix, grid = primals
    weights = matrix.solve(grid)
    change = jax.jvp(lambda m: m.multiply(weights), (matrix,), tangents[:1])[1]
    return (weights * grid).sum(), (weights * (2 * tangents[1] - change)).sum()


def contract(rows: RankOneRows, grid: Grid) -> Float[Array, " m"]:
    """The dot product of each row with `grid`."""
    first = max(range(grid.ndim), key=grid.shape.__getitem__)
    grid = jnp.tensordot(rows[first], grid, (1, first), precision="highest")
    for row in [*rows[:first], *rows[first + 1 :]]:
        grid = jnp.einsum("ma,ma...->m...", row, grid, precision="highest")
    return grid


@eqx.filter_custom_jvp
def explained(matrix: KroneckerMatrix, rows: RankOneRows, *, full: bool) -> Float[Array, " m *m"]:
    """`rows K⁻¹ rowsᵀ`, or its diagonal."""
    return _explained(matrix, rows, full)


@explained.def_jvp
def _explained_jvp(
    primals: tuple[KroneckerMatrix, RankOneRows],
    tangents: tuple[KroneckerMatrix, RankOneRows],
    *,
    full: bool,
) -> tuple[Array, Array]:
    """A derivative in the matrix takes one solve for each row. One in the rows alone takes none."""
    matrix, rows = primals
    held = eqx.filter_jvp(lambda r: _explained(matrix, r, full), (rows,), tangents[1:])
    if not jax.tree.leaves(tangents[0]):
        return held

    def by_solves(matrix: KroneckerMatrix) -> Array:
        def one(*row: Array) -> Array:
            vector = _outer(row)
            solved = matrix.solve(vector)
            return contract(rows, solved) if full else (vector * solved).sum()

        return map_rows(jax.vmap(one), *rows, size=max(2**20 // matrix.spectrum.size, 1))

    change = eqx.filter_jvp(by_solves, (matrix,), tangents[:1])[1]
    return held[0], change if held[1] is None else held[1] + change


def _explained(matrix: KroneckerMatrix, rows: RankOneRows, full: bool) -> Array:
    rows = [matmul(row, vectors) for row, vectors in zip(rows, matrix.vectors, strict=True)]
    if not full:
        return contract([row**2 for row in rows], 1 / matrix.spectrum)
    shape, count = matrix.spectrum.shape, len(rows[0])
    longest = max(range(len(shape)), key=shape.__getitem__)
    along, spectrum = rows.pop(longest), jnp.moveaxis(matrix.spectrum, longest, -1)

    def add(total: Array, line: Array) -> tuple[Array, None]:
        index = jnp.unravel_index(line, spectrum.shape[:-1])
        white = math.prod(
            (row[:, i, None] for row, i in zip(rows, index, strict=True)), start=along
        )
        return total + matmul(white / spectrum[index][None], white.T), None

    lines, zero = jnp.arange(spectrum[..., 0].size), jnp.zeros((count, count), along.dtype)
    return jax.lax.scan(jax.checkpoint(add, prevent_cse=False), zero, lines)[0]


def contracted_rows(shape: Sequence[int]) -> int:
    """How many rows `contract` can take with flat memory."""
    width = max(math.prod(shape) // max(shape), *shape)
    return rows_at_once(width, 2**19, 32)


def _outer(vectors: Sequence[Array]) -> Grid:
    return functools.reduce(jnp.multiply, jnp.ix_(*vectors))


def _apply(factors: Sequence[Array], grid: Grid) -> Grid:
    """Each product uses up the first axis and appends a new last one."""
    for factor in factors:
        grid = jnp.tensordot(grid, factor, (0, 1), precision="highest")
    return grid


@jax.custom_jvp
def _eigh(matrix: Float[Array, "n n"]) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """Eigenvalues that are negative by rounding become 0, and by more than that NaN."""
    values, vectors = jnp.linalg.eigh(matrix)
    rounding = epsilon(matrix.dtype) ** 0.5 * values[-1]
    return jnp.where(values < -rounding, jnp.nan, jnp.maximum(values, 0)), vectors


@_eigh.defjvp
def _eigh_jvp(primals: Arrays, tangents: Arrays) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The usual rule, without the singular terms between eigenvectors of equal eigenvalues."""
    values, vectors = _eigh(*primals)
    change, gaps = matmul(tangents[0], vectors), values[None] - values[:, None]
    eps = epsilon(values.dtype)
    apart = jnp.abs(gaps) > eps**0.5 * (values[None] + values[:, None]) + eps * values[-1]
    rotation = matmul(vectors.T, change) * jnp.where(apart, 1 / jnp.where(apart, gaps, 1), 0)
    return (values, vectors), ((vectors * change).sum(0), matmul(vectors, rotation))


@jax.custom_jvp
def inverse_diagonal(matrix: KroneckerMatrix) -> Grid:
    """The diagonal of `K⁻¹`."""
    return _apply([vectors**2 for vectors in matrix.vectors], 1 / matrix.spectrum)


@inverse_diagonal.defjvp
def _inverse_diagonal_jvp(
    primals: tuple[KroneckerMatrix], tangents: tuple[KroneckerMatrix]
) -> tuple[Grid, Grid]:
    """`-diag(K⁻¹ dK K⁻¹)`, one factor at a time and one line of its axis at a time."""
    (matrix,), (change,) = primals, tangents
    squares, inverse = [vectors**2 for vectors in matrix.vectors], 1 / matrix.spectrum
    total = change.noise * _apply(squares, inverse**2)
    for axis, vectors in enumerate(matrix.vectors):
        rotated = matmul(vectors.T, matmul(change.factors[axis], vectors))

        def line(weights: Array, vectors: Array = vectors, rotated: Array = rotated) -> Array:
            scaled = vectors * weights[None]
            return (matmul(scaled, rotated) * scaled).sum(1)

        lines = jnp.moveaxis(inverse, axis, -1)
        found = jax.lax.map(jax.checkpoint(line), lines.reshape(-1, len(vectors)))
        others = [square * v[None] for square, v in zip(squares, matrix.values, strict=True)]
        others[axis] = jnp.eye(len(vectors), dtype=vectors.dtype)
        total += _apply(others, jnp.moveaxis(found.reshape(lines.shape), -1, axis))
    return inverse_diagonal(matrix), -total
