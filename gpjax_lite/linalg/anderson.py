"""Fixed-point steps that raise an objective, with Anderson's acceleration.

References:
    Walker and Ni (2011), "Anderson acceleration for fixed-point iterations".
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gpjax_lite._typing import Number, Scalar, Vector
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.runtime.trees import select

_MEMORY = 5  # iterates that the mixing combines
_NEAR = 1e-4  # Below this gap, a gain is hard to measure, and a smaller gap is proof enough.
_PATIENCE = 6  # It stops after this many passes that change the value only by rounding error.


class Pass[T](NamedTuple):
    """What one evaluation finds at a point."""

    value: Scalar
    step: Array  # to the next plain iterate; a short enough one raises the value
    gap: Scalar  # the gain that is still to be had
    whiten: Callable[[Array], Vector]  # to coordinates in which steps can be compared
    extra: T  # for the next evaluation, such as a warm start


class _Ascent[T](NamedTuple):
    """The last few accepted iterates, newest first, and what to try next."""

    points: Float[Array, "memory ..."]
    steps: Float[Array, "memory ..."]
    value: Scalar
    gap: Scalar
    extra: T
    trial: Array
    rate: Scalar
    mixed: Array  # whether the trial draws on more than the newest iterate
    idle: Int[Array, ""]
    passes: Int[Array, ""]


def anderson_ascent[T](
    evaluate: Callable[[Array, T], Pass[T]],
    start: Array,
    extra: T,
    terms: Number,
    tolerance: Number,
    limit: Array | int,
) -> tuple[Array, Scalar, T]:
    """The best point within `limit` passes, its gap and its `extra`. It has no derivative.

    A step that lowers the value is retried without mixing, and then shortened. `terms` is how many
    the value sums, which sets its rounding error.
    """
    eps = epsilon(start.dtype)

    def advance(now: _Ascent[T]) -> _Ascent[T]:
        value, step, gap, whiten, extra = evaluate(now.trial, now.extra)
        rounding = 8 * eps * (jnp.abs(value) + terms)
        closer = (gap < now.gap) & (now.gap < _NEAR)
        accepted = jnp.isfinite(value + step.sum()) & ((value >= now.value - rounding) | closer)
        points, steps = (
            jnp.concatenate([new[None], jnp.where(now.passes > 0, old[:-1], new[None])])
            for new, old in ((now.trial, now.points), (step, now.steps))
        )
        rate, shares = jnp.minimum(2 * now.rate, 1), _mixture(steps, whiten)
        trial = jnp.tensordot(shares, points + rate * steps, 1, precision="highest")
        onward = _Ascent(points, steps, value, gap, extra, trial, rate, *now[-3:])

        rate = jnp.where(now.mixed, now.rate, now.rate / 4)
        points, steps = (jnp.broadcast_to(v[:1], v.shape) for v in (now.points, now.steps))
        back = now._replace(
            points=points, steps=steps, trial=points[0] + rate * steps[0], rate=rate
        )
        idle = (jnp.abs(value - now.value) <= rounding) | (rate < eps**2)
        return select(accepted, onward, back)._replace(
            mixed=accepted & (now.passes > 0),
            idle=jnp.where(idle, now.idle + 1, 0),
            passes=now.passes + 1,
        )

    def unfinished(now: _Ascent[T]) -> Array:
        finite = (now.passes == 0) | jnp.isfinite(now.value)
        improving = (now.gap > tolerance + eps * terms / 10) & (now.idle < _PATIENCE)
        return finite & improving & (now.passes < limit)

    points, zero = jnp.broadcast_to(start, (_MEMORY, *start.shape)), jnp.zeros((), int)
    inf, one = jnp.full((), jnp.inf, start.dtype), jnp.ones((), start.dtype)
    steps = jnp.zeros_like(points)
    first = _Ascent(points, steps, -inf, inf, extra, start, one, zero > 0, zero, zero)
    last = jax.lax.while_loop(unfinished, advance, first)
    return last.points[0], last.gap, last.extra


def _mixture(
    steps: Float[Array, "memory ..."], whiten: Callable[[Array], Vector]
) -> Float[Array, " memory"]:
    """Anderson's coefficients: they sum to 1, and minimise the norm of the combined step."""
    changes = jax.vmap(whiten)(steps[1:] - steps[:1])  # Repeated steps have to give exactly 0.
    normal = matmul(changes, changes.T)
    info = jnp.finfo(steps.dtype)
    ridge = jnp.diag(info.eps**0.5 * jnp.diagonal(normal) + info.tiny**0.5)
    shares = -jnp.linalg.solve(normal + ridge, matmul(changes, whiten(steps[0])))
    return jnp.concatenate([1 - shares.sum(keepdims=True), shares])


def solve_linear(operator: Callable[[Array], Array], rhs: Array) -> Array:
    """`operator⁻¹ rhs` by GMRES, for the derivative of a fixed point."""

    def solve(operator: Callable[[Array], Array], rhs: Array) -> Array:
        tolerance = epsilon(rhs.dtype) ** (2 / 3)
        return jax.scipy.sparse.linalg.gmres(
            operator, rhs, tol=tolerance, restart=30, maxiter=10, solve_method="incremental"
        )[0]

    return jax.lax.custom_linear_solve(operator, rhs, solve, solve)
