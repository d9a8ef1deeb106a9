"""The compiled work behind the methods of `GP` and `Posterior`."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from gpjax_lite._typing import Inputs, Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.outputs import OutputData
from gpjax_lite.gp.linearisation import Linearisation, Widths
from gpjax_lite.gp.prepare import require_single
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.outputs import each_evidence, summed
from gpjax_lite.inference.state import AbstractState
from gpjax_lite.model.means import mean_at
from gpjax_lite.model.sampling import draw
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import cast, with_fields

total_evidence = compiled(Evidence.total)


def evidence_of(model: Model, data: Data) -> Evidence:
    require_single(model)
    model, data, jacobian = model.working(data)
    if isinstance(data, OutputData):
        return summed(each_evidence(model, data), data)
    return model.inference.evidence(model, data).plus(jacobian)


compiled_evidence = compiled(evidence_of)


@compiled
def total_with_status(model: Model, data: Data) -> tuple[Scalar, Array]:
    """All that `log_marginal_likelihood` needs. Each further result slows a small call."""
    evidence = evidence_of(model, data)
    return evidence.total(), jnp.asarray(evidence.status)


@compiled
def conditioned_state(model: Model, data: Data) -> AbstractState:
    require_single(model)
    model, data, jacobian = model.working(data)
    state = model.inference.condition(model, data)
    return cast(with_fields(state, evidence=state.evidence.plus(jacobian)), data.y.dtype)


@compiled
def sample_prior(model: Model, key: PRNGKeyArray, x: Inputs, count: int) -> Array:
    kernel, mean = cast((model.kernel, model.mean), x.dtype)
    covariance = kernel.evaluate_matrix(x, x)
    return draw(key, mean_at(mean, x), covariance, kernel.evaluate_diagonal(x), count)


@compiled
def ask[T](
    method: Callable[..., T], state: AbstractState, model: Model, data: Data, *args: object
) -> T:
    """`method(state, model, data, *args)`, on the model and the data as the state saw them."""
    return method(state, *model.working(data)[:2], *args)


@compiled
def linearised(
    state: AbstractState, model: Model, data: Data, source: Widths | Linearisation
) -> Linearisation | None:
    """The uncertainty of a fit, from its parameters' prior widths or from before an update."""
    model, data, _ = model.working(data)
    if isinstance(source, Linearisation):
        return source.updated(state, model, data)
    return cast(Linearisation.of(state, model, data, source), data.y.dtype)
