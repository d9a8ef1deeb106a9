"""The posterior means that other targets would give, at the same inputs and parameter values."""

import abc
from typing import TYPE_CHECKING

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from gpjax_lite._typing import Inputs, Matrix
from gpjax_lite.data.dataset import Data, SameRows
from gpjax_lite.inference.model import Model
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.means import ZeroMean
from gpjax_lite.runtime.chunking import map_rows, rows_at_once
from gpjax_lite.runtime.trees import cast, with_fields

if TYPE_CHECKING:  # A state makes these, so its module imports this one.
    from gpjax_lite.inference.state import AbstractState


class AbstractSmoother(eqx.Module):
    """For columns V of targets, `k(x, X) K⁻¹ V` as the inference method computes it."""

    @abc.abstractmethod
    def __call__(self, model: Model, data: Data, x: Inputs) -> Float[Array, "m columns"]: ...


class KernelExpansion(AbstractSmoother):
    """For a method whose posterior mean is a weighted sum of the exact kernel."""

    weights: Float[Array, "n columns"]

    def __call__(self, model: Model, data: Data, x: Inputs) -> Matrix:
        def at(x: Inputs) -> Matrix:
            return matmul(data.masked(model.kernel.evaluate_matrix(data.x, x)).T, self.weights)

        return map_rows(at, x, size=rows_at_once(len(data.y), 2**20, 8))


class Reconditioned(AbstractSmoother):
    """For any method: a state for each column, apart from the fields that they all share."""

    shared: dict[str, PyTree]
    states: "AbstractState"

    @staticmethod
    def of(
        state: "AbstractState", model: Model, data: Data, targets: Matrix
    ) -> tuple["Reconditioned", Matrix]:
        """The smoother, and `K⁻¹ targets`."""
        centred = with_fields(model, mean=ZeroMean())

        def one(column: Array) -> tuple["AbstractState", Array]:
            y = jnp.where(data.observed, column, jnp.nan)
            rows = SameRows(data.x, y, data.y_std, data.schema, mask=data.observed)
            own = cast(model.inference.condition(centred, rows), y.dtype)
            weights = data.masked(own.representer_weights(centred, rows))
            return with_fields(own, **dict.fromkeys(state.shared_fields)), weights

        states, solved = eqx.filter_vmap(one)(targets.T)
        return Reconditioned({k: getattr(state, k) for k in state.shared_fields}, states), solved.T

    def __call__(self, model: Model, data: Data, x: Inputs) -> Matrix:
        def one(own: "AbstractState") -> Array:
            return with_fields(own, **self.shared).predict(model, data, x, False)[0]

        return eqx.filter_vmap(one)(self.states).T
