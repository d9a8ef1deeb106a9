"""Models and fits as tables of their parameters, in text and in HTML."""

from collections.abc import Collection
from typing import Any

from gpjax_lite.parameters.declare import Parameter
from gpjax_lite.parameters.module import Parametrised, parameters
from gpjax_lite.runtime.tables import Table, number


def describe(
    title: str,
    model: Any,
    evidence: Any = None,
    on_bound: Collection[str] = (),
    dated: bool = False,
) -> Table:
    """The table of a model's parameters."""
    parts = (model.kernel, model.mean, model.likelihood, model.inference)
    lines = [f"{title}: {', '.join(map(short_name, parts))}"]
    if evidence is not None:
        lines.append(f"log marginal likelihood {number(evidence, digits=7)}")
    if dated:
        lines.append("dates count in days")
    rows = [
        (name, number(p.value), ", ".join(_notes(p, name in on_bound)))
        for name, p in parameters(model).items()
    ]
    return Table(lines, [("parameter", "value", "notes"), *rows])


def short_name(part: Any) -> str:
    """A short name for one part of a model, such as `RBF + RBF * Periodic`."""
    if isinstance(part, Parametrised):
        return part.short_name()
    return getattr(part, "__name__", type(part).__name__)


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
