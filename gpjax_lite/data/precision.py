"""Choose the dtype of a computation, and bring data to it without losing their signal.

A batch passes `groups`, which says for each row, in rising order, which dataset it belongs to.
"""

from collections.abc import Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from gpjax_lite._typing import CheckedArray
from gpjax_lite.runtime.errors import warn
from gpjax_lite.runtime.trees import is_concrete

_SMALL_INTEGER = 2**20  # Below this, float32 also resolves the points between integers.
_BLUR = 0.02  # the share of the distance between neighbouring inputs that rounding may change
_TARGET_BLUR = 4e-3  # the share of the targets' range by which it may move them
# In multiples of a column's range: the offset that is worth subtracting, and that which has to be.
_USEFUL_OFFSET, _HARMFUL_OFFSET = 4, 16

Groups = np.ndarray | None


def widest_dtype(*arrays: CheckedArray) -> np.dtype:
    """float32 if some array is floating, none is wider, and no integer needs more; else float64."""
    arrays = tuple(filter(eqx.is_array, arrays))
    sizes = [a.dtype.itemsize for a in arrays if eqx.is_inexact_array(a)]
    if max(sizes, default=8) > 4 or any(map(_has_large_integers, arrays)):
        return np.dtype(np.float64)
    return np.dtype(np.float32)


def working_dtype(*arrays: CheckedArray) -> np.dtype:
    """`widest_dtype`, or float32 if JAX's 64-bit mode is off."""
    return jax.dtypes.canonicalize_dtype(widest_dtype(*arrays))


def _has_large_integers(array: CheckedArray) -> bool:
    if array.dtype.kind not in "iu" or array.dtype.itemsize < 4:
        return False
    return not is_concrete(array) or bool(np.abs(array).max(initial=0) >= _SMALL_INTEGER)


class _Rounding(NamedTuple):
    """What a dtype does to one column, in each group of rows."""

    offset: np.ndarray  # the largest magnitude over the range
    blurred: np.ndarray  # whether its steps are too long for the distances between neighbours
    merged: np.ndarray  # whether it makes different values equal

    @staticmethod
    def of(column: np.ndarray, dtype: DTypeLike, groups: Groups) -> "_Rounding":
        order = np.argsort(column) if groups is None else np.lexsort((column, groups))
        groups = np.zeros(len(column), int) if groups is None else groups
        column, rounded = column[order], column[order].astype(dtype)
        gaps = np.diff(column).astype(float)
        kept = (gaps > 0) & (np.diff(groups) == 0)
        gaps, owner, size = gaps[kept], groups[1:][kept], np.abs(rounded[1:][kept])
        count, span, largest, blur, merged = np.zeros((5, groups[-1] + 1))
        np.maximum.at(largest, owner, size)
        change = np.minimum(np.spacing(size) / 3 / gaps, 1)  # of a distance, on average
        parts = (count, 1.0), (span, gaps), (blur, change), (merged, np.diff(rounded)[kept] == 0)
        for total, terms in parts:
            np.add.at(total, owner, terms)
        return _Rounding(largest / np.where(span > 0, span, 1), blur > _BLUR * count, merged > 0)


def _narrowed(x: np.ndarray, dtype: DTypeLike) -> Iterator[tuple[int, np.ndarray]]:
    """The columns, by position, if `dtype` may have fewer digits than they do."""
    if len(x) > 1 and np.dtype(dtype) == np.float32 and x.dtype != np.float32 and x.itemsize >= 4:
        yield from enumerate(x.T)


def choose_origins(x: np.ndarray, dtype: DTypeLike, groups: Groups = None) -> tuple[float, ...]:
    """What to subtract from each column so that `dtype` resolves it. Empty if nothing is needed."""
    origins = [0.0] * x.shape[1]
    for i, column in _narrowed(x, dtype):
        low, high = float(column.min()), float(column.max())
        if max(-low, high) > _USEFUL_OFFSET * (high - low):
            found = _Rounding.of(column, dtype, groups)
            if (found.blurred | found.merged).any():
                origins[i] = float(np.float32((low + high) / 2))
    return tuple(origins) if any(origins) else ()


def check_inputs_survive(
    x: np.ndarray, dtype: DTypeLike, name: str, groups: Groups = None, spacing: bool = True
) -> None:
    """Raise if an offset makes `dtype` merge inputs or blur their `spacing`; else warn of it."""
    for i, column in _narrowed(x, dtype):
        if np.array_equal(column.astype(dtype), column):
            continue
        found = _Rounding.of(column, dtype, groups)
        if not (lost := found.merged | (found.blurred & spacing)).any():
            continue
        harm = "merges distinct values" if found.merged.any() else "blurs the spacing"
        message = f"Converting {name} to {np.dtype(dtype)} {harm} in column {i}"
        if (lost & (found.offset > _HARMFUL_OFFSET)).any():
            raise ValueError(
                f"{message}. Subtract an offset, such as its first value, or work in float64."
            )
        warn(f"{message}, where they are very close. Work in float64 if that matters.")


def traced_cast(x: Array, dtype: DTypeLike) -> Array:
    """Traced inputs in `dtype`. No error can be raised, so integers that it blurs become NaN."""
    rounded = x.astype(dtype)
    if np.dtype(dtype) != np.float32 or not _has_large_integers(x) or len(x) < 2:
        return rounded
    error = abs(rounded.astype(x.dtype) - x).max(0).astype(dtype)
    blurred = error * len(x) > _BLUR * (x.max(0) - x.min(0))
    return jnp.where(blurred[None] & (x.max(0) > x.min(0))[None], np.nan, rounded)


def check_targets_survive(y: np.ndarray, dtype: DTypeLike, groups: Groups = None) -> None:
    """Raise if an offset makes `dtype` hide how the targets vary."""
    if y.dtype == dtype or y.dtype.itemsize < 4:
        return
    kept = np.isfinite(y)
    y, groups = y[kept], np.zeros(kept.sum(), int) if groups is None else groups[kept]
    if np.array_equal(y.astype(dtype), y):
        return
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    low, high = (end.reduceat(y, starts) for end in (np.minimum, np.maximum))
    span, size = (high - low).astype(float), np.abs(high).astype(float)
    varies = span > (1e-12 * size if y.dtype.kind == "f" else 0)
    lost = varies & (size * np.finfo(dtype).eps / 2 > _TARGET_BLUR * span)
    if lost.any():
        raise ValueError(
            f"y varies by {span[lost][0]:.3g} around {high[lost][0]:.9g}, which {np.dtype(dtype)} "
            "cannot resolve. Subtract that offset from it, or work in float64."
        )


def require_float64_resolves(ticks: np.ndarray, name: str) -> None:
    """Refuse integers or times that lie so close, for their size, that float64 blurs them."""
    if ticks.dtype.itemsize < 8 or ticks.ndim not in (1, 2) or len(ticks) < 2:
        return
    for column in ticks.reshape(len(ticks), -1).T:
        if column.dtype.kind in "mM":
            column = column[~np.isnat(column)].astype(np.int64)
        low, high = (int(column.min()), int(column.max())) if len(column) else (0, 0)
        step = max(-low, high) * np.finfo(float).eps
        if step * len(column) > _BLUR * (high - low) and _Rounding.of(column, float, None).blurred:
            raise ValueError(
                f"{name} has values that are too close, for their size, for float64 to tell apart. "
                "Subtract the first from them all, here and in new inputs."
            )
