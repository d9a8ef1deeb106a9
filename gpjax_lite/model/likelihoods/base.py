"""The likelihood interface."""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite._typing import AnyArray, Scalar
from gpjax_lite.data.dataset import Data, Points
from gpjax_lite.model.distributions import AbstractPrediction, Normal
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.likelihoods import numerical_predictive
from gpjax_lite.model.likelihoods.predictive import Predictive
from gpjax_lite.model.likelihoods.quadrature import expectation, log_expectation, peak
from gpjax_lite.model.means import Mean
from gpjax_lite.parameters.module import Parametrised
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange
from gpjax_lite.runtime.trees import is_concrete, with_fields

Latents = Float[Array, "*latents"]  # at one point: a scalar, or a vector if there are several

# The largest multiple of its starting value that a classifier's kernel variance may reach in a fit
# without priors. With nearly separable classes, Laplace's evidence keeps rising with it while the
# probabilities get worse.
CLASS_VARIANCE_GROWTH = 50.0


class Latent(NamedTuple):
    """The prior of one latent function."""

    kernel: AbstractKernel
    mean: Mean


class AbstractLikelihood(Parametrised):
    """The distribution of an observation given the latent function's value.

    Subclass it with some fields and `log_prob`. Fields are positive parameters unless wrapped in
    `param` or declared static.
    """

    log_concave: ClassVar[bool] = False  # If so, a search for the mode may start anywhere.
    # Whether `log_prob` is the same when all the latent values at a point move together. With
    # `curvature` as the diagonal D, a row's precision is then `D - D 1 1ᵀ D / (1ᵀ D 1)`.
    shift_invariant: ClassVar[bool] = False
    leverage_rounds: ClassVar[int] = 0  # how often `Laplace` updates `mode_objective`'s leverage
    # Where y lies: "real", "positive", "unit" (from 0 to 1), "counts", "labels" or "signs". With
    # None, predictions take the first of those on which the density sums to 1.
    support: ClassVar[str | None] = None
    # The static field, if any, that names a column of x to be read here and by no kernel or mean.
    # Each row's entry is then in the field `_row`.
    column_field: ClassVar[str | None] = None

    def __check_init__(self) -> None:
        if (field := self.column_field) and np.ndim(getattr(self, field)):
            raise TypeError(f"{field} holds values. Put them in a column of x, and pass its name.")

    @abc.abstractmethod
    def log_prob(self, y: Scalar, f: Latents) -> Scalar:
        """The normalised log density of one observation.

        Args:
            y: The observation, a scalar.
            f: The latent value: a scalar, or shape `(latent_count,)` if there are several.

        Returns:
            A scalar. For a discrete y, it is the log probability.
        """

    # The rest is for inference and fitting. Each method has a default that needs only `log_prob`.

    @property
    def latent_count(self) -> int:
        """How many latent functions there are."""
        return 1

    @property
    def function_shape(self) -> tuple[int, ...]:
        """What `predict_f` gives at a point: `()` for the first latent value, or else all."""
        return ()

    def latent_priors(self, kernel: AbstractKernel, mean: Mean) -> tuple[Latent, ...]:
        """The independent prior of each latent function, or one that serves for each of them.

        `kernel` and `mean` are the model's, and by default they are the only prior.
        """
        return (Latent(kernel, mean),)

    def row_values(self, x: Float[Array, "n d"]) -> dict[str, Array]:
        """Any fields that differ from row to row, by name, with their value in each row of `x`."""
        column = self.column_field and getattr(self, self.column_field)
        return {} if column is None else {"_row": x[:, column]}

    def check_column(self, values: Float[np.ndarray, " n"]) -> None:
        """Raise `ValueError` if the concrete `values` of the `column_field` column are invalid."""

    def with_column_of(self, inputs: Data | Points) -> tuple[Self, int | None]:
        """The likelihood with any column of its own given by position, and that position.

        The position is among the columns of `inputs`, and None if the likelihood reads none.

        Raises:
            ValueError: If that column is not there, is the only one, or holds invalid values.
        """
        if not (field := self.column_field) or (column := getattr(self, field)) is None:
            return self, None
        names, width = inputs.schema.names or (), inputs.x.shape[-1]
        position = names.index(column) if isinstance(column, str) and column in names else column
        if not (isinstance(position, int) and -width <= position < width and width > 1):
            raise ValueError(
                f"{field} is {column!r}, but must name a column of x, beside at least one other. "
                f"x has {list(names) or f'{width} unnamed column(s)'}. To give every row the same "
                "value, add a column of it."
            )
        if is_concrete(inputs.x):
            self.check_column(np.asarray(inputs.x)[:, position])
        return with_fields(self, **{field: position % width}), position % width

    @final
    def map_over_rows[T](
        self, method: Callable[..., T], row_values: dict[str, Array], *arrays: Array
    ) -> T:
        """`method(likelihood, *row)` for each row, with the likelihood of that row.

        Args:
            method: A function of a likelihood, and of one row of each array.
            row_values: What the method `row_values` returns for these rows.
            *arrays: Arrays with a first axis of rows.

        Returns:
            The results, stacked along a first axis.
        """
        return jax.vmap(lambda own, *row: method(with_fields(self, **own), *row))(
            row_values, *arrays
        )

    def expected_log_prob(self, y: Scalar, mean: Latents, variance: Latents) -> Scalar:
        """The mean of `log_prob` over independent Gaussian latent values.

        Args:
            y: One observation.
            mean: The mean of each latent value at its point.
            variance: The variance of each.

        Returns:
            A scalar: that row's term in the ELBO. By default, it is found by quadrature.
        """
        return expectation(lambda f: self.log_prob(y, f), mean, variance)

    def curvature(self, y: Scalar, f: Latents) -> Latents:
        """The precision that one observation `y` adds to each latent value in `f`.

        It is never negative. By default it is the negated diagonal of the Hessian of `log_prob`,
        clipped at 0.
        """
        second = jnp.diagonal(jax.hessian(self.log_prob, 1)(y, f).reshape(f.size, f.size))
        return jnp.maximum(-second, 0).reshape(f.shape)

    def variance_shift(self, y: Scalar, f: Latents, covariance: Array) -> Latents:
        """The change in `f` that moves the slope of `log_prob` as averaging over `f` would.

        To first order, it is half the variance times the slope of the log curvature.
        `Laplace(corrected=True)` uses it if `log_concave`.

        Args:
            y: One observation.
            f: The latent values at its point.
            covariance: Their posterior variance, or for several their covariance matrix.

        Returns:
            An array in the shape of `f`.
        """
        least = jnp.finfo(f.dtype).tiny ** 0.25
        return covariance / 2 * jax.grad(lambda f: jnp.log(self.curvature(y, f) + least))(f)

    def mode_objective(self, y: Scalar, f: Latents, leverage: Scalar) -> Scalar:
        """What one row adds to the log density whose mode `Laplace` finds.

        Args:
            y: The row's observation.
            f: Its latent values.
            leverage: Its leverage in the first latent function. It is 0 without `leverage_rounds`.

        Returns:
            A scalar. By default, `log_prob(y, f)`.
        """
        return self.log_prob(y, f)

    def mode_curvature(self, y: Scalar, f: Latents, leverage: Scalar) -> Latents:
        """The `curvature` that goes with `mode_objective(y, f, leverage)`."""
        return self.curvature(y, f)

    def predict(self, latent: Normal, x: Float[Array, "n d"]) -> AbstractPrediction:
        """The distribution of new observations at `x`.

        With several latent functions, `latent` holds the joint Gaussian of their values at each
        point: its mean has shape `(n, latents)`.
        """
        return Predictive.of(self, latent, self.row_values(x))

    def predictive_log_prob(self, y: Scalar, latent: Normal) -> Scalar:
        """The log density of one new observation `y`, averaged over the `latent` Gaussian."""
        return log_expectation(lambda f: self.log_prob(y, f), latent.mean, latent.variance)

    def predictive_moments(self, latent: Normal) -> tuple[Array, Array]:
        """The mean and variance of a new observation, given the `latent` Gaussian at one point."""
        return numerical_predictive.moments(
            self.log_prob, self.support, latent.mean, latent.variance
        )

    def predictive_quantile(self, probability: Scalar, latent: Normal) -> Array:
        """A new observation's quantile at `probability`, given one point's `latent` Gaussian."""
        return numerical_predictive.quantile(
            self.log_prob, self.support, probability, latent.mean, latent.variance
        )

    def resolve(self, data: Data) -> Self:
        """The likelihood with what depends on `data` settled. Those are concrete unless traced."""
        return self

    def check_targets(self, y: Float[np.ndarray, "*n"]) -> None:
        """Raise `ValueError` if concrete targets `y`, other than NaN, lie outside the support."""

    def latent_scales(self, scales: DataScales) -> DataScales:
        """The data's `scales` in units of the latent function, for the mean's and kernel's starts.

        The targets are y itself if each density peaks at f = y, and otherwise one step of Fisher
        scoring from the best constant.
        """
        if self.latent_count > 1:
            return scales
        data, y = scales.data, filled_targets(scales.data)
        log_prob, step = jax.vmap(self.log_prob), scales.y_variance**0.5 / 100
        beside = jnp.maximum(log_prob(y, y + step), log_prob(y, y - step))
        is_location = (log_prob(y, y) > beside).all()
        constant = peak(lambda f: data.average(log_prob(y, f + 0 * y)), 30.0, y.dtype) + 0 * y
        information = data.average(jax.vmap(self.curvature)(y, constant))
        scored = constant + jax.vmap(jax.grad(self.log_prob, 1))(y, constant) / information
        is_location |= ~jnp.isfinite(scored).all()
        binary = ((y == y.min()) | (y == y.max())).all() & ~is_location
        most = jnp.where(binary, CLASS_VARIANCE_GROWTH, scales.max_variance_ratio)
        targets = jnp.where(is_location, y, scored)
        return scales.with_targets(targets)._replace(max_variance_ratio=most)

    def scale_parameter_names(self) -> list[str] | None:
        """Trained parameters that, multiplied by c together, multiply the noise variance by c."""
        return None

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        """Where to look for each parameter, by name, given the data's `scales`."""
        return {}


