"""Draws of a whole function by pathwise conditioning (Matheron's rule).

A draw from the prior is a sum of random features. The update that conditions it on the data is a
weighted sum of the exact kernel at the training or inducing points.
"""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import Inputs, Matrix, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.kriging import LocalSmoother
from gpjax_lite.inference.model import Model
from gpjax_lite.linalg.cholesky import add_diagonal
from gpjax_lite.linalg.gaussian import solve_both
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.rounding import factorisation_error, safe_sqrt
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.kernels.feature_map import FeatureMap
from gpjax_lite.model.sampling import draw, square_root
from gpjax_lite.runtime.chunking import map_rows, rows_at_once
from gpjax_lite.runtime.memory import require_memory

# Draws that share features share their error, so each group of this many has its own features.
_GROUP = 512


class FeatureSums(eqx.Module):
    """Weighted sums of features: one `FeatureMap` for each group of draws."""

    features: FeatureMap
    weights: Float[Array, "groups features size"]
    count: int = eqx.field(static=True)

    def __call__(self, kernel: AbstractKernel, x: Inputs) -> Float[Array, "m count"]:
        def rows(x: Array) -> Array:
            def group(parts: tuple[FeatureMap, Array]) -> Array:
                return matmul(parts[0](kernel, x), parts[1])

            values = jax.lax.map(group, (self.features, self.weights))
            return jnp.concatenate(values, axis=1)[:, : self.count]

        return map_rows(rows, x, size=rows_at_once(self.weights.shape[1], 2**20, 8))


class PathwiseDraws(NamedTuple):
    """Functions less their prior mean: `sums(x) + kernel(x, support) @ weights`."""

    sums: FeatureSums
    support: Inputs
    weights: Float[Array, "n samples"] | None
    local: LocalSmoother | None = None  # in place of the weights, if only near rows count


def draw_prior(
    kernel: AbstractKernel, data: Data, key: PRNGKeyArray, count: int, width: int
) -> FeatureSums:
    groups = max(math.ceil(count / _GROUP), 1)
    keys = jax.random.split(key, groups + 1)
    features = jax.vmap(lambda key: FeatureMap.of(jax.random.bits(key, (2,), "u4"), width, data))(
        keys[1:]
    )
    width = eqx.filter_eval_shape(jax.vmap(lambda f: f(kernel, data.x[:1])), features).shape[-1]
    task, advice = f"Drawing {count:,} functions", "Lower num_samples or num_features."
    require_memory(count * (width + 3 * len(data.y)), data.y.dtype, task, advice)
    shape = (groups, width, math.ceil(count / groups))
    return FeatureSums(features, jax.random.normal(keys[0], shape, data.y.dtype), count)


def draw_noise(model: Model, data: Data, jitter: Array, key: PRNGKeyArray, count: int) -> Array:
    """Draws of the noise on the training rows, in shape `(n, count)`."""
    variance, correlated = model.noise_variance(data) + jitter, model.require_gaussian().kernel
    if correlated is None:
        normals = jax.random.normal(key, (len(variance), count), variance.dtype)
        return safe_sqrt(variance)[:, None] * normals
    covariance = add_diagonal(correlated.evaluate_matrix(data.x, data.x), variance)
    return draw(key, jnp.zeros_like(variance), covariance, jnp.diagonal(covariance), count).T


def draw_with_misfit(
    model: Model, data: Data, jitter: Array, key: PRNGKeyArray, count: int, width: int
) -> tuple[FeatureSums, Float[Array, "n count"]]:
    """Draws from the prior, and the residuals less the noisy observations that each would give."""
    prior_key, key = jax.random.split(key)
    prior = draw_prior(model.kernel, data, prior_key, count, width)
    simulated = prior(model.kernel, data.x) + draw_noise(model, data, jitter, key, count)
    return prior, model.residual(data)[:, None] - simulated


def move_onto(
    prior: FeatureSums,
    kernel: AbstractKernel,
    support: Inputs,
    posterior: tuple[Vector, Matrix],
    key: PRNGKeyArray,
) -> PathwiseDraws:
    """Draw values at `support` from their `posterior`, and condition each prior draw on them."""
    (change, covariance), variance = posterior, kernel.evaluate_diagonal(support)
    # Both the prior's values and the posterior's are taken to carry a rounding error.
    rounding = 4 * factorisation_error(len(support), support.dtype) * variance
    values = draw(key, change, add_diagonal(covariance, 2 * rounding), variance, prior.count).T
    factor = square_root(add_diagonal(kernel.evaluate_matrix(support, support), rounding), variance)
    return PathwiseDraws(prior, support, solve_both(factor, values - prior(kernel, support)))
