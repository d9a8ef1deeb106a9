"""Parameters that all datasets share, fitted on the summed objective.

Each evaluation fits every dataset's own parameters with the shared ones held. At those optima the
gradient in the shared parameters is simply the partial one, so memory stays that of a chunk.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from gpjax_lite._typing import AnyArray, Number, Vector
from gpjax_lite.batch.datasets import Indices
from gpjax_lite.batch.execute import Item, Items
from gpjax_lite.batch.jobs import Result
from gpjax_lite.batch.stacking import take
from gpjax_lite.fitting.coordinates import Axis, Space, axis_of
from gpjax_lite.fitting.loop import Search, Settings, Trial, record
from gpjax_lite.fitting.objective import Solution
from gpjax_lite.fitting.optimizers import LBFGS, StepContext
from gpjax_lite.fitting.starts import Candidates
from gpjax_lite.fitting.tolerances import SHARED_ROWS
from gpjax_lite.gp.gp import GP
from gpjax_lite.gp.prepare import prepare
from gpjax_lite.inference.base import Stateless
from gpjax_lite.inference.model import AbstractModel, Model
from gpjax_lite.inference.status import Status
from gpjax_lite.parameters.module import log_prior, parameters, with_values
from gpjax_lite.parameters.spec import Parameter
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import with_fields

NamedValues = dict[str, Array]


class SharedFit(NamedTuple):
    values: NamedValues
    on_bound: dict[str, Array]
    status: Array | Status

    @staticmethod
    @compiled
    def at(space: Space, z: Vector, status: Array | Status) -> "SharedFit":
        values = _values(space, z)
        return SharedFit(values, {k: space.axes[k].on_bound(v) for k, v in values.items()}, status)


def shared_names(gp: AbstractModel) -> list[str]:
    return [name for name, p in parameters(gp).items() if p.spec.shared and not p.spec.fixed]


def holding[T: AbstractModel](model: T, values: NamedValues, fixed: bool = True) -> T:
    """A stacked model with these values for every dataset."""

    def visit(name: str, p: Parameter) -> Parameter:
        if name not in values:
            return p
        shape = values[name].shape if p.spec.common else (len(p.value), *values[name].shape)
        return p.replace(np.broadcast_to(values[name], shape), fixed=fixed)

    return model.map_parameters(visit)


def held_shared(gp: GP) -> GP:
    return gp.map_parameters(lambda _, p: p.replace(fixed=True) if p.spec.shared else p)


def for_new_datasets(gp: GP, fitted: GP, columns: int) -> GP:
    """The model that was given, with what was shared or pooled fixed as in a fitted batch.

    A start that differed by dataset is left out again, if that keeps its shape, and otherwise
    becomes the first usable one. Its bounds become the widest.
    """
    stacked, first = parameters(fitted), parameters(take(fitted, 0))

    def visit(name: str, p: Parameter) -> Parameter:
        if p.spec.shared:
            return first[name].replace(fixed=True, shared=False, common=False)
        p = p.replace(pooled=False)
        if p.spec.each_ndim in (None, np.ndim(p.value)):
            return p
        usable = np.asarray(p.value)[np.isfinite(p.value).reshape(len(p.value), -1).all(1)]
        if not len(usable) or (p.spec.fixed and (usable != usable[:1]).any()):
            return stacked[name]  # It follows its id from now on.
        ends = zip(p.bounds or (), (np.min, np.max), strict=False)
        bounds = tuple(widest(np.broadcast_to(end, p.value.shape), 0) for end, widest in ends)
        one = Parameter(usable[0], bounds or None, p.spec).without_ids()
        per_column = name.endswith((".lengthscale", ".slope")) and columns > 1
        if p.spec.fixed or p.spec.weight or usable.ndim != 1 + per_column or bounds:
            return one
        return one.replace(np.asarray(float(p.spec.positive))).replace(
            default=float(p.spec.positive)
        )

    return with_fields(gp.map_parameters(visit), population=fitted.population, schema=fitted.schema)


def shared_axes(items: Items, _: None) -> dict[str, Axis]:
    """The search axes of the shared parameters, as each dataset alone would set them."""

    def axes(item: Item) -> dict[str, Axis]:
        gp = prepare(item.gp, item.data)
        found, declared = Space.of(gp, item.data).axes, parameters(gp)
        return {
            name: found[name]
            for name in shared_names(gp)
            if name in found and not declared[name].spec.common
        }

    return items.map(axes)


def shared_space(gp: GP, axes: dict[str, Axis]) -> Space:
    """One space from many datasets' axes: their medians, within the widest bounds."""

    def pool(axis: Axis) -> Axis:
        usable = np.isfinite(np.asarray(axis.typical)).reshape(len(axis.typical), -1).all(1)
        axis = jax.tree.map(lambda leaf: leaf[usable | ~usable.any()], axis)
        middle = jax.tree.map(lambda leaf: np.median(leaf, axis=0), axis)
        bounds = axis.bounds[0].min(0), axis.bounds[1].max(0)
        if (choices := axis.choices) is not None:  # Each dataset's best, then its second best...
            choices = np.swapaxes(choices, 0, 1).reshape(-1, *choices.shape[2:])[: choices.shape[1]]
        return dataclasses.replace(middle, bounds=bounds, choices=choices)

    single = take(gp, 0)
    found = _weight_axes(single) | {name: pool(axis) for name, axis in axes.items()}
    single = single.map_parameters(lambda name, p: p.replace(fixed=name not in found))
    model = Model(single.kernel, single.mean, single.likelihood, single.inference, single.transform)
    return Space(model, dict(sorted(found.items())))


