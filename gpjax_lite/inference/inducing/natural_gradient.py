"""Maximise the variational bound over q with natural gradients, and differentiate the result."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpjax_lite._typing import Scalar
from gpjax_lite.inference.inducing.elbo import ELBO, NaturalParameters, VariationalGaussian
from gpjax_lite.linalg.anderson import Pass, anderson_ascent, solve_linear
from gpjax_lite.runtime.trees import jvp_with_zeros, stop_gradient

_MAX_PASSES = 300


def ascend(
    bound: ELBO, start: NaturalParameters, limit: Array | int = _MAX_PASSES
) -> tuple[NaturalParameters, Scalar]:
    """The best q within `limit` passes over the rows, and what a further step would gain.

    Plain steps converge slowly if latent functions are coupled, so they are accelerated.
    """
    bound, start = stop_gradient((bound, start))

    def evaluate(natural: NaturalParameters, _: None) -> Pass[None]:
        q = VariationalGaussian.of(natural)
        value, target = bound.evaluate(q)
        step = target - natural
        return Pass(value, step, (q.whiten(step) ** 2).sum() / 2, q.whiten, None)

    return anderson_ascent(evaluate, start, None, bound.data.count, 1e-11, limit)[:2]


def blend(q: NaturalParameters, target: NaturalParameters, rate: Scalar) -> NaturalParameters:
    """A natural-gradient step, shortened until no precision falls by more than half."""

    def too_long(rate: Scalar) -> Array:
        factor = jnp.linalg.cholesky((q + 2 * rate * (target - q))[..., :-1])
        return jnp.isnan(factor[:, -1, -1]).any() & (rate > 1e-6)

    return q + jax.lax.while_loop(too_long, lambda rate: rate / 2, rate) * (target - q)


@eqx.filter_custom_jvp
def optimal_q(bound: ELBO) -> tuple[NaturalParameters, Scalar]:
    """`ascend` afresh, with the derivatives of the fixed point and not of the loop."""
    return ascend(bound, bound.start)


@optimal_q.def_jvp
def _optimal_q_jvp(
    primals: tuple[ELBO], tangents: tuple[ELBO]
) -> tuple[tuple[NaturalParameters, Scalar], tuple[NaturalParameters, Scalar]]:
    q, gap = optimal_q(*primals)

    def target(bound: ELBO, q: NaturalParameters) -> NaturalParameters:
        return bound.evaluate(VariationalGaussian.of(q))[1]

    def net(change: NaturalParameters) -> NaturalParameters:
        return change - jax.jvp(lambda q: target(*primals, q), (q,), (change,))[1]

    _, direct = jvp_with_zeros(lambda bound: target(bound, q), primals, tangents)
    return (q, gap), (solve_linear(net, direct), jnp.zeros_like(gap))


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
