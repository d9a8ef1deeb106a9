"""Laplace's approximation: a Gaussian at the most probable latent values."""

from typing import ClassVar, Self, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import Inputs, Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.base import AbstractInference, AbstractTrainer, Stateless
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.exact import Exact
from gpjax_lite.inference.laplace.correction import Correction, corrected_evidence, find_correction
from gpjax_lite.inference.laplace.newton import Mode
from gpjax_lite.inference.laplace.objective import (
    Observations,
    TiledPrior,
    laplace_evidence,
    locate,
)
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
from gpjax_lite.runtime.trees import with_fields

# How far the corrected evidence may fall short in a step of a fit, and when starts are ranked.
_STEP_GAP = 1e-5
_SCREENING_GAP = 0.1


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
        evidence, mode = laplace_evidence(*_parts(model, data), self.mode)
        return evidence, type(self)(mode.f)


class _CorrectedWarmStart(AbstractTrainer):
    """Starts each search for the shifts from the last ones."""

    last: Correction

    def step(self, model: Model, data: Data, profile_mean: bool) -> tuple[Evidence, Self]:
        evidence, found = corrected_evidence(*_parts(model, data), self.last, tolerance=_STEP_GAP)
        return evidence, type(self)(found)

    def screen(self, model: Model, data: Data, profile_mean: bool) -> Evidence:
        return corrected_evidence(*_parts(model, data), self.last, tolerance=_SCREENING_GAP)[0]


class Laplace(AbstractInference):
    """Laplace's approximation: any smooth likelihood, in O(n³) time for each latent function.

    With `corrected`, which the default fit turns on, a log-concave likelihood gets the variational
    Gaussian instead of the one at the mode. That is calibrated for rare classes and small counts
    too, and its evidence is a lower bound.

    Args:
        corrected: Whether to use that variational Gaussian.

    References:
        Williams and Barber (1998), "Bayesian classification with Gaussian processes".
        Khan et al. (2013), "Fast dual variational inference for non-conjugate latent Gaussian
            models".
        Knowles and Minka (2011), "Non-conjugate variational message passing for multinomial and
            binary regression".
    """

    accepts_padding: ClassVar[bool] = True

    corrected: bool = eqx.field(static=True, default=False, kw_only=True)

    def for_default_fit(self) -> Self:
        return with_fields(self, corrected=True)

    def resolve(self, model: Model, data: Data) -> AbstractInference:
        if model.is_gaussian:  # The approximation is then exact.
            return Exact().resolve(model, data)
        n, count = len(data.y), model.likelihood.latent_count
        task = f"Laplace inference on {n:,} rows and {count} latent function(s)"
        advice = "Use inference=SVGP(inducing), which needs no n × n matrix."
        require_memory(12 * count * n**2, data.y.dtype, task, advice)
        return self

    @final
    def condition(self, model: Model, data: Data) -> LaplaceState:
        rows, prior = _parts(model, data)
        found = Correction.none(rows.means)
        if self._corrects(model):
            found = find_correction(rows, prior, found)
        rows, mode = locate(rows.shifted(found.shifts), prior, found.mode)
        sites = Sites.of(prior.dense(), rows.curvature(mode.f), model.likelihood.shift_invariant)
        evidence = found.bound(rows.evidence(mode, sites.log_determinant), mode)
        return LaplaceState(mode=mode, sites=sites, evidence=evidence, jitter=sites.jitter)

    def evidence(self, model: Model, data: Data, profile_mean: bool = False) -> Evidence:
        rows, prior = _parts(model, data)
        if self._corrects(model):
            return corrected_evidence(rows, prior, Correction.none(rows.means))[0]
        return laplace_evidence(rows, prior, None)[0]

    def trainer(
        self, model: Model, data: Data, batch_size: int | None, key: PRNGKeyArray
    ) -> AbstractTrainer:
        if not model.likelihood.log_concave:  # A warm start could lead to another mode.
            return Stateless()
        zeros = jnp.zeros((model.likelihood.latent_count, len(data.y)), data.y.dtype)
        return _CorrectedWarmStart(Correction.none(zeros)) if self.corrected else _WarmStart(zeros)

    def _corrects(self, model: Model) -> bool:
        return self.corrected and model.likelihood.log_concave


def _parts(model: Model, data: Data) -> tuple[Observations, TiledPrior]:
    return Observations.of(model, data), TiledPrior.of(model, data)


def _grams(model: Model, x1: Inputs, x2: Inputs) -> Float[Array, "#latents n m"]:
    return jnp.stack([kernel.evaluate_matrix(x1, x2) for kernel in kernels_of(model)])
