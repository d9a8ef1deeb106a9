"""Draws of the whole latent function: a draw from the prior, and a correction by the data.

The prior draw is a sum of random features. The correction is exact: a sum of the kernel at the
training or inducing points.
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite.data.dataset import Data, Points
from gpjax_lite.data.reading import read_points
from gpjax_lite.gp.routes import is_exact, require_single_function
from gpjax_lite.inference.base import Model, residual, row_noise
from gpjax_lite.inference.inducing.base import AbstractInducing
from gpjax_lite.inference.matrix_free.kiss import KISS
from gpjax_lite.inference.random_features import FeatureState
from gpjax_lite.linalg.cholesky import add_diagonal
from gpjax_lite.linalg.gaussian import solve_both
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.distributions import draw, root, square_root
from gpjax_lite.model.kernels.base import AbstractKernel, bind
from gpjax_lite.model.kernels.random_features import FeatureMap
from gpjax_lite.model.means import Mean, mean_at
from gpjax_lite.runtime.chunking import map_rows, rows_at_once
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import cast

# Draws that share features share their error. Groups keep it below the error of sampling.
_GROUP = 512


class FeatureSums(eqx.Module):
    """Weighted sums of features: one `FeatureMap` for each group of draws."""

    features: FeatureMap
    weights: Float[Array, "groups features size"]
    count: int = eqx.field(static=True)

    def __call__(self, kernel: AbstractKernel, x: Float[Array, "m d"]) -> Float[Array, "m count"]:
        def rows(x: Array) -> Array:
            def group(parts: tuple[FeatureMap, Array]) -> Array:
                return matmul(parts[0](kernel, x), parts[1])

            values = jax.lax.map(group, (self.features, self.weights))
            return jnp.concatenate(values, axis=1)[:, : self.count]

        return map_rows(rows, x, size=rows_at_once(self.weights.shape[1], 2**20, 8))


class Functions(eqx.Module):
    """Draws of a function, the same at every call: `f(x)` has shape `(num_samples, len(x))`."""

    kernel: AbstractKernel
    mean: Mean
    sums: FeatureSums
    support: Float[Array, "n d"]
    weights: Float[Array, "n samples"] | None
    columns: tuple[Any, ...] | None = eqx.field(static=True)

    __hash__ = object.__hash__  # so that `jax.jit(f)` takes it as it would any function

    def __call__(self, x: Any) -> Float[Array, "samples m"]:
        points = read_points(x, like=Points(self.support, self.columns))
        bind(self.kernel, points)
        return _evaluate(self, points.x)


@compiled
def _evaluate(functions: Functions, x: Array) -> Array:
    kernel, support, weights = functions.kernel, functions.support, functions.weights
    values = functions.sums(kernel, x)
    if weights is not None:
        size = rows_at_once(len(support), 2**20, 8)
        values += map_rows(
            lambda x: matmul(kernel.evaluate_matrix(x, support), weights), x, size=size
        )
    return mean_at(functions.mean, x)[None] + values.T


@compiled
def draw_functions(
    gp: Any, data: Data, state: Any, key: PRNGKeyArray, count: int, num_features: int
) -> Functions:
    model, (prior_key, key) = cast(gp, data.y.dtype), jax.random.split(key)
    require_single_function(model, "sample_functions")
    if isinstance(state, FeatureState):  # Its features are the whole model.
        normals = jax.random.normal(key, (len(state.weights.mean), count), data.y.dtype)
        parts = jax.tree.map(lambda v: v[None], (state.features, state.weights.draw(normals)))
        sums, support, weights = FeatureSums(*parts, count), data.x[:1], None
    elif is_exact(model, state):
        sums, support = _prior(model.kernel, data, prior_key, count, num_features), data.x
        simulated = sums(model.kernel, data.x) + _noise(model, data, state.jitter, key, count)
        weights = state.solve(model, data, residual(model, data)[:, None] - simulated)
    else:
        sums = _prior(model.kernel, data, prior_key, count, num_features)
        support, weights = _through_values(model, data, state, sums, key)
    return Functions(model.kernel, model.mean, sums, support, weights, data.columns)


def _prior(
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


def _noise(model: Model, data: Data, jitter: Array, key: PRNGKeyArray, count: int) -> Array:
    """Draws of the noise on the training rows, in shape `(n, count)`."""
    variance, correlated = row_noise(model, data) + jitter, model.likelihood.kernel
    if correlated is None:
        normals = jax.random.normal(key, (len(variance), count), variance.dtype)
        return root(variance)[:, None] * normals
    covariance = add_diagonal(correlated.evaluate_matrix(data.x, data.x), variance)
    return draw(key, jnp.zeros_like(variance), covariance, jnp.diagonal(covariance), count).T


def _through_values(
    model: Any, data: Data, state: Any, prior: FeatureSums, key: PRNGKeyArray
) -> tuple[Array, Array]:
    """Draw the values on which an approximation rests, and move the prior draws onto them."""
    support = jnp.where(data.observed[:, None], data.x, prior.features.origin[:1])
    if isinstance(model.inference, AbstractInducing):
        support = model.inference.points
    elif isinstance(model.inference, KISS):
        support = min(support, state.covariance.lattice.nodes, key=len)
    task = f"sample_functions with {type(model.inference).__name__} on {len(support):,} points"
    require_memory(4 * len(support) ** 2, support.dtype, task, "Use inference=SVGP(inducing).")
    change, covariance = state.predict(model, data, support, True)
    # Both the prior's values and the posterior's are taken to carry a rounding error.
    variance = model.kernel.evaluate_diagonal(support)
    rounding = 16 * len(support) ** 0.5 * jnp.finfo(support.dtype).eps * variance
    values = draw(key, change, add_diagonal(covariance, 2 * rounding), variance, prior.count).T
    factor = square_root(
        add_diagonal(model.kernel.evaluate_matrix(support, support), rounding), variance
    )
    return support, solve_both(factor, values - prior(model.kernel, support))
