"""Map a model to unconstrained arrays and back, for optimisers and samplers of one's own."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite.parameters.declare import Parameter
from gpjax_lite.parameters.module import Parametrised, parameters, with_values

Free = dict[str, Float[Array, "..."]]

_INSET = 1e-6  # how far inside its bound a value that lies on it starts


def unconstrain[T: Parametrised](model: T) -> tuple[Free, Callable[[Free], T]]:
    """The trained parameters as unconstrained arrays by name, and the function back to a model.

    Every finite value of the arrays gives a model that respects signs and bounds.
    """
    free = {name: _to_free(p) for name, p in parameters(model).items() if not p.spec.fixed}
    return free, eqx.Partial(_rebuild, model)


def _rebuild[T: Parametrised](model: T, free: Free) -> T:
    declared = parameters(model)
    return with_values(model, {name: from_free(declared[name], z) for name, z in free.items()})


def _interval(parameter: Parameter) -> tuple[Array, Array, Array, Array]:
    """Which limits are finite, and the limits with the others replaced by harmless numbers."""
    lower, upper = parameter.limits
    has_lower, has_upper = jnp.isfinite(lower), jnp.isfinite(upper)
    return has_lower, has_upper, jnp.where(has_lower, lower, 0), jnp.where(has_upper, upper, 1)


def _to_free(parameter: Parameter) -> Array:
    value = jnp.asarray(parameter.value)
    has_lower, has_upper, lower, upper = _interval(parameter)
    width = jnp.where(has_lower & has_upper, upper - lower, 1)

    def log_distance(distance: Array) -> Array:
        return jnp.log(jnp.where(distance > 0, distance, _INSET * width))

    above = jnp.where(has_lower, log_distance(value - lower), 0)
    below = jnp.where(has_upper, log_distance(upper - value), 0)
    return jnp.where(has_lower | has_upper, above - below, value).astype(value.dtype)


def from_free(parameter: Parameter, z: Array) -> Array:
    """The value for `z`, entry by entry: itself, an exponential or a sigmoid."""
    has_lower, has_upper, lower, upper = _interval(parameter)
    distance = jnp.exp(jnp.where(has_lower == has_upper, 0, jnp.where(has_lower, z, -z)))
    between = lower + (upper - lower) * jax.nn.sigmoid(z)
    from_lower = jnp.where(has_upper, between, lower + distance)
    value = jnp.where(has_lower, from_lower, jnp.where(has_upper, upper - distance, z))
    return value.astype(z.dtype)
