"""Maximise the variational bound over q with natural gradients, and differentiate the result."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gpjax_lite._typing import Scalar
from gpjax_lite.inference.inducing.elbo import ELBO, NaturalParameters, VariationalGaussian
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.runtime.trees import jvp_with_zeros, select, stop_gradient

_MAX_PASSES = 300
_MEMORY = 5  # iterates that Anderson mixing combines
_PATIENCE = 6  # It stops after this many passes that change the bound only by rounding error.


class _Ascent(NamedTuple):
    """The last few accepted iterates, newest first, and what to try next."""

    points: Float[Array, "memory latents m m+1"]
    slopes: Float[Array, "memory latents m m+1"]  # their natural gradients
    value: Scalar
    gap: Scalar  # the predicted gain of a full step
    trial: NaturalParameters
    rate: Scalar
    mixed: Array  # whether the trial draws on more than the newest iterate
    idle: Int[Array, ""]
    passes: Int[Array, ""]


def ascend(
    bound: ELBO, start: NaturalParameters, limit: Array | int = _MAX_PASSES
) -> tuple[NaturalParameters, Scalar]:
    """The best q within `limit` passes over the rows, and what a further step would gain.

    Plain steps converge slowly if latent functions are coupled, so Anderson mixing extrapolates
    from the last few. A step that lowers the bound is retried without mixing, and then shortened.
    """
    bound, start = stop_gradient((bound, start))
    eps, rows = epsilon(start.dtype), bound.data.count

    def advance(now: _Ascent) -> _Ascent:
        q = VariationalGaussian.of(now.trial)
        value, target = bound.evaluate(q)
        rounding = 8 * eps * (jnp.abs(value) + rows)
        accepted = jnp.isfinite(value + target.sum()) & (value >= now.value - rounding)
        points, slopes = (
            jnp.concatenate([new[None], jnp.where(now.passes > 0, old[:-1], new[None])])
            for new, old in ((now.trial, now.points), (target - now.trial, now.slopes))
        )
        white = jax.vmap(q.whiten)(slopes)
        rate = jnp.minimum(2 * now.rate, 1)
        trial = jnp.tensordot(_mixture(white), points + rate * slopes, 1, precision="highest")
        onward = _Ascent(points, slopes, value, (white[0] ** 2).sum() / 2, trial, rate, *now[-3:])

        rate = jnp.where(now.mixed, now.rate, now.rate / 4)
        points, slopes = (jnp.broadcast_to(v[:1], v.shape) for v in (now.points, now.slopes))
        trial = points[0] + rate * slopes[0]
        back = now._replace(points=points, slopes=slopes, trial=trial, rate=rate)
        idle = (jnp.abs(value - now.value) <= rounding) | (rate < eps**2)
        return select(accepted, onward, back)._replace(
            mixed=accepted & (now.passes > 0),
            idle=jnp.where(idle, now.idle + 1, 0),
            passes=now.passes + 1,
        )

    def unfinished(now: _Ascent) -> Array:
        finite = (now.passes == 0) | jnp.isfinite(now.value)
        improving = (now.gap > 1e-11 + eps * rows / 10) & (now.idle < _PATIENCE)
        return finite & improving & (now.passes < limit)

    points, zero = jnp.broadcast_to(start, (_MEMORY, *start.shape)), jnp.zeros((), int)
    inf, one = jnp.full((), jnp.inf, start.dtype), jnp.ones((), start.dtype)
    first = _Ascent(points, jnp.zeros_like(points), -inf, inf, start, one, zero > 0, zero, zero)
    last = jax.lax.while_loop(unfinished, advance, first)
    return last.points[0], last.gap


def _mixture(slopes: Float[Array, "memory size"]) -> Float[Array, " memory"]:
    """Anderson's coefficients: they sum to 1, and minimise the norm of the combined gradient."""
    changes = slopes[1:] - slopes[:1]
    normal = matmul(changes, changes.T)
    info = jnp.finfo(slopes.dtype)
    ridge = jnp.diag(info.eps**0.5 * jnp.diagonal(normal) + info.tiny**0.5)
    shares = -jnp.linalg.solve(normal + ridge, matmul(changes, slopes[0]))
    return jnp.concatenate([1 - shares.sum(keepdims=True), shares])


def blend(q: NaturalParameters, target: NaturalParameters, rate: Scalar) -> NaturalParameters:
    """A natural-gradient step, shortened until no precision falls by more than half."""

    def too_long(rate: Scalar) -> Array:
        factor = jnp.linalg.cholesky((q + 2 * rate * (target - q))[..., :-1])
        return jnp.isnan(factor[:, -1, -1]).any() & (rate > 1e-6)

    return q + jax.lax.while_loop(too_long, lambda rate: rate / 2, rate) * (target - q)


@eqx.filter_custom_jvp
def optimal_q(bound: ELBO) -> tuple[NaturalParameters, Scalar]:
    """`ascend` from the prior, with the derivatives of the fixed point and not of the loop."""
    return ascend(bound, bound.prior)


@optimal_q.def_jvp
def _optimal_q_jvp(
    primals: tuple[ELBO], tangents: tuple[ELBO]
) -> tuple[tuple[NaturalParameters, Scalar], tuple[NaturalParameters, Scalar]]:
    q, gap = optimal_q(*primals)

    def target(bound: ELBO, q: NaturalParameters) -> NaturalParameters:
        return bound.evaluate(VariationalGaussian.of(q))[1]

    def net(change: NaturalParameters) -> NaturalParameters:
        return change - jax.jvp(lambda q: target(*primals, q), (q,), (change,))[1]

    def solve(
        operator: Callable[[NaturalParameters], NaturalParameters], rhs: NaturalParameters
    ) -> NaturalParameters:
        tolerance = epsilon(q.dtype) ** (2 / 3)
        return jax.scipy.sparse.linalg.gmres(
            operator, rhs, tol=tolerance, restart=30, maxiter=10, solve_method="incremental"
        )[0]

    _, direct = jvp_with_zeros(lambda bound: target(bound, q), primals, tangents)
    return (q, gap), (jax.lax.custom_linear_solve(net, direct, solve, solve), jnp.zeros_like(gap))


@eqx.filter_custom_jvp
def optimal_elbo(bound: ELBO) -> tuple[Scalar, Scalar]:
    """The bound at `optimal_q`, and what a further step would gain.

    The bound is stationary in q there, so its first derivative holds q constant.
    """
    q, gap = optimal_q(bound)
    return bound.value(VariationalGaussian.of(q)), gap


@optimal_elbo.def_jvp
def _optimal_elbo_jvp(
    primals: tuple[ELBO], tangents: tuple[ELBO]
) -> tuple[tuple[Scalar, Scalar], tuple[Scalar, Scalar]]:
    natural, gap = optimal_q(*primals)
    q = VariationalGaussian.of(natural)
    return jvp_with_zeros(lambda bound: (bound.value(q), gap), primals, tangents)
