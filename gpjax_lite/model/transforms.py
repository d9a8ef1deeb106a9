"""Transforms of the targets, and predictions in the targets' own units."""

import abc
from typing import ClassVar, Self, final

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

_POWERS = SearchRange(0.0, 1.0, 0.0, 2.0, step=0.5, prior=DefaultPrior(0.5, 1.5))


class AbstractTransform(Parametrised):
    """A member of Box and Cox's family, `((y / unit) ** power - 1) / power`."""

    takes_any_sign: ClassVar[bool] = False  # whether it is Yeo and Johnson's extension

    @abc.abstractmethod
    def power_and_unit(self) -> tuple[Scalar, Scalar]:
        """The `power` of the transform, and the `unit` by which it first divides y."""

    @final
    def __call__(self, y: UserArray) -> Array:
        """Map `y`, of any shape, from its own units to the scale of `predict_f`."""
        return _forward(jnp.asarray(y), *self.power_and_unit(), self.takes_any_sign)

    @final
    def inverse(self, z: UserArray) -> Array:
        """Map `z`, of any shape, from the scale of `predict_f` and of draws to the units of y."""
        return _inverse(jnp.asarray(z), *self.power_and_unit(), self.takes_any_sign)

    @final
    def apply(self, data: Data) -> tuple[Data, Scalar]:
        """The transformed `data`, and the log Jacobian. A y outside its domain becomes infinite."""
        usable = data.observed & ((data.y > 0) | self.takes_any_sign)
        y, values = jnp.where(usable, data.y, 1), (*self.power_and_unit(), self.takes_any_sign)
        z = jnp.where(usable, _forward(y, *values), jnp.where(data.observed, jnp.inf, jnp.nan))
        jacobian = data.masked(_log_slope(y, *values)).sum()
        return with_fields(data, y=z.astype(y.dtype)), jacobian.astype(y.dtype)

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        """Where to look for each parameter, by name, from the `scales` of untransformed data."""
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

    References:
        Box and Cox (1964), "An analysis of transformations".
        Snelson, Ghahramani and Rasmussen (2003), "Warped Gaussian processes".

    Examples:
        >>> root = BoxCox(power=0.5, unit=1.0)
        >>> print(root([1.0, 9.0]).round(2), root.inverse([0.0, 4.0]).round(2))
        [0. 4.] [1. 9.]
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
        return {"power": _POWERS, "unit": SearchRange.around(unit, 1.0, hold=True)}


class YeoJohnson(AbstractTransform):
    """`BoxCox` of `1 + y / unit`, for targets of any sign: below 0, its power is `2 - power`.

    Args:
        power: Left out, `fit` finds it between 0 and 2.
        unit: It is not trained. Left out, it is small beside targets that are never negative, which
            are then transformed much as by `BoxCox`. Beside any others it is so large that they are
            only rescaled, since their spread need not grow with their level.

    References:
        Yeo and Johnson (2000), "A new family of power transformations to improve normality or
            symmetry".
    """

    takes_any_sign: ClassVar[bool] = True

    power: Scalar = eqx.field(converter=real, default=None)
    unit: Scalar = eqx.field(converter=positive, default=None)

    @final
    def power_and_unit(self) -> tuple[Scalar, Scalar]:
        return one_value(self, "power"), one_value(self, "unit")

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        size = jnp.sqrt(scales.y_centre**2 + scales.y_variance)
        unit = size * jnp.where((scales.data.y < 0).any(), 100, 0.02)
        return {"power": _POWERS, "unit": SearchRange.around(unit, 1.0, hold=True)}


def _ratio(exact: Array, series: Array, small: Array, power: Array) -> Array:
    """`exact / power`, or its series where that is small, which also holds at a power of 0."""
    return jnp.where(small, series, exact / jnp.where(small, 1, power))


def _mirrored(values: Array, power: Array) -> tuple[Array, Array]:
    """For Yeo and Johnson's transform: the sign of each value, and the power on its side of 0."""
    return jnp.where(values < 0, -1, 1).astype(values.dtype), jnp.where(
        values < 0, 2 - power, power
    )


