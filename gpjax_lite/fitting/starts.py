"""Screen many candidates with one cheap evaluation each, and pick the starts among them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from gpjax_lite._typing import Matrix, Number
from gpjax_lite.fitting.coordinates import Axis, Space
from gpjax_lite.fitting.objective import Problem, Solution
from gpjax_lite.fitting.tolerances import APART, RESTART_ROWS, START_MARGIN, START_MARGIN_PER_ROW
from gpjax_lite.inference.base import AbstractTrainer
from gpjax_lite.linalg.sequences import additive_sequence


class Starts(NamedTuple):
    """Points of the search. The first holds all the given values."""

    z: Float[Array, "starts p"]
    wanted: Int[Array, ""]  # how many of them to run
    solution: Solution  # at the first


class Candidates(NamedTuple):
    """Points that might become starts."""

    z: Float[Array, "count p"]
    place: Float[Array, "count q"]  # the varied coordinates, as fractions of their ranges
    with_given: int  # how many, from the first, hold all the given values
    starts: int
    simple: bool  # whether the points cover the space densely

    @staticmethod
    def of(space: Space, restarts: int | None, key: PRNGKeyArray | None) -> "Candidates":
        """For `restarts + 1` starts, or by default as many as the model warrants."""
        varied = [axis for axis in space.axes.values() if axis.varies]
        left_out = [axis for axis in varied if axis.given is None]
        simple = sum(axis.typical.size for axis in varied) <= 2 and not _choices(varied)
        default = 2 if simple else 3 + _choices(varied) // 4
        starts = 1 + (default if restarts is None else restarts)
        groups = [_candidates_over_ranges(space, _candidate_count(left_out, starts), True, key)]
        if starts > 1 and any(a.given is not None and not a.weight for a in space.axes.values()):
            groups.append(
                _candidates_over_ranges(space, _candidate_count(varied, starts), False, key)
            )
        z, place = (jnp.concatenate(parts) for parts in zip(*groups, strict=True))
        z = jnp.clip(z, *(bound[None] for bound in space.bounds))
        return Candidates(z, place, len(groups[0][0]), starts, simple)

    def pick(
        self, loss: Float[Array, " count"], solutions: Solution, rows: Number | None
    ) -> Starts:
        """The best well-separated candidates. With `rows`, those unlikely to win are not run."""
        first = jnp.argmin(loss[: self.with_given])
        # A candidate with a better neighbour probably leads where that neighbour does.
        near = jnp.abs(self.place[:, None] - self.place[None]).max(-1, initial=0) < APART
        dominated = (near & (loss[None] < loss[:, None])).any(1)
        chosen = jnp.lexsort((loss, dominated, jnp.arange(len(loss)) != first))[: self.starts]
        wanted = jnp.isfinite(loss[chosen])
        if rows is not None and self.simple:
            wanted &= ~dominated[chosen] & (
                loss[chosen] <= loss.min() + START_MARGIN + START_MARGIN_PER_ROW * rows
            )
        elif rows is not None:  # More data leave fewer optima, and make each run cost more.
            affordable = jnp.arange(len(chosen)) * rows < RESTART_ROWS
            wanted &= affordable | (loss[chosen] == loss.min())
        solution = jax.tree.map(lambda leaf: leaf[first], solutions)
        return Starts(self.z[chosen], 1 + wanted[1:].sum(), solution)


def choose_starts(
    problem: Problem, trainer: AbstractTrainer, restarts: int | None, key: PRNGKeyArray | None
) -> Starts:
    """Screen a problem's candidates."""
    candidates = Candidates.of(problem.space, restarts, key)

    def screen(problem: Problem) -> tuple[Array, Solution]:
        loss, (solutions, _) = jax.lax.map(
            lambda z: problem.loss(z, trainer, screening=True), candidates.z
        )
        return loss, solutions

    rows = problem.data.count if restarts is None else None
    return candidates.pick(*problem.trimmed(screen), rows)


def _choices(axes: list[Axis]) -> int:
    return max((len(axis.choices) for axis in axes if axis.choices is not None), default=0)


def _candidate_count(axes: list[Axis], starts: int) -> int:
    if not axes:
        return 1
    return max(min(8 * len(axes), 64) + 2 * _choices(axes), 2 * starts)


def _candidates_over_ranges(
    space: Space, count: int, keep_given: bool, key: PRNGKeyArray | None
) -> tuple[Float[Array, "count p"], Float[Array, "count q"]]:
    """Points spread evenly over the ranges, and where each lies in them, from 0 to 1."""
    varied = [name for name, axis in space.axes.items() if axis.varies]
    moving = [name for name in varied if not keep_given or space.axes[name].given is None]
    central = max(_choices([space.axes[name] for name in moving]), 1)
    shares = _even_points(count, len(moving), central, key)
    columns, places = [jnp.zeros((count, 0))], [jnp.zeros((count, 0))]
    for name, axis in space.axes.items():
        low, high = (axis.coordinate(end)[None] for end in axis.starts)
        if name not in moving:
            held = axis.given is not None and (keep_given or axis.weight)
            z = jnp.tile(axis.coordinate(axis.given if held else axis.typical), (count, 1))
        elif axis.choices is not None:
            z = jax.vmap(axis.coordinate)(axis.choices)[np.arange(count) % len(axis.choices)]
        else:
            share = shares[:, moving.index(name), None]
            if low.size > 1:  # Columns share one position, with a jitter at every other point.
                apart = np.random.default_rng(len(columns)).uniform(-0.3, 0.3, (count, low.size))
                share = share + apart * (np.arange(count) % 2)[:, None]
            z = low + (high - low) * share
        columns.append(z)
        if name in varied:
            places.append(z / jnp.maximum(high - low, 1))
    return jnp.concatenate(columns, axis=1), jnp.concatenate(places, axis=1)


def _even_points(count: int, size: int, central: int, key: PRNGKeyArray | None) -> Matrix:
    """`central` points at the centre of the unit cube, and then points spread evenly over it."""
    steps = np.maximum(np.arange(count) - central + 1, 0)
    origin = 0.5 if key is None else jax.random.uniform(key, (1, size))
    return jnp.where(
        steps[:, None] > 0, (origin + additive_sequence(count + 1, size)[steps]) % 1, 0.5
    )
