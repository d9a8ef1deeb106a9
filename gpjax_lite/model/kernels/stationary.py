"""Kernels that depend only on the difference between two points."""

import abc
import functools
import math
from typing import ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import Arrays, FieldValue, Inputs, Matrix, PerColumn, Scalar, Vector
from gpjax_lite.model.categories import Categories, one_hot, without_categories
from gpjax_lite.model.kernels.base import AbstractBlockKernel, AbstractKernel
from gpjax_lite.model.kernels.distance import squared_distance
from gpjax_lite.model.kernels.spectra import (
    SpectralSample,
    gamma_scales,
    isotropic_spectrum,
    stable_scales,
)
from gpjax_lite.model.kernels.state_space import StateSpaceForm, matern_chain
from gpjax_lite.parameters.module import if_trained, one_value, per_column
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange
from gpjax_lite.parameters.spec import Domain, ParameterLike, nonnegative, positive, within
from gpjax_lite.runtime.errors import Unsupported
from gpjax_lite.runtime.trees import with_fields

Distances = Float[Array, "*shape"]


class AbstractStationary(AbstractBlockKernel):
    """`variance * profile(r²)`, where r is the distance in units of `lengthscale`.

    Subclass it with `profile` and any further fields. Per-column lengthscales, starts from the
    data and finite derivatives at r = 0 come with it. In a column of categories, any two different
    levels are a distance of 1 apart.

    Args:
        lengthscale: In the units of x: one for all columns, or one for each.
        variance: The prior variance of the function, in the units of y squared.
    """

    is_stationary: ClassVar[bool | None] = True
    is_differentiable: ClassVar[bool | None] = None
    # Whether autodiff of `profile` is finite and right at 0.
    has_smooth_profile: ClassVar[bool] = False

    lengthscale: PerColumn = eqx.field(converter=positive, default=None, kw_only=True)
    variance: Scalar = eqx.field(converter=nonnegative, default=None, kw_only=True)
    _categories: Categories = eqx.field(static=True, default=(), init=False, repr=False)

    @abc.abstractmethod
    def profile(self, r2: Distances) -> Distances:
        """The correlation at each squared scaled distance in `r2`, in the same shape."""

    @final
    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        lengthscale, categories = per_column(self, "lengthscale", x1), self._categories
        numbers = (without_categories(x, categories) for x in (x1, x2))
        r2 = squared_distance(*numbers, lengthscale, self.has_smooth_profile)
        for category in categories:
            r2 += jnp.where(category.same(x1, x2), 0, lengthscale[category.column] ** -2)
        return one_value(self, "variance") * self._correlation(r2)

    def evaluate_diagonal(self, x: Inputs) -> Vector:
        per_column(self, "lengthscale", x)
        at_zero = self._correlation(jnp.zeros((), x.dtype))
        return jnp.full(len(x), one_value(self, "variance") * at_zero)

    def with_categories(self, categories: Categories) -> AbstractKernel:
        return with_fields(self, _categories=categories)

    def random_features(self, key: PRNGKeyArray, count: int, x: Inputs) -> Matrix | list[Matrix]:
        if not self._categories:
            return AbstractKernel.random_features(self, key, count, x)
        wide, source = one_hot(x, self._categories, 0.5**0.5)
        lengthscale = per_column(self, "lengthscale", x)[source]
        plain = with_fields(self, lengthscale=lengthscale, _categories=())
        return plain.random_features(key, count, wide)

    def scale_parameter_names(self) -> list[str] | None:
        return if_trained(self, "variance")

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        lengthscale = scales.lengthscale(per_column=True)
        return AbstractKernel.search_ranges(self, scales) | {"lengthscale": lengthscale}

    def _correlation(self, r2: Distances) -> Distances:
        """At r = 0, where a square root has no derivative, take derivatives at a tiny r."""
        if self.has_smooth_profile:
            return self.profile(r2)
        info, constant = jnp.finfo(r2.dtype), jax.lax.stop_gradient
        zero, tiny, eps = (jnp.asarray(v, r2.dtype) for v in (0, info.tiny**0.9, info.eps))
        at_tiny = self.profile(tiny)
        at_zero = constant(self.profile(zero)) + (at_tiny - constant(at_tiny))
        beside = self.profile(jnp.where(r2 == 0, r2 + eps, r2))
        return jnp.where(r2 == 0, at_zero + (beside - self.profile(eps)), beside)


