"""Nearest neighbours in Euclidean distance: by a k-d tree on the host, unless the points are few.

Only the first `count` of the reference points take part. A missing neighbour is -1.
"""

__lazy_modules__ = ["scipy.spatial"]

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.spatial import KDTree

from gpjax_lite._typing import Inputs, Number
from gpjax_lite.runtime.chunking import map_rows

_FEW = 512  # points, among which every distance is computed
_GROWTH = 1.3  # from one tree of earlier points to the next
_ENTRIES = 2**22  # in the result of one query of a tree


def earlier(points: Inputs, count: Number, size: int) -> Int[Array, "n size"]:
    """For each point, the nearest of those before it."""
    if len(points) > _FEW:
        return _on_host(_earlier_by_trees, size, points, points[:, :0], count)
    index = jnp.arange(len(points))
    return _by_distances(
        points, points, (index[None] < index[:, None]) & (index < count)[:, None], size
    )


def nearest(points: Inputs, count: Number, new: Inputs, size: int) -> Int[Array, "m size"]:
    """For each new point, the nearest of `points`."""
    if len(points) > _FEW:
        return _on_host(_nearest_by_tree, size, points, new, count)
    allowed = (jnp.arange(len(points)) < count)[None]
    return map_rows(lambda new: _by_distances(points, new, allowed, size), new, size=1024)


def _by_distances(points: Inputs, new: Inputs, allowed: Array, size: int) -> Array:
    squares = jax.lax.stop_gradient(((new.T[:, :, None] - points.T[:, None]) ** 2).sum(0))
    scores, found = jax.lax.top_k(jnp.where(allowed, -squares, -jnp.inf).astype(jnp.float32), size)
    return jnp.where(scores > -jnp.inf, found, -1)


def _on_host(
    search: Callable[..., np.ndarray], size: int, points: Inputs, new: Inputs, count: Number
) -> Array:
    result = jax.ShapeDtypeStruct((len(new), size), np.int32)
    arguments = jax.lax.stop_gradient((points, new, jnp.asarray(count)))
    callback = functools.partial(_batched, search, size)
    return jax.pure_callback(callback, result, *arguments, vmap_method="expand_dims")


def _batched(search: Callable[..., np.ndarray], size: int, *arguments: Array) -> np.ndarray:
    """Under `vmap`, new points that share their reference points share a tree."""
    points, new, count = (
        np.nan_to_num(np.asarray(v, float), posinf=0, neginf=0) for v in arguments
    )
    batch = np.broadcast_shapes(points.shape[:-2], new.shape[:-2], count.shape)
    if count.size == 1 and points.size == np.prod(points.shape[-2:]):
        flat = new.reshape(np.prod(new.shape[:-1]), new.shape[-1])
        found = search(points.reshape(points.shape[-2:])[: int(count.item())], flat, size)
    else:
        points, new = (np.broadcast_to(v, (*batch, *v.shape[-2:])) for v in (points, new))
        count = np.broadcast_to(count, batch).astype(int)
        found = np.array([search(points[i][: count[i]], new[i], size) for i in np.ndindex(batch)])
    return found.reshape(*batch, new.shape[-2], size)


def _principal_axes(points: np.ndarray) -> Float[np.ndarray, "d fewer"]:
    """A tree is quickest along these. Directions in which the points do not vary are left out."""
    sample = points[:: max(len(points) // 10_000, 1)]
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(sample.T, bias=True)))
    return vectors[:, values >= 1e-14 * values[-1]]


def _untied(points: np.ndarray) -> np.ndarray:
    """Moved very slightly, since a tree cannot split equal points, and would scan them all."""
    return points + 1e-12 * (np.abs(points).max() or 1) * np.random.default_rng(0).random(
        points.shape
    )


def _nearest_by_tree(points: np.ndarray, new: np.ndarray, size: int) -> np.ndarray:
    found = np.full((len(new), size), -1, np.int32)
    if not len(points):
        return found
    axes, width = _principal_axes(points), min(size, len(points))
    tree, new = KDTree(_untied(points @ axes), balanced_tree=False), new @ axes
    for rows in _pieces(np.arange(len(new)), width):
        found[rows, :width] = tree.query(new[rows], width, workers=-1)[1].reshape(-1, width)
    return found


def _earlier_by_trees(points: np.ndarray, padded: np.ndarray, size: int) -> np.ndarray:
    """Each tree holds a prefix of the points, and serves those near its end."""
    found, end = np.full((len(padded), size), -1, np.int32), len(points)
    points = _untied(points @ _principal_axes(points)) if end else points
    while end > size + 1:
        start = max(int(end / _GROWTH), size + 1)
        tree, width = KDTree(points[:end], balanced_tree=False), int(_GROWTH * size) + 4
        pending = tree.indices[tree.indices >= start]  # In this order, queries stay in cache.
        while len(pending):
            width, short = min(width, end), []
            for rows in _pieces(pending, width):
                near = tree.query(points[rows], width, workers=-1)[1]
                is_earlier = near < rows[:, None]
                first = np.argsort(~is_earlier, axis=1, kind="stable")[:, :size]
                found[rows] = np.take_along_axis(near, first, axis=1)
                short.append(rows[is_earlier.sum(1) < size])
            pending, width = np.concatenate(short), 2 * width
        end = start
    found[:end] = np.where(np.tri(end, size, -1, bool), np.arange(size)[None], -1)
    return found


def _pieces(rows: np.ndarray, width: int) -> list[np.ndarray]:
    return np.array_split(rows, len(rows) * width // _ENTRIES + 1)
