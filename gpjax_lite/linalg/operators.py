"""Matrices that are known by their products with a few columns."""

import abc
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gpjax_lite.linalg.blocks import matmul, on_cpu, split_rows
from gpjax_lite.linalg.devices import over_devices

Columns = Float[Array, "_ k"]


class AbstractOperator(eqx.Module):
    """A matrix M."""

    @abc.abstractmethod
    def times(self, v: Columns) -> Columns:
        """`M v`."""

    def transposed(self, v: Columns) -> Columns:
        """`Mᵀ v`. The default is for a symmetric matrix."""
        return self.times(v)


class Diagonal(AbstractOperator):
    entries: Float[Array, " n"]

    def times(self, v: Columns) -> Columns:
        return self.entries[:, None] * v


class Dense(AbstractOperator):
    matrix: Float[Array, "n m"]

    def times(self, v: Columns) -> Columns:
        return matmul(self.matrix, v)

    def transposed(self, v: Columns) -> Columns:
        return matmul(v.T, self.matrix).T


class Chain(AbstractOperator):
    """`outer @ inner`."""

    outer: AbstractOperator
    inner: AbstractOperator

    def times(self, v: Columns) -> Columns:
        return self.outer.times(self.inner.times(v))

    def transposed(self, v: Columns) -> Columns:
        return self.inner.transposed(self.outer.transposed(v))


class NormalMatrix(AbstractOperator):
    """`rootᵀ @ root`."""

    root: AbstractOperator

    def times(self, v: Columns) -> Columns:
        return self.root.transposed(self.root.times(v))


class Sparse(AbstractOperator):
    """A matrix with the same few entries in each row, listed down each column of the fields."""

    indices: Int[Array, "few n"]
    entries: Float[Array, "few n"]
    width: int = eqx.field(static=True)

    def times(self, v: Columns) -> Columns:
        def add(total: Array, indices: Array, entries: Array) -> Array:
            return total + entries[:, None] * jnp.take(v, indices, axis=0, mode="clip")

        return self._fold(add, jnp.zeros((self.indices.shape[1], v.shape[1]), v.dtype))

    def transposed(self, v: Columns) -> Columns:
        def add(total: Array, indices: Array, entries: Array) -> Array:
            return total.at[indices].add(entries[:, None] * v, mode="promise_in_bounds")

        return self._fold(add, jnp.zeros((self.width, v.shape[1]), v.dtype))

    def _fold(self, add: Any, total: Array) -> Array:
        step = jax.checkpoint(lambda total, part: (add(total, *part), None), prevent_cse=False)
        return jax.lax.scan(step, total, (self.indices, self.entries))[0]


def tiled_product(kernel: Any, x: Float[Array, "n d"], v: Columns) -> Columns:
    """`kernel.gram(x, x) @ v`, one tile at a time, in derivatives too.

    Block i meets block i + k, cyclically, for k up to half their number. Each tile then serves
    for its transpose as well, and the devices get equal shares of the rows.
    """
    n, devices = len(x), jax.device_count()
    count = devices * math.ceil(n / (384 if on_cpu() else 4096) / devices)
    size = math.ceil(n / count)
    x, v = split_rows(x, count, size, mode="edge"), split_rows(v, count, size)

    def products(kernel: Any, blocks: Any) -> tuple[Array, Array]:
        def both_ways(block: Any) -> tuple[Array, Array]:
            x1, v1, x2, v2 = block
            tile = kernel.tile(x1, x2)
            return matmul(tile, v2), matmul(v1.T, tile).T

        return jax.lax.map(jax.checkpoint(both_ways, prevent_cse=False), blocks)

    def add(total: Array, k: Array) -> tuple[Array, None]:
        others = (jnp.roll(blocks, -k, axis=0) for blocks in (x, v))
        own, theirs = over_devices(products, kernel, (x, v, *others))
        met_twice = (k == 0) | (2 * k == count)
        return total + (own + jnp.roll(theirs, k, axis=0)) * jnp.where(met_twice, 0.5, 1), None

    step = jax.checkpoint(add, prevent_cse=False)
    total, _ = jax.lax.scan(step, jnp.zeros_like(v), np.arange(count // 2 + 1))
    return total.reshape(count * size, v.shape[-1])[:n]
