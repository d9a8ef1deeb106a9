"""The two terms of a Gaussian log density, log|K| and rᵀK⁻¹r, with closed-form derivatives.

Their derivatives need K⁻¹ and never the derivative of a Cholesky factor. The block sweep
operator gives K⁻¹ in place, in n³ flops, from the lower triangle alone. Its pivots are those of
a block Cholesky factorisation, so the two terms are as accurate as Cholesky's.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite._typing import Trees
from gpjax_lite.linalg.cholesky import (
    cholesky,
    invert_lower,
    log_determinant,
    plain_cholesky,
    solve_lower,
    with_jitter,
)
from gpjax_lite.linalg.gaussian import best_intercept, solve_both
from gpjax_lite.linalg.products import matmul, outer_sum
from gpjax_lite.linalg.tiles import Tiling, add_to_tiles
from gpjax_lite.runtime.trees import select
from gpjax_lite.runtime.tuning import tuning

Tiles = Float[Array, "tiles size size"]
Blocks = Float[Array, "count size k"]


class _Swept(NamedTuple):
    log_determinant: Float[Array, ""]
    white: Blocks  # L⁻¹ rhs
    solved: Blocks  # K⁻¹ rhs, if inverted
    tiles: Tiles  # -K⁻¹, if inverted


@jax.custom_jvp
def gaussian_terms(
    tiles: Tiles, scale: Float[Array, "count size"], residual: Blocks, ones: Blocks | None
) -> tuple[Float[Array, ""], Float[Array, " k"], Float[Array, " k"]]:
    """`log|K|`, `rᵀK⁻¹r` for each column r of `residual`, and each column's intercept.

    Given `ones`, which is 1 in observed rows, each r first loses the intercept that minimises
    `rᵀK⁻¹r`. The intercept has no derivative. `scale` is the diagonal that jitter is relative to.
    """
    swept, _ = _sweep(tiles, scale, _with_ones(residual, ones), invert=False)
    return _terms(swept, ones)[0]


@gaussian_terms.defjvp
def _gaussian_terms_jvp(primals: Trees, tangents: Trees) -> Trees:
    tiles, scale, residual, ones = primals
    swept, jitter = _inverted(tiles, scale, _with_ones(residual, ones))
    terms, alpha = _terms(swept, ones)
    rows, columns = Tiling(*scale.shape).positions
    change = add_to_tiles(tangents[0], jitter * tangents[1])
    change = change * np.where(rows == columns, 1, 2).astype(tiles.dtype)[:, None, None]
    # Column by column, this transposes to an outer product, which fuses with its neighbours.
    times = functools.partial(jnp.einsum, "tij,tj->ti", change, precision="highest")
    pulled = jnp.stack([times(column) for column in jnp.unstack(alpha[columns], axis=-1)], -1)
    curvature = (alpha[rows] * pulled).sum((0, 1))
    d_quadratic = 2 * (alpha * tangents[2]).sum((0, 1)) - curvature
    return terms, (-(swept.tiles * change).sum(), d_quadratic, jnp.zeros_like(terms[2]))


def _with_ones(residual: Blocks, ones: Blocks | None) -> Blocks:
    return residual if ones is None else jnp.concatenate([residual, ones], axis=-1)


def _terms(swept: _Swept, ones: Blocks | None) -> tuple[tuple[Array, Array, Array], Blocks]:
    white, alpha = swept.white, swept.solved
    intercept = jnp.zeros_like(white[0, 0])
    if ones is not None:
        products = (white * white[..., -1:]).sum((0, 1))
        intercept = best_intercept(products[:-1], products[-1])
        white, alpha = (v[..., :-1] - intercept * v[..., -1:] for v in (white, alpha))
    return (swept.log_determinant, (white**2).sum((0, 1)), intercept), alpha


@jax.custom_jvp
def _inverted(tiles: Tiles, scale: Array, rhs: Blocks) -> tuple[_Swept, Array]:
    return _sweep(tiles, scale, rhs, invert=True)


@_inverted.defjvp
def _inverted_jvp(primals: Trees, tangents: Trees) -> Trees:
    """Second and higher derivatives, by plain autodiff of the same quantities."""
    tiling = Tiling(*primals[1].shape)
    jitter = _inverted(*primals)[1]

    def dense(tiles: Tiles, scale: Array, rhs: Blocks) -> tuple[_Swept, Array]:
        factor = jnp.linalg.cholesky(tiling.to_dense(add_to_tiles(tiles, jitter * scale)))
        return _from_inverse(factor, rhs.reshape(len(factor), -1), tiling), jitter

    return jax.jvp(dense, primals, tangents)


def _sweep(tiles: Tiles, scale: Array, rhs: Blocks, invert: bool) -> tuple[_Swept, Array]:
    if len(tiles) == 1:
        return _sweep_one(tiles[0], scale[0], rhs[0], invert)

    def attempt(jitter: Array) -> tuple[_Swept, Array]:
        swept = _sweep_many(add_to_tiles(tiles, jitter * scale), rhs, invert)
        # Dropping what is not needed keeps it out of the retry loop's state.
        kept = swept if invert else swept._replace(tiles=swept.tiles[:0])
        return kept, jnp.isfinite(swept.log_determinant)

    return with_jitter(attempt, scale.size, tiles.dtype)


def _sweep_one(matrix: Array, scale: Array, rhs: Array, invert: bool) -> tuple[_Swept, Array]:
    factor, jitter = cholesky(matrix, scale)
    if invert and tuning().inverse_by_product:
        return _from_inverse(factor, rhs, Tiling(1, len(rhs))), jitter
    white = solved = solve_lower(factor, rhs)
    if invert:
        solved, matrix = solve_lower(factor, white, transpose=True), _negative_inverse(factor)
    return _Swept(log_determinant(factor), white[None], solved[None], matrix[None]), jitter


def _from_inverse(factor: Array, rhs: Array, tiling: Tiling) -> _Swept:
    """Everything, from the whole matrix's Cholesky factor and products with its inverse."""
    root, white = invert_lower(factor), solve_lower(factor, rhs)
    vectors = (v.reshape(*tiling, -1) for v in (white, matmul(root.T, white)))
    return _Swept(log_determinant(factor), *vectors, -tiling.from_dense(outer_sum(root.T)))


