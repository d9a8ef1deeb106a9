"""Plots of functions: posteriors, their terms, and kernels."""

from collections.abc import Hashable, Iterable

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from gpjax_lite._typing import Keywords, UserArray
from gpjax_lite.batch.fits import Fits
from gpjax_lite.batch.stacking import take
from gpjax_lite.data.dataset import Points
from gpjax_lite.data.labels import position_of
from gpjax_lite.data.reading import read_count, read_points
from gpjax_lite.fitting.result import Fit
from gpjax_lite.gp.gp import GP, Posterior, condition
from gpjax_lite.gp.prepare import prepare
from gpjax_lite.inference.status import Status, is_failed
from gpjax_lite.model.distributions import AbstractPrediction
from gpjax_lite.model.kernels.base import AbstractKernel, bind
from gpjax_lite.model.kernels.normal_form import factors_of
from gpjax_lite.model.likelihoods.classes import Bernoulli, Categorical
from gpjax_lite.model.likelihoods.gaussian import AbstractGaussian
from gpjax_lite.model.likelihoods.heteroscedastic import Heteroscedastic
from gpjax_lite.model.likelihoods.student_t import StudentT
from gpjax_lite.model.transforms import Transformed
from gpjax_lite.plot.axes import (
    LITERAL,
    Axes,
    AxisSpec,
    ColorType,
    GivenAxes,
    Line,
    band,
    extent,
    panel,
    panels,
    scatter,
)


