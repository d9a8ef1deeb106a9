"""Any posterior over one function, seen as Gaussian regression on working targets."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite._typing import Scalar, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.state import AbstractState
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.model.likelihoods.base import AbstractLikelihood, filled_targets
from gpjax_lite.model.likelihoods.gaussian import Gaussian
from gpjax_lite.model.likelihoods.quadrature import expectation
from gpjax_lite.runtime.trees import cast, with_fields


class RegressionView(NamedTuple):
    """With Gaussian noise, the posterior itself.

    Otherwise each row is replaced by the Gaussian that matches its log density's expected slope and
    curvature, as in a step of iteratively reweighted least squares.
    """

    state: AbstractState
    model: Model
    data: Data
    third: Vector | None  # each row's third derivative, over its precision

    @staticmethod
    def of(state: AbstractState, model: Model, data: Data) -> "RegressionView":
        if model.is_gaussian:
            return RegressionView(state, model, data, None)
        working, third = working_targets(state, model, data)
        model = with_fields(model, likelihood=cast(Gaussian(0.0), data.y.dtype))
        model = with_fields(model, inference=model.inference.resolve(model, working))
        return RegressionView(model.inference.condition(model, working), model, working, third)

    def weights(self) -> Vector:
        """α = K⁻¹ (y - mean)."""
        return self.data.masked(self.state.representer_weights(self.model, self.data))

    def skewness(self, solved: Float[Array, "n p"], root: Float[Array, "p p"]) -> Array | float:
        """The pull of a skewed likelihood on the mean of coefficients with covariance `root rootᵀ`.

        Without it, their uncertainty alone would raise the predicted rate of a rare event.
        """
        if self.third is None:
            return 0.0
        variance = (matmul(self.data.known_noise[:, None] * solved, root) ** 2).sum(1)
        return matmul(self.data.masked(self.third * variance), solved) / 2


def working_targets(state: AbstractState, model: Model, data: Data) -> tuple[Data, Vector | None]:
    """The rows as Gaussian observations of the first latent function, and the view's `third`."""
    latent = state.predict_row_latents(model, data, data.x, data.y_std, False)

    def row(
        likelihood: AbstractLikelihood, y: Scalar, mean: Array, variance: Array
    ) -> tuple[Array, ...]:
        def precision(mean: Array) -> Scalar:
            return expectation(lambda f: likelihood.curvature(y, f).ravel()[0], mean, variance)

        slope = jax.grad(likelihood.expected_log_prob, 1)(y, mean, variance)
        found = mean, slope, *jax.value_and_grad(precision)(mean)
        return tuple(value.ravel()[0] for value in found)

    mean, slope, precision, growth = model.likelihood.map_over_rows(
        row, model.likelihood.row_values(data.x), filled_targets(data), latent.mean, latent.variance
    )
    prior = data.average(model.kernel.evaluate_diagonal(data.x))
    precision = jnp.maximum(precision, epsilon(mean.dtype) / jnp.where(prior > 0, prior, 1))
    y = jnp.where(data.observed, mean + slope / precision, jnp.nan)
    working = with_fields(data, y=y, y_std=jnp.sqrt(1 / precision + data.known_noise))
    return working, -growth / precision if model.likelihood.log_concave else None
