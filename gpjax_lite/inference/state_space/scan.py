"""Stretches of a Gaussian Markov chain, and the associative rule that joins them.

A segment says what its observations imply, as a function of `z = [x, w]`: x is the state at
its start, and w weighs some columns of values, so that several are filtered at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite.linalg.cholesky import add_diagonal
from gpjax_lite.linalg.products import matmul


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
    """A state's posterior covariance, how far its mean falls, and the growth in log|K|.

    The fall has a solve of its own: a product with the posterior covariance would be unstable.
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


def accumulate(
    summarise: Callable[[Any], Segment],
    pieces: Any,
    initial: Segment,
    keep: Callable[[Segment, Segment], Any] = lambda segment, others: None,
    *,
    parallel: bool,
    reverse: bool = False,
) -> tuple[Segment, Any]:
    """Join `initial` and the segments of all pieces, in turn or in logarithmic depth.

    Returns the total, and `keep(segment, others)` for each piece, where `others` joins all
    that come before it, or with `reverse` all that come after.
    """

    def extend(others: Segment, segment: Segment) -> Segment:
        return join(segment, others) if reverse else join(others, segment)

    def step(others: Segment, piece: Any) -> tuple[Segment, Any]:
        segment = summarise(piece)
        return extend(others, segment), keep(segment, others)

    if not parallel:
        recomputed = jax.checkpoint(step, prevent_cse=False)
        return jax.lax.scan(recomputed, initial, pieces, reverse=reverse)
    order = slice(None, None, -1 if reverse else 1)
    segments = jax.tree.map(lambda leaf: leaf[order], jax.vmap(summarise)(pieces))
    joined = jax.vmap(extend, (None, 0))(
        initial, jax.lax.associative_scan(jax.vmap(extend), segments)
    )
    others = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b[:-1]]), initial, joined)
    kept = jax.tree.map(lambda leaf: leaf[order], jax.vmap(keep)(segments, others))
    return jax.tree.map(lambda leaf: leaf[-1], joined), kept
