"""Transforms of positive targets, and predictions in the targets' own units."""

import abc
from typing import Self, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from gpjax_lite._typing import AnyArray, Scalar, UserArray
from gpjax_lite.data.dataset import Data
from gpjax_lite.model.distributions import AbstractPrediction, Values, read_values, take_points
from gpjax_lite.model.likelihoods.quadrature import normal_rule
from gpjax_lite.parameters.module import Parametrised, one_value, parameters
from gpjax_lite.parameters.search_ranges import DataScales, DefaultPrior, SearchRange
from gpjax_lite.parameters.spec import positive, real
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import with_fields


class AbstractTransform(Parametrised):
    """A member of Box and Cox's family, `((y / unit) ** power - 1) / power`."""

    @abc.abstractmethod
    def power_and_unit(self) -> tuple[Scalar, Scalar]: ...

    @final
    def __call__(self, y: UserArray) -> Array:
        """From the units of y to the scale of `predict_f`."""
        return _forward(jnp.asarray(y), *self.power_and_unit())

    @final
    def inverse(self, z: UserArray) -> Array:
        """From the scale of `predict_f`, and of draws, to the units of y."""
        return _inverse(jnp.asarray(z), *self.power_and_unit())

    @final
    def apply(self, data: Data) -> tuple[Data, Scalar]:
        """The transformed data, and the log Jacobian. A y that is not positive becomes infinite."""
        usable = data.observed & (data.y > 0)
        y, values = jnp.where(usable, data.y, 1), self.power_and_unit()
        z = jnp.where(usable, _forward(y, *values), jnp.where(data.observed, jnp.inf, jnp.nan))
        jacobian = data.masked(_log_slope(y, *values)).sum()
        return with_fields(data, y=z.astype(y.dtype)), jacobian.astype(y.dtype)

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        """Where to look for each parameter, from the data before the transform."""
        return {}


class Log(AbstractTransform):
    """Model `log(y)`, for positive targets whose noise and effects are proportional."""

    @final
    def power_and_unit(self) -> tuple[Scalar, Scalar]:
        return jnp.asarray(0.0), jnp.asarray(1.0)


class BoxCox(AbstractTransform):
    """Model `((y / unit) ** power - 1) / power`, which is `log(y / unit)` at a power of 0.

    Args:
        power: Left out, `fit` finds it between 0 and 2. Below 0, predictions have no finite mean.
        unit: It is not trained. Left out, it is 1 if the power is fixed, and otherwise the
            geometric mean of y, so that the other parameters keep their size as the power moves.
    """

    power: Scalar = eqx.field(converter=real, default=None)
    unit: Scalar = eqx.field(converter=positive, default=None)

    @final
    def power_and_unit(self) -> tuple[Scalar, Scalar]:
        return one_value(self, "power"), one_value(self, "unit")

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        data = scales.data
        centre = jnp.exp(data.average(jnp.log(jnp.where(data.y > 0, data.y, 1))))
        unit = 1.0 if parameters(self)["power"].spec.fixed else centre
        return {
            "power": SearchRange(0.0, 1.0, 0.0, 2.0, step=0.5, prior=DefaultPrior(0.5, 1.5)),
            "unit": SearchRange.around(unit, 1.0, hold=True),
        }


def _ratio(exact: Array, series: Array, small: Array, power: Array) -> Array:
    """`exact / power`, or its series where that is small, which also holds at a power of 0."""
    return jnp.where(small, series, exact / jnp.where(small, 1, power))


def _forward(y: Array, power: Array, unit: Array) -> Array:
    log = jnp.log(y / unit)
    t = power * log
    return _ratio(jnp.expm1(t), log * (1 + t / 2 + t**2 / 6 + t**3 / 24), abs(t) < 1e-3, power)


def _inverse(z: Array, power: Array, unit: Array) -> Array:
    """Beyond the transform's range, y is 0 for a positive power and infinite for a negative one."""
    t = power * z
    inside = jnp.where(t > -1, t, 0)
    log = _ratio(jnp.log1p(inside), z * (1 - t / 2 + t**2 / 3 - t**3 / 4), abs(t) < 1e-3, power)
    return jnp.where(t <= -1, jnp.where(power > 0, 0, jnp.inf), unit * jnp.exp(log))


def _log_slope(y: Array, power: Array, unit: Array) -> Array:
    return power * jnp.log(y / unit) - jnp.log(y)


class Transformed(AbstractPrediction):
    """A prediction in the units of y. Its intervals and density are exact.

    The exponential of a Student-t has no mean. So `mean` and `variance` are those of y if its
    transform were Gaussian, with the moments of `transformed`.
    """

    mean: Values
    variance: Values
    transformed: AbstractPrediction  # on the transformed scale
    power: Values
    unit: Values

    @staticmethod
    @compiled
    def of(transform: AbstractTransform, prediction: AbstractPrediction) -> "Transformed":
        like = prediction.mean
        power, unit = (jnp.full_like(like, value) for value in transform.power_and_unit())
        nodes, weights = (v.astype(like.dtype) for v in normal_rule(1))
        y = _inverse(like[None] + prediction.std[None] * nodes, power[None], unit[None])
        mean = weights @ y
        variance = jnp.where(jnp.isinf(mean), mean, weights @ (y - mean[None]) ** 2)
        return Transformed(mean, variance, prediction, power, unit)

    @property
    def covariance(self) -> None:
        return None

    def quantile(self, probability: UserArray) -> Values:
        return _compiled_inverse(self.transformed.quantile(probability), self.power, self.unit)

    def log_prob(self, y: UserArray) -> Values:
        y = jnp.broadcast_to(read_values(y, self.mean.shape), self.mean.shape)
        return _log_prob(self, y.astype(self.mean.dtype))

    def select_points(self, index: Int[AnyArray, " m"], valid: Bool[AnyArray, " m"]) -> Self:
        own = {k: take_points(v, index, valid) for k, v in vars(self).items() if k != "transformed"}
        return type(self)(transformed=self.transformed.select_points(index, valid), **own)


_compiled_inverse = compiled(_inverse)


@compiled
def _log_prob(prediction: Transformed, y: Array) -> Values:
    values, usable = (prediction.power, prediction.unit), jnp.where(y <= 0, 1, y)
    density = prediction.transformed.log_prob(_forward(usable, *values))
    return jnp.where(y <= 0, -jnp.inf, density + _log_slope(usable, *values))
