"""The ids of datasets, and how they are matched whatever type spells them."""

import contextlib
import datetime
import difflib
from collections.abc import Hashable

import numpy as np
from jaxtyping import Int

from gpjax_lite._typing import Inspected
from gpjax_lite.data.conversion import has_time_zone

_SUGGESTED = 10_000  # ids that are searched for one like a misspelt one


class Labels:
    """The ids, or the names of columns, that go with the first axis of a parameter's value."""

    def __init__(self, values: Inspected):
        self.values = as_ids(values)

    def fit(self, shape: tuple[int, ...]) -> bool:
        """Whether a value of this shape has one entry for each."""
        return shape == self.values.shape

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Labels) and self.values.shape == other.values.shape
        return self is other or (same and keys_of(self.values) == keys_of(other.values))

    def __hash__(self) -> int:
        return hash(tuple(keys_of(self.values[:8])))

    def __repr__(self) -> str:
        return f"Labels({self.values})"


def as_ids(ids: Inspected) -> np.ndarray:
    """Ids as an array of one plain type where they have one, and otherwise of objects."""
    if has_time_zone(ids):
        ids = ids.to_pylist() if hasattr(ids, "to_pylist") else list(ids)
    if not isinstance(ids, list | tuple) and (ids := np.asarray(ids)).dtype.kind != "O":
        return ids
    objects = np.fromiter(ids, object, len(ids))
    kinds = set(map(type, objects))
    plain = len(kinds) == 1 and issubclass(kinds.pop(), str | int | float | np.generic)
    return np.array(objects.tolist()) if plain else objects


def keys_of(ids: np.ndarray) -> list[Hashable]:
    """For each id, a value that is equal for equal ids: a date at any resolution, for instance."""
    if ids.dtype.kind in "mM":
        return [(ids.dtype.kind, time) for time in ids]
    return list(map(_key, ids)) if ids.dtype.kind == "O" else ids.tolist()


def _key(id: Inspected) -> Hashable:
    if isinstance(id, tuple):
        return tuple(map(_key, id))
    if hasattr(id, "to_timestamp"):  # A pandas period stands for its start.
        id = id.to_timestamp()
    if isinstance(id, datetime.timedelta):
        id = id.to_numpy() if hasattr(id, "to_numpy") else np.timedelta64(id)
    elif isinstance(id, datetime.date) and getattr(id, "tzinfo", None) is None:
        id = id.to_numpy() if hasattr(id, "to_numpy") else np.datetime64(id)
    return (id.dtype.kind, id) if isinstance(id, np.datetime64 | np.timedelta64) else id


def find(wanted: np.ndarray, among: np.ndarray) -> Int[np.ndarray, " wanted"]:
    """The position of each wanted id among others, or -1."""
    positions = {key: i for i, key in enumerate(keys_of(among))}
    return np.array([positions.get(key, -1) for key in keys_of(wanted)], int)


def locate(ids: np.ndarray, id: Inspected) -> int:
    """Where one id is, or -1. Text may spell a date."""
    if ids.dtype.kind == "M" and isinstance(id, str):
        with contextlib.suppress(ValueError):
            id = np.datetime64(id)
    wanted = as_ids([id])
    alike = wanted.dtype.kind == ids.dtype.kind != "O"
    return int(next(iter(np.flatnonzero(ids == wanted) if alike else find(wanted, ids)), -1))


def position_of(ids: np.ndarray, id: Inspected) -> int:
    """`locate`, with an error for an id that is not there."""
    if (position := locate(ids, id)) >= 0:
        return position
    near = difflib.get_close_matches(str(id), map(str, ids[:_SUGGESTED]), 1)
    advice = f"Did you mean {near[0]}?" if near else f"The first id is {ids[0]}."
    raise KeyError(f"No dataset has the id {id!r}. {advice}")


def are_positions(ids: np.ndarray) -> bool:
    """Whether they only count from 0, as the ids of a plain list of datasets do."""
    return ids.dtype.kind in "iu" and np.array_equal(ids, np.arange(len(ids)))
