"""Gaussian noise."""

import abc
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite._typing import Inputs, Scalar, Vector
from gpjax_lite.model.distributions import Normal
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.likelihoods.base import AbstractLikelihood
from gpjax_lite.parameters.module import if_trained, one_value
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange, nested, nested_names
from gpjax_lite.parameters.spec import nonnegative


class AbstractGaussian(AbstractLikelihood):
    """Additive Gaussian noise: the family for which inference has a closed form."""

    variance: Float[Array, ""] = eqx.field(converter=nonnegative, default=None)
    kernel: AbstractKernel | None = None

    @abc.abstractmethod
    def own_variance_at(self, x: Inputs) -> Vector:
        """The entry of `variance` that applies to each row of `x`, of shape `(n,)`."""

    @final
    def noise_variance_at(self, x: Inputs) -> Vector:
        """The variance of this likelihood's independent noise on each row of `x`: shape `(n,)`."""
        noise = self.own_variance_at(x)
        return noise if self.kernel is None else noise + self.kernel.evaluate_white(x)

    @final
    def log_prob(self, y: Float[Array, ""], f: Float[Array, ""]) -> Float[Array, ""]:
        return jax.scipy.stats.norm.logpdf(y, f, jnp.sqrt(self.variance))

    @final
    def curvature(self, y: Scalar, f: Scalar) -> Scalar:
        return 1 / self.variance

    @final
    def expected_log_prob(self, y: Scalar, mean: Scalar, variance: Scalar) -> Scalar:
        return self.log_prob(y, mean) - variance / (2 * self.variance)

    @final
    def predict(self, latent: Normal, x: Float[Array, "n d"]) -> Normal:
        return latent.with_noise(self.noise_variance_at(x))

    @final
    def predictive_log_prob(self, y: Scalar, latent: Normal) -> Scalar:
        mean, variance = self.predictive_moments(latent)
        return jax.scipy.stats.norm.logpdf(y, mean, jnp.sqrt(variance))

    @final
    def predictive_moments(self, latent: Normal) -> tuple[Array, Array]:
        return latent.mean, latent.variance + self.variance

    @final
    def predictive_quantile(self, probability: Scalar, latent: Normal) -> Array:
        mean, variance = self.predictive_moments(latent)
        return jax.scipy.stats.norm.ppf(probability, mean, jnp.sqrt(variance))

    def latent_scales(self, scales: DataScales) -> DataScales:
        return scales

    def scale_parameter_names(self) -> list[str] | None:
        own = if_trained(self, "variance")
        if own is None or self.kernel is None:
            return own
        names = nested_names("kernel", self.kernel.scale_parameter_names())
        return names and own + names

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        scales = scales._replace(min_variance_fraction=1e-3)
        correlated = (
            {} if self.kernel is None else nested("kernel", self.kernel.search_ranges(scales))
        )
        return {"variance": scales.noise()} | correlated


class Gaussian(AbstractGaussian):
    """Independent Gaussian noise of some `variance`, plus noise correlated by a `kernel`.

    Args:
        variance: In the units of y squared. Use `fixed(0.0)` for data without noise.
        kernel: The covariance of any correlated noise, which `predict_f` leaves out.

    Raises:
        ValueError: If `variance` is negative.
    """

    @final
    def own_variance_at(self, x: Inputs) -> Vector:
        return jnp.full(len(x), one_value(self, "variance"), x.dtype)
