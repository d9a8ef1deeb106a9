"""Noise with heavy tails."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr

from gpjax_lite._typing import Scalar, Vector
from gpjax_lite.model.distributions import Normal
from gpjax_lite.model.likelihoods.base import AbstractLikelihood
from gpjax_lite.model.likelihoods.quadrature import gamma_expectation, invert, log_expectation
from gpjax_lite.parameters.module import one_value
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange
from gpjax_lite.parameters.spec import positive

_FEWEST_DEGREES = 2.1  # By default, a fitted model has a finite predictive variance.


class StudentT(AbstractLikelihood):
    """Student's t noise with `df` degrees of freedom, times `scale`: outliers pull little.

    It needs `inference=Laplace()` or `SVGP`.

    Args:
        df: The lower it is, the heavier the tails.
        scale: In the units of y.

    Raises:
        ValueError: If `df` is not positive.
    """

    df: Scalar = eqx.field(converter=positive, default=None)
    scale: Scalar = eqx.field(converter=positive, default=None)

    @final
    def log_prob(self, y: Scalar, f: Scalar) -> Scalar:
        df, scale = self._values
        constant = jax.scipy.special.betaln(df / 2, 0.5) + jnp.log(df) / 2 + jnp.log(scale)
        return -constant - (df + 1) / 2 * jnp.log1p(((y - f) / scale) ** 2 / df)

    def curvature(self, y: Scalar, f: Scalar) -> Scalar:
        """The row's weight in reweighted least squares, scaled to average the Fisher information.

        The second derivative changes sign at outliers, which gives the evidence false peaks.
        """
        df, scale = self._values
        return (df + 1) / (df + 3) * (df + 1) / (df * scale**2 + (y - f) ** 2)

    def predictive_log_prob(self, y: Scalar, latent: Normal) -> Scalar:
        error = y - latent.mean  # Centred first, to keep a large offset out of the nodes.
        zero = jnp.zeros_like(error)
        return log_expectation(lambda f: self.log_prob(error, f), zero, latent.variance, error)

    def predictive_moments(self, latent: Normal) -> tuple[Scalar, Scalar]:
        df, scale = self._values
        noise = jnp.where(df > 2, scale**2 * df / jnp.where(df > 2, df - 2, 1), jnp.inf)
        return latent.mean, latent.variance + noise

    def predictive_quantile(self, probability: Scalar, latent: Normal) -> Scalar:
        df, scale = self._values

        def cdf(error: Scalar) -> Scalar:
            def given_precision(u: Scalar) -> Scalar:
                return ndtr(error / scale / jnp.sqrt(latent.variance / scale**2 + jnp.exp(-u)))

            return gamma_expectation(given_precision, df / 2)

        width = jnp.sqrt(latent.variance + scale**2)
        return latent.mean + invert(cdf, probability, jnp.zeros_like(width), width)

    def latent_scales(self, scales: DataScales) -> DataScales:
        """The targets with outliers clipped, so that those do not inflate the scales."""
        return scales.with_targets(without_outliers(scales.data.y))

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        noise, df = scales.noise(), 4.0
        low, high, lower, upper = map(
            jnp.sqrt, (noise.start_min * 10, noise.start_max / 4, noise.lower, noise.upper)
        )
        return {
            "df": SearchRange(df, df, _FEWEST_DEGREES, 1e3),
            "scale": SearchRange(low, high, lower, upper),
        }

    @property
    def _values(self) -> tuple[Scalar, Scalar]:
        return one_value(self, "df"), one_value(self, "scale")


def without_outliers(y: Vector) -> Vector:
    """`y`, clipped at six median absolute deviations from its median."""
    median = jnp.nanmedian(y)
    reach = 6 * jnp.nanmedian(jnp.abs(y - median))
    reach = jnp.where(reach > 0, reach, jnp.inf)
    return jnp.where(
        y < median - reach, median - reach, jnp.where(y > median + reach, median + reach, y)
    )
