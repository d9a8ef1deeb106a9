"""Predictions of a state-space model, each from the piece of rows that it falls in."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gpjax_lite.inference.state_space.block_kalman import (
    Block,
    Piece,
    beginning,
    ending,
    integrate_weights,
)
from gpjax_lite.inference.state_space.process import Process
from gpjax_lite.inference.state_space.scan import Segment, absorb, accumulate, damping
from gpjax_lite.linalg.cholesky import solve_lower
from gpjax_lite.linalg.products import matmul
from gpjax_lite.runtime.tuning import tuning


class Ends(NamedTuple):
    """What the other rows say about a piece, given the constant weights."""

    mean: Float[Array, "d k"]  # the posterior of the state at its start
    covariance: Float[Array, "d d"]
    slope: Float[Array, "d z"]  # of minus the log density of later rows, in its last state's mean
    curvature: Float[Array, "d d"]
    onward: Float[Array, "d d"]  # the posterior transition from its start to its end


class _Local(NamedTuple):
    """Some Gaussian variables in one piece, given all rows."""

    mean: Float[Array, " m"]
    left: Float[Array, "m r"]  # `left @ right.T` joins their covariance given the first state
    right: Float[Array, "m r"]
    weights: Float[Array, "m f"]  # slopes in the constant weights
    entering: Float[Array, "m d"]  # slopes in the first state
    leaving: Float[Array, "m d"]  # covariances with the last


class Smoother(NamedTuple):
    """The pieces, their ends, and the posterior of the constant weights."""

    pieces: Piece
    ends: Ends
    total: Segment

    @staticmethod
    def of(process: Process, pieces: Piece, parallel: bool, once: bool) -> "Smoother":
        """Filter forwards and backwards, and combine the two at the start of each piece.

        With `once`, both passes share the segments of the pieces, which takes more memory.
        """
        first, last = beginning(process, pieces), ending(process, pieces)
        size, width = last.mean.shape

        def summarise(piece: Piece) -> Segment:
            return Block.of(process, piece).segment

        def look_ahead(segment: Segment, later: Segment) -> tuple[Array, ...]:
            rows = later.information[:size]
            both = jnp.concatenate([segment.pull_back(rows), rows[:, :size]], axis=1)
            both = jnp.linalg.solve(damping(rows[:, :size], segment.covariance), both)
            onward = segment.mean[:, :size] - matmul(segment.covariance, both[:, :size])
            return rows, both[:, :width], both[:, width:], onward

        def combine(mean: Array, covariance: Array, rows: Array) -> tuple[Array, Array]:
            slope = matmul(rows[:, :size], mean) + rows[:, size:]
            covariance, correction, _ = absorb(covariance, rows[:, :size], slope)
            return mean - correction, covariance

        if once:
            join = functools.partial(accumulate, lambda s: s, _map(summarise, pieces))
        else:
            join = functools.partial(accumulate, summarise, pieces)
        total, before = join(first, lambda _, s: s[:2], parallel=parallel)
        _, (rows, *after) = join(last, look_ahead, parallel=parallel, reverse=True)
        starts = jax.vmap(combine)(*before, jnp.roll(rows, 1, axis=0))
        return Smoother(pieces, Ends(*starts, *after), integrate_weights(process, total))

    def marginals(self, process: Process, t: Float[Array, " m"]) -> tuple[Array, Array]:
        def finish(local: _Local, start: Array, t: Array) -> tuple[Array, Array]:
            return local.mean, process.variances(start, t) + self._change(local)

        return self._at(process, t, finish)

    def joint(self, process: Process, t: Float[Array, " m"]) -> tuple[Array, Array]:
        order = jnp.argsort(t)
        t, back = t[order], jnp.argsort(order)
        local, piece = self._at(process, t, lambda local, *_: local), self._piece_of(t)
        within = process.gram(self.pieces.start[piece], t, t) + matmul(local.left, local.right.T)
        across = self._across(local, piece)
        covariance = jnp.where(piece[:, None] == piece[None], within, across + across.T)
        covariance += matmul(matmul(local.weights, self.total.covariance), local.weights.T)
        return local.mean[back], ((covariance + covariance.T) / 2)[back][:, back]

    def precisions(self, process: Process) -> tuple[Array, Array]:
        """`K⁻¹ (y - mean)` and the diagonal of `K⁻¹`, by time, from the noise's posterior."""

        widths = process.size, process.feature_count

        def one(both: tuple[Piece, Ends]) -> tuple[Array, Array]:
            t = both[0].t
            states, features = (jnp.zeros((len(t), n), t.dtype) for n in widths)
            each = jnp.eye(len(t), dtype=t.dtype)
            local = self._local(process, *both, each, states, states, features)
            return local.mean, -self._change(local)

        return jax.tree.map(jnp.ravel, _map(one, (self.pieces, self.ends)))

    def _local(
        self,
        process: Process,
        piece: Piece,
        ends: Ends,
        cross: Float[Array, "b m"],
        slopes: Float[Array, "m d"],
        links: Float[Array, "m d"],
        features: Float[Array, "m f"],
    ) -> _Local:
        """Condition on the piece's rows, then on later rows, then on the first state."""
        block, size = Block.of(process, piece), process.size
        white = solve_lower(block.factor, jnp.where(piece.observed[:, None], cross, 0)).T
        links = links - matmul(white, block.gains)
        linear = matmul(white, block.innovations) - matmul(links, ends.slope)
        entering = slopes + linear[:, :size]
        means = matmul(entering, ends.mean) + linear[:, size:]
        weights = features - means[:, :-1]
        spread, pulled = matmul(entering, ends.covariance), matmul(links, ends.curvature)
        return _Local(
            means[:, -1] + matmul(weights, self.total.mean)[:, 0],
            jnp.concatenate([-white, -pulled, spread], axis=1),
            jnp.concatenate([white, links, entering], axis=1),
            weights,
            entering,
            links - matmul(pulled, block.segment.covariance) + matmul(spread, ends.onward.T),
        )

    def _change(self, local: _Local) -> Float[Array, " m"]:
        """The posterior variances, less the prior's given the first state."""
        weighted = matmul(local.weights, self.total.covariance) * local.weights
        return (local.left * local.right).sum(1) + weighted.sum(1)

    def _piece_of(self, t: Float[Array, " m"]) -> Int[Array, " m"]:
        return jnp.searchsorted(self.pieces.start[1:], t)

    def _at[T](self, process: Process, t: Array, finish: Callable[[_Local, Array, Array], T]) -> T:
        """`finish(local, start, t)` for all times, in equal tiles that each lie in one piece."""
        count, piece = len(self.pieces.t), self._piece_of(t)
        size = min(max(math.ceil(len(t) / count), 1), 1024)
        tiles = (len(t) + min(len(t), count) * (size - 1)) // size
        order, counts = jnp.argsort(piece), jnp.bincount(piece, length=count)
        empty = jnp.cumsum(-counts % size) - -counts % size
        slot = jnp.zeros_like(order).at[order].set(jnp.arange(len(t))) + empty[piece]
        owners = jnp.zeros(tiles, piece.dtype).at[slot // size].set(piece)
        times = jnp.repeat(self.pieces.t[owners, -1], size).at[slot].set(t)

        def tile(both: tuple[Array, Array]) -> T:
            owner, t = both
            piece, ends = jax.tree.map(lambda leaf: leaf[owner], (self.pieces, self.ends))
            cross = process.gram(piece.start, piece.t, t)
            links = process.links(piece.start, t, piece.t[-1])
            local = self._local(process, piece, ends, cross, *links, process.features(t).T)
            return finish(local, piece.start, t)

        results = _map(tile, (owners, times.reshape(tiles, size)))
        return jax.tree.map(lambda leaf: leaf[slot // size, slot % size], results)

    def _across(self, local: _Local, piece: Int[Array, " m"]) -> Float[Array, "m m"]:
        """Covariances of sorted points with those in earlier pieces, given the constant weights."""
        onward = self.ends.onward
        skipped = _since_last(jnp.zeros(len(onward), bool).at[piece].set(True), onward)

        def row(carried: Array, point: tuple[Array, ...]) -> tuple[Array, Array]:
            before, here, entering = point
            left = jnp.where(
                piece[None] == before, local.leaving.T, matmul(onward[before], carried)
            )
            carried = jnp.where(here > before, matmul(skipped[here], left), carried)
            return carried, matmul(entering, carried)

        points = jnp.concatenate([piece[:1], piece[:-1]]), piece, local.entering
        return jax.lax.scan(row, jnp.zeros_like(local.leaving.T), points)[1]


def _since_last(occupied: Array, transitions: Float[Array, "pieces d d"]) -> Array:
    """For each piece, the product of the transitions between it and the last occupied one before.

    It takes log n passes, in each of which the products reach twice as far back.
    """
    index, identity = (
        jnp.arange(len(occupied)),
        jnp.eye(transitions.shape[1], dtype=transitions.dtype),
    )
    gap = index - 1 - jax.lax.cummax(jnp.where(occupied, index, -1))[index - 1]
    gap = gap.at[0].set(0)[:, None, None]

    def double(products: Array, reach: Array) -> tuple[Array, None]:
        earlier = products[jnp.maximum(index - reach, 0)]
        return jnp.where(gap > reach, matmul(products, earlier), products), None

    first = jnp.where(gap > 0, transitions[index - 1], identity[None])
    return jax.lax.scan(double, first, 2 ** jnp.arange((len(index) - 1).bit_length()))[0]


def _map[X, Y](function: Callable[[X], Y], items: X) -> Y:
    function = jax.checkpoint(function, prevent_cse=False)
    return jax.lax.map(function, items, batch_size=tuning().smoother_batch)
