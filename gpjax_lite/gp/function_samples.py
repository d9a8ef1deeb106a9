"""Draws of the latent function that can be evaluated anywhere."""

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import UserArray
from gpjax_lite.data.dataset import Data, Points
from gpjax_lite.data.reading import read_points
from gpjax_lite.data.schema import Schema
from gpjax_lite.gp.linearisation import Linearisation
from gpjax_lite.gp.predictions import draw_parameters
from gpjax_lite.inference.kriging import LocalSmoother
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.pathwise import FeatureSums
from gpjax_lite.inference.smoothers import AbstractSmoother
from gpjax_lite.inference.state import AbstractState
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.kernels.base import AbstractKernel, bind
from gpjax_lite.model.means import Mean, mean_at
from gpjax_lite.runtime.chunking import map_rows, rows_at_once
from gpjax_lite.runtime.jit import compiled


class FitDraws(eqx.Module):
    """Draws of what a default fit left uncertain, for each function."""

    model: Model
    data: Data
    fit: Linearisation
    centre: AbstractSmoother | None  # the posterior mean, about which `scales` act
    normals: Float[Array, "samples p"]
    scales: Float[Array, "samples 1"]

    def __call__(self, x: Array, values: Float[Array, "samples m"]) -> Float[Array, "samples m"]:
        """From draws at the fitted values, less their prior mean."""
        centre = 0 if self.centre is None else self.centre(self.model, self.data, x).T
        change, factor = self.fit.at(self.model, self.data, x)
        deviations = values - centre + matmul(self.normals, factor.T)
        return centre + change[None] + self.scales * deviations


class Functions(eqx.Module):
    """Draws of a function, the same at every call: `f(x)` has shape `(num_samples, len(x))`.

    `Posterior.sample_functions` makes them.

    Attributes:
        kernel: The model's kernel.
        mean: Its prior mean.
        sums: The prior draws, as weighted sums of random features.
        support: The training or inducing points at which the draws are conditioned, `(n, d)`.
        weights: The weight of the kernel at each of those in each draw, `(n, num_samples)`, or
            None.
        schema: The names and kinds of the input columns.
        fit: After a default fit, draws of what it left uncertain; otherwise None.
        local: For a method that predicts from nearest neighbours, their update; otherwise None.
    """

    kernel: AbstractKernel
    mean: Mean
    sums: FeatureSums
    support: Float[Array, "n d"]
    weights: Float[Array, "n samples"] | None
    schema: Schema = eqx.field(static=True)
    fit: FitDraws | None = None
    local: LocalSmoother | None = None

    __hash__ = object.__hash__  # so that `jax.jit(f)` takes it as it would any function

    def __call__(self, x: UserArray) -> Float[Array, "samples m"]:
        """Evaluate every draw.

        Args:
            x: New inputs, of shape `(m,)` or `(m, d)`, or a table with the training columns.

        Returns:
            Shape `(num_samples, m)`, on the scale of `predict_f`.

        Raises:
            ValueError: If the columns do not match, or an input is NaN or infinite.
        """
        points = read_points(x, like=Points(self.support, self.schema))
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
    if functions.local is not None:
        values += functions.local.at(kernel, x)
    values = values.T if functions.fit is None else functions.fit(x, values.T)
    return mean_at(functions.mean, x)[None] + values


@compiled
def draw_functions(
    model: Model,
    data: Data,
    state: AbstractState,
    fit: Linearisation | None,
    key: PRNGKeyArray,
    count: int,
    num_features: int,
) -> Functions:
    model, data, _ = model.working(data)
    model.require_one_function("sample_functions")
    sums, support, weights, local = state.draw_functions(model, data, key, count, num_features)
    if fit is None:
        return Functions(model.kernel, model.mean, sums, support, weights, data.schema, None, local)
    centre = fit.tails and state.smooth(model, data, model.residual(data)[:, None])[0]
    more = FitDraws(model, data, fit, centre, *draw_parameters(fit, key, count))
    return Functions(model.kernel, model.mean, sums, support, weights, data.schema, more, local)
