"""Whether a grid is fine enough for the kernel, and for the data."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gpjax_lite._typing import Inputs, Scalar, Vector
from gpjax_lite.inference.matrix_free.grid import Lattice
from gpjax_lite.model.kernels.base import AbstractKernel

CHECKED = 256  # the number of random rows that both tests look at
MOST_LOST = 0.1  # the share of a variance that the grid may lose
_STANDARD_ERRORS = 5  # by which the residuals' covariance must differ from zero

Observed = Bool[Array, " n"]


def prior_lost(
    lattice: Lattice, kernel: AbstractKernel, x: Inputs, noise: Vector, observed: Observed
) -> Scalar:
    """The share of the prior variance that interpolation loses, beyond the noise."""
    exact = kernel.evaluate_diagonal(x)
    return jnp.mean((exact - lattice.evaluate_diagonal(kernel, x) - noise) / exact, where=observed)


def signal_lost(lattice: Lattice, x: Inputs, residual: Vector, observed: Observed) -> Scalar:
    """The variance of what the residuals show between the nodes, or 0 if it could be chance.

    A fit on a coarse grid explains that signal as noise, and chooses a lengthscale that the grid
    can follow, so `prior_lost` misses it. Unlike noise, it is shared by rows a small part of a
    cell apart. Unlike the residuals of too smooth a kernel, it is not shared from cell to cell.
    """
    cells: Float[Array, "n n"] = jnp.abs((x[:, None] - x[None]) / lattice.step[None, None]).max(-1)
    cells = jnp.where(observed[:, None] & observed[None] & (cells > 0), cells, jnp.inf)
    close, apart = cells.min(1) < 1 / 4, (cells > 1 / 2) & (cells < 2)
    nearest = jnp.where(close, residual * residual[cells.argmin(1)], 0)
    across = jnp.where(apart, residual[:, None] * residual[None], 0).sum()
    across = jnp.maximum(across, 0) / jnp.maximum(apart.sum(dtype=x.dtype), 1)
    lost = nearest.sum() / jnp.maximum(close.sum(dtype=x.dtype), 1) - across
    return jnp.where(nearest.sum() > _STANDARD_ERRORS * jnp.linalg.norm(nearest), lost, 0)