class _AbstractBuiltIn(AbstractStationary):
    """Takes `lengthscale` and `variance` by position too."""

    is_differentiable: ClassVar[bool | None] = True
    has_smooth_profile: ClassVar[bool] = True

    lengthscale: PerColumn = eqx.field(converter=positive, default=None)
    variance: Scalar = eqx.field(converter=nonnegative, default=None)

    def _in_own_units(self, unit: SpectralSample, x: Inputs) -> SpectralSample:
        """The spectrum, from the one for a lengthscale and a variance of 1."""
        frequencies, weights = unit
        lengthscale = per_column(self, "lengthscale", x)
        return frequencies / lengthscale[None], one_value(self, "variance") * weights


class _AbstractMatern(_AbstractBuiltIn):
    """A Matérn kernel whose draws have `derivatives` derivatives."""

    _derivatives: eqx.AbstractClassVar[int]

    def sample_spectrum(self, key: PRNGKeyArray, count: int, x: Inputs) -> SpectralSample:
        return self._in_own_units(isotropic_spectrum(key, count, x, self._derivatives + 0.5), x)

    def state_space(self) -> StateSpaceForm:
        if self._categories:
            raise Unsupported("A column of categories has no order in time. Use inference=Exact().")
        rate = math.sqrt(2 * self._derivatives + 1) / one_value(self, "lengthscale")
        chain = matern_chain(self._derivatives + 1, rate)
        return StateSpaceForm.scaled(one_value(self, "variance"), chain)


class RBF(_AbstractBuiltIn):
    """The squared-exponential kernel, `variance * exp(-r² / 2)`, for infinitely smooth functions.

    Here r is the distance between two inputs, with each column divided by its lengthscale.

    Args:
        lengthscale: The distance over which the function changes, in the units of x: one for all
            columns, or one for each. If it is unset, `fit` finds one for each (ARD).
        variance: The prior variance of the function, in the units of y squared.

    Raises:
        ValueError: If a lengthscale is not positive, or the variance is negative.
    """

    is_separable: ClassVar[bool] = True

    @final
    def profile(self, r2: Distances) -> Distances:
        return jnp.exp(-r2 / 2)

    def sample_spectrum(self, key: PRNGKeyArray, count: int, x: Inputs) -> SpectralSample:
        return self._in_own_units(isotropic_spectrum(key, count, x), x)


class Matern12(_AbstractMatern):
    """The exponential kernel, `variance * exp(-r)`, for continuous functions with no derivative.

    Here r is the distance between two inputs, with each column divided by its lengthscale.

    Args:
        lengthscale: The distance over which the function changes, in the units of x: one for all
            columns, or one for each. If it is unset, `fit` finds one for each (ARD).
        variance: The prior variance of the function, in the units of y squared.

    Raises:
        ValueError: If a lengthscale is not positive, or the variance is negative.
    """

    _derivatives: ClassVar[int] = 0
    is_differentiable: ClassVar[bool | None] = False
    has_smooth_profile: ClassVar[bool] = False

    @final
    def profile(self, r2: Distances) -> Distances:
        return jnp.exp(-jnp.sqrt(r2))


class Matern32(_AbstractMatern):
    """The Matérn kernel `variance * (1 + √3 r) exp(-√3 r)`, for functions with one derivative.

    Here r is the distance between two inputs, with each column divided by its lengthscale.

    Args:
        lengthscale: The distance over which the function changes, in the units of x: one for all
            columns, or one for each. If it is unset, `fit` finds one for each (ARD).
        variance: The prior variance of the function, in the units of y squared.

    Raises:
        ValueError: If a lengthscale is not positive, or the variance is negative.
    """

    _derivatives: ClassVar[int] = 1

    @final
    def profile(self, r2: Distances) -> Distances:
        return _matern(1, 3 * r2)


