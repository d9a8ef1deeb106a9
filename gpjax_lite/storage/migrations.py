"""Bring the description in an older file up to the present format, one version at a time.

A class that only changed its name needs no migration: give it an alias in the registry.
"""

from collections.abc import Callable

from gpjax_lite._typing import JSON
from gpjax_lite.storage.registry import PREFIX

VERSION = 4


def migrate(content: JSON, version: int) -> JSON:
    """`content` as the present release would have written it."""
    for step in _STEPS[version - 1 :]:
        content = _map_objects(step, content)
    return content


def _map_objects(function: Callable[[JSON], JSON], node: JSON) -> JSON:
    """Apply `function` to every object's node, the outermost first."""
    if isinstance(node, list):
        return [_map_objects(function, item) for item in node]
    if not isinstance(node, dict):
        return node
    node = function(node) if node.get("type") == "object" else node
    return {key: _map_objects(function, item) for key, item in node.items()}


def _from_version_1(node: JSON) -> JSON:
    """Version 1 matched a model to its outputs when it was built, rather than with its data."""
    fields = dict(node["fields"])
    match _kind(node):
        case "Posterior":
            # The other states changed, and the reader makes them anew.
            fields["state"] = fields["state"] if _kind(fields["state"]) == "ExactState" else None
            fields["prepared"] = _prepared(fields.pop("model"))
        case "Averaged":
            fields["model"] = _prepared(fields["model"])
        case "Functions":
            fields["mean"] = _matched(fields["mean"])
        case "GP" | "Model":
            return _object(_kind(node), fields | {"mean": _declared_mean(node)})
        case "GradientMean":
            return _object("GradientMean", {"mean": _declared_mean(node)}, {})
        case "OutputMean" | "OutputNoise" if _kind(fields["outputs"]) != "Outputs":
            del fields["outputs"]
            plain = "ConstantMean" if _kind(node) == "OutputMean" else "Gaussian"
            return _object(plain, fields, node["parameters"])
        case "Evidence":
            names = {"rows": "num_observed", "rest": "correction", "shift": "intercept"}
            # An exact state's shortfall is zero, with the batch axes that a diagnosis needs.
            names["shortfall"] = "diagnosis"
            fields = {names.get(k, k): v for k, v in fields.items()}
    return node | {"fields": fields}


def _prepared(gp: JSON) -> JSON:
    parts = {name: _matched(part) for name, part in gp["fields"].items()}
    return gp | _object("Model", parts)


def _matched(part: JSON) -> JSON:
    """A mean or likelihood, with the kernel that marked its outputs replaced by their column."""
    if _kind(part) == "GradientMean":
        return part | {"fields": {"mean": _matched(part["fields"]["mean"])}}
    if _kind(part) not in ("OutputMean", "OutputNoise"):
        return part
    marker = part["fields"]["outputs"]["fields"]
    (column,), size = marker["columns"]["items"], marker["kernel"]["fields"]["count"]
    outputs = _object("Outputs", {"column": column, "size": size})
    return part | {"fields": part["fields"] | {"outputs": outputs}}


def _declared_mean(owner: JSON) -> JSON:
    """The owner's mean. What was declared of a user's module moves from the owner to the mean."""
    mean, declared = owner["fields"]["mean"], owner.get("parameters", {})
    if all(
        entry.keys() <= {"domain", "weight"} and "weight" in entry for entry in declared.values()
    ):
        return mean
    moved = {"function" + name.removeprefix("mean"): entry for name, entry in declared.items()}
    return _object("DeclaredMean", {"function": mean}, moved)


def _kind(node: JSON) -> str | None:
    """The name of one of the library's own classes."""
    name = node.get("class", "") if isinstance(node, dict) else ""
    return name.removeprefix(PREFIX) if name.startswith(PREFIX) else None


def _object(kind: str | None, fields: JSON, parameters: JSON = None) -> JSON:
    node = {"type": "object", "class": f"{PREFIX}{kind}", "fields": fields}
    return node if parameters is None else node | {"parameters": parameters}


def _from_version_2(node: JSON) -> JSON:
    """Version 2 kept the names of columns and which held dates, but no other kind, and no zone."""
    if _kind(node) not in ("Data", "Datasets", "Functions", "LinearPosterior"):
        return node
    fields = dict(node["fields"])
    date = {"type": "enum", "class": f"{PREFIX}Kind", "text": "DATE"}
    times = [_tuple([column, date]) for column in fields.pop("dates", _tuple([]))["items"]]
    schema = {"names": fields.pop("columns", None), "times": _tuple(times), "checks_kinds": False}
    return node | {"fields": fields | {"schema": _object("Schema", schema)}}


def _tuple(items: list[JSON]) -> JSON:
    return {"type": "tuple", "items": items}


# Version 4 may store an array's repeated rows once, which changes nothing in older files.
_STEPS = [_from_version_1, _from_version_2]
