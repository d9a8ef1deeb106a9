"""The most probable latent values, by Newton's method, and their implicit derivatives.

The unknowns are weights a, which move the latent values by f = K a from their prior mean. The
mode is where a equals the likelihood's gradient. Each Newton system has the likelihood's exact
Hessian, and is solved by conjugate gradients from a factorisation that is renewed only when the
curvature has changed much.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from gpjax_lite._typing import Number, Scalar
from gpjax_lite.inference.laplace.sites import LatentMatrices, LatentValues, Sites, covariance_times
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.runtime.trees import select

MAX_STEPS = 200
_LENGTHS = np.array([0, 2, 1.4, 1, 0.7, 0.5, *0.25 ** np.arange(1, 22)])  # for the line search
_NEAR = 1e-3  # Below this Newton decrement, full steps are safe and their gain is hard to measure.
_STALE = 1.0  # the change in log curvature at which the preconditioner is factorised again


class LogPosterior(NamedTuple):
    """A log posterior, over the distance f of the latent values from their prior mean."""

    log_probs: Callable[[LatentValues], Float[Array, " n"]]
    curvature: Callable[[LatentValues], LatentValues]
    covariances: LatentMatrices
    coupled: bool

    def gradient(self, f: LatentValues) -> LatentValues:
        return jax.grad(lambda f: self.log_probs(f).sum())(f)


class Mode(NamedTuple):
    weights: LatentValues
    f: LatentValues
    converged: Bool[Array, ""]


class _NewtonState(NamedTuple):
    weights: LatentValues
    f: LatentValues
    anchor: LatentValues  # where to expand the likelihood: `f`, except at a warm start
    decrement: Scalar  # the squared Newton decrement: twice the last step's predicted gain
    done: Bool[Array, ""]
    steps: Int[Array, ""]


def find_mode(
    log_posterior: LogPosterior, start: LatentValues, sites: Sites | None = None
) -> tuple[Mode, Sites]:
    """The mode, and a factorisation near it. Nothing here may carry a derivative.

    `sites`, of the same covariances, save a factorisation if their curvature is near `start`'s.
    """
    variances, reuse = jnp.diagonal(log_posterior.covariances, axis1=1, axis2=2), sites is not None

    def unfinished(newton: _NewtonState) -> Array:
        return ~newton.done & (newton.steps < MAX_STEPS)

    def serves(sites: Sites, newton: _NewtonState) -> Array:
        curvatures = log_posterior.curvature(newton.anchor), sites.precisions
        now, then = (w * variances + 0.1 for w in curvatures)
        return ~(jnp.abs(jnp.log(now / then)) > _STALE).any()

    def stage(state: tuple[_NewtonState, Sites]) -> tuple[_NewtonState, Sites]:
        newton, old = state

        def factorise() -> Sites:
            precisions = log_posterior.curvature(newton.anchor)
            return Sites.of(log_posterior.covariances, precisions, log_posterior.coupled)

        usable = old.precisions.any() & serves(old, newton)
        sites = jax.lax.cond(usable, lambda: old, factorise) if reuse else factorise()
        step = functools.partial(_step, log_posterior, sites)
        return jax.lax.while_loop(lambda s: unfinished(s) & serves(sites, s), step, newton), sites

    zero, infinity = jnp.zeros_like(start), jnp.full((), jnp.inf, start.dtype)
    newton = _NewtonState(zero, zero, start, infinity, jnp.zeros((), bool), jnp.zeros((), int))
    first = newton, sites or Sites.blank(log_posterior.covariances, start, log_posterior.coupled)
    newton, sites = jax.lax.while_loop(lambda state: unfinished(state[0]), stage, first)
    weights = jnp.where(
        jnp.isfinite(log_posterior.log_probs(newton.f)).all(), newton.weights, jnp.nan
    )
    return Mode(weights, newton.f, newton.decrement < 10 * _NEAR), sites


def with_implicit_derivatives(
    mode: Mode,
    sites: Sites,
    constant: LogPosterior,
    gradient: Callable[[LatentValues], LatentValues],
    product: Callable[[LatentValues], LatentValues],
) -> Mode:
    """`mode`, with derivatives of every order from the condition that defines it.

    `gradient` and `product`, which is `a -> K a`, depend on the parameters; `constant` does not.
    """
    rounding = mode.f - jax.lax.stop_gradient(product(mode.weights))
    _, hessian = jax.linearize(constant.gradient, mode.f)
    tolerance = epsilon(mode.f.dtype) ** 0.6

    def solve(rhs: LatentValues) -> tuple[LatentValues, LatentValues]:
        return _conjugate_gradients(constant.covariances, hessian, sites, rhs, tolerance, 200)

    def tangent_solve(
        linear: Callable[[LatentValues], LatentValues], rhs: LatentValues
    ) -> LatentValues:
        return jax.lax.custom_linear_solve(
            linear, rhs, lambda _, v: solve(v)[0], lambda _, v: v + solve(hessian(v))[1]
        )

    def excess(weights: LatentValues) -> LatentValues:
        return weights - gradient(product(weights) + rounding)

    weights = jax.lax.custom_root(excess, mode.weights, lambda _, found: found, tangent_solve)
    return Mode(weights, product(weights) + rounding, mode.converged)


def _dot(a: LatentValues, b: LatentValues) -> Scalar:
    return (a * b).sum()  # `vdot` would lose precision in the derivative rules of a GPU program.


def _step(log_posterior: LogPosterior, sites: Sites, newton: _NewtonState) -> _NewtonState:
    """One Newton step, of the best among many lengths."""
    weights, f, dtype = newton.weights, newton.f, newton.f.dtype
    gradient, hessian = jax.linearize(log_posterior.gradient, newton.anchor)
    slope = gradient + hessian(f - newton.anchor) - weights
    tolerance = jnp.clip(jnp.abs(newton.decrement) ** 0.5 / 10, 1e-4, 0.1)
    d_weights, d_f = _conjugate_gradients(
        log_posterior.covariances, hessian, sites, slope, tolerance, 30
    )
    decrement = jnp.where((newton.anchor == f).all(), _dot(slope, d_f), jnp.inf)

    lengths = jnp.asarray(_LENGTHS, dtype)
    values = jax.vmap(lambda length: log_posterior.log_probs(f + length * d_f))(lengths)
    prior = lengths * _dot(weights, d_f) + lengths**2 * _dot(d_weights, d_f) / 2
    gains = (values - values[:1]).sum(1) - prior
    length = lengths[jnp.argmax(jnp.where(jnp.isnan(gains), -jnp.inf, gains))]
    length = jnp.where(decrement < _NEAR, 1, length)
    weights, f = select(length > 0, (weights + length * d_weights, f + length * d_f), (weights, f))

    stalled = (length == 0) | ((decrement < _NEAR) & (decrement > 0.9 * newton.decrement))
    done = ~(decrement > epsilon(dtype) ** 0.6) | (stalled & (decrement < jnp.inf))
    return _NewtonState(weights, f, f, decrement, done, newton.steps + 1)


class _Iterate(NamedTuple):
    solution: Float[Array, "2 latents n"]  # x and K x
    direction: Float[Array, "2 latents n"]
    residual: LatentValues
    rho: Scalar  # the last residual's squared norm under the preconditioner
    first_rho: Scalar
    unfinished: Bool[Array, ""]
    count: Int[Array, ""]


def _conjugate_gradients(
    covariances: LatentMatrices,
    hessian: Callable[[LatentValues], LatentValues],
    sites: Sites,
    rhs: LatentValues,
    tolerance: Number,
    limit: int,
) -> tuple[LatentValues, LatentValues]:
    """`x` and `K x`, where `x - hessian(K x) = rhs`. The system is symmetric in `K x`.

    As in truncated Newton methods, it stops where the log posterior is not concave, so the result
    is always an ascent direction.
    """

    def iterate(state: _Iterate) -> _Iterate:
        solved, is_first = sites.solve(state.residual), state.count == 0
        steepest = jnp.stack([solved, covariance_times(covariances, solved)])
        rho = _dot(state.residual, steepest[1])
        direction = steepest + rho / state.rho * state.direction
        image = direction[0] - hessian(direction[1])
        curvature = _dot(direction[1], image)
        concave = (curvature > 0) & (rho > 0)
        alpha = jnp.where(concave, rho / curvature, is_first.astype(rho.dtype))
        residual = state.residual - alpha * image
        first_rho = jnp.where(is_first, rho, state.first_rho)
        # The next rho would cost another solve. Leaving out the prior gives an upper bound on it.
        bound = (residual**2 / sites.precisions).sum()
        unfinished = concave & (jnp.minimum(rho, bound) > tolerance**2 * first_rho)
        solution = state.solution + alpha * direction
        return _Iterate(solution, direction, residual, rho, first_rho, unfinished, state.count + 1)

    zeros, one = jnp.zeros((2, *rhs.shape), rhs.dtype), jnp.ones((), rhs.dtype)
    state = _Iterate(zeros, zeros, rhs, one, one, jnp.ones((), bool), jnp.zeros((), int))
    state = jax.lax.while_loop(lambda s: s.unfinished & (s.count < limit), iterate, state)
    return state.solution[0], state.solution[1]
