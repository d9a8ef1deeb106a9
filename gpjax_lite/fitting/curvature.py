"""The L-BFGS estimate of an inverse Hessian, in the compact form of Byrd, Nocedal and Schnabel.

It gives the directions of the usual two-loop recursion in a few small products, with no loop. That
compiles sooner, and spares a GPU some hundred launches in each step.

References:
    Byrd, Nocedal and Schnabel (1994), "Representations of quasi-Newton matrices and their use in
        limited memory methods".
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gpjax_lite._typing import Matrix, Scalar, Vector


class InverseHessian(NamedTuple):
    """The last few steps s and changes of gradient y, each in turn overwriting the oldest."""

    steps: Float[Array, "memory p"]
    changes: Float[Array, "memory p"]
    # The inverse of the triangular matrix that holds `sᵢ · yⱼ` wherever i is no later than j.
    inverse: Float[Array, "memory memory"]
    scale: Scalar  # of the identity that the pairs correct
    pairs: Int[Array, ""]  # how many have been seen
    guess: Matrix | None = None  # If given, it replaces the identity.

    @staticmethod
    def empty(z: Vector, guess: Matrix | None = None) -> "InverseHessian":
        memory = min(max(2 * len(z), 8), 24)
        vectors, square = (jnp.zeros((memory, size), z.dtype) for size in (len(z), memory))
        return InverseHessian(
            vectors, vectors, square, jnp.ones((), z.dtype), jnp.zeros((), int), guess
        )

    def updated(self, step: Vector, change: Vector) -> "InverseHessian":
        """With one more pair. The inverse loses its oldest row and column, and gains a column."""
        slot = jnp.arange(len(self.steps)) == self.pairs % len(self.steps)
        curvature, size = (step * change).sum(), (change * self._initial(change)).sum()
        weight = jnp.where(curvature == 0, 0, 1 / curvature)
        kept = jnp.where(slot[:, None] | slot[None], 0, self.inverse)
        column = weight * jnp.where(slot, 1, -_times(kept, _times(self.steps, change)))
        return InverseHessian(
            jnp.where(slot[:, None], step[None], self.steps),
            jnp.where(slot[:, None], change[None], self.changes),
            jnp.where(slot[None], column[:, None], kept),
            jnp.where(size > 0, curvature / size, 1),
            self.pairs + 1,
            self.guess,
        )

    def times(self, gradient: Vector) -> Vector:
        """The estimate times a gradient. Without a pair or a guess, its length is at most 1."""
        scale = jnp.where(self.pairs > 0, self.scale, jnp.minimum(1, 1 / jnp.linalg.norm(gradient)))
        scale = scale if self.guess is None else self.scale
        alpha = _times(self.inverse, _times(self.steps, gradient))
        plain = scale * self._initial(gradient - _times(self.changes.T, alpha))
        excess = (self.steps * self.changes).sum(1) * alpha - _times(self.changes, plain)
        return plain + _times(self.steps.T, _times(self.inverse.T, excess))

    def _initial(self, vector: Vector) -> Vector:
        return vector if self.guess is None else _times(self.guess, vector)


def _times(matrix: Matrix, vector: Vector) -> Vector:
    """A product that fuses with its neighbours, where `matmul` would be a call of its own."""
    return (matrix * vector[None]).sum(1)
