"""The training rows, as regression on a few features needs them."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gpjax_lite._typing import Inputs, Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.model import Model
from gpjax_lite.linalg.rounding import epsilon


class RegressionRows(NamedTuple):
    """What Gaussian regression needs of each row."""

    x: Inputs
    residual: Float[Array, " n"]
    noise: Float[Array, " n"]

    @staticmethod
    def of(model: Model, data: Data) -> "RegressionRows":
        """A low-rank covariance is singular, so the noise has a floor near rounding error."""
        floor = epsilon(data.y.dtype) ** (2 / 3)
        floor *= usable_scale(model.kernel.evaluate_diagonal(data.x), data.observed)
        return RegressionRows(
            data.x, model.residual(data), jnp.maximum(model.noise_variance(data), floor)
        )

    def jitter(self, model: Model, data: Data) -> Scalar:
        """The most that the floor added to any row's noise."""
        return data.masked(self.noise - model.noise_variance(data)).max()


def usable_scale(
    variances: Float[Array, " n"], counted: Bool[Array, " n"] | bool = True
) -> Float[Array, " n"]:
    """The variances, with the largest in place of any that is zero."""
    largest = jnp.where(counted, variances, 0).max()
    return jnp.where(variances > 0, variances, jnp.where(largest > 0, largest, 1))
