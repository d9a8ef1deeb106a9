"""Many datasets of unequal length, kept end to end on the host."""

import operator
from collections.abc import Hashable

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int

from gpjax_lite._typing import CheckedArray, ColumnNames, Inspected, UserArray, UserTable
from gpjax_lite.data.conversion import array_module, as_numbers, as_points
from gpjax_lite.data.dataset import Data, Points, repeat_last
from gpjax_lite.data.labels import as_ids, find
from gpjax_lite.data.precision import check_targets_survive, working_dtype
from gpjax_lite.data.reading import IsShiftInvariant, as_matched, cast_inputs, read_vector
from gpjax_lite.data.schema import Schema
from gpjax_lite.data.tables import check_alignment, select
from gpjax_lite.runtime.trees import with_fields

Indices = Int[np.ndarray, " datasets"]
Names = Hashable | list[Hashable]  # of one column, or of several


class Datasets(eqx.Module):
    """Many datasets, each with an id. Dataset `i` has rows `offsets[i]` to `offsets[i + 1]`.

    An `x` or `y_std` with fewer rows than `y` is common to all datasets.

    Make one with `from_table` or `from_groups`.

    Attributes:
        ids: The id of each dataset.
        offsets: Where each dataset's rows start, and then the total: shape `(datasets + 1,)`.
        x: The inputs of all datasets, end to end, of shape `(rows, d)`.
        y: Their targets, of shape `(rows,)`. NaN means not observed.
        y_std: The standard deviation of each row's known noise, or None.
        schema: The names and kinds of the input columns.
        by: The names of the table's columns that held the ids, or None.
    """

    ids: np.ndarray
    offsets: Int[np.ndarray, " datasets+1"]
    x: Float[np.ndarray, "_ d"]
    y: Float[np.ndarray, " rows"]
    y_std: Float[np.ndarray, " _"] | None = None
    schema: Schema = eqx.field(static=True, default=Schema())
    by: ColumnNames = eqx.field(static=True, default=None)  # the columns of a table that held ids

    @staticmethod
    def from_table(
        table: UserTable,
        *,
        by: Names,
        x: Names,
        y: Hashable | None = None,
        y_std: Hashable | None = None,
    ) -> "Datasets":
        """Read a long table by the names of its columns. Datasets come in order of appearance.

        Args:
            table: A data frame of pandas or polars, or an Arrow table.
            by: The column that tells the datasets apart. With a list of several, ids are tuples.
            x: The input column, or a list of them.
            y: The target column. Leave it out for test inputs.
            y_std: A column of known noise.

        Returns:
            A `Datasets`, for `fit_many` or as the test inputs of a `Fits`.

        Raises:
            ValueError: If `by` or `x` names no column, or a row has no id.
        """
        by, x = (tuple(names) if isinstance(names, list | tuple) else (names,) for names in (by, x))
        if not (by and x):
            raise ValueError("by and x each need the name of at least one column.")
        targets, std = (None if c is None else select(table, [c])[c] for c in (y, y_std))
        groups = groups_of(table, by)
        return with_fields(_grouped(*groups, select(table, x), targets, std), by=by)

    @staticmethod
    def from_groups(
        ids: UserArray, x: UserArray, y: UserArray | None = None, y_std: UserArray | None = None
    ) -> "Datasets":
        """Read a long table with one id per row. Datasets come in order of first appearance.

        Leave out `y` for test inputs.

        Args:
            ids: The dataset to which each row belongs, of shape `(n,)`.
            x: Inputs, of shape `(n,)` or `(n, d)`, or a table.
            y: Targets, of shape `(n,)`. NaN means not observed.
            y_std: The standard deviation of known noise, in the units of y: one number, or one per
                row.

        Returns:
            A `Datasets`, for `fit_many` or as the test inputs of a `Fits`.

        Raises:
            ValueError: If the lengths differ, or a row has no id.

        Examples:
            >>> data = Datasets.from_groups(["b", "a", "b"], [0.0, 0.0, 1.0], [5.0, 6.0, 7.0])
            >>> print(data.ids.tolist(), data.lengths)
            ['b', 'a'] [2 1]
        """
        check_alignment({"x": x, "ids": ids, "y": y, "y_std": y_std})
        points = as_points(x, "x")
        return _grouped(*_groups(ids, len(points.x)), points, y, y_std)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Datasets({len(self):,} datasets, {len(self.y):,} rows in all)"

    @property
    def whole(self) -> Data:
        """The arrays of all datasets at once, for checks on their values."""
        arrays: tuple[CheckedArray, ...] = self.x, self.y, self.y_std
        return Data(*arrays, schema=self.schema)

    @property
    def lengths(self) -> Indices:
        """How many rows each dataset has, unobserved ones included."""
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
        """The datasets at `indices` as one `Data` with a leading axis, each made `size` long.

        Longer ones are cut, and shorter ones gain unobserved rows.
        """
        starts = self.offsets[indices][:, None]
        lengths = self.offsets[indices + 1][:, None] - starts
        within = repeat_last(lengths, size)

        def take(rows: np.ndarray) -> np.ndarray:
            if len(rows) == 0:
                return np.zeros((*within.shape, *rows.shape[1:]), rows.dtype)
            return rows.take(within + starts * (len(rows) == len(self.y)), axis=0, mode="clip")

        x: CheckedArray = array_module(self.x).where(lengths[..., None] > 0, take(self.x), 0)
        y: CheckedArray = np.where(np.arange(size) < lengths, take(self.y), np.nan)
        std: CheckedArray = None if self.y_std is None else take(self.y_std)
        return Data(x, y, std, self.schema)

    def select(self, indices: Indices) -> "Datasets":
        """The datasets at `indices`, an integer array of positions, in that order."""
        lengths = self.lengths[indices]
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        rows = np.arange(offsets[-1]) + np.repeat(self.offsets[indices] - offsets[:-1], lengths)
        x, y, std = jax.tree.map(
            lambda v: v[rows] if len(v) == len(self.y) else v, (self.x, self.y, self.y_std)
        )
        return with_fields(self, ids=self.ids[indices], offsets=offsets, x=x, y=y, y_std=std)

    def ids_by(self, by: ColumnNames) -> np.ndarray:
        """The ids, with their parts in the order of the columns `by`, if both sides name them.

        Raises:
            ValueError: If the ids have several parts, and were read from other columns.
        """
        if not (by and self.by) or by == self.by or len(by) == len(self.by) == 1:
            return self.ids
        if set(by) != set(self.by):
            raise ValueError(f"by is {list(self.by)}, but was {list(by)} in training. Pass that.")
        pick = operator.itemgetter(*map(self.by.index, by))
        return np.fromiter(map(pick, self.ids), object, len(self.ids))

    def extended(self, new: "Datasets", may_shift: IsShiftInvariant) -> tuple["Datasets", Indices]:
        """Append rows to the datasets of the same ids, and add any new ids at the end.

        Args:
            new: The further rows, with the same columns.
            may_shift: A function that says whether the model lets an offset be subtracted from x,
                to keep its precision in float32.

        Returns:
            The joined datasets, and the position in them of each id of `new`.

        Raises:
            ValueError: If only one of the two has `y_std`.
        """
        if (self.y_std is None) != (new.y_std is None):
            raise ValueError("y_std must be given for both the old rows and the new, or neither.")
        places = find(ids := new.ids_by(self.by), self.ids)
        added = np.flatnonzero(places < 0)
        places[added] = len(self) + np.arange(len(added))
        ids = as_ids([*self.ids, *ids[added]]) if len(added) else self.ids
        group = np.repeat(
            np.append(np.arange(len(self)), places), np.append(self.lengths, new.lengths)
        )
        order = np.argsort(group, kind="stable")

        def joined(*parts: np.ndarray) -> np.ndarray:
            pairs = zip(parts, (self, new), strict=True)  # Common rows are repeated.
            return np.concatenate([np.resize(v, (len(d.y), *v.shape[1:])) for v, d in pairs])[order]

        own = [Points(d.x, d.schema).in_own_units() for d in (self, new)]
        points = Points(joined(own[0].x, own[1].x), own[1].schema)
        std = None if self.y_std is None or new.y_std is None else joined(self.y_std, new.y_std)
        lengths = np.bincount(group, minlength=len(ids))
        found = assemble_datasets(ids, lengths, points, joined(self.y, new.y), std, may_shift)
        return with_fields(found, by=self.by), places

    def read_for(self, schema: Schema | None, may_shift: IsShiftInvariant) -> "Datasets":
        """The datasets with the columns of a model's `schema`, in a dtype that JAX now allows.

        `may_shift` is as in `extended`. With a `schema` of None, the columns stay as they are.
        """
        suits = not self.schema.origins or may_shift()
        if schema is None and suits and self.y.dtype == working_dtype(self.y):
            return self
        points = as_matched(Points(self.x, self.schema), "xs", schema)
        found = assemble_datasets(self.ids, self.lengths, points, self.y, self.y_std, may_shift)
        return with_fields(found, by=self.by)


