"""Posteriors over any number of latent functions, and what `Posterior` shows of them."""

import abc

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import Inputs
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.base import AbstractState, Model
from gpjax_lite.linalg.cholesky import add_diagonal
from gpjax_lite.model.distributions import AbstractPrediction, Normal, draw
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.likelihoods.base import Latent
from gpjax_lite.model.means import mean_at

PerLatent = Float[Array, "m latents"]


def latents_of(model: Model) -> tuple[Latent, ...]:
    return model.likelihood.latent_priors(model.kernel, model.mean)


def kernels_of(model: Model) -> tuple[AbstractKernel, ...]:
    """The kernel of each latent function, or the one that class scores share."""
    return tuple(latent.kernel for latent in latents_of(model))[: model.likelihood.scores or None]


def prior_means(model: Model, x: Inputs) -> PerLatent:
    return jnp.stack([mean_at(latent.mean, x) for latent in latents_of(model)], axis=1)


def prior_variances(model: Model, x: Inputs) -> PerLatent:
    return jnp.stack([latent.kernel.evaluate_diagonal(x) for latent in latents_of(model)], axis=1)


def row_variances(model: Model, x: Inputs, known: Float[Array, "#m"] | float) -> PerLatent:
    """What each row adds to each latent value: `White` terms and, to the first, `known` noise."""
    white = jnp.stack([latent.kernel.evaluate_white(x) for latent in latents_of(model)], axis=1)
    return white.at[:, 0].add(known)


class AbstractLatentState(AbstractState):
    """The state of a method that takes any likelihood. Only `predict_latents` is required."""

    @abc.abstractmethod
    def predict_latents(
        self, model: Model, data: Data, x: Inputs, full_cov: bool
    ) -> tuple[PerLatent, Float[Array, "m latents *m latents"]]:
        """The posterior means less the prior means, and a covariance.

        That is between the latent functions at each point or, with `full_cov`, between all values.
        """

    def predict(
        self, model: Model, data: Data, x: Inputs, full_cov: bool
    ) -> tuple[Float[Array, " m"], Float[Array, " m *m"]]:
        change, covariance = self.predict_latents(model, data, x, full_cov)
        return change[:, 0], covariance[:, 0, ..., 0]

    def predict_scores(self, model: Model, data: Data, x: Inputs, full_cov: bool) -> Normal:
        """Each class's function, in shape `(m, classes)`, with covariances `(classes, m, m)`."""
        change, covariance = self.predict_latents(model, data, x, full_cov)
        own = jnp.einsum("ic...c->ci...", covariance)
        variance = jnp.maximum(jnp.einsum("cii->ic", own) if full_cov else own.T, 0)
        return Normal(prior_means(model, x) + change, variance, own if full_cov else None)

    def sample_scores(
        self, model: Model, data: Data, key: PRNGKeyArray, x: Inputs, count: int
    ) -> Float[Array, "count m latents"]:
        """Draws that are joint over points and classes."""
        change, covariance = self.predict_latents(model, data, x, True)
        mean, scale = (prior_means(model, x) + change).ravel(), prior_variances(model, x).ravel()
        draws = draw(key, mean, covariance.reshape(mean.size, mean.size), scale, count)
        return draws.reshape(count, *change.shape)

    def predict_targets(
        self, model: Model, data: Data, x: Inputs, y_std: Array | None, full_cov: bool
    ) -> AbstractPrediction:
        """New observations, for a likelihood with several latent functions."""
        if full_cov:
            raise ValueError(
                f"{type(model.likelihood).__name__} predicts each observation on its own. "
                "Drop full_cov, or use predict_f or sample for the latent function."
            )
        change, covariance = self.predict_latents(model, data, x, False)
        covariance = add_diagonal(
            covariance, row_variances(model, x, 0 if y_std is None else y_std**2)
        )
        variance = jnp.maximum(jnp.einsum("icc->ic", covariance), 0)
        latent = Normal(prior_means(model, x) + change, variance, covariance)
        return model.likelihood.predict(latent, x)
