"""Predict each new point from the training rows that are nearest to it."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gpjax_lite._typing import Covariance, Inputs, Matrix, Scalar, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.smoothers import AbstractSmoother
from gpjax_lite.linalg.cholesky import cholesky, plain_cholesky, solve_lower
from gpjax_lite.linalg.gaussian import conditional_covariance, with_rounding_error
from gpjax_lite.linalg.last_row import least_noise, masked_block
from gpjax_lite.linalg.neighbours import earlier, nearest
from gpjax_lite.linalg.products import matmul, outer_sum
from gpjax_lite.linalg.rounding import positive_sqrt, safe_sqrt
from gpjax_lite.linalg.sequences import shuffled
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.kernels.coordinates import coordinates
from gpjax_lite.runtime.chunking import map_rows, rows_at_once
from gpjax_lite.runtime.trees import stop_gradient

_SEARCHED = 2**25  # neighbours that are held at once
_JOINT = 30  # earlier new points on which each is regressed, for a joint distribution
_PROBES, _MANY = 4, 1024  # rows and their neighbours, for `excess_variance`


class Kriging(eqx.Module):
    """The training rows, with the observed ones first. Targets come in the same order."""

    kernel: AbstractKernel  # between different observations
    x: Inputs
    noise: Float[Array, " n"]
    observed: Bool[Array, " n"]
    sample: Inputs  # for `coordinates`
    size: int = eqx.field(static=True)  # the number of neighbours

    def predict(
        self, kernel: AbstractKernel, targets: Matrix, x: Inputs, full_cov: bool
    ) -> tuple[Matrix, Covariance]:
        """The mean for each column of targets, of a process with this covariance with the rows."""
        if self.size >= len(self.x):  # Every point has the same neighbours.
            rows = jnp.where(self.observed, jnp.arange(len(self.x)), -1)
            size = len(x) if full_cov else rows_at_once(len(rows), 2**21)
            given = self._given(kernel, rows, targets)
            return map_rows(lambda x: given(x, full_cov), x, size=size)

        def one(rows: Array, point: Array) -> tuple[Vector, Array]:
            mean, variance = self._given(kernel, rows, targets)(point[None], False)
            return mean[0], variance[0]

        mean, variance = self._each(one, x)
        if not full_cov:
            return mean, variance
        std = safe_sqrt(variance)
        return mean, std[:, None] * self._correlation(kernel, x) * std[None]

    def excess_variance(self) -> Scalar:
        """A typical row's predictive variance, over what many more neighbours would leave of it."""
        points, count = self._coordinates(self.x), self.observed.sum()
        probes = points[jnp.arange(_PROBES) % jnp.maximum(count, 1)]
        groups = nearest(points, count, probes, min(max(_MANY, 2 * self.size), len(self.x)))

        def ratio(group: Array) -> Scalar:
            def variance(rows: Array) -> Scalar:
                given = self._given(self.kernel, rows, self.x[:, :0])
                return given(self.x[group[:1]], False)[1][0] + self.noise[group[0]]

            return variance(group[1 : self.size + 1]) / variance(group[1:])

        return jax.lax.map(ratio, groups).mean()

    def _given(
        self, kernel: AbstractKernel, rows: Int[Array, " k"], targets: Matrix
    ) -> Callable[[Inputs, bool], tuple[Matrix, Covariance]]:
        """Exact conditioning on some rows, of which those that are -1 do not count."""
        used, rows = rows >= 0, jnp.maximum(rows, 0)
        near = self.x[rows]
        factor = plain_cholesky(
            masked_block(self.kernel.evaluate_block(near, near), self.noise[rows], used)
        )

        def at(x: Inputs, full_cov: bool) -> tuple[Matrix, Covariance]:
            both = jnp.column_stack([kernel.evaluate_matrix(near, x), targets[rows]])
            cross, own = jnp.split(
                solve_lower(factor, jnp.where(used[:, None], both, 0)), [len(x)], 1
            )
            prior = kernel.evaluate_covariance(x, full_cov)
            return matmul(cross.T, own), with_rounding_error(
                conditional_covariance(prior, cross), prior
            )

        return at

    def _each[T](self, function: Callable[..., T], x: Inputs, *more: Array) -> T:
        """`function(neighbours, point, *more)` at each point."""
        points, at_once = self._coordinates(self.x), rows_at_once(self.size**2, 2**18, 2)

        def some(x: Inputs, *more: Array) -> T:
            rows = nearest(points, self.observed.sum(), self._coordinates(x), self.size)
            return map_rows(jax.vmap(function), rows, x, *more, size=at_once)

        return map_rows(some, x, *more, size=_SEARCHED // self.size)

    def _coordinates(self, x: Inputs) -> Array:
        """A derivative's rows have a further column, which does not count."""
        return coordinates(*stop_gradient((self.kernel, x[:, : self.x.shape[1]], self.sample)))

    def _correlation(self, kernel: AbstractKernel, x: Inputs) -> Matrix:
        """Of the new points, each of which is also regressed on a few earlier ones among them."""
        count, order = len(x), shuffled(jnp.ones(len(x), bool), jnp.zeros((), jnp.uint32))
        x = x[order]
        near = earlier(self._coordinates(x), count, min(_JOINT, max(count - 1, 0)))
        groups = jnp.column_stack([near, jnp.arange(count, dtype=near.dtype)])

        def regress(rows: Array, _: Array, group: Array) -> Vector:
            points, used = x[jnp.maximum(group, 0)], group >= 0
            left = self._given(kernel, rows, self.x[:, :0])(points, True)[1]
            prior = kernel.evaluate_diagonal(points)
            block = masked_block(left, least_noise(prior, self.size), used)
            last = jnp.eye(len(group), dtype=x.dtype)[-1]
            return solve_lower(cholesky(block, prior)[0], last, transpose=True)

        entries = jnp.where(groups >= 0, self._each(regress, x, groups), 0)
        inverse_root = jnp.zeros((count, count), x.dtype).at[groups[:, -1:], groups].add(entries)
        covariance = outer_sum(solve_lower(inverse_root, jnp.eye(count, dtype=x.dtype)))
        std, back = positive_sqrt(jnp.diagonal(covariance)), jnp.argsort(order)
        return (covariance / std[:, None] / std[None])[back][:, back]


class LocalSmoother(AbstractSmoother):
    """For a method that predicts from the nearest rows."""

    kriging: Kriging
    targets: Matrix

    def __call__(self, model: Model, data: Data, x: Inputs) -> Matrix:
        return self.at(model.kernel, x)

    def at(self, kernel: AbstractKernel, x: Inputs) -> Matrix:
        return self.kriging.predict(kernel, self.targets, x, False)[0]
