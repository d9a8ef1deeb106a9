"""Find the names of columns and the labels of rows, in whatever holds a table."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from gpjax_lite._typing import ColumnNames, Inspected


def column_names(x: Inspected) -> ColumnNames:
    """The names in a data frame, an Arrow table or a structured array; otherwise None."""
    if isinstance(x, np.ndarray):
        return x.dtype.names
    if not hasattr(x, "columns"):
        return None
    names = _arrow_names(x) if hasattr(type(x), "column_names") else tuple(x.columns)
    if len(set(names)) < len(names):
        raise ValueError(f"A table has repeated column names: {list(names)}. Rename or drop them.")
    return names


def _arrow_names(table: Inspected) -> tuple[Hashable, ...]:
    """Without the columns in which Arrow keeps a data frame's index."""
    index = (table.schema.pandas_metadata or {}).get("index_columns", ())
    return tuple(name for name in table.column_names if name not in index)


def select(table: Inspected, names: Sequence[Hashable]) -> dict[Hashable, Inspected]:
    """Some columns of a table, by name."""
    if not (found := column_names(table)):
        raise TypeError(
            f"table is a {type(table).__name__}. Pass a data frame of pandas or polars, or an "
            "Arrow table."
        )
    for name in names:
        if isinstance(name, list) or getattr(name, "ndim", 0):
            raise TypeError(
                f"A {type(name).__name__} was passed where one column's name is needed."
            )
    if missing := [name for name in names if name not in found]:
        advice = " If they are in its index, call reset_index()." * hasattr(table, "reset_index")
        raise ValueError(f"table lacks the columns {missing}: it has {list(found)}.{advice}")
    return {name: table[name] for name in names}


def named_columns(x: Inspected, name: str) -> dict[Hashable, Inspected] | None:
    """Each column of a table, of a mapping, or of a list of named rows; otherwise None."""
    if names := column_names(x):
        return {column: x[column] for column in names}
    if isinstance(x, Mapping):
        check_alignment({f"{name}[{column!r}]": values for column, values in x.items()})
        return dict(x)
    if not (names := row_names(x)):
        return None
    rows = [row._asdict() if hasattr(row, "_asdict") else row for row in x]
    for i, row in enumerate(rows):
        if not hasattr(row, "keys") or set(row.keys()) != set(names):
            raise ValueError(f"Row {i} of {name} lacks the names of its first row, {list(names)}.")
    return {column: [row[column] for row in rows] for column in names}


def row_names(x: Inspected) -> ColumnNames:
    """For a list of table rows, such as dicts, named tuples or pandas rows: the first's names."""
    if not isinstance(x, list | tuple) or not x:
        return None
    if isinstance(first := x[0], Mapping):
        return None if any(map(np.ndim, first.values())) else tuple(first)
    return getattr(first, "_fields", None) or labels_of(first)


def labels_of(values: Inspected) -> ColumnNames:
    """The index of a pandas series, unless it only counts the entries."""
    if (index := index_of(values)) is None or values.ndim != 1:
        return None
    return None if (labels := tuple(index)) == tuple(range(len(index))) else labels


def check_alignment(arguments: Mapping[str, Inspected]) -> None:
    """Rows pair up by position, so pandas objects of one length must have one index."""
    indexed = [(name, i) for name, v in arguments.items() if (i := _row_labels(v)) is not None]
    for (first, index), (name, other) in zip(indexed, indexed[1:], strict=False):
        if len(index) != len(other) or _are_equal(index, other):
            continue
        if set(index) == set(other):
            raise ValueError(
                f"{first} and {name} have the same index in different orders. Pass "
                f"{name}.loc[{first}.index], or {name}.to_numpy() to pair rows by position."
            )
        raise ValueError(
            f"{first} and {name} have different indexes. Take them from one table, or pass "
            f"{name}.to_numpy() to pair rows by position."
        )


def _are_equal(index: Inspected, other: Inspected) -> bool:
    return (hasattr(index, "equals") and index.equals(other)) or list(index) == list(other)


def _row_labels(values: Inspected) -> Inspected:
    """The index of a pandas object, of a dict of series, or of a list of a data frame's rows."""
    if isinstance(values, Mapping):
        return next((i for i in map(index_of, values.values()) if i is not None), None)
    if row_names(values) and index_of(values[0]) is not None and values[0].name is not None:
        return [getattr(row, "name", None) for row in values]
    return index_of(values)


def index_of(values: Inspected) -> Inspected:
    """The index of a pandas series or data frame; otherwise None."""
    return values.index if hasattr(type(values), "iloc") else None
