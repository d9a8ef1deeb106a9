"""Test inputs for a fitted batch: common to all datasets, or each dataset's own."""

from typing import NamedTuple

import numpy as np

from gpjax_lite._typing import CheckedArray, Inputs, Inspected, Vector
from gpjax_lite.batch.datasets import Datasets, Indices
from gpjax_lite.batch.reading import (
    check_indexes,
    entries,
    is_nested,
    is_stacked,
    is_table,
    join_tables,
    read_noise,
    stacked_rows,
)
from gpjax_lite.data.dataset import Points
from gpjax_lite.data.labels import find
from gpjax_lite.data.reading import read_points, read_std
from gpjax_lite.data.tables import row_names


class Query(NamedTuple):
    """Where each dataset is asked for a prediction."""

    points: Datasets  # only x and y_std have a meaning
    common: bool = False  # whether one set of points serves all

    @property
    def size(self) -> int:
        return int(self.points.lengths.max())

    def at(self, indices: Indices) -> tuple[Inputs, Vector | None]:
        """The padded inputs and known noise of some datasets."""
        padded = self.points.padded(indices * (not self.common), max(self.size, 1))
        return padded.x, padded.y_std


def read_query(x: Inspected, y_std: Inspected, data: Datasets) -> Query:
    """Check test inputs, in any of the forms that `Fits` takes, against the training data."""
    like, given = Points(data.x, data.schema), (x, isinstance(x, Datasets) or _is_common(x, data))
    if y_std is not None:
        check_indexes(data.ids, x=given, y_std=(y_std, not is_nested(y_std)))
    if isinstance(x, Datasets):
        x, lengths, own_std = _by_id(x, data)
        y_std = own_std if y_std is None else y_std
    elif given[1]:
        x = read_points(x, like=like)
        if y_std is None or not is_nested(y_std):
            std = None if y_std is None else read_std(y_std, len(x.x), x.x.dtype)
            return Query(query_points(data.ids[:1], np.array([len(x.x)]), x.x, std), common=True)
        lengths = np.full(len(data), len(x.x))
    elif is_stacked(x):
        x, lengths = stacked_rows(x, "x"), np.full(len(x), x.shape[1])
    else:
        x, lengths = join_tables(entries(x, "x", data.ids), "x", data.schema.names)
    if len(lengths) != len(data):
        raise ValueError(
            f"x has inputs for {len(lengths)} datasets, but there are {len(data)}. Pass shape "
            f"(m, {data.x.shape[1]}) for inputs common to all, or one array for each dataset."
        )
    x = read_points(x, like=like).x
    if y_std is not None:
        y_std = read_noise(y_std, data.ids, lengths)
        y_std = read_std(y_std, y_std.size if y_std.ndim else int(lengths.sum()), x.dtype)
    return Query(query_points(data.ids, lengths, x, y_std))


def query_points(
    ids: np.ndarray, lengths: Indices, x: CheckedArray, y_std: CheckedArray | None
) -> Datasets:
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return Datasets(ids, offsets, x, np.broadcast_to(np.zeros((), x.dtype), offsets[-1]), y_std)


def _is_common(x: Inspected, data: Datasets) -> bool:
    named_rows = data.schema.names and set(data.schema.names) <= set(row_names(x) or ())
    if is_table(x) or named_rows or not is_nested(x):
        return True
    width = data.x.shape[1]
    if isinstance(x, list | tuple):  # Nested lists spell an array; a list of arrays does not.
        rows = all(isinstance(row, list | tuple) and len(row) == width for row in x)
        if not rows or is_nested(x[0]):
            return False
    elif not is_stacked(x) or x.ndim != 2 or x.shape[1] != width:
        return False
    if width == 1 and len(x) == len(data) > 1:
        raise ValueError(
            f"x has shape ({len(x)}, 1), which could mean two things. Pass shape ({len(x)},) for "
            f"points common to all datasets, or ({len(x)}, 1, 1) for one point each."
        )
    return True


def positions_of(ids: np.ndarray, data: Datasets, name: str) -> Indices:
    """Where each id is among the fitted datasets."""
    positions = find(ids, data.ids)
    if unknown := ids[positions < 0].tolist():
        raise KeyError(
            f"{name} has {len(unknown):,} id(s) that were not fitted, such as {unknown[0]!r}; a "
            f"fitted one is {data.ids[:1].tolist()[0]!r}. Drop their rows, or add those datasets "
            "with fits.update."
        )
    return positions


def _by_id(query: Datasets, data: Datasets) -> tuple[Points, Indices, list[np.ndarray] | None]:
    """The rows of `query` in the order of the fitted datasets; none for those it lacks."""
    positions = positions_of(query.ids_by(data.by), data, "x")
    target = np.repeat(positions, query.lengths)
    order, lengths = np.argsort(target, kind="stable"), np.bincount(target, minlength=len(data))
    x = Points(query.x.take(order, axis=0, mode="wrap"), query.schema)
    if query.y_std is None:
        return x, lengths, None
    return x, lengths, np.split(query.y_std.take(order, mode="wrap"), np.cumsum(lengths)[:-1])
