"""Predictive distributions."""

import abc
import functools
from typing import ClassVar, NoReturn, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gpjax_lite._typing import AnyArray, CheckedArray, Inspected, UserArray
from gpjax_lite.data.conversion import as_numbers
from gpjax_lite.data.precision import working_dtype
from gpjax_lite.data.reading import read_count, read_vector
from gpjax_lite.linalg.cholesky import add_diagonal, solve_lower
from gpjax_lite.linalg.gaussian import conditional, solve_observed
from gpjax_lite.linalg.rounding import epsilon, is_covariance, safe_sqrt
from gpjax_lite.model.sampling import draw, square_root
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.tables import number
from gpjax_lite.runtime.trees import is_concrete, with_fields

Values = Float[Array, "*batch n"]
Positions = UserArray | slice  # of some components: their indices, a slice or a mask


class AbstractPrediction(eqx.Module):
    """A distribution at each of some points."""

    mean: eqx.AbstractVar[Values]
    variance: eqx.AbstractVar[Values]

    point_axis: ClassVar[int] = -1  # of `target_shape`

    def __repr__(self) -> str:
        return f"{type(self).__name__}(mean={number(self.mean)}, variance={number(self.variance)})"

    def __iter__(self) -> NoReturn:
        raise TypeError("A prediction is one distribution. Use its mean, std or interval(0.95).")

    @property
    def std(self) -> Values:
        """The standard deviation. Where it is 0, so is its derivative."""
        return safe_sqrt(self.variance)

    def interval(self, level: float = 0.95) -> tuple[Values, Values]:
        """The central `(lower, upper)` that holds this share of the probability.

        Args:
            level: Between 0 and 1.

        Returns:
            The two ends, each with one entry for each point.

        Raises:
            ValueError: If `level` is not strictly between 0 and 1.
        """
        if is_concrete(level) and not 0 < level < 1:
            raise ValueError(f"level is {level}, but must lie between 0 and 1, such as 0.95.")
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    @property
    def target_shape(self) -> tuple[int, ...]:
        """The shape of the values that `log_prob` takes. For classes, `mean` has one more axis."""
        return self.mean.shape

    def select_points(self, index: Int[AnyArray, " m"], valid: Bool[AnyArray, " m"]) -> Self:
        """One dataset's prediction at the points in `index`, with NaN where not `valid`."""
        return jax.tree.map(lambda values: take_points(values, index, valid), self)

    @abc.abstractmethod
    def quantile(self, probability: UserArray) -> Values:
        """The value below which `probability` lies, at each point.

        Args:
            probability: Between 0 and 1.

        Returns:
            One value for each point, in the units of `mean`.
        """

    @abc.abstractmethod
    def log_prob(self, y: UserArray) -> Values:
        """The marginal log density, or log probability, of one value at each point.

        Args:
            y: Values of shape `target_shape`, or one number for all the points.

        Returns:
            Shape `target_shape`. Any covariance between the points is ignored.

        Raises:
            ValueError: If `y` has another shape.
        """


def take_points(
    values: Array, index: Int[AnyArray, " m"], valid: Bool[AnyArray, " m"], axis: int = 0
) -> Array:
    """`select_points` for an array that has the points along `axis`."""
    chosen = jnp.moveaxis(values, axis, -1)[..., index]
    return jnp.moveaxis(jnp.where(jnp.broadcast_to(valid, chosen.shape), chosen, jnp.nan), -1, axis)


def read_values(y: UserArray, shape: tuple[int, ...]) -> Array:
    """One value for each point of a prediction, never broadcast into a matrix."""
    y = as_numbers(y, "y")
    if y.shape not in ((), shape, (*shape, 1), shape[-1:]):
        raise ValueError(f"y has shape {y.shape}, but the prediction has shape {shape}.")
    return jnp.asarray(y[..., 0] if y.shape == (*shape, 1) else y)


