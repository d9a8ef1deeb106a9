"""Posteriors over any number of latent functions, and what `Posterior` shows of them."""

import abc
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import Inputs, Matrix, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.state import (
    AbstractProjectionState,
    AbstractState,
    Prediction,
    unsupported,
)
from gpjax_lite.linalg.cholesky import add_diagonal
from gpjax_lite.model.distributions import Normal
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.likelihoods.base import Latent
from gpjax_lite.model.likelihoods.predictive import no_joint_prediction
from gpjax_lite.model.means import mean_at
from gpjax_lite.model.sampling import draw

PerLatent = Float[Array, "m latents"]


def latent_priors(model: Model) -> tuple[Latent, ...]:
    """The prior of each latent function, or the one that they share."""
    return model.likelihood.latent_priors(model.kernel, model.mean)


def kernels_of(model: Model) -> tuple[AbstractKernel, ...]:
    return tuple(latent.kernel for latent in latent_priors(model))


def _per_latent(model: Model, function: Callable[[Latent], Vector]) -> PerLatent:
    columns = jnp.stack([function(latent) for latent in latent_priors(model)], axis=1)
    return jnp.broadcast_to(columns, (len(columns), model.likelihood.latent_count))


def prior_means(model: Model, x: Inputs) -> PerLatent:
    return _per_latent(model, lambda latent: mean_at(latent.mean, x))


def prior_variances(model: Model, x: Inputs) -> PerLatent:
    return _per_latent(model, lambda latent: latent.kernel.evaluate_diagonal(x))


def row_variances(model: Model, x: Inputs, known: Float[Array, "#m"] | float) -> PerLatent:
    """What each row adds to each latent value: `White` terms and, to the first, `known` noise."""
    white = _per_latent(model, lambda latent: latent.kernel.evaluate_white(x))
    return white.at[:, 0].add(known)


class AbstractLatentState(AbstractProjectionState):
    """The state of a method that takes any likelihood. Only `predict_latents` is required."""

    @abc.abstractmethod
    def predict_latents(
        self, model: Model, data: Data, x: Inputs, full_cov: bool
    ) -> tuple[PerLatent, Float[Array, "m latents *m latents"]]:
        """The posterior of all the latent functions.

        Args:
            model: The model that was conditioned.
            data: Its n training rows.
            x: Checked inputs, of shape `(m, d)`.
            full_cov: Whether the covariance is between all the values, or only between the
                functions at each point.

        Returns:
            The posterior means less the prior means, `(m, latents)`, and a covariance of shape
            `(m, latents, latents)` or, with `full_cov`, `(m, latents, m, latents)`.
        """

    def predict(self, model: Model, data: Data, x: Inputs, full_cov: bool) -> Prediction:
        change, covariance = self.predict_latents(model, data, x, full_cov)
        return change[:, 0], covariance[:, 0, ..., 0]

    def predict_f(self, model: Model, data: Data, x: Inputs, full_cov: bool) -> Normal:
        """The latent function, or one for each class, with the arguments of `AbstractState`'s.

        Several functions have a mean of shape `(m, latents)`, and covariances `(latents, m, m)`.
        """
        if not model.likelihood.function_shape:
            return AbstractState.predict_f(self, model, data, x, full_cov)
        change, covariance = self.predict_latents(model, data, x, full_cov)
        own = jnp.einsum("ic...c->ci...", covariance)
        variance = jnp.maximum(jnp.einsum("cii->ic", own) if full_cov else own.T, 0)
        return Normal(prior_means(model, x) + change, variance, own if full_cov else None)

    def sample(self, model: Model, data: Data, key: PRNGKeyArray, x: Inputs, count: int) -> Array:
        """Draws of the latent function, with the arguments of `AbstractState.sample`.

        Draws of several functions have shape `(count, m, latents)`, and are joint over points and
        functions.
        """
        if not model.likelihood.function_shape:
            return AbstractState.sample(self, model, data, key, x, count)
        change, covariance = self.predict_latents(model, data, x, True)
        mean, scale = (prior_means(model, x) + change).ravel(), prior_variances(model, x).ravel()
        draws = draw(key, mean, covariance.reshape(mean.size, mean.size), scale, count)
        return draws.reshape(count, *change.shape)

    def predict_row_latents(
        self, model: Model, data: Data, x: Inputs, y_std: Array | None, full_cov: bool
    ) -> Normal:
        if model.likelihood.latent_count == 1:
            return AbstractState.predict_row_latents(self, model, data, x, y_std, full_cov)
        if full_cov:
            raise no_joint_prediction(model.likelihood)
        change, covariance = self.predict_latents(model, data, x, False)
        covariance = add_diagonal(
            covariance, row_variances(model, x, 0 if y_std is None else y_std**2)
        )
        variance = jnp.maximum(jnp.einsum("icc->ic", covariance), 0)
        return Normal(prior_means(model, x) + change, variance, covariance)

    def representer_weights(self, model: Model, data: Data) -> Vector:
        raise unsupported(model, "weights")

    def smoother_weights(self, model: Model, data: Data, x: Inputs) -> Matrix:
        raise unsupported(model, "smoother weights")
