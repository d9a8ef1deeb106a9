"""A search space of real, log-scaled, integer and categorical columns."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Float

from gpjax_lite.data.dataset import Points
from gpjax_lite.data.schema import Schema

Rows = Float[np.ndarray, "_rows d"]
ColumnMask = Bool[np.ndarray, " d"]

_SAME = 1e-4  # of a real column's range: points that are closer in every column count as one


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """Its methods work on the model's scale: a log column as its log, a category by position.

    Attributes:
        ends: The least and the greatest value of each column, in the user's units.
        log: The columns that the model sees on a log scale.
        whole: The columns of integers or categories.
        choices: The categories of each column that has any, by the column's position.
        schema: The names and kinds of the columns, as the model sees them.
    """

    ends: Float[np.ndarray, "2 d"]
    log: ColumnMask
    whole: ColumnMask
    choices: Mapping[int, tuple[object, ...]]
    schema: Schema

    @property
    def box(self) -> Float[np.ndarray, "2 d"]:
        return self.encoded(self.ends)

    @property
    def categorical(self) -> ColumnMask:
        return np.isin(np.arange(len(self.log)), list(self.choices))

    @property
    def varying(self) -> ColumnMask:
        return self.ends[0] < self.ends[1]

    @property
    def size(self) -> float:
        """How many points it holds."""
        if (self.varying & ~self.whole).any():
            return math.inf
        return math.prod((self.ends[1] - self.ends[0] + 1).tolist())

    def encoded(self, values: Rows) -> Rows:
        return np.log(values, where=self.log, out=np.array(values, float))

    def decoded(self, rows: Rows) -> Rows:
        """The nearest points of the space, in the user's units. An end comes back exactly."""
        values, (lower, upper) = np.exp(rows, where=self.log, out=np.array(rows, float)), self.box
        values = np.clip(np.where(self.whole, np.rint(values), values), *self.ends)
        return np.select([rows <= lower, rows >= upper], list(self.ends), values)

    def nearest(self, rows: Rows) -> Rows:
        return self.encoded(self.decoded(rows))

    def points(self, rows: Rows) -> Points:
        return Points(rows, self.schema)

    def from_unit_cube(self, shares: Rows) -> Rows:
        """Uniform shares give uniform points, in which an integer at an end has a full share."""
        lower, upper = self.encoded(self.ends + np.outer([-0.5, 0.5], self.whole))
        return self.nearest(lower + shares * (upper - lower))

    def every_point(self) -> Rows:
        """For a space of finite `size`."""
        counts = (self.ends[1] - self.ends[0] + 1).astype(int)
        places = np.arange(counts.prod())[:, None] // (counts.cumprod() // counts) % counts
        return self.encoded(self.ends[0] + places)

    def gaps(self, row: Float[np.ndarray, " d"], others: Rows) -> Rows:
        """How far each entry is from `row`'s, as a share of its range. Categories are 1 apart."""
        lower, upper = self.box
        shares = np.abs(others - row) / np.where(self.varying, upper - lower, np.abs(upper) + 1)
        return np.where(self.categorical, shares > 0, shares)

    def is_among(self, row: Float[np.ndarray, " d"], others: Rows) -> bool:
        return bool((self.gaps(row, others) <= np.where(self.whole, 0, _SAME)).all(1).any())
