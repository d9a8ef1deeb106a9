"""Find the best new point of a search space."""

from collections.abc import Iterator

import numpy as np

from gpjax_lite.acquisition.functions import AbstractAcquisition
from gpjax_lite.acquisition.optimize import climb
from gpjax_lite.acquisition.space import ColumnMask, Rows, SearchSpace
from gpjax_lite.linalg.sequences import sobol_points

_CANDIDATES, _STARTS = 1024, 5  # in each of two groups
_SPREAD = 8  # candidates, of which a space-filling point is the loneliest


def uniform(space: SearchSpace, rng: np.random.Generator, count: int = _CANDIDATES) -> Rows:
    """Points that cover the space evenly. If it holds no more than these, all are among them."""
    if space.size <= count:
        return np.resize(rng.permutation(space.every_point()), (count, len(space.log)))
    shares = sobol_points(count, len(space.log)) + rng.random(len(space.log))
    return space.from_unit_cube(shares % 1)


def space_filling(space: SearchSpace, tried: Rows, rng: np.random.Generator) -> Iterator[Rows]:
    """Random points, those far from the `tried` ones first (Mitchell's best candidate)."""
    points = rng.permutation(uniform(space, rng))
    distances = [(space.gaps(p, tried) ** 2).sum(1).min(initial=np.inf) for p in points[:_SPREAD]]
    yield from points[np.argsort(distances)[::-1]]
    yield from points[_SPREAD:]


def ranked(
    acquisition: AbstractAcquisition,
    space: SearchSpace,
    centres: Rows,
    relaxed: ColumnMask,
    rng: np.random.Generator,
) -> Rows:
    """Many points of the space, from the highest score down.

    L-BFGS climbs from the best of them, and treats the `relaxed` integers as real meanwhile. Then
    it climbs again in the real columns alone, from the best neighbours in the others.
    """
    dtype, real = acquisition.posterior.data.x.dtype, ~space.whole
    lower, upper = space.box
    width = np.where(space.varying, upper - lower, 1)

    def climbed(groups: list[Rows], free: ColumnMask) -> tuple[Rows, Rows, np.ndarray]:
        shares = ((np.stack(groups) - lower) / width).astype(dtype)
        found = climb(acquisition, space.box.astype(dtype), shares, free, _STARTS)
        ends = space.nearest(lower + np.asarray(found.ends, float) * width)
        scores = np.concatenate([found.peaks, np.ravel(found.screened)])
        return ends, np.concatenate([ends, *groups]), scores

    groups = [uniform(space, rng), _neighbours(space, centres, space.varying, rng)]
    ends, points, scores = climbed(groups, real | relaxed)
    if (discrete := space.whole & space.varying).any():
        # The ends have been rounded, so they are scored again.
        groups = [_neighbours(space, part, discrete, rng) for part in np.split(ends, 2)]
        groups[0][: len(ends)] = ends
        _, more, more_scores = climbed(groups, real)
        points = np.concatenate([more, points[len(ends) :]])
        scores = np.concatenate([more_scores, scores[len(ends) :]])
    if not np.isfinite(scores).any():
        raise FloatingPointError("The acquisition is not finite anywhere. Check the model.")
    return points[np.argsort(-scores, kind="stable")]


def _neighbours(
    space: SearchSpace, centres: Rows, columns: ColumnMask, rng: np.random.Generator
) -> Rows:
    """Points at all distances from the centres, each of which differs in some of these columns."""
    shape, (lower, upper) = (_CANDIDATES, len(columns)), space.box
    points = space.nearest(centres[rng.integers(len(centres), size=_CANDIDATES)])
    reach = 10 ** rng.uniform(-3, -0.3, (_CANDIDATES, 1))
    moved = space.decoded(points + reach * (upper - lower) * rng.normal(size=shape))
    moved += space.whole * rng.integers(-1, 2, shape)
    moved = space.encoded(np.clip(moved, *space.ends))
    moved = np.where(space.categorical, space.from_unit_cube(rng.random(shape)), moved)
    share = max(columns.sum(), 1) ** -rng.random((_CANDIDATES, 1))
    return np.where(columns & (rng.random(shape) < share), moved, points)
