"""Models and fits as tables of their parameters, in text and in HTML."""

import abc
import html
from collections.abc import Collection
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from gpjax_lite.compilation import is_concrete
from gpjax_lite.params.declare import Parameter
from gpjax_lite.params.module import Parametrised, parameters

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


def describe(
    title: str,
    model: Any,
    evidence: Any = None,
    on_bound: Collection[str] = (),
    dated: bool = False,
) -> Table:
    """The table of a model's parameters."""
    parts = (model.kernel, model.mean, model.likelihood, model.inference)
    lines = [f"{title}: {', '.join(map(formula, parts))}"]
    if evidence is not None:
        lines.append(f"log marginal likelihood {number(evidence, digits=7)}")
    if dated:
        lines.append("dates count in days")
    rows = [
        (name, number(p.value), ", ".join(_notes(p, name in on_bound)))
        for name, p in parameters(model).items()
    ]
    return Table(lines, [("parameter", "value", "notes"), *rows])


def formula(part: Any) -> str:
    """A short name for one part of a model, such as `RBF + RBF * Periodic`."""
    if isinstance(part, Parametrised):
        return part.formula()
    return getattr(part, "__name__", type(part).__name__)


def number(value: Any, digits: int = 5) -> str:
    if not is_concrete(value):
        return jax.typeof(value).str_short()
    value = np.asarray(value)
    if value.size > _SHOWN:
        finite = value[np.isfinite(value)]
        extent = f"{finite.min():.3g} to {finite.max():.3g}" if finite.size else "nan"
        return f"shape {value.shape}, {extent}"
    text = ", ".join(f"{entry:.{digits}g}" for entry in value.flat)
    return f"[{text}]" if value.ndim else text


def _notes(parameter: Parameter, on_bound: bool) -> list[str]:
    spec, bounds = parameter.spec, parameter.bounds
    notes = {
        "fixed": spec.fixed,
        "left out": spec.left_out,
        "shared": spec.shared,
        "has a prior": spec.prior is not None,
        f"bounds ({', '.join(map(number, bounds or ()))})": bounds is not None,
        "on a bound": on_bound,
    }
    return [note for note, applies in notes.items() if applies]