def _forward(y: Array, power: Array, unit: Array, any_sign: bool) -> Array:
    if not any_sign:
        return _from_log(jnp.log(y / unit), power)
    sign, power = _mirrored(y, power)
    return sign * _from_log(jnp.log1p(sign * y / unit), power)


def _from_log(log: Array, power: Array) -> Array:
    t = power * log
    return _ratio(jnp.expm1(t), log * (1 + t / 2 + t**2 / 6 + t**3 / 24), abs(t) < 1e-3, power)


def _inverse(z: Array, power: Array, unit: Array, any_sign: bool) -> Array:
    if not any_sign:
        return unit * jnp.exp(_to_log(z, power))
    sign, power = _mirrored(z, power)
    return sign * unit * jnp.expm1(_to_log(sign * z, power))


def _to_log(z: Array, power: Array) -> Array:
    """Beyond the transform's range, y is 0 for a positive power and infinite for a negative one."""
    t = power * z
    inside = jnp.where(t > -1, t, 0)
    log = _ratio(jnp.log1p(inside), z * (1 - t / 2 + t**2 / 3 - t**3 / 4), abs(t) < 1e-3, power)
    return jnp.where(t <= -1, jnp.where(power > 0, -jnp.inf, jnp.inf), log)


def _log_slope(y: Array, power: Array, unit: Array, any_sign: bool) -> Array:
    if not any_sign:
        return power * jnp.log(y / unit) - jnp.log(y)
    sign, power = _mirrored(y, power)
    return (power - 1) * jnp.log1p(sign * y / unit) - jnp.log(unit)


class Transformed(AbstractPrediction):
    """A prediction in the units of y. Its intervals and density are exact.

    The exponential of a Student-t has no mean. So `mean` and `variance` are those of y if its
    transform were Gaussian, with the moments of `transformed`.

    Attributes:
        mean: At each point, in the units of y.
        variance: In those units squared.
        transformed: The prediction on the transformed scale.
        power: The transform's power, repeated for each point.
        unit: Its unit, likewise.
        any_sign: Whether it is `YeoJohnson`.
    """

    mean: Values
    variance: Values
    transformed: AbstractPrediction  # on the transformed scale
    power: Values
    unit: Values
    any_sign: bool = eqx.field(static=True, default=False)

    @staticmethod
    @compiled
    def of(transform: AbstractTransform, prediction: AbstractPrediction) -> "Transformed":
        """Map a `prediction` on the scale of a `transform` back to the units of y."""
        like = prediction.mean
        power, unit = (jnp.full_like(like, value) for value in transform.power_and_unit())
        nodes, weights = (v.astype(like.dtype) for v in normal_rule(1))
        z, any_sign = like[None] + prediction.std[None] * nodes, transform.takes_any_sign
        y = _inverse(z, power[None], unit[None], any_sign)
        mean = weights @ y
        variance = jnp.where(jnp.isinf(mean), mean, weights @ (y - mean[None]) ** 2)
        return Transformed(mean, variance, prediction, power, unit, any_sign)

    @property
    def covariance(self) -> None:
        """Always None: only the marginals are mapped back."""
        return None

    def quantile(self, probability: UserArray) -> Values:
        z = self.transformed.quantile(probability)
        return _compiled_inverse(z, self.power, self.unit, self.any_sign)

    def log_prob(self, y: UserArray) -> Values:
        y = jnp.broadcast_to(read_values(y, self.mean.shape), self.mean.shape)
        return _log_prob(self, y.astype(self.mean.dtype))

    def select_points(self, index: Int[AnyArray, " m"], valid: Bool[AnyArray, " m"]) -> Self:
        names = "mean", "variance", "power", "unit"
        own = {name: take_points(getattr(self, name), index, valid) for name in names}
        return with_fields(self, transformed=self.transformed.select_points(index, valid), **own)


_compiled_inverse = compiled(_inverse)


@compiled
def _log_prob(prediction: Transformed, y: Array) -> Values:
    values = prediction.power, prediction.unit, prediction.any_sign
    usable = jnp.where(outside := (y <= 0) & (not prediction.any_sign), 1, y)
    density = prediction.transformed.log_prob(_forward(usable, *values))
    return jnp.where(outside, -jnp.inf, density + _log_slope(usable, *values))
