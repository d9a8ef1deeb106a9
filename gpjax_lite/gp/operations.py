"""The compiled work behind the methods of `GP` and `Posterior`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from gpjax_lite._typing import Inputs, Point, Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.gp.prepare import require_single
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.solver_state import points_at_once
from gpjax_lite.inference.state import AbstractState
from gpjax_lite.model.distributions import AbstractPrediction, Normal
from gpjax_lite.model.kernels.derivatives import gradient_rows, observe
from gpjax_lite.model.means import mean_at
from gpjax_lite.model.sampling import draw
from gpjax_lite.runtime.chunking import map_rows
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import cast, select

total_evidence = compiled(Evidence.total)


def evidence_of(model: Model, data: Data) -> Evidence:
    require_single(model)
    model = cast(model, data.y.dtype)
    return model.inference.evidence(model, data)


compiled_evidence = compiled(evidence_of)


@compiled
def total_with_status(model: Model, data: Data) -> tuple[Scalar, Array]:
    """All that `log_marginal_likelihood` needs. Each further result slows a small call."""
    evidence = evidence_of(model, data)
    return evidence.total(), jnp.asarray(evidence.status)


@compiled
def conditioned_state(model: Model, data: Data) -> AbstractState:
    require_single(model)
    model = cast(model, data.y.dtype)
    return cast(model.inference.condition(model, data), data.y.dtype)


@compiled
def sample_prior(model: Model, key: PRNGKeyArray, x: Inputs, count: int) -> Array:
    kernel, mean = cast((model.kernel, model.mean), x.dtype)
    covariance = kernel.evaluate_matrix(x, x)
    return draw(key, mean_at(mean, x), covariance, kernel.evaluate_diagonal(x), count)


@compiled
def ask[T](
    method: Callable[..., T], state: AbstractState, model: Model, data: Data, *args: object
) -> T:
    """`method(state, model, data, *args)`, with the model in the dtype of the data."""
    return method(state, cast(model, data.y.dtype), data, *args)


def leave_one_out(state: AbstractState, model: Model, data: Data, gaps: bool) -> AbstractPrediction:
    """With `gaps` and Gaussian noise, each unobserved row is predicted from all the others."""
    held_out = state.leave_one_out(model, data)
    if not (gaps and model.is_gaussian):
        return held_out

    def filled() -> AbstractPrediction:
        std = None if data.y_std is None else jnp.nan_to_num(data.y_std, posinf=0)
        return select(data.observed, held_out, state.predict_y(model, data, data.x, std, False))

    return jax.lax.cond(data.observed.all(), lambda: held_out, filled)


def predict_terms(
    state: AbstractState, model: Model, data: Data, x: Inputs, full_cov: bool
) -> tuple[Normal, ...]:
    model.require_one_function("terms")
    indices = range(len(model.kernel.split_terms()))
    return tuple(Normal.of(*state.predict_term(model, data, i, x, full_cov)) for i in indices)


def predict_gradients(state: AbstractState, model: Model, data: Data, x: Inputs) -> Normal:
    model.require_one_function("predict_gradient")

    def at_point(point: Point) -> Normal:
        change, covariance = state.predict_gradient(model, data, point)
        prior = observe(lambda x: mean_at(model.mean, x), gradient_rows(point), axis=0)
        return Normal.of(prior + change, covariance)

    return map_rows(jax.vmap(at_point), x, size=max(points_at_once(data) // x.shape[1], 1))
