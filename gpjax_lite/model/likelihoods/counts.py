"""The negative binomial and binomial likelihoods."""

import math
from typing import ClassVar, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln, ndtr
from jaxtyping import Array

from gpjax_lite._typing import Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.linalg.rounding import positive_sqrt
from gpjax_lite.model.distributions import Normal
from gpjax_lite.model.likelihoods.base import AbstractDiscrete
from gpjax_lite.model.likelihoods.poisson import AbstractCounts
from gpjax_lite.model.likelihoods.quadrature import Function, beta_expectation, expectation, invert
from gpjax_lite.parameters.module import one_value
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange
from gpjax_lite.parameters.spec import positive
from gpjax_lite.runtime.trees import is_concrete


class NegativeBinomial(AbstractCounts):
    """Counts that vary more than a Poisson's. The latent function is the log of their rate.

    Args:
        dispersion: A count of mean μ has the variance `μ + dispersion * μ²`.
        exposure: The name or position of a column of x that multiplies each row's rate.
    """

    dispersion: Scalar = eqx.field(converter=positive, default=None)

    @final
    def log_prob(self, y: Scalar, f: Scalar) -> Scalar:
        size, odds = self._size_and_odds(f)
        ways = -betaln(size, y + 1) - jnp.log(size + y)
        value = ways + y * jax.nn.log_sigmoid(odds) + size * jax.nn.log_sigmoid(-odds)
        return value + jnp.where(self.supports(y), 0, jnp.nan)

    def curvature(self, y: Scalar, f: Scalar) -> Scalar:
        size, odds = self._size_and_odds(f)
        return (y + size) * jax.nn.sigmoid(odds) * jax.nn.sigmoid(-odds)

    def variance_shift(self, y: Scalar, f: Scalar, covariance: Scalar) -> Scalar:
        return -covariance / 2 * jnp.tanh(self._size_and_odds(f)[1] / 2)

    def predictive_moments(self, latent: Normal) -> tuple[Scalar, Scalar]:
        mean = jnp.exp(self.log_mean(latent.mean) + latent.variance / 2)
        excess = jnp.expm1(latent.variance) + one_value(self, "dispersion") * jnp.exp(
            latent.variance
        )
        return mean, mean + excess * mean**2

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        return {"dispersion": SearchRange(0.02, 1.0, 1e-5, 1e3)}

    def _over_waiting_time(self, function: Function, count: Scalar, step: Scalar) -> Scalar:
        size = jax.lax.stop_gradient(1 / one_value(self, "dispersion")).astype(count.dtype)
        return beta_expectation(function, count, size, step)

    def _size_and_odds(self, f: Scalar) -> tuple[Scalar, Scalar]:
        dispersion = one_value(self, "dispersion")
        return 1 / dispersion, self.log_mean(f) + jnp.log(dispersion)


class Binomial(AbstractDiscrete):
    """The number of successes in some trials. The latent function is the log odds of a success.

    Args:
        trials: The name or position of the column of x that holds each row's number of trials.
    """

    support: ClassVar[str | None] = "counts"
    column_field: ClassVar[str | None] = "trials"

    trials: int | str = eqx.field(static=True)
    _row: Scalar | None = eqx.field(default=None, init=False, repr=False)

    @property
    def largest(self) -> float:
        return math.inf

    def advice(self, y: np.ndarray) -> str:
        return "counts of successes. If y holds proportions, multiply them by the trials."

    def check_column(self, values: np.ndarray) -> None:
        if (bad := (values < 0) | (values % 1 > 0)).any():
            raise ValueError(f"The trials hold {values[bad][0]:g}. Pass whole numbers from 0.")

    def resolve(self, data: Data) -> Self:
        if isinstance(self.trials, int) and is_concrete(data) and len(data.x) == len(data.y):
            y, trials = np.asarray(data.y), np.asarray(data.x)[:, self.trials]
            for row in np.flatnonzero(y > trials)[:1]:
                raise ValueError(f"Row {row} has {y[row]:g} successes in {trials[row]:g} trials.")
        return AbstractDiscrete.resolve(self, data)

    @final
    def log_prob(self, y: Scalar, f: Scalar) -> Scalar:
        trials = self._trials
        successes = jnp.minimum(y, trials)  # An unobserved row holds some other row's y.
        failures = trials - successes
        ways = -betaln(failures + 1, successes + 1) - jnp.log1p(trials)
        value = ways + successes * jax.nn.log_sigmoid(f) + failures * jax.nn.log_sigmoid(-f)
        return jnp.where(y > trials, -jnp.inf, value) + jnp.where(self.supports(y), 0, jnp.nan)

    def curvature(self, y: Scalar, f: Scalar) -> Scalar:
        return self._trials * jax.nn.sigmoid(f) * jax.nn.sigmoid(-f)

    def variance_shift(self, y: Scalar, f: Scalar, covariance: Scalar) -> Scalar:
        return -covariance / 2 * jnp.tanh(f / 2)

    def predictive_moments(self, latent: Normal) -> tuple[Scalar, Scalar]:
        chance = expectation(jax.nn.sigmoid, latent.mean, latent.variance)
        spread = expectation(
            lambda f: (jax.nn.sigmoid(f) - chance) ** 2, latent.mean, latent.variance
        )
        trials = self._trials
        return trials * chance, trials * (chance * (1 - chance) + (trials - 1) * spread)

    def predictive_quantile(self, probability: Scalar, latent: Normal) -> Scalar:
        mean, std, trials = jax.lax.stop_gradient(
            (latent.mean, positive_sqrt(latent.variance), self._trials)
        )
        reach = jnp.log(4 * trials + 3)  # the log odds at which a count is 1/4 from an end

        def fewer_than(odds: Scalar) -> Scalar:
            """P(y < k): that the k-th least of uniform draws is above the chance of success."""
            odds = jnp.clip(odds, -reach, reach)
            a, b = ((trials + 1) * jax.nn.sigmoid(v) for v in (odds, -odds))
            return beta_expectation(lambda u: ndtr((u + odds - mean) / std), a, b, mean - odds)

        odds = jnp.clip(invert(fewer_than, probability, mean, jnp.ones_like(mean)), -reach, reach)
        return jnp.ceil((trials + 1) * jax.nn.sigmoid(odds)) - 1

    def latent_scales(self, scales: DataScales) -> DataScales:
        y, trials = scales.data.y, self.row_values(scales.data.x)["_row"]
        return scales.with_targets(jnp.log((y + 0.5) / (trials - y + 0.5)))

    @property
    def _trials(self) -> Array:
        assert self._row is not None, "Binomial needs the trials of a row."
        return self._row
