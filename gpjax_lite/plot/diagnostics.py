"""Plots that judge a fit: its evidence, its history and its calibration."""

import re

import jax
import numpy as np

from gpjax_lite import metrics
from gpjax_lite._typing import UserArray
from gpjax_lite.data.conversion import as_numbers
from gpjax_lite.fitting.result import Fit
from gpjax_lite.gp.gp import Posterior, condition
from gpjax_lite.inference.evidence import EvidenceParts
from gpjax_lite.inference.model import Model
from gpjax_lite.model.distributions import AbstractPrediction, read_values
from gpjax_lite.model.likelihoods.classes import Bernoulli
from gpjax_lite.parameters.module import parameters, with_values
from gpjax_lite.parameters.spec import REAL
from gpjax_lite.plot.axes import (
    LITERAL,
    Axes,
    panel,
    panels,
)
from gpjax_lite.plot.figures import as_posterior


def evidence(
    posterior: Posterior | Fit,
    parameter: str,
    values: UserArray | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot the log marginal likelihood and its parts as one parameter varies and the others stay.

    Args:
        posterior: What `fit` or `GP.condition` returns, for `y` of shape `(n,)`.
        parameter: A name from the model's table, or its end: `"lengthscale"`, or `"lengthscale[1]"`
            for one entry.
        values: The values to try, in the parameter's units. By default, a positive parameter varies
            tenfold each way, and any other by its own size.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes that were drawn on.

    Raises:
        TypeError: If `posterior` is anything else.
        ValueError: If `parameter` does not name exactly one number, or `values` lie outside its
            domain.
    """
    posterior = as_posterior(posterior)
    name, index = _find(posterior.prepared, parameter)
    declared = parameters(posterior.prepared)[name]
    now = np.array(declared.value)
    present, logarithmic = now.flat[index], declared.spec.positive and now.flat[index] > 0
    domain = declared.spec.domain or REAL
    if values is None:
        steps = np.linspace(-1, 1, 41)
        values = present * 10**steps if logarithmic else present + steps * (abs(present) or 1)
        values = np.unique(np.clip(values, domain.lower, domain.upper))
    values = np.sort(as_numbers(values, "values").ravel())
    if not len(values) or not (np.isfinite(values) & (values == values.clip(*domain[:2]))).all():
        raise ValueError(f"values is {values}, but {name} must be {domain}.")

    def parts_at(value: float) -> EvidenceParts:
        changed = now.copy()
        changed.flat[index] = value
        model = with_values(posterior.prepared, {name: jax.device_put(changed)})
        return condition(model, posterior.data).evidence_parts

    parts, ax = np.array([parts_at(value) for value in values]), panel(ax)
    ax.plot(values, total := parts.sum(1), color="0.1", lw=2, label="log marginal likelihood")
    for part, label in zip(parts.T, posterior.evidence_parts._fields, strict=True):
        if part.any():
            ax.plot(values, part, lw=1.2, label=label.replace("_", " "))
    ax.axvline(present, color="0.5", ls=":", label="present value")
    ax.set_xscale("log" if logarithmic and values[0] > 0 else "linear")
    # A poor value can be worse by orders of magnitude, which would flatten all the rest.
    best = np.append(parts[np.nanargmax(total)], np.nanmax(total))
    if ax.get_ylim()[0] < (floor := best.min() - np.ptp(best)):
        ax.set_ylim(floor, np.nanmax(parts) + np.ptp(best) / 10)
    ax.set_xlabel(name if now.size == 1 else f"{name}[{index}]", **LITERAL)
    ax.legend(fontsize="small")
    return ax


def history(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Plot the objective at each step of the run that won.

    Args:
        fit: What `fit` returns, or one dataset's `fits[i]`.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes that were drawn on.

    Raises:
        TypeError: If `fit` is not a `Fit`.
        ValueError: If it comes from `fit_many` without `history=True`.
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"fit is a {type(fit).__name__}. Pass what fit returns, or fits[i].")
    if not np.size(fit.history):
        raise ValueError("This fit kept no history. Pass history=True to fit_many.")
    ax = panel(ax)
    ax.plot(np.asarray(fit.history), marker="." if len(fit.history) <= 100 else "")
    ax.set(xlabel="step", ylabel="objective")
    ax.locator_params(axis="x", integer=True)
    return ax


def calibration(
    prediction: AbstractPrediction | Posterior | Fit,
    y: UserArray | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot how often `y` lies in each central interval, against that interval's level.

    For classes, it plots the observed frequency against the predicted probability.

    Args:
        prediction: A prediction of held-out targets. A posterior or a `Fit` stands for its
            leave-one-out predictions.
        y: The held-out targets, one for each point. Leave it out with a posterior or a `Fit`.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes that were drawn on.

    Raises:
        TypeError: If a prediction comes without `y`, or a posterior with it.
        ValueError: If `y` has another shape, or no observed value.
    """
    if not isinstance(prediction, AbstractPrediction) and y is None:
        prediction, y = as_posterior(prediction).loo(), as_posterior(prediction).data.y
    if not isinstance(prediction, AbstractPrediction) or y is None:
        raise TypeError("Pass what predict_y returns together with its y, or a posterior alone.")
    mean, likelihood = np.asarray(prediction.mean), getattr(prediction, "likelihood", None)
    shape = prediction.target_shape
    several = shape != mean.shape
    y = np.broadcast_to(np.asarray(read_values(y, shape), float), shape)
    if not (known := ~np.isnan(y) & np.isfinite(mean).reshape(*shape, -1).all(-1)).any():
        raise ValueError("y has no observed value with a prediction. Pass held-out targets.")
    if several or isinstance(likelihood, Bernoulli):
        chance, hit = (mean.max(-1), mean.argmax(-1) == y) if several else (mean, y)
        order = np.argsort(chance[known])
        bins = np.array_split(order, min(10, int(len(order) ** 0.5)))
        stated, found = ([v[known][rows].mean() for rows in bins] for v in (chance, hit))
        count, label = len(bins[0]), "predicted probability"
    else:
        stated, y = np.linspace(0.05, 0.95, 19), np.where(known, y, np.nan)
        coverage = np.nan_to_num([metrics.coverage(prediction, y, level) for level in stated])
        found = coverage.reshape(len(stated), -1) @ known.sum(-1).ravel() / known.sum()
        count, label = known.sum(), "level of the interval"
    ax, ideal = panels(ax, 1, 1, (4.5, 4.5))[0], np.linspace(0, 1, 101)
    margin = 2 * np.sqrt(ideal * (1 - ideal) / count)
    ax.fill_between(ideal, ideal - margin, ideal + margin, color="0.9", label="±2 standard errors")
    ax.plot(ideal, ideal, color="0.5", lw=0.8)
    ax.plot(stated, found, marker=".", label="observed", clip_on=False)
    ax.set(xlabel=label, ylabel="observed share", xlim=(0, 1), ylim=(0, 1))
    ax.legend(fontsize="small")
    return ax


def _find(model: Model, parameter: str) -> tuple[str, int]:
    """A parameter's full name, and the position of the entry that is meant."""
    declared = parameters(model)
    entry = None if parameter in declared else re.fullmatch(r"(.*)\[(\d+)\]", parameter)
    ending, index = (entry[1], int(entry[2])) if entry else (parameter, 0)
    names = [name for name in declared if f".{name}".endswith(f".{ending}")]
    if len(names) != 1:
        raise ValueError(f"parameter is {parameter!r}. Choose from {names or list(declared)}.")
    if index >= (size := np.size(declared[names[0]].value)) or (size > 1 and not entry):
        raise ValueError(f"{names[0]} has {size} value(s). Choose one, such as '{ending}[0]'.")
    return names[0], index
