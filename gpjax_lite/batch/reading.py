"""Read training data in any of the forms that `fit_many` takes."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from gpjax_lite._typing import ColumnNames, Inspected, UserArray
from gpjax_lite.batch.datasets import Datasets, Indices, assemble_datasets
from gpjax_lite.data.conversion import LabelledRows, array_module, as_numbers, as_points
from gpjax_lite.data.dataset import Points
from gpjax_lite.data.labels import as_ids, find
from gpjax_lite.data.precision import widest_dtype
from gpjax_lite.data.reading import IsShiftInvariant, match_levels, match_schema, read_vector
from gpjax_lite.data.schema import Schema, different_kinds
from gpjax_lite.data.tables import check_alignment, column_names, labels_of, row_names
from gpjax_lite.runtime.trees import is_concrete

# An array with a leading axis of datasets, an array for each dataset, or a mapping from their ids.
PerDataset = UserArray | Mapping[Inspected, UserArray]


def read_datasets(
    xs: PerDataset | Datasets,
    ys: PerDataset | None,
    y_std: PerDataset | None,
    schema: Schema | None = None,
    may_shift: IsShiftInvariant = bool,
) -> Datasets:
    """The arguments of `fit_many`. The last two are as in `read_data`."""
    if isinstance(xs, Datasets):
        if ys is not None or y_std is not None:
            raise ValueError("xs is a Datasets, which already holds y and y_std. Pass it alone.")
        return xs.read_for(schema, may_shift)
    if ys is None:
        raise TypeError(
            "fit_many needs ys, unless xs is a Datasets. For a long table, pass "
            "Datasets.from_table(table, by=, x=, y=)."
        )
    if not is_concrete(xs, ys, y_std):
        raise TypeError("fit_many runs on the host. Under a JAX transform, use vmap over fit.")
    if column_names(ys) and set(column_names(xs) or ()) == set(column_names(ys) or ()):
        xs = _as_mapping(xs)
    ids = as_ids(list(by_id)) if isinstance(by_id := _as_mapping(ys), Mapping) else None
    y, lengths = join_values(ys, "ys", ids)
    ids = np.arange(len(lengths)) if ids is None else ids
    points, are_common = _join_inputs(xs, ids, lengths, schema.names if schema else None)
    std = None if y_std is None else read_noise(y_std, ids, lengths)
    check_indexes(ids, xs=(xs, are_common), ys=(ys, False), y_std=(y_std, not is_nested(y_std)))
    return assemble_datasets(ids, lengths, match_schema(points, schema, "xs"), y, std, may_shift)


def check_indexes(ids: np.ndarray, **arguments: tuple[Inspected, bool]) -> None:
    """`check_alignment` for each dataset. With each argument goes whether it is common to all."""
    shared, own = {}, {}
    for name, (values, is_common) in arguments.items():
        if is_common or is_stacked(values) or column_names(values):
            shared[name] = values
        else:
            own[name] = entries(values, name, ids)
    check_alignment(shared)
    for i, parts in enumerate(zip(*own.values(), strict=True)):
        check_alignment(shared | {f"{k}[{i}]": v for k, v in zip(own, parts, strict=True)})


def read_noise(y_std: PerDataset, ids: np.ndarray, lengths: Indices) -> np.ndarray:
    """One number, one row common to all datasets, or values for each dataset."""
    if is_nested(y_std):
        std, found = join_values(y_std, "y_std", ids)
        _match(found, lengths, ids, "y_std")
        return std
    std = as_numbers(y_std, "y_std")
    if std.ndim and (lengths != len(std)).any():
        raise ValueError(
            f"y_std has shape {std.shape}. Pass one number, one value for each row if all "
            "datasets have the same rows, or an array for each dataset."
        )
    return std


def is_nested(values: Inspected) -> bool:
    """Whether each entry is itself an array."""
    if isinstance(values, Mapping) or getattr(values, "ndim", 0) > 1 or column_names(values):
        return True
    first = next(iter(values), None) if np.iterable(values) else None
    return np.iterable(first) and not isinstance(first, str)


def is_stacked(values: Inspected) -> bool:
    return isinstance(values, np.ndarray | jax.Array) and values.dtype.kind not in "OV"


def is_table(values: Inspected) -> bool:
    """Whether it is one set of inputs with named columns."""
    if isinstance(values, LabelledRows) and values.schema != Schema():
        return True
    return bool(column_names(values) or (row_names(values) and not labels_of(values[0])))


def _as_mapping(values: Inspected) -> Inspected:
    """A mapping from ids for a wide table, which has a dataset in each column, or for a labelled
    series of arrays. Anything else passes as it is."""
    if names := column_names(values):
        return {name: values[name] for name in names}
    names = labels_of(values) if is_nested(values) else None
    return dict(zip(names, values, strict=True)) if names else values


def entries(values: Inspected, name: str, ids: np.ndarray | None) -> Sequence[Inspected]:
    """The entry for each dataset, from a sequence or from a mapping by id."""
    if not isinstance(values := _as_mapping(values), Mapping):
        return list(values)
    positions = None if ids is None else find(ids, as_ids(list(values)))
    if positions is None or len(positions) != len(values) or (positions < 0).any():
        raise ValueError(f"{name} is a mapping, so its keys must be the datasets' ids.")
    found = list(values.values())
    return [found[i] for i in positions]


def join_values(values: Inspected, name: str, ids: np.ndarray | None) -> tuple[np.ndarray, Indices]:
    """One vector for each dataset, end to end, and their lengths."""
    if not is_nested(values):
        raise ValueError(f"{name} must hold an array for each dataset. For one dataset, use fit.")
    if is_stacked(values):
        values = as_numbers(values, name)
        if values.shape[2:] not in ((), (1,)) or not len(values):
            raise ValueError(f"{name} has shape {values.shape}. Pass shape (datasets, rows).")
        return values.flatten(), np.full(len(values), values.shape[1])
    parts = [as_numbers(part, f"{name}[{i}]") for i, part in enumerate(entries(values, name, ids))]
    parts = [read_vector(p, f"{name}[{i}]", len(np.atleast_1d(p))) for i, p in enumerate(parts)]
    return _concatenate(parts), np.array([len(part) for part in parts])


def join_tables(
    tables: Sequence[Inspected], name: str, columns: ColumnNames = None
) -> tuple[Points, Indices]:
    """Inputs for each dataset, end to end, with named columns in one order, and their lengths."""
    parts = [as_points(table, f"{name}[{i}]", columns) for i, table in enumerate(tables)]
    columns = columns or next(filter(None, (part.schema.names for part in parts)), None)
    parts = [part.selected(columns, f"{name}[{i}]") for i, part in enumerate(parts)]
    filled = {i: part for i, part in enumerate(parts) if len(part.x)}
    levels = next((part.schema for part in filled.values() if part.schema.levels), Schema())
    for i, part in filled.items() if levels.levels else ():
        parts[i] = match_levels(part, levels, f"{name}[{i}]")
        levels = parts[i].schema
    if len(widths := {part.x.shape[1] for part in filled.values()}) > 1:
        raise ValueError(f"{name} has datasets with {sorted(widths)} columns. Use one number.")
    first = next(iter(filled.values()), parts[0]).schema
    for i, (_, schema) in filled.items():
        for column, _ in sorted({*schema.times} ^ {*first.times}):
            label, found = schema.label(f"{name}[{i}]", column), schema.kind(column)
            raise different_kinds(label, found, first.kind(column), "an earlier dataset")
    x = _concatenate([part.x for part in parts])
    columns = columns if columns and len(columns) == x.shape[1] else None
    return Points(x, Schema(columns, first.times, levels=levels.levels)), np.array(
        [len(part.x) for part in parts]
    )


def stacked_rows(x: Inspected, name: str) -> Points:
    """The rows of an array of shape `(datasets, n)` or `(datasets, n, d)`, end to end."""
    return as_points(x.reshape(len(x) * x.shape[1], *x.shape[2:]), name)


def _join_inputs(
    xs: Inspected, ids: np.ndarray, lengths: Indices, columns: ColumnNames
) -> tuple[Points, bool]:
    """The inputs, and whether they are common to all datasets."""

    def common() -> tuple[Points, bool]:
        points = as_points(xs, "xs", columns)
        if len(points.x) == len(lengths) != lengths[0] == lengths.max() == lengths.min():
            raise ValueError(
                f"xs has {len(points.x)} rows, but ys has {len(lengths)} datasets of {lengths[0]} "
                "rows. If each dataset is a column of ys, pass ys.T."
            )
        _match(np.full(len(lengths), len(points.x)), lengths, ids, "xs")
        return points, True

    if is_table(xs) or not is_nested(xs):
        return common()
    if is_stacked(xs):
        if xs.shape[:2] == (len(lengths), lengths[0]) and xs.ndim <= 3:
            _match(np.full(len(xs), xs.shape[1]), lengths, ids, "xs")
            return stacked_rows(xs, "xs"), False
        if xs.ndim == 2 and (lengths == len(xs)).all():
            return common()
        raise ValueError(
            f"xs has shape {xs.shape}, but ys has {len(lengths)} datasets, the first of "
            f"{lengths[0]} rows. Pass (rows,), (rows, d), (datasets, rows) or (datasets, rows, d)."
            + " If each dataset is a column of ys, pass ys.T."
            * (len(xs) == len(lengths))
        )
    tables = entries(xs, "xs", ids)
    if len(tables) != len(lengths) and (lengths == len(tables)).all():
        return common()  # as a list of rows
    points, found = join_tables(tables, "xs", columns)
    if (lengths == len(found)).all() and (found == found[0]).all() and found[0] != len(found):
        return common()
    _match(found, lengths, ids, "xs")
    return points, False


def _match(found: Indices, lengths: Indices, ids: np.ndarray, name: str) -> None:
    if len(found) != len(lengths):
        raise ValueError(f"{name} has {len(found)} datasets, but there are {len(lengths)}.")
    for i in np.flatnonzero(found != lengths)[:1]:
        raise ValueError(
            f"{name} has {found[i]} rows for dataset {ids[i]}, which has {lengths[i]} rows."
        )


def _concatenate(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Empty datasets do not affect the width or the dtype."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if len({part.dtype for part in parts}) == 1:
        return array_module(parts).concatenate(parts)
    return array_module(parts).concatenate(parts, dtype=widest_dtype(*parts))
