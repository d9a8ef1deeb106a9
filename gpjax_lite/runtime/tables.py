"""Objects that print as tables, in text and in HTML."""

import abc
import html
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.typing import ArrayLike

from gpjax_lite.runtime.trees import is_concrete

_SHOWN = 8  # Longer arrays show their shape and range.


class Table(NamedTuple):
    title: list[str]
    rows: list[tuple[str, ...]]  # the first is the header

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        rows = [self.rows[0], ["-" * width for width in widths], *self.rows[1:]]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([*self.title, *lines])

    def html(self) -> str:
        def line(row: tuple[str, ...], tag: str) -> str:
            cells = (f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in row)
            return f"<tr>{''.join(cells)}</tr>"

        title = "<br>".join(map(html.escape, self.title))
        body = "".join(line(row, "td") for row in self.rows[1:])
        return f"<p>{title}</p><table><thead>{line(self.rows[0], 'th')}</thead>{body}</table>"


class Tabular(eqx.Module):
    """Prints as a table, in a terminal and in Jupyter."""

    @abc.abstractmethod
    def _table(self) -> Table: ...

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def number(value: ArrayLike, digits: int = 5) -> str:
    if not is_concrete(value):
        return jax.typeof(value).str_short()
    value = np.asarray(value)
    if value.size > _SHOWN:
        finite = value[np.isfinite(value)]
        extent = f"{finite.min():.3g} to {finite.max():.3g}" if finite.size else "nan"
        return f"shape {value.shape}, {extent}"
    text = ", ".join(f"{entry:.{digits}g}" for entry in value.flat)
    return f"[{text}]" if value.ndim else text
