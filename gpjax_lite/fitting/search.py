"""The search for a model's hyperparameters, as `fit` and `fit_many` both run it."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gpjax_lite._typing import AnyArray, Number, Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.fitting.loop import Search, Settings, Trial, minimise
from gpjax_lite.fitting.objective import Problem, Solution
from gpjax_lite.fitting.optimizers import StepContext
from gpjax_lite.fitting.priors import prior_widths
from gpjax_lite.fitting.starts import WarmStart, choose_starts
from gpjax_lite.fitting.tolerances import ESTIMATED_GAIN, ROUNDED_GAIN, resolution
from gpjax_lite.inference.base import AbstractTrainer
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.status import Status, is_failed
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.parameters.module import with_values

UNLIMITED = np.array(2**31 - 1, np.int32)  # evaluations


class Outcome(NamedTuple):
    """A finished search."""

    model: Model
    status: Int[Array, ""]  # of the search alone
    steps: Int[Array, ""]
    history: Float[Array, " steps"]
    on_bound: dict[str, Bool[Array, ""]]
    objective: Scalar
    widths: dict[str, Array] | None = None  # `prior_widths`, if the posterior is to use them


def begin(
    model: Model,
    data: Data,
    key: PRNGKeyArray | None,
    settings: Settings,
    sizes: tuple[int, ...] = (),
    warm: WarmStart | None = None,
) -> tuple[Problem, Search]:
    """Set up the search and choose its starts. Padding may be cut to any of `sizes`."""
    problem = Problem.of(settings.goal.adapted(model), data, settings.goal)
    return started(problem, key, settings, sizes, warm)


def started(
    problem: Problem,
    key: PRNGKeyArray | None,
    settings: Settings,
    sizes: tuple[int, ...] = (),
    warm: WarmStart | None = None,
) -> tuple[Problem, Search]:
    """`begin`, for a problem that has been set up."""
    trainer = problem.trainer(settings.batch_size, key)
    if not jax.tree.leaves(trainer):  # A trainer's arrays may have the shape of the data.
        problem = dataclasses.replace(problem, sizes=sizes)
    return problem, Search.of(
        choose_starts(problem, trainer, settings.restarts, key, warm), trainer, settings
    )


def advance(problem: Problem, search: Search, evaluations: AnyArray, settings: Settings) -> Search:
    """Go on until the search is finished, or has evaluated the objective this many more times."""
    (lower, upper), rows = problem.space.bounds, problem.data.count * problem.data.num_outputs
    least = resolution(rows, problem.data.y.dtype)

    def evaluate(search: Search) -> tuple[Trial, StepContext]:
        def loss_of(z: Array, cut: Problem) -> tuple[Scalar, tuple[Solution, AbstractTrainer]]:
            return cut.loss(z, search.trainer, noise_free=search.run.start == search.noise_free)

        with_gradient = jax.value_and_grad(loss_of, has_aux=True)
        (loss, extras), gradient = problem.trimmed(functools.partial(with_gradient, search.z))
        # Noise in an estimated gradient hides gains of about this size.
        error = jnp.where(jnp.isfinite(loss), extras[0].error, 0)
        hidden = len(gradient) * error**2 / jnp.maximum(rows, 1)
        context = StepContext(
            lower,
            upper,
            resolution=jnp.maximum(jnp.maximum(least, hidden), jnp.minimum(error, ESTIMATED_GAIN)),
            loss=lambda z: loss_of(z, problem)[0],
            effective=problem.without_scale,
            weights=problem.space.weights,
            rows=rows,
            least_gain=settings.least_gain,
        )
        return Trial(loss, gradient, *extras), context

    # With minibatches, a run takes all its steps.
    settled = np.array(
        [Status.CONVERGED, Status.MAX_STEPS if settings.batch_size else Status.STALLED]
    )

    def review(search: Search) -> Search:
        if not search.trainer.renews:
            return search
        best = search.winner
        model, data, _ = with_values(problem.space.model, problem.space.values(best.z)).working(
            problem.data
        )

        def again() -> Search:
            trainer = search.trainer.renewed(model, data)
            return search.restarted(best.z, settings.optimizer)._replace(trainer=trainer)

        ended = search.finished & jnp.isin(best.status, settled)
        return jax.lax.cond(ended & search.trainer.is_stale(model), again, lambda: search)

    return minimise(evaluate, search, evaluations, settings, review)


def finish(problem: Problem, search: Search) -> Outcome:
    """The best point found. A failed fit has NaN for its trained parameters."""
    best, data = search.winner, problem.data
    values = problem.values(best.z, best.solution)
    status = jnp.where(search.finished, best.status, Status.INTERRUPTED)
    rounding = _rounding_error(with_values(problem.space.model, values), data)
    rounded = best.missed < ROUNDED_GAIN * rounding
    status = jnp.where((status == Status.STALLED) & rounded, Status.CONVERGED, status)
    status = jnp.where(data.constant & (status == Status.CONVERGED), Status.CONSTANT, status)
    status = jnp.where(data.count == 0, Status.EMPTY, status)
    status = jnp.where(jnp.isfinite(best.loss), status, Status.FAILED)
    status = jnp.where(problem.space.model.working(data)[1].valid, status, Status.BAD_DATA)
    on_bound = {name: problem.space.axes[name].on_bound(value) for name, value in values.items()}
    values = {name: jnp.where(is_failed(status), jnp.nan, value) for name, value in values.items()}
    model, history = with_values(problem.space.model, values), search.history[best.start]
    widths = None if problem.priors is None else prior_widths(problem.space, values)
    return Outcome(model, status, jnp.maximum(best.steps, 0), history, on_bound, -best.loss, widths)


def _rounding_error(model: Model, data: Data) -> Number:
    """About how far rounding moves the loss. It matters only where there is little noise."""
    if not model.is_gaussian:
        return 0.0
    ratio = model.kernel.evaluate_diagonal(data.x) / model.noise_variance(data)
    return data.masked(jnp.minimum(epsilon(data.y.dtype) * ratio, 1)).sum() * data.num_outputs