class Normal(AbstractPrediction):
    """A Gaussian at some points: joint if it has a `covariance`, otherwise the marginals.

    Args:
        mean: Shape `(n,)`. A prediction for a batch has a leading axis of datasets.
        variance: The marginal variances, in the shape of `mean`. Leave it out to give `covariance`.
        covariance: Shape `(n, n)`, or None.

    Raises:
        TypeError: If neither `variance` nor `covariance` is given.
        ValueError: If `variance` has more axes than `mean`, or if `covariance`, given alone, is not
            a symmetric positive semi-definite matrix of the right size.

    Examples:
        >>> joint = Normal([0.0, 0.0], covariance=[[1.0, 0.8], [0.8, 1.0]])
        >>> rest = joint.condition([0], [2.0])
        >>> print(rest.mean.round(2), rest.std.round(2))
        [1.6] [0.6]
    """

    mean: Values
    variance: Values
    covariance: Float[Array, "*batch n n"] | None

    def __init__(
        self, mean: CheckedArray, variance: CheckedArray = None, covariance: CheckedArray = None
    ):
        if variance is None:
            mean, covariance = read_gaussian(mean, covariance, "mean", "covariance")
            variance = jnp.diagonal(covariance)
        elif covariance is None and np.ndim(variance) > np.ndim(mean):
            raise ValueError(
                f"variance has shape {np.shape(variance)}, and mean {np.shape(mean)}. "
                "For a joint Gaussian, write Normal(mean, covariance=matrix)."
            )
        self.mean, self.variance, self.covariance = mean, variance, covariance

    @staticmethod
    def of(mean: Float[Array, " n"], covariance: Float[Array, " n *n"]) -> "Normal":
        """A `Normal` from a `mean` and a `covariance` that is `(n, n)`, or `(n,)` for variances.

        Nothing is checked, and variances that rounding made negative become 0.
        """
        if covariance.ndim == mean.ndim:
            return Normal(mean, jnp.where(covariance < 0, 0, covariance))
        variance = Normal.of(mean, jnp.diagonal(covariance)).variance
        return Normal(
            mean, variance, jnp.where(jnp.eye(len(mean), dtype=bool), variance, covariance)
        )

    def with_noise(self, variance: Float[Array, " n"]) -> "Normal":
        """The distribution after adding independent noise of this `variance`, of shape `(n,)`."""
        covariance = None if self.covariance is None else add_diagonal(self.covariance, variance)
        return Normal(self.mean, self.variance + variance, covariance)

    def scaled(self, factor: Array) -> "Normal":
        """The distribution with the same mean, and `factor` times the covariance."""
        covariance = None if self.covariance is None else factor * self.covariance
        return Normal(self.mean, factor * self.variance, covariance)

    def quantile(self, probability: UserArray) -> Values:
        return _quantile(self, as_numbers(probability, "probability"))

    def log_prob(self, y: UserArray) -> Values:
        return _log_prob(self, read_values(y, self.mean.shape))

    def select_points(self, index: Int[AnyArray, " m"], valid: Bool[AnyArray, " m"]) -> Self:
        take, joint = functools.partial(take_points, index=index, valid=valid), self.covariance
        joint = None if joint is None else take(take(joint, axis=-1), axis=-2)
        return with_fields(
            self, mean=take(self.mean), variance=take(self.variance), covariance=joint
        )

    def marginal(self, indices: Positions) -> "Normal":
        """The distribution of some components alone.

        Args:
            indices: The components: positions from 0, a slice or a mask.

        Returns:
            A `Normal` of those components, which is joint if this one is.

        Raises:
            ValueError: If an index is out of range, or this is a batch.
        """
        kept = self._positions(indices)
        covariance = None if self.covariance is None else self.covariance[np.ix_(kept, kept)]
        return Normal(self.mean[kept], self.variance[kept], covariance)

    def condition(self, indices: Positions, values: UserArray) -> "Normal":
        """The distribution of the other components, given the values of some.

        Args:
            indices: The known components: positions from 0, a slice or a mask.
            values: One for each of them. NaN means not observed.

        Returns:
            A joint `Normal` of the other components, in their order.

        Raises:
            ValueError: If this is not one joint Gaussian, an index is repeated or out of range, or
                a value is infinite.
        """
        return self.condition_with_fit(indices, values)[0]

    def condition_with_fit(
        self, indices: Positions, values: UserArray
    ) -> tuple["Normal", Array, Array]:
        """`condition(indices, values)`, the values' squared Mahalanobis norm, and their number."""
        seen = self._joint("condition")._positions(indices)
        if len(set(seen)) < len(seen):
            raise ValueError(f"indices is {indices!r}, which repeats a component. Give each once.")
        rest = np.setdiff1d(np.arange(len(self.mean)), seen)
        values = read_vector(values, "values", len(seen))
        if is_concrete(values) and np.isinf(values).any():
            raise ValueError("values has inf. Use NaN for a component that was not observed.")
        return _condition(self, seen, rest, values)

    def sample(self, key: PRNGKeyArray, num_samples: int = 1) -> Float[Array, "samples n"]:
        """Joint draws.

        Args:
            key: A key from `jax.random.key`.
            num_samples: How many draws.

        Returns:
            Shape `(num_samples, n)`.

        Raises:
            ValueError: If there is no `covariance`, or this is a batch.
        """
        joint, count = self._joint("sample"), read_count(num_samples)
        assert joint.covariance is not None
        return _draw(key, joint.mean, joint.covariance, joint.variance, count)

    def _joint(self, task: str) -> "Normal":
        if self.covariance is None or self.mean.ndim != 1:
            raise ValueError(
                f"{task} needs one joint Gaussian, with a mean of shape (n,) and a covariance. "
                "Predict with full_cov=True, and use vmap for a batch."
            )
        return self

    def _positions(self, indices: Inspected) -> np.ndarray:
        if self.mean.ndim != 1:
            raise ValueError(f"The mean has shape {self.mean.shape}. Use vmap for a batch.")
        try:
            chosen = list(indices) if isinstance(indices, tuple) else indices
            return np.arange(len(self.mean))[chosen].ravel()
        except IndexError as error:
            raise ValueError(
                f"indices is {indices!r}, but must pick from {len(self.mean)} components: "
                "pass positions from 0, a slice or a mask."
            ) from error


