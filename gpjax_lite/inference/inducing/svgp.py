"""Sparse variational inference for any likelihood, on all rows at once or on minibatches."""

from typing import TYPE_CHECKING, ClassVar, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import Inputs, Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.base import AbstractInference, AbstractTrainer, Stateless
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.inducing.base import AbstractInducing, Basis
from gpjax_lite.inference.inducing.collapsed import collapse
from gpjax_lite.inference.inducing.elbo import (
    ELBO,
    VariationalGaussian,
    elbo_evidence,
)
from gpjax_lite.inference.inducing.natural_gradient import optimal_elbo, optimal_q
from gpjax_lite.inference.inducing.trainers import FullBatchTrainer, MinibatchTrainer
from gpjax_lite.inference.latent_state import AbstractLatentState, PerLatent, kernels_of
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.state import AbstractState
from gpjax_lite.inference.status import Status
from gpjax_lite.linalg.low_rank import Weights
from gpjax_lite.parameters.spec import ParameterLike


class VariationalState(AbstractLatentState):
    """The features of the inducing points, and a Gaussian over each latent function's weights."""

    bases: tuple[Basis, ...]  # one for each latent function, or one for all
    weights: Weights
    evidence: Evidence
    jitter: Scalar

    def predict_latents(
        self, model: Model, data: Data, x: Inputs, full_cov: bool
    ) -> tuple[PerLatent, Float[Array, "m latents *m latents"]]:
        def predict(i: int, weights: Weights) -> tuple[Array, Array]:
            def one(weights: Weights) -> tuple[Array, Array]:
                return self.bases[i].predict(kernels_of(model)[i], weights, x, full_cov)

            return jax.vmap(one)(weights)

        groups = len(self.bases)
        weights = jax.tree.map(lambda v: v.reshape(groups, -1, *v.shape[1:]), self.weights)
        parts = [predict(i, Weights(weights.mean[i], weights.factor[i])) for i in range(groups)]
        change, own = (jnp.concatenate(part) for part in zip(*parts, strict=True))
        return change.T, jnp.einsum("ci...,cd->ic...d", own, jnp.eye(len(change), dtype=x.dtype))

    def support_points(self, data: Data) -> Inputs:
        return self.bases[0].points


class SVGP(AbstractInducing):
    """A stochastic variational GP: inducing points for any likelihood, and for minibatches.

    Its log marginal likelihood is the evidence lower bound (ELBO). `fit` takes a `batch_size`.
    Natural gradients find the variational posterior, so the model holds no part of it.

    Args:
        inducing: How many inducing points to choose from the data, or the points, of shape `(m,
            d)`. `fit` moves them, unless they are `fixed`.

    Raises:
        ValueError: If `inducing` is a count below 1.

    References:
        Hensman, Fusi and Lawrence (2013), "Gaussian processes for big data".
        Hensman, Matthews and Ghahramani (2015), "Scalable variational Gaussian process
            classification".
        Salimbeni, Eleftheriadis and Hensman (2018), "Natural gradients in practice: non-conjugate
            variational inference in Gaussian process models".
    """

    # With any likelihood but a Gaussian, the bound is all `correction`, and nothing is profiled.
    profiles_scale: ClassVar[bool] = True
    profiles_mean: ClassVar[bool] = True
    accepts_minibatches: ClassVar[bool] = True

    if TYPE_CHECKING:  # See `SGPR`.

        def __init__(self, inducing: ParameterLike): ...

    def resolve(self, model: Model, data: Data) -> AbstractInference:
        if model.is_gaussian:
            model.require_independent_noise()
        return AbstractInducing.resolve(self, model, data)

    def evidence(self, model: Model, data: Data, profile_mean: bool = False) -> Evidence:
        if model.is_gaussian:  # One natural-gradient step reaches SGPR's posterior.
            return collapse(model, data, self.points, profile_mean=profile_mean).evidence
        return elbo_evidence(*optimal_elbo(ELBO.of(model, data, self.points)))

    @final
    def condition(self, model: Model, data: Data) -> AbstractState:
        if model.is_gaussian:
            return collapse(model, data, self.points)
        bound = ELBO.of(model, data, self.points)
        natural, gap = optimal_q(bound)
        q = VariationalGaussian.of(natural)
        jitter = jnp.stack([basis.jitter for basis in bound.bases]).max()
        evidence = elbo_evidence(bound.value(q), gap)
        return VariationalState(
            bases=bound.bases, weights=q.weights, evidence=evidence, jitter=jitter
        )

    def trainer(
        self, model: Model, data: Data, batch_size: int | None, key: PRNGKeyArray
    ) -> AbstractTrainer:
        q = ELBO.of(model, data, self.points).start
        if batch_size is not None:
            return MinibatchTrainer.of(q, data, batch_size, key)
        return Stateless() if model.is_gaussian else FullBatchTrainer(q)

    def explain(self, status: Status) -> str:
        if status != Status.UNCONVERGED_SOLVE:
            return status.message
        return (
            "is unreliable, as SVGP's posterior did not converge; fit the model, or give values "
            "nearer to the scale of the data"
        )
