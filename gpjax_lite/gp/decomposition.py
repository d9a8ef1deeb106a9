"""What a fit is made of: the evidence's parts, its weights, its terms and its gradient."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite._typing import Covariance, Inputs, Matrix, Scalar, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.gp.routes import is_exact, is_projection, require, require_single_function
from gpjax_lite.inference.base import Evidence, residual
from gpjax_lite.inference.exact import ExactState
from gpjax_lite.inference.latents import AbstractLatentState
from gpjax_lite.inference.matrix_free.base import MatrixFreeState
from gpjax_lite.inference.random_features import FeatureState
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.distributions import Normal
from gpjax_lite.model.kernels.base import AbstractKernel, AbstractTiled
from gpjax_lite.model.kernels.derivatives import WithGradients, observe, parts_of
from gpjax_lite.model.kernels.random_features import terms_of
from gpjax_lite.model.means import mean_at
from gpjax_lite.runtime.chunking import map_rows, rows_at_once
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import cast


class EvidenceParts(NamedTuple):
    """The terms that add up to the log marginal likelihood."""

    data_fit: Scalar  # -rᵀK⁻¹r / 2
    complexity: Scalar  # -log|K| / 2
    constant: Scalar  # -n log(2π) / 2
    correction: Scalar  # what a bound or another likelihood adds; 0 for exact regression

    @staticmethod
    def of(evidence: Evidence) -> "EvidenceParts":
        halved = evidence.quadratic, evidence.log_determinant, evidence.rows * math.log(2 * math.pi)
        data_fit, complexity, constant = (-part / 2 for part in halved)
        return EvidenceParts(data_fit, complexity, constant, evidence.rest + 0 * constant)


@compiled
def weights(gp: Any, data: Data, state: Any) -> Float[Array, " n"]:
    """`K⁻¹ (y - mean)`, which is the slope of the data fit in y."""
    model = cast(gp, data.y.dtype)
    require(not isinstance(state, AbstractLatentState), model, "weights")
    if hasattr(state, "solve"):
        return state.solve(model, data, residual(model, data)[:, None])[:, 0]
    return jax.grad(lambda y: _given(model, data, y).evidence.quadratic / 2)(data.y)


@compiled
def smoother_weights(gp: Any, data: Data, state: Any, x: Inputs) -> Float[Array, "m n"]:
    """The derivative of the posterior mean in y."""
    model = cast(gp, data.y.dtype)
    require(not isinstance(state, AbstractLatentState), model, "smoother weights")
    if is_exact(model, state):
        return state.solve(model, data, model.kernel.evaluate_matrix(data.x, x)).T
    return jax.jacrev(lambda y: _given(model, data, y).predict(model, data, x, False)[0])(data.y)


def _given(model: Any, data: Data, y: Array) -> Any:
    return model.inference.condition(model, eqx.tree_at(lambda data: data.y, data, y))


@compiled
def terms(gp: Any, data: Data, state: Any, x: Inputs, full_cov: bool) -> tuple[Normal, ...]:
    model = cast(gp, data.y.dtype)
    require_single_function(model, "terms")

    def moments(index: int, term: AbstractKernel) -> tuple[Vector, Covariance]:
        if isinstance(state, FeatureState):
            return state.project(lambda x: state.features(model.kernel, x, index), x, full_cov)
        swapped = eqx.tree_at(lambda model: model.kernel, model, term)
        return _related(model, swapped, data, state, "terms")(x, full_cov)

    return tuple(Normal.of(*moments(*term)) for term in enumerate(terms_of(model.kernel)))


def require_gradient(kernel: AbstractKernel) -> None:
    if any(isinstance(part, WithGradients) for part in parts_of(kernel)):
        raise ValueError("With WithGradients, predict_f gives derivatives in the rows that ask.")
    try:
        WithGradients(kernel)
    except ValueError as error:
        reason = str(error).partition(". ")[0]
        raise ValueError(
            f"{reason}, so their gradient has no posterior. Use a kernel such as Matern32 or "
            "RBF, or take jax.grad of predict_f(x).mean for the slope of the mean alone."
        ) from None


@compiled
def gradient(gp: Any, data: Data, state: Any, x: Inputs) -> Normal:
    model, d = cast(gp, data.y.dtype), x.shape[1]
    require_single_function(model, "predict_gradient")

    def is_kernel(node: Any) -> bool:
        return isinstance(node, AbstractKernel)

    def at_point(point: Array) -> Normal:
        rows = jnp.column_stack([jnp.tile(point, (d, 1)), jnp.arange(1, d + 1, dtype=x.dtype)])
        if isinstance(state, FeatureState):
            features = observe(lambda x: state.features(model.kernel, x), rows, axis=0)
            change, covariance = state.weights.predict(features, True)
        elif is_exact(model, state) or is_projection(model, state):
            slopes = jax.tree.map(
                lambda node: _Slopes(node, d) if is_kernel(node) else node, model, is_leaf=is_kernel
            )
            change, covariance = _related(model, slopes, data, state, "gradients")(rows, True)
        else:
            change, covariance = _differentiated(model, data, state, point)
        return Normal.of(observe(lambda x: mean_at(model.mean, x), rows, 0) + change, covariance)

    return map_rows(jax.vmap(at_point), x, size=max(_chunk(data) // d, 1))


def _differentiated(
    model: Any, data: Data, state: Any, point: Float[Array, " d"]
) -> tuple[Vector, Covariance]:
    """The gradient from `predict` alone, which costs d times more than through the kernel."""

    def between(a: Array, b: Array) -> tuple[Array, Array]:
        change, covariance = state.predict(model, data, jnp.stack([a, b]), True)
        return covariance[0, 1], change[0]

    def slopes(b: Array) -> tuple[Array, Array]:
        return jax.jacfwd(between)(point, b)

    covariance, change = jax.jacfwd(slopes, has_aux=True)(point)
    return change, covariance


class _Slopes(AbstractTiled):
    """A kernel on values, with `width` columns, and on derivatives, marked by one more."""

    kernel: AbstractKernel
    width: int = eqx.field(static=True)

    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        if x1.shape[1] > self.width:
            return observe(lambda places: self.evaluate_block(places, x2), x1, axis=0)
        if x2.shape[1] > self.width:
            return observe(lambda places: self.evaluate_block(x1, places), x2, axis=1)
        return self.kernel.evaluate_block(x1, x2)


def _related(
    model: Any, other: Any, data: Data, state: Any, task: str
) -> Callable[[Inputs, bool], tuple[Vector, Covariance]]:
    """Predict a process whose covariance, with itself and with the model's, is `other.kernel`."""
    if isinstance(state, ExactState | MatrixFreeState) or is_projection(model, state):
        return lambda x, full_cov: state.predict(other, data, x, full_cov)
    require(is_exact(model, state), model, task)
    kernel, alpha = other.kernel, weights(model, data, state)

    def given_data(x: Inputs, full_cov: bool) -> tuple[Vector, Covariance]:
        cross = jnp.where(data.observed[:, None], kernel.evaluate_matrix(data.x, x), 0)
        solved = state.solve(model, data, cross)
        if full_cov:
            return matmul(alpha, cross), kernel.evaluate_matrix(x, x) - matmul(cross.T, solved)
        return matmul(alpha, cross), kernel.evaluate_diagonal(x) - (cross * solved).sum(0)

    def predict(x: Inputs, full_cov: bool) -> tuple[Vector, Covariance]:
        size = len(x) if full_cov else _chunk(data)
        return map_rows(lambda x: given_data(x, full_cov), x, size=size)

    return predict


def _chunk(data: Data) -> int:
    return min(rows_at_once(len(data.y), 2**22, 8), 4096)
