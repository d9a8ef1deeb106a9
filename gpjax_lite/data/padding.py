"""Round row counts up to a few sizes, so that data of many lengths share compiled code."""

import jax
import numpy as np
from jaxtyping import Int

from gpjax_lite._typing import UserArray
from gpjax_lite.data.conversion import LabelledRows
from gpjax_lite.data.dataset import Data, Points, repeat_last
from gpjax_lite.data.reading import read_data

_LEAST = 64  # Below this many rows, a fit takes milliseconds whatever the size.
_SHARED = (32, 64, 96, 128, 176, 256, 368, 512)


def round_up(rows: Int[np.ndarray, "*batch"]) -> Int[np.ndarray, "*batch"]:
    """The next padded size: a multiple of 8, and from 64 on at most an eighth more than `rows`."""
    rows = np.maximum(rows, 1)
    grain = 2 ** np.maximum(np.log2(rows).astype(int) - 3, 3)
    return -(-rows // grain) * grain


def shared_size(rows: int) -> int | None:
    """The size whose programs serve a small fit of so many rows. None for a larger one."""
    return next((size for size in _SHARED if size >= rows), None)


def padded_size(rows: int) -> int:
    """For data that are still growing: 64, 128 or 256 rows, and from there `round_up`."""
    if rows <= 256:
        rows = max(1 << max(rows - 1, 0).bit_length(), _LEAST)
    return int(round_up(np.asarray(rows)))


def pad_rows(rows: np.ndarray) -> np.ndarray:
    """Test inputs, followed by copies of the last up to `padded_size`."""
    return rows[repeat_last(len(rows), padded_size(len(rows)))]


def pad(x: UserArray, y: UserArray, y_std: UserArray | None = None) -> tuple[np.ndarray, ...]:
    """Add unobserved rows up to one of a few sizes, so that growing data share compiled code.

    The sizes are 64, 128 and 256 rows, and from there at most an eighth more than was given.

    Args:
        x: Inputs, of shape `(n,)` or `(n, d)`, or a table.
        y: Targets, of shape `(n,)`. NaN means not observed.
        y_std: The standard deviation of known noise, in the units of y: one number, or one per row.

    Returns:
        NumPy arrays `(x, y)`, or `(x, y, y_std)` if that was given. The added rows repeat the last
        input, and their y is NaN. `x` remembers the names and kinds of a table's columns.

    Raises:
        ValueError: If shapes or columns do not match, or an input is NaN or infinite.
    """
    return padded_arrays(read_data(x, y, y_std))


def padded_arrays(data: Data) -> tuple[np.ndarray, ...]:
    """`pad`, for data that have been read."""
    x, *rest = jax.tree.leaves(jax.tree.map(np.asarray, data).padded(padded_size(len(data.y))))
    return LabelledRows.of(Points(x, data.schema).in_own_units()), *rest
