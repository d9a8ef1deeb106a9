"""Read a search space, and points in it, from what the user gave `suggest`."""

import dataclasses
import datetime
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from gpjax_lite._typing import Inspected
from gpjax_lite.acquisition.box import read_box
from gpjax_lite.acquisition.space import ColumnMask, Rows, SearchSpace
from gpjax_lite.data.categories import is_missing, read_categories, refuse_unparsed
from gpjax_lite.data.conversion import as_points
from gpjax_lite.data.dataset import Points
from gpjax_lite.data.reading import match_schema
from gpjax_lite.data.schema import Kind, Schema, column_positions
from gpjax_lite.data.tables import named_columns

Columns = Hashable | Iterable[Hashable]  # one name or position, or several

_MOST_INTEGER = 2**53


def read_space(
    x: Inspected,
    ends: tuple[Inspected, Inspected],
    log: Columns,
    integer: Columns,
    categories: Mapping[Inspected, Iterable[object]],
    fitted: Schema | None,
) -> SearchSpace:
    """The space, with the columns of `x`, or those to which the model was `fitted`."""
    table, names = _columns_of(x, ends, categories, fitted)
    labels = names or tuple(table)
    listed = {_label(c, labels, "categories"): _listed(v, c) for c, v in categories.items()}
    choices = {c: listed.get(c) or _own_choices(table[c], c, ends) for c in labels}
    choices = {c: found for c, found in choices.items() if found}
    numeric = [c for c in labels if c not in choices]
    if not names and not all(isinstance(v, int | float) for c in choices.values() for v in c):
        raise ValueError("An array holds only numbers. For other categories, pass x as a table.")

    box = np.array([[0] * len(labels), [len(choices.get(c, ())) - 1 for c in labels]], float)
    contents: dict[Hashable, Inspected] = {c: tuple(range(len(v))) for c, v in choices.items()}
    if numeric:
        like = _read_numbers(x, table, numeric, names, ends[0])
        box[:, [labels.index(c) for c in numeric]] = read_box(
            *(_numeric_part(end, labels, numeric) for end in ends), like
        )
        contents |= {c: like.schema.kind(i) for i, c in enumerate(numeric)}
    schema = Schema.of((contents[c] for c in labels), names)
    space = SearchSpace(
        box,
        _mask(log, "log", labels, contents),
        np.array([c in choices for c in labels]),
        {labels.index(c): found for c, found in choices.items()},
        schema,
    )
    days = np.array([type(_first(table[c], c, ends[0])) is datetime.date for c in labels])
    space = with_integers(space, days | _mask(integer, "integer", labels, contents))
    if (bad := space.log & (space.ends[0] <= 0)).any():
        label = schema.label("x", int(bad.argmax()))
        raise ValueError(f"{label} has a log scale, so its lower end must be above 0.")
    return space


def table_of(x: Inspected, name: str) -> dict[Hashable, Inspected] | None:
    """`named_columns`. In a list of dicts, an entry may also be a tuple, as a category."""
    is_rows = isinstance(x, list | tuple) and x and all(isinstance(row, Mapping) for row in x)
    if is_rows and all(row.keys() == x[0].keys() for row in x):
        return {column: [row[column] for row in x] for column in x[0]}
    return named_columns(x, name)


def with_integers(space: SearchSpace, columns: ColumnMask) -> SearchSpace:
    """The space with only whole numbers in these columns too."""
    ends = np.where(columns, [np.ceil(space.ends[0]), np.floor(space.ends[1])], space.ends)
    if (bad := (ends[0] > ends[1]) | (columns & (np.abs(ends).max(0) >= _MOST_INTEGER))).any():
        i = int(bad.argmax())
        raise ValueError(
            f"{space.schema.label('x', i)} takes integers, but has the range {space.ends[0, i]} "
            f"to {space.ends[1, i]}. Give it one that holds an integer, below 2⁵³ in size."
        )
    return dataclasses.replace(space, ends=ends, whole=space.whole | columns)


