"""How the library reports trouble."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import equinox as eqx

# The call of a module's method passes through equinox.
_LIBRARIES = (f"{Path(__file__).parents[1]}{os.sep}", f"{Path(eqx.__file__).parent}{os.sep}")

Advice = dict[tuple[str, ...], str]  # What to say for each of some names. It may hold `{name}`.


class Unsupported(ValueError):
    """This kernel or inference method cannot do the task. The message names one that can."""


class NotAGrid(ValueError):
    """The rows are not one at each node of a grid."""


class Advising(eqx.Module):
    """Answers a missing attribute that another library has with what to write here."""

    _advice: ClassVar[Advice] = {}

    if not TYPE_CHECKING:  # The type checker should still see which attributes are missing.

        def __getattr__(self, name: str) -> object:
            if hasattr(type(self), name):  # A property failed, and its own error says why.
                return object.__getattribute__(self, name)
            raise missing_attribute(f"A {type(self).__name__}", name, self._advice)


def missing_attribute(owner: str, name: str, advice: Advice) -> AttributeError:
    found = "".join(f". {text}" for names, text in advice.items() if name in names)
    return AttributeError(f"{owner} has no attribute {name!r}{found.format(name=name)}")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's own line."""
    warnings.warn(message, category, skip_file_prefixes=_LIBRARIES)
