"""Fit many datasets in one call."""

import collections
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray
from tqdm import tqdm

from gpjax_lite._typing import CheckedArray
from gpjax_lite.batch.checkpoint import claim, saved_chunks, saving, version_of
from gpjax_lite.batch.checkpoint_v1 import verified_fits
from gpjax_lite.batch.datasets import Datasets, Indices
from gpjax_lite.batch.execute import Batch, Items, blank_results, collect, execute, planned_workers
from gpjax_lite.batch.fits import Fits
from gpjax_lite.batch.identity import fingerprint, identify
from gpjax_lite.batch.jobs import Result, Task, fit_items
from gpjax_lite.batch.reading import PerDataset, read_datasets
from gpjax_lite.batch.schedule import Chunk, plan
from gpjax_lite.batch.shared import fit_shared, holding, pooled_space, shared_axes, shared_names
from gpjax_lite.batch.stacking import as_each, stack
from gpjax_lite.data.schema import Schema
from gpjax_lite.fitting.options import as_fitted, defaulted_names, read_model, read_settings
from gpjax_lite.fitting.progress import progress_bar
from gpjax_lite.fitting.tolerances import resolution
from gpjax_lite.gp.gp import GP
from gpjax_lite.gp.prepare import is_shift_invariant
from gpjax_lite.inference.base import AbstractInference
from gpjax_lite.inference.status import ConvergenceWarning, Status
from gpjax_lite.runtime.devices import placed_device
from gpjax_lite.runtime.trees import with_fields

_SAMPLE = 64  # datasets on which starts for shared parameters are screened