@compiled
def _weight_axes(gp: GP) -> dict[str, Axis]:
    declared = parameters(gp)
    return {k: axis_of(declared[k], None) for k in shared_names(gp) if declared[k].spec.common}


def fit_shared(
    space: Space,
    evaluate: Callable[[NamedValues, Indices | None], Result],
    sample: Indices,
    resolution: float,
    settings: Settings,
    key: PRNGKeyArray | None,
) -> SharedFit:
    """Screen starts on a sample of the datasets, then search on them all."""
    settings = dataclasses.replace(settings, optimizer=LBFGS(), history=False)

    def summed(z: Vector, indices: Indices | None) -> tuple[Number, NamedValues]:
        result = evaluate(_values(space, z), indices)
        counted = result.counted
        assert counted is not None
        gradient = jax.tree.map(lambda g: g[counted].sum(0), result.gradient)
        return result.outcome.objective[counted].sum() if counted.any() else -np.inf, gradient

    z = _candidates(space, settings.restarts, key).z
    losses = np.array([_loss(space, point, *summed(point, sample))[0] for point in np.asarray(z)])
    search = _start(space, losses, key, settings)
    while not search.finished:
        search = _record(space, search, *summed(search.z, None), resolution, settings)
    return SharedFit.at(space, search.best.z, search.best.status)


_candidates = compiled(Candidates.of)


@compiled
def _values(space: Space, z: Vector) -> NamedValues:
    return {name: jnp.clip(v, *space.axes[name].bounds) for name, v in space.values(z).items()}


@compiled
def _loss(space: Space, z: AnyArray, score: Number, slopes: NamedValues) -> tuple[Array, Vector]:
    """The loss and its gradient, from the datasets' summed score and its slopes."""

    def linearised(z: Vector) -> Array:
        values = space.values(z)
        change = sum(jnp.sum(slopes[n] * (v - jax.lax.stop_gradient(v))) for n, v in values.items())
        return -jnp.asarray(score) - change - log_prior(with_values(space.model, values))

    loss, gradient = jax.value_and_grad(linearised)(jnp.asarray(z))
    return jnp.where(jnp.isfinite(loss), loss, jnp.inf), gradient


@compiled
def _start(space: Space, losses: AnyArray, key: PRNGKeyArray | None, settings: Settings) -> Search:
    candidates = Candidates.of(space, settings.restarts, key)
    rows = None if settings.restarts is not None else SHARED_ROWS
    solutions = jax.tree.map(lambda value: jnp.full_like(losses, value), Solution())
    return Search.of(candidates.pick(jnp.asarray(losses), solutions, rows), Stateless(), settings)


@compiled
def _record(
    space: Space,
    search: Search,
    score: Number,
    slopes: NamedValues,
    resolution: Number,
    settings: Settings,
) -> Search:
    loss, gradient = _loss(space, search.z, score, slopes)
    context = StepContext(*space.bounds, jnp.asarray(resolution))
    return record(search, Trial(loss, gradient, Solution(), search.trainer), context, settings)
