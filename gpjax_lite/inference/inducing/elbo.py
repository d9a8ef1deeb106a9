"""The variational bound on the evidence, as a function of a Gaussian q over whitened weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from gpjax_lite._typing import Inputs, Number, Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.inducing.base import Basis, unexplained
from gpjax_lite.inference.latent_state import PerLatent, kernels_of, prior_means, row_variances
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.regression_rows import RegressionRows
from gpjax_lite.inference.status import Status, unless
from gpjax_lite.linalg.cholesky import solve_lower
from gpjax_lite.linalg.low_rank import Weights
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.likelihoods.base import filled_targets
from gpjax_lite.runtime.chunking import rows_at_once, sum_rows

# For each latent function: q's precision P, and P times its mean as one more column.
NaturalParameters = Float[Array, "latents m m+1"]

_LARGEST_GAP = 0.01  # in log likelihood, between a converged bound and the optimum


def standard_normal(latents: int, m: int, dtype: DTypeLike) -> NaturalParameters:
    """The prior of the weights."""
    return jnp.tile(jnp.eye(m, m + 1, dtype=dtype), (latents, 1, 1))


class VariationalGaussian(NamedTuple):
    """q in the form that computations need. It is NaN if a precision is not positive definite."""

    weights: Weights  # with a leading axis of latent functions
    inverse: Float[Array, "latents m m"]  # of the factor

    @staticmethod
    def of(q: NaturalParameters) -> "VariationalGaussian":
        factor = jnp.linalg.cholesky(q[..., :-1])
        inverse = solve_lower(factor, standard_normal(*q.shape[:2], q.dtype)[..., :-1])
        mean = matmul(inverse.mT, matmul(inverse, q[..., -1:]))[..., 0]
        return VariationalGaussian(Weights(mean, factor), inverse)

    @property
    def divergence(self) -> Scalar:
        """KL(q ‖ prior)."""
        mean, factor = self.weights
        squares = (self.inverse**2).sum() + (mean**2).sum() - mean.size
        return squares / 2 + jnp.log(jnp.diagonal(factor, axis1=1, axis2=2)).sum()

    def whiten(self, change: NaturalParameters) -> Float[Array, " size"]:
        """A change of q, in coordinates in which the Fisher metric is Euclidean."""
        precision = change[..., :-1]
        d_mean = change[..., -1:] - matmul(precision, self.weights.mean[..., None])
        d_precision = matmul(precision, self.inverse.mT) * 0.5**0.5
        return matmul(self.inverse, jnp.concatenate([d_precision, d_mean], axis=-1)).ravel()


class ELBO(NamedTuple):
    """Everything in the bound but q. Each row counts `weight` times."""

    model: Model
    bases: tuple[Basis, ...]
    data: Data
    weight: Scalar

    @staticmethod
    def of(model: Model, data: Data, points: Inputs) -> "ELBO":
        bases = tuple(Basis.of(kernel, points) for kernel in kernels_of(model))
        return ELBO(model, bases, data, jnp.ones((), points.dtype))

    @property
    def prior(self) -> NaturalParameters:
        points = self.bases[0].points
        return standard_normal(self.model.likelihood.latent_count, len(points), points.dtype)

    @property
    def start(self) -> NaturalParameters:
        """The prior, narrowed to unit variance if the latent values are logs of rates or odds.

        Under a wide prior, an expected rate overflows.
        """
        if not self.model.likelihood.log_concave:
            return self.prior
        variance = jnp.stack([(basis.factor**2).sum(1).max() for basis in self.bases]).max()
        return self.prior * jnp.maximum(variance, 1)

    def value(self, q: VariationalGaussian) -> Scalar:
        return self.evaluate(q, False)[0]

    def evaluate(
        self, q: VariationalGaussian, with_target: bool = True
    ) -> tuple[Scalar, NaturalParameters]:
        """The bound, and the q that a natural-gradient step of length 1 would reach."""

        def block(
            shared: tuple[Model, tuple[Basis, ...], VariationalGaussian, bool],
            data: Data,
            observed: Bool[Array, " b"],
        ) -> tuple[Scalar, Array]:
            return _block(*shared, Data(data.x, jnp.where(observed, data.y, jnp.nan), data.y_std))

        shared, size = (self.model, self.bases, q, with_target), rows_at_once(q.inverse.shape[1])
        if len(self.data.y) <= 4 * size:  # As one block, a minibatch needs no recomputing.
            size *= 4
        expected, sites = sum_rows(block, shared, self.data, self.data.observed, size)
        return self.weight * expected - q.divergence, self.prior + self.weight * sites


def _block(
    model: Model, bases: tuple[Basis, ...], q: VariationalGaussian, with_target: bool, data: Data
) -> tuple[Scalar, Array]:
    """The expected log likelihood of some rows, and what they add to the natural parameters."""
    pairs = [
        (k, basis.features(k, data.x)) for k, basis in zip(kernels_of(model), bases, strict=True)
    ]
    rest = jnp.stack([unexplained(kernel, data.x, features) for kernel, features in pairs])
    features = jnp.stack([features.T for _, features in pairs])
    change = matmul(q.weights.mean[:, None], features)[:, 0]
    variance = rest + (matmul(q.inverse, features) ** 2).sum(1)

    def expected(change: Array, variance: Array) -> Scalar:
        return data.masked(_expected(model, data, change.T, variance.T)).sum()

    if not with_target:
        return expected(change, variance), jnp.zeros((), change.dtype)
    total, slopes = jax.value_and_grad(expected, (0, 1))(change, variance)
    slope, precision = (jnp.where(data.observed[None], v, 0) for v in (slopes[0], -2 * slopes[1]))
    gram = matmul(features * precision[:, None], features.mT)
    information = matmul(features, (slope + precision * change)[..., None])
    return total, jnp.concatenate([gram, information], axis=-1)


def _expected(
    model: Model, data: Data, change: PerLatent, variance: PerLatent
) -> Float[Array, " n"]:
    """Each row's mean log likelihood, for latent values that far from their prior means."""
    if model.is_gaussian:
        _, residual, noise = RegressionRows.of(model, data)
        error = (residual - change[:, 0]) ** 2 + variance[:, 0]
        return -(error / noise + jnp.log(2 * jnp.pi * noise)) / 2
    mean = prior_means(model, data.x) + change
    variance = variance + row_variances(model, data.x, data.known_noise)
    # Harmless values in rows that were not observed keep their overflow out of gradients.
    mean, variance = data.masked(mean, 1), data.masked(variance, 1)
    if model.likelihood.latent_count == 1:
        mean, variance = mean[:, 0], variance[:, 0]
    likelihood, rows = model.likelihood, (filled_targets(data), mean, variance)
    expected = type(likelihood).expected_log_prob
    return likelihood.map_over_rows(expected, likelihood.row_values(data.x), *rows)


def elbo_evidence(bound: Scalar, gap: Number = 0.0) -> Evidence:
    """A bound as an evidence. `gap` is what one more step on q would have added to it."""
    zero, converged = jnp.zeros_like(bound), jnp.asarray(gap) < _LARGEST_GAP
    return Evidence(zero, zero, zero, bound, diagnosis=unless(converged, Status.UNCONVERGED_SOLVE))
