"""Give points back in the form in which the user holds theirs."""

__lazy_modules__ = ["narwhals"]

import contextlib
import datetime
from collections.abc import Mapping

import narwhals
import numpy as np

from gpjax_lite._typing import Inspected
from gpjax_lite.acquisition.reading import table_of
from gpjax_lite.acquisition.space import Rows, SearchSpace
from gpjax_lite.data.schema import Kind
from gpjax_lite.data.tables import column_names

_EPOCH = datetime.datetime(1970, 1, 1)


def in_form_of(x: Inspected, space: SearchSpace, rows: Rows, single: bool) -> Inspected:
    """A table like `x`, dicts, or an array. Only a table has rows for a `single` point."""
    values, names = space.decoded(rows), space.schema.names
    is_table = column_names(x) is not None
    if not (names and (table_of(x, "x") or is_table or (isinstance(x, list | tuple) and not x))):
        for i, choices in space.choices.items():
            values[:, i] = np.take(np.array(choices), values[:, i].astype(int))
        return values[0] if single else values
    columns = {name: _entries(space, i, values[:, i]) for i, name in enumerate(names)}
    if isinstance(x, np.ndarray):
        return np.rec.fromarrays(list(map(np.array, columns.values())), names=list(map(str, names)))
    if is_table:
        return _table_like(x, columns)
    points = [dict(zip(names, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return points[0] if single else columns if isinstance(x, Mapping) else points


def _entries(space: SearchSpace, i: int, values: np.ndarray) -> list[object]:
    """One column, as Python objects of its own kind."""
    if i in space.choices:
        return [space.choices[i][int(code)] for code in values]
    if (kind := space.schema.kind(i)) == Kind.NUMBER:
        return values.astype(int if space.whole[i] else float).tolist()
    if space.whole[i]:
        return values.astype("datetime64[D]").tolist()
    zone = datetime.UTC if kind == Kind.ZONED else None
    origin = datetime.timedelta() if kind == Kind.DURATION else _EPOCH.replace(tzinfo=zone)
    return [origin + datetime.timedelta(days) for days in values.tolist()]


def _table_like(x: Inspected, columns: Inspected) -> Inspected:
    """Each column keeps its type where that holds the new entries, so that the tables join."""
    old = narwhals.from_native(x, eager_only=True)
    new = narwhals.from_dict(columns, backend=old.implementation)
    for name in set(columns) & set(old.columns):
        kind, column = old.schema[name], new.get_column(name)
        if isinstance(kind, narwhals.Datetime) and kind.time_zone:
            column = column.dt.convert_time_zone(kind.time_zone)
        if kind.is_float() or kind.is_temporal():
            column = column.cast(kind)
        else:
            column = _in_native_type(column, x[name]).alias(name)
        new = new.with_columns(column)
    return new.to_native()


def _in_native_type(column: Inspected, like: Inspected) -> Inspected:
    """narwhals' own types do not tell a pandas column's categories, or Arrow's kinds of text."""
    native, kind = column.to_native(), like.type if hasattr(type(like), "type") else like.dtype
    is_pandas = hasattr(native, "astype")
    if is_pandas and hasattr(kind, "categories") and not native.isin(kind.categories).all():
        return column
    with contextlib.suppress(Exception):  # Each library has its own error for what does not fit.
        cast = native.astype(kind) if is_pandas else native.cast(kind)
        if (cast := narwhals.from_native(cast, series_only=True)).to_list() == column.to_list():
            return cast
    return column