def _grouped(
    ids: np.ndarray, group: Indices, x: Inspected, y: Inspected, y_std: Inspected
) -> Datasets:
    """Sort rows by `group`, which holds the position of each one's id."""
    x, schema = as_points(x, "x")
    y = np.zeros(len(x), np.float32) if y is None else read_vector(y, "y", len(x))
    if y_std is not None and (y_std := as_numbers(y_std, "y_std")).ndim:
        y_std = read_vector(y_std, "y_std", len(x))
    order = np.argsort(group, kind="stable")
    y_std = y_std if y_std is None or y_std.ndim == 0 else y_std[order]
    return assemble_datasets(ids, np.bincount(group), Points(x[order], schema), y[order], y_std)


def groups_of(table: UserTable, by: tuple[Hashable, ...]) -> tuple[np.ndarray, Indices]:
    """The distinct ids in some columns, in order of appearance, and each row's place among them."""
    columns = [_groups(ids, len(ids)) for ids in select(table, by).values()]
    if len(columns) == 1:
        return columns[0]
    group = columns[0][1]
    for names, codes in columns[1:]:
        group = _groups(group * len(names) + codes, len(group))[1]
    first = np.unique(group, return_index=True)[1]
    parts = (names[codes[first]] for names, codes in columns)
    tuples = zip(*(p if p.dtype.kind in "mM" else p.tolist() for p in parts), strict=True)
    return np.fromiter(tuples, object, len(first)), group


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


