"""Fit one dataset."""

import time
import warnings
from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gpjax_lite.data.dataset import Data
from gpjax_lite.data.padding import pad_data, round_up
from gpjax_lite.data.reading import read_data
from gpjax_lite.fitting import search as loop
from gpjax_lite.fitting.objective import Problem
from gpjax_lite.fitting.options import read_model, read_settings
from gpjax_lite.fitting.progress import progress_bar
from gpjax_lite.fitting.starts import choose_starts
from gpjax_lite.gp.gp import GP, condition, conditioned_state, prepare, with_part
from gpjax_lite.gp.posterior import Posterior
from gpjax_lite.inference.base import ConvergenceWarning, Evidence
from gpjax_lite.inference.status import Status
from gpjax_lite.parameters.display import describe
from gpjax_lite.parameters.module import map_parameters, parameters, with_values
from gpjax_lite.runtime.jit import compile_together, compiled
from gpjax_lite.runtime.tables import Table, Tabular
from gpjax_lite.runtime.trees import is_concrete, stop_gradient
from gpjax_lite.runtime.tuning import tuning

_ROUND = 0.25  # seconds between chances to show progress, or to be interrupted


class Fit(Tabular):
    """The result of `fit`.

    Attributes:
        model: The model with its fitted values.
        posterior: That model conditioned on the data.
        code: `status` as an integer array.
        steps: How many steps the winning run took.
        history: The objective, priors included, at that run's start and after each step.
            Under a JAX transform it is padded with NaN to `max_steps + 1`.
        at_bound: For each trained parameter, whether any entry ended on a bound.
    """

    model: GP
    posterior: Posterior
    code: Int[Array, ""]
    steps: Int[Array, ""]
    history: Float[Array, " steps"]
    at_bound: dict[str, Bool[Array, ""]]

    @property
    def log_marginal_likelihood(self) -> Float[Array, ""]:
        """At the fitted values, without priors; NaN if the fit failed."""
        return _reported(self.code, self.posterior.state.evidence)

    @property
    def status(self) -> Any:
        """Why it stopped: a `Status`, or its integer code where there is no single value."""
        single = is_concrete(self.code) and np.ndim(self.code) == 0
        return Status(int(self.code)) if single else self.code

    @property
    def converged(self) -> Any:
        """Whether it reached an optimum, which may lie on a bound."""
        return self.status <= Status.CONSTANT

    @property
    def on_bound(self) -> list[str]:
        """The names of the parameters that ended on a bound."""
        return [name for name, flag in self.at_bound.items() if np.any(flag)]

    def _table(self) -> Table:
        single = isinstance(self.status, Status)
        on_bound = self.on_bound if single else ()
        dated = bool(self.posterior.data.dates)
        table = describe("Fit", self.model, self.log_marginal_likelihood, on_bound, dated)
        if single:
            table.title.append(f"{self.status.message} ({self.steps} steps)")
        return table


def fit(
    gp: GP,
    x: Any,
    y: Any,
    *,
    y_std: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 1000,
    restarts: int | None = None,
    objective: str = "marginal_likelihood",
    batch_size: int | None = None,
    key: PRNGKeyArray | None = None,
    progress: bool | None = None,
) -> Fit:
    """Find the best hyperparameters for raw data.

    Args:
        gp: The model. Values that are given form one start; the rest come from the data.
        x: Inputs, of shape `(n,)` or `(n, d)`.
        y: Targets. NaN means not observed.
        y_std: Known noise on each row, added to the likelihood's.
        optimizer: Any optax optimiser, in place of L-BFGS.
        max_steps: The limit for each run.
        restarts: How many runs follow the first. By default, as many as look promising with
            L-BFGS, and none with another optimiser.
        objective: `"marginal_likelihood"`, or `"loo"` for the leave-one-out log density.
        batch_size: Rows per step, for a method that takes minibatches.
        key: Varies the starts and the minibatches. Without it, the fit is deterministic.
        progress: Whether to show a bar. By default, a long fit shows one. Ctrl-C ends a fit
            early, with its best point so far.
    """
    gp, data = read_model(gp), read_data(x, y, y_std)
    prepared = prepare(gp, data)
    settings = read_settings(prepared, data, optimizer, max_steps, restarts, objective, batch_size)
    searched, concrete = data, is_concrete(prepared, data, key)
    if concrete and prepared.inference.pads and len(data.y) <= tuning().padded_fit:
        searched = pad_data(data, int(round_up(len(data.y))))
    if concrete:
        compile_together(_precompile, prepared, searched, data, key, settings)
    problem, search = _begin(prepared, searched, key, settings)
    if is_concrete(search):
        search = _drive(problem, search, settings, progress)
    else:
        search = _advance(problem, search, np.int32(2**31 - 1), settings)
    outcome = _finish(problem, search)
    result = as_fit(gp, outcome, data)
    if isinstance(status := result.status, Status):
        if status >= Status.BAD_DATA:
            raise FloatingPointError(f"The fit {status.message}.")
        if not result.converged:
            warnings.warn(f"The fit {status.message}.", ConvergenceWarning, stacklevel=2)
        result.posterior.state.check()
    return result


