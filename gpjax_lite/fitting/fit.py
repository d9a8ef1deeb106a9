"""Fit one dataset."""

import dataclasses
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PRNGKeyArray

from gpjax_lite._typing import UserArray
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.outputs import OutputData
from gpjax_lite.data.padding import shared_size
from gpjax_lite.data.reading import read_key
from gpjax_lite.fitting.implicit import with_derivatives
from gpjax_lite.fitting.loop import Search, Settings
from gpjax_lite.fitting.objective import OBJECTIVES, Problem
from gpjax_lite.fitting.optimizers import LBFGS
from gpjax_lite.fitting.options import as_fitted, defaulted_names, read_model, read_settings
from gpjax_lite.fitting.progress import progress_bar
from gpjax_lite.fitting.result import Fit, as_fit
from gpjax_lite.fitting.search import UNLIMITED, Outcome, advance, begin, finish
from gpjax_lite.fitting.stages import (
    begin_first,
    begin_last,
    first_stage,
    inverse_curvature,
    least_gain,
    subsample,
)
from gpjax_lite.fitting.starts import choose_starts
from gpjax_lite.gp.gp import GP, read_for
from gpjax_lite.gp.operations import conditioned_state, linearised
from gpjax_lite.gp.padded import can_pad
from gpjax_lite.gp.periods import check_periods
from gpjax_lite.gp.prepare import prepare, warn_unless_converged
from gpjax_lite.inference.base import Stage
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.status import Status, is_failed
from gpjax_lite.model.means import ConstantMean, ZeroMean
from gpjax_lite.parameters.module import parameters, traced_priors, with_priors, with_values
from gpjax_lite.runtime.devices import following, spans_hosts
from gpjax_lite.runtime.errors import Unsupported
from gpjax_lite.runtime.jit import Compiler, compile_together, compiled, is_tracing
from gpjax_lite.runtime.trees import is_concrete, stop_gradient, with_fields

_ROUND = 0.25  # seconds between chances to show progress, or to be interrupted
_SHARED_ROUND = 8  # evaluations, where hosts with unequal clocks must run the same rounds
_FIRST_HISTORY = 4096  # steps


def fit(
    gp: GP,
    x: UserArray,
    y: UserArray,
    *,
    y_std: UserArray | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 1000,
    restarts: int | None = None,
    objective: str = "posterior",
    batch_size: int | None = None,
    key: PRNGKeyArray | None = None,
    progress: bool | None = None,
) -> Fit:
    """Fit the hyperparameters to raw data.

    Args:
        gp: The model. Values that are given form one start; the rest come from the data.
        x: Inputs, of shape `(n,)` or `(n, d)`.
        y: Targets, of shape `(n,)`, or `(n, p)` for outputs that share one correlation, each in
            its own units. NaN means not observed.
        y_std: Known noise on each row, added to the likelihood's.
        optimizer: Any optax optimiser, in place of L-BFGS.
        max_steps: The limit for each run.
        restarts: How many runs follow the first. By default, as many as look promising with
            L-BFGS, and none with another optimiser.
        objective: By default, the marginal likelihood times weak priors on unset values; the
            posterior then carries the uncertainty of what was fitted. `"marginal_likelihood"` and
            `"loo"` (the leave-one-out log density) have no default priors, and take their optimum
            for certain.
        batch_size: Rows per step, for a method that takes minibatches.
        key: Varies the starts and the minibatches. Without it, the fit is deterministic.
        progress: Whether to show a bar. By default, a long fit shows one. Ctrl-C ends a fit
            early, with its best point so far.

    Returns:
        A `Fit`, with the fitted `model`, its `posterior`, a `status`, and `predict_y`.

    Raises:
        ValueError: If shapes or columns do not match, or an input is NaN or infinite.
        MemoryError: If the method cannot hold this many rows. The message names one that can.
        FloatingPointError: If the objective has no finite value.
        Unsupported: If the inference method cannot serve this kernel or likelihood.

    Warns:
        ConvergenceWarning: If the search or the inference method did not converge.

    References:
        Liu and Nocedal (1989), "On the limited memory BFGS method for large scale optimization".

    Examples:
        >>> import numpy as np, gpjax_lite as gpl
        >>> x = np.linspace(0, 10, 50)
        >>> y = 100 + np.sin(x) + np.random.default_rng(0).normal(0, 0.1, 50)
        >>> fit = gpl.fit(gpl.GP(gpl.Matern52()), x, y)
        >>> print(fit.converged, fit.predict_y([1.5, 4.7]).mean.round())
        True [101.  99.]
    """
    gp, data = _read(gp, x, y, y_std, objective)
    key = None if key is None else read_key(key)
    prepared = prepare(gp, data)
    settings = read_settings(
        prepared, len(data.y), optimizer, max_steps, restarts, objective, batch_size
    )
    names = defaulted_names(prepared, settings)
    with following(prepared, data, key):
        outcome = _search(prepared, data, key, settings, progress)
        result = as_fit(gp, outcome, data, names)
        status = result.status
        if isinstance(status, Status) and (
            finer := prepared.inference.refined(status, prepared, data)
        ):
            outcome = _search(with_fields(prepared, inference=finer), data, key, settings, progress)
            result = as_fit(gp, outcome, data, names)
    if isinstance(status := result.status, Status) and is_failed(status):
        raise FloatingPointError(f"The fit {status.message}.")
    if isinstance(status, Status):  # A search that stopped early may also have a poor posterior.
        for code in dict.fromkeys([status, result.posterior.status]):
            warn_unless_converged("The fit", prepared.inference, code)
    return result


