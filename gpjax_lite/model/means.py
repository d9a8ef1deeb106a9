"""Mean functions. Any function or equinox module of one point serves as well."""

import abc
from collections.abc import Callable
from typing import ClassVar, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from gpjax_lite._typing import Inspected, Point, Scalar
from gpjax_lite.linalg.gaussian import ridge
from gpjax_lite.model.categories import Categories, without_categories
from gpjax_lite.parameters.module import (
    HasParameters,
    Parametrised,
    Visitor,
    one_value,
    parameters,
    per_column,
    short_name,
)
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange
from gpjax_lite.parameters.spec import REAL, WEIGHT, Domain, Parameter, real
from gpjax_lite.runtime.trees import assemble, with_fields

Mean = Callable[[Point], ArrayLike]


class AbstractMean(Parametrised):
    """A mean function. Subclass it with some fields, of either sign, and `__call__`."""

    field_domain: ClassVar[Domain] = REAL
    intercept_name: ClassVar[str | None] = None  # the parameter that shifts the whole function

    @abc.abstractmethod
    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        """The prior mean at one point `x`, of shape `(d,)`: a scalar in the units of y."""

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        """Where to look for each parameter, by name, given the data's `scales`."""
        return {}

    def with_categories(self, categories: Categories) -> Self:
        """The mean, knowing that the columns in `categories` hold codes that have no order."""
        return self


class ZeroMean(AbstractMean):
    """Zero everywhere."""

    @final
    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return jnp.zeros((), x.dtype)


class ConstantMean(AbstractMean):
    """A prior mean that is the same everywhere, to which predictions return far from the data.

    Args:
        value: In the units of y. If it is unset, `fit` finds it.
    """

    intercept_name: ClassVar[str | None] = "value"

    value: Float[Array, ""] = eqx.field(converter=real, default=None)

    @final
    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return one_value(self, "value")

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        return {"value": SearchRange.around(scales.y_centre, scales.y_variance**0.5)}


class LinearMean(AbstractMean):
    """`intercept + slope · (x - origin)`. If both are left out, `fit` centres the origin.

    It has no slope in a column of categories, whose effects are left to the kernel.

    Args:
        slope: The change in y for a unit of x: one number for each column.
        intercept: The mean at the origin, in the units of y.
        origin: A point, in the units of x.
    """

    intercept_name: ClassVar[str | None] = "intercept"

    slope: Float[Array, "*d"] = eqx.field(converter=real, default=None)
    intercept: Float[Array, ""] = eqx.field(converter=real, default=None)
    origin: Float[Array, "*d"] = eqx.field(converter=real, default=None)
    _categories: Categories = eqx.field(static=True, default=(), init=False, repr=False)

    @final
    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        slope, origin = (per_column(self, name, x) for name in ("slope", "origin"))
        change = slope * (x - origin)
        return one_value(self, "intercept") + without_categories(change, self._categories).sum()

    def with_categories(self, categories: Categories) -> Self:
        return with_fields(self, _categories=categories)

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        data, declared = scales.data, parameters(self)
        x = data.masked(without_categories((data.x - scales.centre) / scales.std, self._categories))
        slope = ridge(x, data.residual(scales.y_centre), 1e-4) / scales.std
        centred = declared["origin"].spec.left_out and declared["intercept"].spec.left_out
        origin = scales.centre if centred else per_column(self, "origin", x)
        intercept = scales.y_centre + slope @ (origin - scales.centre)
        scale = scales.y_variance**0.5
        return {
            "slope": SearchRange.around(slope, scale / scales.std, per_column=True),
            "intercept": SearchRange.around(intercept, scale),
            "origin": SearchRange.around(origin, scales.std, per_column=True, hold=True),
        }


class DeclaredMean(AbstractMean):
    """A user's module as a mean, with what `fixed`, `param` or `each` declared of its leaves.

    It forwards that module's attributes. Since the declarations are kept here, they stay with the
    mean when it moves to another model.
    """

    function: Mean

    def __call__(self, x: Point) -> Scalar:
        return jnp.asarray(self.function(x))

    def __getattr__(self, name: str) -> Inspected:
        if name.startswith("_") or name == "function":
            raise AttributeError(name)
        return getattr(self.function, name)

    def short_name(self) -> str:
        return short_name(self.function)

    def map_parameters(self, function: Visitor, path: str = "") -> Self:
        def renamed(name: str, parameter: Parameter) -> Parameter:
            return function(path.removesuffix(".") + name.removeprefix("function"), parameter)

        return Parametrised.map_parameters(self, renamed)

    def simplified(self) -> Mean:
        """The user's own module, if nothing was declared."""
        return self.function if all(spec == WEIGHT for _, spec in self._specs) else self


def as_mean(mean: Mean) -> Mean:
    """`mean`, with the numbers in a user's module as arrays, and any declarations set aside."""
    if isinstance(mean, HasParameters) or jax.tree_util.all_leaves([mean]):
        return mean
    return DeclaredMean(mean).simplified()


def map_mean_parameters(mean: Mean, function: Visitor, path: str) -> Mean:
    """`map_parameters` for any kind of mean."""
    if isinstance(mean, AbstractMean):
        return mean.map_parameters(function, path)
    wrapped = assemble(DeclaredMean, _specs=(), _bounds=None, function=mean)
    return wrapped.map_parameters(function, path).simplified()


def mean_at(mean: Mean, x: Float[Array, "n d"]) -> Float[Array, " n"]:
    """Any mean function, on each row of `x`."""
    values = jax.vmap(lambda point: jnp.asarray(mean(point), x.dtype))(x)
    if values.size != len(x):
        raise ValueError(
            f"The mean returned shape {values.shape[1:]} for a point of shape {x.shape[1:]}. "
            "It must return one number."
        )
    return values.reshape(len(x))
