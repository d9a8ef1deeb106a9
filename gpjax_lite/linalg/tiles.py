"""A symmetric matrix stored as the square tiles of its lower triangle."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gpjax_lite.linalg.cholesky import add_diagonal
from gpjax_lite.runtime.chunking import Padding, split_rows
from gpjax_lite.runtime.tuning import tuning


class Tiling(NamedTuple):
    """`count` blocks of `size` rows. Tiles are stored column by column."""

    count: int
    size: int

    @staticmethod
    def for_rows(n: int) -> "Tiling":
        """Tiles that fit a CPU's cache, or fill a GPU, yet are few enough to loop over."""
        sizes = tuning()
        size = max(sizes.least_tile, min(n // 8, sizes.usual_tile), n // sizes.most_tiles)
        if n < 2 * size:
            return Tiling(1, n)
        count = math.ceil(n / size - 0.25)
        return Tiling(count, 8 * math.ceil(n / count / 8))

    @property
    def positions(self) -> tuple[Int[np.ndarray, " tiles"], Int[np.ndarray, " tiles"]]:
        """The block row and block column of each tile."""
        columns, rows = np.triu_indices(self.count)
        return rows, columns

    @property
    def lookup(self) -> Int[np.ndarray, "count count"]:
        """The tile that holds each block, or its transpose."""
        rows, columns = self.positions
        index = np.empty((self.count, self.count), int)
        index[rows, columns] = index[columns, rows] = np.arange(len(rows))
        return index

    def split(self, array: Array, mode: Padding = "constant", **fill: float) -> Array:
        return split_rows(array, self.count, self.size, mode, **fill)

    def build(
        self, tile: Callable[[Array | int, Array | int], Array]
    ) -> Float[Array, "tiles size size"]:
        """`tile(row, column)` for each tile. Derivatives recompute a tile rather than store it."""
        if self.count == 1:
            return tile(0, 0)[None]
        return jax.lax.map(jax.checkpoint(lambda at: tile(*at), prevent_cse=False), self.positions)

    def to_dense(self, tiles: Float[Array, "tiles size size"]) -> Float[Array, "n n"]:
        blocks = tiles[self.lookup]
        blocks = jnp.where(np.tri(self.count, dtype=bool)[..., None, None], blocks, blocks.mT)
        return blocks.swapaxes(1, 2).reshape(self.count * self.size, -1)

    def from_dense(self, matrix: Float[Array, "n n"]) -> Float[Array, "tiles size size"]:
        if self.count == 1:
            return matrix[None]
        return matrix.reshape(*self, *self).swapaxes(1, 2)[self.positions]


def add_to_tiles(tiles: Array, diagonal: Float[Array, "count size"]) -> Array:
    """`add_diagonal` for a matrix in tiles."""
    rows, columns = Tiling(*diagonal.shape).positions
    return add_diagonal(tiles, jnp.where((rows == columns)[:, None], diagonal[rows], 0))
