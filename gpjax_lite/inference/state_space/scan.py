"""Segments of a Gaussian Markov chain, and the associative rule that joins them.

A segment says what its observations imply, as a function of `z = [x, w]`: x is the state at
its start, and w weighs some columns of values, so that several are filtered at once.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from gpjax_lite.linalg.cholesky import add_diagonal
from gpjax_lite.linalg.products import matmul
from gpjax_lite.runtime.trees import select


class Segment(NamedTuple):
    """The state at the end is `N(mean @ z, covariance)`, and rᵀK⁻¹r is `z @ information @ z`."""

    mean: Float[Array, "d z"]
    covariance: Float[Array, "d d"]
    information: Float[Array, "z z"]
    log_determinant: Float[Array, ""]
    jitter: Float[Array, ""]

    @staticmethod
    def prior(mean: Float[Array, "d z"], covariance: Float[Array, "d d"]) -> "Segment":
        """A segment without observations."""
        zero = jnp.zeros((), mean.dtype)
        return Segment(mean, covariance, jnp.zeros(2 * mean.shape[1:], mean.dtype), zero, zero)

    @staticmethod
    def neutral(size: int, width: int, dtype: DTypeLike) -> "Segment":
        """A segment of no length. Joining it to another changes nothing."""
        return Segment.prior(jnp.eye(size, width, dtype=dtype), jnp.zeros((size, size), dtype))

    def pull_back(self, rows: Float[Array, "m later"]) -> Float[Array, "m z"]:
        """Linear functions of the next segment's z, as functions of this one's."""
        size, width = self.mean.shape
        columns = jnp.pad(rows[:, size:], ((0, 0), (width + size - rows.shape[1], 0)))
        return matmul(rows[:, :size], self.mean) + columns


def damping(left: Float[Array, "d d"], right: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """`I + left @ right`. Solving with it combines a covariance and a precision, even singular."""
    return add_diagonal(matmul(left, right), 1)


def absorb(
    covariance: Float[Array, "d d"], precision: Float[Array, "d d"], slope: Float[Array, "d z"]
) -> tuple[Float[Array, "d d"], Float[Array, "d z"], Float[Array, ""]]:
    """A state's posterior covariance, what to subtract from its mean, and the growth in log|K|.

    The mean's correction is the posterior covariance times `slope`. It is solved for directly,
    because that product loses precision.
    """
    factor, size = damping(covariance, precision), len(covariance)
    both = jnp.linalg.solve(factor, jnp.concatenate([covariance, matmul(covariance, slope)], 1))
    return both[:, :size], both[:, size:], jnp.linalg.slogdet(factor)[1]


def join(first: Segment, second: Segment) -> Segment:
    """One segment for two neighbours, with the state between them integrated out."""
    size, information = len(first.mean), first.pull_back(second.information)
    precision = second.information[:size, :size]
    between, correction, growth = absorb(first.covariance, precision, information[:size])
    transition = second.mean[:, :size]
    covariance = second.covariance + matmul(matmul(transition, between), transition.T)
    information = first.pull_back(information.T) - matmul(information[:size].T, correction)
    return Segment(
        first.pull_back(second.mean) - matmul(transition, correction),
        (covariance + covariance.T) / 2,
        first.information + information,
        first.log_determinant + second.log_determinant + growth,
        jnp.maximum(first.jitter, second.jitter),
    )


def accumulate[P, K](
    summarise: Callable[[P], Segment],
    pieces: P,
    initial: Segment,
    keep: Callable[[Segment, Segment], K],
    *,
    parallel: bool,
    reverse: bool = False,
) -> tuple[Segment, K]:
    """Join `initial` and the segments of all pieces, in turn or in logarithmic depth.

    Returns the total, and `keep(segment, others)` for each piece, where `others` joins all
    that come before it, or with `reverse` all that come after.
    """

    def extend(others: Segment, segment: Segment) -> Segment:
        return join(segment, others) if reverse else join(others, segment)

    def step(others: Segment, piece: P) -> tuple[Segment, K]:
        segment = summarise(piece)
        return extend(others, segment), keep(segment, others)

    if not parallel:
        return _scan(step, initial, pieces, reverse)
    order = slice(None, None, -1 if reverse else 1)
    segments = _at(jax.vmap(summarise)(pieces), order)
    total, others = _prefixes(extend, initial, segments)
    return total, _at(jax.vmap(keep)(segments, others), order)


def _prefixes(
    extend: Callable[[Segment, Segment], Segment], initial: Segment, segments: Segment
) -> tuple[Segment, Segment]:
    """The join of all segments, and of those before each, in linear work and logarithmic depth.

    Groups of about log n neighbours are joined in turn, side by side, and the groups are joined
    by doubling (Hillis and Steele's scan). One loop does both, so `join` is compiled once for the
    total. `jax.lax.associative_scan` would write out a copy for every level, which takes minutes
    to compile for a GPU.
    """
    _, size, width = segments.mean.shape
    extra = width - initial.mean.shape[1]  # The first segment of a chain has no earlier state.
    widened = initial._replace(
        mean=jnp.pad(initial.mean, ((0, 0), (extra, 0))),
        information=jnp.pad(initial.information, (extra, 0)),
    )
    segments = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), widened, segments)
    n = len(segments.mean)
    length = n.bit_length()
    count, neutral = math.ceil(n / length), Segment.neutral(size, width, segments.mean.dtype)
    groups = jnp.arange(count)

    def take(stacked: Segment, index: Array) -> Segment:
        exists = (index >= 0) & (index < len(stacked.mean))
        return jax.vmap(select, (0, 0, None))(exists, _at(stacked, index), neutral)

    def step(joined: Segment, k: Array) -> tuple[Segment, Segment]:
        distance = jnp.where(k < length, 0, 2 ** jnp.maximum(k - length, 0))
        later = select(k < length, take(segments, groups * length + k), joined)
        return jax.vmap(extend)(take(joined, groups - distance), later), joined

    def narrowed(segment: Segment) -> Segment:
        mean, information = segment.mean[..., extra:], segment.information[..., extra:, extra:]
        return segment._replace(mean=mean, information=information)

    nothing = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), neutral)
    joined, within = _scan(step, nothing, jnp.arange(length + (count - 1).bit_length()))
    group, place = np.divmod(np.arange(1, n), length)
    before = jax.vmap(extend)(take(joined, jnp.asarray(group - 1)), _at(within, (place, group)))
    return narrowed(_at(joined, -1)), narrowed(before)


def _scan[C, X, Y](
    step: Callable[[C, X], tuple[C, Y]], first: C, items: X, reverse: bool = False
) -> tuple[C, Y]:
    """A scan whose derivative recomputes each step rather than store its parts."""
    return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), first, items, reverse=reverse)


def _at[T](stacked: T, index: object) -> T:
    return jax.tree.map(lambda leaf: leaf[index], stacked)
