"""The fit of each dataset in a chunk, on the loop that `fit` uses."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite.batch.execute import Item, Items
from gpjax_lite.batch.schedule import Schedule
from gpjax_lite.data.dataset import Data
from gpjax_lite.fitting import search as loop
from gpjax_lite.fitting.objective import Objective, Problem
from gpjax_lite.gp.gp import GP, prepare, with_part
from gpjax_lite.inference.status import Status
from gpjax_lite.parameters.module import log_prior, with_values
from gpjax_lite.runtime.trees import cast

_UNLIMITED = 2**31 - 1
_ROUND = 4  # evaluations in lockstep, before finished datasets give up their places


class Task(NamedTuple):
    settings: loop.Settings
    key: PRNGKeyArray | None
    shared: dict[str, Array] | None = None  # values to differentiate the fitted objective by


class Result(NamedTuple):
    outcome: loop.Outcome
    evidence: Float[Array, " datasets"]
    counted: Any = None  # whether the dataset takes part in fitting shared parameters
    gradient: Any = None  # of its objective in those; only the sum over a chunk has a meaning


def fit_items(items: Items, task: Task) -> Result:
    """Fit each dataset."""
    settings = task.settings

    def begin(item: Item) -> tuple[Problem, loop.Search]:
        gp = prepare(item.gp, item.data)
        return loop.begin(gp, item.data, task.key, settings, items.layout.sizes)

    def finish(problem: Problem, search: loop.Search) -> Result:
        outcome = loop.finish(problem, search)
        evidence = outcome.objective - log_prior(outcome.model)
        if settings.objective is not None or settings.stepper.noisy:
            evidence = _score(outcome.model, problem.data, None)
        evidence = jnp.where(outcome.status < Status.BAD_DATA, evidence, jnp.nan)
        result = Result(outcome, evidence.astype(problem.data.y.dtype))
        if task.shared is None:
            return result
        # A constant's own scale collapses, and its likelihood would then outweigh all the others.
        collapses = (outcome.status == Status.CONSTANT) & bool(problem.space.axes)
        result = result._replace(counted=(outcome.status < Status.EMPTY) & ~collapses)
        if items.layout.schedule == Schedule.TOGETHER:
            return result

        def gradient(cut: Problem) -> Any:
            return jax.grad(lambda v: score(with_values(outcome.model, v), cut.data))(task.shared)

        return result._replace(gradient=problem.trimmed(gradient))

    def score(gp: GP, data: Data) -> Array:
        return _score(gp, data, settings.objective)

    def whole(item: Item) -> Result:
        problem, search = begin(item)
        return finish(problem, loop.advance(problem, search, _UNLIMITED, settings))

    if items.layout.schedule == Schedule.LOCKSTEP:
        problems, searches = items.map(begin)
        return eqx.filter_vmap(finish)(
            problems, _lockstep(problems, searches, items.real, settings)
        )
    result = items.map(whole)
    if task.shared is None or items.layout.schedule == Schedule.STREAM:
        return result

    # One covariance: differentiate the sum, so that the kernel's derivative is taken once too.
    counted = result.counted & items.real
    means = eqx.filter(result.outcome.model.mean, eqx.is_inexact_array)
    y, means = jax.tree.map(
        lambda v: jnp.where(counted, v.T, v[jnp.argmax(counted)].T[..., None]).T,
        (items.rows.data.y, means),
    )
    rows = eqx.tree_at(lambda row: row.data.y, items.rows, y)
    others = eqx.filter(result.outcome.model.mean, eqx.is_inexact_array, inverse=True)
    fitted = items._replace(rows=rows._replace(own=means), common=items.common._replace(own=others))

    def total(values: dict[str, Array]) -> Array:
        def one(item: Item) -> Array:
            gp = with_part(prepare(item.gp, item.data), "mean", item.own)
            return score(with_values(gp, values), item.data)

        return jnp.where(counted, fitted.map(one), 0).sum()

    shares = jax.grad(total)(task.shared)
    shares = jax.tree.map(lambda g: jnp.stack([g / counted.sum()]).repeat(len(y), 0), shares)
    return result._replace(gradient=shares)


def _score(gp: GP, data: Data, objective: Objective | None) -> Array:
    gp = cast(gp, data.y.dtype)
    return objective(gp, data) if objective else gp.inference.evidence(gp, data).total()


def _lockstep(
    problems: Problem, searches: loop.Search, real: Array, settings: loop.Settings
) -> loop.Search:
    """Advance unfinished searches side by side, in narrower rounds once few are left."""
    arrays, rest = eqx.partition(problems, eqx.is_array)

    def unfinished(searches: loop.Search) -> Array:
        return real & ~searches.finished

    @jax.vmap
    def advance(problem: Problem, search: loop.Search) -> loop.Search:
        return loop.advance(eqx.combine(problem, rest), search, _ROUND, settings)

    def run(searches: loop.Search, width: int, until: int) -> loop.Search:
        def one_round(searches: loop.Search) -> loop.Search:
            places = jnp.argsort(~unfinished(searches))[:width]
            advanced = advance(*jax.tree.map(lambda leaf: leaf[places], (arrays, searches)))
            return jax.tree.map(lambda old, new: old.at[places].set(new), searches, advanced)

        return jax.lax.while_loop(lambda s: unfinished(s).sum() > until, one_round, searches)

    wide, narrow = max(len(real) // 4, min(len(real), 64)), len(real) // 64
    if narrow < 8:
        return run(searches, wide, 0)
    return run(run(searches, wide, 4 * narrow), narrow, 0)
