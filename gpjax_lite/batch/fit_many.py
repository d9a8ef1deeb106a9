"""Fit many datasets in one call."""

import collections
import os
from pathlib import Path

import jax
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from gpjax_lite._typing import CheckedArray
from gpjax_lite.batch.checkpoint import claim, saving, version_of
from gpjax_lite.batch.checkpoint_v1 import verified_fits
from gpjax_lite.batch.datasets import Datasets, Indices
from gpjax_lite.batch.execute import Batch
from gpjax_lite.batch.fits import Fits
from gpjax_lite.batch.identity import fingerprint, identify
from gpjax_lite.batch.jobs import Result, Task, fit_items
from gpjax_lite.batch.joint import Joint
from gpjax_lite.batch.pooled import flat_population, learned, pooled_names, pooled_sizes
from gpjax_lite.batch.reading import PerDataset, read_datasets
from gpjax_lite.batch.runner import Runner
from gpjax_lite.batch.shared import (
    fit_shared,
    for_new_datasets,
    held_shared,
    holding,
    shared_axes,
    shared_names,
    shared_space,
)
from gpjax_lite.batch.stacking import as_each, stack, with_common
from gpjax_lite.data.reading import read_key
from gpjax_lite.data.schema import Schema
from gpjax_lite.fitting.loop import Settings
from gpjax_lite.fitting.options import as_fitted, defaulted_names, read_model, read_settings
from gpjax_lite.fitting.progress import progress_bar
from gpjax_lite.fitting.tolerances import resolution
from gpjax_lite.gp.gp import GP
from gpjax_lite.gp.periods import check_periods
from gpjax_lite.gp.prepare import is_shift_invariant
from gpjax_lite.inference.status import ConvergenceWarning, Status
from gpjax_lite.parameters.module import parameters
from gpjax_lite.runtime.devices import placed_device
from gpjax_lite.runtime.errors import warn
from gpjax_lite.runtime.trees import with_fields

_SAMPLE = 64  # datasets on which starts for shared parameters are screened
_POOLING_SAMPLE = 2000  # datasets from which a pooled prior is learned
_POOLING_ROUNDS = 4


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
        gp: The model. `each` gives values by dataset, `param(shared=True)` one for them all, and
            `param(pooled=True)` a prior that is learned from them all.
        xs: Inputs for each dataset, inputs common to all, or a `Datasets`.
        ys: Targets: a list or mapping of arrays, shape `(datasets, n)`, or a table's columns.
        y_std: Known noise: one number, one value for each common row, or shaped like `ys`.
        optimizer: With a shared network, it trains what is shared, for `max_steps` steps.
        batch_size: With shared parameters, the datasets in each of their steps. For a method that
            takes minibatches, it counts rows instead.
        history: Whether to keep each dataset's history.
        checkpoint: A folder for finished work. The same call then resumes from it.
        schedule: `"stream"`, the default on a CPU, or `"lockstep"`, the default elsewhere.
        max_steps: As in `fit`, and so are `restarts`, `objective`, `key` and `progress`.

    Returns:
        A `Fits`, whose fields have a first axis of datasets. `fits.by_id(id)` is one `Fit`.

    Raises:
        ValueError: If the shapes of `xs`, `ys` and `y_std` do not match, or an option is invalid.
    """
    gp, device = read_model(gp), placed_device(xs, ys) or jax.config.jax_default_device
    data = read_datasets(xs, ys, y_std, gp.schema, lambda: is_shift_invariant(gp))
    check_periods(gp, data.whole)
    key = None if key is None else read_key(key)
    gp = with_fields(gp, likelihood=gp.likelihood.resolve(data.whole), units=None)
    model, longest = stack(gp, data.ids), int(data.lengths.max())
    joint = Joint.wanted(gp, optimizer, max_steps, batch_size)
    if joint is not None:  # Each dataset's own values then get their last steps from L-BFGS.
        optimizer, batch_size = None, batch_size if gp.inference.accepts_minibatches else None
    settings = read_settings(
        held_shared(gp) if joint else gp,
        longest,
        optimizer,
        max_steps,
        restarts,
        objective,
        batch_size,
        history,
    )
    with progress_bar(progress, " datasets", len(data)) as bar, jax.default_device(device):
        runner = Runner(data.observed_lengths, schedule, bar)
        batch, task = Batch(model, data), Task(settings, key)
        folder = None if checkpoint is None else _open_checkpoint(checkpoint, runner, batch, task)
        result, model = _fit_all(runner, batch, task, joint, folder)
    fits = as_fits(model, data, result, settings, objective)
    warn_of(fits)
    return with_fields(fits, template=for_new_datasets(gp, fits.model, data.x.shape[1]))


def as_fits(model: GP, data: Datasets, result: Result, settings: Settings, objective: str) -> Fits:
    """The results of fitting a stacked model."""
    outcome = result.outcome
    # The labels of its values are ids, so only the model as a whole knows the columns.
    fitted = as_fitted(model, with_common(outcome.model, model), Schema())
    return Fits(
        as_each(with_fields(fitted, schema=data.schema.for_model()), data.ids),
        data,
        np.asarray(outcome.status),
        np.asarray(outcome.steps),
        np.asarray(result.evidence),
        np.asarray(outcome.history) if settings.history else None,
        {name: np.asarray(flags) for name, flags in outcome.on_bound.items()},
        jax.tree.map(np.asarray, outcome.widths),
        defaulted_names(model, settings),
        objective,
    )


def _open_checkpoint(
    path: str | os.PathLike[str], runner: Runner, batch: Batch, task: Task
) -> Path:
    """The folder that holds this run's chunks."""
    folder, run = Path(path).expanduser(), identify(batch, task)
    if version_of(folder) != 1:
        return claim(folder, run)
    upgraded = folder / "version-2"  # The old files stay as they are.
    if version_of(upgraded) is None:
        fits = verified_fits(
            folder, run, batch, task, runner.blank(fit_items, task, batch), runner.run
        )
        collections.deque(saving(claim(upgraded, run), fits), maxlen=0)
    return claim(upgraded, run)


