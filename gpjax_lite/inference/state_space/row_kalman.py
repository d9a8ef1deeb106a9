"""Filter and smooth a narrow state row by row, with the pieces side by side in vector lanes."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite.inference.state_space.block_kalman import (
    Piece,
    beginning,
    ending,
    integrate_weights,
)
from gpjax_lite.inference.state_space.process import Process
from gpjax_lite.inference.state_space.scan import Segment, accumulate, damping
from gpjax_lite.linalg.products import matmul
from gpjax_lite.runtime.chunking import map_rows, rows_at_once
from gpjax_lite.runtime.tuning import tuning


def lane_count(process: Process, rows: int, parallel: bool) -> int | None:
    """Into how many pieces to cut, or None if dense blocks suit better."""
    if process.size + process.feature_count > tuning().narrow_state or rows <= 128:
        return None
    return math.ceil(rows / 32) if parallel else min(math.isqrt(rows) // 2, 512)


class _Update(NamedTuple):
    """One row's step of the filter, in every lane."""

    transition: Float[Array, "d d lanes"]
    observation: Float[Array, "1 d lanes"]
    gain: Float[Array, "d 1 lanes"]
    weight: Float[Array, "1 1 lanes"]  # the innovation's precision, and zero if unobserved
    innovation: Float[Array, "1 z lanes"]
    state: Float[Array, "d z+d lanes"]  # the mean beside the covariance, after the row


def segments(process: Process, pieces: Piece) -> Segment:
    """The segment of each piece."""
    first = (jnp.tile(v, (len(pieces.t), 1, 1)) for v in ending(process, pieces)[:2])
    return _filter(process, pieces, *first, keep=False)[0]


class RowSmoother(NamedTuple):
    """What the rows on either side of any time say of the state, in Bryson and Frazier's form.

    Each has a column for every constant feature and one for the residual, beside a square matrix.
    """

    t: Float[Array, " n"]
    past: Float[Array, "n d k+d"]  # the mean and covariance, given the rows up to this one
    # The slope and curvature, in the predicted mean, of the log density of this and later rows.
    future: Float[Array, "n d k+d"]
    total: Segment

    @staticmethod
    def of(process: Process, pieces: Piece, parallel: bool) -> "RowSmoother":
        size, each = process.size, segments(process, pieces)
        join = functools.partial(accumulate, lambda segment: segment, each, parallel=parallel)
        total, starts = join(beginning(process, pieces), lambda _, before: before[:2])
        _, later = join(ending(process, pieces), lambda _, s: s.information[:size], reverse=True)
        ends, updates = _filter(process, pieces, *starts, keep=True)

        def given_end(mean: Array, covariance: Array, later: Array) -> Array:
            precision = later[:, :size]
            both = jnp.hstack([-matmul(precision, mean) - later[:, size:], precision])
            return jnp.linalg.solve(damping(precision, covariance), both)

        def step(after: Array, row: _Update) -> tuple[Array, Array]:
            own = jnp.concatenate([row.innovation, row.observation], axis=1) * row.weight
            kept = jnp.eye(size, dtype=own.dtype)[..., None] - row.gain * row.observation
            here = _pulled(after, kept) + _flip(row.observation) * own
            return _pulled(here, row.transition), here

        last = jnp.moveaxis(jax.vmap(given_end)(*ends[:2], later), 0, -1)
        _, future = jax.lax.scan(step, last, updates, reverse=True)
        by_time = (
            jnp.moveaxis(v, -1, 0).reshape(-1, *v.shape[1:3]) for v in (updates.state, future)
        )
        return RowSmoother(pieces.t.ravel(), *by_time, integrate_weights(process, total))

    def marginals(self, process: Process, t: Float[Array, " m"]) -> tuple[Array, Array]:
        size, n = process.size, len(self.t)

        def at(t: Array) -> tuple[Array, Array]:
            index = jnp.searchsorted(self.t, t, side="right")
            past, future = (
                jnp.moveaxis(jnp.where(exists[:, None, None], rows[i], 0), 0, -1)
                for rows, i, exists in (
                    (self.past, index - 1, index > 0),
                    (self.future, index, index < n),
                )
            )
            before = jnp.where(index > 0, self.t[index - 1], -jnp.inf)
            _, mean, covariance = _moved(process, past[:, :-size], past[:, -size:], before, t)
            observation = process.observation(t)[None]
            link = _product(observation, covariance)
            onward, _ = process.step(t, jnp.where(index < n, self.t[index], t))
            carried = _product(link, _flip(onward))
            pull = _product(carried, future)
            means = (_product(observation, mean) + pull[:, :-size])[0]
            variance = _product(link, _flip(observation)) - _product(
                pull[:, -size:], _flip(carried)
            )
            weights = process.features(t) - means[:-1]
            spread = (matmul(self.total.covariance, weights) * weights).sum(0)
            return means[-1] + matmul(self.total.mean[:, 0], weights), variance[0, 0] + spread

        return map_rows(at, t, size=rows_at_once(self.past[0].size, 2**16))


