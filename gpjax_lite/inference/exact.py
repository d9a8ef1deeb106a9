"""Exact inference with dense matrices."""

from collections.abc import Callable
from typing import ClassVar, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gpjax_lite._typing import Inputs, Matrix, Number, Scalar, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.base import AbstractInference, Stage
from gpjax_lite.inference.dense import covariance_tiles, mask_unobserved
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.smoothers import AbstractSmoother, KernelExpansion
from gpjax_lite.inference.solver_state import AbstractSolverState
from gpjax_lite.inference.state import AbstractProjectionState, Prediction
from gpjax_lite.linalg.cholesky import (
    add_diagonal,
    as_factor,
    cholesky_of,
    plain_cholesky,
    solve_lower,
    solve_many,
)
from gpjax_lite.linalg.gaussian import (
    conditional,
    precision,
    solve_both,
    solve_observed,
    with_rounding_error,
)
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.tiled_logpdf import gaussian_terms
from gpjax_lite.linalg.tiles import Tiling
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.runtime.chunking import fill_rows, map_rows, rows_at_once
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import stop_gradient

_SUBSAMPLE = 1280  # rows, on which a larger fit begins


class ExactState(AbstractProjectionState, AbstractSolverState):
    """The Cholesky factor of the training covariance K, and `K⁻¹ (y - mean)`."""

    can_extend: ClassVar[bool] = True

    factor: Float[Array, "n n"]
    weights: Float[Array, " n"]
    evidence: Evidence
    jitter: Scalar

    def predict(self, model: Model, data: Data, x: Inputs, full_cov: bool) -> Prediction:
        kernel = model.kernel

        def given_data(x: Array) -> tuple[Array, Array]:
            prior = kernel.evaluate_covariance(x, full_cov)
            cross = data.masked(kernel.evaluate_matrix(data.x, x))
            change, left = conditional(prior, cross, solve_many(self.factor, cross), self.weights)
            terms = self.weights[:, None] * cross
            return change, with_rounding_error(left, prior, lambda: (terms**2).sum(0))

        if full_cov:
            return given_data(x)
        return map_rows(given_data, x, size=rows_at_once(len(data.y), 2**21))

    def solve(self, model: Model, data: Data, rhs: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """`K⁻¹ rhs`. Derivatives go through K, which is cheaper than through its factor."""
        covariance = _covariance(model, data, self.jitter)
        factor = jax.lax.stop_gradient(self.factor)
        return jax.lax.custom_linear_solve(
            lambda v: matmul(covariance, v),
            data.masked(rhs),
            lambda _, v: solve_both(factor, v),
            symmetric=True,
        )

    def smooth(self, model: Model, data: Data, targets: Matrix) -> tuple[AbstractSmoother, Matrix]:
        solved = self.solve(model, data, targets)
        return KernelExpansion(solved), solved

    def representer_weights(self, model: Model, data: Data) -> Vector:
        return self.weights

    def inverse_diagonal(self, model: Model, data: Data) -> Float[Array, " n"]:
        """The diagonal of `K⁻¹`."""
        covariance = _covariance(model, data, self.jitter)
        return precision(covariance, jax.lax.stop_gradient(self.factor))[1]

    def extend(self, model: Model, data: Data, new: Data, start: Int[Array, ""]) -> Self:
        """Its evidence is NaN if the new rows need more jitter than the old ones had."""
        n, size = len(self.weights), len(data.y)
        factor = add_diagonal(jnp.pad(self.factor, (0, size - n)), jnp.arange(size) >= n)
        factor, weights = self.factor if size == n else factor, jnp.pad(self.weights, (0, size - n))
        cross = mask_unobserved(
            model.observed_kernel.evaluate_matrix(data.x, new.x), data.observed, new.observed
        )
        white = solve_lower(factor, cross)
        prior = _covariance(model, new, self.jitter)
        expected, covariance = conditional(prior, cross, white, weights)
        corner = plain_cholesky(covariance)
        solved = solve_observed(corner, model.residual(new) - expected)
        correction = solve_lower(factor, matmul(white, solved.weights), transpose=True)
        put = jax.lax.dynamic_update_slice_in_dim
        return type(self)(
            factor=put(factor, put(white, corner.T, start, 0).T, start, 0),
            weights=put(weights - correction, solved.weights, start, 0),
            evidence=self.evidence._replace(
                quadratic=self.evidence.quadratic + solved.quadratic,
                log_determinant=self.evidence.log_determinant + solved.log_determinant,
                num_observed=self.evidence.num_observed + new.count,
            ),
            jitter=self.jitter,
        )


class Exact(AbstractInference):
    """Exact inference by a Cholesky factorisation: any kernel, in O(n³) time and O(n²) memory.

    References:
        Rasmussen and Williams (2006), "Gaussian processes for machine learning".
    """

    profiles_scale: ClassVar[bool] = True
    profiles_mean: ClassVar[bool] = True
    accepts_padding: ClassVar[bool] = True

    def resolve(self, model: Model, data: Data) -> Self:
        model.require_gaussian()
        n = len(data.y)
        task = f"Exact inference on {n:,} rows"
        require_memory(4 * n**2, data.y.dtype, task, "Use fewer rows, or another method.")
        return self

    def first_stage(self, model: Model, data: Data) -> Stage | None:
        return Stage(self, _SUBSAMPLE) if len(data.y) >= 2.5 * _SUBSAMPLE else None

    def evidence(self, model: Model, data: Data, profile_mean: bool = False) -> Evidence:
        tiling, (noise, scale) = Tiling.for_rows(len(data.y)), _diagonals(model, data)
        observed = tiling.split(data.observed).astype(scale.dtype)
        log_determinant, quadratic, intercept = gaussian_terms(
            covariance_tiles(model.observed_kernel, data, noise, fill=1),
            scale * observed,
            tiling.split(model.residual(data))[..., None],
            observed[..., None] if profile_mean else None,
        )
        return Evidence(quadratic[0], log_determinant, data.count, intercept=intercept[0])

    @final
    def condition(self, model: Model, data: Data) -> ExactState:
        scale, covariance = _diagonals(model, data)[1], _covariance(model, data)
        held, unit = stop_gradient(((model, data), scale))
        factor, jitter = cholesky_of(
            lambda jitter: _covariance(*held, jitter * unit, fill_rows), covariance
        )
        factor = as_factor(covariance, jnp.where(data.observed, scale, 0), factor, jitter)
        solved = solve_observed(factor, model.residual(data))
        evidence = Evidence(solved.quadratic, solved.log_determinant, data.count)
        return ExactState(
            factor=factor, weights=solved.weights, evidence=evidence, jitter=jitter * scale
        )


def _covariance(
    model: Model, data: Data, jitter: Number = 0, over_rows: Callable[..., Array] = map_rows
) -> Float[Array, "n n"]:
    """K, with a row of the identity for each row that was not observed."""
    diagonal = _diagonals(model, data)[0] + jnp.where(data.observed, jitter, 0)
    kernel, x, index = model.observed_kernel, data.x, jnp.arange(len(data.y))
    # A kernel with its own way to a large matrix, as by computing its features once, gets all rows.
    is_plain = type(kernel).evaluate_matrix is AbstractKernel.evaluate_matrix
    size = rows_at_once(len(x), 2**17, 8) if is_plain else len(x)

    def rows(own: Inputs, observed: Array, diagonal: Vector, position: Array) -> Matrix:
        covariance = mask_unobserved(kernel.evaluate_matrix(own, x), observed, data.observed)
        return covariance + jnp.where(position[:, None] == index[None], diagonal[:, None], 0)

    return over_rows(rows, x, data.observed, diagonal, index, size=size)


def _diagonals(model: Model, data: Data) -> tuple[Float[Array, " n"], Scalar]:
    """What joins the kernel's diagonal (1 where unobserved), and the scale of any jitter.

    The scale leaves out `y_std`, so that one huge error bar does not blur the other rows.
    """
    noise = model.noise_variance(data)
    scale = data.average(
        model.kernel.evaluate_diagonal(data.x) + model.require_gaussian().noise_variance_at(data.x)
    )
    return jnp.where(data.observed, noise, 1), jnp.where(scale > 0, scale, 1)
