"""Tell optax optimisers apart by what they compute, so that equal ones share compiled code."""

import jax
import jax.numpy as jnp
import optax

from gpjax_lite._typing import Vector
from gpjax_lite.runtime.trees import is_concrete


class ByValue:
    """An optimiser that equals any other with the same program, whatever closures hold it."""

    def __init__(self, optimizer: optax.GradientTransformation):
        self.init, self.update = optimizer.init, optax.with_extra_args_support(optimizer).update
        self._key = _program(self.init, self.update)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByValue) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _program(init: optax.TransformInitFn, update: optax.TransformUpdateExtraArgsFn) -> object:
    """The text of its start and its step, constants included; or itself, if those are traced."""

    def step(z: Vector, slope: Vector) -> object:
        return init(z), update(slope, init(z), z, value=z.sum(), grad=slope, value_fn=jnp.sum)

    z = jax.ShapeDtypeStruct((1,), jnp.result_type(float))
    try:
        traced = jax.jit(step).trace(z, z)
    except (TypeError, AttributeError, ValueError) as error:
        raise TypeError(
            f"optimizer cannot step a plain vector from a loss and its gradient ({error}). Those "
            "that need more, such as lookahead, sam and sophia, need a loop of your own."
        ) from error
    return traced.lower().as_text() if is_concrete(traced.jaxpr.consts) else (init, update)
