"""How the library reports trouble."""

import os
import warnings
from pathlib import Path

import equinox as eqx

# The call of a module's method passes through equinox.
_LIBRARIES = (f"{Path(__file__).parents[1]}{os.sep}", f"{Path(eqx.__file__).parent}{os.sep}")


class Unsupported(ValueError):
    """This kernel or inference method cannot do the task. The message names one that can."""


class NotAGrid(ValueError):
    """The rows are not one at each node of a grid."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's own line."""
    warnings.warn(message, category, skip_file_prefixes=_LIBRARIES)
