"""Counts with an exposure, and the Poisson likelihood."""

import abc
import math
from typing import ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, ndtr

from gpjax_lite._typing import Scalar
from gpjax_lite.linalg.rounding import positive_sqrt
from gpjax_lite.model.distributions import Normal
from gpjax_lite.model.likelihoods.base import AbstractDiscrete
from gpjax_lite.model.likelihoods.quadrature import Function, gamma_expectation, invert
from gpjax_lite.parameters.search_ranges import DataScales


class AbstractCounts(AbstractDiscrete):
    """Counts whose mean is `exposure * exp(f)`."""

    support: ClassVar[str | None] = "counts"
    column_field: ClassVar[str | None] = "exposure"

    exposure: int | str | None = eqx.field(static=True, default=None, kw_only=True)
    _row: Scalar | None = eqx.field(default=None, init=False, repr=False)

    @property
    def largest(self) -> float:
        return math.inf

    def advice(self, y: np.ndarray) -> str:
        return "counts: whole numbers from 0. For other values use Gaussian() or StudentT()."

    def check_column(self, values: np.ndarray) -> None:
        if (bad := values <= 0).any():
            raise ValueError(
                f"The exposure holds {values[bad][0]:g}. Drop rows without a positive one."
            )

    @final
    def log_mean(self, f: Scalar) -> Scalar:
        """The log of the expected count: the latent value `f`, plus the log of any exposure."""
        return f if self._row is None else f + jnp.log(self._row)

    def predictive_quantile(self, probability: Scalar, latent: Normal) -> Scalar:
        mean, std = jax.lax.stop_gradient(
            (self.log_mean(latent.mean), positive_sqrt(latent.variance))
        )

        def fewer_than(log_count: Scalar) -> Scalar:
            """P(y < k), as the probability that the k-th event comes after the time 1."""
            log_count = jnp.clip(log_count, -1, 60)
            gap = log_count - mean
            return self._over_waiting_time(
                lambda u: ndtr((u + gap) / std), jnp.exp(log_count), -gap
            )

        log_count = invert(fewer_than, probability, mean, jnp.ones_like(mean))
        return jnp.ceil(jnp.exp(jnp.maximum(log_count, -1))) - 1

    @abc.abstractmethod
    def _over_waiting_time(self, function: Function, count: Scalar, step: Scalar) -> Scalar:
        """The mean of `function(log(t / count))`, which may jump at `step`.

        t is the time until so many events have happened, when the latent rate is 1.
        """

    def latent_scales(self, scales: DataScales) -> DataScales:
        data = scales.data
        zero = jnp.minimum(scales.y_centre + 1 / (data.count + 1), 1) / 2  # keeps the log finite
        return scales.with_targets(
            jnp.log((data.y + zero) / self.row_values(data.x).get("_row", 1))
        )


class Poisson(AbstractCounts):
    """Counts. The latent function is the log of their rate.

    Args:
        exposure: The name or position of a column of x that multiplies each row's rate.
    """

    @final
    def log_prob(self, y: Scalar, f: Scalar) -> Scalar:
        # Measured from the peak, as y f - exp(f) - log y! loses its digits at large counts.
        k, f = jnp.maximum(y, 1), self.log_mean(f)
        excess = f - jnp.log(k)
        stirling = -jnp.log(2 * jnp.pi * k) / 2 - (1 - 1 / (30 * k**2)) / (12 * k)
        highest = jnp.where(k > 200, stirling, k * jnp.log(k) - k - gammaln(k + 1))
        value = jnp.where(y > 0, highest + k * (excess - jnp.expm1(excess)), -jnp.exp(f))
        return value + jnp.where(self.supports(y), 0, jnp.nan)

    def curvature(self, y: Scalar, f: Scalar) -> Scalar:
        return jnp.exp(self.log_mean(f))

    def variance_shift(self, y: Scalar, f: Scalar, covariance: Scalar) -> Scalar:
        return covariance / 2

    def expected_log_prob(self, y: Scalar, mean: Scalar, variance: Scalar) -> Scalar:
        return self.log_prob(y, mean + variance / 2) - y * variance / 2

    def predictive_moments(self, latent: Normal) -> tuple[Scalar, Scalar]:
        rate = jnp.exp(self.log_mean(latent.mean) + latent.variance / 2)
        return rate, rate + rate**2 * jnp.expm1(latent.variance)

    def _over_waiting_time(self, function: Function, count: Scalar, step: Scalar) -> Scalar:
        return gamma_expectation(function, count, step)
