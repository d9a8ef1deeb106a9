"""Work in pieces that stay in cache and keep memory flat."""

import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from gpjax_lite.runtime.devices import devices, over_devices
from gpjax_lite.runtime.tuning import tuning

KEPT = "kept"  # the `checkpoint_name` of what `sum_rows` stores for derivatives

Padding = Literal["constant", "edge"]


def rows_at_once(width: int, entries: int = 2**18, least: int = 512) -> int:
    """How many rows of this width make about `entries` numbers, or more on an accelerator."""
    return max(entries * tuning().chunk_scale // max(width, 1), least)


def split_rows(
    array: Array, count: int, size: int, mode: Padding = "constant", **fill: float
) -> Array:
    """Shape `(count, size, ...)`, padded at the end as `jnp.pad` would."""
    widths = [(0, count * size - len(array))] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, widths, mode, **fill).reshape(count, size, *array.shape[1:])


def map_rows[T](function: Callable[..., T], *arrays: Array, size: int) -> T:
    """Apply a row-wise function to at most `size` rows at a time, in derivatives too."""
    rows = len(arrays[0])
    if rows <= size:
        return function(*arrays)
    count = math.ceil(rows / size)
    chunks = [split_rows(array, count, math.ceil(rows / count), mode="edge") for array in arrays]
    results = jax.lax.map(jax.checkpoint(lambda chunk: function(*chunk), prevent_cse=False), chunks)
    return jax.tree.map(lambda result: result.reshape(-1, *result.shape[2:])[:rows], results)


def fill_rows(function: Callable[..., Array], *arrays: Array, size: int) -> Array:
    """`map_rows` for one large result. It is written in place, so no padded copy is ever held."""
    rows = len(arrays[0])
    if rows <= size:
        return function(*arrays)
    count = math.ceil(rows / size)
    size, function = math.ceil(rows / count), jax.jit(function)

    def fill(k: Array, result: Array) -> Array:  # Slices are clamped, so the last chunk overlaps.
        chunk = function(*(jax.lax.dynamic_slice_in_dim(v, k * size, size) for v in arrays))
        return jax.lax.dynamic_update_slice_in_dim(result, chunk, k * size, 0)

    like = jax.eval_shape(function, *(array[:size] for array in arrays))
    # XLA would share zeros with any other use of them, and then have to copy them.
    return jax.lax.fori_loop(0, count, fill, jnp.ones((rows, *like.shape[1:]), like.dtype))


def sum_rows[S, R, T](
    function: Callable[[S, R, Bool[Array, " b"]], T],
    shared: S,
    rows: R,
    observed: Bool[Array, " n"],
    size: int,
) -> T:
    """The sum of `function(shared, block of rows, block of observed)` over blocks of `size` rows.

    `function` must ignore rows that are not observed, since blocks are padded with such rows.
    Derivatives recompute each block rather than store it, apart from any value named `KEPT`.
    """
    if len(observed) <= size:
        return function(shared, rows, observed)
    shares = len(devices())
    count = shares * math.ceil(len(observed) / size / shares)
    size = 8 * math.ceil(len(observed) / count / 8)
    rows = jax.tree.map(lambda array: split_rows(array, count, size, mode="edge"), rows)

    def own_sum(shared: S, blocks: tuple[R, Array]) -> T:
        # The jit lets its shapes and the loop share one trace.
        term, policy = (
            jax.jit(lambda block: function(shared, *block)),
            jax.checkpoint_policies.save_only_these_names(KEPT),
        )
        term = jax.checkpoint(term, prevent_cse=False, policy=policy)
        shapes = jax.eval_shape(term, jax.tree.map(lambda array: array[0], blocks))

        def add(total: T, block: tuple[R, Array]) -> tuple[T, None]:
            return jax.tree.map(jnp.add, total, term(block)), None

        total, _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), blocks)
        return jax.tree.map(lambda part: part[None], total)

    parts = over_devices(own_sum, shared, (rows, split_rows(observed, count, size)))
    return jax.tree.map(lambda part: part.sum(0), parts)
