"""Checked observations and inputs."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from gpjax_lite._typing import ColumnNames


class Data(eqx.Module):
    """Observations in one dtype. A NaN in `y` marks a row that takes no part."""

    x: Float[Array, "n d"]
    y: Float[Array, " n"]
    y_std: Float[Array, " n"] | None = None
    columns: ColumnNames = eqx.field(static=True, default=None)
    dates: tuple[int, ...] = eqx.field(static=True, default=())  # the columns that held dates

    @property
    def observed(self) -> Bool[Array, " n"]:
        return ~jnp.isnan(self.y)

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
        """Whether the values pass the checks that only concrete data can raise on."""
        std = 0 if self.y_std is None else jnp.where(self.observed, self.y_std, 0)
        rows = ~jnp.isinf(self.y) & jnp.isfinite(std) & (std >= 0)
        return jnp.isfinite(self.x).all() & rows.all()

    @property
    def known_noise(self) -> Float[Array, " n"]:
        """The variance that `y_std` adds to each row."""
        if self.y_std is None:
            return jnp.zeros_like(self.y)
        return jnp.where(self.observed, self.y_std, 0) ** 2

    def residual(self, mean: Float[Array, "#n"]) -> Float[Array, " n"]:
        """`y - mean`, and zero in rows that were not observed."""
        return jnp.where(self.observed, self.y - mean, 0)

    def average(self, values: Float[Array, "n ..."]) -> Float[Array, "..."]:
        """The mean over observed rows; zero if there are none."""
        return jnp.where(self.observed, values.T, 0).T.sum(0) / jnp.maximum(self.count, 1)


class Points(NamedTuple):
    """Inputs, with their column names if they came from a table."""

    x: Float[Array, "n d"]
    columns: ColumnNames
