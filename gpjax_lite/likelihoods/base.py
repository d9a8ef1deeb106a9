"""The likelihood interface."""

import abc
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite.data import Data
from gpjax_lite.kernels.base import AbstractKernel
from gpjax_lite.likelihoods.quadrature import Scalar, deviation, normal_rule
from gpjax_lite.means import Mean
from gpjax_lite.params.module import Parametrised
from gpjax_lite.params.ranges import Range, Summary
from gpjax_lite.predictions import AbstractPrediction, Normal

Latents = Float[Array, "*latents"]  # at one point: a scalar, or a vector if there are several


class Latent(NamedTuple):
    """The prior of one latent function."""

    kernel: AbstractKernel
    mean: Mean


class AbstractLikelihood(Parametrised):
    """The distribution of an observation given the latent function's value.

    Subclass it with some fields and `log_prob`. Fields are positive parameters unless wrapped in
    `param` or declared static.
    """

    # Whether the latent functions are scores, one for each class, of which only differences
    # matter. `predict_f` then shows them all; otherwise it shows the first.
    scores: ClassVar[bool] = False

    @abc.abstractmethod
    def log_prob(self, y: Scalar, f: Latents) -> Scalar:
        """The normalised log density of one observation."""

    # The rest is for inference and fitting. Each method has a default that needs only `log_prob`.

    @property
    def latent_count(self) -> int:
        """How many latent functions there are."""
        return 1

    def latents(self, kernel: AbstractKernel, mean: Mean) -> tuple[Latent, ...]:
        """The independent prior of each latent function, given the model's kernel and mean."""
        return (Latent(kernel, mean),) * self.latent_count

    def expected_log_prob(self, y: Scalar, mean: Latents, variance: Latents) -> Scalar:
        """The mean of `log_prob` over independent Gaussian latent values."""
        nodes, weights = (v.astype(mean.dtype) for v in normal_rule(mean.size))
        f = mean[None] + deviation(variance)[None] * nodes.reshape(-1, *mean.shape)
        return (weights * jax.vmap(lambda f: self.log_prob(y, f))(f)).sum()

    def predict(self, latent: Normal, x: Float[Array, "n d"]) -> AbstractPrediction:
        """The distribution of new observations at `x`.

        With several latent functions, `latent` holds the joint Gaussian of their values at each
        point: its mean has shape `(n, latents)`.
        """
        raise NotImplementedError

    def resolve(self, data: Data) -> Self:
        """Settle what depends on the data. They are concrete unless the caller traces them."""
        return self

    def check_targets(self, y: Float[np.ndarray, " n"]) -> None:
        """Raise if concrete targets, other than NaN, lie outside the support."""

    def latent_summary(self, summary: Summary) -> Summary:
        """The data on the scale of the latent function, for the mean's and kernel's starts."""
        return summary

    def amplitudes(self) -> list[str] | None:
        """Trained parameters that, multiplied by c together, multiply the noise variance by c."""
        return None

    def ranges(self, summary: Summary) -> dict[str, Range]:
        """Where to look for each parameter."""
        return {}


def filled_targets(data: Data) -> Float[Array, " n"]:
    """`y` with a value from the support in rows that were not observed, so that no NaN spreads."""
    first = jnp.where(data.count > 0, data.y[jnp.argmax(data.observed)], 1)
    return jnp.where(data.observed, data.y, jax.lax.stop_gradient(first))
