"""Turn arrays, lists and tables into checked floating arrays."""

import datetime
import warnings
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from gpjax_lite.compilation import is_concrete

Columns = tuple[Any, ...] | None
_DAY = np.timedelta64(1, "D")
_SECONDS_PER_DAY = 86_400


class Data(eqx.Module):
    """Observations in one dtype. A NaN in `y` marks a row that takes no part."""

    x: Float[Array, "n d"]
    y: Float[Array, " n"]
    y_std: Float[Array, " n"] | None = None
    columns: Columns = eqx.field(static=True, default=None)
    dates: tuple[int, ...] = eqx.field(static=True, default=())  # the columns that held dates

    @property
    def observed(self) -> Bool[Array, " n"]:
        return ~jnp.isnan(self.y)

    @property
    def missing(self) -> Bool[np.ndarray, " n"]:
        """The rows that were not observed, of concrete data."""
        return np.isnan(np.asarray(self.y))

    @property
    def count(self) -> Float[Array, ""]:
        return self.observed.sum(dtype=self.y.dtype)

    @property
    def constant(self) -> Bool[Array, ""]:
        """Whether the observed targets are all one value."""
        return (~self.observed | (self.y == self.y[jnp.argmax(self.observed)])).all()

    @property
    def valid(self) -> Bool[Array, ""]:
        """Whether the values pass the checks that only concrete data can raise on."""
        std = 0 if self.y_std is None else jnp.where(self.observed, self.y_std, 0)
        rows = ~jnp.isinf(self.y) & jnp.isfinite(std) & (std >= 0)
        return jnp.isfinite(self.x).all() & rows.all()

    @property
    def known_noise(self) -> Float[Array, " n"]:
        """The variance that `y_std` adds to each row."""
        if self.y_std is None:
            return jnp.zeros_like(self.y)
        return jnp.where(self.observed, self.y_std, 0) ** 2

    def residual(self, mean: Float[Array, "#n"]) -> Float[Array, " n"]:
        """`y - mean`, and zero in rows that were not observed."""
        return jnp.where(self.observed, self.y - mean, 0)

    def average(self, values: Float[Array, "n ..."]) -> Float[Array, "..."]:
        """The mean over observed rows; zero if there are none."""
        return jnp.where(self.observed, values.T, 0).T.sum(0) / jnp.maximum(self.count, 1)


class Points(NamedTuple):
    """Inputs, with their column names if they came from a table."""

    x: Float[Array, "n d"]
    columns: Columns


def read_data(x: Any, y: Any, y_std: Any = None) -> Data:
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
    if len(x) == 0:  # One unobserved row spares every method a special case.
        x, y = jnp.zeros((1, x.shape[1]), dtype), jnp.full(1, np.nan, dtype)
        std = None if std is None else jnp.zeros(1, dtype)
    return Data(x, y, std, columns, dates)


def read_points(
    x: Any, name: str = "x", like: Data | Points | None = None, promote: bool = False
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


def in_order(x: Any, wanted: Columns, name: str) -> Any:
    """A table's columns, matched by name. Anything without names passes as it is."""
    columns = column_names(x)
    if not (columns and wanted) or columns == wanted:
        return x
    if missing := [column for column in wanted if column not in columns]:
        raise ValueError(
            f"{name} lacks the columns {missing}: it has {list(columns)}, and the "
            f"model's inputs are {list(wanted)}."
        )
    return x[list(wanted)]


def read_vector(values: Any, name: str, rows: int) -> Any:
    """One number per row, from shape `(rows,)` or `(rows, 1)`."""
    values = as_numbers(values, name)
    if values.shape not in ((rows,), (rows, 1)) and (values.shape, rows) != ((), 1):
        raise ValueError(
            f"{name} has shape {values.shape}, but there are {rows} input rows. "
            f"Pass one value per row, with shape ({rows},) or ({rows}, 1)."
        )
    return values.reshape(rows)


def read_std(y_std: Any, rows: int, dtype: Any, needed: Any = True) -> Any:
    """Known noise for each row, from one number or one per row."""
    std = as_numbers(y_std, "y_std")
    std = std.repeat(rows) if std.ndim == 0 else read_vector(std, "y_std", rows)
    if is_concrete(std):
        bad = needed & ~(np.isfinite(std) & (std >= 0))
        _refuse(bad, std, "y_std", "A standard deviation must be finite and at least 0.")
    return std.astype(dtype)


def read_count(count: Any, name: str = "num_samples", least: int = 0) -> int:
    if not isinstance(count, int | np.integer) or count < least:
        raise ValueError(f"{name} is {count!r}, but must be an integer of at least {least}.")
    return int(count)


def column_names(x: Any) -> Columns:
    if not hasattr(x, "columns"):
        return None
    names = tuple(x.columns)
    if len(set(names)) < len(names):
        raise ValueError(f"x has repeated column names: {list(names)}. Rename or drop them.")
    return names


def date_columns(x: Any) -> tuple[int, ...]:
    """The positions of the columns that hold dates."""
    if names := column_names(x):
        return tuple(i for i, name in enumerate(names) if date_columns(x[name]))
    if (eqx.is_array(x) and x.dtype.kind not in "MO") or not is_concrete(x):
        return ()
    row = np.atleast_1d(np.asarray(x[:1] if isinstance(x, list | tuple) else x))[:1].flat
    dated = (
        isinstance(v, datetime.date | np.datetime64) or hasattr(v, "to_timestamp") for v in row
    )
    return tuple(i for i, is_date in enumerate(dated) if is_date)


def working_dtype(*arrays: Any) -> np.dtype:
    """float32 if 64-bit mode is off or no floating array is wider; otherwise float64."""
    sizes = [a.dtype.itemsize for a in arrays if eqx.is_inexact_array(a)]
    return jax.dtypes.canonicalize_dtype(np.float32 if max(sizes, default=8) <= 4 else np.float64)


def as_numbers(values: Any, name: str) -> Any:
    """A real NumPy array, or a traced one. Dates and durations become days, gaps NaN."""
    if not is_concrete(values):
        return jnp.asarray(values)
    if columns := column_names(values):
        parts = [as_numbers(values[column], f"{name}[{column!r}]") for column in columns]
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


def _number(item: Any, name: str) -> float:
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


def as_inputs(x: Any, name: str, dtype: Any, groups: Any = None) -> Any:
    """Finite inputs of shape `(n, d)`. Rows of different `groups` may be rounded together."""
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


def _check_distinct(x: np.ndarray, converted: np.ndarray, name: str, groups: Any) -> None:
    """Speak up if rounding to the working dtype made different inputs equal."""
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


def check_alignment(x: Any, **others: Any) -> None:
    """Rows pair up by position, so pandas objects in different orders would be misread."""
    index: Any = getattr(x, "index", None)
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
