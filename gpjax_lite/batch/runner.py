"""Run a job over a batch, with a progress bar and any checkpoint."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from gpjax_lite.batch.checkpoint import saved_chunks, saving
from gpjax_lite.batch.datasets import Indices
from gpjax_lite.batch.execute import Batch, Job, blank_results, collect, execute, planned_workers
from gpjax_lite.batch.jobs import Result, Task, fit_items
from gpjax_lite.batch.schedule import Chunk, plan


class Runner(NamedTuple):
    """Cuts the same chunks for every job, so that passes over any datasets share programs."""

    lengths: Indices
    schedule: str | None
    bar: tqdm

    def chunks(self, batch: Batch, pending: Indices) -> Iterator[Chunk]:
        schedule = batch.schedule(self.schedule, fitted=False)
        return plan(self.lengths, pending, schedule, planned_workers(), cuts=True)

    def sample(self, most: int) -> Indices:
        """Datasets from all over the batch, of those with enough rows to say something."""
        usable = np.flatnonzero(self.lengths >= min(3, self.lengths.max()))
        return usable[np.linspace(0, len(usable) - 1, min(most, len(usable))).round().astype(int)]

    def blank[O, R](self, job: Job[O, R], options: O, batch: Batch) -> R:
        """A result for one dataset that has the right structure and shapes, and holds zeros."""
        chunk = next(self.chunks(batch, np.arange(len(self.lengths))))
        return blank_results(job, options, batch, chunk)

    def run[O, R](self, job: Job[O, R], options: O, batch: Batch, indices: Indices) -> R:
        """The results for the datasets at `indices`, which are sorted."""
        return self._collect(execute(job, options, batch, self.chunks(batch, indices)), indices)

    def fit(self, task: Task, batch: Batch, folder: Path | None) -> Result:
        """The fits of all the datasets. Those that are not yet in `folder` are added to it."""
        every = np.arange(len(self.lengths))

        def fitted(indices: Indices) -> Iterator[tuple[Indices, Result]]:
            pieces = execute(fit_items, task, batch, self.chunks(batch, indices))
            return ((found, piece._replace(site=None)) for found, piece in pieces)

        def resumed(folder: Path) -> Iterator[tuple[Indices, Result]]:
            pending = np.ones(len(every), bool)
            for found, piece in saved_chunks(folder, self.blank(fit_items, task, batch)):
                pending[found] = False
                yield found, piece
            yield from saving(folder, fitted(every[pending]))

        return self._collect(fitted(every) if folder is None else resumed(folder), every)

    def _collect[R](self, pieces: Iterable[tuple[Indices, R]], indices: Indices) -> R:
        def counted() -> Iterator[tuple[Indices, R]]:
            self.bar.n = 0
            for found, piece in pieces:
                self.bar.update(len(found))
                yield np.searchsorted(indices, found), piece

        return collect(counted(), len(indices))
