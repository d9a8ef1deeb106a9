"""The optimiser loop of `fit` and `fit_many`: one run from each start, in turn."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gpjax_lite._typing import Scalar, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.fitting.objective import Objective, Problem, Solution
from gpjax_lite.fitting.optimizers import Evaluation, StepContext, Stepper
from gpjax_lite.fitting.starts import Starts, choose_starts
from gpjax_lite.gp.gp import GP, with_part
from gpjax_lite.inference.status import RUNNING, Status
from gpjax_lite.parameters.module import with_values
from gpjax_lite.runtime.trees import select

_SAME_BASIN = 0.5  # A run this close to a better optimum is heading there.


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of a fit that shape its compiled code."""

    stepper: Stepper
    max_steps: int
    restarts: int | None
    objective: Objective | None
    batch_size: int | None
    history: bool = True


class _Run(NamedTuple):
    """The best point of one run so far."""

    z: Vector
    loss: Scalar
    solution: Solution
    method: Any  # the inference method's training state
    start: Int[Array, ""]
    steps: Int[Array, ""]
    status: Int[Array, ""]


class Search(NamedTuple):
    """A fit in progress."""

    starts: Float[Array, "starts p"]
    wanted: Int[Array, ""]  # how many of them to run
    z: Vector  # where to evaluate next
    stepper: Any
    method: Any
    run: _Run
    best: _Run  # of the finished runs
    history: Float[Array, "starts steps"]

    @property
    def finished(self) -> Bool[Array, ""]:
        return self.run.start >= self.wanted


class Outcome(NamedTuple):
    """A finished fit."""

    model: GP
    status: Int[Array, ""]
    steps: Int[Array, ""]
    history: Float[Array, " steps"]
    on_bound: dict[str, Bool[Array, ""]]
    objective: Scalar


def begin(
    gp: GP, data: Data, key: PRNGKeyArray | None, settings: Settings, sizes: tuple[int, ...] = ()
) -> tuple[Problem, Search]:
    """Set up the search and choose its starts. Padding may be cut to any of `sizes`."""
    problem = Problem.of(gp, data, settings.objective)
    method = problem.start_training(settings.batch_size, jax.random.key(0) if key is None else key)
    if method is None:  # A training state may have the shape of the data.
        problem = dataclasses.replace(problem, sizes=sizes)
    starts = choose_starts(problem, method, settings.restarts, key)
    return problem, new_search(starts, method, settings)


def new_search(starts: Starts, method: Any, settings: Settings) -> Search:
    z = starts.z[0]
    run = _new_run(z, starts.solution, method, jnp.zeros((), int))
    history = jnp.full((len(starts.z), settings.max_steps + 1 if settings.history else 0), jnp.nan)
    return Search(starts.z, starts.wanted, z, settings.stepper.start(z), method, run, run, history)


def advance(problem: Problem, search: Search, evaluations: Any, settings: Settings) -> Search:
    """Go on until the search is finished, or has evaluated the objective this many more times."""
    bounds, least = problem.space.bounds, resolution(problem.data.count, problem.data.y.dtype)

    def step(state: tuple[Search, Array]) -> tuple[Search, Array]:
        search, left = state

        def loss(z: Vector) -> Scalar:
            return problem.loss(z, search.method)[0]

        evaluate = jax.value_and_grad(lambda z, cut: cut.loss(z, search.method), has_aux=True)
        (value, extras), gradient = problem.trimmed(lambda cut: evaluate(search.z, cut))
        # Noise in an estimated gradient hides gains of about this size.
        error = jnp.where(jnp.isfinite(value), extras[0].error, 0)
        hidden = len(gradient) * error**2 / jnp.maximum(problem.data.count, 1)
        hidden = jnp.maximum(hidden, jnp.minimum(error, 1e-3))
        context = StepContext(*bounds, jnp.maximum(least, hidden), loss, problem.without_scale)
        context = context._replace(weights=problem.space.weights, rows=problem.data.count)
        return record(search, value, gradient, *extras, context, settings), left - 1

    def unfinished(state: tuple[Search, Array]) -> Array:
        return ~state[0].finished & (state[1] > 0)

    return jax.lax.while_loop(unfinished, step, (search, evaluations))[0]


