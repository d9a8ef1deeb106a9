"""What the plots share: axes, labels, dates, and the inputs at which curves are drawn."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpjax_lite._typing import AnyArray, Keywords, UserArray
from gpjax_lite.data.dataset import Data, Points
from gpjax_lite.data.reading import read_points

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

    @staticmethod
    def of(column: int, like: Data | Points, given: UserArray | None = None) -> "AxisSpec":
        """Named as in `like`, or else after the `given` series."""
        schema = like.schema
        name = schema.names[column] if schema.names else getattr(given, "name", None)
        if name is None:
            name = "x" if like.x.shape[1] == 1 else f"x[{column}]"
        origin = schema.origins[column] if schema.origins else 0.0
        return AxisSpec(column, str(name), column in schema.dates, origin)

    def __call__(self, x: UserArray) -> np.ndarray:
        """The positions of some rows that have been read."""
        values = np.asarray(x, float)[:, self.column] + self.origin
        return (values * _MILLISECONDS_PER_DAY).round().astype("M8[ms]") if self.dated else values

    def mark(self, axis: Axis, ticks: int = 8) -> None:
        axis.set_label_text(self.name, **LITERAL)
        if self.dated:
            locator = matplotlib.dates.AutoDateLocator(minticks=2, maxticks=ticks)
            axis.set_major_locator(locator)
            axis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator))


class Line(NamedTuple):
    """Inputs that differ in one column only, in its order."""

    points: Points
    axis_spec: AxisSpec

    @staticmethod
    def of(x: UserArray | None, data: Data | None = None) -> "Line":
        """The caller's inputs, or else a grid over the data."""
        if x is None:
            if data is None:
                raise ValueError("x is None. Pass the inputs at which to draw.")
            if data.x.shape[1] > 1:
                raise ValueError(
                    f"The inputs have {data.x.shape[1]} columns. Pass x in which one column "
                    "varies and the others are constant or, for two columns, use plot.surface."
                )
            count = int(np.clip(2 * len(data.y), 512, 2048))
            return Line(Points(extent(data, 0, count)[:, None], data.schema), AxisSpec.of(0, data))
        points = read_points(x, like=data)
        rows = np.asarray(points.x)
        varying = np.flatnonzero((rows != rows[:1]).any(0))
        if len(varying) != 1:
            raise ValueError(
                f"x has shape {rows.shape}, and {len(varying)} of its columns vary. A curve needs "
                "one that varies, with any others constant."
            )
        axis_spec = AxisSpec.of(int(varying[0]), points if data is None else data, x)
        return Line(points._replace(x=rows[np.argsort(rows[:, axis_spec.column])]), axis_spec)

    @property
    def at(self) -> np.ndarray:
        return self.axis_spec(self.points.x)

    def holds(self, x: UserArray) -> np.ndarray:
        """Which rows of `x` agree with the line in its constant columns."""
        return np.delete(np.asarray(x) == self.points.x[:1], self.axis_spec.column, axis=1).all(1)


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