def assemble_datasets(
    ids: np.ndarray,
    lengths: Indices,
    points: Points,
    y: np.ndarray,
    y_std: np.ndarray | None,
    may_shift: IsShiftInvariant = lambda: True,
) -> Datasets:
    """Bring the arrays to one dtype. Bad values stay, to give their dataset its status."""
    x, owner = points.x, np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    dtype = working_dtype(x, y, y_std if getattr(y_std, "ndim", 0) else None)
    check_targets_survive(y, dtype, owner)
    if len(x) == len(y):
        finite, inputs = np.isfinite(x).all(1), np.full(x.shape, np.nan, dtype)
        kept = np.flatnonzero(finite)
        usable = points._replace(x=x[kept])
        inputs[kept], schema = cast_inputs(usable, "xs", dtype, may_shift, owner[kept])
        if len(kept):  # Users pad with NaN in both x and y: give those rows a valid input.
            padding = np.flatnonzero(~finite & np.isnan(y))
            inputs[padding] = inputs[kept[np.maximum(np.searchsorted(kept, padding) - 1, 0)]]
    else:
        inputs, schema = cast_inputs(points, "xs", dtype, may_shift)
    if y_std is not None:
        y_std = (np.full(len(x), y_std) if y_std.ndim == 0 else y_std).astype(dtype)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return Datasets(ids, offsets, inputs, y.astype(dtype), y_std, schema)
