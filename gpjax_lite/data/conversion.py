"""Turn arrays, lists, tables and dates into arrays of real numbers."""

import datetime
import re
from types import ModuleType
from typing import SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np

from gpjax_lite._typing import CheckedArray, ColumnNames, Inspected
from gpjax_lite.data.categories import (
    are_own_codes,
    is_declared_category,
    is_missing,
    is_unparsed,
    read_categories,
    refuse_unparsed,
)
from gpjax_lite.data.dataset import Points
from gpjax_lite.data.precision import require_float64_resolves, widest_dtype
from gpjax_lite.data.schema import Kind, Levels, Schema, column_positions
from gpjax_lite.data.tables import column_names, named_columns
from gpjax_lite.runtime.trees import is_concrete

_DAY = np.timedelta64(1, "D")
_SECONDS_PER_DAY = 86_400


class LabelledRows(np.ndarray):
    """An array of inputs that remembers its table's columns, also in a selection of its rows."""

    schema = Schema()

    def __getitem__(self, rows: Inspected) -> Inspected:
        chosen = super().__getitem__(rows)
        columns = rows[1:] if isinstance(rows, tuple) else ()
        whole = all(isinstance(part, slice) and part == slice(None) for part in columns)
        if whole and np.ndim(chosen) == self.ndim == 2:
            vars(chosen).update(vars(self))
        return chosen

    def copy(self, order: Inspected = "C") -> Inspected:
        return LabelledRows.of(Points(np.array(self, order=order), self.schema))

    def __deepcopy__(self, memo: Inspected) -> Inspected:
        return self.copy()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Inspected:
        return LabelledRows.of, (Points(np.asarray(self), self.schema),)

    @staticmethod
    def of(points: Points) -> CheckedArray:
        """The inputs of `points`: a plain array if there is nothing to remember."""
        if points.schema == Schema() or not is_concrete(points.x):
            return points.x
        rows = np.asarray(points.x).view(LabelledRows)
        rows.schema = points.schema
        return rows


def array_module(*values: object) -> ModuleType:
    """NumPy if the values are concrete, since it compiles nothing, and otherwise `jax.numpy`."""
    return np if is_concrete(*values) else jnp


def as_numbers(values: Inspected, name: str) -> CheckedArray:
    """A real NumPy array, or a traced one. Dates and durations become days, gaps NaN."""
    if not column_names(values):
        return _convert(values, name)[0]
    numbers, schema = as_points(values, name)
    for column, levels in schema.levels:
        if not are_own_codes(levels):
            raise TypeError(f"{schema.label(name, column)} holds text. Pass numbers.")
    return numbers


def as_points(x: Inspected, name: str, wanted: ColumnNames = None) -> Points:
    """Inputs in any form, with shape `(n, d)`, in their own precision and with values unchecked.

    If they have named columns, the `wanted` ones are taken, in that order.
    """
    if isinstance(x, LabelledRows):
        x = Points(np.asarray(x), x.schema)
    if isinstance(x, Points):
        return x.in_own_units().selected(wanted, name)
    own = getattr(x, "name", None)
    if wanted and len(wanted) == 1 and isinstance(own, str) and own:  # a series
        column_positions(wanted, [own], name)
    if not (columns := named_columns(x, name)):
        values, kinds = _convert(x, name, are_inputs=True)
        if values.ndim > 2 or (values.ndim == 2 and values.shape[1] == 0):
            raise ValueError(
                f"{name} has shape {values.shape}. Pass shape (n,) or (n, d), with d > 0."
            )
        return Points(values if values.ndim == 2 else values.reshape(-1, 1), Schema.of(kinds))
    names = wanted or tuple(columns)
    column_positions(names, tuple(columns), name)
    parts, kinds = zip(*(_column(columns[c], f"{name}[{c!r}]") for c in names), strict=True)
    for column, levels in zip(names, kinds, strict=True):
        if not (wanted or isinstance(levels, Kind) or is_declared_category(columns[column])):
            refuse_unparsed(levels, f"{name}[{column!r}]")
    if len(shapes := {part.shape for part in parts}) > 1 or parts[0].ndim > 1:
        raise ValueError(f"{name} has columns of shapes {shapes}. Give each one value per row.")
    stacked = array_module(parts).stack([p.ravel() for p in parts], 1, dtype=widest_dtype(*parts))
    return Points(stacked, Schema.of(kinds, names))


def _column(values: Inspected, name: str) -> tuple[CheckedArray, Kind | Levels]:
    if not isinstance(values, jax.Array) and (categories := read_categories(values)):
        return categories
    numbers, kinds = _convert(values, name, are_inputs=True)
    return numbers, (*kinds, Kind.NUMBER)[0]


