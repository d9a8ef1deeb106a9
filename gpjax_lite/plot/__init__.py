"""Plots, with matplotlib. Each draws on the given axes, or on new ones, and returns them.

Wherever a posterior is asked for, a `Fit` serves too.
"""

from gpjax_lite.plot.diagnostics import calibration, evidence, history
from gpjax_lite.plot.figures import datasets, kernel, posterior, surface, terms

__all__ = [
    "calibration",
    "datasets",
    "evidence",
    "history",
    "kernel",
    "posterior",
    "surface",
    "terms",
]
