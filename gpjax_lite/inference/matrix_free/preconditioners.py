"""Preconditioners: matrices G for which `G K Gᵀ` is near the identity, with a known determinant.

A low-rank (Nyström) part of K captures the smooth, long-range structure. Regressing each row on a
few earlier neighbours, as in Vecchia's approximation, then captures the short-range structure.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gpjax_lite._typing import Inputs, Matrix, Vector
from gpjax_lite.linalg.cholesky import (
    add_diagonal,
    cholesky,
    invert_lower,
    log_determinant,
    solve_lower,
)
from gpjax_lite.linalg.last_row import last_row, least_noise, masked_block
from gpjax_lite.linalg.operators import AbstractOperator, Sparse
from gpjax_lite.linalg.products import matmul, outer_sum
from gpjax_lite.linalg.rounding import factorisation_error
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.runtime.chunking import map_rows, rows_at_once, split_rows
from gpjax_lite.runtime.devices import devices, over_devices
from gpjax_lite.runtime.tuning import tuning


class Deflation[B: AbstractOperator](AbstractOperator):
    """Andrews's square root S of `(I + U Uᵀ)⁻¹`, as `Sᵀ`. It needs no eigenvectors."""

    basis: B  # U
    core: Float[Array, "r r"]  # Sᵀ = I - U core Uᵀ
    log_determinant: Float[Array, ""]  # of I + U Uᵀ

    @staticmethod
    def of[U: AbstractOperator](basis: U, gram: Float[Array, "r r"]) -> "Deflation[U]":
        """From U and `Uᵀ U`."""
        gram = add_diagonal(gram, 1)
        factor, _ = cholesky(gram, jnp.diagonal(gram))
        inverse = invert_lower(factor)
        core = solve_lower(add_diagonal(factor, 1), inverse, transpose=True)
        return Deflation(basis, core, log_determinant(factor))

    def times(self, v: Matrix) -> Matrix:
        return v - self.basis.times(matmul(self.core, self.basis.transposed(v)))

    def transposed(self, v: Matrix) -> Matrix:
        return v - self.basis.times(matmul(self.core.T, self.basis.transposed(v)))


def greedy_pivots(
    kernel: AbstractKernel, x: Inputs, weight: Float[Array, " n"], count: int
) -> Int[Array, " r"]:
    """Pivoted Cholesky: take in turn the row with the most weighted variance left unexplained."""
    prior = kernel.evaluate_diagonal(x)
    floor = 2 * factorisation_error(count, x.dtype) * prior.max() + jnp.finfo(x.dtype).tiny

    def take(state: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Array]:
        factor, left = state
        pivot = jnp.argmax(jnp.where(weight > 0, weight * left, -jnp.inf))
        column = kernel.evaluate_block(x[pivot][None], x)[0] - matmul(factor[:, pivot], factor)
        column = column / jnp.sqrt(jnp.maximum(left[pivot], 0) + floor)
        return (factor.at[i].set(column), (left - column**2).at[pivot].set(-floor)), pivot

    start = jnp.zeros((count, len(x)), x.dtype), prior
    return jax.lax.scan(take, start, jnp.arange(count), unroll=tuning().unrolled)[1]


def nystrom_factor(
    kernel: AbstractKernel, x: Inputs, pivots: Float[Array, "r d"], used: Bool[Array, " r"]
) -> Float[Array, "n r"]:
    """Nyström's factor L, for which `evaluate_matrix(x, x) - L Lᵀ` is still a covariance."""
    among = jnp.where(used[:, None] & used[None], kernel.evaluate_block(pivots, pivots), 0)
    scale = jnp.where(jnp.diagonal(among) > 0, jnp.diagonal(among), 1)
    factor, _ = cholesky(
        add_diagonal(among, 2 * factorisation_error(len(used), x.dtype) * scale), scale
    )
    return solve_lower(factor, jnp.where(used[None], kernel.evaluate_matrix(x, pivots), 0).T).T


def earlier_neighbours(
    kernel: AbstractKernel, x: Inputs, noise: Float[Array, " n"], count: int
) -> Int[Array, "n count"]:
    """For each row, the earlier rows most correlated with it, padded with later ones."""
    n, shares, variance = len(x), len(devices()), kernel.evaluate_diagonal(x)

    def search(shared: tuple[AbstractKernel, Inputs, Vector, Vector], rows: Array) -> Array:
        kernel, x, variance, noise = shared

        def best(rows: Array) -> Array:
            share = (
                kernel.evaluate_block(x[rows], x) ** 2
                / (variance + noise)[None]
                / variance[rows, None]
            )
            score = jnp.where(jnp.isfinite(share), share - 1, -2).astype(jnp.float32)
            earlier = jnp.arange(n)[None] < rows[:, None]
            return jax.lax.top_k(jnp.where(earlier, score, -3), count)[1]

        return map_rows(best, rows, size=rows_at_once(n, least=16))

    rows = split_rows(jnp.arange(n), shares, math.ceil(n / shares)).ravel()
    return over_devices(search, (kernel, x, variance, noise), rows)[:n]


def vecchia_factor(
    kernel: AbstractKernel,
    x: Inputs,
    noise: Float[Array, " n"],
    factor: Float[Array, "n r"],
    neighbours: Int[Array, "n m"],
) -> Sparse:
    """A triangular B with `Bᵀ B ≈ (K - L Lᵀ)⁻¹`, whose diagonal is its last row of entries."""
    own = jnp.arange(len(x), dtype=neighbours.dtype)[:, None]
    groups = jnp.hstack([neighbours, own])

    def regress(group: Array) -> Array:
        used, prior = (
            (group < group[-1]).at[-1].set(True),
            kernel.evaluate_block(x[group], x[group]),
        )
        diagonal = noise[group] + least_noise(jnp.diagonal(prior), len(group))
        return last_row(masked_block(prior - outer_sum(factor[group]), diagonal, used))

    rows = max(len(x) // 64, tuning().neighbour_chunk)
    return Sparse(groups.T, map_rows(jax.vmap(regress), groups, size=rows).T, len(x))
