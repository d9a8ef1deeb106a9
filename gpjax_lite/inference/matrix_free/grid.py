"""A regular grid: cubic interpolation from it, and a stationary kernel's products on it by FFT."""

__lazy_modules__ = ["scipy.fft"]

import functools
import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jaxtyping import Array, Float, Int

from gpjax_lite._typing import AnyArray, Inputs, Matrix
from gpjax_lite.linalg.operators import AbstractOperator, Sparse
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.kernels.base import AbstractKernel

STENCIL = 4  # nodes along each axis that a point is interpolated from
FAR_ROWS = 16  # the most that stay off the grid
_FAR = 3.0  # Tukey's outer fence
_SAMPLE = 256  # rows from which the extent of the bulk is judged


class Circulant(AbstractOperator):
    """A kernel's matrix on a grid, as a corner of a convolution on a torus."""

    spectrum: Float[Array, "..."]
    shape: tuple[int, ...] = eqx.field(static=True)

    def times(self, v: Matrix) -> Matrix:
        torus, axes = _torus(self.shape), tuple(range(1, len(self.shape) + 1))
        transform = jnp.fft.rfftn(v.T.reshape(v.shape[1], *self.shape), torus, axes)
        result = jnp.fft.irfftn(
            transform * self.spectrum[None].astype(transform.dtype), torus, axes
        )
        return result[:, *map(slice, self.shape)].reshape(v.T.shape).T


class Bordered(AbstractOperator):
    """A kernel's matrix on a grid and at a few further points."""

    grid: Circulant
    border: Float[Array, "size few"]  # the last columns

    def times(self, v: Matrix) -> Matrix:
        few = self.border.shape[1]
        on_grid = self.grid.times(v[:-few]) + matmul(self.border[:-few], v[-few:])
        return jnp.vstack([on_grid, matmul(v.T, self.border).T])