def _negative_inverse(factor: Array) -> Array:
    """`-K⁻¹` by solves. Its last block needs only the factor's last, which saves 3/8 of them."""

    def first_rows(factor: Array, count: int) -> Array:  # Rows here are LAPACK's columns.
        return solve_both(factor, -jnp.eye(len(factor), count, dtype=factor.dtype)).T

    n, half = len(factor), len(factor) // 2
    if n < tuning().halved_inverse:
        return first_rows(factor, n)
    top, corner = first_rows(factor, half), first_rows(factor[half:, half:], n - half)
    return jnp.block([[top], [top[:, half:].T, corner]])


def _sweep_many(tiles: Tiles, rhs: Blocks, invert: bool) -> _Swept:
    """Eliminate one block at a time; without `invert`, only from the blocks after it."""
    count, size, _ = rhs.shape
    tiling = Tiling(count, size)
    rows, columns, index = map(jnp.asarray, (*tiling.positions, tiling.lookup))
    block = np.arange(count)[:, None, None]

    def eliminate(k: Array, state: _Swept) -> _Swept:
        factor = plain_cholesky(state.tiles[index[k, k]])
        # With -I in the pivot's place, one update rule serves every tile.
        panel = jnp.where(block == k, -jnp.eye(size, dtype=rhs.dtype), state.tiles[index[k]])
        panel = solve_lower(factor, panel.reshape(-1, size).T).T.reshape(panel.shape)
        white = solve_lower(factor, state.solved[k])

        def updated(t: Array, tile: Array) -> Array:
            i, j = rows[t], columns[t]
            # From its column's turn to its row's, a tile is kept transposed, ready for that panel.
            i, j = select((j <= k) & (k < i), (j, i), (i, j))
            return jnp.where((i == k) | (j == k), 0, tile) - matmul(panel[i], panel[j].T)

        def update(t: Array, tiles: Tiles) -> Tiles:
            return jax.lax.dynamic_update_index_in_dim(tiles, updated(t, tiles[t]), t, 0)

        if invert and size <= tuning().batched_tile:
            tiles = jax.vmap(updated)(jnp.arange(len(rows)), state.tiles)
        else:
            first = 0 if invert else index[count - 1, k] + 1
            tiles = jax.lax.fori_loop(first, len(rows), update, state.tiles)
        return _Swept(
            state.log_determinant + log_determinant(factor),
            jnp.where(block == k, white, state.white),
            jnp.where(block == k, 0, state.solved) - matmul(panel, white),
            tiles,
        )

    return jax.lax.fori_loop(0, count, eliminate, _Swept(jnp.zeros((), rhs.dtype), rhs, rhs, tiles))
