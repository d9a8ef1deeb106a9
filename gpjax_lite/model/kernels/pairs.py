"""Run a kernel's `evaluate` over many pairs, with finite derivatives where points coincide."""

from typing import Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite._typing import Point, Scalar
from gpjax_lite.runtime.trees import jvp_with_zeros, stop_gradient


class Pointwise(Protocol):
    """A kernel, as far as this module needs to know it."""

    def evaluate(self, x1: Point, x2: Point) -> Scalar: ...


_Arguments = tuple[Pointwise, Array, Array]


def _vectorised(kernel: Pointwise, x1: Array, x2: Array) -> Array:
    def evaluate(a: Array, b: Array) -> Array:
        value = jnp.asarray(kernel.evaluate(a, b), a.dtype)
        if value.size != 1:
            raise ValueError(
                f"{type(kernel).__name__}.evaluate returned shape {value.shape} for two points of "
                f"shape {a.shape}. It must return one number: sum or multiply over the columns."
            )
        return value.reshape(())

    with jax.default_matmul_precision("highest"):
        return jnp.vectorize(evaluate, signature="(d),(d)->()")(x1, x2)


@eqx.filter_custom_jvp
def evaluate_pairs(
    kernel: Pointwise, x1: Float[Array, "*#pairs d"], x2: Float[Array, "*#pairs d"]
) -> Float[Array, " *pairs"]:
    """`kernel.evaluate`, broadcast over the leading axes."""
    return _vectorised(kernel, x1, x2)


@evaluate_pairs.def_jvp
def _evaluate_pairs_jvp(primals: _Arguments, tangents: _Arguments) -> tuple[Array, Array]:
    """A square root of a zero distance has a NaN derivative, though the kernel's is finite.

    For kernels that show this fault, derivatives are taken a rounding error away.
    """
    kernel, x1, x2 = primals
    with jax.default_matmul_precision("highest"):
        probe = jax.lax.stop_gradient(x1.reshape(-1, x1.shape[-1])[:1])
        slope = jax.grad(lambda x: _vectorised(stop_gradient(kernel), x, probe).sum())(probe)
        info = jnp.finfo(x2.dtype)
        nudge = jax.lax.stop_gradient(info.eps * jnp.abs(x2) + info.tiny**0.25)
        nudge = jnp.where((x1 == x2) & ~jnp.isfinite(slope).all(), nudge, 0)
        near, change = jvp_with_zeros(
            lambda k, a, b: _vectorised(k, a, b + nudge), primals, tangents
        )
    # JAX drops this rule inside a loop, so higher derivatives must use the nudged points too.
    return _vectorised(*stop_gradient(primals)) + (near - stop_gradient(near)), change
