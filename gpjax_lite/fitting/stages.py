"""Fit large data in two stages: the starts and most steps on a subsample, and the last on all rows.

Both stages search the same coordinates, with the priors and bounds of all the rows. The second
begins at the first's optimum, and with the curvature there.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from gpjax_lite._typing import AnyArray, CheckedArray, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.fitting.loop import Search, Settings
from gpjax_lite.fitting.objective import Problem, Solution
from gpjax_lite.fitting.optimizers import LBFGS, Optax
from gpjax_lite.fitting.search import started
from gpjax_lite.fitting.starts import Starts
from gpjax_lite.inference.base import Stage
from gpjax_lite.inference.model import Model
from gpjax_lite.parameters.module import parameters, with_values
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import stop_gradient, with_fields

_HUGE = 50_000  # rows
_PATCHES = 8
_FEW_COLUMNS = 3  # With more, no patch of rows is much denser than a random sample.
_REACH = 0.1  # steps of the search, over which the curvature is measured
_LEAST_CURVATURE = 0.5


def first_stage(model: Model, data: Data, settings: Settings) -> Stage | None:
    """None if stages would not pay, or if the user has chosen how the steps are taken."""
    trained = [p for p in parameters(model).values() if not p.spec.fixed]
    own_steps = isinstance(settings.optimizer, Optax) and settings.batch_size is None
    goes_on = settings.restarts == 0 and not any(p.spec.left_out for p in trained)
    if own_steps or goes_on or settings.goal.score or data.num_outputs > 1 or not trained:
        return None
    stage = model.inference.first_stage(model, data)
    is_same = stage and type(stage.method) is type(model.inference)
    return None if stage and is_same and 2 * stage.rows > np.sum(~data.missing) else stage


def least_gain(data: Data) -> float:
    """The log likelihood that is not worth a step. One standard error of a value is worth 0.5."""
    return 0.02 if len(data.y) < _HUGE else 0.2


def subsample(data: Data, count: int) -> Int[np.ndarray, " count"]:
    """Random rows. In few columns half are dense patches, which show the shortest lengthscales."""
    rng, observed = np.random.default_rng(0), np.flatnonzero(~data.missing)
    rank = rng.random(len(observed))
    if data.x.shape[1] <= _FEW_COLUMNS:
        x, size = np.asarray(data.x)[observed], count // 2 // _PATCHES
        x = x / np.where(x.std(0) > 0, x.std(0), 1)
        for centre in x[rng.choice(len(x), _PATCHES, replace=False)]:
            rank[np.argpartition(((x - centre) ** 2).sum(1), size)[:size]] = -1
    return observed[np.sort(np.argpartition(rank, count - 1)[:count])]


@compiled
def begin_first(
    model: Model,
    data: Data,
    stage: Stage,
    rows: AnyArray,
    key: PRNGKeyArray | None,
    settings: Settings,
) -> tuple[Problem, Problem, Search]:
    """The problem on all the rows, that on the subsample, and a search of the latter."""
    model, data = stop_gradient((model, data))
    whole = Problem.of(settings.goal.adapted(model), data, settings.goal)
    space = whole.space
    if type(stage.method) is not type(model.inference):
        space = with_fields(space, model=with_fields(space.model, inference=stage.method))
    part = dataclasses.replace(whole, space=space, data=jax.tree.map(lambda v: v[rows], data))
    return whole, *started(part, key, settings)


def inverse_curvature(
    search: Search, advance: Callable[[Search], Search], problem: Problem
) -> Float[np.ndarray, "p p"]:
    """At the best point of a finished search, from the gradients that `advance` finds."""
    blank, upper = _reopened(search, problem)
    z = np.asarray(blank.z)

    def gradient(z: CheckedArray) -> np.ndarray:
        return np.asarray(advance(blank._replace(z=z)).gradient)

    steps = np.where(z + _REACH > np.asarray(upper), -_REACH, _REACH).astype(z.dtype)
    hessian = (np.array([gradient(z + move) for move in np.diag(steps)]) - gradient(z)) / steps[
        :, None
    ]
    values, vectors = np.linalg.eigh(np.nan_to_num(hessian + hessian.T) / 2)
    return (vectors / np.maximum(np.abs(values), _LEAST_CURVATURE)) @ vectors.T


@compiled
def _reopened(search: Search, problem: Problem) -> tuple[Search, Vector]:
    return search.restarted(search.winner.z, LBFGS()), problem.space.bounds[1]


@compiled
def begin_last(
    problem: Problem, z: Vector, guess: CheckedArray, key: PRNGKeyArray | None, settings: Settings
) -> Search:
    """A search with one start. `guess` is its first estimate of the inverse Hessian."""
    model = with_values(problem.space.model, problem.space.values(z))
    there = with_fields(problem, space=with_fields(problem.space, model=model))
    trainer = there.trainer(settings.batch_size, key)
    search = Search.of(Starts(z[None], jnp.ones((), int), Solution()), trainer, settings)
    return search._replace(memory=settings.optimizer.start(z, guess), guess=guess)
