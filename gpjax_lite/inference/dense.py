"""The covariance of the training rows as a dense matrix, for `Exact` and `Laplace`."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from gpjax_lite._typing import Matrix, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.linalg.cholesky import add_diagonal
from gpjax_lite.linalg.tiled_logpdf import Tiles
from gpjax_lite.linalg.tiles import Tiling
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.kernels.warped import unwarped


def mask_unobserved(
    covariance: Matrix, rows: Bool[Array, " n"], columns: Bool[Array, " m"]
) -> Matrix:
    return jnp.where(rows[:, None] & columns[None], covariance, 0)


def covariance_tiles(kernel: AbstractKernel, data: Data, diagonal: Vector, fill: float) -> Tiles:
    """The kernel's matrix plus `diagonal`. Unobserved rows have only `fill`, on the diagonal."""
    kernel, x = unwarped(kernel, data.x)
    tiling = Tiling.for_rows(len(x))
    x, observed = tiling.split(x, mode="edge"), tiling.split(data.observed)
    diagonal = jnp.where(observed, tiling.split(diagonal), fill)

    def tile(i: Array | int, j: Array | int) -> Matrix:
        covariance = mask_unobserved(kernel.evaluate_block(x[i], x[j]), observed[i], observed[j])
        return add_diagonal(covariance, jnp.where(i == j, diagonal[i], 0))

    return tiling.build(tile)