def init(gp: GP, x: UserArray, y: UserArray, y_std: UserArray | None = None) -> GP:
    """The model with every unset value filled in from the data, as `fit` would start it.

    Args:
        gp: The model. Values that are given are kept.
        x: Inputs, of shape `(n,)` or `(n, d)`, or a table.
        y: Targets, of shape `(n,)`, or `(n, p)` for several outputs. NaN means not observed.
        y_std: The standard deviation of known noise, in the units of y: one number, or one per row.

    Returns:
        A `GP`, as a start for your own training loop.

    Raises:
        ValueError: If shapes or columns do not match, or an input is NaN or infinite.
    """
    gp, data = _read(gp, x, y, y_std, "posterior")
    return as_fitted(gp, _initial(prepare(gp, data), data), data.schema)


def _read(
    gp: GP, x: UserArray, y: UserArray, y_std: UserArray | None, objective: str
) -> tuple[GP, Data]:
    """The model and its data. Several outputs are standardised."""
    gp = with_fields(read_model(gp), units=None)
    data = read_for(gp, x, y, y_std, several=True)
    check_periods(gp, data)
    if not isinstance(data, OutputData):
        return gp, data
    centred = type(gp.mean) is ConstantMean and not parameters(gp)["mean.value"].spec.fixed
    if objective == "loo" or not (centred or type(gp.mean) is ZeroMean):
        raise Unsupported(
            "Several outputs are fitted by their marginal likelihood, with ConstantMean() or "
            "ZeroMean(). For a trend, add Linear() to the kernel; or else use fit_many."
        )
    data = data.standardised(centred)
    return with_fields(gp, units=data.units), data


def _search(
    model: Model, data: Data, key: PRNGKeyArray | None, settings: Settings, progress: bool | None
) -> Outcome:
    if not is_concrete(model, data, key, priors := traced_priors(model)):
        model = with_priors(model, stop_gradient(priors))
        problem, search = _begin(model, data, key, settings)
        outcome = _finish(problem, _advance(problem, search, UNLIMITED, settings))
        return with_derivatives(outcome, (model, data, priors), settings.goal)
    searched, max_steps = data, np.array(settings.max_steps, np.int32)
    if model.inference.accepts_padding and (size := shared_size(len(data.y))):
        searched = data.padded(size)
    settings = dataclasses.replace(settings, max_steps=_FIRST_HISTORY)  # One program serves all.
    if (stage := first_stage(model, data, settings)) and not is_tracing():
        return _search_in_stages(model, data, stage, key, settings, max_steps, progress)
    conditioned = searched if can_pad(model, data) and not isinstance(data, OutputData) else data
    compile_together(_precompile, model, searched, conditioned, key, settings)
    problem, search = _begin(model, searched, key, settings)
    search = search._replace(max_steps=max_steps)
    if is_concrete(search):  # It is not in a function that is being traced for other arguments.
        return _finish(problem, _drive(problem, search, settings, progress))
    return _finish(problem, _advance(problem, search, UNLIMITED, settings))


