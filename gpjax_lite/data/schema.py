"""What the columns of some inputs mean, so that later inputs can be matched to them."""

import dataclasses
import enum
from collections.abc import Hashable, Iterable, Sequence

from gpjax_lite._typing import ColumnNames

Levels = tuple[str | int | float, ...]  # of a column of categories


class Kind(enum.StrEnum):
    """What a column held before it became numbers. Dates and durations become days."""

    NUMBER = "numbers"
    DATE = "dates without a time zone"
    ZONED = "dates with a time zone"
    DURATION = "durations"
    CATEGORY = "categories"


@dataclasses.dataclass(frozen=True)
class Schema:
    """The names and kinds of the columns of x. The default is that of a plain array.

    Attributes:
        names: None if the inputs were not a table.
        times: The position and the kind of each column that held dates or durations.
        origins: What was subtracted from each column so that float32 resolves it, if anything.
        checks_kinds: False for a file of format version 1 or 2, which recorded only dates.
        levels: The position and the levels of each column of text or categories.
    """

    names: ColumnNames = None
    times: tuple[tuple[int, Kind], ...] = ()
    origins: tuple[float, ...] = ()
    checks_kinds: bool = True
    levels: tuple[tuple[int, Levels], ...] = ()

    @staticmethod
    def of(contents: Iterable[Kind | Levels], names: ColumnNames = None) -> "Schema":
        """From each column's `content`."""
        pairs = list(enumerate(contents))
        times = tuple((i, v) for i, v in pairs if isinstance(v, Kind) and v != Kind.NUMBER)
        return Schema(names, times, levels=tuple((i, v) for i, v in pairs if isinstance(v, tuple)))

    @property
    def dates(self) -> tuple[int, ...]:
        """The positions of the columns that held dates."""
        return tuple(i for i, kind in self.times if kind != Kind.DURATION)

    def kind(self, column: int) -> Kind:
        return found if isinstance(found := self.content(column), Kind) else Kind.CATEGORY

    def content(self, column: int) -> Kind | Levels:
        """A column's levels if it has any, and otherwise its kind."""
        return dict((*self.times, *self.levels)).get(column, Kind.NUMBER)

    def label(self, name: str, column: int) -> str:
        """How a message refers to one column of the argument called `name`."""
        return f"{name}[{self.names[column]!r}]" if self.names else f"Column {column} of {name}"

    def for_model(self) -> "Schema | None":
        """What a fitted model remembers: nothing of a plain array."""
        return dataclasses.replace(self, origins=()) if self.names or self.times else None


def column_positions(wanted: Sequence[Hashable], found: Sequence[Hashable], name: str) -> list[int]:
    """Where each wanted column is among those found in the argument called `name`."""
    if missing := [column for column in wanted if column not in found]:
        raise ValueError(
            f"{name} lacks the columns {missing}: it has {list(found)}, and the "
            f"model's inputs are {list(wanted)}."
        )
    positions = {column: i for i, column in enumerate(found)}
    return [positions[column] for column in wanted]


def different_kinds(label: str, found: Kind, wanted: Kind, source: str) -> ValueError:
    """The error for a column that holds another kind than it does in `source`."""
    advice = {
        (Kind.DATE, Kind.ZONED): "Give the dates their zone, as with tz_localize.",
        (Kind.ZONED, Kind.DATE): "Convert them to that clock, and drop the zone.",
    }
    for times in (Kind.DATE, Kind.ZONED):
        advice[Kind.CATEGORY, times] = "If they are text, parse them, as with pandas.to_datetime."
    in_days = wanted not in (Kind.NUMBER, Kind.CATEGORY)
    default = f"Pass {wanted}{', which count in days' * in_days}."
    return ValueError(
        f"{label} holds {found}, but {source} had {wanted} there. "
        f"{advice.get((found, wanted), default)}"
    )
