"""Several outputs, as rows that a column of indices tells apart."""

import dataclasses
import itertools
from typing import ClassVar, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gpjax_lite._typing import AnyArray, Inputs, Matrix, UserArray, Vector
from gpjax_lite.data.conversion import LabelledRows, array_module, as_points
from gpjax_lite.data.dataset import Points
from gpjax_lite.data.precision import widest_dtype
from gpjax_lite.data.reading import cast_inputs, read_count
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.rounding import safe_sqrt
from gpjax_lite.model.categories import Categories
from gpjax_lite.model.kernels.base import AbstractBlockKernel
from gpjax_lite.parameters.search_ranges import (
    AMPLITUDE_WIDTH,
    DataScales,
    DefaultPrior,
    SearchRange,
)
from gpjax_lite.parameters.spec import nonnegative, real
from gpjax_lite.runtime.memory import require_memory

_STARTS = 4  # starting points, each with its own pattern of signs in the weights
_ENOUGH_ROWS = 11  # From this many, an output's scale and mean owe nothing to the other outputs.
_OTHER_UNITS = 0.02  # the odds that an output has units of its own, against its likeliest size


class Coregion(AbstractBlockKernel):
    """The covariance between outputs, `weights @ weights.T + diag(variance)`, looked up by index.

    Use it as `kernel.on(inputs) * Coregion(num_outputs, rank).on(column)`, where the column holds
    0, 1, ... A constant mean and a noise variance that are unset get one value per output.

    Args:
        num_outputs: How many outputs there are.
        rank: How many latent functions they share.
        weights: The share of each function in each output, of shape `(num_outputs, rank)`.
        variance: Each output's own variance, of shape `(num_outputs,)`.

    Raises:
        ValueError: If `num_outputs` is not a positive integer.

    References:
        Bonilla, Chai and Williams (2007), "Multi-task Gaussian process prediction".
    """

    is_stationary: ClassVar[bool | None] = False

    num_outputs: int = eqx.field(static=True)
    rank: int = eqx.field(static=True, default=1)
    weights: Float[Array, "*outputs_rank"] = eqx.field(
        converter=lambda value: real(value).replace(default=1.0), default=None
    )
    variance: Float[Array, "*outputs"] = eqx.field(
        converter=lambda value: nonnegative(value).replace(several=True), default=None
    )

    def __check_init__(self) -> None:
        read_count(self.num_outputs, "Coregion.num_outputs", least=1, most=20_000)
        if read_count(self.rank, "Coregion.rank", least=1) > self.num_outputs:
            raise ValueError(
                f"Coregion.rank is {self.rank}, but must be at most num_outputs, "
                f"{self.num_outputs}, which already allows every covariance."
            )

    @property
    def covariance(self) -> Float[Array, "outputs outputs"]:
        """The matrix of covariances between the outputs."""
        weights, variance = self._parts()
        return matmul(weights, weights.T) + jnp.diag(variance)

    @final
    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        (weights, variance), i, j = self._parts(), self._index(x1), self._index(x2)
        own = jnp.where(i[:, None] == j[None], look_up(variance, i)[:, None], 0)
        return matmul(look_up(weights, i), look_up(weights, j).T) + own

    def evaluate_diagonal(self, x: Inputs) -> Vector:
        return look_up(jnp.diagonal(self.covariance), self._index(x))

    def random_features(self, key: PRNGKeyArray, count: int, x: Inputs) -> Matrix:
        weights, variance = self._parts()
        return look_up(jnp.column_stack([weights, jnp.diag(safe_sqrt(variance))]), self._index(x))

    def check_inputs(self, x: np.ndarray) -> None:
        self._require_one_column(x)
        check_indices(x, self.num_outputs, f"Coregion has {self.num_outputs} outputs")

    def with_categories(self, categories: Categories) -> "Coregion":
        return self

    def count_outputs(self) -> int:
        return self.num_outputs

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        self._parts()
        index = self._index(scales.data.x)
        size = pooled_sizes(scales, index, self.num_outputs)
        overall = scales.data.average(size[index])
        size = size * scales.variance / jnp.where(overall > 0, overall, 1)
        scale = jnp.tile(jnp.sqrt(size / self.rank)[:, None], (1, self.rank))
        rng = np.random.default_rng(0)
        pattern = rng.uniform(0.5, 1, (_STARTS, *scale.shape))
        pattern *= rng.permuted(np.resize([1, -1], pattern.shape), axis=0)
        pattern[0, :, 0] = 0.8
        choices = scale[None] * pattern.astype(size.dtype)
        if jnp.ndim(self.weights) == 1:
            choices, scale = choices[..., 0], scale[:, 0]
        alike = DefaultPrior(0 * scale, 2.0, spread=0.7)
        weights = SearchRange.around(choices[0], scale, choices=choices, prior=alike)
        # A mean and a weight can fit a few rows exactly, so there the prior is larger and firmer.
        share = pooling_shares(scales, index, self.num_outputs)
        own = DefaultPrior((0.2 + 0.3 * share) * size, AMPLITUDE_WIDTH, spread=1.0)
        variance = SearchRange.relative(size, 0.2, 0.2, 1e10, prior=own)
        return {
            "weights": weights._replace(per_column=True),
            "variance": variance._replace(step=1 - 0.7 * share, per_column=True),
        }

    def _parts(self) -> tuple[Float[Array, "outputs rank"], Float[Array, " outputs"]]:
        weights, shape = jnp.asarray(self.weights), (self.num_outputs, self.rank)
        if weights.shape not in ((), shape) and (*weights.shape, 1) != shape:
            raise ValueError(
                f"Coregion.weights has shape {weights.shape}. Give shape {shape}: a row for each "
                "output and a column for each rank."
            )
        weights = weights.reshape(shape) if weights.ndim else jnp.broadcast_to(weights, shape)
        return weights, per_output(self.variance, self.num_outputs, "Coregion.variance")

    def _index(self, x: Inputs) -> Int[Array, " n"]:
        self._require_one_column(x)
        return as_indices(x[:, 0])

    def _require_one_column(self, x: AnyArray) -> None:
        if x.shape[1] != 1:
            raise ValueError(
                f"Coregion reads one column of output indices, and got {x.shape[1]} columns. "
                "Write kernel.on(inputs) * Coregion(num_outputs, rank).on(column)."
            )


