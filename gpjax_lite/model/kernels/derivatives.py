"""Observations of a function's gradient, by autodiff of its kernel."""

from collections.abc import Callable
from typing import ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import AnyArray, Inputs, Matrix, Point, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.model.kernels.base import AbstractBlockKernel, AbstractKernel, nested_kernels
from gpjax_lite.model.kernels.coregion import as_indices, check_indices, output_averages
from gpjax_lite.model.kernels.differences import differences, spaced
from gpjax_lite.model.kernels.random_features import as_blocks
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange, nested, nested_names
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import cast, is_concrete

_ADVICE = "Gradient observations need a smoother kernel, such as Matern32, Matern52 or RBF."


class WithGradients(AbstractBlockKernel):
    """The joint covariance of a function with this `kernel` and of its partial derivatives.

    A last column of x says what each row is: 0 for the value, and j for the derivative along the
    j-th column, counted from 1. The model's mean is differentiated to match, and a noise variance
    that is unset gets one value for each kind of row.

    Args:
        kernel: The covariance of the function itself. Its draws must have a derivative.
    """

    is_stationary: ClassVar[bool | None] = False

    kernel: AbstractKernel

    def __check_init__(self) -> None:
        if not isinstance(self.kernel, AbstractKernel):
            raise TypeError(f"WithGradients.kernel is {self.kernel!r}. Pass one such as RBF().")
        for part in nested_kernels(self.kernel):
            if part.is_differentiable is False:
                raise ValueError(f"Draws from {part.short_name()} have no derivative. {_ADVICE}")
            if isinstance(part, WithGradients):
                raise ValueError("WithGradients cannot be nested. Apply it once, outermost.")

    def short_name(self) -> str:
        return f"WithGradients({self.kernel.short_name()})"

    @final
    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        def columns(points: Inputs) -> Matrix:
            return observe(lambda others: self.kernel.evaluate_block(points, others), x2, axis=1)

        if not all(isinstance(part, AbstractBlockKernel) for part in nested_kernels(self.kernel)):
            x1 = _nudged(x1, x2)
        return observe(columns, x1, axis=0)

    def evaluate_white(self, x: Inputs) -> Vector:
        return jnp.where(as_indices(x[:, -1]) == 0, self.kernel.evaluate_white(_locations(x)), 0)

    def random_features(self, key: PRNGKeyArray, count: int, x: Inputs) -> Matrix:
        origin = _locations(x)[:1]  # Phases are measured from the first row, which must not move.

        def blocks(locations: Inputs) -> Matrix:
            found = self.kernel.random_features(key, count, jnp.concatenate([origin, locations]))
            return jnp.concatenate(as_blocks(found), axis=1)[1:]

        return observe(blocks, x, axis=0)

    def check_inputs(self, x: np.ndarray) -> None:
        locations, width = _locations(x), x.shape[1]
        check_indices(x[:, -1], width, f"WithGradients has {width - 1} input column(s)")
        self.kernel.check_inputs(locations)
        own = [part for part in nested_kernels(self.kernel) if part.is_differentiable is None]
        if own and (x[:, -1] > 0).any() and is_concrete(self.kernel):
            _require_derivative(self.kernel, spaced(locations[x[:, -1] > 0]), own[0].short_name())

    def scale_parameter_names(self) -> list[str] | None:
        return nested_names("kernel", self.kernel.scale_parameter_names())

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        values, (x, y) = value_scales(scales), (scales.data.x, scales.data.y)
        sizes = jnp.nan_to_num(output_averages(scales, y**2, as_indices(x[:, -1]), x.shape[1]))
        size = jnp.where(sizes[0] > 0, sizes[0], (sizes[1:] * values.std**2).sum())
        values = values._replace(variance=jnp.where(size > 0, size, 1))
        return nested("kernel", self.kernel.search_ranges(values))


def observe(function: Callable[[Inputs], Array], x: Inputs, axis: int) -> Array:
    """Each row's value or partial derivative of `function`, which lays rows out along `axis`."""
    locations, kind = _locations(x), as_indices(x[:, -1])
    direction = jax.nn.one_hot(kind - 1, locations.shape[1], dtype=x.dtype)
    value, slope = jax.jvp(function, (locations,), (direction,))
    kind = jnp.expand_dims(kind, [other for other in range(value.ndim) if other != axis])
    known = (kind >= 0) & (kind <= locations.shape[1])
    return jnp.where(known, jnp.where(kind == 0, value, slope), jnp.nan)