def has_time_zone(column: Inspected) -> bool:
    """Whether a column of pandas, polars or Arrow has a type of dates with a zone."""
    kind = getattr(column, "dtype", None) or getattr(column, "type", None)
    return (getattr(kind, "tz", None) or getattr(kind, "time_zone", None)) is not None


def _convert(
    values: Inspected, name: str, are_inputs: bool = False
) -> tuple[CheckedArray, list[Kind]]:
    """The numbers, and the kind of each column. A list without kinds stands for plain numbers."""
    if not is_concrete(values):
        return jnp.asarray(values), []
    if np.ma.isMaskedArray(values):
        numbers, kinds = _convert(values.data, name, are_inputs)
        return np.where(np.ma.getmaskarray(values), np.nan, numbers), kinds
    zoned = not isinstance(values, np.ndarray) and has_time_zone(values)
    try:  # Without a dtype, pandas would make an object of each date that has a zone.
        utc = getattr(getattr(values, "dtype", None), "base", None) if zoned else None
        array = np.asarray(values, utc)
    except ValueError as error:
        raise ValueError(f"{name} has rows of unequal length. Pass a rectangular array.") from error
    if array.dtype.kind == "c":
        raise TypeError(f"{name} is complex. Model its real and imaginary parts separately.")
    if array.dtype.kind in "OUS":
        return _convert_objects(array, name, are_inputs)
    if are_inputs and array.dtype.kind in "mMiu":
        require_float64_resolves(array, name)
    if array.dtype.kind not in "mM":
        return array, []
    kind = Kind.DURATION if array.dtype.kind == "m" else Kind.ZONED if zoned else Kind.DATE
    return _days(array), [kind] * (array.shape[-1] if array.ndim > 1 else 1)


def _convert_objects(
    array: np.ndarray, name: str, are_inputs: bool
) -> tuple[np.ndarray, list[Kind]]:
    pairs = [_number(item, name) for item in array.flat]
    width, kinds = array.shape[-1] if array.ndim > 1 else 1, []
    for column in range(width if are_inputs else 0):
        found = sorted({kind for _, kind in pairs[column::width] if kind}) or [Kind.NUMBER]
        if len(found) > 1:
            raise ValueError(f"{name} mixes {' and '.join(found)} in one column. Use one kind.")
        kinds += found
    return np.array([number for number, _ in pairs], float).reshape(array.shape), kinds


def _days(times: np.ndarray) -> np.ndarray:
    if times.dtype.kind == "M":
        times = times - np.datetime64("1970-01-01")
    elif np.datetime_data(times.dtype)[0] in "YM":  # Their average Gregorian length.
        times = times.astype("timedelta64[s]")
    return times / _DAY


def _number(item: Inspected, name: str) -> tuple[float, Kind | None]:
    """One entry of an array that holds Python objects, and its kind unless it is missing."""
    if is_missing(item):
        return np.nan, None
    if hasattr(item, "to_timestamp"):  # A pandas period stands for its start.
        item = item.to_timestamp()
    if isinstance(item, datetime.datetime):
        seconds = item.replace(tzinfo=item.tzinfo or datetime.UTC).timestamp()
        return seconds / _SECONDS_PER_DAY, Kind.ZONED if item.tzinfo else Kind.DATE
    if isinstance(item, datetime.timedelta):
        return item.total_seconds() / _SECONDS_PER_DAY, Kind.DURATION
    if isinstance(item, datetime.date):
        item = np.datetime64(item)
    if isinstance(item, np.datetime64 | np.timedelta64):
        kind = Kind.DATE if isinstance(item, np.datetime64) else Kind.DURATION
        return float(_days(np.asarray(item))), kind
    if isinstance(item, str | bytes) or not hasattr(item, "__float__"):
        found = f"the text {str(item)!r}" if isinstance(item, str) else f"a {type(item).__name__}"
        raise TypeError(
            f"{name} holds {found}, where numbers or dates are needed. {_advice(item, name)}"
        )
    return float(item), Kind.NUMBER if item == item else None


def _advice(item: object, name: str) -> str:
    """What to do about an entry that is no number, in the argument called `name`."""
    text = item.strip() if isinstance(item, str) else ""
    if re.fullmatch(r"\d+ ?[A-Za-z]{1,7}", text):
        return f"For a duration, pass one such as pandas.Timedelta({text!r})."
    if is_unparsed(text):
        return "Parse it, as with pandas.to_numeric or to_datetime."
    if text and name.startswith("y"):
        return (
            "Pass a column itself, not its name. For classes, number the labels by "
            "np.unique(y, return_inverse=True)[1]."
        )
    if text and name.startswith("x"):
        return "Pass categories as a column of a table, and a single row of one as [row]."
    return "Pass numbers."
