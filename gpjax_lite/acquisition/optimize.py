"""Maximise an acquisition function within a box."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from gpjax_lite._typing import (
    AnyArray,
    CheckedArray,
    Inputs,
    Point,
    Scalar,
    UserArray,
    Vector,
)
from gpjax_lite.acquisition.box import read_box
from gpjax_lite.acquisition.functions import AbstractAcquisition
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count
from gpjax_lite.fitting.loop import Run, Search, Settings, Trial, minimise
from gpjax_lite.fitting.objective import Goal, Solution
from gpjax_lite.fitting.optimizers import LBFGS, StepContext
from gpjax_lite.fitting.starts import Starts
from gpjax_lite.inference.base import Stateless
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.linalg.sequences import sobol_points
from gpjax_lite.model.kernels.base import bind
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import is_concrete, stop_gradient

_SIDE = 10.0  # L-BFGS works in a box of this side, since its first step has at most unit length.
_EVALUATIONS = 100  # the most for one run of L-BFGS


class Maximum(NamedTuple):
    """The result of `maximize`.

    Attributes:
        x: The best point that was found, of shape `(d,)`.
        value: Its score.
    """

    x: Point
    value: Scalar


def maximize(
    acquisition: Callable[[Inputs], Vector],
    lower: UserArray,
    upper: UserArray,
    *,
    key: PRNGKeyArray | None = None,
    candidates: int = 2048,
    starts: int = 10,
) -> Maximum:
    """The best point of a box: screen `candidates`, then run L-BFGS from the best `starts`.

    Args:
        acquisition: Any differentiable function from points `(m, d)` to scores `(m,)`.
        lower: The box's least value in each column. One number serves for all.
        upper: Its greatest. A column whose two ends are equal stays there.
        key: Varies the candidates. Without it, the result is deterministic.
        candidates: How many points to screen.
        starts: How many of them L-BFGS starts from.

    Returns:
        A `Maximum`, with the point `x` of shape `(d,)` and its score `value`.

    Raises:
        TypeError: If `acquisition` is not callable.
        ValueError: If the box is invalid, or `acquisition` does not give one score for each point.
        FloatingPointError: If no candidate has a finite score.

    Examples:
        >>> best = maximize(lambda x: -((x[:, 0] - 0.25) ** 2), [0.0], [1.0])
        >>> print(best.x.round(2))
        [0.25]
    """
    if not callable(acquisition):
        raise TypeError(f"acquisition is {acquisition!r}. Pass a function of points.")
    data = acquisition.posterior.data if isinstance(acquisition, AbstractAcquisition) else None
    box, starts = read_box(lower, upper, data), read_count(starts, "starts", 1, 10_000)
    if isinstance(acquisition, AbstractAcquisition):
        bind(acquisition.posterior.prepared.kernel, Data(box, box[:, 0]))
    unit_points = sobol_points(read_count(candidates, "candidates", starts, 2**24), box.shape[1])
    found = _maximize(acquisition, box, unit_points, key, starts)
    if is_concrete(found) and not np.isfinite(np.asarray(found.value)):
        raise FloatingPointError(
            "acquisition is not finite at any candidate. Check the model and the box."
        )
    return found


def _into_box(box: Inputs, unit_points: Inputs) -> Inputs:
    """Map the unit cube onto the box. Unlike a clip, this keeps the full derivative on a face."""
    x = box[:1] + unit_points * (box[1:] - box[:1])
    return jnp.where(x > box[1:], box[1:], x)


@compiled
def _maximize(
    acquisition: Callable[[Inputs], Vector],
    box: Inputs,
    unit_points: AnyArray,
    key: PRNGKeyArray | None,
    starts: int,
) -> Maximum:
    acquisition, box = stop_gradient((acquisition, box))
    key = jax.random.key(0) if key is None else key
    shift = jax.random.uniform(key, (1, box.shape[1]), box.dtype)
    groups = [(shift + unit_points.astype(box.dtype)) % 1]
    if isinstance(acquisition, AbstractAcquisition) and starts > 1:
        data = acquisition.posterior.data
        groups.append(_near_data(jax.random.fold_in(key, 1), data, box, len(unit_points)))
    free = np.ones(box.shape[1], bool)
    found = climb(acquisition, box, jnp.stack(groups), free, -(-starts // len(groups)))
    winner = jnp.argmax(found.peaks)
    return Maximum(_into_box(box, found.ends[winner][None])[0], found.peaks[winner])


class Climbs(NamedTuple):
    """What `climb` finds. Points are in the unit cube."""

    screened: Float[Array, "groups candidates"]  # the score of each candidate
    ends: Float[Array, "runs d"]
    peaks: Float[Array, " runs"]  # the score at each end


@compiled
def climb(
    acquisition: Callable[[Inputs], Vector],
    box: CheckedArray,
    groups: Float[AnyArray, "groups candidates d"],
    free: Bool[AnyArray, " d"],
    starts: int,
) -> Climbs:
    """Score candidates in the unit cube, and run L-BFGS in the `free` columns from the best.

    Each group has `starts` of its own, so that one sharp peak does not take them all.
    """

    def score(points: Inputs) -> Vector:
        values = jnp.asarray(acquisition(_into_box(box, points)), box.dtype)
        if values.size != len(points):
            raise ValueError(
                f"acquisition returned shape {values.shape} for points of shape {points.shape}. "
                "It must return one score for each row."
            )
        return jnp.where(jnp.isnan(values), -jnp.inf, values).reshape(-1)

    values = score(jnp.concatenate(groups)).reshape(len(groups), -1)
    tops, chosen = jax.lax.top_k(values, starts)
    first = jnp.take_along_axis(groups, chosen[..., None], axis=1)
    best = tops.max()
    scale = best - jnp.where(jnp.isfinite(tops), tops, best).min(1).max()
    scale = jnp.where(scale > 0, scale, jnp.where(best == 0, 1, jnp.abs(best)))
    resolution = jnp.maximum(1e-7, 4 * epsilon(box.dtype) * jnp.abs(best) / scale)

    def loss(z: Point) -> Scalar:
        return (best - score(jnp.where(free, z, jax.lax.stop_gradient(z))[None] / _SIDE)[0]) / scale

    descend = functools.partial(_local_minimum, loss, resolution)
    ends = jax.vmap(descend)(first.reshape(-1, box.shape[1]) * _SIDE)
    return Climbs(values, ends.z / _SIDE, best - ends.loss * scale)


def _near_data(key: PRNGKeyArray, data: Data, box: Inputs, count: int) -> Inputs:
    """Candidates around the observed inputs, where peaks grow too narrow for a Sobol sample."""
    rows, directions, distances = jax.random.split(key, 3)
    weights = data.observed / jnp.maximum(data.count, 1) + (data.count == 0)
    centres = jax.random.choice(rows, data.x, (count,), p=weights)
    scaled = (centres - box[:1]) / jnp.where(box[1:] > box[:1], box[1:] - box[:1], 1)
    reach = 10 ** jax.random.uniform(distances, (count, 1), box.dtype, -3, -0.5)
    return jnp.clip(scaled + reach * jax.random.normal(directions, scaled.shape, box.dtype), 0, 1)


def _local_minimum(loss: Callable[[Point], Scalar], resolution: Scalar, z: Point) -> Run:
    """The lowest point that L-BFGS meets from `z`."""
    context = StepContext(jnp.zeros_like(z), jnp.full_like(z, _SIDE), resolution)
    settings = Settings(LBFGS(), _EVALUATIONS, 0, Goal(None), None, history=False)

    def evaluate(search: Search) -> tuple[Trial, StepContext]:
        value, gradient = jax.value_and_grad(loss)(search.z)
        gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
        value = jnp.where(jnp.isnan(value), jnp.inf, value)
        return Trial(value, gradient, Solution(), search.trainer), context

    search = Search.of(Starts(z[None], jnp.ones((), int), Solution()), Stateless(), settings)
    return minimise(evaluate, search, _EVALUATIONS, settings).winner
