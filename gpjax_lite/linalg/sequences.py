"""Quasi-random points, and random orders and signs.

In the random ones, a row's draw depends on its number alone, so padding changes nothing. They come
from an integer hash, which compiles far faster than JAX's generator.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32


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


def stratified(shares: Float[Array, " b"], count: Array) -> Int[Array, " b"]:
    """One index from each of b equal parts of `range(count)`, the given share of the way in."""
    index = (jnp.arange(len(shares)) + shares) * (count / len(shares))
    return jnp.clip(index.astype(int), 0, jnp.maximum(count.astype(int) - 1, 0))


def additive_sequence(count: int, size: int) -> Float[np.ndarray, "count size"]:
    """Roberts's low-discrepancy sequence in the unit cube, starting at the origin.

    Every run of neighbours is evenly spread. In one dimension, its step is the golden ratio.
    """
    ratio = np.roots([1, *[0] * (size - 1), -1, -1]).real.max()
    return np.arange(count)[:, None] * ratio ** -np.arange(1.0, size + 1) % 1


def golden_sequence(count: int) -> Float[np.ndarray, " count"]:
    """`additive_sequence` on (0, 1), starting in the middle."""
    return (0.5 + additive_sequence(count, 1)[:, 0]) % 1


@functools.cache
def sobol_points(count: int, size: int) -> Float[np.ndarray, "count size"]:
    """Scrambled Sobol points in the unit cube, the same at every call."""
    from scipy.stats import qmc  # Slow to import, and seldom needed.

    return qmc.Sobol(size, rng=0).random_base2((count - 1).bit_length())[:count]
