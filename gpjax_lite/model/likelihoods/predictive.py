"""The distribution of an observation whose latent values are Gaussian."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from gpjax_lite._typing import AnyArray, UserArray
from gpjax_lite.data.conversion import as_numbers
from gpjax_lite.model.distributions import (
    AbstractPrediction,
    Normal,
    Values,
    read_values,
    take_points,
)
from gpjax_lite.runtime.chunking import map_rows
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import assemble, is_concrete, with_fields
from gpjax_lite.runtime.tuning import tuning

if TYPE_CHECKING:  # A likelihood makes this class, so its module imports this one.
    from gpjax_lite.model.likelihoods.base import AbstractLikelihood


class Predictive(AbstractPrediction):
    """What `predict_y` returns for a likelihood that is not Gaussian.

    At each point, it is the likelihood averaged over the Gaussian of the latent values.

    Attributes:
        likelihood: The distribution of an observation given the latent values.
        latent: Their Gaussian at each point.
        moments: The `mean` and the `variance`.
        row_values: Any fields of the likelihood that differ by point, such as an exposure.
    """

    likelihood: "AbstractLikelihood"
    latent: Normal
    moments: tuple[Values, Values]
    row_values: dict[str, Array] | None = None  # as in the likelihood, if it has any

    @staticmethod
    def of(
        likelihood: "AbstractLikelihood", latent: Normal, row_values: dict[str, Array]
    ) -> "Predictive":
        """Average a `likelihood`, with its `row_values`, over the `latent` Gaussian at each point.

        Raises:
            ValueError: If `latent` is joint over the points.
        """
        if likelihood.latent_count == 1 and latent.covariance is not None:
            raise no_joint_prediction(likelihood)
        moments = _each_point(type(likelihood).predictive_moments, likelihood, row_values, latent)
        parts = {"latent": latent, "moments": moments, "row_values": row_values or None}
        return assemble(Predictive, likelihood=likelihood, **parts)

    # A property may implement an `eqx.AbstractVar`, but equinox's types present it as a field.

    @property
    def mean(self) -> Values:  # ty: ignore[incompatible-property-override]
        """The expected observation; for classes, their probabilities."""
        return self._checked(self.moments[0])

    @property
    def variance(self) -> Values:  # ty: ignore[incompatible-property-override]
        """The variance of an observation; for classes, that of each one's indicator."""
        return self._checked(self.moments[1])

    @property
    def covariance(self) -> None:
        """Always None: each observation is predicted on its own."""
        return None

    def quantile(self, probability: UserArray) -> Values:
        probability = as_numbers(probability, "probability")
        probability = jnp.full(self.target_shape, probability, self.latent.mean.dtype)
        values = self._at_points(type(self.likelihood).predictive_quantile, probability)
        return self._checked(values)

    def log_prob(self, y: UserArray) -> Values:
        y = jnp.broadcast_to(read_values(y, self.target_shape), self.target_shape)
        if is_concrete(y):
            self.likelihood.check_targets(np.asarray(y, float))
        y = y.astype(self.latent.mean.dtype)
        missing = jnp.isnan(y)
        filled = jnp.where(missing, 1, y)
        values = self._at_points(type(self.likelihood).predictive_log_prob, filled)
        return jnp.where(missing, jnp.nan, values)

    @property
    def target_shape(self) -> tuple[int, ...]:
        return _points(self.likelihood, self.latent)

    def select_points(self, index: Int[AnyArray, " m"], valid: Bool[AnyArray, " m"]) -> Self:
        """Here a latent covariance is between the functions at one point, not between points."""
        parts = self.latent, self.moments, self.row_values
        latent, moments, own = jax.tree.map(lambda values: take_points(values, index, valid), parts)
        return with_fields(self, latent=latent, moments=moments, row_values=own)

    def _at_points(self, method: Callable[..., Array], values: Array) -> Array:
        return _each_point(method, self.likelihood, self.row_values or {}, self.latent, values)

    def _checked(self, values: Values) -> Values:
        unknown = is_concrete(values, self.latent) and jnp.isnan(values).all() and values.size
        if unknown and jnp.isfinite(self.latent.mean).any():
            raise ValueError(
                f"exp({type(self.likelihood).__name__}.log_prob) does not sum to 1 over y on the "
                "reals, the positive reals, (0, 1), whole numbers from 0, or -1 and 1. Include "
                "its normalising constant, or define predictive_moments and predictive_quantile."
            )
        return values


def no_joint_prediction(likelihood: "AbstractLikelihood") -> ValueError:
    return ValueError(
        f"{type(likelihood).__name__} predicts each observation on its own. "
        "Drop full_cov, or use predict_f or sample for the latent function."
    )


def _points(likelihood: "AbstractLikelihood", latent: Normal) -> tuple[int, ...]:
    return latent.mean.shape[: -1 if likelihood.latent_count > 1 else None]


@compiled
def _each_point[T](
    method: Callable[..., T],
    likelihood: "AbstractLikelihood",
    row_values: dict[str, Array],
    latent: Normal,
    *values: Array,
) -> T:
    """`method(likelihood, *values, latent)` at each point, of each dataset if there are several."""

    shape = _points(likelihood, latent)
    batch, rank = shape[:-1], len(shape)
    parameters, rest = eqx.partition(likelihood, eqx.is_array)
    leaves, structure = jax.tree.flatten((row_values, *values, latent))

    def one_point(position: Array, *leaves: Array) -> T:
        dataset = jnp.unravel_index(position, shape)[:-1] if batch else ()
        own, *row = structure.unflatten(leaves)
        its = eqx.combine(jax.tree.map(lambda leaf: leaf[dataset], parameters), rest)
        return method(with_fields(its, **own), *row)

    count = math.prod(shape)
    rows = (leaf.reshape(count, *leaf.shape[rank:]) for leaf in leaves)
    results = map_rows(
        jax.vmap(one_point), jnp.arange(count), *rows, size=tuning().quadrature_chunk
    )
    return jax.tree.map(lambda result: result.reshape(*shape, *result.shape[1:]), results)
