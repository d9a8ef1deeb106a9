"""Maximise an acquisition function within a box."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float, PRNGKeyArray

from gpjax_lite._typing import (
    AnyArray,
    CheckedArray,
    Inputs,
    Inspected,
    Point,
    Scalar,
    UserArray,
    Vector,
)
from gpjax_lite.acquisition import functions
from gpjax_lite.acquisition.functions import AbstractAcquisition
from gpjax_lite.data.conversion import as_numbers, as_points
from gpjax_lite.data.dataset import Data, Points
from gpjax_lite.data.padding import padded_arrays
from gpjax_lite.data.precision import working_dtype
from gpjax_lite.data.reading import match_schema, read_count, read_data
from gpjax_lite.fitting.fit import fit
from gpjax_lite.fitting.loop import Run, Search, Settings, Trial, minimise
from gpjax_lite.fitting.objective import Goal, Solution
from gpjax_lite.fitting.optimizers import LBFGS, StepContext
from gpjax_lite.fitting.options import FitOptions, read_model
from gpjax_lite.fitting.starts import Starts
from gpjax_lite.gp.gp import GP, Posterior
from gpjax_lite.inference.base import Stateless
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.linalg.sequences import sobol_points
from gpjax_lite.model.kernels.base import bind
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import is_concrete, stop_gradient

_SIDE = 10.0  # L-BFGS works in a box of this side, since its first step has at most unit length.
_EVALUATIONS = 100  # the most for one run of L-BFGS
_REFERENCE = 256  # points over which `suggest` averages a variance reduction
_ACQUISITIONS = (
    "log_expected_improvement",
    "upper_confidence_bound",
    "thompson",
    "variance_reduction",
)


class Maximum(NamedTuple):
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
    """
    if not callable(acquisition):
        raise TypeError(f"acquisition is {acquisition!r}. Pass a function of points.")
    data = acquisition.posterior.data if isinstance(acquisition, AbstractAcquisition) else None
    box, starts = _read_box(lower, upper, data), read_count(starts, "starts", 1, 10_000)
    if isinstance(acquisition, AbstractAcquisition):
        bind(acquisition.posterior.prepared.kernel, Data(box, box[:, 0]))
    unit_points = sobol_points(read_count(candidates, "candidates", starts, 2**24), box.shape[1])
    found = _maximize(acquisition, box, unit_points, key, starts)
    if is_concrete(found) and not np.isfinite(np.asarray(found.value)):
        raise FloatingPointError(
            "acquisition is not finite at any candidate. Check the model and the box."
        )
    return found


def suggest(
    gp: GP,
    x: UserArray,
    y: UserArray,
    lower: UserArray,
    upper: UserArray,
    *,
    minimize: bool,
    acquisition: str = "log_expected_improvement",
    y_std: UserArray | None = None,
    key: PRNGKeyArray | None = None,
    **options: Unpack[FitOptions],
) -> Float[np.ndarray, " d"]:
    """Where to evaluate next: `pad`, `fit` with `options`, and `maximize` the named acquisition.

    The key is combined with the number of rows, so one key serves a whole run.
    """
    if acquisition not in _ACQUISITIONS:
        raise ValueError(f"acquisition is {acquisition!r}. Choose from {list(_ACQUISITIONS)}.")
    functions.read_direction(minimize)
    gp = read_model(gp)
    data = read_data(x, y, y_std, gp.schema)
    box = _read_box(lower, upper, data)
    keys = _keys(
        jax.random.key(0) if key is None else key,
        np.array(len(as_points(x, "x", data.columns).x), np.uint32),
    )
    if data.missing.sum() >= len(data.y) - 1:  # A single value gives no scale to fit.
        return np.asarray(_sample_box(keys[0], box, sobol_points(1, box.shape[1])))[0]
    x, y, *std = padded_arrays(data)
    posterior = fit(gp, x, y, y_std=next(iter(std), None), **options).posterior
    assert isinstance(posterior, Posterior)
    if acquisition == "variance_reduction":
        reference = _sample_box(keys[0], box, sobol_points(_REFERENCE, box.shape[1]))
        typical = None if data.y_std is None else np.median(data.y_std[~data.missing])
        score = functions.variance_reduction(posterior, Points(reference, data.schema), typical)
    elif acquisition == "thompson":
        score = functions.thompson(posterior, keys[0], minimize=minimize)
    else:
        score = getattr(functions, acquisition)(posterior, minimize=minimize)
    return np.asarray(maximize(score, lower, upper, key=keys[1]).x)


