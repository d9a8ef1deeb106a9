"""Turn arrays, lists, tables and dates into arrays of real numbers."""

import datetime
from collections.abc import Hashable
from types import ModuleType

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from gpjax_lite._typing import CheckedArray, ColumnNames, Inspected, UserArray
from gpjax_lite.runtime.trees import is_concrete

_DAY = np.timedelta64(1, "D")
_SECONDS_PER_DAY = 86_400


def column_names(x: Inspected) -> ColumnNames:
    """The names of a table's columns, or None for anything that is not a table."""
    if not hasattr(x, "columns"):
        return None
    names = tuple(x.columns)
    if len(set(names)) < len(names):
        raise ValueError(f"x has repeated column names: {list(names)}. Rename or drop them.")
    return names


def date_columns(x: Inspected) -> tuple[int, ...]:
    """The positions of the columns that hold dates."""
    if names := column_names(x):
        return tuple(i for i, name in enumerate(names) if date_columns(select_columns(x, name)))
    if (eqx.is_array(x) and x.dtype.kind not in "MO") or not is_concrete(x):
        return ()
    row = np.atleast_1d(np.asarray(x[:1] if isinstance(x, list | tuple) else x))[:1].flat
    dated = (
        isinstance(v, datetime.date | np.datetime64) or hasattr(v, "to_timestamp") for v in row
    )
    return tuple(i for i, is_date in enumerate(dated) if is_date)


def working_dtype(*arrays: CheckedArray) -> np.dtype:
    """float32 if 64-bit mode is off or no floating array is wider; otherwise float64."""
    sizes = [a.dtype.itemsize for a in arrays if eqx.is_inexact_array(a)]
    return jax.dtypes.canonicalize_dtype(np.float32 if max(sizes, default=8) <= 4 else np.float64)


def array_module(*values: object) -> ModuleType:
    """NumPy if the values are concrete, since it compiles nothing, and otherwise `jax.numpy`."""
    return np if is_concrete(*values) else jnp


def as_numbers(values: Inspected, name: str) -> CheckedArray:
    """A real NumPy array, or a traced one. Dates and durations become days, gaps NaN."""
    if not is_concrete(values):
        return jnp.asarray(values)
    if columns := column_names(values):
        parts = [
            as_numbers(select_columns(values, column), f"{name}[{column!r}]") for column in columns
        ]
        floats = [part.dtype for part in parts if part.dtype.kind == "f"]
        narrow = floats and all(np.array_equal(p, p.astype("f4"), equal_nan=True) for p in parts)
        return np.stack(parts, axis=1, dtype=np.result_type(*floats) if narrow else None)
    if np.ma.isMaskedArray(values):
        return np.where(np.ma.getmaskarray(values), np.nan, as_numbers(values.data, name))
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} has rows of unequal length. Pass a rectangular array.") from error
    if array.dtype.kind in "mM":
        return _days(array)
    if array.dtype.kind in "OUS":
        return np.array([_number(item, name) for item in array.flat], float).reshape(array.shape)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} is complex. Model its real and imaginary parts separately.")
    return array


def _days(times: np.ndarray) -> np.ndarray:
    if times.dtype.kind == "M":
        times = times - np.datetime64("1970-01-01")
    elif np.datetime_data(times.dtype)[0] in "YM":  # Their average Gregorian length.
        times = times.astype("timedelta64[s]")
    return times / _DAY


def _number(item: Inspected, name: str) -> float:
    """One entry of an array that holds Python objects."""
    if item is None or type(item).__name__ in ("NAType", "NaTType"):
        return np.nan
    if hasattr(item, "to_timestamp"):  # A pandas period stands for its start.
        item = item.to_timestamp()
    if isinstance(item, datetime.datetime):
        return item.replace(tzinfo=item.tzinfo or datetime.UTC).timestamp() / _SECONDS_PER_DAY
    if isinstance(item, datetime.timedelta):
        return item.total_seconds() / _SECONDS_PER_DAY
    if isinstance(item, datetime.date):
        item = np.datetime64(item)
    if isinstance(item, np.datetime64 | np.timedelta64):
        return float(_days(np.asarray(item)))
    if isinstance(item, str | bytes) or not hasattr(item, "__float__"):
        found = f"the text {str(item)!r}" if isinstance(item, str) else f"a {type(item).__name__}"
        raise TypeError(
            f"{name} holds {found}, where numbers or dates are needed. Parse it, as with "
            "pandas.to_datetime, or number categories by np.unique(values, return_inverse=True)[1]."
        )
    return float(item)


def select_columns(table: Inspected, names: Hashable | list[Hashable]) -> UserArray:
    """One column, or a table of several, from anything that has `column_names`."""
    return table[names]
