"""A regular grid: cubic interpolation from it, and a stationary kernel's products on it by FFT."""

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


class Lattice(eqx.Module):
    """An infinite regular lattice, of which a grid of some `shape` covers the data."""

    origin: Float[Array, " d"]  # the data's lowest corner, which is node (1, 1, ...)
    step: Float[Array, " d"]
    shape: tuple[int, ...] = eqx.field(static=True)

    @staticmethod
    def around(x: Inputs, shape: tuple[int, ...]) -> "Lattice":
        x = jax.lax.stop_gradient(x)
        span = jnp.ptp(x, axis=0)
        cells = np.array(shape, x.dtype) - (STENCIL - 1)
        return Lattice(x.min(0), jnp.where(span > 0, span, 1) / cells, shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nodes(self) -> Float[Array, "size d"]:
        """The grid's nodes relative to the first, since a stationary kernel sees only lags."""
        return self._points([np.arange(length) for length in self.shape])

    def circulant(self, kernel: AbstractKernel) -> Circulant:
        torus = _torus(self.shape)
        lags = self._points([np.fft.fftfreq(length, 1 / length).round() for length in torus])
        return Circulant(jnp.fft.rfftn(_at_lags(kernel, lags).reshape(torus)).real, self.shape)

    def interpolation(self, x: Inputs, scale: Float[Array, " n"]) -> Sparse:
        """From the grid to points inside it, with each row multiplied by `scale`."""
        first, weights = self._locate(x, last=np.array(self.shape, x.dtype) - STENCIL)
        first = (first.astype(jnp.int32) * self._strides()[None]).sum(1, dtype=jnp.int32)
        indices = self._offsets(np.arange(STENCIL))[:, None] + first[None]
        return Sparse(jnp.asarray(indices), _outer(weights) * scale[None], self.size)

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

        def one(first: Array, weights: Array) -> Array:
            table = _at_lags(kernel, (first * self.step)[None] - self._points(lags))
            table = table.reshape([len(lag) for lag in lags])
            for axis, length in enumerate(self.shape):
                parts = (
                    jax.lax.slice_in_dim(table, i, i + length, axis=axis) for i in range(STENCIL)
                )
                table = functools.reduce(jnp.add, map(jnp.multiply, weights[axis], parts))
            return jnp.flip(table).ravel()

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


def _torus(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(scipy.fft.next_fast_len(2 * length, real=True) for length in shape)


def _at_lags(kernel: AbstractKernel, lags: Inputs) -> Float[Array, " n"]:
    return kernel.evaluate_block(jnp.zeros_like(lags[:1]), lags)[0]


def _outer(weights: Float[Array, "d 4 n"]) -> Float[Array, "4**d n"]:
    return functools.reduce(
        lambda a, b: jnp.repeat(a, STENCIL, 0) * jnp.tile(b, (len(a), 1)), weights
    )
