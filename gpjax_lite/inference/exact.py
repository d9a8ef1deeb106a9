"""Exact inference with dense matrices."""

from typing import ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite.data import Data
from gpjax_lite.inference.base import (
    AbstractInference,
    AbstractState,
    Evidence,
    Model,
    Scalar,
    observed_kernel,
    require_gaussian,
    residual,
    row_noise,
)
from gpjax_lite.linalg.blocks import map_rows, matmul, on_cpu, require_memory
from gpjax_lite.linalg.cholesky import add_diagonal, cholesky, solve_lower, solver
from gpjax_lite.linalg.sweep import gaussian_terms
from gpjax_lite.linalg.tiles import Tiling


class ExactState(AbstractState):
    """The Cholesky factor of the training covariance K, and `K⁻¹ (y - mean)`."""

    factor: Float[Array, "n n"]
    weights: Float[Array, " n"]
    evidence: Evidence
    jitter: Scalar

    def predict(
        self, model: Model, data: Data, x: Float[Array, "m d"], full_cov: bool
    ) -> tuple[Float[Array, " m"], Float[Array, "m *m"]]:
        kernel, whiten = model.kernel, solver(self.factor, len(x))

        def project(x: Array) -> tuple[Array, Array]:
            cross = jnp.where(data.observed[:, None], kernel.gram(data.x, x), 0)
            return matmul(self.weights, cross), whiten(cross)

        def marginals(x: Array) -> tuple[Array, Array]:
            mean, white = project(x)
            return mean, kernel.variances(x) - (white**2).sum(0)

        if full_cov:
            mean, white = project(x)
            return mean, kernel.gram(x, x) - matmul(white.T, white)
        entries = 2**20 if on_cpu() else 2**26
        return map_rows(marginals, x, size=max(entries // len(data.y), 512))


class Exact(AbstractInference):
    """Any kernel, in O(n³) time and O(n²) memory."""

    solves_scale: ClassVar[bool] = True
    solves_level: ClassVar[bool] = True

    def resolve(self, model: Model, data: Data) -> Self:
        require_gaussian(self, model, correlated=True)
        n = len(data.y)
        advice = "Use inference=SGPR(inducing) or Iterative(), which need no n × n matrix."
        require_memory(3 * n**2, data.y.dtype, f"Exact inference on {n:,} rows", advice)
        return self

    def evidence(self, model: Model, data: Data, shift: bool = False) -> Evidence:
        kernel, tiling = observed_kernel(model), Tiling.for_rows(len(data.y))
        noise, scale = _diagonals(model, data)
        x, observed = tiling.split(data.x, mode="edge"), tiling.split(data.observed)
        noise = tiling.split(noise, constant_values=1)

        def tile(i: Array, j: Array) -> Array:
            covariance = _masked(kernel.tile(x[i], x[j]), observed[i], observed[j])
            return add_diagonal(covariance, jnp.where(i == j, noise[i], 0))

        log_determinant, quadratic, shifts = gaussian_terms(
            tiling.build(tile),
            scale * observed.astype(scale.dtype),
            tiling.split(residual(model, data))[..., None],
            observed[..., None].astype(scale.dtype) if shift else None,
        )
        return Evidence(quadratic[0], log_determinant, data.count, shift=shifts[0])

    def condition(self, model: Model, data: Data) -> ExactState:
        noise, scale = _diagonals(model, data)
        covariance = observed_kernel(model).gram(data.x, data.x)
        covariance = _masked(covariance, data.observed, data.observed)
        scales = jnp.where(data.observed, scale, 0)
        factor, jitter = cholesky(add_diagonal(covariance, noise), scales)
        white = solve_lower(factor, residual(model, data))
        evidence = Evidence((white**2).sum(), 2 * jnp.log(jnp.diagonal(factor)).sum(), data.count)
        weights = solve_lower(factor, white, transpose=True)
        return ExactState(factor=factor, weights=weights, evidence=evidence, jitter=jitter * scale)


def _masked(covariance: Array, rows: Array, columns: Array) -> Array:
    return jnp.where(rows[:, None] & columns[None], covariance, 0)


def _diagonals(model: Model, data: Data) -> tuple[Float[Array, " n"], Scalar]:
    """What joins the kernel's diagonal (1 where unobserved), and the scale of any jitter.

    The scale leaves out `y_std`, so that one huge error bar does not blur the other rows.
    """
    noise = row_noise(model, data)
    scale = data.average(model.kernel.variances(data.x) + model.likelihood.noise(data.x))
    return jnp.where(data.observed, noise, 1), jnp.where(scale > 0, scale, 1)
