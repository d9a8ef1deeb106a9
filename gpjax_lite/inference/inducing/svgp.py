"""Sparse variational inference for any likelihood, on all rows at once or on minibatches."""

import functools
import warnings
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from gpjax_lite._typing import Inputs, Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.base import AbstractState, Evidence, Model, require_gaussian
from gpjax_lite.inference.inducing.base import AbstractInducing, Basis
from gpjax_lite.inference.inducing.collapsed import collapse
from gpjax_lite.inference.inducing.elbo import (
    ELBO,
    NaturalParameters,
    VariationalGaussian,
    standard_normal,
)
from gpjax_lite.inference.inducing.kmeans import observed_first, stratified
from gpjax_lite.inference.inducing.natural_gradient import ascend, blend, optimal_elbo, optimal_q
from gpjax_lite.inference.latents import AbstractLatentState, PerLatent, latents_of
from gpjax_lite.linalg.low_rank import Weights
from gpjax_lite.model.likelihoods.gaussian import Gaussian

_STEP_PASSES = 50  # over the rows in a step of a fit: only a hopeless trial needs more
_FIRST_PASSES = 20  # over the first minibatch


class VariationalState(AbstractLatentState):
    """The features of the inducing points, and a Gaussian over each latent function's weights."""

    bases: tuple[Basis, ...]  # one for each latent function, or one for all
    weights: Weights
    evidence: Evidence
    jitter: Scalar
    gap: Scalar  # what one more step would have added to the bound

    def predict_latents(
        self, model: Model, data: Data, x: Inputs, full_cov: bool
    ) -> tuple[PerLatent, Float[Array, "m latents *m latents"]]:
        def predict(i: int, weights: Weights) -> tuple[Array, Array]:
            def one(weights: Weights) -> tuple[Array, Array]:
                return self.bases[i].predict(latents_of(model)[i].kernel, weights, x, full_cov)

            return jax.vmap(one)(weights)

        groups = len(self.bases)
        weights = jax.tree.map(lambda v: v.reshape(groups, -1, *v.shape[1:]), self.weights)
        parts = [predict(i, Weights(weights.mean[i], weights.factor[i])) for i in range(groups)]
        change, spread = (jnp.concatenate(part) for part in zip(*parts, strict=True))
        return change.T, jnp.einsum("ci...,cd->ic...d", spread, jnp.eye(len(change), dtype=x.dtype))

    def check(self) -> None:
        if not self.gap < 0.01:
            warnings.warn(
                f"SVGP's posterior did not converge: a step would still add {float(self.gap):.2g} "
                "to the bound. Fit the model, or give values nearer to the scale of the data.",
                RuntimeWarning,
                stacklevel=3,
            )


class _Minibatches(NamedTuple):
    """The state of a fit on minibatches."""

    q: NaturalParameters
    step: Int[Array, ""]
    seed: UInt32[Array, " 2"]
    rows: Int[Array, " n"]  # the observed ones first
    shares: Float[Array, " batch"]  # they place the next minibatch

    def drawn(self) -> "_Minibatches":
        key = jax.random.fold_in(
            jax.random.wrap_key_data(self.seed, impl="threefry2x32"), self.step
        )
        return self._replace(shares=jax.random.uniform(key, self.shares.shape, self.shares.dtype))


class SVGP(AbstractInducing):
    """A whitened variational posterior at inducing points, for any likelihood.

    `inducing` is a count or the points. `fit` learns them, unless they are `fixed`, and takes a
    `batch_size`. NaturalParameters gradients find the posterior, so the model holds no part of it.
    """

    # Where no closed form applies, the evidence has no `rows`, so no scale or level is solved.
    profiles_scale: ClassVar[bool] = True
    profiles_mean: ClassVar[bool] = True

    def resolve(self, model: Model, data: Data) -> Self:
        if _is_gaussian(model):
            require_gaussian(self, model)
        return AbstractInducing.resolve(self, model, data)

    def evidence(self, model: Model, data: Data, shift: bool = False) -> Evidence:
        if _is_gaussian(model):  # One natural-gradient step reaches SGPR's posterior.
            return collapse(model, data, self.points, shift=shift).evidence
        return _as_evidence(optimal_elbo(ELBO.of(model, data, self.points)))

    def condition(self, model: Model, data: Data) -> AbstractState:
        if _is_gaussian(model):
            return collapse(model, data, self.points)
        bound = ELBO.of(model, data, self.points)
        natural, gap = optimal_q(bound)
        q, jitter = (
            VariationalGaussian.of(natural),
            jnp.stack([basis.jitter for basis in bound.bases]).max(),
        )
        evidence = _as_evidence(bound.value(q))
        return VariationalState(
            bases=bound.bases, weights=q.weights, evidence=evidence, jitter=jitter, gap=gap
        )

    def default_optimizer(
        self, data: Data, batch_size: int | None, max_steps: int
    ) -> optax.GradientTransformation | None:
        return _adam(max_steps) if _is_partial(data, batch_size) else None

    def start_training(
        self, model: Model, data: Data, batch_size: int | None, key: PRNGKeyArray
    ) -> Any:
        q = standard_normal(model.likelihood.latent_count, len(self.points), data.y.dtype)
        if not _is_partial(data, batch_size):
            return None if _is_gaussian(model) else q
        seed, step = jax.random.bits(key, (2,), jnp.uint32), jnp.zeros((), int)
        return _Minibatches(q, step, seed, observed_first(data), jnp.zeros(batch_size)).drawn()

    def training_step(
        self, model: Model, data: Data, state: Any, shift: bool
    ) -> tuple[Evidence, Any]:
        if state is None:
            return self.evidence(model, data, shift), None
        if isinstance(state, _Minibatches):
            return self._minibatch_step(model, data, state)
        bound = ELBO.of(model, data, self.points)
        q, _ = ascend(bound, state, _STEP_PASSES)
        return _as_evidence(bound.value(VariationalGaussian.of(q))), q

    def _minibatch_step(
        self, model: Model, data: Data, state: _Minibatches
    ) -> tuple[Evidence, _Minibatches]:
        """An unbiased estimate of the bound at q, and then one natural-gradient step.

        At first there is no q. The minibatch is then a small dataset, on which starts compete.
        """
        rows, first = state.rows[stratified(state.shares, data.count)], state.step == 0
        bound = ELBO.of(model, jax.tree.map(lambda array: array[rows], data), self.points)
        passes = jnp.where(first, _FIRST_PASSES, 0)  # Under vmap, both branches run.
        q = jax.lax.cond(first, lambda: ascend(bound, state.q, passes)[0], lambda: state.q)
        weight = data.count / len(rows)
        value, target = bound._replace(weight=jnp.where(first, 1, weight)).evaluate(
            VariationalGaussian.of(q)
        )
        rate = jnp.maximum(0.3 / (1 + state.step / 30), 0.02).astype(q.dtype)
        q = blend(q, jax.lax.stop_gradient(target), rate)
        state = state._replace(q=q, step=state.step + 1).drawn()
        return _as_evidence(value * jnp.where(first, weight, 1)), state


def _is_gaussian(model: Model) -> bool:
    return isinstance(model.likelihood, Gaussian)


def _is_partial(data: Data, batch_size: int | None) -> bool:
    return batch_size is not None and batch_size < len(data.y)


def _as_evidence(bound: Scalar) -> Evidence:
    zero = jnp.zeros_like(bound)
    return Evidence(zero, zero, zero, bound, zero)


@functools.cache
def _adam(steps: int) -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(0.05, max(steps, 1)), b2=0.99)
