"""The models of an optimisation's objective, constraints and failures."""

import warnings
from typing import NamedTuple, Unpack

import numpy as np
from jaxtyping import Bool, Float

from gpjax_lite.acquisition.space import Rows, SearchSpace
from gpjax_lite.data.dataset import repeat_last
from gpjax_lite.data.padding import padded_size
from gpjax_lite.fitting.fit import fit
from gpjax_lite.fitting.options import FitOptions
from gpjax_lite.gp.gp import GP, Posterior, condition
from gpjax_lite.gp.prepare import prepare
from gpjax_lite.inference.status import ConvergenceWarning
from gpjax_lite.model.kernels.stationary import Matern52
from gpjax_lite.model.likelihoods.base import AbstractDiscrete
from gpjax_lite.runtime.trees import with_fields

Values = Float[np.ndarray, " n"]

# Without noise, a fit can creep on for hundreds of steps that no longer move the best point.
_ROUGH_FIT: FitOptions = {"max_steps": 30, "restarts": 1}


class History(NamedTuple):
    """The runs so far. A constraint is met where it is at most 0, and NaN where not measured."""

    x: Rows
    y: Values  # NaN for a run that failed
    y_std: Values | None
    constraints: Float[np.ndarray, "n k"]

    @property
    def succeeded(self) -> Bool[np.ndarray, " n"]:
        return ~np.isnan(self.y)

    @property
    def feasible(self) -> Bool[np.ndarray, " n"]:
        return self.succeeded & ~(self.constraints > 0).any(1)

    @property
    def typical_std(self) -> float | None:
        """The known noise that a further run would have."""
        return None if self.y_std is None else float(np.median(self.y_std[self.succeeded]))


class Surrogate(NamedTuple):
    """Posteriors whose data end in unobserved rows, so that no shape changes as rows are added."""

    objective: Posterior
    constraints: tuple[Posterior, ...]  # the failures last, as a constraint that is 1 or -1
    feasible: Bool[np.ndarray, " size"]  # the rows that count as the best so far
    rows: int  # how many are in use
    y_std: float | None

    @staticmethod
    def of(
        gp: GP,
        space: SearchSpace,
        history: History,
        room: int,
        dtype: np.dtype,
        **options: Unpack[FitOptions],
    ) -> "Surrogate":
        """Fit each model, with `room` for further rows."""
        rows = len(history.y)
        copied = repeat_last(rows, padded_size(rows + room))
        used, x = np.arange(len(copied)) < rows, space.points(history.x[copied].astype(dtype))

        def posterior(gp: GP, y: Values, std: Values | None, options: FitOptions) -> Posterior:
            y = np.where(used, y[copied], np.nan).astype(dtype)
            std = None if std is None else std[copied].astype(dtype)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                found = fit(gp, x, y, y_std=std, **_ROUGH_FIT | options).posterior
            assert isinstance(found, Posterior)
            return found

        measured = [*history.constraints.T, np.where(history.succeeded, -1.0, 1.0)]
        quiet: FitOptions = {"progress": options.get("progress")}
        limits = (posterior(GP(Matern52()), c, None, quiet) for c in measured if varies(c))
        surrogate = Surrogate(
            posterior(gp, history.y, history.y_std, options),
            tuple(with_fields(limit, linearisation=None) for limit in limits),  # for speed
            used & history.feasible[copied],
            rows,
            history.typical_std,
        )
        failed = used & ~history.succeeded[copied]
        if not failed.any():
            return surrogate
        # Without this, the objective would stay uncertain where runs fail, and so attractive.
        objective = _believing(surrogate.objective, x.x, failed, surrogate.y_std)
        return surrogate._replace(objective=objective)

    def expecting(self, pending: Rows) -> "Surrogate":
        """As if each of these points had given what is predicted for it (the kriging believer)."""
        if not len(pending):
            return self
        x, end = np.array(self.objective.data.x), self.rows + len(pending)
        x[self.rows : end] = pending
        new = (np.arange(len(x)) >= self.rows) & (np.arange(len(x)) < end)
        constraints = tuple(_believing(c, x, new, None) for c in self.constraints)
        met = np.all([np.asarray(c.data.y) <= 0 for c in constraints], axis=0)
        objective = _believing(self.objective, x, new, self.y_std)
        return Surrogate(objective, constraints, self.feasible | (new & met), end, self.y_std)


def varies(values: Values) -> bool:
    """Whether there are two different values, which a fit needs for its scale."""
    return len(np.unique(values[~np.isnan(values)])) > 1


def _believing(
    posterior: Posterior, x: Rows, rows: Bool[np.ndarray, " size"], y_std: float | None
) -> Posterior:
    """The posterior at the same parameter values, with its own predictions observed in `rows`."""
    data, model, fitted = posterior.data, posterior.prepared, posterior.linearisation
    predicted = np.asarray(posterior.predict_y(x, y_std).mean)
    if isinstance(model.likelihood, AbstractDiscrete):
        predicted = np.rint(predicted)
    std = None if data.y_std is None else np.where(rows, y_std or 0, data.y_std).astype(x.dtype)
    data = with_fields(data, x=x, y=np.where(rows, predicted, data.y), y_std=std)
    return condition(prepare(model, data), data, fitted.widths if fitted else None, fitted=True)
