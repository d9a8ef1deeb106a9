"""Many datasets of unequal length, kept end to end on the host."""

from collections.abc import Hashable, Mapping, Sequence

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from gpjax_lite._typing import CheckedArray, ColumnNames, Inspected, UserArray
from gpjax_lite.data.conversion import (
    as_numbers,
    column_names,
    date_columns,
    select_columns,
    working_dtype,
)
from gpjax_lite.data.dataset import Data, repeat_last
from gpjax_lite.data.reading import as_inputs, check_alignment, in_order, read_vector
from gpjax_lite.runtime.trees import is_concrete

Indices = Int[np.ndarray, " datasets"]


class Datasets(eqx.Module):
    """Many datasets, each with an id. Dataset `i` has rows `offsets[i]` to `offsets[i + 1]`.

    An `x` or `y_std` with fewer rows than `y` is common to all datasets.
    """

    ids: np.ndarray
    offsets: Int[np.ndarray, " datasets+1"]
    x: Float[np.ndarray, "_ d"]
    y: Float[np.ndarray, " rows"]
    y_std: Float[np.ndarray, " _"] | None = None
    columns: ColumnNames = eqx.field(static=True, default=None)
    dates: tuple[int, ...] = eqx.field(static=True, default=())  # the columns that held dates

    @staticmethod
    def from_groups(
        ids: UserArray, x: UserArray, y: UserArray | None = None, y_std: UserArray | None = None
    ) -> "Datasets":
        """Read a long table with one id per row. Datasets come in order of first appearance.

        Leave out `y` for test inputs.
        """
        check_alignment(x, ids=ids, y=y, y_std=y_std)
        columns, dates, x = column_names(x), date_columns(x), _rows(as_numbers(x, "x"), "x")
        y = np.zeros(len(x), np.float32) if y is None else read_vector(y, "y", len(x))
        if y_std is not None and (y_std := as_numbers(y_std, "y_std")).ndim:
            y_std = read_vector(y_std, "y_std", len(x))
        names, group = _groups(ids, len(x))
        order = np.argsort(group, kind="stable")
        y_std = y_std if y_std is None or y_std.ndim == 0 else y_std[order]
        return _assemble(names, np.bincount(group), x[order], y[order], y_std, columns, dates)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Datasets({len(self):,} datasets, {len(self.y):,} rows in all)"

    @property
    def whole(self) -> Data:
        """The arrays of all datasets at once, for checks on their values."""
        arrays: tuple[CheckedArray, ...] = self.x, self.y, self.y_std
        return Data(*arrays)

    @property
    def lengths(self) -> Indices:
        return np.diff(self.offsets)

    @property
    def observed_lengths(self) -> Indices:
        """The length of each dataset without the unobserved rows at its end."""
        ends = np.concatenate([[0], np.flatnonzero(~np.isnan(self.y)) + 1])
        last = ends[np.searchsorted(ends, self.offsets[1:], side="right") - 1]
        return np.maximum(last - self.offsets[:-1], 0)

    @property
    def on_one_design(self) -> bool:
        """Whether all have the same inputs and known noise, and every row is observed."""
        common = [rows for rows in (self.x, self.y_std) if rows is not None]
        return all(len(rows) < len(self.y) for rows in common) and not np.isnan(self.y).any()

    def padded(self, indices: Indices, size: int) -> Data:
        """Some datasets as one `Data` with a leading axis, cut or padded to `size` rows."""
        starts = self.offsets[indices][:, None]
        lengths = self.offsets[indices + 1][:, None] - starts
        within = repeat_last(lengths, size)

        def take(rows: np.ndarray) -> np.ndarray:
            if len(rows) == 0:
                return np.zeros((*within.shape, *rows.shape[1:]), rows.dtype)
            return rows.take(within + starts * (len(rows) == len(self.y)), axis=0, mode="clip")

        x: CheckedArray = np.where(lengths[..., None] > 0, take(self.x), 0)
        y: CheckedArray = np.where(np.arange(size) < lengths, take(self.y), np.nan)
        std: CheckedArray = None if self.y_std is None else take(self.y_std)
        return Data(x, y, std, self.columns, self.dates)


# An array with a leading axis of datasets, an array for each dataset, or a mapping from their ids.
PerDataset = UserArray | Mapping[Inspected, UserArray]


