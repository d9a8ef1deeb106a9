"""The Kalman filter, on pieces of the sorted rows that are summarised apart and then joined."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.state_space.process import Process
from gpjax_lite.inference.state_space.scan import Segment, join
from gpjax_lite.linalg.cholesky import add_diagonal, cholesky, log_determinant, solve_lower
from gpjax_lite.linalg.products import outer_sum
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.runtime.chunking import split_rows


class Piece(NamedTuple):
    """Neighbouring rows, which follow the state at time `start`. Stacked on a leading axis."""

    start: Float[Array, ""]
    t: Float[Array, " b"]
    observed: Bool[Array, " b"]
    noise: Float[Array, " b"]
    values: Float[Array, "b k"]
    scale: Float[Array, ""]  # the mean prior variance

    def jitter(
        self, variance: Float[Array, " b"], early: Array | bool = True
    ) -> Float[Array, " b"]:
        """What to add to rows without noise whose `variance` is lost in rounding.

        `early` marks rows so near the start of a piece that its first state all but fixes them.
        Their huge precision would round away what later rows say about that state, so they get
        jitter at a higher variance than the others do.
        """
        eps = epsilon(variance.dtype)
        least = eps**0.8 * self.scale
        lost = variance < jnp.where(early, least, eps * self.scale)
        lost &= self.noise < eps / 100 * self.scale
        return jnp.where(self.observed & lost, least, 0)


def cut(model: Model, data: Data, t: Array, values: Array, order: Array, count: int) -> Piece:
    """The rows in `count` pieces. Unobserved rows take the last time, so that nothing moves."""
    index = split_rows(order, count, math.ceil(len(t) / count), mode="edge")
    observed = jnp.arange(index.size).reshape(index.shape) < data.observed.sum()
    last = t[order[jnp.maximum(data.observed.sum() - 1, 0)]]
    t = jnp.where(observed, t[index], last)
    start = jnp.concatenate([jnp.full(1, -jnp.inf, t.dtype), t[:-1, -1]])
    scale = jax.lax.stop_gradient(data.average(model.kernel.evaluate_diagonal(data.x)))
    scale = jnp.full(count, jnp.where(scale > 0, scale, 1))
    noise = jnp.where(observed, model.noise_variance(data)[index], 1)
    return Piece(start, t, observed, noise, values[index], scale)


def block_count(process: Process, rows: int) -> int:
    """Into how many pieces to cut for `Block`: larger ones share out the cost of a wide state."""
    width = 2 * process.size + process.feature_count
    return math.ceil(rows / (64 if width < 32 else 128))


class Block(NamedTuple):
    """One piece, conditioned on all at once with dense matrices."""

    factor: Float[Array, "b b"]  # of the rows' covariance, given the state at the start
    innovations: Float[Array, "b z"]  # whitened, like the next
    gains: Float[Array, "b d"]
    segment: Segment

    @staticmethod
    def of(process: Process, piece: Piece) -> "Block":
        start, t, observed, size = piece.start, piece.t, piece.observed, process.size
        covariance = jnp.where(observed[:, None] & observed[None], process.gram(start, t, t), 0)
        added = piece.jitter(jnp.diagonal(covariance))
        covariance = add_diagonal(covariance, piece.noise + added)
        factor, jitter = cholesky(covariance, piece.scale * observed.astype(t.dtype))
        slopes, links = process.links(start, t, t[-1])
        columns = jnp.concatenate([links, -slopes, process.features(t).T, piece.values], axis=1)
        white = solve_lower(factor, jnp.where(observed[:, None], columns, 0))
        gains, innovations, inner = white[:, :size], white[:, size:], outer_sum(white.T)
        transition, noise = process.step(start, t[-1])
        segment = Segment(
            inner[:size, size:].at[:, :size].add(transition),
            noise - inner[:size, :size],
            inner[size:, size:],
            log_determinant(factor),
            added.max() + jitter * piece.scale,
        )
        return Block(factor, innovations, gains, segment)


def beginning(process: Process, pieces: Piece) -> Segment:
    """What precedes the first piece, whose start at -inf draws the state from its prior."""
    size, width = process.size, process.feature_count + pieces.values.shape[-1]
    return Segment.prior(*(jnp.zeros((size, n), pieces.t.dtype) for n in (width, size)))


def ending(process: Process, pieces: Piece) -> Segment:
    """What follows the last piece: nothing."""
    width = process.size + process.feature_count + pieces.values.shape[-1]
    return Segment.neutral(process.size, width, pieces.t.dtype)


def integrate_weights(process: Process, total: Segment) -> Segment:
    """A segment whose z weighs the values alone, and whose state is the constant weights."""
    count, dtype = process.feature_count, total.mean.dtype
    width = len(total.information)
    held = jnp.zeros((count, count), dtype)
    total = total._replace(mean=-jnp.eye(count, width, dtype=dtype), covariance=held)
    if not count:
        return total
    variances = jnp.concatenate([term.variances for term in process.static])
    return join(Segment.prior(jnp.zeros((count, width - count), dtype), jnp.diag(variances)), total)
