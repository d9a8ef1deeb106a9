"""The likelihood and the prior of the latent values, and the mode of their product."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gpjax_lite._typing import Scalar, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.dense import covariance_tiles
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.laplace.newton import (
    LogPosterior,
    Mode,
    find_mode,
    with_implicit_derivatives,
)
from gpjax_lite.inference.laplace.sites import (
    LatentMatrices,
    LatentValues,
    Sites,
    map_latents,
    residual_share,
    site_noise,
)
from gpjax_lite.inference.latent_state import (
    kernels_of,
    prior_means,
    prior_variances,
    row_variances,
)
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.status import Status, unless
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.linalg.tiled_logpdf import gaussian_terms
from gpjax_lite.linalg.tiles import Tiling, add_to_tiles
from gpjax_lite.model.likelihoods.base import AbstractLikelihood, filled_targets
from gpjax_lite.runtime.trees import stop_gradient


class Observations(NamedTuple):
    """The likelihood of each row, given the distance f of its latent values from their mean."""

    likelihood: AbstractLikelihood
    y: Float[Array, " n"]
    observed: Bool[Array, " n"]
    means: LatentValues
    least: Float[Array, "latents 1"]  # a floor on the curvature, too small to affect any result
    leverage: Vector  # of each row, in the first latent function
    row_values: dict[str, Array]

    @staticmethod
    def of(model: Model, data: Data) -> "Observations":
        variance = jax.lax.stop_gradient(data.average(prior_variances(model, data.x)))
        least = epsilon(data.y.dtype) ** 2 / jnp.where(variance > 0, variance, 1)
        means = prior_means(model, data.x).T
        means = jnp.where(data.observed[None], means, means[:, jnp.argmax(data.observed), None])
        return Observations(
            model.likelihood,
            filled_targets(data),
            data.observed,
            means,
            least[:, None],
            jnp.zeros_like(data.y),
            model.likelihood.row_values(data.x),
        )

    def log_probs(self, f: LatentValues) -> Float[Array, " n"]:
        return jnp.where(self.observed, self._each(type(self.likelihood).log_prob, f), 0)

    def curvature(self, f: LatentValues) -> LatentValues:
        """The site precisions W. Unobserved rows get a value that changes no log determinant."""
        precisions = self._each(type(self.likelihood).mode_curvature, f, self.leverage)
        precisions = precisions.reshape(f.shape[::-1]).T
        return jnp.where(self.observed[None], jnp.maximum(precisions, self.least), 1 / len(f))

    def shifted(self, shifts: LatentValues) -> "Observations":
        return self._replace(means=self.means + shifts)

    def variance_shifts(
        self, f: LatentValues, covariances: Float[Array, "n latents latents"]
    ) -> LatentValues:
        """Each row's `variance_shift`, given the posterior covariance of its latent values."""
        covariances = covariances[:, 0, 0] if len(f) == 1 else covariances
        shifts = self._each(type(self.likelihood).variance_shift, f, covariances)
        return jnp.where(self.observed[None], shifts.reshape(f.shape[::-1]).T, 0)

    def log_posterior(self, covariances: LatentMatrices) -> LogPosterior:
        def log_probs(f: LatentValues) -> Array:
            values = self._each(type(self.likelihood).mode_objective, f, self.leverage)
            return jnp.where(self.observed, values, 0)

        return LogPosterior(log_probs, self.curvature, covariances, self.likelihood.shift_invariant)

    def evidence(self, mode: Mode, log_determinant: Scalar) -> Evidence:
        count = self.observed.sum(dtype=mode.f.dtype)
        correction = self.log_probs(mode.f).sum() + count * math.log(2 * math.pi) / 2
        quadratic = (mode.weights * mode.f).sum()
        diagnosis = unless(mode.converged, Status.MISSED_MODE)
        return Evidence(quadratic, log_determinant, count, correction, diagnosis=diagnosis)

    def _each(self, function: Callable[..., Array], f: LatentValues, *more: Array) -> Array:
        values = self.means + f
        latents = values[0] if len(f) == 1 else values.T
        return self.likelihood.map_over_rows(function, self.row_values, self.y, latents, *more)


class TiledPrior(NamedTuple):
    """The covariances K of the latent values in tiles, and zero in unobserved rows."""

    tiles: Float[Array, "#latents tiles size size"]
    rows: int

    @staticmethod
    def of(model: Model, data: Data) -> "TiledPrior":
        whites, kernels = row_variances(model, data.x, data.known_noise), kernels_of(model)
        tiles = [covariance_tiles(k, data, whites[:, i], fill=0) for i, k in enumerate(kernels)]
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
        for i, noise in enumerate(site_noise(precisions)):
            tiles = self.tiles[i % len(self.tiles)]
            noise = self.tiling.split(noise, constant_values=1)
            scale = jax.lax.stop_gradient(jnp.diagonal(tiles, axis1=1, axis2=2)[rows == columns])
            tiles = add_to_tiles(tiles, noise)
            total += gaussian_terms(tiles, scale, jnp.zeros_like(noise)[..., None], None)[0]
        return total


def laplace_evidence(
    rows: Observations, prior: TiledPrior, start: LatentValues | None
) -> tuple[Evidence, Mode]:
    """The evidence at the mode, which is sought from `start`."""
    rows, mode = locate(rows, prior, start)
    precisions = rows.curvature(mode.f)
    if rows.likelihood.shift_invariant:
        return rows.evidence(mode, Sites.of(prior.dense(), precisions, True).log_determinant), mode
    return rows.evidence(mode, prior.log_determinant(precisions)), mode


def locate(
    rows: Observations, prior: TiledPrior, start: LatentValues | None
) -> tuple[Observations, Mode]:
    """Find the mode. If the likelihood uses leverages, alternate between those and the mode."""
    zero = jnp.zeros_like(rows.means)
    if not rows.likelihood.leverage_rounds:
        return rows, _mode(rows, prior, zero if start is None else start)
    covariance = prior.dense()[0]

    def refine(last: tuple[Vector, Mode], _: None) -> tuple[tuple[Vector, Mode], None]:
        leverage = 1 - residual_share(covariance, rows.curvature(last[1].f)[0])
        return (leverage, _mode(rows._replace(leverage=leverage), prior, last[1].f)), None

    first = rows.leverage, Mode(zero, zero, jnp.zeros((), bool))
    leverage, mode = jax.lax.scan(refine, first, length=rows.likelihood.leverage_rounds)[0]
    return rows._replace(leverage=leverage), mode


def _mode(rows: Observations, prior: TiledPrior, start: LatentValues) -> Mode:
    constant_rows, constant_prior, start = stop_gradient((rows, prior, start))
    constant = constant_rows.log_posterior(constant_prior.dense())
    gradient = rows.log_posterior(constant.covariances).gradient
    return with_implicit_derivatives(*find_mode(constant, start), constant, gradient, prior.times)
