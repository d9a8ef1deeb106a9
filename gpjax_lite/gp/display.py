"""A model as a table of its parameters."""

from collections.abc import Collection

import numpy as np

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
        (name, _value(p), ", ".join(_notes(p, name in on_bound)))
        for name, p in parameters(model).items()
    ]
    return Table(lines, [("parameter", "value", "notes"), *rows])


def _value(parameter: Parameter) -> str:
    """With the names of its columns, if it has them and they are few."""
    labels, value = parameter.spec.labels, parameter.value
    by_column = labels is not None and parameter.spec.each_ndim is None
    if labels is None or not by_column or np.shape(value) != labels.values.shape or len(value) > 8:
        return number(value)
    return ", ".join(f"{name}: {number(v)}" for name, v in zip(labels.values, value, strict=True))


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