def value_scales(scales: DataScales) -> DataScales:
    """The scales of all the inputs, and of the targets in the rows that are values."""
    x, y = scales.data.x, scales.data.y
    values = DataScales.of(Data(_locations(x), jnp.where(as_indices(x[:, -1]) == 0, y, jnp.nan)))
    locations = scales.on(range(x.shape[1] - 1))
    targets = {name: getattr(values, name) for name in ("data", "y_centre", "y_variance")}
    return locations._replace(variance=values.variance, **targets)


def _locations[T: (Array, np.ndarray)](x: T) -> T:
    """The inputs without their last column, which marks each row as a value or a derivative."""
    if x.shape[1] < 2:
        raise ValueError(
            f"x has shape {x.shape}, but WithGradients needs a further, last column: 0 in rows "
            "that are values, and j for derivatives along the j-th column. See output_rows."
        )
    return x[:, :-1]


def _nudged(x: Inputs, others: Inputs) -> Inputs:
    """Move each derivative row by a little more than rounding error, along its own column.

    The square root in a distance has no second derivative at 0, but along one column it is linear.
    """
    eps, both = epsilon(x.dtype), jnp.concatenate([x, others])
    extent = jnp.abs(both - both[:1]).max(0, keepdims=True, initial=0)
    step = eps * jnp.abs(x) + eps**0.75 * jnp.where(extent > 0, extent, 1)
    along = jax.nn.one_hot(as_indices(x[:, -1]) - 1, x.shape[1], dtype=x.dtype)
    return x + jax.lax.stop_gradient(along * step)


def _require_derivative(kernel: AbstractKernel, x: AnyArray, name: str) -> None:
    """Check a user's kernel for a derivative, by comparing autodiff with finite differences."""
    slope, ratio = _probe(kernel, x)
    if not is_concrete(slope):
        return
    if (slope < 1.9).any():
        raise ValueError(
            f"Draws from {name} have no derivative: their mean squared differences shrink as the "
            f"step to the power {slope.min():.2g}, rather than 2. {_ADVICE}"
        )
    if not (np.abs(ratio - 1) < 0.1).all():
        raise ValueError(
            f"Autodiff of {name} disagrees with its differences where two points coincide. Drop "
            "any floor on the distance, or subclass AbstractStationary, which needs none."
        )


@compiled
def _probe(kernel: AbstractKernel, x: AnyArray) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
    """For each column: the slope of `differences`, and autodiff's variance relative to theirs."""
    kernel, x = cast(kernel, x.dtype), jnp.asarray(x)
    step, mean_square, slope = (part[:, 0] for part in differences(kernel, x))

    def variance(kind: Array) -> Array:
        rows = jnp.column_stack([x, jnp.full(len(x), kind)])
        return WithGradients(kernel).evaluate_diagonal(rows).mean()

    exact = jax.lax.map(variance, jnp.arange(1, x.shape[1] + 1, dtype=x.dtype))
    return slope, jnp.where(jnp.isnan(step), 1, exact * step**2 / mean_square)


def require_gradient(kernel: AbstractKernel) -> None:
    if any(isinstance(part, WithGradients) for part in nested_kernels(kernel)):
        raise ValueError("With WithGradients, predict_f gives derivatives in the rows that ask.")
    try:
        WithGradients(kernel)
    except ValueError as error:
        reason = str(error).partition(". ")[0]
        raise ValueError(
            f"{reason}, so their gradient has no posterior. Use a kernel such as Matern32 or "
            "RBF, or take jax.grad of predict_f(x).mean for the slope of the mean alone."
        ) from None


class DerivativeCross(AbstractBlockKernel):
    """The covariance of values and derivatives, in any pairing.

    Inputs with `width` columns are values. Those with one more are rows as in `WithGradients`.
    """

    kernel: AbstractKernel
    width: int = eqx.field(static=True)

    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        if x1.shape[1] > self.width:
            return observe(lambda points: self.evaluate_block(points, x2), x1, axis=0)
        if x2.shape[1] > self.width:
            return observe(lambda points: self.evaluate_block(x1, points), x2, axis=1)
        return self.kernel.evaluate_block(x1, x2)


def gradient_rows(point: Point) -> Inputs:
    """The rows, as `WithGradients` reads them, of each partial derivative at a point."""
    d = len(point)
    return jnp.column_stack([jnp.tile(point, (d, 1)), jnp.arange(1, d + 1, dtype=point.dtype)])
