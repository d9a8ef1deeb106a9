"""Plausible ranges of parameters, from which `fit` takes its starts and bounds."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict, Unpack

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite._typing import Number
from gpjax_lite.data.dataset import Data

AMPLITUDE_WIDTH = 1.5  # of the default prior on the log of a kernel's variance


class DefaultPrior(eqx.Module):
    """A Student-t prior, in the log for a positive parameter. Widths count steps of the search.

    Args:
        centre: Its mode, in the parameter's units.
        width: Its scale.
        spread: If given, the entries of a vector share an offset of scale `width`, and differ from
            it by this much.
        for_simulator: The prior that replaces it if the data have no noise.
        flat_side: -1 or 1 makes it nearly flat below, or above, the centre.
        scale: If given, it replaces the step as the unit of the widths.
        tails: Its degrees of freedom.
    """

    centre: Number
    width: float = eqx.field(static=True)
    # If given, the entries of a vector share an offset of that `width`, and differ by this much.
    spread: float | None = eqx.field(static=True, default=None)
    for_simulator: "DefaultPrior | None" = None  # what replaces it if the data have no noise
    flat_side: int = eqx.field(static=True, default=0)  # -1 or 1: it is nearly flat below, or above
    scale: Number | None = None  # If given, it replaces the step as the unit of the widths.
    tails: float = eqx.field(static=True, default=4.0)  # its degrees of freedom


class _RangeOptions(TypedDict, total=False):
    """The fields of a `SearchRange` that neither of its constructors sets."""

    choices: Array | None
    per_column: bool
    hold: bool
    prior: DefaultPrior | None


class SearchRange(NamedTuple):
    """Where to look for one parameter. Entries are scalars, or have one value per column.

    Args:
        start_min: The least starting value. Starts are even in the log for a positive parameter.
        start_max: The greatest.
        lower: The default lower bound.
        upper: The default upper bound.
        step: A change, in the log if the parameter is positive, that alters the fit noticeably.
        choices: Starting values that replace that interval, best first.
        per_column: Whether the parameter gets one value per column if it is unset.
        hold: Whether it is set from the data, and not trained, if it is unset.
        prior: Its default prior. Without one, the prior covers the starts, or is flat with
            `choices`.
        first: Where the search from a given value begins, if not at that value.
        unit: What a `Relative` prior multiplies. By default, the middle start.
    """

    # Starts are spread from `start_min` to `start_max`, evenly in the log for a positive parameter.
    start_min: Number
    start_max: Number
    lower: Number = -np.inf  # the default bounds
    upper: Number = np.inf
    step: Number = 1.0  # a change, in the log if positive, that alters the fit noticeably
    choices: Array | None = None  # starting values that replace that interval, best first
    per_column: bool = False  # If the parameter is left out, it gets one value per column.
    hold: bool = False  # If the parameter is left out, it is set from the data and not trained.
    # For a left-out value. By default it covers the starts, and with `choices` it is flat.
    prior: DefaultPrior | None = None
    first: Number | None = None  # where the search from a given value begins, if not at that value
    unit: Number | None = None  # what a `Relative` prior multiplies; by default, the middle start

    @staticmethod
    def around(centre: Number, step: Number, **options: Unpack[_RangeOptions]) -> "SearchRange":
        """The range of a real parameter with one start.

        Args:
            centre: That start, in the parameter's units.
            step: A change that alters the fit noticeably.
            **options: The fields `choices`, `per_column`, `hold` and `prior`.

        Returns:
            A range without bounds.
        """
        return SearchRange(centre, centre, step=step, **options)

    @staticmethod
    def relative(
        unit: Number, low: float, high: float, reach: float, **options: Unpack[_RangeOptions]
    ) -> "SearchRange":
        """The range of a positive parameter, in multiples of its typical size.

        Args:
            unit: That size, in the parameter's units.
            low: The least start, as a multiple of `unit`.
            high: The greatest start, likewise.
            reach: The bounds are `unit / reach` and `unit * reach`.
            **options: The fields `choices`, `per_column`, `hold` and `prior`.

        Returns:
            A range with those starts and bounds.
        """
        start_min = unit * low
        start_max = unit * high if low < high else start_min
        return SearchRange(start_min, start_max, unit / reach, unit * reach, unit=unit, **options)

    @property
    def varies(self) -> bool:
        """Whether there is more than one start."""
        return self.start_min is not self.start_max or self.choices is not None


class DataScales(NamedTuple):
    """The scales of a data set, as one part of the model sees them.

    A constant column, or a constant y, has a scale of 1.

    Attributes:
        data: The rows. Their `y` may be residuals from the mean function.
        centre: The mean of each input column, of shape `(d,)`.
        std: The standard deviation of each column.
        span: The distance from each column's least value to its greatest.
        gap: The median distance between each column's neighbouring distinct values.
        y_centre: The mean of the targets.
        y_variance: Their variance.
        variance: The variance that this part of the model has to explain.
        min_variance_fraction: The smallest fraction of `variance` worth starting from.
        max_variance_ratio: The largest multiple of it that a kernel may reach.
    """

    data: Data  # `y` holds the residuals from the mean function
    centre: Float[Array, " d"]
    std: Float[Array, " d"]
    span: Float[Array, " d"]
    gap: Float[Array, " d"]  # median distance between neighbouring distinct values
    y_centre: Float[Array, ""]
    y_variance: Float[Array, ""]
    variance: Float[Array, ""]  # what this kernel has to explain
    min_variance_fraction: float = 1.0  # the smallest fraction of `variance` worth starting from
    max_variance_ratio: Number = 1e10  # the largest multiple of it that a kernel may reach

    @staticmethod
    def of(data: Data) -> "DataScales":
        """Measure the scales of the observed rows of `data`."""
        ordered = jnp.sort(data.masked(data.x, jnp.inf), axis=0)
        gaps = jnp.diff(ordered, axis=0, append=jnp.inf)
        distinct = (gaps > 0) & (gaps < jnp.inf)
        gaps = jnp.where(distinct, gaps, jnp.inf)
        gap = jnp.take_along_axis(jnp.sort(gaps, axis=0), distinct.sum(0)[None] // 2, axis=0)[0]
        span = jnp.where(distinct, gaps, 0).sum(0)
        span, gap = (jnp.where(distinct.any(0), scale, 1) for scale in (span, gap))
        centre, variance = _moments(data, data.x)
        if data.schema.levels:  # Whatever its codes, such a column is like one of 0s and 1s.
            coded = np.isin(np.arange(len(span)), [column for column, _ in data.schema.levels])
            span, gap = (jnp.where(coded, 1, scale) for scale in (span, gap))
            centre, variance = jnp.where(coded, 0, centre), jnp.where(coded, 0.25, variance)
        y_centre, y_variance = _moments(data, data.y)
        return DataScales(data, centre, variance**0.5, span, gap, y_centre, y_variance, y_variance)

    def with_targets(self, y: Float[Array, " n"]) -> "DataScales":
        """The scales of other targets `y`, of shape `(n,)`, at the same inputs."""
        centre, variance = _moments(self.data, y)
        data = Data(self.data.x, self.data.masked(y, jnp.nan), self.data.y_std)
        return self._replace(data=data, y_centre=centre, y_variance=variance, variance=variance)

    def on(self, columns: Sequence[int]) -> "DataScales":
        """The scales of some `columns` alone, which are given by position."""
        index = np.asarray(columns)
        scales = {name: getattr(self, name)[index] for name in ("centre", "std", "span", "gap")}
        return self._replace(data=Data(self.data.x[:, index], self.data.y), **scales)

    def lengthscale(self, per_column: bool = False) -> SearchRange:
        """A lengthscale's range: from the gap between neighbours to beyond the data's extent.

        With `per_column`, a lengthscale that is unset gets one value for each column (ARD).
        """
        d = len(self.std)
        neighbours = self.std * jnp.maximum(self.data.count, 1) ** (-1 / d)
        low = self.gap if d == 1 else neighbours * d**0.5
        high = 8 * self.std * d**0.5
        lower = jnp.minimum(self.gap, low) / 100
        unit = self.std * d**0.5
        simulator = DefaultPrior(unit * math.e**1.5, 2.0, 5.0, flat_side=1)
        prior = DefaultPrior(unit * math.e, 1.25, 0.6, simulator)
        if self.min_variance_fraction < 1:  # A term of a sum, or noise, may act on any scale.
            prior = DefaultPrior(jnp.sqrt(low * high), 2.5, 0.6, simulator)
        bounds = lower, self.std * 1e5
        return SearchRange(low, high, *bounds, per_column=per_column, prior=prior, unit=self.span)

    def amplitude(self, unit: Number = 1.0) -> SearchRange:
        """The range of a variance that multiplies a function whose mean square is about `unit`."""
        size = self.variance / unit
        fraction = self.min_variance_fraction  # A term of a sum may be far smaller than the whole.
        width = AMPLITUDE_WIDTH - math.log(fraction) / 5
        prior = DefaultPrior(
            size * fraction**0.25, width, None, DefaultPrior(size, 4.0, flat_side=1)
        )
        starts = SearchRange.relative(size, fraction, 1.0, 1e10, prior=prior)
        return starts._replace(upper=size * self.max_variance_ratio)

    def noise(self) -> SearchRange:
        """The range of a noise variance, down to 1e-8 of `y_variance` (1e-5 in float32)."""
        floor = 1e-5 if self.data.y.dtype == jnp.float32 else 1e-8
        variance = self.y_variance
        prior = DefaultPrior(
            variance * math.e**-3, 1.5, 1.0, DefaultPrior(variance * floor, 4.0, flat_side=-1)
        )
        bounds = variance * floor, self.variance * 1e4
        return SearchRange(variance * 1e-3, variance * 2, *bounds, prior=prior, unit=variance)


def _moments(data: Data, values: Float[Array, " n *d"]) -> tuple[Array, Array]:
    """The mean and variance over observed rows. A constant has exactly its value, and scale 1."""
    first = jnp.where(data.count > 0, values[jnp.argmax(data.observed)], 0)
    centre = first + data.average(values - first)
    variance = data.average(data.masked(values - centre) ** 2)
    return centre, jnp.where(variance > 0, variance, 1)


def nested[T](path: str, entries: Mapping[str, T]) -> dict[str, T]:
    """Entries of a submodule, named from its parent."""
    return {f"{path}.{name}": entry for name, entry in entries.items()}


def nested_names(path: str, names: list[str] | None) -> list[str] | None:
    """`nested` for what `scale_parameter_names` returns."""
    return names and [f"{path}.{name}" for name in names]