def _search_in_stages(
    model: Model,
    data: Data,
    stage: Stage,
    key: PRNGKeyArray | None,
    settings: Settings,
    max_steps: np.ndarray,
    progress: bool | None,
) -> Outcome:
    rows, settings = (
        subsample(data, stage.rows),
        dataclasses.replace(settings, least_gain=least_gain(data)),
    )
    compile_together(_precompile_stages, model, data, stage, rows, key, settings)
    whole, part, search = begin_first(model, data, stage, rows, key, settings)
    search, guess = _drive(part, search._replace(max_steps=max_steps), settings, progress), None
    if isinstance(settings.optimizer, LBFGS):
        guess = inverse_curvature(
            search, lambda s: _advance(part, s, np.array(1, np.int32), settings), part
        )
        guess *= stage.rows / np.sum(~data.missing)
    steps = max_steps if search.finished else 0 * max_steps  # It was interrupted.
    last = begin_last(whole, search.winner.z, guess, key, settings)._replace(max_steps=steps)
    outcome = _finish(whole, _drive(whole, last, settings, progress))
    return outcome if search.finished else outcome._replace(status=jnp.asarray(Status.INTERRUPTED))


def _drive(problem: Problem, search: Search, settings: Settings, progress: bool | None) -> Search:
    """Advance in rounds, between which Python can draw the bar and see Ctrl-C."""
    evaluations = 1
    with progress_bar(progress, unit=" evaluations") as bar:
        try:
            while np.asarray(search.run.start) < np.asarray(search.wanted):
                search, room = _with_room(search)
                began, evaluations = time.perf_counter(), min(evaluations, room)
                advanced = _advance(problem, search, np.array(evaluations, np.int32), settings)
                search = jax.block_until_ready(advanced)
                seconds = time.perf_counter() - began
                best = min(float(search.best.loss), float(search.run.loss))
                bar.set_postfix_str(f"best {-best:.6g}", refresh=False)
                bar.update(evaluations)
                wanted = _SHARED_ROUND if spans_hosts() else evaluations * _ROUND / seconds
                evaluations = int(np.clip(wanted, 1, 16 * evaluations))
        except KeyboardInterrupt:  # Other hosts would wait for this one for ever.
            if spans_hosts() or min(search.best.loss, search.run.loss) == np.inf:
                raise
    return search


def _with_room(search: Search) -> tuple[Search, int]:
    """The search, with a longer history if that is full, and how many more steps it holds."""
    length, steps = search.history.shape[1], int(search.run.steps)
    if steps + 1 < length:
        return search, length - steps - 1
    history = jnp.pad(search.history, ((0, 0), (0, 15 * length)), constant_values=np.nan)
    return _with_room(search._replace(history=history))


def _precompile(
    pool: Compiler,
    model: Model,
    searched: Data,
    data: Data,
    key: PRNGKeyArray | None,
    settings: Settings,
) -> None:
    problem, search = _begin.precompile(pool, model, searched, key, settings)
    _advance.precompile(pool, problem, search, UNLIMITED, settings)
    _precompile_end(pool, problem, search, data)


def _precompile_stages(
    pool: Compiler,
    model: Model,
    data: Data,
    stage: Stage,
    rows: np.ndarray,
    key: PRNGKeyArray | None,
    settings: Settings,
) -> None:
    whole, part, search = begin_first.precompile(pool, model, data, stage, rows, key, settings)
    _advance.precompile(pool, part, search, UNLIMITED, settings)
    square = jax.ShapeDtypeStruct(2 * search.z.shape, search.z.dtype)
    guess = square if isinstance(settings.optimizer, LBFGS) else None
    last = begin_last.precompile(pool, whole, search.z, guess, key, settings)
    _advance.precompile(pool, whole, last, UNLIMITED, settings)
    _precompile_end(pool, whole, last, data)


def _precompile_end(pool: Compiler, problem: Problem, search: Search, data: Data) -> None:
    outcome = _finish.precompile(pool, problem, search)
    if isinstance(data, OutputData):
        return
    state = conditioned_state.precompile(pool, outcome.model, data)
    if outcome.widths:
        linearised.precompile(pool, state, outcome.model, data, outcome.widths)


@compiled
def _begin(
    model: Model, data: Data, key: PRNGKeyArray | None, settings: Settings
) -> tuple[Problem, Search]:
    return begin(stop_gradient(model), stop_gradient(data), key, settings)


_advance = compiled(advance)
_finish = compiled(finish)


@compiled
def _initial(model: Model, data: Data) -> Model:
    problem = Problem.of(model, data, OBJECTIVES["posterior"], keep_given=True)
    starts = choose_starts(problem, problem.trainer(None, None), 0, None)
    declared, values = parameters(model), problem.values(starts.z[0], starts.solution)
    given = {name: p.value for name, p in declared.items() if not p.spec.left_out}
    return with_values(problem.space.model, values | given)
