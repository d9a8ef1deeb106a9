"""What any batch of fits does, whether its datasets have one model or several."""

import abc
import operator
from collections.abc import Hashable, Iterator
from typing import ClassVar

import numpy as np
from jaxtyping import Float

from gpjax_lite._typing import Inspected
from gpjax_lite.batch.datasets import Datasets, Indices, groups_of
from gpjax_lite.batch.queries import Query, positions_of, query_points
from gpjax_lite.data.dataset import Points
from gpjax_lite.data.labels import as_ids, locate, position_of
from gpjax_lite.data.reading import read_points, read_std
from gpjax_lite.fitting.result import Fit
from gpjax_lite.gp.prediction_table import check_table, known_noise, with_predictions
from gpjax_lite.gp.prepare import require_std
from gpjax_lite.runtime.errors import Advice, Advising
from gpjax_lite.runtime.tables import Tabular

_POINTS = 2**20  # that are predicted at a time, padding included


class AbstractFits(Advising, Tabular):
    """A fit for each of some datasets, in their order."""

    _advice: ClassVar[Advice] = {
        ("predict", "forecast"): "Use predict_y(x), or predict_table(table).",
        ("items", "keys", "values"): "Use fits.ids, fits.by_id(id) or zip(fits.ids, fits).",
        ("save",): "Use gpjax_lite.save(path, fits).",
    }

    @property
    @abc.abstractmethod
    def datasets(self) -> Datasets:
        """The training data."""

    @abc.abstractmethod
    def __getitem__(self, position: int) -> Fit:
        """The fit of the dataset at `position`. One out of range raises `IndexError`."""

    @abc.abstractmethod
    def summarise(
        self, indices: Indices, query: Query, level: float
    ) -> Float[np.ndarray, "4 datasets m"]:
        """Summarise predictions of new observations, as `predict_table` reports them.

        Args:
            indices: The positions of some datasets.
            query: The m padded test inputs of each of those.
            level: The probability of the central interval.

        Returns:
            The mean, standard deviation, lower end and upper end: `(4, len(indices), m)`.
        """

    @property
    def ids(self) -> np.ndarray:
        """The id of each dataset, in order."""
        return self.datasets.ids

    def __len__(self) -> int:
        return len(self.datasets)

    def __iter__(self) -> Iterator[Fit]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, id: Hashable) -> bool:
        """Whether a dataset has this `id`."""
        return locate(self.ids, id) >= 0

    def by_id(self, id: Hashable) -> Fit:
        """The `Fit` of the dataset with this `id`. An unknown one raises `KeyError`."""
        return self[position_of(self.ids, id)]

    def id_columns(self) -> dict[Hashable, np.ndarray]:
        """The ids, in the columns from which they were read."""
        by = self.datasets.by or ("id",)
        parts = [self.ids] if len(by) == 1 else map(as_ids, zip(*self.ids, strict=True))
        return dict(zip(by, parts, strict=True))

    def predict_table[T](
        self, table: T, level: float = 0.95, y_std: str | float | None = None
    ) -> T:
        """`Fit.predict_table`, with each row predicted by the dataset that its id columns name.

        Args:
            table: A data frame of pandas or polars, or an Arrow table, with the id and input
                columns.
            level: The probability of the central interval.
            y_std: After a fit with known noise, that of these rows: a column's name, or a number.

        Returns:
            The same kind of table, with the further columns `mean`, `std`, `lower` and `upper`.

        Raises:
            ValueError: If the training data did not come from `Datasets.from_table`, the columns do
                not match, or `y_std` is needed and missing.
            KeyError: If an id was not fitted.
        """
        data = self.datasets
        given: Inspected = table
        if not data.by:
            raise ValueError(
                "These fits do not know which columns hold their ids. Read the training data with "
                "Datasets.from_table(table, by=, x=, y=), or use predict_y."
            )
        check_table(given, data.schema)
        require_std(data.whole, std := known_noise(given, y_std))
        x = read_points(given, "table", like=Points(data.x, data.schema)).x
        results = np.empty((4, len(x)), x.dtype)
        if not len(x):
            return with_predictions(table, results)
        std = None if std is None else read_std(std, len(x), x.dtype)
        ids, group = groups_of(given, data.by)
        positions, order = positions_of(ids, data, "table"), np.argsort(group, kind="stable")
        lengths = np.bincount(group)
        starts = np.cumsum(lengths) - lengths
        for members in _alike(lengths):
            real = np.arange(lengths[members].max())[None] < lengths[members, None]
            rows = order[(starts[members, None] + np.arange(real.shape[1])[None])[real]]
            points = query_points(
                ids[members], lengths[members], x[rows], None if std is None else std[rows]
            )
            results[:, rows] = self.summarise(positions[members], Query(points), level)[:, real]
        return with_predictions(table, results)

    def _position(self, position: int) -> int:
        if not isinstance(position, int | np.integer) and not hasattr(position, "dtype"):
            raise TypeError(f"fits[...] takes a position. For an id, use fits.by_id({position!r}).")
        if not -len(self) <= operator.index(position) < len(self):
            raise IndexError(f"There is no dataset {position} among {len(self)}. Try by_id.")
        return operator.index(position) % len(self)


def _alike(lengths: Indices) -> Iterator[Indices]:
    """Groups of datasets that are asked about a similar number of points, so little is padding."""
    classes = np.log2(np.maximum(lengths, 16) - 1).astype(int) // 3
    for members in (np.flatnonzero(classes == found) for found in np.unique(classes)):
        count = -(-len(members) * lengths[members].max() // _POINTS)
        yield from np.array_split(members, min(count, len(members)))