def filled_targets(data: Data) -> Float[Array, " n"]:
    """`y` with a value from the support in rows that were not observed, so that no NaN spreads."""
    first = jnp.where(data.count > 0, data.y[jnp.argmax(data.observed)], 1)
    return data.masked(data.y, jax.lax.stop_gradient(first))


class AbstractDiscrete(AbstractLikelihood):
    """A log-concave likelihood of whole numbers from 0, such as labels or counts."""

    log_concave: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def largest(self) -> float:
        """The end of the support."""

    @abc.abstractmethod
    def advice(self, y: Float[np.ndarray, " n"]) -> str:
        """The end of an error message: what the support is, and how to bring `y` into it."""

    def supports(self, y: AnyArray) -> AnyArray:
        """Whether each entry of `y` is a whole number from 0 to `largest`."""
        return (y >= 0) & (y <= self.largest) & (y == y // 1)

    def resolve(self, data: Data) -> Self:
        if data.y_std is not None:
            raise ValueError(
                f"y_std has no meaning for {type(self).__name__}. Leave it out, and add White() "
                "to the kernel if rows vary more than the likelihood allows."
            )
        return self

    def check_targets(self, y: Float[np.ndarray, "*n"]) -> None:
        y = y[~np.isnan(y)]
        if (bad := ~self.supports(y)).any():
            raise ValueError(
                f"y holds {y[bad][0]:g} ({bad.sum()} bad in all), but {type(self).__name__} "
                f"needs {self.advice(y)}"
            )