def read_rows(space: SearchSpace, x: Inspected, name: str) -> Rows:
    """Points on the model's scale. They may lie beyond the ends of the space."""
    width, names = len(space.log), space.schema.names
    if x is None or (not isinstance(x, Mapping) and np.iterable(x) and not len(x)):
        return np.zeros((0, width))
    if table := table_of(x, name):
        column_positions(names or (), tuple(table), name)
        names = names or tuple(table)
        coded = {names[i]: _codes(table[names[i]], i, space, name) for i in space.choices}
        points = as_points({c: coded.get(c, table[c]) for c in names}, name, names)
    else:
        points = as_points(x, name, names)
        if width > 1 and np.shape(x) == (width,):  # one point
            points = as_points([x], name)
    values = np.array(points.x, float)
    if values.shape[1] != width:
        raise ValueError(f"{name} has shape {values.shape}. Pass {width} column(s), as x has.")
    match_schema(points, dataclasses.replace(space.schema, levels=()), name)
    for i in () if table else space.choices:
        values[:, i] = _codes(values[:, i], i, space, name)
    if (bad := ~np.isfinite(values) | (space.log & (values <= 0))).any():
        row, column = np.argwhere(bad)[0].tolist()
        raise ValueError(
            f"{space.schema.label(name, column)} has {values[row, column]} in row {row}. Inputs "
            "must be finite, and above 0 on a log scale."
        )
    return space.encoded(values)


def _columns_of(
    x: Inspected, ends: tuple[Inspected, Inspected], categories: Mapping, fitted: Schema | None
) -> tuple[dict[Hashable, Inspected], tuple[Hashable, ...] | None]:
    """Each column by its name or position, and any names. With no rows, the ends give them."""
    wanted = fitted.names if fitted else None
    if table := table_of(x, "x"):
        column_positions(wanted or (), tuple(table), "x")
        return table, wanted or tuple(table)
    is_empty = np.shape(x) in ((0,), (0, 0))
    values, schema = as_points([] if is_empty else x, "x", wanted)
    names = wanted or schema.names
    if is_empty:
        named = [*_keys(ends[0]), *_keys(ends[1])]
        if named or any(isinstance(c, str) for c in categories):
            if not (named or names) and ends[0] is not None:
                raise ValueError("With no runs to name the columns, pass lower and upper as dicts.")
            names = names or tuple(dict.fromkeys([*named, *categories]))
        values = np.zeros((0, len(names) if names else max(map(np.size, ends))))
    if names and len(names) != values.shape[1]:
        raise ValueError(f"x has shape {values.shape}, but the model's inputs are {list(names)}.")
    return dict(zip(names or range(values.shape[1]), values.T, strict=True)), names


def _keys(end: Inspected) -> Iterable[Hashable]:
    return end.keys() if hasattr(end, "keys") else ()


def _read_numbers(
    x: Inspected, table: Mapping, numeric: Sequence[Hashable], names: object, lower: Inspected
) -> Points:
    """The columns that are not categories. With no rows, they take the kinds of the lower ends."""
    if names and not np.size(table[numeric[0]]) and set(numeric) <= set(_keys(lower)):
        points = as_points({c: [lower[c]] for c in numeric}, "lower")
    elif table_of(x, "x"):
        points = as_points({c: table[c] for c in numeric}, "x")
    else:
        schema = as_points(x, "x").schema if len(table[numeric[0]]) else Schema()
        kinds = (schema.kind(list(table).index(c)) for c in numeric)
        points = Points(
            np.stack([table[c] for c in numeric], 1),
            Schema.of(kinds, tuple(numeric) if names else None),
        )
    return Points(np.asarray(points.x, float), points.schema)


