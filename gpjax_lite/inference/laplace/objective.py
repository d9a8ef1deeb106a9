"""The two factors of the joint density of targets and latent values, and its peak."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gpjax_lite._typing import Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.base import Evidence, Model
from gpjax_lite.inference.laplace.newton import (
    LogPosterior,
    Mode,
    find_mode,
    with_implicit_derivatives,
)
from gpjax_lite.inference.laplace.sites import (
    LatentMatrices,
    LatentValues,
    map_latents,
    residual_share,
    site_noise,
)
from gpjax_lite.inference.latents import (
    kernels_of,
    prior_means,
    prior_variances,
    row_variances,
)
from gpjax_lite.linalg.cholesky import add_diagonal
from gpjax_lite.linalg.tiled_logpdf import gaussian_terms
from gpjax_lite.linalg.tiles import Tiling, add_to_tiles
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.likelihoods.base import filled_targets
from gpjax_lite.runtime.trees import stop_gradient

_ROUNDS = 3  # updates of the leverages, where the noise has its own latent function


class Observations(NamedTuple):
    """The likelihood of each row, given the distance f of its latent values from their mean."""

    likelihood: Any
    y: Float[Array, " n"]
    observed: Bool[Array, " n"]
    means: LatentValues
    least: Float[Array, "latents 1"]  # a precision too small to matter
    freedom: Float[Array, " n"] | None = None  # one less the first latent function's leverage

    @staticmethod
    def of(model: Model, data: Data) -> "Observations":
        variance = jax.lax.stop_gradient(data.average(prior_variances(model, data.x)))
        least = jnp.finfo(data.y.dtype).eps ** 2 / jnp.where(variance > 0, variance, 1)
        means = prior_means(model, data.x).T
        means = jnp.where(data.observed[None], means, means[:, jnp.argmax(data.observed), None])
        return Observations(
            model.likelihood, filled_targets(data), data.observed, means, least[:, None]
        )

    def log_probs(self, f: LatentValues) -> Float[Array, " n"]:
        return jnp.where(self.observed, self._each(self.likelihood.log_prob, f), 0)

    def curvature(self, f: LatentValues) -> LatentValues:
        """W. What it is in unobserved rows adds nothing to any log determinant."""
        precisions = self._each(self.likelihood.curvature, f).reshape(f.shape[::-1]).T
        if self.freedom is not None:
            precisions = precisions.at[1:].multiply(self.freedom[None])
        return jnp.where(self.observed[None], jnp.maximum(precisions, self.least), 1 / len(f))

    def log_posterior(self, covariances: LatentMatrices) -> LogPosterior:
        def log_probs(f: LatentValues) -> Array:
            if self.freedom is None:
                return self.log_probs(f)
            return self.log_probs(f) - (1 - self.freedom) * jnp.log(self.curvature(f)[0]) / 2

        return LogPosterior(log_probs, self.curvature, covariances, self.likelihood.scores)

    def evidence(self, mode: Mode, log_determinant: Scalar) -> Evidence:
        count = self.observed.sum(dtype=mode.f.dtype)
        rest = self.log_probs(mode.f).sum() + count * math.log(2 * math.pi) / 2
        return Evidence((mode.weights * mode.f).sum(), log_determinant, count, rest)

    def _each(self, function: Any, f: LatentValues) -> Array:
        values = self.means + f
        return jax.vmap(function)(self.y, values[0] if len(f) == 1 else values.T)


class TiledPrior(NamedTuple):
    """The covariances K of the latent values in tiles, and zero in unobserved rows."""

    tiles: Float[Array, "#latents tiles size size"]
    rows: int

    @staticmethod
    def of(model: Model, data: Data) -> "TiledPrior":
        tiling = Tiling.for_rows(len(data.y))
        x, observed = tiling.split(data.x, mode="edge"), tiling.split(data.observed)
        whites = tiling.split(row_variances(model, data.x, data.known_noise))

        def build(kernel: AbstractKernel, white: Array) -> Array:
            def tile(i: Array, j: Array) -> Array:
                covariance = add_diagonal(
                    kernel.evaluate_block(x[i], x[j]), jnp.where(i == j, white[i], 0)
                )
                return jnp.where(observed[i][:, None] & observed[j][None], covariance, 0)

            return tiling.build(tile)

        tiles = [build(kernel, whites[..., i]) for i, kernel in enumerate(kernels_of(model))]
        return TiledPrior(jnp.stack(tiles), len(data.y))

    @property
    def tiling(self) -> Tiling:
        return Tiling.for_rows(self.rows)

    def dense(self) -> LatentMatrices:
        return map_latents(self.tiling.to_dense, self.tiles)[:, : self.rows, : self.rows]

    def times(self, vectors: LatentValues) -> LatentValues:
        """`K v`. Its derivative in K is an outer product for each tile, which costs little."""
        rows, columns = self.tiling.positions

        def product(tiles: Array, vector: Array) -> Array:
            blocks = self.tiling.split(vector)
            below = jnp.einsum("tij,tj->ti", tiles, blocks[columns], precision="highest")
            above = jnp.einsum("tij,ti->tj", tiles, blocks[rows], precision="highest")
            above = jnp.where((rows != columns)[:, None], above, 0)
            total = jnp.zeros_like(blocks).at[rows].add(below).at[columns].add(above)
            return total.ravel()[: self.rows]

        return map_latents(product, self.tiles, vectors)

    def log_determinant(self, precisions: LatentValues) -> Scalar:
        """`log|I + W K|` for latent functions that are not coupled."""
        rows, columns = self.tiling.positions
        total = jnp.log(precisions).sum()
        for tiles, noise in zip(self.tiles, site_noise(precisions), strict=True):
            noise = self.tiling.split(noise, constant_values=1)
            scale = jax.lax.stop_gradient(jnp.diagonal(tiles, axis1=1, axis2=2)[rows == columns])
            tiles = add_to_tiles(tiles, noise)
            total += gaussian_terms(tiles, scale, jnp.zeros_like(noise)[..., None], None)[0]
        return total


def locate(
    rows: Observations, prior: TiledPrior, start: LatentValues | None
) -> tuple[Observations, Mode]:
    """Where to centre the Gaussian.

    At the joint mode of a function and its noise, the function takes up part of the noise, and
    intervals are too narrow. So the function is integrated out: that adds its log determinant
    to the objective, here linearised in the log noise, whose slopes are the leverages.
    """
    zero = jnp.zeros_like(rows.means)
    if not rows.likelihood.conditionally_gaussian:
        return rows, _mode(rows, prior, zero if start is None else start)
    covariance = prior.dense()[0]

    def refine(last: tuple[Array, Mode], _: None) -> tuple[tuple[Array, Mode], None]:
        freedom = residual_share(covariance, rows.curvature(last[1].f)[0])
        return (freedom, _mode(rows._replace(freedom=freedom), prior, last[1].f)), None

    first = zero[0], Mode(zero, zero, jnp.zeros((), bool))
    freedom, mode = jax.lax.scan(refine, first, length=_ROUNDS)[0]
    return rows._replace(freedom=freedom), mode


def _mode(rows: Observations, prior: TiledPrior, start: LatentValues) -> Mode:
    still_rows, still_prior, start = stop_gradient((rows, prior, start))
    still = still_rows.log_posterior(still_prior.dense())
    gradient = rows.log_posterior(still.covariances).gradient
    return with_implicit_derivatives(*find_mode(still, start), still, gradient, prior.times)
