"""A sine that a CPU can vectorise. XLA's own calls the C library once for each number."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite._typing import Trees

_SERIES = [(-1) ** k * (2 * math.pi) ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11)]


@jax.custom_jvp
def sine(turns: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    """`sin(2π turns)` to rounding error, by its Taylor series on the nearest quarter turn."""
    t = turns - jnp.floor(turns + 0.5)
    t = jnp.maximum(jnp.minimum(t, 0.5 - t), -0.5 - t)
    t = jnp.clip(t, -0.25, 0.25)  # in case rounding a huge input left more than half a turn
    total, square = jnp.zeros_like(t), t * t
    for coefficient in reversed(_SERIES if t.dtype == jnp.float64 else _SERIES[:7]):
        total = total * square + coefficient
    return total * t


@sine.defjvp
def _sine_jvp(primals: Trees, tangents: Trees) -> Trees:
    return sine(*primals), 2 * math.pi * sine(primals[0] + 0.25) * tangents[0]