def posterior(
    posterior: Posterior | Fit,
    x: UserArray | None = None,
    *,
    along: Hashable = None,
    level: float = 0.95,
    draws: int = 0,
    key: PRNGKeyArray | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the data, the posterior mean, and bands for the function and for new observations.

    Args:
        posterior: What `fit` or `GP.condition` returns, for `y` of shape `(n,)`.
        x: Where to predict, of shape `(m,)` or `(m, d)`, or a table. By default a grid that spans
            the data or, with several columns, the observed rows.
        along: The column on the horizontal axis, by name or position. By default a time, or else
            the first that varies.
        level: The probability of each central interval, between 0 and 1.
        draws: How many draws of the function to add.
        key: Varies the draws. Without it, they are always the same.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes that were drawn on.

    Raises:
        TypeError: If `posterior` is anything else.
        ValueError: If no column of `x` varies, or draws are asked of a likelihood whose latent
            function is not in the units of y.
    """
    posterior = as_posterior(posterior)
    line, draws = Line.of(x, posterior.data, along), read_count(draws, "draws")
    if draws and not _in_units_of_y(posterior):
        raise ValueError("With this likelihood, draws are not in the units of y. Leave them out.")
    ax = panel(ax)
    colour = _curve(ax, posterior, line, level)
    if draws:
        key = jax.random.key(0) if key is None else key
        curves = ax.plot(
            line.at,
            _as_y(posterior, posterior.sample(key, line.points, draws)).T,
            color=colour,
            lw=0.6,
        )
        curves[0].set_label("draws")
    line.axis_spec.mark(ax.xaxis)
    ax.legend(fontsize="small")
    return ax


def surface(
    posterior: Posterior | Fit, x: UserArray | None = None, *, axes: GivenAxes = None
) -> np.ndarray:
    """Plot the posterior mean and standard deviation over two input columns, as heat maps.

    For several classes, it shows the likeliest class and the probability that it is wrong.

    Args:
        posterior: What `fit` or `GP.condition` returns, for `y` of shape `(n,)`.
        x: Points of shape `(m, 2)`, or a table, whose extent is shown. By default, the data's.
        axes: Two matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        An array of the two axes.

    Raises:
        TypeError: If `posterior` is anything else.
        ValueError: If the data do not have exactly two input columns.
    """
    posterior = as_posterior(posterior)
    data = posterior.data
    if data.x.shape[1] != 2:
        raise ValueError(f"surface needs 2 input columns, not {data.x.shape[1]}. Use posterior.")
    within = data if x is None else read_points(x, like=data)
    mesh = np.meshgrid(*(extent(within, column, 80) for column in (0, 1)))
    grid = Points(np.stack(mesh, -1).reshape(-1, 2), data.schema)
    axis_specs = [AxisSpec.of(i, data) for i in (0, 1)]
    if _in_units_of_y(posterior):
        latent = _function(posterior, grid)
        fields = {"mean": latent.mean, "standard deviation": latent.std}
    elif (mean := np.asarray(_new_y(posterior, grid).mean)).ndim == 2:
        fields = {"likeliest class": mean.argmax(1), "probability of another": 1 - mean.max(1)}
    else:
        fields = {"mean": mean, "latent standard deviation": posterior.predict_f(grid).std}
    axes, seen = panels(axes, 2, 2, (5, 4)), np.asarray(data.x)[~data.missing]
    for ax, (title, field), colours in zip(axes, fields.items(), ("viridis", "magma"), strict=True):
        across, up = (axis_spec(grid.x) for axis_spec in axis_specs)
        cells = (np.reshape(v, mesh[0].shape) for v in (across, up, field))
        ax.figure.colorbar(ax.pcolormesh(*cells, cmap=colours, rasterized=True), ax=ax)
        size = np.clip(3000 / max(len(seen), 1), 0.1, 16)
        points = (axis_spec(seen) for axis_spec in axis_specs)
        ax.scatter(*points, s=size, c="w", edgecolors="k", linewidths=size / 30, rasterized=True)
        ax.set(title=title, xlim=across[[0, -1]], ylim=up[[0, -1]])
        axis_specs[0].mark(ax.xaxis, ticks=5)
        axis_specs[1].mark(ax.yaxis)
    return axes


def kernel(
    kernel: AbstractKernel,
    x: UserArray,
    *,
    draws: int = 5,
    key: PRNGKeyArray | None = None,
    axes: GivenAxes = None,
) -> np.ndarray:
    """Plot a kernel's Gram matrix as a heat map, beside draws from its prior.

    Args:
        kernel: Any kernel.
        x: Inputs, of shape `(n,)` or `(n, d)`, or a table.
        draws: How many functions to draw.
        key: Varies the draws. Without it, they are always the same.
        axes: Two matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        An array of the two axes.

    Raises:
        ValueError: If no column of `x` varies.
    """
    line, key = Line.of(x), jax.random.key(0) if key is None else key
    kernel = bind(kernel, line.points)
    curves, gram = (
        GP(kernel).sample(key, line.points, read_count(draws, "draws")),
        kernel(line.points),
    )
    axes, top = panels(axes, 2, 2, (5, 4)), np.abs(gram).max()
    scale: Keywords = {"cmap": "RdBu_r", "vmin": -top, "vmax": top} if gram.min() < 0 else {}
    heat = axes[0].pcolormesh(line.at, line.at, gram, rasterized=True, **scale)
    axes[0].figure.colorbar(heat, ax=axes[0])
    axes[0].yaxis.set_inverted(True)
    axes[0].set_title(kernel.short_name(), wrap=True, **LITERAL)
    axes[1].plot(line.at, curves.T, lw=1)
    axes[1].set_title("prior draws")
    for axis in axes[0].xaxis, axes[0].yaxis, axes[1].xaxis:
        line.axis_spec.mark(axis, ticks=5)
    return axes


def terms(
    posterior: Posterior | Fit,
    x: UserArray | None = None,
    *,
    along: Hashable = None,
    level: float = 0.95,
    axes: GivenAxes = None,
) -> np.ndarray:
    """Plot the posterior of each term of a sum kernel, one above the other.

    Without `x` and `along`, a term that reads one column is drawn against that column.

    Args:
        posterior: What `fit` or `GP.condition` returns, for `y` of shape `(n,)`.
        x: Where to predict, as in `posterior`.
        along: The column on the horizontal axis, by name or position. By default a time, or else
            the first that varies.
        level: The probability of each central interval, between 0 and 1.
        axes: Matplotlib axes to draw on, one for each term. By default, those of a new figure.

    Returns:
        An array of the axes, in the order of the terms.

    Raises:
        TypeError: If `posterior` is anything else.
        Unsupported: If the inference method cannot predict single terms.
    """
    posterior = as_posterior(posterior)
    data, kernels = posterior.data, posterior.prepared.kernel.split_terms()
    read = [{c for f in factors_of(k, data.x.shape[1]) for c in f.columns} for k in kernels]
    own = [min(c) if len(c) == 1 and x is None and along is None else None for c in read]
    lines = {c: Line.of(x, data, along) if c is None else Line.over(data, c) for c in set(own)}
    parts = {column: posterior.terms(line.points) for column, line in lines.items()}
    axes = panels(axes, len(kernels), 1, (7, 2), sharex=len(lines) == 1)
    for i, (ax, term, column) in enumerate(zip(axes, kernels, own, strict=True)):
        line, part = lines[column], parts[column][i]
        if line.axis_spec.levels:
            ax.vlines(line.at, *part.interval(level), lw=6, alpha=0.3)
            ax.plot(line.at, part.mean, "o")
        else:
            (curve,) = ax.plot(line.at, part.mean, lw=1)
            band(ax, line, part.interval(level), curve.get_color(), 0.3)
        ax.set_title(term.short_name(), loc="left", fontsize="medium", **LITERAL)
        line.axis_spec.mark(ax.xaxis)
        ax.xaxis.label.set_visible(ax is axes[-1] or len(lines) > 1)
    return axes


def datasets(
    fits: Fits,
    ids: Hashable | Iterable[Hashable] | None = None,
    x: UserArray | None = None,
    *,
    along: Hashable = None,
    level: float = 0.95,
    axes: GivenAxes = None,
) -> np.ndarray:
    """Plot the posteriors of some datasets of a batch, in a grid.

    Args:
        fits: What `fit_many` returns.
        ids: One id, or up to 100. By default, the first 12 datasets.
        x: Where to predict, the same for all. By default, it follows each one's data.
        along: The column on the horizontal axis, by name or position. By default a time, or else
            the first that varies.
        level: The probability of each central interval, between 0 and 1.
        axes: Matplotlib axes to draw on, one for each dataset. By default, those of a new figure.

    Returns:
        A flat array of the axes, in the order of `ids`.

    Raises:
        TypeError: If `fits` is not a `Fits`.
        KeyError: If an id is unknown.
        ValueError: If `ids` is empty or has over 100 entries.
    """
    if not isinstance(fits, Fits):
        raise TypeError(f"fits is a {type(fits).__name__}. Pass what fit_many returns.")
    chosen = np.arange(min(len(fits), 12)) if ids is None else _positions(fits, ids)
    size = max(int(fits.data.lengths[chosen].max()), 1)  # One shape compiles once.
    padded = fits.data.padded(chosen, size)
    axes = panels(axes, len(chosen), min(int(np.ceil(len(chosen) ** 0.5)), 4), (3.2, 2.3))
    for row, (i, ax) in enumerate(zip(chosen, axes, strict=True)):
        data = jax.tree.map(lambda leaf, row=row: leaf[row], padded)
        line, status = Line.of(x, data, along), Status(fits.status[i])
        if not is_failed(status):
            model = prepare(take(fits.model, int(i)), data)
            _curve(ax, condition(model, data, fits.widths_of(int(i))), line, level)
        else:
            scatter(ax, line, data)
        note = "" if fits.converged[i] else f" ({status.name})"
        ax.set_title(f"{fits.ids[i]}{note}", fontsize="medium", **LITERAL)
        line.axis_spec.mark(ax.xaxis, ticks=4)
    return axes


def as_posterior(source: object) -> Posterior:
    found = source.posterior if isinstance(source, Fit) else source
    if not isinstance(found, Posterior):
        raise TypeError(
            f"posterior is a {type(found).__name__}. Pass what fit or gp.condition returns, for "
            "y of shape (n,)."
        )
    return found


def _in_units_of_y(posterior: Posterior) -> bool:
    return isinstance(posterior.prepared.likelihood, AbstractGaussian | StudentT | Heteroscedastic)


def _function(posterior: Posterior, x: Points) -> AbstractPrediction:
    """The latent function, in the units of y."""
    latent, transform = posterior.predict_f(x), posterior.prepared.transform
    return latent if transform is None else Transformed.of(transform, latent)


def _as_y(posterior: Posterior, draws: jax.Array) -> jax.Array:
    transform = posterior.prepared.transform
    return draws if transform is None else transform.inverse(draws)


def _new_y(posterior: Posterior, x: Points) -> AbstractPrediction:
    return posterior.predict_y(x, None if posterior.data.y_std is None else 0)


def _curve(ax: Axes, posterior: Posterior, line: Line, level: float) -> ColorType | None:
    """Draw a posterior along a line, and return its colour."""
    new, likelihood = _new_y(posterior, line.points), posterior.prepared.likelihood
    if isinstance(likelihood, Categorical):
        x, y = np.asarray(posterior.data.x), np.asarray(posterior.data.y)
        for label, chance in enumerate(np.asarray(new.mean).T):
            colour = ax.plot(line.at, chance, label=f"class {label}")[0].get_color()
            members = line.axis_spec(x[(y == label) & line.holds(x)])
            ax.plot(members, np.ones(len(members)), "|", color=colour)
        return None
    latent = _function(posterior, line.points) if _in_units_of_y(posterior) else None
    colour = ax.plot(line.at, (latent or new).mean, label="mean")[0].get_color()
    if latent is not None:
        band(ax, line, latent.interval(level), colour, 0.3, f"{100 * level:g}% of f")
    if not isinstance(likelihood, Bernoulli):
        band(ax, line, new.interval(level), colour, 0.15, f"{100 * level:g}% of y")
    scatter(ax, line, posterior.data)
    return colour


def _positions(fits: Fits, ids: Hashable | Iterable[Hashable]) -> np.ndarray:
    is_one = isinstance(ids, str) or (isinstance(ids, tuple) and len(fits.data.by or ()) > 1)
    ids = list(ids) if np.iterable(ids) and not is_one else [ids]
    if not 0 < len(ids) <= 100:
        raise ValueError(f"ids has {len(ids)} entries. A grid shows from 1 to 100 datasets.")
    return np.array([position_of(fits.ids, id) for id in ids])
