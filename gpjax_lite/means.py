"""Mean functions. Any function or equinox module of one point serves as well."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite.linalg.conditioning import ridge
from gpjax_lite.params.declare import REAL, Domain, real
from gpjax_lite.params.module import Parametrised, one_value, parameters, per_column
from gpjax_lite.params.ranges import Range, Summary

Mean = Callable[[Float[Array, " d"]], Any]


class AbstractMean(Parametrised):
    """A mean function. Subclass it with some fields, of either sign, and `__call__`."""

    field_domain: ClassVar[Domain] = REAL
    level: ClassVar[str | None] = None  # the parameter that shifts the whole function

    @abc.abstractmethod
    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        """The mean at one point."""

    def ranges(self, summary: Summary) -> dict[str, Range]:
        """Where to look for each parameter."""
        return {}


class ZeroMean(AbstractMean):
    """Zero everywhere."""

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return jnp.zeros((), x.dtype)


class ConstantMean(AbstractMean):
    """`value` everywhere."""

    level: ClassVar[str | None] = "value"

    value: Float[Array, ""] = eqx.field(converter=real, default=None)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return one_value(self, "value")

    def ranges(self, summary: Summary) -> dict[str, Range]:
        return {"value": Range.around(summary.y_centre, summary.y_variance**0.5)}


class LinearMean(AbstractMean):
    """`intercept + slope · (x - origin)`. If both are left out, `fit` centres the origin."""

    level: ClassVar[str | None] = "intercept"

    slope: Float[Array, "*d"] = eqx.field(converter=real, default=None)
    intercept: Float[Array, ""] = eqx.field(converter=real, default=None)
    origin: Float[Array, "*d"] = eqx.field(converter=real, default=None)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        slope, origin = (per_column(self, name, x) for name in ("slope", "origin"))
        return one_value(self, "intercept") + (slope * (x - origin)).sum()

    def ranges(self, summary: Summary) -> dict[str, Range]:
        data, declared = summary.data, parameters(self)
        x = jnp.where(data.observed[:, None], (data.x - summary.centre) / summary.spread, 0)
        slope = ridge(x, data.residual(summary.y_centre), 1e-4) / summary.spread
        centred = declared["origin"].spec.left_out and declared["intercept"].spec.left_out
        origin = summary.centre if centred else per_column(self, "origin", x)
        intercept = summary.y_centre + slope @ (origin - summary.centre)
        scale = summary.y_variance**0.5
        return {
            "slope": Range.around(slope, scale / summary.spread, per_column=True),
            "intercept": Range.around(intercept, scale),
            "origin": Range.around(origin, summary.spread, per_column=True, hold=True),
        }


def mean_at(mean: Mean, x: Float[Array, "n d"]) -> Float[Array, " n"]:
    """Any mean function, on each row of `x`."""
    values = jax.vmap(lambda point: jnp.asarray(mean(point), x.dtype))(x)
    if values.size != len(x):
        raise ValueError(
            f"The mean returned shape {values.shape[1:]} for a point of shape {x.shape[1:]}. "
            "It must return one number."
        )
    return values.reshape(len(x))
