"""Laplace's approximation: a Gaussian at the most probable latent values."""

import math
import warnings
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from gpjax_lite.data import Data
from gpjax_lite.inference.base import AbstractInference, Evidence, Model, Scalar, require_gaussian
from gpjax_lite.inference.latents import (
    AbstractLatentState,
    Columns,
    Inputs,
    latents_of,
    prior_means,
    prior_variances,
    row_variances,
)
from gpjax_lite.inference.mode import Landscape, Mode, differentiable, find_mode
from gpjax_lite.inference.sites import Matrices, Rows, Sites, each, site_noise
from gpjax_lite.kernels.base import AbstractKernel
from gpjax_lite.likelihoods.base import filled_targets
from gpjax_lite.likelihoods.gaussian import Gaussian
from gpjax_lite.linalg.blocks import map_rows, matmul, on_cpu, require_memory
from gpjax_lite.linalg.cholesky import add_diagonal, solver
from gpjax_lite.linalg.sweep import gaussian_terms
from gpjax_lite.linalg.tiles import Tiling


class LaplaceState(AbstractLatentState):
    """The mode, and the factorised curvature there."""

    mode: Mode
    sites: Sites
    evidence: Evidence
    jitter: Scalar

    def predict_latents(
        self, model: Model, data: Data, x: Inputs, full_cov: bool
    ) -> tuple[Columns, Float[Array, "m latents *m latents"]]:
        kernels, count = _kernels(model), len(self.mode.f)
        whiteners = [solver(upper.T, len(x)) for upper in self.sites.uppers] if count <= 2 else None
        identity = jnp.eye(count, dtype=x.dtype)

        def given_data(x: Inputs) -> tuple[Array, Array]:
            cross = jnp.stack([kernel.gram(data.x, x) for kernel in kernels])
            cross = jnp.where(data.observed[None, :, None], cross, 0)
            if whiteners is None:
                white = each(lambda upper, k: solver(upper.T, 0)(k), self.sites.uppers, cross)
            else:
                white = jnp.stack([w(cross[i % len(cross)]) for i, w in enumerate(whiteners)])
            if full_cov:
                own = jnp.stack([k.gram(x, x) for k in kernels]) - matmul(white.mT, white)
                covariance = own.transpose(1, 0, 2)[..., None] * identity[None, :, None]
            else:
                own = prior_variances(model, x) - (white**2).sum(1).T
                covariance = own[..., None] * identity[None]
            if self.sites.coupling is not None:
                root, pairs = self.sites.restored(white), "idj" if full_cov else ""
                spec = "cni,dnj->icjd" if pairs else "cni,dni->icd"
                covariance += jnp.einsum(spec, root, root, precision="highest")
            return each(matmul, self.mode.weights, cross).T, covariance

        if full_cov:
            return given_data(x)
        entries = 2**20 if on_cpu() else 2**26
        return map_rows(given_data, x, size=max(entries // len(data.y), 512) // count + 1)

    def check(self) -> None:
        if not self.mode.converged:
            warnings.warn(
                "Laplace() did not reach the mode of the latent values, so its results are "
                "unreliable. It needs a log_prob that is smooth in f; SVGP(inducing) does not.",
                stacklevel=3,
            )


class Laplace(AbstractInference):
    """Any smooth likelihood, in O(n³) time and O(n²) memory for each latent function."""

    def resolve(self, model: Model, data: Data) -> Self:
        if isinstance(model.likelihood, Gaussian):
            require_gaussian(self, model)
        n, count = len(data.y), model.likelihood.latent_count
        task = f"Laplace inference on {n:,} rows and {count} latent function(s)"
        advice = "Use inference=SVGP(inducing), which needs no n × n matrix."
        require_memory(6 * count * n**2, data.y.dtype, task, advice)
        return self

    def condition(self, model: Model, data: Data) -> LaplaceState:
        rows, prior = _Rows.of(model, data), _Prior.of(model, data)
        mode = _mode(rows, prior, None)
        sites = Sites.of(prior.dense(), rows.curvature(mode.f), model.likelihood.scores)
        return LaplaceState(mode, sites, _evidence(rows, mode, sites.log_determinant), sites.jitter)

    def evidence(self, model: Model, data: Data, shift: bool = False) -> Evidence:
        return self.training_step(model, data, None, shift)[0]

    def start_training(
        self, model: Model, data: Data, batch_size: int | None, key: PRNGKeyArray
    ) -> Rows | None:
        """Each search for the mode starts from the last, unless that could change its result."""
        shape = (model.likelihood.latent_count, len(data.y))
        return jnp.zeros(shape, data.y.dtype) if model.likelihood.log_concave else None

    def training_step(
        self, model: Model, data: Data, state: Rows | None, shift: bool
    ) -> tuple[Evidence, Rows | None]:
        rows, prior = _Rows.of(model, data), _Prior.of(model, data)
        mode = _mode(rows, prior, state)
        precisions = rows.curvature(mode.f)
        if model.likelihood.scores:
            log_determinant = Sites.of(prior.dense(), precisions, True).log_determinant
        else:
            log_determinant = prior.log_determinant(precisions)
        return _evidence(rows, mode, log_determinant), None if state is None else mode.f


class _Rows(NamedTuple):
    """The likelihood of each row, given the distance f of its latent values from their mean."""

    likelihood: Any
    y: Float[Array, " n"]
    observed: Bool[Array, " n"]
    means: Rows
    least: Float[Array, "latents 1"]  # a precision too small to matter

    @staticmethod
    def of(model: Model, data: Data) -> "_Rows":
        variance = jax.lax.stop_gradient(data.average(prior_variances(model, data.x)))
        least = jnp.finfo(data.y.dtype).eps ** 2 / jnp.where(variance > 0, variance, 1)
        means = prior_means(model, data.x).T
        means = jnp.where(data.observed[None], means, means[:, jnp.argmax(data.observed), None])
        return _Rows(model.likelihood, filled_targets(data), data.observed, means, least[:, None])

    def log_probs(self, f: Rows) -> Float[Array, " n"]:
        return jnp.where(self.observed, self._each(self.likelihood.log_prob, f), 0)

    def curvature(self, f: Rows) -> Rows:
        """W. What it is in unobserved rows adds nothing to any log determinant."""
        precisions = self._each(self.likelihood.curvature, f).reshape(f.shape[::-1]).T
        return jnp.where(self.observed[None], jnp.maximum(precisions, self.least), 1 / len(f))

    def landscape(self, covariances: Matrices) -> Landscape:
        return Landscape(self.log_probs, self.curvature, covariances, self.likelihood.scores)

    def _each(self, function: Any, f: Rows) -> Array:
        values = self.means + f
        return jax.vmap(function)(self.y, values[0] if len(f) == 1 else values.T)


class _Prior(NamedTuple):
    """The covariances K of the latent values in tiles, and zero in unobserved rows."""

    tiles: Float[Array, "#latents tiles size size"]
    rows: int

    @staticmethod
    def of(model: Model, data: Data) -> "_Prior":
        tiling = Tiling.for_rows(len(data.y))
        x, observed = tiling.split(data.x, mode="edge"), tiling.split(data.observed)
        whites = tiling.split(row_variances(model, data.x, data.known_noise))

        def build(kernel: AbstractKernel, white: Array) -> Array:
            def tile(i: Array, j: Array) -> Array:
                covariance = add_diagonal(kernel.tile(x[i], x[j]), jnp.where(i == j, white[i], 0))
                return jnp.where(observed[i][:, None] & observed[j][None], covariance, 0)

            return tiling.build(tile)

        tiles = [build(kernel, whites[..., i]) for i, kernel in enumerate(_kernels(model))]
        return _Prior(jnp.stack(tiles), len(data.y))

    @property
    def tiling(self) -> Tiling:
        return Tiling.for_rows(self.rows)

    def dense(self) -> Matrices:
        return each(self.tiling.to_dense, self.tiles)[:, : self.rows, : self.rows]

    def times(self, vectors: Rows) -> Rows:
        """`K v`. Its derivative in K is an outer product for each tile, which costs little."""
        rows, columns = self.tiling.positions

        def product(tiles: Array, vector: Array) -> Array:
            blocks = self.tiling.split(vector)
            below = jnp.einsum("tij,tj->ti", tiles, blocks[columns], precision="highest")
            above = jnp.einsum("tij,ti->tj", tiles, blocks[rows], precision="highest")
            above = jnp.where((rows != columns)[:, None], above, 0)
            total = jnp.zeros_like(blocks).at[rows].add(below).at[columns].add(above)
            return total.ravel()[: self.rows]

        return each(product, self.tiles, vectors)

    def log_determinant(self, precisions: Rows) -> Scalar:
        """`log|I + W K|` for latent functions that are not coupled."""
        rows, columns = self.tiling.positions
        total = jnp.log(precisions).sum()
        for tiles, noise in zip(self.tiles, site_noise(precisions), strict=True):
            noise = self.tiling.split(noise, constant_values=1)
            scale = jax.lax.stop_gradient(jnp.diagonal(tiles, axis1=1, axis2=2)[rows == columns])
            tiles = add_diagonal(tiles, jnp.where((rows == columns)[:, None], noise[rows], 0))
            total += gaussian_terms(tiles, scale, jnp.zeros_like(noise)[..., None], None)[0]
        return total


def _kernels(model: Model) -> list[AbstractKernel]:
    """The kernel of each latent function, or the one that class scores share."""
    return [latent.kernel for latent in latents_of(model)][: 1 if model.likelihood.scores else None]


def _mode(rows: _Rows, prior: _Prior, start: Rows | None) -> Mode:
    still_rows, still_prior, start = jax.tree.map(
        lambda leaf: jax.lax.stop_gradient(leaf) if eqx.is_array(leaf) else leaf,
        (rows, prior, jnp.zeros_like(rows.means) if start is None else start),
    )
    frozen = still_rows.landscape(still_prior.dense())
    gradient = rows.landscape(frozen.covariances).gradient
    return differentiable(*find_mode(frozen, start), frozen, gradient, prior.times)


def _evidence(rows: _Rows, mode: Mode, log_determinant: Scalar) -> Evidence:
    count = rows.observed.sum(dtype=mode.f.dtype)
    rest = rows.log_probs(mode.f).sum() + count * math.log(2 * math.pi) / 2
    return Evidence((mode.weights * mode.f).sum(), log_determinant, count, rest)
