"""Laplace's approximation: a Gaussian at the most probable latent values."""

from typing import ClassVar, Self, final

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import Inputs, Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.base import AbstractInference, AbstractTrainer, Stateless
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.exact import Exact
from gpjax_lite.inference.laplace.newton import Mode
from gpjax_lite.inference.laplace.objective import Observations, TiledPrior, locate
from gpjax_lite.inference.laplace.sites import LatentValues, Sites, map_latents
from gpjax_lite.inference.latent_state import (
    AbstractLatentState,
    PerLatent,
    kernels_of,
    prior_means,
    prior_variances,
    row_variances,
)
from gpjax_lite.inference.model import Model
from gpjax_lite.linalg.cholesky import add_diagonal
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.distributions import AbstractPrediction, Normal
from gpjax_lite.runtime.chunking import map_rows, rows_at_once
from gpjax_lite.runtime.memory import require_memory


class LaplaceState(AbstractLatentState):
    """The mode, and the factorised curvature there."""

    mode: Mode
    sites: Sites
    evidence: Evidence
    jitter: Scalar

    def predict_latents(
        self, model: Model, data: Data, x: Inputs, full_cov: bool
    ) -> tuple[PerLatent, Float[Array, "m latents *m latents"]]:
        def given_data(x: Inputs) -> tuple[Array, Array]:
            prior = _grams(model, x, x) if full_cov else prior_variances(model, x).T
            return self._project(data, prior, _grams(model, data.x, x))

        if full_cov:
            return given_data(x)
        return map_rows(given_data, x, size=rows_at_once(self.mode.f.size, 2**20))

    def leave_one_out(self, model: Model, data: Data) -> AbstractPrediction:
        """Each row's target, from its latent values with its own site divided out."""
        own = row_variances(model, data.x, data.known_noise).T
        grams = _grams(model, data.x, data.x)
        prior = prior_variances(model, data.x).T + own
        cross = add_diagonal(grams, own[: len(grams)])
        change, covariance = self._project(data, prior, cross)
        site = data.masked(self.sites.row_precisions())
        covariance = jnp.linalg.solve(add_diagonal(-matmul(covariance, site), 1), covariance)
        site_shift = matmul(covariance, self.mode.weights.T[..., None])[..., 0]
        mean = prior_means(model, data.x) + change - site_shift
        latent = Normal(mean, jnp.maximum(jnp.einsum("icc->ic", covariance), 0), covariance)
        if len(own) == 1:
            latent = Normal(mean[:, 0], latent.variance[:, 0])
        return model.likelihood.predict(latent, data.x)

    def _project(self, data: Data, prior: Array, cross: Array) -> tuple[PerLatent, Array]:
        cross = jnp.where(data.observed[None, :, None], cross, 0)
        change = map_latents(matmul, self.mode.weights, cross).T
        return change, self.sites.posterior_covariance(prior, cross)


class _WarmStart(AbstractTrainer):
    """Starts each search for the mode from the last mode."""

    mode: LatentValues

    def step(self, model: Model, data: Data, profile_mean: bool) -> tuple[Evidence, Self]:
        evidence, mode = _evidence(model, data, self.mode)
        return evidence, type(self)(mode.f)


class Laplace(AbstractInference):
    """Laplace's approximation: any smooth likelihood, in O(n³) time for each latent function."""

    accepts_padding: ClassVar[bool] = True

    def resolve(self, model: Model, data: Data) -> AbstractInference:
        if model.is_gaussian:  # The approximation is then exact.
            return Exact().resolve(model, data)
        n, count = len(data.y), model.likelihood.latent_count
        task = f"Laplace inference on {n:,} rows and {count} latent function(s)"
        advice = "Use inference=SVGP(inducing), which needs no n × n matrix."
        require_memory(6 * count * n**2, data.y.dtype, task, advice)
        return self

    @final
    def condition(self, model: Model, data: Data) -> LaplaceState:
        prior = TiledPrior.of(model, data)
        rows, mode = locate(Observations.of(model, data), prior, None)
        sites = Sites.of(prior.dense(), rows.curvature(mode.f), model.likelihood.shift_invariant)
        evidence = rows.evidence(mode, sites.log_determinant)
        return LaplaceState(mode=mode, sites=sites, evidence=evidence, jitter=sites.jitter)

    def evidence(self, model: Model, data: Data, profile_mean: bool = False) -> Evidence:
        return _evidence(model, data, None)[0]

    def trainer(
        self, model: Model, data: Data, batch_size: int | None, key: PRNGKeyArray
    ) -> AbstractTrainer:
        if not model.likelihood.log_concave:  # A warm start could lead to another mode.
            return Stateless()
        return _WarmStart(jnp.zeros((model.likelihood.latent_count, len(data.y)), data.y.dtype))


def _evidence(model: Model, data: Data, start: LatentValues | None) -> tuple[Evidence, Mode]:
    prior = TiledPrior.of(model, data)
    rows, mode = locate(Observations.of(model, data), prior, start)
    precisions = rows.curvature(mode.f)
    if model.likelihood.shift_invariant:
        return rows.evidence(mode, Sites.of(prior.dense(), precisions, True).log_determinant), mode
    return rows.evidence(mode, prior.log_determinant(precisions)), mode


def _grams(model: Model, x1: Inputs, x2: Inputs) -> Float[Array, "#latents n m"]:
    return jnp.stack([kernel.evaluate_matrix(x1, x2) for kernel in kernels_of(model)])
