"""Refuse a period that was plainly given in other units than its column of x."""

import numpy as np

from gpjax_lite.data.dataset import Data, Points
from gpjax_lite.data.schema import Kind
from gpjax_lite.gp.prepare import match_parts
from gpjax_lite.inference.model import AbstractModel
from gpjax_lite.model.kernels.base import nested_kernels
from gpjax_lite.model.kernels.normal_form import factors_of
from gpjax_lite.model.kernels.periodic import Periodic
from gpjax_lite.runtime.trees import is_concrete

_YEAR = 365.2425  # days
_CYCLES = {"D": 1, "W": 7, "Y": _YEAR}  # NumPy's units of time


def check_periods(gp: AbstractModel, data: Data) -> None:
    """Dates count in days, so 12 is no period for monthly dates, nor a year for an x in years."""
    is_periodic = any(isinstance(kernel, Periodic) for kernel in nested_kernels(gp.kernel))
    if not (is_periodic and is_concrete(gp, data)):
        return
    model = match_parts(gp, Points(data.x[:0], data.schema))
    for kernel, _, columns in factors_of(model.kernel, data.x.shape[1]):
        if isinstance(kernel, Periodic) and np.size(kernel.period) == len(columns) == 1:
            values, kind = np.asarray(data.x)[:, columns[0]], data.schema.kind(columns[0])
            check = _check_numbers if kind == Kind.NUMBER else _check_times
            check(np.asarray(kernel.period).item(), values, data.schema.label("x", columns[0]))


def _check_numbers(period: float, values: np.ndarray, label: str) -> None:
    if abs(period - _YEAR) < 1e-4 and len(values) and 0 < np.ptp(values) < period:
        raise ValueError(
            f"The period is a year in days, but {label} holds numbers that span only "
            f"{np.ptp(values):g}. Pass dates, or a period in the units of x, such as 1 for years "
            "or 365.25 for days."
        )


def _check_times(period: float, values: np.ndarray, label: str) -> None:
    if period % 1 or not 1 < period < 365 or len(steps := np.diff(np.unique(values))) < 2:
        return
    step = np.median(steps)
    if abs(step - 1) < 0.1 or np.mean(np.abs(steps / step - 1) < 0.15) < 0.8:
        return
    for unit, days in _CYCLES.items():
        if abs(period * step / days - 1) < 0.025:
            raise ValueError(
                f"The period is {period:g}, which counts days, but {label} holds times that are "
                f"{step:.3g} days apart. For {period:g} rows, pass np.timedelta64(1, {unit!r})."
            )
