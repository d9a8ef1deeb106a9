"""A model as a table of its parameters."""

from collections.abc import Collection

from gpjax_lite._typing import Scalar
from gpjax_lite.inference.model import AbstractModel
from gpjax_lite.parameters.module import parameters, short_name
from gpjax_lite.parameters.spec import Parameter
from gpjax_lite.runtime.tables import Table, number


def describe(
    title: str,
    model: AbstractModel,
    evidence: Scalar | None = None,
    on_bound: Collection[str] = (),
    dated: bool = False,
) -> Table:
    """The table of a model's parameters."""
    parts = [*model.parts] + [model.transform] * (model.transform is not None)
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
