"""Predictive distributions."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite.compilation import is_concrete
from gpjax_lite.data import as_numbers
from gpjax_lite.linalg.blocks import matmul
from gpjax_lite.linalg.cholesky import add_diagonal, cholesky

Values = Float[Array, "*batch n"]


class AbstractPrediction(eqx.Module):
    """A distribution at each of some points."""

    mean: eqx.AbstractVar[Values]
    variance: eqx.AbstractVar[Values]

    @property
    def std(self) -> Values:
        """The standard deviation. Where it is 0, so is its derivative."""
        zero = self.variance == 0
        return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, self.variance)))

    def interval(self, level: float = 0.95) -> tuple[Values, Values]:
        """The central `(lower, upper)` that holds this share of the probability."""
        if is_concrete(level) and not 0 < level < 1:
            raise ValueError(f"level is {level}, but must lie between 0 and 1, such as 0.95.")
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    @abc.abstractmethod
    def quantile(self, probability: Any) -> Values:
        """The value below which `probability` lies, at each point."""

    @abc.abstractmethod
    def log_prob(self, y: Any) -> Values:
        """The log density of one value at each point."""


def read_values(y: Any, shape: tuple[int, ...]) -> Array:
    """One value for each point of a prediction, never broadcast into a matrix."""
    y = as_numbers(y, "y")
    if y.shape not in ((), shape, (*shape, 1), shape[-1:]):
        raise ValueError(f"y has shape {y.shape}, but the prediction has shape {shape}.")
    return jnp.asarray(y[..., 0] if y.shape == (*shape, 1) else y)


class Normal(AbstractPrediction):
    """A Gaussian at some points: joint if it has a `covariance`, otherwise the marginals."""

    mean: Values
    variance: Values
    covariance: Float[Array, "*batch n n"] | None = None

    @staticmethod
    def of(mean: Float[Array, " n"], spread: Float[Array, "n *n"]) -> "Normal":
        """From variances or a covariance matrix, in which rounding may have crossed zero."""
        if spread.ndim == mean.ndim:
            return Normal(mean, jnp.where(spread < 0, 0, spread))
        variance = Normal.of(mean, jnp.diagonal(spread)).variance
        return Normal(mean, variance, jnp.where(jnp.eye(len(mean), dtype=bool), variance, spread))

    def with_noise(self, variance: Float[Array, " n"]) -> "Normal":
        """The distribution after independent noise is added to each point."""
        covariance = None if self.covariance is None else add_diagonal(self.covariance, variance)
        return Normal(self.mean, self.variance + variance, covariance)

    def quantile(self, probability: Any) -> Values:
        deviations = jax.scipy.special.ndtri(jnp.asarray(probability, float))
        return self.mean + self.std * deviations.astype(self.mean.dtype)

    def log_prob(self, y: Any) -> Values:
        y = jnp.broadcast_to(read_values(y, self.mean.shape), self.mean.shape)
        variance = jnp.maximum(self.variance, jnp.finfo(self.variance.dtype).tiny)
        error = y.astype(self.mean.dtype) - self.mean
        return -(error**2 / variance + jnp.log(2 * jnp.pi * variance)) / 2


def draw(
    key: PRNGKeyArray,
    mean: Float[Array, " n"],
    covariance: Float[Array, "n n"],
    prior_variance: Float[Array, " n"],
    count: int,
) -> Float[Array, "count n"]:
    """Joint draws. Rounding error, and so any jitter, is relative to the prior variance."""
    scale = jnp.maximum(prior_variance, 1e-6 * prior_variance.mean())
    factor, _ = cholesky(covariance, scale + jnp.finfo(mean.dtype).tiny ** 0.5)
    return mean[None] + matmul(jax.random.normal(key, (count, len(mean)), mean.dtype), factor.T)