class Matern52(_AbstractMatern):
    """The Matérn kernel `variance * (1 + √5 r + 5 r² / 3) exp(-√5 r)`: a good first choice.

    Its functions have two derivatives.

    Here r is the distance between two inputs, with each column divided by its lengthscale.

    Args:
        lengthscale: The distance over which the function changes, in the units of x: one for all
            columns, or one for each. If it is unset, `fit` finds one for each (ARD).
        variance: The prior variance of the function, in the units of y squared.

    Raises:
        ValueError: If a lengthscale is not positive, or the variance is negative.

    Examples:
        >>> import gpjax_lite as gpl
        >>> kernel = gpl.Matern52(lengthscale=2.0, variance=3.0)
        >>> kernel
        Matern52(lengthscale=2, variance=3)
        >>> print(kernel([0.0, 1.0]).round(2))
        [[3.   2.49]
         [2.49 3.  ]]
    """

    _derivatives: ClassVar[int] = 2

    @final
    def profile(self, r2: Distances) -> Distances:
        return _matern(2, 5 * r2)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _matern(order: int, z2: Distances) -> Distances:
    """The Matérn correlation of smoothness `order + 1/2`, as a function of z²."""
    # The floor is for second derivatives through a loop, where JAX drops the rule below.
    z = jnp.sqrt(jnp.maximum(z2, jnp.finfo(z2.dtype).tiny))
    return (1, 1 + z, 1 + z + z2 * (1 / 3))[order] * jnp.exp(-z)


@_matern.defjvp
def _matern_jvp(order: int, primals: Arrays, tangents: Arrays) -> tuple[Distances, Distances]:
    """The derivative is a Matérn of one order lower, so it is exact at 0 whenever it exists."""
    (z2,), (change,) = primals, tangents
    if order > 0:
        slope = _matern(order - 1, z2) * (-1 / (4 * order - 2))
    else:
        z = jnp.sqrt(jnp.where(z2 > 0, z2, 1))
        slope = jnp.where(z2 > 0, -jnp.exp(-z) / (2 * z), 0)
    return _matern(order, z2), slope * change


class RationalQuadratic(_AbstractBuiltIn):
    """`variance * (1 + r² / 2α)^-α`: a mixture of `RBF` kernels over many lengthscales.

    Here r is the distance between two inputs, with each column divided by its lengthscale.

    Args:
        lengthscale: The distance over which the function changes, in the units of x: one for all
            columns, or one for each. If it is unset, `fit` finds one for each (ARD).
        variance: The prior variance of the function, in the units of y squared.
        alpha: A positive number. The larger it is, the nearer the kernel is to `RBF`.

    Raises:
        ValueError: If a lengthscale or `alpha` is not positive, or the variance is negative.
    """

    alpha: Scalar = eqx.field(converter=positive, default=None)

    @final
    def profile(self, r2: Distances) -> Distances:
        alpha = one_value(self, "alpha")
        return jnp.exp(-alpha * jnp.log1p(r2 / (2 * alpha)))

    def sample_spectrum(self, key: PRNGKeyArray, count: int, x: Inputs) -> SpectralSample:
        mixing = functools.partial(gamma_scales, one_value(self, "alpha"))
        return self._in_own_units(isotropic_spectrum(key, count, x, mixing=mixing), x)

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        alpha = SearchRange.relative(1.0, 0.3, 3.0, 1e5)
        return AbstractStationary.search_ranges(self, scales) | {"alpha": alpha}


def _power(value: ParameterLike) -> FieldValue:
    return within(Domain(0.0, 2.0), value)


class PoweredExponential(_AbstractBuiltIn):
    """`variance * exp(-r^power)`: from rough functions to, at a power of 2, smooth ones.

    Here r is the distance between two inputs, with each column divided by its lengthscale.

    Args:
        lengthscale: The distance over which the function changes, in the units of x: one for all
            columns, or one for each. If it is unset, `fit` finds one for each (ARD).
        variance: The prior variance of the function, in the units of y squared.
        power: Above 0 and at most 2. The lower it is, the rougher the functions.

    Raises:
        ValueError: If a lengthscale is not positive, the variance is negative, or `power` is not in
            (0, 2].
    """

    is_differentiable: ClassVar[bool | None] = False
    has_smooth_profile: ClassVar[bool] = False

    power: Scalar = eqx.field(converter=_power, default=None)

    @final
    def profile(self, r2: Distances) -> Distances:
        return jnp.exp(-(r2 ** (one_value(self, "power") / 2)))

    def sample_spectrum(self, key: PRNGKeyArray, count: int, x: Inputs) -> SpectralSample:
        mixing = functools.partial(stable_scales, one_value(self, "power"))
        return self._in_own_units(isotropic_spectrum(key, count, x, mixing=mixing), x)

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        return AbstractStationary.search_ranges(self, scales) | {
            "power": SearchRange(1.0, 2.0, 0.05, 2.0)
        }
