"""Dot-product kernels, Brownian motion and white noise."""

import abc
import math
from typing import ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from gpjax_lite._typing import Inputs, Matrix, PerColumn, Scalar, Vector
from gpjax_lite.data.reading import read_count
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.rounding import safe_sqrt
from gpjax_lite.model.categories import Categories, one_hot, without_categories
from gpjax_lite.model.kernels.base import AbstractBlockKernel
from gpjax_lite.model.kernels.random_features import brownian_features, multiply_features
from gpjax_lite.model.kernels.state_space import StateSpaceForm, brownian_chain
from gpjax_lite.parameters.module import if_trained, one_value, per_column
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange
from gpjax_lite.parameters.spec import nonnegative, real
from gpjax_lite.runtime.trees import with_fields


class _AbstractDotProduct(AbstractBlockKernel):
    """`(bias + variance * (x - origin) · (x' - origin)) ** degree`."""

    is_stationary: ClassVar[bool | None] = False

    _categories: Categories = eqx.field(static=True, default=(), init=False, repr=False)

    @property
    @abc.abstractmethod
    def _degree(self) -> int: ...

    @final
    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        origin, variance = (per_column(self, name, x1)[None] for name in ("origin", "variance"))
        a, b = (without_categories(x - origin, self._categories) for x in (x1, x2))
        products = matmul(a * variance, b.T)
        for category in self._categories:  # Each level has an offset of its own.
            products += jnp.where(category.same(x1, x2), variance[0, category.column], 0)
        return (one_value(self, "bias") + products) ** self._degree

    def random_features(self, key: PRNGKeyArray, count: int, x: Inputs) -> list[Matrix]:
        origin, variance = (per_column(self, name, x)[None] for name in ("origin", "variance"))
        wide, source = one_hot(x - without_categories(origin, self._categories), self._categories)
        line = jnp.pad(wide * safe_sqrt(variance)[:, source], ((0, 0), (1, 0)))
        line = line.at[:, 0].set(safe_sqrt(one_value(self, "bias")))
        return multiply_features(key, count, [[line]] * self._degree)

    def with_categories(self, categories: Categories) -> AbstractBlockKernel:
        return with_fields(self, _categories=categories)

    def state_space(self) -> StateSpaceForm:
        if self._categories:
            return AbstractBlockKernel.state_space(self)
        variance, bias, origin = (one_value(self, name) for name in ("variance", "bias", "origin"))
        degree, powers = self._degree, range(self._degree + 1)
        variances = [math.comb(degree, p) * variance**p * bias ** (degree - p) for p in powers]
        return StateSpaceForm(
            jnp.stack(variances), lambda t: jnp.stack([(t - origin) ** p for p in powers])
        )

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        root = scales._replace(
            variance=scales.variance ** (1 / self._degree),
            min_variance_fraction=scales.min_variance_fraction ** (1 / self._degree),
        )
        return {
            "variance": root.amplitude(scales.std**2 * len(scales.std)),
            "bias": root.amplitude(),
            "origin": SearchRange.around(scales.centre, scales.std, per_column=True, hold=True),
        }


class Linear(_AbstractDotProduct):
    """`bias + variance * (x - origin) · (x' - origin)`: straight lines and planes.

    Args:
        variance: The prior variance of the slope: one for all columns, or one for each.
        bias: The prior variance of the value at the origin.
        origin: A point, in the units of x. If it is unset, `fit` puts it at the mean of x.

    Raises:
        ValueError: If `variance` is negative.
    """

    has_exact_features: ClassVar[bool] = True

    variance: PerColumn = eqx.field(converter=nonnegative, default=None)
    bias: Scalar = eqx.field(converter=nonnegative, default=None)
    origin: PerColumn = eqx.field(converter=real, default=None)

    @property
    def _degree(self) -> int:
        return 1

    def scale_parameter_names(self) -> list[str] | None:
        return if_trained(self, "variance", "bias")


class Polynomial(_AbstractDotProduct):
    """`Linear` to the power `degree`: polynomials of up to that degree.

    Args:
        degree: A whole number, which is not fitted.
        variance: As in `Linear`.
        bias: As in `Linear`.
        origin: As in `Linear`.

    Raises:
        ValueError: If `degree` is not a positive integer.
    """

    degree: int = eqx.field(static=True, default=2)
    variance: PerColumn = eqx.field(converter=nonnegative, default=None)
    bias: Scalar = eqx.field(converter=nonnegative, default=None)
    origin: PerColumn = eqx.field(converter=real, default=None)

    def __check_init__(self) -> None:
        if not isinstance(self.degree, int | np.integer) or self.degree < 1:
            raise ValueError(f"Polynomial.degree is {self.degree!r}, but must be an integer ≥ 1.")
        read_count(self.degree, "Polynomial.degree", most=50)

    @property
    def _degree(self) -> int:
        return int(self.degree)


class Brownian(AbstractBlockKernel):
    """`variance * min(s, t)` for times from 0; with several columns, the product over them.

    It refuses negative inputs.

    Args:
        variance: How much variance the walk gains in one unit of x.

    Raises:
        ValueError: If `variance` is negative or, when it is evaluated, an input is.
    """

    is_stationary: ClassVar[bool | None] = False
    is_differentiable: ClassVar[bool | None] = False
    is_separable: ClassVar[bool] = True

    variance: Scalar = eqx.field(converter=nonnegative, default=None)

    @final
    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        earlier = jnp.minimum(x1.T[:, :, None], x2.T[:, None, :])
        return one_value(self, "variance") * jnp.where(earlier < 0, jnp.nan, earlier).prod(0)

    def random_features(self, key: PRNGKeyArray, count: int, x: Inputs) -> Matrix:
        keys = jax.random.split(key, x.shape[1])
        columns = [[brownian_features(k, count, t)] for k, t in zip(keys, x.T, strict=True)]
        return safe_sqrt(one_value(self, "variance")) * multiply_features(key, count, columns)[0]

    def state_space(self) -> StateSpaceForm:
        return StateSpaceForm.scaled(one_value(self, "variance"), brownian_chain())

    def check_inputs(self, x: np.ndarray) -> None:
        if (x < 0).any():
            raise ValueError(f"Brownian starts at time 0, but x has {x.min()}. Shift x to be ≥ 0.")

    def scale_parameter_names(self) -> list[str] | None:
        return if_trained(self, "variance")

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        return {"variance": scales.amplitude(scales.span.prod())}


class White(AbstractBlockKernel):
    """Noise that is independent between rows, even at one input.

    It counts in training and in `predict_y`, but not in `predict_f` or in draws.

    Args:
        variance: In the units of y squared.

    Raises:
        ValueError: If `variance` is negative.
    """

    is_white: ClassVar[bool] = True
    reads_inputs: ClassVar[bool] = False
    has_exact_features: ClassVar[bool] = True

    variance: Scalar = eqx.field(converter=nonnegative, default=None)

    @final
    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        return jnp.zeros((len(x1), len(x2)), x1.dtype)

    def evaluate_white(self, x: Inputs) -> Vector:
        return jnp.full(len(x), one_value(self, "variance"), x.dtype)

    def random_features(self, key: PRNGKeyArray, count: int, x: Inputs) -> list[Matrix]:
        return []

    def scale_parameter_names(self) -> list[str] | None:
        return if_trained(self, "variance")
