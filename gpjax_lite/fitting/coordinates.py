"""The trained parameters as one vector, in units that are taken from the data.

A positive parameter is searched as log(value / typical) and a real one as its distance from a
typical value, each in units of its `SearchRange.step`. The search is thus free of the user's units.
"""

import math
from collections.abc import Collection, Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gpjax_lite._typing import Number, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.fitting.ranges import search_ranges
from gpjax_lite.fitting.tolerances import ON_BOUND
from gpjax_lite.inference.model import Model
from gpjax_lite.parameters.bijectors import Bijector
from gpjax_lite.parameters.search_ranges import DefaultPrior, SearchRange
from gpjax_lite.parameters.spec import REAL, Parameter, Relative


class Axis(eqx.Module):
    """One parameter's part of the vector."""

    typical: Array
    step: Array
    bounds: tuple[Array, Array]  # `bounds`, `starts` and `given` are in the user's units.
    starts: tuple[Array, Array]
    given: Array | None
    choices: Array | None
    prior: DefaultPrior | None  # for a left-out value
    positive: bool = eqx.field(static=True)
    varies: bool = eqx.field(static=True)  # whether it has more than one start
    weight: bool = eqx.field(static=True)

    def value(self, z: Array) -> Array:
        centre = self._bijector.inverse(self.typical)
        return self._bijector.forward(centre + self.step * z.reshape(self.typical.shape))

    def coordinate(self, value: Number) -> Array:
        change = self._bijector.inverse(jnp.asarray(value)) - self._bijector.inverse(self.typical)
        return (change / self.step).ravel()

    def on_bound(self, value: Array) -> Array:
        lower, upper = map(self.coordinate, self.bounds)
        z = self.coordinate(value)
        return (jnp.minimum(z - lower, upper - z) < ON_BOUND).any()

    @property
    def _bijector(self) -> Bijector:
        return Bijector(0.0) if self.positive else Bijector()


class Space(eqx.Module):
    """A model, and an axis for each of its trained parameters."""

    model: Model
    axes: dict[str, Axis]

    @staticmethod
    def of(model: Model, data: Data, has_priors: bool = False) -> "Space":
        ranges = search_ranges(model, data, has_priors)
        axes = {}

        def visit(name: str, parameter: Parameter) -> Parameter:
            if parameter.spec.fixed:
                return parameter
            found = ranges.get(name)
            axis = axis_of(parameter, found)
            hold = found is not None and found.hold
            if not hold:
                axes[name] = axis
            return parameter.replace(axis.typical if axis.given is None else axis.given, fixed=hold)

        return Space(model.map_parameters(visit), dict(sorted(axes.items())))

    @property
    def bounds(self) -> tuple[Vector, Vector]:
        lower, upper = ({n: axis.bounds[i] for n, axis in self.axes.items()} for i in (0, 1))
        return self.vector(lower), self.vector(upper)

    @property
    def finite_bounds(self) -> tuple[Vector, Vector]:
        """`bounds`, with 0 for an infinite one, whose derivative would be NaN."""

        def finite(axis: Axis, end: int) -> Array:
            return jnp.where(jnp.isfinite(axis.bounds[end]), axis.bounds[end], axis.typical)

        lower, upper = ({n: finite(axis, i) for n, axis in self.axes.items()} for i in (0, 1))
        return self.vector(lower), self.vector(upper)

    @property
    def weights(self) -> np.ndarray:
        """Which coordinates are inducing points or a network's."""
        return self.mask([name for name, axis in self.axes.items() if axis.weight])

    def mask(self, names: Collection[str]) -> np.ndarray:
        """Which coordinates belong to these parameters."""
        sizes = np.array([axis.typical.size for axis in self.axes.values()], int)
        return np.array([name in names for name in self.axes], bool).repeat(sizes)

    def vector(self, values: Mapping[str, Array]) -> Vector:
        parts = [axis.coordinate(values[name]) for name, axis in self.axes.items()]
        return jnp.concatenate([jnp.zeros(0), *parts])

    def values(self, z: Vector) -> dict[str, Array]:
        ends = np.cumsum([axis.typical.size for axis in self.axes.values()], dtype=int)
        parts = zip(self.axes.items(), jnp.split(z, ends), strict=False)
        return {name: axis.value(part) for (name, axis), part in parts}


