"""What the plots share: axes, labels, dates, and the inputs at which curves are drawn."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpjax_lite._typing import AnyArray, Keywords, UserArray
from gpjax_lite.data.categories import codes_of
from gpjax_lite.data.dataset import Data, Points
from gpjax_lite.data.reading import read_points
from gpjax_lite.data.schema import Kind, Levels, Schema, column_positions

try:
    import matplotlib.dates
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.typing import ColorType
except ImportError as error:
    raise ImportError('Plots need matplotlib: pip install "gpjax-lite[plot]".') from error

GivenAxes = Axes | Sequence[Axes] | np.ndarray | None  # what a caller passes to draw on

LITERAL: Keywords = {"parse_math": False, "usetex": False}  # A user's `$` or `_` is not markup.
_MILLISECONDS_PER_DAY = 86_400_000


def panels(
    axes: GivenAxes, count: int, columns: int, size: tuple[float, float], sharex: bool = False
) -> np.ndarray:
    """`count` axes in a flat array: the caller's, or those of a new figure."""
    if axes is not None:
        axes = np.array(axes, object).ravel()
        if len(axes) < count or not all(isinstance(ax, Axes) for ax in axes):
            raise ValueError(f"This plot needs {count} matplotlib axes, and got {axes.tolist()}.")
        return axes[:count]
    rows = math.ceil(count / columns)
    size = columns * size[0], rows * size[1]
    grid = plt.subplots(
        rows, columns, figsize=size, layout="constrained", squeeze=False, sharex=sharex
    )
    for spare in grid[1].flat[count:]:
        spare.remove()
    return grid[1].ravel()[:count]


def panel(ax: Axes | None) -> Axes:
    return panels(ax, 1, 1, (7, 4))[0]


class AxisSpec(NamedTuple):
    """One column of the inputs, as an axis of a plot."""

    column: int
    name: str
    dated: bool
    origin: float = 0.0
    levels: Levels = ()

    @staticmethod
    def of(column: int, like: Data | Points, given: UserArray | None = None) -> "AxisSpec":
        """Named as in `like`, or else after the `given` series."""
        schema = like.schema
        name = schema.names[column] if schema.names else getattr(given, "name", None)
        if name is None:
            name = "x" if like.x.shape[1] == 1 else f"x[{column}]"
        origin = schema.origins[column] if schema.origins else 0.0
        return AxisSpec(
            column, str(name), column in schema.dates, origin, dict(schema.levels).get(column, ())
        )

    def __call__(self, x: UserArray) -> np.ndarray:
        """The positions of some rows that have been read."""
        values = np.asarray(x, float)[:, self.column] + self.origin
        return (values * _MILLISECONDS_PER_DAY).round().astype("M8[ms]") if self.dated else values

    def mark(self, axis: Axis, ticks: int = 8) -> None:
        axis.set_label_text(self.name, **LITERAL)
        if 0 < len(self.levels) <= 3 * ticks:
            axis.set_ticks(list(codes_of(self.levels)), list(map(str, self.levels)), **LITERAL)
        if self.dated:
            locator = matplotlib.dates.AutoDateLocator(minticks=2, maxticks=ticks)
            axis.set_major_locator(locator)
            axis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator))


class Line(NamedTuple):
    """Inputs in the order of one column."""

    points: Points
    axis_spec: AxisSpec

    @staticmethod
    def of(x: UserArray | None, data: Data | None = None, along: Hashable = None) -> "Line":
        """The caller's inputs; or else a grid over one column, or the observed rows of several."""
        if x is not None:
            points = read_points(x, like=data)
        elif data is None:
            raise ValueError("x is None. Pass the inputs at which to draw.")
        elif data.x.shape[1] == 1:
            return Line.over(data, 0)
        else:
            kept = np.isfinite(np.asarray(data.x)).all(1) & (~data.missing | data.missing.all())
            points = Points(np.asarray(data.x)[kept], data.schema)
        rows = np.asarray(points.x)
        varying = np.flatnonzero((rows != rows[:1]).any(0)).tolist()
        if x is not None and not varying:
            raise ValueError(f"x has shape {rows.shape}, and none of its columns varies.")
        column = _axis_column(points.schema, varying, along, rows.shape[1])
        rows = rows[np.argsort(rows[:, column], kind="stable")]
        return Line(points._replace(x=rows), AxisSpec.of(column, points, x))

    @staticmethod
    def over(data: Data, column: int) -> "Line":
        """A grid over one column of the data, with the others as in their first row."""
        count, levels = int(np.clip(2 * len(data.y), 512, 2048)), dict(data.schema.levels)
        grid = sorted(codes_of(levels[column])) if column in levels else extent(data, column, count)
        rows = np.repeat(np.asarray(data.x)[:1], len(grid), axis=0)
        rows[:, column] = grid
        return Line(Points(rows, data.schema), AxisSpec.of(column, data))

    @property
    def at(self) -> np.ndarray:
        return self.axis_spec(self.points.x)

    def holds(self, x: UserArray) -> np.ndarray:
        """Which rows of `x` agree with the line in its constant columns."""
        rows = np.asarray(self.points.x)
        constant = (rows == rows[:1]).all(0)
        constant[self.axis_spec.column] = False
        return (np.asarray(x) == rows[:1])[:, constant].all(1)


def _axis_column(schema: Schema, varying: list[int], along: Hashable, width: int) -> int:
    """The column that `along` names; or else, of those that vary, a time, a number, or any."""
    if along is None:
        order = [Kind.CATEGORY, Kind.NUMBER]
        return min(varying or [0], key=lambda i: [schema.kind(i) == k for k in order])
    if isinstance(along, int) and along not in (schema.names or ()) and 0 <= along < width:
        return along
    return column_positions([along], schema.names or range(width), "x")[0]


def extent(data: Data | Points, column: int, count: int) -> np.ndarray:
    """Evenly spaced values over one column, and a little beyond unless that would pass 0."""
    values = np.asarray(data.x)[:, column]
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1, values.dtype)
    low, high = values.min(), values.max()
    margin = 0.03 * (high - low) or 0.5
    start = low if 0 <= low <= margin else low - margin  # Some kernels have no inputs below 0.
    return np.linspace(start, high + margin, count, dtype=values.dtype)


def band(
    ax: Axes,
    line: Line,
    ends: Iterable[AnyArray],
    colour: ColorType,
    alpha: float,
    label: str | None = None,
) -> None:
    ax.fill_between(line.at, *map(np.asarray, ends), color=colour, alpha=alpha, lw=0, label=label)


def scatter(ax: Axes, line: Line, data: Data) -> None:
    """The observed rows that lie on the line, with their error bars."""
    kept = ~data.missing & line.holds(data.x)
    if not kept.any():
        return
    at, y = line.axis_spec(np.asarray(data.x)[kept]), np.asarray(data.y)[kept]
    style: Keywords = {"color": "0.15", "zorder": 1.5, "rasterized": len(y) > 5000}
    if data.y_std is not None:
        std = np.asarray(data.y_std)[kept]
        ax.vlines(at, y - std, y + std, lw=0.6, **style)
    ax.plot(at, y, ".", ms=np.clip(60 / len(y) ** 0.5, 1, 6), label="data", **style)