def _filter(
    process: Process, pieces: Piece, mean: Array, covariance: Array, keep: bool
) -> tuple[Segment, _Update]:
    """Go through each piece from its given first state. With `keep`, note every update."""

    def step(
        state: tuple[Segment, Array, Array], rows: tuple[Array, ...]
    ) -> tuple[tuple, _Update | None]:
        (segment, before, early), (t, observed, noise, values) = state, rows
        transition, mean, covariance = _moved(process, *segment[:2], before, t)
        observation = process.observation(t)[None]
        link = _product(observation, covariance)
        variance = _product(observation, _flip(link))[0, 0]
        added = pieces._replace(observed=observed, noise=noise).jitter(variance, early)
        variance = jnp.where(observed, jnp.where(variance < 0, 0, variance) + noise + added, 1)
        weight = jnp.where(observed, 1 / variance, 0)[None, None]
        given = jnp.concatenate([process.features(t), values])
        given = jnp.pad(given, ((mean.shape[1] - len(given), 0), (0, 0)))
        innovation, gain = given[None] - _product(observation, mean), _flip(link * weight)
        segment = Segment(
            mean + gain * innovation,
            covariance - gain * link,
            segment.information + _flip(innovation * weight) * innovation,
            segment.log_determinant + jnp.log(variance),
            jnp.maximum(segment.jitter, added),
        )
        update = _Update(transition, observation, gain, weight, innovation, jnp.hstack(segment[:2]))
        return (segment, t, added > 0), update if keep else None

    start = jax.vmap(Segment.prior, out_axes=-1)(mean, covariance)
    rows = tuple(jnp.moveaxis(leaf, 0, -1) for leaf in pieces[1:5])
    first = start, pieces.start, jnp.ones(len(mean), bool)
    (ends, *_), updates = jax.lax.scan(jax.checkpoint(step, prevent_cse=False), first, rows)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), ends), updates


def _moved(
    process: Process, mean: Array, covariance: Array, start: Array, end: Array
) -> tuple[Array, Array, Array]:
    """The transition from one time to another, and the state's mean and covariance after it."""
    transition, gained = process.step(start, end)
    covariance = _product(_product(transition, covariance), _flip(transition)) + gained
    return transition, _product(transition, mean), covariance


def _pulled(future: Array, change: Array) -> Array:
    """A slope beside a curvature, in terms of the state before a linear change."""
    half, size = _product(_flip(change), future), len(change)
    return jnp.hstack([half[:, :-size], _product(half[:, -size:], change)])


def _product(a: Array, b: Array) -> Array:
    return functools.reduce(jnp.add, (a[:, i, None] * b[None, i] for i in range(len(b))))


def _flip(matrices: Array) -> Array:
    return matrices.swapaxes(0, 1)
