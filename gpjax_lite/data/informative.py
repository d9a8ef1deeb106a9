"""Tell the rows that say something of y from those that a huge error bar switches off."""

import jax
import jax.numpy as jnp

from gpjax_lite._typing import Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.runtime.trees import stop_gradient, with_fields

_IGNORED = 10.0  # standard deviations of y


def informative(data: Data) -> Data:
    """The data without the rows whose `y_std` says to ignore them, whatever their `y`."""
    if data.y_std is None:
        return data
    rows, std = stop_gradient((data, data.y_std))
    y = rows.residual(jnp.nanmedian(rows.y))

    def reweighted(_: int, spread: Scalar) -> Scalar:
        """The standard deviation of y, with little weight on rows whose error bars exceed it."""
        weights = rows.masked(1 / (1 + (std / spread) ** 2)) ** 2
        weights /= weights.sum()
        return jnp.linalg.norm(jnp.sqrt(weights) * (y - (weights * y).sum()))

    ignored = std > _IGNORED * jax.lax.fori_loop(0, 16, reweighted, jnp.abs(y).max())
    rest = with_fields(data, y=jnp.where(ignored, jnp.nan, data.y), complete=False)
    return with_fields(rest, y=jnp.where((rest.count < 3) | rest.constant, data.y, rest.y))
