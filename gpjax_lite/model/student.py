"""Student-t predictions: Gaussian ones whose overall scale is uncertain."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax.scipy.special import betainc, gammaln, ndtri
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gpjax_lite._typing import AnyArray, UserArray
from gpjax_lite.data.conversion import as_numbers
from gpjax_lite.model.distributions import (
    AbstractPrediction,
    Normal,
    Positions,
    Values,
    read_values,
)
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import assemble

_NEARLY_NORMAL = 500.0  # degrees of freedom, beyond which series are the more accurate


class Student(AbstractPrediction):
    """A multivariate Student-t with given moments. Its methods are those of `Normal`.

    Attributes:
        mean: Shape `(n,)`. A prediction for a batch has a leading axis of datasets.
        variance: The marginal variances, in the shape of `mean`. They exceed the squared scale by
            the factor `df / (df - 2)`.
        covariance: Shape `(n, n)` if it is joint, and otherwise None.
        df: The degrees of freedom, always above 2.
    """

    mean: Values
    variance: Values
    covariance: Float[Array, "*batch n n"] | None
    df: Float[Array, "*batch"]

    @staticmethod
    def like(normal: Normal, df: Array) -> "Student":
        """The Student-t with the moments of `normal`, and `df` degrees of freedom."""
        return Student(normal.mean, normal.variance, normal.covariance, df)

    @property
    def normal(self) -> Normal:
        """The Gaussian with the same moments."""
        return assemble(Normal, mean=self.mean, variance=self.variance, covariance=self.covariance)

    def quantile(self, probability: UserArray) -> Values:
        return _located(self, _deviations(self.df, as_numbers(probability, "probability")))

    def log_prob(self, y: UserArray) -> Values:
        return _log_prob(self, read_values(y, self.mean.shape))

    def select_points(self, index: Int[AnyArray, " m"], valid: Bool[AnyArray, " m"]) -> Self:
        return type(self)(**vars(self.normal.select_points(index, valid)), df=self.df)

    def with_noise(self, variance: Float[Array, " n"]) -> "Student":
        """With this much more `variance`, of shape `(n,)`, uncorrelated between points."""
        return Student.like(self.normal.with_noise(variance), self.df)

    def marginal(self, indices: Positions) -> "Student":
        """The distribution of some components alone.

        Args:
            indices: The components: positions from 0, a slice or a mask.

        Returns:
            A `Student` of those components, with the same `df`.

        Raises:
            ValueError: If an index is out of range, or this is a batch.
        """
        return Student.like(self.normal.marginal(indices), self.df)

    def condition(self, indices: Positions, values: UserArray) -> "Student":
        """The distribution of the other components, given the values of some.

        Args:
            indices: The known components: positions from 0, a slice or a mask.
            values: One for each of them. NaN means not observed.

        Returns:
            A joint `Student` of the other components, whose `df` has grown by one for each value.

        Raises:
            ValueError: As `Normal.condition` does.
        """
        normal, quadratic, count = self.normal.condition_with_fit(indices, values)
        growth = (self.df - 2 + quadratic) / (self.df - 2 + count)
        return Student.like(normal.scaled(growth), self.df + count)

    def sample(self, key: PRNGKeyArray, num_samples: int = 1) -> Float[Array, "samples n"]:
        """Joint draws.

        Args:
            key: A key from `jax.random.key`.
            num_samples: How many draws.

        Returns:
            Shape `(num_samples, n)`.

        Raises:
            ValueError: If there is no `covariance`, or this is a batch.
        """
        key, scale_key = jax.random.split(key)
        deviations = self.normal.sample(key, num_samples) - self.mean[None]
        return self.mean[None] + deviations * draw_scales(scale_key, self.df, len(deviations))


def draw_scales(key: PRNGKeyArray, df: Array, count: int) -> Float[Array, "count 1"]:
    """The factors that turn centred Gaussian draws into Student-t draws of the same variance."""
    return jnp.sqrt((df - 2) / jax.random.chisquare(key, df, (count, 1), df.dtype))


def _standard_log_prob(t: Array, df: Array) -> Array:
    exact = gammaln((df + 1) / 2) - gammaln(df / 2) - jnp.log(df / 2) / 2
    constant = jnp.where(df < _NEARLY_NORMAL, exact, -1 / (4 * df)) - math.log(2 * math.pi) / 2
    return constant - (df + 1) / 2 * jnp.log1p(t**2 / df)


@compiled
def _log_prob(student: Student, y: Array) -> Values:
    df, dtype = student.df[..., None], student.mean.dtype
    scale = jnp.sqrt(jnp.maximum(student.variance * (df - 2) / df, jnp.finfo(dtype).tiny))
    error = jnp.broadcast_to(y, student.mean.shape).astype(dtype) - student.mean
    return _standard_log_prob(error / scale, df) - jnp.log(scale)


@compiled
def _located(student: Student, deviations: Array) -> Values:
    return student.mean + student.std * deviations.astype(student.mean.dtype)


@compiled
def _deviations(df: Array, probability: Array) -> Array:
    """A quantile at unit variance. Its program serves any number of points.

    This is Newton's method on the log of the tail, from Gaver and Kafadar's approximation.
    """
    df, probability = jnp.broadcast_arrays(
        jax.lax.stop_gradient(df[..., None]).astype(float), probability.astype(float)
    )
    tail = jnp.minimum(probability, 1 - probability)
    start = jnp.sqrt(df * jnp.expm1(ndtri(tail) ** 2 * (df - 1.5) / (df - 1) ** 2))

    def refine(_: Array, t: Array) -> Array:
        beyond = betainc(df / 2, 0.5, df / (df + t**2)) / 2
        return t + jnp.log(beyond / tail) * beyond / jnp.exp(_standard_log_prob(t, df))

    refined = (df < _NEARLY_NORMAL) & (tail > 0) & (tail < 0.5)
    t = jnp.where(refined, jax.lax.fori_loop(0, 4, refine, start), start)
    return jnp.sign(probability - 0.5) * t * jnp.sqrt((df - 2) / df)
