"""Each public function, class and method has a docstring that names all its parameters."""

import enum
import importlib
import inspect
import re

from gpjax_lite.analysis.average import Averaged, Mixture
from gpjax_lite.analysis.uncertainty import Uncertainty
from gpjax_lite.batch.selection import Selected
from gpjax_lite.inference.evidence import EvidenceParts
from gpjax_lite.model.likelihoods.predictive import Predictive
from gpjax_lite.model.transforms import Transformed

MODULES = ["", ".acquisition", ".metrics", ".optuna", ".plot", ".sklearn"]
# Public functions return these, although no module exports them.
RETURNED = [Averaged, EvidenceParts, Mixture, Predictive, Selected, Transformed, Uncertainty]


def public_objects():
    yield from RETURNED
    for suffix in MODULES:
        module = importlib.import_module(f"gpjax_lite{suffix}")
        own = [
            name
            for name, value in vars(module).items()
            if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
        ]
        yield from filter(callable, (getattr(module, n) for n in getattr(module, "__all__", own)))


def is_ours(value):
    return getattr(value, "__module__", "").startswith("gpjax_lite")


def function_of(cls, name):
    """The function behind a method or a property that `cls` itself defines, or None."""
    member = vars(cls).get(name)
    for attribute in "fget", "func", "__func__":
        member = getattr(member, attribute, member)
    return member if inspect.isfunction(member) and is_ours(member) else None


def faults(name, value, text):
    """A parameter counts as named if it starts an entry of a section, or is written as code."""
    if not text.strip():
        yield f"{name} has no docstring"
    elif not (inspect.isclass(value) and issubclass(value, enum.Enum | BaseException)):
        prose = text.partition("Examples:")[0]
        named = re.findall(r"(?m)^ +\**(\w+): ", prose)
        named += re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose)))
        if missing := inspect.signature(value).parameters.keys() - {"self", "cls", *named}:
            yield f"{name} does not name {sorted(missing)}"


def faults_of_members(cls):
    for owner in filter(is_ours, cls.__mro__):
        for name in vars(owner):
            if (name == "__call__" or name[0] != "_") and (function := function_of(owner, name)):
                # An override may leave its arguments to the docstring of the method it replaces.
                versions = filter(None, (function_of(base, name) for base in owner.__mro__))
                text = "\n".join(version.__doc__ or "" for version in versions)
                yield from faults(f"{owner.__name__}.{name}", function, text)


def test_every_public_callable_has_a_docstring_that_names_its_parameters():
    found = set()
    for value in public_objects():
        found.update(faults(value.__name__, value, value.__doc__ or ""))
        if inspect.isclass(value):
            found.update(faults_of_members(value))
    assert not found, "\n".join(sorted(found))
