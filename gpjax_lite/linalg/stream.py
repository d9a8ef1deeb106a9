"""Sums over rows, taken a block at a time on every device."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from gpjax_lite.linalg.blocks import split_rows
from gpjax_lite.linalg.devices import over_devices

T = TypeVar("T")


def sum_rows(
    function: Callable[[Any, Any, Bool[Array, " b"]], T],
    shared: Any,
    rows: Any,
    observed: Bool[Array, " n"],
    size: int,
) -> T:
    """The sum of `function(shared, block of rows, block of observed)` over blocks of `size` rows.

    `function` must ignore rows that are not observed, since blocks are padded with such rows.
    Derivatives recompute each block rather than store it, so memory does not grow with n.
    """
    if len(observed) <= size:
        return function(shared, rows, observed)
    devices = jax.device_count()
    count = devices * math.ceil(len(observed) / size / devices)
    size = 8 * math.ceil(len(observed) / count / 8)
    rows = jax.tree.map(lambda array: split_rows(array, count, size, mode="edge"), rows)

    def own_sum(shared: Any, blocks: Any) -> Any:
        # The jit lets its shapes and the loop share one trace.
        term = jax.checkpoint(jax.jit(lambda block: function(shared, *block)), prevent_cse=False)
        shapes = jax.eval_shape(term, jax.tree.map(lambda array: array[0], blocks))

        def add(total: Any, block: Any) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, term(block)), None

        total, _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), blocks)
        return jax.tree.map(lambda part: part[None], total)

    parts = over_devices(own_sum, shared, (rows, split_rows(observed, count, size)))
    return jax.tree.map(lambda part: part.sum(0), parts)