def output_rows(x: UserArray, num_outputs: int) -> Float[Array, "rows d+1"]:
    """Each point once for each output, whose index is appended as the last column.

    It pairs with `y.ravel()` for `y` of shape `(len(x), num_outputs)`, and predictions at these
    rows reshape to that. The array remembers the names and kinds of a table's columns, and the
    new one is named "output".

    Args:
        x: Inputs, of shape `(n,)` or `(n, d)`, or a table.
        num_outputs: How many outputs there are.

    Returns:
        An array of shape `(n * num_outputs, d + 1)`.

    Raises:
        ValueError: If `num_outputs` is not a positive integer.
    """
    points, count = as_points(x, "x"), read_count(num_outputs, "num_outputs", least=1)
    rows, schema = cast_inputs(points, "x", widest_dtype(points.x))
    task = f"{count:,} outputs at {len(rows):,} points"
    require_memory(2 * count * rows.size, rows.dtype, task, "Use fewer.")
    index = np.tile(np.arange(count, dtype=rows.dtype), len(rows))
    rows = array_module(rows).column_stack([rows.repeat(count, axis=0), index])
    if names := schema.names:
        name = next(n for i in itertools.count() if (n := "output" + "_" * i) not in names)
        schema = dataclasses.replace(schema, names=(*names, name))
    return LabelledRows.of(Points(rows, schema))


def as_indices(column: Float[Array, " n"]) -> Int[Array, " n"]:
    """The nearest integers, so that an average of rows, such as an inducing point, has one too."""
    return jnp.rint(column).astype(jnp.int32)


def look_up(table: Float[Array, "outputs ..."], index: Int[Array, " n"]) -> Float[Array, "n ..."]:
    """The rows of `table`; NaN for an index outside it, which only traced inputs can hold."""
    index = jnp.where(index < 0, len(table), index)
    return jnp.take(table, index, axis=0, mode="fill", fill_value=np.nan)


def per_output(value: Array, count: int, label: str) -> Float[Array, " count"]:
    """A parameter that is one number, or one for each output."""
    if jnp.shape(value) not in ((), (count,)):
        raise ValueError(
            f"{label} has shape {jnp.shape(value)}, but there are {count} outputs. "
            "Give one number, or one per output."
        )
    return jnp.broadcast_to(value, (count,))


def check_indices(column: np.ndarray, count: int, reason: str) -> None:
    if (bad := (column % 1 > 0) | (column < 0) | (column >= count)).any():
        raise ValueError(
            f"{reason}, but the index column of x has {column[bad][0]:g} in row "
            f"{np.argwhere(bad)[0, 0]}. Use whole numbers from 0 to {count - 1}."
        )


def output_averages(
    scales: DataScales, values: Float[Array, " n"], index: Int[Array, " n"], count: int
) -> Float[Array, " count"]:
    """The mean of `values` over each output's observed rows; NaN for one that has none."""
    member = _members(scales, index, count)
    first = values[jnp.argmax(member, axis=0)]  # so that a constant comes back exactly
    total = jnp.where(member, values[:, None] - first[None], 0).sum(0)
    return first + total / member.sum(0, dtype=values.dtype)


def output_sizes(scales: DataScales, index: Int[Array, " n"], count: int) -> Float[Array, " count"]:
    """The mean square of each output's targets, or the overall variance where that is 0."""
    size = output_averages(scales, scales.data.masked(scales.data.y) ** 2, index, count)
    return jnp.where(size > 0, size, scales.y_variance)


def pooled_sizes(scales: DataScales, index: Int[Array, " n"], count: int) -> Float[Array, " count"]:
    """`output_sizes`, drawn toward the overall variance for outputs with few rows.

    A size that is further from it than chance explains is in other units, and is left alone.
    """
    size, share = output_sizes(scales, index, count), pooling_shares(scales, index, count)
    degrees = jnp.maximum(_members(scales, index, count).sum(0, dtype=size.dtype) - 1, 1)
    excess = jnp.log(size) - jnp.log(scales.y_variance)
    chance = jnp.exp(degrees / 2 * (excess - jnp.expm1(excess)))  # of the log of a chi-square
    return size * jnp.exp(-excess * share * chance / (chance + _OTHER_UNITS))


def pooling_shares(
    scales: DataScales, index: Int[Array, " n"], count: int
) -> Float[Array, " count"]:
    """How far each output relies on the others: 1 with one row or none, and 0 with enough."""
    rows = _members(scales, index, count).sum(0, dtype=scales.data.y.dtype)
    return jnp.clip((_ENOUGH_ROWS - rows) / (_ENOUGH_ROWS - 1), 0, 1)


def _members(scales: DataScales, index: Int[Array, " n"], count: int) -> Bool[Array, "n count"]:
    return (index[:, None] == np.arange(count, dtype="i4")[None]) & scales.data.observed[:, None]