def _numeric_part(end: Inspected, labels: Sequence[Hashable], numeric: Sequence) -> Inspected:
    """One corner, without any entries that it has for categories."""
    if end is None:
        raise ValueError(f"The columns {numeric} need their ranges. Pass lower and upper.")
    if hasattr(end, "keys") and len(numeric) < len(labels):
        return {c: end[c] for c in _keys(end) if c in numeric or c not in labels}
    if len(numeric) < len(labels) and np.shape(np.asarray(end, object)) == (len(labels),):
        return [end[labels.index(c)] for c in numeric]
    return end


def _label(column: Hashable, labels: Sequence[Hashable], argument: str) -> Hashable:
    if column in labels:
        return column
    if isinstance(column, int | np.integer) and -len(labels) <= column < len(labels):
        return labels[int(column)]
    raise ValueError(f"{argument} names the column {column!r}, but x has {list(labels)}.")


def _mask(
    columns: Inspected, argument: str, labels: Sequence[Hashable], contents: Mapping
) -> ColumnMask:
    columns = [columns] if isinstance(columns, str) or not np.iterable(columns) else list(columns)
    if any(isinstance(column, bool | np.bool_) for column in columns):
        raise TypeError(f"{argument} is {columns}. Pass the names or positions of columns.")
    chosen = [_label(column, labels, argument) for column in columns]
    if other := [c for c in chosen if contents[c] != Kind.NUMBER]:
        raise ValueError(f"{argument} is for plain numbers, and x[{other[0]!r}] holds none.")
    return np.array([c in chosen for c in labels])


def _listed(choices: Iterable[object], column: Hashable) -> tuple[object, ...]:
    if isinstance(choices, str) or not np.iterable(choices) or not (found := _entries(choices)):
        raise ValueError(f"categories[{column!r}] is {choices!r}. Pass a list of its choices.")
    return tuple(dict.fromkeys(found))


def _own_choices(column: Inspected, label: Hashable, ends: Sequence) -> tuple[object, ...]:
    """Those that a column's type lists, or else those that it holds. Empty for numbers."""
    declared = getattr(getattr(column, "dtype", None), "categories", None)
    # A polars Categorical may list the levels of other columns too.
    if np.iterable(declared) and type(column.dtype).__name__ != "Categorical":
        return tuple(_entries(declared))
    if (found := read_categories(column)) is not None:
        refuse_unparsed(found[1], f"x[{label!r}]")
        return found[1]
    given = [end[label] for end in ends if label in _keys(end)]
    if all(isinstance(v, bool) for v in _entries(given) or [_first(column, label, None)]):
        return tuple(dict.fromkeys(_entries(given))) if len(given) == 2 else (False, True)
    return ()


def _first(column: Inspected, label: Hashable, lower: Inspected) -> object:
    """A column's first entry, or else its lower end."""
    found = _entries(column[:1] if np.iterable(column) else column)
    return found[0] if found else lower[label] if label in _keys(lower) else None


def _entries(column: Inspected) -> list[object]:
    """As plain Python objects, with None for a missing one."""
    items = column.to_pylist() if hasattr(column, "to_pylist") else column
    items = [items] if isinstance(items, str) or not np.iterable(items) else items
    plain = (v.item() if isinstance(v, np.generic) else v for v in items)
    return [None if is_missing(v) else v for v in plain]


def _codes(column: Inspected, i: int, space: SearchSpace, name: str) -> Float[np.ndarray, " n"]:
    positions = {choice: code for code, choice in enumerate(space.choices[i])}
    known, entries = list(positions), _entries(column)
    positions = {
        float(np.float32(c)): k for c, k in positions.items() if type(c) is float
    } | positions
    if unknown := [entry for entry in entries if entry not in positions]:
        raise ValueError(
            f"{space.schema.label(name, i)} holds {unknown[0]!r}, which is not among its "
            f"categories {known}. Add it to categories=, or drop that row."
        )
    return np.array([positions[entry] for entry in entries], float)