def _fit_all(
    runner: Runner, batch: Batch, task: Task, joint: Joint | None, folder: Path | None
) -> tuple[Result, GP]:
    """The fits, and the stacked model with all that its datasets have in common."""
    model, lengths = batch.model, runner.lengths
    if not (shared_names(model) and lengths.any()):
        return _fit_pooling(runner, batch, task, folder)
    sample = runner.sample(_SAMPLE)
    is_network = all(parameters(model)[name].spec.common for name in shared_names(model))
    space = shared_space(model, {} if is_network else runner.run(shared_axes, None, batch, sample))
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

    if joint is None:
        least = np.sum(resolution(lengths, batch.data.y.dtype)).item()
        shared = fit_shared(space, evaluate, sample, least, task.settings, task.key)
    else:
        shared = joint.train(space, runner, batch, task)
    held = holding(model, shared.values)
    if joint is None and not pooled_names(model):
        result = evaluate(shared.values, None)
    else:
        folder = folder and folder / f"last-{fingerprint(shared.values)[:16]}"
        result, held = _fit_pooling(runner, batch._replace(model=held), task, folder)
    outcome = result.outcome
    on_bound: dict[str, CheckedArray] = {
        name: np.broadcast_to(flag, len(lengths)) for name, flag in shared.on_bound.items()
    }
    converged = outcome.status == Status.CONVERGED
    status: CheckedArray = np.where(converged, shared.status, outcome.status)
    outcome = outcome._replace(
        model=holding(outcome.model, shared.values, fixed=False),
        status=status,
        on_bound=outcome.on_bound | on_bound,
    )
    common = {k: v for k, v in shared.values.items() if parameters(model)[k].spec.common}
    model = with_fields(holding(model, common, fixed=False), population=held.population)
    return result._replace(outcome=outcome), model


def _fit_pooling(
    runner: Runner, batch: Batch, task: Task, folder: Path | None
) -> tuple[Result, GP]:
    """Learn the prior of any pooled parameters from a sample of the datasets, and fit them all."""
    if pooled_names(batch.model) and runner.lengths.any():
        task, sample = task._replace(pooled=True), runner.sample(_POOLING_SAMPLE)
        population = flat_population(runner.blank(pooled_sizes, None, batch), batch.model)
        for _ in range(_POOLING_ROUNDS):
            batch = batch._replace(model=with_fields(batch.model, population=population))
            result = runner.run(fit_items, task, batch, sample)
            assert result.site is not None
            population = learned(population, result.site, np.asarray(result.outcome.status))
        batch = batch._replace(model=with_fields(batch.model, population=population))
    return runner.fit(task, batch, folder), batch.model


def warn_of(fits: Fits) -> None:
    """Count the datasets that did not converge, if there are any."""
    status, method = fits.status, fits.model.inference
    counts = collections.Counter(map(Status, status[status != Status.CONVERGED].tolist()))
    if counts:
        lines = (
            f"\n  {n:,} {kind.name}: {method.explain(kind)}" for kind, n in sorted(counts.items())
        )
        summary = f"{counts.total():,} of {len(status):,} datasets need a look; see fits.status."
        warn(summary + "".join(lines), ConvergenceWarning)