def read_datasets(
    xs: PerDataset | Datasets, ys: PerDataset | None, y_std: PerDataset | None
) -> Datasets:
    """Training data in any of the forms that `fit_many` takes."""
    if isinstance(xs, Datasets):
        if ys is not None or y_std is not None:
            raise ValueError("xs is a Datasets, which already holds y and y_std. Pass it alone.")
        return xs
    if ys is None:
        raise TypeError("fit_many needs ys, unless xs is a Datasets.")
    if not is_concrete(xs, ys, y_std):
        raise TypeError("fit_many runs on the host. Under a JAX transform, use vmap over fit.")
    if names := column_names(ys):  # A wide table has a dataset in each column.
        ys = {name: select_columns(ys, name) for name in names}
    ids = as_ids(list(ys)) if isinstance(ys, Mapping) else None
    y, lengths = join_values(ys, "ys", ids)
    ids = np.arange(len(lengths)) if ids is None else ids
    x, columns = _join_inputs(xs, ids, lengths)
    std = None if y_std is None else read_noise(y_std, ids, lengths)
    own = isinstance(xs, Mapping | list | tuple) and is_nested(xs)
    first = entries(xs, "xs", ids)[int(np.argmax(lengths))] if own and len(xs) == len(ids) else xs
    dates = tuple(column for column in date_columns(first) if column < x.shape[1])
    return _assemble(ids, lengths, x, y, std, columns, dates)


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
    if isinstance(values, Mapping) or getattr(values, "ndim", 0) > 1:
        return True
    first = next(iter(values), None) if np.iterable(values) else None
    return np.iterable(first) and not isinstance(first, str)


def is_stacked(values: Inspected) -> bool:
    return eqx.is_array(values) and values.dtype.kind != "O"


def entries(values: Inspected, name: str, ids: np.ndarray | None) -> Sequence[Inspected]:
    """The entry for each dataset, from a sequence or from a mapping by id."""
    if names := column_names(values):
        values = {column: values[column] for column in names}
    if not isinstance(values, Mapping):
        return list(values)
    keys = as_ids(list(values)).tolist()
    if ids is None or set(keys) != set(ids.tolist()):
        raise ValueError(f"{name} is a mapping, so its keys must be the datasets' ids.")
    return list(map(dict(zip(keys, values.values(), strict=True)).get, ids.tolist()))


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
) -> tuple[np.ndarray, Indices, ColumnNames]:
    """Inputs for each dataset, end to end, with named columns in one order."""
    columns = columns or next(filter(None, map(column_names, tables)), None)
    labelled = ((table, f"{name}[{i}]") for i, table in enumerate(tables))
    parts = [_rows(as_numbers(in_order(t, columns, label), label), label) for t, label in labelled]
    widths = {part.shape[1] for part in parts if len(part)}
    if len(widths) > 1:
        raise ValueError(f"{name} has datasets with {sorted(widths)} columns. Use one number.")
    return _concatenate(parts), np.array([len(part) for part in parts]), columns


def as_ids(ids: Inspected) -> np.ndarray:
    """Ids as an array of one plain type where they have one, and otherwise of objects."""
    if not isinstance(ids, list | tuple) and np.asarray(ids).dtype.kind != "O":
        return np.asarray(ids)
    objects = np.fromiter(ids, object, len(ids))
    kinds = set(map(type, objects))
    plain = len(kinds) == 1 and issubclass(kinds.pop(), str | int | float | np.generic)
    return np.array(objects.tolist()) if plain else objects


def position_of(ids: np.ndarray, id: Inspected) -> int:
    wanted = np.array(id, ids.dtype) if ids.dtype.kind == "M" else as_ids([id])
    for position in np.flatnonzero(ids == wanted):
        return int(position)
    raise KeyError(f"No dataset has the id {id!r}. The first id is {ids[0]!r}.")


