"""Check users' data, and bring it to one shape and dtype."""

import warnings
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gpjax_lite._typing import CheckedArray, ColumnNames, Inspected, UserArray
from gpjax_lite.data.conversion import (
    as_numbers,
    column_names,
    date_columns,
    select_columns,
    working_dtype,
)
from gpjax_lite.data.dataset import Data, Points
from gpjax_lite.runtime.trees import is_concrete


def read_data(x: UserArray, y: UserArray, y_std: UserArray | None = None) -> Data:
    """Check training data and bring it to one dtype."""
    columns, dates = column_names(x), date_columns(x)
    check_alignment(x, y=y, y_std=y_std)
    x, y = as_numbers(x, "x"), as_numbers(y, "y")
    std = None if y_std is None else as_numbers(y_std, "y_std")
    dtype = working_dtype(x, y, std if getattr(std, "ndim", 0) else None)
    x = as_inputs(x, "x", dtype)
    y = read_vector(y, "y", len(x)).astype(dtype)
    if is_concrete(y):
        _refuse(np.isinf(y), y, "y", "Use NaN for a value that was not observed.")
    if std is not None:
        std = read_std(std, len(x), dtype, needed=~np.isnan(y) if is_concrete(y) else False)
    if len(x) == 0:  # With one unobserved row, no method needs a special case for empty data.
        x, y = jnp.zeros((1, x.shape[1]), dtype), jnp.full(1, np.nan, dtype)
        std = None if std is None else jnp.zeros(1, dtype)
    return Data(x, y, std, columns, dates)


def read_points(
    x: UserArray, name: str = "x", like: Data | Points | None = None, promote: bool = False
) -> Points:
    """Check inputs. With `like`, match its columns and take its dtype, or the wider of the two."""
    columns = column_names(x)
    if like is None:
        x = as_numbers(x, name)
        return Points(as_inputs(x, name, working_dtype(x)), columns)
    x = as_numbers(in_order(x, like.columns, name), name)
    dtype = working_dtype(like.x, x) if promote else like.x.dtype
    points, width = as_inputs(x, name, dtype), like.x.shape[-1]
    if points.shape[1] != width:
        raise ValueError(
            f"{name} has shape {x.shape}, which does not match inputs of shape {like.x.shape}. "
            f"Pass one row per point, with shape (m, {width})."
        )
    return Points(points, like.columns)


def column_positions(wanted: Sequence[Hashable], found: Sequence[Hashable], name: str) -> list[int]:
    """Where each wanted column is among those found in the argument called `name`."""
    if missing := [column for column in wanted if column not in found]:
        raise ValueError(
            f"{name} lacks the columns {missing}: it has {list(found)}, and the "
            f"model's inputs are {list(wanted)}."
        )
    return [found.index(column) for column in wanted]


def in_order(x: UserArray, wanted: ColumnNames, name: str) -> UserArray:
    """A table's columns, matched by name. Anything without names passes as it is."""
    columns = column_names(x)
    if not (columns and wanted) or columns == wanted:
        return x
    return select_columns(x, [columns[i] for i in column_positions(wanted, columns, name)])


def read_vector(values: UserArray, name: str, rows: int) -> CheckedArray:
    """One number per row, from shape `(rows,)` or `(rows, 1)`."""
    values = as_numbers(values, name)
    if values.shape not in ((rows,), (rows, 1)) and (values.shape, rows) != ((), 1):
        raise ValueError(
            f"{name} has shape {values.shape}, but there are {rows} input rows. "
            f"Pass one value per row, with shape ({rows},) or ({rows}, 1)."
        )
    return values.reshape(rows)


def read_std(
    y_std: UserArray | None, rows: int, dtype: DTypeLike, needed: np.ndarray | bool = True
) -> CheckedArray:
    """Known noise for each row, from one number or one per row. The `needed` rows are checked."""
    std = as_numbers(y_std, "y_std")
    std = std.repeat(rows) if std.ndim == 0 else read_vector(std, "y_std", rows)
    if is_concrete(std):
        bad = needed & ~(np.isfinite(std) & (std >= 0))
        _refuse(bad, std, "y_std", "A standard deviation must be finite and at least 0.")
    return std.astype(dtype)


def read_count(count: object, name: str = "num_samples", least: int = 0) -> int:
    if not isinstance(count, int | np.integer) or count < least:
        raise ValueError(f"{name} is {count!r}, but must be an integer of at least {least}.")
    return int(count)


def as_inputs(
    x: CheckedArray, name: str, dtype: DTypeLike, groups: np.ndarray | None = None
) -> CheckedArray:
    """Finite inputs of shape `(n, d)`. Rounding may only merge rows of different `groups`."""
    if x.ndim > 2 or (x.ndim == 2 and x.shape[1] == 0):
        raise ValueError(f"{name} has shape {x.shape}. Pass shape (n,) or (n, d), with d > 0.")
    x = x if x.ndim == 2 else x.reshape(-1, 1)
    if not is_concrete(x):
        return x.astype(dtype)
    _refuse(~np.isfinite(x), x, name, "Inputs cannot be NaN, NaT or infinite: drop or fill them.")
    converted = x.astype(dtype)
    if x.dtype != dtype and not (x.dtype.kind == "f" and x.dtype.itemsize < converted.itemsize):
        _check_distinct(x, converted, name, groups)
    return converted


def _check_distinct(
    x: np.ndarray, converted: np.ndarray, name: str, groups: np.ndarray | None
) -> None:
    """Warn or raise if rounding to the working dtype made different inputs equal."""
    if np.array_equal(converted.astype(x.dtype), x):
        return
    for index, (exact, rounded) in enumerate(zip(x.T, converted.T, strict=True)):
        order = np.lexsort((exact,) if groups is None else (exact, groups))
        merged = (np.diff(rounded[order]) == 0) & (np.diff(exact[order]) != 0)
        if not (merged if groups is None else merged & (np.diff(groups[order]) == 0)).any():
            continue
        message = f"Converting {name} to {converted.dtype} merges distinct values in column {index}"
        if np.abs(rounded).max() > 16 * float(np.ptp(exact)):
            raise ValueError(
                f"{message}. Subtract an offset such as {exact.min()} from it, or work in float64."
            )
        warnings.warn(f"{message}; they differ only by rounding.", stacklevel=5)


def check_alignment(x: UserArray, **others: UserArray | None) -> None:
    """Rows pair up by position, so pandas objects in different orders would be misread."""
    index: Inspected = getattr(x, "index", None)
    for name, other in others.items():
        theirs = getattr(other, "index", None)
        comparable = hasattr(index, "isin") and hasattr(theirs, "isin")
        if comparable and not index.equals(theirs) and set(index) == set(theirs):
            raise ValueError(
                f"x and {name} have the same index in different orders. "
                f"Pass {name}.loc[x.index], or {name}.to_numpy() to pair rows by position."
            )


def _refuse(bad: np.ndarray, values: np.ndarray, name: str, advice: str) -> None:
    if bad.any():
        first = tuple(np.argwhere(bad)[0])
        raise ValueError(
            f"{name} has {values[first]} in row {first[0]} ({bad.sum()} bad in all). {advice}"
        )
