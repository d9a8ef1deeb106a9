"""A model as a table of its parameters."""

from collections.abc import Collection, Mapping

import numpy as np

from gpjax_lite._typing import Scalar
from gpjax_lite.data.labels import Labels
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
    labels: Mapping[str, Labels] | None = None,
) -> Table:
    """The table of a model's parameters. For a batch, `labels` names the entries of each."""
    parts = [*model.parts] + [model.transform] * (model.transform is not None)
    lines = [f"{title}: {', '.join(map(short_name, parts))}"]
    if evidence is not None:
        lines.append(f"log marginal likelihood {number(evidence, digits=7)}")
    if dated:
        lines.append("dates count in days")
    rows = [
        (name, _value(p, (labels or {}).get(name)), ", ".join(_notes(p, name in on_bound)))
        for name, p in parameters(model).items()
    ]
    return Table(lines, [("parameter", "value", "notes"), *rows])


def _value(parameter: Parameter, labels: Labels | None) -> str:
    """With the names of its columns, if it has them and they are few."""
    value, is_stacked = parameter.value, parameter.spec.each_ndim is not None
    labels = labels if is_stacked else parameter.spec.labels
    if labels is None or not labels.fit(np.shape(value)[is_stacked:]) or len(labels.values) > 8:
        return number(value)
    return ", ".join(f"{name}: {number(v)}" for name, v in zip(labels.values, value.T, strict=True))


def _notes(parameter: Parameter, on_bound: bool) -> list[str]:
    spec, bounds = parameter.spec, parameter.bounds
    notes = {
        "fixed": spec.fixed,
        "unset": spec.left_out,
        "shared": spec.shared,
        "pooled": spec.pooled,
        "has a prior": bool(spec.prior or spec.relative),
        f"bounds ({', '.join(map(number, bounds or ()))})": bounds is not None,
        "on a bound": on_bound,
    }
    return [note for note, applies in notes.items() if applies]
