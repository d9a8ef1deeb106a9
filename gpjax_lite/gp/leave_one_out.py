"""Leave-one-out predictions in closed form, and the leverages that they rest on."""

from typing import Any

import jax.numpy as jnp

from gpjax_lite._typing import Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.gp.decomposition import smoother_weights, weights
from gpjax_lite.gp.routes import is_exact, require
from gpjax_lite.inference.base import Model, row_noise
from gpjax_lite.inference.inducing.collapsed import SparseState
from gpjax_lite.inference.random_features import FeatureState
from gpjax_lite.linalg.cholesky import invert_lower
from gpjax_lite.model.distributions import AbstractPrediction, Normal
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import cast


def leave_one_out(model: Model, data: Data, state: Any) -> AbstractPrediction:
    """Each observed row's target given the others. The other rows hold placeholders."""
    if hasattr(state, "leave_one_out"):
        return state.leave_one_out(model, data)
    require(hasattr(state, "precisions"), model, "leave-one-out predictions")
    variance = 1 / jnp.where(data.observed, state.precisions(model, data), 1)
    mean = jnp.where(data.observed, data.y, 0) - weights(model, data, state) * variance
    return Normal(mean, variance)


@compiled
def degrees_of_freedom(gp: Any, data: Data, state: Any) -> Scalar:
    """The sum of the leverages, which are the diagonal of the smoother at the training inputs."""
    model = cast(gp, data.y.dtype)
    if isinstance(state, FeatureState | SparseState):  # how much the weights' unit variances fell
        return len(state.weights.mean) - (invert_lower(state.weights.factor) ** 2).sum()
    require(is_exact(model, state), model, "degrees of freedom")
    if model.likelihood.kernel is None:
        noise = row_noise(model, data) + state.jitter
        leverage = 1 - noise / leave_one_out(model, data, state).variance
    else:
        leverage = jnp.diagonal(smoother_weights(model, data, state, data.x))
    return jnp.where(data.observed, leverage, 0).sum()
