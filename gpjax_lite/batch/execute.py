"""Run one job for each dataset, chunk by chunk, on every core, device and host."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, Bool, PyTree

from gpjax_lite._typing import AnyArray
from gpjax_lite.batch.datasets import Datasets, Indices
from gpjax_lite.batch.schedule import Chunk, Layout, Schedule
from gpjax_lite.batch.stacking import has_one_covariance, stacked_leaves, take
from gpjax_lite.data.dataset import Data
from gpjax_lite.gp.gp import GP
from gpjax_lite.runtime.devices import (
    by_rows,
    devices,
    following,
    in_this_context,
    on_one_device,
    over_devices,
    platform,
    spans_hosts,
)
from gpjax_lite.runtime.host import core_count, host_memory
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import with_fields
from gpjax_lite.runtime.tuning import tuning

_WORKERS_OF_A_HOST = 16


class Item(NamedTuple):
    """What a job is given for one dataset."""

    gp: GP
    data: Data
    own: PyTree  # anything else that differs by dataset


class Items(NamedTuple):
    """One device's share of a chunk."""

    layout: Layout
    common: Item  # the leaves that all datasets have alike
    rows: Item  # the others, with a leading axis
    real: Bool[AnyArray, " width"]  # which places hold a dataset

    def item(self, row: Item) -> Item:
        return eqx.combine(row, self.common)

    def map[T](self, function: Callable[[Item], T]) -> T:
        """`function` of each dataset, stacked."""
        if self.layout.schedule != Schedule.STREAM:
            return eqx.filter_vmap(lambda row: function(self.item(row)))(self.rows)
        one = eqx.filter_jit(lambda row: function(self.item(row)))  # Traced once for both uses.
        shapes = eqx.filter_eval_shape(one, jax.tree.map(lambda leaf: leaf[0], self.rows))
        shapes, rest = eqx.partition(shapes, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

        def fill(i: Array, results: T) -> T:
            result = eqx.filter(one(jax.tree.map(lambda leaf: leaf[i], self.rows)), eqx.is_array)
            return jax.tree.map(lambda all_, new: all_.at[i].set(new), results, result)

        empty = jax.tree.map(lambda s: jnp.zeros((len(self.real), *s.shape), s.dtype), shapes)
        return eqx.combine(jax.lax.fori_loop(0, self.real.sum(), fill, empty), rest)


type Job[O, R] = Callable[[Items, O], R]  # from a chunk and options, to stacked results
_Rows = tuple[Item, AnyArray]  # `Items.rows` and `Items.real`


class Batch(NamedTuple):
    """A stacked model, its datasets, and a function from indices to whatever else they need."""

    model: GP
    data: Datasets
    own: Callable[[Indices], PyTree] = lambda indices: None

    def schedule(self, wanted: str | None, fitted: bool) -> Schedule:
        if wanted not in (None, Schedule.STREAM, Schedule.LOCKSTEP):
            raise ValueError(f"schedule is {wanted!r}. Choose 'stream' or 'lockstep'.")
        if self.data.on_one_design and has_one_covariance(self.model, fitted):
            return Schedule.TOGETHER
        return Schedule(wanted or (Schedule.LOCKSTEP if tuning().lockstep else Schedule.STREAM))

    def pack(self, chunk: Chunk) -> Items:
        """The arrays of a chunk, with its datasets dealt out evenly to the devices."""
        places = _places(chunk)
        indices = chunk.indices[np.minimum(places, len(chunk.indices) - 1)]
        gp, data = take(self.model, indices), self.data.padded(indices, chunk.layout.sizes[-1])
        has_axis: PyTree = stacked_leaves(gp), True, True
        if chunk.layout.schedule == Schedule.TOGETHER:  # Only the means and the targets differ.
            gp = with_fields(take(self.model, 0), mean=gp.mean)
            std = None if data.y_std is None else data.y_std[0]
            data = with_fields(data, x=data.x[0], y_std=std, complete=True)
            targets = with_fields(jax.tree.map(lambda _: False, data), y=True)
            has_axis = stacked_leaves(gp, "mean"), targets, True
        rows, common = eqx.partition(Item(gp, data, self.own(indices)), Item(*has_axis))
        return Items(chunk.layout, common, rows, places < len(chunk.indices))


def workers() -> int:
    """How many chunks run at once: enough to give each core one."""
    if platform() != "cpu":
        return 1
    return max(core_count() // sum(d.process_index == jax.process_index() for d in devices()), 1)


def planned_workers() -> int:
    """`workers`, or a number on which all hosts agree, since they must cut the same chunks."""
    return _WORKERS_OF_A_HOST if spans_hosts() else workers()


def execute[O, R](
    job: Job[O, R], options: O, batch: Batch, chunks: Iterable[Chunk]
) -> Iterator[tuple[Indices, R]]:
    """Each chunk's indices and its results on the host, with few chunks in memory at a time."""

    @in_this_context
    def start(chunk: Chunk) -> R:
        items = batch.pack(chunk)
        rows = items.rows, items.real
        if len(devices()) > 1:
            rows = jax.tree.map(_spread, rows)
        return jax.block_until_ready(_program(job, options, chunk.layout, items.common, rows))

    def finish(chunk: Chunk, results: R) -> tuple[Indices, R]:
        arrays, rest = eqx.partition(results, eqx.is_array)
        if spans_hosts():
            arrays = multihost_utils.process_allgather(arrays, tiled=True)
        order = np.argsort(_places(chunk))[: len(chunk.indices)]
        return chunk.indices, eqx.combine(
            jax.tree.map(lambda v: np.asarray(v)[order], arrays), rest
        )

    running: collections.deque[tuple[Chunk, Future[R]]] = collections.deque()
    with ThreadPoolExecutor(count := workers()) as pool:
        try:
            for chunk in chunks:
                running.append((chunk, pool.submit(start, chunk)))
                while running and (running[0][1].done() or len(running) > 4 * count):
                    done, future = running.popleft()
                    yield finish(done, future.result())
            yield from (finish(chunk, future.result()) for chunk, future in running)
        finally:
            pool.shutdown(cancel_futures=True)


def execute_traced[O, R](job: Job[O, R], options: O, batch: Batch) -> R:
    """All the results at once, as ordinary JAX, for options or inputs that are being traced."""
    count, rows = len(batch.data), max(int(batch.data.lengths.max()), 1)
    schedule = batch.schedule(Schedule.LOCKSTEP, fitted=True)
    matrices = 4 * (1 if schedule == Schedule.TOGETHER else count)
    task = f"Predicting {count:,} datasets under a JAX transform"
    require_memory(matrices * rows**2, batch.data.y.dtype, task, "Use fewer, or fits[i].")
    with on_one_device():
        items = batch.pack(Chunk(np.arange(count), Layout(schedule, (rows,), count)))
        return _program(job, options, items.layout, items.common, (items.rows, items.real))


def blank_results[O, R](job: Job[O, R], options: O, batch: Batch, chunk: Chunk) -> R:
    """Zeros in the structure of what `execute` would give for one dataset, without running it."""
    items = batch.pack(chunk)
    rows = items.rows, items.real
    with following():
        shapes = eqx.filter_eval_shape(_program, job, options, chunk.layout, items.common, rows)
    shapes, rest = eqx.partition(shapes, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    return eqx.combine(jax.tree.map(lambda s: np.zeros((1, *s.shape[1:]), s.dtype), shapes), rest)


def collect[R](pieces: Iterable[tuple[Indices, R]], count: int) -> R:
    """Put chunks' results in the order of the datasets."""
    whole = None
    for indices, piece in pieces:
        if whole is None:
            each = sum(v[0].nbytes for v in jax.tree.leaves(piece) if eqx.is_array(v))
            advice = "Pass fewer datasets or points at a time, or keep less of each."
            require_memory(count * each, np.uint8, "The result", advice, host_memory())
            whole = jax.tree.map(
                lambda v: np.empty((count, *v.shape[1:]), v.dtype) if eqx.is_array(v) else v, piece
            )
        for target, leaf in zip(jax.tree.leaves(whole), jax.tree.leaves(piece), strict=True):
            if eqx.is_array(leaf):
                target[indices] = leaf
    assert whole is not None
    return whole


def _places(chunk: Chunk) -> Indices:
    """For each place in a chunk, the rank of the dataset that takes it."""
    count = len(devices())
    return np.arange(chunk.layout.width * count).reshape(-1, count).T.ravel()


def _spread(rows: np.ndarray) -> jax.Array:
    return jax.make_array_from_callback(rows.shape, by_rows(), lambda index: rows[index])


@compiled
def _program[O, R](job: Job[O, R], options: O, layout: Layout, common: Item, rows: _Rows) -> R:
    rest = []

    def on_device(shared: tuple[Item, O], rows: _Rows) -> R:
        arrays, other = eqx.partition(job(Items(layout, shared[0], *rows), shared[1]), eqx.is_array)
        rest.append(other)
        return arrays

    return eqx.combine(over_devices(on_device, (common, options), rows), *rest)