def init(gp: GP, x: Any, y: Any, y_std: Any = None) -> GP:
    """The model with every left-out value filled in from the data, as `fit` would start it."""
    gp, data = read_model(gp), read_data(x, y, y_std)
    return with_column_names(gp, _initial(prepare(gp, data), data))


def as_fit(gp: GP, outcome: loop.Outcome, data: Data) -> Fit:
    """Condition the outcome of a search for `gp` on its data."""
    history = outcome.history
    if is_concrete(outcome.steps):
        history = jax.device_put(np.asarray(history)[: int(outcome.steps) + 1])
    model, posterior = with_column_names(gp, outcome.model), condition(outcome.model, data)
    return Fit(model, posterior, outcome.status, outcome.steps, history, outcome.on_bound)


def with_column_names(original: GP, fitted: GP) -> GP:
    """`fitted`, selecting columns by name wherever `original` does."""
    values = parameters(fitted)
    named = with_part(fitted, "kernel", original.kernel)
    return map_parameters(lambda name, _: values[name], named)


def _drive(
    problem: Problem, search: loop.Search, settings: loop.Settings, progress: bool | None
) -> loop.Search:
    """Advance in rounds, between which Python can draw the bar and see Ctrl-C."""
    evaluations = 1
    with progress_bar(progress, unit=" evaluations") as bar:
        try:
            while np.asarray(search.run.start) < np.asarray(search.wanted):
                began = time.perf_counter()
                advanced = _advance(problem, search, np.int32(evaluations), settings)
                search = jax.block_until_ready(advanced)
                seconds = time.perf_counter() - began
                best = min(float(search.best.loss), float(search.run.loss))
                bar.set_postfix_str(f"best {-best:.6g}", refresh=False)
                bar.update(evaluations)
                evaluations = int(np.clip(evaluations * _ROUND / seconds, 1, 16 * evaluations))
        except KeyboardInterrupt:
            if min(search.best.loss, search.run.loss) == np.inf:
                raise
    return search


def _precompile(
    pool: Executor, gp: GP, searched: Data, data: Data, key: Any, settings: loop.Settings
) -> None:
    problem, search = _begin.precompile(pool, gp, searched, key, settings)
    _advance.precompile(pool, problem, search, np.int32(1), settings)
    conditioned_state.precompile(pool, _finish.precompile(pool, problem, search).model, data)


@compiled
def _begin(gp: GP, data: Data, key: Any, settings: loop.Settings) -> tuple[Problem, loop.Search]:
    return loop.begin(stop_gradient(gp), stop_gradient(data), key, settings)


_advance = compiled(loop.advance)
_finish = compiled(loop.finish)


@compiled
def _reported(code: Array, evidence: Evidence) -> Array:
    return jnp.where(code < Status.BAD_DATA, evidence.total(), np.nan)


@compiled
def _initial(gp: GP, data: Data) -> GP:
    problem = Problem.of(gp, data, None, keep_given=True)
    starts = choose_starts(problem, problem.start_training(None, jax.random.key(0)), 0, None)
    declared, values = parameters(gp), problem.values(starts.z[0], starts.solution)
    given = {name: p.value for name, p in declared.items() if not p.spec.left_out}
    return with_values(problem.space.model, values | given)
