"""The `key` of a method that draws random numbers."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from gpjax_lite._typing import FieldValue
from gpjax_lite.inference.base import AbstractInference
from gpjax_lite.parameters.declare import fixed


def _as_floats(key: PRNGKeyArray | None) -> FieldValue:
    """A seed as two 16-bit halves in floats, since `jax.grad` takes only floating leaves."""
    if key is None:
        return None
    try:
        return fixed(jax.random.bits(key, (2,), jnp.uint16).astype(float) + 1)
    except (TypeError, ValueError) as error:
        raise TypeError(f"key is {key!r}. Pass one such as jax.random.key(0).") from error


class AbstractSeeded(AbstractInference):
    """A method whose random numbers depend on `key` alone, and are fixed without one."""

    key: Float[Array, " 2"] | None = eqx.field(converter=_as_floats, default=None, kw_only=True)

    @property
    def seed(self) -> UInt32[Array, ""]:
        """The 32-bit seed that `key` gives, or 0 without one."""
        halves = jnp.zeros(2) if self.key is None else jax.lax.stop_gradient(self.key)
        high, low = halves.astype(jnp.uint32)
        return (high << 16) + low
