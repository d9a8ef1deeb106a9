"""Refuse a period that was plainly given in other units than its column of x."""

import numpy as np

from gpjax_lite.data.dataset import Data
from gpjax_lite.data.schema import Kind
from gpjax_lite.inference.model import AbstractModel
from gpjax_lite.model.kernels.base import by_position, nested_kernels
from gpjax_lite.model.kernels.normal_form import factors_of
from gpjax_lite.model.kernels.periodic import Periodic
from gpjax_lite.model.other_columns import without_column
from gpjax_lite.runtime.trees import is_concrete

_YEAR = 365.2425  # days
# Cycles in NumPy's units of time: the days in each, and the usual numbers of rows.
_CYCLES = {"D": (1, (24, 48, 96, 144, 288)), "W": (7, (168, 336)), "Y": (_YEAR, (4, 12, 52, 53))}


def check_periods(gp: AbstractModel, data: Data) -> None:
    """Dates count in days, so 12 is no period for monthly dates, nor a year for an x in years."""
    is_periodic = any(isinstance(kernel, Periodic) for kernel in nested_kernels(gp.kernel))
    if not (is_periodic and is_concrete(gp, data)):
        return
    width, (_, column) = data.x.shape[1], gp.likelihood.with_column_of(data)
    whole = by_position(without_column(gp.kernel, gp.mean, column, width)[0], data.schema.names)
    for kernel, _, columns in factors_of(whole, width):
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
    for unit, (days, counts) in _CYCLES.items():
        if period not in counts or len(steps := np.diff(np.unique(values))) < 2:
            continue
        if np.mean(np.abs(period * steps / days - 1) < 0.1) > 0.75:
            raise ValueError(
                f"The period is {period:g}, which counts days, but {label} holds times that are "
                f"{np.median(steps):.3g} days apart. For {period:g} rows, pass np.timedelta64(1, "
                f"{unit!r}). For {period:g} days, pass {period + 1e-6}."
            )
