"""Exact inference with dense matrices."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite._typing import Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.gp.advice import alternatives
from gpjax_lite.inference.base import (
    AbstractInference,
    AbstractState,
    Evidence,
    Model,
    observed_kernel,
    prior_spread,
    require_gaussian,
    residual,
    row_noise,
)
from gpjax_lite.linalg.cholesky import add_diagonal, cholesky, plain_cholesky, solve_lower, solver
from gpjax_lite.linalg.gaussian import conditional, precision, solve_both, solve_observed
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.tiled_logpdf import gaussian_terms
from gpjax_lite.linalg.tiles import Tiling
from gpjax_lite.model.kernels.warped import unwarped
from gpjax_lite.runtime.chunking import map_rows, rows_at_once
from gpjax_lite.runtime.memory import require_memory


class ExactState(AbstractState):
    """The Cholesky factor of the training covariance K, and `K⁻¹ (y - mean)`."""

    factor: Float[Array, "n n"]
    weights: Float[Array, " n"]
    evidence: Evidence
    jitter: Scalar

    def predict(
        self, model: Model, data: Data, x: Float[Array, "m d"], full_cov: bool
    ) -> tuple[Float[Array, " m"], Float[Array, " m *m"]]:
        kernel, whiten = model.kernel, solver(self.factor, len(x))

        def given_data(x: Array) -> tuple[Array, Array]:
            prior = prior_spread(kernel, x, full_cov)
            cross = jnp.where(data.observed[:, None], kernel.evaluate_matrix(data.x, x), 0)
            return conditional(prior, cross, whiten(cross), self.weights)

        if full_cov:
            return given_data(x)
        return map_rows(given_data, x, size=rows_at_once(len(data.y), 2**21))

    def solve(self, model: Model, data: Data, rhs: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """`K⁻¹ rhs`. Derivatives go through K, which is cheaper than through its factor."""
        covariance = _covariance(model, data, self.jitter)
        factor = jax.lax.stop_gradient(self.factor)
        return jax.lax.custom_linear_solve(
            lambda v: matmul(covariance, v),
            jnp.where(data.observed[:, None], rhs, 0),
            lambda _, v: solve_both(factor, v),
            symmetric=True,
        )

    def precisions(self, model: Model, data: Data) -> Float[Array, " n"]:
        """The diagonal of `K⁻¹`."""
        covariance = _covariance(model, data, self.jitter)
        return precision(covariance, jax.lax.stop_gradient(self.factor))[1]

    def padded(self, rows: int) -> "ExactState":
        """The state of the same data followed by `rows` unobserved rows."""
        n = len(self.weights)
        factor = add_diagonal(jnp.pad(self.factor, (0, rows)), jnp.arange(n + rows) >= n)
        return dataclasses.replace(self, factor=factor, weights=jnp.pad(self.weights, (0, rows)))

    def filled(self, model: Model, data: Data, new: Data, start: Any) -> "ExactState":
        """The state once `new` replaces rows of `data` from `start`, where none is observed.

        Its evidence is NaN if the new rows need more jitter than the old ones had.
        """
        cross = _masked(
            observed_kernel(model).evaluate_matrix(data.x, new.x), data.observed, new.observed
        )
        white = solve_lower(self.factor, cross)
        prior = _covariance(model, new, self.jitter)
        expected, covariance = conditional(prior, cross, white, self.weights)
        corner = plain_cholesky(covariance)
        solved = solve_observed(corner, residual(model, new) - expected)
        correction = solve_lower(self.factor, matmul(white, solved.weights), transpose=True)
        put = jax.lax.dynamic_update_slice_in_dim
        return ExactState(
            factor=put(self.factor, put(white, corner.T, start, 0).T, start, 0),
            weights=put(self.weights - correction, solved.weights, start, 0),
            evidence=self.evidence._replace(
                quadratic=self.evidence.quadratic + solved.quadratic,
                log_determinant=self.evidence.log_determinant + solved.log_determinant,
                rows=self.evidence.rows + new.count,
            ),
            jitter=self.jitter,
        )


class Exact(AbstractInference):
    """Any kernel, in O(n³) time and O(n²) memory."""

    profiles_scale: ClassVar[bool] = True
    profiles_mean: ClassVar[bool] = True
    pads: ClassVar[bool] = True

    def resolve(self, model: Model, data: Data) -> Self:
        require_gaussian(self, model, correlated=True)
        n = len(data.y)
        task = f"Exact inference on {n:,} rows"
        require_memory(3 * n**2, data.y.dtype, task, lambda: alternatives(model, data))
        return self

    def evidence(self, model: Model, data: Data, shift: bool = False) -> Evidence:
        kernel, x = unwarped(observed_kernel(model), data.x)
        tiling = Tiling.for_rows(len(data.y))
        noise, scale = _diagonals(model, data)
        x, observed = tiling.split(x, mode="edge"), tiling.split(data.observed)
        noise = tiling.split(noise, constant_values=1)

        def tile(i: Array, j: Array) -> Array:
            covariance = _masked(kernel.evaluate_block(x[i], x[j]), observed[i], observed[j])
            return add_diagonal(covariance, jnp.where(i == j, noise[i], 0))

        log_determinant, quadratic, shifts = gaussian_terms(
            tiling.build(tile),
            scale * observed.astype(scale.dtype),
            tiling.split(residual(model, data))[..., None],
            observed[..., None].astype(scale.dtype) if shift else None,
        )
        return Evidence(quadratic[0], log_determinant, data.count, shift=shifts[0])

    def condition(self, model: Model, data: Data) -> ExactState:
        _, scale = _diagonals(model, data)
        factor, jitter = cholesky(_covariance(model, data), jnp.where(data.observed, scale, 0))
        solved = solve_observed(factor, residual(model, data))
        evidence = Evidence(solved.quadratic, solved.log_determinant, data.count)
        return ExactState(
            factor=factor, weights=solved.weights, evidence=evidence, jitter=jitter * scale
        )


def _covariance(model: Model, data: Data, jitter: Any = 0) -> Float[Array, "n n"]:
    """K, with a row of the identity for each row that was not observed."""
    covariance = observed_kernel(model).evaluate_matrix(data.x, data.x)
    diagonal = _diagonals(model, data)[0] + jnp.where(data.observed, jitter, 0)
    return add_diagonal(_masked(covariance, data.observed, data.observed), diagonal)


def _masked(covariance: Array, rows: Array, columns: Array) -> Array:
    return jnp.where(rows[:, None] & columns[None], covariance, 0)


def _diagonals(model: Model, data: Data) -> tuple[Float[Array, " n"], Scalar]:
    """What joins the kernel's diagonal (1 where unobserved), and the scale of any jitter.

    The scale leaves out `y_std`, so that one huge error bar does not blur the other rows.
    """
    noise = row_noise(model, data)
    scale = data.average(
        model.kernel.evaluate_diagonal(data.x) + model.likelihood.noise_variance_at(data.x)
    )
    return jnp.where(data.observed, noise, 1), jnp.where(scale > 0, scale, 1)
