"""Add rows and datasets to a fitted batch."""

import functools
from collections.abc import Mapping

import jax
import numpy as np

from gpjax_lite._typing import CheckedArray
from gpjax_lite.batch.datasets import Datasets, Indices
from gpjax_lite.batch.execute import Batch
from gpjax_lite.batch.fit_many import as_fits, warn_of
from gpjax_lite.batch.fits import Fits
from gpjax_lite.batch.jobs import Task
from gpjax_lite.batch.reading import PerDataset, read_datasets
from gpjax_lite.batch.runner import Runner
from gpjax_lite.batch.stacking import as_each, stack
from gpjax_lite.data.labels import are_positions, find
from gpjax_lite.data.tables import column_names
from gpjax_lite.fitting.options import KeyedFitOptions, read_settings
from gpjax_lite.fitting.progress import progress_bar
from gpjax_lite.fitting.starts import WarmStart
from gpjax_lite.gp.gp import GP
from gpjax_lite.gp.prepare import is_shift_invariant
from gpjax_lite.parameters.module import parameters
from gpjax_lite.parameters.spec import Parameter
from gpjax_lite.runtime.trees import with_fields

_GROWTH = 1.25  # A dataset that grows by more than this gets the usual starts too.


def updated(
    fits: Fits,
    xs: PerDataset | Datasets,
    ys: PerDataset | None,
    y_std: PerDataset | None,
    options: KeyedFitOptions,
) -> Fits:
    """What `Fits.update` returns."""
    gp, objective = fits.shared, fits.objective or "posterior"
    if ys is None and column_names(xs):
        raise TypeError("Read the table first: update(Datasets.from_table(table, by=, x=, y=)).")
    if options.get("objective", objective) != objective:
        raise ValueError(f"These fits have objective={objective!r}. For another, use fit_many.")
    may_shift = functools.partial(is_shift_invariant, gp)
    new = read_datasets(xs, ys, y_std, fits.data.schema.for_model(), may_shift)
    if new.x.shape[1] != fits.data.x.shape[1]:
        raise ValueError(
            f"xs has {new.x.shape[1]} column(s), and the fitted data {fits.data.x.shape[1]}."
        )
    new = _with_ids(
        new,
        fits,
        by_position=not isinstance(xs, Datasets)
        and are_positions(new.ids)
        and not isinstance(ys, Mapping),
    )
    data, places = fits.data.extended(new, may_shift)
    changed = np.sort(places[(new.lengths > 0) | (places >= len(fits))])
    if not len(changed):
        return fits
    part, steps = data.select(changed), 1000 if fits.history is None else fits.history.shape[1] - 1
    settings = read_settings(
        gp,
        int(part.lengths.max()),
        options.get("optimizer"),
        options.get("max_steps", steps),
        options.get("restarts"),
        objective,
        options.get("batch_size"),
        fits.history is not None,
    )
    model, warm = (
        stack(_for_ids(gp, part.ids), part.ids),
        functools.partial(_warm_start, fits, changed, part.lengths),
    )
    with progress_bar(options.get("progress"), " datasets", len(part)) as bar:
        runner = Runner(part.observed_lengths, None, bar)
        result = runner.fit(Task(settings, options.get("key")), Batch(model, part, warm), None)
    refitted = as_fits(model, part, result, settings, objective)
    warn_of(refitted)
    return _merged(fits, refitted, changed, data)


def _with_ids(new: Datasets, fits: Fits, by_position: bool) -> Datasets:
    """Refuse ids that could only add datasets by mistake."""
    if by_position and len(new) != len(fits):
        raise ValueError(
            f"ys has {len(new):,} datasets and no ids, but there are {len(fits):,}. Pass an entry "
            "for each, empty or not, or else dicts by id."
        )
    if by_position:
        return with_fields(new, ids=fits.ids)
    ours, theirs = (
        np.atleast_1d(np.array(ids[:1].tolist()[0], object))
        for ids in (fits.ids, new.ids_by(fits.data.by))
    )
    may_mix = fits.ids.dtype.kind == "O" and len(ours) == 1
    if not may_mix and [isinstance(v, str) for v in ours] != [isinstance(v, str) for v in theirs]:
        raise ValueError(
            f"The new ids are like {new.ids[0]!r}, and the fitted ones like {fits.ids[0]!r}. "
            "Convert them."
        )
    return new


def _for_ids(gp: GP, ids: np.ndarray) -> GP:
    """The model, with the values that were fixed for each dataset cut down to these."""

    def visit(name: str, p: Parameter) -> Parameter:
        if p.spec.each_ndim is None or p.spec.labels is None:
            return p
        if (rows := find(ids, p.spec.labels.values)).min() < 0:
            raise ValueError(
                f"{name} was fixed for each dataset, so a new id has none. Use fit_many."
            )
        bounds = p.bounds and tuple(end[rows] for end in p.bounds)
        return Parameter(p.value[rows], bounds, p.spec).replace(labels=None)

    return gp.map_parameters(visit)


def _warm_start(fits: Fits, changed: Indices, lengths: Indices, indices: Indices) -> WarmStart:
    is_old = changed[indices] < len(fits)
    old = np.where(is_old, changed[indices], 0)
    values: dict[str, CheckedArray] = {
        name: np.where(is_old, p.value[old].T, np.nan).T
        for name, p in parameters(fits.model).items()
        if not (p.spec.fixed or p.spec.shared)
    }
    before = fits.data.offsets[old + 1] - fits.data.offsets[old]
    suffices: CheckedArray = lengths[indices] <= _GROWTH * before
    return WarmStart(values, suffices)


def _merged(fits: Fits, refitted: Fits, changed: Indices, data: Datasets) -> Fits:
    """`fits`, with `refitted` at the positions `changed`, of which some lie past its end."""
    source = np.arange(len(data))
    source[changed] = len(fits) + np.arange(len(changed))

    def merged(old: np.ndarray, new: np.ndarray | None = None) -> np.ndarray:
        if new is None:  # It is shared.
            return np.broadcast_to(old[0], (len(data), *old.shape[1:]))
        return np.concatenate([old, new])[source]

    def visit(name: str, p: Parameter) -> Parameter:
        if p.spec.common:
            return p
        new = found[name]
        if p.spec.shared:
            return Parameter(merged(p.value), p.bounds and tuple(map(merged, p.bounds)), p.spec)
        if p.value.shape[1:] != new.value.shape[1:]:
            raise ValueError(
                f"{name} has another shape for the new rows. Use fit_many on them all."
            )
        bounds = p.bounds and tuple(map(merged, p.bounds, new.bounds or ()))
        return Parameter(merged(p.value, new.value), bounds, p.spec)

    found, schema = parameters(refitted.model), data.schema.for_model()
    fields = {
        name: jax.tree.map(merged, getattr(fits, name), getattr(refitted, name))
        for name in ("status", "steps", "log_marginal_likelihood", "widths")
    }
    if fits.history is not None and refitted.history is not None:
        pair = fits.history, refitted.history
        widths = [((0, 0), (0, max(h.shape[1] for h in pair) - own.shape[1])) for own in pair]
        padded = (np.pad(h, w, constant_values=np.nan) for h, w in zip(pair, widths, strict=True))
        fields["history"] = merged(*padded)
    return with_fields(
        fits,
        model=as_each(with_fields(fits.model.map_parameters(visit), schema=schema), data.ids),
        data=data,
        at_bound={k: merged(v, refitted.at_bound.get(k)) for k, v in fits.at_bound.items()},
        template=with_fields(fits.shared, schema=schema),
        **fields,
    )
