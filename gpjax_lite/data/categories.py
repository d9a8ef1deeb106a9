"""Columns of text or categories, as codes whose order has no meaning.

A whole number is its own code, so it means the same in a plain array. Any other level is coded by
its position among the levels.
"""

import re
from collections.abc import Sequence

import numpy as np

from gpjax_lite._typing import Inspected
from gpjax_lite.data.schema import Levels

_EXACT = 2**24  # Whole numbers below this size survive float32.
# A date or a time, or a number with any currency, separators, exponent or percent sign.
_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_UNPARSED = re.compile(
    r"(\d{4}[-/]\d\d?|\d\d?/\d{4}|\d{1,4}[-/.]\d\d?[-/.]\d{1,4})([ T].*)?|\d{4}-?[QW]\d\d?"
    rf"|\d\d?:\d\d.*|(\d+[- ])?{_MONTH}[- ](\d\d?,? )?\d+|[-+$€£]*[\d.,][\d., ]*([eE][-+]?\d+)?%?"
)


def is_declared_category(column: Inspected) -> bool:
    """Whether a column of pandas, polars or Arrow has a categorical type."""
    kind = getattr(column, "dtype", None) or getattr(column, "type", None)
    return type(kind).__name__ in ("CategoricalDtype", "Categorical", "Enum", "DictionaryType")


def read_categories(column: Inspected) -> tuple[np.ndarray, Levels] | None:
    """The codes, NaN where a level is missing, and the levels. None for any other column."""
    if isinstance(column, str):  # in a dict that holds one point
        return np.zeros((), int), (str(column),)
    if not (is_declared_category(column) or (np.iterable(column) and _starts_with_text(column))):
        return None
    items = (
        column.to_pylist() if hasattr(column, "to_pylist") else np.asarray(column, object).tolist()
    )
    plain = {item: _level(item) for item in set(items) if not is_missing(item)}
    levels = tuple(sorted(set(plain.values()), key=lambda level: (isinstance(level, str), level)))
    known = dict(zip(levels, codes_of(levels), strict=True))
    codes = {item: known[level] for item, level in plain.items()}
    found = np.fromiter((codes.get(item, np.nan) for item in items), float, len(items))
    return found if np.isnan(found).any() else found.astype(int), levels


def are_own_codes(levels: Levels) -> bool:
    return all(isinstance(level, int) and abs(level) < _EXACT for level in levels)


def codes_of(levels: Levels) -> Sequence[int]:
    return list(map(int, levels)) if are_own_codes(levels) else range(len(levels))


def is_missing(item: Inspected) -> bool:
    is_nan = isinstance(item, float) and item != item
    return is_nan or item is None or type(item).__name__ in ("NAType", "NaTType")


def _starts_with_text(column: Inspected) -> bool:
    items = (item.as_py() if hasattr(item, "as_py") else item for item in column)
    return isinstance(next((item for item in items if not is_missing(item)), None), str)


def _level(item: object) -> str | int | float:
    if isinstance(item, int | float | np.number):
        return int(item) if float(item).is_integer() else float(item)
    return str(item)


def is_unparsed(text: str) -> bool:
    """Whether it spells a number, a date or a time."""
    return bool(_UNPARSED.fullmatch(text.strip()))


def refuse_unparsed(levels: Levels, name: str) -> None:
    """As categories, dates or numbers that were left as text would silently lose their order."""
    unparsed = [level for level in levels if is_unparsed(str(level))]
    if 2 * len(unparsed) > len(levels):
        raise TypeError(
            f"{name} holds text that looks like numbers or dates, such as {unparsed[0]!r}. Parse "
            "it, as with pandas.to_numeric or to_datetime. If it names groups with no order, give "
            "the column a category type."
        )
