"""The names under which a file refers to classes and functions.

A name is only ever looked up: in the table of built-in names, or in what the caller supplies.
"""

import collections
import dataclasses
import enum
import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

PACKAGE = "gpjax_lite"
_EXTRAS = (f"{PACKAGE}.plot", f"{PACKAGE}.sklearn")

# Only arithmetic: the rest of jax.numpy includes functions that read and write files.
_ARITHMETIC = (
    *("abs", "arcsinh", "arctan", "cos", "cosh", "exp", "expm1", "log", "log10", "log1p", "mean"),
    *("negative", "ravel", "sin", "sinh", "sqrt", "square", "squeeze", "sum", "tanh"),
    *("bfloat16", "float16", "float32", "float64", "int32", "int64"),
)


def is_record(kind: type) -> bool:
    """Whether a class declares its fields: a module, a dataclass or a named tuple."""
    return dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


@functools.cache
def built_in() -> dict[str, Any]:
    """Everything that loads without being supplied. No name depends on a module's path."""
    table: dict[str, Any] = {f"{PACKAGE}.{name}": kind for name, kind in _own_classes().items()}
    table |= {f"jax.numpy.{name}": getattr(jnp, name) for name in _ARITHMETIC}
    table |= {f"builtins.{kind.__name__}": kind for kind in (bool, int, float)}
    for module in (jax.nn, eqx.nn):
        public = {name: v for name, v in vars(module).items() if not name.startswith("_")}
        table |= {f"{module.__name__}.{name}": v for name, v in public.items() if callable(v)}
    table["equinox.Partial"] = eqx.Partial
    table["equinox.identity"] = inspect.signature(eqx.nn.MLP).parameters["final_activation"].default
    return table


def _own_classes() -> dict[str, type]:
    """By bare name. Of two that share one, only a public class has it."""
    root, found = sys.modules[PACKAGE], collections.defaultdict(set)
    for module in pkgutil.walk_packages(root.__path__, f"{PACKAGE}."):
        if module.name.startswith(_EXTRAS):
            continue
        for kind in vars(importlib.import_module(module.name)).values():
            own = inspect.isclass(kind) and kind.__module__ == module.name
            if own and (is_record(kind) or issubclass(kind, enum.Enum)):
                found[kind.__name__].add(kind)
    for name, kinds in found.items():
        if getattr(root, name, None) in kinds:
            kinds &= {getattr(root, name)}
    return {name: kinds.pop() for name, kinds in found.items() if len(kinds) == 1}


class Names:
    """Names the classes and functions of one file, and notes those that are not built in."""

    def __init__(self) -> None:
        self._built_in = {id(value): name for name, value in reversed(built_in().items())}
        self.custom: dict[str, Any] = {}

    def of(self, value: Any, where: str) -> str:
        if id(value) in self._built_in:
            return self._built_in[id(value)]
        if value.__name__ == "<lambda>":
            raise TypeError(
                f"{where} is a lambda, which has no name to load it by. Define it with def."
            )
        name = f"{getattr(value, '__module__', None)}:{value.__name__}"
        if self.custom.setdefault(name, value) is not value:
            raise TypeError(
                f"{where} is one of two different objects named {name}, which load could not tell "
                "apart. Rename one, or make what differs a field of an equinox module."
            )
        return name


def supplied(needed: Sequence[str], custom: Iterable[Any] | Mapping[str, Any]) -> dict[str, Any]:
    """Match `module:name` entries to what the caller gave: in full, or else by a unique name."""
    given, packages = _given(custom)
    short = collections.Counter(name.rpartition(":")[2] for name in needed)
    found = {}
    for name in needed:
        home, _, bare = name.rpartition(":")
        inside = any(f"{home}.".startswith(f"{package.__name__}.") for package in packages)
        options = [given.get(name), getattr(sys.modules.get(home), bare, None) if inside else None]
        if short[bare] == 1:
            options += [given.get(bare), *(vars(package).get(bare) for package in packages)]
        found[name] = next(filter(callable, options), None)
    if missing := [name for name, value in found.items() if value is None]:
        example = ", ".join(name.rpartition(":")[2] for name in missing)
        raise TypeError(
            f"The file uses {', '.join(missing)}, and holds no code. Supply them, or the modules "
            f"that define them: load(path, custom=[{example}])."
        )
    return found


def _given(custom: Any) -> tuple[dict[str, Any], list[ModuleType]]:
    if isinstance(custom, Mapping):
        return dict(custom), []
    given, packages = {}, []
    for item in [custom] if callable(custom) or inspect.ismodule(custom) else custom:
        if inspect.ismodule(item):
            packages.append(item)
        elif callable(item) and hasattr(item, "__name__"):
            given[item.__name__] = given[f"{getattr(item, '__module__', None)}:{item.__name__}"] = (
                item
            )
        else:
            raise TypeError(f"custom holds {item!r}. Pass classes, functions or Python modules.")
    return given, packages
