"""Kernels that depend only on the difference between two points."""

import abc
import functools
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite._typing import Inputs, Matrix, PerColumn, Scalar, Vector
from gpjax_lite.model.kernels.base import AbstractKernel, AbstractTiled
from gpjax_lite.model.kernels.distance import squared_distance
from gpjax_lite.parameters.declare import Domain, nonnegative, positive, within
from gpjax_lite.parameters.module import if_trained, one_value, parameters, per_column
from gpjax_lite.parameters.periodogram import period_range
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange

Distances = Float[Array, "*shape"]


class AbstractStationary(AbstractTiled):
    """`variance * profile(r²)`, where r is the distance in units of `lengthscale`.

    Subclass it with `profile` and any further fields. Per-column lengthscales, starts from the
    data and finite derivatives at r = 0 come with it.
    """

    has_smooth_profile: ClassVar[bool] = (
        False  # whether autodiff of `profile` is finite and right at 0
    )

    lengthscale: PerColumn = eqx.field(converter=positive, default=None, kw_only=True)
    variance: Scalar = eqx.field(converter=nonnegative, default=None, kw_only=True)

    @abc.abstractmethod
    def profile(self, r2: Distances) -> Distances:
        """The correlation at each squared scaled distance."""

    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        r2 = squared_distance(x1, x2, per_column(self, "lengthscale", x1), self.has_smooth_profile)
        return one_value(self, "variance") * self._correlation(r2)

    def evaluate_diagonal(self, x: Inputs) -> Vector:
        per_column(self, "lengthscale", x)
        at_zero = self._correlation(jnp.zeros((), x.dtype))
        return jnp.full(len(x), one_value(self, "variance") * at_zero)

    def scale_parameter_names(self) -> list[str] | None:
        return if_trained(self, "variance")

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        lengthscale = scales.lengthscale(per_column=True)
        return AbstractKernel.search_ranges(self, scales) | {"lengthscale": lengthscale}

    def _correlation(self, r2: Distances) -> Distances:
        """At r = 0, where a square root has no derivative, take derivatives just beside it."""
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

    has_smooth_profile: ClassVar[bool] = True

    lengthscale: PerColumn = eqx.field(converter=positive, default=None)
    variance: Scalar = eqx.field(converter=nonnegative, default=None)


class RBF(_AbstractBuiltIn):
    """`exp(-r² / 2)`: infinitely smooth functions."""

    def profile(self, r2: Distances) -> Distances:
        return jnp.exp(-r2 / 2)


class Matern12(_AbstractBuiltIn):
    """`exp(-r)`: continuous functions with no derivative."""

    has_smooth_profile: ClassVar[bool] = False

    def profile(self, r2: Distances) -> Distances:
        return jnp.exp(-jnp.sqrt(r2))


class Matern32(_AbstractBuiltIn):
    """`(1 + √3 r) exp(-√3 r)`: functions with one derivative."""

    def profile(self, r2: Distances) -> Distances:
        return _matern(1, 3 * r2)


class Matern52(_AbstractBuiltIn):
    """`(1 + √5 r + 5 r² / 3) exp(-√5 r)`: functions with two derivatives."""

    def profile(self, r2: Distances) -> Distances:
        return _matern(2, 5 * r2)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _matern(order: int, z2: Distances) -> Distances:
    """The Matérn correlation of smoothness `order + 1/2`, as a function of z²."""
    # The floor is for second derivatives through a loop, where JAX drops the rule below.
    z = jnp.sqrt(jnp.maximum(z2, jnp.finfo(z2.dtype).tiny))
    return (1, 1 + z, 1 + z + z2 * (1 / 3))[order] * jnp.exp(-z)


@_matern.defjvp
def _matern_jvp(order: int, primals: Any, tangents: Any) -> Any:
    """Each slope is the Matérn one order lower, so it is exact at 0 for as long as it exists."""
    (z2,), (change,) = primals, tangents
    if order > 0:
        slope = _matern(order - 1, z2) * (-1 / (4 * order - 2))
    else:
        z = jnp.sqrt(jnp.where(z2 > 0, z2, 1))
        slope = jnp.where(z2 > 0, -jnp.exp(-z) / (2 * z), 0)
    return _matern(order, z2), slope * change


class RationalQuadratic(_AbstractBuiltIn):
    """`(1 + r² / 2α)^-α`: a mixture of RBFs over many lengthscales."""

    alpha: Scalar = eqx.field(converter=positive, default=None)

    def profile(self, r2: Distances) -> Distances:
        alpha = one_value(self, "alpha")
        return jnp.exp(-alpha * jnp.log1p(r2 / (2 * alpha)))

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        alpha = SearchRange.relative(1.0, 0.3, 3.0, 1e5)
        return AbstractStationary.search_ranges(self, scales) | {"alpha": alpha}


def _power(value: Any) -> Any:
    return within(Domain(0.0, 2.0), value)


class PoweredExponential(_AbstractBuiltIn):
    """`exp(-r^power)`. It is a covariance only for a power in (0, 2]."""

    has_smooth_profile: ClassVar[bool] = False

    power: Scalar = eqx.field(converter=_power, default=None)

    def profile(self, r2: Distances) -> Distances:
        return jnp.exp(-(r2 ** (one_value(self, "power") / 2)))

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        return AbstractStationary.search_ranges(self, scales) | {
            "power": SearchRange(1.0, 2.0, 0.05, 2.0)
        }


class Periodic(AbstractTiled):
    """`variance * exp(-2 Σ sin²(π Δ / period) / lengthscale²)`. The lengthscale has no unit."""

    lengthscale: PerColumn = eqx.field(converter=positive, default=None)
    variance: Scalar = eqx.field(converter=nonnegative, default=None)
    period: PerColumn = eqx.field(converter=positive, default=None)

    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        # An RBF on the circle, which needs a sine for each point rather than for each pair.
        lengthscale = jnp.tile(per_column(self, "lengthscale", x1), 2)
        r2 = squared_distance(self.circle(x1), self.circle(x2), lengthscale, smooth=True)
        return one_value(self, "variance") * jnp.exp(-r2 / 2)

    def scale_parameter_names(self) -> list[str] | None:
        return if_trained(self, "variance")

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        lengthscale = SearchRange.relative(
            jnp.ones_like(scales.span), 0.5, 2.5, 1e3, per_column=True
        )
        ranges = {"lengthscale": lengthscale, "variance": scales.amplitude()}
        if not (period := parameters(self)["period"]).spec.fixed:
            ranges["period"] = period_range(scales, period.limits, per_column=True)
        return ranges

    def circle(self, x: Inputs) -> Float[Array, "n 2*d"]:
        period = per_column(self, "period", x)
        angle = 2 * jnp.pi * jnp.fmod(x, period) / period  # fmod is exact, whatever the offset
        return jnp.concatenate([jnp.cos(angle), jnp.sin(angle)], axis=1)
