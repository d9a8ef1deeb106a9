"""Round row counts up to a few sizes, so that data of many lengths share compiled code."""

from typing import Any

import numpy as np

from gpjax_lite.data import read_data

_LEAST = 64  # Below this, a fit takes milliseconds whatever the size.


def padded_size(rows: int) -> int:
    """64, 128 or 256, and from there at most an eighth more than `rows`."""
    power = 1 << max(rows - 1, 0).bit_length()
    grain = max(power, _LEAST) if power <= 256 else power // 16
    return max(-(-rows // grain), 1) * grain


def pad_rows(rows: Any, **how: Any) -> np.ndarray:
    """By default with copies of the last row, which lie within any kernel's domain."""
    widths = [(0, padded_size(len(rows)) - len(rows))] + [(0, 0)] * (np.ndim(rows) - 1)
    return np.pad(rows, widths, **how or {"mode": "edge"})


def pad(x: Any, y: Any, y_std: Any = None) -> tuple[np.ndarray, ...]:
    """Arrays `(x, y)`, and `y_std` if given, with unobserved rows added up to `padded_size`."""
    data = read_data(x, y, y_std)
    std = () if data.y_std is None else (pad_rows(data.y_std),)
    return pad_rows(data.x), pad_rows(data.y, constant_values=np.nan), *std
