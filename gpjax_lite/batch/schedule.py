"""Group datasets into chunks of a few shapes, so that little is compiled and little is padding."""

import enum
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpjax_lite.batch.datasets import Indices
from gpjax_lite.data.padding import round_up
from gpjax_lite.runtime.devices import devices
from gpjax_lite.runtime.tuning import tuning

_SAVING = 0.05  # the share of the work that one more size must save, to be worth compiling


class Schedule(enum.StrEnum):
    """How one device works through a chunk."""

    STREAM = "stream"  # one dataset after another, in cache; each core has its own chunk
    LOCKSTEP = "lockstep"  # thousands side by side
    TOGETHER = "together"  # side by side, with one covariance matrix for them all


class Layout(NamedTuple):
    """The shape of a chunk."""

    schedule: Schedule
    sizes: tuple[int, ...]  # rows are padded to the last, and may be cut to any
    width: int  # datasets on each device


class Chunk(NamedTuple):
    indices: Indices
    layout: Layout


def plan(
    lengths: Indices,
    pending: Indices,
    schedule: Schedule,
    workers: int,
    cuts: bool = False,
    entries: int = 0,
) -> Iterator[Chunk]:
    """Chunks of the pending datasets, longest first.

    With `cuts`, one program serves several sizes. Each dataset needs `entries` more numbers of
    memory than its own matrix.
    """
    sizes = [max(int(lengths[0]), 1)] if schedule == Schedule.TOGETHER else choose_sizes(lengths)
    pending = pending[np.argsort(-lengths[pending], kind="stable")]
    while sizes:
        served = sum(size * 8 >= sizes[-1] for size in sizes[-4:])
        served = served if cuts and schedule == Schedule.STREAM else 1
        sizes, own = sizes[:-served], tuple(sizes[-served:])
        floor = max(sizes, default=-1)
        members, pending = pending[lengths[pending] > floor], pending[lengths[pending] <= floor]
        count = int(np.sum((lengths > floor) & (lengths <= own[-1])))
        layout = Layout(schedule, own, _width(schedule, own[-1], entries, count))
        step = layout.width * len(devices())
        if schedule == Schedule.STREAM:  # Empty places cost nothing, so feed every core.
            step = min(step, len(devices()) * max(math.ceil(count / workers / 8), 1))
        yield from (Chunk(members[i : i + step], layout) for i in range(0, len(members), step))


def choose_sizes(lengths: Indices) -> list[int]:
    """A few padded lengths, the largest of which holds the longest dataset."""
    rungs, counts = np.unique(round_up(lengths), return_counts=True)
    cost = (rungs + 24.0) ** 2.5  # of one evaluation, roughly

    def work(chosen: list[int]) -> float:
        order = np.sort(chosen)
        return counts @ cost[order[np.searchsorted(order, np.arange(len(rungs)))]]

    chosen = [len(rungs) - 1]
    while True:
        best = min(([*chosen, i] for i in range(len(rungs))), key=work)
        if work(best) > (1 - _SAVING) * work(chosen):
            return sorted(rungs[chosen].tolist())
        chosen = best


def _width(schedule: Schedule, size: int, entries: int, count: int) -> int:
    if schedule == Schedule.STREAM:
        return int(np.clip(2**21 // (size**2 + entries), 1, 256))
    # A power of two, so that batches of similar counts share a program.
    enough = 2 ** math.ceil(math.log2(max(count / len(devices()), 1)))
    if schedule == Schedule.TOGETHER:
        return int(np.clip(2**23 // (8 * size + entries), 1, min(enough, 4096)))
    return int(np.clip(2**27 // (size**2 + entries), 1, min(enough, tuning().lockstep_chunk)))
