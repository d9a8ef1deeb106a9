"""The uncertainty of fitted hyperparameters, from the Hessian at the optimum."""

import warnings

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite._typing import Scalar, Vector
from gpjax_lite.analysis.log_density import holding_inference, log_joint
from gpjax_lite.data.dataset import Data
from gpjax_lite.fitting.coordinates import Space
from gpjax_lite.fitting.priors import DefaultPriors
from gpjax_lite.fitting.result import Fit
from gpjax_lite.gp.gp import GP
from gpjax_lite.inference.model import Model
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.model.distributions import Normal
from gpjax_lite.parameters.module import parameters, with_values
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.tables import Table, Tabular, number
from gpjax_lite.runtime.trees import is_concrete

_ON_BOUND = 1e-3  # in steps of the search
_INVOLVED = 1e-3  # the share of an entry that may lie along flat directions


class Uncertainty(Tabular):
    """Standard errors of a fit's hyperparameters, in the user's units.

    An entry that ended on a bound has NaN, and one that the data do not determine has infinity.

    Attributes:
        model: The fitted model.
        std: For each trained parameter by name, in its shape.
        covariance: Of all their entries, in the order of `names`.
    """

    model: GP
    std: dict[str, Array]
    covariance: Float[Array, "p p"]

    @property
    def names(self) -> list[str]:
        """One for each entry, such as `kernel.lengthscale[1]`."""
        entries = ((name, i) for name in sorted(self.std) for i in np.ndindex(self.std[name].shape))
        return [f"{name}{list(index) or ''}" for name, index in entries]

    def interval(self, level: float = 0.95) -> dict[str, tuple[Array, Array]]:
        """Central `(lower, upper)` within the bounds; Gaussian in the log if positive.

        Args:
            level: The probability of each interval, between 0 and 1.

        Returns:
            For each trained parameter by name, the two ends in its own shape and units.
        """
        declared, intervals = parameters(self.model), {}
        reach = Normal(jnp.zeros(()), jnp.ones(())).interval(level)[1]
        for name, std in self.std.items():
            value, positive = declared[name].value, declared[name].spec.positive
            changes = (-reach * std, reach * std)
            ends = (value * jnp.exp(c / value) if positive else value + c for c in changes)
            intervals[name] = tuple(jnp.clip(end, *declared[name].limits) for end in ends)
        return intervals

    def _table(self) -> Table:
        declared, intervals = parameters(self.model), self.interval()
        rows = [
            (name, *map(number, (declared[name].value, std, *intervals[name])))
            for name, std in self.std.items()
        ]
        return Table(["Uncertainty"], [("parameter", "value", "std", "2.5%", "97.5%"), *rows])


def uncertainty(fit: Fit) -> Uncertainty:
    """Standard errors of a fit's hyperparameters, from the curvature at its optimum.

    Args:
        fit: The result of `fit`.

    Returns:
        An object with `std`, `covariance` and `interval(level)`, in the units of each parameter.

    Raises:
        TypeError: If `fit` is not a `Fit`.
        MemoryError: If the Hessian does not fit in memory.

    Warns:
        UserWarning: If the fit is well below an optimum, so that its curvature may mislead.
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"fit is a {type(fit).__name__}. Pass what fit returns, or one fits[i].")
    model, data = holding_inference(fit.posterior.prepared), fit.posterior.data
    size = sum(np.size(p.value) for p in parameters(model).values() if not p.spec.fixed)
    task, advice = f"The Hessian of {size:,} parameters", "Wrap any network in fixed(...)."
    require_memory(4 * size**2, float, task, advice)
    std, covariance, gain = _curvature(model, data, fit.at_bound, fit.defaulted)
    if is_concrete(gain) and float(gain) > 0.5:
        warnings.warn(
            f"The fit is about {float(gain):.3g} below an optimum of its objective, so "
            "the curvature there may mislead. Fit its model again with the default options.",
            stacklevel=2,
        )
    return Uncertainty(fit.model, std, covariance)


@compiled
def _curvature(
    model: Model, data: Data, at_bound: dict[str, Array], defaulted: tuple[str, ...]
) -> tuple[dict[str, Array], Array, Scalar]:
    """Works in the search's coordinates, where the Hessian is well scaled whatever the units."""
    declared = parameters(model)
    unfilled = model.map_parameters(lambda k, p: p.replace(default=1.0) if k in defaulted else p)
    space = Space.of(unfilled, data, bool(defaulted))
    priors = DefaultPriors.of(space, data)
    z = space.vector({name: declared[name].value for name in space.axes})
    if not len(z):
        return {}, jnp.zeros((0, 0)), jnp.zeros(())

    def loss(z: Vector) -> Scalar:
        values = space.values(z)
        return -log_joint(with_values(model, values), data) - priors.log_prob(space, values)

    def column(direction: Vector) -> tuple[Vector, Vector]:
        """One column of the Hessian at a time needs only the memory of a gradient."""
        return jax.jvp(jax.grad(loss), (z,), (direction,))

    gradients, hessian = jax.lax.map(column, jnp.eye(len(z)))
    held = _held(space, z, at_bound)
    hessian = jnp.where(held[:, None] | held[None], jnp.eye(len(z)), hessian)
    gradient = jnp.where(held, 0, gradients[0])
    curvatures, directions = jnp.linalg.eigh(hessian)
    # Along a flat direction, what is left of the gradient shows up as curvature.
    rounding = 100 * epsilon(data.y.dtype) * curvatures.max()
    flat = curvatures <= rounding + jnp.minimum(4 * jnp.abs(gradient).max(), 1e-2)
    inverse = (directions * jnp.where(flat, 0, 1 / curvatures)[None]) @ directions.T
    unknown = directions**2 @ flat.astype(z.dtype) > _INVOLVED

    slopes = jax.jvp(space.values, (z,), (jnp.ones_like(z),))[1]
    slope, unflatten = jax.flatten_util.ravel_pytree(slopes)
    covariance = inverse * slope[:, None] * slope[None]
    variance = jnp.where(held, jnp.nan, jnp.where(unknown, jnp.inf, jnp.diagonal(covariance)))
    covariance = jnp.where((held | unknown)[:, None] | (held | unknown)[None], jnp.nan, covariance)
    covariance = jnp.where(jnp.eye(len(z), dtype=bool), variance[None], covariance)
    gain = gradient @ inverse @ gradient / 2 + jnp.abs(gradient @ directions * flat).sum()
    return unflatten(jnp.sqrt(variance)), covariance, gain


def _held(space: Space, z: Vector, at_bound: dict[str, Array]) -> Array:
    """The entries on a bound: of each parameter that the fit flagged, those nearest to one."""
    lower, upper = space.bounds
    sizes = [axis.typical.size for axis in space.axes.values()]
    gaps = jnp.split(jnp.minimum(z - lower, upper - z), np.cumsum(sizes)[:-1])
    parts = zip(space.axes, gaps, strict=True)
    return jnp.concatenate([at_bound[name] & (gap < gap.min() + _ON_BOUND) for name, gap in parts])
