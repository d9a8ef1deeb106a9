"""Names for the classes and functions in a file, the user's own among them.

A name is only ever looked up: in the registry, or in what the caller supplies.
"""

import collections
import dataclasses
import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType

from gpjax_lite._typing import Inspected
from gpjax_lite.storage.registry import built_in


def is_record(kind: type) -> bool:
    """Whether a class declares its fields: a module, a dataclass or a named tuple."""
    return dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


class Names:
    """Names the classes and functions of one file, and notes those that are not built in."""

    def __init__(self) -> None:
        self._built_in = {id(value): name for name, value in reversed(built_in().items())}
        self.custom: dict[str, object] = {}

    def of(self, value: Inspected, where: str) -> str:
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


def supplied(
    needed: Sequence[str], custom: Iterable[object] | Mapping[str, object]
) -> dict[str, object]:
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


def _given(custom: Inspected) -> tuple[dict[str, object], list[ModuleType]]:
    if isinstance(custom, Mapping):
        return dict(custom), []
    given, packages = {}, []
    for item in [custom] if callable(custom) or inspect.ismodule(custom) else custom:
        if inspect.ismodule(item):
            packages.append(item)
        elif callable(item) and hasattr(item, "__name__"):
            qualified = f"{getattr(item, '__module__', None)}:{item.__name__}"
            given[item.__name__] = given[qualified] = item
        else:
            raise TypeError(f"custom holds {item!r}. Pass classes, functions or Python modules.")
    return given, packages
