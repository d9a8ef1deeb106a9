"""A likelihood of positive values."""

from typing import ClassVar, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, ndtr
from jaxtyping import Float

from gpjax_lite._typing import Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.linalg.rounding import positive_sqrt
from gpjax_lite.model.distributions import Normal
from gpjax_lite.model.likelihoods.base import AbstractLikelihood
from gpjax_lite.model.likelihoods.quadrature import gamma_expectation, invert
from gpjax_lite.parameters.module import one_value
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange
from gpjax_lite.parameters.spec import positive


class Gamma(AbstractLikelihood):
    """Positive values whose spread grows with their level. The latent function is their log mean.

    Args:
        shape: A value of mean μ has the variance `μ² / shape`.
    """

    log_concave: ClassVar[bool] = True
    support: ClassVar[str | None] = "positive"

    shape: Scalar = eqx.field(converter=positive, default=None)

    @final
    def log_prob(self, y: Scalar, f: Scalar) -> Scalar:
        shape, excess = one_value(self, "shape"), jnp.log(y) - f
        highest = shape * jnp.log(shape) - shape - gammaln(shape)
        return highest + shape * (excess - jnp.expm1(excess)) - jnp.log(y)

    def curvature(self, y: Scalar, f: Scalar) -> Scalar:
        return one_value(self, "shape") * jnp.exp(jnp.log(y) - f)

    def variance_shift(self, y: Scalar, f: Scalar, covariance: Scalar) -> Scalar:
        return -covariance / 2

    def expected_log_prob(self, y: Scalar, mean: Scalar, variance: Scalar) -> Scalar:
        return self.log_prob(y, mean - variance / 2) - one_value(self, "shape") * variance / 2

    def predictive_moments(self, latent: Normal) -> tuple[Scalar, Scalar]:
        mean = jnp.exp(latent.mean + latent.variance / 2)
        excess = jnp.expm1(latent.variance) + jnp.exp(latent.variance) / one_value(self, "shape")
        return mean, excess * mean**2

    def predictive_quantile(self, probability: Scalar, latent: Normal) -> Scalar:
        shape, std = one_value(self, "shape"), positive_sqrt(latent.variance)

        def below(excess: Scalar) -> Scalar:
            return gamma_expectation(lambda u: ndtr((excess - u) / std), shape, excess)

        zero = jnp.zeros_like(std)
        return jnp.exp(latent.mean + invert(below, probability, zero, jax.lax.rsqrt(shape) + std))

    def resolve(self, data: Data) -> Self:
        if data.y_std is not None:
            raise ValueError("y_std has no meaning for Gamma. Leave it out.")
        return self

    def check_targets(self, y: Float[np.ndarray, "*n"]) -> None:
        if (bad := y <= 0).any():
            raise ValueError(
                f"y holds {y[bad][0]:g} ({bad.sum()} bad in all), but Gamma needs positive values. "
                "For values that may be 0, use Gaussian() with transform=YeoJohnson()."
            )

    def latent_scales(self, scales: DataScales) -> DataScales:
        return scales.with_targets(jnp.log(scales.data.y))

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        least = 1 / jnp.minimum(scales.y_variance, 2)
        return {"shape": SearchRange(least, 30 * least, 1e-2, 1e4 * least)}
