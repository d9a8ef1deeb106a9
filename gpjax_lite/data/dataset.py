"""Checked observations and inputs."""

import dataclasses
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from gpjax_lite._typing import ColumnNames, Number


class Data(eqx.Module):
    """Observations in one dtype. A NaN in `y` marks a row that takes no part."""

    x: Float[Array, "n d"]
    y: Float[Array, " n"]
    y_std: Float[Array, " n"] | None = None
    columns: ColumnNames = eqx.field(static=True, default=None)
    dates: tuple[int, ...] = eqx.field(static=True, default=())  # the columns that held dates

    # Whether no y is NaN. If so, neither the mask nor any covariance depends on y.
    complete: bool = eqx.field(static=True, default=False)

    @property
    def observed(self) -> Bool[Array, " n"]:
        return jnp.ones(len(self.x), bool) if self.complete else ~jnp.isnan(self.y)

    @property
    def missing(self) -> Bool[np.ndarray, " n"]:
        """The rows that were not observed, of concrete data."""
        return np.isnan(np.asarray(self.y))

    @property
    def count(self) -> Float[Array, ""]:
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
        return self.masked(self.y_std) ** 2

    def residual(self, mean: Float[Array, "#n"]) -> Float[Array, " n"]:
        """`y - mean`, and zero in rows that were not observed."""
        return self.masked(self.y - mean)

    def masked(self, values: Float[Array, "n ..."], fill: Number = 0) -> Float[Array, "n ..."]:
        """`values` in the rows that were observed, and `fill` in the others."""
        return jnp.where(jnp.expand_dims(self.observed, range(1, values.ndim)), values, fill)

    def padded(self, size: int) -> Self:
        """The data followed by unobserved copies of the last row, which suit any kernel."""
        rows = len(self.y)
        copied = jax.tree.map(lambda column: column[repeat_last(rows, size)], self)
        xp = copied.y.__array_namespace__()
        return dataclasses.replace(copied, y=xp.where(np.arange(size) < rows, copied.y, np.nan))

    def average(self, values: Float[Array, "n ..."]) -> Float[Array, "..."]:
        """The mean over observed rows; zero if there are none."""
        return self.masked(values).sum(0) / jnp.maximum(self.count, 1)


class Points(NamedTuple):
    """Inputs, with their column names if they came from a table."""

    x: Float[Array, "n d"]
    columns: ColumnNames


def repeat_last(
    length: int | Int[np.ndarray, "*batch 1"], size: int
) -> Int[np.ndarray, "*batch size"]:
    """The positions that cut `length` rows to `size`, or pad them with copies of the last."""
    return np.clip(np.arange(size), 0, np.maximum(length - 1, 0))
