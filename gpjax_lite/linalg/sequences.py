"""Random orders and signs in which a row's draw depends on its number alone.

Padding therefore changes nothing. The integer hash compiles far faster than JAX's generator.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32


def shuffled(wanted: Bool[Array, " n"], seed: UInt32[Array, ""]) -> Int[Array, " n"]:
    """The wanted rows in a random order that the others cannot affect, and then the others."""
    priority = _hash(_hash(jnp.cumsum(wanted, dtype=jnp.uint32)) + _hash(~seed)) >> 1
    return jnp.argsort(jnp.where(wanted, priority, np.uint32(2**31)))


def signs(wanted: Bool[Array, " n"], count: int, seed: UInt32[Array, ""]) -> Int[Array, "n count"]:
    """Columns of ±1, with zero in the rows that are not wanted."""
    rows, columns = (jnp.arange(size, dtype=jnp.uint32) for size in (len(wanted), count))
    bits = _hash(_hash(rows)[:, None] + _hash(_hash(seed) + ~columns)[None]) >> 31
    return jnp.where(wanted[:, None], 2 * bits.astype(jnp.int32) - 1, 0)


def _hash(number: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Multiplications and shifts with MurmurHash3's constants: each bit affects every other."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        number = (number ^ (number >> shift)) * np.uint32(factor)
    return number ^ (number >> 16)
