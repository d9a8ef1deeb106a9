"""The posterior density of the hyperparameters, for a sampler."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from gpjax_lite._typing import Scalar, UserArray
from gpjax_lite.data.dataset import Data
from gpjax_lite.fitting.coordinates import Space
from gpjax_lite.fitting.fit import init
from gpjax_lite.fitting.options import as_fitted, read_model
from gpjax_lite.fitting.priors import DefaultPriors
from gpjax_lite.gp.gp import GP, read_for
from gpjax_lite.gp.operations import evidence_of
from gpjax_lite.gp.prepare import prepare, require_single
from gpjax_lite.inference.model import AbstractModel, Model
from gpjax_lite.parameters.bijectors import Bijector, Free, unconstrain
from gpjax_lite.parameters.declare import fixed
from gpjax_lite.parameters.module import parameters
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import with_fields

Plateaus = dict[str, tuple[Array, Array, Array]]  # each flat interval's ends, and its step size
Defaults = tuple[Space, DefaultPriors]

_SCALES = 10.0  # the standard deviation of the log of a free overall scale
_REACH = 100.0  # how far beyond the range of fit's starts a missing prior stays flat
_FALL = 0.5  # the standard deviation of its Gaussian tails, in steps of the search


def log_density(
    gp: GP, x: UserArray, y: UserArray, y_std: UserArray | None = None
) -> tuple[Callable[[Free], Scalar], Free, Callable[[Free], GP]]:
    """The hyperparameters' log posterior on unconstrained arrays, a start, and the map to a model.

    The function adds the log marginal likelihood, the priors and the log Jacobian. A left-out value
    has the default prior of `fit`. Any other parameter without a prior has one that is flat in its
    own units, and falls off far beyond the data's scales so that it can be sampled.

    Args:
        gp: The model, with any priors of your own.
        x: Inputs, of shape `(n,)` or `(n, d)`, or a table.
        y: Targets, of shape `(n,)`. NaN means not observed.
        y_std: The standard deviation of known noise, in the units of y: one number, or one per row.

    Returns:
        The log density as a function of a dict of arrays, such a dict to start from, and a function
        that turns one into a `GP` with values in their own units.

    Raises:
        ValueError: If shapes or columns do not match, or an input is NaN or infinite.
    """
    model, data = starting_point(gp, x, y, y_std)
    start, rebuild = unconstrain(as_fitted(read_model(gp), model, data.schema))
    defaults = _defaults(holding_inference(prepare(read_model(gp), data)), data)
    plateaus = {k: v for k, v in _plateaus(model, data).items() if k not in defaults[1].names}
    function = functools.partial(_log_density, model, data, plateaus, defaults)
    return function, start, functools.partial(rebuild)  # Samplers hash the functions they take.


def starting_point(
    gp: GP, x: UserArray, y: UserArray, y_std: UserArray | None
) -> tuple[Model, Data]:
    """The prepared model with every value filled in, and its data."""
    gp = read_model(gp)
    data = read_for(gp, x, y, y_std)
    require_single(gp)
    if any(p.spec.left_out and not p.spec.fixed for p in parameters(gp).values()):
        gp = init(gp, x, y, y_std)
    return holding_inference(prepare(gp, data)), data


def holding_inference[T: AbstractModel](gp: T) -> T:
    """Inducing points and the like belong to the approximation, so they are held fixed."""
    return with_fields(gp, inference=fixed(gp.inference))


def log_joint(prepared: Model, data: Data) -> Scalar:
    """What `fit` maximises: the evidence and the priors."""
    return evidence_of(prepared, data).total() + prepared.log_prior()


@compiled
def _defaults(unfilled: Model, data: Data) -> Defaults:
    space = Space.of(unfilled, data)
    return space, DefaultPriors.of(space, data)


@compiled
def _plateaus(prepared: Model, data: Data) -> Plateaus:
    """Where each missing prior is flat: in the log if the parameter is positive."""
    declared, plateaus = parameters(prepared), {}
    for name, axis in Space.of(prepared, data).axes.items():
        parameter = declared[name]
        if parameter.spec.prior is not None:
            continue
        low, high = axis.starts
        low, high = jnp.minimum(low, parameter.value), jnp.maximum(high, parameter.value)
        if axis.positive:
            low, high, step = -jnp.inf, jnp.log(high * _REACH), jnp.ones(())
        else:
            low, high, step = low - _REACH * axis.step, high + _REACH * axis.step, axis.step
        has_lower, has_upper = map(jnp.isfinite, parameter.limits)
        plateaus[name] = (
            jnp.where(has_lower, -jnp.inf, low),
            jnp.where(has_upper, jnp.inf, high),
            step,
        )
    return plateaus


@compiled
def _log_density(
    prepared: Model, data: Data, plateaus: Plateaus, defaults: Defaults, free: Free
) -> Scalar:
    start, rebuild = unconstrain(prepared)
    shapes = ({name: jnp.shape(z) for name, z in tree.items()} for tree in (free, start))
    if (found := next(shapes)) != (expected := next(shapes)):
        raise ValueError(f"The position has shapes {found}. Pass one like the start: {expected}.")
    model = rebuild(free)
    declared, total = parameters(model), log_joint(model, data)
    total += sum(Bijector(*declared[name].limits).log_jacobian(z).sum() for name, z in free.items())
    space, priors = defaults
    values = {name: declared[name].value for name in space.axes}
    # The default priors are densities of logs. With few rows, a flat overall scale is improper.
    total += priors.log_prob(space, values)
    if set(priors.scaled) & set(priors.names):
        total -= (priors.log_scale(space, values) / _SCALES) ** 2 / 2
    total -= sum(jnp.log(values[name]).sum() for name in priors.names if space.axes[name].positive)
    if model.population:  # It is a density of logs too.
        logs = set(model.population.logged).intersection(values).difference(priors.names)
        total -= sum(jnp.log(values[name]).sum() for name in sorted(logs))
    for name, (low, high, step) in plateaus.items():
        value = declared[name].value
        if declared[name].spec.positive:
            value = jnp.log(jnp.maximum(value, jnp.finfo(value.dtype).tiny))
        beyond = jnp.maximum(value - high, 0) + jnp.maximum(low - value, 0)
        total -= jnp.sum((beyond / (_FALL * step)) ** 2) / 2
    return jnp.where(jnp.isnan(total), -jnp.inf, total)
