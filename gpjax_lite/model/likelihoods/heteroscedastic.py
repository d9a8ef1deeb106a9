"""Gaussian noise whose size varies with the inputs."""

import math
from typing import ClassVar, final

import equinox as eqx
import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, Float

from gpjax_lite._typing import Scalar
from gpjax_lite.model.distributions import Normal
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.kernels.stationary import Matern52
from gpjax_lite.model.likelihoods.base import AbstractLikelihood, Latent
from gpjax_lite.model.likelihoods.quadrature import expectation, invert, log_expectation
from gpjax_lite.model.means import AbstractMean, ConstantMean, Mean
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange, nested

Pair = Float[Array, "2"]  # the function, and the log variance of the noise


class Heteroscedastic(AbstractLikelihood):
    """Gaussian noise whose log variance is a second GP, with its own `kernel` and `mean`.

    Args:
        kernel: The covariance of the log of the noise variance.
        mean: Its prior mean.
    """

    leverage_rounds: ClassVar[int] = 3

    kernel: AbstractKernel = eqx.field(default_factory=Matern52)
    mean: Mean = eqx.field(default_factory=ConstantMean)

    def __check_init__(self) -> None:
        if not isinstance(self.kernel, AbstractKernel):
            raise TypeError(f"kernel is {self.kernel!r}. Pass one such as Matern52().")
        if not callable(self.mean) or isinstance(self.mean, type):
            raise TypeError(f"mean is {self.mean!r}. Pass one such as ConstantMean(-2.0).")

    @property
    def latent_count(self) -> int:
        return 2

    def latent_priors(self, kernel: AbstractKernel, mean: Mean) -> tuple[Latent, ...]:
        return Latent(kernel, mean), Latent(self.kernel, self.mean)

    @final
    def log_prob(self, y: Scalar, f: Pair) -> Scalar:
        return _log_normal((y - f[0]) ** 2, f[1])

    def expected_log_prob(self, y: Scalar, mean: Pair, variance: Pair) -> Scalar:
        return _log_normal(((y - mean[0]) ** 2 + variance[0]) * jnp.exp(variance[1] / 2), mean[1])

    def curvature(self, y: Scalar, f: Pair) -> Pair:
        """The Fisher information. The Hessian itself is never negative definite."""
        return jnp.stack([jnp.exp(-f[1]), jnp.full_like(y, 0.5)])

    def mode_objective(self, y: Scalar, f: Pair, leverage: Scalar) -> Scalar:
        """The density with the function integrated out, to first order in the log noise.

        At the joint mode of a function and its noise, the function absorbs part of the noise, and
        intervals are too narrow. Integrating it out adds a log determinant, whose slope in each
        row's log noise is half that row's leverage.
        """
        return self.log_prob(y, f) + leverage * f[1] / 2

    def mode_curvature(self, y: Scalar, f: Pair, leverage: Scalar) -> Pair:
        """The higher a row's leverage, the less information it holds on its own noise."""
        return self.curvature(y, f).at[1].multiply(1 - leverage)

    def predictive_log_prob(self, y: Scalar, latent: Normal) -> Scalar:
        square = (y - latent.mean[0]) ** 2

        def given_noise(g: Scalar) -> Scalar:
            return _log_normal(square, _log_total(latent, g))

        return log_expectation(given_noise, latent.mean[1], latent.variance[1])

    def predictive_moments(self, latent: Normal) -> tuple[Scalar, Scalar]:
        noise = jnp.exp(latent.mean[1] + latent.variance[1] / 2)
        return latent.mean[0], latent.variance[0] + noise

    def predictive_quantile(self, probability: Scalar, latent: Normal) -> Scalar:
        def std(g: Scalar) -> Scalar:
            return jnp.exp(_log_total(latent, g) / 2)

        def cdf(error: Scalar) -> Scalar:
            return expectation(lambda g: ndtr(error / std(g)), latent.mean[1], latent.variance[1])

        width = std(latent.mean[1])
        return latent.mean[0] + invert(cdf, probability, jnp.zeros_like(width), width)

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        noise = scales.noise()
        low, high, lower, upper = map(
            jnp.log, (noise.start_min * 10, noise.start_max / 4, noise.lower, noise.upper)
        )
        scales = scales.with_targets(jnp.full_like(scales.data.y, (low + high) / 2))
        ranges = nested(
            "kernel", self.kernel.search_ranges(scales._replace(max_variance_ratio=100.0))
        )
        if isinstance(self.mean, AbstractMean):
            ranges |= nested("mean", self.mean.search_ranges(scales))
            if self.mean.intercept_name is not None:
                ranges[f"mean.{self.mean.intercept_name}"] = SearchRange(low, high, lower, upper)
        return ranges


def _log_normal(square: Scalar, log_variance: Scalar) -> Scalar:
    return -(math.log(2 * math.pi) + log_variance + square * jnp.exp(-log_variance)) / 2


def _log_total(latent: Normal, g: Scalar) -> Scalar:
    """The log variance of an observation whose noise has the log variance `g`."""
    variance = latent.variance[0]
    return jnp.logaddexp(jnp.log(jnp.maximum(variance, jnp.finfo(variance.dtype).tiny)), g)
