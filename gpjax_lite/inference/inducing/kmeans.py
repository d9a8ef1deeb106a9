"""Choose inducing points by k-means, independently of units, ties and unobserved rows."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from gpjax_lite._typing import AnyArray
from gpjax_lite.data.dataset import Data
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.sequences import golden_sequence, stratified
from gpjax_lite.parameters.search_ranges import DataScales
from gpjax_lite.runtime.chunking import map_rows, rows_at_once
from gpjax_lite.runtime.jit import compiled

_ROUNDS = 10
_ROWS_EACH = 8  # the rows that clustering samples for each inducing point
_LEAST_ROWS = 2048  # the least number of rows that it samples in all
_UNEVEN = 1e-2  # Weights are perturbed by this much, so that no tie is decided by rounding.


def observed_first(data: Data) -> Int[Array, " n"]:
    """The positions of the observed rows, in order, and then zeros."""
    return jnp.nonzero(data.observed, size=len(data.y), fill_value=0)[0].astype(jnp.int32)


@compiled
def choose_points(data: Data, count: int) -> Float[Array, "count d"]:
    """Cluster centres, with each entry moved to the nearest that a row of its cluster has.

    A column of labels therefore keeps valid labels. With too few distinct rows, some repeat.
    """
    size = min(len(data.y), max(_ROWS_EACH * count, _LEAST_ROWS))
    sampled = stratified(jnp.asarray(golden_sequence(size)), data.count)
    rows = observed_first(data)[jnp.where(data.count > size, sampled, jnp.arange(size))]
    x, used = data.x[rows], jnp.arange(size) < data.count
    scales = DataScales.of(Data(x, jnp.where(used, 0, jnp.nan).astype(x.dtype)))
    z = jax.lax.stop_gradient((x - scales.centre[None]) / scales.std[None])
    seeds = _seeds(z, used, count)
    weight = jnp.asarray(1 + _UNEVEN * golden_sequence(size), x.dtype) * used
    reach = jnp.asarray(1 + _UNEVEN * golden_sequence(count), x.dtype)

    def improve(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        centres = state[0]

        def nearest(z: Array) -> Array:
            own = (z**2).sum(1)[:, None] + (centres**2).sum(1)[None]
            return jnp.argmin((own - 2 * matmul(z, centres.T)) * reach[None], axis=1)

        cluster = jnp.where(used, map_rows(nearest, z, size=rows_at_once(count)), count)
        mass = jax.ops.segment_sum(weight, cluster, count)[:, None]
        total = jax.ops.segment_sum(weight[:, None] * z, cluster, count)
        return jnp.where(mass > 0, total / jnp.maximum(mass, 1), centres), cluster

    centres, cluster = jax.lax.fori_loop(0, _ROUNDS, improve, (z[seeds], jnp.zeros(size, int)))
    distance = jnp.abs(z - centres[cluster])
    closest = distance == jax.ops.segment_min(distance, cluster, count)[cluster]
    source = jax.ops.segment_min(jnp.where(closest, np.arange(size)[:, None], size), cluster, count)
    return jnp.take_along_axis(x, jnp.where(source < size, source, seeds[:, None]), axis=0)


def _seeds(z: Float[Array, "n d"], used: Bool[Array, " n"], count: int) -> Int[Array, " count"]:
    """k-means++: pick a row with probability proportional to its squared distance to the seeds."""

    def take(gaps: Array, share: AnyArray) -> tuple[Array, Array]:
        total = jnp.cumsum(gaps)
        row = jnp.argmax((total >= share * total[-1]) & (gaps > 0))
        return jnp.minimum(gaps, ((z - z[row][None]) ** 2).sum(1)), row

    far = 4 * z.size * used.astype(z.dtype)  # beyond any squared distance between standardised rows
    shares = np.random.default_rng(0).uniform(size=count).astype(z.dtype)
    return jax.lax.scan(take, far, shares)[1]
