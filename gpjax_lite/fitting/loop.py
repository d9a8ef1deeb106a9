"""The one optimiser loop: a run from each starting point in turn, keeping the best point."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gpjax_lite._typing import AnyArray, Matrix, Scalar, Vector
from gpjax_lite.fitting.objective import Goal, Solution
from gpjax_lite.fitting.optimizers import Evaluation, Optimizer, StepContext
from gpjax_lite.fitting.starts import Starts
from gpjax_lite.fitting.tolerances import SAME_BASIN, STANDARD_ERRORS, TIE
from gpjax_lite.inference.base import AbstractTrainer
from gpjax_lite.inference.status import RUNNING, Status
from gpjax_lite.runtime.trees import cast, select

LONGEST_HISTORY = 100_000  # steps, where the history cannot grow as it is needed


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of a fit that shape its compiled code."""

    optimizer: Optimizer
    max_steps: int
    restarts: int | None
    goal: Goal
    batch_size: int | None
    history: bool = True
    least_gain: float = 0.0  # a predicted gain that is not worth another evaluation


class Trial(NamedTuple):
    """All that one evaluation of the loss gives."""

    loss: Scalar
    gradient: Vector
    solution: Solution
    trainer: AbstractTrainer  # for the next evaluation


class Run(NamedTuple):
    """The best point of one run so far."""

    z: Vector
    loss: Scalar
    solution: Solution
    start: Int[Array, ""]
    steps: Int[Array, ""]
    status: Int[Array, ""]
    missed: Scalar  # as in `Move`

    @staticmethod
    def at(z: Vector, solution: Solution, start: Array) -> "Run":
        steps, status = (jnp.full((), value, int) for value in (-1, RUNNING))
        return Run(
            z,
            jnp.full((), jnp.inf, z.dtype),
            solution,
            start,
            steps,
            status,
            jnp.zeros((), z.dtype),
        )


class Search(NamedTuple):
    """A minimisation in progress."""

    starts: Float[Array, "starts p"]
    wanted: Int[Array, ""]  # how many of them to run
    z: Vector  # where to evaluate next
    memory: object  # what the optimiser keeps between steps
    trainer: AbstractTrainer
    run: Run
    best: Run  # of the finished runs
    history: Float[Array, "starts steps"]
    noise_free: Int[Array, ""]  # as in `Starts`
    max_steps: Int[AnyArray, ""]
    gradient: Vector  # at the last evaluation
    guess: Matrix | None = None  # at the inverse Hessian, for the start of each run

    @staticmethod
    def of(starts: Starts, trainer: AbstractTrainer, settings: Settings) -> "Search":
        z, length = (
            starts.z[0],
            min(settings.max_steps, LONGEST_HISTORY) + 1 if settings.history else 0,
        )
        run = Run.at(z, cast(starts.solution, z.dtype), jnp.zeros((), int))
        memory, history = settings.optimizer.start(z), jnp.full((len(starts.z), length), jnp.nan)
        limits = jnp.asarray(starts.noise_free), jnp.asarray(settings.max_steps, jnp.int32)
        return Search(
            starts.z, starts.wanted, z, memory, trainer, run, run, history, *limits, 0 * z
        )

    def restarted(self, z: Vector, optimizer: Optimizer) -> "Search":
        """A search with one run, from `z`."""
        run, none = (
            Run.at(z, self.run.solution, jnp.zeros((), int)),
            jnp.full_like(self.noise_free, -1),
        )
        memory, wanted = optimizer.start(z, self.guess), jnp.ones_like(self.wanted)
        blank = self._replace(history=self.history * jnp.nan, noise_free=none)
        return blank._replace(wanted=wanted, z=z, memory=memory, run=run, best=run)

    @property
    def finished(self) -> Bool[Array, ""]:
        return self.run.start >= self.wanted

    @property
    def winner(self) -> Run:
        """The best of all runs, the unfinished one included."""
        run, best = self.run, self.best
        margin = TIE * (best.status == Status.CONVERGED)
        return select((run.loss < best.loss - margin) | (run.start == 0), run, best)


def minimise(
    evaluate: Callable[[Search], tuple[Trial, StepContext]],
    search: Search,
    evaluations: AnyArray | int,
    settings: Settings,
    review: Callable[[Search], Search] = lambda search: search,
) -> Search:
    """Go on until the search is finished, or has evaluated the loss this many more times.

    `review` sees the search after each evaluation, and may reopen one that has finished.
    """

    def step(carry: tuple[Search, Array]) -> tuple[Search, Array]:
        search, left = carry
        return review(record(search, *evaluate(search), settings)), left - 1

    def unfinished(carry: tuple[Search, Array]) -> Array:
        return ~carry[0].finished & (carry[1] > 0)

    return jax.lax.while_loop(unfinished, step, (search, jnp.asarray(evaluations)))[0]


def record(search: Search, trial: Trial, context: StepContext, settings: Settings) -> Search:
    """Take in the evaluation at `search.z`, and move to the next start if that ends the run."""
    z, run, best, optimizer = search.z, search.run, search.best, settings.optimizer
    loss, solution = trial.loss, cast(trial.solution, z.dtype)
    finite = jnp.isfinite(loss) & jnp.isfinite(trial.gradient).all()
    gradient, error = (jnp.where(finite, v, 0) for v in (trial.gradient, solution.error))
    new = Evaluation(z, jnp.where(finite, loss, jnp.inf), gradient, error)
    move = optimizer.step(search.memory, new, context)

    steps = run.steps + move.stepped
    out_of_steps = (move.status == RUNNING) & (steps >= search.max_steps)
    status = jnp.where(out_of_steps, Status.MAX_STEPS, move.status)
    # A noisy loss cannot rank nearby points, so a step counts unless it is clearly worse.
    plausible = move.stepped & (loss < run.loss + 2 * STANDARD_ERRORS * error)
    improved = finite if optimizer.noisy else jnp.where(error > 0, plausible, new.loss < run.loss)
    run = select(improved, run._replace(z=z, loss=loss, solution=solution), run)
    run = run._replace(steps=steps, status=status, missed=jnp.asarray(move.missed, z.dtype))
    history = search.history
    if settings.history:
        entry = jnp.where(move.stepped, -loss, history[run.start, steps])
        history = history.at[run.start, steps].set(entry)

    distance = jnp.abs(context.effective(run.z - best.z)).max(initial=0)
    ended = (status != RUNNING) | ((distance < SAME_BASIN) & (run.loss > best.loss))
    going_on = search._replace(z=move.z, memory=move.memory, run=run)
    z = search.starts[run.start + 1]
    following = Run.at(z, solution, run.start + 1)
    restarted = search._replace(
        z=z, memory=optimizer.start(z, search.guess), run=following, best=going_on.winner
    )
    trainer = select(finite, trial.trainer, search.trainer)
    return select(ended, restarted, going_on)._replace(
        trainer=trainer, history=history, gradient=gradient
    )
