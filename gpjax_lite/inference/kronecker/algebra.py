"""`K₁ ⊗ K₂ ⊗ ... + noise I`, through the eigenvectors of its factors.

Eigenvectors have no derivative where eigenvalues repeat, as a smooth kernel's do near zero.
Solves and variances are therefore differentiated as functions of the factors themselves.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gpjax_lite._typing import Arrays, Trees
from gpjax_lite.linalg.gaussian import best_intercept
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.runtime.chunking import map_rows, rows_at_once
from gpjax_lite.runtime.trees import jvp_with_zeros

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

    @property
    def has_repeats(self) -> Bool[Array, ""]:
        """Whether a factor repeats an eigenvalue that is not negligible.

        A rule that is written in the eigenvectors is then right, but its own derivative is not.
        """

        def repeats(values: Array) -> Array:
            large = values[1:] > epsilon(values.dtype) ** 0.25 * values[-1]
            return (large & ~_are_apart(values[1:], values[:-1], values[-1])).any()

        return jnp.stack([repeats(values) for values in self.values]).any()

    def multiply(self, grid: Grid) -> Grid:
        return _apply(self.factors, grid) + self.noise * grid

    def rotate(self, grid: Grid) -> Grid:
        """The coordinates of `grid` in the basis of eigenvectors."""
        return _apply([vectors.T for vectors in self.vectors], grid)

    def solve(self, grid: Grid) -> Grid:
        def solve(_: object, grid: Grid) -> Grid:
            found = _apply(self.vectors, self.rotate(grid) / self.spectrum)
            if grid.dtype != jnp.float32:
                return found
            # K would multiply the rounding errors along its leading eigenvectors.
            error = self.rotate(grid - self.multiply(found)) / self.spectrum
            return found + _apply(self.vectors, jnp.where(self.spectrum > 2 * self.noise, error, 0))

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


@jax.custom_jvp
def log_determinant(matrix: KroneckerMatrix) -> Float[Array, ""]:
    """`log|K|`."""
    return jnp.log(matrix.spectrum).sum()


@log_determinant.defjvp
def _log_determinant_jvp(primals: Trees, tangents: Trees) -> tuple[Array, Array]:
    (matrix,), (change,) = primals, tangents
    *slopes, in_noise = _log_determinant_slopes(matrix)
    in_factors = sum((s * d).sum() for s, d in zip(slopes, change.factors, strict=True))
    return log_determinant(matrix), in_factors + in_noise * change.noise


@jax.custom_jvp
def _log_determinant_slopes(matrix: KroneckerMatrix) -> list[Array]:
    """The gradient of `log|K|` in each factor, and then in the noise."""
    *slopes, in_noise = _eigenvalue_slopes(matrix.values, matrix.noise)
    rotated = (matmul(v * s[None], v.T) for v, s in zip(matrix.vectors, slopes, strict=True))
    return [*rotated, in_noise]


@_log_determinant_slopes.defjvp
def _log_determinant_slopes_jvp(primals: Trees, tangents: Trees) -> Trees:
    """Daleckii and Krein's formula. Its divided differences have a closed form, without poles."""
    (matrix,), (change,) = primals, tangents
    rotated = [
        matmul(v.T, matmul(d, v)) for v, d in zip(matrix.vectors, change.factors, strict=True)
    ]
    moves = [jnp.diagonal(square) for square in rotated], change.noise
    *diagonals, in_noise = jax.jvp(_eigenvalue_slopes, (matrix.values, matrix.noise), moves)[1]
    changes = []
    for axis, vectors in enumerate(matrix.vectors):
        others = [jnp.ones_like(v) if i == axis else v for i, v in enumerate(matrix.values)]
        lines = jnp.moveaxis(_outer(others) / matrix.spectrum, axis, 0).reshape(len(vectors), -1)
        apart = -matmul(lines, lines.T) * rotated[axis]
        inner = jnp.where(jnp.eye(len(vectors), dtype=bool), diagonals[axis][None], apart)
        changes.append(matmul(vectors, matmul(inner, vectors.T)))
    return _log_determinant_slopes(matrix), [*changes, in_noise]


def _eigenvalue_slopes(values: list[Array], noise: Array) -> list[Array]:
    slopes, in_noise = jax.grad(lambda v, s: jnp.log(_outer(v) + s).sum(), (0, 1))(values, noise)
    return [*slopes, in_noise]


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
    by_solves = functools.partial(_explained_by_solves, full=full)
    value, (matrix, rows) = explained(*primals, full=full), primals
    if jax.tree.leaves(tangents[0]):
        return value, jvp_with_zeros(by_solves, primals, tangents)[1]

    def in_rows(function: Callable[[KroneckerMatrix, RankOneRows], Array]) -> Callable[[], Array]:
        return lambda: jvp_with_zeros(functools.partial(function, matrix), (rows,), tangents[1:])[1]

    quick = in_rows(functools.partial(_explained, full=full))
    return value, jax.lax.cond(matrix.has_repeats, in_rows(by_solves), quick)


def _explained_by_solves(matrix: KroneckerMatrix, rows: RankOneRows, full: bool) -> Array:
    def one(*row: Array) -> Array:
        vector = _outer(row)
        solved = matrix.solve(vector)
        return contract(rows, solved) if full else (vector * solved).sum()

    return map_rows(jax.vmap(one), *rows, size=max(2**20 // matrix.spectrum.size, 1))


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
    apart = _are_apart(values[None], values[:, None], values[-1])
    rotation = matmul(vectors.T, change) * jnp.where(apart, 1 / jnp.where(apart, gaps, 1), 0)
    return (values, vectors), ((vectors * change).sum(0), matmul(vectors, rotation))


def _are_apart(a: Array, b: Array, largest: Array) -> Array:
    eps = epsilon(a.dtype)
    return jnp.abs(a - b) > eps**0.5 * (a + b) + eps * largest


@jax.custom_jvp
def inverse_diagonal(matrix: KroneckerMatrix) -> Grid:
    """The diagonal of `K⁻¹`."""
    return _apply([vectors**2 for vectors in matrix.vectors], 1 / matrix.spectrum)


@inverse_diagonal.defjvp
def _inverse_diagonal_jvp(
    primals: tuple[KroneckerMatrix], tangents: tuple[KroneckerMatrix]
) -> tuple[Grid, Grid]:
    (matrix,), shape = primals, primals[0].spectrum.shape

    def by_solves(matrix: KroneckerMatrix) -> Grid:
        def one(node: Array) -> Array:
            unit = jax.nn.one_hot(node, math.prod(shape), dtype=matrix.noise.dtype).reshape(shape)
            return (unit * matrix.solve(unit)).sum()

        nodes = jnp.arange(math.prod(shape))
        return map_rows(jax.vmap(one), nodes, size=max(2**20 // len(nodes), 1)).reshape(shape)

    return inverse_diagonal(matrix), jax.lax.cond(
        matrix.has_repeats,
        lambda: jax.jvp(by_solves, primals, tangents)[1],
        lambda: _inverse_diagonal_change(matrix, tangents[0]),
    )


def _inverse_diagonal_change(matrix: KroneckerMatrix, change: KroneckerMatrix) -> Grid:
    """`-diag(K⁻¹ dK K⁻¹)`, one factor at a time and one line of its axis at a time."""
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
    return -total
