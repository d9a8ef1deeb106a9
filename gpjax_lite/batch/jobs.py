"""The fit of each dataset in a chunk, on the loop that `fit` uses."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from gpjax_lite._typing import Number, Scalar
from gpjax_lite.batch.execute import Item, Items
from gpjax_lite.batch.lockstep import advance_in_lockstep, restored, stripped
from gpjax_lite.batch.pooled import Site
from gpjax_lite.batch.schedule import Schedule
from gpjax_lite.batch.stacking import with_common, without_common
from gpjax_lite.data.dataset import Data
from gpjax_lite.fitting.loop import Search, Settings
from gpjax_lite.fitting.objective import Objective, Problem
from gpjax_lite.fitting.search import UNLIMITED, Outcome, advance, begin, finish
from gpjax_lite.gp.operations import evidence_of
from gpjax_lite.gp.prepare import prepare
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.status import Status, diagnosed, is_failed
from gpjax_lite.parameters.module import with_values
from gpjax_lite.runtime.trees import with_fields


class Task(NamedTuple):
    settings: Settings
    key: PRNGKeyArray | None
    shared: dict[str, Array] | None = None  # values to differentiate the fitted objective by
    pooled: bool = False  # whether to give each dataset's `Site`


class Result(NamedTuple):
    outcome: Outcome
    evidence: Float[Array, " datasets"]
    # With shared parameters: whether each dataset takes part in fitting them, and the gradient in
    # them, of which only a chunk's sum has a meaning.
    counted: Bool[Array, " datasets"] | None = None
    gradient: dict[str, Array] | None = None
    site: Site | None = None


def fit_items(items: Items, task: Task) -> Result:
    """Fit each dataset, from the `WarmStart` that it owns, if any."""
    settings, common = task.settings, items.common.gp

    def start(item: Item) -> tuple[Problem, Search]:
        model, sizes = prepare(item.gp, item.data), items.layout.sizes
        return begin(model, item.data, task.key, settings, sizes, item.own)

    def start_stripped(item: Item) -> tuple[Problem, Search]:
        problem, search = start(item)
        return stripped(problem), search

    def conclude(problem: Problem, search: Search) -> Result:
        outcome = finish(problem, search)
        evidence = outcome.objective - search.winner.solution.log_prior
        diagnosis = search.winner.solution.diagnosis
        if settings.goal.score is not None or search.trainer.is_rough:
            evidence, diagnosis = score_of(outcome.model, problem.data, None)
        evidence = jnp.where(is_failed(outcome.status), jnp.nan, evidence)
        status = diagnosed(outcome.status, jnp.asarray(diagnosis))
        kept = outcome._replace(status=status, model=without_common(outcome.model))
        result = Result(kept, jnp.asarray(evidence, problem.data.y.dtype))
        if task.pooled:
            result = result._replace(site=Site.of(problem, search))
        if task.shared is None:
            return result
        # A constant's own scale collapses, and its likelihood would then outweigh all the others.
        collapses = jnp.equal(outcome.status, Status.CONSTANT) & bool(problem.space.axes)
        result = result._replace(
            counted=~(is_failed(status) | (status == Status.EMPTY) | collapses)
        )
        if items.layout.schedule == Schedule.TOGETHER:
            return result

        def gradient(cut: Problem) -> dict[str, Array]:
            return jax.grad(lambda v: score(with_values(outcome.model, v), cut.data))(task.shared)

        return result._replace(gradient=problem.trimmed(gradient))

    def score(model: Model, data: Data) -> Array:
        return score_of(model, data, settings.goal.score)[0]

    def whole(item: Item) -> Result:
        problem, search = start(item)
        return conclude(problem, advance(problem, search, UNLIMITED, settings))

    if items.layout.schedule == Schedule.LOCKSTEP:
        problems, searches = items.map(start_stripped)
        searches = advance_in_lockstep(problems, searches, items.real, settings, common)
        return eqx.filter_vmap(lambda p, s: conclude(restored(p, common), s))(problems, searches)
    result = items.map(whole)
    if task.shared is None or items.layout.schedule == Schedule.STREAM:
        return result

    # One covariance: differentiate the sum, so that the kernel's derivative is taken once too.
    assert result.counted is not None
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
            model = with_common(with_fields(prepare(item.gp, item.data), mean=item.own), common)
            return score(with_values(model, values), item.data)

        return jnp.where(counted, fitted.map(one), 0).sum()

    shares = jax.grad(total)(task.shared)
    shares = jax.tree.map(lambda g: jnp.stack([g / counted.sum()]).repeat(len(y), 0), shares)
    return result._replace(gradient=shares)


def score_of(model: Model, data: Data, objective: Objective | None) -> tuple[Scalar, Number]:
    """The objective without priors, or else the evidence, and its diagnosis."""
    if objective is not None:
        return objective(model, data)
    evidence = evidence_of(model, data)
    return evidence.total(), evidence.diagnosis
