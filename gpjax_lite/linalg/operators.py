"""Matrices that are known by their products with a few columns."""

import abc
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gpjax_lite._typing import Matrix
from gpjax_lite.linalg.products import matmul
from gpjax_lite.runtime.chunking import rows_at_once, split_rows
from gpjax_lite.runtime.tuning import tuning


class AbstractOperator(eqx.Module):
    """A matrix M."""

    @abc.abstractmethod
    def times(self, v: Matrix) -> Matrix:
        """`M v`."""

    def transposed(self, v: Matrix) -> Matrix:
        """`Mᵀ v`. The default is for a symmetric matrix."""
        return self.times(v)


class Diagonal(AbstractOperator):
    entries: Float[Array, " n"]

    def times(self, v: Matrix) -> Matrix:
        return self.entries[:, None] * v


class Dense(AbstractOperator):
    matrix: Float[Array, "n m"]

    def times(self, v: Matrix) -> Matrix:
        return matmul(self.matrix, v)

    def transposed(self, v: Matrix) -> Matrix:
        return matmul(v.T, self.matrix).T


class Chain(AbstractOperator):
    """`outer @ inner`."""

    outer: AbstractOperator
    inner: AbstractOperator

    def times(self, v: Matrix) -> Matrix:
        return self.outer.times(self.inner.times(v))

    def transposed(self, v: Matrix) -> Matrix:
        return self.inner.transposed(self.outer.transposed(v))


class NormalMatrix(AbstractOperator):
    """`rootᵀ @ root`."""

    root: AbstractOperator

    def times(self, v: Matrix) -> Matrix:
        return self.root.transposed(self.root.times(v))


class Sparse(AbstractOperator):
    """A matrix with the same few entries in each row, listed down each column of the fields."""

    indices: Int[Array, "few n"]
    entries: Float[Array, "few n"]
    width: int = eqx.field(static=True)

    def times(self, v: Matrix) -> Matrix:
        def add(total: Array, indices: Array, entries: Array) -> Array:
            return total + (entries[..., None] * jnp.take(v, indices, axis=0, mode="clip")).sum(0)

        return self._fold(add, jnp.zeros((self.indices.shape[1], v.shape[1]), v.dtype))

    def transposed(self, v: Matrix) -> Matrix:
        def add(total: Array, indices: Array, entries: Array) -> Array:
            return total.at[indices].add(entries[..., None] * v[None], mode="promise_in_bounds")

        return self._fold(add, jnp.zeros((self.width, v.shape[1]), v.dtype))

    def _fold(self, add: Callable[[Array, Array, Array], Array], total: Array) -> Array:
        """`add` each row's entries in groups: large ones on a GPU, where a pass costs a launch."""
        few, n = self.indices.shape
        count = math.ceil(
            few / min(tuning().sparse_group, rows_at_once(n * total.shape[1], least=1))
        )
        groups = [
            split_rows(v, count, math.ceil(few / count)) for v in (self.indices, self.entries)
        ]
        step = jax.checkpoint(lambda total, part: (add(total, *part), None), prevent_cse=False)
        return jax.lax.scan(step, total, groups)[0]
