"""Finite differences of a kernel's draws, which measure how smooth they are."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite._typing import Inputs
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.model.kernels.base import AbstractKernel

_POINTS = 8  # at which differences are taken
_STEPS = 96  # doublings of the step, from the least that the inputs resolve
_STENCILS = np.array([[-1.0, 1.0, 0.0], [1.0, -2.0, 1.0]])


class Differences(NamedTuple):
    """First and second differences along each column, at the least step above rounding error."""

    step: Float[Array, "d 2"]  # NaN if there is none: draws are flat or straight in that column
    mean_square: Float[Array, "d 2"]
    slope: Float[Array, "d 2"]  # of the log mean square against the log step


def spaced[T: (Array, np.ndarray)](x: T) -> T:
    """A few rows from all over `x`."""
    return x[np.linspace(0, len(x) - 1, _POINTS).round().astype(int)]


def differences(kernel: AbstractKernel, x: Inputs) -> Differences:
    """The mean squared forward differences of draws at `x`, worked out from the kernel."""
    eps, stencils = epsilon(x.dtype), _STENCILS.astype(x.dtype)

    def along(direction: Array) -> Differences:
        size = jnp.abs(x @ direction).max()
        power = jnp.frexp(jnp.where(size > 0, size, 1) * eps**0.75)[1]
        steps = jnp.ldexp(jnp.ones(_STEPS, x.dtype), power + np.arange(_STEPS, dtype="i4"))

        def moments(step: Array) -> tuple[Array, Array]:
            offsets = step * jnp.outer(np.arange(3, dtype=x.dtype), direction)
            blocks = jax.vmap(
                lambda p: kernel.evaluate_block(p[None] + offsets, p[None] + offsets)
            )(x)
            squares = jnp.einsum("oi,nij,oj->no", stencils, blocks, stencils)
            return squares.mean(0), eps**0.6 * jnp.abs(blocks).mean()

        squares, least = jax.lax.map(moments, steps)
        resolved = squares[1:-1] > least[1:-1, None]
        k, orders = jnp.argmax(resolved, axis=0) + 1, np.arange(2)
        before, found, after = (squares[k + shift, orders] for shift in (-1, 0, 1))
        # A sudden jump from zero marks a categorical column, where smoothness has no meaning.
        varies = resolved.any(0) & (before > found / 1000)
        slope = jnp.where(varies, jnp.log2(after / found), jnp.array([2, 4], x.dtype))
        return Differences(jnp.where(varies, steps[k], jnp.nan), found, slope)

    return jax.lax.map(along, jnp.eye(x.shape[1], dtype=x.dtype))
