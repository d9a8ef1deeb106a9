"""Round row counts up to a few sizes, so that data of many lengths share compiled code."""

from typing import Any

import jax
import numpy as np

from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_data

_LEAST = 64  # Below this, a fit takes milliseconds whatever the size.


def round_up(rows: Any) -> Any:
    """A multiple of 8, and from 64 on at most an eighth more than `rows`."""
    rows = np.maximum(rows, 1)
    grain = 2 ** np.maximum(np.log2(rows).astype(int) - 3, 3)
    return -(-rows // grain) * grain


def padded_size(rows: int) -> int:
    """For data that will grow: 64, 128 or 256, and from there `round_up`."""
    return max(1 << max(rows - 1, 0).bit_length(), _LEAST) if rows <= 256 else int(round_up(rows))


def pad_data(data: Data, size: int) -> Data:
    """Concrete data, followed by unobserved copies of the last row."""
    rows = np.minimum(np.arange(size), len(data.y) - 1)
    copied = jax.tree.map(lambda column: np.asarray(column)[rows], data)
    copied.y[len(data.y) :] = np.nan
    return copied


def pad_rows(rows: Any) -> np.ndarray:
    """With copies of the last row, which lie within any kernel's domain."""
    widths = [(0, padded_size(len(rows)) - len(rows))] + [(0, 0)] * (np.ndim(rows) - 1)
    return np.pad(rows, widths, mode="edge")


def pad(x: Any, y: Any, y_std: Any = None) -> tuple[np.ndarray, ...]:
    """Arrays `(x, y)`, and `y_std` if given, with unobserved rows added up to `padded_size`."""
    data = read_data(x, y, y_std)
    return tuple(jax.tree.leaves(pad_data(data, padded_size(len(data.y)))))
