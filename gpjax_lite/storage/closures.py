"""Find the values that code takes from the call that defined it. A file holds only its name."""

import inspect
import numbers
import operator
import re
import sys
import types

import equinox as eqx


def captured(code: object, seen: frozenset[int] = frozenset()) -> list[str]:
    """The variables that a function, or the methods of a class, take from an enclosing call."""
    if id(code) in seen or _is_global(code):
        return []
    seen |= {id(code)}
    if isinstance(code, type):
        return [name for method in _methods(code) for name in captured(method, seen)]
    wrapped = getattr(code, "__wrapped__", None)
    names = [] if wrapped is None else captured(wrapped, seen)
    if not inspect.isfunction(code):
        return names
    for name, value in inspect.getclosurevars(code).nonlocals.items():
        if callable(value) and getattr(value, "__name__", None) == name:  # a helper beside it
            names += captured(value, seen)
        elif not (inspect.ismodule(value) or value is wrapped or name == "__class__"):
            names.append(name)
    return names + (_computed_defaults(code) if "<locals>" in code.__qualname__ else [])


def _is_global(code: object) -> bool:
    """Whether importing its module makes this very object, decorators included."""
    try:
        module = sys.modules[code.__module__]
        return operator.attrgetter(getattr(code, "__qualname__", ""))(module) is code
    except (AttributeError, KeyError):
        return False


def _methods(kind: type) -> list[types.FunctionType]:
    """Those written in a class or its bases, apart from constructors, which loading skips."""
    bases = [base for base in kind.__mro__ if not _is_global(base)]
    members = [(base, getattr(base, k, None)) for base in bases for k in vars(base)]
    members = [(base, v.fget if isinstance(v, property) else v) for base, v in members]
    return [
        member
        for base, member in members
        if inspect.isfunction(member)
        and member.__code__.co_qualname.startswith(f"{base.__qualname__}.")
        and member.__name__ not in ("__init__", "__post_init__", "__check_init__")
    ]


def _computed_defaults(function: types.FunctionType) -> list[str]:
    """Numeric defaults that the source does not spell out, as in `def mean(x, slope=slope)`."""
    try:
        signature = inspect.getsource(function).partition(":\n")[0]
    except OSError:
        signature = ""
    return [
        name
        for name, argument in inspect.signature(function).parameters.items()
        if eqx.is_array(argument.default) or isinstance(argument.default, numbers.Number)
        if not re.search(rf"\b{name}\s*(:[^=]*)?=\s*(-?[\d.]|True|False)", signature)
    ]