def fit_many(
    gp: GP,
    xs: PerDataset | Datasets,
    ys: PerDataset | None = None,
    *,
    y_std: PerDataset | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 1000,
    restarts: int | None = None,
    objective: str = "posterior",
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
    gp, device = read_model(gp), placed_device(xs, ys) or jax.config.jax_default_device
    data = read_datasets(xs, ys, y_std, gp.schema, lambda: is_shift_invariant(gp))
    model = stack(with_fields(gp, likelihood=gp.likelihood.resolve(data.whole)), data.ids)
    longest = int(data.lengths.max())
    settings = read_settings(
        gp, longest, optimizer, max_steps, restarts, objective, batch_size, history
    )
    with progress_bar(progress, " datasets", len(data)) as bar, jax.default_device(device):
        runner = _Runner(data.observed_lengths, schedule, bar)
        batch, task = Batch(model, data), Task(settings, key)
        folder = None if checkpoint is None else _open_checkpoint(checkpoint, runner, batch, task)
        if shared_names(model) and runner.lengths.any():
            result = _fit_sharing(runner, batch, task, folder)
        else:
            result = runner.fit(task, batch, folder)
    outcome = result.outcome
    status = np.asarray(outcome.status)
    _warn(status, outcome.model.inference)
    # The labels of its values are ids, so only the model as a whole knows the columns.
    fitted = with_fields(as_fitted(model, outcome.model, Schema()), schema=data.schema.for_model())
    return Fits(
        as_each(fitted, data.ids),
        data,
        status,
        np.asarray(outcome.steps),
        np.asarray(result.evidence),
        np.asarray(outcome.history) if history else None,
        {name: np.asarray(flags) for name, flags in outcome.on_bound.items()},
        jax.tree.map(np.asarray, outcome.widths),
        defaulted_names(gp, settings),
    )


class _Runner(NamedTuple):
    """Runs a job over the datasets, with a progress bar and any checkpoint."""

    lengths: Indices
    schedule: str | None
    bar: tqdm

    def chunks(self, batch: Batch, pending: Indices) -> Iterator[Chunk]:
        schedule = batch.schedule(self.schedule, fitted=False)
        return plan(self.lengths, pending, schedule, planned_workers(), cuts=True)

    def template(self, task: Task, batch: Batch) -> Result:
        """A result for one dataset that has the right structure and shapes, and holds zeros."""
        chunk = next(self.chunks(batch, np.arange(len(self.lengths))))
        return blank_results(fit_items, task, batch, chunk)

    def run[O, R](
        self, job: Callable[[Items, O], R], options: O, batch: Batch, indices: Indices
    ) -> R:
        """The results for the datasets at `indices`, which are sorted."""
        return self._collect(execute(job, options, batch, self.chunks(batch, indices)), indices)

    def fit(self, task: Task, batch: Batch, folder: Path | None) -> Result:
        """The fits of all the datasets. Those that are not yet in `folder` are added to it."""
        every = np.arange(len(self.lengths))
        if folder is None:
            return self.run(fit_items, task, batch, every)

        def pieces() -> Iterator[tuple[Indices, Result]]:
            pending = np.ones(len(every), bool)
            for found, piece in saved_chunks(folder, self.template(task, batch)):
                pending[found] = False
                yield found, piece
            yield from saving(
                folder, execute(fit_items, task, batch, self.chunks(batch, every[pending]))
            )

        return self._collect(pieces(), every)

    def _collect[R](self, pieces: Iterable[tuple[Indices, R]], indices: Indices) -> R:
        def counted() -> Iterator[tuple[Indices, R]]:
            self.bar.n = 0
            for found, piece in pieces:
                self.bar.update(len(found))
                yield np.searchsorted(indices, found), piece

        return collect(counted(), len(indices))


def _open_checkpoint(
    path: str | os.PathLike[str], runner: _Runner, batch: Batch, task: Task
) -> Path:
    """The folder that holds this run's chunks."""
    folder, run = Path(path).expanduser(), identify(batch, task)
    if version_of(folder) != 1:
        return claim(folder, run)
    upgraded = folder / "version-2"  # The old files stay as they are.
    if version_of(upgraded) is None:
        fits = verified_fits(folder, run, batch, task, runner.template(task, batch), runner.run)
        collections.deque(saving(claim(upgraded, run), fits), maxlen=0)
    return claim(upgraded, run)


def _fit_sharing(runner: _Runner, batch: Batch, task: Task, folder: Path | None) -> Result:
    lengths, model = runner.lengths, batch.model
    usable = np.flatnonzero(lengths >= min(3, lengths.max()))
    sample = usable[np.unique(np.linspace(0, len(usable) - 1, _SAMPLE).astype(int))]
    space = pooled_space(model, runner.run(shared_axes, None, batch, sample))
    latest: dict[str, Result] = {}

    def evaluate(values: dict[str, Array], indices: Indices | None) -> Result:
        name = fingerprint((values, indices))[:16]
        if name not in latest:
            latest.clear()
            held = batch._replace(model=holding(model, values))
            holding_task = task._replace(shared=values)
            if indices is None:
                latest[name] = runner.fit(holding_task, held, folder and folder / name)
            else:
                latest[name] = runner.run(fit_items, holding_task, held, indices)
        return latest[name]

    least = np.sum(resolution(lengths, batch.data.y.dtype)).item()
    shared = fit_shared(space, evaluate, sample, least, task.settings, task.key)
    result = evaluate(shared.values, None)
    outcome = result.outcome
    on_bound: dict[str, CheckedArray] = {
        name: np.full(len(lengths), flag) for name, flag in shared.on_bound.items()
    }
    converged = outcome.status == Status.CONVERGED
    status: CheckedArray = np.where(converged, shared.status, outcome.status)
    outcome = outcome._replace(
        model=holding(outcome.model, shared.values, fixed=False),
        status=status,
        on_bound=outcome.on_bound | on_bound,
    )
    return result._replace(outcome=outcome)


def _warn(status: np.ndarray, method: AbstractInference) -> None:
    counts = collections.Counter(map(Status, status[status != Status.CONVERGED].tolist()))
    if counts:
        lines = (
            f"\n  {n:,} {kind.name}: {method.explain(kind)}" for kind, n in sorted(counts.items())
        )
        summary = f"{counts.total():,} of {len(status):,} datasets need a look; see fits.status."
        warnings.warn(summary + "".join(lines), ConvergenceWarning, stacklevel=3)
