"""The evidence of several outputs that share one correlation, each with its own mean and scale.

This is the parallel partial emulator of Gu and Berger (2016).
"""

import jax.numpy as jnp

from gpjax_lite.data.outputs import OutputData, PerOutput, Units
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.model import Model
from gpjax_lite.model.means import ConstantMean, mean_at
from gpjax_lite.runtime.jit import compiled


def each_evidence(model: Model, data: OutputData, profile_mean: bool = False) -> Evidence:
    """With an entry for each output, on the scale of the model."""
    return data.each(lambda column, _: model.inference.evidence(model, column, profile_mean))


def summed(each: Evidence, data: OutputData) -> Evidence:
    """The evidence of all the outputs, in their own units."""
    jacobian = -each.num_observed * jnp.log(data.units.scale).astype(data.y.dtype)
    quadratic, log_determinant, count, correction = map(jnp.sum, each.plus(jacobian)[:4])
    error, diagnosis = jnp.sum(each.error), jnp.max(each.diagnosis)
    return Evidence(quadratic, log_determinant, count, correction, 0.0, error, diagnosis)


def profiled_outputs(model: Model, data: OutputData, profile_mean: bool) -> tuple[Evidence, Units]:
    """The evidence at each output's best scale, and any best intercept, and those on that scale.

    The geometric mean of the scales stays 1, since the model has an overall scale of its own. A
    constant output, whose evidence has no maximum, is left out.
    """
    each, used = each_evidence(model, data, profile_mean), data.varies | ~data.varies.any()
    intercept = jnp.asarray(each.intercept, data.y.dtype)
    each = Evidence(*(jnp.where(used, part, 0) for part in each))
    ratio: PerOutput = jnp.ones_like(each.quadratic)
    if model.inference.profiles_scale:
        count = jnp.where(data.varies, each.num_observed, 0)
        logs = jnp.log(jnp.where(data.varies, each.quadratic / jnp.maximum(count, 1), 1))
        logs -= (count * logs).sum() / jnp.maximum(count.sum(), 1)
        ratio = jnp.exp(jnp.where(data.varies, logs, 0))
    evidence = summed(each._replace(quadratic=each.quadratic / ratio), data)
    return evidence, Units(intercept, jnp.sqrt(ratio))


@compiled
def fitted_units(model: Model, data: OutputData) -> Units:
    """The units in which the outputs best follow a model that was fitted to `data`."""
    model, own = model.working(data)[0], data.units
    profiles = isinstance(model.mean, ConstantMean) and model.inference.profiles_mean
    best, mean = profiled_outputs(model, data, profiles)[1], mean_at(model.mean, data.x[:1])
    centre = own.centre + own.scale * (best.centre + mean * (1 - best.scale))
    return Units(centre, own.scale * best.scale, own.names)
