"""The default priors on left-out values: weak, heavy-tailed, and in the units of the data.

They are an even mixture of two hypotheses. Measurements have some noise, and columns of similar
relevance. A deterministic simulator has next to no noise, and its columns may differ widely, or be
inert. One prior that served both would either overfit few noisy rows or blur a simulator.
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpjax_lite._typing import Number, Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.fitting.coordinates import Axis, Space
from gpjax_lite.parameters.module import parameters
from gpjax_lite.parameters.search_ranges import DefaultPrior

_FLATTENING = 0.2  # A prior's `flat_side` is this many times as steep as the other.
_NOISE_FREE = 1e-6  # Fixed noise below this share of the variance of y marks a simulator.
# At a mode, a broad density is lower than its mass warrants wherever the data leave an entry free,
# as they do an inert column's. So a broad `spread` pays only this power of its normalisation.
_OCCAM_POWER, _USUAL_SPREAD = 0.6, 0.5

# How far `prior_widths` lets a parameter move, in steps of the search.
_MEAN_WIDTH, _LATENT_MEAN_WIDTH, _WIDTH = 100.0, 2.0, 1.5
_LENGTHSCALE_WIDTH, _LENGTHSCALE_POWER = 0.5, 1.5


class DefaultPriors(eqx.Module):
    """The joint prior of the parameters that were unset and have no prior of their own."""

    names: tuple[str, ...] = eqx.field(static=True)
    # If the overall scale is free, its prior is flat in the log, and the others are on ratios.
    scaled: tuple[str, ...] = eqx.field(static=True)
    log_weights: Array  # of the two hypotheses

    @staticmethod
    def of(space: Space, data: Data) -> "DefaultPriors":
        """With Gaussian noise, the mean's prior is flat unless it has a `scale`."""
        (model, data, _), declared = space.model.working(data), parameters(space.model)
        names = tuple(
            name
            for name, axis in space.axes.items()
            if axis.prior is not None
            and (axis.given is None or declared[name].spec.relative)
            and declared[name].spec.prior is None
            and not (name.startswith("mean.") and model.is_gaussian and axis.prior.scale is None)
        )
        if not model.is_gaussian:
            simulator = jnp.zeros((), bool)
        elif "likelihood.variance" in space.axes:
            return DefaultPriors(names, scale_names(space, data), jnp.zeros(2))
        else:
            variance = jnp.var(data.masked(data.y), where=data.observed)
            simulator = data.average(model.noise_variance(data)) < _NOISE_FREE * variance
        # A finite weight keeps NaN out of the derivatives.
        return DefaultPriors(names, (), jnp.where(jnp.stack([~simulator, simulator]), 0.0, -1e4))

    def log_prob(
        self, space: Space, values: dict[str, Array], noise_free: Array | bool = False
    ) -> Number:
        """Up to a constant. It is a density of the logs of positive values.

        `noise_free` keeps only the simulator's part. A search needs that to reach its mode, since
        the other part dominates until the lengthscales have moved apart.
        """
        if not self.names:
            return 0.0
        log_scale, totals = self.log_scale(space, values), self.log_weights
        for name in self.names:
            axis = space.axes[name]
            assert axis.prior is not None
            shift = log_scale if name in self.scaled else 0.0
            hypotheses = axis.prior, axis.prior.for_simulator or axis.prior
            totals += jnp.stack([_log_density(p, axis, values[name], shift) for p in hypotheses])
        return jnp.where(noise_free, totals[1], jax.nn.logsumexp(totals))

    def log_scale(self, space: Space, values: dict[str, Array]) -> Number:
        """The log of the kernel's variance over that of the data, if the overall scale is free."""
        declared = parameters(space.model)
        sizes = [
            (values[name] / space.axes[name].starts[1]).mean()
            * getattr(declared[name].spec.relative, "median", 1)
            for name in self.scaled
            if name.startswith("kernel.")
        ]
        return jnp.log(sum(sizes)) if sizes else 0.0


def scale_names(space: Space, data: Data) -> tuple[str, ...]:
    """The parameters that together scale the whole covariance, if nothing holds that scale."""
    model, declared = space.model, parameters(space.model)
    parts = {
        part: getattr(model, part).scale_parameter_names() for part in ("kernel", "likelihood")
    }
    names = tuple(f"{part}.{name}" for part, own in parts.items() for name in own or ())
    free = all(name in space.axes and declared[name].spec.prior is None for name in names)
    return names if free and data.y_std is None and None not in parts.values() else ()


def _log_density(prior: DefaultPrior, axis: Axis, value: Array, shift: Number) -> Scalar:
    """The entries of a parameter share one offset from their centres, and each adds its own."""
    offsets = (axis.coordinate(value) - axis.coordinate(prior.centre)) - shift / axis.step.ravel()
    if prior.scale is not None:
        offsets *= (axis.step / prior.scale).ravel()

    def around_centre(offset: Array) -> Scalar:
        offset = jnp.where(offset * prior.flat_side > 0, offset * _FLATTENING, offset)
        return (_student(offset, prior.width, prior.tails) - math.log(prior.width)).sum()

    if prior.spread is None or offsets.size == 1:
        return around_centre(offsets)
    common, tails = offsets.mean(), prior.tails if prior.spread <= 1 else 1.0
    volume = _OCCAM_POWER * (offsets.size - 1) * math.log(prior.spread / _USUAL_SPREAD)
    return around_centre(common) + _student(offsets - common, prior.spread, tails).sum() - volume


def _student(offset: Array, width: float, tails: float) -> Array:
    if tails == math.inf:
        return -((offset / width) ** 2) / 2
    return -(tails + 1) / 2 * jnp.log1p((offset / width) ** 2 / tails)


def prior_widths(space: Space, values: dict[str, Array]) -> dict[str, Array]:
    """How far each fitted parameter could have been from its value, before the data were seen.

    Each is a standard deviation in the parameter's own units, for a posterior that is linearised
    there. Network weights and inducing points have none, and neither have the parameters of a
    likelihood that is not Gaussian.
    """
    model, declared, widths = space.model, parameters(space.model), {}
    parts = ("mean.", "kernel.", "likelihood.") if model.is_gaussian else ("mean.", "kernel.")
    for name, axis in space.axes.items():
        if axis.weight or not name.startswith(parts):
            continue
        value, steps = values[name], _WIDTH
        if name.startswith("mean."):
            steps = _MEAN_WIDTH if model.is_gaussian else _LATENT_MEAN_WIDTH
        elif relative := declared[name].spec.relative:
            steps = min(relative.width, _WIDTH)
        elif name.endswith("lengthscale") and axis.prior is not None:
            # Predictions move with 1 / lengthscale², so a long one has to go far to matter.
            length = jnp.maximum(value / axis.prior.centre, 1)
            steps = _LENGTHSCALE_WIDTH * length**_LENGTHSCALE_POWER
        width = steps * axis.step * (value if axis.positive else 1)
        if axis.given is None and axis.prior is not None and axis.prior.scale is not None:
            width = axis.prior.width * axis.prior.scale * (value if axis.positive else 1)
        if (prior := declared[name].spec.prior) is not None:
            slope = jax.grad(lambda v, p=prior: jnp.sum(p.distribution.log_prob(v)))
            curvature = jnp.abs(jax.jvp(slope, (value,), (jnp.ones_like(value),))[1])
            width = (width**-2 + jnp.nan_to_num(curvature)) ** -0.5
        if model.population and name in model.population.names:
            width = jnp.minimum(width, model.population.width(name, value))
        lower, upper = declared[name].limits
        widths[name] = jnp.minimum(width, (upper - lower) / 12**0.5)
    return widths
