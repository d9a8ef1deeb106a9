"""How `SVGP` carries its variational posterior q from one step of a fit to the next."""

from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, UInt32

from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.base import AbstractTrainer, method_of
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.inducing.base import AbstractInducing
from gpjax_lite.inference.inducing.elbo import (
    ELBO,
    NaturalParameters,
    VariationalGaussian,
    elbo_evidence,
)
from gpjax_lite.inference.inducing.kmeans import observed_first
from gpjax_lite.inference.inducing.natural_gradient import ascend, blend
from gpjax_lite.inference.model import Model
from gpjax_lite.linalg.sequences import stratified
from gpjax_lite.runtime.trees import with_fields

_STEP_PASSES = 50  # over the rows in one step of a fit; only very poor hyperparameters need more
_FIRST_PASSES = 20  # over the first minibatch


class FullBatchTrainer(AbstractTrainer):
    """Converges q on all the rows at each step, starting from the last q."""

    is_rough: ClassVar[bool] = True

    q: NaturalParameters

    def step(self, model: Model, data: Data, profile_mean: bool) -> tuple[Evidence, Self]:
        bound = ELBO.of(model, data, method_of(model, AbstractInducing).points)
        q, gap = ascend(bound, self.q, _STEP_PASSES)
        return elbo_evidence(bound.value(VariationalGaussian.of(q)), gap), type(self)(q)


class MinibatchTrainer(AbstractTrainer):
    """Estimates the bound on a minibatch, and then takes one natural-gradient step on it."""

    is_rough: ClassVar[bool] = True

    q: NaturalParameters
    steps: Int[Array, ""]
    seed: UInt32[Array, " 2"]
    rows: Int[Array, " n"]  # the observed ones first
    batch_size: int = eqx.field(static=True)

    @staticmethod
    def of(
        q: NaturalParameters, data: Data, batch_size: int, key: PRNGKeyArray
    ) -> "MinibatchTrainer":
        seed = jax.random.bits(key, (2,), jnp.uint32)
        return MinibatchTrainer(q, jnp.zeros((), int), seed, observed_first(data), batch_size)

    def step(self, model: Model, data: Data, profile_mean: bool) -> tuple[Evidence, Self]:
        """The first step converges q on its minibatch, so that starting points can be compared."""
        key = jax.random.fold_in(
            jax.random.wrap_key_data(self.seed, impl="threefry2x32"), self.steps
        )
        rows = self.rows[stratified(jax.random.uniform(key, (self.batch_size,)), data.count)]
        batch, first = jax.tree.map(lambda array: array[rows], data), self.steps == 0
        bound = ELBO.of(model, batch, method_of(model, AbstractInducing).points)
        passes = jnp.where(first, _FIRST_PASSES, 0)  # Under vmap, both branches run.
        q = jax.lax.cond(first, lambda: ascend(bound, self.q, passes)[0], lambda: self.q)
        weight = data.count / len(rows)
        bound = bound._replace(weight=jnp.where(first, 1, weight))
        value, target = bound.evaluate(VariationalGaussian.of(q))
        rate = jnp.maximum(0.3 / (1 + self.steps / 30), 0.02).astype(q.dtype)
        q = blend(q, jax.lax.stop_gradient(target), rate)
        evidence = elbo_evidence(value * jnp.where(first, weight, 1))
        return evidence, with_fields(self, q=q, steps=self.steps + 1)