def resolution(rows: Any, dtype: Any) -> Scalar:
    """The change in one dataset's loss that is negligible, or lost in rounding."""
    return jnp.maximum(1e-6, 10 * float(jnp.finfo(dtype).eps) * rows)


def finish(problem: Problem, search: Search) -> Outcome:
    """The best point found. A failed fit has NaN for its trained parameters."""
    best, data = _better(search.run, search.best), problem.data
    status = jnp.where(search.finished, best.status, Status.INTERRUPTED)
    status = jnp.where(data.constant & (status == Status.CONVERGED), Status.CONSTANT, status)
    status = jnp.where(data.count == 0, Status.EMPTY, status)
    status = jnp.where(jnp.isfinite(best.loss), status, Status.FAILED)
    status = jnp.where(data.valid, status, Status.BAD_DATA)
    values = problem.values(best.z, best.solution)
    on_bound = {name: problem.space.axes[name].on_bound(value) for name, value in values.items()}
    values = {name: jnp.where(status < Status.BAD_DATA, v, jnp.nan) for name, v in values.items()}
    model = with_values(problem.space.model, values)
    model = with_part(model, "inference", model.inference.finish_training(best.method))
    history = search.history[best.start]
    return Outcome(model, status, jnp.maximum(best.steps, 0), history, on_bound, -best.loss)


def _new_run(z: Vector, solution: Solution, method: Any, start: Array) -> _Run:
    nothing = jnp.full((), jnp.inf, z.dtype)
    return _Run(
        z, nothing, solution, method, start, jnp.full((), -1, int), jnp.full((), RUNNING, int)
    )


def _better(run: _Run, best: _Run) -> _Run:
    """A later run has to win by more than rounding, so that ties do not depend on it."""
    settled = best.status == Status.CONVERGED
    return select((run.loss < best.loss - 1e-5 * settled) | (run.start == 0), run, best)


def record(
    search: Search,
    loss: Scalar,
    gradient: Vector,
    solution: Solution,
    method: Any,
    context: StepContext,
    settings: Settings,
) -> Search:
    """Take in the evaluation at `search.z`, and move to the next start if that ends the run."""
    z, run, best, stepper = search.z, search.run, search.best, settings.stepper
    finite = jnp.isfinite(loss) & jnp.isfinite(gradient).all()
    gradient, error = (jnp.where(finite, v, 0) for v in (gradient, solution.error))
    new = Evaluation(z, jnp.where(finite, loss, jnp.inf), gradient, error.astype(z.dtype))
    move = stepper.step(search.stepper, new, context)
    method = select(finite, method, search.method)

    steps = run.steps + move.stepped
    status = jnp.where(
        (move.status == RUNNING) & (steps >= settings.max_steps), Status.MAX_STEPS, move.status
    )
    # Estimated values cannot rank nearby points, so a step counts unless it is clearly worse.
    lower = jnp.where(error > 0, move.stepped & (loss < run.loss + 6 * error), new.loss < run.loss)
    improved = finite if stepper.noisy else lower
    run = select(improved, run._replace(z=z, loss=loss, solution=solution, method=method), run)
    run = run._replace(steps=steps, status=status)
    history = search.history
    if settings.history:
        history = history.at[run.start, steps].set(
            jnp.where(move.stepped, -loss, history[run.start, steps])
        )

    distance = jnp.abs(context.effective(run.z - best.z)).max(initial=0)
    ended = (status != RUNNING) | ((distance < _SAME_BASIN) & (run.loss > best.loss))
    going_on = search._replace(z=move.z, stepper=move.state, run=run)
    z = search.starts[run.start + 1]
    following = _new_run(z, solution, method, run.start + 1)
    restarted = search._replace(z=z, stepper=stepper.start(z), run=following)
    restarted = restarted._replace(best=_better(run, best))
    return select(ended, restarted, going_on)._replace(method=method, history=history)
