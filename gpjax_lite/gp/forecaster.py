"""A ready model for a time series."""

from collections.abc import Sequence

from gpjax_lite._typing import FieldValue, Inspected
from gpjax_lite.data.conversion import as_numbers
from gpjax_lite.gp.gp import GP
from gpjax_lite.model.kernels.algebra import OnColumns, add
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.kernels.nonstationary import Linear
from gpjax_lite.model.kernels.periodic import Periodic
from gpjax_lite.model.kernels.stationary import Matern12, Matern32, Matern52
from gpjax_lite.model.likelihoods.gaussian import Gaussian
from gpjax_lite.model.transforms import YeoJohnson
from gpjax_lite.parameters.declare import fixed, param
from gpjax_lite.parameters.spec import Relative

_YEAR = "np.timedelta64(1, 'Y')"
_ONE_TIME = "Name them all, as in forecaster(period, time='day', covariates=['price'])."


def forecaster(
    period: Inspected = None, *, time: int | str = 0, covariates: Sequence[int | str] = ()
) -> GP:
    """A model for a series with a trend and, given their periods, seasons.

    Its terms are a level that wanders, a trend that bends, a steady drift, and seasons whose shape
    changes slowly. Targets that are never negative are modelled by their square root, so that
    seasons and noise can grow with the level. The priors do not depend on any unit.

    Args:
        period: The length of a season, or a list of several. It is a duration if x holds dates,
            such as `np.timedelta64(1, "Y")`, and otherwise a number in the units of x.
        time: The column of x that holds the time.
        covariates: Any other columns of x. They add a smooth function of them.

    Returns:
        A `GP`, for `fit` or `fit_many`.

    Raises:
        TypeError: If a period is neither a number nor a duration.
        ValueError: If a period is not positive and finite.
    """
    terms: list[AbstractKernel] = [
        Matern12(_near(2.5, 0.3), _near(0.7, 1.0)),
        Matern32(_near(0.3, 0.8), _near(0.1, 1.5)),
        Linear(_near(0.05, 1.5), bias=_near(1e-3, 1.0)),
    ]
    for length in _read_periods(period):
        shape = Periodic(_near(1.0, 1.0), _near(0.1, 2.0), fixed(length))
        terms.append(shape * Matern12(_near(3.0, 1.0), fixed(1.0)))
    others = [covariates] if isinstance(covariates, str | int) else list(covariates)
    kernel = add(*terms)
    if others:
        kernel = add(*(term.on(0) for term in terms), Matern52().on(range(1, 1 + len(others))))
    return GP(
        OnColumns(kernel, (time, *others), exhaustive=_ONE_TIME),
        likelihood=Gaussian(_near(0.02, 2.0)),
        transform=YeoJohnson(fixed(0.5)),
    )


def _near(median: float, width: float) -> FieldValue:
    return param(prior=Relative(median, width))


def _read_periods(period: Inspected) -> list[float]:
    periods = period if isinstance(period, list | tuple) else [] if period is None else [period]
    problem = f"period is {period!r}. Pass a positive number, or a duration such as {_YEAR}."
    try:
        lengths = [float(v) for entry in periods for v in as_numbers(entry, "period").ravel()]
    except TypeError:
        raise TypeError(problem) from None
    if not all(0 < length < float("inf") for length in lengths):
        raise ValueError(problem)
    return lengths
