"""Matrices that are known by their products with a few columns."""

import abc
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gpjax_lite._typing import Matrix
from gpjax_lite.linalg.products import matmul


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
            return total + entries[:, None] * jnp.take(v, indices, axis=0, mode="clip")

        return self._fold(add, jnp.zeros((self.indices.shape[1], v.shape[1]), v.dtype))

    def transposed(self, v: Matrix) -> Matrix:
        def add(total: Array, indices: Array, entries: Array) -> Array:
            return total.at[indices].add(entries[:, None] * v, mode="promise_in_bounds")

        return self._fold(add, jnp.zeros((self.width, v.shape[1]), v.dtype))

    def _fold(self, add: Callable[[Array, Array, Array], Array], total: Array) -> Array:
        step = jax.checkpoint(lambda total, part: (add(total, *part), None), prevent_cse=False)
        return jax.lax.scan(step, total, (self.indices, self.entries))[0]
