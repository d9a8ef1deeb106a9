"""Mean functions. Any function or equinox module of one point serves as well."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite.linalg.gaussian import ridge
from gpjax_lite.parameters.declare import REAL, Domain, real
from gpjax_lite.parameters.module import Parametrised, one_value, parameters, per_column
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange

Mean = Callable[[Float[Array, " d"]], Any]


class AbstractMean(Parametrised):
    """A mean function. Subclass it with some fields, of either sign, and `__call__`."""

    field_domain: ClassVar[Domain] = REAL
    intercept_name: ClassVar[str | None] = None  # the parameter that shifts the whole function

    @abc.abstractmethod
    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        """The mean at one point."""

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        """Where to look for each parameter."""
        return {}


class ZeroMean(AbstractMean):
    """Zero everywhere."""

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return jnp.zeros((), x.dtype)


class ConstantMean(AbstractMean):
    """`value` everywhere."""

    intercept_name: ClassVar[str | None] = "value"

    value: Float[Array, ""] = eqx.field(converter=real, default=None)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return one_value(self, "value")

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        return {"value": SearchRange.around(scales.y_centre, scales.y_variance**0.5)}


class LinearMean(AbstractMean):
    """`intercept + slope · (x - origin)`. If both are left out, `fit` centres the origin."""

    intercept_name: ClassVar[str | None] = "intercept"

    slope: Float[Array, "*d"] = eqx.field(converter=real, default=None)
    intercept: Float[Array, ""] = eqx.field(converter=real, default=None)
    origin: Float[Array, "*d"] = eqx.field(converter=real, default=None)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        slope, origin = (per_column(self, name, x) for name in ("slope", "origin"))
        return one_value(self, "intercept") + (slope * (x - origin)).sum()

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        data, declared = scales.data, parameters(self)
        x = jnp.where(data.observed[:, None], (data.x - scales.centre) / scales.spread, 0)
        slope = ridge(x, data.residual(scales.y_centre), 1e-4) / scales.spread
        centred = declared["origin"].spec.left_out and declared["intercept"].spec.left_out
        origin = scales.centre if centred else per_column(self, "origin", x)
        intercept = scales.y_centre + slope @ (origin - scales.centre)
        scale = scales.y_variance**0.5
        return {
            "slope": SearchRange.around(slope, scale / scales.spread, per_column=True),
            "intercept": SearchRange.around(intercept, scale),
            "origin": SearchRange.around(origin, scales.spread, per_column=True, hold=True),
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
