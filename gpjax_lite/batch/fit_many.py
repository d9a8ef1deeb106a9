"""Fit many datasets in one call."""

import collections
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import PRNGKeyArray

from gpjax_lite.batch import checkpoint as checkpoints
from gpjax_lite.batch.datasets import Indices, read_datasets
from gpjax_lite.batch.execute import Batch, Job, collect, execute, result_shapes, workers
from gpjax_lite.batch.fits import Fits
from gpjax_lite.batch.jobs import Result, Task, fit_items
from gpjax_lite.batch.schedule import plan
from gpjax_lite.batch.shared import fit_shared, holding, pooled_space, shared_axes, shared_names
from gpjax_lite.batch.stacking import as_each, stack
from gpjax_lite.fitting.fit import with_column_names
from gpjax_lite.fitting.options import read_model, read_settings
from gpjax_lite.fitting.progress import progress_bar
from gpjax_lite.fitting.search import resolution
from gpjax_lite.gp.gp import GP, with_part
from gpjax_lite.inference.base import ConvergenceWarning
from gpjax_lite.inference.status import Status

_SAMPLE = 64  # datasets on which starts for shared parameters are screened


def fit_many(
    gp: GP,
    xs: Any,
    ys: Any = None,
    *,
    y_std: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 1000,
    restarts: int | None = None,
    objective: str = "marginal_likelihood",
    batch_size: int | None = None,
    key: PRNGKeyArray | None = None,
    progress: bool | None = None,
    history: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    schedule: str | None = None,
) -> Fits:
    """Fit each dataset as `fit` would, on every core, device and host.

    The options that `fit` has mean the same here. A dataset that cannot be fitted gets a status.

    Args:
        gp: The model. `each` gives values by dataset, and `param(shared=True)` one for them all.
        xs: Inputs for each dataset, inputs common to all, or a `Datasets`.
        ys: Targets: a list or mapping of arrays, shape `(datasets, n)`, or a table's columns.
        y_std: Known noise: one number, one value for each common row, or shaped like `ys`.
        history: Whether to keep each dataset's history.
        checkpoint: A folder for finished work. The same call then resumes from it.
        schedule: `"stream"`, the default on a CPU, or `"lockstep"`, the default elsewhere.
    """
    gp, data = read_model(gp), read_datasets(xs, ys, y_std)
    model = stack(with_part(gp, "likelihood", gp.likelihood.resolve(data.whole)), len(data))
    longest = data.padded(np.argmax(data.lengths, keepdims=True), max(data.lengths.max(), 1))
    longest = jax.tree.map(lambda leaf: leaf[0], longest)
    settings = read_settings(
        gp, longest, optimizer, max_steps, restarts, objective, batch_size, history
    )
    folder = None
    if checkpoint is not None:
        folder = checkpoints.open_folder(checkpoint, model, data, settings, key)
    with progress_bar(progress, total=len(data), unit=" datasets") as bar:
        runner = _Runner(data.observed_lengths, schedule, bar)
        batch, task = Batch(model, data), Task(settings, key)
        if shared_names(model) and runner.lengths.any():
            result = _fit_sharing(runner, batch, task, folder)
        else:
            result = runner.run(fit_items, task, batch, folder=folder)
    outcome: Any = result.outcome
    _warn(outcome.status)
    return Fits(
        as_each(with_column_names(model, outcome.model)),
        data,
        outcome.status,
        outcome.steps,
        np.asarray(result.evidence),
        outcome.history if history else None,
        outcome.on_bound,
    )


class _Runner(NamedTuple):
    """Takes a job through the datasets, with a progress bar and any checkpoint."""

    lengths: Indices
    schedule: str | None
    bar: Any

    def run(
        self,
        job: Job,
        options: Any,
        batch: Batch,
        indices: Indices | None = None,
        folder: Path | None = None,
    ) -> Any:
        """The results for the datasets at `indices`, which are sorted, or for all."""
        chosen = np.arange(len(self.lengths)) if indices is None else indices
        schedule = batch.schedule(self.schedule, fitted=False)

        def chunks(pending: Indices) -> Iterator[Any]:
            return plan(self.lengths, pending, schedule, workers(), cuts=True)

        def pieces() -> Iterable[tuple[Indices, Any]]:
            if folder is None:
                yield from execute(job, options, batch, chunks(chosen))
                return
            done = np.zeros(len(self.lengths), bool)
            template = result_shapes(job, options, batch, next(chunks(chosen)))
            for found, piece in checkpoints.saved_chunks(folder, template):
                done[found] = True
                yield found, piece
            fresh = execute(job, options, batch, chunks(chosen[~done[chosen]]))
            yield from checkpoints.saving(folder, fresh)

        def counted() -> Iterable[tuple[Indices, Any]]:
            self.bar.n = 0
            for found, piece in pieces():
                self.bar.update(len(found))
                yield np.searchsorted(chosen, found), piece

        return collect(counted(), len(chosen))


def _fit_sharing(runner: _Runner, batch: Batch, task: Task, folder: Path | None) -> Result:
    lengths, model = runner.lengths, batch.model
    usable = np.flatnonzero(lengths >= min(3, lengths.max()))
    sample = usable[np.unique(np.linspace(0, len(usable) - 1, _SAMPLE).astype(int))]
    space = pooled_space(model, runner.run(shared_axes, None, batch, sample))
    latest: dict[str, Result] = {}

    def evaluate(values: dict[str, Any], indices: Indices | None) -> Result:
        name = checkpoints.digest((values, indices))[:16]
        if name not in latest:
            latest.clear()
            held = batch._replace(model=holding(model, values))
            place = folder / name if folder and indices is None else None
            latest[name] = runner.run(fit_items, task._replace(shared=values), held, indices, place)
        return latest[name]

    least = np.sum(resolution(lengths, batch.data.y.dtype)).item()
    shared = fit_shared(space, evaluate, sample, least, task.settings, task.key)
    result = evaluate(shared.values, None)
    outcome: Any = result.outcome
    on_bound = {name: np.full(len(lengths), flag) for name, flag in shared.on_bound.items()}
    outcome = outcome._replace(
        model=holding(outcome.model, shared.values, fixed=False),
        status=np.where(outcome.status == Status.CONVERGED, shared.status, outcome.status),
        on_bound=outcome.on_bound | on_bound,
    )
    return result._replace(outcome=outcome)


def _warn(status: np.ndarray) -> None:
    counts = collections.Counter(map(Status, status[status != Status.CONVERGED].tolist()))
    if counts:
        lines = (f"\n  {n:,} {kind.name}: {kind.message}" for kind, n in sorted(counts.items()))
        summary = f"{counts.total():,} of {len(status):,} datasets need a look; see fits.status."
        warnings.warn(summary + "".join(lines), ConvergenceWarning, stacklevel=3)