def _read_box(lower: UserArray, upper: UserArray, data: Data | None) -> CheckedArray:
    """The two corners, with shape `(2, d)`."""
    if data is not None and data.schema.levels:
        label = data.schema.label("x", data.schema.levels[0][0])
        raise ValueError(f"{label} holds categories, and a box needs numbers. Convert or drop it.")
    ends: dict[str, Inspected] = {"lower": lower, "upper": upper}
    if data is not None and data.columns:  # A dict or a pandas row gives its ends by name.
        for name, end in ends.items():
            if hasattr(end, "keys") and set(end.keys()) != set(data.columns):
                raise ValueError(f"{name} has {list(end.keys())}, but x has {list(data.columns)}.")
            ends[name] = [end[c] for c in data.columns] if hasattr(end, "keys") else end
    lower, upper = (_read_end(end, name, data) for name, end in ends.items())
    width = max(lower.size, upper.size, 1) if data is None else data.x.shape[1]
    if not {lower.shape, upper.shape} <= {(), (width,)}:
        raise ValueError(
            f"lower has shape {lower.shape} and upper {upper.shape}. For each, pass one number, "
            f"or one for each of the {width} column(s)."
        )
    dtype = working_dtype(lower, upper) if data is None else data.x.dtype
    if not is_concrete(lower, upper):
        return jnp.stack([jnp.full(width, end, dtype) for end in (lower, upper)])
    box = np.stack([np.full(width, end, dtype) for end in (lower, upper)])
    if not (np.isfinite(box).all() and (box[0] <= box[1]).all()):
        raise ValueError(f"lower is {lower} and upper {upper}. Pass finite ends, the lower first.")
    return box


def _read_end(end: Inspected, name: str, data: Data | None) -> CheckedArray:
    """One corner. Its entries must be of the kinds of the columns of `data`."""
    numbers = as_numbers(end, name)
    if data is not None and numbers.shape in ((), data.x.shape[1:]) and is_concrete(numbers):
        row = list(end) if numbers.ndim else [end] * data.x.shape[1]
        match_schema(as_points([row], name), data.schema, name, data)
    return numbers


@compiled
def _keys(key: PRNGKeyArray, rows: AnyArray) -> tuple[PRNGKeyArray, ...]:
    return tuple(jax.random.split(jax.random.fold_in(key, rows)))


def _into_box(box: Inputs, unit_points: Inputs) -> Inputs:
    """Map the unit cube onto the box. Unlike a clip, this keeps the full derivative on a face."""
    x = box[:1] + unit_points * (box[1:] - box[:1])
    return jnp.where(x > box[1:], box[1:], x)


def _shifted(key: PRNGKeyArray, unit_points: AnyArray, dtype: DTypeLike) -> Inputs:
    """The points after one random shift, modulo 1."""
    shift = jax.random.uniform(key, (1, unit_points.shape[1]), dtype)
    return (shift + unit_points.astype(dtype)) % 1


@compiled
def _sample_box(key: PRNGKeyArray, box: Inputs, unit_points: AnyArray) -> Inputs:
    return _into_box(box, _shifted(key, unit_points, box.dtype))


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

    def score(points: Inputs) -> Vector:
        values = jnp.asarray(acquisition(_into_box(box, points)), box.dtype)
        if values.size != len(points):
            raise ValueError(
                f"acquisition returned shape {values.shape} for points of shape {points.shape}. "
                "It must return one score for each row."
            )
        return jnp.where(jnp.isnan(values), -jnp.inf, values).reshape(-1)

    groups = [_shifted(key, unit_points, box.dtype)]
    if isinstance(acquisition, AbstractAcquisition) and starts > 1:
        data = acquisition.posterior.data
        groups.append(_near_data(jax.random.fold_in(key, 1), data, box, len(unit_points)))
    values = score(jnp.concatenate(groups)).reshape(len(groups), -1)
    # Each group has starts of its own, so that one sharp peak does not take them all.
    tops, chosen = jax.lax.top_k(values, -(-starts // len(groups)))
    first = jnp.take_along_axis(jnp.stack(groups), chosen[..., None], axis=1)
    best = tops.max()
    scale = best - jnp.where(jnp.isfinite(tops), tops, best).min(1).max()
    scale = jnp.where(scale > 0, scale, jnp.where(best == 0, 1, jnp.abs(best)))
    resolution = jnp.maximum(1e-7, 4 * epsilon(box.dtype) * jnp.abs(best) / scale)

    def loss(z: Point) -> Scalar:
        return (best - score(z[None] / _SIDE)[0]) / scale

    descend = functools.partial(_local_minimum, loss, resolution)
    ends = jax.vmap(descend)(first.reshape(-1, box.shape[1]) * _SIDE)
    winner = jnp.argmin(ends.loss)
    return Maximum(
        _into_box(box, ends.z[winner][None] / _SIDE)[0], best - ends.loss[winner] * scale
    )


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