def read_gaussian(
    mean: UserArray, covariance: UserArray | None, *names: str
) -> tuple[Array, Array]:
    """A mean and a covariance matrix, checked and in one dtype. One number serves as a mean."""
    if covariance is None:
        raise TypeError("Normal needs a variance or, for a joint Gaussian, covariance=matrix.")
    mean, covariance = as_numbers(mean, names[0]), as_numbers(covariance, names[1])
    size = covariance.shape[:1]
    if covariance.shape != 2 * size or not size or mean.shape not in ((), size):
        raise ValueError(
            f"{names[0]} has shape {mean.shape} and {names[1]} {covariance.shape}. "
            "Pass shapes (n,) and (n, n)."
        )
    dtype = working_dtype(mean if mean.ndim else None, covariance)
    if is_concrete(mean) and not np.isfinite(mean).all():
        raise ValueError(f"{names[0]} is {mean}, but must be finite.")
    if is_concrete(covariance) and not is_given_covariance(covariance.astype(dtype)):
        raise ValueError(
            f"{names[1]} is not a covariance. Pass a finite, symmetric, positive semi-definite "
            "matrix."
        )
    return jnp.broadcast_to(jnp.asarray(mean, dtype), size), jnp.asarray(covariance, dtype)


def is_given_covariance(matrix: np.ndarray) -> bool:
    """Whether a user's matrix is a covariance, allowing for the loss of half its digits."""
    if not np.isfinite(matrix).all():
        return False
    tolerance, variance = epsilon(matrix.dtype) ** 0.5, np.abs(np.diagonal(matrix))
    std = np.sqrt(variance + tolerance * variance.max(initial=0) + np.finfo(matrix.dtype).tiny)
    return bool(is_covariance(matrix / std[:, None] / std, tolerance * len(matrix)))


@compiled
def _quantile(normal: Normal, probability: Array) -> Values:
    deviations = jax.scipy.special.ndtri(probability.astype(float))
    return normal.mean + normal.std * deviations.astype(normal.mean.dtype)


@compiled
def _log_prob(normal: Normal, y: Array) -> Values:
    variance = jnp.maximum(normal.variance, jnp.finfo(normal.variance.dtype).tiny)
    error = jnp.broadcast_to(y, normal.mean.shape).astype(normal.mean.dtype) - normal.mean
    return -(error**2 / variance + jnp.log(2 * jnp.pi * variance)) / 2


@compiled
def _condition(
    joint: Normal, seen: AnyArray, rest: AnyArray, values: Array
) -> tuple[Normal, Array, Array]:
    assert joint.covariance is not None
    known, rows = ~jnp.isnan(values), joint.covariance[seen]
    rows = jnp.where(known[:, None], rows, 0)
    own = add_diagonal(jnp.where(known[None], rows[:, seen], 0), ~known)
    factor = square_root(own, jnp.where(known, joint.variance[seen], 0))
    residual = jnp.where(known, values.astype(rows.dtype) - joint.mean[seen], 0)
    prior, cross = joint.covariance[jnp.ix_(rest, rest)], rows[:, rest]
    solved = solve_observed(factor, residual)
    change, covariance = conditional(prior, cross, solve_lower(factor, cross), solved.weights)
    count = known.sum(dtype=rows.dtype)
    return Normal.of(joint.mean[rest] + change, covariance), solved.quadratic, count


_draw = compiled(draw)
