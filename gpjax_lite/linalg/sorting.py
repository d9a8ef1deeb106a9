"""Sorting rows, which on a CPU costs more than filtering them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


def sort_order(x: Float[Array, "n d"], observed: Bool[Array, " n"]) -> Int[Array, " n"]:
    """The observed rows in lexical order, and then the others. Rows in order are not sorted."""
    keys = list(jnp.where(observed[:, None], jax.lax.stop_gradient(x), jnp.inf).T)
    rows, rising = jnp.arange(len(x), dtype=jnp.int32), jnp.array(True)
    for key in reversed(keys):
        rising = (key[:-1] < key[1:]) | ((key[:-1] == key[1:]) & rising)
    return jax.lax.cond(
        rising.all(), lambda: rows, lambda: jax.lax.sort((*keys, rows), num_keys=len(keys))[-1]
    )
