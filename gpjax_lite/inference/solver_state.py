"""The parts of a posterior that follow from solves with the exact training covariance K."""

import abc

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from gpjax_lite._typing import Inputs, Matrix, Point, Scalar, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.pathwise import PathwiseDraws, draw_with_misfit
from gpjax_lite.inference.state import AbstractState, Prediction, gradient_as_related
from gpjax_lite.linalg.gaussian import conditional_covariance
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.distributions import Normal
from gpjax_lite.runtime.chunking import map_rows, rows_at_once


class AbstractSolverState(AbstractState):
    """The state of an exact method. `solve` and `inverse_diagonal` give all but `predict`."""

    @abc.abstractmethod
    def solve(self, model: Model, data: Data, rhs: Matrix) -> Matrix:
        """`K⁻¹ rhs`, and zero in rows that were not observed.

        Args:
            model: The model that was conditioned.
            data: Its n training rows.
            rhs: Shape `(n, k)`.

        Returns:
            Shape `(n, k)`. K is the covariance of the targets, with their noise.
        """

    @abc.abstractmethod
    def inverse_diagonal(self, model: Model, data: Data) -> Vector:
        """The diagonal of `K⁻¹` for `model` and `data`, of shape `(n,)`."""

    def representer_weights(self, model: Model, data: Data) -> Vector:
        return self.solve(model, data, model.residual(data)[:, None])[:, 0]

    def smoother_weights(self, model: Model, data: Data, x: Inputs) -> Matrix:
        return self.solve(model, data, model.kernel.evaluate_matrix(data.x, x)).T

    def leave_one_out(self, model: Model, data: Data) -> Normal:
        weights = self.representer_weights(model, data)
        return gaussian_leave_one_out(data, weights, self.inverse_diagonal(model, data))

    def degrees_of_freedom(self, model: Model, data: Data) -> Scalar:
        if model.require_gaussian().kernel is None:
            noise = model.noise_variance(data) + self.jitter
            leverage = 1 - noise * self.inverse_diagonal(model, data)
        else:
            leverage = jnp.diagonal(self.smoother_weights(model, data, data.x))
        return data.masked(leverage).sum()

    def predict_related(
        self, model: Model, other: Model, data: Data, x: Inputs, full_cov: bool
    ) -> Prediction:
        kernel, weights = other.kernel, self.representer_weights(model, data)

        def given_data(x: Inputs) -> Prediction:
            cross = data.masked(kernel.evaluate_matrix(data.x, x))
            prior, solved = kernel.evaluate_covariance(x, full_cov), self.solve(model, data, cross)
            return matmul(weights, cross), conditional_covariance(prior, cross, solved)

        return map_rows(given_data, x, size=len(x) if full_cov else points_at_once(data))

    def predict_gradient(self, model: Model, data: Data, point: Point) -> Prediction:
        return gradient_as_related(self, model, data, point)

    def draw_functions(
        self, model: Model, data: Data, key: PRNGKeyArray, count: int, num_features: int
    ) -> PathwiseDraws:
        prior, misfit = draw_with_misfit(model, data, self.jitter, key, count, num_features)
        return PathwiseDraws(prior, data.x, self.solve(model, data, misfit))


def gaussian_leave_one_out(data: Data, weights: Vector, inverse_diagonal: Vector) -> Normal:
    """Each target given the others, from `K⁻¹ (y - mean)` and the diagonal of `K⁻¹`."""
    variance = 1 / data.masked(inverse_diagonal, 1)
    return Normal(data.masked(data.y) - weights * variance, variance)


def points_at_once(data: Data) -> int:
    """How many test points to solve for together."""
    return min(rows_at_once(len(data.y), 2**22, 8), 4096)