def _groups(ids: UserArray, rows: int) -> tuple[np.ndarray, Int[np.ndarray, " rows"]]:
    """The distinct ids in order of appearance, and each row's position among them."""
    if np.ndim(ids := as_ids(ids)) != 1 or len(ids) != rows or not rows:
        raise ValueError(f"ids has shape {ids.shape}, but x has {rows} rows. Pass one id per row.")
    if ids.dtype.kind == "O":
        seen: dict[Hashable, int] = {}
        group = np.array([seen.setdefault(item, len(seen)) for item in ids])
        names = as_ids(list(seen))
        missing = any(n is None or (n != n) is not False for n in map(_plain, seen))
    else:
        names, first, group = np.unique(ids, return_index=True, return_inverse=True)
        order = np.argsort(first)
        names, group, missing = names[order], np.argsort(order)[group], (names != names).any()
    if missing:
        raise ValueError("ids has missing values. Drop those rows, or give them an id.")
    return names, group


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def _join_inputs(
    xs: PerDataset, ids: np.ndarray, lengths: Indices
) -> tuple[np.ndarray, ColumnNames]:
    if column_names(xs) or not is_nested(xs):
        x = _rows(as_numbers(xs, "xs"), "xs")
        _match(np.full(len(lengths), len(x)), lengths, ids, "xs")
        return x, column_names(xs)
    if is_stacked(xs):
        x = as_numbers(xs, "xs")
        if x.shape[:2] == (len(lengths), lengths[0]) and x.ndim <= 3:
            _match(np.full(len(x), x.shape[1]), lengths, ids, "xs")
            return x.reshape(len(x) * x.shape[1], *x.shape[2:] or (1,)), None
        if x.ndim == 2 and (lengths == len(x)).all():
            return x, None
        raise ValueError(
            f"xs has shape {x.shape}, but ys has {len(lengths)} datasets, the first of "
            f"{lengths[0]} rows. Pass (rows,), (rows, d), (datasets, rows) or (datasets, rows, d)."
        )
    x, found, columns = join_tables(entries(xs, "xs", ids), "xs")
    as_given = len(found) == len(lengths) and (found == lengths).all()
    if not as_given and (lengths == len(found)).all() and (found == found[0]).all():
        return _join_inputs(as_numbers(xs, "xs"), ids, lengths)  # common inputs, as nested lists
    _match(found, lengths, ids, "xs")
    return x, columns


def _match(found: Indices, lengths: Indices, ids: np.ndarray, name: str) -> None:
    if len(found) != len(lengths):
        raise ValueError(f"{name} has {len(found)} datasets, but there are {len(lengths)}.")
    for i in np.flatnonzero(found != lengths)[:1]:
        raise ValueError(
            f"{name} has {found[i]} rows for dataset {ids[i]}, which has {lengths[i]} rows."
        )


def _rows(x: np.ndarray, name: str) -> np.ndarray:
    if x.ndim > 2:
        raise ValueError(f"{name} has shape {x.shape}. Pass shape (n,) or (n, d).")
    return x if x.ndim == 2 else x.reshape(-1, 1)


def _concatenate(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Empty datasets do not affect the width or the dtype."""
    return np.concatenate([part for part in parts if len(part)] or parts[:1])


def _assemble(
    ids: np.ndarray,
    lengths: Indices,
    x: np.ndarray,
    y: np.ndarray,
    y_std: np.ndarray | None,
    columns: ColumnNames,
    dates: tuple[int, ...],
) -> Datasets:
    """Bring the arrays to one dtype. Bad values stay, to give their dataset its status."""
    dtype = working_dtype(x, y, y_std if getattr(y_std, "ndim", 0) else None)
    own, finite = len(x) == len(y), np.isfinite(x).all(1)
    group = np.repeat(np.arange(len(lengths)), lengths) if own else np.zeros(len(x), int)
    kept = np.flatnonzero(finite)
    inputs = np.full(x.shape, np.nan, dtype)
    inputs[kept] = (
        as_inputs(x[kept], "xs", dtype, group[kept]) if own else as_inputs(x, "xs", dtype)
    )
    if own and len(kept):  # Users pad with NaN in both x and y: give those rows a valid input.
        padding = np.flatnonzero(~finite & np.isnan(y))
        inputs[padding] = inputs[kept[np.maximum(np.searchsorted(kept, padding) - 1, 0)]]
    if y_std is not None:
        y_std = (np.full(len(x), y_std) if y_std.ndim == 0 else y_std).astype(dtype)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return Datasets(ids, offsets, inputs, y.astype(dtype), y_std, columns, dates)