class Lattice(eqx.Module):
    """An infinite regular lattice, of which a grid of some `shape` covers the bulk of the data.

    A few rows that lie far from the rest would stretch the grid, so each is a node of its own.
    """

    origin: Float[Array, " d"]  # the bulk's lowest corner, which is node (1, 1, ...)
    step: Float[Array, " d"]
    far: Float[Array, "few d"]  # those nodes, relative to the grid's first
    far_rows: Int[Array, " few"]  # their rows; one that is not needed is past the last row
    shape: tuple[int, ...] = eqx.field(static=True)

    @staticmethod
    def around(x: Inputs, shape: tuple[int, ...], observed: Array | bool = True) -> "Lattice":
        """For rows in random order, with the observed ones first."""
        held, observed = jax.lax.stop_gradient(x), jnp.broadcast_to(observed, len(x))
        rows = _far_rows(held, observed)
        bulk = (observed | ~observed.any()).at[rows].set(False, mode="drop")[:, None]
        low, high = (
            held.min(0, initial=jnp.inf, where=bulk),
            held.max(0, initial=-jnp.inf, where=bulk),
        )
        step = jnp.where(high > low, high - low, 1) / (np.array(shape, x.dtype) - (STENCIL - 1))
        far = (x - low[None]).at[rows].get(mode="fill", fill_value=0) + step[None]
        return Lattice(low, step, far, rows, shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape) + len(self.far)

    @property
    def nodes(self) -> Float[Array, "size d"]:
        """All nodes, relative to the first, since a stationary kernel sees only lags."""
        return jnp.vstack([self._points([np.arange(length) for length in self.shape]), self.far])

    def covariance(self, kernel: AbstractKernel) -> Bordered:
        """The kernel's matrix at the nodes."""
        torus = _torus(self.shape)
        lags = self._points([np.fft.fftfreq(length, 1 / length).round() for length in torus])
        grid = Circulant(jnp.fft.rfftn(_at_lags(kernel, lags).reshape(torus)).real, self.shape)
        return Bordered(grid, kernel.evaluate_matrix(self.nodes, self.far))

    def interpolation(self, x: Inputs, scale: Float[Array, " n"]) -> Sparse:
        """From the nodes to the rows around which it was built, each multiplied by `scale`."""
        inside = (scale != 0).at[self.far_rows].set(False, mode="drop")
        x = jnp.where(inside[:, None], x, self.origin[None])
        first, weights = self._locate(x, last=np.array(self.shape, x.dtype) - STENCIL)
        first = (first.astype(jnp.int32) * self._strides()[None]).sum(1, dtype=jnp.int32)
        indices = self._offsets(np.arange(STENCIL))[:, None] + first[None]
        own = jnp.arange(self.size - len(self.far), self.size, dtype=jnp.int32)[None]
        whole = jnp.eye(len(indices), 1, dtype=x.dtype)
        return Sparse(
            jnp.asarray(indices).at[:, self.far_rows].set(own, mode="drop"),
            _outer(weights).at[:, self.far_rows].set(whole, mode="drop") * scale[None],
            self.size,
        )

    def square(self, interpolation: Sparse) -> Sparse:
        """`Wᵀ W` for an interpolation W. Only nodes that share a stencil have an entry."""
        d, width = len(self.shape), 2 * STENCIL - 1
        corners = np.array(list(itertools.product(range(STENCIL), repeat=d)))
        places = (corners[None] - corners[:, None] + STENCIL - 1) @ width ** np.arange(d)[::-1]
        rows = interpolation.entries.T

        def add(bands: Array, corner: tuple[Array, Array, AnyArray]) -> tuple[Array, None]:
            indices, entries, places = corner
            sums = jax.ops.segment_sum(entries[:, None] * rows, indices, self.size)
            return bands.at[places].add(sums.T), None

        empty = jnp.zeros((width**d, self.size), rows.dtype)
        corner = interpolation.indices, interpolation.entries, places
        bands, _ = jax.lax.scan(jax.checkpoint(add, prevent_cse=False), empty, corner)
        offsets = self._offsets(np.arange(1 - STENCIL, STENCIL))
        indices = offsets[:, None] + jnp.arange(self.size, dtype=jnp.int32)[None]
        return Sparse(jnp.clip(indices, 0, self.size - 1), bands, self.size)

    def cross(self, kernel: AbstractKernel, x: Inputs) -> Float[Array, "size m"]:
        """The covariance of the grid with points anywhere, each interpolated from its own nodes."""
        lags = [np.arange(1 - STENCIL, length)[::-1] for length in self.shape]
        stencil = self._points([np.arange(STENCIL)] * len(self.shape))

        def one(first: Array, weights: Array) -> Array:
            table = _at_lags(kernel, (first * self.step)[None] - self._points(lags))
            table = table.reshape([len(lag) for lag in lags])
            for axis, length in enumerate(self.shape):
                parts = (
                    jax.lax.slice_in_dim(table, i, i + length, axis=axis) for i in range(STENCIL)
                )
                table = functools.reduce(jnp.add, map(jnp.multiply, weights[axis], parts))
            corners = stencil + (first * self.step)[None]
            far = matmul(_outer(weights[..., None])[:, 0], kernel.evaluate_block(corners, self.far))
            return jnp.concatenate([jnp.flip(table).ravel(), far])

        return jax.vmap(one, (0, 2), 1)(*self._locate(x))

    def evaluate_diagonal(self, kernel: AbstractKernel, x: Inputs) -> Float[Array, " m"]:
        """The prior variance of interpolated points."""
        stencil = self._points([np.arange(STENCIL)] * len(self.shape))
        weights = _outer(self._locate(x)[1])
        return (weights * matmul(kernel.evaluate_block(stencil, stencil), weights)).sum(0)

    def evaluate_matrix(self, kernel: AbstractKernel, x: Inputs) -> Float[Array, "m m"]:
        """The prior covariance of interpolated points, as a sum over the lags between stencils."""
        first, weights = self._locate(x)
        reach = np.arange(1 - STENCIL, STENCIL)
        pairs = np.array([np.eye(STENCIL, k=-lag) for lag in reach], x.dtype)
        overlaps = [jnp.einsum("ai,lab,bj->lij", w, pairs, w, precision="highest") for w in weights]
        lags = np.array(list(itertools.product(range(len(reach)), repeat=len(self.shape))))

        def add(total: Array, lag: Array) -> tuple[Array, None]:
            share = math.prod(overlap[lag[axis]] for axis, overlap in enumerate(overlaps))
            moved = first + (lag + reach[0]).astype(x.dtype)[None]
            covariance = kernel.evaluate_matrix(moved * self.step[None], first * self.step[None])
            return total + share * covariance, None

        empty = jnp.zeros((len(x), len(x)), x.dtype)
        return jax.lax.scan(jax.checkpoint(add, prevent_cse=False), empty, lags)[0]

    def _locate(
        self, x: Inputs, last: np.ndarray | None = None
    ) -> tuple[Inputs, Float[Array, "d 4 n"]]:
        """Each point's first node, and Lagrange's cubic weights along each axis."""
        place = (x - self.origin[None]) / self.step[None]
        first = jnp.floor(place) if last is None else jnp.clip(jnp.floor(place), 0, last[None])
        a, b, c, d = ((place - first).T + shift for shift in (1, 0, -1, -2))
        weights = [-b * c * d / 6, a * c * d / 2, -a * b * d / 2, a * b * c / 6]
        return first, jnp.stack(weights, axis=1)

    def _points(self, axes: list[np.ndarray]) -> Float[Array, "_ d"]:
        scaled = (axis.astype(self.step.dtype) * self.step[i] for i, axis in enumerate(axes))
        return jnp.stack(jnp.meshgrid(*scaled, indexing="ij"), axis=-1).reshape(-1, len(axes))

    def _strides(self) -> Int[np.ndarray, " d"]:
        return np.array([math.prod(self.shape[i + 1 :]) for i in range(len(self.shape))], np.int32)

    def _offsets(self, moves: np.ndarray) -> Int[np.ndarray, " _"]:
        """How far along the flattened grid each combination of moves goes."""
        combinations = np.array(list(itertools.product(moves, repeat=len(self.shape))))
        return (combinations @ self._strides()).astype(np.int32)


def _far_rows(x: Inputs, observed: Array) -> Int[Array, " few"]:
    """Those that lie over `_FAR` interquartile ranges beyond a quartile of some column."""
    sample = jnp.where(observed[:, None], x, jnp.nan)[:_SAMPLE]
    low, high = jnp.nanquantile(sample, jnp.array([0.25, 0.75], x.dtype), 0, method="nearest")
    beyond = (
        jnp.maximum(low[None] - x, x - high[None])
        / jnp.where(high > low, high - low, jnp.inf)[None]
    )
    scores = jnp.where(observed, beyond.max(1), 0).astype(jnp.float32)
    scores, rows = jax.lax.top_k(scores, min(FAR_ROWS, len(x)))
    return jnp.where(scores > _FAR, rows, len(x))


def _torus(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(scipy.fft.next_fast_len(2 * length, real=True) for length in shape)


def _at_lags(kernel: AbstractKernel, lags: Inputs) -> Float[Array, " n"]:
    return kernel.evaluate_block(jnp.zeros_like(lags[:1]), lags)[0]


def _outer(weights: Float[Array, "d 4 n"]) -> Float[Array, "4**d n"]:
    return functools.reduce(
        lambda a, b: jnp.repeat(a, STENCIL, 0) * jnp.tile(b, (len(a), 1)), weights
    )
