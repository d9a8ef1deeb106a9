"""Screen many candidates with one cheap evaluation each, and pick the starts among them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gpjax_lite._typing import Matrix, Number
from gpjax_lite.fitting.coordinates import Axis, Space
from gpjax_lite.fitting.objective import Problem, Solution
from gpjax_lite.fitting.tolerances import APART, RESTART_ROWS, START_MARGIN, START_MARGIN_PER_ROW
from gpjax_lite.inference.base import AbstractTrainer
from gpjax_lite.linalg.sequences import additive_sequence
from gpjax_lite.runtime.trees import with_fields

_NOISE_FREE = 3  # candidates


class Starts(NamedTuple):
    """Points of the search. The first holds all the given values."""

    z: Float[Array, "starts p"]
    wanted: Int[Array, ""]  # how many of them to run
    solution: Solution  # at the first
    noise_free: Array | int = -1  # which of them, if any, has the prior of a simulator alone


class Candidates(NamedTuple):
    """Points that might become starts."""

    z: Float[Array, "count p"]
    place: Float[Array, "count q"]  # the varied coordinates, as fractions of their ranges
    with_given: int  # how many, from the first, hold all the given values
    starts: int
    simple: bool  # whether the points cover the space densely
    noise_free: int = 0  # how many, at the end, have next to no noise

    @staticmethod
    def of(
        space: Space, restarts: int | None, key: PRNGKeyArray | None, has_priors: bool = False
    ) -> "Candidates":
        """For `restarts + 1` starts, or by default as many as the model warrants.

        The default priors have a second mode for data without noise, which needs its own starts.
        """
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
        noise = space.axes.get("likelihood.variance")
        noise_free = _NOISE_FREE * (
            has_priors and starts > 1 and noise is not None and noise.given is None and noise.varies
        )
        if noise_free:
            groups.append(
                _candidates_over_ranges(_without_noise(space, simple), noise_free, True, key)
            )
        z, place = (jnp.concatenate(parts) for parts in zip(*groups, strict=True))
        z = jnp.clip(z, *(bound[None] for bound in space.bounds))
        return Candidates(z, place, len(groups[0][0]), starts, simple, noise_free)

    def pick(
        self, loss: Float[Array, " count"], solutions: Solution, rows: Number | None
    ) -> Starts:
        """The best well-separated candidates. With `rows`, those unlikely to win are not run."""
        first = jnp.argmin(loss[: self.with_given])
        # A candidate with a better neighbour probably leads where that neighbour does.
        near = jnp.abs(self.place[:, None] - self.place[None]).max(-1, initial=0) < APART
        dominated = (near & (loss[None] < loss[:, None])).any(1)
        index = jnp.arange(len(loss))
        rank = jnp.where(index == first, 0, 2)
        forced = self.noise_free > 0 and not self.simple
        if forced:  # Screening cannot tell whether that mode is good.
            best = jnp.argmin(jnp.where(index >= len(loss) - self.noise_free, loss, jnp.inf))
            rank = jnp.where(index == best, jnp.minimum(rank, 1), rank)
        chosen = jnp.lexsort((loss, dominated, rank))[: self.starts]
        wanted = jnp.isfinite(loss[chosen])
        if rows is not None and self.simple:
            wanted &= ~dominated[chosen] & (
                loss[chosen] <= loss.min() + START_MARGIN + START_MARGIN_PER_ROW * rows
            )
        elif rows is not None:  # More data leave fewer optima, and make each run cost more.
            affordable = jnp.arange(len(chosen)) * rows < RESTART_ROWS
            wanted &= affordable | (loss[chosen] == loss.min())
        solution = jax.tree.map(lambda leaf: leaf[first], solutions)
        return Starts(self.z[chosen], 1 + wanted[1:].sum(), solution, 1 if forced else -1)


class WarmStart(NamedTuple):
    """The values of an earlier fit to some of the rows: NaN if there was none."""

    values: dict[str, Array]
    suffices: Bool[Array, ""]  # whether few enough rows are new for the other starts to be spared


def choose_starts(
    problem: Problem,
    trainer: AbstractTrainer,
    restarts: int | None,
    key: PRNGKeyArray | None,
    warm: WarmStart | None = None,
) -> Starts:
    """Screen a problem's candidates. Any warm start comes first."""
    candidates = Candidates.of(problem.space, restarts, key, problem.priors is not None)
    points, count = candidates.z, len(candidates.z)
    if warm is not None:
        earlier = jnp.clip(problem.space.vector(warm.values), *problem.space.bounds)
        is_known = jnp.all(jnp.array([jnp.isfinite(v).all() for v in warm.values.values()]))
        points = jnp.concatenate([points, jnp.where(is_known, earlier, points[0])[None]])

    def screen(problem: Problem) -> tuple[Array, Solution]:
        loss, (solutions, _) = jax.lax.map(
            lambda z: problem.loss(z, trainer, screening=True), points
        )
        return loss, solutions

    loss, solutions = problem.trimmed(screen)
    starts = candidates.pick(
        loss[:count], solutions, problem.data.count if restarts is None else None
    )
    if warm is None:
        return starts
    usable = is_known & jnp.isfinite(loss[-1])
    alone = warm.suffices & (loss[-1] <= loss.min()) & (restarts is None)
    return Starts(
        jnp.roll(jnp.concatenate([starts.z, points[-1:]]), usable.astype(int), axis=0),
        jnp.where(usable & alone, 1, starts.wanted + usable),
        starts.solution,
        starts.noise_free + usable * (starts.noise_free >= 0),
    )


def _without_noise(space: Space, simple: bool) -> Space:
    """The space whose noise starts a hundred times above its lower bound.

    Unless it is `simple`, the other parameters start at the centres of their priors: without noise,
    screening favours short lengthscales, from which a search returns to the noisy mode.
    """

    def moved(name: str, axis: Axis) -> Axis:
        if name == "likelihood.variance":
            return with_fields(
                axis, starts=(jnp.minimum(100 * axis.bounds[0], axis.starts[0]),) * 2
            )
        if simple or axis.prior is None:
            return axis
        return with_fields(axis, starts=(axis.prior.centre,) * 2)

    return with_fields(space, axes={name: moved(name, axis) for name, axis in space.axes.items()})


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
    with_choices = [name for name in moving if space.axes[name].choices is not None]
    columns, places = [jnp.zeros((count, 0))], [jnp.zeros((count, 0))]
    for name, axis in space.axes.items():
        low, high = (axis.coordinate(end)[None] for end in axis.starts)
        if name not in moving:
            held = axis.given is not None and (keep_given or axis.weight)
            z = jnp.tile(axis.coordinate(axis.given if held else axis.typical), (count, 1))
        elif axis.choices is not None:
            # The parameters go through their choices together, and then each in turn alone.
            turn, choice = np.divmod(np.arange(count), len(axis.choices))
            moves = np.isin(turn % (len(with_choices) + 1), (0, with_choices.index(name) + 1))
            z = jax.vmap(axis.coordinate)(axis.choices)[choice * moves]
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
