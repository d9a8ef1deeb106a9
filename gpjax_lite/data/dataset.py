"""Checked observations and inputs."""

import dataclasses
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from gpjax_lite._typing import CheckedArray, ColumnNames, Number
from gpjax_lite.data.schema import Schema, column_positions
from gpjax_lite.runtime.trees import is_concrete


class Data(eqx.Module):
    """Observations in one dtype. A NaN in `y` marks a row that takes no part.

    Attributes:
        x: Inputs, of shape `(n, d)`.
        y: Targets, of shape `(n,)`.
        y_std: The standard deviation of each row's known noise, of shape `(n,)`, or None.
        schema: The names and kinds of the input columns.
        complete: Whether `y` is known to hold no NaN.
    """

    x: Float[Array, "n d"]
    y: Float[Array, " n"]
    y_std: Float[Array, " n"] | None = None
    schema: Schema = eqx.field(static=True, default=Schema())

    # Whether no y is NaN. If so, neither the mask nor any covariance depends on y.
    complete: bool = eqx.field(static=True, default=False)

    @property
    def columns(self) -> ColumnNames:
        """The names of the input columns, or None if they have none."""
        return self.schema.names

    @property
    def observed(self) -> Bool[Array, " n"]:
        """Whether each row has a target: a mask of shape `(n,)`."""
        return jnp.ones(len(self.x), bool) if self.complete else ~jnp.isnan(self.y)

    @property
    def num_outputs(self) -> int:
        """How many targets each row has."""
        return 1

    @property
    def missing(self) -> Bool[np.ndarray, " n"]:
        """The rows that were not observed, of concrete data."""
        return np.isnan(np.asarray(self.y))

    @property
    def count(self) -> Float[Array, ""]:
        """How many rows were observed, as a float in the dtype of `y`."""
        return self.observed.sum(dtype=self.y.dtype)

    @property
    def constant(self) -> Bool[Array, ""]:
        """Whether the observed targets are all one value."""
        return (~self.observed | (self.y == self.y[jnp.argmax(self.observed)])).all()

    @property
    def valid(self) -> Bool[Array, ""]:
        """Whether the values pass `read_data`'s checks, which cannot raise on traced data."""
        std = 0 if self.y_std is None else self.masked(self.y_std)
        rows = ~jnp.isinf(self.y) & jnp.isfinite(std) & (std >= 0)
        return jnp.isfinite(self.x).all() & rows.all()

    @property
    def known_noise(self) -> Float[Array, " n"]:
        """The variance that `y_std` adds to each row."""
        if self.y_std is None:
            return jnp.zeros_like(self.y)
        std, most = self.masked(self.y_std), jnp.finfo(self.y.dtype).max ** 0.5 / 8
        return jnp.where(std > most, most, std) ** 2

    def residual(self, mean: Float[Array, "#n"]) -> Float[Array, " n"]:
        """`y - mean`, and zero in rows that were not observed."""
        return self.masked(self.y - mean)

    def masked(self, values: Float[Array, "n ..."], fill: Number = 0) -> Float[Array, "n ..."]:
        """`values` in the rows that were observed, and `fill` in the others."""
        return jnp.where(jnp.expand_dims(self.observed, range(1, values.ndim)), values, fill)

    def padded(self, size: int) -> Self:
        """The data with unobserved copies of the last row added, up to `size` rows."""
        rows = len(self.y)
        copied = jax.tree.map(lambda column: column[repeat_last(rows, size)], self)
        xp = copied.y.__array_namespace__()
        return dataclasses.replace(copied, y=xp.where(np.arange(size) < rows, copied.y, np.nan))

    def without_origins(self) -> Self:
        """The data, for new inputs that have been read already and so must not be shifted again."""
        return dataclasses.replace(self, schema=dataclasses.replace(self.schema, origins=()))

    def average(self, values: Float[Array, "n ..."]) -> Float[Array, "..."]:
        """The mean of `values`, of shape `(n, ...)`, over observed rows; zero if there are none."""
        return self.masked(values).sum(0) / jnp.maximum(self.count, 1)


class SameRows(Data):
    """Data whose mask does not depend on `y`, so that a batch of targets shares one covariance."""

    mask: Bool[Array, " n"] = eqx.field(kw_only=True)

    @property
    def observed(self) -> Bool[Array, " n"]:
        return self.mask


class Points(NamedTuple):
    """Inputs that have been read, and what their columns mean. Any reader takes them again."""

    x: CheckedArray
    schema: Schema = Schema()

    def in_own_units(self) -> "Points":
        """With any origins added back, in float64 unless they are traced."""
        if not self.schema.origins:
            return self
        x = np.asarray(self.x) if is_concrete(self.x) else self.x
        origins = np.reshape(self.schema.origins, (1,) * (x.ndim - 1) + (-1,))
        return Points(x + origins, dataclasses.replace(self.schema, origins=()))

    def selected(self, wanted: ColumnNames, name: str) -> "Points":
        """The `wanted` columns in that order, if both sides have names. It needs no origins."""
        if not (wanted and self.schema.names) or wanted == self.schema.names:
            return self
        positions = column_positions(wanted, self.schema.names, name)
        return Points(self.x[:, positions], Schema.of(map(self.schema.content, positions), wanted))


def repeat_last(
    length: int | Int[np.ndarray, "*batch 1"], size: int
) -> Int[np.ndarray, "*batch size"]:
    """The positions that cut `length` rows to `size`, or pad them with copies of the last."""
    return np.clip(np.arange(size), 0, np.maximum(length - 1, 0))