def axis_of(parameter: Parameter, found: SearchRange | None) -> Axis:
    """Combine what the user declared with what the data suggest."""
    spec, value = parameter.spec, jnp.asarray(parameter.value, float)
    positive, domain = spec.positive, spec.domain or REAL
    where = found or _range_near(parameter)
    if spec.relative and where.choices is None:
        where = _at_median(where, spec.relative)
    per_column = spec.left_out and where.per_column and jnp.size(where.start_min) > 1
    shape = jnp.shape(where.start_min) if per_column else value.shape
    shape = jnp.broadcast_shapes(shape, *map(jnp.shape, parameter.limits))

    def shaped(entries: Number, leading: tuple[int, ...] = ()) -> Array:
        """`entries` in the parameter's shape, averaged if they are for columns that share it."""
        entries = jnp.asarray(entries, float)
        own = entries.shape[len(leading) :]
        if own and own != shape[len(shape) - len(own) :]:
            flat = entries.reshape(*leading, -1)
            entries = jnp.exp(jnp.log(flat).mean(-1)) if positive else flat.mean(-1)
            own = ()
        entries = entries.reshape(leading + (1,) * (len(shape) - len(own)) + own)
        return jnp.broadcast_to(entries, leading + shape)

    least = where.lower if not positive else jnp.maximum(where.lower, jnp.finfo(float).tiny)
    lower, upper, low, high = map(shaped, (least, where.upper, where.start_min, where.start_max))
    given = None if spec.left_out else shaped(value if where.first is None else where.first)
    if given is not None:  # The default bounds make room for a given value, unless it is 0.
        usable = given > domain.lower
        lower = jnp.where(usable, jnp.minimum(lower, given), lower)
        upper = jnp.maximum(upper, given)
    upper = jnp.minimum(upper, domain.upper)
    if parameter.bounds is not None:
        own_lower, own_upper = map(shaped, parameter.bounds)
        if positive:
            lower, upper = jnp.minimum(lower, own_upper / 1e3), jnp.maximum(upper, own_lower * 1e3)
        lower = jnp.where(own_lower > domain.lower, own_lower, lower)
        upper = jnp.minimum(jnp.where(own_upper < math.inf, own_upper, upper), domain.upper)
    low, high = (jnp.clip(end, lower, upper) for end in (low, high))
    given = None if given is None else jnp.clip(given, lower, upper)
    typical = jnp.sqrt(low) * jnp.sqrt(high) if positive else low + (high - low) / 2
    choices = None if where.choices is None else shaped(where.choices, (len(where.choices),))
    prior = where.prior or _covering_prior(where, typical, positive)
    return Axis(
        given if spec.weight and given is not None else typical,
        shaped(where.step),
        (lower, upper),
        (low, high),
        given,
        choices,
        None if prior is None else jax.tree.map(shaped, prior),
        positive,
        varies=where.varies and not spec.weight,
        weight=spec.weight,
    )


def _at_median(where: SearchRange, prior: Relative) -> SearchRange:
    """The range with this prior, and its median as the only start."""
    unit = jnp.sqrt(where.start_min * where.start_max) if where.unit is None else where.unit
    median = unit * prior.median
    normal = DefaultPrior(median, prior.width, tails=math.inf)
    return where._replace(start_min=median, start_max=median, prior=normal)


def _covering_prior(where: SearchRange, typical: Array, positive: bool) -> DefaultPrior | None:
    """A broad prior around the starts. `choices`, such as periods, say nothing of the rest."""
    return None if where.choices is not None else DefaultPrior(typical, 1.5 if positive else 2.0)


def _range_near(parameter: Parameter) -> SearchRange:
    """For a parameter of which the data say nothing: between its bounds, or near its value."""
    value = jnp.asarray(parameter.value, float)
    if parameter.spec.weight:
        return SearchRange.around(value, 1.0)
    if parameter.spec.positive:
        near = SearchRange.relative(jnp.where(value > 0, value, 1), 0.1, 10.0, 1e12)
    else:
        size = jnp.maximum(jnp.abs(value), 1)
        near = SearchRange(value - size, value + size, step=size)
    if parameter.bounds is None:
        return near
    lower, upper = parameter.bounds
    bounded = (lower > (parameter.spec.domain or REAL).lower) & (upper < math.inf)
    step = 1.0 if parameter.spec.positive else jnp.where(bounded, (upper - lower) / 4, near.step)
    low, high = jnp.where(bounded, lower, near.start_min), jnp.where(bounded, upper, near.start_max)
    return near._replace(start_min=low, start_max=high, step=step)
