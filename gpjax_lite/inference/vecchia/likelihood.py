"""The likelihood as a product of each row's density given its neighbours."""

from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from gpjax_lite._typing import Inputs, Matrix, Scalar, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.base import AbstractTrainer
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.model import Model
from gpjax_lite.linalg.gaussian import best_intercept
from gpjax_lite.linalg.last_row import last_terms, least_noise, masked_block
from gpjax_lite.linalg.neighbours import earlier
from gpjax_lite.linalg.rounding import negligible
from gpjax_lite.linalg.sequences import shuffled, stratified
from gpjax_lite.model.kernels.coordinates import coordinates
from gpjax_lite.runtime.chunking import rows_at_once, sum_rows
from gpjax_lite.runtime.trees import stop_gradient, with_fields

_SAMPLE = 256  # rows that stand for the inputs
_STALE = (
    0.25  # a change in the log of the coordinates' relative scales that calls for new neighbours
)
_RENEWALS = 3
_MEMORY = 50  # minibatches over which the terms of the evidence are averaged


class Neighbourhoods(eqx.Module):
    """The rows in random order, with the observed ones first, and the neighbours of each."""

    order: Int[Array, " n"]
    groups: Int[Array, "n size"]  # places in that order: the neighbours, or -1, and then the row
    sample: Inputs

    @staticmethod
    def of(model: Model, data: Data, count: int, seed: UInt32[Array, ""]) -> "Neighbourhoods":
        """With up to `count` neighbours, in the units of the model's present values."""
        order, observed = shuffled(data.observed, seed), data.observed.sum()
        x = jax.lax.stop_gradient(data.x)[order]
        sample = x[jnp.arange(_SAMPLE) % jnp.maximum(observed, 1)]
        points = coordinates(stop_gradient(model.observed_kernel), x, sample)
        near = earlier(points, observed, min(count, len(x) - 1))
        return Neighbourhoods(
            order, jnp.column_stack([near, jnp.arange(len(x), dtype=near.dtype)]), sample
        )

    def arranged(self, data: Data) -> Data:
        """The data in this order. Unobserved rows get inputs that suit any kernel."""
        rows = jax.tree.map(lambda array: array[self.order], data)
        return with_fields(rows, x=rows.masked(rows.x, rows.x[:1]))


def floored_noise(model: Model, data: Data, size: int) -> Vector:
    """Each row's noise, or more if blocks of this size need it."""
    least = least_noise(model.observed_kernel.evaluate_diagonal(data.x), size)
    return jnp.maximum(model.noise_variance(data), least + negligible(least.dtype))


class Sums(NamedTuple):
    """Sums over rows. T has two columns: the residual, and ones."""

    log_determinant: Scalar
    products: Float[Array, "2 2"]  # TᵀK⁻¹T

    @staticmethod
    def of(model: Model, data: Data, groups: Array, counted: Bool[Array, " b"]) -> "Sums":
        """Over the `counted` groups, of data that have been `arranged`."""
        size = groups.shape[1]

        def one(model: Model, rows: Data, used: Array) -> tuple[Scalar, Vector]:
            prior = model.observed_kernel.evaluate_block(rows.x, rows.x)
            block: Matrix = masked_block(prior, floored_noise(model, rows, size), used)
            targets = jnp.column_stack([model.residual(rows), jnp.ones_like(rows.y)])
            return last_terms(block, jnp.where(used[:, None], targets, 0))

        def some(shared: tuple[Model, Data], groups: Array, counted: Array) -> Sums:
            rows = jax.tree.map(lambda array: array[jnp.maximum(groups, 0)], shared[1])
            logs, errors = jax.vmap(lambda *block: one(shared[0], *block))(
                rows, (groups >= 0) & counted[:, None]
            )
            return Sums(logs.sum(), (errors[:, :, None] * errors[:, None]).sum(0))

        return sum_rows(some, (model, data), groups, counted, rows_at_once(size**2, 2**17, 8))

    def evidence(self, count: Scalar, profile_mean: bool) -> Evidence:
        intercept = jnp.where(
            profile_mean, jax.lax.stop_gradient(best_intercept(*self.products[1])), 0
        )
        mix = jnp.stack([jnp.ones_like(intercept), -intercept])
        quadratic = jnp.maximum((mix[:, None] * self.products * mix[None]).sum(), 0)
        return Evidence(quadratic, self.log_determinant, count, intercept=intercept)


class KeptNeighbours(AbstractTrainer):
    """Keeps the neighbours throughout a run, so that its objective is smooth."""

    is_rough: ClassVar[bool] = True
    renews: ClassVar[bool] = True

    near: Neighbourhoods
    seed: UInt32[Array, ""]
    scales: Vector  # of the coordinates in which the neighbours were found
    renewals: Int[Array, ""]
    # With minibatches: a key's data, the number of steps so far, and the recent mean of the sums.
    batches: tuple[UInt32[Array, " 2"], Int[Array, ""], Sums] | None
    batch_size: int | None = eqx.field(static=True)

    @staticmethod
    def of(
        model: Model, near: Neighbourhoods, seed: Array, batch_size: int | None, key: Array
    ) -> "KeptNeighbours":
        zero, nothing = jnp.zeros((), int), jnp.zeros((2, 2), near.sample.dtype)
        batches = jax.random.bits(key, (2,), jnp.uint32), zero, Sums(nothing[0, 0], nothing)
        return KeptNeighbours(
            near, seed, _scales(model, near), zero, batches if batch_size else None, batch_size
        )

    def step(self, model: Model, data: Data, profile_mean: bool) -> tuple[Evidence, Self]:
        data, groups = self.near.arranged(data), self.near.groups
        if self.batches is None or self.batch_size is None:
            return Sums.of(model, data, groups, data.observed).evidence(
                data.count, profile_mean
            ), self
        bits, steps, recent = self.batches
        key = jax.random.fold_in(jax.random.wrap_key_data(bits, impl="threefry2x32"), steps)
        rows = stratified(jax.random.uniform(key, (self.batch_size,)), data.count)
        weight, rate = (
            data.count / len(rows),
            (1 / jnp.minimum(steps + 1, _MEMORY)).astype(data.y.dtype),
        )
        sums = jax.tree.map(
            lambda v: weight * v, Sums.of(model, data, groups[rows], data.observed[rows])
        )
        # The scale and the intercept are solved for in the mean, and the gradient is this batch's.
        recent = stop_gradient(
            jax.tree.map(lambda old, new: old + rate * (new - old), recent, sums)
        )
        sums = jax.tree.map(lambda old, new: old + new - jax.lax.stop_gradient(new), recent, sums)
        return sums.evidence(data.count, profile_mean), with_fields(
            self, batches=(bits, steps + 1, recent)
        )

    def is_stale(self, model: Model) -> Bool[Array, ""]:
        moved = jnp.abs(_scales(model, self.near) - self.scales).max() > _STALE
        return (
            moved & (self.renewals < _RENEWALS) & (self.near.groups.shape[1] < len(self.near.order))
        )

    def renewed(self, model: Model, data: Data) -> Self:
        near = Neighbourhoods.of(model, data, self.near.groups.shape[1] - 1, self.seed)
        return with_fields(self, near=near, scales=_scales(model, near), renewals=self.renewals + 1)


def _scales(model: Model, near: Neighbourhoods) -> Vector:
    """The log spread of each coordinate, relative to the widest. The narrow ones hardly count."""
    spread = coordinates(model.observed_kernel, near.sample, near.sample).std(0)
    return jnp.log(spread / (spread.max() + negligible(spread.dtype)) + 0.1)
